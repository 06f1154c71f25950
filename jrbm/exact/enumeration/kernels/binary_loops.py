"""The hot loops of the binary kernel on a CPU. A unit's input is `a + l`, as in `binary.py`.

Each loop makes a table, whose every entry is a long sum. It is one elementwise operation on arrays
with these five axes, of which an operand has length 1 along those that it does not depend on:

| Axis | Name | Runs over |
|---|---|---|
| 0 | vectors | the table's columns, a vector's width at a time |
| 1 | blocks | the terms of the sum, a block at a time. It is summed after the loop |
| 2 | rows | the table's rows |
| 3 | terms | the terms within a block. It is unrolled in Python |
| 4 | lanes | the columns within a vector |

For log weights, the rows are high states, the columns low states, and the terms units. For weighted
means, the rows are the states of one half, the columns units, and the terms the other half's
states.

This layout suits XLA's CPU backend in JAX 0.10 to 0.12. Read the optimised HLO after any change,
since each loop must stay a single fusion.

- With an innermost axis that is one vector wide, operands are adjacent. Rows of 1,024 floats
  collide in the cache, and run two to three times slower.
- JAX 0.12 runs a loop that holds only elementwise work on one thread. So the blocks are an axis of
  the fusion, and not a `scan`.
- Each fusion takes tens of milliseconds to compile, however small it is.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from jrbm.exact.enumeration.kernels import floats
from jrbm.exact.enumeration.kernels.columns import Halves
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.reductions import multiply_excesses, tree_reduce

# How many factors are multiplied as plain floats, unless the weights are large.
RUN_LENGTH = 8
# The most terms in a block of each loop. A longer one would no longer fit in one fusion.
_MOST_MEANS = 64
_MOST_CHANGES_OF_MEANS = 16
_MOST_CHANGES_OF_SOFTPLUS = 56
# The loop over pairs is seldom run, but every traced program compiles it. So it is kept short.
_MOST_FACTORS_IN_PAIRS = 56


# The layout.


def _unroll(operand: Array) -> Sequence[Array]:
    """Returns an operand's slice for each term of a block. They keep all five axes."""
    return lax.split(operand, [1] * operand.shape[3], axis=3)


def _row_terms(table: Array, block_size: int) -> Sequence[Array]:
    """Lays out and unrolls an operand that is shaped `(rows, terms)`."""
    return _unroll(table.reshape(1, len(table), -1, block_size, 1).transpose(0, 2, 1, 3, 4))


