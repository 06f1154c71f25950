"""Tells a table's raw numbers from the states that its schema encodes them as.

Both are plain arrays, so only their values tell them apart. Either of two signs marks rows as raw:

- Cells lie in their column's range, but far outside the range of its states.
- Many rows have each column's own mean and deviation, and are far from those of its states.
"""

from typing import NamedTuple

import jax
import numpy as np

from jrbm.layers.base import Layer
from jrbm.layers.gaussian import Gaussian
from jrbm.layers.layout import Group, take_or_fill
from jrbm.layers.standardisation import gaussian_group
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, SparseMatrix, dense
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import match_rank

# A model seldom draws a state more deviations than this from the mean.
MAX_DEVIATIONS = 6
# Even so, this share of its samples may have one.
_MAX_SHARE_IN_TAILS = 0.01
# A column's mean and deviation say little with fewer cells than this.
_MIN_CELLS = 10
# A column's misfit is `mean² + (deviation - 1)²` of its `n` standard scores. By chance it is about
# `1.5 / n`. Read as numbers, raw rows have at most the first for each column, plus the second / n.
_MAX_MISFIT = 0.05
_MAX_MISFIT_BY_CHANCE = 5
# Read as states, they have at least the first in all, plus the second / n for each column.
_MIN_MISFIT = 0.25
_MIN_MISFIT_BY_CHANCE = 10
# They also have at least so many times their misfit as numbers.
_MIN_MISFIT_RATIO = 10
# Keeps a squared standard score finite.
_MAX_SCORE = 1e3
# Of a large table on the host, so many evenly spaced rows are judged.
_ROWS_TO_JUDGE = 1000


class ColumnRanges(NamedTuple):
    """Where the numbers of Gaussian columns lie, and their states. Columns are the last axis.

    All are in float32.

    Attributes:
        numbers: The least and the greatest usual number, in the table's own units.
        states: The least and the greatest state that encoding or a trained model gives.
        mean: The mean of the training rows' states.
        deviation: Their standard deviation, or 0 if it is unknown.
        knots: Some rising numbers that span the training range.
        knot_scores: The standard score of the state of each knot.
    """

    numbers: Array
    states: Array
    mean: Array
    deviation: Array
    knots: Array
    knot_scores: Array


def seem_raw(
    ranges: ColumnRanges, layer: Layer, rows: Array | SparseMatrix, observed: Array | None
) -> Array:
    """Returns one flag, which may be traced: whether rows hold a table's own numbers.

    Args:
        ranges: Those of the model's schema.
        layer: The model's visible layer.
        rows: Shaped `(..., columns)`. Nothing but their width need have been checked.
        observed: A mask that broadcasts against them, or None if every cell is known.
    """
    group = gaussian_group(layer)
    if group is None or len(group.columns) != len(ranges.mean) or 0 in rows.shape:
        return np.array(False)
    cells = _gaussian_cells(group, rows, observed)
    lie_outside = _lie_only_among_numbers(ranges, cells)
    match_numbers = _are_spread_as_numbers(ranges, cells)
    if xp.is_host(lie_outside) and not lie_outside:
        return match_numbers
    # A model that has seen no data draws states in other units than those of the data.
    return match_numbers | (lie_outside & _are_unlike_draws(group.layer, cells))


class _Cells(NamedTuple):
    """The Gaussian columns of some rows, with 0 wherever a value is not `known`."""

    values: Array
    known: Array

    def sum(self, terms: Array) -> Array:
        """Returns each column's sum of `terms`, over its known cells."""
        terms = xp.where(self.known, terms.astype(self.values.dtype), 0)
        return terms.sum(tuple(range(terms.ndim - 1)))

    def like_values(self, for_each_column: Array) -> Array:
        """Returns a vector in a form that combines with `values`."""
        return match_rank(for_each_column, self.values)

    def lie_within(self, ends: Array) -> Array:
        low, high = self.like_values(ends[0]), self.like_values(ends[1])
        return (low <= self.values) & (self.values <= high)


