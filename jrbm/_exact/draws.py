"""Exact draws of the listed layer, all made in one pass over its states."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jrbm._base import jit_light, nan_unless, random, tally
from jrbm._exact.kernels import Plan
from jrbm._exact.sums import Options, over_tiles, zero

# The weight so far, and each draw's seed, tile, and place within it.
_Draws = tuple[tally.Tally, jax.Array, jax.Array, jax.Array]


def _offer_tile(plan: Plan, tile: jax.Array, draws: _Draws) -> _Draws:
    """Each draw moves into the tile with the tile's share of the weight so far."""
    total, seeds, tiles, places = draws
    total, weights = tally.weigh(total, plan.log_weights(tile))
    tree, own = random.sum_tree(weights.ravel()), random.fold(seeds, tile)
    total = tally.add(total, tree[1])
    moves = random.uniform(random.fold(own, 0), 1, tree.dtype)[:, 0] * total.sums <= tree[1]
    tiles = jnp.where(moves, tile.astype(tiles.dtype), tiles)
    return total, seeds, tiles, jnp.where(moves, random.descend(tree, random.fold(own, 1)), places)


def _merge(draws: _Draws, axes: tuple[str, ...]) -> _Draws:
    """Each draw is taken from one device, chosen by the weight of its tiles."""
    total, seeds = draws[:2]
    weights = lax.all_gather(total.sums * jnp.exp(total.scale - lax.pmax(total.scale, axes)), axes)
    is_own = random.descend(random.sum_tree(weights), random.fold(seeds, -2)) == lax.axis_index(
        axes
    )
    tiles, places = lax.psum([jnp.where(is_own, numbers, 0) for numbers in draws[2:]], axes)
    return tally.merge(total, axes), lax.pmax(seeds, axes), tiles, places


@jit_light
def _decode(plan: Plan, draws: _Draws) -> jax.Array:
    total, seeds, tiles, places = draws
    return nan_unless(~jnp.isnan(total.sums), plan.states_at(random.fold(seeds, -1), tiles, places))


def draw_listed(plan: Plan, options: Options, seeds: jax.Array) -> jax.Array:
    nowhere = jnp.zeros(len(seeds), jnp.int32)
    draws = tally.empty(zero(plan)), seeds, nowhere, nowhere
    return _decode(plan, over_tiles(Partial(_offer_tile, plan), draws, _merge, plan, options))
