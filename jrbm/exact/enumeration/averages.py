"""The mean of any function of the listed states, and its derivatives, on the fast kernels.

The function comes as a `Closure` of a chunk of states and their weights, which is linear in the
weights. So it can sum its terms in the best way, as by a matrix product.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.exact.enumeration import tally
from jrbm.exact.enumeration.kernels.plan import Plan, Sides
from jrbm.exact.enumeration.sums import Options, read_means, sum_tiles, with_plan
from jrbm.exact.enumeration.tally import Tally
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.closures import Closure
from jrbm.runtime.linear_map import linear_map

# Small enough for the cache, and large enough to hide the loop around it.
_NUMBERS_PER_CHUNK = 2**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reducer:
    add_up: Closure
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    chunk: int = dataclasses.field(metadata={"static": True})  # the states that it takes at once
    terms: float = dataclasses.field(metadata={"static": True})

    def with_floats(self, floats: Any) -> "Reducer":
        return dataclasses.replace(self, add_up=dataclasses.replace(self.add_up, floats=floats))


def make_reducer(
    add_up: Partial, model: Sides, shape: tuple[int, ...], size: int, terms: float = math.inf
) -> Reducer:
    """For `add_up(states, weights)`, which holds about `size` numbers for each state.

    If it is written with `xp`, `terms` is its work for each state.
    """
    layer = model.listed
    bits = (_NUMBERS_PER_CHUNK // max(size, layer.num_features)).bit_length()
    return Reducer(Closure.of(add_up), shape, 2 ** int(min(bits, layer.layout.num_bits)), terms)


def _over_chunks(
    step: Callable[..., Any], start: Any, plan: Plan, tile: Array, weights: Array, size: int
) -> Any:
    """Scans `step(carry, states, weights)` over a tile. Spare places have a weight of 0."""
    low, high = plan.states(tile)
    chunks = xp.pad(weights.ravel(), (0, -weights.size % size)).reshape(-1, size)

    @xp.checkpoint
    def body(carry: Any, chunk: tuple[Array, Array]) -> Any:
        if size % len(low) == 0 == weights.size % size:
            count = size // len(low)
            rows = xp.rows_at(high, chunk[0] * count + np.arange(count, dtype=np.int32))
            return step(carry, (rows[:, None] + low[None]).reshape(size, -1), chunk[1])
        rows, columns = xp.divmod(chunk[0] * size + np.arange(size, dtype=np.int32), len(low))
        return step(carry, xp.rows_at(high, rows) + xp.rows_at(low, columns), chunk[1])

    return xp.scan(body, start, (np.arange(len(chunks), dtype=np.int32), chunks))


@xp.checkpoint
def _add_terms(plan: Plan, reducer: Reducer, tile: Array, total: Tally) -> Tally:
    def step(total: Tally, states: Array, weights: Array) -> tuple[Tally, None]:
        return tally.add(total, (weights.sum(), reducer.add_up(states, weights))), None

    total, weights = tally.weigh(total, plan.log_weights(tile))
    return _over_chunks(step, total, plan, tile, weights, reducer.chunk)[0]


def _sum_mean(plan: Plan, options: Options, reducer: Reducer) -> Array:
    tiling, zeros = plan.tiling, np.zeros(reducer.shape, plan.dtype)
    terms = reducer.terms * math.prod(tiling.sizes[: tiling.low + tiling.high])
    return read_means(sum_tiles(Partial(_add_terms, plan, reducer), plan, zeros, options, terms))[1]


def _add_slopes(
    plan: Plan, reducer: Reducer, value: Array, pull: Array, tile: Array, total: Tally
) -> Tally:
    """∇(pull · mean) = Σ p · pull · ((term - mean) · ∇ log weight + ∇ term)"""

    def step(sums: Any, states: Array, weights: Array) -> tuple[Any, Array]:
        def terms(floats: Any, weights: Array) -> Array:
            return reducer.with_floats(floats).add_up(states, weights) - weights.sum() * value

        own, excess = jax.vjp(terms, reducer.add_up.floats, weights)[1](pull)
        return jax.tree.map(xp.add, sums, own), weights * excess

    total, weights = tally.weigh(total, plan.log_weights(tile))
    start = jax.tree.map(xp.zeros_like, total.sums[1][1])
    own, signed = _over_chunks(step, start, plan, tile, weights, reducer.chunk)
    # A kernel's range allows for weights of up to 1.
    scale = xp.maximum(abs(signed).max(), np.finfo(signed.dtype).tiny)
    sums = plan.sums(tile, signed.ravel()[: weights.size].reshape(weights.shape) / scale)
    return tally.add(total, (weights.sum(), (jax.tree.map(lambda x: scale * x, sums), own)))


def _sum_slopes(plan: Plan, options: Options, reducer: Reducer, *point: Array) -> list[Any]:
    zeros = plan.no_sums(), jax.tree.map(xp.zeros_like, reducer.add_up.floats)
    total = sum_tiles(Partial(_add_slopes, plan, reducer, *point), plan, zeros, options, math.inf)
    sums, own = read_means(total)[1]
    return jax.tree.leaves((plan.gradient(sums), own))


def _mean(model: Sides, reducer: Reducer, options: Options, method: str = "states") -> Array:
    return with_plan(_sum_mean, model, options.replace(method=method), reducer)


@partial(xp.custom_jvp, nondiff_argnums=(2,))
def mean(model: Sides, reducer: Reducer, options: Options) -> Array:
    return _mean(model, reducer, options)


@mean.defjvp
def _mean_jvp(options: Options, primals: tuple[Sides, Reducer], tangents: Any) -> Any:
    value = mean(*primals, options)
    constants, structure = jax.tree.flatten((*primals, value))
    vector, changes = jax.tree.flatten((tangents[0], tangents[1].add_up.floats))
    count = len(constants)

    def forward(method: str, *arrays: Array) -> list[Array]:
        model, reducer, _ = jax.tree.unflatten(structure, arrays[:count])

        def function(model: Sides, floats: Any) -> Array:
            return _mean(model, reducer.with_floats(floats), options, method)

        point, change = (model, reducer.add_up.floats), jax.tree.unflatten(changes, arrays[count:])
        return [jax.jvp(function, point, change)[1]]

    def backward(*arrays: Array) -> list[Array]:
        model, *others = jax.tree.unflatten(structure, arrays[:count])
        each = options.replace(method="states")
        return with_plan(_sum_slopes, model, each, *others, arrays[count])

    fast, plain = partial(forward, "states"), partial(forward, "direct")
    return value, linear_map(fast, backward, plain, constants, vector)[0]
