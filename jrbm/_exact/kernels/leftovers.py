"""Columns whose weights are too large for their kind's kernel.

They are taken a block at a time, in a loop that is as long as their number needs. So time rises
smoothly with the weights, and a model that has no such columns pays nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import loop
from jrbm._exact.kernels.batches import model_by_model
from jrbm._exact.kernels.columns import Columns

# A block's inputs for a whole tile are a few megabytes.
_FEATURES_PER_BLOCK = 32

Kernel = Callable[[Columns, jax.Array], jax.Array]


def plain_normalisers(columns: Columns, high: jax.Array) -> jax.Array:
    from_low, from_high = columns.halves(high)
    return columns.layer.normaliser(from_high[:, None] + from_low[None]).sum(2)


class Leftovers(NamedTuple):
    columns: Columns  # all of the group's, and blank ones
    blocks: jax.Array  # the features of each block. These and the count are floats, for `jvp`.
    num_blocks: jax.Array

    def _fold(self, step: Callable[..., Any], start: Any) -> Any:
        def body(index: jax.Array, total: Any) -> Any:
            features = self.blocks[index].astype(np.int32)
            return step(self.columns.taken(features), features, total)

        return loop(np.int32(0), self.num_blocks.astype(np.int32), body, start)

    def add_normalisers(self, kernel: Kernel, high: jax.Array, total: jax.Array) -> jax.Array:
        return model_by_model(partial(_add_normalisers, kernel), self, high, total)

    def sums(self, high: jax.Array, weights: jax.Array) -> jax.Array:
        return model_by_model(_sums, self, high, weights)


def _add_normalisers(
    kernel: Kernel, left: Leftovers, high: jax.Array, total: jax.Array
) -> jax.Array:
    return left._fold(lambda columns, _, total: total + kernel(columns, high), total)


def _sums(left: Leftovers, high: jax.Array, weights: jax.Array) -> jax.Array:
    def put(columns: Columns, features: jax.Array, sums: jax.Array) -> jax.Array:
        from_low, from_high = columns.halves(high)
        terms = weights[:, :, None] * columns.layer.mean(from_high[:, None] + from_low[None])
        return sums.at[:, features].set(columns.sums(high, terms.sum(0), terms.sum(1)))

    return left._fold(put, jnp.zeros_like(weights, shape=left.columns.sums_shape))


def make_leftovers(columns: Columns, chosen: jax.Array) -> Leftovers:
    count, width, dtype = len(chosen), int(columns.layer.widths[0]), columns.bias.dtype
    size = max(1, _FEATURES_PER_BLOCK // width)
    # Blank columns fill the end. XLA would move a lone block's work out of the loop, and do it even
    # when the loop has no turns, so there are at least two.
    places = jnp.sort(jnp.where(chosen, jnp.arange(count), count))
    places = jnp.pad(places, (0, max(-count % size, 2 * size - count)), constant_values=count)
    blocks = (places[:, None] * width + jnp.arange(width)[None]).reshape(-1, size * width)
    num_blocks = (chosen.sum() + size - 1) // size
    return Leftovers(columns.padded(count + 1), blocks.astype(dtype), num_blocks.astype(dtype))
