"""The likeliest states.

The listed parts of the likeliest joint ones are among the listed states whose best completions are
likeliest. So one pass finds those, and a beam over the other layer's columns the runners-up.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.exact.enumeration.kernels import direct
from jrbm.exact.enumeration.kernels.gaussian import Cube
from jrbm.exact.enumeration.kernels.plan import Plan, Sides
from jrbm.exact.enumeration.sums import Options, over_tiles, with_plan
from jrbm.layers.base import Layer
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit

# The best scores so far, with the tile and the place of each.
_Ranking = tuple[Array, Array, Array]
# The Gaussian kernel lists the middle states of each at once.
_MOST_OPENED = 2048


class _Frozen(NamedTuple):
    """A layer at a temperature of 0, as the direct kernel needs it."""

    layer: Layer

    def normaliser(self, inputs: Array) -> Array:
        return self.layer.peak(inputs)


def _best(count: int, ranking: Any) -> Any:
    chosen = xp.top_k(ranking[0], count)
    return tuple(part[chosen] for part in ranking)


def _rank_tile(plan: Any, tile: Array, ranking: _Ranking) -> _Ranking:
    def merged(ranking: _Ranking, scores: Array, first: Any) -> _Ranking:
        places = first + np.arange(len(scores), dtype=np.int32)
        new = scores, xp.broadcast_to(tile.astype(np.int32), len(scores)), places
        return _best(len(ranking[0]), jax.tree.map(xp.append, ranking, new))

    if isinstance(plan, Cube):
        return plan.rank(tile, merged, ranking)
    scores = plan.log_weights(tile).ravel()
    branches = [lambda: ranking, lambda: merged(ranking, scores, 0)]
    return xp.switch(scores.max() > ranking[0][-1], branches)


def _merge(ranking: _Ranking, axes: tuple[str, ...]) -> _Ranking:
    return _best(len(ranking[0]), lax.all_gather(ranking, axes, tiled=True, to="invarying"))


_sharpened = host_or_jit(Cube.sharpened)


@host_or_jit
def _decode(plan: Any, ranking: _Ranking) -> tuple[Array, Array]:
    scores, tiles, places = ranking
    if not isinstance(plan, Cube):
        return scores, plan.states_at(None, tiles, places)
    # The best states lie in the entries whose own best are.
    outer = plan.tiling.states_at(tiles, places, plan.dtype)
    logits = plan.middle_logits(outer)
    each = scores[:, None] + (logits - logits.max(1, keepdims=True))
    entries, middles = xp.divmod(xp.top_k(each.ravel(), len(scores)), logits.shape[1])
    states = xp.hstack([outer[entries], xp.rows_at(plan.middle_states, middles)])
    is_real = each[entries, middles] > -np.inf
    return xp.where(is_real, direct.log_weight(plan.model, states), -np.inf), states


def _rank(plan: Plan, options: Options, nowhere: Array) -> tuple[Array, Array]:
    plan = _sharpened(plan) if isinstance(plan, Cube) else plan
    start = np.full(len(nowhere), -np.inf, plan.dtype), nowhere, nowhere
    return _decode(plan, over_tiles(Partial(_rank_tile, plan), start, _merge, plan, options))


@host_or_jit
def _complete(model: Sides, scores: Array, states: Array) -> tuple[Array, ...]:
    layer, count, listed = model.summed, len(scores), model.listed.features(states)
    inputs, choices = direct.inputs(model, listed), layer.layout.choices
    if choices.shape[1] == 1:
        order = xp.top_k(scores, count)
        return scores[order], layer.mode(inputs[order]), listed[order]
    ends = np.tile(np.array([0, -np.inf], inputs.dtype), (count, 1))
    gains = xp.hstack([inputs, ends])[:, choices]
    losses = (gains - gains.max(2, keepdims=True)).transpose(1, 0, 2)

    def extend(beam: Any, losses: Array) -> Any:
        each = (beam[0][:, None] + losses[beam[1]]).ravel()
        parents, picks = xp.divmod(chosen := xp.top_k(each, count), choices.shape[1])
        return (each[chosen], beam[1][parents]), (parents, picks)

    ranks = np.arange(count, dtype=np.int32) + xp.zeros_like(scores, np.int32)  # for `shard_map`
    (scores, origins), trail = xp.scan(extend, (scores, ranks), losses)
    picks = xp.scan(lambda at, step: (step[0][at], step[1][at]), ranks, trail, reverse=True)[1]
    on = xp.rows_at(
        choices.ravel(),
        picks.T + (np.arange(len(choices), dtype=np.int32) * choices.shape[1])[None],
    )
    discrete = xp.put(
        xp.zeros_like(gains, shape=(count, layer.num_features + 2)), (ranks[:, None], on), 1
    )
    # A real column has no choice: it stands at its mode.
    is_real = layer.layout.spread(layer.layout.real)[None]
    return scores, xp.where(is_real, layer.mode(inputs[origins]), discrete[:, :-2]), listed[origins]


def likeliest(model: Sides, options: Options, count: int) -> tuple[Array, ...]:
    """Log weights, best first, and the features of the summed layer and of the listed one.

    They are those of joint states, less `base(0)`. Past the last state they are -inf.
    """
    ranked, is_linear = model, model.summed.layout.is_linear
    if is_linear and count > _MOST_OPENED:
        options = options.replace(method="states")
    elif not is_linear:  # A Gaussian unit's peak is its normaliser.
        ranked = model._replace(summed=_Frozen(model.summed))  # type: ignore[arg-type]
        options = options.replace(method="direct")
    return _complete(model, *with_plan(_rank, ranked, options, np.zeros(count, np.int32)))
