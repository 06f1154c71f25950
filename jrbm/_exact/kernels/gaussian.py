"""The Gaussian kernel: one multiply-add for each state, inside a matrix product.

With the visible layer integrated out, a state's log weight is a quadratic in `h`. Cut its bits into
high, middle and low ones. Every term involves at most two of the three, so

    Σ over middle of weight[high, middle, low] = R[high, low] · (P @ Q)[high, low]

where P, Q and R hold the exponentials of each pair's terms. Rows of P and columns of Q are scaled
to a maximum of 1. Whether underflow could have lost anything is known after the product, and then
the tile is summed again in logs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._base import dot, random
from jrbm._exact.kernels.batches import model_by_model
from jrbm._exact.kernels.columns import Columns
from jrbm._exact.kernels.floats import quotient
from jrbm._exact.kernels.plan import Sides
from jrbm._exact.tiles import Limits, Tiling, all_states, columns_per_tile

# Bounds the memory in which samples choose their middle bits.
_DRAWS_AT_ONCE = 1024


class _Tables(NamedTuple):
    log_p: jax.Array  # (high, middle), with each row's maximum at 0
    log_r: jax.Array  # (high, low)
    product: jax.Array  # P @ Q
    top: jax.Array  # the largest of `log_r`
    total: jax.Array  # the tile's weight, over exp(top)
    margin: jax.Array  # below 0 if underflow may have lost something


def _redo_if_lost(
    redo: Callable[..., Any], margin: jax.Array, fast: Any, *tables: jax.Array
) -> Any:
    return lax.cond(margin < 0, lambda: redo(*tables), lambda: fast)


def _log_weights_in_logs(log_p: jax.Array, log_q: jax.Array, log_r: jax.Array) -> jax.Array:
    return log_r + lax.map(lambda row: jax.nn.logsumexp(row[:, None] + log_q, axis=0), log_p)


def _log_z_in_logs(*tables: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(_log_weights_in_logs(*tables))


def _pairs_in_logs(log_p: jax.Array, log_q: jax.Array, weights: jax.Array) -> Any:
    def add_row(total: jax.Array, row: Any) -> tuple[jax.Array, jax.Array]:
        terms = row[1][None] * jax.nn.softmax(row[0][:, None] + log_q, axis=0)
        return total + terms, terms.sum(1)

    return lax.scan(add_row, jnp.zeros_like(weights, shape=log_q.shape), (log_p, weights))


class Cube(NamedTuple):
    """The listed units are, in order: low, high, those of a tile's number, and middle."""

    tiling: Tiling
    model: Sides
    couplings: jax.Array  # WᵀW
    fields: jax.Array
    log_q: jax.Array  # (middle, low), with each column's maximum at 0
    q: jax.Array
    low_terms: jax.Array  # the low states' own log weights, and what was taken out of Q

    @property
    def _ranges(self) -> tuple[slice, slice, slice]:
        low, end = self.tiling.low, len(self.tiling.sizes)
        return slice(low), slice(low, end), slice(end, None)

    def _states(self, tile: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        dtype = self.fields.dtype
        middle = jnp.asarray(all_states((2,) * self.tiling.middle), dtype)
        return self.tiling.low_states(dtype), self.tiling.high_states(tile, dtype), middle

    def _own(self, states: jax.Array, units: slice) -> jax.Array:
        pulls = self.fields[None, units] + dot(states, self.couplings[units, units]) / 2
        return (states * pulls).sum(1)

    def _pairs(self, first: jax.Array, rows: slice, second: jax.Array, columns: slice) -> jax.Array:
        return dot(dot(first, self.couplings[rows, columns]), second.T)

    def _tables(self, tile: jax.Array) -> _Tables:
        (low, high, middle), (lows, highs, middles) = self._states(tile), self._ranges
        log_p = self._pairs(high, highs, middle, middles) + self._own(middle, middles)[None]
        peaks = lax.stop_gradient(log_p).max(1, keepdims=True)
        high_terms = self._own(high, highs)[:, None] + peaks
        log_r = self._pairs(high, highs, low, lows) + (high_terms + self.low_terms[None])
        product, top = dot(jnp.exp(log_p - peaks), self.q), lax.stop_gradient(log_r).max()
        total = (jnp.exp(log_r - top) * product).sum(1).sum()
        # Underflow takes less than `tiny` from each state.
        info = jnp.finfo(total.dtype)
        least = float(info.tiny) / float(info.eps) * log_r.size * len(middle)
        return _Tables(
            log_p - peaks, log_r, jnp.maximum(product, info.tiny), top, total, total - least
        )

    def _checked(
        self, redo: Callable[..., Any], tables: _Tables, fast: Any, last: jax.Array
    ) -> Any:
        checked = partial(_redo_if_lost, redo)
        return model_by_model(checked, tables.margin, fast, tables.log_p, self.log_q, last)

    def log_z(self, tile: jax.Array) -> jax.Array:
        tables = self._tables(tile)
        return self._checked(
            _log_z_in_logs, tables, tables.top + jnp.log(tables.total), tables.log_r
        )

    def log_weights(self, tile: jax.Array) -> jax.Array:
        tables = self._tables(tile)
        fast = tables.log_r + jnp.log(tables.product)
        return self._checked(_log_weights_in_logs, tables, fast, tables.log_r)

    def sums(self, tile: jax.Array, weights: jax.Array) -> jax.Array:
        """Σ weight × h·hᵀ, from the weight of each pair of parts."""
        tables, (low, high, middle) = self._tables(tile), self._states(tile)
        p, r = jnp.exp(tables.log_p), quotient(weights, tables.product)
        fast = self.q * dot(p.T, r), p * dot(r, self.q.T)
        middle_low, high_middle = self._checked(_pairs_in_logs, tables, fast, weights)
        shares = weights.sum(0), weights.sum(1), high_middle.sum(0)
        ll, hh, mm = (
            dot(x.T * w[None], x) for x, w in zip((low, high, middle), shares, strict=True)
        )
        hl, hm = dot(high.T, dot(weights, low)), dot(high.T, dot(high_middle, middle))
        ml = dot(middle.T, dot(middle_low, low))
        return jnp.block([[ll, hl.T, ml.T], [hl, hh, hm], [ml, hm.T, mm]])

    def no_sums(self) -> jax.Array:
        return jnp.zeros(self.couplings.shape, self.couplings.dtype)

    def gradient(self, sums: jax.Array) -> tuple[jax.Array, ...]:
        weights, bias, means = self.model.weights, self.model.summed_bias, jnp.diag(sums)
        return jnp.outer(bias, means) + dot(weights, sums), bias + dot(weights, means), means

    def states_at(self, seeds: jax.Array, tiles: jax.Array, places: jax.Array) -> jax.Array:
        middle, middles = self._states(jnp.int32(0))[2], self._ranges[2]
        outer = self.tiling.states_at(tiles, places, middle.dtype)

        def choose(draw: tuple[jax.Array, jax.Array]) -> jax.Array:
            pairs = self._pairs(draw[1], slice(len(draw[1])), middle, middles)
            return random.choose(draw[0], pairs + self._own(middle, middles))

        chosen = lax.map(choose, (seeds, outer), batch_size=_DRAWS_AT_ONCE)
        return jnp.hstack([outer, middle[chosen]])


def make_plan(model: Sides, limits: Limits, num_devices: int) -> Cube:
    weights, bias, num_units = model.weights, model.summed_bias, len(model.listed_bias)
    # A product is cheapest, beside the work on its three tables, when they are alike in size.
    middle = min(math.ceil(num_units / 3), limits.product_bits)
    sizes = (2,) * (num_units - middle)
    bits = columns_per_tile(sizes, 2 * limits.product_bits - 1, num_devices)
    low = min(math.ceil(bits / 2), limits.product_bits)
    tiling = Tiling(sizes, low, bits - low, limits, middle)

    fields, unset = model.listed_bias + dot(bias, weights), jnp.zeros(())
    cube = Cube(tiling, model, dot(weights.T, weights), fields, unset, unset, unset)
    (low_states, _, middle_states), (lows, _, middles) = cube._states(jnp.int32(0)), cube._ranges
    log_q = cube._pairs(middle_states, middles, low_states, lows)
    peaks = lax.stop_gradient(log_q).max(0)
    low_terms = cube._own(low_states, lows) + peaks + jnp.square(bias).sum() / 2
    log_q -= peaks[None]
    return cube._replace(log_q=log_q, q=jnp.exp(log_q), low_terms=low_terms)


class Quadratic(NamedTuple):
    """The part for Gaussian columns beside others, where each state needs a weight of its own."""

    columns: Columns
    places: jax.Array
    left_out: None = None

    def log_normalisers(self, high: jax.Array) -> jax.Array:
        tiling, (from_low, from_high) = self.columns.tiling, self.columns.halves(high)
        pulls = dot(from_high, self.columns.weights[:, : tiling.low])
        own = jnp.square(from_high).sum(1)[:, None] + jnp.square(from_low).sum(1)[None]
        return own / 2 + dot(pulls, tiling.low_states(high.dtype).T)

    def weighted_means(self, high: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        from_low, from_high = self.columns.halves(high)
        by_low = weights.sum(0)[:, None] * from_low + dot(weights.T, from_high)
        return by_low, weights.sum(1)[:, None] * from_high + dot(weights, from_low)


def make_part(columns: Columns, listed_bias: jax.Array) -> Quadratic:
    return Quadratic(columns, jnp.arange(len(columns.bias)))
