"""How code that adapts to a model's weights behaves under `vmap` over models.

Left alone, a batched `cond` runs every branch, and a batched loop runs as long for every model as
for the slowest.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax.custom_batching import custom_vmap, sequential_vmap

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array

Result = TypeVar("Result")
Flag = TypeVar("Flag")


def for_every_model(condition: Flag) -> Flag:
    """Returns `condition`, or under `vmap` whether it holds for the whole batch.

    The result is not batched, so a `cond` on it runs one branch. The branch for False must be
    right for every model.
    """
    if xp.has_tracers(condition):
        return _all_in_batch(condition)
    return condition


@custom_vmap
def _all_in_batch(condition: Array) -> Array:
    return condition


@_all_in_batch.def_vmap
def _all_in_batch_vmap(size: int, is_batched: list[bool], condition: Array) -> tuple[Array, bool]:
    if is_batched[0]:
        condition = xp.all(condition, axis=0)
    # There may be another `vmap` around this one.
    return _all_in_batch(condition), False


def model_by_model(function: Callable[..., Result], *floats: Any) -> Result:
    """Returns `function(*floats)`. Under `vmap` it is a loop, so each model does only its own work.

    The arguments are pytrees of floats. The result supports `jvp`, but not `grad`.
    """
    if xp.has_tracers(floats):
        return _in_turn(function, *floats)
    return function(*floats)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_turn(function: Callable[..., Any], *floats: Any) -> Any:
    return sequential_vmap(function)(*floats)


@_in_turn.defjvp
def _in_turn_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    # JAX's own derivative of `sequential_vmap` fails under `hessian`.
    return _in_turn(partial(jax.jvp, function), primals, tangents)
