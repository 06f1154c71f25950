import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jrbm
from tests import oracle
from tests.joint import MIXED, Truth, punch
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
H = oracle.states(3)


def assert_drawn_from(truth, v):
    """The frequencies of the discrete columns, and two moments of the real ones."""
    v, rows = np.float64(v), truth.all_rows()
    seen = [((v == row) | np.isnan(row)).all(1).mean() for row in rows]
    p = np.exp(truth.log_p(rows))
    assert (abs(seen - p) <= 4.5 * np.sqrt(p / len(v))).all()
    if truth.real:
        exact = truth.draw(400_000)[:, truth.real]
        ours, theirs = ((x - exact.mean(0)) / exact.std(0) for x in (v[:, truth.real], exact))
        assert_close(ours.mean(0), 0, atol=0.02)
        assert_close(ours.T @ ours / len(ours), theirs.T @ theirs / len(theirs), atol=0.03)


def test_energies_and_means(truth):
    rows, params = truth.draw(6), truth.params
    table = np.array([truth.table(row)[0] for row in rows])
    assert_close(jrbm.energy(params, rows[:, None], H), -table)
    assert_close(jrbm.free_energy(params, rows), -logsumexp(table, axis=1))
    assert_close(jrbm.hidden_mean(params, rows), softmax(table, axis=1) @ H)
    assert_close(jrbm.visible_mean(params, H), truth.table(truth.unknown)[1])


@pytest.mark.runs_long
def test_every_sampler(truth):
    params, start = truth.params, truth.draw(60_000)
    assert_drawn_from(truth, jrbm.sample(KEY, params, 60_000))
    assert_drawn_from(truth, jrbm.gibbs(KEY, params, 0 * start, num_steps=40))
    h = jrbm.sample_hidden(KEY, params, start)
    assert_drawn_from(truth, jrbm.sample_visible(jax.random.key(1), params, h))


def test_samples_where_the_categories_are_listed():
    truth = Truth([3, "b", 4], 6, 0.7)
    assert_drawn_from(truth, jrbm.sample(KEY, truth.params, 60_000))


def test_clamped_chains():
    truth = Truth(MIXED, 3, 0.7)
    row = np.where([1, 0, 1, 0, 0, 1], truth.draw(1)[0], np.nan)
    known = ~np.isnan(row)
    v = np.asarray(jrbm.gibbs(KEY, truth.params, [row] * 40_000, num_steps=30, observed=known))
    assert (v[:, known] == row[known]).all()
    means = [(v[:, 1] == 2).mean(), v[:, 3].mean(), v[:, 4].mean()]
    assert_close(means, truth.impute([row])[0, [3, 5, 7]], atol=0.03)


def test_init_fits_each_column_alone():
    rng = np.random.default_rng(0)
    columns = rng.normal(1e6, 100, 3000), rng.choice([0, 2], 3000, p=[0.3, 0.7]), np.full(3000, 0.1)
    data = punch(np.float32(np.transpose(columns)), 0.2)
    layer = jrbm.Mixed(jrbm.Gaussian(1), jrbm.Categorical(1, 3), jrbm.Gaussian(1))
    params = jrbm.init(KEY, layer, 2, data=data, observed=~np.isnan(data))
    loc, log_scale = jax.tree.leaves(params.visible)
    assert_close(loc, np.nanmean(np.float64(data), 0)[::2], rtol=1e-7)
    assert_close(np.exp(log_scale), [np.nanstd(np.float64(data[:, 0])), 0.1], rtol=1e-4)
    share = np.nanmean(data[:, 1]) / 2
    assert_close(softmax(params.visible_bias[1:4]), [1 - share, 0, share], atol=1e-3)
    assert_close(params.visible_bias[::4], 0, atol=1e-3)
    assert np.isfinite(params.visible_bias).all()
