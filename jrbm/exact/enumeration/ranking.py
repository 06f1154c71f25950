"""The likeliest states, found in one pass over the listed layer, which is called `h` here.

For joint states, each `h` is scored with its best `v`. The `k` likeliest joint states all have one
of the `k` best `h`, so a beam search over the visible columns then finds the runners-up.
"""

from typing import NamedTuple, cast

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.exact import direct
from jrbm.exact.enumeration.kernels.plan import Plan
from jrbm.exact.enumeration.kernels.quadratic import QuadraticPlan
from jrbm.exact.enumeration.loop import for_each_platform, over_tiles, plan_sum
from jrbm.exact.interface import BestStates
from jrbm.exact.options import Options
from jrbm.layers.base import Layer
from jrbm.model.energies import visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit

# For each entry that it keeps, the quadratic kernel lists all middle states at once.
_MOST_ENTRIES_OPENED = 2048


class _Ranking(NamedTuple):
    """The best entries of the tiles so far, best first, by their tile and their place in it."""

    scores: Array
    tiles: Array
    places: Array


class _AtZeroTemperature(NamedTuple):
    """A layer that takes its best state, where the direct kernel would sum over its states."""

    layer: Layer

    def total_normaliser(self, inputs: Array) -> Array:
        return self.layer.peak(inputs).sum(-1)


def best_hidden_states(model: RBM, options: Options, k: int) -> BestStates:
    """Returns the `k` likeliest `h`, scored with `v` summed out. Each has the mode of `v`."""
    if k > _MOST_ENTRIES_OPENED:
        options = options.replace(method="states")
    scores, states = _rank(model, options, np.zeros(k, np.int32))
    return _with_visible_modes(model, scores, states)


def best_joint_states(model: RBM, options: Options, k: int) -> BestStates:
    """Returns the `k` likeliest pairs `(v, h)`."""
    if model.layer.layout.is_linear:
        # A Gaussian unit's peak is its normaliser, so the order is the same.
        return best_hidden_states(model, options, k)
    frozen = model.replace(visible=_AtZeroTemperature(model.layer))
    scores, states = _rank(frozen, options.replace(method="direct"), np.zeros(k, np.int32))
    if model.layer.layout.choices.shape[1] == 1:
        # Every visible column is real, so each `h` has only one completion.
        return _with_visible_modes(model, scores, states)
    return _search_visible(model, scores, states)


@for_each_platform
def _rank(model: RBM, options: Options, zeros: Array) -> tuple[Array, Array]:
    """Returns the best log weights of the listed states, and those states: one for each zero."""
    plan = plan_sum(model, options)
    start = _Ranking(np.full(len(zeros), -np.inf, plan.dtype), zeros, zeros)
    if plan.tiling.middle:
        # Each entry then holds many states, which only the quadratic kernel does.
        sharp = _sharpened(cast(QuadraticPlan, plan))
        ranking = over_tiles(Partial(_rank_by_bounds, sharp), start, _merge, plan, options)
        return _open_entries(model, sharp, ranking)
    ranking = over_tiles(Partial(_rank_tile, plan), start, _merge, plan, options)
    return ranking.scores, _states_of(plan, ranking)


def _keep_best(ranking: _Ranking, k: int) -> _Ranking:
    chosen = xp.top_k(ranking.scores, k)
    return jax.tree.map(lambda field: field[chosen], ranking)


def _insert(tile: Array, ranking: _Ranking, scores: Array, first_place: Array | int) -> _Ranking:
    """Merges the scores of some neighbouring places of a tile into a ranking."""
    tiles = xp.broadcast_to(tile.astype(np.int32), len(scores))
    places = first_place + np.arange(len(scores), dtype=np.int32)
    joined = jax.tree.map(xp.append, ranking, _Ranking(scores, tiles, places))
    return _keep_best(joined, len(ranking.scores))


@host_or_jit
def _merge(rankings: _Ranking) -> _Ranking:
    """Joins the rankings of several devices, which are stacked on a leading axis."""
    return _keep_best(jax.tree.map(xp.ravel, rankings), rankings.scores.shape[1])


def _rank_tile(plan: Plan, tile: Array, ranking: _Ranking) -> _Ranking:
    scores = plan.log_weights(tile).ravel()
    has_a_better = scores.max() > ranking.scores[-1]
    return xp.switch(has_a_better, [lambda: ranking, lambda: _insert(tile, ranking, scores, 0)])


@host_or_jit
def _states_of(plan: Plan, ranking: _Ranking) -> Array:
    # Each entry holds one state, so nothing is drawn.
    seeds = np.zeros((len(ranking.tiles), 2), np.uint32)
    return plan.states_at(seeds, ranking.tiles, ranking.places)


