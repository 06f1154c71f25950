"""Checks, tunes and times every kernel on the default device, in under eight minutes.

It needs no files and no network. Sizes follow the speed of the device's matrix product.
"""

import functools
import math
import os
import sys
import time
from functools import partial
from unittest import mock

import jax
import numpy as np

import jrbm
from benchmarks import baseline, harness
from benchmarks.harness import interleave, product_rate, random_model

# The sweep starts no new shape after this long.
SWEEP_SECONDS = 100
KINDS = {
    "binary": (jrbm.Binary(784), jax.nn.softplus),
    "categorical": (jrbm.Categorical(27, 20), baseline.categorical(20)),
    "gaussian": (jrbm.Gaussian(64), baseline.gaussian),
}


def _value(gradient=False):
    """A new function each time, so that it is traced with the present JRBM_TILES."""
    function = partial(jrbm.log_partition, max_units=50)
    return jax.jit(jax.value_and_grad(function) if gradient else function)


@functools.cache
def _units():
    """20 on two cores, and 28 on a large card."""
    return int(np.clip(20 + math.log2(product_rate() / 4e10), 18, 28))


def _gaussian_units():
    return 46 if _units() == 28 else _units() + 14


def _in_float64(kind, params):
    """log Z and its gradient in the weights, in NumPy."""
    w, b, c = (np.float64(leaf) for leaf in jax.tree.leaves(params)[:3])
    h = np.arange(2 ** len(c))[:, None] >> np.arange(len(c)) & 1
    x = b + h @ w.T
    if kind == "gaussian":
        logs, means = x**2 / 2, x
    else:
        options = np.stack([x, 0 * x], -1) if kind == "binary" else x.reshape(len(h), -1, 20)
        logs = np.logaddexp.reduce(options, axis=-1)
        means = np.exp(x - np.repeat(logs, x.shape[1] // logs.shape[1], axis=1))
    log_weights = h @ c + logs.sum(1)
    log_z = np.logaddexp.reduce(log_weights)
    return log_z, (means.T * np.exp(log_weights - log_z)) @ h


def accuracy():
    """Each kernel against float64. The scales take it from its fastest form to its last."""
    for kind, (layer, _) in KINDS.items():
        function = _value(gradient=True)
        for scale in (0.1, 3, 8, 30):
            params = random_model(layer, 13, scale)
            (found, gradient), (log_z, slopes) = function(params), _in_float64(kind, params)
            size = sum(float(abs(leaf).sum()) for leaf in jax.tree.leaves(params))
            error = abs(float(found) - log_z) / (2e-6 * (1 + abs(log_z)) + 1e-7 * size)
            off = float(abs(gradient.weights - slopes).max() / max(1, abs(slopes).max()))
            yield {
                "kernel": kind,
                "scale": scale,
                "error of log Z, over its bound": error,
                "error of the gradient": off,
                "verdict": "ok" if error <= 1 and off < 1e-4 * max(1, scale) else "WRONG",
            }


def _sweep(params, shapes, deadline):
    calls = {}
    for shape in ["", *shapes]:
        if shape and time.monotonic() > deadline:
            print(f"Out of time before {shape}.", file=sys.stderr)
            break
        with mock.patch.dict(os.environ, JRBM_TILES=shape):
            try:
                calls[shape] = partial(_value().lower(params).compile(), params)
                np.testing.assert_allclose(calls[shape](), calls[""](), rtol=4e-6)
            except jax.errors.JaxRuntimeError as error:
                print(f"{shape} failed: {str(error).splitlines()[0]}", file=sys.stderr)
                calls.pop(shape, None)
    timings = interleave(*calls.values())
    best = min(timings, key=lambda timing: timing.over(timings[0]))
    for shape, timing in zip(calls, timings, strict=True):
        yield {
            "layer": str(params.visible),
            "JRBM_TILES": shape or "(default)",
            "ms": 1e3 * timing.seconds,
            "speed": timings[0].over(timing),
            "best": "*" * (timing is best),
        }


def tiles():
    """To apply a shape, set JRBM_TILES to it. Join those of two layers with a comma."""
    on_cpu, deadline = jax.default_backend() == "cpu", time.monotonic() + SWEEP_SECONDS
    sides = (10, 12) if on_cpu else (11, 12, 14)
    gaussian = random_model(KINDS["gaussian"][0], _gaussian_units() - (0 if on_cpu else 4), 0.05)
    yield from _sweep(gaussian, [f"product_bits={bits}" for bits in sides], deadline)
    states, lanes = ((16, 20), (16, 32)) if on_cpu else ((19, 23, 25), (32, 256, 1024))
    shapes = [f"state_bits={bits},term_bits={bits + 10}" for bits in states]
    shapes += [f"lanes={count}" for count in lanes] + ["low_bits=8", "low_bits=12"]
    yield from _sweep(random_model(KINDS["binary"][0], _units()), shapes, deadline)


def speed():
    """Against the baseline, and as a share of the rate of the device's matrix product."""
    units = _units()
    # The last number is the multiply-adds that each state needs at the least.
    for kind, scale, gradient, count, work in [
        ("binary", 0.3, False, units, 2 * 784),
        ("binary", 30, False, units - 2, 2 * 784),
        ("binary", 0.3, True, units - 1, 8 * 784),
        ("categorical", 0.3, False, units - 1, 540),
        ("gaussian", 0.05, False, min(units + 3, 30), 1),
    ]:
        params = random_model(KINDS[kind][0], count, scale)
        theirs = partial(baseline.log_partition, normaliser=KINDS[kind][1], checkpoint=gradient)
        theirs = jax.jit(jax.value_and_grad(theirs) if gradient else theirs)
        calls = partial(_value(gradient), params), partial(theirs, params)
        ours, plain = interleave(*calls, rounds=2, check=True, repeats=(3, 1))
        yield {
            "sum": f"{params.visible} × {count}, scale {scale}{', with gradient' * gradient}",
            "ms": 1e3 * ours.seconds,
            "times the baseline": plain.over(ours),
            "share of the product's rate": work * 2**count / ours.seconds / product_rate(),
            "compile s": ours.compile_seconds,
        }
    params = random_model(KINDS["gaussian"][0], _gaussian_units(), 0.05)
    (ours,) = interleave(partial(_value(), params), rounds=1)
    yield {
        "sum": f"{params.visible} × {_gaussian_units()}, scale 0.05",
        "ms": 1e3 * ours.seconds,
        "share of the product's rate": 2 ** _gaussian_units() / ours.seconds / product_rate(),
        "compile s": ours.compile_seconds,
    }


if __name__ == "__main__":
    report = harness.main(__doc__, accuracy, tiles, speed)
    if any(row["verdict"] != "ok" for row in report.get("accuracy", [])):
        sys.exit("A kernel is wrong on this device. Please report the tables above.")
