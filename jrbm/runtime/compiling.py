"""Where a function runs: in NumPy, or as a program that is compiled with some effort."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jaxlib.version
import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import to_host
from jrbm.runtime.machine import default_device

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# JAX keeps thousands for each function. Each holds memory mappings, of which a process may have
# only about 65,000.
_PROGRAMS_KEPT = 48
# NumPy takes about 10 ms for so many exponentials, and the least program 100 ms to compile.
_MOST_TERMS_ON_HOST = 2**21
# What the Python around one step of a loop costs, in those terms.
_TERMS_PER_STEP = 2**15
_LEAST_SIZE_TO_PLACE = 2**12


def is_traced(*trees: Any) -> bool:
    """Whether a program on `trees` would be traced, as it is inside `jit` even for constants."""
    return xp.has_tracers(trees) or xp.has_tracers(jax.lax.stop_gradient(np.float32(0)))


def suits_host(terms: float, steps: int = 1, leeway: float = 1) -> bool:
    """Whether some steps, of so many terms each, are too little work to compile.

    A small part of a long call may have some times the usual `leeway`.
    """
    return steps * (terms + _TERMS_PER_STEP) <= leeway * _MOST_TERMS_ON_HOST


def _bounded_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    @functools.lru_cache(maxsize=_PROGRAMS_KEPT)
    def jitted(*_: Any) -> Callable[..., Any]:
        # JAX's caches hold a function weakly, so a program goes when its own copy does.
        return jax.jit(functools.wraps(function)(lambda *args: function(*args)), **options)

    def call(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        return jitted(structure, *(getattr(x, "shape", ()) for x in leaves))(*args)

    return call


def _settings(level: int, is_heavy: bool) -> dict[str, Any]:
    """XLA's options for a CPU, at that level of LLVM's optimiser."""
    settings: dict[str, Any] = {"xla_backend_optimization_level": level}
    # By default a program is cut in 32 parts, each of which costs time of its own.
    settings["xla_cpu_parallel_codegen_split_count"] = min(os.cpu_count() or 1, 32)
    # The older code generator takes half the time, and later releases refuse even its name. Its
    # draws, gathers and short products run half as fast, which shows only in a heavy program.
    if not is_heavy and jaxlib.version.__version_info__ < (0, 11):
        settings["xla_cpu_use_fusion_emitters"] = False
    return settings


def jit(
    function: Callable[..., Any], level: int = 1, is_heavy: bool = False, **options: Any
) -> Callable[..., Any]:
    """As `jax.jit`, with few programs kept, and compiled sooner on a CPU.

    At level 0 it compiles faster again, and its loops run several times as slowly.
    """
    usual = _bounded_jit(function, **options)
    quick = _bounded_jit(function, compiler_options=_settings(level, is_heavy), **options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        # Only a whole program can have options.
        is_whole = not is_traced(args) and default_device().platform == "cpu"
        return (quick if is_whole else usual)(*args)

    return call


def host_or_jit(function: Any = None, **options: Any) -> Any:
    """For a little work, written with `xp`: NumPy if all is concrete, and otherwise one program."""
    if function is None:
        return functools.partial(host_or_jit, **options)
    compiled = _bounded_jit(function, **options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if xp.has_tracers(args) or not xp.is_host(args := to_host(args)):
            return compiled(*args)
        with np.errstate(all="ignore"):
            return function(*args)

    return call


def public_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a public function. It runs where its arguments are committed, and returns JAX arrays."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        leaves = jax.tree.leaves((args, options), is_leaf=lambda x: isinstance(x, list))
        arrays = [x for x in leaves if isinstance(x, jax.Array) and not xp.has_tracers(x)]
        devices = set().union(*(x.devices() for x in arrays if x.committed))
        device = devices.pop() if len(devices) == 1 else None
        placed = contextlib.nullcontext() if device is None else jax.default_device(device)
        with placed, np.errstate(all="ignore"):
            return to_device(function(*args, **options), device)

    return call


def to_device(tree: Any, device: Any = None, least_size: int = 0) -> Any:
    """`tree`, with its host arrays of at least that size on a device."""
    leaves, structure = jax.tree.flatten(tree)
    chosen = {
        place: leaf
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, np.ndarray | np.generic) and leaf.size >= least_size
    }
    placed = jax.device_put(chosen, device) if chosen else chosen
    return jax.tree.unflatten(
        structure, [placed.get(place, leaf) for place, leaf in enumerate(leaves)]
    )


def for_many_calls(tree: Any) -> Any:
    """Large arrays go to the device once. A program takes small ones more quickly from the host."""
    return to_device(tree, least_size=_LEAST_SIZE_TO_PLACE)
