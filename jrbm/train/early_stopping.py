"""Training that holds out some of its own rows, to learn when to stop."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jrbm.exact.marginal import log_marginal
from jrbm.exact.solver import count_terms
from jrbm.layers import standardisation
from jrbm.layers.standardisation import to_states
from jrbm.model.conditionals import log_pseudolikelihood
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import to_host
from jrbm.runtime.compiling import to_device
from jrbm.train.fit import fit
from jrbm.train.results import FitResult

_SHARE, _LEAST_ROWS, _MOST_ROWS = 0.15, 4, 200
# The rows are scored after so many sixtieths of a run, unless that is very short.
_CHECKS, _PATIENCE, _LEAST_STEPS = (1, 2, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40), 4, 300
# In sixtieths too. A shorter last stage would leave columns with many holes unfitted.
_LAST_STAGE = 4
# With a dearer log Z they are scored by their pseudo-likelihood.
_MOST_TERMS = 2**26
# The weight decay of a table with as many features as rows, and its limits.
_DECAY_IF_SQUARE, _LEAST_DECAY, _MOST_DECAY = 0.012, 2e-4, 4e-3
# Whitened columns pull no unit away from 0, so each starts with weights of about this length.
_FIRST_LENGTH, _MOST_FIRST_WEIGHT = 2.3, 0.7


def _counts(weights: np.ndarray) -> np.ndarray:
    """A whole weight counts as so many rows."""
    is_whole = (weights == weights.round()).all() and weights.sum() < 2**53
    return weights if is_whole else np.ones(len(weights))


def weight_decay_for(num_features: int, weights: np.ndarray) -> float | None:
    """More than the default where rows are few for the features, in steps that share programs."""
    strength = min(_DECAY_IF_SQUARE * (num_features / _counts(weights).sum()) ** 2, _MOST_DECAY)
    return 2.0 ** round(math.log2(strength)) if strength > _LEAST_DECAY else None


def hold_out(random: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """The part of each row's weight to hold out."""
    counts = _counts(weights)
    chosen = random.binomial(counts.astype(np.int64), min(_SHARE, _MOST_ROWS / len(weights)))
    held = chosen / counts * weights
    return held * (_SHARE * counts.sum() >= _LEAST_ROWS and held.sum() < weights.sum() / 2)


def _off_the_saddle(params: RBM) -> RBM:
    if standardisation.triangle(params.layer) is None:
        return params
    weights, layout = np.array(params.weights), params.layer.layout
    is_real = layout.spread(layout.real)
    # Discrete columns do pull, so beside them less is needed.
    size = min(_FIRST_LENGTH / is_real.sum() ** 0.5, _MOST_FIRST_WEIGHT) * layout.real.mean()
    weights[is_real] *= size / weights[is_real].std()
    return params.replace(weights=weights)


def _rows_to_score(rows: np.ndarray, observed: np.ndarray | None) -> tuple[np.ndarray, Any]:
    """Not too many, and their mask. A row with holes is dear, so a few such are left out."""
    if observed is not None and (is_whole := observed[rows].all(1)).mean() >= 1 - _SHARE:
        rows, observed = rows[is_whole], None
    rows = rows[:: -(-len(rows) // (2 * _MOST_ROWS))]
    return rows, None if observed is None else observed[rows]


def _log_scores(params: RBM, means: Any, v: Any, observed: np.ndarray | None) -> jax.Array:
    if count_terms(params, 32) <= _MOST_TERMS:
        return log_marginal(params, v, observed=observed)
    if observed is not None:
        layer, means = to_host((params.layer, means))
        v = np.where(observed, v, to_states(layer, layer.mode(layer.inputs_for(means, 0))))
    return log_pseudolikelihood(params, v)


def fit_with_held_out(
    key: jax.Array,
    start_for: Callable[[np.ndarray], RBM],
    v: Any,
    observed: np.ndarray | None,
    weights: np.ndarray,
    held: np.ndarray,
    **options: Any,
) -> FitResult:
    """Trains without the `held` weights until their score stops rising.

    From the best point it goes on with all rows, for at least half as many steps again, while the
    rate falls to 0. A run that does not overfit so follows its whole schedule. If no point beats
    the model that `start_for` makes of the rows' weights, that model is the result.
    """
    total, rows = options["num_steps"], np.flatnonzero(held)

    def train(params: RBM, **changes: Any) -> FitResult:
        given: Any = {"observed": observed, "sample_weight": weights} | options | changes
        return fit(key, params, v, **given)

    if total < _LEAST_STEPS or not len(rows):
        return train(start_for(weights))
    (rows, mask), every = _rows_to_score(rows, observed), total // 60
    options["callback_every"], start = every, start_for(weights - held)
    scores: list[float] = []
    best: list[FitResult] = []

    def score(params: RBM, means: Any) -> float:
        logs = _log_scores(params, means, v[rows], mask)
        return np.nan_to_num(np.average(logs, weights=held[rows]), nan=-np.inf)

    def check(result: FitResult) -> bool:
        if int(result.step) // every not in _CHECKS:
            return False
        scores.append(score(result.params, result.state.visible_offset))
        if np.argmax(scores) == len(scores) - 1:
            best[:] = [result]
        return len(scores) == len(_CHECKS) or len(scores) - int(np.argmax(scores)) > _PATIENCE

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Only the end counts.
        train(_off_the_saddle(start), sample_weight=weights - held, callback=check)
    done, state = int(best[0].step), best[0].state
    if max(scores) <= score(start, state.visible_offset):
        return train(start_for(weights), num_steps=0)
    rest = total - done if done == _CHECKS[-1] * every else max(done // 2, _LAST_STAGE * every)
    last = train(best[0].params, state=state, num_steps=rest)
    history = jax.tree.map(np.append, best[0].history, last.history)
    return dataclasses.replace(last, history=to_device(history))
