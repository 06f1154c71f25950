"""Persistent chains, with scouts that look for modes that the chains have lost."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._base import random
from jrbm._model import RBM, Data, log_density
from jrbm._train.batches import Batch
from jrbm._train.history import ChainHistory
from jrbm._train.recipe import Method, Recipe
from jrbm._train.slopes import Outcome, contrast, run_chains
from jrbm._train.state import FitState

_NUM_SCOUTS = 8
# With fewer chains, a scout would outweigh them all by chance, and bias the gradient.
_LEAST_CHAINS_FOR_SCOUTS = 50
# Enough for a scout to settle into a mode.
_SWEEPS_PER_TRIP = 30
# The nats by which a scout must outweigh every chain, which chance seldom gives.
_SCOUT_LEAD = 2.0


def init(
    recipe: Recipe, seed: jax.Array, params: RBM, data: Data, means: jax.Array
) -> dict[str, jax.Array]:
    count = recipe.num_chains + _NUM_SCOUTS * (recipe.num_chains >= _LEAST_CHAINS_FOR_SCOUTS)
    return {"chains": data.take_filled(params.layer, data.pick(seed, count), means)}


def _recall_scouts(
    seed: jax.Array, params: RBM, v: jax.Array, row: jax.Array, trip: jax.Array
) -> jax.Array:
    """Ends a trip of the scouts, which are the last rows of `v`, and starts the next.

    The gradient is blind to a mode that no chain visits, so one can grow to outweigh the data by
    hundreds of nats. Scouts start from a row of data, with anything from none to all of its columns
    inverted. One that ends far heavier than every chain joins them, and wears its mode down.
    """
    layer, count = params.layer, len(v) - _NUM_SCOUTS
    log_weights = log_density(params, v)
    best = count + jnp.argmax(log_weights[count:])
    found = log_weights[best] > log_weights[:count].max() + _SCOUT_LEAD
    replaced = found & (jnp.arange(count) == trip % count)[:, None]
    noise = random.uniform(random.spawn(seed, _NUM_SCOUTS), layer.num_columns + len(row), v.dtype)
    coins, ties = jnp.split(noise, [layer.num_columns], axis=1)
    inverted = layer.spread(coins <= jnp.linspace(0, 1, _NUM_SCOUTS, dtype=v.dtype)[:, None])
    opposite = layer.mode((layer.mean(jnp.zeros_like(row)) - row)[None] + 1e-3 * ties)
    chains = jnp.where(replaced, v[best][None], v[:count])
    return jnp.concatenate([chains, jnp.where(inverted, opposite, row[None])])


def step(
    recipe: Recipe, seed: jax.Array, params: RBM, data: Data, state: FitState, batch: Batch
) -> Outcome:
    assert state.chains is not None
    chains, count = state.chains, recipe.num_chains
    if len(chains) > count:
        trip, age = divmod(state.step, -(-_SWEEPS_PER_TRIP // recipe.gibbs_steps))
        row = batch.features[trip % len(batch.rows)]
        recall = partial(_recall_scouts, random.fold(seed, 0), params, chains, row, trip)
        chains = lax.cond(age == 0, recall, lambda: state.chains)
    v, h = run_chains(random.fold(seed, 1), params, chains, recipe.gibbs_steps)
    return contrast(params, batch, v[:count], h[:count]), dataclasses.replace(state, chains=v)


METHOD = Method(init, step, ChainHistory)
