"""A user's function as a pytree, so that compiled loops and derivatives see what it closes over."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jrbm._base.blocks import is_traced


@dataclasses.dataclass(frozen=True)
class _Program:
    jaxpr: Any = dataclasses.field(compare=False)
    identity: Any

    def __call__(self, constants: list[Any], *args: jax.Array) -> jax.Array:
        return core.jaxpr_as_fun(core.ClosedJaxpr(self.jaxpr, constants))(*args)[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """A function of arrays of fixed shapes, which gives one array."""

    floats: list[jax.Array | None]  # what it closes over, where that has a derivative
    others: list[jax.Array | None]
    program: _Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *args: jax.Array) -> jax.Array:
        pairs = zip(self.floats, self.others, strict=True)
        return self.program([other if x is None else x for x, other in pairs], *args)

    @property
    def takes(self) -> list[Any]:
        return [each.aval for each in self.program.jaxpr.invars]

    @property
    def gives(self) -> Any:
        return self.program.jaxpr.outvars[0].aval


def close(function: Callable[..., jax.Array], *likes: Any) -> Closure:
    """Traces `function` anew, so that no global that it reads is stale.

    Outside `jit`, functions that lower to the same text share their compiled programs.
    """
    traced = jax.make_jaxpr(lambda *args: function(*args))(*likes)
    program, constants = _Program(traced.jaxpr, traced.jaxpr), list(map(jnp.asarray, traced.consts))
    if not is_traced(constants):
        text = (
            jax.jit(lambda *args: program(*args), keep_unused=True)
            .lower(constants, *likes)
            .as_text()
        )
        program = _Program(traced.jaxpr, traced.jaxpr if "callback" in text else text)
    floats = [x if jnp.issubdtype(x.dtype, jnp.inexact) else None for x in constants]
    others = [x if each is None else None for x, each in zip(constants, floats, strict=True)]
    return Closure(floats, others, program)


def largest_array(jaxpr: Any) -> int:
    """The size of the largest array that a traced function makes."""
    sizes = [getattr(each.aval, "size", 1) for step in jaxpr.eqns for each in step.outvars]
    inner = [x for step in jaxpr.eqns for x in jax.tree.leaves(list(step.params.values()))]
    return max([1, *sizes, *(largest_array(x) for x in inner if hasattr(x, "eqns"))])
