"""Parallel tempering toward the data's independent columns, on a ladder that tunes itself."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from jrbm.mcmc import tempered
from jrbm.model.data import Dataset
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.train.gradients import Batch, Outcome, contrast
from jrbm.train.recipe import FitConfig, Method
from jrbm.train.results import TemperedHistory
from jrbm.train.state import FitState

# Neighbours stay close enough to swap if the rungs grow as the root of the number of units.
_LEAST_RUNGS, _MOST_RUNGS = 6, 24
# Slow enough to average the noise of the swap rates.
_LADDER_RATE = 0.05
# Keeps rungs apart in float32.
_LEAST_GAP = 1e-4


def init(
    recipe: FitConfig, seed: Array, params: RBM, data: Dataset, means: Array
) -> dict[str, Array]:
    rungs = min(_MOST_RUNGS, max(_LEAST_RUNGS, round(math.sqrt(sum(params.weights.shape)))))
    chains = data.draw(seed, recipe.num_chains, params.layer, means)
    betas = np.linspace(1, 0, rungs, dtype=means.dtype)
    return {"chains": xp.tile(chains, (rungs, 1, 1)), "betas": betas}


def step(
    recipe: FitConfig, seed: Array, params: RBM, data: Dataset, state: FitState, batch: Batch
) -> Outcome:
    assert state.chains is not None
    assert state.betas is not None
    (rungs, count), sweeps = state.chains.shape[:2], recipe.gibbs_steps
    all_seeds = random.spawn(seed, rungs * count).reshape(rungs, count, 2)
    base, gaps = params.layer.inputs_for(state.visible_offset, 0), -jnp.diff(state.betas)
    ladder = tempered.between(state.betas[:, None, None], base)

    def advance(turn: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        seeds = random.fold(all_seeds, turn)
        v, h, to_visible, _ = tempered.sweep(seeds, params, carry[0], ladder)
        terms = tempered.coupled_terms(params, v, h, to_visible - base[None, None])
        chance = jnp.exp(jnp.minimum(0, gaps[:, None] * (terms[1:] - terms[:-1])))
        # Even and odd pairs take turns, which carries a state along the ladder fastest.
        due = (jnp.arange(rungs - 1) + state.step * sweeps + turn) % 2 == 0
        coins = random.uniform(random.fold(seeds[1:], 2), 1, v.dtype)[..., 0]
        swap = due[:, None] & (coins <= chance)
        shift = jnp.diff(jnp.pad(swap.astype(int), ((1, 1), (0, 0))), axis=0)
        source = jnp.arange(rungs)[:, None] + shift, jnp.arange(count)[None]
        return v[source], h[source][0], carry[2] + chance.mean(1) / sweeps

    h = jnp.zeros_like(state.chains, shape=(count, len(params.hidden_bias)))
    v, h, rates = xp.loop(0, sweeps, advance, (state.chains, h, jnp.zeros_like(gaps)))
    # Widen the gaps that are crossed easily, until all are crossed alike.
    gaps = jnp.maximum(gaps * jnp.exp(_LADDER_RATE * (rates - rates.mean())), _LEAST_GAP)
    betas = 1 - jnp.pad(jnp.cumsum(gaps), (1, 0)) / gaps.sum()
    gradient = contrast(params, batch, v[0], h)
    gradient = gradient._replace(figures=gradient.figures | {"swap_rate": rates.mean()})
    return gradient, dataclasses.replace(state, chains=v, betas=betas)


METHOD = Method(init, step, TemperedHistory, sweep_cost=8)
