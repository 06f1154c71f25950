"""Persistent chains, with scouts that look for lost modes, and jumps between the modes.

If a model fits its data, the hidden states that rows of data lead to are about as frequent as the
model's own. So they make good proposals, in every mode that the data has, and resampling by
importance gives each mode the model's own share of the chains.
"""

import dataclasses
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.model.data import Dataset
from jrbm.model.energies import hidden_input, log_density, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot, logsumexp, sigmoid, softmax
from jrbm.train.gradients import Batch, Outcome, contrast, run_chains
from jrbm.train.recipe import FitConfig, Method
from jrbm.train.results import ChainHistory
from jrbm.train.state import FitState

_NUM_SCOUTS = 8
# With fewer chains, a scout would outweigh them all by chance, and bias the gradient.
_LEAST_CHAINS_FOR_SCOUTS = 50
# Enough for a scout to settle into a mode.
_SWEEPS_PER_TRIP = 30
# The nats by which a scout must outweigh every chain, which chance seldom gives.
_SCOUT_LEAD = 2.0
# Rows that mark the modes for a jump. They cost about as much as a sweep.
_NUM_ANCHORS = 120
# Half of the proposals have their logits shrunk by this, to cover the states between the rows.
_LOOSENING = 0.5
# The proposals of one step, which all chains share.
_POOL = 128
# Of the chains, in one step. If all jumped, they would crowd onto its few best proposals.
_JUMPING_SHARE = 0.3


def init(
    recipe: FitConfig, seed: Array, params: RBM, data: Dataset, means: Array
) -> dict[str, Array]:
    count = recipe.num_chains + _NUM_SCOUTS * (recipe.num_chains >= _LEAST_CHAINS_FOR_SCOUTS)
    return {"chains": data.draw(seed, count, params.layer, means)}


def scout_starts(seed: Array, params: RBM, rows: Array) -> Array:
    """The rows, with anything from none to all of their columns inverted."""
    layer, (count, width) = params.layer, rows.shape
    noise = random.uniform(random.spawn(seed, count), layer.num_columns + width, rows.dtype)
    coins, ties = xp.split(noise, [layer.num_columns], axis=1)
    inverted = layer.layout.spread(coins <= np.linspace(0, 1, count, dtype=rows.dtype)[:, None])
    opposite = layer.mode(layer.mean(np.zeros((1, width), rows.dtype)) - rows + 1e-3 * ties)
    return xp.where(inverted, opposite, rows)


def jump(
    params: RBM, anchors: Array, first: int, last: int, seeds: Array, *states: Array
) -> tuple[Array, ...]:
    """For `sweep` to revise some of its chains with. `anchors` are hidden inputs, of none of them.

    Some chains each pick among their own state and one shared pool of proposals, by their
    importance weights. So a heavy mode that one proposal finds takes many chains at once.
    """
    layer, (seeds, h, inputs) = params.hidden_layer, (x[first:last] for x in (seeds, *states))
    loose = _LOOSENING * anchors
    if layer.layout.is_discrete:  # However sure a row is of its state, a unit or so must differ.
        loose = layer.inputs_for(layer.mean(loose), 1 / (layer.num_columns + 2))
    logits, pool = xp.concatenate([anchors, loose]), random.spawn(random.fold(seeds[0], 2), _POOL)
    proposed = layer.draw(random.fold(pool, 0), logits[random.integers(pool, len(logits))])
    h, inputs = xp.vstack([proposed, h]), xp.vstack([visible_input(params, proposed), inputs])
    log_q = logsumexp(dot(h, logits.T) - layer.normaliser(logits).sum(1)[None])
    logs = dot(h, params.hidden_bias) + params.layer.normaliser(inputs).sum(1) - log_q
    coins = random.uniform(random.fold(seeds, 3), 2, h.dtype)
    ends = xp.cumsum(softmax(logs[:_POOL]))
    picked = (ends[None] < coins[:, :1] * ends[-1]).sum(1, dtype=np.int32)
    stays = coins[:, 1] > _JUMPING_SHARE * sigmoid(logsumexp(logs[:_POOL]) - logs[_POOL:])
    chosen = xp.where(stays, np.arange(_POOL, len(h), dtype=np.int32), picked)
    return tuple(
        xp.put(x, slice(first, last), new[chosen])
        for x, new in zip(states, (h, inputs), strict=True)
    )


def _recall_scouts(seed: Array, params: RBM, v: Array, row: Array, trip: Array) -> Array:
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
    recipe: FitConfig,
    seed: Array,
    params: RBM,
    data: Dataset,
    state: FitState,
    batch: Batch,
    jumps: bool = False,
) -> Outcome:
    assert state.chains is not None
    chains, count = state.chains, recipe.num_chains
    if len(chains) > count:
        trip, age = divmod(state.step, -(-_SWEEPS_PER_TRIP // recipe.gibbs_steps))
        row = batch.features[trip % len(batch.features)]
        recall = partial(_recall_scouts, random.fold(seed, 0), params, chains, row, trip)
        chains = lax.cond(age == 0, recall, lambda: state.chains)

    def revise(seeds: Array, *states: Array) -> tuple[Array, ...]:
        # Scouts mark modes to jump to, and so may not jump themselves.
        rows = data.draw(random.fold(seed, 2), _NUM_ANCHORS, params.layer, state.visible_offset)
        anchors = hidden_input(params, jnp.concatenate([rows, chains[count:]]))
        return jump(params, anchors, 0, count, seeds, *states)

    v, h = run_chains(
        random.fold(seed, 1), params, chains, recipe.gibbs_steps, revise if jumps else None
    )
    return contrast(params, batch, v[:count], h[:count]), dataclasses.replace(state, chains=v)


METHOD = Method(init, step, ChainHistory)
WITH_JUMPS = Method(init, partial(step, jumps=True), ChainHistory)
