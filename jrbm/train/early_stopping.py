"""Early stopping: the best model so far, and the rule by which a run finishes.

Held-out rows are scored at intervals, called checks. A check is stale if it brings no better score,
and patience runs out after so many stale checks in a row. The record of the checks so far, with the
best model and its score, is called the watch, and is kept in `FitState.watch`.

A plain stop would end on a model that has overfitted, and that still jitters. So a run that is out
of patience goes back to its best model, and *finishes* from there: it takes the last third of a
schedule whose first two thirds led to that model. `fit` and `RBMDensity` both follow this rule.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.train.optimizers import share_of_peak_rate
from jrbm.train.state import EarlyStoppingState, FitState, tree_where

# A gain of fewer nats is no reason to go on.
_MIN_GAIN = 1e-3
# The finish is one part in this many of its schedule.
_SCHEDULE_PER_FINISH = 3
# A shorter one would leave the columns of a table with many holes unfitted.
_MIN_FINISHING_CHECKS = 2
# A step that no run reaches.
_NEVER = np.iinfo(np.int32).max


def _no_score(dtype: np.dtype) -> float:
    """The best score before any check. It is finite, since `jax.debug_infs` would stop at -inf."""
    return float(np.finfo(dtype).min)


def is_unscored(watch: EarlyStoppingState) -> Array:
    """Returns whether no model has a reliable score. A saved state may mark that with -inf."""
    return watch.best_score <= _no_score(watch.scores.dtype)


def initial_watch(params: RBM) -> EarlyStoppingState:
    """Returns the state of early stopping before the first check."""
    dtype = params.weights.dtype
    return EarlyStoppingState(
        best=params,
        average=params,
        scores=np.full(2, _no_score(dtype), dtype),
        stale=np.array(0, np.int32),
        patience_ended=np.array(_NEVER, np.int32),
        last_step=np.array(_NEVER, np.int32),
    )


def without_finish(watch: EarlyStoppingState) -> EarlyStoppingState:
    """Returns the watch of a run that goes on regardless of its scores."""
    never = np.array(_NEVER, np.int32)
    return watch._replace(patience_ended=never, last_step=never)


def is_best(watch: EarlyStoppingState, score: Array, is_reliable: Array) -> Array:
    """Returns whether a model with that score is the best so far."""
    return is_reliable & ((score > watch.best_score) | is_unscored(watch))


def record_check(
    watch: EarlyStoppingState, params: RBM, scores: Array, is_reliable: Array
) -> EarlyStoppingState:
    """Returns the watch after a check.

    `scores` is a vector. It holds the score of `params`, and then that of `watch.average` if that
    was scored too. An unreliable score flatters. So it can show that a check is stale, but a gain
    in it counts for nothing.
    """
    has_risen = (scores > watch.scores + _MIN_GAIN).any()
    stale_if_risen = xp.where(is_reliable, 0, watch.stale)
    return watch._replace(
        best=tree_where(is_best(watch, scores[0], is_reliable), params, watch.best),
        scores=xp.where(is_reliable, xp.fmax(watch.scores, scores), watch.scores),
        stale=xp.where(has_risen, stale_if_risen, watch.stale + 1).astype(np.int32),
    )


def update_average(watch: EarlyStoppingState, params: RBM, count: Array) -> EarlyStoppingState:
    """Takes `params` into the average, which then covers `count` steps."""
    share = 1 / count.astype(params.weights.dtype)
    average = jax.tree.map(lambda new, old: old + share * (new - old), params, watch.average)
    return watch._replace(average=average)


def finishing_steps(best_step: Array | int, steps_per_check: Array | int) -> Array:
    """Returns the length of the finish from a model of that step. It ends with a check."""
    num_checks = -(-best_step // (_SCHEDULE_PER_FINISH - 1) // steps_per_check)
    return xp.maximum(num_checks, _MIN_FINISHING_CHECKS) * steps_per_check


def plan_finish(
    watch: EarlyStoppingState, patience: int, step: Array, steps_per_check: Array | int
) -> EarlyStoppingState:
    """If patience runs out at this `step`, gives the watch the step at which the run is to stop."""
    patience_ends = (watch.stale >= patience) & (watch.patience_ended == _NEVER)
    best_step = step - watch.stale * steps_per_check
    last_step = (step + finishing_steps(best_step, steps_per_check)).astype(np.int32)
    return watch._replace(
        patience_ended=xp.where(patience_ends, step, watch.patience_ended),
        last_step=xp.where(patience_ends, last_step, watch.last_step),
    )


def finishing_factor(state: FitState) -> Array | float:
    """Returns the factor on the learning rate: 1 until patience runs out, and then falling to 0."""
    watch = state.watch
    if watch is None:
        return 1.0
    steps_left = watch.last_step - state.step
    share_left = jnp.clip(steps_left / jnp.maximum(watch.last_step - watch.patience_ended, 1), 0, 1)
    factor = share_of_peak_rate(1 - share_left / _SCHEDULE_PER_FINISH)
    return jnp.where(watch.patience_ended == _NEVER, 1, factor)


def has_stopped(state: FitState) -> Array:
    """Returns whether patience has run out, and the run has finished since."""
    if state.watch is None:
        return np.array(False)
    return to_host(state.step) >= to_host(state.watch.last_step)
