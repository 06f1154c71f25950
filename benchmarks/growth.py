"""How memory, time and compiled programs grow with the job."""

import gc
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax

import jrbm
from benchmarks import harness

KEY = jax.random.key(0)


def count_compilations(function, *arguments):
    return len(harness.compilations(function, *arguments))


def _job(count):
    rows = np.random.default_rng(0).integers(2, size=(count, 784), dtype=np.uint8)
    return harness.random_model(784, 20, 0.1), rows


def memory():
    """600,000 × 784 uint8, untraced: the peak beyond the input, with a target of 1,000 MB."""
    params, rows = _job(600_000)
    before = harness.peak_megabytes()
    for function in (jrbm.free_energy, jrbm.log_marginal):
        function(params, rows).block_until_ready()
        yield {"function": function.__name__, "MB": harness.peak_megabytes() - before}


def holes():
    """Three holes in each row, 100,000 rows against 10,000: the target is 12."""
    params, rows = _job(100_000)
    observed = np.ones(rows.shape, bool)
    np.put_along_axis(observed, np.random.default_rng(0).integers(784, size=(len(rows), 3)), 0, 1)
    for function in (jrbm.impute, partial(jrbm.log_marginal, log_z=0.0)):
        calls = [partial(function, params, rows[:n], observed=observed[:n]) for n in (10**5, 10**4)]
        many, few = harness.interleave(*calls, rounds=3)
        name = getattr(function, "__name__", "log_marginal")
        yield {"function": name, "seconds": many.seconds, "ratio": many.over(few)}


def row_counts():
    """100 untraced calls with different numbers of rows: at most 10 may compile."""
    params, rows = _job(5000)
    counts = [count_compilations(jrbm.log_marginal, params, rows[:n]) for n in range(1, 5000, 50)]
    yield {"calls that compile": np.count_nonzero(counts)}


def optimizers():
    """Calls of `fit`, each with a new Adam, at 100 rates: mappings (on Linux) must level off."""
    params, rows = harness.random_model(8, 4), np.eye(8)
    for call in range(1, 301):
        jrbm.fit(KEY, params, rows, num_steps=2, optimizer=optax.adam(0.01 + 1e-5 * (call // 3)))
        if call % 60 == 0:
            gc.collect()
            count = len(Path("/proc/self/maps").read_text().splitlines())
            yield {"calls": call, "mappings": count}


if __name__ == "__main__":
    harness.main(__doc__, memory, holes, row_counts, optimizers)
