"""The mean of any function `f` of the listed states, and its derivatives, on the fast kernels.

    mean  = Σ p(h) · f(h)
    ∇mean = Σ p(h) · ((f(h) - mean) · ∇ log weight(h) + ∇f(h))

A kernel gives the weights of a whole tile. The function then takes the tile in smaller chunks.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm.exact import direct
from jrbm.exact.enumeration.kernels.plan import Plan
from jrbm.exact.enumeration.loop import for_each_platform, plan_sum, sum_over_tiles
from jrbm.exact.enumeration.running_sum import RunningSum
from jrbm.exact.options import Options
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.linear_map import linear_map

Carry = TypeVar("Carry")

# Small enough for the cache, and large enough to hide the loop around it.
_NUMBERS_PER_CHUNK = 2**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summand:
    """A function to average.

    Attributes:
        weighted_sum: `weighted_sum(states, weights)` returns `Σ weight · f(state)` for a chunk. It
            takes the sum itself so that it can do so in the best way, as by a matrix product.
        shape: That of `f(state)`.
        chunk_size: The states that it takes at once.
        terms: Its work for each state, or infinity if it is not written with `xp`.
    """

    weighted_sum: Partial
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    chunk_size: int = dataclasses.field(metadata={"static": True})
    terms: float = dataclasses.field(metadata={"static": True})

    def float_leaves(self) -> list[Array]:
        """Returns the arrays that the function closes over and that have derivatives."""
        return [leaf for leaf in jax.tree.leaves(self) if _is_float(leaf)]

    def with_float_leaves(self, floats: Sequence[Array]) -> "Summand":
        """Returns a copy with other values for `float_leaves`."""
        replacements = iter(floats)
        return jax.tree.map(lambda leaf: next(replacements) if _is_float(leaf) else leaf, self)


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)


def make_summand(
    weighted_sum: Partial, model: RBM, shape: tuple[int, ...], size: int, terms: float = math.inf
) -> Summand:
    """Returns the `Summand` for a function that holds about `size` numbers for each state."""
    listed = model.hidden_layer
    bits = (_NUMBERS_PER_CHUNK // max(size, listed.num_features)).bit_length()
    return Summand(weighted_sum, shape, 2 ** int(min(bits, listed.layout.num_bits)), terms)


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def mean(model: RBM, options: Options, summand: Summand) -> Array:
    """Returns the mean of a function of the model's hidden states."""
    return _sum_values(model, options.replace(method="states"), summand)


@for_each_platform
def _sum_values(model: RBM, options: Options, summand: Summand) -> Array:
    """As `mean`, with no rule of its own, so that JAX differentiates its kernel."""
    plan = plan_sum(model, options)
    zeros = np.zeros(summand.shape, plan.dtype)
    terms = summand.terms * plan.tiling.states_per_tile
    _, value = sum_over_tiles(Partial(_add_values, plan, summand), plan, options, zeros, terms)
    return value


@xp.checkpoint
def _add_values(plan: Plan, summand: Summand, tile: Array, total: RunningSum) -> RunningSum:
    def add_chunk(total: RunningSum, states: Array, weights: Array) -> tuple[RunningSum, None]:
        return total.add(weights.sum(), summand.weighted_sum(states, weights)), None

    total, weights = total.rescaled_for(plan.log_weights(tile))
    total, _ = _scan_chunks(add_chunk, total, plan, tile, weights, summand.chunk_size)
    return total


def _scan_chunks(
    step: Callable[[Carry, Array, Array], tuple[Carry, Any]],
    carry: Carry,
    plan: Plan,
    tile: Array,
    weights: Array,
    size: int,
) -> tuple[Carry, Any]:
    """Scans `step(carry, states, weights)` over a tile, in chunks that are padded with weight 0."""
    low, high = plan.states(tile)
    chunks = xp.pad(weights.ravel(), (0, -weights.size % size)).reshape(-1, size)
    holds_whole_rows = size % len(low) == 0 and weights.size % size == 0

    @xp.checkpoint
    def take_chunk(carry: Carry, chunk: tuple[Array, Array]) -> tuple[Carry, Any]:
        index, chunk_weights = chunk
        if holds_whole_rows:
            # A broadcast is quicker than a gather.
            num_rows = size // len(low)
            rows = xp.rows_at(high, index * num_rows + np.arange(num_rows, dtype=np.int32))
            states = (rows[:, None] + low[None]).reshape(size, -1)
        else:
            rows, columns = xp.divmod(index * size + np.arange(size, dtype=np.int32), len(low))
            states = xp.rows_at(high, rows) + xp.rows_at(low, columns)
        return step(carry, states, chunk_weights)

    return xp.scan(take_chunk, carry, (np.arange(len(chunks), dtype=np.int32), chunks))


