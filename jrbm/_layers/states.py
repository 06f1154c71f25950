"""The one check of the layers and the states that users pass."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm._base import (
    AnyArray,
    ArrayLike,
    Piece,
    as_array,
    as_table,
    concrete,
    dense,
    first_index,
    jit_light,
    map_rows,
    nan_unless,
)
from jrbm._layers.layer import Layer

# Checking large data takes little memory beside it.
_CELLS_AT_ONCE = 2**20


def check_layer(layer: Any, subject: str) -> Layer:
    """`layer`, with leaves that are arrays of one entry for each of their columns."""
    if not isinstance(layer, Layer):
        raise ValueError(f"{subject} must be a layer, such as jrbm.Gaussian(3), but is {layer!r}.")
    layer = jax.tree.map_with_path(lambda path, leaf: as_array(leaf, path[-1].name), layer)
    for group in layer.groups():
        for path, leaf in jax.tree.leaves_with_path(group.layer):
            if leaf.shape != group.columns.shape:
                raise ValueError(
                    f"{path[-1].name} has shape {leaf.shape}, but {group.layer} needs one entry "
                    f"for each column: {group.columns.shape}. For a batch of models, use jax.vmap."
                )
    return layer


def check_width(layer: Layer, states: ArrayLike, name: str) -> AnyArray:
    """`states` as an array with an entry for each column on its last axis. It may be sparse."""
    array, width = as_table(states, name), layer.num_columns
    if array.shape[-1:] == (width,):
        return array
    if array.shape[-1:] == (layer.num_features,) or array.shape[-2:] == (
        width,
        layer.widths[0],
    ) != (width, 1):
        remedy = "These look like one-hot rows. Pass a code for each column: its argmax."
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


def check_values(layer: Layer, values: Any, name: str, observed: np.ndarray | None = None) -> None:
    """Raises unless each observed value is a state of its column."""
    shape = np.broadcast_shapes(values.shape, () if observed is None else observed.shape)
    if shape != values.shape:
        values = np.broadcast_to(dense(values), shape)
    known = np.broadcast_to(True if observed is None else observed, shape)
    step = max(1, _CELLS_AT_ONCE // max(1, math.prod(shape[1:]))) if shape[1:] else shape[0]
    blocks = (slice(first, first + step) for first in range(0, shape[0], step))
    if all(
        layer.is_valid(dense(values[x])).all(where=observed is None or known[x]) for x in blocks
    ):
        return
    values = np.where(known, dense(values), False)
    if np.isnan(values).any():
        raise ValueError(
            f"{name} holds NaN at {first_index(np.isnan(values))}. Fill in or drop missing values, "
            "or mark the others with observed= (log_marginal, impute, gibbs and fit take it)."
        )
    index, complaint = first_fault(layer, values, layer.is_valid(values), name)
    raise ValueError(f"Column {index[-1]} of {name} {complaint}")


def first_fault(
    layer: Layer, values: np.ndarray, valid: np.ndarray, name: str
) -> tuple[tuple[Any, ...], str]:
    """Where the first invalid value is, and what its column has to say about it."""
    index = np.unravel_index(np.argmin(valid), values.shape)
    group = next(group for group in layer.groups(False) if index[-1] in group.columns)
    return index, group.layer.complaint(values[..., group.columns], float(values[index]), name)


@jit_light(static_argnames="dtype")
def _cast_traced(layer: Layer, states: jax.Array, dtype: DTypeLike) -> jax.Array:
    return nan_unless(layer.is_valid(states), states.astype(dtype))


def check_states(
    layer: Layer, states: ArrayLike, name: str = "v", observed: AnyArray | None = None
) -> AnyArray:
    """Some states in their own dtype. Values are checked if they and any mask are concrete."""
    array = check_width(layer, states, name)
    known = None if observed is None else concrete(observed)
    if (values := concrete(array)) is not None and (observed is None or known is not None):
        check_values(layer, values, name, known)
    return array


def cast_states(layer: Layer, states: AnyArray, dtype: DTypeLike) -> jax.Array:
    """States from `check_states`, in the working dtype. One that it could not check may be NaN."""
    if concrete(states) is None:
        return _cast_traced(layer, states, dtype)
    return jnp.asarray(states, dtype)


def check_features(layer: Layer, states: ArrayLike, dtype: DTypeLike, name: str = "v") -> jax.Array:
    return to_features(layer, cast_states(layer, check_states(layer, dense(states), name), dtype))


def map_features(
    function: Callable[..., Any], context: Any, layer: Layer, states: AnyArray, **options: Any
) -> Any:
    """`map_rows` of `function(piece, features)`. The first leaf of `context` sets the dtype."""
    leaves = jax.tree.leaves(context)

    def call(piece: Piece, rows: AnyArray) -> Any:
        return function(piece, to_features(layer, cast_states(layer, rows, leaves[0].dtype)))

    width = max(size for leaf in leaves for size in leaf.shape)
    return map_rows(call, leaves, states, width=width, **options)


def to_features(layer: Layer, v: jax.Array) -> jax.Array:
    """`layer.features`, as one program, or with no copy."""
    return v if layer.is_binary else _features(layer, v)


_features = jit_light(lambda layer, v: layer.features(v))
