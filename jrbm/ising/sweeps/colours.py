"""The sweep of an accelerator: all spins of one colour at once.

No edge joins two spins of one colour, so their flips do not depend on each other. A complete graph
has a colour for each spin, and is swept by rows.

A table of neighbours is as wide as its longest row. So the spins are first sorted into *tiers* of
like degree, each with its own table and colours, and a hub pads no other row.
"""

import math
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.ising.sweeps.flips import FlipRule
from jrbm.ising.sweeps.form import Adjacency, SpinForm, take_or_zero
from jrbm.runtime.arrays import Array

# Spins with up to so many edges share the first tier. Each further one doubles that.
_FIRST_TIER_DEGREE = 4
# XLA stores the terms of a reduction. So it gets sums of up to so many, which are written out.
_MAX_UNROLLED = 16


class Blocks(NamedTuple):
    """The spins of one tier, in blocks of equal size. Those of a block have one colour.

    Attributes:
        rows: Their numbers, shaped `(blocks, size)`. Padding is past the last row.
        fields: Shaped likewise.
        neighbours: Shaped `(blocks, terms of a sum, sums, size)`.
        couplings: Shaped likewise, with 0 for padding.
    """

    rows: Array
    fields: Array
    neighbours: Array
    couplings: Array


class ColourSweep(NamedTuple):
    """The tables of the sweep: the blocks of each tier."""

    tiers: list[Blocks]

    @classmethod
    def of(cls, form: SpinForm, num_rows: int) -> "ColourSweep":
        adjacency = form.adjacency
        tiers = np.ceil(np.log2(np.maximum(adjacency.degrees, _FIRST_TIER_DEGREE)))
        colours = _colour(adjacency, tiers)
        members = [np.flatnonzero(tiers == tier) for tier in np.unique(tiers)]
        blocks = [_cut_into_blocks(spins, colours[spins], padding=num_rows) for spins in members]
        return cls([_fill_tables(form, adjacency, rows) for rows in blocks])

    def apply(self, spins: Array, rule: FlipRule) -> jax.Array:
        """Offers each spin a flip."""

        def update(spins: jax.Array, block: Blocks) -> tuple[jax.Array, None]:
            local_fields = block.fields[:, None] + _pulls(spins, block)
            updated = rule.apply(spins.at[block.rows].get(mode="clip"), local_fields, block.rows)
            return spins.at[block.rows].set(updated, mode="drop", unique_indices=True), None

        swept = jnp.asarray(spins)
        for blocks in self.tiers:
            swept, _ = lax.scan(update, swept, blocks)
        return swept


def _pulls(spins: jax.Array, block: Blocks) -> jax.Array:
    """Returns `Σ over neighbours of coupling·s'` for the spins of one block."""

    def terms(neighbours: Array, couplings: Array) -> jax.Array:
        around = spins.at[neighbours].get(mode="promise_in_bounds")
        return around.astype(couplings.dtype) * couplings[..., None]

    return reduce(jnp.add, map(terms, block.neighbours, block.couplings)).sum(0)


def _colour(adjacency: Adjacency, tiers: np.ndarray) -> np.ndarray:
    """Gives each spin the first colour that no neighbour in its tier has yet.

    It goes breadth first, and so needs only two colours where two are enough.
    """
    all_neighbours = np.split(adjacency.neighbours, np.cumsum(adjacency.degrees)[:-1])
    colours = np.full(len(tiers), -1)
    is_queued = np.zeros(len(tiers), bool)
    for root in range(len(tiers)):
        queue = [] if is_queued[root] else [root]
        is_queued[root] = True
        for spin in queue:
            neighbours = all_neighbours[spin]
            rivals = neighbours[tiers[neighbours] == tiers[spin]]
            taken = set(colours[rivals].tolist())
            colours[spin] = min(set(range(len(taken) + 1)) - taken)
            queue.extend(neighbours[~is_queued[neighbours]].tolist())
            is_queued[neighbours] = True
    return colours


def _cut_into_blocks(spins: np.ndarray, colours: np.ndarray, padding: int) -> np.ndarray:
    """Returns the `rows` of a tier's blocks. At most about half of them are padding."""
    counts = np.bincount(colours)
    mean_count = math.ceil(len(spins) / len(counts))
    size = counts.max() if counts.max() <= 2 * mean_count else mean_count
    blocks = []
    for colour, count in enumerate(counts):
        # A scatter is promised that its rows differ, so those of the padding do too.
        spare = padding + np.arange(-count % size)
        blocks.append(np.append(spins[colours == colour], spare).reshape(-1, size))
    return np.concatenate(blocks).astype(np.int32)


def _fill_tables(form: SpinForm, adjacency: Adjacency, rows: np.ndarray) -> Blocks:
    degrees = take_or_zero(adjacency.degrees, rows)[:, None, None]
    first_entries = take_or_zero(np.cumsum(adjacency.degrees) - adjacency.degrees, rows)
    width = max(int(degrees.max()), 1)
    num_sums = math.ceil(width / _MAX_UNROLLED)
    ranks = np.arange(math.ceil(width / num_sums) * num_sums).reshape(-1, num_sums, 1)
    entries = np.where(ranks < degrees, first_entries[:, None, None] + ranks, len(adjacency.spins))
    edge_numbers = np.append(adjacency.edge_numbers, len(form.edges))[entries]
    return Blocks(
        rows=rows,
        fields=take_or_zero(form.fields, rows),
        neighbours=take_or_zero(adjacency.neighbours, entries).astype(np.int32),
        couplings=take_or_zero(form.couplings, edge_numbers.astype(np.int32)),
    )
