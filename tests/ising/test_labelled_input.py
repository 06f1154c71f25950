"""Dictionaries, graphs and dimod's objects are read by label, and never as their keys."""

from collections import UserDict

import jax
import networkx
import numpy as np
import pandas as pd
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy import sparse

import jrbm
from jrbm import ising
from tests import oracle
from tests.oracle import assert_close

J = np.array([[0, 2, 0, -1], [2, 0, 3, 0], [0, 3, 0, 0], [-1, 0, 0, 0]])
FIELDS = np.array([1, 0, -2, 4])
X = oracle.states(4)
S = 2 * X - 1
ENERGIES = -((S @ J) * S).sum(1) / 2 - S @ FIELDS
BY_NUMBER = {(2, 1): 3, (0, 3): -1, (0, 1): 2}
BY_NAME = {("c", "b"): 3, ("a", "d"): -1, ("a", "b"): 2}
NUMBERED_FIELDS = {3: 4, 0: 1, 2: -2}
NAMED_FIELDS = {"d": 4, "a": 1, "c": -2}
NAMES = list("abcd")
MODEL = ising.Ising(J, FIELDS, labels=NAMES)


@pytest.mark.parametrize("mapping", [dict, UserDict])
def test_mappings_of_couplings_and_fields(mapping):
    numbered, named = mapping(NUMBERED_FIELDS), mapping(NAMED_FIELDS)
    for model in [
        ising.Ising(mapping(BY_NUMBER), numbered),
        ising.Ising(mapping(BY_NUMBER), FIELDS),
        ising.Ising(mapping(BY_NAME), named),
        ising.Ising(mapping(BY_NAME), FIELDS, labels=NAMES),
        ising.Ising(J, numbered),
        ising.Ising(pd.DataFrame(J, NAMES, NAMES), named),
        ising.Ising([3, -1, 2], numbered, edges=list(BY_NUMBER)),
        ising.Ising(J).replace(fields=numbered),
        MODEL.replace(fields=named),
    ]:
        np.testing.assert_array_equal(ising.energy(model, S), ENERGIES)
    assert ising.Ising(mapping({(3, 1): 1}), mapping({2: 1})).labels == (1, 2, 3)
    assert ising.Ising(1, mapping({0: 1, 3: 1}), edges=[(1, 2)]).num_spins == 4


def test_conversions_read_mappings():
    by_label = jrbm.from_ising(BY_NAME, UserDict(NAMED_FIELDS))
    jax.tree.map(np.testing.assert_array_equal, by_label, jrbm.from_ising(J, FIELDS))
    frame = pd.DataFrame(J[:, :2], NAMES)
    by_label = jrbm.from_spins(frame, UserDict(NAMED_FIELDS), UserDict({1: 5, 0: 7}))
    jax.tree.map(np.testing.assert_array_equal, by_label, jrbm.from_spins(J[:, :2], FIELDS, [7, 5]))


def test_mappings_of_traced_numbers():
    def energies(x):
        model = ising.Ising(BY_NAME | {("a", "b"): x}, NAMED_FIELDS | {"c": -x})
        qubo = ising.from_qubo({(1, 0): x, (0, 1): 1, (1, 1): 5})
        return ising.energy(model, S), ising.energy(qubo, {1: 1, 0: x - 1})

    of_model, of_qubo = jax.jit(energies)(2.0)
    assert_close(of_model, ENERGIES, 1e-6)
    assert of_qubo == 8


def test_states_by_label():
    rows = [UserDict(zip(NAMES[::-1], state[::-1], strict=True)) for state in S]
    np.testing.assert_array_equal(ising.energy(MODEL, rows), ENERGIES)
    assert ising.energy(MODEL, rows[3]) == ENERGIES[3]
    assert ising.log_prob(MODEL, dict(rows[3])) == ising.log_prob(MODEL, S[3])
    columns = dict(zip(NAMES[::-1], S[1:5].T[::-1], strict=True))
    np.testing.assert_array_equal(ising.energy(MODEL, columns), ENERGIES[1:5])


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
@pytest.mark.parametrize("labels", ["cadb", [1, 0, 3, 2], ["z", 7, ("t", 1), 0]])
def test_dimods_sample_sets_and_views(vartype, labels):
    dimod = pytest.importorskip("dimod")
    from jrbm.dimod import ExactSolver

    bqm = dimod.BQM(vartype)
    bqm.add_linear_from(zip(labels, [1, -2, 0.5, 4], strict=True))
    bqm.add_quadratic_from({(labels[i], labels[j]): value for (i, j), value in BY_NUMBER.items()})
    model = ising.from_dimod(bqm)
    negated = ising.Ising(bqm.quadratic, bqm.linear, binary=vartype == "BINARY")
    for samples in (dimod.ExactSolver().sample(bqm), ExactSolver().sample(bqm, num_reads=5)):
        expected = samples.record.energy
        np.testing.assert_array_equal(ising.energy(model, samples.record.sample), expected)
        np.testing.assert_array_equal(ising.energy(model, samples), expected)
        np.testing.assert_array_equal(ising.energy(negated, samples), -expected)
        np.testing.assert_array_equal(ising.energy(model, samples.samples()), np.sort(expected))
        assert ising.energy(model, samples.first.sample) == expected.min()
    with pytest.raises(ValueError, match="from_dimod"):
        ising.Ising(bqm)


