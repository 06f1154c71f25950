"""Every way to make a model gives the same energies, and bad input gives an error."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from jrbm import ising
from tests import oracle
from tests.oracle import assert_close

J = np.array([[0, 2, 0, -1], [2, 0, 3, 0], [0, 3, 0, 0], [-1, 0, 0, 0]])
FIELDS = np.array([1, 0, -2, 4])
X = oracle.states(4)
S = 2 * X - 1
NAMES = list("dcba")
FRAME = pd.DataFrame(J, NAMES, NAMES)


@pytest.mark.parametrize(
    "model",
    [
        ising.Ising(J, FIELDS),
        ising.Ising(J.tolist(), FIELDS.tolist()),
        ising.Ising(J.astype(np.int8), FIELDS.astype(np.float16)),
        ising.Ising(sparse.csr_array(J), FIELDS),
        ising.Ising(sparse.coo_matrix(J), FIELDS),
        ising.Ising(FRAME, pd.Series(FIELDS, NAMES)),
        ising.Ising(pd.DataFrame(J, columns=NAMES), FIELDS),
        ising.Ising([3, 2, -1], FIELDS, edges=[(2, 1), (0, 1), (0, 3)]),
        ising.Ising(J).replace(fields=FIELDS),
    ],
)
def test_every_form_gives_the_same_model(model):
    assert repr(model) == "Ising(4 spins, 3 edges)"
    expected = -((S @ J) * S).sum(1) / 2 - S @ FIELDS
    np.testing.assert_array_equal(ising.energy(model, S), expected)
    assert ising.energy(model, S.reshape(2, 8, 4)).shape == (2, 8)
    assert ising.energy(model, S[3]) == expected[3]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.float32, bool])
@pytest.mark.parametrize("form", [np.asarray, sparse.csc_array, pd.DataFrame])
def test_a_qubo_of_any_dtype(dtype, form):
    q = np.random.default_rng(0).integers(0, 256, (4, 4)).astype(dtype)
    expected = ((X @ np.float64(q)) * X).sum(1)
    np.testing.assert_array_equal(ising.energy(ising.from_qubo(form(q)), X), expected)


def test_a_qubo_from_a_dictionary():
    model = ising.from_qubo({("b", "a"): 2, ("a", "b"): 1, ("b", "b"): -5})
    assert model.labels == ("a", "b")
    np.testing.assert_array_equal(ising.energy(model, oracle.states(2)), [0, -5, 0, -2])


def test_no_digit_is_lost_and_the_input_is_copied():
    couplings = np.array([2**40 + 1])
    model = ising.Ising(couplings, [1e-3, 0], edges=[(0, 1)], offset=2**40)
    couplings[0] = 0
    for copy in (model, jax.tree.map(lambda leaf: leaf, model), pickle.loads(pickle.dumps(model))):
        assert_close(ising.energy(copy, [1, 1]), -1.001, 3e-4)
    assert b"jrbm.ising.model" not in pickle.dumps(model)


def test_labels_come_from_frames_and_are_checked_in_states():
    model = ising.Ising(FRAME)
    assert model.labels == tuple(NAMES)
    assert ising.Ising(J, pd.Series(FIELDS, NAMES)).labels == tuple(NAMES)
    states = pd.DataFrame(S, columns=NAMES)
    np.testing.assert_array_equal(ising.energy(model, states), ising.energy(model, S))
    with pytest.raises(ValueError, match=r"labels of states do not match.*model\.labels"):
        ising.energy(model, states[NAMES[::-1]])


MODEL = ising.Ising(J)
BATCH = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), MODEL)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ising.Ising([[0, 1], [2, 0]]), r"not symmetric, at \[0, 1\].*\(J \+ J\.T\) / 2"),
        (lambda: ising.Ising([[0, 1e9, 1], [1e9, 0, 0], [2, 0, 0]]), "not symmetric"),
        (lambda: ising.Ising(sparse.csr_array(np.triu(J))), r"triangular.*J \+ J\.T"),
        (lambda: ising.Ising(sparse.eye(3)), "diagonal.*from_qubo"),
        (lambda: ising.Ising([[0, np.inf], [np.inf, 0]]), r"couplings\[0, 1\] is not finite"),
        (lambda: ising.Ising(sparse.csr_array(J * np.nan)), "not finite"),
        (lambda: ising.Ising(J, [0, 0, np.nan, 0]), r"fields\[2\] is not finite"),
        (lambda: ising.Ising(J, offset=np.inf), "offset is not finite"),
        (lambda: ising.Ising(J, [1, 2]), "each of 4 spins"),
        (lambda: ising.Ising([1, 2]), "edges="),
        (lambda: ising.Ising([1, 2], edges=[(0, 1), (1, 0)]), r"edges\[1\] repeats edges\[0\]"),
        (lambda: ising.Ising(1, [0, 0], edges=[(0, 2)]), "out of range for 2 spins"),
        (lambda: ising.Ising(1, edges=[(-1, 2)]), "out of range"),
        (lambda: ising.Ising(1, edges=[(1, 1)]), "to itself"),
        (lambda: ising.Ising(1, edges=[(0, 1.5)]), "whole numbers"),
        (lambda: ising.Ising(1, edges=[(0, 1, 2)]), "column_stack"),
        (lambda: ising.Ising([1, 2], edges=[(0, 1)]), "each of 1 edges"),
        (lambda: ising.Ising([], edges=[]), "no spins"),
        (lambda: ising.Ising(J, labels="aabc"), "one label of its own"),
        (lambda: ising.Ising(FRAME, pd.Series(FIELDS, NAMES)[::-1]), "do not match.*reindex"),
        (lambda: ising.Ising(FRAME, pd.Series(FIELDS, list("wxyz"))), "do not match"),
        (lambda: ising.Ising(FRAME[::-1]), "rows of couplings do not match"),
        (lambda: jax.jit(lambda edges: ising.Ising(1, edges=edges))(X[1:2, 2:]), "traced"),
        (lambda: ising.from_qubo(np.ones((2, 3))), "square"),
        (lambda: ising.from_qubo({"a": 1}), "pairs of labels"),
        (lambda: ising.from_dimod(J), "BinaryQuadraticModel"),
        (lambda: ising.means(J), "must be a jrbm.ising.Ising"),
        (lambda: ising.means(BATCH), "jax.vmap"),
        (lambda: ising.means(jax.tree.map(lambda leaf: leaf * np.nan, MODEL)), "not finite"),
        (lambda: ising.means(MODEL, beta=[1, 2]), "jax.vmap"),
        (lambda: ising.means(MODEL, beta=np.inf), "use lowest"),
        (lambda: ising.means(MODEL, beta=1e15), "too large for float64"),
        (lambda: ising.energy(MODEL, X), "values are -1 and 1"),
        (lambda: ising.log_prob(ising.from_qubo(J), S), "values are 0 and 1"),
        (lambda: ising.energy(MODEL, S[:, :3]), "each of 4 spins"),
        (lambda: ising.lowest(MODEL, k=0), "at least 1"),
        (lambda: jax.jit(ising.lowest)(MODEL), "concrete model"),
        (lambda: jax.jit(ising.degeneracy)(MODEL), "concrete model"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
