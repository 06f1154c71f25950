"""The sweep of a CPU: one spin after another, on any graph.

XLA compiles a loop over such short rows into one kernel, in which the row stays in the nearest
cache. A spin's edges are cut into *chunks* of a few, so a hub only takes more chunks, and pads no
other row. The tables come in few sizes, so that many graphs share one program.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.ising.sweeps.flips import FlipRule
from jrbm.ising.sweeps.form import SpinForm, take_or_zero
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.batches import padded_count

# The numbers of edges that a chunk may have. More would not fit in the registers.
_WIDTHS = (4, 6, 8)
# Starting a chunk takes as long as so many of its edges.
_CHUNK_OVERHEAD = 1.5
_MIN_CHUNKS = 512


class RowSweep(NamedTuple):
    """The tables of the sweep.

    Attributes:
        num_spins: The rows from this one on are padding.
        fields: One for each row.
        first_chunks: The number of each row's first chunk, and then the number of chunks.
        neighbours: The spin at the other end of each edge, shaped `(chunks, width)`.
        couplings: Shaped likewise, with 0 for padding.
    """

    num_spins: Scalar
    fields: Array
    first_chunks: Array
    neighbours: Array
    couplings: Array

    @classmethod
    def of(cls, form: SpinForm, num_rows: int) -> "RowSweep":
        adjacency = form.adjacency
        degrees = np.pad(adjacency.degrees, (0, num_rows - form.num_spins))
        width = min(_WIDTHS, key=lambda w: np.ceil(degrees / w).sum() * (w + _CHUNK_OVERHEAD))
        first_chunks = np.append(0, np.cumsum(np.ceil(degrees / width))).astype(np.int32)
        shape = (padded_count(int(first_chunks[-1]), _MIN_CHUNKS), width)
        cells = (first_chunks[adjacency.spins] + adjacency.ranks // width, adjacency.ranks % width)
        neighbours = np.zeros(shape, np.int32)
        neighbours[cells] = adjacency.neighbours
        edge_numbers = np.full(shape, len(form.edges), np.int32)
        edge_numbers[cells] = adjacency.edge_numbers
        return cls(
            num_spins=np.int32(form.num_spins),
            fields=xp.pad(form.fields, (0, num_rows - form.num_spins)),
            first_chunks=first_chunks,
            neighbours=neighbours,
            couplings=take_or_zero(form.couplings, edge_numbers),
        )

    def apply(self, spins: Array, rule: FlipRule) -> jax.Array:
        """Offers each spin a flip, in the order of their numbers."""

        def visit(row: Array, spins: Array) -> jax.Array:
            return self.update(spins, row, rule, number=row)

        return lax.fori_loop(np.int32(0), self.num_spins, visit, spins)

    def update(self, spins: Array, row: Array, rule: FlipRule, *, number: Array) -> jax.Array:
        """Offers one spin a flip. `number` is as in `FlipRule.apply`."""

        def add_chunk(chunk: Array, local_fields: Array) -> Array:
            neighbours = entry(self.neighbours, chunk)
            couplings = entry(self.couplings, chunk)
            for neighbour, coupling in zip(neighbours, couplings, strict=True):
                local_fields += coupling * entry(spins, neighbour).astype(coupling.dtype)
            return local_fields

        start = entry(self.first_chunks, row)
        stop = entry(self.first_chunks, row + 1)
        fields = jnp.full(spins.shape[1], entry(self.fields, row))
        local_fields = lax.fori_loop(start, stop, add_chunk, fields)
        return offer_flip(spins, row, local_fields, rule, number=number)


def offer_flip(
    spins: Array, row: Array, local_fields: Array, rule: FlipRule, *, number: Array
) -> jax.Array:
    """Applies the rule to one row of `spins`, in place."""
    updated = rule.apply(entry(spins, row)[None], local_fields[None], number[None])
    return lax.dynamic_update_slice_in_dim(spins, updated, row, 0, allow_negative_indices=False)


def entry(array: Array, index: Array) -> jax.Array:
    """Returns `array[index]` as a slice. XLA would store a gather's result, and not fuse it."""
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
