import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference():
    if "JRBM_REFERENCE_DIR" not in os.environ:
        pytest.skip("JRBM_REFERENCE_DIR does not name the folder of reference models")
    return Path(os.environ["JRBM_REFERENCE_DIR"]).resolve()


@pytest.fixture
def quick_compile():
    """Skips LLVM's optimiser, for tests of tiny models whose time goes on compiling."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
