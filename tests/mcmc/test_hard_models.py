"""Models on which chains that all go wrong agree with each other."""

import jax
import numpy as np
import pytest
from scipy.special import gammaln

import jrbm
from benchmarks import families, solvable
from jrbm import ising
from jrbm.mcmc.budget import divide_budget
from tests import oracle

pytestmark = [pytest.mark.slow, pytest.mark.runs_long]


def estimate(seed, params, num_sweeps=100_000):
    return jrbm.estimate_log_partition(jax.random.key(seed), params, num_sweeps=num_sweeps)


def is_right(result, log_z):
    return abs(result.log_z - log_z) < 4 * result.stderr


@pytest.mark.parametrize("seed", [10, 0, 1, 2])
def test_modes_with_one_hidden_unit_on(seed):
    params = families.sparse_code(np.random.default_rng(seed)).model
    result = estimate(0, params)
    assert result.reliable
    assert is_right(result, oracle.summed(params)[0])
    assert result.stderr < 0.15


def test_a_penalty_qubo_whose_chains_freeze():
    """Each of the 6! assignments has an energy of -120, and all other states add under 0.001."""
    rules = families.assignment_rules(6)
    params, offset = jrbm.from_ising(ising.from_qubo(10 * (rules.T @ rules - 4 * np.eye(36))))
    log_z = 120 + gammaln(7) - offset
    for seed in range(4):
        result = estimate(seed, params)
        assert is_right(result, log_z) or not result.reliable, result
    result = estimate(0, params, num_sweeps=1_000_000)
    assert result.reliable
    assert is_right(result, log_z)


def test_a_mirrored_mode_is_not_lost():
    params, offset = jrbm.from_ising(0.6 * solvable.lattice(16, is_periodic=True))
    log_z = solvable.kaufman(16, 0.6) - offset
    result = estimate(0, params)
    assert is_right(result, log_z) or not result.reliable, result


def test_the_lower_bound_adds_up_distinct_states():
    """A few states hold most of this model's mass, but no one mode holds a fifth of it."""
    params = families.sparse_code(np.random.default_rng(10)).model
    bound = estimate(0, params, num_sweeps=2000).lower_bound
    assert 17.5 < bound < oracle.summed(params)[0]


def test_a_cold_glass_is_not_annealed_from_the_valleys_that_a_pilot_found():
    """A fitted base often leads in the pilots, and then ends 5 to 30 nats too low."""
    for seed in range(8):
        params = solvable.grid_glass(12, 10, 100 + seed)
        log_z = jrbm.log_partition(params.replace(connections=params.weights != 0))
        assert abs(estimate(seed, params).log_z - log_z) < 7


def test_a_large_lattice_spends_no_sweeps_on_flips():
    lattice = solvable.grid_glass(20, 10)
    dense = oracle.random_model(200, 200, 3)
    assert not divide_budget(1_000_000, lattice, has_data=False, num_samples=0).num_flips
    assert divide_budget(1_000_000, dense, has_data=False, num_samples=0).num_flips
