"""How the states of the listed layer are numbered, and cut into tiles.

The listed columns fall, in order, into three ranges:

| Columns | Within a tile they take |
|---|---|
| low | all their states, one for each column of the tile |
| high | all their states, one for each row of the tile |
| the rest | one state, whose digits spell the tile's number |

So a tile is a table shaped `(high, low)`. A tile's number and a place in it are decoded apart,
because the number of a whole state would overflow int32.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array

# log2 of the most states that any sum may have.
MAX_UNITS = 50
# A tile's number must fit in an int32.
_MOST_TILE_NUMBER_BITS = 30
# With so many tiles each, three devices, or five, are evenly busy.
_LEAST_TILES_PER_DEVICE = 4
# A tile with fewer states spends its time on the loop around it.
_LEAST_STATE_BITS = 8


class Limits(NamedTuple):
    """The shape of tile, and the form of kernel, that suit a platform.

    Attributes:
        state_bits: log2 of the most states in a tile.
        low_bits: The most low columns. More would save little, and would narrow the range of
            weights that the fast kernels take.
        term_bits: log2 of the most states × summed-out features in a tile.
        stored_bits: The same for the direct kernel, which holds all those terms in memory.
        lanes: The length of the innermost axis of a CPU's hot loops.
        product_bits: log2 of a side of the quadratic kernel's matrix products.
        fused: 1 for the short forms that an accelerator's compiler fuses, or 0 for a CPU's loops.
    """

    state_bits: int
    low_bits: int
    term_bits: int
    stored_bits: int
    lanes: int
    product_bits: int
    fused: int


CPU = Limits(
    state_bits=18, low_bits=10, term_bits=28, stored_bits=20, lanes=8, product_bits=11, fused=0
)
ACCELERATOR = Limits(
    state_bits=21, low_bits=10, term_bits=31, stored_bits=24, lanes=128, product_bits=13, fused=1
)
_ALLOWED_LIMITS: dict[str, Sequence[int]] = {
    "state_bits": range(9, 27),
    "low_bits": range(3, 14),
    "term_bits": range(16, 41),
    "stored_bits": range(12, 31),
    "product_bits": range(3, 15),
    "fused": range(2),
    "lanes": [2**bits for bits in range(2, 11)],
}


def user_limits() -> tuple[tuple[str, int], ...]:
    """Returns the names and values that a user has set, as in `JRBM_TILES=low_bits=8,lanes=16`."""
    text = os.environ.get("JRBM_TILES", "")
    limits = []
    for setting in text.split(","):
        if not setting.strip():
            continue
        name, _, value = (word.strip() for word in setting.partition("="))
        if value not in map(str, _ALLOWED_LIMITS.get(name, ())):
            ranges = [f"{key} from {x[0]} to {x[-1]}" for key, x in _ALLOWED_LIMITS.items()]
            raise ValueError(
                f"JRBM_TILES is {text!r}, but must list name=number, with commas between. The "
                f"names are {', '.join(ranges)}, in powers of 2."
            )
        limits.append((name, int(value)))
    return tuple(limits)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tiling:
    """How one sum is cut into tiles.

    Attributes:
        sizes: The number of states of each listed column.
        low: The number of low columns.
        high: The number of high columns.
        limits: Those that it was made for.
        middle: The number of further binary units, which are not in `sizes`. The quadratic kernel
            sums over them within each entry of a tile.
    """

    sizes: tuple[int, ...]
    low: int
    high: int
    limits: Limits
    middle: int = 0

    @property
    def _tile_sizes(self) -> tuple[int, ...]:
        """The sizes of the low columns and the high ones, which vary within a tile."""
        return self.sizes[: self.low + self.high]

    @property
    def _number_sizes(self) -> tuple[int, ...]:
        """The sizes of the columns that spell a tile's number."""
        return self.sizes[self.low + self.high :]

    @property
    def num_tiles(self) -> int:
        return math.prod(self._number_sizes)

    @property
    def states_per_tile(self) -> int:
        return math.prod(self._tile_sizes)

    @property
    def num_bits(self) -> float:
        """log2 of the number of states in the whole sum."""
        return math.log2(math.prod(self.sizes)) + self.middle

    def low_states(self, dtype: np.dtype) -> np.ndarray:
        """Returns every state of the low columns, shaped `(low states, low columns)`."""
        return all_states(self.sizes[: self.low], dtype)

    def high_states(self, tile: Array, dtype: np.dtype) -> Array:
        """Returns one tile's states of all the other columns, shaped `(high states, columns)`."""
        high = all_states(self._tile_sizes[self.low :], dtype)
        number = _digits(xp.reshape(tile, 1), self._number_sizes).astype(dtype)
        number = xp.broadcast_to(number, (len(high), number.shape[1]))
        return xp.concatenate([high, number], axis=1)

    def halves(self, tile: Array, dtype: np.dtype) -> tuple[Array, Array]:
        """Returns the low states and the high ones, each with 0 in the other's columns."""
        low = self.low_states(dtype)
        high = self.high_states(tile, dtype)
        return xp.pad(low, ((0, 0), (0, high.shape[1]))), xp.pad(high, ((0, 0), (self.low, 0)))

    def states_at(self, tiles: Array, places: Array, dtype: np.dtype) -> Array:
        """Returns a state for each tile's number and place in that tile's flattened table."""
        within_tile = _digits(places, self._tile_sizes)
        number = _digits(tiles, self._number_sizes)
        return xp.concatenate([within_tile, number], axis=1).astype(dtype)


def _digits(numbers: Array, bases: tuple[int, ...]) -> Array:
    """Returns a row of digits for each number, least significant first, each in its own base."""
    strides = np.cumprod((1, *bases))[None, :-1].astype(np.int32)
    moduli = np.array([bases], np.int32)
    numbers = numbers.astype(np.int32)[:, None]
    if xp.is_host(numbers):
        return numbers // strides % moduli
    # JAX's own operators would add code for negative numbers.
    return lax.rem(lax.div(numbers, strides), moduli)


@functools.lru_cache(maxsize=32)
def all_states(sizes: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns a row for each state of columns with those sizes. The first column varies fastest."""
    table = np.indices(sizes[::-1], dtype).reshape(len(sizes), math.prod(sizes))
    return np.ascontiguousarray(table[::-1].T)


def columns_per_tile(sizes: tuple[int, ...], bits: float, num_devices: int) -> int:
    """Returns how many of the first columns vary within a tile of at most about `2**bits` states.

    A tile is smaller if the devices would have too few, and larger if there would be too many.
    """
    # Entry k is log2 of the states of the first k columns.
    bits_of_first = np.cumsum(np.log2((1, *sizes)))
    all_bits = bits_of_first[-1]
    most_bits = max(bits, _LEAST_STATE_BITS)
    if num_devices > 1:
        most_bits = min(most_bits, all_bits - math.log2(_LEAST_TILES_PER_DEVICE * num_devices))
    most_columns = (bits_of_first <= most_bits).sum() - 1
    least_columns = (bits_of_first < all_bits - _MOST_TILE_NUMBER_BITS).sum()
    return int(max(most_columns, least_columns))
