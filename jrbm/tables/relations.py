"""Finds the columns whose warps would spoil a relation with other columns.

A warp is the monotone map that makes a column more nearly Gaussian. It is bent if it reshapes the
tails, and otherwise straight.

A warp is chosen for its column alone. But the model relates columns linearly, with the same spread
for each label. Bending a total and its terms breaks their sum, and squeezing one of two clusters
makes that spread far too wide for it. So each bent column is judged again: by itself as two
clusters, and then with the columns that predict it, under one Gaussian over them all.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jrbm.tables.columns import Column

# Enough to show a relation that matters, and few enough for a search over all pairs of columns.
_MOST_ROWS = 1000
_MOST_PREDICTORS = 16
_MOST_LABELS_OF_A_COLUMN = 20
# A regression needs so many complete rows, and so many more for each predictor.
_LEAST_ROWS = 20
_ROWS_FOR_A_PREDICTOR = 5
# In nats for each row: the gains that earn a predictor its place, and that straighten a group.
_LEAST_GAIN_OF_A_PREDICTOR = 0.02
_LEAST_GAIN_OF_STRAIGHTENING = 0.1
# A smaller cluster, in rows or as a share of them, is a few outliers, which a bend handles better.
_LEAST_ROWS_IN_A_CLUSTER = 5
_LEAST_SHARE_OF_A_CLUSTER = 0.02
# Of a column's variance. The model resolves a relation no more finely, even if it is exact.
_LEAST_RESIDUAL = 1e-4


class _Warped(NamedTuple):
    """The Gaussian columns under one choice of warps, with NaN at holes and spikes.

    Attributes:
        values: Shaped `(rows, columns)`.
        log_slopes: The log slope of the warp at each of them.
    """

    values: np.ndarray
    log_slopes: np.ndarray

    def select(self, rows: np.ndarray, columns: np.ndarray) -> "_Warped":
        """Returns the block of those rows and columns."""
        cells = np.ix_(rows, columns)
        return _Warped(self.values[cells], self.log_slopes[cells])


def straighten(
    bent: Sequence[Column], straight: Sequence[Column], readings: np.ndarray
) -> list[Column]:
    """Returns the better version of each column.

    Args:
        bent: The table's columns, each with the warp that suits it alone.
        straight: The same columns, as straight as their bounds allow.
        readings: The training rows, shaped `(rows, columns)`.
    """
    places = [place for place, column in enumerate(bent) if column.kind == "gaussian"]
    readings = _sample_rows(readings)
    bent_values = _warp_columns(bent, readings, places)
    straight_values = _warp_columns(straight, readings, places)
    indicators = _indicators(bent, readings)
    # What may predict a column: the Gaussian columns, followed by the labels' indicators.
    candidates = _standardise(np.hstack([straight_values.values, indicators]))

    is_bent = np.array([bent[place].warp != straight[place].warp for place in places])
    for target in np.flatnonzero(is_bent).tolist():
        gain = _clustered_fit(straight_values, target) - _clustered_fit(bent_values, target)
        is_bent[target] = gain <= _LEAST_GAIN_OF_STRAIGHTENING
    for target in np.flatnonzero(is_bent).tolist():
        predictors = _choose_predictors(candidates, target)
        if not predictors or not is_bent[target]:
            continue
        members = np.array([target, *predictors])
        rows = ~np.isnan(candidates[:, members]).any(axis=1)
        numeric = members[members < len(places)]
        labels = candidates[np.ix_(rows, members[members >= len(places)])]
        is_bent[numeric] = _choose_bends(
            bent_values.select(rows, numeric),
            straight_values.select(rows, numeric),
            labels,
            is_bent[numeric],
        )

    columns = list(straight)
    for place in np.array(places)[is_bent].tolist():
        columns[place] = bent[place]
    return columns


def _sample_rows(readings: np.ndarray) -> np.ndarray:
    """Returns evenly spaced rows, in an order that does not depend on the table's own."""
    # A sine mixes the digits of any number, so that no column decides the order.
    column_factors = np.sqrt(2 + np.arange(readings.shape[1]))
    keys = np.nansum(np.sin(readings.astype(float)) * column_factors, axis=1)
    stride = math.ceil(len(readings) / _MOST_ROWS)
    return readings[np.argsort(keys)[::stride]]


def _warp_columns(columns: Sequence[Column], readings: np.ndarray, places: list[int]) -> _Warped:
    encoded = [columns[place].encode_for_score(readings[:, place]) for place in places]
    values = np.stack([column.states[:, -1] for column in encoded], axis=1)
    log_slopes = np.stack([column.log_correction for column in encoded], axis=1)
    return _Warped(values, log_slopes)


def _indicators(columns: Sequence[Column], readings: np.ndarray) -> np.ndarray:
    """Returns a column of 0 and 1 for each common label, with NaN at the holes."""
    blocks = [np.zeros((len(readings), 0))]
    for column, column_readings in zip(columns, readings.T, strict=True):
        if column.kind == "gaussian":
            continue
        codes = column.encode(column_readings)
        counts = np.bincount(codes[~np.isnan(codes)].astype(int))
        common = np.argsort(-counts, stable=True)[:_MOST_LABELS_OF_A_COLUMN]
        blocks.append(np.where(np.isnan(codes), np.nan, codes == common[None]))
    return np.hstack(blocks)


