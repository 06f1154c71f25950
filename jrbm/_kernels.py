"""One tile's log weights and moments, by the fastest kernel that is exact for the weights.

Everything here enumerates the hidden layer. Callers swap the layers if the visible one is smaller.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jrbm import _direct, _factored
from jrbm._layer import dot
from jrbm._params import RBM, with_finite_biases
from jrbm._tiles import Tiling

# Below these the table costs more than it saves.
_LEAST_FACTORED_TILE_BITS = 9
_LEAST_FACTORED_TERMS = 2**18


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """A model's exact means, which are also the gradient of its log Z.

    Attributes:
        visible: The mean of `v`, shaped `(V,)`.
        hidden: The mean of `h`, shaped `(H,)`.
        visible_hidden: The mean of `v·hᵀ`, shaped `(V, H)`.
    """

    visible: jax.Array
    hidden: jax.Array
    visible_hidden: jax.Array


class Plan(NamedTuple):
    """A model with its units in the order that the kernels want, and what they share."""

    tiling: Tiling
    params: RBM
    visible_places: jax.Array  # where each of the caller's units now is
    hidden_places: jax.Array
    table: _factored.Table | None = None
    kernel: jax.Array | None = None  # an index into RUN_LENGTHS, or one past it for direct


@jax.custom_batching.custom_vmap
def _for_every_model(usable: jax.Array) -> jax.Array:
    """Under `vmap`, the kernels that suit all models: a batched `switch` would run each one."""
    return usable


@_for_every_model.def_vmap
def _reduce_over_models(_: int, batched: list[bool], usable: jax.Array) -> tuple[jax.Array, bool]:
    return _for_every_model(usable.all(0) if batched[0] else usable), False


@jax.jit(static_argnames="method")
def make_plan(params: RBM, tiling: Tiling, method: str) -> Plan:
    never_on = jnp.isneginf(params.visible_bias)
    params = with_finite_biases(params)
    width, num_units = params.weights.shape
    if (
        method == "direct"
        or tiling.low_bits + tiling.high_bits < _LEAST_FACTORED_TILE_BITS
        or width << num_units < _LEAST_FACTORED_TERMS
    ):
        return Plan(tiling, params, jnp.arange(width), jnp.arange(num_units))

    padding = (0, _factored.padded_width(width) - width)
    weights = jnp.pad(jnp.where(never_on[:, None], 0, params.weights), (padding, (0, 0)))
    visible_bias = jnp.pad(params.visible_bias, padding, constant_values=-jnp.inf)
    # The weakest hidden units become the low bits, which keeps the table's entries small.
    hidden_order = jnp.argsort(jnp.square(weights).sum(0))
    weights = weights[:, hidden_order]
    visible_order = _factored.deal(jnp.abs(weights[:, : tiling.low_bits]).sum(1))
    params = RBM(
        weights[visible_order], visible_bias[visible_order], params.hidden_bias[hidden_order]
    )
    table, usable = _factored.make_table(params, tiling)
    kernel = (~_for_every_model(usable)).sum()
    return Plan(
        tiling, params, _invert(visible_order)[:width], _invert(hidden_order), table, kernel
    )


def _invert(order: jax.Array) -> jax.Array:
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))


def _states(plan: Plan, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
    dtype = plan.params.weights.dtype
    return plan.tiling.low_states(dtype), plan.tiling.high_states(tile, dtype)


def tile_log_weights(plan: Plan, tile: jax.Array) -> jax.Array:
    """c·h + Σ_i softplus(b + W·h)_i for each state of a tile, shaped `(high, low)`."""
    low, high = _states(plan, tile)
    direct = partial(_direct.log_normalisers, plan.params, low, high, plan.tiling.lanes)
    if plan.table is None or plan.kernel is None:
        normalisers = direct()
    else:
        normalisers = _factored.log_normalisers(plan.table, high, plan.kernel, direct)
    # Added last, so that under `vmap` models that differ only in c share the rest.
    low_bias, high_bias = jnp.split(plan.params.hidden_bias, [low.shape[1]])
    return normalisers + (dot(high, high_bias)[:, None] + dot(low, low_bias)[None])


def tile_moments(plan: Plan, tile: jax.Array, weights: jax.Array) -> Moments:
    """The sums over a tile of weight × v, h and v·hᵀ, with the visible layer averaged out."""
    low, high = _states(plan, tile)
    direct = partial(_direct.weighted_means, plan.params, low, high, weights, plan.tiling.lanes)
    if plan.table is None or plan.kernel is None:
        by_low, by_high = direct()
    else:
        factored = partial(_factored.weighted_means, plan.table, high, weights)
        by_low, by_high = lax.cond(plan.kernel < len(_factored.RUN_LENGTHS), factored, direct)
    visible = by_high.sum(0)
    visible_hidden = jnp.concatenate([dot(low.T, by_low), dot(high.T, by_high)]).T
    hidden = jnp.concatenate([dot(weights.sum(0), low), dot(weights.sum(1), high)])
    return Moments(visible, hidden, visible_hidden)


def restore_order(plan: Plan, moments: Moments) -> Moments:
    """Moments of the plan's model, as moments of the caller's."""
    rows, columns = plan.visible_places, plan.hidden_places
    return Moments(
        moments.visible[rows], moments.hidden[columns], moments.visible_hidden[rows][:, columns]
    )
