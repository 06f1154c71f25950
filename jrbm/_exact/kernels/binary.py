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
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm._base import dot, sigmoid, softplus
from jrbm._exact.kernels import fractions
from jrbm._exact.kernels.batches import for_every_model
from jrbm._exact.kernels.columns import Columns
from jrbm._exact.kernels.floats import (
    log1p,
    log_of_product,
    reduce,
    rise_and_tail,
    slices,
    sum_of_fusion,
)
from jrbm._exact.kernels.leftovers import plain_normalisers
from jrbm._exact.tiles import all_states

# How many factors are multiplied as plain floats: the fast choice, then one for larger weights.
RUN_LENGTHS = (8, 2)
# Longer hot loops run faster, until they no longer fit in one fusion, but take longer to compile.
# So only a sum with many terms gets the longer one.
_MOST_UNITS_PER_LOG, _MOST_IN_A_SHORT_SUM, _LONG_SUM = 112, 56, 2**28
# What a log, and storing it, cost in factors.
_COST_OF_A_LOG = 27
# With more units for each nat of log Z, rounding each factor near 1 would show.
_UNITS_PER_NAT = 50


def _layout(width: int, num_units: int) -> tuple[int, int]:
    """The cheapest number of logs for each state, and of units for each log.

    A state takes at least two logs. With one, XLA drops the sum that ends the hot loop's fusion,
    and the loop runs up to four times slower.
    """
    most = _MOST_UNITS_PER_LOG if width << num_units >= _LONG_SUM else _MOST_IN_A_SHORT_SUM
    sizes = range(RUN_LENGTHS[0], most + 1, RUN_LENGTHS[0])
    layouts = [(max(2, math.ceil(width / size)), size) for size in sizes]
    return min(layouts, key=lambda layout: layout[0] * (layout[1] + _COST_OF_A_LOG))


