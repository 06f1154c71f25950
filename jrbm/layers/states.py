"""The states that users pass: checks of their width and values, and their cast to floats.

A concrete value that is no state of its column raises. A traced one cannot, so the cast makes it
NaN. `model.rows.check_rows` puts these checks together, with those of a mask.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.standardisation import CastStates
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike, SparseMatrix, as_table, concrete, dense
from jrbm.runtime.checks import first_index, nan_unless
from jrbm.runtime.compiling import host_or_jit, jit
from jrbm.runtime.linear_map import linear_map
from jrbm.runtime.maths import match_rank

# Large data is checked in blocks of this many cells, which take little memory beside it.
_CELLS_AT_ONCE = 2**20


def check_width(layer: Layer, states: ArrayLike, name: str) -> Array | SparseMatrix:
    """Returns `states` as an array or a sparse matrix, and raises unless it is `(..., columns)`."""
    table = as_table(states, name)
    width = layer.num_columns
    if table.shape[-1:] == (width,):
        return table
    columns = "hidden units" if name == "h" else "visible columns"
    raise ValueError(
        f"{name} has shape {table.shape}, but the model has {width} {columns}, so its last axis "
        f"must have width {width}. {_remedy_for_shape(layer, table.shape)}"
    )


def _remedy_for_shape(layer: Layer, shape: tuple[int, ...]) -> str:
    """Guesses from a wrong shape what the user passed."""
    width = layer.num_columns
    num_categories = layer.layout.widths[0]
    has_category_axis = num_categories > 1 and shape[-2:] == (width, num_categories)
    if 0 in shape:
        return "It is empty. Pass at least one row."
    if shape[-1:] == (layer.num_features,) or has_category_axis:
        return "These look like one-hot rows. Pass a code for each column: its argmax."
    if len(shape) == 2 and shape[0] == width:
        return "Transpose it, so that each row is one state."
    if len(shape) > 1 and shape[-1] * shape[-2] == width:
        return f"Flatten each image with reshape(-1, {width})."
    return "Give one column for each unit, with no label or index column."


def check_values(
    layer: Layer, states: Array | SparseMatrix, name: str, observed: Array | None = None
) -> None:
    """Raises unless each observed value is a state of its column. Nothing may be traced.

    `observed` is a boolean mask that broadcasts against the states, or None if all are known.
    States on a device are checked there, and are fetched only to write an error.
    """
    if xp.is_host(states, observed):
        is_valid = _are_states_on_host(layer, states, observed)
    else:
        is_valid = _are_states_on_device(layer, dense(states), observed)
    if is_valid:
        return

    values = concrete(dense(states))
    known = np.True_ if observed is None else concrete(observed)
    if values is None or known is None:
        raise ValueError(
            f"{name} holds a value that is no state of {layer}, and lies on several hosts. To "
            "learn which, pass each host's own rows."
        )
    values = np.where(known, values, False)
    if np.isnan(values).any():
        raise ValueError(
            f"{name} holds NaN at {first_index(np.isnan(values))}. Fill in or drop missing values, "
            "or mark the others with observed= (log_marginal, impute, gibbs and fit take it)."
        )
    index, complaint = first_fault(layer, values, layer.is_valid(values), name)
    raise ValueError(f"Column {index[-1]} of {name} {complaint}")


def are_states(layer: Layer, states: Array, observed: Array | None) -> Array:
    """Returns one flag: whether each observed value is a state of its column. It can be traced."""
    is_valid = layer.is_valid(states)
    if observed is not None:
        is_valid = match_rank(is_valid, observed) | ~match_rank(observed, is_valid)
    return xp.all(is_valid)


_are_states_compiled = jit(are_states)


def _are_states_on_device(layer: Layer, states: Array, observed: Array | None) -> bool:
    # The states may be constants of a user's `jit`, in which the layer is traced. Only the dtypes
    # of its leaves matter here.
    layer = jax.tree.map(lambda leaf: np.zeros((), leaf.dtype), layer)
    with jax.core.eval_context():
        return bool(_are_states_compiled(layer, states, observed))


def _are_states_on_host(
    layer: Layer, states: np.ndarray | SparseMatrix, observed: Array | None
) -> bool:
    if observed is not None:
        shape = np.broadcast_shapes(states.shape, observed.shape)
        observed = np.broadcast_to(observed, shape)
        if shape != states.shape:
            states = np.broadcast_to(dense(states), shape)
    if states.ndim == 1:
        return bool(are_states(layer, states, observed))
    cells_per_row = max(1, math.prod(states.shape[1:]))
    block_size = max(1, _CELLS_AT_ONCE // cells_per_row)
    for start in range(0, states.shape[0], block_size):
        block = slice(start, start + block_size)
        known = None if observed is None else observed[block]
        if not are_states(layer, dense(states[block]), known):
            return False
    return True


def first_fault(
    layer: Layer, values: np.ndarray, valid: Array, name: str
) -> tuple[tuple[np.intp, ...], str]:
    """Returns the index of the first of `values` that is not `valid`, and its layer's complaint."""
    index = np.unravel_index(np.argmin(valid), values.shape)
    group = next(group for group in layer.groups(padded=False) if index[-1] in group.columns)
    return index, group.layer.complaint(values[..., group.columns], float(values[index]), name)


