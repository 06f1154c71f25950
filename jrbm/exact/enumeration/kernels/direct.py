"""`method="direct"`: the formula as it is written, for any layers and any weights."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jrbm.exact.enumeration.kernels.plan import Sides
from jrbm.exact.enumeration.tiles import Limits, Tiling, columns_per_tile
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import suits_host
from jrbm.runtime.maths import add_bias, dot, logsumexp


def inputs(model: Sides, h: Array) -> Array:
    """b + W·h"""
    return add_bias(dot(h, model.weights.T), model.summed_bias)


def log_weight(model: Sides, h: Array) -> Array:
    """c·h + Σ normaliser(b + W·h), where a binary unit's normaliser is softplus."""
    return dot(h, model.listed_bias) + model.summed.normaliser(inputs(model, h)).sum(-1)


def log_z(model: Sides, states: Array) -> Array:
    """log Z, if `states` lists them all. A large layer is taken a tile at a time."""
    return logsumexp(log_weight(model, states))


class Direct(NamedTuple):
    tiling: Tiling
    model: Sides

    @property
    def dtype(self) -> Any:
        return self.model.weights.dtype

    def suits_host(self, extra_terms: float = 0) -> bool:
        size = math.prod(self.tiling.sizes[: self.tiling.low]) * sum(self.model.weights.shape)
        # The slopes in a layer's own leaves come from JAX.
        is_plain = not jax.tree.leaves(self.model.summed)
        return is_plain and suits_host(size + extra_terms, self.tiling.num_tiles)

    def states(self, tile: Array) -> Any:
        return self.tiling.halves(tile, self.dtype)

    def _states(self, tile: Array) -> Array:
        low, high = self.states(tile)
        return self.model.listed.features(low + high if self.tiling.num_tiles > 1 else low)

    def sibling(self, model: Sides) -> "Direct":
        return self._replace(model=model)

    def log_z(self, tile: Array) -> Array:
        return log_z(self.model, self._states(tile))

    def log_weights(self, tile: Array) -> Array:
        return log_weight(self.model, self._states(tile))[None]

    def sums(self, tile: Array, weights: Array) -> list[Array]:
        layer, states = self.model.summed, self._states(tile)
        own, weighted = inputs(self.model, states), weights.T * states
        means, slopes = layer.mean(own), []
        if jax.tree.leaves(layer):
            slopes = jax.grad(lambda layer: dot(weights[0], layer.normaliser(own).sum(1)))(layer)
        found = [dot(weighted.T, means).T, dot(weights[0], means), weighted.sum(0)]
        return found + jax.tree.leaves(slopes)

    def no_sums(self) -> list[Array]:
        return [np.zeros(x.shape, x.dtype) for x in jax.tree.leaves(self.model)]

    def gradient(self, sums: list[Array]) -> list[Array]:
        return sums

    def states_at(self, seeds: Array, tiles: Array, places: Array) -> Array:
        return self.tiling.states_at(tiles, places, self.dtype)


def make_plan(model: Sides, limits: Limits, num_devices: int) -> Direct:
    sizes = tuple(map(int, model.listed.layout.sizes))
    bits = min(limits.state_bits, limits.stored_bits - math.log2(max(model.weights.shape)))
    return Direct(Tiling(sizes, columns_per_tile(sizes, bits, num_devices), 0, limits), model)
