"""The kernels that add the two halves of each input, and then apply the layer's own formulas.

They are right for any weights. One serves a sum so small that NumPy runs it, and the other the
columns whose weights are too large for the fast kernel of their kind. `columns.py` gives the shapes
of the arguments.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.exact.enumeration.kernels.columns import PADDING, ColumnGroup, GroupKernel, Halves
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.vmap_rules import model_by_model

# With so many, a block's inputs for a whole tile take a few megabytes.
_FEATURES_PER_BLOCK = 32


def normalisers(columns: ColumnGroup, high: Array) -> Array:
    """Returns `Σ normaliser(b + W·h)` over the columns, shaped `(high states, low states)`."""
    return columns.layer.normaliser(columns.inputs(high).added()).sum(2)


class PlainKernel(NamedTuple):
    """A `GroupKernel` that holds the inputs of all its columns for a whole tile at once."""

    columns: ColumnGroup

    @property
    def places(self) -> Array:
        return self.columns.all_places

    def add_normalisers(self, high: Array, total: Array) -> Array:
        return total + normalisers(self.columns, high)

    def sums(self, high: Array, weights: Array) -> Array:
        means = self.columns.layer.mean(self.columns.inputs(high).added())
        terms = weights[:, :, None] * means
        return self.columns.gradient(high, Halves(low=terms.sum(0), high=terms.sum(1)))


class OutOfRangeKernel(NamedTuple):
    """A `GroupKernel` for the columns that a fast kernel leaves out.

    Under `jit` their number is not known, so it has room for all the group's columns. It takes them
    a block at a time, and stops after the last that is in use. So time rises smoothly with the
    weights.

    Attributes:
        columns: Those that were left out, followed by padding.
        places: Which of the group's features each of its own is.
        num_blocks: How many blocks are in use. It is a float, as `model_by_model` requires.
        block_kernel: It makes the kernel for one block: `PlainKernel`, or a variant of it.
    """

    columns: ColumnGroup
    places: Array
    num_blocks: Array
    block_kernel: Partial

    def add_normalisers(self, high: Array, total: Array) -> Array:
        add_blocks = partial(_add_normalisers_of_blocks, self.block_kernel)
        return model_by_model(add_blocks, self.columns, self.num_blocks, high, total)

    def sums(self, high: Array, weights: Array) -> Array:
        sum_blocks = partial(_sums_of_blocks, self.block_kernel)
        return model_by_model(sum_blocks, self.columns, self.num_blocks, high, weights)


def kernels_for_out_of_range(
    columns: ColumnGroup, ranked: Array, count: Array, block_kernel: type[PlainKernel]
) -> list[GroupKernel]:
    """Returns a kernel for the columns `ranked[:count]`, or none if `count` is known to be 0."""
    if xp.is_host(count) and count == 0:
        return []
    block_size = _columns_per_block(columns)
    # XLA would move a lone block's work out of the loop, and do it even when that has no turns.
    most_blocks = max(2, math.ceil(len(ranked) / block_size))
    ranks = np.arange(most_blocks * block_size, dtype=np.int32)
    chosen, places = columns.select(xp.where(ranks < count, xp.rows_at(ranked, ranks), PADDING))
    num_blocks = xp.ceil(count.astype(columns.bias.dtype) / block_size)
    return [OutOfRangeKernel(chosen, places, num_blocks, Partial(block_kernel))]


def _columns_per_block(columns: ColumnGroup) -> int:
    (segment,) = columns.layer.segments
    return max(1, _FEATURES_PER_BLOCK // segment.width)


def _block(columns: ColumnGroup, index: Array) -> ColumnGroup:
    """Returns one block of the columns."""
    layer = columns.layer_of(_columns_per_block(columns))
    start = index * layer.num_features
    weights = lax.dynamic_slice_in_dim(columns.weights, start, layer.num_features)
    bias = lax.dynamic_slice_in_dim(columns.bias, start, layer.num_features)
    return ColumnGroup(layer, weights, bias, columns.tiling)


def _add_normalisers_of_blocks(
    block_kernel: Partial, columns: ColumnGroup, num_blocks: Array, high: Array, total: Array
) -> Array:
    def add_block(index: Array, total: Array) -> Array:
        return block_kernel(_block(columns, index)).add_normalisers(high, total)

    return xp.loop(np.int32(0), num_blocks.astype(np.int32), add_block, total)


def _sums_of_blocks(
    block_kernel: Partial, columns: ColumnGroup, num_blocks: Array, high: Array, weights: Array
) -> Array:
    def fill_block(index: Array, sums: Array) -> Array:
        of_block = block_kernel(_block(columns, index)).sums(high, weights)
        return lax.dynamic_update_slice_in_dim(sums, of_block, index * of_block.shape[1], axis=1)

    num_features, num_units = columns.weights.shape
    zeros: Array = jnp.zeros_like(weights, shape=(num_units + 1, num_features))
    return xp.loop(np.int32(0), num_blocks.astype(np.int32), fill_block, zeros)
