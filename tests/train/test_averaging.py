"""An unfinished run hands out an average of its parameters, and goes on as if it had not."""

import dataclasses
import pickle
from functools import partial

import chex
import jax
import numpy as np
import pytest

import jrbm
from tests import oracle
from tests.train.shared import HELD_OUT, KEY, SPY, START

pytestmark = pytest.mark.slow
fit = partial(jrbm.fit, KEY, data=HELD_OUT, method="cd", batch_size=4, callback_every=20)


def score(params):
    return oracle.log_p(params) @ oracle.frequencies(HELD_OUT)


def stop_at(step):
    return lambda result: result.step == step


@pytest.fixture(scope="module")
def halfway():
    return fit(START, num_steps=80, callback=stop_at(40))


def test_a_callback_sees_a_weighted_mean_of_the_latest_iterates():
    seen = []
    result = fit(START, num_steps=41, callback=seen.append, callback_every=1)
    iterates = [seen[0].params, *(so_far.state.iterate.params for so_far in seen[1:40])]
    # The weight of step t grows as t·(t + 1)·…·(t + 10).
    shares = np.prod(np.arange(1, 41.0)[:, None] + np.arange(11), axis=1)
    fields = zip(*map(oracle.arrays, iterates), strict=True)
    expected = [np.average(field, axis=0, weights=shares) for field in fields]
    oracle.assert_fields_close(seen[39].params, expected)
    assert result.state.iterate is None
    chex.assert_trees_all_close(result.params, iterates[-1], atol=1e-5)


def test_the_average_is_a_better_model_than_the_iterate():
    seen = []
    fit(START, num_steps=3000, callback=lambda result: seen.append(result) or result.step == 800)
    gains = [score(so_far.params) - score(so_far.state.iterate.params) for so_far in seen[10:]]
    assert min(gains) > 0
    assert np.mean(gains) > 0.03


@pytest.mark.parametrize("options", [{"optimizer": SPY}, {"method": "exact", "batch_size": None}])
def test_other_optimizers_and_exact_gradients_are_not_averaged(options):
    assert fit(START, num_steps=80, callback=stop_at(40), **options).state.iterate is None


@pytest.mark.parametrize("way", ["pickle", "leaves"])
def test_a_stopped_run_ends_where_an_unbroken_one_does(way, halfway):
    if way == "pickle":
        params, state = pickle.loads(pickle.dumps((halfway.params, halfway.state)))
    else:
        leaves = jax.device_get(jax.tree.leaves((halfway.params, halfway.state)))
        blank = fit(START, num_steps=3, callback_every=2, callback=lambda _: True)
        params, state = jax.tree.structure((blank.params, blank.state)).unflatten(leaves)
    seen = []
    unbroken_seen = []
    rest = fit(params, state=state, num_steps=40, callback=seen.append)
    whole = fit(START, num_steps=80, callback=unbroken_seen.append)
    chex.assert_trees_all_equal((rest.params, rest.state), (whole.params, whole.state))
    chex.assert_trees_all_equal(seen[0].params, unbroken_seen[2].params)


def test_a_change_to_the_model_is_not_lost(halfway):
    connections = np.tri(8, 6, dtype=bool)
    changed = halfway.params.replace(weights=2 * halfway.params.weights, connections=connections)
    result = fit(changed, state=halfway.state, num_steps=0)
    oracle.assert_close(result.params.weights, changed.weights * connections)
    expected = (halfway.state.iterate.params.weights + halfway.params.weights) * connections
    oracle.assert_close(result.state.iterate.params.weights, expected)


def test_an_iterate_of_another_model_is_refused(halfway):
    other = halfway.state.iterate._replace(params=oracle.random_model(8, 5))
    with pytest.raises(ValueError, match=r"state\.iterate"):
        fit(halfway.params, state=dataclasses.replace(halfway.state, iterate=other), num_steps=1)


def test_before_any_score_the_best_model_is_the_latest(halfway):
    result = fit(halfway.params, state=halfway.state, num_steps=0, validation=HELD_OUT)
    chex.assert_trees_all_equal(result.best_params, halfway.params)
