"""Ising models under `jit`, `vmap` and `grad`, by both methods."""

import re
from functools import partial

import jax
import numpy as np
import pytest

from jrbm import ising
from tests.ising.oracle import Table, glass, grid_edges, random_edges, random_model
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
SMALL = random_model(np.random.default_rng(0), 6, 0.7, scale=0.7)
# The smallest size at which enumeration takes matrix products.
LARGER = random_model(np.random.default_rng(0), 13, 0.4, scale=0.7)
METHODS = pytest.mark.parametrize("max_units", [13, 12], ids=["enumeration", "elimination"])


def every_answer(key, model, beta, max_units):
    options = {"beta": beta, "max_units": max_units}
    draws = ising.sample(key, model, 64, **options)
    return {
        "log Z": ising.log_partition(model, **options),
        "means": ising.means(model, **options),
        "covariance": ising.covariance(model, **options),
        "entropy": ising.entropy(model, **options),
        "draws": draws,
        "energy": ising.energy(model, draws),
        "log p": ising.log_prob(model, draws, **options),
    }


@METHODS
def test_jit_and_vmap_change_no_answer_and_no_draw(max_units):
    ask = partial(every_answer, max_units=max_units)
    betas = np.float32([0, 0.7, 6])
    sweep = jax.numpy_dtype_promotion("strict")(jax.jit(jax.vmap(ask, (None, None, 0))))
    # With no fields, half of all choices are ties, which rounding must not turn round.
    for model in (LARGER, LARGER.replace(fields=0)):
        found = sweep(KEY, model, betas)
        for index, beta in enumerate(betas):
            for name, expected in ask(KEY, model, beta).items():
                assert_close(found[name][index], expected, 5e-5, 1e-5)

    not_finite = jax.tree.map(lambda leaf: leaf * np.nan if leaf.shape == (13,) else leaf, LARGER)
    assert all(np.isnan(answer).all() for answer in sweep(KEY, not_finite, betas).values())
    # Float32 still gives log Z here, but no probability.
    frozen = sweep(KEY, LARGER, np.float32([1e6] * 3))
    assert_close(frozen["log Z"][0], Table(LARGER, 1e6).log_z, 0, 1e-5)
    assert np.isnan(frozen["means"]).all()


@METHODS
def test_second_derivatives_in_the_whole_model(max_units):
    truth = Table(LARGER)
    first, second = LARGER.edges.T
    statistics = np.hstack([truth.states[:, first] * truth.states[:, second], truth.states])

    def log_z(coefficients):
        couplings, fields = jax.numpy.split(coefficients, [len(first)])
        return ising.log_partition(
            ising.Ising(couplings, fields, edges=LARGER.edges), max_units=max_units
        )

    point = np.append(LARGER.couplings, LARGER.fields)
    assert_close(jax.grad(log_z)(point), truth.p @ statistics)
    assert_close(jax.jit(jax.hessian(log_z))(point), truth.covariance_of(statistics, statistics))


@pytest.mark.parametrize("max_units", [6, 5], ids=["enumeration", "elimination"])
def test_every_answer_twice_in_beta(max_units):
    def answers(beta):
        options = {"beta": beta, "max_units": max_units}
        total = ising.entropy(SMALL, **options) + ising.means(SMALL, **options)[0]
        return total + ising.covariance(SMALL, **options)[1, 4]

    def expected(beta):
        truth = Table(SMALL, beta)
        return truth.entropy + truth.means[0] + truth.covariance[1, 4]

    curvature = (expected(0.801) - 2 * expected(0.8) + expected(0.799)) / 1e-6
    assert_close(jax.jit(jax.grad(jax.grad(answers)))(0.8), curvature, 1e-4)


def test_the_heat_capacity_of_a_glass_without_jit(x64):
    model = glass(np.random.default_rng(0), 10, 10)

    def log_z(beta):
        return ising.log_partition(model, beta=beta)

    curvature = (log_z(1.001) - 2 * log_z(1.0) + log_z(0.999)) / 1e-6
    assert_close(jax.grad(jax.grad(log_z))(1.0), curvature, 1e-4)
    assert_close(jax.vmap(log_z)(np.array([0.5, 1.0])), [log_z(0.5), log_z(1.0)], 1e-10)


@METHODS
def test_a_traced_key_beside_a_concrete_model(max_units):
    draw = partial(ising.sample, model=LARGER, num_samples=9, max_units=max_units)
    np.testing.assert_array_equal(jax.jit(draw)(KEY), draw(KEY))


