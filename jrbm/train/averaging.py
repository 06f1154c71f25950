"""The running average of the parameters, which is the model that a run hands out.

While the learning rate is high, the optimizer's own parameters, called the iterate, jitter. In a
large model that gives nearly all the mass to a spurious mode, and soon after to another. The
iterate's likelihood is then very poor, but its average has no such mode.

A run keeps the *lag*, which is the iterate less the average. Unlike the average itself, it loses no
small step in rounding. It is 0 after a run's last step, when the rate has fallen to 0.
"""

import dataclasses

import jax
import numpy as np

from jrbm.model.checks import mask_weights
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.train.state import FitState, Iterate, LoopState

# The average remembers about one in this many of the steps so far. A longer memory would trail
# further behind a model that is still learning.
_STEPS_PER_STEP_REMEMBERED = 12


def next_lag(lag: RBM, change: RBM, step: Array, is_last: Array) -> RBM:
    """Returns the lag once step number `step`, from 0, has made that change to the iterate."""
    steps_before = step.astype(change.weights.dtype)
    kept_share = xp.where(is_last, 0, steps_before / (steps_before + _STEPS_PER_STEP_REMEMBERED))
    return jax.tree.map(lambda old, move: kept_share * (old + move), lag, change)


def average(iterate: RBM, lag: RBM | None) -> RBM:
    """Returns the model to hand out, which is the iterate itself if the run keeps no lag."""
    if lag is None:
        return iterate
    # In NumPy this compiles nothing.
    return jax.tree.map(xp.subtract, *to_host((iterate, lag)))


def hand_out(loop_state: LoopState) -> tuple[RBM, FitState]:
    """Returns the model and the state that a user gets at that point of a run.

    The state holds the iterate only if that is not the model. A traced run never needs it, since
    it cannot be stopped before its end.
    """
    lag = to_host(loop_state.lag)
    state = loop_state.state
    is_lagging = not xp.has_tracers(lag) and any(leaf.any() for leaf in jax.tree.leaves(lag))
    if lag is not None and is_lagging:
        state = dataclasses.replace(state, iterate=Iterate(loop_state.params, lag))
    return average(loop_state.params, lag), state


def take_back(params: RBM, state: FitState) -> tuple[RBM, RBM, FitState]:
    """Undoes `hand_out`. Returns the iterate, the lag, and the state as the loop holds it.

    If the user has changed `params` since, the iterate changes as much.
    """
    if state.iterate is None:
        return params, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), params), state
    iterate, lag = state.iterate
    change = jax.tree.map(xp.subtract, params, average(iterate, lag))
    iterate = jax.tree.map(xp.add, iterate, change)
    # The model may have lost connections.
    return mask_weights(iterate), mask_weights(lag), dataclasses.replace(state, iterate=None)
