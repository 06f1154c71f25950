"""Exact sums with categorical, Gaussian and mixed visible layers, against float64."""

from functools import partial

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jrbm
from tests import oracle
from tests.joint import MIXED, Truth, punch
from tests.oracle import assert_close, assert_fields_close

pytestmark = pytest.mark.slow
value = jax.jit(jrbm.log_partition)
value_and_grad = jax.jit(jax.value_and_grad(jrbm.log_partition))
KEY = jax.random.key(0)
# Wide enough for the tuned kernels, with widths that need padding.
WIDE = {"categorical": [5] * 19, "gaussian": "g" * 70, "mixed": ["g", 3, "b", 6, "b", 1] * 9}
wide = pytest.mark.parametrize("kinds", WIDE.values(), ids=WIDE)


def assert_exact(truth, log_z, gradient, atol):
    """Checks log Z to the bound in the manual, and its gradient relative to the largest mean."""
    expected = truth.log_z()
    assert_close(log_z, expected, oracle.tolerance(truth.params, expected))
    slopes = truth.gradient()
    _, visible_means, _ = slopes
    assert_fields_close(gradient, slopes, atol * max(1, abs(visible_means).max()))


@wide
@pytest.mark.optimised
def test_every_kernel_in_float32(kinds):
    for scale in (0.01, 0.1, 0.3, 1, 3, 6, 30):
        truth = Truth(kinds, 12, scale)
        _, gradient = value_and_grad(truth.params)
        assert_exact(truth, value(truth.params), gradient, 2e-5 * max(1, scale))


@wide
def test_every_kernel_in_float64(kinds, x64):
    for scale in (0.01, 0.3, 3, 30, 100):
        truth = Truth(kinds, 12, scale, dtype=np.float64)
        assert_exact(truth, *value_and_grad(truth.params), 1e-9)


@wide
@pytest.mark.optimised
def test_extreme_biases_in_the_kernels(kinds):
    truth = Truth(kinds, 12, 0.2)
    truth.c[:2] = -np.inf, 1e4
    truth.b[2] = 100 if kinds[2] == "g" else -np.inf
    assert_exact(truth, *value_and_grad(truth.params), 2e-5)


@wide
def test_many_tiles_on_a_mesh_and_their_samples(kinds, monkeypatch, cpu_devices):
    monkeypatch.setenv("JRBM_TILES", "state_bits=10, product_bits=3, lanes=16")
    truth = Truth(kinds, 14, 0.15)
    mesh = jax.make_mesh((3,), ("tiles",), devices=jax.devices("cpu"))
    log_z, gradient = jax.value_and_grad(partial(jrbm.log_partition, mesh=mesh))(truth.params)
    assert_exact(truth, log_z, gradient, 2e-5)

    v = jrbm.sample(jax.random.key(1), truth.params, 40_000)
    h = np.float64(jrbm.sample_hidden(KEY, truth.params, v))
    log_weights, _ = truth.table(truth.unknown)
    states = oracle.states(14)
    pairs = states.T * softmax(log_weights) @ states
    assert_close(h.T @ h / len(h), pairs, atol=0.012)


@wide
def test_vmap_over_models_that_need_different_kernels(kinds):
    truths = [Truth(kinds, 12, scale) for scale in (0.1, 30)]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *(truth.params for truth in truths))
    assert_close(jax.vmap(value)(batch), [truth.log_z() for truth in truths], rtol=2e-6)


@pytest.mark.parametrize(("kinds", "num_hidden"), [(MIXED, 3), ([3, "b", 1, 4], 7), ([7] * 5, 15)])
def test_either_layer_is_listed(kinds, num_hidden):
    truth = Truth(kinds, num_hidden, 0.5)
    for method in ("auto", "direct"):
        assert_close(jrbm.log_partition(truth.params, method=method), truth.log_z(), rtol=2e-6)
    means = jrbm.moments(truth.params)
    assert_fields_close(
        jrbm.RBM(means.visible_hidden, means.visible, means.hidden), truth.moments()
    )


def test_holes_and_every_gradient(truth):
    params = truth.params
    rows = punch(truth.draw(12), 0.4)
    rows[0] = np.nan
    rows[1] = truth.draw(1)
    known = ~np.isnan(rows)
    assert_close(jrbm.log_marginal(params, rows[1]), truth.log_p(rows[1:2])[0])
    assert_close(jrbm.log_marginal(params, rows, observed=known), truth.log_p(rows))
    filled = jrbm.impute(params, rows, known)
    assert_close(filled, truth.impute(rows))
    assert (filled[1] == np.float32(truth.table(rows[1])[1][0])).all()

    def total(params, known):
        return jrbm.log_marginal(params, rows, observed=known).sum()

    slopes = jax.tree.leaves(jax.jit(jax.grad(total))(params, known))
    for found, expected in zip(slopes, truth.slopes(lambda: truth.log_p(rows).sum()), strict=True):
        assert_close(found, expected, atol=1e-4)


def test_second_derivatives(truth):
    hessian = jax.hessian(lambda b: jrbm.log_partition(truth.params.replace(visible_bias=b)))
    expected = truth.slopes(lambda: truth.gradient()[1][0])[1]
    assert_close(jax.jit(hessian)(truth.params.visible_bias)[0], expected)


