"""The rows of one step, and what stands in at their holes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jrbm._base import loop, random
from jrbm._model import RBM, Data, gibbs_step
from jrbm._train.recipe import Recipe


class Batch(NamedTuple):
    numbers: jax.Array
    rows: jax.Array  # states, with 0 or a guess at each hole
    features: jax.Array  # of the rows, with a mean or a guess at each hole
    observed: jax.Array | None
    shares: jax.Array | None


def draw_batch(recipe: Recipe, seed: jax.Array, params: RBM, data: Data, means: jax.Array) -> Batch:
    if recipe.batch_size is None:
        index = jnp.arange(len(data.rows))
        shares = None if data.shares is None else data.shares.astype(means.dtype)
    else:
        index, shares = data.pick(seed, recipe.batch_size), None
    rows, observed = data.take(index, means.dtype)
    return Batch(index, rows, data.take_filled(params.layer, index, means), observed, shares)


def first_guesses(params: RBM, data: Data, means: jax.Array) -> jax.Array:
    layer = params.layer
    usual = layer.states(layer.mode(layer.inputs_for(means, 0)))
    return jnp.broadcast_to(usual.astype(bool) if layer.is_binary else usual, data.rows.shape)


def fill_holes(
    recipe: Recipe, seed: jax.Array, params: RBM, batch: Batch, guesses: jax.Array
) -> tuple[Batch, jax.Array]:
    """Each row keeps a clamped chain of its own, which moves whenever the row is drawn."""
    assert batch.observed is not None
    layer, seeds = params.layer, random.spawn(seed, len(batch.rows))
    start = jnp.where(batch.observed, batch.rows, guesses[batch.numbers].astype(batch.rows.dtype))
    step = partial(gibbs_step, seeds, params, layer.spread(batch.observed))
    v = loop(0, recipe.gibbs_steps, step, layer.features(start))
    rows = jnp.where(batch.observed, batch.rows, layer.states(v))
    # Devices write repeated places in any order, so only a row's first copy is kept.
    order = jnp.argsort(batch.numbers)
    numbers = batch.numbers[order]
    places = jnp.where(jnp.diff(numbers, prepend=-1) > 0, numbers, len(guesses))
    guesses = guesses.at[places].set(rows[order].astype(guesses.dtype), mode="drop")
    return batch._replace(rows=rows, features=v), guesses
