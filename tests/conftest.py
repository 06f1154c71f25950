import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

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
# Fixtures that outlive a test are made between tests, and so compile with this.
compiling.set_effort("quick")
# It is in the key of JAX's caches, or an `optimised` test could reuse another's quick program.
for_users = jax.make_user_context(False)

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
def compiler_effort(request):
    """Skips LLVM's optimiser. A test that `runs_long` gets a little, and an `optimised` one all."""
    effort = "quick"
    if request.node.get_closest_marker("runs_long"):
        effort = "light"
    if request.node.get_closest_marker("optimised"):
        effort = "usual"
    compiling.set_effort(effort)
    with for_users(effort == "usual"):
        yield
    compiling.set_effort("quick")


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
