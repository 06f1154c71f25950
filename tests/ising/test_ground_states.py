"""The lowest states and their number are right at any scale, with 64-bit mode off."""

import itertools
import math

import jax
import numpy as np
import pytest

from jrbm import ising
from tests.ising.oracle import Table, each_method, grid_edges, random_edges, random_model

# Each draws a vector of coefficients.
KINDS = {
    "tiny": lambda rng, size: 1e-15 * rng.normal(size=size),
    "far too tiny for float32": lambda rng, size: 1e-200 * rng.normal(size=size),
    "huge": lambda rng, size: 1e9 * rng.normal(size=size),
    "signs": lambda rng, size: rng.choice([-1, 1], size),
    "millions": lambda rng, size: 10**7 * rng.choice([-3, 3], size) + rng.integers(-1, 2, size),
    "penalties": lambda rng, size: rng.choice([0, 0, -1e7], size) + rng.random(size),
    "every scale": lambda rng, size: rng.normal(size=size) * 10.0 ** rng.integers(-6, 6, size),
}


def check_lowest(model, k, options):
    truth = Table(model)
    rounding = 4e-16 * (abs(model.couplings).sum() + abs(model.fields).sum())
    expected = np.sort(truth.energies)
    best = ising.lowest(model, k, **options)
    rows = truth.rows_of(best.states)
    assert len(set(rows)) == min(k, len(expected))
    np.testing.assert_allclose(truth.energies[rows], expected[:k], rtol=0, atol=4 * rounding)
    np.testing.assert_allclose(best.energies, expected[:k], rtol=0, atol=4 * rounding)
    assert ising.degeneracy(model, **options) == (expected <= expected[0] + 2 * rounding).sum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_fields", [False, True])
def test_random_models(kind, has_fields):
    rng = np.random.default_rng(0)
    for count in [*range(1, 16), *range(4, 12)]:
        edges = random_edges(rng, count, rng.choice([0.2, 0.5, 1]))
        fields = KINDS[kind](rng, count) if has_fields else np.zeros(count)
        binary = rng.random() < 0.3
        model = ising.Ising(KINDS[kind](rng, len(edges)), fields, edges=edges, binary=binary)
        for options in each_method(model):
            check_lowest(model, int(rng.choice([1, 3, 40])), options)


@pytest.mark.slow
def test_many_compiled_tiles(monkeypatch):
    monkeypatch.setenv("JRBM_TILES", "product_bits=3")
    rng = np.random.default_rng(0)
    edges = random_edges(rng, 18, 1)
    for draw in KINDS.values():
        check_lowest(ising.Ising(draw(rng, len(edges)), draw(rng, 18), edges=edges), 5, {})


@pytest.mark.parametrize("size", [5e-324, 1e-310, 1e-290, 4e306, 1e308])
@pytest.mark.parametrize("count", [3, 51])
def test_the_ends_of_float64(size, count):
    chain = ising.Ising(size, edges=grid_edges(1, count))
    assert ising.degeneracy(chain) == 2
    assert ising.degeneracy(chain.replace(fields=size)) == 1
    # The energy itself may overflow.
    with np.errstate(over="ignore"):
        assert (ising.lowest(chain.replace(fields=-size)).states == -1).all()


def test_four_spins_with_no_fields():
    model = ising.Ising([-1, 0.4, 0.4, 2, 2], edges=[(0, 1), (0, 2), (0, 3), (1, 2), (1, 3)])
    for options in each_method(model):
        assert ising.lowest(model, **options).energies == pytest.approx([-4.2], abs=1e-14)


@pytest.mark.parametrize("penalty", [1e6, 1e7])
def test_assignments_with_large_penalties(penalty):
    rng = np.random.default_rng(0)
    rules = np.vstack([np.kron(np.eye(4), np.ones(4)), np.kron(np.ones(4), np.eye(4))])
    orders = np.array(list(itertools.permutations(range(4))))
    for _ in range(10):
        costs = rng.random((4, 4))
        q = penalty * rules.T @ rules + np.diag(costs.ravel() - 4 * penalty)
        cheapest = orders[costs[np.arange(4), orders].sum(1).argmin()]
        for options in ({}, {"max_units": 15}):
            (state,) = ising.lowest(ising.from_qubo(q), **options).states
            np.testing.assert_array_equal(state.reshape(4, 4), np.eye(4)[cheapest])


