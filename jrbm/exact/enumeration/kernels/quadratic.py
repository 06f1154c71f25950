"""The Gaussian kernel: one multiply-add for each state, inside a matrix product.

With the visible layer integrated out, a state's log weight is a quadratic in `h`. Cut its bits into
high, middle and low ones. Every term involves at most two of the three, so

    Σ over middle of weight[high, middle, low] = R[high, low] · (P @ Q)[high, low]

where P, Q and R hold the exponentials of each pair's terms. Rows of P and columns of Q are scaled
to a maximum of 1. Whether underflow could have lost anything is known after the product, and then
the rows in doubt are summed again in logs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jrbm.exact.enumeration.kernels.floats import quotient
from jrbm.exact.enumeration.kernels.plan import model_by_model
from jrbm.exact.enumeration.tiles import Limits, Tiling, all_states, columns_per_tile
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import suits_host
from jrbm.runtime.maths import dot, logsumexp, softmax
from jrbm.runtime.trees import static_if_known

# Bounds the memory in which samples choose their middle bits.
_DRAWS_AT_ONCE = 1024
# NumPy takes as long as for one exponential for so many states, and for so few entries of a tile.
_STATES_PER_TERM, _TERMS_PER_ENTRY = 32, 4
# The mean of -log Q at which a row's sum is close to its best state, and seldom underflows.
_SHARP_DEPTH = 40.0


class QuadraticForm(NamedTuple):
    """Binary units `h` with the log weight `h·couplings·h / 2 + fields·h`."""

    couplings: Array
    fields: Array


class _Tables(NamedTuple):
    log_p: Array  # (high, middle), with each row's maximum at 0
    log_q: Array
    log_r: Array  # (high, low)
    product: Array  # P @ Q

    def of_row(self, row: Array) -> Array:
        """log(P·Q), shaped `(middle, low)`."""
        return self.log_p[row][:, None] + self.log_q

    def most_lost(self) -> float:
        """Underflow takes less than `tiny` from each of an entry's states."""
        return float(np.finfo(self.product.dtype).tiny) * len(self.log_q)

    def terms(self) -> tuple[Array, Array]:
        """The top of each row of `log_r`, and each entry's weight over the exponential of that."""
        tops = xp.stop_gradient(self.log_r).max(1)
        return tops, xp.exp(self.log_r - tops[:, None]) * self.product


def _row_by_row(scores: Array, goes_on: Callable[..., Any], step: Any, carry: Any) -> Any:
    """`carry = step(row, carry)`, from the best score down, while `goes_on(scores left, carry)`."""

    def take(both: tuple[Array, Any]) -> tuple[Array, Any]:
        row = both[0].argmax()
        return xp.put(both[0], row, -np.inf), step(row, both[1])

    return xp.while_loop(lambda both: goes_on(*both), take, (xp.stop_gradient(scores), carry))[1]


def _mend(tables: _Tables, tops: Array, totals: Array, logs: Array | None) -> tuple[Array, Any]:
    """The rows' log totals, and any table of log weights, with nothing lost that could show."""
    share = tables.most_lost() * tables.log_r.shape[1] / float(np.finfo(tops.dtype).eps)

    def redo(row: Array, found: tuple[Array, Any]) -> tuple[Array, Any]:
        own = tables.log_r[row] + logsumexp(tables.of_row(row), 0)
        return xp.put(found[0], row, logsumexp(own)), None if logs is None else xp.put(
            found[1], row, own
        )

    def is_in_doubt(left: Array, found: tuple[Array, Any]) -> Array:
        return logsumexp(left) + math.log(share) > logsumexp(found[0])

    return _row_by_row(tops, is_in_doubt, redo, (totals, logs))


