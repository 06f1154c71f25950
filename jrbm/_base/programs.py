"""`jit` that forgets old programs.

JAX keeps thousands for each function, and each holds memory mappings, of which a process may have
only about 65,000.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

_PROGRAMS_KEPT = 48


def bounded_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    @functools.lru_cache(maxsize=_PROGRAMS_KEPT)
    def jitted(*_: Any) -> Callable[..., Any]:
        # JAX's caches hold a function weakly, so a program goes when its own copy does.
        return jax.jit(functools.wraps(function)(lambda *a, **k: function(*a, **k)), **options)

    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        return jitted(structure, *(getattr(x, "shape", ()) for x in leaves))(*args, **kwargs)

    return call
