"""Tiles of binary states in which each input is split in two: from the low bits, and from the rest.

Either half is computed once for many states. Each kind of unit has a part that joins the halves.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import dot
from jrbm._exact.kernels import binary, categorical, gaussian
from jrbm._exact.kernels.plan import Sides
from jrbm._exact.kernels.unfactored import Unfactored
from jrbm._exact.tiles import Limits, Tiling, columns_per_tile
from jrbm._layers import Binary, Categorical, Gaussian

# Below this the tables cost more than they save.
_LEAST_TILE_BITS = 9


class Part(Protocol):
    """The kernel of one group of columns. It may reorder and pad their features."""

    @property
    def fallback(self) -> Unfactored:
        """The same columns, for any weights."""

    @property
    def places(self) -> jax.Array:
        """Where each of the group's features now is."""

    def log_normalisers(self, high: jax.Array) -> jax.Array:
        """Σ normaliser(b + W·h) for each state of a tile, shaped `(high, low)`."""

    def weighted_means(self, high: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Sums of weight × mean(b + W·h), with a row for each low state, and for each high one."""


_PARTS: dict[type, Callable[..., Part]] = {
    Binary: binary.make_part,
    Categorical: categorical.make_part,
    Gaussian: gaussian.make_part,
}


class Split(NamedTuple):
    tiling: Tiling
    parts: list[Part]
    listed_bias: jax.Array
    listed_places: jax.Array  # where each of the caller's listed units now is
    summed_places: jax.Array  # where each summed feature is, among those of all groups

    def _states(self, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        dtype = self.listed_bias.dtype
        return self.tiling.low_states(dtype), self.tiling.high_states(tile, dtype)

    def log_z(self, tile: jax.Array) -> jax.Array:
        log_weights = self.log_weights(tile)
        top = log_weights.max()
        return top + jnp.log(jnp.exp(log_weights - top).sum(1).sum())

    def log_weights(self, tile: jax.Array) -> jax.Array:
        low, high = self._states(tile)
        low_bias, high_bias = jnp.split(self.listed_bias, [low.shape[1]])
        # Added last, so that under `vmap` models that differ only in c share the rest.
        own = dot(high, high_bias)[:, None] + dot(low, low_bias)[None]
        return sum(part.log_normalisers(high) for part in self.parts) + own

    def sums(self, tile: jax.Array, weights: jax.Array) -> Any:
        (low, high), sums = self._states(tile), []
        for part in self.parts:
            by_low, by_high = part.weighted_means(high, weights)
            sums.append(jnp.vstack([dot(low.T, by_low), dot(high.T, by_high), by_high.sum(0)]))
        return sums, jnp.concatenate([dot(weights.sum(0), low), dot(weights.sum(1), high)])

    def no_sums(self) -> Any:
        count, zeros = len(self.listed_bias), partial(jnp.zeros, dtype=self.listed_bias.dtype)
        return [zeros((count + 1, len(part.fallback.bias))) for part in self.parts], zeros(count)

    def gradient(self, sums: Any) -> tuple[jax.Array, ...]:
        groups = [each[:, part.places] for each, part in zip(sums[0], self.parts, strict=True)]
        table = jnp.hstack(groups)[:, self.summed_places]
        return table[self.listed_places].T, table[-1], sums[1][self.listed_places]

    def states_at(self, seeds: jax.Array, tiles: jax.Array, places: jax.Array) -> jax.Array:
        return self.tiling.states_at(tiles, places, self.listed_bias.dtype)[:, self.listed_places]


def make_plan(model: Sides, limits: Limits, num_devices: int) -> Split | None:
    """None if the tiles are too small to repay this kernel."""
    width, num_units = model.weights.shape
    sizes = (2,) * num_units
    bits = min(limits.state_bits, limits.term_bits - math.ceil(math.log2(width)))
    bits = columns_per_tile(sizes, bits, num_devices)
    if bits < _LEAST_TILE_BITS:
        return None
    low = min(limits.low_bits, (bits + 3) // 2)
    tiling = Tiling(sizes, low, bits - low, limits)

    # The weakest units become the low bits, which keeps the tables' entries small.
    order = jnp.argsort(jnp.square(model.weights).sum(0))
    weights, groups = model.weights[:, order], model.summed.groups()
    own, parts = model.listed_bias[order], []
    for group in groups:
        arrays = group.take(weights, 0), group.take(model.summed_bias, fill=-np.inf), own
        parts.append(_PARTS[type(group.layer)](group.layer, *arrays, tiling))
    summed_places = np.argsort(np.concatenate([group.features.ravel() for group in groups]))[:width]
    return Split(tiling, parts, own, binary.invert(order), jnp.asarray(summed_places))
