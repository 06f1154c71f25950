"""`ais` and `estimate_log_partition` under JAX's transformations, modes and meshes.

An estimate takes seconds to compile, so most of these only trace it, where the faults would show.
"""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jrbm
from tests import oracle
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
PARAMS = oracle.random_model(8, 4)
RNG = np.random.default_rng(0)
DATA = {
    "data": RNG.random((16, 8)) < 0.5,
    "sample_weight": np.arange(16),
    "observed": RNG.random((16, 8)) < 0.9,
}


def estimate(key, params, data):
    return jrbm.estimate_log_partition(key, params, num_sweeps=2000, **data).log_weights


def ais(key, params, betas=(0, 0.3, 0.6, 1), base_logits=None):
    return jrbm.ais(key, params, num_chains=4, betas=betas, base_logits=base_logits).log_weights


@pytest.fixture
def mesh(cpu_devices):
    return jax.make_mesh((4,), ("devices",))


def shard(tree, mesh):
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec("devices")))


def test_sharded_keys_under_jit_draw_as_each_does_alone(mesh):
    def run(key):
        return estimate(key, PARAMS, DATA), ais(key, PARAMS)

    keys = jax.random.split(KEY, 4)
    results = jax.jit(jax.vmap(run))(shard(keys, mesh))
    for batch, alone in zip(results, run(keys[1]), strict=True):
        assert batch.sharding.spec[0] == "devices"
        assert_close(np.asarray(batch)[1], alone, atol=1e-4)


def test_sharded_keys_without_jit(mesh):
    keys = jax.random.split(KEY, 4)
    batch = jax.vmap(lambda key: ais(key, PARAMS))(shard(keys, mesh))
    assert_close(np.asarray(batch)[1], ais(keys[1], PARAMS))


def test_sharded_data(mesh):
    sharded = shard(DATA, mesh)
    assert_close(estimate(KEY, PARAMS, sharded), estimate(KEY, PARAMS, DATA), atol=1e-4)
    jax.jit(estimate).lower(KEY, PARAMS, sharded)


def test_ais_takes_sharded_arguments(mesh):
    arguments = (PARAMS, np.linspace(0, 1, 4), np.linspace(-1, 1, 8))
    expected = ais(KEY, *arguments)
    assert_close(ais(KEY, *shard(arguments, mesh)), expected)
    assert_close(jax.jit(ais)(KEY, *shard(arguments, mesh)), expected)


def test_strict_promotion_with_traced_booleans_and_integers():
    with jax.numpy_dtype_promotion("strict"):
        jax.eval_shape(estimate, KEY, PARAMS, DATA)
        jax.eval_shape(ais, KEY, PARAMS, np.array([0, 1]), np.zeros(8, int))


def test_traced_arguments_with_jit_disabled():
    keys = jax.random.split(KEY, 2)
    with jax.disable_jit():
        batch = jax.vmap(lambda key: ais(key, PARAMS))(keys)
    assert_close(batch[1], ais(keys[1], PARAMS))


def test_a_result_does_not_change_with_its_input():
    """A call under `vmap` may return before its loop ends, while the loop reads NumPy's memory."""
    params = oracle.random_model(64, 64, 0.3)
    betas = np.linspace(0, 1, 2000, dtype=np.float32)
    # JAX shares only memory that is aligned to 64 bytes.
    spare = np.empty(64 * 64 + 16, np.float32)
    start = -spare.ctypes.data % 64 // 4
    weights = spare[start : start + 64 * 64].reshape(64, 64)
    weights[:] = params.weights

    def run(params):
        return jax.vmap(lambda key: ais(key, params, betas))(jax.random.split(KEY, 2))

    expected = np.asarray(run(params))
    result = run(params.replace(weights=weights))
    weights[:] = 0
    betas[:] = 0
    np.testing.assert_array_equal(result, expected)
