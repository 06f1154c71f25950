"""What every kernel takes and gives, and how it chooses under `vmap`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import jax
from jax.custom_batching import custom_vmap, sequential_vmap

from jrbm.exact.enumeration.tiles import Tiling
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array


class Plan(Protocol):
    """A pytree of what all tiles of one sum share.

    One with middle bits has no `states` or `sibling`, so `method="states"` never makes one.
    """

    @property
    def tiling(self) -> Tiling: ...

    @property
    def dtype(self) -> Any: ...

    @property
    def is_heavy(self) -> bool:
        """Whether its loop repays the slower code generator."""

    def suits_host(self, extra_terms: float = 0) -> bool:
        """Whether NumPy can take it, and is done soon, with so much more work for each tile."""

    def log_z(self, tile: Array) -> Array:
        """The log of a tile's total weight."""

    def log_weights(self, tile: Array) -> Array:
        """A table of them, shaped `(high, low)`."""

    def sums(self, tile: Array, weights: Array) -> Any:
        """The gradient of `(weights * log_weights(tile)).sum()`, in any form that can be added."""

    def no_sums(self) -> Any:
        """Zeros in that form."""

    def gradient(self, sums: Any) -> list[Array]:
        """Those sums, as the model's leaves."""

    def states(self, tile: Array) -> tuple[Array, Array]:
        """A row for each low state, and for each high one. Their sum is the listed state."""

    def sibling(self, model: RBM) -> "Plan":
        """A plan for another model of this shape, with the same tiles."""

    def states_at(self, seeds: Array, tiles: Array, places: Array) -> Array:
        """The listed layer's states, for places in the tiles' flattened tables."""


@custom_vmap
def _all_models(usable: Array) -> Array:
    return usable


@_all_models.def_vmap
def _reduce_over_models(_: int, batched: list[bool], usable: Array) -> tuple[Array, bool]:
    return _all_models(usable.all(0) if batched[0] else usable), False


def for_every_model(usable: Array) -> Array:
    """The choice that suits all models, since a batched `cond` would run every branch."""
    return _all_models(usable) if xp.has_tracers(usable) else usable


def model_by_model(function: Callable[..., Any], *floats: Any) -> Any:
    """`function(*floats)`, in a loop under `vmap`, so that each model does only its own work."""
    return _in_turn(function, *floats) if xp.has_tracers(floats) else function(*floats)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_turn(function: Callable[..., Any], *floats: Any) -> Any:
    return sequential_vmap(function)(*floats)


@_in_turn.defjvp
def _in_turn_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    return _in_turn(partial(jax.jvp, function), primals, tangents)
