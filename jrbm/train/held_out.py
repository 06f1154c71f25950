"""How `RBMDensity` trains on a table that comes with no validation rows.

It holds out some of the table's own rows, scores them at intervals, and stops once several checks
in a row bring no better score. Then it finishes by the rule in early_stopping.py, but on all rows.

A table here is a set of distinct rows with weights, so what is held out is a part of each weight.
"""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jrbm.exact.solver import count_terms
from jrbm.layers import standardisation
from jrbm.model.checks import check_params
from jrbm.model.data import Dataset, check_dataset
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import ArrayLike, to_host
from jrbm.runtime.compiling import to_device
from jrbm.train import early_stopping
from jrbm.train.fit import fit
from jrbm.train.results import FitResult
from jrbm.train.validation import Score, Validation
from jrbm.train.validation_budget import plan_estimates

# This share of the rows is held out, up to about the larger count. Fewer than the smaller count
# would tell nothing, and then none are.
_HELD_SHARE = 0.15
_MIN_HELD_ROWS = 4
_MAX_HELD_ROWS = 200
# With a dearer log Z, the score is estimated.
_MAX_TERMS = 2**26
_MAX_UNITS = 32
# What a step with the estimator's defaults is worth, in sweeps of one chain.
_SWEEPS_PER_STEP = 460

# A run is cut into this many entries, and the rows are scored after those listed. Small tables
# overfit soon, so the first checks are close together.
_NUM_ENTRIES = 60
_CHECKED_ENTRIES = (1, 2, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40)
_PATIENCE = 4
# The finish is a whole number of intervals this long.
_ENTRIES_PER_CHECK = 2
# A shorter run is not worth stopping.
_MIN_STEPS = 300

# The weight decay of a table with as many features as rows, and its bounds. Below the lower one,
# the default of `fit` serves.
_DECAY_OF_SQUARE_TABLE = 0.012
_MIN_DECAY = 2e-4
_MAX_DECAY = 4e-3

# On whitened columns each hidden unit starts with weights of about this length, and this deviation
# at most.
_FIRST_LENGTH = 2.3
_MAX_FIRST_DEVIATION = 0.7


def _row_counts(weights: np.ndarray) -> np.ndarray:
    """Returns how many rows each row stands for: its weight if all are whole, and otherwise 1."""
    are_whole = (weights == weights.round()).all() and weights.sum() < 2**53
    return weights if are_whole else np.ones(len(weights))


def weight_decay_for(num_features: int, weights: np.ndarray) -> float | None:
    """Returns a weight decay for a table with few rows for its features, or else None.

    It is a power of 2, so a few rows more or less seldom change it.
    """
    features_per_row = num_features / _row_counts(weights).sum()
    strength = min(_DECAY_OF_SQUARE_TABLE * features_per_row**2, _MAX_DECAY)
    if strength <= _MIN_DECAY:
        return None
    return 2.0 ** round(math.log2(strength))


