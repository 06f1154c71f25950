"""Training that holds out some of its own rows, to learn when to stop."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from jrbm._base import to_device
from jrbm._exact import count_terms, log_marginal
from jrbm._layers import to_states
from jrbm._model import RBM, log_pseudolikelihood
from jrbm._train.fit import fit
from jrbm._train.results import FitResult

_SHARE, _LEAST_ROWS, _MOST_ROWS = 0.15, 4, 200
# The rows are scored so many times in the first two thirds of a run, unless that is very short.
_NUM_CHECKS, _PATIENCE, _LEAST_STEPS = 10, 3, 300
# With a dearer log Z they are scored by their pseudo-likelihood.
_MOST_TERMS = 2**26


def hold_out(random: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """The part of each row's weight to hold out. A whole weight counts as so many rows."""
    counts = (
        weights
        if (weights == weights.round()).all() and weights.sum() < 2**53
        else np.ones(len(weights))
    )
    held = (
        random.binomial(counts.astype(np.int64), min(_SHARE, _MOST_ROWS / len(weights)))
        / counts
        * weights
    )
    return held * (_SHARE * counts.sum() >= _LEAST_ROWS and held.sum() < weights.sum() / 2)


def _score(params: RBM, state: Any, v: Any, observed: np.ndarray | None) -> np.ndarray:
    if count_terms(params, None, 32) <= _MOST_TERMS:
        return np.asarray(log_marginal(params, v, observed=observed))
    if observed is not None:
        layer = jax.tree.map(np.asarray, params.layer)
        v = np.where(
            observed,
            v,
            to_states(layer, layer.mode(layer.inputs_for(np.asarray(state.visible_offset), 0))),
        )
    return np.asarray(log_pseudolikelihood(params, v))


def fit_with_held_out(
    key: jax.Array,
    params: RBM,
    v: Any,
    observed: np.ndarray | None,
    weights: np.ndarray,
    held: np.ndarray,
    **options: Any,
) -> FitResult:
    """Trains without the `held` weights until their score stops rising.

    From the best point it goes on with all rows, for half as many steps again, while the rate falls
    to 0. A run that does not overfit so follows its whole schedule.
    """
    total, rows = options["num_steps"], np.flatnonzero(held)
    if total < _LEAST_STEPS or not len(rows):
        return fit(key, params, v, observed=observed, sample_weight=weights, **options)
    rows, every = rows[:: -(-len(rows) // (2 * _MOST_ROWS))], 2 * total // (3 * _NUM_CHECKS)
    scores: list[float] = []
    best: list[FitResult] = []

    def check(result: FitResult) -> bool:
        logs = _score(
            result.params, result.state, v[rows], None if observed is None else observed[rows]
        )
        scores.append(np.nan_to_num(np.average(logs, weights=held[rows]), nan=-np.inf))
        if np.argmax(scores) == len(scores) - 1:
            best[:] = [result]
        return len(scores) == _NUM_CHECKS or len(scores) - np.argmax(scores) > _PATIENCE

    options |= {"observed": observed, "callback_every": every}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Only the end counts.
        fit(key, params, v, sample_weight=weights - held, callback=check, **options)
    print("SCORES", np.array(scores))
    done = int(best[0].step)
    options["num_steps"] = total - done if done == _NUM_CHECKS * every else done // 2
    last = fit(key, best[0].params, v, sample_weight=weights, state=best[0].state, **options)
    history = jax.tree.map(np.append, best[0].history, last.history)
    return dataclasses.replace(last, history=to_device(history))
