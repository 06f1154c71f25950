"""Checks of arrays and options, and their messages.

Concrete values raise. Traced values cannot, so a bad one is turned into NaN, by a product so that
gradients become NaN too.
"""

import operator
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# Anything that NumPy reads as numbers: arrays, nested lists, data frames.
ArrayLike = Any
AnyArray = jax.Array | np.ndarray

ROUNDING = 1e-6


def as_array(values: ArrayLike, name: str) -> AnyArray:
    """`values` as an array of real numbers in its own dtype, with missing entries as NaN."""
    array = values if isinstance(values, jax.Array) else _from_host(values, name)
    if not any(jnp.issubdtype(array.dtype, k) for k in (jnp.bool_, jnp.integer, jnp.floating)):
        raise ValueError(
            f"{name} has dtype {array.dtype}, but must hold real numbers or booleans. "
            "Convert it, for example with astype(float)."
        )
    return array


def _from_host(values: ArrayLike, name: str) -> AnyArray:
    if hasattr(values, "toarray"):
        values = values.toarray()
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(values)
        if array.dtype == object:
            if pandas := sys.modules.get("pandas"):
                array = np.where(pandas.isna(array), np.nan, array)
            array = array.astype(float)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not an array of numbers ({error}). "
            "Pass rows of equal length that hold numbers alone."
        ) from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def concrete(array: AnyArray) -> np.ndarray | None:
    """The values of `array`, or None where they are traced or lie on other hosts."""
    if isinstance(array, jax.core.Tracer):
        return None
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return None
    return np.asarray(array)


def nan_unless(valid: jax.Array, values: jax.Array) -> jax.Array:
    """`values`, with NaN for value and gradient wherever `valid` is False."""
    # A root in place of a constant: JAX 0.12 compiles exp(a constant NaN) to garbage on CPUs.
    zero_or_nan = jnp.sqrt(jnp.asarray(valid, values.dtype) - 1)
    # A product alone is too little: XLA turns one with a cast boolean into a select.
    return (values + zero_or_nan) * (1 + zero_or_nan)


def first_index(flags: np.ndarray) -> str:
    """The position of the first True, as it would be typed."""
    return str([int(i) for i in np.unravel_index(np.argmax(flags), flags.shape)])


def check_count(value: Any, name: str, *, minimum: int = 1) -> int:
    """`value` as a Python integer of at least `minimum`."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} is traced, but must be a Python integer. Make it static in jit.")
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")
    return operator.index(value)


def check_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Choose one of {', '.join(map(repr, choices))}.")


def check_width(states: ArrayLike, width: int, name: str) -> AnyArray:
    """`states` as an array whose last axis has `width` units."""
    array = as_array(states, name)
    if array.shape[-1:] == (width,):
        return array
    layer = "hidden" if name == "h" else "visible"
    if array.ndim == 2 and array.shape[0] == width:
        remedy = "Transpose it, so that each row is one state."
    elif array.ndim > 1 and array.shape[-1] * array.shape[-2] == width:
        remedy = f"Flatten each image with reshape(-1, {width})."
    else:
        remedy = "Give one column for each unit, with no label or index column."
    raise ValueError(
        f"{name} has shape {array.shape}, but the model has {width} {layer} units, "
        f"so its last axis must have width {width}. {remedy}"
    )


def check_range(values: np.ndarray, name: str) -> None:
    """Raises unless every value lies in [0, 1]."""
    if values.size == 0 or values.dtype == bool:
        return
    with np.errstate(invalid="ignore"):
        low, high = float(values.min()), float(values.max())
    if np.isnan(low):
        raise ValueError(
            f"{name} holds NaN at {first_index(np.isnan(values))}. Fill in or drop missing values, "
            "or mark the others with observed= (log_marginal, impute, gibbs and fit take it)."
        )
    if low >= -ROUNDING and high <= 1 + ROUNDING:
        return
    if low == -1 and high <= 1:
        remedy = f"These look like spins: convert them with ({name} + 1) / 2."
    elif low >= 0 and 2 < high <= 255:
        remedy = (
            f"If these are grey levels, binarize them with a threshold such as {name} > "
            f"{high / 2:g}, or divide them by the largest level."
        )
    else:
        remedy = "Binarize them with a threshold, or rescale them."
    raise ValueError(
        f"{name} must lie in [0, 1], but its values run from {low:.8g} to {high:.8g}. {remedy}"
    )


def in_range(states: jax.Array) -> jax.Array:
    if not jnp.issubdtype(states.dtype, jnp.floating):
        return (states == 0) | (states == 1)
    return (states >= -ROUNDING) & (states <= 1 + ROUNDING)


@jax.jit(static_argnames="dtype")
def _cast_traced(states: jax.Array, dtype: DTypeLike) -> jax.Array:
    return nan_unless(in_range(states), states.astype(dtype))


def check_states(states: ArrayLike, width: int, dtype: DTypeLike, name: str = "v") -> jax.Array:
    """States of one layer, checked and cast to the working dtype."""
    array = check_width(states, width, name)
    values = concrete(array)
    if values is None:
        return _cast_traced(array, dtype)
    check_range(values, name)
    return jnp.asarray(array, dtype)


def check_broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that the named shapes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"The shapes of {listed} do not broadcast. Make their leading axes match."
        ) from None


def check_mask(
    observed: ArrayLike, shape: tuple[int, ...], *, may_add_rows: bool = True
) -> tuple[AnyArray, jax.Array]:
    """A boolean mask for states of `shape`, and where it was 0 or 1 if it is traced.

    The mask is as wide as the states. Its other axes are left to broadcast.
    """
    array = as_array(observed, "observed")
    common = check_broadcast(observed=array.shape, states=shape)
    if common[-1] != shape[-1] or (common != shape and not may_add_rows):
        raise ValueError(
            f"observed has shape {array.shape}, which does not broadcast to {shape}. "
            "Pass one flag for each unit, in one row or in one for each state."
        )
    full_width = array.shape[:-1] + shape[-1:]
    values = concrete(array)
    if values is None:
        mask = jnp.broadcast_to(array, full_width)
        return mask == 1, ((mask == 0) | (mask == 1)).all(-1)
    if values.dtype != bool and (bad := (values != 0) & (values != 1)).any():
        raise ValueError(
            f"observed must be a boolean or 0/1 mask, but holds {values[bad][0]}. Pass True where "
            "a unit is known and False where it is missing, not a list of positions."
        )
    return np.broadcast_to(values == 1, full_width), jnp.array(True)


def check_key(key: Any) -> jax.Array:
    """One typed key, from either a typed key or the older array of uint32."""
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return jnp.asarray(key)
    raise ValueError(
        "The first argument must be one random key, such as jax.random.key(0). "
        "For several keys, use jax.vmap."
    )


def select(mask: ArrayLike, chosen: ArrayLike, otherwise: ArrayLike) -> AnyArray:
    """`where`, which keeps concrete host values concrete and uncast, even inside `jit`."""
    arrays = [x if isinstance(x, jax.Array) else np.asarray(x) for x in (mask, chosen, otherwise)]
    if not any(isinstance(array, jax.Array) for array in arrays):
        return np.where(*arrays)
    rank = max(array.ndim for array in arrays)
    with jax.ensure_compile_time_eval():
        mask, chosen, otherwise = (jax.lax.broadcast_to_rank(jnp.asarray(x), rank) for x in arrays)
        return jnp.where(mask, chosen, otherwise)
