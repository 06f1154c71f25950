"""A user's function as a pytree, so that compiled loops and derivatives see what it closes over."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jrbm.runtime.arrays import Array, is_key, key_words
from jrbm.runtime.compiling import is_traced


def structure_of(value: Any) -> Hashable:
    """Equal for two traced functions only if they take the same steps with the same numbers.

    Rules for derivatives cannot be compared, and are left out. So it tells apart only their values.
    """
    if hasattr(value, "eqns"):
        jaxpr = getattr(value, "jaxpr", value)
        names: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return atom.aval, structure_of(np.asarray(atom.val))
            return atom.aval, names.setdefault(atom, len(names))

        found = [*map(name, [*jaxpr.constvars, *jaxpr.invars])]
        for step in jaxpr.eqns:
            settings = step.params.get("call_jaxpr") or sorted(step.params.items())
            atoms = tuple(map(name, step.invars)), tuple(map(name, step.outvars))
            found.append((step.primitive, structure_of(settings), atoms))
        return *found, *map(name, jaxpr.outvars), structure_of(getattr(value, "consts", ()))
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        return value.dtype, value.shape, np.asarray(key_words(value)).tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(structure_of, value))
    return value if isinstance(value, Hashable) else object()


@dataclasses.dataclass(frozen=True)
class _Program:
    jaxpr: Any = dataclasses.field(compare=False)
    keys: Any = dataclasses.field(compare=False)  # a key of each constant's kind, if it is one
    identity: Hashable

    def __call__(self, constants: list[Array], *args: Array) -> Array:
        pairs = zip(constants, self.keys, strict=True)
        own = [x if kind is None else jax.random.wrap_key_data(x, impl=kind) for x, kind in pairs]
        return core.jaxpr_as_fun(core.ClosedJaxpr(self.jaxpr, own))(*args)[0]


@dataclasses.dataclass(frozen=True)
class _Rebuilt:
    structure: Any

    def __call__(self, constants: list[Array], *args: Array) -> Array:
        return self.structure.unflatten(constants)(*args)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Closure:
    """`program(constants, *args)`, which gives one array."""

    floats: list[Array | None]  # the constants that have a derivative
    others: list[Array | None]
    program: Callable[..., Array] = dataclasses.field(metadata={"static": True})

    @classmethod
    def over(cls, program: Callable[..., Array], constants: list[Array]) -> "Closure":
        floats = [x if jnp.issubdtype(x.dtype, jnp.inexact) else None for x in constants]
        others = [x if each is None else None for x, each in zip(constants, floats, strict=True)]
        return cls(floats, others, program)

    @classmethod
    def of(cls, function: Callable[..., Array]) -> "Closure":
        """For a function that is a pytree already."""
        leaves, structure = jax.tree.flatten(function)
        return cls.over(_Rebuilt(structure), leaves)

    def __call__(self, *args: Array) -> Array:
        pairs = zip(self.floats, self.others, strict=True)
        return self.program([other if x is None else x for x, other in pairs], *args)


def close(function: Callable[..., Array], *likes: Any) -> Closure:
    """Traces `function` anew, so that no global that it reads is stale.

    Where nothing could differentiate them, functions of one structure share their programs.
    """
    traced = jax.make_jaxpr(lambda *args: function(*args))(*likes)
    constants = [x if isinstance(x, jax.Array) else np.asarray(x) for x in traced.consts]
    keys = [jax.random.key_impl(x) if is_key(x) else None for x in constants]
    identity = object() if is_traced(constants) else structure_of(traced.jaxpr)
    return Closure.over(_Program(traced.jaxpr, keys, identity), list(map(key_words, constants)))


def largest_array(jaxpr: Any) -> int:
    """The size of the largest array that a traced function makes."""
    sizes = [getattr(each.aval, "size", 1) for step in jaxpr.eqns for each in step.outvars]
    inner = [x for step in jaxpr.eqns for x in jax.tree.leaves(list(step.params.values()))]
    return max([1, *sizes, *(largest_array(x) for x in inner if hasattr(x, "eqns"))])
