"""A monotone map that makes a skewed or heavy-tailed measurement more nearly Gaussian.

It is `width · asinh((x - centre) / width)`: straight near the centre, and a logarithm far from it.
It maps the whole line onto itself, so a density stays normalised and every draw can be decoded.
"""

import math
from typing import NamedTuple

import numpy as np

_QUANTILES = 2000
# In quartile ranges. A narrower bend would gain by spiking on a value that is often repeated.
_WIDTHS = np.geomspace(0.1, 4, 12)
# For each row, in nats. A smaller gain is not worth bending the columns' linear relations.
_LEAST_GAIN = 0.03
# In standard deviations. Further from 0, float32 would blur a column.
_FAR = 1e4


class Warp(NamedTuple):
    centre: float = 0.0
    width: float | None = None  # None is a shift alone

    def apply(self, x: np.ndarray) -> np.ndarray:
        x = x - self.centre
        return x if self.width is None else self.width * np.arcsinh(x / self.width)

    def undo(self, z: np.ndarray) -> np.ndarray:
        return self.centre + (z if self.width is None else self.width * np.sinh(z / self.width))

    def log_slope(self, x: np.ndarray) -> np.ndarray:
        return -np.log(np.hypot(1, (x - self.centre) / (self.width or math.inf)))


def choose_warp(values: np.ndarray, may_bend: bool) -> Warp:
    """The warp under which one Gaussian gives the values the highest likelihood, on a grid."""
    sample = np.sort(values)[:: max(1, len(values) // _QUANTILES)]
    low, middle, high = np.quantile(sample, [0.25, 0.5, 0.75])
    straight = Warp(float(middle) * bool(abs(middle) > _FAR * values.std() > 0))
    if not may_bend or low == high:
        return straight

    def merit(warp: Warp) -> float:
        return warp.log_slope(sample).mean() - np.log(warp.apply(sample).std())

    # A centre beyond the data makes it a logarithm, for either direction of skew.
    beyond = (high - low) * np.geomspace(0.1, 8, 7)
    inside = np.quantile(sample, np.linspace(0, 1, 11))
    centres = np.concatenate([sample[0] - beyond, inside, sample[-1] + beyond]).tolist()
    best = max((Warp(c, w) for c in centres for w in ((high - low) * _WIDTHS).tolist()), key=merit)
    # The second term is the price of two parameters, as in BIC.
    price = _LEAST_GAIN + np.log(len(values)) / len(values)
    return best if merit(best) > merit(straight) + price else straight
