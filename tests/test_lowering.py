"""Lowers, and does not run, every function for accelerators."""

import re

import jax
import numpy as np
import pytest

import jrbm
from jrbm import ising
from tests import oracle
from tests.joint import Joint

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
PARAMS = oracle.random_model(40, 24)
V, H = np.ones((4, 40), np.float32), np.ones((4, 24), np.float32)
PAIRS = np.eye(40, 24, dtype=bool)
CALLS = {
    "init": lambda p, v: jrbm.init(KEY, 40, 24, data=v),
    "conditionals": lambda p, v: (jrbm.hidden_mean(p, v), jrbm.visible_mean(p, H)),
    "energies": lambda p, v: (jrbm.energy(p, v, H), jrbm.free_energy(jrbm.transpose(p), H)),
    "log_marginal": jax.grad(lambda p, v: jrbm.log_marginal(p, v).sum()),
    "hessian": jax.hessian(lambda p, v: jrbm.log_partition(p)),
    "moments": lambda p, v: jrbm.moments(p),
    "holes": lambda p, v: (jrbm.impute(p, v, v), jrbm.log_marginal(p, v, observed=v, log_z=0)),
    "sparse": lambda p, v: jrbm.moments(p.replace(connections=PAIRS)),
    "sample": lambda p, v: jrbm.sample(KEY, p, 3),
    "draws": lambda p, v: (jrbm.sample_hidden(KEY, p, v), jrbm.sample_visible(KEY, p, H)),
    "gibbs": lambda p, v: jrbm.gibbs(KEY, p, v, num_steps=3, observed=v),
    "ais": lambda p, v: jrbm.ais(KEY, p, num_chains=3, betas=[0, 0.5, 1]).log_weights,
    "estimate": lambda p, v: jrbm.estimate_log_partition(KEY, p, data=v).log_z,
    "losses": lambda p, v: (jrbm.log_pseudolikelihood(p, v), jrbm.contrastive_loss(p, v, v)),
    "spins": lambda p, v: jrbm.free_energy(jrbm.from_spins(*jrbm.to_spins(p)[:3])[0], v),
    "ising": lambda p, v: jrbm.most_probable(jrbm.from_ising(p.weights[:24])[0], k=2),
    "spin glass": jax.grad(
        lambda p, v: ising.log_partition(ising.Ising(p.weights[:24] + p.weights[:24].T))
    ),
    "annealed spins": jax.grad(
        lambda p, v: (
            ising.anneal(KEY, ising.Ising(p.weights[:6, :6] + p.weights[:6, :6].T)).log_z.value
        )
    ),
    "couplings": jrbm.couplings,
    "local": jrbm.conditionals,
    "covariance": lambda p, v: jrbm.covariance(p),
    "entropy": lambda p, v: (jrbm.entropy(p), jrbm.kl_divergence(p, p, layer="hidden")),
    "expectation": lambda p, v: jrbm.expectation(abs, p, layer="hidden"),
    "most_probable": lambda p, v: jrbm.most_probable(p, k=2),
    "evidence": lambda p, v: jrbm.moments(p, v=v, observed=v),
    "sparse states": lambda p, v: (
        jrbm.sample(KEY, p.replace(connections=PAIRS), 3),
        jrbm.most_probable(p.replace(connections=PAIRS)),
    ),
} | {
    f"fit {method}": lambda p, v, method=method: (
        jrbm.fit(KEY, p, v, num_steps=5, method=method).params
    )
    for method in ("pcd", "cd", "tempered", "exact")
}

EXACT_CALLS = {
    *("log_marginal", "hessian", "moments", "holes", "sparse", "covariance", "entropy"),
    *("expectation", "evidence", "spin glass", "conditionals", "local"),
}


def lower(function, platforms, params=PARAMS):
    """Returns the text of `function(params, V)`, lowered for those platforms."""
    flat = jax.jit(lambda *args: jax.tree.leaves(function(*args)))
    return jax.export.export(flat, platforms=platforms)(params, V).mlir_module()


def assert_full_precision(text):
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def assert_highest_accuracy(text):
    calls = re.findall(r"stablehlo\.(?:exponential|log|logistic)(?:_\w+_one)? .*", text)
    assert calls
    assert all("HIGHEST" in line for line in calls)


@pytest.mark.parametrize("name", CALLS)
def test_every_product_has_full_precision(name):
    text = lower(CALLS[name], ["cuda", "tpu"])
    assert_full_precision(text)
    if name in EXACT_CALLS:
        assert_highest_accuracy(text)


@pytest.mark.parametrize(
    ("kinds", "hidden", "sheared"),
    [
        ("g" * 40, "b" * 24, False),
        ("g" * 40, "b" * 24, True),
        (["g", "b", 3, 2] * 10, "b" * 24, False),
        ("b" * 40, "rd", False),
    ],
    ids=["gaussian", "correlated", "mixed", "rectified"],
)
def test_other_layers_too(kinds, hidden, sheared):
    names = ["gibbs", "losses", "fit pcd"]
    if hidden[0] == "b":
        names.append("log_marginal")
    if kinds[1] == "g":
        names.append("sample")

    def calls(params, v):
        return [CALLS[name](params, v) for name in names]

    params = Joint(kinds, hidden, sheared=sheared).params
    assert_full_precision(lower(calls, ["cuda", "tpu"], params))


@pytest.mark.parametrize("kinds", [["g", "b", 3, 40] * 10, "g" * 40], ids=["mixed", "gaussian"])
def test_no_float64_is_read_as_an_integer_on_a_tpu(kinds, x64):
    def calls(params, v):
        curvature = jax.jvp(jax.grad(jrbm.log_partition), (params,), (params,))
        return curvature, jrbm.sample(KEY, params, 3)

    text = lower(calls, ["tpu"], Joint(kinds, "b" * 24, dtype=np.float64).params)
    assert "xf64>" in text
    assert not re.findall(r"bitcast_convert.*f64>", text)


@pytest.mark.parametrize(("platform", "high_states"), [("cpu", 256), ("cuda", 2048), ("tpu", 2048)])
def test_tiles_suit_the_platform(platform, high_states):
    text = lower(lambda p, v: jrbm.log_partition(p), [platform])
    sizes = re.findall(r"exponential %\d+ .*: tensor<(\d+)x1024xf32>", text)
    assert set(sizes) == {str(high_states)}
    # Only the loops of a CPU read floats as integers.
    assert ("bitcast_convert" in text) == (platform == "cpu")
