"""Early stopping: the score of held-out rows, the best model so far, and the rule for stopping.

The rows are scored at intervals, called checks. A check is stale if it brings no better score, and
patience runs out after so many stale checks in a row. The record of the checks so far, with the
best model and its score, is called the watch, and is kept in `FitState.watch`. The score and the
rule work on traced arrays, inside the training loop, and on NumPy arrays, between its steps.

While the learning rate is high the score swings, and a plain stop would end on a worse model. So
`fit` also scores the average of the parameters since the last check, which shows the trend. And
when patience runs out it anneals: it lets the rate fall to 0 before it stops.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.exact.marginal import log_likelihoods
from jrbm.model.checks import mask_weights
from jrbm.model.conditionals import sampled_pseudolikelihood
from jrbm.model.data import Dataset
from jrbm.model.energies import hidden_input
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.batches import padded_count
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import jit
from jrbm.train.losses import weighted_sum
from jrbm.train.state import EarlyStoppingState, FitState, tree_where

# A pseudo-likelihood is averaged over about this many cells, which are the same at every check.
_SAMPLED_CELLS = 20_000
# Every row is scored, so padding costs time, and a small table gets only this much.
_MIN_PADDED_ROWS = 32
# A gain of fewer nats is no reason to go on.
_MIN_GAIN = 1e-3
# The steps in which the rate falls to 0 are at least this share of those before them.
_ANNEALING_SHARE = 0.5
# Two programs round the same score differently, by less than this.
_RESCORING_ERROR = 1e-4
# A step that no run reaches.
_NEVER = np.iinfo(np.int32).max


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Validation:
    """Held-out rows, and how they are used.

    Attributes:
        data: The rows.
        is_exact: Whether they are scored by their likelihood, or by their pseudo-likelihood.
        patience: The number of stale checks that ends training, or None to go on regardless.
    """

    data: Dataset
    is_exact: bool = dataclasses.field(metadata={"static": True})
    patience: int | None = dataclasses.field(metadata={"static": True})

    @property
    def metric(self) -> str:
        """The name of the score."""
        return "log_likelihood" if self.is_exact else "log_pseudolikelihood"

    def padded(self) -> "Validation":
        """Adds weightless rows up to a round count, so that a new table seldom compiles anew."""
        return dataclasses.replace(self, data=self.data.padded(_MIN_PADDED_ROWS))

    def score(self, params: RBM, state: FitState) -> Array:
        """Returns the rows' weighted mean score, a scalar, under a model from `check_params`.

        For a pseudo-likelihood, `state` gives the seed and the column means that fill any holes.
        """
        row_numbers = np.arange(len(self.data.rows), dtype=np.int32)
        rows = self.data.take(row_numbers, params.weights.dtype)
        if self.is_exact:
            row_scores = log_likelihoods(params, rows)
        else:
            features = rows.features(params.layer, state.visible_offset)
            row_scores = _pseudolikelihoods(state.seed, params, features)
        weights = self.data.weights(row_numbers, row_scores.dtype)
        return nan_unless(self.data.valid, weighted_sum(row_scores, weights))


@jit
def _pseudolikelihoods(seed: Array, params: RBM, v: Array) -> Array:
    """Estimates each row's log pseudo-likelihood from random cells, which `seed` fixes.

    Features `v` shaped `(N, V)` give scores shaped `(N,)`.
    """
    to_hidden = hidden_input(params, v)

    def score_one_cell_per_row(cell_seed: Array) -> Array:
        return sampled_pseudolikelihood(cell_seed, params, v, to_hidden)

    # Rows are padded only outside `jit`, and that must not change which cells are drawn.
    num_rows = padded_count(len(v), _MIN_PADDED_ROWS)
    cells_per_row = math.ceil(_SAMPLED_CELLS / num_rows)
    estimates = lax.map(score_one_cell_per_row, random.spawn(seed, cells_per_row))
    return estimates.mean(0)


def _no_score(dtype: np.dtype) -> float:
    """The best score before any check. It is finite, since `jax.debug_infs` would stop at -inf."""
    return float(np.finfo(dtype).min)


def _is_unscored(watch: EarlyStoppingState) -> Array:
    """Returns whether no check has been made. A saved state may mark that with -inf instead."""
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


def resume_watch(validation: Validation | None, params: RBM, state: FitState) -> FitState:
    """Returns the state for a call that goes on from `state`, perhaps with other held-out rows.

    Its watch is kept if these rows give the best model the same score, and otherwise starts anew.
    """
    if validation is None or state.watch is None:
        return state
    if xp.is_host(state.watch.scores) and _is_unscored(state.watch):
        return state
    return dataclasses.replace(state, watch=_rescore(validation, params, state))


@jit
def _rescore(validation: Validation, params: RBM, state: FitState) -> EarlyStoppingState:
    """Returns the state's watch if its best model scores as it did before, and else a new one."""
    assert state.watch is not None
    # The model may have lost connections since.
    watch = state.watch._replace(best=mask_weights(state.watch.best))
    score = validation.score(watch.best, state)
    is_same = jnp.isclose(score, watch.best_score, rtol=_RESCORING_ERROR, atol=_RESCORING_ERROR)
    is_kept = is_same | _is_unscored(watch)
    return tree_where(is_kept, watch, initial_watch(params))


