import dataclasses

import jax
import numpy as np
import pytest

import jrbm
from tests import oracle
from tests.oracle import M, assert_close

KEY = jax.random.key(0)
PARAMS = oracle.random_model(5, 3)
P = np.exp(oracle.log_p(PARAMS))


def exact_draws(count):
    return oracle.states(5)[np.random.default_rng(0).choice(32, count, p=P)]


@pytest.mark.parametrize("num_steps", [1, 7])
def test_sweeps_keep_the_exact_distribution(num_steps):
    start = exact_draws(100_000)
    v = jrbm.gibbs(KEY, PARAMS, start, num_steps=num_steps)
    assert oracle.chi_square_p(v, P) > 1e-3
    assert (v != start).any(1).mean() > 0.5


def test_the_two_half_sweeps_keep_it_too():
    h = jrbm.sample_hidden(KEY, PARAMS, exact_draws(100_000))
    assert oracle.chi_square_p(h, np.exp(oracle.log_p(jrbm.transpose(PARAMS)))) > 1e-3
    assert oracle.chi_square_p(jrbm.sample_visible(jax.random.key(1), PARAMS, h), P) > 1e-3


def test_chains_from_one_start_use_their_own_random_numbers():
    v = jrbm.gibbs(KEY, M, np.zeros((20_000, 2)), num_steps=50)
    assert_close(oracle.frequencies(v), [0.0950, 0.5102, 0.1327, 0.2621], atol=0.015)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.jit(f, static_argnames="num_steps")])
@pytest.mark.slow
def test_observed_units_stay_clamped(wrap):
    row, observed = np.array([1, np.nan, 0, np.nan, 1]), np.array([1, 0, 1, 0, 0], bool)
    v = wrap(jrbm.gibbs)(KEY, PARAMS, np.tile(row, (40_000, 1)), num_steps=30, observed=observed)
    assert (np.asarray(v)[:, observed] == row[observed]).all()
    assert_close(v.mean(0), oracle.given(PARAMS, row, observed)[1], atol=0.01)


def test_unobserved_entries_start_the_chain():
    start = np.tile([0, np.nan], (1000, 1))
    v = jrbm.gibbs(KEY, M, start, num_steps=0, observed=False)
    assert_close(v.mean(0), [0, 0.5], atol=0.05)
    with pytest.raises(ValueError, match="NaN"):
        jrbm.gibbs(KEY, M, start, observed=True)


def test_jit_and_progress_change_no_draw():
    def chain(progress):
        return jrbm.gibbs(KEY, PARAMS, np.zeros((50, 5)), num_steps=9, progress=progress)

    np.testing.assert_array_equal(chain(True), jax.jit(lambda: chain(False))())


def test_nan_parameters_do_not_give_plausible_draws():
    broken = dataclasses.replace(M, weights=np.full((2, 2), np.nan))
    for function in (jrbm.gibbs, jrbm.sample_hidden, jrbm.sample_visible):
        assert np.isnan(jax.jit(function)(KEY, broken, np.ones(2))).all()
