"""Gaussian hidden units reach strong couplings, by a move that no visible state can see."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jrbm
from jrbm.train.self_couplings import reset_if_due
from tests import oracle
from tests.oracle import assert_close
from tests.train.shared import KEY

pytestmark = pytest.mark.slow
ONE_HOT = np.array([[*np.eye(3)[code], flag] for code in range(3) for flag in range(2)])


def log_p(params, features):
    weights, visible_bias, hidden_bias = oracle.arrays(params)
    return log_softmax(
        features @ visible_bias + ((hidden_bias + features @ weights) ** 2).sum(1) / 2
    )


@pytest.mark.parametrize("scale", [0, 0.01, 2])
@pytest.mark.parametrize(
    ("visible", "features"),
    [(None, oracle.states(4)), (jrbm.Mixed(jrbm.Categorical(1, 3), jrbm.Binary(1)), ONE_HOT)],
)
def test_the_move_changes_no_probability(visible, features, scale):
    params = oracle.random_model(4, 6, scale).replace(visible=visible, hidden=jrbm.Gaussian(6))
    moved = jax.jit(reset_if_due)(params, np.float32(features.mean(0)), 0)
    assert_close(log_p(moved, features), log_p(params, features), atol=2e-4)
    assert_close(np.linalg.eigvalsh(moved.weights @ moved.weights.T)[0], 4, atol=1e-4)


@pytest.mark.parametrize(
    "params",
    [
        oracle.random_model(4, 3).replace(hidden=jrbm.Gaussian(3)),
        oracle.random_model(4, 4).replace(hidden=jrbm.Rectified(4)),
        oracle.random_model(4, 4).replace(hidden=jrbm.Gaussian(4), connections=np.eye(4) > 0),
    ],
    ids=["few units", "rectified", "connections"],
)
def test_a_model_without_that_freedom_is_left_alone(params):
    assert reset_if_due(params, np.full(4, 0.5), 0) is params


@pytest.mark.runs_long
def test_a_frustrated_lattice_gets_couplings_of_full_size():
    places = np.arange(12).reshape(3, 4)
    truth = np.zeros((12, 12))
    truth[places[:, :-1], places[:, 1:]] = truth[places[:-1], places[1:]] = 0.9
    truth *= np.random.default_rng(0).choice([-1, 1], truth.shape)
    v = oracle.states(12)
    spins = 2 * v - 1
    p = np.exp(log_softmax(((spins @ truth) * spins).sum(1) + 0.1 * spins.sum(1)))
    rows = np.argsort(-p)[:2048]

    start = jrbm.init(KEY, 12, jrbm.Gaussian(12), data=v, sample_weight=p)
    options = {"method": "exact", "batch_size": 100, "num_steps": 1500}
    result = jrbm.fit(KEY, start, v[rows], sample_weight=p[rows], **options)
    weights = np.float64(result.params.weights)
    slope = (weights @ weights.T / 4 * truth).sum() / np.square(truth).sum()
    assert_close(slope, 1, atol=0.07)
