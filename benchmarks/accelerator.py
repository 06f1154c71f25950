"""Checks, tunes and times every kernel on the default device, in under eight minutes.

It needs no files and no network. Sizes follow the speed of the device's matrix product.

With --compile-only it runs nothing. It compiles the main programs for an H100, which need not be
present, and counts their kernels, bytes and scratch memory. See benchmarks/h100.py.
"""

import functools
import math
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from scipy.special import expit, logsumexp, softmax

import jrbm
from benchmarks import baseline, h100, harness
from benchmarks.harness import interleave, product_rate, random_model

# The sweep starts no new shape of tile after this long.
SWEEP_SECONDS = 100
# The listed units of the binary sums on a large card.
MOST_UNITS = 28

BINARY = jrbm.Binary(784)
CATEGORICAL = jrbm.Categorical(27, 20)
GAUSSIAN = jrbm.Gaussian(64)


class TimedSum(NamedTuple):
    """A sum to time against the plain formula.

    Attributes:
        layer: The layer that is summed out.
        normaliser: That layer's, for the plain formula.
        num_hidden: The number of listed units.
        scale: That of the random weights.
        work: The multiply-adds that each state needs at the least.
        with_gradient: Whether the gradient is computed too.
    """

    layer: object
    normaliser: Callable
    num_hidden: int
    scale: float
    work: int
    with_gradient: bool = False


def _jitted_log_z(with_gradient=False):
    """Returns a new function each time, so that it is traced with the present JRBM_TILES."""
    function = partial(jrbm.log_partition, max_units=50)
    return jax.jit(jax.value_and_grad(function) if with_gradient else function)


@functools.cache
def _binary_units():
    """Returns how many units to list: 20 on two cores, and more on a faster device."""
    return int(np.clip(20 + math.log2(product_rate() / 4e10), 18, MOST_UNITS))


def _gaussian_units():
    return 46 if _binary_units() == MOST_UNITS else _binary_units() + 14


def _in_float64(params):
    """Returns log Z and its gradient in the weights, by NumPy."""
    num_hidden = len(params.hidden_bias)
    h = np.arange(2**num_hidden)[:, None] >> np.arange(num_hidden) & 1
    inputs = np.float64(params.visible_bias) + h @ np.float64(params.weights).T
    if isinstance(params.visible, jrbm.Gaussian):
        normalisers = inputs**2 / 2
        means = inputs
    elif isinstance(params.visible, jrbm.Categorical):
        logits = inputs.reshape(len(h), params.visible.num_columns, -1)
        normalisers = logsumexp(logits, axis=2)
        means = softmax(logits, axis=2).reshape(inputs.shape)
    else:
        normalisers = np.logaddexp(0, inputs)
        means = expit(inputs)
    log_weights = h @ np.float64(params.hidden_bias) + normalisers.sum(1)
    return logsumexp(log_weights), (means.T * softmax(log_weights)) @ h


def accuracy():
    """Each kernel against float64. The scales take it from its fastest form to its last."""
    for layer in (BINARY, CATEGORICAL, GAUSSIAN):
        function = _jitted_log_z(with_gradient=True)
        for scale in (0.1, 3, 8, 30):
            params = random_model(layer, 13, scale)
            log_z, gradient = function(params)
            true_log_z, true_slopes = _in_float64(params)
            # The bound that docs/method.md states.
            size = sum(float(abs(leaf).sum()) for leaf in jax.tree.leaves(params))
            bound = 2e-6 * (1 + abs(true_log_z)) + 1e-7 * size
            error = abs(float(log_z) - true_log_z) / bound
            slope_error = abs(gradient.weights - true_slopes).max() / max(1, abs(true_slopes).max())
            is_right = error <= 1 and slope_error < 1e-4 * max(1, scale)
            yield {
                "layer": str(layer),
                "scale": scale,
                "error of log Z, over its bound": error,
                "error of the gradient": float(slope_error),
                "verdict": "ok" if is_right else "WRONG",
            }


