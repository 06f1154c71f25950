"""A plan cut into blocks of one size, so that a compiled loop can run it.

A loop's steps must all have one shape, and a program with a step for each table would take minutes
to compile. So all tables lie in one flat array, the arena, and a step computes one block of one
result. A large table takes many steps and a small one takes one, so each pays for its own size.

In every table here, the variable that is summed out first is the most significant bit. A block of a
result then needs one run of neighbouring entries from each operand, for each value of the summed
variable. The arena holds, in order:

    the factors | the unit | results that outlive their segment | the other results of one segment
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from jrbm.exact.elimination.plan import UNIT, Contraction, Plan, split_into_segments
from jrbm.runtime.arrays import Array

# What the loop around a block costs, in entries. An accelerator launches several kernels for each.
_ENTRIES_PER_STEP_ON_CPU = 2**9
_ENTRIES_PER_STEP_ON_ACCELERATOR = 2**20
# A block's offsets come from a constant table of its own size, which this bounds.
_MOST_BLOCK_BITS = 18


class Operand(NamedTuple):
    """Where each contraction finds one of its two tables. Each field has a row for each.

    Attributes:
        start: The table's place in the arena.
        maker: The contraction that made it. For a factor it is one past the last.
        mask: Which bits of an entry's number in the result are variables of this table too.
        stride: The step from the summed variable's 0 to its 1, or 0 if the table lacks it.
    """

    start: Array
    maker: Array
    mask: Array
    stride: Array


class Contractions(NamedTuple):
    """The plan's contractions as arrays, with a row for each.

    Attributes:
        operands: The large table and the small one.
        start: The result's place in the arena.
        size: The result's number of entries.
        summed: The variable that is summed out, or -1.
        scope: The result's variables from the least significant bit up, padded with 0.
    """

    operands: tuple[Operand, Operand]
    start: Array
    size: Array
    summed: Array
    scope: Array


class Blocks(NamedTuple):
    """The steps of the loop, with a row for each.

    Attributes:
        contraction: Its place in the running order.
        first: The number of the block's first entry within its result.
        runs: For each operand, the place in the arena of the run that the block needs.
    """

    contraction: Array
    first: Array
    runs: tuple[Array, Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """All that a compiled sum must know about a plan.

    Attributes:
        plan: The plan itself.
        is_cpu: Whether the blocks are a CPU's, or else an accelerator's.
        contractions: See `Contractions`.
        blocks: See `Blocks`.
        block_bits: log2 of the entries in a block.
        arena_size: With room for a whole block past the last table.
        factor_order: For each of the arena's first entries, its place in `log_factors`.
        roots: The places of the results that have no variable.
        segment_starts: The first contraction of each segment, and then the number of them all.
        first_blocks: The first block of each contraction, and then the number of them all.
    """

    plan: Plan
    is_cpu: bool
    contractions: Contractions
    blocks: Blocks
    block_bits: int
    arena_size: int
    factor_order: np.ndarray
    roots: np.ndarray
    segment_starts: np.ndarray
    first_blocks: np.ndarray


@functools.lru_cache(maxsize=16)
def make_schedule(plan: Plan, *, is_cpu: bool) -> Schedule:
    """Lays a plan's tables out in the arena, and cuts them into a platform's blocks."""
    layout = _lay_out(plan)
    contractions = layout.contractions
    entries_per_step = _ENTRIES_PER_STEP_ON_CPU if is_cpu else _ENTRIES_PER_STEP_ON_ACCELERATOR
    sizes = np.asarray(contractions.size, np.int64)
    block_bits = _cheapest_block_bits(sizes, entries_per_step)
    counts = np.maximum(sizes >> block_bits, 1)
    first_blocks = np.cumsum([0, *counts])
    owners = np.repeat(np.arange(len(counts)), counts)
    first = (np.arange(len(owners)) - first_blocks[owners]) << block_bits
    large, small = [
        _int32(operand.start[owners] + extract_bits(first, operand.mask[owners], plan.width + 1))
        for operand in contractions.operands
    ]
    return Schedule(
        plan=plan,
        is_cpu=is_cpu,
        contractions=contractions,
        blocks=Blocks(_int32(owners), _int32(first), runs=(large, small)),
        block_bits=block_bits,
        arena_size=layout.end + 2**block_bits,
        factor_order=layout.factor_order,
        roots=np.asarray(contractions.start[sizes == 1]),
        segment_starts=layout.segment_starts,
        first_blocks=_int32(first_blocks),
    )


class _Layout(NamedTuple):
    """The part of a `Schedule` that no platform changes. `end` is the place past the last table."""

    contractions: Contractions
    end: int
    factor_order: np.ndarray
    segment_starts: np.ndarray


@functools.lru_cache(maxsize=8)
def _lay_out(plan: Plan) -> _Layout:
    segments = split_into_segments(plan.contractions)
    starts, end = _allocate(plan, segments)
    segment_starts = _int32(np.cumsum([0, *map(len, segments)]))
    return _Layout(_as_arrays(plan, starts), end, _factor_order(plan), segment_starts)


def extract_bits(numbers: Array, masks: Array, num_bits: int) -> Array:
    """Returns the bits of each number that its mask picks, packed together. Shapes are equal.

    That leads from an entry's number in a result to the one in an operand.
    """
    packed = 0 * numbers
    for bit in reversed(range(num_bits)):
        is_picked = (masks >> bit) & 1
        packed = (packed << is_picked) | ((numbers >> bit) & is_picked)
    return packed


def _cheapest_block_bits(sizes: np.ndarray, entries_per_step: int) -> int:
    """Large blocks are wasted on small results, and small blocks make many steps."""

    def cost(bits: int) -> int:
        return int(np.maximum(sizes >> bits, 1).sum()) * (2**bits + entries_per_step)

    return min(range(_MOST_BLOCK_BITS + 1), key=cost)


def _int32(values: object) -> np.ndarray:
    return np.asarray(values).astype(np.int32)


def _allocate(plan: Plan, segments: list[list[Contraction]]) -> tuple[dict[int, int], int]:
    """Returns each table's place in the arena, by its number, and the end of them all."""
    starts = dict(enumerate(plan.factor_starts.tolist()))
    starts[UNIT] = int(plan.factor_sizes.sum())
    end = starts[UNIT] + 1
    for segment in segments:
        used = {number for step in segment for number in (step.large, step.small)}
        for contraction in segment:
            if contraction.result not in used:
                starts[contraction.result] = end
                end += 1 << len(contraction.scope)

    shared_start = end
    for segment in segments:
        place = shared_start
        for contraction in segment:
            if contraction.result not in starts:
                starts[contraction.result] = place
                place += 1 << len(contraction.scope)
        end = max(end, place)
    return starts, end


