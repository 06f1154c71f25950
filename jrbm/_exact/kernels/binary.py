"""The factored kernel: a multiply-add and a multiply in place of each softplus.

A visible unit's input is `a + l`, where `l ≥ 0` comes from the low bits of the hidden state and `a`
from the rest. Then

    1 + exp(a + l) = (1 + exp(a)) · (1 + sigmoid(a) · expm1(l))

`expm1(l)` is one table for the whole sum, and the terms in `a` are computed once for each high
state. The factors of many units are multiplied before one log is taken.

The layouts suit XLA's CPU backend in JAX 0.10 to 0.12. Read the optimised HLO after any change:
each hot loop must stay a single elementwise fusion.

- Its innermost axis is one vector wide, which keeps its operands adjacent. Rows of 1,024 floats
  collide in the cache, and run two to three times slower.
- XLA's log costs more than 16 factors, hence the integer exponents.
- JAX 0.12 runs a loop that holds only elementwise work on one thread. So groups of units are an
  axis of the fusion, and not a `scan`.
- Compilation costs tens of milliseconds for each fusion, however small.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm._base import dot, sigmoid, softplus
from jrbm._exact.kernels.floats import log_of_product, reduce
from jrbm._exact.kernels.plan import for_every_model
from jrbm._exact.kernels.unfactored import Unfactored
from jrbm._exact.tiles import Tiling, all_states
from jrbm._layers import Binary

# How many factors are multiplied as plain floats: the fast choice, then one for larger weights.
RUN_LENGTHS = (8, 2)
_GROUP = 2 * RUN_LENGTHS[0]
# Longer loops than these no longer fit in one fusion.
_MAX_GROUPS_PER_LOG = 7
_FRACTIONS_PER_SUM = 32
# With more units for each nat of log Z, rounding each factor near 1 would show.
_UNITS_PER_NAT = 50


class Table(NamedTuple):
    """What all tiles share."""

    least_input: jax.Array  # (V,): b, plus the least that the low bits can add
    high_weights: jax.Array  # (V, units that are not low)
    excess: jax.Array  # (low, V): expm1(l)
    packed: jax.Array  # the same, as (low / lanes, V / units per log, units per log, lanes)


def _units_per_log(width: int) -> int:
    """The multiple of a group that wastes least, counting a log as one more group.

    A state takes at least two logs. With one, XLA drops the sum that ends the hot loop's fusion,
    and the loop runs up to four times slower.
    """
    groups = max(-(-width // _GROUP), 2)
    counts = range(min(_MAX_GROUPS_PER_LOG, groups - 1), 0, -1)
    return _GROUP * min(counts, key=lambda count: -(-groups // count) * (count + 1))


def _padded_width(width: int) -> int:
    return max(-(-width // _units_per_log(width)), 2) * _units_per_log(width)


def _deal(spans: jax.Array) -> jax.Array:
    """An order of the units that gives each run of factors a like share of large spans."""
    ranks = np.arange(len(spans))
    pairs = np.stack([ranks, ranks[::-1]], axis=1)[: len(spans) // 2]
    dealt = pairs.reshape(RUN_LENGTHS[0] // 2, -1, 2).transpose(1, 0, 2).ravel()
    return jnp.argsort(spans)[dealt]


def _excess(rise: jax.Array, fall: jax.Array, lanes: int) -> tuple[jax.Array, jax.Array]:
    """`Table.excess` and `Table.packed`, from small tables for a lane's bits and for the others."""
    width, count = rise.shape
    low, in_lane = all_states((2,) * count), 2 ** np.arange(count) < lanes
    parts = [(low[:lanes], in_lane), (low[::lanes], ~in_lane)]
    chosen = np.vstack([np.hstack([bits * own, (1 - bits) * own]) for bits, own in parts])
    spans = dot(jnp.asarray(chosen, rise.dtype), jnp.concatenate([rise, fall], axis=1).T)
    inner, outer = jnp.split(jnp.expm1(spans), [lanes])

    def join(first: jax.Array, second: jax.Array) -> jax.Array:
        return first + second + first * second

    shape = -1, width // _units_per_log(width), _units_per_log(width)
    packed = join(outer.reshape(*shape, 1), inner.T.reshape(*shape, lanes))
    return join(outer[:, None], inner[None]).reshape(-1, width), packed


def invert(order: jax.Array) -> jax.Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


