"""The probability of some columns given others."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jrbm
from tests import oracle
from tests.joint import MODELS
from tests.oracle import M, assert_close


@pytest.mark.parametrize("has_holes", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_it_is_a_ratio_of_marginals(kind, has_holes):
    truth = MODELS[kind]()
    rng = np.random.default_rng(0)
    rows = truth.draw(4)
    given = rng.random(rows.shape) < 0.5
    given[0] = False
    given[1] = True
    observed = rng.random(rows.shape) < 0.7 if has_holes else None
    if has_holes:
        rows[~observed] = np.nan
    expected = truth.log_p(rows) - truth.log_p(np.where(given, rows, np.nan))
    found = jrbm.log_marginal(truth.params, rows, observed=observed, given=given)
    assert_close(found, expected, 3e-5)


def classifier_log_p(weights, visible_bias, hidden_bias, x, labels):
    inputs = (hidden_bias + x @ weights[:64])[:, None] + weights[None, 64:]
    logits = visible_bias[None, 64:] + np.logaddexp(0, inputs).sum(-1)
    return log_softmax(logits, axis=1)[np.arange(len(x)), labels]


@pytest.mark.slow
def test_a_classifier_too_large_for_log_z_and_its_gradient():
    rng = np.random.default_rng(0)
    fields = oracle.arrays(oracle.random_model(74, 100, 0.2))
    layer = jrbm.Mixed(jrbm.Binary(64), jrbm.Categorical(1, 10))
    params = jrbm.RBM(*map(np.float32, fields), layer)
    x = rng.integers(2, size=(40, 64))
    labels = rng.integers(10, size=40)
    score = partial(jrbm.log_marginal, v=np.c_[x, labels], given=np.arange(65) < 64)
    assert_close(score(params), classifier_log_p(*fields, x, labels), 1e-4)

    gradient = jax.jit(jax.grad(lambda params: score(params).mean()))(params)
    direction = [rng.normal(size=field.shape) for field in fields]
    ends = []
    for step in (1e-6, -1e-6):
        moved = [field + step * change for field, change in zip(fields, direction, strict=True)]
        ends.append(classifier_log_p(*moved, x, labels).mean())
    slope = sum((a * b).sum() for a, b in zip(oracle.arrays(gradient), direction, strict=True))
    assert_close(slope, (ends[0] - ends[1]) / 2e-6, 1e-4)


def test_masks_broadcast_and_may_be_traced():
    masks = np.array([[True, False], [False, True]])
    row = np.array([1, 0])
    expected = [oracle.log_p(M)[2] - oracle.given(M, row, mask)[0] for mask in masks]
    assert_close(jrbm.log_marginal(M, row, given=masks), expected)
    traced = jax.jit(lambda given: jrbm.log_marginal(M, row, given=given))
    assert_close(traced(masks.astype(np.int32)), expected)
    assert np.isnan(traced(np.array([[1, 0], [2, 0]], np.int32))).tolist() == [False, True]


def test_a_traced_mask_of_lower_rank_than_its_rows():
    rows = np.ones((2, 3, 2))
    masks = np.array([[1, 0], [0, 1], [1, 1]], bool)
    traced = jax.jit(lambda given: jrbm.log_marginal(M, rows, given=given))
    assert_close(traced(masks), jrbm.log_marginal(M, rows, given=masks))


def test_an_impossible_value_is_minus_infinity_unless_it_is_given():
    params = M.replace(visible_bias=np.float32([-np.inf, 0]))
    assert jrbm.log_marginal(params, [1, 0], given=[False, True]) == -np.inf
    with pytest.raises(ValueError, match="probability 0"):
        jrbm.log_marginal(params, [1, 0], given=[True, False])


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (M, {"given": [0, 2]}, "given must be a boolean"),
        (M, {"given": [0, 1, 1]}, "given"),
        (M, {"given": [0, 1], "log_z": 1.0}, "cancels"),
        (
            oracle.random_model(60, 50),
            {"given": np.arange(60) < 10},
            "50 columns that are not given",
        ),
    ],
)
def test_refusals(params, options, message):
    with pytest.raises(ValueError, match=message):
        jrbm.log_marginal(params, np.zeros(len(params.visible_bias)), **options)


def test_an_outlier_that_would_round_away_the_answer_is_refused():
    params = jrbm.RBM([[0.0], [1.0]], [0, 0], [0], jrbm.Mixed(jrbm.Gaussian(1), jrbm.Binary(1)))
    with pytest.raises(ValueError, match="too large for float32"):
        jrbm.log_marginal(params, [1e4, 1], given=[True, False])