def _column_terms(table: Array, block_size: int, lanes: int) -> Sequence[Array]:
    """Lays out and unrolls an operand that is shaped `(columns, terms)`."""
    table = table.reshape(len(table) // lanes, lanes, -1, 1, block_size)
    return _unroll(table.transpose(0, 2, 3, 4, 1))


def _transposed_column_terms(table: Array, block_size: int, lanes: int) -> Sequence[Array]:
    """Lays out and unrolls an operand that is shaped `(terms, columns)`."""
    table = table.reshape(len(table) // block_size, 1, block_size, -1, lanes)
    return _unroll(table.transpose(3, 0, 1, 2, 4))


def _same_for_all_terms(table: Array, lanes: int) -> Array:
    """Lays out an operand that is shaped `(rows, columns)`."""
    return table.reshape(len(table), 1, -1, 1, lanes).transpose(2, 1, 0, 3, 4)


def _sum_blocks(block_sums: Array) -> Array:
    """Ends a loop, and returns its table shaped `(vectors, rows, lanes)`."""
    # The select changes no value that matters. Without it, XLA pulls the end of the loop into the
    # reduction, and computes the rest once for each operand of that, which is five times slower.
    block_sums = jnp.where(block_sums > jnp.finfo(block_sums.dtype).min, block_sums, jnp.nan)
    return block_sums[:, :, :, 0].sum(1)


def as_rows(table: Array) -> Array:
    """Turns a table that is shaped `(vectors, rows, lanes)` into one shaped `(rows, columns)`."""
    return table.transpose(1, 0, 2).reshape(table.shape[1], -1)


# Log weights.


def log_factors_in_runs(table: Array, sigmoids: Array) -> Array:
    """Returns `Σ log(1 + sigmoid(a)·expm1(l))` over the units, shaped `(vectors, rows, lanes)`.

    Args:
        table: `expm1(l)`, shaped `(vectors, blocks, terms, lanes)`.
        sigmoids: `sigmoid(a)`, shaped `(blocks, rows, terms)`.
    """
    return _log_factors(_unroll(table[:, :, None]), _unroll(sigmoids[None, ..., None]), RUN_LENGTH)


def log_factors_in_pairs(table: Array, sigmoids: Array) -> Array:
    """As `log_factors_in_runs`, for larger weights, at which only two factors fit in a float."""
    num_blocks, num_rows, block_size = sigmoids.shape
    num_vectors, _, _, lanes = table.shape
    if block_size > _MOST_FACTORS_IN_PAIRS:
        block_size //= 2
    sigmoids = sigmoids.reshape(num_blocks, num_rows, -1, block_size).transpose(0, 2, 1, 3)
    sigmoids = sigmoids.reshape(1, -1, num_rows, block_size, 1)
    table = table.reshape(num_vectors, -1, 1, block_size, lanes)
    return _log_factors(_unroll(table), _unroll(sigmoids), run_length=2)


def _log_factors(excesses: Sequence[Array], sigmoids: Sequence[Array], run_length: int) -> Array:
    one = sigmoids[0].dtype.type(1)
    factors = [
        lax.add(lax.mul(sigmoid, excess), one)
        for sigmoid, excess in zip(sigmoids, excesses, strict=True)
    ]
    starts = range(0, len(factors), run_length)
    runs = [tree_reduce(lax.mul, factors[start : start + run_length]) for start in starts]
    # XLA's log costs more than 16 factors, so all the runs of a block share one.
    return _sum_blocks(floats.log_of_large_product(runs))


def softplus_at_any_scale(inputs: Halves, lanes: int) -> Array:
    """Returns `Σ softplus(a + l)` over a few units, shaped `(high states, low states)`.

    It takes `softplus(x) = max(x, 0) + log(1 + exp(-|x|))`, with one log for each half of the
    units.
    """
    num_low, num_units = inputs.low.shape
    lows = _column_terms(inputs.low, num_units // 2, min(lanes, num_low))
    highs = _row_terms(inputs.high, num_units // 2)
    ramps = []
    tails = []
    for low, high in zip(lows, highs, strict=True):
        ramp, tail = floats.ramp_and_tail(lax.add(low, high))
        ramps.append(ramp)
        tails.append(tail)
    sums = tree_reduce(lax.add, ramps) + xp.log1p(tree_reduce(multiply_excesses, tails))
    return as_rows(_sum_blocks(sums))


# Derivatives. They need each unit's mean, which takes a division but no exponential:
#
#     sigmoid(a + l) = exp(l) / (exp(l) + exp(-a))


def odds(exp_low: Array, high_inputs: Array) -> Halves:
    """Returns `exp(l)` and `exp(-a)`, which are as the chances that a unit is on, and off.

    The second is clipped where the mean has long since rounded to 0.
    """
    largest = math.log(jnp.finfo(high_inputs.dtype).max) - 3
    return Halves(low=exp_low, high=xp.exp(jnp.minimum(-high_inputs, largest)))


def weighted_means(exp_low: Array, high_inputs: Array, weights: Array, lanes: int) -> Halves:
    """Returns `Σ weight · sigmoid(a + l)` for each low state, and for each high one.

    Args:
        exp_low: `exp(l)`, shaped `(low states, units)`.
        high_inputs: `a`, shaped `(high states, units)`.
        weights: Shaped `(high states, low states)`.
        lanes: The width of a vector.
    """
    # The loop multiplies two denominators, so each sum is scaled to the middle of the range.
    info = jnp.finfo(high_inputs.dtype)
    down = 2.0 ** (2 - info.maxexp // 2)
    up = 2.0 ** (info.maxexp // 4 - 2)
    # For a high state the mean is exp(a) / (exp(a) + exp(-l)), clipped where it has rounded to 1.
    exp_high = xp.exp(jnp.minimum(high_inputs, 3 - math.log(info.eps)))
    exp_minus_high = odds(exp_low, high_inputs).high
    return Halves(
        low=_sum_fractions(weights.T, down * exp_low, down * exp_minus_high, lanes),
        high=_sum_fractions(weights, up * exp_high, up / exp_low, lanes),
    )


def _sum_fractions(weights: Array, on: Array, off: Array, lanes: int) -> Array:
    """Returns `Σ over k of weights[j, k] · on[j] / (on[j] + off[k])`, shaped as `on`.

    `on` and `off` have a column for each unit.
    """
    lanes = math.gcd(lanes, on.shape[1])
    block_size = min(_MOST_MEANS, len(off))
    numerators = _row_terms(weights, block_size)
    off_terms = _transposed_column_terms(off, block_size, lanes)
    on_for_all = _same_for_all_terms(on, lanes)
    denominators = [lax.add(term, on_for_all) for term in off_terms]
    # a/b + c/d = (a·d + c·b) / (b·d), which halves the divisions.
    pairs = zip(
        numerators[::2], denominators[::2], numerators[1::2], denominators[1::2], strict=True
    )
    fractions = [
        lax.div(lax.add(lax.mul(a, d), lax.mul(c, b)), lax.mul(b, d)) for a, b, c, d in pairs
    ]
    return on * as_rows(_sum_blocks(tree_reduce(lax.add, fractions)))


def change_of_softplus(odds: Halves, input_changes: Halves, lanes: int) -> Array:
    """Returns `Σ mean · change of input` over the units, shaped `(high states, low states)`."""
    num_units = odds.low.shape[1]
    most_units = min(_MOST_CHANGES_OF_SOFTPLUS, num_units // 2)
    block_size = max(size for size in range(1, most_units + 1) if num_units % size == 0)
    operands = zip(
        _column_terms(odds.low, block_size, lanes),
        _column_terms(input_changes.low, block_size, lanes),
        _row_terms(odds.high, block_size),
        _row_terms(input_changes.high, block_size),
        strict=True,
    )
    terms = [
        lax.mul(lax.div(on, lax.add(on, off)), lax.add(low_change, high_change))
        for on, low_change, off, high_change in operands
    ]
    return as_rows(_sum_blocks(tree_reduce(lax.add, terms)))


def change_of_weighted_means(
    odds: Halves, input_changes: Halves, weights: Array, weight_changes: Array, lanes: int
) -> Halves:
    """Returns the derivative of `weighted_means`, for changes in the inputs and in the weights.

    Each of its terms is `mean · (change of weight + weight · (1 - mean) · change of input)`.
    """
    lanes = math.gcd(lanes, odds.low.shape[1])

    def sum_for_each(rows_are_low: bool, weights: Array, weight_changes: Array) -> Array:
        row_odds, term_odds = odds if rows_are_low else reversed(odds)
        row_changes, term_changes = input_changes if rows_are_low else reversed(input_changes)
        block_size = min(_MOST_CHANGES_OF_MEANS, len(term_odds))
        operands = zip(
            _row_terms(weights, block_size),
            _row_terms(weight_changes, block_size),
            _transposed_column_terms(term_odds, block_size, lanes),
            _transposed_column_terms(term_changes, block_size, lanes),
            strict=True,
        )
        of_row = _same_for_all_terms(row_odds, lanes)
        row_change = _same_for_all_terms(row_changes, lanes)
        terms = []
        for weight, weight_change, of_term, term_change in operands:
            inverse = lax.div(of_row.dtype.type(1), lax.add(of_row, of_term))
            on = of_row if rows_are_low else of_term
            off = of_term if rows_are_low else of_row
            weight_if_off = lax.mul(weight, lax.mul(off, inverse))
            from_input = lax.mul(weight_if_off, lax.add(row_change, term_change))
            terms.append(lax.mul(lax.mul(on, inverse), lax.add(weight_change, from_input)))
        return as_rows(_sum_blocks(tree_reduce(lax.add, terms)))

    return Halves(
        low=sum_for_each(True, weights.T, weight_changes.T),
        high=sum_for_each(False, weights, weight_changes),
    )
