"""Training under JAX's debugging modes and on its default mesh, with traced input."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jrbm
from tests import oracle
from tests.train.shared import KEY

pytestmark = pytest.mark.slow
START = oracle.random_model(4, 3, 0.1)
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.random((16, 4)) < 0.4
OBSERVED = RANDOM.random((16, 4)) < 0.8
WEIGHTS = np.arange(16, dtype=np.int32)
SMALL = {"num_steps": 2, "batch_size": 4, "num_chains": 4, "gibbs_steps": 1}


def train(rows, observed, weights):
    """A run that takes every kind of array with a row for each state."""
    return jrbm.fit(
        KEY,
        START,
        rows,
        observed=observed,
        sample_weight=weights,
        validation=rows,
        validation_observed=observed,
        patience=2,
        **SMALL,
    )


def assert_same_run(result, expected):
    fields = jax.device_get([(run.params, run.best_params) for run in (result, expected)])
    chex.assert_trees_all_close(*fields, atol=1e-5)
    oracle.assert_close(result.history.validation, expected.history.validation)
    assert np.isfinite(result.history.validation).all()


@pytest.fixture(scope="module")
def expected():
    return train(ROWS, OBSERVED, WEIGHTS)


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "plain"])
@pytest.mark.parametrize("is_set", [False, True], ids=["passed", "set"])
@pytest.mark.usefixtures("cpu_devices")
def test_rows_on_the_default_mesh(transform, is_set, expected):
    mesh = jax.make_mesh((2,), ("rows",))
    arrays = jax.device_put((ROWS, OBSERVED, WEIGHTS), NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        result = transform(train)(*arrays)
    assert_same_run(result, expected)


@pytest.mark.usefixtures("cpu_devices")
def test_a_jit_may_close_over_rows_on_the_default_mesh(expected):
    sharding = NamedSharding(jax.make_mesh((2,), ("rows",)), P("rows"))
    arrays = jax.device_put((ROWS, OBSERVED, WEIGHTS), sharding)
    assert_same_run(jax.jit(lambda: train(*arrays))(), expected)


@pytest.mark.usefixtures("cpu_devices")
def test_the_gradient_of_the_loss_on_the_default_mesh():
    @jax.jit
    def gradient(rows, weights):
        return jax.grad(jrbm.contrastive_loss)(START, rows, ~rows, sample_weight=weights)

    sharding = NamedSharding(jax.make_mesh((2,), ("rows",)), P("rows"))
    sharded = jax.device_get(gradient(*jax.device_put((ROWS, WEIGHTS), sharding)))
    chex.assert_trees_all_close(sharded, gradient(ROWS, WEIGHTS), atol=1e-6)


def test_strict_promotion_with_traced_booleans_and_integers(expected):
    def loss(rows, weights):
        return jax.value_and_grad(jrbm.contrastive_loss)(START, rows, ~rows, sample_weight=weights)

    with jax.numpy_dtype_promotion("strict"):
        result = jax.jit(train)(ROWS, OBSERVED, WEIGHTS)
        value, _ = jax.jit(loss)(ROWS, WEIGHTS)
    assert_same_run(result, expected)
    log_p = oracle.log_p(START)
    gap = log_p @ (oracle.frequencies(~ROWS) - oracle.frequencies(ROWS.repeat(WEIGHTS, axis=0)))
    oracle.assert_close(value, gap)


@pytest.mark.parametrize("method", [None, "pcd", "cd", "tempered", "exact"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usefixtures("x64")
def test_every_method_traces_under_strict_promotion(method, dtype):
    params = oracle.random_model(4, 3, dtype=dtype)

    def run(rows, weights):
        options = {"sample_weight": weights, "validation": rows, "patience": 2, "method": method}
        return jrbm.fit(KEY, params, rows, num_steps=200, **options).params

    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(run, ROWS, WEIGHTS).weights.dtype == dtype


@pytest.mark.usefixtures("x64")
def test_estimated_validation_traces_under_strict_promotion():
    def run(rows, observed):
        options = {"validation": rows, "validation_observed": observed, "max_units": 0}
        return jrbm.fit(KEY, START, rows, num_steps=100_000, patience=2, **options).history

    with jax.numpy_dtype_promotion("strict"):
        history = jax.eval_shape(run, ROWS, OBSERVED)
    assert 1 < history.validation.size == history.validation_steps.size < history.step.size
    assert history.validation.dtype == history.validation_stderr.dtype == np.float32


@pytest.mark.parametrize("mode", [jax.debug_infs, jax.debug_nans])
def test_validation_gives_no_infinity_or_nan(mode, expected):
    with mode(True):
        assert_same_run(train(ROWS, OBSERVED, WEIGHTS), expected)


def test_vmap_over_rates_leaks_no_tracer():
    def run(rate):
        return jrbm.fit(KEY, START, ROWS, optimizer=optax.sgd(rate), method="cd", **SMALL).params

    with jax.checking_leaks():
        batch = jax.vmap(run)(jnp.array([0.0, 0.1]))
    np.testing.assert_array_equal(batch.weights[0], START.weights)
    assert (batch.weights[1] != START.weights).all()


def test_vmap_over_keys_leaks_no_tracer_and_works_with_jit_disabled():
    run = jax.vmap(lambda key: jrbm.fit(key, START, ROWS, method="cd", **SMALL).params)
    keys = jax.random.split(KEY, 2)
    with jax.checking_leaks():
        compiled = run(keys)
    with jax.disable_jit():
        chex.assert_trees_all_close(run(keys), compiled, atol=1e-5)