@pytest.mark.parametrize(
    ("kinds", "holes"),
    [([20] * 9, [0, 4, 8]), ([3, "g", 6, "b", 3] * 3, [0, 2, 3, 4, 5, 8, 9, 10])],
)
def test_discrete_holes_among_any_number_of_hidden_units(kinds, holes):
    truth = Truth(kinds, 100, 0.2)
    truth.loc[:] = 0
    truth.log_scale[:] = 0
    # Every way to fill the holes of a row of ones.
    fillings = Truth([kinds[i] for i in holes], 1).all_rows()
    rows = np.ones((len(fillings), len(kinds)))
    rows[:, holes] = fillings
    parts = [
        x[:, None] if isinstance(k, str) else np.eye(k)[np.int64(x)]
        for k, x in zip(kinds, rows.T, strict=True)
    ]
    v = np.hstack(parts)
    logs = v @ truth.b + np.logaddexp(0, truth.c + v @ truth.w).sum(1)
    logs -= len(truth.real) * (1 + np.log(2 * np.pi)) / 2
    known = ~np.isin(np.arange(len(kinds)), holes)
    options = {"observed": [known, known | True], "max_units": 13}
    found = jrbm.log_marginal(truth.params, rows[0], log_z=0, **options)
    assert_close(found, [logsumexp(logs), logs[0]], rtol=2e-6)
    assert_close(jrbm.impute(truth.params, rows[0], **options), [softmax(logs) @ v, v[0]], 2e-5)
    with pytest.raises(ValueError, match=r"row 0 .*max_units=1[23]"):
        jrbm.impute(truth.params, rows[0], known, max_units=10)


def test_a_real_hole_needs_the_hidden_sum():
    with pytest.raises(ValueError, match=r"2\^40 states.*observed=observed"):
        jrbm.impute(Truth("gb", 40).params, [0, 0], [False, True])
    with pytest.raises(ValueError, match="max_units=40"):
        jrbm.log_partition(Truth("g", 40).params)


@pytest.mark.optimised
def test_the_protein_model(reference):
    params = jrbm.RBM(
        **np.load(reference / "categorical_27x20x20.npz"), visible=jrbm.Categorical(27, 20)
    )
    log_z = jrbm.log_partition(params)
    assert_close(log_z, 45.6149058750, rtol=2e-6)
    log_p = jrbm.log_marginal(
        params, np.load(reference / "lattice_proteins.npz")["test"], log_z=log_z
    )
    assert_close(np.float64(log_p).mean(), -50.668784, atol=1e-4)


@pytest.mark.parametrize(("count", "log_z"), [(24, 41.8655014887), (34, 53.9957050934)])
@pytest.mark.optimised
def test_the_gaussian_model(reference, count, log_z):
    file = np.load(reference / "gaussian_64x40.npz")
    fields = file["weights"][:, :count], file["visible_bias"], file["hidden_bias"][:count]
    assert_close(
        jrbm.log_partition(jrbm.RBM(*fields, jrbm.Gaussian(64)), max_units=34), log_z, rtol=2e-6
    )


@pytest.mark.parametrize("kinds", ["b" * 115, *WIDE.values()], ids=["binary", *WIDE])
def test_hessian_vector_products_in_both_modes(kinds):
    gradient = jax.grad(jrbm.log_partition)

    @jax.jit
    def products(params, change):
        _, forward = jax.jvp(gradient, (params,), (change,))
        if kinds[0] != "b":
            # Reverse mode has one rule for all kinds, so one compilation of it is enough.
            return [forward]
        _, pull_back = jax.vjp(gradient, params)
        return [forward, *pull_back(change)]

    change = Truth(kinds, 12, seed=1)

    def gradient_after_moving(truth, step):
        truth.w += step * change.w
        truth.b += step * change.b
        truth.c += step * change.c
        return truth.gradient()

    for scale in (0, 0.2, 8):
        truth = Truth(kinds, 12, scale)
        # Both states of one hidden unit are made likely, or large weights would give no curvature.
        log_weights, _ = truth.table(truth.unknown)
        if_off, if_on = log_weights.reshape(2, -1).max(1)
        truth.c[0] = truth.stored(truth.c[0] + if_off - if_on)
        actual = products(truth.params, change.params)

        above = gradient_after_moving(truth, 1e-7)
        below = gradient_after_moving(truth, -2e-7)
        expected = [(high - low) / 2e-7 for high, low in zip(above, below, strict=True)]
        rtol = 2e-2 if scale > 1 else 1e-4
        for product in actual:
            assert_fields_close(product, expected, rtol * abs(expected[0]).max())


def test_third_derivatives():
    def log_z(bias):
        return jrbm.log_partition(jrbm.RBM(np.zeros((2, 1)), np.zeros(2), bias[None]))

    p = 1 / (1 + np.exp(-0.5))
    assert_close(jax.grad(jax.grad(jax.grad(log_z)))(0.5), p * (1 - p) * (1 - 2 * p))


@pytest.mark.parametrize("text", ["lanes=12", "size=4", "lanes", "state_bits=99", "fused=2"])
def test_a_bad_tile_shape(text, monkeypatch):
    monkeypatch.setenv("JRBM_TILES", text)
    with pytest.raises(ValueError, match=r"JRBM_TILES.*state_bits from 9"):
        jrbm.log_partition(oracle.M)
