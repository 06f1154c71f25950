"""The values that a column of numbers can hold, and the one rule for any other number.

A column has a few values, or else a range. One with a range may be whole, and may have spikes:
values that it often takes exactly.

Any other number is odd. **An odd number counts as the nearest one that the column can hold, and
its score pays for the distance between them.** So it is still evidence about the rest of its row,
and the further out it lies, the lower it scores.

A range ends a little past the training extremes. Scores use the wide *reach*, so that a new row
gets the model's own density. Samples and fills keep to the narrower *usual range*, and so does
evidence. Several limits are set on the scale of the column's warp, which is the monotone map that
makes it more nearly Gaussian. A warped deviation is a standard deviation on that scale.
"""

import math
from typing import NamedTuple

import numpy as np

from jrbm.tables.transforms import Warp

# The share of the mass that is set aside for what training never saw.
RARE_SHARE = 1e-6
# In warped deviations past the training extremes. The model has next to no mass further out.
_REACH = 3
_STEPS_IN_THE_REACH = 60
# In warped deviations from the mean. The reach covers at least the mass within them.
_BULK = 3
# How far samples, fills and evidence may go past the training extremes, as a share of their span.
_MARGIN = 0.4


class Interval(NamedTuple):
    """The numbers from `low` to `high`, with both ends."""

    low: float
    high: float

    def clip(self, numbers: np.ndarray) -> np.ndarray:
        return np.clip(numbers, self.low, self.high)

    def contains(self, number: float) -> bool:
        return self.low <= number <= self.high


class Support(NamedTuple):
    """What training saw of a column of numbers.

    Attributes:
        low: The least value, apart from the spikes.
        high: The greatest one.
        floor: The model is never asked about a number below this one, as `close_gaps` counts.
        ceiling: The same above.
        spikes: The values that have a mass of their own, in order.
        nodes: The number of points at which a whole number's mass is summed, or 0 if the column is
            not whole.
        warped_mean: The mean of the warped values. A stored schema may lack it.
        warped_deviation: Their standard deviation, likewise.
    """

    low: float
    high: float
    floor: float
    ceiling: float
    spikes: tuple[float, ...] = ()
    nodes: int = 0
    warped_mean: float | None = None
    warped_deviation: float | None = None

    @property
    def is_whole(self) -> bool:
        return self.nodes > 0

    @property
    def gaps(self) -> list[float]:
        """The spikes that stand among whole numbers."""
        return [spike for spike in self.spikes if self.is_whole and spike == round(spike)]

    def warped_moments(self, warp: Warp) -> tuple[float, float]:
        """Returns the warped mean and deviation, which are guessed if the schema lacks them."""
        if self.warped_mean is not None and self.warped_deviation is not None:
            return self.warped_mean, self.warped_deviation
        # The extremes of a few hundred Gaussian values lie about three deviations out.
        low, high = warp.apply(self.close_gaps(np.array([self.low, self.high])))
        return (low + high) / 2, (high - low) / 6 or 1.0

    def close_gaps(self, numbers: np.ndarray) -> np.ndarray:
        """Moves whole numbers down over the spikes, so that the warped line has no unused cell."""
        gaps_below = sum(numbers > gap for gap in self.gaps)
        return numbers - gaps_below

    def reopen_gaps(self, positions: np.ndarray) -> np.ndarray:
        """The inverse of `close_gaps`. It rounds the positions of a whole column."""
        numbers = np.rint(positions) if self.is_whole else positions
        for gap in self.gaps:
            numbers = np.where(numbers >= gap, numbers + 1, numbers)
        return numbers

    def nearest(self, numbers: np.ndarray, limits: Interval) -> np.ndarray:
        """Returns each number if it is a spike, and otherwise the nearest value within `limits`."""
        rounded = np.rint(numbers) if self.is_whole else numbers
        return np.where(find(self.spikes, numbers) >= 0, numbers, limits.clip(rounded))


