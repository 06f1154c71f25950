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

from jrbm.exact.enumeration.kernels import fractions
from jrbm.exact.enumeration.kernels.columns import (
    NOWHERE,
    Columns,
    make_leftovers,
    plain_normalisers,
)
from jrbm.exact.enumeration.kernels.floats import (
    log1p,
    log_of_product,
    reduce,
    rise_and_tail,
    slices,
    sum_of_fusion,
)
from jrbm.exact.enumeration.kernels.plan import for_every_model
from jrbm.exact.enumeration.tiles import all_states
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot, sigmoid, softplus
from jrbm.runtime.trees import static_if_known

# How many factors are multiplied as plain floats: the fast choice, then one for larger weights.
RUN_LENGTHS = (8, 2)
# Longer hot loops run faster, until they no longer fit in one fusion, but take longer to compile.
# So only a sum with many terms gets a long one. A traced sum may be run many times over.
_MOST_UNITS_PER_LOG, _MOST_IN_A_SHORT_SUM, _MOST_IN_A_BRIEF_SUM = 112, 56, 16
_LONG_SUM, _BRIEF_SUM = 2**28, 2**23
# What a log, and storing it, cost in factors.
_COST_OF_A_LOG = 27
# With more units for each nat of log Z, rounding each factor near 1 would show.
_UNITS_PER_NAT = 50


def _layout(width: int, terms: int, is_traced: bool) -> tuple[int, int]:
    """The cheapest number of logs for each state, and of units for each log.

    A state takes at least two logs. With one, XLA drops the sum that ends the hot loop's fusion,
    and the loop runs up to four times slower.
    """
    most = _MOST_UNITS_PER_LOG if terms >= _LONG_SUM else _MOST_IN_A_SHORT_SUM
    most = most if is_traced or terms > _BRIEF_SUM else _MOST_IN_A_BRIEF_SUM
    sizes = range(RUN_LENGTHS[0], most + 1, RUN_LENGTHS[0])
    layouts = [(max(2, math.ceil(width / size)), size) for size in sizes]
    return min(layouts, key=lambda layout: layout[0] * (layout[1] + _COST_OF_A_LOG))