def cast_states(layer: Layer, states: Array, dtype: DTypeLike) -> CastStates:
    """Casts states to the working dtype. Concrete ones must have been checked.

    Traced ones are checked here, and a value that is no state becomes NaN.
    """
    if xp.has_tracers(states):
        values, is_valid = cast_traced(layer, states, np.dtype(dtype))
        return CastStates(_spoil(is_valid, values))
    is_resolved = standardisation.check_resolved(layer, states.dtype, "states")
    values = nan_unless(is_resolved, xp.asarray(states, dtype))
    return CastStates(values, rounding_residue(layer, states, dtype))


def rounding_residue(layer: Layer, states: Array, dtype: DTypeLike) -> Array | None:
    """Returns what a cast to `dtype` rounds off the Gaussian columns, or None if it is exact."""
    group = standardisation.gaussian_group(layer)
    if group is None or states.itemsize < 4 or np.can_cast(states.dtype, dtype):
        return None
    is_integer = jnp.issubdtype(states.dtype, jnp.integer)
    if isinstance(states, np.ndarray):
        wide = states.astype(np.longdouble if is_integer else float, copy=False)
        residue = wide - wide.astype(dtype)
    else:
        # A device may have no wider type than the states' own. Unsigned ones wrap around below 0.
        residue = states - states.astype(dtype).astype(states.dtype)
        residue = residue.view(f"i{states.itemsize}") if is_integer else residue
    is_gaussian = np.isin(np.arange(layer.num_columns), group.columns)
    return xp.where(match_rank(is_gaussian, residue), residue, 0).astype(dtype)


@host_or_jit(static_argnums=2)
def cast_traced(layer: Layer, states: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns traced states in the working dtype, and whether each of their values is a state."""
    is_valid = layer.is_valid(states) & standardisation.check_resolved(layer, dtype, "states")
    values = states.astype(dtype)
    is_code = layer.layout.one_hot
    if is_code.any():
        values = _guard_codes(tuple(is_code.tolist()), values)
    return values, is_valid


_spoil = host_or_jit(nan_unless)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _guard_codes(is_code: tuple[bool, ...], states: Array) -> Array:
    """Returns `states`, but keeps a categorical code from seeming to have a derivative of 0.

    If all columns are codes, differentiating raises. Beside other columns, a code's slope is NaN.
    """
    return states


@_guard_codes.defjvp
def _guard_codes_jvp(
    is_code: tuple[bool, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    if all(is_code):
        raise ValueError(
            "Categorical codes have no gradient. Differentiate in the parameters alone, or compare "
            "the categories with conditionals."
        )
    (states,) = primals
    has_slope = match_rank(~np.array(is_code), states)

    def forward(change: Array) -> list[Array]:
        moves_no_code = (has_slope | (change == 0)).all(-1, keepdims=True)
        return [nan_unless(moves_no_code, change)]

    def backward(slopes: Array) -> list[Array]:
        return [nan_unless(has_slope, slopes)]

    (tangent,) = linear_map(forward, backward, backward, [], tangents)
    return states, tangent
