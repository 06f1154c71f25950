"""Reading the states of an Ising model, as users pass them."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from jrbm.ising import inputs
from jrbm.ising.labels import check_state_labels
from jrbm.ising.model import Ising, working_dtype
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete
from jrbm.runtime.checks import nan_unless


def check_states(
    model: Ising, states: ArrayLike, name: str = "states"
) -> tuple[Array, tuple[int, ...]]:
    """Returns the states as rows of floats, and their leading shape. A bad traced value is NaN."""
    array = as_array(_in_order_of_spins(model, states), name)
    if array.shape[-1:] != (model.num_spins,):
        raise ValueError(
            f"{name} has shape {array.shape}, but its last axis must have one value for each of "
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
            f"{name} holds {rows[is_bad][0]:g}, but this model's values are {lower} and {higher}. "
            f"Convert them, as with {conversion}."
        )
    return rows, array.shape[:-1]


def as_spins(states: Array) -> Array:
    """Returns states, in any model's values, as spins of ±1, in int8."""
    return xp.where(states > 0, np.int8(1), np.int8(-1))


def in_own_values(model: Ising, spins: Array) -> Array:
    """Returns spins of ±1 in the model's own values, in int8."""
    lower, higher = np.array(model.values, np.int8)
    return xp.where(spins > 0, higher, lower)


def _in_order_of_spins(model: Ising, states: ArrayLike) -> ArrayLike:
    """Replaces dimod's sample sets and all mappings, in nested lists too, by arrays."""
    spins = model.labels or range(model.num_spins)
    if inputs.is_mapping(states):
        return _read_mapping(states, spins)
    if hasattr(states, "record") and hasattr(states, "vartype"):
        columns = dict(zip(states.variables, states.record.sample.T, strict=True))
        return _read_mapping(columns, spins)
    if inputs.is_nested(states):
        return [_in_order_of_spins(model, state) for state in states]
    check_state_labels(states, model.labels)
    return states


def _read_mapping(states: Mapping[Hashable, Any], spins: Sequence[Hashable]) -> Array:
    """Reads `{label: value}`. Where each value is an array, the spins become a last axis."""
    values = dict(states.items())
    for spin in spins:
        if spin not in values:
            raise ValueError(
                f"states has no value for spin {spin!r}. Give one for each of model.labels, or "
                "for each number from 0 if the model has no labels."
            )
    if len(values) > len(spins):
        unknown = next(iter(values.keys() - set(spins)))
        raise ValueError(f"states names {unknown!r}, which is no spin of the model. Leave it out.")
    in_order = [values[spin] for spin in spins]
    inputs.check_no_mappings(in_order, "A value of states")
    array = as_array(in_order, "states")
    return array.transpose(*range(1, array.ndim), 0)
