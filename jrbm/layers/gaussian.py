"""Columns that hold real numbers."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jrbm.layers.base import Layer, Recentring
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.trees import register_leaves

LOG_ROOT_TAU = math.log(math.tau) / 2


class Real(Layer):
    """What the kinds that hold real numbers share."""

    is_real: ClassVar[bool] = True

    def _widest(self) -> np.dtype:
        dtypes = (leaf.dtype for leaf in jax.tree.leaves(self))
        return max([np.dtype(np.float32), *dtypes], key=lambda dtype: dtype.itemsize)

    def is_valid(self, v: Array) -> Array:
        return abs(v.astype(float)) <= np.finfo(self._widest()).max

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        return (
            f"holds {bad:.8g}, but must hold numbers that are finite in {self._widest()}. Mark a "
            "missing value with observed=, or in a file with an empty cell."
        )

    def base(self, features: Array) -> Array:
        return -xp.square(features) / 2 - LOG_ROOT_TAU

    def mean_base(self, squares: Array, own: Self, slopes: Self) -> Array:
        return (self.base(np.zeros(squares.shape, squares.dtype)) - squares / 2).sum()


@register_leaves("loc", "log_scale", "shear")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Gaussian(Real):
    """Columns that hold real numbers. Their features are `z = (I + shear) @ ((v - loc) / scale)`.

    Given its inputs, `z` is normal around them, with unit variance. So `log_marginal` is a density
    in the data's own units, and log Z depends on none of the three.

    Attributes:
        num_columns: The number of columns.
        loc: One for each column, and 0 by default.
        log_scale: The same. Both are leaves, which `init` fits to its data and `fit` learns.
        shear: A square matrix that correlates the columns, of which only the strictly lower
            triangle counts. By default there is no such leaf.

    Example:
        >>> import math, jrbm
        >>> layer = jrbm.Gaussian(1, loc=[1], log_scale=[math.log(2)])
        >>> print(f"{jrbm.log_marginal(jrbm.RBM([[0.75]], [0], [-0.125], layer), [3]):.4f}")
        -1.8327
    """

    is_linear: ClassVar[bool] = True
    num_columns: int
    _: dataclasses.KW_ONLY
    loc: Any = None
    log_scale: Any = None
    shear: Any = None

    def leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        count = self.num_columns
        return {"loc": (count,), "log_scale": (count,), "shear": (count, count)}

    def normaliser(self, inputs: Array) -> Array:
        return xp.square(inputs) / 2

    def normaliser_change(self, before: Array, after: Array) -> Array:
        return (after - before) * (after + before) / 2

    def mean(self, inputs: Array) -> Array:
        return inputs

    def variance(self, inputs: Array) -> Array:
        return 1 + 0 * inputs

    def mode(self, inputs: Array) -> Array:
        return inputs

    def peak(self, inputs: Array) -> Array:
        return self.normaliser(inputs)

    def draw(self, seeds: Array, inputs: Array) -> Array:
        return xp.stop_gradient(inputs) + random.normal(seeds, inputs.shape[-1], inputs.dtype)

    def inputs_for(self, means: Array, margin: float) -> Array:
        return means

    def recentre(self, bias: Array, push: Array, lowest: Array) -> Recentring:
        bias, zeros = bias + push, xp.zeros_like(bias)
        return Recentring(bias, zeros + 1, zeros, self.normaliser(bias).sum())
