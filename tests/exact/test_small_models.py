"""Small sums inside a user's `jit`, which take their log weights from the user's own weights."""

import jax
import numpy as np
import pytest

import jrbm
from tests import oracle
from tests.oracle import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.runs_long]


@pytest.mark.parametrize("shape", [(7, 4), (4, 7)])
def test_a_batch_of_biases_of_every_size(shape):
    """The models of one batch flip other units, and some have huge biases or impossible states."""
    rng = np.random.default_rng(0)
    weights = oracle.random_model(*shape).weights
    values = np.float32([-np.inf, -1e9, -20, -1, 0.5, 3, 20, 1e9])
    visible, hidden = (rng.choice(values, (12, size)) for size in shape)
    rows = np.float32(visible > 0)
    rows[:, 0] = 1 - rows[:, 0]
    visible[:, 0] = rng.normal(size=12)

    def log_p(visible_bias, hidden_bias, row):
        return jrbm.log_marginal(jrbm.RBM(weights, visible_bias, hidden_bias), row)

    found, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_p)))(visible, hidden, rows)
    for index, row in enumerate(rows):
        # In float64 a bias of 100 acts as one of 1e9, and leaves the other digits alone.
        biases = [np.minimum(bias[index], 100) for bias in (visible, hidden)]
        model = jrbm.RBM(weights, *biases)
        expected, _ = oracle.given(model, row, np.ones(len(row), bool))
        assert_close(found[index], expected, 2e-5)
        assert_close(slopes[index], row - oracle.moments(model)[1], 2e-5)


def test_only_the_models_of_a_batch_that_float32_cannot_resolve_are_nan():
    params = oracle.random_model(5, 3)

    def log_p(scale):
        return jrbm.log_marginal(params.replace(weights=scale * params.weights), np.ones(5))

    found = jax.jit(jax.vmap(log_p))(np.float32([1, 1e6]))
    assert_close(found[0], oracle.log_p(params)[-1])
    assert np.isnan(found[1])
