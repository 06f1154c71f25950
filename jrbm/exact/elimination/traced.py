"""Elimination as a compiled loop over blocks, for traced factors. `blocks.py` lays it out.

It takes the same steps as `host.py`, on logs. Its loops have forward derivatives alone, from which
`sums.py` makes all others.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.exact.elimination.blocks import (
    Contractions,
    Operand,
    Schedule,
    extract_bits,
    make_schedule,
)
from jrbm.exact.elimination.choosers import Beam, Chooser, Sampler
from jrbm.exact.elimination.plan import Plan
from jrbm.runtime.arrays import Array
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.loops import traced_loop
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import sigmoid, softplus

Carry = TypeVar("Carry")
Update = TypeVar("Update")
Rows = TypeVar("Rows")
# It returns the log of the sum of two weights, or else the larger.
Add = Callable[[Array, Array], Array]

# Checking each index would cost as much as reading its entry.
_IN_BOUNDS = "promise_in_bounds"


class _Tables(NamedTuple):
    """The state of the pass forward.

    Attributes:
        arena: The log weights of the tables.
        peaks: The largest term of each contraction, and a last 0 for the factors. A peak is
            taken off as its table is read, so that logs stay small, and their rounding too.
    """

    arena: jax.Array
    peaks: jax.Array


class _Block(NamedTuple):
    """Where one block of a contraction's result lies, and what it is made of.

    Attributes:
        contraction: The contraction's row of the schedule.
        number: The contraction's place in the running order.
        place: The block's own place in the arena.
        exists: Which of its entries belong to the result, as that may be smaller than a block.
        runs: For each operand, the places of its runs at the summed variable's 0 and at its 1.
        offsets: For each operand, where in a run each of the block's entries is.
    """

    contraction: Contractions
    number: Array
    place: Array
    exists: Array
    runs: list[list[Array]]
    offsets: list[Array]


def _row(rows: Rows, index: Array) -> Rows:
    return jax.tree.map(lambda field: _take(jnp.asarray(field), index), rows)


def _take(array: jax.Array, index: Array) -> jax.Array:
    return array.at[index].get(mode=_IN_BOUNDS, wrap_negative_indices=False)


def _offsets_in_run(mask: Array, block_bits: int) -> Array:
    """Returns `extract_bits` for every entry of a block, as a sum of two short lists."""
    low_bits = block_bits // 2
    high_bits = block_bits - low_bits
    masks, numbers = np.indices((2**high_bits, 2**high_bits), np.int32)
    extracted = jnp.asarray(extract_bits(numbers, masks, high_bits))
    low_mask = mask & (2**low_bits - 1)
    high_mask = (mask >> low_bits) & (2**high_bits - 1)
    low = _take(extracted, low_mask)[: 2**low_bits]
    high = _take(extracted, high_mask) << lax.population_count(low_mask)
    return (high[:, None] + low[None]).ravel()


def _locate(schedule: Schedule, index: Array) -> _Block:
    block = _row(schedule.blocks, index)
    contraction = _row(schedule.contractions, block.contraction)
    operands = contraction.operands
    return _Block(
        contraction=contraction,
        number=block.contraction,
        place=contraction.start + block.first,
        exists=jnp.arange(2**schedule.block_bits, dtype=np.int32) < contraction.size,
        runs=[[run, run + table.stride] for run, table in zip(block.runs, operands, strict=True)],
        offsets=[_offsets_in_run(table.mask, schedule.block_bits) for table in operands],
    )


def _log_terms(tables: _Tables, block: _Block) -> tuple[Array, Array]:
    """Returns the log product of the operands at the summed variable's 0, and at its 1."""

    def read(side: int, value: int) -> Array:
        peak = _take(tables.peaks, block.contraction.operands[side].maker)
        return _take(tables.arena, block.runs[side][value] + block.offsets[side]) - peak

    return read(0, 0) + read(1, 0), read(0, 1) + read(1, 1)


