"""Hidden units that are normal on one side of 0, or on each side with a curvature of its own.

Both are made of one half: a unit normal around `u`, cut off below 0. The textbook forms of its
normaliser and moments cancel for very negative `u`, where a continued fraction takes their place.
"""

import dataclasses
import importlib
import math
from typing import Any, ClassVar, Self

import numpy as np

from jrbm.layers.gaussian import LOG_ROOT_TAU, Real
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import match_rank, sigmoid, softplus
from jrbm.runtime.trees import register_leaves

# By the bytes of a float: where the fraction takes over, and its depth.
_TAILS = {4: (2.0, 14), 8: (4.0, 32)}
# Further out, a draw's inverse distribution function would underflow.
_FAR_TAILS = {4: 8.0, 8: 30.0}
# In `asinh` of the input, which no sound model's reaches.
_WIDEST_INPUT, _HALVINGS = 16.0, 26


def _special(name: str, x: Array) -> Array:
    # Imported late: each takes longer to load than this whole library.
    library = importlib.import_module("scipy.special" if xp.is_host(x) else "jax.scipy.special")
    return getattr(library, name)(x)


def _half(u: Array) -> tuple[Array, Array, Array]:
    """`u²/2 + log Φ(u)`, and its two derivatives: the mean and the variance."""
    start, depth = _TAILS[u.dtype.itemsize]
    is_tail, near, t = u < -start, xp.maximum(u, -start), xp.maximum(-u, start)
    # The k-th term is k / (t + the next), so far down it about solves a quadratic.
    term = (2 * depth + 1) / (t + xp.sqrt(xp.square(xp.minimum(t, 1e15)) + 4 * depth + 2))
    for number in range(depth - 1, 0, -1):
        second, term = term, number / (t + term)
    mass = _special("erfc", -near * 0.5**0.5) / 2
    hazard = xp.exp(-xp.square(near) / 2 - LOG_ROOT_TAU) / mass
    logs = xp.log(xp.where(is_tail, 1 / (t + term), mass))
    return (
        logs + xp.where(is_tail, -LOG_ROOT_TAU, xp.square(near) / 2),
        xp.where(is_tail, term, near + hazard),
        xp.where(is_tail, term * (second - term), 1 - hazard * (near + hazard)),
    )


@xp.custom_jvp
def _log_half(u: Array) -> Array:
    return _half(u)[0]


@xp.custom_jvp
def _mean_of_half(u: Array) -> Array:
    return _half(u)[1]


_log_half.defjvps(lambda tangent, _, u: tangent * _mean_of_half(u))
_mean_of_half.defjvps(lambda tangent, _, u: tangent * _half(u)[2])


def _draw_half(seeds: Array, u: Array) -> Array:
    far, coins = _FAR_TAILS[u.dtype.itemsize], random.uniform(seeds, u.shape[-1], u.dtype)
    near, t = xp.maximum(u, -far), xp.maximum(-u, far)
    share = coins * _special("erfc", -near * 0.5**0.5) / 2
    inverted = near - _special("ndtri", xp.minimum(share, 1 - np.finfo(u.dtype).epsneg))
    # Far out the hazard is about linear, so its integral is a quadratic to solve.
    hazard, wait = t + 1 / (t + 2 / t), -xp.log(coins)
    curve = 2 * wait * (1 - 1 / (t * t + 6)) / hazard / hazard
    tail = 2 * wait / hazard / (1 + xp.sqrt(1 + curve))
    return xp.maximum(xp.where(u < -far, tail, inverted), np.finfo(u.dtype).tiny)


class _Halves(Real):
    may_be_visible: ClassVar[bool] = False

    def inputs_for(self, means: Array, margin: float) -> Array:
        def halve(index: Array, middle: Array) -> Array:
            size = _WIDEST_INPUT * 0.5 ** (1 + index.astype(means.dtype))
            return middle + xp.sign(means - self.mean(xp.sinh(middle))) * size

        return xp.sinh(xp.loop(0, _HALVINGS, halve, xp.zeros_like(means)))


@register_leaves()
@dataclasses.dataclass(frozen=True, repr=False)
class Rectified(_Halves):
    """Hidden units `h ≥ 0`, with base `log 2N(h; 0, 1)` and normaliser `x²/2 + log 2Φ(x)`.

    Given its input `x`, a unit is a unit normal around `x`, cut off below 0.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25], hidden=jrbm.Rectified(2))
        >>> print(f"{jrbm.log_partition(model):.4f}")
        5.0303
    """

    num_columns: int

    def is_valid(self, v: Array) -> Array:
        return super().is_valid(v) & (v >= 0)

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        return f"holds {bad:.8g}, but a Rectified unit holds a finite number that is 0 or more."

    def base(self, features: Array) -> Array:
        return super().base(features) + math.log(2)

    def normaliser(self, inputs: Array) -> Array:
        return _log_half(inputs) + math.log(2)

    def mean(self, inputs: Array) -> Array:
        return _mean_of_half(inputs)

    def variance(self, inputs: Array) -> Array:
        return _half(inputs)[2]

    def mode(self, inputs: Array) -> Array:
        return xp.maximum(inputs, 0)

    def peak(self, inputs: Array) -> Array:
        return xp.square(self.mode(inputs)) / 2

    def draw(self, seeds: Array, inputs: Array) -> Array:
        return _draw_half(seeds, xp.stop_gradient(inputs))


