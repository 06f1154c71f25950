"""A row's result does not depend on the batch around it, in the code that users get.

A lone row of these models runs in NumPy, so no fault of the compiler can reach both sides.
"""

import jax
import numpy as np
import pytest

import jrbm
from tests.joint import Joint
from tests.oracle import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.optimised]

# Between them: every kind of unit on each side that it can take, and sums on both sides of the
# sizes at which rows share one capacity, leave the direct solver, and take a fast kernel.
MODELS = {
    "binary": (["b"] * 6, ["b"] * 4),
    "categorical": ([3, "b", 4, "b", 3, 5], ["b", 3, "b", "b"]),
    "sheared": (["b"] + ["g"] * 8, ["b"] * 12),
    "mixed": (["g", "b", 3] * 22, ["b"] * 12),
    "real hidden": (["b", 3, "b", "b"], ["r", "d", "g", "b"]),
}


def rows_with_holes(params, count, rng):
    """Some rows have no hole, some a few, and some little else."""
    v = np.asarray(jrbm.gibbs(jax.random.key(0), params, np.zeros(params.layer.num_columns)))
    v = np.asarray(jrbm.sample_visible(jax.random.key(1), params, hidden_for(params, v, count)))
    shares = rng.choice([0, 0.03, 0.8], (count, 1))
    return v, rng.random(v.shape) >= shares


def hidden_for(params, v, count):
    return jrbm.sample_hidden(jax.random.key(2), params, np.tile(v, (count, 1)))


def score_and_fill(params, v, observed):
    log_weight = jrbm.log_marginal(params, v, observed=observed, log_z=0.0)
    return log_weight, jrbm.impute(params, v, observed)


def assert_as_alone(params, v, observed, batch, rows):
    for row in rows:
        alone = score_and_fill(params, v[row], np.broadcast_to(observed, v.shape)[row])
        for in_batch, expected in zip(batch, alone, strict=True):
            assert_close(np.asarray(in_batch)[row], expected, 2e-4, 1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_rows_with_their_own_holes(name):
    """Up to 24 rows go one by one, and a compiled batch holds up to 256."""
    params = Joint(*MODELS[name], 0.3, sheared=name == "sheared").params
    v, observed = rows_with_holes(params, 900, np.random.default_rng(0))
    for count in (24, 90, 900):
        batch = score_and_fill(params, v[:count], observed[:count])
        assert_as_alone(params, v, observed, batch, [0, 1, 2, count // 2, count - 1])


@pytest.mark.parametrize("name", MODELS)
def test_rows_with_one_mask_under_jit(name):
    params = Joint(*MODELS[name], 0.3, seed=1, sheared=name == "sheared").params
    v, _ = rows_with_holes(params, 64, np.random.default_rng(1))
    observed = np.arange(v.shape[1]) < v.shape[1] - 1
    batch = jax.jit(lambda params, v: score_and_fill(params, v, observed))(params, v)
    assert_as_alone(params, v, observed, batch, [0, 31, 63])


def test_the_rows_that_a_faulty_compiler_got_wrong():
    rng = np.random.default_rng(0)
    x = np.c_[rng.integers(2, size=64), rng.normal(size=(64, 8)) + rng.normal(size=(64, 1))]
    layer = jrbm.Mixed(jrbm.Binary(1), jrbm.Gaussian(8))
    params = jrbm.init(jax.random.key(0), layer, 16, data=x, correlated=True, scale=0.5)
    assert_close(jrbm.log_marginal(params, x, observed=np.arange(9) < 8)[0], -27.194, 1e-3)


def test_the_function_that_a_faulty_compiler_got_wrong():
    matrix = np.random.default_rng(0).normal(size=(4096, 3)).astype(np.float32)

    def function(v):
        return ((matrix * v[None]).sum(-1)[:, None] * matrix).sum(-1)

    uniform = jrbm.RBM(np.zeros((3, 1)), np.zeros(3), np.zeros(1))
    assert_close(jrbm.expectation(function, uniform), matrix.sum(1) ** 2 / 2, 1e-4)
