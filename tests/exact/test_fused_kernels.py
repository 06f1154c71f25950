"""The forms of the kernels that accelerators get, run on any device against float64."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jrbm
from tests import oracle
from tests.kernels import kernel_of, plan_of
from tests.oracle import assert_close, assert_fields_close

pytestmark = pytest.mark.slow

# It is just wide enough for a fast kernel, with a number of columns that needs padding.
BINARY = jrbm.Binary(131)
NUM_HIDDEN = 11


@pytest.fixture(autouse=True)
def fused_forms_in_two_tiles(monkeypatch):
    monkeypatch.setenv("JRBM_TILES", "fused=1,state_bits=10")


def random_model(layer, scale, seed=0, dtype=np.float32):
    params = oracle.random_model(layer.num_features, NUM_HIDDEN, scale, seed, dtype)
    return params.replace(visible=layer)


def by_category(params, inputs):
    """Returns inputs shaped `(states, columns, categories)`. A binary unit's second is 0."""
    if isinstance(params.visible, jrbm.Binary):
        return np.stack([inputs, np.zeros_like(inputs)], axis=2)
    return inputs.reshape(len(inputs), params.visible.num_columns, -1)


def log_weights_and_logits(params):
    w, b, c = oracle.arrays(params)
    h = oracle.states(NUM_HIDDEN)
    logits = by_category(params, b + h @ w.T)
    return np.where(h == 1, c, 0).sum(1) + logsumexp(logits, axis=2).sum(1), logits


def in_float64(params, change):
    """Returns log Z, its gradient, and the product of its Hessian with `change`."""
    h = oracle.states(NUM_HIDDEN)
    log_weights, logits = log_weights_and_logits(params)
    p = softmax(log_weights)
    means = softmax(logits, axis=2)

    w_change, b_change, c_change = oracle.arrays(change)
    logit_changes = by_category(params, b_change + h @ w_change.T)
    normaliser_changes = (means * logit_changes).sum(2, keepdims=True)
    mean_changes = means * (logit_changes - normaliser_changes)
    log_weight_changes = h @ c_change + normaliser_changes.sum((1, 2))
    p_changes = p * (log_weight_changes - p @ log_weight_changes)

    def moments(p, weighted_means):
        width = params.visible.num_features // params.visible.num_columns
        features = weighted_means[:, :, :width].reshape(len(h), -1)
        return features.T @ h, features.sum(0), p @ h

    gradient = moments(p, p[:, None, None] * means)
    product = moments(p_changes, p_changes[:, None, None] * means + p[:, None, None] * mean_changes)
    return logsumexp(log_weights), gradient, product


def with_a_unit_in_doubt(params):
    """Makes both states of one hidden unit likely, so that large weights keep some curvature."""
    log_weights, _ = log_weights_and_logits(params)
    if_off, if_on = log_weights.reshape(2, -1).max(1)
    params.hidden_bias[0] += if_off - if_on
    return params


@jax.jit
def derivatives(params, change):
    value_and_grad = jax.value_and_grad(jrbm.log_partition)
    (log_z, gradient), (_, product) = jax.jvp(value_and_grad, (params,), (change,))
    return log_z, gradient, product


def assert_exact(params, atol):
    change = random_model(params.visible, 1.0, seed=1, dtype=params.weights.dtype)
    log_z, gradient, product = derivatives(params, change)
    true_log_z, true_gradient, true_product = in_float64(params, change)
    assert_close(log_z, true_log_z, oracle.tolerance(params, true_log_z))
    assert_fields_close(gradient, true_gradient, atol)
    assert_fields_close(product, true_product, 10 * atol * max(1, abs(true_product[0]).max()))


@pytest.mark.optimised
@pytest.mark.parametrize("scale", [0, 0.01, 0.3, 1, 1.5, 2, 3, 6, 30])
def test_binary_units_at_every_scale(scale):
    assert_exact(with_a_unit_in_doubt(random_model(BINARY, scale)), 2e-5 * max(1, scale))


