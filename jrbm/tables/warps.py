"""A monotone map that makes a measurement more nearly Gaussian.

It is `width · asinh((x - centre) / width)`: straight near the centre, and a logarithm far from it.
Before that, any bounds are opened out to infinity, by a logarithm within about `softness` of each.
So it maps a column's whole range onto the line: a density stays normalised, and every draw decodes.
"""

import math
from typing import NamedTuple

import numpy as np

from jrbm.runtime.maths import softplus

_QUANTILES = 2000
# In quartile ranges. A narrower bend would gain by spiking on a value that is often repeated.
_WIDTHS = np.geomspace(0.1, 4, 12)
# In standard deviations.
_SOFTNESSES, _MOST_PLAIN_SOFTNESS = np.geomspace(0.1, 30, 6), 0.5
# For each row, in nats. A smaller gain is not worth bending the columns' linear relations.
_LEAST_GAIN = 0.03
# In standard deviations. Further from 0, float32 would blur a column.
_FAR = 1e4


class Warp(NamedTuple):
    centre: float = 0.0
    width: float | None = None  # None is a shift alone
    lower: float | None = None
    upper: float | None = None
    softness: float = 1.0

    def _gaps(self, x: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """For each bound: its side, and the distance from it in softnesses."""
        sides = [(1, self.lower), (-1, self.upper)]
        return [(side, side * (x - end) / self.softness) for side, end in sides if end is not None]

    def _opened(self, x: np.ndarray) -> np.ndarray:
        return x + self.softness * sum(
            side * np.log(-np.expm1(-gap)) for side, gap in self._gaps(x)
        )

    def apply(self, x: np.ndarray) -> np.ndarray:
        x = (self._opened(x) - self.centre).astype(float)
        return x if self.width is None else self.width * np.arcsinh(x / self.width)

    def undo(self, z: np.ndarray) -> np.ndarray:
        """In the widest floats, which keep the last digits of a large whole number."""
        x = (z if self.width is None else self.width * np.sinh(z / self.width)).astype(
            np.longdouble
        )
        x = x + self.centre
        pushes = [side * softplus(-gap) for side, gap in self._gaps(x)]
        return np.clip(x + self.softness * sum(pushes), self.lower, self.upper) if pushes else x

    def log_slope(self, x: np.ndarray) -> np.ndarray:
        opening = 1 + sum(np.exp(-gap) / -np.expm1(-gap) for _, gap in self._gaps(x))
        bend = np.hypot(1, (self._opened(x) - self.centre) / (self.width or math.inf))
        return np.log(opening / bend).astype(float)


def choose_warp(
    values: np.ndarray, may_bend: bool, lower: float | None = None, upper: float | None = None
) -> Warp:
    """The warp under which one Gaussian gives the values the highest likelihood, on a grid."""
    sample, spread = np.sort(values)[:: max(1, len(values) // _QUANTILES)], float(values.std())
    # The second term is the price of two parameters, as in BIC.
    price = _LEAST_GAIN + np.log(len(values)) / len(values)

    def merit(warp: Warp) -> float:
        return warp.log_slope(sample).mean() - np.log(warp.apply(sample).std())

    def better(plain: Warp, others: list[Warp]) -> Warp:
        best = max(others, key=merit)
        return best if merit(best) > merit(plain) + price else plain

    # No mass comes near a distant bound, and measuring from it would round the column.
    lower, upper = (
        None if end is None or abs(sample - end).min() > _FAR * spread > 0 else end
        for end in (lower, upper)
    )
    opened = Warp()
    if (lower, upper) != (None, None):
        # Draws that would pass a bound spread over the room before it, and do not pile up on it.
        room = min(abs(sample - end).min() for end in (lower, upper) if end is not None)
        least = float(np.clip(room / (spread or 1), _SOFTNESSES[0], _MOST_PLAIN_SOFTNESS))
        sizes = [least, *_SOFTNESSES[least < _SOFTNESSES].tolist()]
        opened, *others = (Warp(0.0, None, lower, upper, x * (spread or 1)) for x in sizes)
        opened = better(opened, others) if may_bend and np.ptp(sample) else opened
        sample = opened.apply(sample)
    low, middle, high = np.quantile(sample, [0.25, 0.5, 0.75])
    warp = Warp(float(middle) * bool(abs(middle) > _FAR * spread > 0))
    if may_bend and low < high:
        # A centre beyond the data makes it a logarithm, for either direction of skew.
        beyond = (high - low) * np.geomspace(0.1, 8, 7)
        inside = np.quantile(sample, np.linspace(0, 1, 11))
        centres = (
            np.concatenate([sample[0] - beyond, inside, sample[-1] + beyond]).astype(float).tolist()
        )
        widths = (float(high - low) * _WIDTHS).tolist()
        warp = better(warp, [Warp(centre, width) for centre in centres for width in widths])
    return opened._replace(centre=warp.centre, width=warp.width)
