"""The parameters as the optimizer sees them, and its step."""

from typing import Any

import jax

from jrbm._base import dot
from jrbm._model import RBM, replace
from jrbm._train.recipe import Recipe, default_rate
from jrbm._train.slopes import Slope
from jrbm._train.state import FitState


def _shifted(params: RBM, visible: jax.Array, hidden: jax.Array) -> RBM:
    return replace(
        params,
        visible_bias=params.visible_bias + dot(params.weights, hidden),
        hidden_bias=params.hidden_bias + dot(visible, params.weights),
    )


def centred(recipe: Recipe, state: FitState, params: RBM) -> RBM:
    """The same model, with its weights acting on each layer's distance from its offset.

    This takes the large mean direction out of the weights' gradient.
    """
    if state.origin is not None:
        params = replace(params, visible=params.layer.relative_to(state.origin))
    return _shifted(params, state.visible_offset, state.hidden_offset) if recipe.center else params


def _plain(recipe: Recipe, state: FitState, seen: RBM) -> RBM:
    """The inverse of `centred`. Both are affine."""
    if state.origin is not None:
        seen = replace(seen, visible=seen.layer.absolute_from(state.origin))
    return _shifted(seen, -state.visible_offset, -state.hidden_offset) if recipe.center else seen


def apply_optimizer(
    recipe: Recipe, params: RBM, state: FitState, slope: Slope, last_step: jax.Array
) -> tuple[RBM, Any, jax.Array]:
    """The new parameters and optimizer state, and the gradient's norm."""
    import optax

    seen = centred(recipe, state, params)
    _, to_plain = jax.linearize(lambda tree: _plain(recipe, state, tree), seen)
    (gradient,) = jax.linear_transpose(to_plain, seen)(slope.gradient)
    updates, optimizer = recipe.optimizer.update(
        gradient,
        state.optimizer,
        seen,
        value=slope.value,
        grad=gradient,
        value_fn=lambda tree: slope.loss(_plain(recipe, state, tree)),
    )
    if recipe.has_default_optimizer:
        rate = default_rate(len(params.hidden_bias), state.step, last_step)
        updates = optax.tree.scale(-rate, updates)
    updates = to_plain(optax.tree.cast_like(updates, seen))
    return optax.apply_updates(params, updates), optimizer, optax.tree.norm(gradient)
