"""How the states of a layer are numbered and cut into tiles.

A state's columns are, in order, its low ones, its high ones and those of its tile's number. Each
part is decoded apart, because a whole state number would overflow int32.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array

MAX_UNITS = 50
_MAX_TILE_NUMBER_BITS = 30
# Keeps three devices, or five, evenly busy.
_LEAST_TILES_PER_DEVICE = 4
# A tile with fewer states spends its time on the loop around it.
_LEAST_STATE_BITS = 8


class Limits(NamedTuple):
    """The shape of tile that suits a platform."""

    state_bits: int  # log2 of the states in a tile
    low_bits: int  # more would save little, and narrow the weights that the fast kernels take
    term_bits: int  # log2 of states × summed-out features in a tile
    lanes: int  # the length of a kernel's innermost axis
    product_bits: int  # log2 of a side of the Gaussian kernel's matrix products

    @property
    def stored_bits(self) -> int:
        """log2 of the terms that are held in memory at once, by a kernel that cannot fuse them."""
        return 17 + int(math.log2(self.lanes))


CPU = Limits(state_bits=18, low_bits=10, term_bits=28, lanes=8, product_bits=11)
ACCELERATOR = Limits(state_bits=21, low_bits=10, term_bits=31, lanes=128, product_bits=13)
_CHOICES: dict[str, Sequence[int]] = {
    "state_bits": range(9, 27),
    "low_bits": range(3, 14),
    "term_bits": range(16, 41),
    "product_bits": range(3, 15),
    "lanes": [2**bits for bits in range(2, 11)],
}


def own_limits() -> tuple[tuple[str, int], ...]:
    """The user's own, which replace the platform's: `JRBM_TILES=state_bits=20,lanes=16`."""
    text = os.environ.get("JRBM_TILES", "")
    pairs = [
        [word.strip() for word in part.split("=", 1)] for part in text.split(",") if part.strip()
    ]
    for name, *value in pairs:
        if "".join(value) not in map(str, _CHOICES.get(name, ())):
            listed = ", ".join(f"{n} from {x[0]} to {x[-1]}" for n, x in _CHOICES.items())
            raise ValueError(
                f"JRBM_TILES is {text!r}, but must list name=number, with commas between. The "
                f"names are {listed}, in powers of 2."
            )
    return tuple((name, int(value)) for name, value in pairs)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tiling:
    """A tile pairs each state of `low` columns with each state of the next `high` ones."""

    sizes: tuple[int, ...]  # the number of states of each column
    low: int
    high: int
    limits: Limits
    middle: int = 0  # further binary units, which the kernel sums within each entry of a tile

    @property
    def num_tiles(self) -> int:
        return math.prod(self.sizes[self.low + self.high :])

    @property
    def states_per_tile(self) -> int:
        return math.prod(self.sizes[: self.low + self.high])

    @property
    def num_bits(self) -> float:
        return math.log2(math.prod(self.sizes)) + self.middle

    def low_states(self, dtype: Any) -> Array:
        return all_states(self.sizes[: self.low], dtype)

    def high_states(self, tile: Array, dtype: Any) -> Array:
        """One tile's settings of all the other columns, with one row for each high state."""
        high = all_states(self.sizes[self.low :][: self.high], dtype)
        number = digits(xp.reshape(tile, 1), self.sizes[self.low + self.high :]).astype(dtype)
        return xp.concatenate([high, xp.broadcast_to(number, (len(high), number.shape[1]))], axis=1)

    def halves(self, tile: Array, dtype: DTypeLike) -> tuple[Array, ...]:
        """The low states and the high ones, each with 0 in the other's columns."""
        low, high = self.low_states(dtype), self.high_states(tile, dtype)
        return xp.pad(low, ((0, 0), (0, high.shape[1]))), xp.pad(high, ((0, 0), (self.low, 0)))

    def states_at(self, tiles: Array, places: Array, dtype: DTypeLike) -> Array:
        """The state at each place in the flattened `(high, low)` table of its tile."""
        cut = self.low + self.high
        parts = digits(places, self.sizes[:cut]), digits(tiles, self.sizes[cut:])
        return xp.concatenate(parts, axis=1).astype(dtype)


def digits(numbers: Array, sizes: tuple[int, ...]) -> Array:
    """The digits of each number in a vector, least significant first, each in its own base."""
    strides, bases = (np.array([x], np.int32) for x in (np.cumprod((1, *sizes))[:-1], sizes))
    numbers = numbers.astype(np.int32)[:, None]
    if xp.is_host(numbers):
        return numbers // strides % bases
    return jax.lax.rem(jax.lax.div(numbers, strides), bases)


@functools.lru_cache(maxsize=32)
def all_states(sizes: tuple[int, ...], dtype: Any) -> np.ndarray:
    """The `digits` of every number."""
    table = np.indices(sizes[::-1], dtype).reshape(len(sizes), math.prod(sizes))
    return np.ascontiguousarray(table[::-1].T)


def columns_per_tile(sizes: tuple[int, ...], bits: float, num_devices: int) -> int:
    """How many of the first columns make about `2**bits` states, and leave enough tiles."""
    ends = np.cumsum(np.log2((1, *sizes)))
    spare = 0 if num_devices == 1 else math.log2(_LEAST_TILES_PER_DEVICE * num_devices)
    fitting = (ends <= min(max(bits, _LEAST_STATE_BITS), ends[-1] - spare)).sum() - 1
    return int(max(fitting, (ends < ends[-1] - _MAX_TILE_NUMBER_BITS).sum()))
