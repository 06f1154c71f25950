"""Settings under which programs compile quickly, and run slowly."""

import functools
import threading

import jax
from jax._src import compiler
from jax._src.interpreters import mlir

USUAL_OPTIONS = compiler.get_compile_options
USUAL_CONTEXT = mlir.make_ir_context
# The older code generator takes half the time. Later releases refuse its name.
QUICK_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# A worker has one core, so it gains nothing if XLA cuts a program or its loops in parts.
ON_ONE_CORE = {
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def set_effort(effort):
    """Sets how this process compiles from now on: "quick", "light", or "usual" as for users.

    JAX has no setting for this that can change between tests, or outranks a program's own options.
    """
    options = {"quick": _quick_options, "light": _light_options, "usual": USUAL_OPTIONS}
    compiler.get_compile_options = options[effort]
    mlir.make_ir_context = _one_context_per_thread()
    mlir.source_info_to_location = _location_without_lines


def first_line(effort):
    """Returns code that does the same in another process, which starts in the repository's root."""
    return f"import tests.compiling; tests.compiling.set_effort({effort!r})\n"


def _quick_options(*args, env_options_overrides=None, **options):
    overrides = dict(env_options_overrides or {}) | _options_at(level=0)
    overrides["xla_llvm_disable_expensive_passes"] = True
    return USUAL_OPTIONS(*args, env_options_overrides=overrides, **options)


def _light_options(*args, env_options_overrides=None, **options):
    """The library's own programs have options that suit their length, and keep them."""
    overrides = dict(env_options_overrides or _options_at(level=1)) | ON_ONE_CORE
    return USUAL_OPTIONS(*args, env_options_overrides=overrides, **options)


def _options_at(level):
    return QUICK_GENERATOR | ON_ONE_CORE | {"xla_backend_optimization_level": level}


def _one_context_per_thread():
    """Older releases make an MLIR context for each program, which takes longer than a small one."""
    context_of = functools.cache(lambda thread: USUAL_CONTEXT())
    return lambda: context_of(threading.get_ident())


def _location_without_lines(_module, _primitive, scopes, _traceback):
    """Names an operation by its scopes alone. JAX would also search the stack for its line."""
    return mlir.ir.Location.name(str(scopes))
