"""Exact draws of the listed layer, all made in one pass over its states."""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jrbm._base import jit_light, nan_unless, random, run, tally
from jrbm._exact.kernels import Plan
from jrbm._exact.sums import Options, progress_bar, zero

# The weight so far, and each draw's tile and place within it.
_Draws = tuple[tally.Tally, jax.Array, jax.Array]


def _offer_tile(plan: Plan, seeds: jax.Array, tile: jax.Array, draws: _Draws) -> _Draws:
    """Each draw moves into the tile with the tile's share of the weight so far."""
    total, tiles, places = draws
    total, weights = tally.weigh(total, plan.log_weights(tile))
    tree, seeds = random.sum_tree(weights.ravel()), random.fold(seeds, tile)
    total = tally.add(total, tree[1])
    moves = random.uniform(random.fold(seeds, 0), 1, tree.dtype)[:, 0] * total.sums <= tree[1]
    tiles = jnp.where(moves, tile.astype(tiles.dtype), tiles)
    return total, tiles, jnp.where(moves, random.descend(tree, random.fold(seeds, 1)), places)


@jit_light
def _decode(plan: Plan, seeds: jax.Array, draws: _Draws) -> jax.Array:
    total, tiles, places = draws
    states = plan.states_at(random.fold(seeds, -1), tiles, places)
    return nan_unless(~jnp.isnan(total.sums), states)


def draw_listed(plan: Plan, options: Options, seeds: jax.Array) -> jax.Array:
    nowhere, num_tiles = jnp.zeros(len(seeds), jnp.int32), plan.tiling.num_tiles
    draws = tally.empty(zero(plan)), nowhere, nowhere
    with progress_bar(plan, options, num_tiles) as bar:
        return _decode(plan, seeds, run(Partial(_offer_tile, plan, seeds), draws, num_tiles, bar))
