import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jax._src import compiler
from jax._src.interpreters import mlir

from tests import compiling
from tests.joint import KINDS, Truth

# Otherwise the first process to use a GPU reserves most of it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Most of the time goes on making programs, which is quicker with few threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# JAX's caches grow to millions of objects, of which a collection would free hardly any.
gc.disable()
# Workers inherit these, by which glibc keeps freed memory and so need not fault it in again.
os.environ.setdefault("MALLOC_MMAP_MAX_", "0")
os.environ.setdefault("MALLOC_TOP_PAD_", str(2**26))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**30))
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker[2:]) :: count] or cores)
    # XLA has a thread for each device. Left to interrupt one another, they make loops much slower.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Pytest's stacks are deep, and JAX would write one into a program for each operation.
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_include_full_tracebacks_in_locations", False)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    if "JRBM_REFERENCE_DIR" not in os.environ:
        pytest.skip("JRBM_REFERENCE_DIR does not name the folder of reference models")
    return Path(os.environ["JRBM_REFERENCE_DIR"]).resolve()


@pytest.fixture(autouse=True)
def small_heap():
    """A test that asks for a collection then walks only its own objects."""
    gc.freeze()


@pytest.fixture(autouse=True)
def quick_compile(request, monkeypatch):
    """Skips LLVM's optimiser. A test that `runs_long` gets a little, and an `optimised` one all."""
    is_optimised = request.node.get_closest_marker("optimised") is not None
    runs_long = request.node.get_closest_marker("runs_long") is not None
    jax.config.update("jax_disable_most_optimizations", not (is_optimised or runs_long))
    monkeypatch.setattr(mlir, "make_ir_context", compiling.one_context_per_thread())
    if not is_optimised:
        with_options = compiling.with_light_options if runs_long else compiling.with_quick_options
        monkeypatch.setattr(compiler, "get_compile_options", with_options)


@pytest.fixture
def quick_children(request, monkeypatch):
    """The same for the processes that a test starts, but for the library's own programs."""
    options = compiling.options_at(level=0)
    if request.node.get_closest_marker("runs_long"):
        # The older generator would reach the library's heavy programs too, and slow them down.
        options = {"xla_backend_optimization_level": 1}
    flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
    monkeypatch.setenv("XLA_FLAGS", " ".join(flags), prepend=" ")


@pytest.fixture
def cpu_devices():
    if jax.default_backend() != "cpu":
        pytest.skip("it needs several CPU devices, and the default device is another kind")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=KINDS)
def truth(request):
    """A small model with each new kind of layer."""
    return Truth(KINDS[request.param], 3, 0.7)
