"""A run's first state, and one step: a batch, the method's gradient, and a centred update."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.layers import standardisation
from jrbm.layers.gaussian import Gaussian
from jrbm.model.checks import mask_weights
from jrbm.model.conditionals import sampled_pseudolikelihood
from jrbm.model.data import Dataset, column_means
from jrbm.model.energies import hidden_means
from jrbm.model.init import standardise
from jrbm.model.rbm import RBM
from jrbm.runtime import random
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot
from jrbm.train.gradients import Gradient, draw_batch, fill_holes, first_guesses
from jrbm.train.losses import weighted_sum
from jrbm.train.recipe import FitConfig, default_rate
from jrbm.train.results import figure_names
from jrbm.train.state import FitState, Run
from jrbm.train.validation import Entry, Validation, has_stopped, observe, rate_factor

# The hidden offset follows the mean over about a hundred batches.
_OFFSET_RATE = 0.01


class Setting(NamedTuple):
    """What stays the same through one call."""

    recipe: FitConfig
    data: Dataset
    connections: Array | None
    validation: Validation | None
    every: int
    last_step: Any


def _shifted(params: RBM, visible: Array, hidden: Array) -> RBM:
    return params.replace(
        visible_bias=params.visible_bias + dot(params.weights, hidden),
        hidden_bias=params.hidden_bias + dot(visible, params.weights),
    )


def centred(recipe: FitConfig, state: FitState, params: RBM) -> RBM:
    """The same model, with its weights acting on each layer's distance from its offset.

    This takes the large mean direction out of the weights' gradient.
    """
    if not recipe.center:
        return params
    if state.origin is not None:
        params = params.replace(visible=standardisation.relative_to(params.layer, state.origin))
    return _shifted(params, state.visible_offset, state.hidden_offset)


def _plain(recipe: FitConfig, state: FitState, seen: RBM) -> RBM:
    """The inverse of `centred`."""
    if not recipe.center:
        return seen
    if state.origin is not None:
        seen = seen.replace(visible=standardisation.absolute_from(seen.layer, state.origin))
    return _shifted(seen, -state.visible_offset, -state.hidden_offset)


@host_or_jit
def _start(recipe: FitConfig, seed: Array, params: RBM, data: Dataset) -> tuple[FitState, RBM]:
    layer, dtype = params.layer, params.weights.dtype
    means, own = column_means(layer, data, dtype), dict.fromkeys(["chains", "betas", "guesses"])
    own |= recipe.method.init(recipe, random.fold(seed, -1), params, data, means)
    if data.observed is not None and recipe.method.has_chains:
        own["guesses"] = first_guesses(layer, data, means)
    origin = standardise(layer, data, dtype)[0] if jax.tree.leaves(layer) else None
    hidden = hidden_means(params, means) * (0.0 if recipe.optimizer.holds_model else 1.0)
    state = FitState(np.int32(0), seed, None, means, hidden, origin=origin, **own)  # type: ignore[arg-type]
    return state, params if recipe.optimizer.holds_model else centred(recipe, state, params)


def first_state(recipe: FitConfig, seed: Array, params: RBM, data: Dataset) -> FitState:
    state, seen = _start(recipe, seed, params, data)
    return dataclasses.replace(state, optimizer=recipe.optimizer.first_state(seen))


def _apply_optimizer(
    setting: Setting, params: RBM, state: FitState, gradient: Gradient
) -> tuple[RBM, Any, Array]:
    """The new parameters and optimizer state, and the gradient's norm."""
    import optax

    recipe = setting.recipe
    seen, plain = centred(recipe, state, params), partial(_plain, recipe, state)
    _, to_plain = jax.linearize(plain, seen)
    slopes = mask_weights(jax.linear_transpose(to_plain, seen)(gradient.slopes)[0])
    updates, optimizer = recipe.optimizer.update(
        slopes, state.optimizer, seen, gradient.value, lambda x: gradient.loss(plain(x))
    )
    factor = rate_factor(setting.validation, state)
    if recipe.optimizer.is_default:
        factor *= -default_rate(params, state.step, setting.last_step)
    updates = optax.tree.cast_like(optax.tree.scale(factor, updates), seen)
    moved = optax.apply_updates(params, to_plain(mask_weights(updates)))
    if standardisation.triangle(params.layer) is not None:
        # It alone is no affine function of what the optimizer sees.
        shears = [
            plain(x).layer.part(Gaussian).shear for x in (seen, optax.apply_updates(seen, updates))
        ]
        shear = params.layer.part(Gaussian).shear + (shears[1] - shears[0])
        moved = moved.replace(visible=standardisation.with_units(moved.layer, shear=shear))
    if state.origin is not None:
        moved = moved.replace(
            visible=standardisation.with_least_scale(moved.layer, params.layer, state.origin)
        )
    return moved, optimizer, optax.tree.norm(slopes)


def _is_sound(params: RBM) -> Array:
    """False for NaN and infinity, and for weights so large that their squares overflow."""
    others = jnp.concatenate([x.ravel() for x in jax.tree.leaves(params.replace(weights=None))])
    return jnp.isfinite(jnp.square(params.weights).sum() + (0 * others).sum())


def step(setting: Setting, num_steps: Array, index: Array, run: Run) -> Run:
    recipe, data, _, validation, every, _ = setting
    params, state = run.params, run.state
    seeds = random.spawn(random.fold(state.seed, state.step), 4)
    batch = draw_batch(recipe, seeds[0], params, data, state.visible_offset)
    if state.guesses is not None:
        batch, guesses = fill_holes(recipe, seeds[1], params, batch, state.guesses)
        state = dataclasses.replace(state, guesses=guesses)
    gradient, state = recipe.method.step(recipe, seeds[2], params, data, state, batch)
    logs = sampled_pseudolikelihood(seeds[3], params, batch.features, gradient.hidden_inputs)
    pseudolikelihood = weighted_sum(logs, batch.weights)
    if gradient.value is None:  # A plateau rule needs a loss that falls as the model improves.
        gradient = gradient._replace(value=-pseudolikelihood)
    new_params, optimizer, norm = _apply_optimizer(setting, params, state, gradient)

    figures = {"gradient_norm": norm, "log_pseudolikelihood": pseudolikelihood}
    record = jnp.stack(
        [(figures | gradient.figures)[n] for n in figure_names(recipe.method.history)]
    )

    hidden_offset = state.hidden_offset
    # A line search needs its coordinates to stay put, and so does a copy of the model.
    if not (recipe.is_deterministic or recipe.optimizer.holds_model):
        means = dot(batch.weights, params.hidden_layer.mean(gradient.hidden_inputs))
        hidden_offset += _OFFSET_RATE * (means - hidden_offset)

    # A run that has stopped or diverged stands still, at its last sound parameters.
    is_running = ~(run.diverged | has_stopped(validation, state))
    sound = _is_sound(new_params) & is_running
    params, optimizer, hidden_offset = jax.tree.map(
        lambda new, old: jnp.where(sound, new, old),
        (new_params, optimizer, hidden_offset),
        (params, state.optimizer, state.hidden_offset),
    )
    state = dataclasses.replace(
        state,
        step=state.step + sound.astype(state.step.dtype),
        optimizer=optimizer,
        hidden_offset=hidden_offset,
    )
    score = jnp.zeros_like(norm)
    if validation is not None:
        is_last = ((index + 1) % every == 0) | (index + 1 == num_steps)
        state, score = observe(validation, params, state, Entry(every, index % every, is_last))
    sums = run.figures.at[index // every].add(jnp.where(sound, jnp.append(record, score), 0))
    return Run(params, state, run.diverged | (is_running & ~sound), sums)
