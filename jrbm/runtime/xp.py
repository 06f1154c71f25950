"""Array functions that run in NumPy, unless an argument is a JAX array.

`xp.exp(x)` is `numpy.exp(x)` or `jax.numpy.exp(x)`, and likewise for every name that the two share.
Code that is written with these compiles nothing when its arrays are on the host, that is, in NumPy,
and the same code can be traced by JAX. A function that takes no array, such as `xp.arange`, gives a
NumPy array, so pass it a dtype.

The functions below stand in for the parts of JAX that NumPy lacks.
"""

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer

Tree = TypeVar("Tree")
Result = TypeVar("Result")

# These releases drop the custom rules inside a `scan` when they first differentiate it.
_SCAN_DROPS_RULES = jax.__version_info__ < (0, 11)
# A TPU's forms of these may be off by thousands of roundings, unless it is asked for its best.
_ROUGH_BY_DEFAULT = ("exp", "expm1", "log", "log1p")


def _holds_jax_array(values: Sequence[object]) -> bool:
    for value in values:
        # This runs for every operation in NumPy, and the other two tests are much slower.
        if isinstance(value, np.ndarray):
            continue
        if isinstance(value, jax.Array):
            return True
        if isinstance(value, list | tuple) and _holds_jax_array(value):
            return True
    return False


def __getattr__(name: str) -> Callable[..., Any]:
    function = _dispatcher(name)
    # Python takes as long to get here as NumPy takes over a small array, so the name is kept.
    if not hasattr(builtins, name):
        globals()[name] = function
    return function


@functools.cache
def _dispatcher(name: str) -> Callable[..., Any]:
    in_numpy = getattr(np, name)
    in_jax = getattr(jnp, name)
    if name in _ROUGH_BY_DEFAULT:
        in_jax = functools.partial(_at_highest_accuracy, getattr(lax, name))

    def dispatch(*args: Any, **options: Any) -> Any:
        function = in_jax if _holds_jax_array(args) else in_numpy
        return function(*args, **options)

    return dispatch


def _at_highest_accuracy(function: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(float)
    return function(x, accuracy=lax.AccuracyMode.HIGHEST)


def is_host(*trees: object) -> bool:
    """Whether no leaf of the pytrees is a JAX array, so that `xp` would run in NumPy."""
    return not _holds_jax_array(jax.tree.leaves(trees))


def has_tracers(*trees: object) -> bool:
    """Whether `jit`, `grad` or `vmap` is tracing any leaf of the pytrees."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def is_staging() -> bool:
    """Whether JAX is recording a program, as inside `jit` or `scan`, where it traces constants."""
    return has_tracers(lax.stop_gradient(np.float32(0)))


def stop_gradient(tree: Tree) -> Tree:
    """`lax.stop_gradient`, which leaves concrete arrays where they are."""
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if has_tracers(leaf) else leaf, tree)


class custom_jvp(Generic[Result]):
    """`jax.custom_jvp`, which leaves its arguments in NumPy if none of them is traced."""

    def __init__(
        self, function: Callable[..., Result], nondiff_argnums: tuple[int, ...] = ()
    ) -> None:
        self._function = function
        self._with_rule = jax.custom_jvp(function, nondiff_argnums)
        self.defjvp = self._with_rule.defjvp
        functools.update_wrapper(self, function)

    def defjvps(self, rule: Callable[[Any, Result, Any], Any]) -> None:
        """For a function of one argument, sets `rule(change, result, argument)` as in JAX."""

        def jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Result, Any]:
            result = self(*primals)
            return result, rule(*tangents, result, *primals)

        self.defjvp(jvp)

    def __call__(self, *args: Any) -> Result:
        if not has_tracers(args):
            return self._function(*args)
        if _SCAN_DROPS_RULES and is_staging():
            # A checkpoint keeps the rule. This one saves everything, so nothing is computed twice.
            save_all = jax.checkpoint_policies.everything_saveable
            call = functools.partial(self._with_rule, *args)
            return jax.checkpoint(call, prevent_cse=False, policy=save_all)()
        return self._with_rule(*args)


def checkpoint(function: Callable[..., Result]) -> Callable[..., Result]:
    """`jax.checkpoint`, which leaves its arguments in NumPy if none of them is traced."""
    checkpointed = jax.checkpoint(function)

    @functools.wraps(function)
    def call(*args: Any) -> Result:
        if has_tracers(args):
            return checkpointed(*args)
        return function(*args)

    return call


def vmap(function: Callable[..., Result], in_axes: tuple[int | None, ...]) -> Callable[..., Result]:
    """`jax.vmap`. NumPy has none, so there `function` gets the whole batch, and must broadcast."""

    def call(*args: Any) -> Result:
        if is_host(args):
            return function(*args)
        return jax.vmap(function, in_axes)(*args)

    return call


def put(array: Any, index: Any, values: Any) -> Any:
    """Returns a copy of `array` in which `array[index] = values`."""
    if not is_host(array, index, values):
        return jnp.asarray(array).at[index].set(values)
    array = array.copy()
    array[index] = values
    return array


def rows_at(array: Any, index: Any, fill: float | None = None) -> Any:
    """Returns `array[index]`. An index past the end gives `fill`, or with none the last row."""
    if not is_host(array, index):
        mode = "clip" if fill is None else "fill"
        return jnp.asarray(array).at[index].get(mode=mode, fill_value=fill)
    rows = array.take(index, 0, mode="clip")
    if fill is not None:
        rows[index >= len(array)] = fill
    return rows


def top_k(values: Any, count: int) -> Any:
    """Returns the indices of a vector's `count` largest entries, largest first."""
    if is_host(values):
        return np.argsort(-values, stable=True)[:count].astype(np.int32)
    return lax.top_k(values, count)[1]


def switch(index: Any, branches: Sequence[Callable[[], Result]]) -> Result:
    """`lax.switch`. If `index` is on the host, only the chosen branch is traced."""
    if is_host(index):
        return branches[int(index)]()
    return lax.switch(index.astype(np.int32), branches)


def loop(start: Any, stop: Any, step: Callable[[Any, Tree], Tree], carry: Tree) -> Tree:
    """`lax.fori_loop`. The index that `step` gets is an array, under `disable_jit` too."""
    if not is_host(stop, carry):
        return lax.fori_loop(start, stop, lambda index, last: step(jnp.asarray(index), last), carry)
    for index in np.arange(start, stop, dtype=np.int32):
        carry = step(index, carry)
    return carry


def while_loop(condition: Callable[[Tree], Any], step: Callable[[Tree], Tree], carry: Tree) -> Tree:
    """`lax.while_loop`, as a Python loop if `carry` is on the host."""
    if not is_host(carry):
        return lax.while_loop(condition, step, carry)
    while condition(carry):
        carry = step(carry)
    return carry


def scan(
    step: Callable[[Tree, Any], tuple[Tree, Any]], carry: Tree, items: Any, reverse: bool = False
) -> tuple[Tree, Any]:
    """`lax.scan`, as a Python loop if `carry` and `items` are on the host."""
    if not is_host(carry, items):
        return lax.scan(step, carry, items, reverse=reverse)
    leaves, structure = jax.tree.flatten(items)
    length = len(leaves[0])
    outputs = [None] * length
    for index in reversed(range(length)) if reverse else range(length):
        item = jax.tree.unflatten(structure, [leaf[index] for leaf in leaves])
        carry, outputs[index] = step(carry, item)
    stack = _dispatcher("stack")
    return carry, jax.tree.map(lambda *parts: stack(parts), *outputs)