def _deal(spans: jax.Array) -> jax.Array:
    """An order of the units that gives each run of factors a like share of large spans."""
    ranks = np.arange(len(spans))
    pairs = np.stack([ranks, ranks[::-1]], axis=1)[: len(spans) // 2]
    dealt = pairs.reshape(RUN_LENGTHS[0] // 2, -1, 2).transpose(1, 0, 2).ravel()
    return jnp.argsort(spans)[dealt]


def _join(first: jax.Array, second: jax.Array) -> jax.Array:
    """(1 + first)·(1 + second) - 1, with no rounding near 1."""
    return lax.add(lax.add(first, second), lax.mul(first, second))


def _excess(rise: jax.Array, fall: jax.Array, lanes: int) -> tuple[jax.Array, jax.Array]:
    """expm1(l) as two small tables to `_join`: for the bits within a lane, and for the others."""
    count = rise.shape[1]
    low, in_lane = all_states((2,) * count), 2 ** np.arange(count) < lanes
    parts = [(low[:lanes], in_lane), (low[::lanes], ~in_lane)]
    chosen = np.vstack([np.hstack([bits * own, (1 - bits) * own]) for bits, own in parts])
    spans = dot(jnp.asarray(chosen, rise.dtype), jnp.concatenate([rise, fall], axis=1).T)
    inner, outer = jnp.split(jnp.expm1(spans), [lanes])
    return inner, outer


def invert(order: jax.Array) -> jax.Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


class Factored(NamedTuple):
    columns: Columns
    places: jax.Array
    left_out: jax.Array
    kernel: jax.Array  # an index into RUN_LENGTHS, or one past it if every unit is left out
    least: jax.Array  # the least that the low bits can add to each unit's input
    inner: jax.Array
    outer: jax.Array
    packed: jax.Array  # expm1(l), as (low / lanes, V / units per log, units per log, lanes)

    def inputs(self, high: jax.Array) -> jax.Array:
        """`a`, shaped `(high, V)`."""
        return self.columns.from_high(high) + self.least[None]

    def growth(self) -> jax.Array:
        """exp(l), shaped `(low, V)`."""
        return ((1 + self.outer[:, None]) * (1 + self.inner[None])).reshape(-1, len(self.least))

    def log_normalisers(self, high: jax.Array) -> jax.Array:
        return _log_normalisers(self, high)

    def weighted_means(self, high: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _weighted_means(self, high, weights)

    @staticmethod
    def at_any_scale(columns: Columns, high: jax.Array) -> jax.Array:
        return _at_any_scale(columns, high)


def _out_of_range(spans: jax.Array, limit: float) -> jax.Array:
    """Units to leave out, so that the rest fit in pairs. A factor is at most `exp(span)`."""
    # sigmoid(a) underflows near -limit, where exp(a + l) must still be negligible.
    most = 0.69 * limit
    is_large, is_partner = spans > limit / 2, (spans < limit - most) | (spans > most)
    return jnp.where((is_large & ~is_partner).sum() <= is_partner.sum(), spans > most, is_large)


def make_part(columns: Columns, listed_bias: jax.Array) -> Factored:
    width, tiling, info = len(columns.bias), columns.tiling, jnp.finfo(columns.bias.dtype)
    limit, spans = math.log(info.max) - 2, jnp.abs(columns.weights[:, : tiling.low]).sum(1)
    never_on = columns.bias < -(float(info.max) ** 0.5)
    is_rounded = ~for_every_model(_rounding_is_negligible(columns.blanked(never_on), listed_bias))
    left_out = (_out_of_range(spans, limit) | is_rounded) & ~never_on
    blank = left_out | never_on
    layout = _layout(width, len(listed_bias))
    order = _deal(jnp.pad(jnp.where(blank, 0, spans), (0, math.prod(layout) - width)))
    columns = columns.blanked(blank).padded(len(order)).taken(order)

    low_weights = lax.stop_gradient(columns.weights[:, : tiling.low])
    rise, fall = jnp.maximum(low_weights, 0), jnp.maximum(-low_weights, 0)
    # The largest sum of l over a run has a closed form.
    runs = (x.reshape(-1, RUN_LENGTHS[0], tiling.low).sum(1) for x in (rise, fall))
    fits, is_empty = for_every_model(
        jnp.stack([jnp.maximum(*runs).sum(1).max() < limit, blank.all()])
    )
    kernel = jnp.where(is_empty, 2, jnp.where(fits, 0, 1))

    inner, outer = _excess(rise, fall, min(tiling.limits.lanes, 2**tiling.low))
    packed = _join(outer.reshape(-1, *layout, 1), inner.T.reshape(1, *layout, len(inner)))
    return Factored(
        columns, invert(order)[:width], left_out, kernel, -fall.sum(1), inner, outer, packed
    )


def _rounding_is_negligible(columns: Columns, own: jax.Array) -> jax.Array:
    """Each factor is rounded near 1, which tells only if many units add up to a log Z near 0."""
    # Two lower bounds on log Z: the state h = 0, and Jensen's with h drawn from its own biases.
    hidden = jnp.stack([jnp.zeros_like(own), sigmoid(own)], axis=1)
    bounds = softplus(columns.bias[:, None] + dot(columns.weights, hidden)).sum(0)
    least_log_z = jnp.maximum(bounds[0], bounds[1] + softplus(own).sum())
    return (columns.weights != 0).any(1).sum(dtype=columns.weights.dtype) <= _UNITS_PER_NAT * (
        1 + least_log_z
    )


def _log_of_runs(runs: list[jax.Array]) -> jax.Array:
    """log Π runs, for finite runs ≥ 1, whose product may overflow.

    Two runs fit in a float if one is first moved to the bottom of its range.
    """
    dtype = runs[0].dtype
    info, integer = jnp.finfo(dtype), np.dtype(f"int{8 * dtype.itemsize}").type
    lowering, pairs = integer(-info.minexp << info.nmant), zip(runs[::2], runs[1::2], strict=False)
    products = [
        lax.mul(lax.sub(one.view(integer), lowering).view(dtype), other) for one, other in pairs
    ]
    return log_of_product(products + runs[2 * len(products) :], -info.minexp * len(products))


def _log_factors(packed: jax.Array, means: jax.Array, run_length: int) -> jax.Array:
    """Σ_i log(1 + sigmoid(a_i)·expm1(l_i)) for a tile, shaped `(low / lanes, high, lanes)`."""
    means, excess = means[None, :, :, :, None], packed[:, :, None]
    if run_length != RUN_LENGTHS[0]:
        # The rarely used kernel is kept short, because it is compiled on every first call.
        _, _, high, size, _ = means.shape
        size //= 2 if size > _MOST_IN_A_SHORT_SUM else 1
        means = means.reshape(means.shape[1], high, -1, size).transpose(0, 2, 1, 3)
        means = means.reshape(1, -1, high, size, 1)
        excess = excess.reshape(len(excess), -1, 1, size, excess.shape[4])
    one = means.dtype.type(1)
    pairs = zip(slices(means), slices(excess), strict=True)
    factors = [lax.add(lax.mul(mean, rise), one) for mean, rise in pairs]
    starts = range(0, len(factors), run_length)
    runs = [reduce(lax.mul, factors[start : start + run_length]) for start in starts]
    return sum_of_fusion(_log_of_runs(runs))


@jax.custom_jvp
def _log_normalisers(part: Factored, high: jax.Array) -> jax.Array:
    # A product for each group gives the hot loop's layout with no transpose, which would be slow.
    columns, groups = part.columns, part.packed.shape[1]
    weights = columns.weights[:, columns.tiling.low :].reshape(groups, -1, high.shape[1])
    inputs = dot(jnp.tile(high, (groups, 1, 1)), weights.mT)
    inputs += (columns.bias + part.least).reshape(groups, 1, -1)
    rises, tails = rise_and_tail(inputs)
    means = jnp.where(inputs > 0, 1, tails) / (1 + tails)
    kernels = [partial(_log_factors, part.packed, means, length) for length in RUN_LENGTHS]
    shape = len(part.outer), len(high), len(part.inner)
    logs = lax.switch(part.kernel, [*kernels, lambda: jnp.zeros_like(means, shape=shape)])
    return (rises + log1p(tails)).sum(2).sum(0)[:, None] + logs.transpose(1, 0, 2).reshape(
        len(high), -1
    )


def _changes(part: Factored, change: Factored, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Those of `l` and `a`. The tables follow from the columns, whose halves are linear."""
    return part.columns._replace(weights=change.columns.weights, bias=change.columns.bias).halves(
        high
    )


@_log_normalisers.defjvp
def _log_normalisers_jvp(primals: tuple[Factored, jax.Array], tangents: Any) -> Any:
    (part, high), changes = primals, _changes(primals[0], tangents[0], primals[1])
    slope = fractions.change_of_normalisers(
        part.growth(), part.inputs(high), changes, len(part.inner)
    )
    return _log_normalisers(part, high), slope


@jax.custom_jvp
def _weighted_means(
    part: Factored, high: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return fractions.weighted_means(part.growth(), part.inputs(high), weights, len(part.inner))


@_weighted_means.defjvp
def _weighted_means_jvp(primals: tuple[Factored, jax.Array, jax.Array], tangents: Any) -> Any:
    part, high, weights = primals
    changes = *_changes(part, tangents[0], high), tangents[2]
    slopes = fractions.change_of_means(
        part.growth(), part.inputs(high), weights, changes, len(part.inner)
    )
    return _weighted_means(*primals), slopes


@jax.custom_jvp
def _at_any_scale(columns: Columns, high: jax.Array) -> jax.Array:
    """softplus(x) = max(x, 0) + log(1 + exp(-|x|)), with one log for many units."""
    from_low, from_high = columns.halves(high)
    lanes = min(columns.tiling.limits.lanes, len(from_low))
    # The axes are: block of low states, half of the units, high state, unit, lane.
    lows = from_low.reshape(len(from_low) // lanes, lanes, 2, 1, -1).transpose(0, 2, 3, 4, 1)
    highs = from_high.reshape(1, len(high), 2, -1, 1).transpose(0, 2, 1, 3, 4)
    pairs = zip(slices(lows), slices(highs), strict=True)
    rises, tails = zip(*(rise_and_tail(lax.add(*pair)) for pair in pairs), strict=True)
    logs = reduce(lax.add, rises) + jnp.log1p(reduce(_join, tails))
    return sum_of_fusion(logs).transpose(1, 0, 2).reshape(len(high), -1)


@_at_any_scale.defjvp
def _at_any_scale_jvp(primals: Any, tangents: Any) -> Any:
    # max and abs have the wrong slopes at 0.
    return jax.jvp(plain_normalisers, primals, tangents)
