"""Tiles of binary states in which each input is split in two: from the low bits, and from the rest.

Either half is computed once for many states. Each kind of unit has a part that joins the halves.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from jrbm.exact.enumeration.kernels import binary, categorical, gaussian
from jrbm.exact.enumeration.kernels.columns import Columns
from jrbm.exact.enumeration.tiles import Limits, Tiling, columns_per_tile
from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary, Categorical
from jrbm.layers.gaussian import Gaussian
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot

# Below this the tables cost more than they save.
_LEAST_TILE_BITS = 9


class Part(Protocol):
    """The kernel of some columns of one kind."""

    @property
    def places(self) -> Array:
        """Which of the summed features each of its own is. Padding lies past the end."""

    def log_normalisers(self, high: Array, total: Array) -> Array:
        """`total`, plus Σ normaliser(b + W·h) for each state of a tile, shaped `(high, low)`."""

    def sums(self, high: Array, weights: Array) -> Array:
        """As `Columns.sums`."""


# Each gives the parts for a group of columns.
_MAKERS: dict[type, Callable[[Columns, Array], list[Any]]] = {
    Binary: binary.make_parts,
    Categorical: categorical.make_parts,
    Gaussian: gaussian.make_parts,
}


class Split(NamedTuple):
    tiling: Tiling
    summed: Layer
    parts: list[Part]
    listed_bias: Array
    listed_places: Array  # where each of the caller's listed units now is

    @property
    def dtype(self) -> Any:
        return self.listed_bias.dtype

    @property
    def is_heavy(self) -> bool:
        return not self.summed.layout.is_binary

    def suits_host(self, extra_terms: float = 0) -> bool:
        return False

    def _states(self, tile: Array) -> tuple[Array, Array]:
        return self.tiling.low_states(self.dtype), self.tiling.high_states(tile, self.dtype)

    def log_z(self, tile: Array) -> Array:
        log_weights = self.log_weights(tile)
        top = log_weights.max()
        return top + xp.log(xp.exp(log_weights - top).sum(1).sum())

    def log_weights(self, tile: Array) -> Array:
        (low, high), cut = self._states(tile), self.tiling.low
        total = xp.zeros_like(high, shape=(len(high), len(low)))
        for part in self.parts:
            total = part.log_normalisers(high, total)
        # Added last, so that under `vmap` models that differ only in c share the rest.
        own = dot(high, self.listed_bias[cut:]), dot(low, self.listed_bias[:cut])
        return total + (own[0][:, None] + own[1][None])

    def sums(self, tile: Array, weights: Array) -> tuple[list[Array], Array]:
        low, high = self._states(tile)
        listed = xp.concatenate([dot(weights.sum(0), low), dot(weights.sum(1), high)])
        return [part.sums(high, weights) for part in self.parts], listed

    def no_sums(self) -> tuple[list[Array], Array]:
        count = len(self.listed_bias)
        summed = [np.zeros((count + 1, len(part.places)), self.dtype) for part in self.parts]
        return summed, np.zeros(count, self.dtype)

    def gradient(self, sums: tuple[list[Array], Array]) -> list[Array]:
        rows, end = xp.hstack(sums[0]).T, self.summed.num_features
        places = xp.concatenate([part.places for part in self.parts])
        table = xp.put(xp.zeros_like(rows, shape=(end + 1, rows.shape[1])), places, rows)[:end]
        return [table[:, self.listed_places], table[:, -1], sums[1][self.listed_places]]

    def states(self, tile: Array) -> Any:
        return [xp.take(x, self.listed_places, 1) for x in self.tiling.halves(tile, self.dtype)]

    def sibling(self, model: RBM) -> "Split":
        return _ordered_plan(model, self.tiling, xp.argsort(self.listed_places))

    def states_at(self, seeds: Array, tiles: Array, places: Array) -> Array:
        return self.tiling.states_at(tiles, places, self.dtype)[:, self.listed_places]


def make_plan(model: RBM, limits: Limits, num_devices: int) -> Split | None:
    """None if a kind of unit has no part, or if the tiles are too small to repay this kernel."""
    width, num_units = model.weights.shape
    sizes = (2,) * num_units
    bits = min(limits.state_bits, limits.term_bits - math.ceil(math.log2(width)))
    bits = columns_per_tile(sizes, bits, num_devices)
    if bits < _LEAST_TILE_BITS or any(run.kind not in _MAKERS for run in model.layer.segments):
        return None
    low = min(limits.low_bits, (bits + 3) // 2)
    # The weakest units become the low bits, which keeps the tables' entries small.
    order = xp.argsort(xp.square(model.weights).sum(0), stable=True)
    return _ordered_plan(model, Tiling(sizes, low, bits - low, limits), order)


@host_or_jit
def _ordered_plan(model: RBM, tiling: Tiling, order: Array) -> Split:
    weights, own = (
        xp.take(model.weights, order, 1, mode="clip"),
        xp.rows_at(model.hidden_bias, order),
    )
    parts, end = [], len(weights)
    for group in model.layer.groups():
        arrays = group.take(weights, 0), group.take(model.visible_bias, fill=-np.inf)
        features = group.features.ravel().astype(np.int32)
        for part in _MAKERS[type(group.layer)](Columns(group.layer, *arrays, tiling), own):
            parts.append(part._replace(places=xp.rows_at(features, part.places, end)))
    return Split(tiling, model.layer, parts, own, xp.argsort(order).astype(np.int32))
