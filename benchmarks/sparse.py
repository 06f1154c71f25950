"""Exact sums over sparse models."""

from functools import partial

import jax
import numpy as np

import jrbm
from benchmarks import baseline, harness
from benchmarks.harness import interleave, reference


def grid():
    """log Z and all marginals of uai_grids_17, with compilation: 15 baseline sums, and 4 GB."""
    params = jrbm.load(reference("uai_grids_17.safetensors"))
    connections = np.asarray(params.weights) != 0
    mnist = jrbm.load(reference("mnist_784x20.safetensors"))
    (plain,) = interleave(partial(jax.jit(baseline.log_partition), mnist), rounds=3)
    for function in (jrbm.moments, jrbm.log_partition):
        seconds = harness.seconds(partial(function, params, connections=connections))
        row = {"function": function.__name__, "seconds": seconds, "sums": seconds / plain.seconds}
        yield row | {"peak MB": harness.peak_megabytes()}


def states():
    """On uai_grids_17, against all marginals, compilation apart. The peak's target is 1,500 MB."""
    params = jrbm.load(reference("uai_grids_17.safetensors"))
    cases = [
        ("1,000 samples", partial(jrbm.sample, jax.random.key(0), num_samples=1000), 1.5),
        ("likeliest state", jrbm.most_probable, 1.5),
        ("joint entropy", jrbm.entropy, 1.2),
    ]
    functions = jrbm.moments, *(case[1] for case in cases)
    calls = (partial(f, params, connections=params.weights != 0) for f in functions)
    unit, *timings = interleave(*calls, rounds=2)
    for (name, _, most), timing in zip(cases, timings, strict=True):
        row = {"query": name, "seconds": timing.seconds, "ratio": timing.over(unit), "most": most}
        yield row | {"peak MB": harness.peak_megabytes()}


def ring():
    """Rings with each hidden unit on 8 neighbours: time and compilation are at most linear."""
    lengths, calls = (250, 1000, 2000), []
    for length in lengths:
        connections = np.subtract.outer(np.arange(length), np.arange(length)) % length < 8
        params = harness.random_model(length, length)
        calls.append(partial(jrbm.log_partition, params, connections=connections))
    for length, timing in zip(lengths, interleave(*calls, rounds=3), strict=True):
        yield {"length": length, "seconds": timing.seconds, "compile s": timing.compile_seconds}


if __name__ == "__main__":
    harness.main(__doc__, grid, states, ring)
