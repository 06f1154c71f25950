"""Finds a column's support and its warp in its training numbers.

The support is what the column can hold: a few values, or else a range. A range may have bounds, may
hold only whole numbers, and may have spikes, which are values that it often takes exactly. The warp
is the monotone map that makes the range more nearly Gaussian. It opens a bound by sending it to
infinity, and may also bend the tails.
"""

import math

import numpy as np

from jrbm.tables.support import Support
from jrbm.tables.transforms import Warp, choose_warp, gaussian_fit, price_of_a_bend, quantiles_of

# A column has a few values if there are no more than this, and a new one is unlikely: few of its
# cells hold a value that is seen only once.
_MOST_VALUES = 20
_MOST_SHARE_SEEN_ONCE = 0.1

# A spike holds this share of the cells, and so many times as many as either value beside it.
_SPIKE_SHARE = 0.12
_SPIKE_LEAD = 2.5
_LEAST_CELLS_IN_A_SPIKE = 5

# Values crowd a bound if this share of them lies within that share of their span from it.
_CROWD_SHARE = 0.04
_CROWD_WIDTH = 0.05
# A round number is taken for a bound only if chance would put one so near the extreme this seldom.
_CHANCE = 0.02
# Numbers are taken for percentages if the greatest lies between this and 100.
_LEAST_TOP_PERCENTAGE = 95
# In warped deviations from the mean. A bound with so little mass past it can stay closed.
_LEAST_DISTANCE_OF_A_CLOSED_BOUND = 2.7

# In warped deviations past the extremes: where the floor and the ceiling lie.
_OUTER_LIMIT = 8
# The points at which a whole number's mass is summed, by the most width of its cell in warped
# deviations. Over a narrow cell the density hardly changes.
_NODES_BY_CELL_WIDTH = {0.02: 1, 0.2: 8, math.inf: 32}


def few_values(numbers: np.ndarray) -> np.ndarray | None:
    """Returns the column's values in order if it has only a few, and otherwise None."""
    values, counts = np.unique(numbers, return_counts=True)
    is_settled = (counts == 1).sum() <= _MOST_SHARE_SEEN_ONCE * len(numbers)
    if len(values) == 1 or (len(values) <= _MOST_VALUES and is_settled):
        return values
    return None


def support_of_values(values: np.ndarray) -> Support:
    """Returns the support of a column that holds those values alone."""
    low = float(values.min())
    high = float(values.max())
    return Support(low, high, floor=low, ceiling=high)


def infer_plain_range(numbers: np.ndarray, may_bend: bool) -> tuple[Support, Warp]:
    """Returns the support and the warp of real numbers that have no spikes and no bounds."""
    return _fit_range(support_of_values(numbers), numbers, may_bend, None, None)


def infer_range(numbers: np.ndarray, may_bend: bool) -> tuple[Support, Warp]:
    """Returns the support and the warp, with any spikes, bounds and wholeness that are found."""
    spikes = _find_spikes(numbers)
    rest = numbers[~np.isin(numbers, spikes)]
    is_whole = bool((rest == np.rint(rest)).all())
    lower, upper = _find_bounds(numbers, rest, is_whole)
    if is_whole:
        support = support_of_values(rest)._replace(spikes=tuple(spikes), nodes=1)
        return _fit_whole_range(support, rest, may_bend, lower, upper)

    # A value on a bound has no density there, so it gets a mass. If that would leave too few
    # values, it is the bound that goes.
    if len(np.unique(rest)) > 2:
        spikes += [bound for bound in (lower, upper) if bound is not None and bound in rest]
        rest = rest[~np.isin(rest, spikes)]
    if lower in rest:
        lower = None
    if upper in rest:
        upper = None
    support = support_of_values(rest)._replace(spikes=tuple(sorted(spikes)))
    return _fit_range(support, rest, may_bend, lower, upper)


def _find_spikes(numbers: np.ndarray) -> list[float]:
    """Returns the spikes in order. At least two other values are left for the range."""
    values, counts = np.unique(numbers, return_counts=True)
    padded = np.pad(counts, 1)
    neighbours = np.maximum(padded[:-2], padded[2:])
    least_count = max(_SPIKE_SHARE * len(numbers), _LEAST_CELLS_IN_A_SPIKE)
    is_spike = (counts >= least_count) & (counts >= _SPIKE_LEAD * neighbours)
    spikes = values[is_spike].astype(float).tolist()
    most_spikes = max(len(values) - 2, 0)
    return spikes[:most_spikes]


