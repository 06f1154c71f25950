"""Reading the states of an Ising model, as users pass them."""

import numpy as np

from jrbm.ising.labels import check_state_labels
from jrbm.ising.model import Ising, working_dtype
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete
from jrbm.runtime.checks import nan_unless


def check_states(model: Ising, states: ArrayLike) -> tuple[Array, tuple[int, ...]]:
    """Returns the states as rows of floats, and their leading shape. A bad traced value is NaN."""
    check_state_labels(states, model.labels)
    array = as_array(states, "states")
    if array.shape[-1:] != (model.num_spins,):
        raise ValueError(
            f"states has shape {array.shape}, but its last axis must have one value for each of "
            f"{model.num_spins} spins."
        )
    lower, higher = model.values
    known = concrete(array)
    if known is None:
        rows = array.astype(working_dtype(model)).reshape(-1, model.num_spins)
        return nan_unless((rows == lower) | (rows == higher), rows), array.shape[:-1]
    rows = known.astype(np.float64).reshape(-1, model.num_spins)
    is_bad = (rows != lower) & (rows != higher)
    if is_bad.any():
        conversion = "(s + 1) / 2" if model.binary else "2 * x - 1"
        raise ValueError(
            f"states holds {rows[is_bad][0]:g}, but this model's values are {lower} and {higher}. "
            f"Convert them, as with {conversion}."
        )
    return rows, array.shape[:-1]