def is_best(watch: EarlyStoppingState, score: Array) -> Array:
    """Returns whether a model with that score is the best so far."""
    return (score > watch.best_score) | _is_unscored(watch)


def record_check(watch: EarlyStoppingState, params: RBM, scores: Array) -> EarlyStoppingState:
    """Returns the watch after a check.

    `scores` is a vector. It holds the score of `params`, and then that of the average model if
    that was scored too.
    """
    is_new_best = is_best(watch, scores[0])
    has_risen = (scores > watch.scores + _MIN_GAIN).any()
    return watch._replace(
        best=tree_where(is_new_best, params, watch.best),
        scores=xp.fmax(watch.scores, scores),
        stale=xp.where(has_risen, 0, watch.stale + 1),
    )


def is_out_of_patience(validation: Validation, watch: EarlyStoppingState) -> Array:
    """Returns whether the last checks have been stale for as long as the patience allows."""
    if validation.patience is None:
        return np.array(False)
    return watch.stale >= validation.patience


# What the training loop calls at each step.


def update_average(watch: EarlyStoppingState, params: RBM, count: Array) -> EarlyStoppingState:
    """Takes `params` into the average, which then covers `count` steps."""
    share = 1 / count.astype(params.weights.dtype)
    average = jax.tree.map(lambda new, old: old + share * (new - old), params, watch.average)
    return watch._replace(average=average)


def run_check(
    validation: Validation, params: RBM, state: FitState, steps_per_check: int
) -> tuple[EarlyStoppingState, Array]:
    """Scores the model. Returns the new watch and that score.

    If patience runs out here, the watch gains the step at which the run is to stop.
    """
    assert state.watch is not None
    models = [params] if validation.patience is None else [params, state.watch.average]
    # A loop over the models compiles the score only once.
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    scores = lax.map(lambda model: validation.score(model, state), stacked)
    model_score = scores[0]
    watch = record_check(state.watch, params, scores)
    if validation.patience is None:
        return watch, model_score

    patience_ends = is_out_of_patience(validation, watch) & (watch.patience_ended == _NEVER)
    checks_so_far = state.step / steps_per_check
    checks_to_come = jnp.ceil(_ANNEALING_SHARE * checks_so_far).astype(np.int32)
    last_step = (state.step + checks_to_come * steps_per_check).astype(np.int32)
    watch = watch._replace(
        patience_ended=jnp.where(patience_ends, state.step, watch.patience_ended),
        last_step=jnp.where(patience_ends, last_step, watch.last_step),
    )
    return watch, model_score


def annealing_factor(validation: Validation | None, state: FitState) -> Array | float:
    """Returns the factor on the learning rate: 1 until patience runs out, and then falling to 0."""
    if validation is None or validation.patience is None:
        return 1.0
    assert state.watch is not None
    steps_left = state.watch.last_step - state.step
    annealing_steps = jnp.maximum(state.watch.last_step - state.watch.patience_ended, 1)
    return jnp.square(jnp.clip(steps_left / annealing_steps, 0, 1))


def has_stopped(validation: Validation | None, state: FitState) -> Array:
    """Returns whether patience has run out, and the rate has fallen to 0 since."""
    if validation is None or validation.patience is None:
        return np.array(False)
    assert state.watch is not None
    return to_host(state.step) >= to_host(state.watch.last_step)
