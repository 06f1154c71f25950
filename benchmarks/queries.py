"""The speed and memory of moments, samples and missing units."""

from functools import partial

import jax
import numpy as np

import jrbm
from benchmarks import harness
from benchmarks.harness import interleave, reference


def _holes(count, rng):
    """Masks with up to 8 holes in each row."""
    observed = np.ones((count, 784), bool)
    for row in observed:
        row[rng.choice(784, rng.integers(9), replace=False)] = False
    return observed


def few_holes():
    """Rows with up to 8 holes at 784×500: time should be linear, and the peak under 1,000 MB."""
    params = jrbm.load(reference("mnist_784x500_cd25.safetensors"))
    digits, masks = np.load(reference("mnist_test.npy")), _holes(10_000, np.random.default_rng(0))
    for name, function in [
        ("log_marginal", partial(jrbm.log_marginal, log_z=451.27)),
        ("impute", jrbm.impute),
    ]:
        counts = (2500, 10_000)
        calls = [partial(function, params, digits[:n], observed=masks[:n]) for n in counts]
        for count, timing in zip(counts, interleave(*calls, rounds=2), strict=True):
            yield {
                "call": name,
                "rows": count,
                "µs per row": 1e6 * timing.seconds / count,
                "compile s": timing.compile_seconds,
                "peak MB": harness.peak_megabytes(),
            }


def against_log_z():
    """Each query on mnist_784x20_stiff, as a multiple of another call's time."""
    params = jrbm.load(reference("mnist_784x20_stiff.safetensors"))
    digits, rng = np.load(reference("mnist_test.npy"))[:100], np.random.default_rng(0)
    own, top = rng.random(digits.shape) < 0.5, np.arange(784) < 392
    units = {"log_partition": jrbm.log_partition, "its gradient": jax.grad(jrbm.log_partition)}
    score = partial(jrbm.log_marginal, v=digits)
    for name, function, unit, most in [
        ("moments", jrbm.moments, "its gradient", 1),
        (
            "10,000 samples",
            partial(jrbm.sample, jax.random.key(0), num_samples=10_000),
            "log_partition",
            5,
        ),
        ("100 rows, own masks", partial(score, observed=own), "log_partition", 100),
        ("100 rows, one mask", partial(score, observed=top), "log_partition", 100),
        ("impute 100 rows", partial(jrbm.impute, v=digits, observed=top), "log_partition", "none"),
    ]:
        calls = (partial(jax.jit(f), params) for f in (function, units[unit]))
        query, other = interleave(*calls, rounds=3 if "rows" in name else 15)
        yield {
            "query": name,
            "seconds": query.seconds,
            "ratio": query.over(other),
            "to": unit,
            "at most": most,
            "compile s": query.compile_seconds,
        }


if __name__ == "__main__":
    harness.main(__doc__, few_holes, against_log_z)
