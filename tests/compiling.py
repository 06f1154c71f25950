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


def with_light_options(*args, env_options_overrides=None, **options):
    """The library's own programs have options that suit their length, and keep them."""
    overrides = env_options_overrides or options_at(level=1)
    return USUAL_OPTIONS(*args, env_options_overrides=overrides, **options)


def with_quick_options(*args, env_options_overrides=None, **options):
    """JAX has no setting for these that one test could change, or that outranks a program's own."""
    overrides = dict(env_options_overrides or {}) | options_at(level=0)
    return USUAL_OPTIONS(*args, env_options_overrides=overrides, **options)


def one_context_per_thread():
    """Older releases make an MLIR context for each program, which takes longer than a small one."""
    context_of = functools.cache(lambda thread: USUAL_CONTEXT())
    return lambda: context_of(threading.get_ident())


def options_at(level):
    # By default XLA cuts a program in many parts, each of which costs time of its own.
    in_one_part = {"xla_cpu_parallel_codegen_split_count": 1}
    return QUICK_GENERATOR | in_one_part | {"xla_backend_optimization_level": level}
