"""Where the held-out log p is too dear to sum, it is estimated, and judged by its verdict."""

from functools import partial

import chex
import jax
import numpy as np
import pytest

import jrbm
from jrbm.model.data import check_dataset
from jrbm.train import held_out, validation, validation_budget
from jrbm.train.validation_budget import plan_estimates
from tests import oracle
from tests.joint import punch
from tests.oracle import assert_close
from tests.train.shared import FEW_ROWS, HELD_OUT, KEY, START

pytestmark = pytest.mark.slow
# With no units allowed, log Z is estimated, and yet the oracle knows it.
fit = partial(jrbm.fit, KEY, data=FEW_ROWS, validation=HELD_OUT, max_units=0, callback_every=20)


def score(params):
    return oracle.log_p(params) @ oracle.frequencies(HELD_OUT)


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    """A model this small would need a long run to pay for several estimates."""
    monkeypatch.setattr(validation_budget, "_OVERHEAD_TERMS", 0)
    monkeypatch.setattr(validation_budget, "_MAX_SWEEPS", 15_000)


@pytest.fixture
def flattery(monkeypatch):
    """Makes log Z exact, but unreliable and too low by the given nats at the calls so numbered."""
    errors = {}
    models = []

    def estimate(key, params, **options):
        error = errors.get(len(models), 0)
        models.append(params)
        return jrbm.Measured(np.float32(oracle.log_z(params) - error), 0.0, np.array(error == 0))

    monkeypatch.setattr(validation, "estimate_log_partition", estimate)
    return errors


def test_the_scores_are_those_of_the_models_that_a_callback_sees(request):
    seen = {}
    result = fit(START, num_steps=310, callback=lambda x: seen.update({int(x.step): x.params}))
    history = result.history
    steps = history.validation_steps.tolist()
    assert history.validation_metric == "estimated_log_likelihood"
    assert 3 < len(steps) < len(history.step) / 2
    assert steps[-1] == 310
    assert history.validation_reliable.all()

    models = [*(seen[step] for step in steps[:-1]), result.params]
    errors = history.validation - np.array([score(model) for model in models])
    assert (abs(errors) < 4 * history.validation_stderr).all()
    assert (history.validation_stderr < 0.1).all()
    chex.assert_trees_all_equal(result.best_params, models[np.argmax(history.validation)])

    # The scores do not steer the run. With no validation it is another program, and rounds apart.
    request.getfixturevalue("flattery").update({0: 5, 2: 1})
    chex.assert_trees_all_equal(result.params, fit(START, num_steps=310).params)
    unwatched = fit(START, num_steps=310, validation=None)
    chex.assert_trees_all_close(result.params, unwatched.params, atol=0.05)


def test_a_stopped_run_is_scored_at_its_end_and_goes_on_as_if_unbroken(tmp_path):
    call = partial(fit, patience=1)
    whole = call(START, num_steps=400)
    assert whole.step == whole.history.validation_steps[-1] < 400
    first_check = int(whole.history.validation_steps[0])
    patience_ended = int(whole.state.watch.patience_ended)

    for step in [20, first_check + 20, patience_ended]:
        path = tmp_path / str(step)
        part = call(START, num_steps=400, checkpoint=path, callback=lambda x, at=step: x.step == at)
        assert part.history.validation_steps[-1] == step
        assert_close(score(part.best_params), max(part.history.validation), atol=0.1)
        rest = call(part.params, state=part.state, num_steps=400 - step)
        chex.assert_trees_all_equal((rest.params, rest.state), (whole.params, whole.state))
    chex.assert_trees_all_equal(call(START, num_steps=400, checkpoint=path), whole)


def test_a_traced_run_has_the_same_checks(monkeypatch):
    # A sum stands in for the estimate, which takes long to compile.
    def estimate(key, params, **options):
        return jrbm.Measured(jrbm.log_partition(params), np.float32(0), np.array(True))

    monkeypatch.setattr(validation, "estimate_log_partition", estimate)
    # Rounding could change a chain's draw, and so the run has none.
    monkeypatch.setattr("jrbm.train.fit._TERMS_WORTH_A_CHECK", 0)
    call = partial(fit, START, num_steps=400, patience=1, method="exact", max_units=32)
    expected = call()
    traced = jax.jit(lambda rows: call(validation=rows))(HELD_OUT)
    is_taken = ~np.isnan(traced.history.validation)
    assert traced.step == expected.step < 400
    assert_close(traced.history.validation_steps[is_taken], expected.history.validation_steps)
    assert_close(traced.history.validation[is_taken], expected.history.validation, atol=1e-2)
    chex.assert_trees_all_close(traced.params, expected.params, atol=1e-2)


