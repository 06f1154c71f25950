"""The monotone map that makes a column of numbers more nearly Gaussian.

A warp has two stages. The first opens each bound out to infinity, by a logarithm that acts within
about `softness` of it. The second bends the tails: it is straight near `centre`, and a logarithm
far from it.

    y = x + softness · Σ_bounds ±log(1 - exp(-distance / softness))
    z = width · asinh((y - centre) / width)

So a warp maps a column's whole range onto the line. A density over `z` stays normalised, and every
`z` leads back to a value within the bounds.
"""

from typing import NamedTuple

import numpy as np

# A warp is chosen on about so many quantiles of its column.
_NUM_QUANTILES = 2000
# The widths to try, in interquartile ranges. A narrower bend would gain by making a peak of a value
# that is often repeated.
_WIDTHS = np.geomspace(0.1, 4, 12)
# The centres to try beyond the data, in interquartile ranges. There a bend is a plain logarithm.
_CENTRE_DISTANCES = np.geomspace(0.1, 8, 7)
# The softnesses to try, in standard deviations, and the most that a column gets for no gain.
_SOFTNESSES = np.geomspace(0.1, 30, 6)
_MOST_PLAIN_SOFTNESS = 0.5
# In nats for each row. A smaller gain is not worth bending the relations between columns.
_LEAST_GAIN = 0.03
# In standard deviations. float32 would blur a column that is measured from further away.
_FAR_AWAY = 1e4
# In widths. Its square is still finite, and `hypot`, which needs no such limit, is far slower.
_LARGEST_RATIO = 1e150


class Warp(NamedTuple):
    """The parameters of the map above. The default is the identity.

    Attributes:
        centre: The value of `y` that goes to 0.
        width: How far from the centre the bend begins. With None there is only the shift.
        lower: The bound below the column's values, or None.
        upper: The bound above them, or None.
        softness: How far from a bound its opening begins.
    """

    centre: float = 0.0
    width: float | None = None
    lower: float | None = None
    upper: float | None = None
    softness: float = 1.0

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Returns `z` for numbers that lie strictly within the bounds."""
        centred = (self._open_bounds(x) - self.centre).astype(float)
        if self.width is None:
            return centred
        return self.width * np.arcsinh(centred / self.width)

    def invert(self, z: np.ndarray) -> np.ndarray:
        """Returns `x` in the widest floats, which keep the last digits of a large whole number."""
        with np.errstate(over="ignore"):
            centred = z if self.width is None else self.width * np.sinh(z / self.width)
        y = np.clip(centred, -1e300, 1e300).astype(np.longdouble) + self.centre
        distances = self._distances(y)
        if not distances:
            return y
        with np.errstate(invalid="ignore"):  # at a hole
            pushes = [sign * np.logaddexp(0, -distance) for sign, distance in distances]
        return np.clip(y + self.softness * sum(pushes), self.lower, self.upper)

    def log_slope(self, x: np.ndarray) -> np.ndarray:
        """Returns `log dz/dx`, which turns a log density over `z` into one over `x`."""
        steepness = [np.exp(-distance) / -np.expm1(-distance) for _, distance in self._distances(x)]
        log_slope = np.log1p(sum(steepness)) if steepness else np.zeros(x.shape)
        if self.width is not None:
            ratio = abs(self._open_bounds(x) - self.centre) / self.width
            log_slope = log_slope - np.log1p(ratio.clip(max=_LARGEST_RATIO) ** 2) / 2
        return log_slope.astype(float)

    def _distances(self, x: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Returns the sign of each bound, and the distance from it in softnesses."""
        bounds = [(1, self.lower), (-1, self.upper)]
        return [
            (sign, sign * (x - bound) / self.softness)
            for sign, bound in bounds
            if bound is not None
        ]

    def _open_bounds(self, x: np.ndarray) -> np.ndarray:
        logs = [sign * np.log(-np.expm1(-distance)) for sign, distance in self._distances(x)]
        return x + self.softness * sum(logs)


