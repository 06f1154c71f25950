"""The one check of the states that users pass, and their cast."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.standardisation import CastStates
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike, as_table, concrete, dense, to_host
from jrbm.runtime.checks import first_index, nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.linear_map import linear_map
from jrbm.runtime.maths import match_rank

# Checking large data takes little memory beside it.
_CELLS_AT_ONCE = 2**20


def check_width(layer: Layer, states: ArrayLike, name: str) -> Array:
    """`states` as an array with an entry for each column on its last axis. It may be sparse."""
    array, width = as_table(states, name), layer.num_columns
    if array.shape[-1:] == (width,):
        return array
    one_hot = width, layer.layout.widths[0]
    if array.shape[-1:] == (layer.num_features,) or array.shape[-2:] == one_hot != (width, 1):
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


def check_states(
    layer: Layer, states: ArrayLike, name: str = "v", observed: Array | None = None
) -> Array:
    """Some states in their own dtype. Values are checked if they and any mask are concrete."""
    array = to_host(check_width(layer, states, name))
    known = None if observed is None else concrete(observed)
    if (values := concrete(array)) is not None and (observed is None or known is not None):
        check_values(layer, values, name, known)
    return array


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_codes(is_code: tuple[bool, ...], states: Array) -> Array:
    """`states`, whose codes have no derivative. Beside other columns, theirs is NaN."""
    return states


@_with_codes.defjvp
def _with_codes_jvp(is_code: tuple[bool, ...], primals: Any, tangents: Any) -> Any:
    if all(is_code):
        raise ValueError(
            "Categorical codes have no gradient. Differentiate in the parameters alone, or compare "
            "the categories with conditionals."
        )

    def forward(change: Array) -> list[Array]:
        is_still = ~match_rank(np.array(is_code), change) | (change == 0)
        return [nan_unless(is_still.all(-1, keepdims=True), change)]

    def backward(change: Array) -> list[Array]:
        return [nan_unless(~match_rank(np.array(is_code), change), change)]

    return primals[0], linear_map(forward, backward, backward, [], tangents)[0]


@host_or_jit(static_argnums=2)
def _cast_unchecked(layer: Layer, states: Array, dtype: DTypeLike) -> Array:
    valid = layer.is_valid(states) & standardisation.check_resolved(layer, dtype, "states")
    cast = nan_unless(valid, states.astype(dtype))
    is_code = np.repeat(
        *zip(*((x.kind.is_one_hot, x.num_columns) for x in layer.segments), strict=True)
    )
    return _with_codes(tuple(is_code.tolist()), cast) if is_code.any() else cast


def cast_states(layer: Layer, states: Array, dtype: DTypeLike) -> CastStates:
    """States from `check_states`, in the working dtype. One that it could not check may be NaN."""
    if concrete(states) is None:
        return CastStates(_cast_unchecked(layer, states, np.dtype(dtype)))
    values = states.astype(dtype, copy=False) if xp.is_host(states) else jnp.asarray(states, dtype)
    values = nan_unless(standardisation.check_resolved(layer, states.dtype, "states"), values)
    group = standardisation.gaussian_group(layer)
    if group is None or states.itemsize < 4 or np.can_cast(states.dtype, dtype):
        return CastStates(values)
    wide = np.asarray(states, np.longdouble if states.dtype.kind in "iu" else float)
    is_own = np.isin(np.arange(layer.num_columns), group.columns)
    return CastStates(values, np.where(is_own, wide - wide.astype(dtype), 0).astype(dtype))
