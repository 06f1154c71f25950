"""The direct kernel: the formula of `exact/direct.py`, applied to one tile at a time.

It takes any layers and any weights, and JAX can differentiate it any number of times.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jrbm.exact import direct
from jrbm.exact.enumeration.tiles import Limits, Tiling, columns_per_tile
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import suits_host


class DirectPlan(NamedTuple):
    """A `Plan` with no tables. It has no high columns, so each tile is a single row."""

    tiling: Tiling
    model: RBM

    @property
    def dtype(self) -> np.dtype:
        return self.model.weights.dtype

    @property
    def is_heavy(self) -> bool:
        return False

    def suits_host(self, extra_terms: float = 0) -> bool:
        if jax.tree.leaves(self.model.layer):
            # The gradient in a layer's own parameters comes from JAX.
            return False
        terms = self.tiling.states_per_tile * sum(self.model.weights.shape)
        return suits_host(terms + extra_terms, self.tiling.num_tiles)

    def log_z(self, tile: Array) -> Array:
        return direct.log_z(self.model, self._features(tile))

    def log_weights(self, tile: Array) -> Array:
        return direct.log_weight(self.model, self._features(tile))[None]

    def sums(self, tile: Array, weights: Array) -> list[Array]:
        return jax.tree.leaves(direct.gradient(self.model, self._features(tile), weights[0]))

    def zero_sums(self) -> list[Array]:
        return [np.zeros(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(self.model)]

    def gradient(self, sums: list[Array]) -> list[Array]:
        return sums

    def states(self, tile: Array) -> tuple[Array, Array]:
        return self.tiling.halves(tile, self.dtype)

    def with_same_tiles(self, model: RBM) -> "DirectPlan":
        return DirectPlan(self.tiling, model)

    def states_at(self, seeds: Array, tiles: Array, places: Array) -> Array:
        return self.tiling.states_at(tiles, places, self.dtype)

    def _features(self, tile: Array) -> Array:
        """Returns the features of a tile's states, shaped `(states, features)`."""
        low, high = self.states(tile)
        states = low + high if self.tiling.num_tiles > 1 else low
        return self.model.hidden_layer.features(states)


def make_plan(model: RBM, limits: Limits, num_devices: int) -> DirectPlan:
    """Returns the plan whose tiles are as large as the limits let it hold in memory."""
    sizes = tuple(int(size) for size in model.hidden_layer.layout.sizes)
    bits = min(limits.state_bits, limits.stored_bits - math.log2(max(model.weights.shape)))
    num_columns = columns_per_tile(sizes, bits, num_devices)
    return DirectPlan(Tiling(sizes, low=num_columns, high=0, limits=limits), model)
