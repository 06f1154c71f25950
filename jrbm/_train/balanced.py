"""The two methods of a call that names none. Both can resume the state of `"pcd"`."""

import dataclasses

import jax
import jax.numpy as jnp

from jrbm._base import sigmoid
from jrbm._model import RBM, Data, hidden_input
from jrbm._train import exact, pcd
from jrbm._train.batches import Batch
from jrbm._train.history import AutomaticHistory, ChainHistory
from jrbm._train.recipe import Method, Recipe
from jrbm._train.slopes import Outcome, run_chains
from jrbm._train.state import FitState

# An exact gradient with this many terms costs about as much as a step with chains.
_CHEAP_TERMS = 2**19


def _step_with_jumps(
    recipe: Recipe, seed: jax.Array, params: RBM, data: Data, state: FitState, batch: Batch
) -> Outcome:
    return pcd.step(recipe, seed, params, data, state, batch, jumps=True)


def _exact_step(
    recipe: Recipe, seed: jax.Array, params: RBM, data: Data, state: FitState, batch: Batch
) -> Outcome:
    # The chains only follow along, for `flip_rate` and for a run that goes on with "pcd".
    assert state.chains is not None
    slope, _ = exact.step(recipe, seed, params, data, state, batch)
    v, h = run_chains(seed, params, state.chains, 1)
    figures = slope.figures | {"flip_rate": jnp.abs(sigmoid(hidden_input(params, v)) - h).mean()}
    return slope._replace(figures=figures), dataclasses.replace(state, chains=v)


METHOD = Method(pcd.init, _step_with_jumps, ChainHistory)
EXACT_METHOD = Method(pcd.init, _exact_step, AutomaticHistory, is_exact=True)


def choose(terms: float, data: Data, wants_chains: bool) -> Method:
    """The exact gradient where that is cheap. With holes it never is: each row has its own sum."""
    is_cheap = terms <= _CHEAP_TERMS
    return EXACT_METHOD if is_cheap and data.observed is None and not wants_chains else METHOD