def _dealt_ranks(count: int) -> np.ndarray:
    """An order of ranks that gives each run of factors a like share of large spans."""
    ranks = np.arange(count, dtype=np.int32)
    pairs = np.stack([ranks, ranks[::-1]], axis=1)[: count // 2]
    return pairs.reshape(RUN_LENGTHS[0] // 2, -1, 2).transpose(1, 0, 2).ravel()


def _join(first: Array, second: Array) -> Array:
    """(1 + first)·(1 + second) - 1, with no rounding near 1."""
    return first + second + first * second


def _excess(rise_and_fall: Array, lanes: int) -> tuple[Array, Array]:
    """expm1(l) as two small tables to `_join`: for the bits within a lane, and for the others."""
    count = rise_and_fall.shape[1] // 2
    low, in_lane = all_states((2,) * count, rise_and_fall.dtype), 2 ** np.arange(count) < lanes
    parts = [(low[:lanes], in_lane), (low[::lanes], ~in_lane)]
    chosen = np.vstack([np.hstack([bits * own, (1 - bits) * own]) for bits, own in parts])
    table = xp.expm1(dot(chosen, rise_and_fall.T))
    return table[:lanes], table[lanes:]


class Factored(NamedTuple):
    columns: Columns
    places: Array
    kernel: Any  # an index into RUN_LENGTHS, or one past it if every unit is left out
    least: Array  # the least that the low bits can add to each unit's input
    inner: Array
    outer: Array
    packed: Array  # expm1(l), as (low / lanes, V / units per log, units per log, lanes)

    def inputs(self, high: Array) -> Array:
        """`a`, shaped `(high, V)`."""
        return self.columns.from_high(high) + self.least[None]

    def growth(self) -> Array:
        """exp(l), shaped `(low, V)`."""
        return ((1 + self.outer[:, None]) * (1 + self.inner[None])).reshape(-1, len(self.least))

    def log_normalisers(self, high: Array, total: Array) -> Array:
        return total + _log_normalisers(self, high)

    def sums(self, high: Array, weights: Array) -> Array:
        return self.columns.sums(high, *_weighted_means(self, high, weights))


def _count_out_of_range(spans: Array, limit: float) -> tuple[Array, Array]:
    """How many of the largest must go so that the rest fit in pairs, and how many can be on."""
    # A factor is at most exp(span). sigmoid(a) underflows near -limit, where exp(a + l) must still
    # be negligible.
    most = 0.69 * limit
    edges = np.array([-0.5, limit - most, limit / 2, most], spans.dtype)
    live, unfit, large, huge = (spans[None] > edges[:, None]).sum(1)
    return xp.where(large - huge <= len(spans) - unfit + huge, huge, large), live


def make_parts(columns: Columns, listed_bias: Array) -> list[Any]:
    width, tiling, info = len(columns.bias), columns.tiling, np.finfo(columns.bias.dtype)
    fixed, limit = xp.stop_gradient(columns), math.log(info.max) - 2
    never_on = fixed.bias < -(float(info.max) ** 0.5)
    spans = xp.where(never_on, -1, abs(fixed.weights[:, : tiling.low]).sum(1))
    ranked = xp.argsort(-spans, stable=True).astype(np.int32)
    count, live = _count_out_of_range(spans, limit)
    if width > _UNITS_PER_NAT:
        # Each factor is rounded near 1, which tells only if many add up to a log Z near 0.
        is_exact = live.astype(spans.dtype) <= _UNITS_PER_NAT * (
            1 + _least_log_z(fixed, xp.stop_gradient(listed_bias))
        )
        count = xp.where(for_every_model(is_exact), count, live)
    leftovers = make_leftovers(columns, ranked, count, _at_any_scale)

    layout = _layout(width, width << len(listed_bias), not xp.is_host(columns))
    ranks = _dealt_ranks(math.prod(layout)) + count.astype(np.int32)
    kept, places = columns.taken(xp.where(ranks < live, xp.rows_at(ranked, ranks), NOWHERE))
    low_weights = xp.stop_gradient(kept.weights[:, : tiling.low])
    both = xp.maximum(xp.concatenate([low_weights, -low_weights], axis=1), 0)
    # The largest sum of l over a run has a closed form.
    runs = both.reshape(-1, RUN_LENGTHS[0], 2, tiling.low).sum(1).max(1).sum(1)
    fits, is_empty = for_every_model(xp.stack([runs.max() < limit, count == live]))
    kernel = static_if_known(xp.where(is_empty, 2, xp.where(fits, 0, 1)))

    inner, outer = _excess(both, min(tiling.limits.lanes, 2**tiling.low))
    packed = _join(outer.reshape(-1, *layout, 1), inner.T.reshape(1, *layout, len(inner)))
    least = -both[:, tiling.low :].sum(1)
    return [Factored(kept, places, kernel, least, inner, outer, packed), *leftovers]


def _least_log_z(columns: Columns, own: Array) -> Array:
    """Two lower bounds: the state h = 0, and Jensen's with h drawn from its own biases."""
    pulls = dot(columns.weights, sigmoid(own))
    inputs = [
        xp.pad(columns.bias, (0, len(own)), constant_values=-np.inf),
        xp.append(columns.bias + pulls, own),
    ]
    return softplus(xp.stack(inputs)).sum(1).max()


def _log_of_runs(runs: list[Array]) -> Array:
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


def _log_factors(packed: Array, means: Array, run_length: int) -> Array:
    """Σ_i log(1 + sigmoid(a_i)·expm1(l_i)) for a tile, shaped `(low / lanes, high, lanes)`."""
    means, excess = means[None, :, :, :, None], packed[:, :, None]
    if run_length != RUN_LENGTHS[0]:
        # The rarely used kernel is kept short, because every traced program holds it.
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
def _log_normalisers(part: Factored, high: Array) -> Array:
    # A product for each group gives the hot loop's layout with no transpose, which would be slow.
    columns, groups = part.columns, part.packed.shape[1]
    weights = columns.weights[:, columns.tiling.low :].reshape(groups, -1, high.shape[1])
    inputs = dot(jnp.tile(high, (groups, 1, 1)), weights.mT)
    inputs += (columns.bias + part.least).reshape(groups, 1, -1)
    rises, tails = rise_and_tail(inputs)
    means = jnp.where(inputs > 0, 1, tails) / (1 + tails)
    kernels = [partial(_log_factors, part.packed, means, length) for length in RUN_LENGTHS]
    shape = len(part.outer), len(high), len(part.inner)
    logs = xp.switch(part.kernel, [*kernels, lambda: jnp.zeros_like(means, shape=shape)])
    return (rises + log1p(tails)).sum(2).sum(0)[:, None] + logs.transpose(1, 0, 2).reshape(
        len(high), -1
    )


def _changes(part: Factored, change: Factored, high: Array) -> tuple[Array, Array]:
    """Those of `l` and `a`. The tables follow from the columns, whose halves are linear."""
    return part.columns._replace(weights=change.columns.weights, bias=change.columns.bias).halves(
        high
    )


@_log_normalisers.defjvp
def _log_normalisers_jvp(primals: tuple[Factored, Array], tangents: Any) -> Any:
    (part, high), changes = primals, _changes(primals[0], tangents[0], primals[1])
    slope = fractions.change_of_normalisers(
        part.growth(), part.inputs(high), changes, len(part.inner)
    )
    return _log_normalisers(part, high), slope


@jax.custom_jvp
def _weighted_means(part: Factored, high: Array, weights: Array) -> tuple[Array, Array]:
    return fractions.weighted_means(part.growth(), part.inputs(high), weights, len(part.inner))


@_weighted_means.defjvp
def _weighted_means_jvp(primals: tuple[Factored, Array, Array], tangents: Any) -> Any:
    part, high, weights = primals
    changes = *_changes(part, tangents[0], high), tangents[2]
    slopes = fractions.change_of_means(
        part.growth(), part.inputs(high), weights, changes, len(part.inner)
    )
    return _weighted_means(*primals), slopes


@jax.custom_jvp
def _at_any_scale(columns: Columns, high: Array) -> Array:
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
