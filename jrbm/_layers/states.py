"""The one check of the states that users pass."""

import jax
import numpy as np
from jax.typing import DTypeLike

from jrbm._base import AnyArray, ArrayLike, as_array, concrete, first_index, nan_unless
from jrbm._layers.layer import Layer

# Checking large data takes little memory beside it.
_CELLS_AT_ONCE = 2**20


def check_width(layer: Layer, states: ArrayLike, name: str) -> AnyArray:
    """`states` as an array with an entry for each column on its last axis."""
    array, width = as_array(states, name), layer.num_columns
    if array.shape[-1:] == (width,):
        return array
    if array.shape[-1:] == (layer.num_features,):
        remedy = "These look like one-hot rows. Pass codes: the argmax of each column's part."
    elif array.ndim == 2 and array.shape[0] == width:
        remedy = "Transpose it, so that each row is one state."
    elif array.ndim > 1 and array.shape[-1] * array.shape[-2] == width:
        remedy = f"Flatten each image with reshape(-1, {width})."
    else:
        remedy = "Give one column for each unit, with no label or index column."
    raise ValueError(
        f"{name} has shape {array.shape}, but the model has {width} "
        f"{'hidden units' if name == 'h' else 'visible columns'}, "
        f"so its last axis must have width {width}. {remedy}"
    )


def check_values(layer: Layer, values: np.ndarray, name: str) -> None:
    """Raises unless each value is a state of its column."""
    blocks = np.array_split(values, min(len(values), 1 + values.size // _CELLS_AT_ONCE) or 1)
    if all(layer.is_valid(block).all() for block in (blocks if values.ndim > 1 else [values])):
        return
    if np.isnan(values).any():
        raise ValueError(
            f"{name} holds NaN at {first_index(np.isnan(values))}. Fill in or drop missing values, "
            "or mark the others with observed= (log_marginal, impute, gibbs and fit take it)."
        )
    column = int(np.argmin(layer.is_valid(values)) % layer.num_columns)
    raise ValueError(f"Column {column} of {name} {layer.complaint(values, column, name)}")


@jax.jit(static_argnames=("dtype", "is_checked"))
def _features(layer: Layer, states: jax.Array, dtype: DTypeLike, is_checked: bool) -> jax.Array:
    cast = states.astype(dtype)
    return layer.features(cast if is_checked else nan_unless(layer.is_valid(states), cast))


def check_features(layer: Layer, states: ArrayLike, dtype: DTypeLike, name: str = "v") -> jax.Array:
    """The features of some states, which are checked and cast to the working dtype."""
    array = check_width(layer, states, name)
    if (values := concrete(array)) is not None:
        check_values(layer, values, name)
    if isinstance(array, np.ndarray) and array.itemsize > 4:
        array = array.astype(dtype)  # JAX would wrap a large integer.
    return _features(layer, array, dtype, values is not None)
