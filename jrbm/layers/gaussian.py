"""Columns that hold real numbers, and are normal given their inputs.

In standard units, `base(z) = log N(z; 0, 1)` and `normaliser(x) = x²/2`. The methods are described
in base.py. Only standardisation.py reads `loc`, `log_scale` and `shear`.
"""

import dataclasses
import math
from typing import ClassVar, Self

import jax
import numpy as np

from jrbm.layers import quadrature
from jrbm.layers.base import ColumnTerms, Layer, Recentring
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, ArrayLike, Scalar
from jrbm.runtime.trees import register_leaves

# log √(2π)
LOG_ROOT_TAU = math.log(math.tau) / 2


class Real(Layer):
    """What all kinds that hold real numbers share: finite states, and by default a normal base."""

    is_real: ClassVar[bool] = True

    def _working_dtype(self) -> np.dtype:
        """Returns float32, or the dtype of the layer's parameters if that is wider."""
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(self)]
        return max([np.dtype(np.float32), *dtypes], key=lambda dtype: dtype.itemsize)

    def is_valid(self, v: Array) -> Array:
        return xp.abs(v.astype(float)) <= float(np.finfo(self._working_dtype()).max)

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        return (
            f"holds {bad:.8g}, but must hold numbers that are finite in {self._working_dtype()}. "
            "Mark a missing value with observed=, or in a file with an empty cell."
        )

    def base(self, features: Array) -> Array:
        return -xp.square(features) / 2 - LOG_ROOT_TAU

    def mean_base(self, squares: Array, model_layer: Self, slopes: Self) -> Scalar:
        base_at_zero = self.base(np.zeros(squares.shape, squares.dtype))
        return (base_at_zero - squares / 2).sum()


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

    Examples:
        >>> import math, jrbm
        >>> layer = jrbm.Gaussian(1, loc=[1], log_scale=[math.log(2)])
        >>> print(f"{jrbm.log_marginal(jrbm.RBM([[0.75]], [0], [-0.125], layer), [3]):.4f}")
        -1.8327
    """

    is_linear: ClassVar[bool] = True
    num_columns: int
    _: dataclasses.KW_ONLY
    loc: ArrayLike = None
    log_scale: ArrayLike = None
    shear: ArrayLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._convert_leaf("loc")
        self._convert_leaf("log_scale")
        if self.shear is not None:
            self._convert_leaf("shear")

    def leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        count = self.num_columns
        return {"loc": (count,), "log_scale": (count,), "shear": (count, count)}

    @classmethod
    def concatenate(cls, layers: list[Self]) -> Self:
        """Returns one layer with the columns of all. Their shears become blocks on its diagonal."""
        num_columns = sum(layer.num_columns for layer in layers)
        shear = None
        stop = 0
        for layer in layers:
            start = stop
            stop = start + layer.num_columns
            if layer.shear is not None:
                block = xp.pad(layer.shear, (start, num_columns - stop))
                shear = block if shear is None else shear + block
        loc = xp.concatenate([layer.loc for layer in layers])
        log_scale = xp.concatenate([layer.log_scale for layer in layers])
        return cls(num_columns, loc=loc, log_scale=log_scale, shear=shear)

    def cut(self, columns: slice) -> Self:
        """Returns a layer of those columns alone. Of a shear it has only the block among them."""
        return self.replace(
            num_columns=columns.stop - columns.start,
            loc=None if self.loc is None else self.loc[..., columns],
            log_scale=None if self.log_scale is None else self.log_scale[..., columns],
            shear=None if self.shear is None else self.shear[..., columns, columns],
        )

    def normaliser(self, inputs: Array) -> Array:
        return xp.square(inputs) / 2

    def normaliser_change(self, before: Array, after: Array) -> Array:
        return (after - before) * (after + before) / 2

    def mean(self, inputs: Array) -> Array:
        return inputs

    def variance(self, inputs: Array) -> Array:
        # Unlike `ones_like`, this keeps a NaN.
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
        # Completing the square moves the whole bias into the features: z·b - z²/2 peaks at z = b.
        bias = bias + push
        zeros = xp.zeros_like(bias)
        return Recentring(bias, zeros + 1, zeros, offset=self.normaliser(bias).sum())

    def conditional(self, column: ColumnTerms, hidden: Layer) -> tuple[Array, Array]:
        z, bias = xp.broadcast_arrays(column.features[..., 0], column.bias[..., 0])
        weights, inputs = xp.broadcast_arrays(column.weights[..., 0, :], column.hidden_inputs)
        integrand = quadrature.Integrand(z, weights, bias, inputs)
        log_integral, mean = quadrature.integrate(hidden, integrand)
        return -xp.square(z) / 2 - log_integral, mean[..., None]
