import contextlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jrbm
from jrbm.exact import rows as holes
from tests import oracle
from tests.joint import MIXED, Truth
from tests.oracle import assert_close, assert_fields_close

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cpu_devices")]

KEY = jax.random.key(0)
PARAMS = oracle.random_model(9, 7)
kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)
settings = pytest.mark.parametrize("is_set", [False, True], ids=["free", "set"])


def make_mesh(shape, kind=AxisType.Explicit):
    names = ("rows", "other")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def within(mesh, is_set):
    return jax.set_mesh(mesh) if is_set else contextlib.nullcontext()


def assert_exact(function, params):
    value, gradient = function(params)
    expected, moments = oracle.summed(params)
    assert_close(value, expected, rtol=2e-6)
    assert_fields_close(gradient, moments)


@pytest.mark.parametrize("shape", [(2,), (3,), (4,), (2, 4)])
def test_any_number_of_devices(shape):
    function = partial(jrbm.log_partition, mesh=make_mesh(shape))
    assert_exact(jax.value_and_grad(function), PARAMS)


@kinds
@settings
def test_any_kind_of_mesh(kind, is_set):
    mesh, params = make_mesh((2, 2), kind), oracle.random_model(8, 7)
    function = jax.value_and_grad(partial(jrbm.log_partition, mesh=mesh))
    split = jax.device_put(
        params, jrbm.RBM(*(NamedSharding(mesh, s) for s in (P("rows"), P("rows"), P())))
    )
    with within(mesh, is_set):
        assert_exact(function, params)
        assert_exact(jax.jit(function), split if is_set else params)
        assert_close(jrbm.moments(split, mesh=mesh).visible_hidden, oracle.moments(params)[0])


def test_the_factored_kernel_on_a_mesh():
    mesh = make_mesh((3,))
    with jax.set_mesh(mesh):
        function = jax.value_and_grad(partial(jrbm.log_partition, mesh=mesh))
        assert_exact(jax.jit(function), oracle.random_model(67, 14, 0.5))


@pytest.mark.parametrize(
    ("kind", "is_set"), [(AxisType.Explicit, False), (AxisType.Explicit, True)]
)
def test_second_derivatives_on_a_mesh(kind, is_set):
    mesh = make_mesh((3,), kind)
    mean = oracle.moments(PARAMS)[1][0]
    with within(mesh, is_set):
        slope = jax.grad(lambda params: jrbm.moments(params, mesh=mesh).visible[0])(PARAMS)
    assert_close(slope.visible_bias[0], mean * (1 - mean))


def test_a_function_with_constants_of_its_own_and_a_key():
    def mean(scale, params, **given):
        def observe(v):
            return scale * jnp.where(v > 0, jax.random.normal(KEY, v.shape) + jnp.arange(9), 0)

        return jrbm.expectation(observe, params, mesh=make_mesh((2,)), **given)[..., 2].sum()

    factor, share = jax.random.normal(KEY, (9,))[2] + 2, oracle.moments(PARAMS)[1][2]
    assert_close(mean(3, PARAMS), 3 * factor * share)
    own, slopes = jax.grad(mean, (0, 1))(3.0, PARAMS)
    assert_close([own, slopes.visible_bias[2]], factor * share * np.array([1, 3 - 3 * share]))
    v, known = np.ones((2, 9)), np.arange(9) > 3
    expected = 2 * factor * oracle.given(PARAMS, v[0], known)[1][2]
    assert_close(jax.grad(mean)(3.0, PARAMS, v=v, observed=known), expected)


def test_more_devices_than_states(capsys):
    zeros = jrbm.RBM([[0]], [0], [0])
    function = partial(jrbm.log_partition, mesh=make_mesh((4,)), progress=True)
    value, gradient = jax.value_and_grad(function)(zeros)
    assert_close(value, 1.386294)
    assert_fields_close(gradient, (0.25, 0.5, 0.5))
    assert "100%" in capsys.readouterr().err


