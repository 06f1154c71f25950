"""What every public function promises, whatever it computes."""

from functools import partial

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jrbm
from benchmarks.growth import count_compilations
from jrbm.exact.enumeration import loop
from jrbm.exact.enumeration.kernels.choice import make_plan
from jrbm.runtime import compiling, machine
from tests import oracle
from tests.joint import Joint
from tests.oracle import M, assert_close

KEY = jax.random.key(0)
PARAMS = oracle.random_model(6, 4)


def aligned(values):
    """A copy whose memory JAX would read in place."""
    spare = np.empty(values.nbytes + 64, np.uint8)
    start = -spare.ctypes.data % 64
    buffer = spare[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    buffer[:] = values
    return buffer


def test_the_faulty_jaxlib_is_refused_unless_its_fusion_is_off(monkeypatch, cpu_devices):
    monkeypatch.setattr(jaxlib, "__version__", "0.10.2")
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_experimental_ynn_fusion_type=reduce")
    with pytest.raises(RuntimeError, match=r"jaxlib!=0\.10\.2.*XLA_FLAGS=\S+ynn_fusion_type= "):
        jax.jit(lambda params: jrbm.log_partition(params))(M)
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_experimental_ynn_fusion_type=")
    assert_close(jrbm.log_partition(M), oracle.M_LOG_Z)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "memoryview", "vmap", "vmap of a mapped file"])
def test_a_buffer_may_be_refilled_as_soon_as_a_call_returns(form, tmp_path):
    params = oracle.random_model(300, 14, 0.1)
    batches = np.float32(np.random.default_rng(0).integers(2, size=(8, 4096, 300)))
    buffer = aligned(batches[0])
    if "file" in form:
        buffer = np.memmap(tmp_path / "rows", np.float32, "w+", shape=buffer.shape)

    def score(log_z):
        if form == "memoryview":
            # With a NumPy model the call would wait for its result in any case.
            return -jrbm.free_energy(jax.device_put(params), memoryview(buffer))
        return jrbm.log_marginal(params, buffer, log_z=log_z)

    results = []
    for batch in batches:
        buffer[:] = batch
        results.append(jax.vmap(score)(jnp.zeros(1)) if "vmap" in form else score(0.0))
    weights, visible_bias, hidden_bias = oracle.arrays(params)
    expected = batches @ visible_bias + np.logaddexp(0, hidden_bias + batches @ weights).sum(-1)
    assert_close(np.reshape(results, expected.shape), expected, 1e-4)


@pytest.mark.slow
def test_a_model_may_be_refilled_when_only_a_list_holds_tracers():
    models = [oracle.random_model(3, 2000, 0.1, seed=seed) for seed in range(8)]
    params = jax.tree.map(aligned, models[0])
    states = oracle.states(3)
    rows = jnp.tile(np.float32(states), (256, 1))

    results = []
    for model in models:
        params.weights[:] = model.weights
        results.append(jax.vmap(lambda row: jrbm.free_energy(params, list(row)))(rows))
    for model, result in zip(models, results, strict=True):
        inputs = params.hidden_bias + states @ model.weights
        expected = states @ params.visible_bias + np.logaddexp(0, inputs).sum(-1)
        assert_close(-result[-8:], expected, rtol=2e-6)


def test_a_returned_model_shares_no_memory_with_its_input():
    params = jax.tree.map(aligned, oracle.random_model(64, 32))
    swapped = jrbm.transpose(params)
    expected = jax.tree.map(np.array, swapped)
    for leaf in jax.tree.leaves(params):
        leaf[:] = 0
    oracle.assert_fields_close(swapped, oracle.arrays(expected), 0)


def test_functions_that_differ_only_in_their_arrays_share_a_program():
    means = oracle.moments(PARAMS)[1]
    counts = []
    for w in np.random.default_rng(0).normal(size=(3, 6)).astype(np.float32):
        mean = partial(jrbm.expectation, lambda v, w=w: v @ w + 0.125, PARAMS)
        counts.append(count_compilations(mean))
        assert_close(mean(), means @ w + 0.125)
    assert counts == [1, 0, 0]


@pytest.mark.slow
def test_no_function_gets_the_program_of_another(cpu_devices):
    def through_python(factor):
        def scale(v):
            return np.float32(factor * np.asarray(v))

        return lambda v: jax.pure_callback(scale, v[0], v[0], vmap_method="expand_dims")

    def through_jit(factor):
        # Large enough for JAX to leave it out of the program's text.
        weights = np.linspace(0, 2 * factor, 5001, dtype=np.float32)
        return jax.jit(lambda v: (v[0] * weights).mean())

    mean = oracle.moments(PARAMS)[1][0]
    for make in (through_python, through_jit):
        for factor in (2, 3):
            assert_close(jrbm.expectation(make(factor), PARAMS), factor * mean)


@pytest.mark.slow
def test_a_gradient_in_what_a_function_closes_over_leaks_no_tracer():
    with jax.checking_leaks():
        gradient = jax.grad(lambda w: jrbm.expectation(lambda v: v @ w, PARAMS))(jnp.ones(6))
    assert_close(gradient, oracle.moments(PARAMS)[1])


