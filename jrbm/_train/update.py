"""A run's first state, and one step: a batch, the method's gradient, and a centred update."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrbm._base import jit_light, random, sigmoid
from jrbm._model import RBM, Data, column_means, hidden_input, standardise
from jrbm._train.batches import draw_batch, fill_holes, first_guesses
from jrbm._train.centring import apply_optimizer, centred
from jrbm._train.history import figure_names
from jrbm._train.losses import sampled_pseudolikelihood, weighted_mean
from jrbm._train.recipe import Recipe
from jrbm._train.state import FitState, Run
from jrbm._train.validation import Entry, Validation, has_stopped, observe, rate_factor

# The hidden offset follows the mean over about a hundred batches.
_OFFSET_RATE = 0.01


class Setting(NamedTuple):
    """What stays the same through one call."""

    recipe: Recipe
    data: Data
    connections: jax.Array | None
    validation: Validation | None
    every: int
    last_step: Any


@jit_light
def first_state(recipe: Recipe, key: jax.Array, params: RBM, data: Data) -> FitState:
    seed, layer = random.make_seeds(key, ()), params.layer
    means = column_means(layer, data, params.weights.dtype)
    own = dict.fromkeys(["chains", "betas", "guesses"])
    own |= recipe.method.init(recipe, random.fold(seed, -1), params, data, means)
    state = FitState(jnp.int32(0), seed, None, means, sigmoid(hidden_input(params, means)), **own)
    if data.observed is not None and recipe.method.has_chains:
        state = dataclasses.replace(state, guesses=first_guesses(params, data, means))
    if jax.tree.leaves(layer):
        state = dataclasses.replace(state, origin=standardise(layer, data, means.dtype))
    if recipe.optimizer.holds_model:
        state = dataclasses.replace(state, hidden_offset=jnp.zeros_like(state.hidden_offset))
    optimizer = recipe.optimizer.init(centred(recipe, state, params))
    return dataclasses.replace(state, optimizer=optimizer)


def _is_sound(params: RBM) -> jax.Array:
    """False for NaN and infinity, and for weights so large that their squares overflow."""
    others = jnp.concatenate(jax.tree.leaves(params.replace(weights=None)))
    return jnp.isfinite(jnp.square(params.weights).sum() + (0 * others).sum())


def step(setting: Setting, num_steps: jax.Array, index: jax.Array, run: Run) -> Run:
    recipe, data, connections, validation, every, last_step = setting
    params, state = run.params, run.state
    seeds = random.spawn(random.fold(state.seed, state.step), 4)
    batch = draw_batch(recipe, seeds[0], params, data, state.visible_offset)
    if state.guesses is not None:
        batch, guesses = fill_holes(recipe, seeds[1], params, batch, state.guesses)
        state = dataclasses.replace(state, guesses=guesses)
    slope, state = recipe.method.step(recipe, seeds[2], params, data, state, batch)
    logs = sampled_pseudolikelihood(seeds[3], params, batch.features, slope.hidden_inputs)
    pseudolikelihood = weighted_mean(logs, batch.shares)
    if slope.value is None:  # A plateau rule needs a loss that falls as the model improves.
        slope = slope._replace(value=-pseudolikelihood)
    new_params, optimizer, norm = apply_optimizer(
        recipe, params, state, slope, last_step, rate_factor(validation, state), connections
    )

    figures = {"gradient_norm": norm, "log_pseudolikelihood": pseudolikelihood}
    record = jnp.stack([(figures | slope.figures)[n] for n in figure_names(recipe.method.history)])

    hidden_offset = state.hidden_offset
    # A line search needs its coordinates to stay put, and so does a copy of the model.
    if not (recipe.is_deterministic or recipe.optimizer.holds_model):
        means = sigmoid(slope.hidden_inputs)
        means = means if batch.shares is None else means * batch.shares[:, None]
        hidden_offset += _OFFSET_RATE * (means.mean(0) - hidden_offset)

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
