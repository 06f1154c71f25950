"""With real-valued hidden units, a question is about the visible layer unless it says otherwise."""

import jax
import numpy as np
import pytest
from scipy.special import rel_entr

import jrbm
from tests.joint import MODELS
from tests.oracle import assert_close

REAL_HIDDEN = ["gaussian", "rectified", "double"]


def test_a_lattice_of_spins():
    chain = np.eye(3, k=1) + np.eye(3, k=-1)
    lattice = np.kron(chain, np.eye(3)) + np.kron(np.eye(3), chain)
    p, _ = jrbm.from_ising(0.4 * lattice, np.full(9, 0.1))
    q, _ = jrbm.from_ising(0.2 * lattice, np.full(9, 0.1))
    answers = [jrbm.entropy(p), jrbm.most_probable(p).log_p[0], jrbm.kl_divergence(p, q)]
    assert_close(answers, [4.768, -1.719, 0.322], 1e-3)


@pytest.mark.parametrize("kind", REAL_HIDDEN)
def test_entropy_and_divergence(kind):
    p = MODELS[kind]()
    q = MODELS[kind](seed=1)
    of_p = p.given().p.sum(1)
    assert_close(jrbm.entropy(p.params), -of_p @ np.log(of_p), 2e-5)
    expected = rel_entr(of_p, q.given().p.sum(1)).sum()
    assert_close(jrbm.kl_divergence(p.params, q.params), expected, 2e-5)


def assert_ranked(states, log_p, all_states, probabilities):
    order = np.argsort(-probabilities)[: len(log_p)]
    assert_close(log_p, np.log(probabilities[order]), 2e-5)
    np.testing.assert_array_equal(states, all_states[order])


@pytest.mark.parametrize("has_evidence", [False, True])
@pytest.mark.parametrize("kind", REAL_HIDDEN)
def test_the_likeliest_states(kind, has_evidence):
    truth = MODELS[kind](scale=0.7)
    row = np.full(truth.params.layer.num_columns, np.nan)
    evidence = {}
    if has_evidence:
        row[-1] = 1
        evidence = {"v": row, "observed": ~np.isnan(row)}
    table = truth.given(row)
    best = jrbm.most_probable(truth.params, k=4, **evidence)
    assert_ranked(best.visible, best.log_p, table.v, table.p.sum(1))


def test_either_layer_of_a_discrete_model_can_be_ranked_alone():
    truth = MODELS["categorical"]()
    table = truth.given()
    best = jrbm.most_probable(truth.params, k=5, layer="visible")
    assert_ranked(best.visible, best.log_p, table.v, table.p.sum(1))
    best = jrbm.most_probable(truth.params, k=5, layer="hidden")
    assert_ranked(best.hidden, best.log_p, table.h, table.p.sum(0))


@pytest.mark.slow
def test_the_gradient_of_the_best_log_p():
    truth = MODELS["gaussian"]()
    gradient = jax.jit(jax.grad(lambda params: jrbm.most_probable(params).log_p[0]))(truth.params)
    expected = truth.slopes(lambda: np.log(truth.given().p.sum(1).max()))
    for found, wanted in zip(jax.tree.leaves(gradient), expected, strict=True):
        assert_close(found, wanted, 1e-4)


def test_a_divergence_between_models_with_other_connections():
    p = MODELS["binary"]()
    q = MODELS["binary"](seed=1)
    masks = [np.eye(6, dtype=bool), np.eye(6, k=1, dtype=bool)]
    models = [x.params.replace(connections=mask) for x, mask in zip((p, q), masks, strict=True)]
    p.w *= masks[0]
    q.w *= masks[1]
    expected = rel_entr(p.given().p, q.given().p).sum()
    # Too few units to list a layer, so the sums must follow the connections.
    assert_close(jrbm.kl_divergence(*models, max_units=4), expected, 2e-5)


@pytest.mark.parametrize("outlier", [100, 1e5])
def test_runners_up_given_an_outlier(outlier):
    weights = [[1, 2, 0], [0, 0, 0]]
    params = jrbm.RBM(weights, [0, 0], [0, 0, 0.5], jrbm.Gaussian(2))
    evidence = {"v": [outlier, np.nan], "observed": [True, False]}
    best = jrbm.most_probable(params, k=6, layer="hidden", **evidence)
    third_unit = np.tile([0.5, 0], 3) - np.logaddexp(0, 0.5)
    assert_close(best.log_p, third_unit - outlier * np.repeat([0, 1, 2], 2), 1e-5, 1e-6)
    np.testing.assert_array_equal(best.hidden[::2], [[1, 1, 1], [0, 1, 1], [1, 0, 1]])
