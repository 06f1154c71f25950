"""Where a function runs: in NumPy if it is little work, or else as a compiled program."""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast, overload

import jax
import jaxlib.version
import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import has_jax_values, to_host
from jrbm.runtime.machine import default_device, has_avx512

Function = TypeVar("Function", bound=Callable[..., Any])
Tree = TypeVar("Tree")

# JAX would keep thousands of programs for each function. Each holds memory mappings, of which a
# process may have only about 65,000.
_PROGRAMS_KEPT = 48
# Work is counted in terms, each of which costs NumPy about one exponential. This many take it about
# 10 ms, where the smallest program takes 100 ms to compile.
_MOST_TERMS_ON_HOST = 2**21
# What the Python around one step of a loop costs, in terms.
_TERMS_PER_STEP = 2**15
# A program takes an array smaller than this more quickly from the host than from the device.
_LEAST_SIZE_TO_PLACE = 2**12


def is_traced(*trees: object) -> bool:
    """Whether JAX would trace work on `trees`, as it does inside `jit` even for constants."""
    return xp.has_tracers(trees) or xp.is_staging()


def suits_host(terms: float, steps: int = 1, leeway: float = 1) -> bool:
    """Whether some work is too little to repay a compilation.

    Args:
        terms: The work of one step, counted in exponentials.
        steps: The number of steps.
        leeway: A factor on the limit, for work that is a small part of a long call.
    """
    return steps * (terms + _TERMS_PER_STEP) <= leeway * _MOST_TERMS_ON_HOST


def _jit_with_few_programs(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, which keeps only the programs for the latest few shapes of argument."""

    @functools.lru_cache(maxsize=_PROGRAMS_KEPT)
    def jitted_for(*signature: Hashable) -> Callable[..., Any]:
        # JAX's caches hold a function weakly, so a program goes when its own copy does.
        copy = functools.wraps(function)(lambda *args: function(*args))
        return jax.jit(copy, **options)

    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        shapes = [getattr(leaf, "shape", ()) for leaf in leaves]
        return jitted_for(structure, *shapes)(*args)

    return call


def _cpu_options(level: int, is_heavy: bool) -> dict[str, int | bool]:
    """Returns XLA's options for a short compilation on a CPU. The arguments are those of `jit`."""
    options: dict[str, int | bool] = {"xla_backend_optimization_level": level}
    # By default a program is cut in 32 parts, each of which costs time of its own.
    options["xla_cpu_parallel_codegen_split_count"] = min(os.cpu_count() or 1, 32)
    # The older code generator takes half the time, and later releases refuse even its name. Its
    # draws, gathers and short products run half as fast, which shows only in a heavy program.
    if not is_heavy and jaxlib.version.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    if has_avx512():
        options["xla_cpu_prefer_vector_width"] = 512
    return options


def jit(function: Function, level: int = 1, is_heavy: bool = False, **options: Any) -> Function:
    """`jax.jit` for positional arguments, with few programs kept, and compiled sooner on a CPU.

    Args:
        function: What to compile.
        level: That of LLVM's optimiser. At 0 it compiles faster, but loops run much slower.
        is_heavy: Whether the program will run long enough to repay the slower code generator.
        options: Those of `jax.jit`.
    """
    usual = _jit_with_few_programs(function, **options)
    cpu_options = _cpu_options(level, is_heavy)
    quick = _jit_with_few_programs(function, compiler_options=cpu_options, **options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        # Only a whole program can have options of its own.
        if is_traced(args) or default_device().platform != "cpu":
            return usual(*args)
        return quick(*args)

    return cast(Function, call)


def _apply(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


_apply_compiled = jit(_apply)
_apply_compiled_heavy = jit(_apply, is_heavy=True)


def call_compiled(function: Callable[..., Any], *args: Any, is_heavy: bool = False) -> Any:
    """Calls a `Partial` as one program, which other arrays of the same shapes will reuse."""
    apply = _apply_compiled_heavy if is_heavy else _apply_compiled
    return apply(function, *args)


@overload
def host_or_jit(function: Function, **options: Any) -> Function: ...
@overload
def host_or_jit(**options: Any) -> Callable[[Function], Function]: ...
def host_or_jit(function: Any = None, **options: Any) -> Any:
    """Decorates a function that does little work, and is written with `xp`.

    It runs in NumPy if all its arguments are concrete, and otherwise as one program. The `options`
    are those of `jax.jit`.
    """
    if function is None:
        return functools.partial(host_or_jit, **options)
    compiled = _jit_with_few_programs(function, **options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if has_jax_values(args):
            if xp.has_tracers(args):
                return compiled(*args)
            args = to_host(args)
            if not xp.is_host(args):
                return compiled(*args)
        with np.errstate(all="ignore"):
            return function(*args)

    return call


def to_device(tree: Tree, device: jax.Device | None = None) -> Tree:
    """Returns `tree` with a JAX array in place of each NumPy one.

    They are copies. On a CPU, JAX would otherwise share memory that its owner may go on to change.
    """
    return _place(tree, device, least_size=0, copy=True)


def for_many_calls(tree: Tree) -> Tree:
    """Puts the large arrays of `tree` on the device, so that calls need not each move them."""
    return _place(tree, None, least_size=_LEAST_SIZE_TO_PLACE, copy=False)


def _place(tree: Tree, device: jax.Device | None, least_size: int, copy: bool) -> Tree:
    """Moves the NumPy leaves of at least that size to a device, in one call."""
    leaves, structure = jax.tree.flatten(tree)
    on_host = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.size >= least_size:
            on_host[index] = leaf.copy() if copy else leaf
    if not on_host:
        return tree
    placed = jax.device_put(on_host, device)
    return jax.tree.unflatten(structure, [placed.get(i, leaf) for i, leaf in enumerate(leaves)])
