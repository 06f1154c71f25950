import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, logsumexp

import jrbm
from tests import oracle
from tests.oracle import M, assert_close

PARAMS = oracle.random_model(5, 3)
V, H = oracle.states(5), oracle.states(3)


class TestAgainstTheJointTable(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_energy(self):
        assert_close(self.variant(jrbm.energy)(PARAMS, V[:, None], H), -oracle.joint_table(PARAMS))

    @chex.variants(with_jit=True, without_jit=True)
    def test_free_energy(self):
        expected = -logsumexp(oracle.joint_table(PARAMS), axis=1)
        assert_close(self.variant(jrbm.free_energy)(PARAMS, V), expected)

    @chex.variants(with_jit=True, without_jit=True)
    def test_conditional_means(self):
        p = np.exp(oracle.joint_table(PARAMS))
        assert_close(self.variant(jrbm.hidden_mean)(PARAMS, V), p @ H / p.sum(1)[:, None])
        assert_close(self.variant(jrbm.visible_mean)(PARAMS, H), p.T @ V / p.sum(0)[:, None])

    @chex.variants(with_jit=True, without_jit=True)
    def test_log_marginal(self):
        log_p = self.variant(jrbm.log_marginal)(PARAMS, V)
        assert_close(log_p, oracle.log_p(PARAMS))
        assert_close(np.exp(log_p).sum(), 1)
        assert_close(self.variant(jrbm.log_marginal)(M, oracle.states(2)), oracle.M_LOG_P)


def test_leading_axes_are_kept():
    assert jrbm.free_energy(PARAMS, V[0]).shape == ()
    assert jrbm.log_marginal(PARAMS, V.reshape(4, 8, 5)).shape == (4, 8)
    assert jrbm.log_marginal(PARAMS, V[:0]).shape == (0,)


def softplus(c):
    return -jrbm.free_energy(jrbm.RBM(jnp.zeros((1, 1)), jnp.zeros(1), c[None]), [0])


@pytest.mark.parametrize("c", [0.0, 1.5, -20.0, 1e4, -1e4])
def test_slope_of_softplus_is_the_sigmoid(c):
    assert_close(jax.grad(softplus)(jnp.float32(c)), expit(c), atol=0, rtol=1e-6)


@pytest.mark.parametrize("c", [20.0, -20.0])
def test_curvature_does_not_cancel(c):
    assert_close(jax.hessian(softplus)(jnp.float32(c)), 2.0611536e-9, atol=0, rtol=1e-4)


def test_slope_in_the_hidden_bias_is_the_hidden_mean():
    slope = jax.grad(jrbm.free_energy)(PARAMS, V[9]).hidden_bias
    assert_close(-slope, jrbm.hidden_mean(PARAMS, V[9]))


def test_softplus_does_not_overflow():
    params = jrbm.RBM([[100], [100]], [0, 0], [0])
    assert jrbm.free_energy(params, [1, 1]) == -200
    assert_close(jrbm.log_partition(params), 200)
    chex.assert_tree_all_finite(jax.grad(jrbm.log_marginal)(params, [1, 1]))


def test_products_have_full_precision():
    params, v = jrbm.RBM(np.full((1024, 1), 1 + 2**-12), np.zeros(1024), np.zeros(1)), np.ones(1024)
    assert jrbm.free_energy(params, v) == -1024.25
    # A CPU never rounds, so also read what the program asks of a device that would.
    with jax.default_matmul_precision("bfloat16"):
        text = jax.jit(jrbm.free_energy).lower(params, v).as_text()
    assert text.count("precision = [HIGHEST, HIGHEST]") == text.count("dot_general") > 0


@pytest.mark.parametrize("field", ["visible_bias", "hidden_bias"])
@pytest.mark.parametrize("bias", [-np.inf, -1e9, 1e9])
@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_extreme_biases(field, bias, shape):
    params = oracle.random_model(*shape)
    getattr(params, field)[1] = bias
    log_p = jax.jit(jrbm.log_marginal)(params, oracle.states(shape[0]))
    assert_close(log_p, oracle.log_p(params), rtol=1e-6)
    oracle.assert_fields_close(jax.grad(jrbm.log_partition)(params), oracle.moments(params))


def test_a_unit_that_is_never_on_has_infinite_energy():
    params = dataclasses.replace(M, visible_bias=[-np.inf, 0])
    assert_close(jrbm.energy(params, [[0, 1], [1, 1]], [0, 0]), [0, np.inf])


def test_transpose_swaps_the_layers():
    assert_close(jrbm.energy(jrbm.transpose(PARAMS), H[3], V[7]), jrbm.energy(PARAMS, V[7], H[3]))


def test_init():
    data = np.random.default_rng(0).random((2500, 4)) < [0, 0.2, 0.7, 1]
    params = jrbm.init(jax.random.key(0), 4, 500, data=data, scale=0.5)
    assert_close(expit(params.visible_bias), data.mean(0).clip(1e-3, 1 - 1e-3))
    assert_close(params.weights.std(), 0.5, atol=0.03)
    assert not params.hidden_bias.any()
    assert jrbm.init(jax.random.PRNGKey(0), 2, 2, dtype=jnp.bfloat16).weights.dtype == jnp.bfloat16


def test_the_model_is_a_frozen_pytree_that_leaves_placeholders_alone():
    assert isinstance(jrbm.RBM([[1]], [0], [0]).weights, jax.Array)
    assert jax.tree.map(lambda x: list(x.shape), PARAMS).weights == [5, 3]
    assert repr(jrbm.RBM(None, 0, 0)) == "RBM(None, 0, 0)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        PARAMS.weights = None


def test_init_on_concrete_rows_compiles_nothing(caplog):
    rows = np.random.default_rng(0).normal(size=(37, 3))
    key = jax.random.key(0)
    jrbm.init(key, 1, 1)
    with jax.log_compiles():
        jrbm.init(key, jrbm.Gaussian(3), 2, data=rows, correlated=True)
    assert "Compiling" not in caplog.text
