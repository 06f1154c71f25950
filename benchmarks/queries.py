"""The speed and memory of the exact questions beyond log Z."""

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


def questions():
    """Each on mnist_784x20_stiff, in calls of log_partition."""
    params = jrbm.load(reference("mnist_784x20_stiff.safetensors"))
    given = {"v": np.load(reference("mnist_test.npy"))[0], "observed": np.arange(784) < 392}
    cases = [
        ("joint entropy", jrbm.entropy, 4),
        ("hidden entropy", partial(jrbm.entropy, layer="hidden"), 2),
        ("hidden units on", partial(jrbm.expectation, jax.numpy.sum, layer="hidden"), 3),
        ("10 likeliest", partial(jrbm.most_probable, k=10), 10),
        (
            "1,000 completions",
            partial(jrbm.sample, jax.random.key(0), num_samples=1000, **given),
            2,
        ),
    ]
    calls = [
        partial(jax.jit(f), params) for f in (jrbm.log_partition, *(case[1] for case in cases))
    ]
    unit, *timings = interleave(*calls, rounds=7)
    for (name, _, most), timing in zip(cases, timings, strict=True):
        yield {
            "query": name,
            "ratio": timing.over(unit),
            "at most": most,
            "compile s": timing.compile_seconds,
        }


def evidence():
    """Untraced, on mnist_784x20_stiff, with some pixels known against none: at most 1.2."""
    params = jrbm.load(reference("mnist_784x20_stiff.safetensors"))
    digit = np.load(reference("mnist_test.npy"))[0]
    for name, function in {
        "moments": jrbm.moments,
        "entropy": jrbm.entropy,
        "expectation": partial(jrbm.expectation, jax.numpy.sum, layer="hidden"),
        "sample": partial(jrbm.sample, jax.random.key(0), num_samples=1000),
        "most_probable": jrbm.most_probable,
        "covariance": jrbm.covariance,
    }.items():
        options = [{}, *({"v": digit, "observed": np.arange(784) < n} for n in (1, 392))]
        calls = (partial(function, params, **each) for each in options)
        plain, one, half = interleave(*calls, rounds=1 if name == "covariance" else 7)
        yield {"query": name, "one known": one.over(plain), "half known": half.over(plain)}


def covariance():
    """On mnist_784x20_stiff, against one 784×784 product for each 1,024 states: at most 1.5."""
    params = jrbm.load(reference("mnist_784x20_stiff.safetensors"))

    def products(means):
        def add(tile, total):
            return total + jax.numpy.matmul((tile * means).T, means, precision="highest")

        return jax.lax.fori_loop(0, 1024, add, jax.numpy.zeros((784, 784)))

    calls = (
        partial(jax.jit(jrbm.covariance), params),
        partial(jax.jit(products), np.ones((1024, 784), "f")),
    )
    ours, floor = interleave(*calls, rounds=1)
    yield {"seconds": ours.seconds, "ratio": ours.over(floor)}


if __name__ == "__main__":
    harness.main(__doc__, few_holes, against_log_z, questions, evidence, covariance)
