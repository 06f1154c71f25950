"""`method="direct"`: the formula as it is written, for any layers and any weights."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrbm._base import dot
from jrbm._exact.kernels.plan import Sides
from jrbm._exact.tiles import Limits, Tiling, columns_per_tile


def inputs(model: Sides, h: jax.Array) -> jax.Array:
    """b + W·h"""
    return model.summed_bias + dot(h, model.weights.T)


def log_weight(model: Sides, h: jax.Array) -> jax.Array:
    """c·h + Σ normaliser(b + W·h), where a binary unit's normaliser is softplus."""
    return dot(h, model.listed_bias) + model.summed.normaliser(inputs(model, h)).sum()


def log_z(model: Sides, states: jax.Array) -> jax.Array:
    """log Z, if `states` lists them all. A large layer is taken a tile at a time."""
    return jax.nn.logsumexp(jax.vmap(partial(log_weight, model))(states))


class Direct(NamedTuple):
    tiling: Tiling
    model: Sides

    def states(self, tile: jax.Array) -> Any:
        return self.tiling.halves(tile, self.model.weights.dtype)

    def _states(self, tile: jax.Array) -> jax.Array:
        return self.model.listed.features(jnp.add(*self.states(tile)))

    def sibling(self, model: Sides) -> "Direct":
        return self._replace(model=model)

    def log_z(self, tile: jax.Array) -> jax.Array:
        return log_z(self.model, self._states(tile))

    def log_weights(self, tile: jax.Array) -> jax.Array:
        return jax.vmap(partial(log_weight, self.model))(self._states(tile))[None]

    def sums(self, tile: jax.Array, weights: jax.Array) -> tuple[jax.Array, ...]:
        model, states = self.model, self._states(tile)
        means = model.summed.mean(jax.vmap(partial(inputs, model))(states))
        weighted = weights.T * states
        return dot(weighted.T, means).T, dot(weights[0], means), weighted.sum(0)

    def no_sums(self) -> tuple[jax.Array, ...]:
        return tuple(jnp.zeros(x.shape, x.dtype) for x in self.model[:3])

    def gradient(self, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return sums

    def states_at(self, seeds: jax.Array, tiles: jax.Array, places: jax.Array) -> jax.Array:
        return self.tiling.states_at(tiles, places, self.model.weights.dtype)


def make_plan(model: Sides, limits: Limits, num_devices: int) -> Direct:
    sizes = tuple(map(int, model.listed.sizes))
    bits = min(limits.state_bits, limits.stored_bits - math.log2(max(model.weights.shape)))
    return Direct(Tiling(sizes, columns_per_tile(sizes, bits, num_devices), 0, limits), model)