def test_an_unreliable_estimate_never_makes_a_model_the_best(flattery):
    honest = fit(START, num_steps=400, validation=FEW_ROWS, patience=1)
    last = len(honest.history.validation) - 1
    flattery.update({last + 2: 50, 2 * last + 1: 50})
    seen = {}
    with pytest.warns(RuntimeWarning, match="unreliable estimate, so best_params is an earlier"):
        result = fit(
            START,
            num_steps=400,
            validation=FEW_ROWS,
            patience=1,
            callback=lambda x: seen.update({int(x.step): x.params}),
        )
    history = result.history
    assert np.flatnonzero(~history.validation_reliable).tolist() == [1, last]
    # Neither is a flattering score stale, nor does it make the next one so.
    assert result.step == 400
    chex.assert_trees_all_equal(result.best_params, seen[int(history.validation_steps[-2])])


def test_with_no_reliable_estimate_the_best_model_is_the_last(flattery):
    flattery.update(dict.fromkeys(range(20), 1))
    result = fit(START, num_steps=400, patience=1)
    assert result.step == 400
    chex.assert_trees_all_equal(result.best_params, result.params)


def test_a_best_score_does_not_outlive_its_rows():
    first = fit(START, num_steps=60, validation=FEW_ROWS)
    same = fit(first.params, state=first.state, num_steps=0, validation=FEW_ROWS)
    chex.assert_trees_all_equal(same.state.watch, first.state.watch)
    other = fit(first.params, state=first.state, num_steps=20)
    assert (
        other.state.watch.best_score == other.history.validation[0] < first.history.validation[-1]
    )


@pytest.mark.parametrize("num_rows", [20, 300])
def test_rows_with_holes(num_rows):
    """A short run can afford only some of 300, and the error bar allows for the others."""
    rows = punch(HELD_OUT[:num_rows], 0.5)
    result = fit(START, num_steps=5, validation=rows, validation_observed=~np.isnan(rows))
    expected = np.mean([oracle.given(result.params, row, ~np.isnan(row))[0] for row in rows])
    (stderr,) = result.history.validation_stderr
    assert_close(result.history.validation, [expected], atol=3 * stderr)
    assert (stderr > 0.03) == (num_rows == 300)


@pytest.mark.parametrize("num_steps", [1000, 30_000, 10**7])
@pytest.mark.parametrize("hole_share", [0, 0.005, 0.5])
def test_the_plan_leaves_most_sweeps_to_training(num_steps, hole_share):
    params = oracle.random_model(784, 500)
    observed = np.random.default_rng(0).random((1000, 784)) >= hole_share
    data = check_dataset(params, np.zeros((1000, 784)), observed=observed if hole_share else None)
    budget, steps_per_check = plan_estimates(params, data, 360, num_steps, num_steps)
    for_rows = 2000 * budget.num_rows * ((~observed).sum(1) > 10).mean()
    earlier_checks = max(num_steps // steps_per_check - 1, 0)
    sweeps = earlier_checks * (budget.log_z_sweeps + for_rows) + budget.last_log_z_sweeps + for_rows
    assert sweeps < 0.21 * 360 * num_steps
    assert hole_share > 0 or budget.num_rows == 1000


@pytest.mark.parametrize("is_reliable", [True, False])
def test_the_estimator_goes_back_only_by_reliable_scores(is_reliable, flattery, monkeypatch):
    monkeypatch.setattr(held_out, "_MAX_TERMS", 0)
    if not is_reliable:
        flattery.update({check: check for check in range(1, 20)})
    rows = np.vstack([FEW_ROWS, HELD_OUT[:100]])
    weights = np.repeat([1, 0.01], [12, 100])
    held = np.repeat([0, 0.01], [12, 100])
    result = held_out.fit_with_held_out(
        KEY, lambda _: START, rows, None, weights, held, num_steps=3000
    )
    assert result.step < 1500 if is_reliable else result.step == 3000
