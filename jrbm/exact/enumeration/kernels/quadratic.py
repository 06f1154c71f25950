"""The quadratic kernel: one multiply-add for each state, inside a matrix product.

It sums over binary units `h` whose log weight is a quadratic, `h·couplings·h / 2 + fields·h`. That
is an Ising model, and also an RBM whose Gaussian visible layer has been integrated out.

Cut the units into high, middle and low ones. No term involves all three parts, so

    Σ over middle of weight[high, middle, low] = R[high, low] · (P @ Q)[high, low]

where P, Q and R hold the exponentials of the terms of each pair of parts. An entry of a tile thus
holds all the middle states. Rows of P and columns of Q are scaled to a maximum of 1. Whether
underflow could have lost anything is known after the product, and the rows in doubt are then summed
again in logs.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jrbm.exact.enumeration.kernels.floats import quotient
from jrbm.exact.enumeration.tiles import Limits, Tiling, all_states, columns_per_tile
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import suits_host
from jrbm.runtime.maths import dot, largest_log, logsumexp, softmax
from jrbm.runtime.trees import StaticInt
from jrbm.runtime.vmap_rules import model_by_model

# Up to so many units, a table of all states is as quick as a product, and sooner compiled.
_MOST_UNITS_WITHOUT_PRODUCT = 12
# This bounds the memory in which draws choose their middle states.
_DRAWS_AT_ONCE = 1024
# In the time of one exponential, NumPy's product sums so many states.
_STATES_PER_TERM = 32
# Beside the product, an entry of a tile costs NumPy as much as so many exponentials.
_TERMS_PER_ENTRY = 4
# The mean of -log Q at which an entry's sum is close to its best state, and seldom underflows.
_SHARP_DEPTH = 40.0


class QuadraticForm(NamedTuple):
    """Binary units `h` with the log weight `h·couplings·h / 2 + fields·h`.

    Attributes:
        couplings: A symmetric matrix, shaped `(units, units)`.
        fields: Shaped `(units,)`.
    """

    couplings: Array
    fields: Array

    def within(self, states: Array, units: slice) -> Array:
        """Returns the terms that involve only some `units`, for each of their `states`."""
        pulls = self.fields[None, units] + dot(states, self.couplings[units, units]) / 2
        return (states * pulls).sum(1)

    def between(
        self, first: Array, first_units: slice, second: Array, second_units: slice
    ) -> Array:
        """Returns the terms that join two sets of units, for each pair of their states."""
        return dot(dot(first, self.couplings[first_units, second_units]), second.T)


class Factors(NamedTuple):
    """The factors of one tile's weights.

    Attributes:
        log_p: Shaped `(high, middle)`, with the maximum of each row at 0.
        log_q: Shaped `(middle, low)`, with the maximum of each column at 0.
        log_r: Shaped `(high, low)`.
        product: `P @ Q`, raised to the least normal number where it is below that.
    """

    log_p: Array
    log_q: Array
    log_r: Array
    product: Array

    @property
    def most_lost(self) -> float:
        """A bound on what underflow has taken from an entry of the product."""
        return float(np.finfo(self.product.dtype).tiny) * len(self.log_q)

    def log_terms_of_row(self, row: Array) -> Array:
        """Returns the logs of the terms of one row of the product, shaped `(middle, low)`."""
        return self.log_p[row][:, None] + self.log_q

    def scaled_weights(self) -> tuple[Array, Array]:
        """Returns a log scale for each row, and each entry's weight on its row's scale."""
        log_scales = xp.stop_gradient(self.log_r).max(1)
        return log_scales, xp.exp(self.log_r - log_scales[:, None]) * self.product

    def row_bounds(self) -> Array:
        """Returns an upper bound on the log weight of the best state in each row."""
        log_scales, weights = self.scaled_weights()
        # An entry's sum bounds its best state. So does R, as no term of the product exceeds 1.
        return log_scales + xp.minimum(xp.log(weights.max(1) + 2 * self.most_lost), 0)


class QuadraticPlan(NamedTuple):
    """A `Plan`. The units are, in order: low, high, those of a tile's number, and middle.

    Attributes:
        tiling: How the units are cut into those parts.
        form: The log weight.
        rbm: The model that the form comes from, or None if the form itself is the model.
        log_q: As in `Factors`. All tiles share it.
        q: Its exponential.
        low_terms: What each low state adds to log R.
        middle_terms: What each middle state adds to log P.
        is_safe: 1 if Q is known to be too even for underflow to lose anything, and otherwise 0.
    """

    tiling: Tiling
    form: QuadraticForm
    rbm: RBM | None
    log_q: Array
    q: Array
    low_terms: Array
    middle_terms: Array
    is_safe: StaticInt

    @property
    def dtype(self) -> np.dtype:
        return self.form.fields.dtype

    @property
    def is_heavy(self) -> bool:
        return False

    @property
    def middle_states(self) -> Array:
        return all_states((2,) * self.tiling.middle, self.dtype)

    def suits_host(self, extra_terms: float = 0) -> bool:
        terms_per_entry = _TERMS_PER_ENTRY + 2**self.tiling.middle / _STATES_PER_TERM
        terms = self.tiling.states_per_tile * terms_per_entry
        return suits_host(terms + extra_terms, self.tiling.num_tiles)

    def factors(self, tile: Array) -> Factors:
        """Returns P, Q, R and the product for one tile."""
        low_units, high_units, middle_units = _parts(self.tiling)
        low = self.tiling.low_states(self.dtype)
        high = self.tiling.high_states(tile, self.dtype)

        log_p = self.form.between(high, high_units, self.middle_states, middle_units)
        log_p = log_p + self.middle_terms[None]
        peaks = largest_log(log_p, 1)
        log_p = log_p - peaks

        high_terms = self.form.within(high, high_units)[:, None] + peaks
        log_r = self.form.between(high, high_units, low, low_units)
        log_r = log_r + (high_terms + self.low_terms[None])
        product = xp.maximum(dot(xp.exp(log_p), self.q), np.finfo(self.dtype).tiny)
        return Factors(log_p, self.log_q, log_r, product)

    def log_z(self, tile: Array) -> Array:
        return logsumexp(self._sum_rows(self.factors(tile), None).log_totals)

    def log_weights(self, tile: Array) -> Array:
        factors = self.factors(tile)
        rows = self._sum_rows(factors, factors.log_r + xp.log(factors.product))
        assert rows.log_weights is not None
        return rows.log_weights

    def _sum_rows(self, factors: Factors, log_weights: Array | None) -> "_Rows":
        log_scales, weights = factors.scaled_weights()
        rows = _Rows(log_scales, log_scales + xp.log(weights.sum(1)), log_weights)
        return rows if self.is_safe else model_by_model(_redo_rows_in_logs, factors, rows)

    def sums(self, tile: Array, weights: Array) -> Array:
        """Returns `Σ weight · h·hᵀ`, where each entry's weight is shared among its states."""
        low = self.tiling.low_states(self.dtype)
        high = self.tiling.high_states(tile, self.dtype)
        low_low = dot(low.T * weights.sum(0)[None], low)
        high_high = dot(high.T * weights.sum(1)[None], high)
        high_low = dot(high.T, dot(weights, low))
        if self.tiling.middle == 0:
            return xp.block([[low_low, high_low.T], [high_low, high_high]])

        pairs = _with_totals_of(weights, self._share_out(self.factors(tile), weights))
        middle = self.middle_states
        weighted_middle = middle.T * pairs.high_middle.sum(0)[None]
        middle_middle = dot(weighted_middle, middle)
        high_middle = dot(high.T, dot(pairs.high_middle, middle))
        # Q holds `low - 0.5` and P the other half, so each half takes its own table's weights.
        middle_low = dot(middle.T, dot(pairs.middle_low, low - 0.5))
        middle_low = middle_low + weighted_middle.sum(1, keepdims=True) / 2
        return xp.block(
            [
                [low_low, high_low.T, middle_low.T],
                [high_low, high_high, high_middle],
                [middle_low, high_middle.T, middle_middle],
            ]
        )

    def _share_out(self, factors: Factors, weights: Array) -> "_PairWeights":
        """Turns weights of (high, low) into those of the two other pairs of parts."""
        if self.is_safe:
            return self._share_by_products(factors, weights)
        eps = float(np.finfo(self.dtype).eps)
        is_inexact = factors.product < factors.most_lost / eps
        matters = xp.abs(weights) > eps / weights.size
        is_in_doubt = xp.any(is_inexact & matters, 1)
        pairs = self._share_by_products(factors, xp.where(is_in_doubt[:, None], 0, weights))
        doubts = is_in_doubt.astype(self.dtype)
        return model_by_model(_share_rows_in_logs, factors, weights, doubts, pairs)

    def _share_by_products(self, factors: Factors, weights: Array) -> "_PairWeights":
        p = xp.exp(factors.log_p)
        ratios = quotient(weights, factors.product)
        return _PairWeights(self.q * dot(p.T, ratios), p * dot(ratios, self.q.T))

    def zero_sums(self) -> Array:
        return np.zeros(self.form.couplings.shape, self.dtype)

    def gradient(self, sums: Array) -> list[Array]:
        means = xp.diag(sums)
        if self.rbm is None:
            return [sums / 2, means]
        # Given `h`, the Gaussian layer's mean is `b + W·h`.
        weights = self.rbm.weights
        bias = self.rbm.visible_bias
        return [xp.outer(bias, means) + dot(weights, sums), bias + dot(weights, means), means]

    def middle_logits(self, outer: Array) -> Array:
        """Returns what each middle state adds to each of some states of all the other units."""
        _, _, middle_units = _parts(self.tiling)
        outer_units = slice(middle_units.start)
        pairs = self.form.between(outer, outer_units, self.middle_states, middle_units)
        return pairs + self.form.within(self.middle_states, middle_units)[None]

    def states_at(self, seeds: Array, tiles: Array, places: Array) -> Array:
        outer = self.tiling.states_at(tiles, places, self.dtype)
        count = len(seeds)
        if count == 0 or self.tiling.middle == 0:
            return xp.pad(outer, ((0, 0), (0, self.tiling.middle)))

        def choose_middles(_: None, batch: tuple[Array, Array]) -> tuple[None, Array]:
            batch_seeds, batch_outer = batch
            return None, random.choose(batch_seeds, self.middle_logits(batch_outer))

        size = min(count, _DRAWS_AT_ONCE)
        rows = np.arange(math.ceil(count / size) * size, dtype=np.int32).reshape(-1, size)
        batches = (xp.rows_at(seeds, rows), xp.rows_at(outer, rows))
        _, middles = xp.scan(choose_middles, None, batches)
        return xp.hstack([outer, xp.rows_at(self.middle_states, middles.ravel()[:count])])

    def sharpened(self) -> "QuadraticPlan":
        """Returns the plan for this form times its `sharpness`."""
        factor = sharpness(self.form, self.tiling)
        # The stand-in for a bias of -inf must stay finite.
        floor = -(float(np.finfo(self.dtype).max) ** 0.8)
        fields = xp.maximum(factor * self.form.fields, floor)
        return plan_with_tiling(QuadraticForm(factor * self.form.couplings, fields), self.tiling)