def _update_in_place(
    read: Callable[[Array, Carry], Update],
    write: Callable[[Array, Carry, Update], Carry],
    carry: Carry,
    no_update: Update,
    first: Array,
    last: Array,
    direction: int,
) -> Carry:
    """Applies `carry = write(index, carry, read(index, carry))` from `first` to `last`, inclusive.

    Where a step reads an array and then writes it, XLA may copy it whole. So a step writes what
    the step before has read, and then reads. The first writes `no_update`, which must do no harm.
    """
    count = direction * (last - first) + 1

    def step(turn: Array, state: tuple[Carry, Update]) -> tuple[Carry, Update]:
        carry, update = state
        carry = write(first + direction * jnp.maximum(turn - 1, 0), carry, update)
        return carry, read(first + direction * jnp.minimum(turn, count - 1), carry)

    num_turns = jnp.where(count > 0, count + 1, 0)
    carry, _ = lax.fori_loop(jnp.zeros_like(num_turns), num_turns, step, (carry, no_update))
    return carry


def _log_add(first: Array, second: Array) -> Array:
    # JAX's own gives each term a share of 1 where both are forbidden, and so a slope of 2.
    larger = jnp.where(first > second, first, second)
    smaller = jnp.where(first > second, second, first)
    return larger + softplus(smaller - larger)


def _compute_blocks(
    schedule: Schedule, add: Add, tables: _Tables, start: Array, end: Array
) -> _Tables:
    """Runs the pass forward over the blocks from `start` to just before `end`."""

    def read(index: Array, tables: _Tables) -> tuple[Array, Array]:
        block = _locate(schedule, index)
        at_zero, at_one = _log_terms(tables, block)
        result = jnp.where(block.contraction.summed >= 0, add(at_zero, at_one), at_zero)
        # The largest term serves as the peak. With that second use, XLA gathers the terms in a loop
        # of their own, and vectorises the rest. Past the end of a small result they only repeat.
        return result, lax.stop_gradient(jnp.maximum(at_zero, at_one)).max()

    def write(index: Array, tables: _Tables, update: tuple[Array, Array]) -> _Tables:
        block = _locate(schedule, index)
        result, peak = update
        old = lax.dynamic_slice(tables.arena, [block.place], result.shape)
        new = jnp.where(block.exists, result, old)
        arena = lax.dynamic_update_slice(tables.arena, new, [block.place])
        return _Tables(arena, tables.peaks.at[block.number].max(peak))

    zeros = jnp.zeros_like(tables.arena, shape=2**schedule.block_bits)
    no_update: tuple[Array, Array] = (zeros, jnp.full_like(zeros, -np.inf, shape=()))
    return _update_in_place(read, write, tables, no_update, start, end - 1, direction=1)


def _forward(plan: Plan, log_factors: Array, add: Add) -> tuple[Array, _Tables]:
    """Returns the log of the sum, and the tables. Those of the last segment are all there."""
    schedule = make_schedule(plan)
    # A finite stand-in for log 0, so that sums and differences of it are never NaN.
    floor = -(float(np.finfo(log_factors.dtype).max) ** 0.8)
    logs = jnp.where(log_factors < floor, floor, log_factors)
    _, sources, targets = plan.absorption
    logs = logs.at[targets].add(logs[sources]).at[sources].set(0)
    factor_peaks = jax.ops.segment_max(lax.stop_gradient(logs), plan.entry_owners, len(plan.scopes))
    scaled = (logs - factor_peaks[plan.entry_owners])[schedule.factor_order]

    arena = jnp.pad(scaled, (0, schedule.arena_size - len(scaled)))
    peaks = jnp.full_like(scaled, -np.inf, shape=len(plan.contractions) + 1).at[-1].set(0)
    start, end = jnp.asarray(schedule.first_blocks[[0, -1]])
    tables = _compute_blocks(schedule, add, _Tables(arena, peaks), start, end)
    # A root is never read, so its peak is never taken off.
    of_inner_tables = jnp.where(schedule.contractions.size > 1, tables.peaks[:-1], 0)
    return factor_peaks.sum() + of_inner_tables.sum() + tables.arena[schedule.roots].sum(), tables