def test_temperatures_shared_among_devices(cpu_devices):
    curvature = jax.grad(jax.grad(lambda beta: ising.log_partition(SMALL, beta=beta, max_units=5)))
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("betas",))
    spec = jax.sharding.PartitionSpec("betas")
    sweep = jax.shard_map(jax.vmap(curvature), mesh=mesh, in_specs=spec, out_specs=spec)
    truths = [Table(SMALL, beta) for beta in (0.5, 1)]
    expected = [truth.covariance_of(truth.energies, truth.energies) for truth in truths]
    assert_close(jax.jit(sweep)(np.float32([0.5, 1])), expected)


def test_a_traced_matrix_has_every_edge():
    def log_z(matrix):
        return ising.log_partition(ising.Ising(matrix, 0.3))

    both = jax.jit(jax.value_and_grad(log_z))
    matrix = np.float32([[0, 1, 0], [1, 0, -2], [0, -2, 0]])
    truth = Table(ising.Ising(matrix, 0.3))
    value, gradient = both(matrix)
    assert_close(value, truth.log_z)
    assert_close(gradient, (truth.states.T * truth.p @ truth.states - np.eye(3)) / 2)
    assert np.isnan(both(np.triu(matrix))[0])
    assert np.isnan(both(matrix + np.eye(3, dtype=np.float32))[0])

    q = np.float32(np.arange(9).reshape(3, 3) - 4)
    assert jax.jit(lambda q: ising.energy(ising.from_qubo(q), [1, 1, 0]))(q) == q[:2, :2].sum()
    assert np.isnan(jax.jit(ising.energy)(ising.from_qubo(q), np.array([1, -1, 0])))


def test_a_gradient_that_float32_cannot_resolve_is_nan():
    slope = jax.jit(jax.grad(lambda beta: ising.log_partition(SMALL, beta=beta)))
    truth = Table(SMALL, 2)
    assert_close(slope(2.0), -truth.p @ truth.energies)
    assert np.isnan(slope(1e7))


@pytest.mark.parametrize(
    ("edges", "signs"),
    [
        (random_edges(np.random.default_rng(0), 16, 1), [1]),
        (random_edges(np.random.default_rng(0), 16, 1), [-1, 1]),
        (grid_edges(1, 500), [-1, 1]),
        (grid_edges(3, 200), [-1, 1]),
    ],
    ids=["ferromagnet", "dense glass", "chain", "ladder"],
)
def test_a_cold_model_is_right_or_nan(edges, signs):
    """Rounding grows with the sum of many couplings, long before any one is too large."""
    rng = np.random.default_rng(0)
    couplings = 1.0003 * rng.choice(signs, len(edges))
    fields = rng.normal(0, 0.02, edges.max() + 1)

    def answers(model, states):
        return ising.means(model), ising.entropy(model), ising.log_prob(model, states)

    traced = jax.jit(answers)
    for scale in (10, 100, 500, 1000, 15_000):
        model = ising.Ising(np.float32(scale * couplings), fields, edges=edges)
        states = ising.lowest(model, 2).states
        # A concrete model is summed in float64, which test_questions.py holds to a table.
        for found, expected in zip(traced(model, states), answers(model, states), strict=True):
            if scale <= 100 or not np.isnan(found).all():
                assert_close(found, expected, 2**-4)


def test_a_frozen_chain_has_two_states():
    model = ising.Ising(10_000.3, 0.001, edges=grid_edges(1, 500))
    p = np.exp(jax.jit(ising.log_prob)(model, np.outer([1, -1], np.ones(500))))
    assert_close(p, 1 / (1 + np.exp([-1, 1])))
    assert_close(jax.jit(ising.entropy)(model.replace(fields=None)), np.log(2))


def test_a_traced_key_cannot_draw_from_a_model_that_only_float64_resolves():
    draw = partial(ising.sample, model=SMALL, num_samples=1, beta=1e7)
    assert np.isfinite(draw(KEY)).all()
    with pytest.raises(ValueError, match="smaller beta"):
        jax.jit(draw)(KEY)


def test_with_jit_disabled():
    model = ising.Ising([1.0, -2.0], 0.5, edges=[(0, 1), (1, 2)])
    truth = Table(model)
    with jax.disable_jit():
        for max_units in (3, 2):
            means = jax.vmap(lambda beta: ising.means(model, beta=beta, max_units=max_units))  # noqa: B023
            assert_close(means(np.ones(1))[0], truth.means)


@METHODS
def test_it_lowers_for_accelerators_with_full_precision(max_units):
    def calls(model, beta):
        heat = jax.grad(
            jax.grad(lambda beta: ising.log_partition(model, beta=beta, max_units=max_units))
        )
        return heat(beta), every_answer(KEY, model, beta, max_units)

    text = jax.export.export(jax.jit(calls), platforms=["cuda", "tpu"])(LARGER, 1.0).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
