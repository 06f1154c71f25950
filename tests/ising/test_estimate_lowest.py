"""Low states by annealing, against tables of all states and lists of all permutations."""

import jax
import numpy as np
import pytest

from jrbm import ising
from jrbm.ising.annealing import tabu
from jrbm.ising.sweeps.form import SpinForm
from tests.ising.oracle import Table, assignment, glass, random_model

pytestmark = pytest.mark.runs_long
KEY = jax.random.key(0)
BRIEF = {"num_sweeps": 32_000}


@pytest.mark.parametrize("scale", [1e-200, 1e-6, 1, 1e6, 1e200])
@pytest.mark.parametrize("binary", [False, True])
def test_the_lowest_twenty_at_any_scale(scale, binary):
    model = random_model(np.random.default_rng(0), 13, 0.5, scale=scale, binary=binary)
    table = Table(model, 1 / scale)
    found = ising.estimate_lowest(KEY, model, 20, **BRIEF)
    np.testing.assert_allclose(found.energies, np.sort(table.energies)[:20], rtol=1e-12)
    np.testing.assert_array_equal(table.rows_of(found.states), np.argsort(table.energies)[:20])
    assert set(found.states.ravel()) == set(model.values)


@pytest.mark.parametrize("scale", [0, 1])
def test_all_states_are_returned_if_there_are_fewer(scale):
    model = random_model(np.random.default_rng(0), 9, 0.5, scale=scale)
    found = ising.estimate_lowest(KEY, model, 1000, **BRIEF)
    assert len(np.unique(found.states, axis=0)) == len(found.states) == 512
    np.testing.assert_allclose(found.energies, np.sort(Table(model).energies), atol=1e-12)


@pytest.mark.parametrize("penalty", [10, 1e3, 1e7])
def test_costs_beside_large_penalties(penalty):
    model, energies = assignment(np.random.default_rng(1), 8, penalty)
    found = ising.estimate_lowest(KEY, model, 3, **BRIEF)
    np.testing.assert_allclose(found.energies, np.sort(energies)[:3], rtol=0, atol=1e-6)


def test_a_glass_and_its_mirror_image():
    model = glass(np.random.default_rng(0), 12, 12)
    found = ising.estimate_lowest(KEY, model, 2, num_sweeps=128_000)
    np.testing.assert_allclose(found.energies, ising.lowest(model, 2).energies)
    np.testing.assert_array_equal(found.states[0], -found.states[1])


def test_a_huge_field_hides_no_other_term():
    model = glass(np.random.default_rng(0), 8, 8, field=1)
    model = model.replace(fields=np.append(1e13, model.fields[1:]))
    found = ising.estimate_lowest(KEY, model, **BRIEF)
    np.testing.assert_array_equal(found.states, ising.lowest(model).states)


def test_the_result_is_no_worse_than_the_initial_states():
    model = glass(np.random.default_rng(0), 12, 12, field=0.1)
    best = ising.lowest(model)
    assert ising.estimate_lowest(KEY, model, num_sweeps=1).energies > best.energies
    for given in (best.states, best.states[0], dict(enumerate(best.states[0]))):
        found = ising.estimate_lowest(KEY, model, num_sweeps=1, initial_states=given)
        np.testing.assert_array_equal(found.states, best.states)


def test_a_walk_knows_the_weight_of_each_state_that_it_visits():
    rng = np.random.default_rng(0)
    model = random_model(rng, 12, 0.3).replace(offset=0)
    starts = rng.choice(np.int8([-1, 1]), (4, 12))
    walks = tabu.walk(rng, SpinForm(model.couplings, model.fields, model.edges), starts, 50, 50)
    visited = walks.best_distinct(10**6)
    assert len(np.unique(visited, axis=0)) == len(visited) > 20
    expected = np.unique(walks.log_weights.round(9))[::-1]
    np.testing.assert_allclose(-ising.energy(model, visited), expected, atol=1e-8)
    np.testing.assert_allclose(-ising.energy(model, walks.best_of_each()), walks.log_weights.max(0))


@pytest.mark.slow
def test_a_published_cut(reference):
    table = np.loadtxt(reference / "t3g5_5555.txt", skiprows=1)
    model = ising.Ising(-table[:, 2], edges=table[:, :2] - 1)
    (energy,) = ising.estimate_lowest(KEY, model, num_sweeps=128_000).energies
    assert (table[:, 2].sum() - energy) / 2 == 10933215


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be an integer of at least 1"),
        ({"num_sweeps": 1e5}, "num_sweeps must be an integer"),
        ({"k": 2**31 - 1}, "Ask for fewer states"),
        ({"initial_states": np.ones(3)}, "initial_states has shape"),
        ({"initial_states": np.zeros(100)}, "initial_states holds 0"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        ising.estimate_lowest(KEY, glass(np.random.default_rng(0), 10, 10), **options)


def test_traced_input_is_refused():
    model = glass(np.random.default_rng(0), 2, 2)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(ising.estimate_lowest)(KEY, model)
