"""Tiles of binary states in which each input is split in two: from the low bits, and from the rest.

Either half is computed once for many states. Each kind of unit has a part that joins the halves.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import dot, jit_light
from jrbm._exact.kernels import binary, categorical, gaussian
from jrbm._exact.kernels.columns import Columns
from jrbm._exact.kernels.leftovers import Leftovers, make_leftovers
from jrbm._exact.kernels.plan import Sides
from jrbm._exact.tiles import Limits, Tiling, columns_per_tile
from jrbm._layers import Binary, Categorical, Gaussian

# Below this the tables cost more than they save.
_LEAST_TILE_BITS = 9


class Part(Protocol):
    """The kernel of one group of columns."""

    @property
    def columns(self) -> Columns:
        """The group as the kernel has it: perhaps reordered and padded."""

    @property
    def places(self) -> jax.Array:
        """Where each of the group's features now is."""

    @property
    def left_out(self) -> jax.Array | None:
        """Which of the group's columns are out of the kernel's range, and so were blanked."""

    def log_normalisers(self, high: jax.Array) -> jax.Array:
        """Σ normaliser(b + W·h) for each state of a tile, shaped `(high, low)`."""

    @staticmethod
    def at_any_scale(columns: Columns, high: jax.Array) -> jax.Array:
        """The same for a few columns that were left out."""

    def weighted_means(self, high: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Sums of weight × mean(b + W·h), with a row for each low state, and for each high one."""


_PARTS: dict[type, Callable[..., Any]] = {
    Binary: binary.make_part,
    Categorical: categorical.make_part,
    Gaussian: gaussian.make_part,
}


class _Group(NamedTuple):
    part: Part
    leftovers: Leftovers | None

    def log_normalisers(self, high: jax.Array) -> jax.Array:
        total = self.part.log_normalisers(high)
        if self.leftovers is None:
            return total
        return self.leftovers.add_normalisers(self.part.at_any_scale, high, total)

    def sums(self, high: jax.Array, weights: jax.Array) -> jax.Array:
        part = self.part
        sums = part.columns.sums(high, *part.weighted_means(high, weights))[:, part.places]
        if self.leftovers is None or part.left_out is None:
            return sums
        left_out = jnp.repeat(part.left_out, len(part.places) // len(part.left_out))
        return jnp.where(
            left_out[None], self.leftovers.sums(high, weights)[:, : len(left_out)], sums
        )


class Split(NamedTuple):
    tiling: Tiling
    groups: list[_Group]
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
        return sum((group.log_normalisers(high) for group in self.groups), start=0) + own

    def sums(self, tile: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        low, high = self._states(tile)
        summed = jnp.hstack([group.sums(high, weights) for group in self.groups])
        return summed, jnp.concatenate([dot(weights.sum(0), low), dot(weights.sum(1), high)])

    def no_sums(self) -> tuple[jax.Array, ...]:
        count, width = len(self.listed_bias), sum(len(x.part.places) for x in self.groups)
        return tuple(jnp.zeros(x, self.listed_bias.dtype) for x in [(count + 1, width), count])

    def gradient(self, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        table = sums[0][:, self.summed_places]
        return table[self.listed_places].T, table[-1], sums[1][self.listed_places]

    def states(self, tile: jax.Array) -> Any:
        return [x[:, self.listed_places] for x in self.tiling.halves(tile, self.listed_bias.dtype)]

    def sibling(self, model: Sides) -> "Split":
        return _ordered_plan(model, self.tiling, binary.invert(self.listed_places))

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
    return _ordered_plan(model, tiling, jnp.argsort(jnp.square(model.weights).sum(0)))


@jit_light
def _ordered_plan(model: Sides, tiling: Tiling, order: jax.Array) -> Split:
    weights, own, groups = model.weights[:, order], model.listed_bias[order], []
    for each in model.summed.groups():
        arrays = each.take(weights, 0), each.take(model.summed_bias, fill=-np.inf)
        columns = Columns(each.layer, *arrays, tiling)
        part = _PARTS[type(each.layer)](columns, own)
        groups.append(
            _Group(part, None if part.left_out is None else make_leftovers(columns, part.left_out))
        )
    features = np.concatenate([each.features.ravel() for each in model.summed.groups()])
    return Split(
        tiling, groups, own, binary.invert(order), jnp.asarray(np.argsort(features)[: len(weights)])
    )