def test_counts_of_any_size():
    for options in ({}, {"max_units": 11}):
        for scale in (1, 0.1, 1e-15):
            assert ising.degeneracy(ising.Ising(scale * (np.eye(12) - 1)), **options) == 924
    assert ising.degeneracy(ising.Ising(np.eye(20) - 1)) == math.comb(20, 10)
    assert ising.degeneracy(ising.Ising([], np.zeros(200), edges=[])) == 2**200
    # Each of a chain of frustrated triangles has three ground states, given the spin before it.
    edges = [(2 * i + a, 2 * i + b) for i in range(90) for a, b in [(0, 1), (1, 2), (0, 2)]]
    assert ising.degeneracy(ising.Ising(-0.3, edges=edges)) == 2 * 3**90
    assert ising.degeneracy(ising.Ising(1, edges=grid_edges(8, 8))) == 2


def test_rounding_makes_no_tie_and_breaks_none():
    tied = ising.from_qubo([[-0.1, 0, 9], [0, -0.2, 9], [0, 0, -0.3]])
    apart = ising.from_qubo([[-(10**14), 0, 2 * 10**14], [0, -1, 10**14], [0, 0, -(10**14)]])
    for options in each_method(tied):
        assert ising.degeneracy(tied, **options) == 2
        assert ising.degeneracy(apart, **options) == 1


def test_small_gaps_add_up_past_the_tolerance():
    """The tolerance is 8.9e-4, and each free spin costs 6e-4, or in the long model 2e-4."""
    model = ising.Ising(1e12, np.r_[1, 1, np.full(10, 3e-4)], edges=[(0, 1)])
    assert ising.degeneracy(model) == ising.degeneracy(model, max_units=5) == 11
    fields = np.r_[1, 1, np.full(300, 1e-4), np.zeros(70)]
    expected = 2**70 * sum(math.comb(300, flips) for flips in range(5))
    assert ising.degeneracy(ising.Ising(1e12, fields, edges=[(0, 1)])) == expected


@pytest.mark.parametrize("binary", [False, True])
def test_near_ties_on_random_graphs(binary):
    """One huge field sets a tolerance of 4.5, beside whole numbers that are added exactly."""
    rng = np.random.default_rng(0)
    huge = 4.5 / (4 * np.finfo(np.float64).eps)
    for density in np.linspace(0.1, 0.7, 12):
        edges = random_edges(rng, 11, density)
        couplings, fields = rng.integers(-1, 2, len(edges)), rng.integers(-2, 3, 11)
        energies = Table(ising.Ising(couplings, fields, edges=edges, binary=binary)).energies
        model = ising.Ising(couplings, np.append(fields, huge), edges=edges, binary=binary)
        for options in each_method(model):
            assert ising.degeneracy(model, **options) == (energies < energies.min() + 4.5).sum()


def test_a_chain_whose_best_states_change_at_every_spin():
    """The couplings rise or fall along it, so the best excitations are the weakest edges'."""
    couplings = 1 + np.arange(299) / 1000
    expected = np.repeat(np.append(0, 2 * couplings[:9]), 2) - couplings.sum()
    for ordered in (couplings, couplings[::-1]):
        best = ising.lowest(ising.Ising(ordered, edges=grid_edges(1, 300)), 20)
        assert len(np.unique(best.states, axis=0)) == 20
        np.testing.assert_allclose(best.energies, expected, rtol=1e-13)


def test_a_concrete_model_inside_jit():
    model = random_model(np.random.default_rng(0), 14)
    found = jax.jit(lambda: ising.lowest(model).states)()
    np.testing.assert_array_equal(found, ising.lowest(model).states)


@pytest.mark.parametrize(("name", "best_cut"), [("t2g10_5555", 6049461), ("gka7a", 4541)])
@pytest.mark.runs_long
def test_published_maximum_cuts(reference, name, best_cut):
    rows = np.loadtxt(reference / f"{name}.txt", skiprows=1)
    edges = rows[:, :2].astype(int) - 1
    weights = rows[:, 2]
    for couplings in (-weights, -weights / abs(weights).max()):
        (state,) = ising.lowest(ising.Ising(couplings, edges=edges)).states
        assert weights[state[edges[:, 0]] != state[edges[:, 1]]].sum() == best_cut