class _Rows(NamedTuple):
    """The sums of a tile's rows.

    Attributes:
        doubts: The log scale of each row, or -inf once the row has been summed in logs.
        log_totals: The log of each row's total weight.
        log_weights: The log weight of each entry, or None if only the totals are wanted.
    """

    doubts: Array
    log_totals: Array
    log_weights: Array | None


def _redo_rows_in_logs(factors: Factors, rows: _Rows) -> _Rows:
    """Sums rows again, the most doubtful first, until what the rest may have lost cannot show."""
    num_columns = factors.log_r.shape[1]
    eps = float(np.finfo(factors.log_r.dtype).eps)
    log_loss = math.log(factors.most_lost * num_columns / eps)

    def loss_may_show(rows: _Rows) -> Array:
        return logsumexp(rows.doubts) + log_loss > logsumexp(rows.log_totals)

    def redo_one(rows: _Rows) -> _Rows:
        row = xp.argmax(rows.doubts)
        exact = factors.log_r[row] + logsumexp(factors.log_terms_of_row(row), 0)
        return _Rows(
            doubts=xp.put(rows.doubts, row, -np.inf),
            log_totals=xp.put(rows.log_totals, row, logsumexp(exact)),
            log_weights=None if rows.log_weights is None else xp.put(rows.log_weights, row, exact),
        )

    return xp.while_loop(loss_may_show, redo_one, rows)


