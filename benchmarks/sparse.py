"""Exact sums over sparse RBMs."""

from functools import partial

import jax
import numpy as np

import jrbm
from benchmarks import harness
from benchmarks.harness import interleave, reference


def grid():
    """Questions about uai_grids_17, without jit. The peak's target is 1,500 MB."""
    params = jrbm.load(reference("uai_grids_17.safetensors"))
    params = params.replace(connections=np.asarray(params.weights) != 0)
    questions = {
        "log Z, ordering included": jrbm.log_partition,
        "moments": jrbm.moments,
        "joint entropy": jrbm.entropy,
        "1,000 samples": partial(jrbm.sample, jax.random.key(0), num_samples=1000),
        "likeliest ten": partial(jrbm.most_probable, k=10),
    }
    for name, question in questions.items():
        seconds = harness.seconds(partial(question, params))
        yield {"query": name, "seconds": seconds, "peak MB": harness.peak_megabytes()}


def ring():
    """log Z of rings with each hidden unit on 8 neighbours: time is linear in the length."""
    for length in (250, 1000, 2000):
        connections = np.subtract.outer(np.arange(length), np.arange(length)) % length < 8
        params = harness.random_model(length, length).replace(connections=connections)
        calls = [partial(jrbm.log_partition, params), partial(jax.jit(jrbm.log_partition), params)]
        plain, jitted = interleave(*calls, rounds=3)
        row = {"length": length, "first s": plain.first, "seconds": plain.seconds}
        yield row | {"jit s": jitted.seconds, "compile s": jitted.compile_seconds}


if __name__ == "__main__":
    harness.main(__doc__, grid, ring)
