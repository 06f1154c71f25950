"""Held-out rows: their score, the best model so far, and when to stop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.exact.marginal import log_likelihoods
from jrbm.exact.solver import count_terms
from jrbm.model.conditionals import sampled_pseudolikelihood
from jrbm.model.data import Dataset, check_data
from jrbm.model.energies import hidden_input
from jrbm.model.rbm import RBM
from jrbm.runtime import random
from jrbm.runtime.arrays import Array, ArrayLike, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import jit
from jrbm.train.losses import weighted_sum
from jrbm.train.state import EarlyStoppingState, FitState

# A sum of this many terms costs about as much as a hundred steps on a model of that size.
AFFORDABLE_TERMS = 2**31
# The cells that a pseudo-likelihood is averaged over. They are the same at every check.
_LEAST_CELLS = 20_000
_NEVER = np.iinfo(np.int32).max
# The last steps anneal the rate to 0. They are at least this share of those before.
_ANNEALING = 0.5
# A gain of fewer nats is no reason to go on.
_LEAST_GAIN = 1e-3
# Two programs round the same score differently, by less than this.
_RESCORING_ERROR = 1e-4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Validation:
    data: Dataset
    metric: str = dataclasses.field(metadata={"static": True})
    patience: int | None = dataclasses.field(metadata={"static": True})


class Entry(NamedTuple):
    """Where a step lies in the history's present entry."""

    every: Any
    position: Array
    is_last: Array


def make_validation(
    params: RBM,
    rows: ArrayLike,
    observed: ArrayLike | None,
    patience: int | None,
    max_units: int,
) -> Validation:
    data = check_data(params.layer, params.weights.dtype, rows, None, observed, "validation")
    assert data is not None
    terms = count_terms(params, max_units) * (1 if data.observed is None else len(data.rows))
    metric = "log_likelihood" if terms <= AFFORDABLE_TERMS else "log_pseudolikelihood"
    return Validation(data, metric, patience)


def _score(validation: Validation, state: FitState, params: RBM) -> Array:
    data, index = validation.data, jnp.arange(len(validation.data.rows), dtype=np.int32)
    rows = data.take(index, params.weights.dtype)
    if validation.metric == "log_likelihood":
        logs = log_likelihoods(params, rows)
    else:
        v = rows.features(params.layer, state.visible_offset)
        seeds, inputs = (
            random.spawn(state.seed, -(-_LEAST_CELLS // len(v))),
            hidden_input(params, v),
        )
        logs = lax.map(lambda seed: sampled_pseudolikelihood(seed, params, v, inputs), seeds).mean(
            0
        )
    return nan_unless(data.valid, weighted_sum(logs, data.weights(index, logs.dtype)))


def first_watch(params: RBM) -> EarlyStoppingState:
    scores, never = np.full(2, -np.inf, params.weights.dtype), np.int32(_NEVER)
    return EarlyStoppingState(params, params, scores, np.int32(0), never, never)  # type: ignore[arg-type]


@jit
def resumed_watch(validation: Validation, params: RBM, state: FitState) -> EarlyStoppingState:
    """The state's own, if these rows give its best model the same score. Otherwise a new one."""
    assert state.watch is not None
    score, known = _score(validation, state, state.watch.best), state.watch.scores[0]
    is_same = jnp.isclose(score, known, _RESCORING_ERROR, _RESCORING_ERROR) | (known == -np.inf)
    return jax.tree.map(
        lambda old, new: jnp.where(is_same, old, new), state.watch, first_watch(params)
    )


def rate_factor(validation: Validation | None, state: FitState) -> Array | float:
    """1, until patience runs out. Then it falls to 0 at the last step."""
    if validation is None or validation.patience is None or state.watch is None:
        return 1.0
    left, length = (
        state.watch.last_step - state.step,
        state.watch.last_step - state.watch.patience_ended,
    )
    return jnp.square(jnp.clip(left / jnp.maximum(length, 1), 0, 1))


def has_stopped(validation: Validation | None, state: FitState) -> Array | bool:
    if validation is None or validation.patience is None or state.watch is None:
        return False
    step, last_step = to_host((state.step, state.watch.last_step))
    return step >= last_step


def _check(
    validation: Validation, params: RBM, state: FitState, watch: EarlyStoppingState, every: Array
) -> tuple[EarlyStoppingState, Array]:
    # The score swings with the noise of the steps, but that of their average shows the trend.
    models = [params] if validation.patience is None else [params, watch.average]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    scores = lax.map(lambda model: _score(validation, state, model), stacked)
    is_best = (scores[0] > watch.scores[0]) | (watch.scores[0] == -np.inf)
    best = jax.tree.map(lambda new, old: jnp.where(is_best, new, old), params, watch.best)
    stale = jnp.where((scores > watch.scores + _LEAST_GAIN).any(), 0, watch.stale + 1)
    watch = watch._replace(best=best, scores=jnp.fmax(watch.scores, scores), stale=stale)
    if validation.patience is not None:
        is_over = (stale >= validation.patience) & (watch.patience_ended == _NEVER)
        entries = jnp.ceil(_ANNEALING * (state.step / every)).astype(np.int32)
        watch = watch._replace(
            patience_ended=jnp.where(is_over, state.step, watch.patience_ended),
            last_step=jnp.where(is_over, state.step + entries * every, watch.last_step).astype(
                np.int32
            ),
        )
    return watch, scores[0]


def observe(
    validation: Validation, params: RBM, state: FitState, entry: Entry
) -> tuple[FitState, Array]:
    """After a step: the new state, and the score if an entry of the history ends here, or 0."""
    assert state.watch is not None
    share = 1 / (1 + entry.position.astype(params.weights.dtype))
    average = jax.tree.map(lambda new, old: old + share * (new - old), params, state.watch.average)
    watch, score = lax.cond(
        entry.is_last,
        lambda watch: _check(validation, params, state, watch, entry.every),
        lambda watch: (watch, jnp.zeros_like(watch.scores[0])),
        state.watch._replace(average=average),
    )
    return dataclasses.replace(state, watch=watch), score
