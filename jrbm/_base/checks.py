"""Checks of arrays and options, and their messages.

Concrete values raise. Traced values cannot, so a bad one is turned into NaN, by a product so that
gradients become NaN too.
"""

import math
import operator
import os
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import labels

# Anything that NumPy reads as numbers: arrays, nested lists, data frames.
ArrayLike = Any
AnyArray = jax.Array | np.ndarray
# Steps and rows are counted in int32.
MOST_COUNT = 2**31 - 1


def as_array(values: ArrayLike, name: str) -> AnyArray:
    """`values` as an array of real numbers in its own dtype, with missing entries as NaN."""
    array = values if isinstance(values, jax.Array) else _from_host(values, name)
    if not any(jnp.issubdtype(array.dtype, k) for k in (jnp.bool_, jnp.integer, jnp.floating)):
        raise ValueError(
            f"{name} has dtype {array.dtype}, but must hold real numbers or booleans. "
            "Convert it, for example with astype(float)."
        )
    return array


def _unwrapped(values: Any) -> Any:
    """A sparse or masked array as a plain one. NumPy itself would drop the mask."""
    if hasattr(values, "toarray"):
        size = math.prod(values.shape) * values.dtype.itemsize
        check_memory(size, f"A dense array of shape {values.shape}", "Pass fewer rows.")
        return values.toarray()
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    if not isinstance(values, list | tuple):
        return values
    if all(issubclass(kind, int | float | np.generic) for kind in set(map(type, values))):
        return values
    return list(map(_unwrapped, values))


def _from_host(values: ArrayLike, name: str) -> AnyArray:
    if isinstance(values, list | tuple) and values and hasattr(values[0], "axes"):
        for row in values[1:]:
            labels.check_columns(**{f"{name}[0]": values[0], "row": row})
    values = _unwrapped(values)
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
    return np.asarray(array) if isinstance(array, jax.Array) else array


def nan_unless(valid: jax.Array, values: jax.Array) -> jax.Array:
    """`values`, with NaN for value and gradient wherever `valid` is False."""
    # A root in place of a constant: JAX 0.12 compiles exp(a constant NaN) to garbage on CPUs.
    zero_or_nan = jnp.sqrt(jnp.asarray(valid, values.dtype) - 1)
    # A product alone is too little: XLA turns one with a cast boolean into a select.
    return (values + zero_or_nan) * (1 + zero_or_nan)


def first_index(flags: np.ndarray) -> str:
    """The position of the first True, as it would be typed."""
    return str([int(i) for i in np.unravel_index(np.argmax(flags), flags.shape)])


def check_count(value: Any, name: str, *, minimum: int = 1, maximum: float = MOST_COUNT) -> int:
    """`value` as a Python integer within those limits."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} is traced, but must be a Python integer. Make it static in jit.")
    try:
        count = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = None
    if count is None or count < minimum:
        remedy = " Convert a whole number with int()." * (count is None)
        raise ValueError(
            f"{name} must be an integer of at least {minimum}, but is {value!r}.{remedy}"
        )
    if count > maximum:
        raise ValueError(f"{name} is {count:,}, but the limit is {maximum:,}. Use a smaller one.")
    return count


def memory_size() -> float:
    """The default device's memory in bytes, or infinity where the system does not say."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else np.inf
    )


def check_memory(num_bytes: int, subject: str, remedy: str) -> None:
    """XLA would abort the process, or the system would kill it."""
    if num_bytes > (limit := memory_size()):
        raise ValueError(
            f"{subject} needs {num_bytes / 1e9:.3g} GB, but the limit is the device's memory of "
            f"{limit / 1e9:.3g} GB. {remedy}"
        )


def check_choice(value: Any, name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Choose one of {', '.join(map(repr, choices))}.")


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
            "Pass one flag for each column, in one row or in one for each state."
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
    return np.broadcast_to(values.astype(bool, copy=False), full_width), jnp.array(True)


def check_sample_weight(sample_weight: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """The weights divided by their mean. Bad traced weights are all NaN."""
    array = as_array(sample_weight, "sample_weight")
    if array.shape != shape:
        raise ValueError(
            f"sample_weight has shape {array.shape}, but needs one weight for each row: {shape}."
        )
    values = concrete(array)
    if values is None:
        weights = jnp.asarray(array, jnp.result_type(array, jnp.float32))
        weights = nan_unless((weights >= 0).all(), weights / jax.lax.stop_gradient(weights.max()))
        return weights / weights.mean()
    values = values.astype(float)
    if (bad := ~np.isfinite(values) | (values < 0)).any():
        raise ValueError(
            f"sample_weight{first_index(bad)} is {values[bad][0]}, but weights must be finite and "
            "not negative. Give 0 to a row that should be left out."
        )
    if not values.any():
        raise ValueError("sample_weight is all zero. Give a positive weight to at least one row.")
    values = values / values.max()
    return jnp.asarray(values / values.mean())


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
    with jax.ensure_compile_time_eval(), jax.numpy_dtype_promotion("standard"):
        mask, chosen, otherwise = (jax.lax.broadcast_to_rank(jnp.asarray(x), rank) for x in arrays)
        return jnp.where(mask, chosen, otherwise)
