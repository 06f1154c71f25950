"""Hidden units that are normal on one side of 0, or on each side with a curvature of its own.

A `Rectified` unit is one truncated normal, and a `DoubleRectified` one is a mixture of two, back to
back. truncated_normal.py has their arithmetic, and base.py describes the methods.
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple, Self

import numpy as np

from jrbm.layers import truncated_normal
from jrbm.layers.gaussian import LOG_ROOT_TAU, Real
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, ArrayLike, Scalar
from jrbm.runtime.maths import match_rank, sigmoid, softplus
from jrbm.runtime.trees import register_leaves

# Bisection looks for asinh(input) within this distance of 0, which no sound model's reaches,
_BISECTION_RADIUS = 16.0
# and finds it to about float32's rounding.
_NUM_HALVINGS = 26


class _Truncated(Real):
    """What both kinds share: they are hidden only, and their mean has no inverse in closed form."""

    may_be_visible: ClassVar[bool] = False

    def inputs_for(self, means: Array, margin: float) -> Array:
        def halve(index: Array, middle: Array) -> Array:
            step = _BISECTION_RADIUS * 0.5 ** (1 + index.astype(means.dtype))
            return middle + xp.sign(means - self.mean(xp.sinh(middle))) * step

        return xp.sinh(xp.loop(0, _NUM_HALVINGS, halve, xp.zeros_like(means)))


@register_leaves()
@dataclasses.dataclass(frozen=True, repr=False)
class Rectified(_Truncated):
    """Hidden units `h ≥ 0`, with base `log 2N(h; 0, 1)` and normaliser `x²/2 + log 2Φ(x)`.

    Given its input `x`, a unit is a unit normal around `x`, cut off below 0.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25], hidden=jrbm.Rectified(2))
        >>> print(f"{jrbm.log_partition(model):.4f}")
        5.0303
    """

    num_columns: int

    def is_valid(self, v: Array) -> Array:
        return super().is_valid(v) & (v.astype(float) >= 0)

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        return f"holds {bad:.8g}, but a Rectified unit holds a finite number that is 0 or more."

    def base(self, features: Array) -> Array:
        return super().base(features) + math.log(2)

    def normaliser(self, inputs: Array) -> Array:
        return truncated_normal.log_normaliser(inputs) + math.log(2)

    def mean(self, inputs: Array) -> Array:
        return truncated_normal.mean(inputs)

    def variance(self, inputs: Array) -> Array:
        return truncated_normal.variance(inputs)

    def mode(self, inputs: Array) -> Array:
        return xp.maximum(inputs, 0)

    def peak(self, inputs: Array) -> Array:
        return xp.square(self.mode(inputs)) / 2

    def draw(self, seeds: Array, inputs: Array) -> Array:
        return truncated_normal.draw(seeds, xp.stop_gradient(inputs))


class _Half(NamedTuple):
    """One side of a dReLU unit, on which `h` is `scale` times a truncated normal around `u`.

    Attributes:
        u: `(±input - θ) / √g`.
        scale: `±1 / √g`, with the sign of the side.
        log_width: The log of its absolute value.
    """

    u: Array
    scale: Array
    log_width: Array

    def log_mass(self) -> Array:
        return truncated_normal.log_normaliser(self.u) + self.log_width

    def mean(self) -> Array:
        return self.scale * truncated_normal.mean(self.u)

    def variance(self) -> Array:
        return xp.square(self.scale) * truncated_normal.variance(self.u)


def _probabilities(above: _Half, below: _Half) -> tuple[Array, Array]:
    """Returns the probabilities that `h` is above 0, and that it is below."""
    log_odds = above.log_mass() - below.log_mass()
    return sigmoid(log_odds), sigmoid(-log_odds)


@register_leaves("log_curvature", "threshold")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DoubleRectified(_Truncated):
    """Real hidden units with base `-g·h²/2 - θ·|h| - ½ log 2π`, with one `g` on each side of 0.

    This is the dReLU unit of Tubiana, Cocco and Monasson (2019). At its defaults it is Gaussian. A
    positive threshold makes it sparse, and a negative one gives it two modes.

    Attributes:
        num_columns: The number of units.
        log_curvature: `log g` above 0 and below it, shaped `(num_columns, 2)`, and 0 by default.
        threshold: `θ` for each unit, and 0 by default. Both are leaves, which `fit` learns.

    Examples:
        >>> import jrbm
        >>> layer = jrbm.DoubleRectified(2)
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25], hidden=layer)
        >>> print(f"{jrbm.log_partition(model):.4f}")
        4.4347
    """

    num_columns: int
    _: dataclasses.KW_ONLY
    log_curvature: ArrayLike = None
    threshold: ArrayLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._convert_leaf("log_curvature")
        self._convert_leaf("threshold")

    def leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"log_curvature": (self.num_columns, 2), "threshold": (self.num_columns,)}

    @classmethod
    def concatenate(cls, layers: list[Self]) -> Self:
        """Returns one layer with the units of all."""
        return cls(
            sum(layer.num_columns for layer in layers),
            log_curvature=xp.concatenate([layer.log_curvature for layer in layers]),
            threshold=xp.concatenate([layer.threshold for layer in layers]),
        )

    def cut(self, columns: slice) -> Self:
        """Returns a layer of those units alone."""
        return self.replace(
            num_columns=columns.stop - columns.start,
            log_curvature=self.log_curvature[..., columns, :],
            threshold=self.threshold[..., columns],
        )

    def _halves(self, inputs: Array) -> tuple[_Half, _Half]:
        """Returns the side above 0, and the side below it."""
        threshold = match_rank(self.threshold, inputs)

        def half(sign: int, log_curvature: Array) -> _Half:
            log_width = match_rank(log_curvature, inputs) / -2
            width = xp.exp(log_width)
            return _Half((sign * inputs - threshold) * width, sign * width, log_width)

        return half(1, self.log_curvature[:, 0]), half(-1, self.log_curvature[:, 1])

    def base(self, features: Array) -> Array:
        curvature_above = match_rank(xp.exp(self.log_curvature[:, 0]), features)
        curvature_below = match_rank(xp.exp(self.log_curvature[:, 1]), features)
        curvature = xp.where(features > 0, curvature_above, curvature_below)
        threshold = match_rank(self.threshold, features)
        size = xp.abs(features)
        return -size * (curvature * size / 2 + threshold) - LOG_ROOT_TAU

    def mean_base(self, squares: Array, model_layer: Self, slopes: Self) -> Scalar:
        # The slope of log Z in log g is the mean of -g·h²/2 on that side, and in θ that of -|h|.
        curvature_ratios = xp.exp(self.log_curvature - model_layer.log_curvature)
        quadratic = (curvature_ratios * slopes.log_curvature).sum(1)
        return (quadratic + self.threshold * slopes.threshold - LOG_ROOT_TAU).sum()

    def normaliser(self, inputs: Array) -> Array:
        above, below = self._halves(inputs)
        log_above = above.log_mass()
        log_below = below.log_mass()
        # This is logaddexp, in a form whose second derivative does not cancel.
        larger = xp.where(log_above > log_below, log_above, log_below)
        smaller = xp.where(log_above > log_below, log_below, log_above)
        return larger + softplus(smaller - larger)

    def mean(self, inputs: Array) -> Array:
        above, below = self._halves(inputs)
        p_above, p_below = _probabilities(above, below)
        return p_above * above.mean() + p_below * below.mean()

    def variance(self, inputs: Array) -> Array:
        above, below = self._halves(inputs)
        p_above, p_below = _probabilities(above, below)
        within = p_above * above.variance() + p_below * below.variance()
        between = p_above * p_below * xp.square(above.mean() - below.mean())
        return within + between

    def mode(self, inputs: Array) -> Array:
        above, below = self._halves(inputs)
        scale = xp.where(above.u > below.u, above.scale, below.scale)
        return xp.maximum(xp.maximum(above.u, below.u), 0) * scale

    def peak(self, inputs: Array) -> Array:
        above, below = self._halves(inputs)
        return xp.square(xp.maximum(xp.maximum(above.u, below.u), 0)) / 2

    def draw(self, seeds: Array, inputs: Array) -> Array:
        above, below = xp.stop_gradient(self._halves(inputs))
        p_above, _ = _probabilities(above, below)
        coins = random.uniform(random.fold(seeds, 0), self.num_columns, inputs.dtype)
        is_above = coins <= p_above
        u = xp.where(is_above, above.u, below.u)
        scale = xp.where(is_above, above.scale, below.scale)
        return scale * truncated_normal.draw(random.fold(seeds, 1), u)