@pytest.mark.parametrize("kind", ["threefry2x32", "rbg", "philox2x32"])
def test_any_kind_of_key(kind):
    if kind == "philox2x32" and jax.__version_info__ < (0, 11):
        pytest.skip("this JAX has no such key")
    draws = [jrbm.sample(jax.random.key(seed, impl=kind), M, 20_000) for seed in (0, 1)]
    assert not np.array_equal(*draws)
    assert oracle.chi_square_p(draws[0], np.exp(oracle.log_p(M))) > 1e-3
    with pytest.raises(ValueError, match="one random key"):
        jrbm.sample(jax.random.split(jax.random.key(0, impl=kind)), M, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "mask"),
    [(["b"] * 64, None), (["b"] * 64, "closed over"), (["b", 3, "g"] * 12, "traced")],
)
def test_jit_changes_no_draw(kinds, mask):
    params = Joint(kinds, ["b"] * 12, 0.3).params
    v = np.ones(len(kinds))
    observed = np.arange(len(kinds)) > 4

    def draw(params, traced_mask):
        if mask is None:
            return jrbm.sample(KEY, params, 300)
        known = traced_mask if mask == "traced" else observed
        return jrbm.sample(KEY, params, 300, v=v, observed=known)

    differences = abs(
        np.asarray(draw(params, observed)) - np.asarray(jax.jit(draw)(params, observed))
    )
    assert (differences.max(1) < 1e-4).mean() > 0.98


@pytest.mark.slow
@pytest.mark.parametrize("is_set", [False, True], ids=["free", "set"])
def test_vmap_over_keys_and_models_on_the_default_mesh(is_set, cpu_devices):
    mesh = jax.make_mesh((2,), ("batch",), devices=jax.devices("cpu")[:2])
    keys = jax.random.split(KEY, 4)
    models = [oracle.random_model(6, 4, seed=seed) for seed in range(4)]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    sharded = jax.device_put((keys, batch), NamedSharding(mesh, P("batch")))
    observed = np.arange(6) > 1

    def answers(key, params):
        filled = jrbm.impute(params, np.ones((2, 6)), observed)
        return jrbm.sample(key, params, 5), filled, jrbm.most_probable(params).log_p

    expected = [answers(key, model) for key, model in zip(keys, models, strict=True)]
    with jax.set_mesh(mesh if is_set else None):
        found = jax.jit(jax.vmap(answers))(*sharded)
    for actual, wanted in zip(found, zip(*expected, strict=True), strict=True):
        assert len(actual.addressable_shards[0].data) == 2
        assert_close(actual, np.stack(wanted))


@pytest.mark.slow
def test_strict_promotion_with_traced_flags():
    v = np.array([[1, 0, 1, 1, 0, 0]] * 2, bool)
    observed = np.arange(12).reshape(2, 6) % 4 > 0
    log_p, means = zip(*map(partial(oracle.given, PARAMS), v, observed), strict=True)

    def answers(params, v, observed):
        return jrbm.log_marginal(params, v, observed=observed), jrbm.impute(params, v, observed)

    with jax.numpy_dtype_promotion("strict"):
        found = jax.jit(answers)(PARAMS, v, observed)
    assert_close(found[0], log_p)
    assert_close(found[1], means)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        jrbm.free_energy,
        jrbm.log_marginal,
        jrbm.hidden_mean,
        partial(jrbm.impute, observed=np.arange(6) > 1),
        partial(jrbm.log_marginal, given=np.arange(6) > 1),
    ],
    ids=["free_energy", "log_marginal", "hidden_mean", "impute", "given"],
)
def test_export_with_a_symbolic_batch_size(function):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 6"), np.float32)
    exported = jax.export.export(jax.jit(lambda v: function(PARAMS, v)))(rows)
    v = np.float32(oracle.states(6)[::13])
    assert_close(exported.call(v), function(PARAMS, v))


@pytest.mark.slow
@pytest.mark.parametrize("state_bits", [14, 10], ids=["one tile", "a loop"])
def test_a_gradient_without_jit_runs_where_its_arguments_are(state_bits, cpu_devices, monkeypatch):
    monkeypatch.setenv("JRBM_TILES", f"state_bits={state_bits}")
    device = jax.devices("cpu")[3]
    used = set()
    run_program = compiling._apply_compiled

    def note_devices(*args):
        results = run_program(*args)
        used.update(*(x.devices() for x in jax.tree.leaves(results)))
        return results

    monkeypatch.setattr(compiling, "_apply_compiled", note_devices)
    gradient = jax.grad(jrbm.log_partition)(jax.device_put(oracle.random_model(131, 14), device))
    assert used == gradient.weights.devices() == {device}


@pytest.mark.slow
def test_a_cpu_with_wide_vectors_gets_longer_lanes(monkeypatch, cpu_devices):
    lanes = []
    monkeypatch.setattr(machine, "has_avx512", lambda: True)
    monkeypatch.setattr(
        loop, "make_plan", lambda *args: lanes.append(args[2].lanes) or make_plan(*args)
    )
    params = oracle.random_model(131, 14, 0.5)
    assert_close(jrbm.log_partition(params), oracle.summed(params)[0], rtol=2e-6)
    assert lanes == [16]
