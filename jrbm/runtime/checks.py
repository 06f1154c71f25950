"""Checks of options, masks and weights, and their messages.

Concrete values raise. Traced values cannot, so a bad one is turned into NaN, by a product so that
gradients become NaN too.
"""

import importlib
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete

# Steps and rows are counted in int32.
MOST_COUNT = 2**31 - 1


def nan_unless(valid: Array, values: Array) -> Array:
    """`values`, with NaN for value and gradient wherever `valid` is False."""
    if np.ndim(valid) == 0 and xp.is_host(valid) and valid:
        return values
    # A root in place of a constant: JAX 0.12 compiles exp(a constant NaN) to garbage on CPUs.
    with np.errstate(invalid="ignore"):
        zero_or_nan = xp.sqrt(xp.asarray(valid, values.dtype) - 1)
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
) -> tuple[Array, Array]:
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
    return np.broadcast_to(values.astype(bool, copy=False), full_width), np.True_


def check_sample_weight(sample_weight: ArrayLike, shape: tuple[int, ...]) -> Array:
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
    return (values / values.mean()).astype(jax.dtypes.canonicalize_dtype(float))


def import_extra(module: str, extra: str | None) -> Any:
    """An optional dependency, which that extra installs if there is one."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        target = f'"jrbm[{extra}]" (in a clone, pip install ".[{extra}]")' if extra else package
        raise ImportError(f"This needs {package}. Install it with: pip install {target}") from error
