"""What the loop over tiles asks of a kernel. `choice.py` chooses which one a model gets."""

from typing import Any, Protocol

import numpy as np

from jrbm.exact.enumeration.tiles import Tiling
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array


class Plan(Protocol):
    """A kernel that is ready for one model: a pytree of the tables that all its tiles share.

    A `tile` is a tile's number, and `tiles.py` says which states it holds. The weight of a listed
    state is its unnormalised probability, with the other layer summed out.

    The quadratic kernel sums several states into each entry of a tile, so it has no `states` and no
    `with_same_tiles`. A caller that needs those asks for `method="states"`, which never gives that
    kernel.
    """

    @property
    def tiling(self) -> Tiling:
        """How the states are cut into tiles."""

    @property
    def dtype(self) -> np.dtype:
        """The working dtype."""

    @property
    def is_heavy(self) -> bool:
        """Whether its loop repays XLA's slower code generator."""

    def suits_host(self, extra_terms: float = 0) -> bool:
        """Whether NumPy can run it, and is soon done, with so much more work for each tile."""

    def log_z(self, tile: Array) -> Array:
        """Returns the log of a tile's total weight."""

    def log_weights(self, tile: Array) -> Array:
        """Returns the log weight of each entry of a tile, shaped `(high, low)`."""

    def sums(self, tile: Array, weights: Array) -> Any:
        """Returns the gradient of `(weights * log_weights(tile)).sum()`, in the plan's own form.

        That is a pytree, which can be scaled and added leaf by leaf. No weight may exceed 1.
        """

    def zero_sums(self) -> Any:
        """Returns zeros in the form of `sums`."""

    def gradient(self, sums: Any) -> list[Array]:
        """Turns `sums` into one array for each leaf of the model."""

    def states(self, tile: Array) -> tuple[Array, Array]:
        """Returns `(low, high)`, such that entry `[i, j]` of a tile is `high[i] + low[j]`."""

    def with_same_tiles(self, model: RBM) -> "Plan":
        """Returns a plan for another model of this shape, whose tiles hold the same states."""

    def states_at(self, seeds: Array, tiles: Array, places: Array) -> Array:
        """Returns a listed state for each tile's number and place in that tile's flattened table.

        Where an entry holds several states, one is drawn with the seed.
        """