@register_leaves("log_curvature", "threshold")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DoubleRectified(_Halves):
    """Real hidden units with base `-g·h²/2 - θ·|h| - ½ log 2π`, with one `g` on each side of 0.

    This is the dReLU unit of Tubiana, Cocco and Monasson (2019). At its defaults it is Gaussian. A
    positive threshold makes it sparse, and a negative one gives it two modes.

    Attributes:
        num_columns: The number of units.
        log_curvature: `log g` above 0 and below it, shaped `(num_columns, 2)`, and 0 by default.
        threshold: `θ` for each unit, and 0 by default. Both are leaves, which `fit` learns.

    Example:
        >>> import jrbm
        >>> layer = jrbm.DoubleRectified(2)
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25], hidden=layer)
        >>> print(f"{jrbm.log_partition(model):.4f}")
        4.4347
    """

    num_columns: int
    _: dataclasses.KW_ONLY
    log_curvature: Any = None
    threshold: Any = None

    def leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"log_curvature": (self.num_columns, 2), "threshold": (self.num_columns,)}

    def _sides(self, inputs: Array) -> list[tuple[Array, Array]]:
        """Above 0 and below it: `u`, and the log of the half's width, `1/√g`."""
        threshold = match_rank(self.threshold, inputs)
        logs = [match_rank(self.log_curvature[:, side], inputs) / -2 for side in (0, 1)]
        return [
            ((x - threshold) * xp.exp(log), log)
            for x, log in zip((inputs, -inputs), logs, strict=True)
        ]

    def _shares(self, inputs: Array) -> list[tuple[Array, Array, Array]]:
        """For each side: its probability, its `u`, and its width with its sign."""
        (up, log_up), (down, log_down) = self._sides(inputs)
        odds = (_log_half(up) + log_up) - (_log_half(down) + log_down)
        return [(sigmoid(odds), up, xp.exp(log_up)), (sigmoid(-odds), down, -xp.exp(log_down))]

    def base(self, features: Array) -> Array:
        up, down = (match_rank(xp.exp(self.log_curvature[:, side]), features) for side in (0, 1))
        pull = xp.where(features > 0, up, down) * abs(features) / 2
        return -abs(features) * (pull + match_rank(self.threshold, features)) - LOG_ROOT_TAU

    def mean_base(self, squares: Array, own: Self, slopes: Self) -> Array:
        curved = (xp.exp(self.log_curvature - own.log_curvature) * slopes.log_curvature).sum(1)
        return (curved + self.threshold * slopes.threshold - LOG_ROOT_TAU).sum()

    def normaliser(self, inputs: Array) -> Array:
        up, down = (_log_half(u) + log for u, log in self._sides(inputs))
        larger = xp.where(up > down, up, down)
        return larger + softplus(xp.where(up > down, down, up) - larger)

    def mean(self, inputs: Array) -> Array:
        return sum(share * width * _mean_of_half(u) for share, u, width in self._shares(inputs))

    def variance(self, inputs: Array) -> Array:
        sides = self._shares(inputs)
        up, down = (width * _mean_of_half(u) for _, u, width in sides)
        within = sum(share * xp.square(width) * _half(u)[2] for share, u, width in sides)
        return within + sides[0][0] * sides[1][0] * xp.square(up - down)

    def mode(self, inputs: Array) -> Array:
        (up, log_up), (down, log_down) = self._sides(inputs)
        width = xp.where(up > down, xp.exp(log_up), -xp.exp(log_down))
        return xp.maximum(xp.maximum(up, down), 0) * width

    def peak(self, inputs: Array) -> Array:
        (up, _), (down, _) = self._sides(inputs)
        return xp.square(xp.maximum(xp.maximum(up, down), 0)) / 2

    def draw(self, seeds: Array, inputs: Array) -> Array:
        (share, *up), (_, *down) = xp.stop_gradient(self._shares(inputs))
        is_up = random.uniform(random.fold(seeds, 0), self.num_columns, inputs.dtype) <= share
        u, width = (xp.where(is_up, *pair) for pair in zip(up, down, strict=True))
        return width * _draw_half(random.fold(seeds, 1), u)
