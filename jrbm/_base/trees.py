"""Dataclasses, constants and partial functions as pytrees."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.tree_util import GetAttrKey, Partial

Class = TypeVar("Class", bound=type)


def register_leaves(*names: str) -> Callable[[Class], Class]:
    """Registers a dataclass whose other fields are static, and which is rebuilt with no `__init__`.

    JAX rebuilds trees around placeholders, lists among them, which must stay as they are.
    """

    def register(cls: Class) -> Class:
        static = [field.name for field in dataclasses.fields(cls) if field.name not in names]

        def flatten(tree: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children = [(GetAttrKey(name), getattr(tree, name)) for name in names]
            return children, tuple(getattr(tree, name) for name in static)

        def rebuild(constants: tuple[Any, ...], children: Any) -> Any:
            tree: Any = object.__new__(cls)
            fields = zip([*static, *names], [*constants, *children], strict=True)
            # A default of None stays on the class, and so out of `vars` and pickles.
            vars(tree).update((n, x) for n, x in fields if x is not None or not hasattr(cls, n))
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten, rebuild)
        return cls

    return register


@jax.tree_util.register_static
class Choice(int):
    """A branch that was chosen on the host, and so is part of a program's identity."""


def choice(index: Any) -> Any:
    """For `xp.switch`, in a pytree that will pass through `jit`."""
    return index if isinstance(index, jax.Array) else Choice(index)


@dataclasses.dataclass(frozen=True)
class _Bound:
    function: Callable[..., Any]
    constants: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any) -> Any:
        return self.function(*args, **dict(self.constants))


def bind(function: Callable[..., Any], *arrays: Any, **constants: Any) -> Partial:
    """A `Partial` whose keywords are static. Equal ones share their compiled programs."""
    return Partial(_Bound(function, tuple(constants.items())), *arrays)