def _sweep(params, shapes, deadline):
    """Yields the time of log Z by default, and with JRBM_TILES set to each of the shapes."""
    calls = {}
    for shape in ["", *shapes]:
        if shape and time.monotonic() > deadline:
            print(f"Out of time before {shape}.", file=sys.stderr)
            break
        with mock.patch.dict(os.environ, JRBM_TILES=shape):
            try:
                calls[shape] = partial(_jitted_log_z().lower(params).compile(), params)
                np.testing.assert_allclose(calls[shape](), calls[""](), rtol=4e-6)
            except jax.errors.JaxRuntimeError as error:
                print(f"{shape} failed: {str(error).splitlines()[0]}", file=sys.stderr)
                calls.pop(shape, None)
    timings = dict(zip(calls, interleave(*calls.values()), strict=True))
    speeds = {shape: timings[""].over(timing) for shape, timing in timings.items()}
    for shape, speed in speeds.items():
        yield {
            "layer": str(params.visible),
            "JRBM_TILES": shape or "(default)",
            "ms": 1e3 * timings[shape].seconds,
            "speed": speed,
            "best": "*" if speed == max(speeds.values()) else "",
        }


def tiles():
    """To apply a shape, set JRBM_TILES to it. Join those of two layers with a comma."""
    deadline = time.monotonic() + SWEEP_SECONDS
    if jax.default_backend() == "cpu":
        gaussian_units = _gaussian_units()
        product_bits = (10, 12)
        state_bits = (16, 20)
        binary_forms = ["lanes=16", "lanes=32"]
        categorical_forms = []
    else:
        gaussian_units = _gaussian_units() - 4
        product_bits = (11, 12, 14)
        state_bits = (19, 23, 25)
        binary_forms = ["fused=0"]
        categorical_forms = ["fused=0"]

    shapes = [f"product_bits={bits}" for bits in product_bits]
    yield from _sweep(random_model(GAUSSIAN, gaussian_units, 0.05), shapes, deadline)
    if categorical_forms:
        yield from _sweep(random_model(CATEGORICAL, _binary_units()), categorical_forms, deadline)
    shapes = [f"state_bits={bits},term_bits={bits + 10}" for bits in state_bits]
    shapes += [*binary_forms, "low_bits=8", "low_bits=12"]
    yield from _sweep(random_model(BINARY, _binary_units()), shapes, deadline)


def _against_the_baseline(case):
    params = random_model(case.layer, case.num_hidden, case.scale)
    name = f"{case.layer} × {case.num_hidden}, scale {case.scale}"
    plain = partial(baseline.log_partition, normaliser=case.normaliser)
    if case.with_gradient:
        name += ", with gradient"
        plain = jax.value_and_grad(partial(plain, checkpoint=True))
    calls = [partial(_jitted_log_z(case.with_gradient), params), partial(jax.jit(plain), params)]
    ours, theirs = interleave(*calls, rounds=2, check=True, repeats=(3, 1))
    rate = case.work * 2**case.num_hidden / ours.seconds
    return {
        "sum": name,
        "ms": 1e3 * ours.seconds,
        "times the baseline": theirs.over(ours),
        "share of the product's rate": rate / product_rate(),
        "compile s": ours.compile_seconds,
    }


def speed():
    """Against the baseline, and as a share of the rate of the device's matrix product."""
    units = _binary_units()
    cases = [
        TimedSum(BINARY, jax.nn.softplus, units, scale=0.3, work=2 * 784),
        TimedSum(BINARY, jax.nn.softplus, units - 2, scale=30, work=2 * 784),
        TimedSum(BINARY, jax.nn.softplus, units - 1, scale=0.3, work=8 * 784, with_gradient=True),
        TimedSum(CATEGORICAL, baseline.categorical(20), units - 1, scale=0.3, work=540),
        TimedSum(GAUSSIAN, baseline.gaussian, min(units + 3, 30), scale=0.05, work=1),
    ]
    yield from map(_against_the_baseline, cases)

    # This sum is far too long for the baseline.
    params = random_model(GAUSSIAN, _gaussian_units(), 0.05)
    (ours,) = interleave(partial(_jitted_log_z(), params), rounds=1)
    yield {
        "sum": f"{GAUSSIAN} × {_gaussian_units()}, scale 0.05",
        "ms": 1e3 * ours.seconds,
        "share of the product's rate": 2 ** _gaussian_units() / ours.seconds / product_rate(),
        "compile s": ours.compile_seconds,
    }


def main():
    if "--compile-only" in sys.argv:
        sys.argv.remove("--compile-only")
        # The plugin must not look for a card.
        jax.config.update("jax_platforms", "cpu")
        harness.main(h100.__doc__, *h100.SECTIONS)
        return
    report = harness.main(__doc__, accuracy, tiles, speed)
    if any(row["verdict"] != "ok" for row in report.get("accuracy", [])):
        sys.exit("A kernel is wrong on this device. Please report the tables above.")


if __name__ == "__main__":
    main()
