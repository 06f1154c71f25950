"""Both sweeps against tables of all states, and the tables that they are made of."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jrbm import ising
from jrbm.ising.sweeps import flips
from jrbm.ising.sweeps.blocks import BlockSweep
from jrbm.ising.sweeps.colours import ColourSweep
from jrbm.ising.sweeps.flips import FlipRule
from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.sweeps.rows import RowSweep
from jrbm.ising.sweeps.sweep import Sweep
from jrbm.ising.sweeps.terms import RelativeWeight
from jrbm.ising.weights import at_temperature
from jrbm.runtime import random
from tests.ising.oracle import Table, glass, grid_edges, random_model, with_hub

SEED = np.array([1, 2], np.uint32)
NUM_CHAINS = 8192


def form_of(model):
    return SpinForm.of(at_temperature(model, 1.0)[0]).astype(np.float32)


@jax.jit
def sweep_often(sweep, spins, is_heat_bath):
    seeds = random.spawn(jnp.asarray(SEED), spins.shape[1])
    ones = jnp.ones(len(seeds))

    def step(number, spins):
        rule = FlipRule.of(random.fold(seeds, number), ones, is_heat_bath=is_heat_bath)
        return sweep.apply(spins, rule)

    return jax.lax.fori_loop(0, 30, step, spins)


@pytest.mark.runs_long
@pytest.mark.parametrize("kind", [RowSweep, ColourSweep])
@pytest.mark.parametrize("binary", [False, True])
def test_chains_reach_the_model(kind, binary):
    model = with_hub(np.random.default_rng(0), 7, scale=0.9 if binary else 0.3, field=1)
    model = model.replace(binary=binary)
    table = Table(model)
    sweep = kind.of(form_of(model), 8)
    for is_heat_bath in (False, True):
        spins = np.asarray(sweep_often(sweep, np.ones((8, NUM_CHAINS), np.int8), is_heat_bath))
        counts = np.bincount(table.rows_of(spins[:7].T), minlength=len(table.p))
        assert stats.chisquare(counts, NUM_CHAINS * table.p).pvalue > 1e-3


@pytest.mark.parametrize("kind", [RowSweep, ColourSweep])
@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_a_frozen_sweep_follows_each_local_field_in_turn(kind, density):
    rng = np.random.default_rng(1)
    model = random_model(rng, 45, density)
    sweep = kind.of(form_of(model), 48)
    spins = rng.choice(np.int8([-1, 1]), (48, 5))
    rule = FlipRule.of(random.spawn(SEED, 5), jnp.full(5, 1e9), is_heat_bath=False)
    found = jax.jit(kind.apply)(sweep, spins, rule)

    matrix = np.zeros((45, 45))
    matrix[tuple(model.edges.T)] = model.couplings
    order = np.arange(45)
    if kind is ColourSweep:
        order = np.concatenate([blocks.rows.ravel() for blocks in sweep.tiers])
        order = order[order < 45]
    assert sorted(order) == list(range(45))
    # JAX may still be reading `spins`, in place.
    expected = spins.copy()
    for spin in order:
        expected[spin] = np.sign((matrix + matrix.T)[spin] @ expected[:45] + model.fields[spin])
    np.testing.assert_array_equal(found, expected)


def test_blocks_give_the_sweep_by_rows():
    rng = np.random.default_rng(0)
    # Whole numbers add up alike in any order.
    form = jax.tree.map(np.round, form_of(random_model(rng, 180, scale=3)))
    sweep = Sweep.of(form)
    assert isinstance(sweep.on_cpu, BlockSweep)
    spins = rng.choice(np.int8([-1, 1]), (sweep.num_rows, 5))
    rule = FlipRule.of(random.spawn(SEED, 5), jnp.full(5, 0.02), is_heat_bath=True)
    found, expected = (jax.jit(Sweep.apply)(x, spins, rule) for x in (sweep, Sweep.by_rows(form)))
    np.testing.assert_array_equal(found[:180], expected[:180])
    assert (found != spins)[:180].mean() > 0.3


@pytest.mark.parametrize("kind", [RowSweep, ColourSweep])
def test_a_hub_pads_no_other_row(kind):
    model = with_hub(np.random.default_rng(0), 4000)
    sizes = [np.size(leaf) for leaf in jax.tree.leaves(kind.of(form_of(model), 4096))]
    assert sum(sizes) < 12 * len(model.edges)


def test_a_lattice_has_two_colours_in_any_numbering():
    numbers = np.random.default_rng(0).permutation(144)
    model = ising.Ising(1, edges=numbers[grid_edges(12, 12)])
    (blocks,) = ColourSweep.of(form_of(model), 144).tiers
    assert blocks.rows.shape == (2, 72)


def test_powers_of_two():
    exponents = np.linspace(-40, 40, 100_001, dtype=np.float32)
    found = jax.jit(flips._power_of_two)(exponents)
    np.testing.assert_allclose(found, 2 ** np.float64(exponents), rtol=4e-7)
    assert flips._power_of_two(jnp.zeros(1)) == 1


def test_the_coins_of_a_sweep_are_uniform_and_unrelated():
    coins = random.uniform_table(np.arange(600), random.spawn(SEED, 600)[:, 0], np.float32)
    assert stats.kstest(coins.ravel(), "uniform").pvalue > 1e-3
    for lines in (coins, coins.T):
        scores = np.corrcoef(lines)[np.triu_indices(600, 1)] * 600**0.5
        assert abs(scores.std() - 1) < 0.02
        assert abs(scores).max() < 5.5
    # The words at the corners of a rectangle are related before they are scrambled.
    signs = np.sign(coins - 0.5)
    corners = signs[1:, 1:] * signs[:-1, 1:] * signs[1:, :-1] * signs[:-1, :-1]
    assert abs(corners.mean()) < 4 / 600


@pytest.mark.parametrize("total", ["_total_by_chunks", "_total_at_once"])
@pytest.mark.parametrize("binary", [False, True])
def test_log_weights_are_differences_of_energies(total, binary):
    rng = np.random.default_rng(2)
    model = glass(rng, 20, 20, field=1).replace(binary=binary)
    spins = rng.choice(np.int8([-1, 1]), (400, 6))
    spins[5:, 1] = spins[5:, 0]
    weight = RelativeWeight.of(form_of(model), reference=spins[:, 0])
    add_up = jax.jit(lambda terms: getattr(terms, total)(spins))
    found = add_up(weight.edges) + add_up(weight.fields)

    energies = ising.energy(model, spins.T > 0 if binary else spins.T)
    np.testing.assert_allclose(found, energies[0] - energies, atol=1e-4)
    assert found[0] == 0
    # A state near the reference is rounded at the size of the few terms that differ.
    assert abs(found[1] - (energies[0] - energies[1])) < 4e-6
