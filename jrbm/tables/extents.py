"""Where each Gaussian column's numbers lie, and where its states do.

With these a model tells raw numbers from states. `model/raw_rows.py` has the rule.
"""

from collections.abc import Sequence

import numpy as np

from jrbm.model.raw_rows import MAX_DEVIATIONS, ColumnRanges
from jrbm.tables.columns import Column
from jrbm.tables.support import Support

# Between so many numbers, straight lines follow a warp to about a tenth of a deviation.
_NUM_KNOTS = 13
# In deviations. It keeps an extreme state within its range, however it is rounded.
_MARGIN = 0.1
# In widths. A bend gives a larger state only to a number that lies 10^8 widths from its centre.
_LARGEST_BENT_STATE = 20
# Differences of such numbers are still finite in float32.
_LARGEST = 1e37


def column_ranges(columns: Sequence[Column]) -> ColumnRanges | None:
    """Returns the ranges of the Gaussian columns, or None if none is needed.

    A column with spikes has two states, so a raw row is then too short to be taken for states.
    """
    gaussians = [column for column in columns if column.kind == "gaussian"]
    if not gaussians or any(column.spikes for column in columns):
        return None
    with np.errstate(all="ignore"):
        each = [_ranges_of(column) for column in gaussians]
    fields = [np.stack(values, axis=-1).astype(float) for values in zip(*each, strict=True)]
    return ColumnRanges(*(field.clip(-_LARGEST, _LARGEST).astype(np.float32) for field in fields))


def _ranges_of(column: Column) -> ColumnRanges:
    if column.support is None:
        return _ranges_of_warp(column)
    return _ranges_of_support(column, column.support)


def _ranges_of_support(column: Column, support: Support) -> ColumnRanges:
    low, high = column.encode(np.array([support.low, support.high]))[:, 0]
    mean, deviation = support.warped_moments(column.warp)
    least, greatest = column.encode_for_score(np.array(column.reach)).states[:, 0]
    margin = _MARGIN * deviation
    least = min(least - margin, mean - MAX_DEVIATIONS * deviation)
    greatest = max(greatest + margin, mean + MAX_DEVIATIONS * deviation)
    knot_states = np.linspace(low, high, _NUM_KNOTS)
    return ColumnRanges(
        numbers=np.array(column.usual_range),
        states=np.array([least, greatest]),
        mean=np.array(mean),
        deviation=np.array(deviation),
        knots=column.warp.invert(knot_states),
        knot_scores=(knot_states - mean) / deviation,
    )


def _ranges_of_warp(column: Column) -> ColumnRanges:
    """With no support, only the warp shows where the states lie."""
    warp = column.warp
    if warp.width is not None:
        numbers = np.array([-np.inf, np.inf])
        largest = _LARGEST_BENT_STATE * warp.width
    else:
        # A straight column is shifted only if it lies thousands of deviations from 0.
        numbers = warp.centre + abs(warp.centre) * np.array([-0.01, 0.01])
        largest = abs(warp.centre) / 2 or np.inf
    return ColumnRanges(
        numbers=numbers,
        states=np.array([-largest, largest]),
        mean=np.zeros(()),
        deviation=np.zeros(()),
        knots=np.zeros(_NUM_KNOTS),
        knot_scores=np.zeros(_NUM_KNOTS),
    )