class _PairWeights(NamedTuple):
    """The total weight of each pair of states of two parts, shaped as their names say."""

    middle_low: Array
    high_middle: Array


@xp.custom_jvp
def _with_totals_of(weights: Array, pairs: _PairWeights) -> _PairWeights:
    """Returns `pairs`, with derivatives that give each high or low state its total in `weights`.

    The totals differ by rounding alone. But a second derivative would multiply that difference by
    the large terms that were taken out of P and Q.
    """
    return pairs


@_with_totals_of.defjvp
def _with_totals_of_jvp(
    primals: tuple[Array, _PairWeights], tangents: tuple[Array, _PairWeights]
) -> tuple[_PairWeights, _PairWeights]:
    def rescale(weights: Array, pairs: _PairWeights) -> _PairWeights:
        return _PairWeights(
            middle_low=_shares(pairs.middle_low, axis=0) * weights.sum(0)[None],
            high_middle=_shares(pairs.high_middle, axis=1) * weights.sum(1)[:, None],
        )

    return jax.jvp(rescale, primals, tangents)


def _shares(weights: Array, axis: int) -> Array:
    """Returns `weights` over their total along an axis, or 0 where that is 0."""
    totals = weights.sum(axis, keepdims=True)
    return quotient(weights, xp.where(totals == 0, 1, totals))


