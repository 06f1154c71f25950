"""`method="direct"`: the formula as it is written, for any layers and any weights."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jrbm.exact import direct
from jrbm.exact.enumeration.tiles import Limits, Tiling, columns_per_tile
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import suits_host


class Direct(NamedTuple):
    tiling: Tiling
    model: RBM

    @property
    def dtype(self) -> Any:
        return self.model.weights.dtype

    @property
    def is_heavy(self) -> bool:
        return False

    def suits_host(self, extra_terms: float = 0) -> bool:
        size = math.prod(self.tiling.sizes[: self.tiling.low]) * sum(self.model.weights.shape)
        # The slopes in a layer's own leaves come from JAX.
        is_plain = not jax.tree.leaves(self.model.layer)
        return is_plain and suits_host(size + extra_terms, self.tiling.num_tiles)

    def states(self, tile: Array) -> Any:
        return self.tiling.halves(tile, self.dtype)

    def _states(self, tile: Array) -> Array:
        low, high = self.states(tile)
        return self.model.hidden_layer.features(low + high if self.tiling.num_tiles > 1 else low)

    def sibling(self, model: RBM) -> "Direct":
        return self._replace(model=model)

    def log_z(self, tile: Array) -> Array:
        return direct.log_z(self.model, self._states(tile))

    def log_weights(self, tile: Array) -> Array:
        return direct.log_weight(self.model, self._states(tile))[None]

    def sums(self, tile: Array, weights: Array) -> list[Array]:
        return jax.tree.leaves(direct.gradient(self.model, self._states(tile), weights[0]))

    def no_sums(self) -> list[Array]:
        return [np.zeros(x.shape, x.dtype) for x in jax.tree.leaves(self.model)]

    def gradient(self, sums: list[Array]) -> list[Array]:
        return sums

    def states_at(self, seeds: Array, tiles: Array, places: Array) -> Array:
        return self.tiling.states_at(tiles, places, self.dtype)


def make_plan(model: RBM, limits: Limits, num_devices: int) -> Direct:
    sizes = tuple(map(int, model.hidden_layer.layout.sizes))
    bits = min(limits.state_bits, limits.stored_bits - math.log2(max(model.weights.shape)))
    return Direct(Tiling(sizes, columns_per_tile(sizes, bits, num_devices), 0, limits), model)
