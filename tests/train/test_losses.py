"""The contrastive loss and the pseudo-likelihood."""

import jax
import numpy as np
import pytest

import jrbm
from tests import oracle
from tests.oracle import M, assert_close

PARAMS = oracle.random_model(5, 3)
V = oracle.states(5)


def test_the_loss_is_a_difference_of_free_energies():
    assert_close(jrbm.contrastive_loss(M, [[1, 1]], [[0, 0]]), -1.01517436)
    assert "Only its gradient has meaning" in jrbm.contrastive_loss.__doc__


def test_no_gradient_flows_through_the_negatives():
    slopes = jax.grad(jrbm.contrastive_loss, (1, 2))(M, np.full((1, 2), 0.5), np.full((1, 2), 0.5))
    assert slopes[0].all()
    assert not slopes[1].any()


def test_weighted_rows_act_as_repeated_rows():
    weighted = jax.jit(jrbm.contrastive_loss)(PARAMS, V[:3], V, sample_weight=np.array([2, 0, 1]))
    assert_close(weighted, jrbm.contrastive_loss(PARAMS, V[[0, 0, 2]], V))


def test_bad_traced_weights_give_nan():
    for weights in ([0, 0], [-1, 2], [1, np.inf]):
        assert np.isnan(
            jax.jit(jrbm.contrastive_loss)(PARAMS, V[:2], V, sample_weight=np.array(weights))
        )


@pytest.mark.parametrize("bias", [0.3, 1e9, -np.inf])
def test_pseudolikelihood_against_the_joint_table(bias):
    params = oracle.random_model(5, 3)
    params.hidden_bias[0] = bias
    log_p = oracle.log_p(params)
    expected = sum(log_p - np.logaddexp(log_p, log_p[np.arange(32) ^ 2**i]) for i in range(5))
    assert_close(jax.jit(jrbm.log_pseudolikelihood)(params, V.reshape(2, 16, 5)).ravel(), expected)


def test_pseudolikelihood_has_the_right_scale():
    zeros = jrbm.RBM(np.zeros((900, 700)), np.zeros(900), np.zeros(700))
    assert_close(jrbm.log_pseudolikelihood(zeros, np.eye(900)[:7]), -900 * np.log(2), rtol=1e-6)
    assert_close(jrbm.log_pseudolikelihood(M, [1, 0]), -1.63036585)
    never_on = jrbm.RBM([[1]], [-np.inf], [0])
    assert_close(jrbm.log_pseudolikelihood(never_on, [[0], [1]]), [0, -np.inf])


def test_pseudolikelihood_and_its_gradient_have_bounded_memory():
    mean = jax.value_and_grad(lambda params, v: jrbm.log_pseudolikelihood(params, v).mean())
    lowered = jax.jit(mean).lower(oracle.random_model(784, 500), np.zeros((10_000, 784), bool))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 3e8
