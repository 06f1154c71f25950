"""Small sums inside a user's `jit`, which take their log weights from the user's own weights."""

import jax
import numpy as np
import pytest

import jrbm
from tests import oracle
from tests.oracle import assert_close

pytestmark = pytest.mark.slow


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


@pytest.mark.parametrize("width", [1, 5, 9, 37, 65, 203])
def test_layers_that_do_not_fill_their_last_piece(width):
    """A compiled sum cuts a layer into pieces of whole vectors, and pads the last."""
    value_and_gradient = jax.jit(jax.value_and_grad(jrbm.log_partition))
    for seed, scale in enumerate([0.01, 1, 30]):
        params = oracle.random_model(width, 3, scale, seed)
        log_z, moments = oracle.summed(params)
        found, gradient = value_and_gradient(params)
        assert_close(found, log_z, oracle.tolerance(params, log_z))
        oracle.assert_fields_close(gradient, moments, 2e-4)


@pytest.mark.parametrize("width", [5, 9, 65])
def test_a_bad_value_in_any_column_spoils_its_own_row_alone(width):
    rows = np.vstack([2 * np.eye(width), np.ones(width)])
    found = jax.jit(jrbm.free_energy)(oracle.random_model(width, 3), rows)
    assert np.isnan(found).tolist() == [True] * width + [False]


def test_units_that_are_nearly_always_off_keep_their_digits():
    params = jrbm.RBM(np.zeros((1, 20)), np.zeros(1), np.full(20, -30.0))
    found = jax.jit(jrbm.free_energy)(params, np.zeros(1))
    assert_close(found, -20 * np.exp(-30), atol=0, rtol=1e-5)