def _gaussian_cells(group: Group, rows: Array | SparseMatrix, observed: Array | None) -> _Cells:
    if xp.is_host(rows, observed) and rows.ndim == 2 and (observed is None or observed.ndim <= 2):
        stride = max(rows.shape[0] // _ROWS_TO_JUDGE, 1)
        if stride > 1 and observed is not None:
            observed = np.broadcast_to(observed, rows.shape)[::stride]
        rows = rows[::stride]
    return _take_cells(xp.stop_gradient(dense(rows)), observed, tuple(group.columns.tolist()))


@host_or_jit(static_argnums=2)
def _take_cells(rows: Array, observed: Array | None, columns: tuple[int, ...]) -> _Cells:
    values = take_or_fill(rows, np.array(columns)).astype(np.float32)
    known = xp.isfinite(values)
    if observed is not None:
        mask = take_or_fill(observed, np.array(columns))
        known = match_rank(known, mask) & match_rank(mask, known)
    return _Cells(xp.where(known, match_rank(values, known), 0), known)


@host_or_jit
def _lie_only_among_numbers(ranges: ColumnRanges, cells: _Cells) -> Array:
    """Whether more cells can only be numbers than cannot be numbers."""
    is_number = cells.lie_within(ranges.numbers)
    num_only_numbers = cells.sum(is_number & ~cells.lie_within(ranges.states)).sum()
    num_others = cells.sum(~is_number).sum()
    return num_only_numbers > num_others + _MAX_SHARE_IN_TAILS * cells.sum(cells.known).max()


@host_or_jit
def _are_spread_as_numbers(ranges: ColumnRanges, cells: _Cells) -> Array:
    """Whether the cells have the mean and deviation of the numbers, and not those of the states."""
    counts = cells.sum(cells.known)
    is_judged = (counts >= _MIN_CELLS) & (ranges.deviation > 0)

    def total(for_each_column: Array) -> Array:
        return xp.where(is_judged, for_each_column, 0).sum()

    deviation = xp.where(is_judged, ranges.deviation, 1)
    state_scores = (cells.values - cells.like_values(ranges.mean)) / cells.like_values(deviation)
    as_states = total(_misfit(cells, state_scores))
    chance = total(1 / xp.maximum(counts, 1))
    are_unlike_states = as_states > _MIN_MISFIT + _MIN_MISFIT_BY_CHANCE * chance
    if xp.is_host(are_unlike_states) and not are_unlike_states:
        return are_unlike_states

    as_numbers = total(_misfit(cells, _number_scores(ranges, cells)))
    allowed = _MAX_MISFIT * total(xp.ones_like(counts)) + _MAX_MISFIT_BY_CHANCE * chance
    return are_unlike_states & (as_numbers < xp.minimum(allowed, as_states / _MIN_MISFIT_RATIO))


def _number_scores(ranges: ColumnRanges, cells: _Cells) -> Array:
    """Returns the standard score of each cell's state, if the cell is a number. It interpolates."""
    scores = cells.like_values(ranges.knot_scores[0])
    widths = xp.maximum(xp.diff(ranges.knots, axis=0), np.finfo(np.float32).tiny)
    rises = xp.diff(ranges.knot_scores, axis=0)
    for knot, width, rise in zip(ranges.knots[:-1], widths, rises, strict=True):
        share = (cells.values - cells.like_values(knot)) / cells.like_values(width)
        scores = scores + cells.like_values(rise) * xp.clip(share, 0, 1)
    return scores


def _misfit(cells: _Cells, scores: Array) -> Array:
    """Returns `mean² + (deviation - 1)²` of each column's standard scores."""
    scores = xp.clip(scores, -_MAX_SCORE, _MAX_SCORE)
    counts = xp.maximum(cells.sum(cells.known), 1)
    mean = cells.sum(scores) / counts
    variance = xp.maximum(cells.sum(scores**2) / counts - mean**2, 0)
    return mean**2 + (xp.sqrt(variance) - 1) ** 2


@host_or_jit
def _are_unlike_draws(layer: Gaussian, cells: _Cells) -> Array:
    """Whether any cell lies far from its column's `loc`, in the model's own scale."""
    layer = jax.tree.map(lambda leaf: leaf.astype(np.float32), xp.stop_gradient(layer))
    loc = layer.loc
    reach = MAX_DEVIATIONS * xp.exp(layer.log_scale)
    return cells.sum(~cells.lie_within(xp.stack([loc - reach, loc + reach]))).sum() > 0