def _standardise(values: np.ndarray) -> np.ndarray:
    """Gives each column a mean of 0 and a deviation of 1. A constant one becomes 0."""
    known = np.ma.masked_invalid(values)
    centred = values - known.mean(axis=0).filled(0)
    deviations = known.std(axis=0).filled(0)
    return centred / np.where(deviations > 0, deviations, 1)


def _clustered_fit(warped: _Warped, column: int) -> float:
    """Returns a column's mean log density under one Gaussian, or under two of equal spread.

    Every cut of the sorted values is tried, as in Otsu's method.
    """
    is_known = ~np.isnan(warped.values[:, column])
    values = np.sort(warped.values[is_known, column])
    if len(values) < 2 or values[0] == values[-1]:
        return 0.0
    least = max(_LEAST_ROWS_IN_A_CLUSTER, round(_LEAST_SHARE_OF_A_CLUSTER * len(values)))
    sizes = np.arange(least, len(values) - least + 1)  # of the lower cluster
    shares = sizes / len(values)
    sums = np.cumsum((values - values.mean()) / values.std())[sizes - 1]
    explained = (sums / len(values)) ** 2 / (shares * (1 - shares))  # the share of the variance
    entropies = -shares * np.log(shares) - (1 - shares) * np.log(1 - shares)
    gains = -np.log(1 - explained + _LEAST_RESIDUAL) / 2 - entropies
    one_gaussian = warped.log_slopes[is_known, column].mean() - np.log(values.std())
    return one_gaussian + gains.max(initial=0)


def _regress_out(values: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Returns the residuals of least squares with an intercept, for rows that have no holes."""
    design = np.column_stack([np.ones(len(predictors)), predictors])
    return values - design @ np.linalg.lstsq(design, values, rcond=None)[0]


def _choose_predictors(candidates: np.ndarray, target: int) -> list[int]:
    """Returns the standardised columns that predict the target, by orthogonal matching pursuit.

    Each step adds the column that is most correlated with the residual, over the rows that have
    both. So holes in the columns that are not chosen cost no rows.
    """
    is_known = ~np.isnan(candidates)
    filled = np.where(is_known, candidates, 0)
    rows = is_known[:, target]
    residual = filled[:, target]
    chosen: list[int] = []
    while len(chosen) < _MOST_PREDICTORS and rows.any() and residual[rows].var() > _LEAST_RESIDUAL:
        squares = (rows @ filled**2) * (residual**2 @ is_known)
        correlations = abs(residual @ filled) / np.sqrt(np.where(squares > 0, squares, 1))
        correlations[[target, *chosen]] = -1
        best = int(correlations.argmax())
        rows = rows & is_known[:, best]
        num_rows = rows.sum()
        if correlations[best] <= 0 or num_rows < _LEAST_ROWS + _ROWS_FOR_A_PREDICTOR * len(chosen):
            break

        new_residual = np.zeros(len(candidates))
        new_residual[rows] = _regress_out(filled[rows, target], filled[rows][:, [*chosen, best]])
        least_gain = _LEAST_GAIN_OF_A_PREDICTOR + np.log(num_rows) / num_rows
        if new_residual[rows].std() >= np.exp(-least_gain) * residual[rows].std():
            break
        chosen.append(best)
        residual = new_residual
    return chosen


def _choose_bends(
    bent: _Warped, straight: _Warped, labels: np.ndarray, is_bent: np.ndarray
) -> np.ndarray:
    """Returns which columns of a group stay bent, of those that `is_bent` marks.

    Straightening one column of a sum gains nothing while the others are bent. So the search starts
    with all of them straight, and gives a column its bend back if that helps.
    """
    choice = np.zeros_like(is_bent)
    for member in np.flatnonzero(is_bent):
        trial = choice.copy()
        trial[member] = True
        if _joint_fit(bent, straight, labels, trial) > _joint_fit(bent, straight, labels, choice):
            choice = trial
    gain = _joint_fit(bent, straight, labels, choice) - _joint_fit(bent, straight, labels, is_bent)
    return choice if gain > _LEAST_GAIN_OF_STRAIGHTENING else is_bent


def _joint_fit(bent: _Warped, straight: _Warped, labels: np.ndarray, is_bent: np.ndarray) -> float:
    """Returns the mean log density under a Gaussian whose mean is linear in the labels."""
    values = np.where(is_bent, bent.values, straight.values)
    log_slopes = np.where(is_bent, bent.log_slopes, straight.log_slopes)
    deviations = values.std(axis=0)
    deviations[deviations == 0] = 1
    residuals = _regress_out(values / deviations, labels)
    covariance = residuals.T @ residuals / len(values) + _LEAST_RESIDUAL * np.eye(len(deviations))
    log_volume = np.log(deviations).sum() + np.linalg.slogdet(covariance).logabsdet / 2
    return log_slopes.sum(axis=1).mean() - log_volume