def hold_out(random: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """Draws the part of each row's weight to hold out. All are 0 if the table has too few rows."""
    counts = _row_counts(weights)
    share = min(_HELD_SHARE, _MAX_HELD_ROWS / len(weights))
    held_counts = random.binomial(counts.astype(np.int64), share)
    held = held_counts / counts * weights
    if _HELD_SHARE * counts.sum() < _MIN_HELD_ROWS or held.sum() >= weights.sum() / 2:
        return np.zeros_like(held)
    return held


def fit_with_held_out(
    key: jax.Array,
    start_for: Callable[[np.ndarray], RBM],
    v: ArrayLike,
    observed: np.ndarray | None,
    weights: np.ndarray,
    held: np.ndarray,
    *,
    num_steps: int,
    **options: Any,
) -> FitResult:
    """Trains without the `held` weights until their score stops rising, and finishes with them.

    From the best point it goes on with all rows, for at least half as many steps again, while the
    rate falls to 0. A run that does not overfit so follows its whole schedule. If no point beats
    the untrained model, that is the result.

    Args:
        key: A JAX random key.
        start_for: Makes the untrained model for the rows, given a weight for each.
        v: The rows, shaped `(N, columns)`. They may be sparse.
        observed: A mask that is False at their holes, or None.
        weights: The weight of each row, shaped `(N,)`.
        held: The part of each weight to hold out, as from `hold_out`.
        num_steps: The most steps.
        **options: Further options for `fit`.
    """

    def train(params: RBM, weights: np.ndarray, **stage_options: Any) -> FitResult:
        return fit(
            key, params, v, observed=observed, sample_weight=weights, **options, **stage_options
        )

    if num_steps < _MIN_STEPS or not held.any():
        return train(start_for(weights), weights, num_steps=num_steps)

    steps_per_entry = num_steps // _NUM_ENTRIES
    last_checked_step = _CHECKED_ENTRIES[-1] * steps_per_entry
    options["callback_every"] = steps_per_entry
    # In NumPy, the small steps that follow compile nothing.
    untrained = to_host(start_for(weights - held))
    validation = _make_validation(untrained, v, observed, held, num_steps)
    training_data = check_dataset(untrained, v, weights - held, observed)
    watch = early_stopping.initial_watch(_for_scoring(untrained))
    best = None

    def check(result: FitResult) -> bool:
        """Scores the held-out rows if a check is due, and returns whether to stop."""
        nonlocal watch, best
        if int(result.step) // steps_per_entry not in _CHECKED_ENTRIES:
            return False
        value, _, is_reliable = _score(validation, result.params, result, training_data)
        if early_stopping.is_best(watch, value, is_reliable):
            best = result
        model = _for_scoring(result.params)
        watch = early_stopping.record_check(watch, model, value[None], is_reliable)
        return int(result.step) == last_checked_step or bool(watch.stale >= _PATIENCE)

    # Only the finished model is worth a warning.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        last = train(
            _off_the_saddle(untrained), weights - held, num_steps=num_steps, callback=check
        )
    # Where estimates fail, nothing may show that the run has passed its best.
    is_best_known = best is not None and (watch.stale > 0 or best.step == last.step)
    if best is None or not is_best_known:
        best = last
    elif watch.best_score <= _score(validation, untrained, best, training_data).value:
        return train(start_for(weights), weights, num_steps=0)

    best_step = int(best.step)
    if best_step == last_checked_step:
        steps_left = num_steps - best_step
    else:
        steps_per_check = _ENTRIES_PER_CHECK * steps_per_entry
        steps_left = int(early_stopping.finishing_steps(best_step, steps_per_check))
    # The finish starts from the average that was scored.
    state = dataclasses.replace(best.state, iterate=None)
    finished = train(best.params, weights, state=state, num_steps=steps_left)
    history = jax.tree.map(np.append, best.history, finished.history)
    return dataclasses.replace(finished, history=to_device(history))


def _make_validation(
    params: RBM,
    v: ArrayLike,
    observed: np.ndarray | None,
    held: np.ndarray,
    num_steps: int,
) -> Validation:
    """Returns the rows that have weight held out, or as many of them as are worth scoring."""
    row_numbers = np.flatnonzero(held)
    if observed is not None:
        # A row with holes is dear to score, so if such rows are few they are left out.
        is_complete = observed[row_numbers].all(1)
        if is_complete.mean() >= 1 - _HELD_SHARE:
            row_numbers = row_numbers[is_complete]
            observed = None
    stride = math.ceil(len(row_numbers) / (2 * _MAX_HELD_ROWS))
    row_numbers = row_numbers[::stride]

    mask = None if observed is None else observed[row_numbers]
    data = check_dataset(params, v[row_numbers], held[row_numbers], mask)
    budget = None
    if count_terms(params, _MAX_UNITS) > _MAX_TERMS:
        # The checks are fixed, so each gets the budget that the steps before it pay for.
        steps_per_check = num_steps // len(_CHECKED_ENTRIES)
        budget = plan_estimates(params, data, _SWEEPS_PER_STEP, num_steps, steps_per_check).budget
    return Validation(data, 0, _ENTRIES_PER_CHECK, budget, _PATIENCE)


def _for_scoring(params: RBM) -> RBM:
    """Returns the model in NumPy, and without a schema, for which a program would be compiled."""
    return check_params(params).replace(schema=None)


def _score(validation: Validation, params: RBM, run: FitResult, training_data: Dataset) -> Score:
    """Scores a model between the steps of a run. In NumPy a small sum compiles nothing."""
    with np.errstate(all="ignore"):
        score = validation.score(_for_scoring(params), to_host(run.state.seed), training_data)
    return Score(*map(np.asarray, score))


def _off_the_saddle(params: RBM) -> RBM:
    """Enlarges the initial weights of Gaussian columns that the layer has decorrelated.

    Such columns leave no correlation for small weights to explain, so their gradient is near 0.
    """
    if standardisation.triangle(params.layer) is None:
        return params
    layout = params.layer.layout
    is_real = layout.spread(layout.real)
    deviation = min(_FIRST_LENGTH / is_real.sum() ** 0.5, _MAX_FIRST_DEVIATION)
    # Discrete columns do pull, so beside them less is needed.
    deviation *= layout.real.mean()
    weights = np.array(params.weights)
    weights[is_real] *= deviation / weights[is_real].std()
    return params.replace(weights=weights)
