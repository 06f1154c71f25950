"""A model holds its connections, and every function means the model with 0 outside them."""

import copy
import pickle

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit

import jrbm
from tests import oracle
from tests.oracle import assert_close

KEY = jax.random.key(0)
RING = np.subtract.outer(np.arange(8), np.arange(8)) % 8 < 3
DENSE = oracle.random_model(8, 8)
MASKED = DENSE.replace(connections=RING)
ZEROED = DENSE.replace(weights=DENSE.weights * RING)
STATES = oracle.states(8)
ROWS = STATES[[3, 77, 200]]

FUNCTIONS = {
    "energy": lambda params: jrbm.energy(params, ROWS, ROWS[::-1]),
    "free_energy": lambda params: jrbm.free_energy(params, ROWS),
    "hidden_mean": lambda params: jrbm.hidden_mean(params, ROWS),
    "visible_mean": lambda params: jrbm.visible_mean(params, ROWS),
    "conditionals": lambda params: jrbm.conditionals(params, ROWS),
    "log_pseudolikelihood": lambda params: jrbm.log_pseudolikelihood(params, ROWS),
    "couplings": lambda params: jrbm.couplings(params, ROWS),
    "gibbs": lambda params: jrbm.gibbs(KEY, params, ROWS, num_steps=3),
    "sample_hidden": lambda params: jrbm.sample_hidden(KEY, params, ROWS),
    "sample_visible": lambda params: jrbm.sample_visible(KEY, params, ROWS),
    "transpose": lambda params: jrbm.transpose(params).weights,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_weights_outside_the_connections_count_as_zero(name):
    function = FUNCTIONS[name]
    assert not np.allclose(function(DENSE), function(ZEROED))
    assert_close(function(MASKED), function(ZEROED))
    with_nan = MASKED.replace(weights=np.where(RING, DENSE.weights, np.nan))
    assert_close(function(with_nan), function(ZEROED))


def test_traced_weights_outside_the_connections_have_no_gradient():
    def score(params):
        return jrbm.log_pseudolikelihood(params, ROWS).sum() + jrbm.energy(params, ROWS, ROWS).sum()

    value, gradient = jax.jit(jax.value_and_grad(score))(MASKED)
    assert_close(value, score(ZEROED), atol=1e-4)
    np.testing.assert_array_equal(gradient.weights != 0, RING)
    np.testing.assert_array_equal(gradient.connections, RING)


def test_probabilities_and_both_samplers_give_one_answer():
    params = jrbm.init(KEY, 8, 8, scale=1.0).replace(connections=RING)
    p = np.exp(oracle.log_p(params.replace(weights=params.weights * RING)))
    log_z = jrbm.log_partition(params)
    assert_close(np.exp(-jrbm.free_energy(params, STATES) - log_z), p, atol=1e-6)
    exact = jrbm.sample(KEY, params, 4000)
    chains = jrbm.gibbs(KEY, params, np.zeros((4000, 8)), num_steps=30)
    assert_close([np.mean(exact, 0), np.mean(chains, 0)], [p @ STATES] * 2, atol=0.035)


def test_init_keeps_the_mask_and_zeroes_the_other_weights():
    params = jrbm.init(KEY, 8, 8, connections=RING, data=ROWS)
    np.testing.assert_array_equal(params.connections, RING)
    np.testing.assert_array_equal(params.weights != 0, RING)


def test_transpose_transposes_the_mask():
    mask = RING[:, :5]
    params = oracle.random_model(8, 5).replace(connections=mask)
    turned = jrbm.transpose(params)
    np.testing.assert_array_equal(turned.connections, mask.T)
    expected = expit(params.visible_bias + oracle.states(5) @ (params.weights * mask).T)
    assert_close(jrbm.hidden_mean(turned, oracle.states(5)), expected)


def test_the_repr_counts_the_connections_and_only_their_weights():
    params = oracle.M.replace(connections=[[1, 0], [1, 0]])
    expected = "RBM(2 visible × 2 hidden, float32, weights from 0.5 to 1, 2 of 4 connections)"
    assert repr(params) == expected
    assert "2 of 4 connections" in repr(jax.tree.map(np.shape, params))


@pytest.mark.parametrize(
    "form",
    [np.ndarray.tolist, np.float32, np.asfortranarray, jax.numpy.asarray, scipy.sparse.csr_array],
)
def test_a_mask_may_come_in_any_form(form):
    connections = DENSE.replace(connections=form(RING)).connections
    assert connections.dtype == bool
    np.testing.assert_array_equal(connections, RING)


@pytest.mark.parametrize(
    ("connections", "message"),
    [
        (np.ones((3, 5)), "transposed"),
        (np.ones((5, 1)), r"each weight: \(5, 3\)"),
        (np.ones(3), "each weight"),
        (True, "each weight"),
        (np.full((5, 3), 0.5), r"connections\[0, 0\] is 0.5.*weights != 0"),
        (np.full((5, 3), np.nan), "is nan"),
        (np.full((5, 3), "yes"), "real numbers or booleans"),
    ],
)
def test_bad_masks(connections, message):
    with pytest.raises(ValueError, match=message):
        jrbm.log_partition(oracle.random_model(5, 3).replace(connections=connections))
    with pytest.raises(ValueError, match=message):
        jrbm.init(KEY, 5, 3, connections=connections)


def test_a_traced_mask_is_refused():
    with pytest.raises(ValueError, match="traced, but must be concrete"):
        jax.jit(lambda mask: DENSE.replace(connections=mask))(RING)


COPIES = {
    "itself": lambda params: params,
    "pickle": lambda params: pickle.loads(pickle.dumps(params, protocol=4)),
    "newest pickle": lambda params: pickle.loads(pickle.dumps(params, protocol=5)),
    "deepcopy": copy.deepcopy,
    "replace": lambda params: params.replace(hidden_bias=params.hidden_bias + 1),
    "tree map": lambda params: jax.tree.map(np.copy, params),
    "transposed twice": lambda params: jrbm.transpose(jrbm.transpose(params)),
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("is_writeable", [True, False])
def test_nobody_can_change_a_mask(name, is_writeable):
    # It is large enough for NumPy to unpickle it without a copy.
    expected = np.random.default_rng(0).random((60, 40)) < 0.5
    callers = expected.copy()
    callers.setflags(write=is_writeable)
    params = COPIES[name](oracle.random_model(60, 40).replace(connections=callers))
    callers.setflags(write=True)
    callers[:] = False
    np.testing.assert_array_equal(params.connections, expected)
    with pytest.raises(ValueError, match="read-only"):
        params.connections[0, 0] = True
    with pytest.raises(ValueError, match="WRITEABLE"):
        params.connections.setflags(write=True)


def test_two_masks_do_not_share_a_program():
    score = jax.jit(jrbm.free_energy)
    for mask in (RING, ~RING):
        expected = jrbm.free_energy(DENSE.replace(weights=DENSE.weights * mask), ROWS)
        assert_close(score(DENSE.replace(connections=mask), ROWS), expected)