_sharpened = host_or_jit(QuadraticPlan.sharpened)


def _rank_by_bounds(plan: QuadraticPlan, tile: Array, ranking: _Ranking) -> _Ranking:
    """Ranks each entry by its best state, in the few rows whose bounds could enter the ranking."""
    factors = plan.factors(tile)

    def could_enter(state: tuple[Array, _Ranking]) -> Array:
        bounds, ranking = state
        return bounds.max() > ranking.scores[-1]

    def open_best_row(state: tuple[Array, _Ranking]) -> tuple[Array, _Ranking]:
        bounds, ranking = state
        row = xp.argmax(bounds).astype(np.int32)
        scores = factors.log_r[row] + factors.log_terms_of_row(row).max(0)
        return xp.put(bounds, row, -np.inf), _insert(tile, ranking, scores, row * len(scores))

    _, ranking = xp.while_loop(could_enter, open_best_row, (factors.row_bounds(), ranking))
    return ranking


@host_or_jit
def _open_entries(model: RBM, plan: QuadraticPlan, ranking: _Ranking) -> tuple[Array, Array]:
    """Returns the best states of the quadratic kernel, whose entries each hold many.

    The `k` best states lie in the `k` entries whose own best states are best.
    """
    outer = plan.tiling.states_at(ranking.tiles, ranking.places, plan.dtype)
    logits = plan.middle_logits(outer)
    scores = ranking.scores[:, None] + (logits - logits.max(1, keepdims=True))
    best = xp.top_k(scores.ravel(), len(outer))
    entries, middles = xp.divmod(best, logits.shape[1])
    states = xp.hstack([outer[entries], xp.rows_at(plan.middle_states, middles)])
    exists = scores[entries, middles] > -np.inf
    # The scores were sharpened, so the true log weights are computed anew.
    return xp.where(exists, direct.log_weight(model, states), -np.inf), states


@host_or_jit
def _with_visible_modes(model: RBM, scores: Array, states: Array) -> BestStates:
    order = xp.top_k(scores, len(scores))
    hidden = model.hidden_layer.features(states[order])
    return BestStates(scores[order], model.layer.mode(visible_input(model, hidden)), hidden)


class _Beam(NamedTuple):
    """The best partial states: their scores, and which of the ranked `h` each has."""

    scores: Array
    origins: Array


@host_or_jit
def _search_visible(model: RBM, scores: Array, states: Array) -> BestStates:
    """Returns the best joint states among those with the given `h`, whose best have `scores`."""
    layer = model.layer
    k = len(scores)
    hidden = model.hidden_layer.features(states)
    inputs = visible_input(model, hidden)
    # The feature that each state of each column turns on. See `Layout.choices`.
    choices = layer.layout.choices
    num_columns, num_choices = choices.shape
    none_and_never = np.tile(np.array([0, -np.inf], inputs.dtype), (k, 1))
    gains = xp.hstack([inputs, none_and_never])[:, choices]
    losses = (gains - gains.max(2, keepdims=True)).transpose(1, 0, 2)

    def extend(beam: _Beam, column_losses: Array) -> tuple[_Beam, tuple[Array, Array]]:
        candidates = (beam.scores[:, None] + column_losses[beam.origins]).ravel()
        best = xp.top_k(candidates, k)
        parents, picks = xp.divmod(best, num_choices)
        return _Beam(candidates[best], beam.origins[parents]), (parents, picks)

    def trace_back(ranks: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        parents, picks = step
        return parents[ranks], picks[ranks]

    # Inside `shard_map`, the zeros make the ranks vary over devices as the scores do.
    ranks = np.arange(k, dtype=np.int32) + xp.zeros_like(scores, np.int32)
    beam, steps = xp.scan(extend, _Beam(scores, ranks), losses)
    _, picks = xp.scan(trace_back, ranks, steps, reverse=True)

    column_starts = np.arange(num_columns, dtype=np.int32) * num_choices
    turned_on = xp.rows_at(choices.ravel(), picks.T + column_starts[None])
    zeros = xp.zeros_like(gains, shape=(k, layer.num_features + 2))
    discrete = xp.put(zeros, (ranks[:, None], turned_on), 1)[:, :-2]
    # A real column has no choice: it stands at its mode.
    is_real = layer.layout.spread(layer.layout.real)[None]
    visible = xp.where(is_real, layer.mode(inputs[beam.origins]), discrete)
    return BestStates(beam.scores, visible, hidden[beam.origins])
