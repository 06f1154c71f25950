"""The part that any kind of unit falls back on: one normaliser for each state and column."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._base import dot
from jrbm._exact.tiles import Tiling
from jrbm._layers import Layer


class Unfactored(NamedTuple):
    layer: Layer
    weights: jax.Array
    bias: jax.Array
    tiling: Tiling

    def from_low(self) -> jax.Array:
        """The low bits' part of b + W·h, with a row for each low state."""
        return dot(self.tiling.low_states(self.bias.dtype), self.weights[:, : self.tiling.low].T)

    def from_high(self, high: jax.Array) -> jax.Array:
        """The rest, with a row for each high state."""
        return self.bias[None] + dot(high, self.weights[:, self.tiling.low :].T)

    def halves(self, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.from_low(), self.from_high(high)

    def _batch_size(self, high: jax.Array) -> int:
        fitting = max(1, 2 ** (self.tiling.limits.stored_bits - self.tiling.low) // len(self.bias))
        return min(len(high), 1 << (int(fitting).bit_length() - 1))

    def log_normalisers(self, high: jax.Array) -> jax.Array:
        from_low, from_high = self.halves(high)

        def row(high_part: jax.Array) -> jax.Array:
            return self.layer.normaliser(high_part[None] + from_low).sum(1)

        return lax.map(row, from_high, batch_size=self._batch_size(high))

    def weighted_means(self, high: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        from_low, from_high = self.halves(high)

        def add_rows(by_low: jax.Array, rows: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
            high_parts, row_weights = rows
            means = self.layer.mean(high_parts[:, None] + from_low[None])
            by_high = dot(row_weights[:, None], means)[:, 0]
            return by_low + (row_weights[:, :, None] * means).sum(0), by_high

        batches = [x.reshape(-1, self._batch_size(high), x.shape[1]) for x in (from_high, weights)]
        by_low, by_high = lax.scan(add_rows, jnp.zeros_like(weights, shape=from_low.shape), batches)
        return by_low, by_high.reshape(from_high.shape)
