"""Elimination as a compiled loop over blocks, for traced factors. `blocks.py` lays it out.

It takes the same steps as `host.py`, on logs. Its loops have forward derivatives alone, from which
`derivatives.py` makes all others.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.exact.elimination.blocks import Contractions, Operand, Schedule, extract_bits
from jrbm.exact.elimination.choosers import Beam, Choice, Chooser, Sampler, trace_back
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


def _forward(schedule: Schedule, log_factors: Array, add: Add) -> tuple[Array, _Tables]:
    """Returns the log of the sum, and the tables. Those of the last segment are all there."""
    plan = schedule.plan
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


def _check_memory(schedule: Schedule, dtype: np.dtype, num_arenas: int) -> None:
    subject = f"The graph has a width of {schedule.plan.width}, so the sum"
    remedy = "Use a sparser graph, or estimate it with jrbm.anneal or jrbm.ising.anneal."
    size = schedule.arena_size
    check_memory(num_arenas * size * dtype.itemsize, subject, remedy)
    if size > np.iinfo(np.int32).max:
        raise ValueError(f"{subject} has too many entries for a traced call. {remedy}")


def log_z(schedule: Schedule, log_factors: Array) -> Array:
    """Returns log Z."""
    _check_memory(schedule, log_factors.dtype, num_arenas=1)
    value, _ = _forward(schedule, log_factors, _log_add)
    return value


def marginals(schedule: Schedule, log_factors: Array) -> tuple[Array, Array]:
    """Returns log Z, and the probability of each entry of `log_factors`."""
    _check_memory(schedule, log_factors.dtype, num_arenas=2)
    plan = schedule.plan
    value, tables = _forward(schedule, log_factors, _log_add)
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
    sum_into_runs = _scatter_into_runs if schedule.is_cpu else _reduce_into_runs

    def read(index: Array, shares: jax.Array) -> jax.Array:
        block = _locate(schedule, index)
        own = jnp.where(block.exists, lax.dynamic_slice(shares, [block.place], [size]), 0)
        at_zero, at_one = _log_terms(tables, block)
        log_odds = jnp.where(block.contraction.summed >= 0, at_one - at_zero, -np.inf)
        joint: list[Array] = [own * sigmoid(-log_odds), own * sigmoid(log_odds)]
        # Summing within the block first keeps a long sum's rounding small.
        return sum_into_runs(block, own, joint)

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


def _scatter_into_runs(block: _Block, own: Array, joint: list[Array]) -> jax.Array:
    """Returns the changes to a block's five runs, one after another.

    `own` is the probability of each entry of the block, and `joint` splits it between the summed
    variable's 0 and 1. A CPU's blocks are small and it scatters in order, so this is accurate
    there, and about three times quicker than `_reduce_into_runs`.
    """
    size = len(own)
    changes = jnp.pad(-own, (0, 4 * size))
    for run, (offsets, share) in enumerate(itertools.product(block.offsets, joint), start=1):
        places = changes.at[run * size + offsets]
        changes = places.add(share, mode=_IN_BOUNDS, wrap_negative_indices=False)
    return changes


def _reduce_into_runs(block: _Block, own: Array, joint: list[Array]) -> jax.Array:
    """The same for an accelerator, whose scatter would add a large block's terms in any order."""
    both = jnp.stack(joint)
    of_runs = [_sum_over_other_bits(both, table.mask) for table in block.contraction.operands]
    return jnp.concatenate([-own[None], *of_runs]).ravel()


def _sum_over_other_bits(values: jax.Array, mask: Array) -> jax.Array:
    """Sums each row of a block over the bits of an entry's number that `mask` does not pick.

    The sums come first in the result, in the order of the operand's run, and zeros follow. Halves
    are added to each other, so each term is rounded at most once for each bit.
    """
    block_bits = values.shape[1].bit_length() - 1
    num_picked = lax.population_count(mask & (2**block_bits - 1))
    order = _with_picked_bits_lowest(mask, num_picked, block_bits)
    lower = values.at[:, order].get(mode=_IN_BOUNDS, wrap_negative_indices=False)
    pieces = []
    for bit in reversed(range(block_bits)):
        lower, upper = lower[:, : 2**bit], lower[:, 2**bit :]
        is_summed = bit >= num_picked
        lower = lower + jnp.where(is_summed, upper, 0)
        pieces.append(jnp.where(is_summed, 0, upper))
    return jnp.concatenate([lower, *reversed(pieces)], axis=1)