def _backward(
    schedule: Schedule,
    add: Add,
    tables: _Tables,
    visit: Callable[[_Tables, Array, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Applies `carry = visit(tables, segment, carry)` for each segment, from the last to the first.

    Each segment's tables are computed again before its visit, apart from the last one's.
    """
    num_segments = len(schedule.segment_starts) - 1

    def run_segment(turn: Array, state: tuple[_Tables, Carry]) -> tuple[_Tables, Carry]:
        tables, carry = state
        segment = num_segments - 1 - turn.astype(np.int32)
        if num_segments > 1:
            start, end = _blocks_of(schedule, segment)
            tables = _compute_blocks(schedule, add, tables, start, jnp.where(turn > 0, end, start))
        return tables, visit(tables, segment, carry)

    _, carry = traced_loop(Partial(run_segment), (tables, carry), num_segments)
    return carry


def _blocks_of(schedule: Schedule, segment: Array) -> tuple[Array, Array]:
    """Returns a segment's first block, and the one after its last."""
    bounds = jnp.asarray(schedule.first_blocks[schedule.segment_starts])
    return bounds[segment], bounds[segment + 1]


def _check_memory(plan: Plan, dtype: np.dtype, num_arenas: int) -> None:
    subject = f"The graph has a width of {plan.width}, so the sum"
    remedy = "Use a sparser graph, or estimate_log_partition."
    size = make_schedule(plan).arena_size
    check_memory(num_arenas * size * dtype.itemsize, subject, remedy)
    if size > np.iinfo(np.int32).max:
        raise ValueError(f"{subject} has too many entries for a traced call. {remedy}")


def log_z(plan: Plan, log_factors: Array) -> Array:
    """Returns log Z."""
    _check_memory(plan, log_factors.dtype, num_arenas=1)
    value, _ = _forward(plan, log_factors, _log_add)
    return value


def marginals(plan: Plan, log_factors: Array) -> tuple[Array, Array]:
    """Returns log Z, and the probability of each entry of `log_factors`."""
    _check_memory(plan, log_factors.dtype, num_arenas=2)
    schedule = make_schedule(plan)
    value, tables = _forward(plan, log_factors, _log_add)
    # A second arena, with the probability of each entry of each table.
    shares = jnp.zeros_like(tables.arena).at[schedule.roots].set(1)
    shares = _backward(schedule, _log_add, tables, partial(_spread_shares, schedule), shares)

    of_factors = shares[np.argsort(schedule.factor_order).astype(np.int32)]
    _, sources, targets = plan.absorption
    of_factors = of_factors.at[sources].add(of_factors[targets])
    # Along a deep tree, rounding lets the total drift from 1.
    totals = jax.ops.segment_sum(of_factors, plan.entry_owners, len(plan.scopes))
    return value, nan_unless(~jnp.isnan(value), of_factors / totals[plan.entry_owners])


def _spread_shares(
    schedule: Schedule, tables: _Tables, segment: Array, shares: jax.Array
) -> jax.Array:
    """Passes the probabilities of a segment's results on to the entries that they were made of.

    A block changes five runs of the arena: its own, and two for each operand. Its own is cleared,
    since another segment may use that place.
    """
    size = 2**schedule.block_bits

    def read(index: Array, shares: jax.Array) -> jax.Array:
        block = _locate(schedule, index)
        own = jnp.where(block.exists, lax.dynamic_slice(shares, [block.place], [size]), 0)
        at_zero, at_one = _log_terms(tables, block)
        log_odds = jnp.where(block.contraction.summed >= 0, at_one - at_zero, -np.inf)
        joint = [own * sigmoid(-log_odds), own * sigmoid(log_odds)]
        # Summing within the block first keeps a long sum's rounding small.
        changes = jnp.pad(-own, (0, 4 * size))
        for run, (offsets, share) in enumerate(itertools.product(block.offsets, joint), start=1):
            places = changes.at[run * size + offsets]
            changes = places.add(share, mode=_IN_BOUNDS, wrap_negative_indices=False)
        return changes

    def write(index: Array, shares: jax.Array, changes: jax.Array) -> jax.Array:
        block = _locate(schedule, index)
        starts = [block.place, *itertools.chain(*block.runs)]
        for start, change in zip(starts, changes.reshape(-1, size), strict=True):
            total = lax.dynamic_slice(shares, [start], [size]) + change
            shares = lax.dynamic_update_slice(shares, total, [start])
        return shares

    start, end = _blocks_of(schedule, segment)
    no_changes = jnp.zeros_like(shares, shape=5 * size)
    return _update_in_place(read, write, shares, no_changes, end - 1, start, direction=-1)


def draw(plan: Plan, log_factors: Array, sampler: Sampler) -> tuple[Array, Array]:
    """Returns log Z, and the sampler's states, shaped `(variables, states)`."""
    value, _, states = _choose_states(plan, log_factors, _log_add, sampler)
    return value, states


def best_states(plan: Plan, log_factors: Array, k: int) -> tuple[Array, Array]:
    """Returns the `k` best log weights, and their states, shaped `(variables, k)`."""
    empty = Beam.empty(k, log_factors.dtype)
    best, beam, states = _choose_states(plan, log_factors, jnp.maximum, empty)
    return best - beam.losses, states


def _choose_states(
    plan: Plan, log_factors: Array, add: Add, chooser: Chooser
) -> tuple[Array, Chooser, Array]:
    """Returns the log of the sum, the chooser as it ends up, and its states."""
    _check_memory(plan, log_factors.dtype, num_arenas=1)
    schedule = make_schedule(plan)
    value, tables = _forward(plan, log_factors, add)
    summing = np.flatnonzero(schedule.contractions.summed >= 0)
    contractions = jax.tree.map(lambda field: field[summing], schedule.contractions)
    bounds = jnp.asarray(np.searchsorted(summing, schedule.segment_starts), np.int32)

    def visit(
        tables: _Tables, segment: Array, carry: tuple[Chooser, jax.Array]
    ) -> tuple[Chooser, jax.Array]:
        def step(turn: Array, carry: tuple[Chooser, jax.Array]) -> tuple[Chooser, jax.Array]:
            index = bounds[segment + 1] - 1 - turn
            return _choose_variable(tables, _row(contractions, index), *carry)

        return lax.fori_loop(np.int32(0), bounds[segment + 1] - bounds[segment], step, carry)

    states = jnp.zeros((plan.num_variables, chooser.num_states), bool)
    chooser, states = _backward(schedule, add, tables, visit, (chooser, states))
    return value, chooser, states


def _choose_variable(
    tables: _Tables, contraction: Contractions, chooser: Chooser, states: jax.Array
) -> tuple[Chooser, jax.Array]:
    """Fills in the variable that one contraction sums out."""
    known = _take(states, contraction.scope).astype(np.int32)

    def log_odds_in(operand: Operand) -> Array:
        is_picked = (operand.mask >> jnp.arange(len(known), dtype=np.int32)) & 1
        strides = is_picked << (jnp.cumsum(is_picked, dtype=np.int32) - is_picked)
        at_zero = operand.start + (strides[:, None] * known).sum(0, dtype=np.int32)
        return _take(tables.arena, at_zero + operand.stride) - _take(tables.arena, at_zero)

    large, small = contraction.operands
    chooser, choice = chooser.choose(contraction.summed, log_odds_in(large) + log_odds_in(small))
    if choice.parents is not None:
        states = states[:, choice.parents]
    return chooser, states.at[contraction.summed].set(choice.values)