def _share_rows_in_logs(
    factors: Factors, weights: Array, doubts: Array, pairs: _PairWeights
) -> _PairWeights:
    """Adds to `pairs` the weights of the rows whose `doubts` are 1, and loses nothing of them."""

    def any_is_left(state: tuple[Array, _PairWeights]) -> Array:
        doubts, _ = state
        return doubts.max() > 0

    def add_one(state: tuple[Array, _PairWeights]) -> tuple[Array, _PairWeights]:
        doubts, pairs = state
        row = xp.argmax(doubts)
        shares = weights[row][None] * softmax(factors.log_terms_of_row(row).T).T
        high_middle = xp.put(pairs.high_middle, row, shares.sum(1))
        return xp.put(doubts, row, 0), _PairWeights(pairs.middle_low + shares, high_middle)

    _, pairs = xp.while_loop(any_is_left, add_one, (xp.stop_gradient(doubts), pairs))
    return pairs


def _parts(tiling: Tiling) -> tuple[slice, slice, slice]:
    """Returns the low units, the high ones with those of the tile's number, and the middle ones."""
    first_middle = len(tiling.sizes)
    return slice(tiling.low), slice(tiling.low, first_middle), slice(first_middle, None)


def sharpness(form: QuadraticForm, tiling: Tiling) -> Array:
    """Returns a factor for the form, with which an entry's sum is close to its best state.

    A search for the best states can apply it, as it leaves their order as it is.
    """
    low_units, _, middle_units = _parts(tiling)
    low = tiling.low_states(form.fields.dtype)
    pulls = dot(low - 0.5, form.couplings[low_units, middle_units])
    # This is the mean of -log Q. Two floors keep the factor finite where Q is flat.
    depth = xp.abs(pulls).sum(1).mean() / 2
    depth = xp.maximum(depth, 1e-3 * xp.abs(form.couplings).mean())
    return _SHARP_DEPTH / xp.maximum(depth, 1e-20)


def choose_tiling(
    num_units: int, limits: Limits, num_devices: int, is_plain: bool = False
) -> Tiling:
    """Cuts the units into parts. A plain tiling has no middle ones, and so needs no product."""
    # A product is cheapest, beside the work on its three tables, when they are alike in size.
    middle = min(math.ceil(num_units / 3), limits.product_bits)
    if is_plain or num_units <= _MOST_UNITS_WITHOUT_PRODUCT:
        middle = 0
    sizes = (2,) * (num_units - middle)
    bits = columns_per_tile(sizes, 2 * limits.product_bits - 1, num_devices)
    low = min(math.ceil(bits / 2), limits.product_bits)
    return Tiling(sizes, low, bits - low, limits, middle)


def make_plan(
    model: RBM | QuadraticForm, limits: Limits, num_devices: int, is_plain: bool = False
) -> QuadraticPlan:
    """Returns the plan for a form, or for an RBM with a Gaussian visible layer in standard units.

    JAX can differentiate a plain plan in reverse, as it has no loop of unknown length.
    """
    if isinstance(model, QuadraticForm):
        tiling = choose_tiling(len(model.fields), limits, num_devices, is_plain)
        return plan_with_tiling(model, tiling)
    # Integrating the visible layer out leaves `|b + W·h|² / 2`.
    weights = model.weights
    bias = model.visible_bias
    form = QuadraticForm(dot(weights.T, weights), model.hidden_bias + dot(bias, weights))
    plan = make_plan(form, limits, num_devices, is_plain)
    return plan._replace(rbm=model, low_terms=plan.low_terms + xp.square(bias).sum() / 2)


def plan_with_tiling(form: QuadraticForm, tiling: Tiling) -> QuadraticPlan:
    """Computes the tables that all tiles share."""
    dtype = form.fields.dtype
    low_units, _, middle_units = _parts(tiling)
    low = tiling.low_states(dtype)
    middle = all_states((2,) * tiling.middle, dtype)

    # The low units' mean pull goes with the middle ones' own terms, which leaves Q more even.
    log_q = form.between(middle, middle_units, low - 0.5, low_units)
    mean_pulls = dot(middle, form.couplings[middle_units, low_units].sum(1)) / 2
    (peaks,) = largest_log(log_q, 0)
    log_q = log_q - peaks[None]

    # An entry of the product is at least the least of Q, as each row of P holds a 1.
    info = np.finfo(dtype)
    least_safe = math.log(float(info.tiny) / float(info.eps)) + len(form.fields) * math.log(2)
    is_safe = tiling.middle == 0 or (xp.is_host(log_q) and log_q.min() > least_safe)
    return QuadraticPlan(
        tiling=tiling,
        form=form,
        rbm=None,
        log_q=log_q,
        q=xp.exp(log_q),
        low_terms=form.within(low, low_units) + peaks,
        middle_terms=form.within(middle, middle_units) + mean_pulls,
        is_safe=StaticInt(is_safe),
    )
