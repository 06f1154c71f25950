"""The sweep of a CPU on a dense graph: a block of spins at a time, with one product for each block.

The product gives the block's local fields from the spins as they stand, but leaves out the edges to
earlier spins of the block, which may yet flip. Those few are added as each spin's turn comes. So
the sweep is the same as that by rows.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jrbm.ising.sweeps.flips import FlipRule
from jrbm.ising.sweeps.form import SpinForm, take_or_zero
from jrbm.ising.sweeps.rows import entry, offer_flip
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot

_BLOCK_SIZE = 64
_CHUNK_WIDTH = 8
_ZERO = np.int32(0)
# A product takes this share of the time of a sweep by rows, for each entry of its matrix.
_TIME_PER_ENTRY = 0.5


class BlockSweep(NamedTuple):
    """The tables of the sweep. The spins are padded to whole blocks.

    Attributes:
        fields: Shaped `(blocks, block size)`.
        matrices: Each spin's couplings, shaped `(blocks, block size, spins)`, with 0 for those to
            the earlier spins of its block.
        earlier: Those couplings, shaped `(spins, chunks of a block, chunk width)`.
    """

    fields: Array
    matrices: Array
    earlier: Array

    @staticmethod
    def suits(form: SpinForm) -> bool:
        """Whether it would be quicker than the sweep by rows."""
        size = _padded_size(form)
        return size * (_TIME_PER_ENTRY * size + _BLOCK_SIZE / 2) < 2 * len(form.edges)

    @classmethod
    def of(cls, form: SpinForm) -> "BlockSweep":
        size = _padded_size(form)
        no_edge = len(form.edges)
        edge_numbers = np.full((size, size), no_edge, np.int32)
        edge_numbers[tuple(form.edges.T)] = np.arange(no_edge)
        edge_numbers = np.minimum(edge_numbers, edge_numbers.T)

        rows = np.arange(size)[:, None]
        own_block = rows - rows % _BLOCK_SIZE + np.arange(_BLOCK_SIZE)
        within = edge_numbers[rows, own_block]
        earlier = np.where(own_block < rows, within, no_edge)
        edge_numbers[rows, own_block] = np.where(own_block < rows, no_edge, within)
        return cls(
            fields=xp.pad(form.fields, (0, size - form.num_spins)).reshape(-1, _BLOCK_SIZE),
            matrices=take_or_zero(form.couplings, edge_numbers).reshape(-1, _BLOCK_SIZE, size),
            earlier=take_or_zero(form.couplings, earlier).reshape(size, -1, _CHUNK_WIDTH),
        )

    def apply(self, spins: Array, rule: FlipRule) -> jax.Array:
        """Offers each spin a flip, in the order of their numbers."""
        dtype = self.fields.dtype

        def sweep_block(block: Array, spins: Array) -> jax.Array:
            pulls = dot(entry(self.matrices, block), spins[: len(self.earlier)].astype(dtype))
            known_fields = entry(self.fields, block)[:, None] + pulls
            first_row = block * _BLOCK_SIZE

            def visit(place: Array, spins: Array) -> jax.Array:
                row = first_row + place

                def add_chunk(chunk: Array, local_fields: Array) -> Array:
                    for column, coupling in enumerate(entry(entry(self.earlier, row), chunk)):
                        neighbour = first_row + chunk * _CHUNK_WIDTH + column
                        local_fields += coupling * entry(spins, neighbour).astype(dtype)
                    return local_fields

                num_chunks = (place + _CHUNK_WIDTH - 1) // _CHUNK_WIDTH
                local_fields = lax.fori_loop(
                    _ZERO, num_chunks, add_chunk, entry(known_fields, place)
                )
                return offer_flip(spins, row, local_fields, rule, number=row)

            return lax.fori_loop(_ZERO, np.int32(_BLOCK_SIZE), visit, spins)

        return lax.fori_loop(_ZERO, np.int32(len(self.matrices)), sweep_block, spins)


def _padded_size(form: SpinForm) -> int:
    return _BLOCK_SIZE * math.ceil(form.num_spins / _BLOCK_SIZE)
