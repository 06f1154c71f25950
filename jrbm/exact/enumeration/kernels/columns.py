"""Columns of one kind, the two halves of their inputs, and the plain way to join those."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.exact.enumeration.kernels.plan import model_by_model
from jrbm.exact.enumeration.tiles import Tiling
from jrbm.layers.base import Layer
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot

# A block's inputs for a whole tile are a few megabytes.
_FEATURES_PER_BLOCK = 32
# As a feature's place, it marks padding.
NOWHERE = 2**30


class Columns(NamedTuple):
    layer: Layer  # with no leaves
    weights: Array
    bias: Array
    tiling: Tiling

    def from_low(self) -> Array:
        """The low bits' part of b + W·h, with a row for each low state."""
        return dot(self.tiling.low_states(self.bias.dtype), self.weights[:, : self.tiling.low].T)

    def from_high(self, high: Array) -> Array:
        """The rest, with a row for each high state."""
        return self.bias[None] + dot(high, self.weights[:, self.tiling.low :].T)

    def halves(self, high: Array) -> tuple[Array, Array]:
        return self.from_low(), self.from_high(high)

    def taken(self, chosen: Array) -> tuple["Columns", Array]:
        """Those columns, and the places of their features. One that is `NOWHERE` adds nothing."""
        (run,) = self.layer.segments
        layer = run._replace(num_columns=len(chosen)).layer()
        places = (chosen[:, None] * run.width + np.arange(run.width, dtype=np.int32)[None]).ravel()
        is_blank = layer.layout.spread(chosen == NOWHERE)
        places, blank = (
            xp.where(is_blank, NOWHERE, places),
            layer.layout.blank_bias(self.bias.dtype),
        )
        bias = xp.where(is_blank, blank, xp.rows_at(self.bias, places))
        return Columns(layer, xp.rows_at(self.weights, places, 0), bias, self.tiling), places

    def sums(self, high: Array, by_low: Array, by_high: Array) -> Array:
        """From sums of weight × mean for each low state and each high one, the gradient's rows.

        There is one for each listed unit's weights, and a last one for the bias.
        """
        low = self.tiling.low_states(high.dtype)
        return xp.vstack([dot(low.T, by_low), dot(high.T, by_high), by_high.sum(0)])


def plain_normalisers(columns: Columns, high: Array) -> Array:
    from_low, from_high = columns.halves(high)
    return columns.layer.normaliser(from_high[:, None] + from_low[None]).sum(2)


class Leftovers(NamedTuple):
    """The part for columns whose weights are too large for their kind's kernel.

    They are taken a block at a time, in a loop that is as long as their number needs. So time
    rises smoothly with the weights.
    """

    columns: Columns
    places: Array
    num_blocks: Array  # a float, for `jvp`
    kernel: Partial  # as `plain_normalisers`

    def log_normalisers(self, high: Array, total: Array) -> Array:
        add = partial(_add_normalisers, self.kernel)
        return model_by_model(add, self.columns, self.num_blocks, high, total)

    def sums(self, high: Array, weights: Array) -> Array:
        return model_by_model(_sums, self.columns, self.num_blocks, high, weights)


def _block_size(columns: Columns) -> int:
    return max(1, _FEATURES_PER_BLOCK // columns.layer.segments[0].width)


def _over_blocks(columns: Columns, count: Array, step: Callable[..., Any], start: Array) -> Array:
    layer = columns.layer.segments[0]._replace(num_columns=_block_size(columns)).layer()

    def body(index: Array, total: Array) -> Array:
        first, size = index * layer.num_features, layer.num_features
        weights, bias = (
            lax.dynamic_slice_in_dim(x, first, size) for x in (columns.weights, columns.bias)
        )
        return step(Columns(layer, weights, bias, columns.tiling), first, total)

    return xp.loop(np.int32(0), count.astype(np.int32), body, start)


def _add_normalisers(
    kernel: Partial, columns: Columns, count: Array, high: Array, total: Array
) -> Array:
    return _over_blocks(columns, count, lambda block, _, total: total + kernel(block, high), total)


def _sums(columns: Columns, count: Array, high: Array, weights: Array) -> Array:
    def put(block: Columns, first: Array, sums: Array) -> Array:
        from_low, from_high = block.halves(high)
        terms = weights[:, :, None] * block.layer.mean(from_high[:, None] + from_low[None])
        own = block.sums(high, terms.sum(0), terms.sum(1))
        return lax.dynamic_update_slice_in_dim(sums, own, first, 1)

    shape = columns.weights.shape[1] + 1, len(columns.bias)
    return _over_blocks(columns, count, put, jax.numpy.zeros_like(weights, shape=shape))


def make_leftovers(columns: Columns, ranked: Array, count: Array, kernel: Any) -> list[Leftovers]:
    """For the first `count` of the ranked columns. A model known to have none compiles nothing."""
    if xp.is_host(count) and count == 0:
        return []
    size = _block_size(columns)
    # XLA would move a lone block's work out of the loop, and do it even when that has no turns.
    ranks = np.arange(max(2, -(-len(ranked) // size)) * size, dtype=np.int32)
    taken = columns.taken(xp.where(ranks < count, xp.rows_at(ranked, ranks), NOWHERE))
    return [Leftovers(*taken, xp.ceil(count.astype(columns.bias.dtype) / size), Partial(kernel))]
