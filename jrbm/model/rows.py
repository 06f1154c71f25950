"""The one check of the rows that a user passes to any function, and of their mask."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm.layers.states import check_values, check_width
from jrbm.model.raw_rows import seem_raw
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, labels, xp
from jrbm.runtime.arrays import Array, ArrayLike, Scalar, concrete, dense, stays_on_device
from jrbm.runtime.compiling import is_traced

_ENCODE_FIRST = (
    "The model has a schema, and takes only rows that the schema has encoded. To score a table, "
    "call params.schema.log_marginal(params, table). For any other function, pass the rows and "
    "the mask from params.schema.encode(table)."
)


class CheckedRows(NamedTuple):
    """Visible states that have passed `check_rows`.

    Attributes:
        states: Shaped `(..., columns)`, in the user's own dtype, with anything at a hole. A sparse
            matrix stays sparse, and rows that are sharded or on an accelerator stay there. Other
            concrete rows are in NumPy.
        mask: True at the known columns, with leading axes that broadcast against those of the
            states. It is None if all are known.
        valid: For each row of a traced mask, whether it held only 0 and 1. Otherwise True.
    """

    states: Array
    mask: Array | None
    valid: Scalar

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes of the rows, with any that the mask adds."""
        mask_shape = () if self.mask is None else self.mask.shape[:-1]
        return checks.check_broadcast(v=self.states.shape[:-1], observed=mask_shape)


def check_rows(
    params: RBM,
    v: ArrayLike,
    observed: ArrayLike | None = None,
    name: str = "v",
    *,
    may_add_rows: bool = True,
) -> CheckedRows:
    """Checks the shape, the labels and the known values of some visible states.

    If the states or the mask are traced, the values cannot be checked here. `cast_states` then
    makes the bad ones NaN. All become NaN if they are raw numbers that a schema should encode.

    Args:
        params: A checked model. For hidden states, pass `swap_layers(params)`.
        v: The states, as the user passed them.
        observed: The user's mask, or None if every column is known.
        name: What an error calls the states.
        may_add_rows: Whether the mask may have more rows than the states, which then repeat.
    """
    if params.schema is not None and _has_named_columns(v):
        raise ValueError(f"{name} is a {type(v).__name__} with named columns. {_ENCODE_FIRST}")
    labels.check_mask(name, v, observed)
    with _advising_to_encode(params):
        states = _to_host_unless_placed(check_width(params.layer, v, name))
    mask = None
    valid: Scalar = np.True_
    if observed is not None:
        mask, valid = checks.check_mask(observed, states.shape, may_add_rows=may_add_rows)
    states = _refuse_if_raw(params, states, mask, name)
    if not xp.has_tracers(states, mask):
        with _advising_to_encode(params):
            check_values(params.layer, states, name, mask)
    return CheckedRows(states, mask, valid)


@contextlib.contextmanager
def _advising_to_encode(params: RBM) -> Iterator[None]:
    """Adds to an error about rows that they may be a table's own, if the model has a schema."""
    try:
        yield
    except ValueError as error:
        if params.schema is None:
            raise
        raise ValueError(f"{error} {_ENCODE_FIRST}") from None


def _refuse_if_raw(params: RBM, states: Array, mask: Array | None, name: str) -> Array:
    """Returns the states, unless they are a table's own numbers. Traced ones then become NaN."""
    if params.schema is None or params.schema.ranges is None:
        return states
    are_raw = seem_raw(params.schema.ranges, params.layer, states, mask)
    if xp.has_tracers(are_raw):
        return checks.nan_unless(~are_raw, _as_floats(dense(states), params.weights.dtype))
    if are_raw:
        raise ValueError(
            f"{name} seems to hold a table's own numbers. {_ENCODE_FIRST} If these are states "
            "after all, pass params.replace(schema=None)."
        )
    return states


def _as_floats(states: Array, dtype: DTypeLike) -> jax.Array:
    is_float = jnp.issubdtype(states.dtype, jnp.floating)
    return jnp.asarray(states, None if is_float else dtype)


def _to_host_unless_placed(states: Array) -> Array:
    """Returns concrete states in NumPy, unless they are sharded or on an accelerator."""
    if stays_on_device(states):
        # A `jit` that closes over rows holds them as constants, and never learns of their devices.
        is_constant = is_traced() and jax.sharding.get_abstract_mesh().empty
        if not is_constant:
            return states
    values = concrete(states)
    return states if values is None else values


def _has_named_columns(v: ArrayLike) -> bool:
    """Whether `v` is a data frame of any library, a dictionary, a pandas row, or a list of them."""
    if isinstance(v, list | tuple) and v:
        v = v[0]
    return isinstance(v, Mapping) or hasattr(type(v), "columns") or hasattr(type(v), "axes")