@pytest.mark.optimised
def test_the_ends_of_the_factored_range():
    for weight, middle in itertools.product([1.75, -1.75, 1.85], [-100, -40, 0, 40]):
        params = jrbm.RBM(
            weights=np.full((131, NUM_HIDDEN), weight, np.float32),
            visible_bias=np.full(131, middle - 6 * weight, np.float32),
            hidden_bias=np.full(NUM_HIDDEN, -131 * weight if middle >= 0 else 0, np.float32),
            visible=BINARY,
        )
        assert_exact(params, 1e-3)


@pytest.mark.optimised
@pytest.mark.parametrize("weight", [9.9, 14, -1e9])
def test_one_unit_with_huge_weights_among_small_ones(weight):
    params = random_model(BINARY, 0.1)
    params.weights[5] = weight
    params.visible_bias[5] = -10 * max(weight, 0)
    assert_exact(params, 2e-5)


@pytest.mark.optimised
@pytest.mark.parametrize("scale", [0.5, 6])
def test_extreme_biases(scale):
    params = random_model(BINARY, scale)
    params.visible_bias[:3] = [-np.inf, 1e6, -1e9]
    params.hidden_bias[:2] = [-np.inf, 1e6]
    assert_exact(params, 1e-4)


@pytest.mark.runs_long
def test_many_nearly_silent_units_still_count():
    params = jrbm.RBM(np.full((4000, 9), 0.1), np.full(4000, -17.0), np.zeros(9))
    assert kernel_of(params) == "Fused"
    log_z, _ = oracle.summed(params)
    assert_close(jrbm.log_partition(params), log_z, atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("layer", [BINARY, jrbm.Categorical(27, 5)], ids=str)
def test_float64(layer, x64):
    for scale in (0.01, 1, 10, 20, 40, 300):
        assert_exact(with_a_unit_in_doubt(random_model(layer, scale, dtype=np.float64)), 1e-9)


@pytest.mark.parametrize("layer", [jrbm.Categorical(27, 5), jrbm.Categorical(9, 33)], ids=str)
def test_few_categories_and_many_at_every_scale(layer):
    assert kernel_of(random_model(layer, 1.0), is_traced=True) == "Categorical"
    for scale in (0.01, 1, 6, 10, 30):
        assert_exact(with_a_unit_in_doubt(random_model(layer, scale)), 2e-5 * max(1, scale))


def test_the_form_follows_the_weights():
    def is_factored(scale):
        (kernel,) = plan_of(oracle.random_model(131, 14, scale)).kernels
        return bool(kernel.is_factored)

    assert [is_factored(scale) for scale in (0.3, 1, 6)] == [True, True, False]


def test_a_batch_of_models_that_need_different_forms():
    models = [random_model(BINARY, scale) for scale in (0.1, 30)]
    broken = models[0].replace(weights=np.full((131, NUM_HIDDEN), np.nan, np.float32))
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *models, broken)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(jrbm.log_partition)))(batch)
    for index, params in enumerate(models):
        log_z, moments = oracle.summed(params)
        assert_close(values[index], log_z, oracle.tolerance(params, log_z))
        assert_close(gradients.weights[index], moments[0], atol=5e-4)
    assert np.isnan(values[2])


@pytest.mark.parametrize("scale", [0.3, 6])
def test_on_a_mesh_under_strict_promotion(scale, cpu_devices):
    params = oracle.random_model(67, 13, scale)
    assert kernel_of(params, num_devices=2) == "Fused"
    mesh = jax.make_mesh((2,), ("tiles",), devices=jax.devices("cpu"))
    with jax.numpy_dtype_promotion("strict"):
        means = jrbm.moments(params, mesh=mesh)
    _, (visible_hidden, _, _) = oracle.summed(params)
    assert_close(means.visible_hidden, visible_hidden, 1e-5 * max(1, scale))
