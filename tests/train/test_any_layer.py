"""Training and its losses on layers of every kind."""

import jax
import numpy as np
import pytest

import jrbm
from tests.joint import MIXED, Truth, punch
from tests.oracle import assert_close
from tests.train.shared import SPY

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


def assert_leaves_close(tree, expected, atol):
    for found, wanted in zip(jax.tree.leaves(tree), expected, strict=True):
        assert_close(found, wanted, atol)


def test_the_losses_and_their_gradients(truth):
    rows = truth.draw(4)
    log_p = truth.log_p(rows)
    assert_close(
        jrbm.contrastive_loss(truth.params, rows[:3], rows[3:]), log_p[3] - log_p[:3].mean()
    )

    def expected():
        each = [truth.log_p(np.where(np.eye(len(row)), np.nan, row)) for row in rows[:1]]
        return (truth.log_p(rows[:1]) - each).sum()

    value, gradient = jax.jit(jax.value_and_grad(jrbm.log_pseudolikelihood))(truth.params, rows[0])
    assert_close(value, expected())
    assert_leaves_close(gradient, truth.slopes(expected), 2e-5)


def test_a_gaussian_conditional_with_far_modes(x64):
    truth = Truth("gg", 6, 8.0, dtype=np.float64)
    rows = np.vstack([truth.draw(2), [[0.0, 3.0]]])
    others = sum(truth.log_p(np.where(hole, np.nan, rows)) for hole in np.eye(2))
    assert_close(
        jrbm.log_pseudolikelihood(truth.params, rows), 2 * truth.log_p(rows) - others, 1e-9
    )


@pytest.mark.parametrize("method", ["pcd", "tempered", "exact"])
def test_the_mean_gradient_of_every_leaf_is_the_exact_one(method):
    truth = Truth(MIXED, 3, 0.5)
    data = punch(truth.draw(3), 0.3)
    options = {"optimizer": SPY, "center": False, "observed": ~np.isnan(data), "gibbs_steps": 2}
    state = jrbm.fit(
        KEY, truth.params, data, num_steps=1500, batch_size=None, method=method, **options
    ).state
    mean = jax.tree.map(lambda total: total / 1500, state.optimizer)
    assert_leaves_close(mean, truth.slopes(lambda: -truth.log_p(data).mean()), 0.06)


@pytest.mark.parametrize("method", ["pcd", "cd", "tempered", "exact"])
def test_every_method_learns_columns_in_any_units(method):
    truth = Truth(MIXED, 3, 1.2, seed=1)
    # Two phases of about equal weight, which independent columns cannot fit.
    truth.w[[0, 5], 0] = 2.5
    truth.c[0] -= np.log(truth.moments()[2][0] / (1 - truth.moments()[2][0]))
    truth.loc[[0, 3]] = [1e6, 0]
    truth.log_scale[[0, 3]] = [4.6, -9]
    truth.b[1] = -np.inf
    data = truth.draw(3000)
    start = jrbm.init(KEY, truth.params.visible, 4, data=data, scale=0.1)
    result = jrbm.fit(KEY, start, data, num_steps=1000, method=method, gibbs_steps=3)
    best = jrbm.log_marginal(truth.params, data).mean()
    before = jrbm.log_marginal(start, data).mean()
    after = jrbm.log_marginal(result.params, data).mean()
    assert best - after < 0.08 < (best - before) / 3
    expected = jrbm.log_pseudolikelihood(result.params, data).mean()
    assert_close(result.history.log_pseudolikelihood[-2:].mean(), expected, atol=0.08)


@pytest.mark.parametrize("holes", [False, True])
def test_scales_do_not_collapse_and_units_do_not_matter(holes):
    rng = np.random.default_rng(0)
    spiky = np.where(rng.random(600) < 0.9, 0, rng.normal(size=600))
    rows = np.transpose([spiky, np.full(600, 3.0), spiky + rng.normal(size=600), np.zeros(600)])
    if holes:
        rows[rng.random(600) < 0.9, 2] = np.nan
    layer = jrbm.Mixed(jrbm.Gaussian(3), jrbm.Categorical(1, 3))
    scores = []
    for units in ([1, 1, 1, 1], [2**-12, 2**10, 2**20, 1]):
        train, test = np.split(rows * units, 2)
        known = {"observed": ~np.isnan(train)} if holes else {}
        start = jrbm.init(KEY, layer, 3, data=train, **known)
        params = jrbm.fit(KEY, start, train, num_steps=800, **known).params
        assert (jax.tree.leaves(params.visible)[1] > jax.tree.leaves(start.visible)[1] - 3.1).all()
        test[:, 1] *= 1.01
        scores.append(jrbm.log_marginal(params, np.nan_to_num(test)).mean() + np.log(units).sum())
    assert_close(scores[0], scores[1], atol=0.15)
