"""Finds the training numbers that seem to be no measurements: totals, codes for holes, and slips.

A column's range is taken from its own numbers, so it holds these too, and they distort it. Only
the user knows what they are, so they are reported and kept.
"""

import numpy as np

# With either sign, these often stand for a missing value.
_CODES = [10**digits - 1 for digits in range(2, 10)]
# A gap says little beside fewer different values than this.
_MIN_VALUES = 10
# A code is a stray if it lies this share of the other values' range beyond them, and any other
# number if it lies so many times that range beyond them.
_MIN_GAP_TO_A_CODE = 0.5
_MIN_GAP = 10
# More than this share of the cells, on one side of such a gap, are a cluster.
_MAX_SHARE = 0.02
# A total may have been rounded by this share of itself.
_ROUNDING = 1e-5


def find_strays(numbers: np.ndarray) -> np.ndarray:
    """Returns whether each of a column's numbers is a stray. NaN, for a hole, is none."""
    values = np.sort(numbers[~np.isnan(numbers)].astype(float))
    # Each kind is taken out in turn, so that it does not hide the next.
    with np.errstate(over="ignore", invalid="ignore"):
        for without in (_without_total, _without_far_top, _without_codes_on_top):
            values = without(values)
            values = -without(-values[::-1])[::-1]
    rounded = numbers.astype(float)
    return (rounded < values[0]) | (rounded > values[-1])


# Each of these takes rising values, and returns them without the strays at their upper end.


def _without_total(values: np.ndarray) -> np.ndarray:
    terms = values[:-1]
    is_total = abs(values[-1] - terms.sum()) < _ROUNDING * values[-1]
    return terms if is_total and np.count_nonzero(terms > 0) >= _MIN_VALUES else values


def _without_far_top(values: np.ndarray) -> np.ndarray:
    max_strays = max(int(_MAX_SHARE * len(values)), 1)
    distinct = np.unique(values)
    if len(distinct) <= _MIN_VALUES:
        return values
    # The range starts above any strays at the lower end.
    is_far = np.diff(distinct) > _MIN_GAP * (distinct[:-1] - values[max_strays])
    is_far &= distinct[:-1] >= max(values[-1 - max_strays], distinct[_MIN_VALUES - 1])
    is_far &= distinct[:-1] > values[max_strays]
    return values[values <= distinct[is_far.argmax()]] if is_far.any() else values


def _without_codes_on_top(values: np.ndarray) -> np.ndarray:
    others = values[values < values[-1]]
    if values[-1] not in _CODES or len(others) < _MIN_VALUES:
        return values
    gap = values[-1] - others[-1]
    has_other_sign = others[-1] <= 0 < values[-1]
    is_apart = has_other_sign or gap > _MIN_GAP_TO_A_CODE * np.ptp(others)
    return others if is_apart else values