class Factored(NamedTuple):
    table: Table
    fallback: Unfactored
    kernel: jax.Array  # an index into RUN_LENGTHS, or one past it for the fallback
    places: jax.Array

    def log_normalisers(self, high: jax.Array) -> jax.Array:
        table, inputs = self.table, _high_inputs(self.table, high)
        means = sigmoid(inputs).reshape(len(high), table.packed.shape[1], -1).transpose(1, 0, 2)
        from_high = softplus(inputs).sum(1, keepdims=True)

        def factored(run_length: int) -> jax.Array:
            logs = _log_factors(table, means, run_length)
            return from_high + logs.transpose(1, 0, 2).reshape(len(high), -1)

        kernels = [partial(factored, length) for length in RUN_LENGTHS]
        return lax.switch(self.kernel, [*kernels, partial(self.fallback.log_normalisers, high)])

    def weighted_means(self, high: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        kernels = partial(_weighted_means, self.table), self.fallback.weighted_means
        return lax.cond(self.kernel < len(RUN_LENGTHS), *kernels, high, weights)


def make_part(
    layer: Binary, weights: jax.Array, bias: jax.Array, listed_bias: jax.Array, tiling: Tiling
) -> Factored:
    width, floor = len(bias), -(float(jnp.finfo(bias.dtype).max) ** 0.5)
    padding = (0, _padded_width(width) - width)
    weights = jnp.pad(jnp.where(bias[:, None] < floor, 0, weights), (padding, (0, 0)))
    order = _deal(jnp.abs(weights[:, : tiling.low]).sum(1))
    weights, bias = weights[order], jnp.pad(bias, padding, constant_values=-jnp.inf)[order]
    table, usable = _make_table(weights, bias, tiling)
    usable &= _rounding_is_negligible(weights, bias, listed_bias)
    fallback = Unfactored(layer.resized(len(bias)), weights, bias, tiling)
    return Factored(table, fallback, (~for_every_model(usable)).sum(), invert(order)[:width])


def _make_table(weights: jax.Array, bias: jax.Array, tiling: Tiling) -> tuple[Table, jax.Array]:
    """The table, and for each of `RUN_LENGTHS` whether the kernel is in range with it."""
    low_weights, high_weights = jnp.split(weights, [tiling.low], axis=1)
    rise, fall = jnp.maximum(low_weights, 0), jnp.maximum(-low_weights, 0)
    excesses = _excess(rise, fall, min(tiling.limits.lanes, 2**tiling.low))
    table = Table(bias - fall.sum(1), high_weights, *excesses)

    # A factor is at most exp(l), and the largest sum of l over a run has a closed form.
    limit = math.log(jnp.finfo(rise.dtype).max) - 2

    def largest_sums(length: int) -> jax.Array:
        runs = (x.reshape(-1, length, x.shape[1]).sum(1) for x in (rise, fall))
        return jnp.repeat(jnp.maximum(*runs).sum(1), length)

    # sigmoid(a) underflows near -limit, where exp(a + l) must still be negligible.
    needs = [jnp.maximum(largest_sums(length), largest_sums(1) / 0.69) for length in RUN_LENGTHS]
    return table, jnp.stack(needs).max(1) < limit


def _rounding_is_negligible(weights: jax.Array, bias: jax.Array, own: jax.Array) -> jax.Array:
    """Each factor is rounded near 1, which tells only if many units add up to a log Z near 0."""
    # Two lower bounds on log Z: the state h = 0, and Jensen's with h drawn from its own biases.
    hidden = jnp.stack([jnp.zeros_like(own), sigmoid(own)], axis=1)
    bounds = softplus(bias[:, None] + dot(weights, hidden)).sum(0)
    least_log_z = jnp.maximum(bounds[0], bounds[1] + softplus(own).sum())
    return (weights != 0).any(1).sum() <= _UNITS_PER_NAT * (1 + least_log_z)


def _slices(array: jax.Array) -> Sequence[jax.Array]:
    """The entries along axis 3, which a hot loop unrolls. Each keeps that axis, with length 1."""
    return lax.split(array, [1] * array.shape[3], axis=3)


def _sum_of_fusion(terms: jax.Array) -> jax.Array:
    """Sums over axis 1, and drops the unrolled axis.

    The select changes no value that matters. Without it XLA's CPU backend pulls the end of the hot
    loop into the reduction, and computes the rest once for each operand: five times slower.
    """
    return jnp.where(terms > -1, terms, jnp.nan)[:, :, :, 0].sum(1)


def _log_of_runs(runs: list[jax.Array]) -> jax.Array:
    """log Π runs, for finite runs ≥ 1, whose product may overflow.

    Two runs fit in a float if one is first moved to the bottom of its range.
    """
    dtype = runs[0].dtype
    info, integer = jnp.finfo(dtype), np.dtype(f"int{8 * dtype.itemsize}").type
    lowered = [lax.sub(run.view(integer), integer(-info.minexp << info.nmant)) for run in runs[::2]]
    pairs = [lax.mul(low.view(dtype), run) for low, run in zip(lowered, runs[1::2], strict=True)]
    return log_of_product(pairs, shift=-info.minexp)


def _high_inputs(table: Table, high: jax.Array) -> jax.Array:
    """`a`, shaped `(high, V)`."""
    return table.least_input[None] + dot(high, table.high_weights.T)


def _log_factors(table: Table, means: jax.Array, run_length: int) -> jax.Array:
    """Σ_i log(1 + sigmoid(a_i)·expm1(l_i)) for a tile, shaped `(low / lanes, high, lanes)`."""
    means, excess = means[None, :, :, :, None], table.packed[:, :, None]
    if run_length != RUN_LENGTHS[0]:
        # The rarely used kernel is kept short, because it is compiled on every first call.
        _, _, high, _, _ = means.shape
        means = means.reshape(-1, high, means.shape[3] // _GROUP, _GROUP).transpose(0, 2, 1, 3)
        means = means.reshape(1, -1, high, _GROUP, 1)
        excess = excess.reshape(len(excess), -1, 1, _GROUP, excess.shape[4])
    one = means.dtype.type(1)
    pairs = zip(_slices(means), _slices(excess), strict=True)
    factors = [lax.add(lax.mul(mean, rise), one) for mean, rise in pairs]
    starts = range(0, len(factors), run_length)
    runs = [reduce(lax.mul, factors[start : start + run_length]) for start in starts]
    return _sum_of_fusion(_log_of_runs(runs))


def _sum_fractions(weights: jax.Array, own: jax.Array, other: jax.Array, lanes: int) -> jax.Array:
    """Σ_k weights[j, k] · own[j] / (own[j] + other[k]), for each j and each unit.

    Fractions are added in pairs, which halves the divisions. So the square of a denominator must
    be in range.
    """
    rows, terms = weights.shape
    count, lanes = min(_FRACTIONS_PER_SUM, terms), math.gcd(lanes, own.shape[1])
    # The axes are: block of units, block of k, j, k within its block, unit within its block.
    above = _slices(weights.reshape(1, rows, -1, count, 1).transpose(0, 2, 1, 3, 4))
    others = _slices(other.reshape(terms // count, 1, count, -1, lanes).transpose(3, 0, 1, 2, 4))
    owns = own.reshape(rows, 1, -1, 1, lanes).transpose(2, 1, 0, 3, 4)
    below = [lax.add(each, owns) for each in others]
    pairs = [
        lax.div(lax.add(lax.mul(a, d), lax.mul(c, b)), lax.mul(b, d))
        for a, b, c, d in zip(above[::2], below[::2], above[1::2], below[1::2], strict=True)
    ]
    return own * _sum_of_fusion(reduce(lax.add, pairs)).transpose(1, 0, 2).reshape(rows, -1)


def _weighted_means(
    table: Table, high: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Sums of weight × p(v = 1 | h): for each low state `(low, V)`, and each high `(high, V)`.

    That probability is `exp(l) / (exp(l) + exp(-a))`, and also `exp(a) / (exp(a) + exp(-l))`.
    Neither form subtracts. `a` is clipped where the probability has rounded to 0 or 1, and each
    form is scaled to the middle of the range.
    """
    inputs, growth = _high_inputs(table, high), 1 + table.excess
    info, lanes = jnp.finfo(inputs.dtype), table.packed.shape[3]
    down, up = 2.0 ** (2 - info.maxexp // 2), 2.0 ** (info.maxexp // 4 - 2)
    odds = jnp.exp(jnp.minimum(inputs, 3 - math.log(info.eps)))
    odds_against = jnp.exp(jnp.minimum(-inputs, math.log(info.max) - 3))
    by_low = _sum_fractions(weights.T, down * growth, down * odds_against, lanes)
    return by_low, _sum_fractions(weights, up * odds, up / growth, lanes)