def _find_bounds(
    numbers: np.ndarray, rest: np.ndarray, is_whole: bool
) -> tuple[float | None, float | None]:
    """Returns the lower and the upper bound of `rest`, which is `numbers` without their spikes.

    Numbers keep their sign, shares stay below 1, and percentages below 100. A round number that the
    values crowd against overrules those.
    """
    lower = None
    upper = None
    greatest = numbers.max()
    if greatest <= 0:
        upper = 0.0
    if numbers.min() >= 0:
        lower = 1.0 if is_whole and rest.min() > 0 else 0.0
        if greatest <= 1:
            upper = 1.0
        elif _LEAST_TOP_PERCENTAGE < greatest <= 100:
            upper = 100.0

    crowded_lower = _crowded_lower_bound(rest, is_whole)
    if crowded_lower is not None:
        lower = crowded_lower
    mirrored_upper = _crowded_lower_bound(-rest, is_whole)
    if mirrored_upper is not None:
        upper = 0.0 - mirrored_upper
    return lower, upper


def _crowded_lower_bound(numbers: np.ndarray, is_whole: bool) -> float | None:
    """Returns the round number that the values crowd against from above, if there is one."""
    least = numbers.min()
    span = np.ptp(numbers)
    bound = None
    if is_whole and (numbers == least).sum() >= _LEAST_CELLS_IN_A_SPIKE:
        bound = least
    if not is_whole:
        for unit in (1, 10, 100):
            if least % unit < _CHANCE * min(unit, span):
                bound = least - least % unit
    if bound is None or abs(least) >= 2**50:  # There a float cannot hold half a cell.
        return None
    crowd = (numbers <= bound + _CROWD_WIDTH * span).sum()
    least_crowd = max(_CROWD_SHARE * len(numbers), 2 * _LEAST_CELLS_IN_A_SPIKE)
    return float(bound) if crowd >= least_crowd else None


def _fit_whole_range(
    support: Support, numbers: np.ndarray, may_bend: bool, lower: float | None, upper: float | None
) -> tuple[Support, Warp]:
    """As `_fit_range`, for whole numbers. Each stands for the cell of width 1 around it."""
    # A quarter of a cell outward is on the right side of a spike that lies on the bound.
    if lower is not None:
        lower = float(support.close_gaps(np.array(lower - 0.25))) - 0.25
    if upper is not None:
        upper = float(support.close_gaps(np.array(upper + 0.25))) + 0.25
    # Steps of the golden ratio spread equal numbers evenly over their cell.
    offsets = (np.arange(len(numbers)) * (math.sqrt(5) - 1) / 2 + 0.5) % 1 - 0.5
    positions = np.sort(support.close_gaps(numbers)) + offsets
    support, warp = _fit_range(support, positions, may_bend, lower, upper)

    cell_widths = np.exp(warp.log_slope(positions)) / support.warped_deviation
    widest = np.quantile(cell_widths, 0.99)
    nodes = next(count for most, count in _NODES_BY_CELL_WIDTH.items() if widest <= most)
    return support._replace(nodes=nodes), warp


def _fit_range(
    support: Support, values: np.ndarray, may_bend: bool, lower: float | None, upper: float | None
) -> tuple[Support, Warp]:
    """Chooses the warp of the values, and completes the support with what follows from that."""
    values = np.sort(values)  # So that no sum depends on the order of the rows.
    warp = choose_warp(values, may_bend, lower, upper)
    if may_bend and not support.is_whole:
        warp = _with_an_idle_bound_closed(warp, values, support.spikes)
    if warp.width is None:
        warp = warp._replace(centre=warp.centre + float(np.median(warp.apply(values))))

    warped = warp.apply(values)
    deviation = float(warped.std()) or 1.0
    margin = _OUTER_LIMIT * deviation
    limits = warp.invert(np.array([warped.min() - margin, warped.max() + margin])).astype(float)
    floor = limits[0] if lower is None else max(limits[0], lower)
    ceiling = limits[1] if upper is None else min(limits[1], upper)
    support = support._replace(
        floor=float(floor),
        ceiling=float(ceiling),
        warped_mean=float(warped.mean()),
        warped_deviation=deviation,
    )
    return support, warp


def _with_an_idle_bound_closed(warp: Warp, values: np.ndarray, spikes: tuple[float, ...]) -> Warp:
    """Returns a warp that opens only one of two bounds, if that suits the values better.

    Two bounds share one softness. A share that is skewed away from 0 needs much, which would also
    stretch the few values near 1 far beyond their worth. A closed bound is only a floor or ceiling.
    """
    if warp.lower is None or warp.upper is None or not np.ptp(values):
        return warp
    sample = quantiles_of(values)

    def merit(candidate: Warp) -> float:
        price = 0 if candidate.width is None else price_of_a_bend(len(values))
        return gaussian_fit(candidate, sample) - price

    candidates = [warp]
    for closed, lower, upper in [(warp.upper, warp.lower, None), (warp.lower, None, warp.upper)]:
        if closed in spikes:
            continue
        candidate = choose_warp(values, True, lower, upper)
        warped = candidate.apply(sample)
        distance = abs(candidate.apply(np.array(closed)) - warped.mean()) / warped.std()
        if distance >= _LEAST_DISTANCE_OF_A_CLOSED_BOUND:
            candidates.append(candidate)
    return max(candidates, key=merit)
