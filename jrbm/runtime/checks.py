"""Checks of options, masks and sample weights, with their error messages.

A concrete value that is bad raises. A traced one cannot, so it makes the result NaN instead.
"""

import importlib
import operator
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike, Scalar, as_array, concrete

Tree = TypeVar("Tree")

# Steps and rows are counted in int32.
MOST_COUNT = 2**31 - 1


def nan_unless(valid: Scalar | bool, values: Scalar) -> Array:
    """Returns `values`, with NaN for both value and gradient wherever `valid` is False."""
    if np.ndim(valid) == 0 and xp.is_host(valid) and valid:
        return values  # type: ignore[return-value]
    # A root in place of a constant: JAX 0.12 compiles exp(a constant NaN) to garbage on CPUs.
    with np.errstate(invalid="ignore"):
        zero_or_nan = xp.sqrt(xp.asarray(valid, values.dtype) - 1)
    # The product spoils the gradient. It needs the sum too, as XLA may turn it into a select.
    return (values + zero_or_nan) * (1 + zero_or_nan)


def spoil_floats(valid: Scalar | bool, tree: Tree) -> Tree:
    """Applies `nan_unless` to those leaves of a pytree that hold floats."""
    return jax.tree.map(lambda x: nan_unless(valid, x) if x.dtype.kind == "f" else x, tree)


def first_index(flags: np.ndarray) -> str:
    """Returns the position of the first True as it would be typed, such as "[2, 0]"."""
    position = np.unravel_index(np.argmax(flags), flags.shape)
    return str([int(index) for index in position])


def check_count(value: Any, name: str, *, minimum: int = 1, maximum: float = MOST_COUNT) -> int:
    """Returns `value` as a Python integer, and raises unless it is one within the limits."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} is traced, but must be a Python integer. Make it static in jit.")
    complaint = f"{name} must be an integer of at least {minimum}, but is {value!r}."
    try:
        count = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = None
    if count is None:
        raise ValueError(f"{complaint} Convert a whole number with int().")
    if count < minimum:
        raise ValueError(complaint)
    if count > maximum:
        raise ValueError(f"{name} is {count:,}, but the limit is {maximum:,}. Use a smaller one.")
    return count


def check_choice(value: object, name: str, choices: tuple[str, ...]) -> None:
    """Raises unless `value` is one of the `choices`."""
    if value not in choices:
        raise ValueError(f"{name} is {value!r}. Choose one of {', '.join(map(repr, choices))}.")


def check_broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape that the named shapes broadcast to, and raises if there is none."""
    try:
        with jax.numpy_rank_promotion("allow"):
            return jnp.broadcast_shapes(*shapes.values())
    except (TypeError, ValueError):
        listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"The shapes of {listed} do not broadcast. Make their leading axes match."
        ) from None


def check_mask(
    observed: ArrayLike,
    shape: tuple[int, ...],
    *,
    may_add_rows: bool = True,
    name: str = "observed",
) -> tuple[Array, Scalar]:
    """Checks a mask over the columns of some states.

    Args:
        observed: What the user passed.
        shape: The shape of the states.
        may_add_rows: Whether the mask may have more rows than the states, which then repeat.
        name: What an error calls the mask.

    Returns:
        The mask as booleans, and whether each of its rows held only 0 and 1, which can be False
        only if it is traced. The mask is as wide as the states, and its other axes are unchanged.
    """
    array = as_array(observed, name)
    common = check_broadcast(**{name: array.shape, "states": shape})
    if common[-1] != shape[-1] or (common != shape and not may_add_rows):
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to {shape}. "
            "Pass one flag for each column, in one row or in one for each state."
        )
    full_width = array.shape[:-1] + shape[-1:]
    values = concrete(array)
    if values is None:
        traced = jnp.broadcast_to(array, full_width)
        mask = traced.astype(bool)
        return mask, (mask.astype(traced.dtype) == traced).all(-1)
    if values.dtype != bool:
        is_bad = (values != 0) & (values != 1)
        if is_bad.any():
            raise ValueError(
                f"{name} must be a boolean or 0/1 mask, but holds {values[is_bad][0]}. Pass True "
                "where a unit is known and False where it is missing, not a list of positions."
            )
    return np.broadcast_to(values.astype(bool, copy=False), full_width), np.True_


def check_sample_weight(sample_weight: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Returns the weights of some rows, divided by their mean. Bad traced ones are all NaN."""
    array = as_array(sample_weight, "sample_weight")
    if array.shape != shape:
        raise ValueError(
            f"sample_weight has shape {array.shape}, but needs one weight for each row: {shape}."
        )
    values = concrete(array)
    if values is None:
        traced = jnp.asarray(array, np.float64 if array.dtype == np.float64 else np.float32)
        weights = nan_unless((traced >= 0).all(), traced / jax.lax.stop_gradient(traced.max()))
        return weights / weights.mean()
    values = values.astype(float)
    is_bad = ~np.isfinite(values) | (values < 0)
    if is_bad.any():
        raise ValueError(
            f"sample_weight{first_index(is_bad)} is {values[is_bad][0]}, but weights must be "
            "finite and not negative. Give 0 to a row that should be left out."
        )
    if not values.any():
        raise ValueError("sample_weight is all zero. Give a positive weight to at least one row.")
    # Dividing by the largest first keeps the mean from overflowing.
    values = values / values.max()
    return (values / values.mean()).astype(jax.dtypes.canonicalize_dtype(float))


def import_extra(module: str, extra: str | None) -> ModuleType:
    """Imports an optional dependency. If it is missing, the error names the `extra` that has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        if extra is None:
            remedy = f"Install it with: pip install {package}"
        else:
            remedy = f'In a clone of jrbm, install it with: pip install ".[{extra}]"'
        raise ImportError(f"This needs {package}. {remedy}") from error
