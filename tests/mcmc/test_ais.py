from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import jrbm
from tests import oracle
from tests.oracle import M, assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


def estimate(params, **options):
    weights = jrbm.ais(KEY, params, num_chains=200_000, **options).log_weights
    return jax.nn.logsumexp(weights) - np.log(200_000)


@pytest.mark.parametrize("betas", [[0, 1], [0, 0.5, 1], [0, 0, 0.9, 0.9, 1]])
@pytest.mark.parametrize("base_logits", [None, [1, -0.5]])
def test_weights_are_unbiased_with_any_schedule(betas, base_logits):
    assert_close(estimate(M, betas=betas, base_logits=base_logits), oracle.M_LOG_Z, atol=0.015)


def test_units_that_are_never_on():
    params = oracle.random_model(4, 3)
    params.visible_bias[0] = params.hidden_bias[1] = -np.inf
    assert_close(estimate(params, betas=[0, 0.3, 0.6, 1]), oracle.log_z(params), atol=0.015)


def test_the_gradient_is_that_of_log_z():
    gradient = jax.jit(jax.grad(lambda params: estimate(params, betas=[0, 0.5, 1])))(M)
    oracle.assert_fields_close(gradient, oracle.moments(M), atol=0.01)


def test_weights_outside_the_connections_count_as_zero():
    connections = np.array([[True, False], [True, True]])
    masked = M.replace(weights=M.weights * connections)
    run = partial(estimate, betas=[0, 0.5, 1])
    log_z, gradient = jax.value_and_grad(run)(M.replace(connections=connections))
    assert_close(log_z, oracle.log_z(masked), atol=0.015)
    assert_close(gradient.weights, oracle.moments(masked)[0] * connections, atol=0.01)
    assert gradient.weights[0, 1] == 0


def test_jit_vmap_and_progress_agree():
    def run(key, progress=False):
        betas = np.linspace(0, 1, 20)
        return jrbm.ais(key, M, num_chains=8, betas=betas, progress=progress).log_weights

    keys = jax.random.split(KEY, 2)
    np.testing.assert_array_equal(run(keys[1]), run(keys[1], True))
    assert_close(jax.jit(jax.vmap(run))(keys)[1], run(keys[1]))


@pytest.mark.optimised
def test_a_long_run_loses_nothing_to_rounding():
    params = jrbm.RBM(np.zeros((1, 1)), np.zeros(1), np.full(1, 3000.0))
    result = jrbm.ais(KEY, params, num_chains=1, betas=np.linspace(0, 1, 200_000))
    assert_close(logsumexp(result.log_weights), 3000 + np.log(2), atol=2e-3)


def test_memory_grows_only_by_the_schedule():
    def bytes_for(steps):
        run = jax.jit(lambda betas: jrbm.ais(KEY, M, num_chains=500, betas=betas))
        return run.lower(np.zeros(steps)).compile().memory_analysis().temp_size_in_bytes

    assert bytes_for(100_000) - bytes_for(10) < 16 * 100_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"betas": [0.1, 1]}, "from 0 to 1"),
        ({"betas": [0, 0.9]}, "from 0 to 1"),
        ({"betas": [0, 0.7, 0.3, 1]}, "from 0 to 1"),
        ({"betas": [0, np.nan, 1]}, "from 0 to 1"),
        ({"betas": 100}, "two or more"),
        ({"num_chains": 0}, "num_chains"),
        ({"base_logits": [0]}, "one logit for each"),
        ({"base_logits": [0, -np.inf]}, "Clip"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        jrbm.ais(KEY, M, **{"num_chains": 2, "betas": [0, 1]} | options)


def test_bad_traced_values_give_nan():
    run = jax.jit(lambda params, betas: jrbm.ais(KEY, params, num_chains=3, betas=betas))
    assert np.isnan(run(M, np.array([0, 0.5])).log_weights).all()
    broken = M.replace(hidden_bias=np.float32([0, np.inf]))
    assert np.isnan(run(broken, np.array([0, 1.0])).log_weights).all()
