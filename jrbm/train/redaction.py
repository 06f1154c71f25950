"""Keeps the training rows out of the states that leave the loop, in a result or a checkpoint.

Inside the loop two fields hold rows. The guesses at a row's holes lie among its known cells, and
chains are copies of rows until the first step moves them. A run that goes on needs neither, since
it is given the data again.
"""

import dataclasses

from jrbm.layers import standardisation
from jrbm.model.data import Dataset
from jrbm.runtime import meshes, xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.train.state import FitState, LoopState


def without_rows(loop_state: LoopState, data: Dataset) -> LoopState:
    """Returns that point of a run on `data`, with no known cell and no unmoved chain."""
    state = loop_state.state
    state = dataclasses.replace(
        state, chains=_moved_chains(state), guesses=_guesses_at_holes(state, data)
    )
    return loop_state._replace(state=state)


def lacks_chains(state: FitState) -> Array:
    """Returns whether `without_rows` has blanked the state's chains, which it must have."""
    assert state.chains is not None
    return (state.step == 0) & xp.all(state.chains == 0)


def _moved_chains(state: FitState) -> Array | None:
    """Returns the chains, or zeros if no step has been taken."""
    step = to_host(state.step)
    if state.chains is None or (xp.is_host(step) and step > 0):
        return state.chains
    return xp.where(step == 0, 0, to_host(state.chains))


def _guesses_at_holes(state: FitState, data: Dataset) -> Array | None:
    """Returns the guesses, with one value in all the known cells of a column.

    That value is 0, or a Gaussian column's mean. It is where the cell's chain starts if a later
    call has a hole there.
    """
    if state.guesses is None:
        return None
    guesses, observed, layer = to_host(
        meshes.replicated((state.guesses, data.observed, state.origin))
    )
    if layer is None:
        return xp.where(observed, xp.zeros_like(guesses), guesses)
    means = layer.states(standardisation.origin(layer, guesses.dtype)[None])
    return xp.where(observed, means, guesses)
