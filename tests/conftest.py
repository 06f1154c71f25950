import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jax._src import compiler
from jax.experimental.compilation_cache import compilation_cache

from tests.joint import KINDS, Truth

# Otherwise the first process to use a GPU reserves most of it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Most of the time goes on making programs, which is quicker with few threads and collections.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000, 20, 100)
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker[2:]) :: count] or cores)

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Pytest's stacks are deep, and JAX would write one into a program for each operation.
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_include_full_tracebacks_in_locations", False)

USUAL_OPTIONS = compiler.get_compile_options
# The older code generator takes half the time. Later releases refuse its name.
QUICK_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    if "JRBM_REFERENCE_DIR" not in os.environ:
        pytest.skip("JRBM_REFERENCE_DIR does not name the folder of reference models")
    return Path(os.environ["JRBM_REFERENCE_DIR"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def programs_on_disk(tmp_path_factory):
    """Many tests trace the same program anew. With JAX's cache, one run compiles each once."""
    folder = tmp_path_factory.getbasetemp()
    if worker:
        folder = folder.parent
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.03)
    compilation_cache.set_cache_dir(str(folder / "programs"))
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def quick_compile(request, monkeypatch):
    """Skips LLVM's optimiser. A test that `runs_long` gets a little, and an `optimised` one all."""
    is_optimised = request.node.get_closest_marker("optimised") is not None
    runs_long = request.node.get_closest_marker("runs_long") is not None
    jax.config.update("jax_disable_most_optimizations", not (is_optimised or runs_long))
    if not is_optimised:
        with_options = with_light_options if runs_long else with_quick_options
        monkeypatch.setattr(compiler, "get_compile_options", with_options)


def with_light_options(*args, env_options_overrides=None, **options):
    """The library's own programs have options that suit their length, and keep them."""
    overrides = env_options_overrides or QUICK_GENERATOR | optimiser_at(level=1)
    return USUAL_OPTIONS(*args, env_options_overrides=overrides, **options)


def with_quick_options(*args, env_options_overrides=None, **options):
    """JAX has no setting for these that one test could change, or that outranks a program's own."""
    overrides = QUICK_GENERATOR | dict(env_options_overrides or {}) | optimiser_at(level=0)
    return USUAL_OPTIONS(*args, env_options_overrides=overrides, **options)


def optimiser_at(level):
    # By default XLA cuts a program in many parts, each of which costs time of its own.
    return {"xla_backend_optimization_level": level, "xla_cpu_parallel_codegen_split_count": 1}


@pytest.fixture
def small_heap():
    """`checking_leaks` collects garbage after each trace, which is slow among many old objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def quick_children(monkeypatch):
    """The same for the processes that a test starts."""
    is_quick = jax.config.read("jax_disable_most_optimizations")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))
    if is_quick and jax.__version_info__ < (0, 11):
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false", prepend=" ")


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
