"""Array functions that run in NumPy, unless an argument is a JAX array.

`xp.exp(x)` is `numpy.exp(x)` or `jax.numpy.exp(x)`, and so for every name that the two share. Code
that is written with these compiles nothing for host arrays, and can be traced too. New arrays, as
from `xp.arange`, are NumPy's, so give them a dtype.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _has_jax(values: Sequence[Any]) -> bool:
    for value in values:
        if isinstance(value, jax.Array) or (isinstance(value, list | tuple) and _has_jax(value)):
            return True
    return False


def __getattr__(name: str) -> Any:
    on_host, on_device = getattr(np, name), getattr(jnp, name)

    def call(*args: Any, **options: Any) -> Any:
        return (on_device if _has_jax(args) else on_host)(*args, **options)

    return globals().setdefault(name, call)


def is_host(*trees: Any) -> bool:
    return not _has_jax(jax.tree.leaves(trees))


def has_tracers(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def stop_gradient(tree: Any) -> Any:
    return jax.tree.map(lambda x: lax.stop_gradient(x) if has_tracers(x) else x, tree)


class custom_jvp:
    """`jax.custom_jvp`, which leaves arguments alone if none is traced."""

    def __init__(self, function: Callable[..., Any], nondiff_argnums: tuple[int, ...] = ()) -> None:
        self._plain, self._traced = function, jax.custom_jvp(function, nondiff_argnums)
        self.defjvp, self.defjvps = self._traced.defjvp, self._traced.defjvps
        functools.update_wrapper(self, function)

    def __call__(self, *args: Any) -> Any:
        return (self._traced if has_tracers(args) else self._plain)(*args)


def checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    saving = jax.checkpoint(function)
    return functools.wraps(function)(lambda *x: (saving if has_tracers(x) else function)(*x))


def put(array: Any, index: Any, values: Any) -> Any:
    """A copy of `array` with `array[index] = values`."""
    if not is_host(array, index, values):
        return jnp.asarray(array).at[index].set(values)
    array = array.copy()
    array[index] = values
    return array


def rows_at(array: Any, index: Any, fill: float | None = None) -> Any:
    """`array[index]`, with `fill` past the end, or else the last row."""
    if not is_host(array, index):
        mode = "clip" if fill is None else "fill"
        return jnp.asarray(array).at[index].get(mode=mode, fill_value=fill)
    found = array.take(index, 0, mode="clip")
    if fill is not None:
        found[index >= len(array)] = fill
    return found


def top_k(values: Any, count: int) -> Any:
    """The places of a vector's largest entries, best first."""
    if is_host(values):
        return np.argsort(-values, stable=True)[:count].astype(np.int32)
    return lax.top_k(values, count)[1]


def switch(index: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    """Only the chosen branch is traced, if the choice is known."""
    if is_host(index):
        return branches[int(index)]()
    return lax.switch(index.astype(np.int32), branches)


def loop(start: Any, stop: Any, step: Callable[..., Any], carry: Any) -> Any:
    """`fori_loop`, whose index is an array under `disable_jit` too."""
    if not is_host(stop, carry):
        return lax.fori_loop(start, stop, lambda index, last: step(jnp.asarray(index), last), carry)
    for index in np.arange(start, stop, dtype=np.int32):
        carry = step(index, carry)
    return carry


def while_loop(goes_on: Callable[..., Any], step: Callable[..., Any], carry: Any) -> Any:
    if not is_host(carry):
        return lax.while_loop(goes_on, step, carry)
    while goes_on(carry):
        carry = step(carry)
    return carry


def scan(step: Callable[..., Any], carry: Any, items: Any, reverse: bool = False) -> Any:
    if not is_host(carry, items):
        return lax.scan(step, carry, items, reverse=reverse)
    leaves, structure = jax.tree.flatten(items)
    found: list[Any] = [None] * len(leaves[0])
    for index in range(len(found))[:: -1 if reverse else 1]:
        carry, found[index] = step(carry, jax.tree.unflatten(structure, [x[index] for x in leaves]))
    return carry, jax.tree.map(lambda *parts: __getattr__("stack")(parts), *found)
