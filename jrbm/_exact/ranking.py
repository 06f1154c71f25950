"""The likeliest joint states.

Their listed parts are among the listed states whose best completions are likeliest. So one pass
finds those, and a beam over the other layer's columns then finds the runners-up.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm._base import add_bias, dot, jit_light
from jrbm._exact.kernels import Plan, Sides
from jrbm._exact.sums import Options, over_tiles, with_plan, zero
from jrbm._layers import Layer

# The best scores so far, with the tile and the place of each.
_Ranking = tuple[jax.Array, jax.Array, jax.Array]


class _Frozen(NamedTuple):
    """A layer at a temperature of 0, as the direct kernel needs it."""

    layer: Layer

    def normaliser(self, inputs: jax.Array) -> jax.Array:
        return self.layer.peak(inputs)


def _best(count: int, ranking: Any) -> Any:
    chosen = lax.top_k(ranking[0], count)[1]
    return tuple(part[chosen] for part in ranking)


def _rank_tile(plan: Plan, tile: jax.Array, ranking: _Ranking) -> _Ranking:
    scores = plan.log_weights(tile).ravel()

    def merged() -> _Ranking:
        new = scores, jnp.full(len(scores), tile, np.int32), jnp.arange(len(scores), dtype=np.int32)
        return _best(len(ranking[0]), jax.tree.map(jnp.append, ranking, new))

    return lax.cond(scores.max() > ranking[0][-1], merged, lambda: ranking)


def _merge(ranking: _Ranking, axes: tuple[str, ...]) -> _Ranking:
    return _best(len(ranking[0]), lax.all_gather(ranking, axes, tiled=True, to="invarying"))


def _rank(plan: Plan, options: Options, nowhere: jax.Array) -> tuple[jax.Array, jax.Array]:
    start = jnp.full(len(nowhere), -jnp.inf, zero(plan).dtype), nowhere, nowhere
    scores, tiles, places = over_tiles(Partial(_rank_tile, plan), start, _merge, plan, options)
    return scores, plan.tiling.states_at(tiles, places, scores.dtype)


@jit_light
def _complete(model: Sides, scores: jax.Array, states: jax.Array) -> tuple[jax.Array, ...]:
    layer, count, listed = model.summed, len(scores), model.listed.features(states)
    inputs, choices = add_bias(dot(listed, model.weights.T), model.summed_bias), layer.choices()
    gains = jnp.pad(inputs, ((0, 0), (0, 2))).at[:, -1].set(-jnp.inf)[:, choices]
    losses = (gains - gains.max(2, keepdims=True)).transpose(1, 0, 2)

    def extend(beam: Any, losses: jax.Array) -> Any:
        scores, chosen = lax.top_k((beam[0][:, None] + losses[beam[1]]).ravel(), count)
        parents, picks = jnp.divmod(chosen, choices.shape[1])
        return (scores, beam[1][parents]), (parents, picks)

    ranks = jnp.arange(count, dtype=np.int32)
    (scores, origins), trail = lax.scan(extend, (scores, ranks), losses)
    picks = lax.scan(lambda at, step: (step[0][at], step[1][at]), ranks, trail, reverse=True)[1]
    # A continuous column has no choice: it stands at its mode.
    on = jnp.asarray(choices)[jnp.arange(len(choices))[:, None], picks].T
    discrete = jnp.zeros_like(inputs).at[ranks[:, None], on].set(1, mode="drop")
    summed = jnp.where(
        np.isinf(layer.spread(layer.sizes))[None], layer.mode(inputs[origins]), discrete
    )
    return scores, summed, listed[origins]


def likeliest(model: Sides, options: Options, count: int) -> tuple[jax.Array, ...]:
    """Log weights, best first, and the features of the summed layer and of the listed one.

    The log weights leave out `base(0)`, and are -inf past the last state.
    """
    frozen = model._replace(summed=_Frozen(model.summed))  # type: ignore[arg-type]
    direct = dataclasses.replace(options, method="direct")
    return _complete(model, *with_plan(_rank, frozen, direct, jnp.zeros(count, np.int32)))
