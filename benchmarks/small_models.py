"""Small models inside a user's `jit`, against the formula in three lines of plain JAX."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jrbm
from benchmarks import harness
from benchmarks.harness import Timing, interleave, random_model

SHAPES = [(6, 4), (32, 8), (64, 10), (64, 12), (784, 4), (784, 8), (784, 12), (64, 14), (784, 14)]
BATCH = 256
# A batch of larger sums takes the formula gigabytes.
MOST_BATCHED_TERMS = 2**26


def formula_log_z(params):
    count = len(params.hidden_bias)
    h = np.float32(np.arange(2**count)[:, None] >> np.arange(count) & 1)
    inputs = params.visible_bias + h @ params.weights.T
    return jax.nn.logsumexp(h @ params.hidden_bias + jax.nn.softplus(inputs).sum(-1))


def formula_free_energy(params, v):
    inputs = params.hidden_bias + v @ params.weights
    return -(v @ params.visible_bias) - jax.nn.softplus(inputs).sum(-1)


def formula_log_p(params, v):
    return -formula_free_energy(params, v) - formula_log_z(params)


def _tasks(log_z, log_p, free_energy):
    """Each takes a model, 256 rows, and 256 visible biases."""

    def likelihood_gradient(params, v):
        return jax.grad(lambda params: log_p(params, v).mean())(params)

    def batched_log_z(params, v, biases):
        return jax.vmap(lambda bias: log_z(params.replace(visible_bias=bias)))(biases)

    def batched_gradient(params, v, biases):
        def loss(params, biases):
            score = jax.vmap(lambda bias, row: log_p(params.replace(visible_bias=bias), row))
            return score(biases, v).mean()

        gradient, of_biases = jax.grad(loss, (0, 1))(params, biases)
        return gradient.weights, gradient.hidden_bias, of_biases

    return {
        "log Z": lambda params, v, biases: log_z(params),
        "gradient": lambda params, v, biases: likelihood_gradient(params, v),
        "vmap log Z": batched_log_z,
        "vmap gradient": batched_gradient,
        "free energy": lambda params, v, biases: free_energy(params, v),
    }


OURS = _tasks(jrbm.log_partition, jrbm.log_marginal, jrbm.free_energy)
FORMULA = _tasks(formula_log_z, formula_log_p, formula_free_energy)


def arguments(num_visible, num_hidden, num_rows=BATCH):
    rng = np.random.default_rng(0)
    v = jnp.asarray(rng.integers(2, size=(num_rows, num_visible)), "float32")
    biases = jnp.asarray(0.3 * rng.normal(size=(BATCH, num_visible)), "float32")
    return random_model(num_visible, num_hidden), v, biases


def compare(ours, formula, *args):
    calls = [partial(jax.jit(function), *args) for function in (ours, formula)]
    _, probe = interleave(*calls, rounds=1, check=True)
    count = int(np.clip(0.01 / probe.seconds, 1, 50))
    mine, theirs = interleave(*calls, rounds=7 if count > 1 else 3, repeats=(count, count))
    target = 0.9 if theirs.seconds > 1e-4 else "none"
    return {"formula ms": 1e3 * theirs.seconds, "speed": theirs.over(mine), "target": target}


def later_calls():
    """Times as fast as the formula. The target holds wherever the formula takes over 0.1 ms."""
    for num_visible, num_hidden in SHAPES:
        args = arguments(num_visible, num_hidden)
        for task in OURS:
            if "vmap" in task and BATCH * num_visible * 2**num_hidden > MOST_BATCHED_TERMS:
                continue
            row = {"model": f"{num_visible}×{num_hidden}", "task": task}
            yield row | compare(OURS[task], FORMULA[task], *args)
    task = "free energy"
    row = {"model": "784×500, 1,024 rows", "task": task}
    yield row | compare(OURS[task], FORMULA[task], *arguments(784, 500, 1024))


def classifier():
    """The gradient of log p(label | 64 pixels) over 256 rows, with 100 hidden units."""
    rng = np.random.default_rng(0)
    params = random_model(jrbm.Mixed(jrbm.Binary(64), jrbm.Categorical(1, 10)), 100, 0.1)
    rows = np.c_[rng.integers(2, size=(BATCH, 64)), rng.integers(10, size=BATCH)]
    pixels = np.arange(65) < 64

    def formula(params, v):
        from_pixels = params.hidden_bias + v[:, :64] @ params.weights[:64]
        inputs = from_pixels[:, None] + params.weights[64:]
        logits = params.visible_bias[64:] + jax.nn.softplus(inputs).sum(-1)
        labels = v[:, 64:].astype(int)
        return jnp.take_along_axis(jax.nn.log_softmax(logits), labels, 1).mean()

    def with_given(params, v):
        return jrbm.log_marginal(params, v, given=pixels).mean()

    def with_free_energies(params, v):
        return (jrbm.free_energy(params, v, observed=pixels) - jrbm.free_energy(params, v)).mean()

    for name, ours in [("given=", with_given), ("two free energies", with_free_energies)]:
        row = compare(jax.grad(ours), jax.grad(formula), params, jnp.asarray(rows, "float32"))
        yield {"written with": name} | row


_CHILD = """import sys, functools, jax
from benchmarks import harness, small_models
side, task, *shape = sys.argv[1:]
args = small_models.arguments(*map(int, shape))
print(harness.seconds(functools.partial(jax.jit(getattr(small_models, side)[task]), *args)))"""


def first_calls():
    """Times as long as the formula, each in a fresh process. The target is the most."""

    def seconds(*case):
        command = [sys.executable, "-c", _CHILD, *map(str, case)]
        return float(subprocess.check_output(command, cwd=Path(__file__).parent.parent))

    for shape in [(6, 4), (64, 10), (784, 8)]:
        for task in ("log Z", "gradient"):
            rounds = [
                [seconds(side, task, *shape) for side in ("OURS", "FORMULA")] for _ in range(3)
            ]
            ours, formula = (Timing(times[0], list(times)) for times in zip(*rounds, strict=True))
            row = {"model": "{}×{}".format(*shape), "task": task, "formula s": formula.seconds}
            yield row | {"ratio": ours.over(formula), "target": 2}


if __name__ == "__main__":
    harness.main(__doc__, later_calls, classifier, first_calls)
