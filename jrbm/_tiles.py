"""How the states of a layer are numbered and cut into tiles, and how tiles are summed.

A state's units are, in order, its low bits, its high bits and the bits of its tile's number. Each
part is decoded apart, because a whole state number would overflow int32.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

MAX_UNITS = 50
_MAX_TILE_NUMBER_BITS = 30


class _Limits(NamedTuple):
    state_bits: int  # log2 of the states in a tile
    term_bits: int  # log2 of states × summed-out units in a tile
    lanes: int  # the length of a kernel's innermost axis


_CPU = _Limits(state_bits=17, term_bits=27, lanes=8)
_ACCELERATOR = _Limits(state_bits=21, term_bits=31, lanes=128)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tiling:
    """A tile pairs each of `2**high_bits` high states with each of `2**low_bits` low states."""

    num_units: int
    low_bits: int
    high_bits: int
    lanes: int

    @property
    def number_bits(self) -> int:
        return self.num_units - self.low_bits - self.high_bits

    @property
    def num_tiles(self) -> int:
        return 2**self.number_bits

    def low_states(self, dtype: DTypeLike) -> jax.Array:
        """Every setting of the low units, shaped `(2**low_bits, low_bits)`."""
        return jnp.asarray(all_states(self.low_bits), dtype)

    def high_states(self, tile: jax.Array, dtype: DTypeLike) -> jax.Array:
        """One tile's settings of all the other units, with one row for each high state."""
        high = jnp.asarray(all_states(self.high_bits), dtype)
        number = to_bits(jnp.full(len(high), tile), self.number_bits, dtype)
        return jnp.concatenate([high, number], axis=1)


def all_states(count: int) -> np.ndarray:
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(np.float32)


def to_bits(numbers: jax.Array, count: int, dtype: DTypeLike) -> jax.Array:
    """The `count` lowest bits of each number in a vector, least significant first."""
    return ((numbers[:, None] >> jnp.arange(count)[None]) & 1).astype(dtype)


def choose_tiling(shape: tuple[int, ...], on_cpu: bool, num_devices: int = 1) -> Tiling:
    """Tiles for the hidden layer of a `(V, H)` model, of a size that is bounded in both."""
    width, num_units = shape
    limits = _CPU if on_cpu else _ACCELERATOR
    bits = min(limits.state_bits, max(8, limits.term_bits - math.ceil(math.log2(width))))
    # Four tiles for each device keep three devices, or five, evenly busy.
    spare_bits = 0 if num_devices == 1 else math.ceil(math.log2(4 * num_devices))
    bits = max(min(bits, num_units - spare_bits), num_units - _MAX_TILE_NUMBER_BITS, 0)
    # More low bits would save little, and narrow the weights that the factored kernel takes.
    low_bits = min(10, (bits + 3) // 2, bits)
    return Tiling(num_units, low_bits, bits - low_bits, limits.lanes)


class Tally(NamedTuple):
    """Weighted sums over states. Each is `exp(scale) * (sums + errors)`.

    `errors` keeps what rounding drops from `sums`. Without it a float32 sum stops growing after
    about 2**24 tiles.
    """

    scale: jax.Array
    sums: Any
    errors: Any


def empty_tally(zeros: Any) -> Tally:
    dtype = jax.tree.leaves(zeros)[0].dtype
    return Tally(jnp.full((), jnp.finfo(dtype).min, dtype), zeros, zeros)


def weigh(tally: Tally, log_weights: jax.Array) -> tuple[Tally, jax.Array]:
    """Moves `tally` to a scale that suits a tile too, and gives the tile's weights on it."""
    # A whole number seldom changes, and only a change rounds the sums.
    scale = jnp.maximum(tally.scale, jnp.ceil(lax.stop_gradient(log_weights).max()))
    shrink = jnp.exp(tally.scale - scale)
    sums, errors = jax.tree.map(lambda leaf: leaf * shrink, (tally.sums, tally.errors))
    return Tally(scale, sums, errors), jnp.exp(log_weights - scale)


def add(tally: Tally, terms: Any) -> Tally:
    """Kahan's compensated sum."""
    terms = jax.tree.map(jnp.add, terms, tally.errors)
    sums = jax.tree.map(jnp.add, tally.sums, terms)
    errors = jax.tree.map(lambda term, new, old: term - (new - old), terms, sums, tally.sums)
    return Tally(tally.scale, sums, errors)
