"""The exact gradient, by enumeration."""

import dataclasses
from functools import partial

import jax

from jrbm.exact.marginal import log_likelihoods
from jrbm.model.data import Dataset
from jrbm.model.energies import hidden_input, hidden_means
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array
from jrbm.train import pcd
from jrbm.train.gradients import Batch, Gradient, Outcome, run_chains
from jrbm.train.losses import weighted_sum
from jrbm.train.recipe import FitConfig, Method
from jrbm.train.results import AutomaticHistory, ExactHistory
from jrbm.train.state import FitState


def _loss(recipe: FitConfig, batch: Batch, params: RBM, scale: Array = 1) -> Array:
    logs = log_likelihoods(params, batch.rows, recipe.most_holes)
    return -weighted_sum(logs, scale * batch.weights)


def step(
    recipe: FitConfig, seed: Array, params: RBM, data: Dataset, state: FitState, batch: Batch
) -> Outcome:
    loss = partial(_loss, recipe, batch)
    # A long sum of ones is exact. One of equal fractions rounds the same way at each step.
    count = 1 / batch.weights.max()
    value, slopes = jax.tree.map(lambda x: x / count, jax.value_and_grad(loss)(params, count))
    gradient = Gradient(
        value, slopes, hidden_input(params, batch.features), {"log_likelihood": -value}
    )
    if state.chains is not None:
        # They only follow along, for `flip_rate` and for a run that goes on with "pcd".
        v, h = run_chains(seed, params, state.chains, 1)
        gradient.figures["flip_rate"] = abs(hidden_means(params, v) - h).mean()
        state = dataclasses.replace(state, chains=v)
    return gradient._replace(loss=loss) if recipe.is_deterministic else gradient, state


METHOD = Method(lambda *_: {}, step, ExactHistory, is_exact=True, has_chains=False)
WITH_CHAINS = Method(pcd.init, step, AutomaticHistory, is_exact=True)
