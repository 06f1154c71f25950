"""JAX's debugging modes change no result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jrbm
from tests.joint import Truth
from tests.kernels import kernel_of

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
MODES = {"eager": jax.disable_jit, "strict": lambda: jax.numpy_dtype_promotion("strict")}


def fit(params, v, **options):
    options = {"num_steps": 2, "batch_size": 4, "num_chains": 4, "gibbs_steps": 1} | options
    return jrbm.fit(KEY, params, v, **options).params


CALLS = {
    "gradient": lambda p, v, o: jax.value_and_grad(lambda p: jrbm.log_marginal(p, v).sum())(p),
    "holes": lambda p, v, o: (jrbm.log_marginal(p, v, observed=o), jrbm.impute(p, v, o)),
    "moments": lambda p, v, o: (jrbm.moments(p), jrbm.covariance(p)),
    "sample": lambda p, v, o: (jrbm.sample(KEY, p, 3), jrbm.sample(KEY, p, 2, v=v, observed=o)),
    "gibbs": lambda p, v, o: jrbm.gibbs(KEY, p, v, num_steps=2, observed=o),
    "local": lambda p, v, o: (jrbm.conditionals(p, v), jrbm.log_pseudolikelihood(p, v)),
    "questions": lambda p, v, o: (jrbm.entropy(p), jrbm.most_probable(p, k=2)),
    "init": lambda p, v, o: jrbm.init(KEY, p.layer, 2, data=v, observed=o),
    "fit": lambda p, v, o: fit(p, v, observed=o, validation=v, patience=2),
    "tempered": lambda p, v, o: fit(p, v, method="tempered", optimizer=optax.sgd(0.1)),
    "exact": lambda p, v, o: fit(p, v, method="exact", sample_weight=np.arange(len(v))),
    "estimate": lambda p, v, o: (
        jrbm.estimate_log_partition(KEY, p, data=v, num_sweeps=10_000).log_z
    ),
    "ais": lambda p, v, o: jrbm.ais(KEY, p, num_chains=4, betas=[0, 0.5, 1]).log_weights,
}


def inputs(kinds, num_hidden=3, scale=0.5):
    params = jax.tree.map(jnp.asarray, Truth(kinds, num_hidden, scale).params)
    v = np.asarray(jrbm.gibbs(KEY, params, np.zeros((3, len(kinds)), np.uint8)))
    return params, v, np.arange(v.size).reshape(v.shape) % 3 > 0


def assert_same(mode, call, *arguments):
    expected = call(*arguments)
    with MODES[mode]():
        found = call(*arguments)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3, rtol=1e-4, equal_nan=False)


@pytest.mark.parametrize("name", CALLS)
def test_strict_promotion(name):
    assert_same("strict", CALLS[name], *inputs(["g", 3, "b"]))


@pytest.mark.parametrize("name", ["gradient", "sample", "fit", "ais"])
def test_with_jit_disabled(name):
    assert_same("eager", CALLS[name], *inputs("bbb"))


@pytest.mark.parametrize("mode", MODES)
def test_the_factored_kernel(mode):
    params = inputs("b" * 131, 14)[0]
    assert kernel_of(params) == "Factored"
    assert_same(mode, jrbm.log_partition, params)
