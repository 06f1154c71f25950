"""log Z of binary models and its derivatives, against float64, at every scale of weight."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jrbm
from benchmarks.growth import count_compilations
from benchmarks.solvable import join
from tests import oracle
from tests.kernels import kernel_of
from tests.oracle import assert_close, assert_fields_close

value = jax.jit(jrbm.log_partition)
value_and_grad = jax.jit(jax.value_and_grad(jrbm.log_partition))
# Wide enough for the factored kernel, with a width that needs padding.
WIDE = (131, 12)


def assert_exact(params, gradient_atol, rtol=None):
    """Checks log Z to `rtol`, or else to the bound in the manual, and its gradient."""
    expected, moments = oracle.summed(params)
    log_z, gradient = value_and_grad(params)
    atol = oracle.tolerance(params, expected) if rtol is None else 1e-5
    assert_close(log_z, expected, atol, rtol or 0)
    assert_fields_close(gradient, moments, gradient_atol)


@given(
    shape=st.sampled_from([(1, 1), (1, 6), (7, 1), (4, 7), (7, 4), (6, 6)]),
    log_scale=st.floats(-2, np.log10(300)),
    seed=st.integers(0, 1000),
)
def test_small_models_match_the_joint_table(shape, log_scale, seed):
    params = oracle.random_model(*shape, 10**log_scale, seed)
    expected = oracle.log_z(params)
    for model in (params, jrbm.transpose(params)):
        assert_close(jrbm.log_partition(model), expected, oracle.tolerance(params, expected))


@given(log_scale=st.floats(-2, np.log10(300)), seed=st.integers(0, 1000))
def test_wide_models_match_the_plain_sum(log_scale, seed):
    params = oracle.random_model(*WIDE, 10**log_scale, seed)
    expected, _ = oracle.summed(params)
    assert kernel_of(params, is_traced=True) == "Factored"
    assert_close(value(params), expected, oracle.tolerance(params, expected))


@pytest.mark.parametrize("scale", [0.01, 0.3, 1, 1.5, 2, 3, 4, 6, 30, 300])
@pytest.mark.optimised
@pytest.mark.slow
def test_every_kernel_in_float32(scale):
    params = oracle.random_model(*WIDE, scale)
    expected, moments = oracle.summed(params)
    assert_close(value(params), expected, oracle.tolerance(params, expected))
    assert_fields_close(value_and_grad(params)[1], moments, 1e-5 * max(1, scale))


@pytest.mark.parametrize("scale", [0.01, 1, 10, 20, 40, 300])
@pytest.mark.slow
def test_every_kernel_in_float64(scale, x64):
    assert_exact(oracle.random_model(*WIDE, scale, dtype=np.float64), 1e-10)


@pytest.mark.parametrize("weight", [1.5, -1.5, 1.55, 6, -6, 6.5])
@pytest.mark.parametrize("middle", [-100, -40, 0, 40])
def test_equal_weights_fill_the_range_of_a_product(weight, middle):
    visible_bias = np.full(131, middle - 6 * weight, np.float32)
    # Where the visible units are on, this takes back their pull.
    hidden_bias = np.full(12, -131 * weight if middle >= 0 else 0, np.float32)
    params = jrbm.RBM(np.full(WIDE, weight, np.float32), visible_bias, hidden_bias)
    assert_exact(params, 1e-3)


def test_one_unit_with_huge_weights_among_small_ones():
    params = oracle.random_model(*WIDE, 0.1)
    params.weights[5] = 11.5
    params.visible_bias[5] = -135
    expected, moments = oracle.summed(params)
    assert_close(value(params), expected, rtol=2e-6)
    assert_fields_close(value_and_grad(params)[1], moments, 2e-5)


@pytest.mark.optimised
@pytest.mark.slow
def test_many_nearly_silent_units_still_count():
    params = jrbm.RBM(np.full((4000, 9), 0.1), np.full(4000, -17.0), np.zeros(9))
    assert kernel_of(params, is_traced=True) == "Factored"
    expected, _ = oracle.summed(params)
    for function in (jrbm.log_partition, value):
        assert_close(function(params), expected, atol=2e-6, rtol=2e-6)


def test_extreme_biases_in_the_factored_kernel():
    params = oracle.random_model(*WIDE, 0.5)
    params.visible_bias[:3] = [-np.inf, 1e6, -1e9]
    params.hidden_bias[:2] = [-np.inf, 1e6]
    assert_exact(params, 1e-5, rtol=2e-6)


@pytest.mark.parametrize("method", ["auto", "direct"])
def test_slopes_at_a_tie(method):
    zeros = jrbm.RBM(jnp.zeros((3, 2)), jnp.zeros(3), jnp.zeros(2))
    log_z, gradient = jax.value_and_grad(partial(jrbm.log_partition, method=method))(zeros)
    assert_close(log_z, 3.465736)
    assert_fields_close(gradient, (0.25, 0.5, 0.5))


def test_slopes_at_a_tie_in_the_factored_kernel():
    zeros = oracle.random_model(*WIDE, 0)
    assert kernel_of(zeros, is_traced=True) == "Factored"
    log_z, gradient = value_and_grad(zeros)
    assert_close(log_z, sum(WIDE) * np.log(2), rtol=2e-6)
    assert_fields_close(gradient, (0.25, 0.5, 0.5))


@pytest.mark.parametrize("method", ["auto", "direct"])
@pytest.mark.slow
def test_many_tiles_of_an_asymmetric_model(method):
    parts = [oracle.random_model(11, 12, seed=1), oracle.random_model(10, 11, seed=2)]
    log_z = jrbm.log_partition(join(parts), method=method)
    assert_close(log_z, sum(map(oracle.log_z, parts)), rtol=2e-6)


@pytest.mark.parametrize(
    ("name", "log_z", "mean_log_p"),
    [
        ("mnist_784x20", 221.0667896837, -145.119287),
        ("mnist_784x20_stiff", 277.0606995907, -134.083677),
    ],
)
@pytest.mark.optimised
@pytest.mark.slow
def test_reference_models(reference, name, log_z, mean_log_p):
    params = jrbm.load(reference / f"{name}.safetensors")
    assert_close(jrbm.log_partition(params), log_z, rtol=2e-6)
    log_p = jrbm.log_marginal(params, np.load(reference / "mnist_test.npy"))
    assert_close(np.mean(np.float64(log_p)), mean_log_p, atol=1e-4)


@pytest.mark.slow
def test_vmap_over_models_that_need_different_kernels():
    models = [oracle.random_model(*WIDE, scale) for scale in (0.1, 3, 50)]
    broken = models[0].replace(hidden_bias=np.full(12, np.nan, np.float32))
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *models, broken)
    values, gradients = jax.vmap(value_and_grad)(batch)
    for index, params in enumerate(models):
        expected, moments = oracle.summed(params)
        assert_close(values[index], expected, oracle.tolerance(params, expected))
        assert_close(gradients.weights[index], moments[0], atol=5e-4)
    assert np.isnan(values[3])


@pytest.mark.parametrize("second", [jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))])
@pytest.mark.parametrize("shape", [(3, 4), WIDE])
@pytest.mark.slow
def test_second_derivatives(second, shape):
    params = oracle.random_model(*shape, 0.3)

    def with_bias(bias):
        return params.replace(hidden_bias=bias)

    def mean(change):
        _, (_, _, hidden_means) = oracle.summed(with_bias(params.hidden_bias + change))
        return hidden_means

    expected = [(mean(step) - mean(-step)) / 2e-5 for step in 1e-5 * np.eye(shape[1])]
    hessian = jax.jit(second(lambda bias: jrbm.log_partition(with_bias(bias))))
    assert_close(hessian(params.hidden_bias), expected)


@pytest.mark.slow
def test_forward_mode():
    params = oracle.random_model(3, 5)
    assert_fields_close(jax.jacfwd(jrbm.log_partition)(params), oracle.moments(params))


def test_moments_stay_normalised_at_a_large_log_z():
    params = oracle.random_model(*WIDE, 300)
    assert value_and_grad(params)[1].hidden_bias.max() <= 1 + 1e-6


@pytest.mark.slow
def test_an_untraced_call_compiles_only_the_kernel_that_its_weights_need():
    def count(scale, seed=0, shape=(133, 15)):
        params = oracle.random_model(*shape, scale, seed)
        return count_compilations(jrbm.log_marginal, params, np.ones(shape[0]))

    assert count(0.1, shape=(133, 12)) == 0
    assert (count(0.1), count(0.2), count(0.1, seed=1)) == (1, 0, 0)
    assert (count(100), count(200), count(0.3)) == (1, 0, 0)


@pytest.mark.parametrize("function", [jrbm.log_partition, jax.grad(jrbm.log_partition)])
@pytest.mark.slow
def test_memory_is_bounded_at_2_to_the_32_states(function):
    compiled = jax.jit(function).lower(oracle.random_model(784, 32)).compile()
    most_bytes = 2e8 if jax.default_backend() == "cpu" else 2e9
    assert compiled.memory_analysis().temp_size_in_bytes < most_bytes
