"""Fits of Ising models, by what must hold at each maximum."""

import pickle

import jax
import networkx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import log_expit

from jrbm import ising
from tests.ising.oracle import Table, glass, grid_edges, random_model

KEY = jax.random.key(0)
METHODS = ["exact", "pseudolikelihood"]


def draws(seed, count=400, binary=False):
    rng = np.random.default_rng(seed)
    table = Table(random_model(rng, 6, scale=0.5, binary=binary))
    return rng.choice(table.states, count, p=table.p)


def assert_same_model(found, expected, atol=1e-4):
    np.testing.assert_allclose(found.couplings, expected.couplings, atol=atol)
    np.testing.assert_allclose(found.fields, expected.fields, atol=atol)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("binary", [False, True])
def test_all_states_at_their_true_weights_give_the_true_model(method, binary):
    model = random_model(np.random.default_rng(0), 6, 0.6, scale=0.6, binary=binary)
    table = Table(model)
    options = {"edges": model.edges, "sample_weight": table.p, "l2": 0, "method": method}
    result = ising.fit(table.states, **options)
    assert (result.method, result.converged, result.model.binary) == (method, True, binary)
    assert_same_model(result.model, model, 1e-3)


def test_the_exact_fit_has_the_means_of_the_data():
    data = draws(0)
    result = ising.fit(data, l2=0)
    table = Table(result.model)
    assert result.method == "exact"
    np.testing.assert_allclose(table.means, data.mean(0), atol=1e-5)
    np.testing.assert_allclose(table.covariance, np.cov(data.T, ddof=0), atol=2e-5)


@pytest.mark.parametrize("method", METHODS)
def test_no_coupling_can_improve_the_stated_objective(method):
    data = draws(1)
    model = ising.fit(data, l2=0.1, method=method).model
    means = data.mean(0)

    def objective(change):
        # Each coupling multiplies the centred product of its spins.
        pulls = np.zeros(6)
        np.add.at(pulls, model.edges, change[:, None] * means[model.edges[:, ::-1]])
        couplings = model.couplings + change
        table = Table(model.replace(couplings=couplings, fields=model.fields - pulls))
        rows = table.rows_of(data)
        scores = table.log_p[rows]
        if method != "exact":
            scores = sum(log_expit(scores - table.log_p[rows ^ (1 << spin)]) for spin in range(6))
        return scores.mean() - 0.05 * np.square(couplings).sum()

    slopes = [(objective(step) - objective(-step)) / 2e-4 for step in 1e-4 * np.eye(15)]
    assert np.abs(slopes).max() < 2e-5


@pytest.mark.parametrize(("method", "length"), [(None, 7), ("pseudolikelihood", 50)])
def test_strong_couplings_on_a_lattice_are_not_shrunk(method, length):
    edges = grid_edges(5, length)
    truth = np.random.default_rng(0).choice([-0.9, 0.9], len(edges))
    data = ising.sample(KEY, ising.Ising(truth, 0.1, edges=edges), 3000)
    result = ising.fit(data, edges=edges, method=method)
    assert (result.method, result.converged) == (method or "exact", True)
    assert abs(result.model.couplings @ truth / (truth @ truth) - 1) < 0.03
    assert np.std(result.model.couplings - truth) < 0.1


def test_a_wide_model_takes_the_pseudolikelihood():
    data = ising.sample(KEY, glass(np.random.default_rng(0), 5, 8, scale=0.4), 500)
    assert ising.fit(data).method == "pseudolikelihood"
    with pytest.raises(ValueError, match='method="pseudolikelihood"'):
        ising.fit(data, method="exact")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("l2", [None, 0])
def test_constant_and_equal_columns(method, l2):
    data = draws(2)
    data[:, 0] = 1
    data[:, 1] = data[:, 2]
    result = ising.fit(data, method=method, l2=l2)
    assert result.converged
    assert np.abs(result.model.couplings).max() < (20 if l2 == 0 else 4)
    if l2 is None:
        np.testing.assert_allclose(result.model.couplings[:5], 0, atol=1e-4)
        covariance = Table(result.model).covariance
        np.testing.assert_allclose(covariance, np.cov(data.T, ddof=0), atol=0.03)


@pytest.mark.parametrize("data", [[[1]], [[0, 0]], [[1, -1, 1]], [[1], [-1], [1]]])
def test_the_smallest_tables(data):
    result = ising.fit(data)
    assert result.converged
    np.testing.assert_allclose(Table(result.model).means, np.mean(data, 0), atol=0.05)


def test_both_kinds_of_value_give_one_distribution():
    data = draws(3)
    expected = Table(ising.fit(data).model).p
    for bits in (data > 0, np.uint8(data > 0), sparse.csr_array(data > 0)):
        np.testing.assert_allclose(Table(ising.fit(bits).model).p, expected, rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_whole_weights_are_copies(method):
    data = draws(4)
    counts = np.random.default_rng(0).integers(4, size=len(data))
    weighted = ising.fit(data, sample_weight=counts, method=method)
    assert_same_model(weighted.model, ising.fit(data.repeat(counts, 0), method=method).model)


def test_a_frame_and_a_graph_meet_by_label():
    data = draws(5)
    graph = networkx.Graph([("a", "f"), ("c", "a")])
    result = ising.fit(pd.DataFrame(data, columns=list("fedcba")), edges=graph)
    assert result.model.labels == tuple("fedcba")
    assert_same_model(result.model, ising.fit(data, edges=[(5, 0), (5, 3)]).model)
    assert pickle.loads(pickle.dumps(result)).method == "exact"
    with pytest.raises(ValueError, match="3 nodes, but data has 6 columns"):
        ising.fit(data, edges=graph)


def test_too_few_steps_are_reported():
    assert not ising.fit(draws(0), max_steps=1).converged


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pd.DataFrame({"a": [1, 0], "b": [1, None]}), {}, "holes .* row 1, column 'b'"),
        (np.ma.masked_equal([[1, 0]], 0), {}, "holes .* row 0, column 1"),
        ([[1, 2]], {}, "holds 2 in row 0, column 1"),
        ([[1, 0, -1]], {}, "marks holes"),
        ([1, -1], {}, "a row for each sample"),
        (np.ones((0, 2)), {}, "a row for each sample"),
        ([[1, -1]], {"edges": [(0, 2)]}, "out of range"),
        ([[1, -1]], {"l2": -1}, "not negative"),
        ([[1, -1]], {"method": "cd"}, "Choose one of"),
        ([[1, -1]], {"sample_weight": [1, 1]}, "one weight for each row"),
        (np.ones((1, 10**6), bool), {}, "Pass edges="),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(ValueError, match=message):
        ising.fit(data, **options)


def test_traced_data_is_refused():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(ising.fit)(np.ones((2, 2)))
