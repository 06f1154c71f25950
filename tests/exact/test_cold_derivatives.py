"""Second derivatives of cold RBMs in float32, against tables of every state in float64."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

import jrbm
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
BETAS = np.float32([0.5, 3, 30, 100])


def random_model(kind, num_features, num_hidden, seed=0):
    rng = np.random.default_rng(seed)
    layers = {
        "binary": jrbm.Binary(num_features),
        "categorical": jrbm.Categorical(num_features // 3, 3),
        "gaussian": jrbm.Gaussian(num_features),
    }
    weights = np.float32(rng.normal(size=(num_features, num_hidden)))
    visible_bias = np.float32(rng.normal(size=num_features))
    hidden_bias = np.float32(rng.normal(size=num_hidden))
    return jrbm.RBM(weights, visible_bias, hidden_bias, visible=layers[kind])


def at(params, beta):
    return params.replace(
        weights=beta * params.weights,
        visible_bias=beta * params.visible_bias,
        hidden_bias=beta * params.hidden_bias,
    )


def table(params, kind, beta):
    """For each hidden state: its probability, and the first two derivatives of its log weight.

    The derivatives are in log β's direction, which is to say times β and β².
    """
    h = np.array(list(itertools.product([0.0, 1.0], repeat=len(params.hidden_bias))))
    inputs = float(beta) * (
        h @ np.float64(params.weights).T + np.float64(params.visible_bias)[None]
    )
    own = float(beta) * h @ np.float64(params.hidden_bias)
    if kind == "binary":
        normalisers = np.logaddexp(0, inputs)
        means = expit(inputs) * inputs
        variances = expit(inputs) * expit(-inputs) * inputs**2
    elif kind == "categorical":
        inputs = inputs.reshape(len(h), -1, 3)
        normalisers = np.logaddexp.reduce(inputs, 2)
        means = (softmax(inputs, 2) * inputs).sum(2)
        variances = (softmax(inputs, 2) * (inputs - means[:, :, None]) ** 2).sum(2)
    else:
        normalisers, means, variances = inputs**2 / 2, inputs**2, inputs**2
    return softmax(own + normalisers.sum(1)), own + means.sum(1), variances.sum(1)


def heat_capacity(params, kind, beta):
    p, first, second = table(params, kind, beta)
    return p @ ((first - p @ first) ** 2 + second)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("binary", (12, 6)),
        ("binary", (131, 11)),
        ("categorical", (24, 6)),
        ("categorical", (132, 11)),
        ("gaussian", (40, 13)),
    ],
)
def test_the_heat_capacity_at_every_temperature(kind, shape):
    @jax.jit
    def found(params, beta):
        return beta**2 * jax.grad(jax.grad(lambda b: jrbm.log_partition(at(params, b))))(beta)

    # A Gaussian layer's log weights grow as β².
    betas = np.sqrt(BETAS) if kind == "gaussian" else BETAS
    for seed, beta in itertools.product(range(3), betas):
        params = random_model(kind, *shape, seed)
        assert_close(found(params, beta), heat_capacity(params, kind, beta), 2e-3, 2e-3)


@pytest.mark.parametrize("layer", ["joint", "hidden"])
def test_the_gradient_of_entropy_in_beta(layer):
    @jax.jit
    def found(params, beta):
        return -beta * jax.grad(lambda b: jrbm.entropy(at(params, b), layer=layer))(beta)

    for seed, beta in itertools.product(range(3), BETAS):
        params = random_model("binary", 131, 10, seed)
        expected = heat_capacity(params, "binary", beta)
        if layer == "hidden":
            p, first, _ = table(params, "binary", beta)
            expected = p @ (np.log(p + 1e-300) * (first - p @ first))
        assert_close(found(params, beta), expected, 1e-2, 2e-3)


@pytest.mark.parametrize("shape", [(5, 3), (131, 11)])
def test_second_derivatives_through_a_scan(shape):
    params = random_model("binary", *shape)

    def total(betas):
        return jax.lax.map(lambda beta: jrbm.log_partition(at(params, beta)), betas).sum()

    # At β = 0 every input is 0, where softplus needs its own rule.
    found = jax.jit(jax.grad(lambda betas: (jax.grad(total)(betas)).sum()))(np.float32([0, 0.5]))
    expected = [heat_capacity(params, "binary", beta) / beta**2 for beta in (1e-9, 0.5)]
    assert_close(found, expected, 0, 1e-4)
