"""Contrastive divergence: chains that restart at the data."""

import jax.numpy as jnp

from jrbm.model.data import Dataset
from jrbm.model.rbm import RBM
from jrbm.runtime import random
from jrbm.runtime.arrays import Array
from jrbm.train.gradients import Batch, Outcome, contrast, run_chains
from jrbm.train.recipe import FitConfig, Method
from jrbm.train.results import ChainHistory
from jrbm.train.state import FitState


def step(
    recipe: FitConfig, seed: Array, params: RBM, data: Dataset, state: FitState, batch: Batch
) -> Outcome:
    # Rows of a drawn batch already come in proportion to their weights.
    if recipe.batch_size is None:
        starts = data.pick(random.fold(seed, 0), recipe.num_chains)
    else:
        starts = jnp.arange(recipe.num_chains) % recipe.batch_size
    ends = run_chains(random.fold(seed, 1), params, batch.features[starts], recipe.gibbs_steps)
    return contrast(params, batch, *ends), state


METHOD = Method(lambda *_: {}, step, ChainHistory, has_chain_per_row=True)