def _with_picked_bits_lowest(mask: Array, num_picked: Array, block_bits: int) -> Array:
    """Returns a block's entry numbers, in the order in which the bits of `mask` change fastest."""
    bits = np.arange(block_bits, dtype=np.int32)
    picked_below = lax.population_count(mask & ((1 << bits) - 1))
    is_picked = (mask >> bits) & 1 == 1
    new_bits = jnp.where(is_picked, picked_below, num_picked + bits - picked_below)

    def entries_at(places: np.ndarray) -> Array:
        return (((places[:, None] >> new_bits[None]) & 1) << bits[None]).sum(1, dtype=np.int32)

    # Each bit moves on its own, so two short lists give the whole block.
    places = np.arange(2**block_bits, dtype=np.int32).reshape(-1, 2 ** (block_bits // 2))
    return (entries_at(places[:, 0])[:, None] + entries_at(places[0])[None]).ravel()


def draw(schedule: Schedule, log_factors: Array, sampler: Sampler) -> tuple[Array, Array]:
    """Returns log Z, and the sampler's states, shaped `(variables, states)`."""
    value, _, states = _choose_states(schedule, log_factors, _log_add, sampler)
    return value, states


def best_states(schedule: Schedule, log_factors: Array, k: int) -> tuple[Array, Array]:
    """Returns the `k` best log weights, and their states, shaped `(variables, k)`."""
    empty = Beam.empty(k, log_factors.dtype)
    best, beam, states = _choose_states(schedule, log_factors, jnp.maximum, empty)
    return best - beam.losses, states


class _Choices(NamedTuple):
    """The state of a pass that fills in variables.

    Attributes:
        chooser: A sampler or a beam.
        in_use: The values that are still to be read, in the rows that `Plan.slots` gives.
        history: Every choice, with a row for each variable in the order of the sum.
    """

    chooser: Any
    in_use: jax.Array
    history: Choice


def _choose_states(
    schedule: Schedule, log_factors: Array, add: Add, chooser: Chooser
) -> tuple[Array, Chooser, Array]:
    """Returns the log of the sum, the chooser as it ends up, and its states."""
    _check_memory(schedule, log_factors.dtype, num_arenas=1)
    value, tables = _forward(schedule, log_factors, add)
    summing = np.flatnonzero(schedule.contractions.summed >= 0)
    contractions = jax.tree.map(lambda field: field[summing], schedule.contractions)
    bounds = jnp.asarray(np.searchsorted(summing, schedule.segment_starts), np.int32)
    slots = np.array(schedule.plan.slots, np.int32)
    rows = (contractions, slots[contractions.scope], slots[contractions.summed])

    def visit(tables: _Tables, segment: Array, choices: _Choices) -> _Choices:
        def step(turn: Array, choices: _Choices) -> _Choices:
            index = bounds[segment + 1] - 1 - turn
            contraction, scope_slots, slot = _row(rows, index)
            log_odds = _log_odds(tables, contraction, _take(choices.in_use, scope_slots))
            chooser, choice = choices.chooser.choose(contraction.summed, log_odds)
            in_use = choices.in_use if choice.parents is None else choices.in_use[:, choice.parents]
            history = jax.tree.map(lambda old, new: old.at[index].set(new), choices.history, choice)
            return _Choices(chooser, in_use.at[slot].set(choice.values), history)

        return lax.fori_loop(np.int32(0), bounds[segment + 1] - bounds[segment], step, choices)

    shape = (len(summing), chooser.num_states)
    parents = jnp.zeros(shape, np.int32) if chooser.reorders else None
    in_use = jnp.zeros((slots.max() + 1, chooser.num_states), bool)
    start = _Choices(chooser, in_use, Choice(jnp.zeros(shape, bool), parents))
    chooser, _, history = _backward(schedule, add, tables, visit, start)

    states = history.values
    if history.parents is not None:
        # Adding zeros makes it vary over the devices of a caller's `shard_map` as the choices do.
        ancestors = np.arange(chooser.num_states, dtype=np.int32) + 0 * history.parents[0]
        _, states = lax.scan(trace_back, ancestors, history)
    return value, chooser, states[np.argsort(contractions.summed).astype(np.int32)]


def _log_odds(tables: _Tables, contraction: Contractions, known: Array) -> Array:
    """Returns the log odds of the summed variable in each state, from the values of the scope."""
    known = known.astype(np.int32)

    def log_odds_in(operand: Operand) -> Array:
        is_picked = (operand.mask >> jnp.arange(len(known), dtype=np.int32)) & 1
        strides = is_picked << (jnp.cumsum(is_picked, dtype=np.int32) - is_picked)
        at_zero = operand.start + (strides[:, None] * known).sum(0, dtype=np.int32)
        return _take(tables.arena, at_zero + operand.stride) - _take(tables.arena, at_zero)

    large, small = contraction.operands
    return log_odds_in(large) + log_odds_in(small)