def test_networkx_graphs():
    graph = networkx.Graph([(*pair, {"weight": value}) for pair, value in BY_NAME.items()])
    weights = [weight for _, _, weight in graph.edges(data="weight")]
    for model in ising.Ising(graph, NAMED_FIELDS), ising.Ising(weights, NAMED_FIELDS, edges=graph):
        np.testing.assert_array_equal(ising.energy(model, S), ENERGIES)
    grid = networkx.grid_2d_graph(2, 2)
    grid.add_node((5, 5))
    assert ising.energy(ising.Ising(grid), np.ones(5)) == -4
    assert ising.degeneracy(ising.Ising(-1, edges=networkx.cycle_graph(3).edges)) == 6
    with pytest.raises(ValueError, match="edges=graph"):
        ising.Ising(networkx.Graph([(0, 1, {"J": -1})]))
    with pytest.raises(ValueError, match="joined twice"):
        ising.Ising(networkx.MultiGraph([(0, 1), (0, 1)]))
    with pytest.raises(ValueError, match="to_scipy_sparse_array"):
        ising.from_qubo(graph)


def test_a_dok_array_keeps_its_empty_rows():
    q = np.diag([0, 1, -2, 0]) + np.outer([0, 1, 0, 0], [0, 0, 3, 0])
    energies = ising.energy(ising.from_qubo(sparse.dok_array(q)), X)
    np.testing.assert_array_equal(energies, ((X @ q) * X).sum(1))
    np.testing.assert_array_equal(
        ising.energy(ising.Ising(sparse.dok_array(J), FIELDS), S), ENERGIES
    )


def test_a_traced_matrix_that_is_sharded():
    mesh = jax.make_mesh((2,), ("rows",))
    matrix, fields, states = jax.device_put(
        (np.float32(J), np.float32(FIELDS), np.float32(S)),
        NamedSharding(mesh, PartitionSpec("rows")),
    )

    def ask(matrix, fields, states):
        model = ising.Ising(matrix, fields)
        params, offset = jrbm.from_ising(matrix, fields)
        log_zs = [ising.log_partition(model), jrbm.log_partition(params) + offset]
        return ising.energy(model, states), ising.energy(ising.from_qubo(matrix), X), log_zs

    energies, of_qubo, log_zs = jax.jit(ask)(matrix, fields, states)
    assert_close(energies, ENERGIES, 1e-6)
    assert_close(of_qubo, ((X @ J) * X).sum(1), 1e-6)
    assert_close(log_zs, [np.logaddexp.reduce(-ENERGIES)] * 2, 1e-4)


def test_both_readings_of_edges_that_lack_spin_0():
    edges = [(1, 2), (2, 3), (1, 3)]
    for fields in (None, 0.5, {1: 1, 2: 1, 3: 1}):
        with pytest.raises(ValueError, match=r"edges\) - 1, for 3 spins.*np\.zeros\(4\)"):
            ising.Ising(-1, fields, edges=edges)
    assert ising.degeneracy(ising.Ising(-1, edges=np.asarray(edges) - 1)) == 6
    assert ising.degeneracy(ising.Ising(-1, fields=np.zeros(4), edges=edges)) == 12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ising.Ising(J, NAMED_FIELDS), "names 'd'.*numbered from 0 to 3.*labels="),
        (lambda: ising.Ising(1, NAMED_FIELDS, edges=[(0, 1)]), "names 'd'"),
        (lambda: MODEL.replace(fields={"e": 1}), "names 'e', which is not among"),
        (lambda: ising.Ising(BY_NAME, labels="abc"), "names 'd'"),
        (lambda: ising.Ising(BY_NAME, FIELDS), "sorted labels or the order"),
        (lambda: ising.Ising({(0, 1): 1, (1, 0): 1}), "joined twice"),
        (lambda: ising.Ising({(0, 0): 1}), "to itself.*from_qubo"),
        (lambda: ising.Ising({0: {1: 1}}), "pairs of labels"),
        (lambda: ising.Ising({(0, 1): [1, 2]}), "one number"),
        (lambda: ising.Ising(UserDict({0: 5}), edges=[(0, 1)]), "mapping"),
        (lambda: ising.Ising([UserDict({0: 0, 1: 1})] * 2), "mapping"),
        (lambda: jrbm.from_spins(UserDict({(0, 1): 1}), [0], [0, 0]), "mapping"),
        (lambda: ising.energy(MODEL, dict.fromkeys("abc", 1)), "no value for spin 'd'"),
        (lambda: ising.energy(MODEL, dict.fromkeys("abcde", 1)), "names 'e'"),
        (lambda: ising.energy(MODEL, [pd.Series(S[1], NAMES[::-1])]), "do not match"),
    ],
)
def test_what_cannot_be_read_by_label_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
