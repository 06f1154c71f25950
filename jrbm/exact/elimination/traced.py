"""Elimination as a compiled loop over blocks, for traced factors. `blocks.py` lays it out.

It takes the same steps as `host.py`, on logs. Its loops have forward derivatives alone, from which
`sums.py` makes all others.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.exact.elimination.blocks import Contractions, Operand, extract_bits, make_schedule
from jrbm.exact.elimination.choosers import Beam, Chooser, Sampler
from jrbm.exact.elimination.plan import Plan
from jrbm.runtime.arrays import Array
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.loops import traced_loop
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import sigmoid, softplus

Carry = TypeVar("Carry")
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
    """One block of a contraction's result, with what it is made of.

    Attributes:
        contraction: Its place in the running order.
        place: The block's own place in the arena.
        exists: Which entries belong to the result, as that may be smaller than a block.
        sums_a_variable: If not, the result is the first of `log_terms` alone.
        log_terms: The product of the operands at the summed variable's 0, and at its 1.
        runs: For each operand, the places in the arena of the two runs that were read.
        offsets: For each operand, where in a run each of the block's entries is.
    """

    contraction: Array
    place: Array
    exists: Array
    sums_a_variable: Array
    log_terms: list[Array]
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


def _read_block(plan: Plan, tables: _Tables, index: Array) -> _Block:
    schedule = make_schedule(plan)
    block = _row(schedule.blocks, index)
    contraction = _row(schedule.contractions._replace(scope=None), block.contraction)
    runs = []
    offsets = []
    log_weights = []
    for operand, run in zip(contraction.operands, block.runs, strict=True):
        runs.append([run, run + operand.stride])
        offsets.append(_offsets_in_run(operand.mask, schedule.block_bits))
        peak = _take(tables.peaks, operand.maker)
        log_weights.append([_take(tables.arena, start + offsets[-1]) - peak for start in runs[-1]])
    return _Block(
        contraction=block.contraction,
        place=contraction.start + block.first,
        exists=jnp.arange(2**schedule.block_bits, dtype=np.int32) < contraction.size,
        sums_a_variable=contraction.summed >= 0,
        log_terms=[large + small for large, small in zip(*log_weights, strict=True)],
        runs=runs,
        offsets=offsets,
    )


def _log_add(first: Array, second: Array) -> Array:
    # JAX's own gives each term a share of 1 where both are forbidden, and so a slope of 2.
    larger = jnp.where(first > second, first, second)
    smaller = jnp.where(first > second, second, first)
    return larger + softplus(smaller - larger)


def _compute_block(plan: Plan, add: Add, index: Array, tables: _Tables) -> _Tables:
    block = _read_block(plan, tables, index)
    at_zero, at_one = block.log_terms
    result = jnp.where(block.sums_a_variable, add(at_zero, at_one), at_zero)
    # The largest term serves as the peak. With that second use, XLA gathers the terms in a loop of
    # their own, and vectorises the rest. Past the end of a small result they only repeat.
    peak = lax.stop_gradient(jnp.maximum(at_zero, at_one)).max()
    peaks = tables.peaks.at[block.contraction].max(peak)
    old = lax.dynamic_slice(tables.arena, [block.place], result.shape)
    new = jnp.where(block.exists, result, old)
    return _Tables(lax.dynamic_update_slice(tables.arena, new, [block.place]), peaks)


def _forward(plan: Plan, log_factors: Array, add: Add) -> tuple[Array, _Tables]:
    """Returns the log of the sum, and the tables. Those of the last segment are all there."""
    schedule = make_schedule(plan)
    dtype = log_factors.dtype
    # A finite stand-in for log 0, so that sums and differences of it are never NaN.
    floor = -(float(np.finfo(dtype).max) ** 0.8)
    log_factors = jnp.where(log_factors < floor, floor, log_factors)
    _, sources, targets = plan.absorption
    log_factors = log_factors.at[targets].add(log_factors[sources]).at[sources].set(0)
    owners = plan.entry_owners
    factor_peaks = jax.ops.segment_max(lax.stop_gradient(log_factors), owners, len(plan.scopes))
    scaled = (log_factors - factor_peaks[owners])[schedule.factor_order]

    arena = jnp.pad(scaled, (0, schedule.arena_size - len(scaled)))
    peaks = jnp.full(len(plan.contractions) + 1, -np.inf, dtype).at[-1].set(0)
    step = Partial(partial(_compute_block, plan, add))
    tables = traced_loop(step, _Tables(arena, peaks), int(schedule.first_blocks[-1]))
    # A root is never read, so its peak is never taken off.
    of_inner_tables = jnp.where(schedule.contractions.size > 1, tables.peaks[:-1], 0)
    return factor_peaks.sum() + of_inner_tables.sum() + tables.arena[schedule.roots].sum(), tables


def _backward(
    plan: Plan,
    add: Add,
    tables: _Tables,
    step: Callable[[_Tables, Array, Carry], Carry],
    carry: Carry,
    bounds: np.ndarray,
) -> Carry:
    """Applies `carry = step(tables, index, carry)` for each index, from the last to the first.

    `bounds` has the first index of each segment, and then the end. Each segment's tables are
    computed again before its steps, apart from the last one's.
    """
    schedule = make_schedule(plan)
    first_blocks = jnp.asarray(schedule.first_blocks[schedule.segment_starts])
    num_segments = len(bounds) - 1

    def run_segment(turn: Array, state: tuple[_Tables, Carry]) -> tuple[_Tables, Carry]:
        tables, carry = state
        segment = num_segments - 1 - turn
        if num_segments > 1:
            first = first_blocks[segment]
            stop = jnp.where(turn == 0, first, first_blocks[segment + 1])
            tables = lax.fori_loop(first, stop, partial(_compute_block, plan, add), tables)

        start = jnp.asarray(bounds)[segment]
        end = jnp.asarray(bounds)[segment + 1]

        def step_back(count: Array, carry: Carry) -> Carry:
            return step(tables, end - 1 - count, carry)

        return tables, lax.fori_loop(np.int32(0), end - start, step_back, carry)

    _, carry = traced_loop(Partial(run_segment), (tables, carry), num_segments)
    return carry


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
    bounds = schedule.first_blocks[schedule.segment_starts]
    shares = _backward(plan, _log_add, tables, partial(_spread_block, plan), shares, bounds)

    of_factors = shares[np.argsort(schedule.factor_order).astype(np.int32)]
    _, sources, targets = plan.absorption
    of_factors = of_factors.at[sources].add(of_factors[targets])
    # Along a deep tree, rounding lets the total drift from 1.
    owners = plan.entry_owners
    totals = jax.ops.segment_sum(of_factors, owners, len(plan.scopes))
    return value, nan_unless(~jnp.isnan(value), of_factors / totals[owners])


def _spread_block(plan: Plan, tables: _Tables, index: Array, shares: jax.Array) -> jax.Array:
    """Passes the probabilities of a block's entries on to the entries that they were made of."""
    block = _read_block(plan, tables, index)
    size = len(block.exists)
    own = jnp.where(block.exists, lax.dynamic_slice(shares, [block.place], [size]), 0)
    at_zero, at_one = block.log_terms
    log_odds = jnp.where(block.sums_a_variable, at_one - at_zero, -np.inf)
    joint = [own * sigmoid(-log_odds), own * sigmoid(log_odds)]

    # All changes are collected in one array first. That keeps a long sum's rounding small, and XLA
    # from copying the arena. The first clears the block, which another segment may use.
    starts = [block.place]
    changes = jnp.pad(-own, (0, 4 * size))
    for runs, offsets in zip(block.runs, block.offsets, strict=True):
        for start, probabilities in zip(runs, joint, strict=True):
            places = changes.at[len(starts) * size + offsets]
            changes = places.add(probabilities, mode=_IN_BOUNDS, wrap_negative_indices=False)
            starts.append(start)
    for start, change in zip(starts, changes.reshape(-1, size), strict=True):
        total = lax.dynamic_slice(shares, [start], [size]) + change
        shares = lax.dynamic_update_slice(shares, total, [start])
    return shares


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
    bounds = np.searchsorted(summing, schedule.segment_starts).astype(np.int32)
    states = jnp.zeros((plan.num_variables, chooser.num_states), bool)
    step = partial(_choose_variable, contractions)
    chooser, states = _backward(plan, add, tables, step, (chooser, states), bounds)
    return value, chooser, states


def _choose_variable(
    contractions: Contractions, tables: _Tables, index: Array, carry: tuple[Chooser, jax.Array]
) -> tuple[Chooser, jax.Array]:
    chooser, states = carry
    contraction = _row(contractions, index)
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
