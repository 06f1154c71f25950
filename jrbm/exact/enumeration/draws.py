"""Exact draws of the listed layer, all made in one pass over its states."""

import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.exact.enumeration import tally
from jrbm.exact.enumeration.kernels.plan import Plan
from jrbm.exact.enumeration.sums import Options, over_tiles
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.batches import padded_count
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, is_traced

# The weight so far, and each draw's seed, tile, and place within it.
_Draws = tuple[tally.Tally, Array, Array, Array]
# So many draws cost little beside a tile.
_LEAST_DRAWS = 1024


def _offer_tile(plan: Plan, tile: Array, draws: _Draws) -> _Draws:
    """Each draw moves into the tile with the tile's share of the weight so far."""
    total, seeds, tiles, places = draws
    total, weights = tally.weigh(total, plan.log_weights(tile))
    weight, own = weights.sum(1).sum(), random.fold(seeds, tile)
    total = tally.add(total, weight)
    moves = random.uniform(random.fold(own, 0), 1, weight.dtype)[:, 0] * total.sums <= weight
    chosen = random.descend(random.sum_tree(weights.ravel()), random.fold(own, 1))
    return (
        total,
        seeds,
        xp.where(moves, tile.astype(tiles.dtype), tiles),
        xp.where(moves, chosen, places),
    )


def _merge(draws: _Draws, axes: tuple[str, ...]) -> _Draws:
    """Each draw is taken from one device, chosen by the weight of its tiles."""
    total, seeds = draws[:2]
    weights = lax.all_gather(total.sums * xp.exp(total.scale - lax.pmax(total.scale, axes)), axes)
    owners = random.descend(random.sum_tree(weights), random.fold(seeds, -2))
    own = [xp.where(owners == lax.axis_index(axes), numbers, 0) for numbers in draws[2:]]
    tiles, places = lax.psum(own, axes)
    return tally.merge(total, axes), lax.pmax(seeds, axes), tiles, places


@host_or_jit
def _decode(plan: Plan, weight: Array, seeds: Array, tiles: Array, places: Array) -> Array:
    return nan_unless(~xp.isnan(weight), plan.states_at(random.fold(seeds, -1), tiles, places))


def draw_listed(plan: Plan, options: Options, seeds: Array) -> Array:
    count, terms = len(seeds), len(seeds) * (plan.tiling.low + plan.tiling.high)
    if not (is_traced(plan, seeds) or plan.suits_host(terms)):
        seeds = xp.pad(seeds, ((0, padded_count(count, _LEAST_DRAWS) - count), (0, 0)))
    nowhere = np.zeros(len(seeds), np.int32)
    start = tally.empty(np.zeros((), plan.dtype)), seeds, nowhere, nowhere
    total, *draws = over_tiles(Partial(_offer_tile, plan), start, _merge, plan, options, terms)
    return _decode(plan, total.sums, *(each[:count] for each in draws))
