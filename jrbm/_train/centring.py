"""The parameters as the optimizer sees them, and its step."""

from typing import Any

import jax

from jrbm._base import dot, jit_once
from jrbm._model import RBM, connected
from jrbm._train.recipe import Recipe, default_rate
from jrbm._train.slopes import Slope
from jrbm._train.state import FitState


def _shifted(params: RBM, visible: jax.Array, hidden: jax.Array) -> RBM:
    return params.replace(
        visible_bias=params.visible_bias + dot(params.weights, hidden),
        hidden_bias=params.hidden_bias + dot(visible, params.weights),
    )


def centred(recipe: Recipe, state: FitState, params: RBM) -> RBM:
    """The same model, with its weights acting on each layer's distance from its offset.

    This takes the large mean direction out of the weights' gradient.
    """
    if not recipe.center:
        return params
    if state.origin is not None:
        params = params.replace(visible=params.layer.relative_to(state.origin))
    return _shifted(params, state.visible_offset, state.hidden_offset)


def _plain(recipe: Recipe, state: FitState, seen: RBM) -> RBM:
    """The inverse of `centred`. Both are affine."""
    if not recipe.center:
        return seen
    if state.origin is not None:
        seen = seen.replace(visible=seen.layer.absolute_from(state.origin))
    return _shifted(seen, -state.visible_offset, -state.hidden_offset)


@jit_once
def probe_optimizer(recipe: Recipe, params: RBM, state: FitState, counts: jax.Array) -> jax.Array:
    """The size of the optimizer's steps on a made-up loss, with its counters at `counts`."""
    import optax

    def sizes(count: jax.Array) -> jax.Array:
        def step(carry: Any, _: None) -> tuple[Any, jax.Array]:
            point, (updates, own) = carry[0], recipe.optimizer.toy_step(*carry)
            updates = optax.tree.cast_like(updates, point)
            return (optax.apply_updates(point, updates), own), optax.tree.norm(updates)

        own = jax.tree.map(
            lambda x: x + count if x.dtype == count.dtype and not x.ndim else x, state.optimizer
        )
        return jax.lax.scan(step, (optax.tree.ones_like(params), own), length=3)[1]

    return jax.lax.map(sizes, counts)


def apply_optimizer(
    recipe: Recipe,
    params: RBM,
    state: FitState,
    slope: Slope,
    last_step: jax.Array,
    factor: Any,
    connections: jax.Array | None,
) -> tuple[RBM, Any, jax.Array]:
    """The new parameters and optimizer state, and the gradient's norm. `factor` scales the step."""
    import optax

    seen = centred(recipe, state, params)
    _, to_plain = jax.linearize(lambda tree: _plain(recipe, state, tree), seen)
    gradient = connected(jax.linear_transpose(to_plain, seen)(slope.gradient)[0], connections)
    updates, optimizer = recipe.optimizer.update(
        gradient, state.optimizer, seen, slope.value, lambda x: slope.loss(_plain(recipe, state, x))
    )
    if recipe.has_default_optimizer:
        factor *= -default_rate(len(params.hidden_bias), state.step, last_step)
    updates = optax.tree.cast_like(optax.tree.scale(factor, updates), seen)
    moved = optax.apply_updates(params, to_plain(connected(updates, connections)))
    if state.origin is not None:
        moved = moved.replace(visible=moved.layer.held_up(params.layer, state.origin))
    return moved, optimizer, optax.tree.norm(gradient)
