"""Programs that take longer to compile than they will ever run."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jaxlib.version

from jrbm._base.blocks import is_traced
from jrbm._base.programs import bounded_jit


def settings_for(level: int) -> dict[str, Any]:
    """XLA's options for a CPU, at that level of LLVM's optimiser."""
    settings: dict[str, Any] = {"xla_backend_optimization_level": level}
    # The older code generator takes half the time. Later releases refuse even its name.
    if jaxlib.version.__version_info__ < (0, 11):
        settings["xla_cpu_use_fusion_emitters"] = False
    return settings


def _jit_with_effort(level: int, function: Callable[..., Any] | None = None, **options: Any) -> Any:
    if function is None:
        return functools.partial(_jit_with_effort, level, **options)
    usual = bounded_jit(function, **options)
    quick = bounded_jit(function, compiler_options=settings_for(level), **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only a whole program can have options.
        is_own = not is_traced(args, kwargs) and jax.default_backend() == "cpu"
        return (quick if is_own else usual)(*args, **kwargs)

    return call


# As `jax.jit`. On a CPU the first compiles five times as fast and runs three times as slowly: it
# is for bookkeeping around a long loop. The second compiles twice as fast, and loses little speed.
jit_once = functools.partial(_jit_with_effort, 0)
jit_light = functools.partial(_jit_with_effort, 1)
