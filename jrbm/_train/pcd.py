"""Persistent chains, with scouts that look for modes that the chains have lost."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._base import random
from jrbm._model import RBM, Data, hidden_input, log_density
from jrbm._train.batches import Batch
from jrbm._train.history import ChainHistory
from jrbm._train.jumps import jump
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
# Rows that mark the modes for a jump. They cost about as much as a sweep.
_NUM_ANCHORS = 120


def init(
    recipe: Recipe, seed: jax.Array, params: RBM, data: Data, means: jax.Array
) -> dict[str, jax.Array]:
    count = recipe.num_chains + _NUM_SCOUTS * (recipe.num_chains >= _LEAST_CHAINS_FOR_SCOUTS)
    return {"chains": data.take_filled(params.layer, data.pick(seed, count), means)}


def scout_starts(seed: jax.Array, params: RBM, rows: jax.Array) -> jax.Array:
    """The rows, with anything from none to all of their columns inverted."""
    layer, (count, width) = params.layer, rows.shape
    noise = random.uniform(random.spawn(seed, count), layer.num_columns + width, rows.dtype)
    coins, ties = jnp.split(noise, [layer.num_columns], axis=1)
    inverted = layer.spread(coins <= jnp.linspace(0, 1, count, dtype=rows.dtype)[:, None])
    opposite = layer.mode(layer.mean(jnp.zeros_like(rows[:1])) - rows + 1e-3 * ties)
    return jnp.where(inverted, opposite, rows)


def _recall_scouts(
    seed: jax.Array, params: RBM, v: jax.Array, row: jax.Array, trip: jax.Array
) -> jax.Array:
    """Ends a trip of the scouts, which are the last rows of `v`, and starts the next.

    The gradient is blind to a mode that no chain visits, so one can grow to outweigh the data by
    hundreds of nats. A scout that ends far heavier than every chain joins them, and wears its mode
    down.
    """
    count = len(v) - _NUM_SCOUTS
    log_weights = log_density(params, v)
    best = count + jnp.argmax(log_weights[count:])
    found = log_weights[best] > log_weights[:count].max() + _SCOUT_LEAD
    replaced = found & (jnp.arange(count) == trip % count)[:, None]
    scouts = scout_starts(seed, params, jnp.tile(row, (_NUM_SCOUTS, 1)))
    return jnp.concatenate([jnp.where(replaced, v[best][None], v[:count]), scouts])


def step(
    recipe: Recipe,
    seed: jax.Array,
    params: RBM,
    data: Data,
    state: FitState,
    batch: Batch,
    jumps: bool = False,
) -> Outcome:
    assert state.chains is not None
    chains, count = state.chains, recipe.num_chains
    if len(chains) > count:
        trip, age = divmod(state.step, -(-_SWEEPS_PER_TRIP // recipe.gibbs_steps))
        row = batch.features[trip % len(batch.rows)]
        recall = partial(_recall_scouts, random.fold(seed, 0), params, chains, row, trip)
        chains = lax.cond(age == 0, recall, lambda: state.chains)

    def revise(seeds: jax.Array, *states: jax.Array) -> tuple[jax.Array, ...]:
        # Scouts mark modes to jump to, and so may not jump themselves.
        rows = data.take_filled(
            params.layer, data.pick(random.fold(seed, 2), _NUM_ANCHORS), state.visible_offset
        )
        anchors = hidden_input(params, jnp.concatenate([rows, chains[count:]]))
        moved = jump(seeds[:count], params, anchors, *(x[:count] for x in states))
        return tuple(x.at[:count].set(new) for x, new in zip(states, moved, strict=True))

    v, h = run_chains(
        random.fold(seed, 1), params, chains, recipe.gibbs_steps, revise if jumps else None
    )
    return contrast(params, batch, v[:count], h[:count]), dataclasses.replace(state, chains=v)


METHOD = Method(init, step, ChainHistory)
