"""The values that a column of numbers can hold, as its data shows them.

A column has a few values, or else a range. One with a range may be whole, and may have spikes:
values that it often takes exactly. Any other number is a stray. It is scored by a fixed, wide
density with a tiny share of the mass, and the model takes its cell for a hole.
"""

import math
from typing import NamedTuple

import numpy as np

from jrbm.tables.warps import Warp, choose_warp

STRAY_SHARE = 1e-6
# A column has few values if there are no more, and few cells hold one that is seen only once.
_MOST_VALUES, _MOST_SEEN_ONCE = 20, 0.1
# A spike holds this share of the cells, and so many times as many as the values beside it.
_SPIKE_SHARE, _SPIKE_LEAD, _LEAST_IN_A_SPIKE = 0.12, 2.5, 5
# A round number is a bound if so many of the cells lie within this share of the range from it.
_CROWD, _EDGE = 0.04, 0.05
# It must lie so close to their extreme that chance seldom puts one there.
_CHANCE, _NEARLY_ALL = 0.02, 95
# In warped deviations past the data. The model has next to no mass further out.
_REACH = 8
# The points at which a whole number's mass is summed, by its most width in warped deviations.
_NODES = {0.02: 1, 0.2: 8, math.inf: 32}


class Support(NamedTuple):
    low: float  # the extremes that training saw, spikes apart
    high: float
    floor: float  # those that the model is asked about
    ceiling: float
    spikes: tuple[float, ...] = ()
    nodes: int = 0  # none unless it is whole

    def log_stray(self, x: np.ndarray, is_discrete: bool) -> np.ndarray:
        """A density whose logarithm has heavy tails, so that no number costs very much."""
        scale = max(self.high - self.low, is_discrete or self.nodes > 0) or 1
        far = np.log1p(abs(x - (self.low + self.high) / 2) / scale).astype(float)
        return math.log(STRAY_SHARE / 2 / scale) - far - 2 * np.log1p(far)

    def on_line(self, x: np.ndarray) -> np.ndarray:
        """Whole numbers close up over the spikes, which have their own mass."""
        return x - sum(x > spike for spike in self.spikes if self.nodes and spike == round(spike))

    def from_line(self, x: np.ndarray) -> np.ndarray:
        x = np.rint(x) if self.nodes else x
        for spike in self.spikes:
            x = x + (x >= spike) * (self.nodes > 0 and spike == round(spike))
        return x

    def is_inside(self, x: np.ndarray) -> np.ndarray:
        own = self.on_line(x)
        return (self.floor < own) & (own < self.ceiling) & ((self.nodes == 0) | (x == np.rint(x)))


def find(values: tuple[float, ...], x: np.ndarray) -> np.ndarray:
    """The place of each number among some values, or -1. Fractions match in float32 too."""
    places = np.full(len(x), -1)
    with np.errstate(over="ignore"):
        single, is_fraction = x.astype(np.float32), x != np.rint(x)
        for place, value in enumerate(values):
            places[is_fraction & (single == np.float32(value)) & (value % 1 != 0)] = place
    for place, value in enumerate(values):
        places[x == x.dtype.type(value)] = place
    return places


def few_values(numbers: np.ndarray) -> np.ndarray | None:
    values, counts = np.unique(numbers, return_counts=True)
    is_settled = len(values) <= _MOST_VALUES and (counts == 1).sum() <= _MOST_SEEN_ONCE * len(
        numbers
    )
    return values if is_settled or len(values) == 1 else None


def around(values: np.ndarray) -> Support:
    """For a column that holds those values alone."""
    low, high = float(min(values)), float(max(values))
    return Support(low, high, low, high)


def _spikes(numbers: np.ndarray) -> list[float]:
    values, counts = np.unique(numbers, return_counts=True)
    beside = np.maximum(np.append(counts[1:], 0), np.append(0, counts[:-1]))
    least = np.maximum(max(_SPIKE_SHARE * len(numbers), _LEAST_IN_A_SPIKE), _SPIKE_LEAD * beside)
    return values[counts >= least].astype(float).tolist()[: max(len(values) - 2, 0)]


def _lower_bound(numbers: np.ndarray, natural: float | None, is_whole: bool) -> float | None:
    """A round number that the values crowd against, or else the natural one."""
    low, span = numbers.min(), np.ptp(numbers)
    if is_whole:
        edges = [low] * int((numbers == low).sum() >= _LEAST_IN_A_SPIKE)
    else:
        edges = [
            low - low % unit for unit in (1, 10, 100) if low % unit < _CHANCE * min(unit, span)
        ]
    crowd = max(_CROWD * len(numbers), 2 * _LEAST_IN_A_SPIKE)
    is_bound = edges and abs(low) < 2**50 and (numbers <= edges[-1] + _EDGE * span).sum() >= crowd
    return float(edges[-1]) if is_bound else natural


def _bounds(
    numbers: np.ndarray, rest: np.ndarray, is_whole: bool
) -> tuple[float | None, float | None]:
    """Numbers keep their sign, shares stay below 1, and percentages below 100."""
    low, high = numbers.min(), numbers.max()
    lower = float(is_whole and rest.min() > 0) if low >= 0 else None
    upper = 0.0 if high <= 0 else None
    if low >= 0 and (high <= 1 or _NEARLY_ALL < high <= 100):
        upper = 1.0 if high <= 1 else 100.0
    upper = _lower_bound(-rest, upper and -upper, is_whole)
    return _lower_bound(rest, lower, is_whole), upper and -upper


def infer_range(numbers: np.ndarray, may_bend: bool, is_plain: bool) -> tuple[Support, Warp]:
    """Unless `is_plain`, with the spikes, the bounds and the wholeness that the numbers show."""
    spikes = [] if is_plain else _spikes(numbers)
    rest = numbers[~np.isin(numbers, spikes)]
    is_whole = not is_plain and bool((rest == np.rint(rest)).all())
    lower, upper = (None, None) if is_plain else _bounds(numbers, rest, is_whole)
    if not is_whole:
        # A value on a bound has no density there, so it gets a mass.
        held = [end for end in (lower, upper) if end is not None and end in rest]
        spikes += held * (len(np.unique(rest)) > 2)
        rest = rest[~np.isin(rest, spikes)]
        lower, upper = (None if end in rest else end for end in (lower, upper))
    support = Support(0, 0, 0, 0, tuple(sorted(spikes)), int(is_whole))
    line = np.sort(support.on_line(rest))
    if is_whole:
        lower, upper = (
            end if end is None else float(support.on_line(np.array(end + side / 4)) + side / 4)
            for end, side in ((lower, -1), (upper, 1))
        )
        line = line + (np.arange(len(line)) * (5**0.5 - 1) / 2 + 0.5) % 1 - 0.5
    warp = choose_warp(line, may_bend, lower, upper)
    if warp.width is None:
        warp = warp._replace(centre=warp.centre + float(np.median(warp.apply(line))))
    warped = warp.apply(line)
    spread = warped.std() or 1.0
    with np.errstate(over="ignore"):
        ends = warp.undo(np.array([warped.min() - _REACH * spread, warped.max() + _REACH * spread]))
    nodes = 0
    if is_whole:
        width = np.quantile(np.exp(warp.log_slope(line)), 0.99) / spread
        nodes = next(count for most, count in _NODES.items() if width <= most)
    floor, ceiling = np.clip(ends.astype(float), -1e300, 1e300).tolist()
    return Support(
        float(rest.min()), float(rest.max()), floor, ceiling, support.spikes, nodes
    ), warp
