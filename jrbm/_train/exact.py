"""The exact gradient, by enumeration."""

from functools import partial

import jax

from jrbm._exact import Options, Sum, sum_out_holes
from jrbm._model import RBM, Data, hidden_input, log_density, recentre
from jrbm._train.batches import Batch
from jrbm._train.history import ExactHistory
from jrbm._train.losses import weighted_mean
from jrbm._train.recipe import Method, Recipe
from jrbm._train.slopes import Outcome, Slope
from jrbm._train.state import FitState


def _loss(recipe: Recipe, batch: Batch, params: RBM) -> jax.Array:
    frame, options = recentre(params), Options(graph=recipe.graph)
    params, v = frame.params, frame.enter(params.layer.features(batch.rows))
    if batch.observed is None:
        logs = log_density(params, v)
    else:
        logs = sum_out_holes(params, v, batch.observed, options, most_holes=recipe.most_holes)
    return Sum(params, options).log_z() - weighted_mean(logs, batch.shares)


def step(
    recipe: Recipe, seed: jax.Array, params: RBM, data: Data, state: FitState, batch: Batch
) -> Outcome:
    loss = partial(_loss, recipe, batch)
    value, gradient = jax.value_and_grad(loss)(params)
    slope = Slope(value, gradient, hidden_input(params, batch.features), {"log_likelihood": -value})
    return slope._replace(loss=loss) if recipe.is_deterministic else slope, state


METHOD = Method(lambda *_: {}, step, ExactHistory, is_exact=True, has_chains=False)