def quantiles_of(values: np.ndarray) -> np.ndarray:
    """Returns the values in order, thinned out if they are many."""
    return np.sort(values)[:: max(1, len(values) // _NUM_QUANTILES)]


def gaussian_fit(warp: Warp, values: np.ndarray) -> float:
    """Returns the values' mean log density under the warp and one Gaussian, less a constant."""
    return warp.log_slope(values).mean() - np.log(warp.apply(values).std())


def price_of_a_bend(num_values: int) -> float:
    """Returns the gain in `gaussian_fit` that earns a bend. It includes BIC for two parameters."""
    return _LEAST_GAIN + np.log(num_values) / num_values


def choose_warp(
    values: np.ndarray, may_bend: bool, lower: float | None = None, upper: float | None = None
) -> Warp:
    """Returns the warp under which one Gaussian fits the values best, from a grid.

    Args:
        values: The column's known numbers, which lie strictly within the bounds.
        may_bend: If False, the warp is as straight as the bounds allow.
        lower: The bound below them, or None.
        upper: The bound above them, or None.
    """
    sample = quantiles_of(values)
    deviation = float(values.std())
    price = price_of_a_bend(len(values))

    opening, *softer = _openings(sample, deviation, lower, upper)
    if may_bend and np.ptp(sample):
        thinning = [warp for warp in softer if _thins_out(warp, sample)]
        if thinning and not _thins_out(opening, sample):
            opening = max(thinning, key=lambda warp: gaussian_fit(warp, sample))
        else:
            opening = _best_warp(opening, softer, sample, price)
    sample = opening.apply(sample)

    median = float(np.median(sample))
    bend = Warp(median) if _is_far(abs(median), deviation) else Warp()
    if may_bend:
        bend = _best_warp(bend, _bends(sample), sample, price)
    return opening._replace(centre=bend.centre, width=bend.width)


def _is_far(distance: float, deviation: float) -> bool:
    return deviation > 0 and distance > _FAR_AWAY * deviation


def _best_warp(plain: Warp, candidates: list[Warp], sample: np.ndarray, price: float) -> Warp:
    """Returns the candidate that fits best, if it beats the plain warp by more than the price."""
    if not candidates:
        return plain
    best = max(candidates, key=lambda warp: gaussian_fit(warp, sample))
    return best if gaussian_fit(best, sample) > gaussian_fit(plain, sample) + price else plain


def _openings(
    sample: np.ndarray, deviation: float, lower: float | None, upper: float | None
) -> list[Warp]:
    """Returns the warps that only open the bounds, with the straightest first."""
    # No mass comes near a distant bound, and measuring from it would round the column.
    if lower is not None and _is_far(sample[0] - lower, deviation):
        lower = None
    if upper is not None and _is_far(upper - sample[-1], deviation):
        upper = None
    gaps = [abs(sample - bound).min() for bound in (lower, upper) if bound is not None]
    if not gaps:
        return [Warp()]
    # Draws that would pass a bound then spread over the gap before it, and do not pile up on it.
    unit = deviation or 1
    least = float(np.clip(min(gaps) / unit, _SOFTNESSES[0], _MOST_PLAIN_SOFTNESS))
    softnesses = [least, *_SOFTNESSES[least < _SOFTNESSES].tolist()]
    return [Warp(lower=lower, upper=upper, softness=unit * softness) for softness in softnesses]


def _thins_out(opening: Warp, sample: np.ndarray) -> bool:
    """Whether a Gaussian's density keeps falling from the extreme values all the way to the bounds.

    On that way its log falls by `|y - mean| / variance` for each unit of `y`, and the opening's log
    slope rises by at most `1 / softness`. A sharper opening piles mass up before the bound.
    """
    opened = opening.apply(sample)
    extremes = [(opening.lower, opened[0]), (opening.upper, opened[-1])]
    distances = [abs(y - opened.mean()) for bound, y in extremes if bound is not None]
    return all(distance * opening.softness >= opened.var() for distance in distances)


def _bends(sample: np.ndarray) -> list[Warp]:
    """Returns a grid of bends for some sorted values, or none if most of them are equal."""
    first_quartile, third_quartile = np.quantile(sample, [0.25, 0.75])
    spread = float(third_quartile - first_quartile)
    if not spread:
        return []
    deciles = np.quantile(sample, np.linspace(0, 1, 11))
    distances = spread * _CENTRE_DISTANCES
    centres = np.concatenate([sample[0] - distances, deciles, sample[-1] + distances])
    return [Warp(float(centre), float(width)) for centre in centres for width in spread * _WIDTHS]
