"""What every kernel takes and gives."""

from typing import Any, NamedTuple, Protocol

import jax

from jrbm._exact.tiles import Tiling
from jrbm._layers import Layer


class Sides(NamedTuple):
    """A model as a sum sees it: one layer's states are listed, and the other is summed out.

    Here the listed layer is called `h`, whichever it is. The layers have no leaves.
    """

    weights: jax.Array  # (summed features, listed features)
    summed_bias: jax.Array
    listed_bias: jax.Array
    summed: Layer
    listed: Layer


class Plan(Protocol):
    """A pytree of what all tiles of one sum share.

    One with middle bits has no `states` or `sibling`, so `method="states"` never makes one.
    """

    @property
    def tiling(self) -> Tiling: ...

    def log_z(self, tile: jax.Array) -> jax.Array:
        """The log of a tile's total weight."""

    def log_weights(self, tile: jax.Array) -> jax.Array:
        """A table of them, shaped `(high, low)`."""

    def sums(self, tile: jax.Array, weights: jax.Array) -> Any:
        """The gradient of `(weights * log_weights(tile)).sum()`, in any form that can be added."""

    def no_sums(self) -> Any:
        """Zeros in that form."""

    def gradient(self, sums: Any) -> tuple[jax.Array, ...]:
        """Those sums, in the order and the shapes of the model's three arrays."""

    def states(self, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A row for each low state, and for each high one. Their sum is the listed state."""

    def sibling(self, model: Sides) -> "Plan":
        """A plan for another model of this shape, with the same tiles."""

    def states_at(self, seeds: jax.Array, tiles: jax.Array, places: jax.Array) -> jax.Array:
        """The listed layer's states, for places in the tiles' flattened tables."""
