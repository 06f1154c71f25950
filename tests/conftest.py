import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jax._src import compiler
from jax._src.lib import _jax

from jrbm._base import compiling
from tests.layers.oracle import KINDS, Truth

# Otherwise the first process to use a GPU reserves most of it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Most of the time goes on making programs, which is quicker with few threads and collections,
# and with no traceback kept for each operation.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000, 20, 100)
_jax.set_tracebacks_enabled(False)
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker[2:]) :: count] or cores)

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    if "JRBM_REFERENCE_DIR" not in os.environ:
        pytest.skip("JRBM_REFERENCE_DIR does not name the folder of reference models")
    return Path(os.environ["JRBM_REFERENCE_DIR"]).resolve()


@pytest.fixture(autouse=True)
def quick_compile(request, monkeypatch):
    """Skips LLVM's optimiser, or most of it in a test that `runs_long`, unless `optimised`."""
    usual, marked = compiler.get_compile_options, request.node.get_closest_marker
    chosen = {} if marked("optimised") else compiling.settings_for(1 if marked("runs_long") else 0)
    chosen |= {"xla_cpu_parallel_codegen_split_count": 1}

    def quick(*args, env_options_overrides=None, **options):
        overrides = (env_options_overrides or {}) | chosen
        return usual(*args, env_options_overrides=overrides, **options)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(compiler, "get_compile_options", quick)
    return chosen


@pytest.fixture
def quick_children(quick_compile, monkeypatch):
    """The same for the processes that a test starts."""
    flags = [f"--{name}={str(value).lower()}" for name, value in quick_compile.items()]
    monkeypatch.setenv("XLA_FLAGS", " ".join([os.environ.get("XLA_FLAGS", ""), *flags]).strip())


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
