"""The mean of any function of the listed states, and its derivatives, on the fast kernels.

The function comes as a `Closure` of a chunk of states and their weights, which is linear in the
weights. So it can sum its terms in the best way, as by a matrix product.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._base import Closure, Tally, close, jit_once, linear_map, tally
from jrbm._exact.kernels import Plan, Sides
from jrbm._exact.sums import Options, sum_tiles, with_plan, zero

# Small enough for the cache, and large enough to hide the loop around it.
_NUMBERS_PER_CHUNK = 2**20


def make_reducer(add_up: Callable[..., jax.Array], model: Sides, size: int) -> Closure:
    """For `add_up(states, weights)`, which needs about `size` numbers for each state."""
    layer, dtype = model.listed, model.weights.dtype
    bits = min((_NUMBERS_PER_CHUNK // max(size, layer.num_features)).bit_length(), layer.num_bits)
    shapes = (2 ** int(bits), layer.num_columns), (2 ** int(bits),)
    return close(add_up, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))


def _over_chunks(
    step: Callable[..., Any], start: Any, plan: Plan, tile: jax.Array, weights: jax.Array, size: int
) -> Any:
    """Scans `step(carry, states, weights)` over a tile. Spare places have a weight of 0."""
    low, high = plan.states(tile)
    chunks = jnp.pad(weights.ravel(), (0, -weights.size % size)).reshape(-1, size)

    @jax.checkpoint
    def body(carry: Any, chunk: tuple[jax.Array, jax.Array]) -> Any:
        if size % len(low) == 0 == weights.size % size:
            rows = lax.dynamic_slice_in_dim(high, chunk[0] * (size // len(low)), size // len(low))
            return step(carry, (rows[:, None] + low[None]).reshape(size, -1), chunk[1])
        rows, columns = jnp.divmod(chunk[0] * size + jnp.arange(size), len(low))
        return step(carry, high.at[rows].get(mode="clip") + low[columns], chunk[1])

    return lax.scan(body, start, (jnp.arange(len(chunks)), chunks))


@jax.checkpoint
def _add_terms(plan: Plan, reducer: Closure, tile: jax.Array, total: Tally) -> Tally:
    def step(total: Tally, states: jax.Array, weights: jax.Array) -> tuple[Tally, None]:
        return tally.add(total, (weights.sum(), reducer(states, weights))), None

    total, weights = tally.weigh(total, plan.log_weights(tile))
    return _over_chunks(step, total, plan, tile, weights, reducer.takes[1].size)[0]


@jit_once
def _read_mean(total: Tally) -> jax.Array:
    return total.sums[1] / total.sums[0]


def _sum_mean(plan: Plan, options: Options, reducer: Closure) -> jax.Array:
    zeros = zero(plan), jnp.zeros(reducer.gives.shape, reducer.gives.dtype)
    return _read_mean(sum_tiles(_add_terms, plan, zeros, options, reducer))


def _add_slopes(
    plan: Plan, reducer: Closure, value: jax.Array, pull: jax.Array, tile: jax.Array, total: Tally
) -> Tally:
    """∇(pull · mean) = Σ p · pull · ((term - mean) · ∇ log weight + ∇ term)"""

    def step(sums: Any, states: jax.Array, weights: jax.Array) -> tuple[Any, jax.Array]:
        def terms(floats: Any, weights: jax.Array) -> jax.Array:
            return (
                dataclasses.replace(reducer, floats=floats)(states, weights) - weights.sum() * value
            )

        own, excess = jax.vjp(terms, reducer.floats, weights)[1](pull)
        return jax.tree.map(jnp.add, sums, own), weights * excess

    total, weights = tally.weigh(total, plan.log_weights(tile))
    start = jax.tree.map(jnp.zeros_like, total.sums[2])
    own, signed = _over_chunks(step, start, plan, tile, weights, reducer.takes[1].size)
    # A kernel's range allows for weights of up to 1.
    scale = jnp.maximum(jnp.abs(signed).max(), jnp.finfo(signed.dtype).tiny)
    sums = plan.sums(tile, signed.ravel()[: weights.size].reshape(weights.shape) / scale)
    return tally.add(total, (weights.sum(), jax.tree.map(lambda x: scale * x, sums), own))


def _sum_slopes(plan: Plan, options: Options, reducer: Closure, *point: jax.Array) -> list[Any]:
    zeros = zero(plan), plan.no_sums(), jax.tree.map(jnp.zeros_like, reducer.floats)
    weight, sums, own = sum_tiles(_add_slopes, plan, zeros, options, reducer, *point).sums
    sums, own = jax.tree.map(lambda leaf: leaf / weight, (sums, own))
    return jax.tree.leaves((plan.gradient(sums), own))


def _mean(model: Sides, reducer: Closure, options: Options, method: str = "states") -> jax.Array:
    return with_plan(_sum_mean, model, dataclasses.replace(options, method=method), reducer)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def mean(model: Sides, reducer: Closure, options: Options) -> jax.Array:
    return _mean(model, reducer, options)


@mean.defjvp
def _mean_jvp(options: Options, primals: tuple[Sides, Closure], tangents: Any) -> Any:
    value = mean(*primals, options)
    constants, structure = jax.tree.flatten((*primals, value))
    vector, changes = jax.tree.flatten((tangents[0], tangents[1].floats))
    count = len(constants)

    def forward(method: str, *arrays: jax.Array) -> list[jax.Array]:
        model, reducer, _ = jax.tree.unflatten(structure, arrays[:count])

        def function(model: Sides, floats: Any) -> jax.Array:
            return _mean(model, dataclasses.replace(reducer, floats=floats), options, method)

        change = jax.tree.unflatten(changes, arrays[count:])
        return [jax.jvp(function, (model, reducer.floats), change)[1]]

    def backward(*arrays: jax.Array) -> list[jax.Array]:
        model, *others = jax.tree.unflatten(structure, arrays[:count])
        each = dataclasses.replace(options, method="states")
        return with_plan(_sum_slopes, model, each, *others, arrays[count])

    fast, plain = partial(forward, "states"), partial(forward, "direct")
    return value, linear_map(fast, backward, plain, constants, vector)[0]
