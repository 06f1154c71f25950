"""Training that holds out some of its own rows, and stops early on them."""

import numpy as np
import pytest

import jrbm
from jrbm.train.held_out import fit_with_held_out, hold_out, weight_decay_for
from tests import oracle
from tests.train.shared import FEW_ROWS, HELD_OUT, KEY, START


def test_a_whole_weight_is_held_out_copy_by_copy():
    held = hold_out(np.random.default_rng(0), np.array([4000.0, 1000.0]))
    np.testing.assert_allclose(held, held.round())
    np.testing.assert_allclose(held, [600, 150], rtol=0.2)


def test_a_fractional_weight_is_held_out_whole_or_not_at_all():
    held = hold_out(np.random.default_rng(0), np.full(10_000, 0.5))
    assert set(held) == {0, 0.5}
    assert 150 < np.count_nonzero(held) < 250


def test_nothing_is_held_out_of_very_few_rows():
    assert not hold_out(np.random.default_rng(0), np.ones(26)).any()


def test_only_a_table_with_few_rows_for_its_features_gets_more_decay():
    assert weight_decay_for(10, np.ones(1000)) is None
    assert weight_decay_for(10, np.full(10, 100.0)) is None
    assert weight_decay_for(10, np.ones(40)) == 2**-10
    assert weight_decay_for(1000, np.ones(10)) == 2**-8


@pytest.mark.slow
def test_a_run_that_overfits_stops_early_and_keeps_its_gain():
    rows = np.vstack([FEW_ROWS, HELD_OUT[:100]])
    weights = np.repeat([1, 0.01], [12, 100])
    held = np.repeat([0, 0.01], [12, 100])
    result = fit_with_held_out(KEY, lambda _: START, rows, None, weights, held, num_steps=3000)
    overfitted = jrbm.fit(KEY, START, rows, sample_weight=weights - held, num_steps=3000)

    assert result.step == result.history.step[-1] < 1500
    assert (np.diff(result.history.step) > 0).all()
    unseen = oracle.frequencies(HELD_OUT[100:])
    score = oracle.log_p(result.params) @ unseen
    assert score > oracle.log_p(START) @ unseen + 0.5
    assert score > oracle.log_p(overfitted.params) @ unseen + 0.5