def _add_pairs_in_logs(tables: _Tables, doubts: Array, weights: Array, *fast: Array) -> Any:
    def add(row: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        terms = weights[row][None] * softmax(tables.of_row(row).T).T
        return sums[0] + terms, xp.put(sums[1], row, terms.sum(1))

    return _row_by_row(doubts, lambda left, _: left.max() > 0, add, fast)


class Cube(NamedTuple):
    """The listed units are, in order: low, high, those of a tile's number, and middle."""

    tiling: Tiling
    model: RBM
    couplings: Array  # WᵀW
    fields: Array
    log_q: Array = None  # (middle, low), with each column's maximum at 0
    q: Array = None
    low_terms: Array = None  # the low states' own log weights, and what was taken out of Q
    middle_terms: Array = None
    is_safe: Any = None  # whether Q is known to be too even for anything to be lost

    @property
    def dtype(self) -> Any:
        return self.fields.dtype

    @property
    def is_heavy(self) -> bool:
        return False

    def suits_host(self, extra_terms: float = 0) -> bool:
        entries = 2 ** (self.tiling.low + self.tiling.high)
        terms = entries * (_TERMS_PER_ENTRY + 2**self.tiling.middle / _STATES_PER_TERM)
        return suits_host(terms + extra_terms, self.tiling.num_tiles)

    @property
    def _ranges(self) -> tuple[slice, slice, slice]:
        low, end = self.tiling.low, len(self.tiling.sizes)
        return slice(low), slice(low, end), slice(end, None)

    @property
    def middle_states(self) -> Array:
        return all_states((2,) * self.tiling.middle, self.dtype)

    def _states(self, tile: Array) -> tuple[Array, Array, Array]:
        tiling = self.tiling
        return (
            tiling.low_states(self.dtype),
            tiling.high_states(tile, self.dtype),
            self.middle_states,
        )

    def _own(self, states: Array, units: slice) -> Array:
        pulls = self.fields[None, units] + dot(states, self.couplings[units, units]) / 2
        return (states * pulls).sum(1)

    def _pairs(self, first: Array, rows: slice, second: Array, columns: slice) -> Array:
        return dot(dot(first, self.couplings[rows, columns]), second.T)

    def _tables(self, tile: Array) -> _Tables:
        (low, high, middle), (lows, highs, middles) = self._states(tile), self._ranges
        log_p = self._pairs(high, highs, middle, middles) + self.middle_terms[None]
        peaks = xp.stop_gradient(log_p).max(1, keepdims=True)
        high_terms = self._own(high, highs)[:, None] + peaks
        log_r = self._pairs(high, highs, low, lows) + (high_terms + self.low_terms[None])
        product = xp.maximum(dot(xp.exp(log_p - peaks), self.q), np.finfo(self.dtype).tiny)
        return _Tables(log_p - peaks, self.log_q, log_r, product)

    def _mended(self, tables: _Tables, logs: Array | None) -> tuple[Array, Any]:
        tops, terms = tables.terms()
        totals = tops + xp.log(terms.sum(1))
        return (totals, logs) if self.is_safe else model_by_model(_mend, tables, tops, totals, logs)

    def log_z(self, tile: Array) -> Array:
        return logsumexp(self._mended(self._tables(tile), None)[0])

    def log_weights(self, tile: Array) -> Array:
        tables = self._tables(tile)
        return self._mended(tables, tables.log_r + xp.log(tables.product))[1]

    def sums(self, tile: Array, weights: Array) -> Array:
        """Σ weight × h·hᵀ, from the weight of each pair of parts."""
        tables, (low, high, middle) = self._tables(tile), self._states(tile)
        sure, eps = weights, float(np.finfo(self.dtype).eps)
        if not self.is_safe:
            is_lost = (tables.product < tables.most_lost() / eps) & (
                abs(weights) > eps / weights.size
            )
            doubts = is_lost.any(1)
            sure = xp.where(doubts[:, None], 0, weights)
        p, r = xp.exp(tables.log_p), quotient(sure, tables.product)
        pairs = self.q * dot(p.T, r), p * dot(r, self.q.T)
        if not self.is_safe:
            pairs = model_by_model(
                _add_pairs_in_logs, tables, doubts.astype(self.dtype), weights, *pairs
            )
        middle_low, high_middle = pairs
        shares = weights.sum(0), weights.sum(1), high_middle.sum(0)
        ll, hh, mm = (
            dot(x.T * w[None], x) for x, w in zip((low, high, middle), shares, strict=True)
        )
        hl, hm = dot(high.T, dot(weights, low)), dot(high.T, dot(high_middle, middle))
        ml = dot(middle.T, dot(middle_low, low))
        return xp.block([[ll, hl.T, ml.T], [hl, hh, hm], [ml, hm.T, mm]])

    def no_sums(self) -> Array:
        return np.zeros(self.couplings.shape, self.dtype)

    def gradient(self, sums: Array) -> list[Array]:
        weights, bias, means = self.model.weights, self.model.visible_bias, xp.diag(sums)
        return [xp.outer(bias, means) + dot(weights, sums), bias + dot(weights, means), means]

    def middle_logits(self, outer: Array) -> Array:
        """What each middle state adds to the log weight of each setting of the other units."""
        middle, middles = self.middle_states, self._ranges[2]
        pairs = self._pairs(outer, slice(outer.shape[1]), middle, middles)
        return pairs + self._own(middle, middles)[None]

    def states_at(self, seeds: Array, tiles: Array, places: Array) -> Array:
        def choose(_: None, draws: tuple[Array, Array]) -> tuple[None, Array]:
            return None, random.choose(draws[0], self.middle_logits(draws[1]))

        outer, size = (
            self.tiling.states_at(tiles, places, self.dtype),
            min(len(seeds), _DRAWS_AT_ONCE),
        )
        if not size:
            return np.zeros((0, len(self.fields)), self.dtype)
        index = np.arange(len(seeds) + -len(seeds) % size).reshape(-1, size)
        chosen = xp.scan(choose, None, (xp.rows_at(seeds, index), xp.rows_at(outer, index)))[1]
        return xp.hstack([outer, xp.rows_at(self.middle_states, chosen.ravel()[: len(seeds)])])

    def sharpened(self) -> "Cube":
        """The model times a constant, which keeps the order of its states."""
        depth = xp.maximum(-self.log_q.mean(), 1e-3 * abs(self.couplings).mean())
        factor = _SHARP_DEPTH / xp.maximum(depth, 1e-20)
        fields = xp.maximum(factor * self.fields, -(float(np.finfo(self.dtype).max) ** 0.8))
        return _with_tables(Cube(self.tiling, self.model, factor * self.couplings, fields), 0)

    def rank(self, tile: Array, merge: Callable[..., Any], ranking: Any) -> Any:
        """Merges each entry's best log weight into a ranking, for the rows that could enter it.

        An entry's sum bounds its best state, so few rows are opened.
        """
        tables = self._tables(tile)
        tops, terms = tables.terms()
        bounds = tops + xp.minimum(xp.log(terms.max(1) + 2 * tables.most_lost()), 0)

        def open_row(row: Array, ranking: Any) -> Any:
            scores = tables.log_r[row] + tables.of_row(row).max(0)
            return merge(ranking, scores, row.astype(np.int32) * len(scores))

        return _row_by_row(bounds, lambda left, best: left.max() > best[0][-1], open_row, ranking)


def _with_tables(cube: Cube, constant: Array) -> Cube:
    (low, _, middle), (lows, _, middles) = cube._states(np.int32(0)), cube._ranges
    # The low units' mean pull goes with the middle ones' own terms, which leaves Q more even.
    log_q = cube._pairs(middle, middles, low - 0.5, lows)
    peaks = xp.stop_gradient(log_q).max(0)
    log_q, pulls = log_q - peaks[None], dot(middle, cube.couplings[middles, lows].sum(1)) / 2
    info = np.finfo(cube.dtype)
    # An entry of the product is at least the least of Q.
    least = math.log(float(info.tiny) / float(info.eps)) + len(cube.fields) * math.log(2)
    return cube._replace(
        log_q=log_q,
        q=xp.exp(log_q),
        low_terms=cube._own(low, lows) + peaks + constant,
        middle_terms=cube._own(middle, middles) + pulls,
        is_safe=static_if_known(xp.is_host(log_q) and log_q.min() > least),
    )


def make_plan(model: RBM, limits: Limits, num_devices: int) -> Cube:
    weights, bias, num_units = model.weights, model.visible_bias, len(model.hidden_bias)
    # A product is cheapest, beside the work on its three tables, when they are alike in size.
    middle = min(math.ceil(num_units / 3), limits.product_bits)
    sizes = (2,) * (num_units - middle)
    bits = columns_per_tile(sizes, 2 * limits.product_bits - 1, num_devices)
    low = min(math.ceil(bits / 2), limits.product_bits)
    tiling = Tiling(sizes, low, bits - low, limits, middle)
    cube = Cube(tiling, model, dot(weights.T, weights), model.hidden_bias + dot(bias, weights))
    return _with_tables(cube, xp.square(bias).sum() / 2)
