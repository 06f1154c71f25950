"""Choices of kernel under `vmap`, where a batched `cond` would run every branch for every model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.custom_batching import custom_vmap, sequential_vmap


@custom_vmap
def for_every_model(usable: jax.Array) -> jax.Array:
    """The choice that suits all models. It is for a choice that costs little."""
    return usable


@for_every_model.def_vmap
def _reduce_over_models(_: int, batched: list[bool], usable: jax.Array) -> tuple[jax.Array, bool]:
    return for_every_model(usable.all(0) if batched[0] else usable), False


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def model_by_model(function: Callable[..., Any], *floats: Any) -> Any:
    """`function(*floats)`, in a loop under `vmap`, so that each model does only its own work."""
    return sequential_vmap(function)(*floats)


@model_by_model.defjvp
def _model_by_model_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    return model_by_model(partial(jax.jvp, function), primals, tangents)
