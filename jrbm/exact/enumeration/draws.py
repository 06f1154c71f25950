"""Exact draws of the listed layer, all made in one pass over its states.

This is reservoir sampling by tiles. Each draw moves into a new tile with the probability of that
tile's share of the weight so far, and there takes a state in proportion to its weight.
"""

from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from jrbm.exact.enumeration import running_sum
from jrbm.exact.enumeration.kernels.choice import Model
from jrbm.exact.enumeration.kernels.plan import Plan
from jrbm.exact.enumeration.loop import for_each_platform, over_tiles, plan_sum
from jrbm.exact.enumeration.running_sum import RunningSum
from jrbm.exact.options import Options
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.batches import padded_count
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, is_traced

# So many draws cost little beside a tile, so a smaller count is padded to share their program.
_LEAST_DRAWS = 1024
# A tile's own number seeds the choices in it. These seed the choices that belong to no tile.
_FOR_DECODING = -1
_FOR_MERGING = -2


class _Reservoir(NamedTuple):
    """The draws so far.

    Attributes:
        total: The weight of the tiles that have been offered.
        tiles: The tile in which each draw lies.
        places: Its place in that tile's flattened table.
    """

    total: RunningSum
    tiles: Array
    places: Array


@for_each_platform
def draw_hidden(model: Model, options: Options, seeds: Array) -> Array:
    """Returns a listed state for each of the seeds, shaped `(draws, columns)`."""
    plan = plan_sum(model, options)
    count = len(seeds)
    extra_terms = count * (plan.tiling.low + plan.tiling.high)
    padded = seeds
    if not is_traced(plan, seeds) and not plan.suits_host(extra_terms):
        padded = xp.pad(seeds, ((0, padded_count(count, _LEAST_DRAWS) - count), (0, 0)))
    nowhere = np.zeros(len(padded), np.int32)
    start = _Reservoir(RunningSum.empty(plan.dtype), nowhere, nowhere)
    offer = Partial(_offer_tile, plan, padded)
    end = over_tiles(offer, start, Partial(_merge, padded), plan, options, extra_terms)
    return _decode(plan, seeds, _Reservoir(end.total, end.tiles[:count], end.places[:count]))


def _offer_tile(plan: Plan, seeds: Array, tile: Array, reservoir: _Reservoir) -> _Reservoir:
    total, weights = reservoir.total.rescaled_for(plan.log_weights(tile))
    tile_weight = weights.sum(1).sum()
    total = total.add(tile_weight)
    weight_so_far, _ = total.sums

    seeds = random.fold(seeds, tile)
    coins = random.uniform(random.fold(seeds, 0), 1, weights.dtype)[:, 0]
    moves = coins * weight_so_far <= tile_weight
    places = random.descend(random.sum_tree(weights.ravel()), random.fold(seeds, 1))
    return _Reservoir(
        total=total,
        tiles=xp.where(moves, tile.astype(np.int32), reservoir.tiles),
        places=xp.where(moves, places, reservoir.places),
    )


@host_or_jit
def _merge(seeds: Array, parts: _Reservoir) -> _Reservoir:
    """Takes each draw from one device's reservoir, chosen by the weight of its tiles."""
    scales = parts.total.scale
    weights = parts.total.sums[0] * xp.exp(scales - scales.max())
    devices = random.descend(random.sum_tree(weights), random.fold(seeds, _FOR_MERGING))[None]
    return _Reservoir(
        total=running_sum.merge(parts.total),
        tiles=xp.take_along_axis(parts.tiles, xp.minimum(devices, len(weights) - 1), 0)[0],
        places=xp.take_along_axis(parts.places, xp.minimum(devices, len(weights) - 1), 0)[0],
    )


@host_or_jit
def _decode(plan: Plan, seeds: Array, reservoir: _Reservoir) -> Array:
    """Returns the states in the reservoir, or NaN if the model's weights were."""
    seeds = random.fold(seeds, _FOR_DECODING)
    states = plan.states_at(seeds, reservoir.tiles, reservoir.places)
    total_weight, _ = reservoir.total.sums
    return nan_unless(~xp.isnan(total_weight), states)
