"""A group of summed-out columns of one kind, and what `split.py` asks of the kernel for one.

The listed units `h` are cut into *low* ones, whose states are the columns of a tile, and the rest,
whose *high* states are its rows. Each summed-out feature has the input `b + W·h = a + l`, where `l`
is the low units' part of `W·h`, and `a` is the bias plus the part of the rest. The *places* of a
kernel are the indices, among its group's features, of the features that it sums.

Throughout, `high` is a tile's high states, shaped `(high states, units that are not low)`, and
`weights` has an entry for each state of the tile, shaped `(high states, low states)`.
"""

from typing import NamedTuple, Protocol

import numpy as np

from jrbm.exact.enumeration.tiles import Tiling
from jrbm.layers.base import Layer
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot

# As the number of a column or a feature, it stands for none: it lies past the end of any layer.
PADDING = 2**30


class Halves(NamedTuple):
    """Two tables that stand for one with an entry for each state of a tile and each feature.

    Attributes:
        low: Shaped `(low states, features)`.
        high: Shaped `(high states, features)`.
    """

    low: Array
    high: Array

    def added(self) -> Array:
        """Returns the sum of every pair of rows, shaped `(high states, low states, features)`."""
        return self.high[:, None] + self.low[None]


class ColumnGroup(NamedTuple):
    """Summed-out columns of one kind and width, with their part of the model.

    Attributes:
        layer: The columns, as a layer that has no parameters of its own.
        weights: Their rows of `W`, shaped `(features, listed units)`, with the low units first.
        bias: Their entries of `b`.
        tiling: It says how many of the listed units are low.
    """

    layer: Layer
    weights: Array
    bias: Array
    tiling: Tiling

    @property
    def low_weights(self) -> Array:
        return self.weights[:, : self.tiling.low]

    @property
    def high_weights(self) -> Array:
        return self.weights[:, self.tiling.low :]

    @property
    def low_states(self) -> np.ndarray:
        return self.tiling.low_states(self.bias.dtype)

    @property
    def all_places(self) -> np.ndarray:
        """The `places` of a kernel that takes all the features, in their own order."""
        return np.arange(len(self.bias), dtype=np.int32)

    def low_inputs(self) -> Array:
        """Returns the low bits' part of `b + W·h`, shaped `(low states, features)`."""
        return dot(self.low_states, self.low_weights.T)

    def high_inputs(self, high: Array) -> Array:
        """Returns the rest of `b + W·h`, shaped `(high states, features)`."""
        return self.bias[None] + dot(high, self.high_weights.T)

    def inputs(self, high: Array) -> Halves:
        """Returns both halves of `b + W·h`."""
        return Halves(self.low_inputs(), self.high_inputs(high))

    def layer_of(self, num_columns: int) -> Layer:
        """Returns a layer of the same kind and width, with another number of columns."""
        (segment,) = self.layer.segments
        return segment._replace(num_columns=num_columns).layer()

    def select(self, chosen: Array) -> tuple["ColumnGroup", Array]:
        """Returns the columns with the `chosen` numbers, and the places of their features.

        In place of a `PADDING` stands a column whose normaliser is 0.
        """
        (segment,) = self.layer.segments
        layer = self.layer_of(len(chosen))
        offsets = np.arange(segment.width, dtype=np.int32)
        places = (chosen[:, None] * segment.width + offsets[None]).ravel()
        is_padding = layer.layout.spread(chosen == PADDING)
        places = xp.where(is_padding, PADDING, places)
        blank_bias = layer.layout.blank_bias(self.bias.dtype)
        bias = xp.where(is_padding, blank_bias, xp.rows_at(self.bias, places))
        weights = xp.rows_at(self.weights, places, fill=0)
        return ColumnGroup(layer, weights, bias, self.tiling), places

    def gradient(self, high: Array, weighted_means: Halves) -> Array:
        """Returns the gradient in `[W, b]`, transposed: shaped `(listed units + 1, features)`.

        `weighted_means` holds `Σ weight · mean features` over the states of a tile that share each
        low state, and over those that share each high one.
        """
        of_low_weights = dot(self.low_states.T, weighted_means.low)
        of_high_weights = dot(high.T, weighted_means.high)
        return xp.vstack([of_low_weights, of_high_weights, weighted_means.high.sum(0)])


class GroupKernel(Protocol):
    """The arithmetic of one tile, for some or all of a group's columns. It is a pytree."""

    @property
    def places(self) -> Array:
        """Which of the group's features each of its own is, or `PADDING`."""

    def add_normalisers(self, high: Array, total: Array) -> Array:
        """Adds `Σ normaliser(b + W·h)` over its columns to each state's entry of `total`."""

    def sums(self, high: Array, weights: Array) -> Array:
        """Returns the gradient of `Σ weights · normalisers`, shaped as `ColumnGroup.gradient`."""
