"""The speed of exact sums over Gaussian, categorical and mixed layers, and their estimates."""

import time
from functools import partial

import jax
import numpy as np

import jrbm
from benchmarks import baseline, harness
from benchmarks.harness import gaussian_model, interleave, protein_model, random_model

# Those of the two reference models.
GAUSSIAN_LOG_Z = 61.1725630940
PROTEIN_LOG_Z = 45.6149058750

value = jax.jit(partial(jrbm.log_partition, max_units=40))
value_and_grad = jax.jit(jax.value_and_grad(partial(jrbm.log_partition, max_units=40)))


def _compare(name, params, ours, theirs, target):
    """Returns a row of results for our function and the baseline's, which must agree."""
    calls = partial(ours, params), partial(jax.jit(theirs), params)
    mine, plain = interleave(*calls, rounds=3, check=True, repeats=(5, 1))
    return {
        "model": name,
        "ms": 1e3 * mine.seconds,
        "baseline ms": 1e3 * plain.seconds,
        "ratio": plain.over(mine),
        "target": target,
        "compile s": mine.compile_seconds,
    }


def gaussian():
    """The first 24 hidden units of gaussian_64x40, against the baseline."""
    theirs = partial(baseline.log_partition, normaliser=baseline.gaussian)
    yield _compare("24 units", gaussian_model(24), value, theirs, 500)
    yield _compare("random, scale 3", random_model(jrbm.Gaussian(64), 24, 3), value, theirs, "none")


def gaussian_gradient():
    """Value and gradient at 30 units, against the value: at most 4 times as long."""
    params = gaussian_model(30)
    both, alone = interleave(partial(value_and_grad, params), partial(value, params), rounds=9)
    yield {"ms": 1e3 * both.seconds, "ratio": both.over(alone)}


def gaussian_40():
    """2^40 states, against as many multiply-adds in a large product: at most 2, under 1,000 MB."""
    params = gaussian_model(40)
    compiled = value.lower(params).compile()
    # The machine's speed drifts over so long a call, so its rate is taken afresh on both sides.
    product_rate = harness.product_rate.__wrapped__
    rate_before = product_rate()
    started = time.perf_counter()
    log_z = float(compiled(params))
    elapsed = time.perf_counter() - started
    floor = 2**40 / np.mean([rate_before, product_rate()])
    yield {
        "seconds": elapsed,
        "ratio": elapsed / floor,
        "error": abs(log_z - GAUSSIAN_LOG_Z),
        "peak MB": harness.peak_megabytes(),
    }


def categorical():
    """20 hidden units, against the baseline."""
    for params, target in [
        (protein_model(), 40),
        (random_model(jrbm.Categorical(54, 21), 20), 40),
        (random_model(jrbm.Categorical(196, 4), 20), 25),
    ]:
        normaliser = baseline.categorical(params.visible.num_categories)
        theirs = partial(baseline.log_partition, normaliser=normaliser)
        yield _compare(str(params.visible), params, value, theirs, target)


def categorical_gradient():
    """Value and gradient of categorical_27x20x20, against the checkpointed baseline."""
    theirs = partial(baseline.log_partition, normaliser=baseline.categorical(20), checkpoint=True)
    yield _compare("proteins", protein_model(), value_and_grad, jax.value_and_grad(theirs), 20)


def mixed():
    """A mixed model with 20 hidden units, against the summed times of its parts: at most 1.5."""
    for parts in [
        (jrbm.Binary(300), jrbm.Categorical(27, 20), jrbm.Gaussian(64)),
        (jrbm.Binary(33), jrbm.Categorical(33, 4), jrbm.Gaussian(33)),
        (jrbm.Binary(100), jrbm.Gaussian(100)),
    ]:
        layer = jrbm.Mixed(*parts)
        models = [random_model(visible, 20, 0.1) for visible in (layer, *parts)]
        whole, *of_parts = interleave(*[partial(value, params) for params in models], rounds=15)
        ratio = np.median(whole.rounds / np.sum([timing.rounds for timing in of_parts], axis=0))
        yield {"layer": str(layer), "ms": 1e3 * whole.seconds, "ratio": ratio}


def interleaved():
    """The first score of 99 interleaved columns, against that of three blocks."""
    kinds = [jrbm.Binary, partial(jrbm.Categorical, num_categories=4), jrbm.Gaussian]
    in_turn = jrbm.Mixed(*[kind(1) for _ in range(33) for kind in kinds])
    in_blocks = jrbm.Mixed(*[kind(33) for kind in kinds])

    def first_call(layer):
        jax.clear_caches()
        return jax.jit(jrbm.log_marginal)(random_model(layer, 16), np.zeros((100, 99)))

    many, few = interleave(partial(first_call, in_turn), partial(first_call, in_blocks), rounds=3)
    yield {"seconds": many.seconds, "ratio": many.over(few)}


def estimates():
    """The default budget with no data: within 0.1 nats, and reliable."""
    for params, log_z in [(gaussian_model(40), GAUSSIAN_LOG_Z), (protein_model(), PROTEIN_LOG_Z)]:
        runs = [jrbm.estimate_log_partition(jax.random.key(seed), params) for seed in range(3)]
        yield {
            "layer": str(params.visible),
            "worst error": max(abs(float(run.log_z) - log_z) for run in runs),
            "mean stderr": np.mean([float(run.stderr) for run in runs]),
            "reliable": f"{sum(bool(run.reliable) for run in runs)} of 3",
        }


if __name__ == "__main__":
    sections = gaussian, gaussian_gradient, categorical, categorical_gradient, mixed, interleaved
    harness.main(__doc__, gaussian_40, *sections, estimates)