def _as_arrays(plan: Plan, starts: dict[int, int]) -> Contractions:
    contractions = plan.contractions
    makers = {contraction.result: index for index, contraction in enumerate(contractions)}
    scopes = {factor: frozenset(scope) for factor, scope in enumerate(plan.scopes)}
    scopes |= {contraction.result: contraction.scope for contraction in contractions}
    scopes[UNIT] = frozenset()

    def describe(number: int, bits: list[int]) -> list[int]:
        mask = sum(1 << bit for bit, variable in enumerate(bits) if variable in scopes[number])
        has_summed = len(scopes[number]) > mask.bit_count()
        stride = 1 << mask.bit_count() if has_summed else 0
        return [starts[number], makers.get(number, len(contractions)), mask, stride]

    padded_scopes = np.zeros((len(contractions), plan.width + 1), np.int32)
    large = []
    small = []
    for index, contraction in enumerate(contractions):
        bits = sorted(contraction.scope, key=plan.turns.__getitem__, reverse=True)
        padded_scopes[index, : len(bits)] = bits
        large.append(describe(contraction.large, bits))
        small.append(describe(contraction.small, bits))
    return Contractions(
        operands=(Operand(*_int32(large).T), Operand(*_int32(small).T)),
        start=_int32([starts[contraction.result] for contraction in contractions]),
        size=_int32([1 << len(contraction.scope) for contraction in contractions]),
        summed=_int32([min(contraction.summed, default=-1) for contraction in contractions]),
        scope=padded_scopes,
    )


def _factor_order(plan: Plan) -> np.ndarray:
    """Returns the entries of `log_factors`, with each factor's variables sorted by turn."""

    @functools.cache
    def transposed(axes: tuple[int, ...]) -> np.ndarray:
        return np.arange(2 ** len(axes)).reshape([2] * len(axes)).transpose(axes).ravel()

    pieces = []
    for start, scope in zip(plan.factor_starts, plan.scopes, strict=True):
        by_turn = sorted(scope, key=plan.turns.__getitem__)
        pieces.append(start + transposed(tuple(map(scope.index, by_turn))))
    return _int32(np.concatenate(pieces))