def find(values: tuple[float, ...], numbers: np.ndarray) -> np.ndarray:
    """Returns the place of each number among `values`, or -1 if it is not there.

    Fractions match if they are equal in float32, since a file may hold no more of their digits.
    """
    places = np.full(len(numbers), -1)
    with np.errstate(over="ignore"):
        for place, value in enumerate(values):
            if value % 1:
                is_close = numbers.astype(np.float32) == np.float32(value)
                places[is_close & (numbers != np.rint(numbers))] = place
    for place, value in enumerate(values):
        places[numbers == numbers.dtype.type(value)] = place
    return places


def log_odd_share(distances: np.ndarray, scale: float) -> np.ndarray:
    """Returns what a score loses for lying so far from the nearest value, which is 0 at 0.

    It is the log of `1 / ((1 + t) · (1 + log(1 + t))²)`, with `t` in millionths of `scale`. That
    integrates to a millionth of `scale`, so a density stays normalised, and its tail is so heavy
    that no distance costs very much.
    """
    with np.errstate(divide="ignore"):
        log_t = np.log(distances).astype(float) - math.log(RARE_SHARE * scale)
    log_one_plus_t = np.logaddexp(0, log_t)
    return -log_one_plus_t - 2 * np.log1p(log_one_plus_t)


def find_reach(support: Support, warp: Warp) -> Interval:
    """Returns the numbers that the model itself scores, for a column with a range."""
    extremes = support.close_gaps(np.array([support.low, support.high]))
    warped_low, warped_high = warp.apply(extremes)
    mean, deviation = support.warped_moments(warp)

    limits = _widened(Interval(support.floor, support.ceiling))
    steps = np.linspace(0, _REACH * deviation, _STEPS_IN_THE_REACH + 1)
    ends = extremes.copy()
    for side, path in enumerate([warped_low - steps, warped_high + steps]):
        positions = limits.clip(warp.invert(path)).astype(float)
        num_steps = _count_falling_steps(warp, positions, (path - mean) / deviation)
        if num_steps:
            ends[side] = positions[num_steps]
    if support.is_whole:
        # The limits themselves may lie halfway between two cells, where rounding could go outward.
        ends = np.clip(ends, np.floor(limits.low) + 1, np.ceil(limits.high) - 1)
    low, high = support.reopen_gaps(ends).tolist()
    return _widened(Interval(min(low, support.low), max(high, support.high)))


def _count_falling_steps(warp: Warp, positions: np.ndarray, z_scores: np.ndarray) -> int:
    """Counts the steps along an outward path before a Gaussian's warped density turns upward.

    It does turn up close to a bound, where the warp squeezes the Gaussian's tail into little room.
    Scoring numbers there would put them above numbers that are nearer the data.
    """
    with np.errstate(all="ignore"):
        log_densities = warp.log_slope(positions) - z_scores**2 / 2
        is_falling = np.diff(log_densities) < 0
    is_fine = np.isfinite(log_densities[1:]) & (is_falling | (abs(z_scores[1:]) < _BULK))
    return int(np.logical_and.accumulate(is_fine).sum())


def find_usual_range(support: Support, reach: Interval) -> Interval:
    """Returns the numbers that samples and fills keep to: the data's range, and a margin."""
    if support.low == support.high:
        return reach
    margin = _MARGIN * (support.high - support.low)
    low = max(support.low - margin, reach.low)
    high = min(support.high + margin, reach.high)
    if support.is_whole:
        return _widened(Interval(float(math.floor(low)), float(math.ceil(high))))
    return _widened(Interval(low, high))


def find_evidence_range(support: Support, usual_range: Interval, warp: Warp) -> Interval:
    """Returns the usual range, but only halfway from the data to a bound that the warp opens.

    Closer to it, the warp would make a very extreme state of a number that is hardly past the data.
    """
    if support.is_whole:  # Its bounds lie half a cell from any number, which is far enough.
        return usual_range
    low, high = usual_range
    if warp.lower is not None:
        low = max(low, (support.low + warp.lower) / 2)
    if warp.upper is not None:
        high = min(high, (support.high + warp.upper) / 2)
    return Interval(low, high)


def _widened(interval: Interval) -> Interval:
    """Moves each end out by one float, if it is so large that it may be a rounded whole number."""
    low, high = interval
    if abs(low) >= 2**53:
        low = math.nextafter(low, -math.inf)
    if abs(high) >= 2**53:
        high = math.nextafter(high, math.inf)
    return Interval(low, high)