@mean.defjvp
def _mean_jvp(
    options: Options, primals: tuple[RBM, Summand], tangents: tuple[RBM, Summand]
) -> tuple[Array, Array]:
    """Forward mode differentiates the pass, and reverse mode takes a pass of its own."""
    model, summand = primals
    value = mean(model, options, summand)
    constants, constants_structure = jax.tree.flatten((model, summand, value))
    pairs = zip(jax.tree.leaves(summand), jax.tree.leaves(tangents[1]), strict=True)
    float_changes = [change for leaf, change in pairs if _is_float(leaf)]
    vector, vector_structure = jax.tree.flatten((tangents[0], float_changes))

    def forward(method: str, *arrays: Array) -> list[Array]:
        model, summand, _ = jax.tree.unflatten(constants_structure, arrays[: len(constants)])
        changes = jax.tree.unflatten(vector_structure, arrays[len(constants) :])

        def value_at(model: RBM, floats: list[Array]) -> Array:
            with_method = options.replace(method=method)
            return _sum_values(model, with_method, summand.with_float_leaves(floats))

        _, change = jax.jvp(value_at, (model, summand.float_leaves()), changes)
        return [change]

    def backward(*arrays: Array) -> list[Array]:
        model, summand, value = jax.tree.unflatten(constants_structure, arrays[: len(constants)])
        cotangent = arrays[len(constants)]
        return _sum_gradients(model, options.replace(method="states"), summand, value, cotangent)

    fast = partial(forward, "states")
    plain = partial(forward, "direct")
    (change,) = linear_map(fast, backward, plain, constants, vector)
    return value, change


@for_each_platform
def _sum_gradients(
    model: RBM, options: Options, summand: Summand, value: Array, cotangent: Array
) -> list[Array]:
    """Returns the gradient of `cotangent · mean` in the model's leaves, then in the function's."""
    plan = plan_sum(model, options)
    zeros = _GradientSums(
        of_model=plan.zero_sums(),
        of_function=[xp.zeros_like(leaf) for leaf in summand.float_leaves()],
        excess=np.zeros((), plan.dtype),
        of_best_states=[xp.zeros_like(leaf) for leaf in jax.tree.leaves(model)],
    )
    add_tile = Partial(_add_gradients, model, plan, summand, value, cotangent)
    _, means = sum_over_tiles(add_tile, plan, options, zeros, math.inf)
    pairs = zip(plan.gradient(means.of_model), means.of_best_states, strict=True)
    return [of_model - means.excess * of_best for of_model, of_best in pairs] + means.of_function


class _GradientSums(NamedTuple):
    """The weighted sums behind a gradient. A state's *excess* is `cotangent · (f(h) - mean)`.

    Attributes:
        of_model: The sum of `excess · ∇ log weight`, in the plan's own form.
        of_function: The sum of `cotangent · ∇f`.
        excess: The sum of the excesses. It would be 0 if the mean were not rounded.
        of_best_states: The sum of `∇ log weight` at each tile's likeliest state. In a cold model,
            that is about what the rounding of the mean has been multiplied by in `of_model`.
    """

    of_model: Any
    of_function: list[Array]
    excess: Array
    of_best_states: list[Array]


def _add_gradients(
    model: RBM,
    plan: Plan,
    summand: Summand,
    value: Array,
    cotangent: Array,
    tile: Array,
    total: RunningSum,
) -> RunningSum:
    def add_chunk(sums: list[Array], states: Array, weights: Array) -> tuple[list[Array], Array]:
        def excess(floats: list[Array], weights: Array) -> Array:
            weighted_sum = summand.with_float_leaves(floats).weighted_sum(states, weights)
            return weighted_sum - weights.sum() * value

        _, pull_back = jax.vjp(excess, summand.float_leaves(), weights)
        of_function, excess_of_states = pull_back(cotangent)
        return jax.tree.map(xp.add, sums, of_function), weights * excess_of_states

    total, weights = total.rescaled_for(plan.log_weights(tile))
    zeros = [xp.zeros_like(leaf) for leaf in summand.float_leaves()]
    of_function, chunks = _scan_chunks(add_chunk, zeros, plan, tile, weights, summand.chunk_size)
    signed_weights = chunks.ravel()[: weights.size].reshape(weights.shape)
    # A kernel's range allows for weights of up to 1.
    scale = xp.maximum(abs(signed_weights).max(), np.finfo(weights.dtype).tiny)
    of_model = jax.tree.map(lambda leaf: scale * leaf, plan.sums(tile, signed_weights / scale))

    tile_weight = weights.sum()
    low, high = plan.states(tile)
    row = weights.max(1).argmax()
    best_state = xp.rows_at(high, row) + xp.rows_at(low, xp.rows_at(weights, row).argmax())
    features = model.hidden_layer.features(best_state[None])
    of_best_state = jax.tree.leaves(direct.gradient(model, features, tile_weight[None]))
    sums = _GradientSums(of_model, of_function, signed_weights.sum(), of_best_state)
    return total.add(tile_weight, sums)
