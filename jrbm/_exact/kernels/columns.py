"""Columns of one kind, and the two halves of their inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jrbm._base import dot
from jrbm._exact.tiles import Tiling
from jrbm._layers import Layer


class Columns(NamedTuple):
    layer: Layer  # with no leaves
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

    def blanked(self, chosen: jax.Array) -> "Columns":
        """These columns, of which the chosen ones add nothing."""
        chosen, blank = (
            self.layer.spread(chosen),
            jnp.asarray(self.layer.blank_bias(), self.bias.dtype),
        )
        weights = jnp.where(chosen[:, None], 0, self.weights)
        return self._replace(weights=weights, bias=jnp.where(chosen, blank, self.bias))

    def padded(self, num_columns: int) -> "Columns":
        """These columns, and blank ones after them."""
        layer = self.layer.resized(num_columns)
        blank = jnp.asarray(layer.blank_bias()[len(self.bias) :], self.bias.dtype)
        weights = jnp.pad(self.weights, ((0, len(blank)), (0, 0)))
        return Columns(layer, weights, jnp.concatenate([self.bias, blank]), self.tiling)

    def taken(self, features: jax.Array) -> "Columns":
        """The columns with those features."""
        layer = self.layer.resized(len(features) // int(self.layer.widths[0]))
        return Columns(layer, self.weights[features], self.bias[features], self.tiling)

    @property
    def sums_shape(self) -> tuple[int, int]:
        return self.weights.shape[1] + 1, len(self.bias)

    def sums(self, high: jax.Array, by_low: jax.Array, by_high: jax.Array) -> jax.Array:
        """From sums of weight × mean for each low state and each high one, the gradient's rows.

        There is one for each listed unit's weights, and a last one for the bias.
        """
        low = self.tiling.low_states(high.dtype)
        return jnp.vstack([dot(low.T, by_low), dot(high.T, by_high), by_high.sum(0)])
