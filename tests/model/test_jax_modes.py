"""Sharded rows and keys, strict promotion, and symbolic batch sizes change no result."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jrbm
from tests.joint import Joint
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
# Between them, each kind of unit stands on each side that it can.
MODELS = {
    "binary": Joint("bbb", "bb"),
    "correlated": Joint(["g", "g", 3, "b", 2], ["b", 3], sheared=True),
    "rectified": Joint([3, 3], ["r", "d", "g"]),
}


@functools.cache
def table(name):
    """Returns a model, and eight rows for it with a mask and a weight for each."""
    params = MODELS[name].params
    shape = 8, params.layer.num_columns
    rows = np.asarray(jrbm.gibbs(KEY, params, np.zeros(shape), num_steps=3))
    observed = np.arange(rows.size).reshape(shape) % 4 > 0
    return params, rows, observed, np.arange(1, 9, dtype=np.int32)


def assert_trees_close(actual, expected):
    for leaf, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(leaf, wanted, atol=1e-4, rtol=1e-4)


def per_row(params, v, observed):
    """Returns the result of each function that treats its rows alone."""
    h = jrbm.sample_hidden(KEY, params, v)
    return {
        "sample_hidden": h,
        "sample_visible": jrbm.sample_visible(KEY, params, h),
        "visible_mean": jrbm.visible_mean(params, h),
        "energy": jrbm.energy(params, v, h),
        "free_energy": jrbm.free_energy(params, v),
        "hidden_mean": jrbm.hidden_mean(params, v),
        "log_marginal": jrbm.log_marginal(params, v),
        "conditionals": jrbm.conditionals(params, v),
        "log_pseudolikelihood": jrbm.log_pseudolikelihood(params, v),
        "gibbs": jrbm.gibbs(KEY, params, v, num_steps=2),
        "clamped": jrbm.gibbs(KEY, params, v, num_steps=2, observed=observed),
    }


def over_rows(params, v, observed, weights=None):
    """Returns the result of each function that averages its rows."""
    options = {"data": v, "observed": observed, "sample_weight": weights}
    return jrbm.init(KEY, params.layer, 2, **options), jrbm.couplings(params, v)


@pytest.fixture
def mesh(cpu_devices):
    return jax.make_mesh((2,), ("rows",))


def shard(tree, mesh):
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec("rows")))


def within(mesh, is_set):
    return jax.set_mesh(mesh) if is_set else contextlib.nullcontext()


@pytest.mark.parametrize("name", MODELS)
def test_a_symbolic_batch_size(name):
    """The expected values come from NumPy, so this also shows that compiling changes no draw."""
    params, rows, observed, _ = table(name)

    def results(v, observed):
        return per_row(params, v, observed), over_rows(params, v, observed)

    shape = jax.export.symbolic_shape(f"b, {rows.shape[1]}")
    specs = jax.ShapeDtypeStruct(shape, rows.dtype), jax.ShapeDtypeStruct(shape, bool)
    exported = jax.export.export(jax.jit(results))(*specs)
    assert_trees_close(exported.call(rows, observed), results(rows, observed))


def test_a_symbolic_batch_size_with_one_concrete_mask():
    params, rows, observed, _ = table("correlated")

    def results(v):
        chains = jrbm.gibbs(KEY, params, v, observed=observed[0])
        return chains, jrbm.init(KEY, params.layer, 2, data=v, observed=observed[0])

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5"), rows.dtype)
    shapes = jax.export.export(jax.jit(results))(spec).out_avals
    assert shapes[0].shape == spec.shape


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", [bool, np.int32])
def test_strict_promotion_with_traced_booleans_and_integers(name, dtype):
    params, rows, observed, weights = table(name)

    def results(params, v, observed, weights):
        h = jnp.ones((len(v), params.hidden_layer.num_columns), dtype)
        of_hidden = jrbm.energy(params, v, h), jrbm.sample_visible(KEY, params, h)
        return of_hidden, per_row(params, v, observed), over_rows(params, v, observed, weights)

    # Promotion is refused while tracing, so nothing need be compiled.
    with jax.numpy_dtype_promotion("strict"):
        shapes = jax.eval_shape(results, params, rows.astype(dtype), observed, weights)
    assert {leaf.dtype for leaf in jax.tree.leaves(shapes)} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("mode", "is_mesh_set"),
    [
        ("eager", False),
        ("eager", True),
        ("passed", False),
        ("passed", True),
        ("closed over", False),
    ],
)
def test_means_over_rows_on_the_default_mesh(mesh, mode, is_mesh_set):
    params, *arrays = table("correlated")
    sharded = shard(arrays, mesh)
    call = functools.partial(over_rows, params)
    with within(mesh, is_mesh_set):
        if mode == "eager":
            results = call(*sharded)
        elif mode == "passed":
            results = jax.jit(call)(*sharded)
        else:
            results = jax.jit(lambda: call(*sharded))()
    assert_trees_close(results, call(*arrays))


@pytest.mark.parametrize(("is_jitted", "is_mesh_set"), [(False, True), (True, False)])
def test_rows_stay_on_the_default_mesh(mesh, is_jitted, is_mesh_set):
    params, rows, observed, _ = table("correlated")
    call = functools.partial(per_row, params)
    with within(mesh, is_mesh_set):
        results = (jax.jit(call) if is_jitted else call)(*shard((rows, observed), mesh))
    assert_trees_close(results, call(rows, observed))
    assert not any(result.is_fully_replicated for result in results.values())


@pytest.mark.parametrize("is_mesh_set", [False, True])
def test_keys_on_the_default_mesh(mesh, is_mesh_set):
    params, rows, observed, _ = table("correlated")
    keys = jax.random.split(KEY, 2)

    def draws(key):
        chains = jrbm.gibbs(key, params, rows, num_steps=2, observed=observed)
        return chains, jrbm.sample_hidden(key, params, rows), jrbm.init(key, 3, 2).weights

    with within(mesh, is_mesh_set):
        results = jax.jit(jax.vmap(draws))(shard(keys, mesh))
    assert_trees_close([np.asarray(result)[1] for result in results], draws(keys[1]))


def test_a_model_on_the_default_mesh(mesh):
    params, rows, observed, _ = table("binary")
    by_hidden_unit = NamedSharding(mesh, PartitionSpec(None, "rows"))
    sharded = params.replace(
        weights=jax.device_put(params.weights, by_hidden_unit),
        hidden_bias=shard(params.hidden_bias, mesh),
    )
    results = jax.jit(per_row)(sharded, rows, observed)
    assert_trees_close(results, per_row(params, rows, observed))


def test_sharded_rows_are_fetched_only_for_an_error(mesh, monkeypatch):
    params, rows, _, _ = table("binary")
    fetched = []
    asarray = np.asarray

    def watched(array, *args, **options):
        if isinstance(array, jax.Array):
            fetched.append(array.shape)
        return asarray(array, *args, **options)

    monkeypatch.setattr(np, "asarray", watched)
    sharded = shard(rows, mesh)
    jrbm.free_energy(params, sharded)
    jrbm.gibbs(KEY, params, sharded, observed=[True, False, True])
    jrbm.init(KEY, 3, 2, data=sharded)
    assert rows.shape not in fetched
    with pytest.raises(ValueError, match="spins"):
        jrbm.free_energy(params, shard(2 * rows - 1, mesh))
    assert rows.shape in fetched


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_sharded_integers_are_centred_before_they_are_rounded(mesh, dtype):
    params = jrbm.RBM([[0]], [0], [0], jrbm.Gaussian(1, loc=2**26))
    deviations = np.array([-1, 3])
    rows = shard((2**26 + deviations[:, None]).astype(dtype), mesh)
    expected = -(deviations**2) / 2 - np.log(2 * np.pi) / 2
    assert_close(jrbm.log_marginal(params, rows), expected)


@pytest.mark.optimised
def test_jit_changes_no_draw_of_a_table_that_is_cut_into_batches():
    params, rows, observed, _ = table("correlated")
    rows = np.tile(rows, (600, 1))

    def draws(v):
        return jrbm.gibbs(KEY, params, v, num_steps=20, observed=observed[0])

    # Rounding may turn a rare coin, and with it the rest of that chain.
    is_same = np.isclose(jax.jit(draws)(rows), draws(rows), atol=1e-3).all(1)
    assert is_same.mean() > 0.999
