"""The kernel for binary units on a CPU: a multiply-add and a multiply in place of each softplus.

A visible unit's input is `a + l`, where `l ≥ 0` comes from the low bits of the hidden state and `a`
from the rest. Then

    softplus(a + l) = softplus(a) + log(1 + sigmoid(a) · expm1(l))

The argument of the log is the unit's *factor*. `expm1(l)` is one table for the whole sum, and the
terms in `a` are computed once for each high state. A *run* of factors is multiplied as plain
floats, and the runs of a *block* of units share one log.

A factor is at most `exp(span)`, where a unit's *span* is its largest `l`. As the weights grow, runs
of eight would overflow and become pairs. Then the units of largest span are summed apart.

This file chooses those runs and makes the tables. The loops over a tile are in `binary_loops.py`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.exact.enumeration.kernels import binary_loops, floats, plain
from jrbm.exact.enumeration.kernels.binary_loops import RUN_LENGTH
from jrbm.exact.enumeration.kernels.columns import PADDING, ColumnGroup, GroupKernel, Halves
from jrbm.exact.enumeration.tiles import all_states
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot, sigmoid, softplus
from jrbm.runtime.reductions import multiply_excesses
from jrbm.runtime.trees import StaticInt, static_if_known
from jrbm.runtime.vmap_rules import for_every_model

# The forms that the loop over the factors can take. The last is for a kernel with no unit left.
IN_RUNS = 0
IN_PAIRS = 1
NO_FACTORS = 2

# A longer block runs faster, until it no longer fits in one fusion, but takes longer to compile. So
# the most units in one depend on the terms in the sum.
_LONG_SUM = 2**28
_SHORT_SUM = 2**23
_MOST_UNITS_IN_A_LONG_SUM = 112
_MOST_UNITS_IN_A_MEDIUM_SUM = 56
_MOST_UNITS_IN_A_SHORT_SUM = 16
# What a log, and storing it, cost in factors.
_COST_OF_A_LOG = 27
# With more units for each nat of log Z, the rounding of each factor near 1 would show in it.
_MOST_UNITS_PER_NAT = 50


class FactoredKernel(NamedTuple):
    """A `GroupKernel` for the binary units that are in range.

    Attributes:
        columns: Those units, in the order of their runs, with padding to fill the blocks.
        places: Which of the group's units each of its own is.
        form: `IN_RUNS`, `IN_PAIRS` or `NO_FACTORS`.
        least_low_input: The least that the low bits add to each unit's input. It counts as part of
            `a`, which makes `l ≥ 0`.
        lane_table: `expm1` of the part of `l` from the lowest few bits, whose states are the lanes
            of a vector. It is shaped `(lanes, units)`.
        vector_table: The same for the other low bits, shaped `(vectors, units)`.
        table: `expm1(l)`, shaped `(vectors, blocks, units per block, lanes)`.
    """

    columns: ColumnGroup
    places: Array
    form: jax.Array | StaticInt
    least_low_input: Array
    lane_table: Array
    vector_table: Array
    table: Array

    @property
    def lanes(self) -> int:
        return len(self.lane_table)

    def add_normalisers(self, high: Array, total: Array) -> Array:
        return total + _sum_softplus(self, high)

    def sums(self, high: Array, weights: Array) -> Array:
        return self.columns.gradient(high, _weighted_means(self, high, weights))

    def exp_low_inputs(self) -> Array:
        """Returns `exp(l)`, shaped `(low states, units)`."""
        products = (1 + self.vector_table[:, None]) * (1 + self.lane_table[None])
        return products.reshape(-1, len(self.places))

    def high_inputs(self, high: Array) -> Array:
        """Returns `a`, shaped `(high states, units)`."""
        return self.columns.high_inputs(high) + self.least_low_input[None]


class _AnyScaleKernel(plain.PlainKernel):
    """The kernel for a block of units that are out of range. It takes one log for many."""

    def add_normalisers(self, high: Array, total: Array) -> Array:
        return total + _sum_softplus_at_any_scale(self.columns, high)


# The arithmetic of a tile, and its derivatives.


@jax.custom_jvp
def _sum_softplus(kernel: FactoredKernel, high: Array) -> Array:
    """Returns `Σ softplus(a + l)` over the units, shaped `(high states, low states)`."""
    columns = kernel.columns
    num_vectors, num_blocks, block_size, lanes = kernel.table.shape
    # A product for each block gives `a` in the loop's layout. A transpose would be slow.
    weights = columns.high_weights.reshape(num_blocks, block_size, -1)
    inputs = dot(jnp.tile(high, (num_blocks, 1, 1)), weights.mT)
    inputs += (columns.bias + kernel.least_low_input).reshape(num_blocks, 1, block_size)
    ramps, tails = floats.ramp_and_tail(inputs)
    sigmoids = jnp.where(inputs > 0, 1, tails) / (1 + tails)

    forms: list[Callable[[], Array]] = [
        partial(binary_loops.log_factors_in_runs, kernel.table, sigmoids),
        partial(binary_loops.log_factors_in_pairs, kernel.table, sigmoids),
        partial(jnp.zeros_like, sigmoids, shape=(num_vectors, len(high), lanes)),
    ]
    log_factors = xp.switch(kernel.form, forms)
    high_terms = (ramps + floats.log1p(tails)).sum(2).sum(0)
    return high_terms[:, None] + binary_loops.as_rows(log_factors)


@_sum_softplus.defjvp
def _sum_softplus_jvp(
    primals: tuple[FactoredKernel, Array], tangents: tuple[FactoredKernel, Array]
) -> tuple[Array, Array]:
    kernel, high = primals
    kernel_change, _ = tangents
    # The tables follow from the weights and the bias, in which the inputs are linear.
    input_changes = kernel_change.columns.inputs(high)
    odds = binary_loops.odds(kernel.exp_low_inputs(), kernel.high_inputs(high))
    change = binary_loops.change_of_softplus(odds, input_changes, kernel.lanes)
    return _sum_softplus(kernel, high), change


@jax.custom_jvp
def _weighted_means(kernel: FactoredKernel, high: Array, weights: Array) -> Halves:
    """Returns `Σ weight · sigmoid(a + l)` for each low state, and for each high one."""
    return binary_loops.weighted_means(
        kernel.exp_low_inputs(), kernel.high_inputs(high), weights, kernel.lanes
    )


@_weighted_means.defjvp
def _weighted_means_jvp(
    primals: tuple[FactoredKernel, Array, Array], tangents: tuple[FactoredKernel, Array, Array]
) -> tuple[Halves, Halves]:
    kernel, high, weights = primals
    kernel_change, _, weight_changes = tangents
    input_changes = kernel_change.columns.inputs(high)
    odds = binary_loops.odds(kernel.exp_low_inputs(), kernel.high_inputs(high))
    change = binary_loops.change_of_weighted_means(
        odds, input_changes, weights, weight_changes, kernel.lanes
    )
    return _weighted_means(kernel, high, weights), change


@jax.custom_jvp
def _sum_softplus_at_any_scale(columns: ColumnGroup, high: Array) -> Array:
    """Returns the same as `plain.normalisers`, with one log for many units."""
    return binary_loops.softplus_at_any_scale(columns.inputs(high), columns.tiling.limits.lanes)


@_sum_softplus_at_any_scale.defjvp
def _sum_softplus_at_any_scale_jvp(
    primals: tuple[ColumnGroup, Array], tangents: tuple[ColumnGroup, Array]
) -> tuple[Array, Array]:
    # The loop's max and abs would have the wrong derivatives at 0.
    return jax.jvp(plain.normalisers, primals, tangents)


# The choice of runs, and the tables.


def make_kernels(columns: ColumnGroup, hidden_bias: Array) -> list[GroupKernel]:
    """Returns this kernel, and a slower one for any units whose weights are out of its range."""
    num_units = len(columns.bias)
    constants = xp.stop_gradient(columns)
    # A unit that is never on adds nothing, so neither kernel takes it. It is ranked last.
    is_never_on = constants.bias < -math.sqrt(np.finfo(columns.bias.dtype).max)
    spans = xp.where(is_never_on, -1, xp.abs(constants.low_weights).sum(1))
    ranked = xp.argsort(-spans, stable=True).astype(np.int32)
    num_left_out, num_live = _count_out_of_range(spans)
    if num_units > _MOST_UNITS_PER_NAT:
        least_log_z = _least_log_z(constants, xp.stop_gradient(hidden_bias))
        is_precise = num_live.astype(spans.dtype) <= _MOST_UNITS_PER_NAT * (1 + least_log_z)
        num_left_out = xp.where(for_every_model(is_precise), num_left_out, num_live)
    slower_kernels = plain.kernels_for_out_of_range(columns, ranked, num_left_out, _AnyScaleKernel)

    num_blocks, block_size = _choose_blocks(columns)
    ranks = _deal_into_runs(num_blocks * block_size) + num_left_out.astype(np.int32)
    chosen = xp.where(ranks < num_live, xp.rows_at(ranked, ranks), PADDING)
    kernel = _factored_kernel(columns, chosen, num_blocks, is_empty=num_left_out == num_live)
    return [kernel, *slower_kernels]


def largest_log_product(dtype: np.dtype) -> float:
    """Returns the most that the `l` of one run may add up to, with a margin for rounding."""
    return math.log(np.finfo(dtype).max) - 2


def largest_span(dtype: np.dtype) -> float:
    """Returns the largest `l` at which `exp(a + l)` is negligible if `sigmoid(a)` underflows."""
    return 0.69 * largest_log_product(dtype)


def _count_out_of_range(spans: Array) -> tuple[Array, Array]:
    """Returns how many of the largest spans must go so that the rest fit in pairs.

    It also returns how many units are live. The others, which are never on, have a span of -1.
    """
    most_for_two = largest_log_product(spans.dtype)
    most_for_one = largest_span(spans.dtype)
    # A *small* span fits beside any other, a *large* one only beside a small one, and a *huge* one
    # nowhere. All are counted in one comparison, which is one fusion to compile.
    edges = np.array([-0.5, most_for_two - most_for_one, most_for_two / 2, most_for_one])
    counts = (spans[None] > edges.astype(spans.dtype)[:, None]).sum(1)
    num_live, num_not_small, num_large_or_huge, num_huge = counts
    # Each huge unit that goes leaves padding, which is small.
    num_partners = len(spans) - num_not_small + num_huge
    has_partners = num_large_or_huge - num_huge <= num_partners
    return xp.where(has_partners, num_huge, num_large_or_huge), num_live


def _least_log_z(columns: ColumnGroup, hidden_bias: Array) -> Array:
    """Returns the better of two lower bounds on log Z, each of which is a sum of softplus.

    One is the state `h = 0`. The other is Jensen's, with `h` drawn from its own biases.
    """
    at_zero = xp.pad(columns.bias, (0, len(hidden_bias)), constant_values=-np.inf)
    mean_inputs = columns.bias + dot(columns.weights, sigmoid(hidden_bias))
    at_mean = xp.append(mean_inputs, hidden_bias)
    return softplus(xp.stack([at_zero, at_mean])).sum(1).max()


def _choose_blocks(columns: ColumnGroup) -> tuple[int, int]:
    """Returns the cheapest number of blocks, and of units in each."""
    num_units, num_listed = columns.weights.shape
    num_terms = num_units * 2**num_listed
    if num_terms >= _LONG_SUM:
        most_units = _MOST_UNITS_IN_A_LONG_SUM
    elif num_terms > _SHORT_SUM or not xp.is_host(columns):
        # A traced sum may be run many times over, so it never counts as short.
        most_units = _MOST_UNITS_IN_A_MEDIUM_SUM
    else:
        most_units = _MOST_UNITS_IN_A_SHORT_SUM

    def num_blocks(block_size: int) -> int:
        # With one block, XLA drops the sum that ends the fusion, which is up to four times slower.
        return max(2, math.ceil(num_units / block_size))

    sizes = range(RUN_LENGTH, most_units + 1, RUN_LENGTH)
    best_size = min(sizes, key=lambda size: num_blocks(size) * (size + _COST_OF_A_LOG))
    return num_blocks(best_size), best_size


def _deal_into_runs(count: int) -> np.ndarray:
    """Returns an order of `count` ranks that gives each pair, and each run, a like sum of spans."""
    ranks = np.arange(count, dtype=np.int32)
    largest_with_smallest = np.stack([ranks, ranks[::-1]], axis=1)[: count // 2]
    return largest_with_smallest.reshape(RUN_LENGTH // 2, -1, 2).transpose(1, 0, 2).ravel()


def _factored_kernel(
    group: ColumnGroup, chosen: Array, num_blocks: int, is_empty: Array
) -> FactoredKernel:
    """Returns the kernel for the `chosen` units, which are in the order of their runs."""
    columns, places = group.select(chosen)
    num_low = columns.tiling.low
    # A bit adds to `l` when it is on if its weight is positive, and when it is off if negative.
    low_weights = xp.stop_gradient(columns.low_weights)
    gains = xp.maximum(xp.concatenate([low_weights, -low_weights], axis=1), 0)

    # The largest sum of `l` over a run has each bit on or off, whichever adds more.
    run_gains = gains.reshape(-1, RUN_LENGTH, 2, num_low).sum(1)
    runs_fit = run_gains.max(1).sum(1).max() < largest_log_product(gains.dtype)
    runs_fit, is_empty = for_every_model(xp.stack([runs_fit, is_empty]))
    form = xp.where(runs_fit, IN_RUNS, IN_PAIRS)
    form = xp.where(is_empty, NO_FACTORS, form)

    lanes = min(columns.tiling.limits.lanes, 2**num_low)
    lane_table, vector_table = _small_tables(gains, lanes)
    table = multiply_excesses(
        vector_table.reshape(len(vector_table), num_blocks, -1, 1),
        lane_table.T.reshape(1, num_blocks, -1, lanes),
    )
    return FactoredKernel(
        columns=columns,
        places=places,
        form=static_if_known(form),
        least_low_input=-gains[:, num_low:].sum(1),
        lane_table=lane_table,
        vector_table=vector_table,
        table=table,
    )


def _small_tables(gains: Array, lanes: int) -> tuple[Array, Array]:
    """Returns a kernel's `lane_table` and `vector_table`, which take few exponentials.

    `gains` has a row for each unit: what each low bit adds to `l` when on, and then when off.
    """
    num_low = gains.shape[1] // 2
    states = all_states((2,) * num_low, gains.dtype)
    on_and_off = np.hstack([states, 1 - states])
    is_lane_bit = np.tile(2 ** np.arange(num_low) < lanes, 2)
    lane_states = np.where(is_lane_bit, on_and_off[:lanes], 0)
    vector_states = np.where(is_lane_bit, 0, on_and_off[::lanes])
    tables = xp.expm1(dot(np.vstack([lane_states, vector_states]), gains.T))
    return tables[:lanes], tables[lanes:]
