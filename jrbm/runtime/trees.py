"""Dataclasses, constants and partial functions as pytrees."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import GetAttrKey, Partial

Class = TypeVar("Class", bound=type)


@dataclasses.dataclass(frozen=True, eq=False)
class _StaticArray:
    """A read-only NumPy array as a static field, which JAX must be able to hash and compare."""

    array: np.ndarray

    def __hash__(self) -> int:
        return hash(self.array.shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _StaticArray):
            return False
        return self.array is other.array or np.array_equal(self.array, other.array)


def register_leaves(*leaf_names: str) -> Callable[[Class], Class]:
    """Registers a dataclass as a pytree with those leaves. Its other fields are static.

    Unlike `jax.tree_util.register_dataclass`, it rebuilds an instance without calling `__init__`.
    JAX rebuilds trees around placeholders, which a constructor would convert or refuse.
    """

    def register(cls: Class) -> Class:
        field_names = [field.name for field in dataclasses.fields(cls)]
        static_names = [name for name in field_names if name not in leaf_names]

        def flatten(tree: object) -> tuple[list[Any], Hashable]:
            leaves = [getattr(tree, name) for name in leaf_names]
            values = [getattr(tree, name) for name in static_names]
            static = [_StaticArray(x) if isinstance(x, np.ndarray) else x for x in values]
            return leaves, tuple(static)

        def flatten_with_keys(tree: object) -> tuple[list[tuple[GetAttrKey, Any]], Hashable]:
            leaves, static = flatten(tree)
            return list(zip(map(GetAttrKey, leaf_names), leaves, strict=True)), static

        def unflatten(static: Any, leaves: Iterable[Any]) -> object:
            values = [x.array if isinstance(x, _StaticArray) else x for x in static]
            tree: object = object.__new__(cls)
            for name, value in zip([*static_names, *leaf_names], [*values, *leaves], strict=True):
                # A default of None stays on the class, and so out of `vars` and pickles.
                if value is not None or not hasattr(cls, name):
                    vars(tree)[name] = value
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        return cls

    return register


@jax.tree_util.register_static
class StaticInt(int):
    """An integer that stays a Python value when its pytree passes through `jit`."""


def static_if_known(index: jax.Array | np.ndarray | np.generic | int) -> jax.Array | StaticInt:
    """Makes a branch that was chosen on the host static, so that no other branch is compiled."""
    return index if isinstance(index, jax.Array) else StaticInt(index)


@dataclasses.dataclass(frozen=True)
class _WithKeywords:
    """Like `functools.partial`, but equal to another with the same function and keywords."""

    function: Callable[..., Any]
    keywords: tuple[tuple[str, Hashable], ...]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args, **dict(self.keywords))


def static_partial(function: Callable[..., Any], *arrays: Any, **keywords: Hashable) -> Partial:
    """Binds `arrays` as a function's first arguments, and `keywords` as static ones.

    The result is a pytree whose leaves are the arrays. A compiled program that takes it as an
    argument is therefore reused for other arrays, and compiled again only for other keywords.
    """
    return Partial(_WithKeywords(function, tuple(keywords.items())), *arrays)
