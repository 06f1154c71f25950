"""Validation rows, the best model by their score, and patience."""

from functools import partial

import chex
import jax
import numpy as np
import pytest

import jrbm
from tests import oracle
from tests.joint import punch
from tests.oracle import assert_close
from tests.train.shared import FEW_ROWS, HELD_OUT, KEY
from tests.train.shared import fit_few_rows as fit

pytestmark = pytest.mark.slow


def score(params):
    return oracle.log_p(params) @ oracle.frequencies(HELD_OUT)


def test_validation_keeps_the_best_model_and_patience_stops_near_it():
    seen = []
    full = fit(num_steps=1010, validation=HELD_OUT, patience=99, callback=seen.append)
    scores = [score(result.params) for result in [*seen, full]]
    assert_close(full.history.validation, scores)
    assert full.history.validation_metric == "log_likelihood"
    np.testing.assert_array_equal(full.history.validation_steps, full.history.step)
    assert full.history.validation_reliable.all()
    assert not full.history.validation_stderr.any()
    assert score(full.best_params) == max(scores) > scores[-1] + 0.5

    seen.clear()
    stopped = fit(num_steps=1010, validation=HELD_OUT, patience=3, callback=seen.append)
    assert stopped.step == stopped.history.step[-1] < 400
    assert score(stopped.best_params) > max(scores) - 0.05
    # It has gone back to its best model, and so ends better than where its patience ran out.
    assert score(stopped.params) > score(seen[stopped.state.watch.patience_ended // 20 - 1].params)
    moves = abs(np.diff([result.params.weights for result in seen], axis=0)).mean((1, 2))
    assert moves[-1] < moves[len(moves) // 2] / 5

    traced = jax.jit(lambda rows: fit(num_steps=1010, validation=rows, patience=3))(HELD_OUT)
    assert traced.step == stopped.step
    assert_close(traced.best_params.weights, stopped.best_params.weights, atol=1e-3)


def test_a_best_score_does_not_outlive_its_rows():
    first = fit(num_steps=200, validation=FEW_ROWS, patience=99)
    seen = []
    again = partial(jrbm.fit, KEY, first.params, FEW_ROWS, state=first.state, callback_every=20)
    other = again(num_steps=60, validation=HELD_OUT, patience=99, callback=seen.append)
    assert score(other.best_params) == max(score(result.params) for result in seen)
    same = again(num_steps=0, validation=FEW_ROWS, patience=99)
    chex.assert_trees_all_equal(same.best_params, first.best_params)


def test_an_outlier_among_the_validation_rows_is_warned_of():
    rows = np.random.default_rng(0).normal(size=(20, 1))
    start = jrbm.init(KEY, jrbm.Gaussian(1), 1, data=rows)
    with pytest.warns(RuntimeWarning, match="best_params means nothing.*outlier"):
        jrbm.fit(KEY, start, rows, num_steps=5, method="exact", validation=[[0.1], [1e20]])


def test_validation_with_holes():
    rows = punch(HELD_OUT[:20], 0.3)
    result = fit(num_steps=5, method="cd", validation=rows, validation_observed=~np.isnan(rows))
    expected = np.mean([oracle.given(result.params, row, ~np.isnan(row))[0] for row in rows])
    assert_close(result.history.validation, [expected])


def test_a_sum_that_costs_too_much_is_estimated():
    result = fit(num_steps=20, validation=HELD_OUT, max_units=4)
    assert result.history.validation_metric == "estimated_log_likelihood"
    assert_close(result.history.validation, [score(result.params)], atol=0.03)
    without = fit(num_steps=0, max_units=4, state=result.state)
    assert without.history.validation is None
    assert without.best_params is without.params


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation": HELD_OUT[:, :3]}, "validation has shape"),
        ({"validation": 2 * HELD_OUT - 1}, "validation.*spins"),
        ({"validation": HELD_OUT[:0]}, "validation is empty"),
        ({"patience": 3}, "validation="),
        ({"validation": HELD_OUT, "patience": 0}, "patience"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit(num_steps=1, **options)