def test_devices_share_the_tiles_and_talk_only_at_the_end():
    def compiled(mesh):
        function = jax.jit(partial(jrbm.log_partition, mesh=mesh, method="direct"))
        text = function.lower(oracle.random_model(30, 27)).compile().as_text()
        return text, max(map(int, re.findall(r'"known_trip_count":{"n":"(\d+)"}', text)))

    (_, num_tiles), (text, turns) = compiled(None), compiled(make_mesh((3,)))
    assert turns == -(-num_tiles // 3) > 100
    talk = re.findall(r" (?:all-\w+|collective-permute)\(.*", text)
    assert 0 < len(talk) <= 3
    # An operation inside a loop shows it only in its name.
    assert re.search(r'op_name="[^"]*while', text)
    assert not any("while" in line for line in talk)


def test_chains_that_do_not_divide_among_the_devices():
    mesh = make_mesh((3,))
    estimate = partial(jrbm.estimate_log_partition, KEY, num_sweeps=20_000, data=np.eye(9))
    with jax.set_mesh(mesh):
        result = estimate(PARAMS, mesh=mesh)
    assert len(np.unique(result.log_weights)) == len(result.log_weights)
    assert result.reliable
    assert abs(result.log_z - oracle.log_z(PARAMS)) < 4 * result.stderr < 0.2


@pytest.mark.parametrize(("kind", "is_set"), [(AxisType.Auto, False), (AxisType.Explicit, True)])
@pytest.mark.parametrize(
    "function",
    [
        jrbm.free_energy,
        jrbm.log_marginal,
        partial(jrbm.log_marginal, observed=np.arange(9) > 2),
        partial(jrbm.impute, observed=np.random.default_rng(0).random((16, 9)) < 0.5),
        partial(jrbm.gibbs, KEY, num_steps=3),
        partial(jrbm.gibbs, KEY, observed=np.arange(9) > 2),
    ],
    ids=["free_energy", "log_marginal", "holes", "impute", "gibbs", "clamped"],
)
def test_a_sharded_batch_stays_sharded(function, kind, is_set):
    mesh, v = make_mesh((4,), kind), np.float32(oracle.states(9)[::32])
    expected = function(PARAMS, v)
    with within(mesh, is_set):
        for each in (function, jax.jit(function)):
            result = each(PARAMS, jax.device_put(v, NamedSharding(mesh, P("rows"))))
            assert len(result.addressable_shards[0].data) == 4
            assert_close(result, expected)


def test_inside_the_callers_own_shard_map():
    mesh = make_mesh((2,), AxisType.Auto)
    models = [oracle.random_model(9, 7, seed=seed) for seed in range(2)]
    batch = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    function = jax.shard_map(
        jax.vmap(jrbm.log_partition), mesh=mesh, in_specs=P("rows"), out_specs=P("rows")
    )
    assert_close(jax.jit(function)(batch), list(map(oracle.log_z, models)))


@pytest.mark.parametrize("mesh", [4, "rows", jax.devices()])
def test_something_that_is_not_a_mesh(mesh):
    for function in (jrbm.log_partition, jrbm.moments, partial(jrbm.estimate_log_partition, KEY)):
        with pytest.raises(ValueError, match="make_mesh"):
            function(PARAMS, mesh=mesh)


def test_a_sharded_batch_of_mixed_columns():
    truth, mesh = Truth(MIXED, 3), make_mesh((4,))
    rows = np.float32(truth.draw(8))
    with jax.set_mesh(mesh):
        split = jax.device_put(rows, NamedSharding(mesh, P("rows")))
        log_p, moved = jrbm.log_marginal(truth.params, split), jrbm.gibbs(KEY, truth.params, split)
    assert len(log_p.addressable_shards[0].data) == len(moved.addressable_shards[0].data) == 2
    assert_close(log_p, truth.log_p(rows))


@kinds
@settings
def test_each_device_sums_only_its_own_rows(kind, is_set):
    mesh, rng = make_mesh((2, 2), kind), np.random.default_rng(0)
    v, known = np.float32(oracle.states(9)[::32]), rng.random((16, 9)) < 0.6
    log_p, means = zip(*map(partial(oracle.given, PARAMS), v, known), strict=True)

    def score(params, v, known):
        return jrbm.log_marginal(params, v, observed=known)

    with within(mesh, is_set):
        split = jax.device_put((v, known), NamedSharding(mesh, P("rows")))
        compiled = jax.jit(score).lower(PARAMS, *split).compile()
        assert not re.findall(r" (?:all-\w+|collective-permute)\(", compiled.as_text())
        assert_close(compiled(PARAMS, *split), log_p)
        gradient = jax.grad(lambda params: score(params, split[0], known).mean())
        if kind == AxisType.Auto and not is_set:
            assert_close(jax.jit(lambda params: score(params, split[0] * 1, known))(PARAMS), log_p)
        slopes = (gradient if is_set or kind == AxisType.Auto else jax.jit(gradient))(PARAMS)
    assert_close(slopes.visible_bias, np.mean(means, 0) - oracle.moments(PARAMS)[1])


@pytest.mark.parametrize("is_long", [False, True])
def test_rows_with_holes_on_a_given_mesh(is_long, monkeypatch):
    if is_long:
        monkeypatch.setattr(holes, "_MOST_TERMS_UNINTERRUPTED", 1)
    mesh, v = make_mesh((3,)), oracle.states(9)[::75]
    known = np.random.default_rng(0).random(v.shape) < 0.7
    log_p, means = zip(*map(partial(oracle.given, PARAMS), v, known), strict=True)
    assert_close(jrbm.impute(PARAMS, v, known, mesh=mesh), means)
    assert_close(jax.jit(partial(jrbm.log_marginal, observed=known, mesh=mesh))(PARAMS, v), log_p)


@pytest.mark.parametrize(("shape", "count"), [((5, 7), 3), ((2, 1), 4)])
def test_samples_on_a_mesh(shape, count):
    params, draw = oracle.random_model(*shape), partial(jrbm.sample, KEY, mesh=make_mesh((count,)))
    v = (draw if count == 3 else jax.jit(draw, static_argnums=1))(params, 100_000)
    assert oracle.chi_square_p(v, np.exp(oracle.log_p(params))) > 1e-3
