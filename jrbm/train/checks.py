"""What happens to a run at a check, where its held-out rows are scored between two steps.

Each function takes the loop's state and returns it changed. They work on traced arrays, inside a
compiled loop, and on concrete ones, between its blocks.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.model.checks import mask_weights
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.compiling import jit
from jrbm.train import early_stopping
from jrbm.train.averaging import average
from jrbm.train.state import EarlyStoppingState, FitState, LoopState, tree_where
from jrbm.train.step import FitConfig
from jrbm.train.validation import Score, Validation

# Two programs round the same score differently, by less than this.
_RESCORING_ERROR = 1e-4
# Two estimates of the same score differ by fewer standard errors of one than this.
_RESCORING_STDERRS = 6
# With a longer interval, the end of a finish could overflow.
_MAX_STEPS_PER_CHECK = 2**28


def checked_entries(config: FitConfig) -> range:
    """Returns the entries of the call's history that end with a check, unless it stops early."""
    validation = config.validation
    if validation is None or config.num_steps == 0:
        return range(0)
    return range(validation.first_check, config.num_entries, validation.entries_per_check)


def run_check(
    config: FitConfig, loop_state: LoopState, entry: Array | int, *, is_last: bool
) -> LoopState:
    """Scores the model that a user would get, for that `entry` of the history and for the watch."""
    validation = config.validation
    assert validation is not None
    entry_length = xp.minimum(config.steps_per_entry, _MAX_STEPS_PER_CHECK)
    steps_per_check = (validation.entries_per_check * entry_length).astype(np.int32)
    if validation.is_exact:
        return _run_exact_check(validation, loop_state, entry, steps_per_check)
    loop_state = to_host(loop_state)
    model = average(loop_state.params, loop_state.lag)
    score = validation.score(model, loop_state.state.seed, config.data, is_last=is_last)
    loop_state = _with_score(loop_state, entry, score)
    return _record(validation, loop_state, score.value[None], score.reliable, steps_per_check)


@jit
def _run_exact_check(
    validation: Validation, loop_state: LoopState, entry: Array | int, steps_per_check: Array
) -> LoopState:
    watch = loop_state.state.watch
    assert watch is not None
    models = [average(loop_state.params, loop_state.lag)]
    if loop_state.lag is None and validation.patience is not None:
        # While the rate is high the score swings. That of the entry's average shows the trend.
        models.append(watch.average)
    # A loop over the models compiles the score only once.
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    scores = lax.map(validation.exact_score, stacked)
    loop_state = _with_score(loop_state, entry, Score(*(field[0] for field in scores)))
    return _record(validation, loop_state, scores.value, np.array(True), steps_per_check)


def score_last_entry(
    config: FitConfig, loop_state: LoopState, steps_taken: int
) -> tuple[LoopState, bool]:
    """Gives the history a last estimate if it has none, as when a callback has stopped the run.

    The watch does not record it, since an unbroken run would have had no check there. So this also
    returns whether the model beats the watch's best.
    """
    entry = (steps_taken - 1) // config.steps_per_entry
    verdicts, watch = to_host((loop_state.verdicts, loop_state.state.watch))
    if verdicts is None or watch is None or steps_taken == 0 or verdicts[entry, 1] != 0:
        return loop_state, False
    score = _score(config, average(loop_state.params, loop_state.lag), loop_state.state)
    is_best = early_stopping.is_best(watch, score.value, score.reliable)
    return _with_score(loop_state, entry, score), bool(is_best)


def _with_score(loop_state: LoopState, entry: Array | int, score: Score) -> LoopState:
    """Writes a score into that `entry` of the history, and leaves the watch as it is."""
    sums = xp.put(to_host(loop_state.history_sums), (entry, -1), score.value)
    verdicts = to_host(loop_state.verdicts)
    if verdicts is not None:
        mark = xp.where(score.reliable, 1, -1).astype(verdicts.dtype)
        verdicts = xp.put(verdicts, entry, xp.stack([score.stderr, mark]))
    return loop_state._replace(history_sums=sums, verdicts=verdicts)


def _record(
    validation: Validation,
    loop_state: LoopState,
    scores: Array,
    is_reliable: Array,
    steps_per_check: Array,
) -> LoopState:
    state = loop_state.state
    assert state.watch is not None
    model = average(loop_state.params, loop_state.lag)
    watch = early_stopping.record_check(state.watch, model, scores, is_reliable)
    if validation.patience is not None:
        watch = early_stopping.plan_finish(watch, validation.patience, state.step, steps_per_check)
    return _with_watch(loop_state, watch)


def go_back_if_due(config: FitConfig, loop_state: LoopState) -> LoopState:
    """Returns the run at its best model, if patience has just run out.

    An optimizer that holds a copy of the model cannot be moved, and finishes from where it is.
    """
    watch = loop_state.state.watch
    if watch is None or config.optimizer.holds_model:
        return loop_state
    is_due = to_host(loop_state.state.step) == to_host(watch.patience_ended)
    if xp.is_host(is_due) and not is_due:
        return loop_state
    best, params, lag = to_host((watch.best, loop_state.params, loop_state.lag))
    no_lag = jax.tree.map(xp.zeros_like, lag)
    params, lag = tree_where(is_due, (best, no_lag), (params, lag))
    return loop_state._replace(params=params, lag=lag)


def resume_watch(config: FitConfig, loop_state: LoopState) -> LoopState:
    """Prepares the watch of an earlier call for this one, which may have other held-out rows.

    It is kept if these rows give the best model the same score, and otherwise starts anew.
    """
    watch = loop_state.state.watch
    if config.validation is None or watch is None:
        return loop_state
    if config.validation.patience is None:
        watch = early_stopping.without_finish(watch)
    is_unscored = early_stopping.is_unscored(watch)
    if xp.is_host(is_unscored) and is_unscored:
        return _with_watch(loop_state, watch)
    # The model may have lost connections since.
    watch = watch._replace(best=mask_weights(watch.best))
    score = _score(config, watch.best, loop_state.state)
    tolerance = (
        _RESCORING_ERROR * (1 + xp.abs(watch.best_score)) + _RESCORING_STDERRS * score.stderr
    )
    is_kept = is_unscored | (xp.abs(score.value - watch.best_score) <= tolerance)
    new_watch = early_stopping.initial_watch(loop_state.params)
    return _with_watch(loop_state, tree_where(is_kept, watch, new_watch))


def replace_early_scores(config: FitConfig, saved: LoopState, start: LoopState) -> LoopState:
    """Returns a `saved` point with estimates in place of an early checkpoint's pseudo-likelihoods.

    Its best model is scored again. Its other scores are dropped.
    """
    watch = saved.state.watch
    if watch is None or start.verdicts is None or saved.verdicts is not None:
        return saved
    saved = saved._replace(verdicts=start.verdicts)
    if early_stopping.is_unscored(watch):
        return saved
    score = _score(config, watch.best, saved.state)
    watch = watch._replace(scores=early_stopping.initial_watch(watch.best).scores)
    watch = early_stopping.record_check(watch, watch.best, score.value[None], score.reliable)
    return _with_watch(saved, watch)


_exact_score = jit(Validation.exact_score)


def _score(config: FitConfig, params: RBM, state: FitState) -> Score:
    assert config.validation is not None
    if config.validation.is_exact:
        return to_host(_exact_score(config.validation, params))
    return config.validation.score(params, state.seed, config.data)


def _with_watch(loop_state: LoopState, watch: EarlyStoppingState) -> LoopState:
    return loop_state._replace(state=dataclasses.replace(loop_state.state, watch=watch))
