"""`vmap` over one leaf alone, at sizes where XLA hands sums to its library of kernels."""

import jax
import numpy as np
import pytest

import jrbm
from tests.joint import Joint
from tests.oracle import assert_close

pytestmark = pytest.mark.slow

MODELS = {"mixed": (["g"] * 20 + [4] * 10 + ["b"] * 70, "b" * 14), "gaussian": ("b" * 16, "g" * 70)}


@pytest.mark.parametrize(("name", "leaf"), [("mixed", "hidden_bias"), ("gaussian", "visible_bias")])
def test_a_batch_gives_what_its_models_do_alone(name, leaf):
    params, rng = (
        Joint(*MODELS[name], 0.1, sheared=name == "mixed").params,
        np.random.default_rng(0),
    )
    v = np.asarray(jrbm.sample(jax.random.key(0), params, 64))
    known = np.arange(v.shape[1]) % 2 == 0

    def answers(bias):
        own = params.replace(**{leaf: bias})
        holes = jrbm.log_marginal(own, v[:2], observed=known)
        return holes, jrbm.moments(own).visible, jrbm.log_pseudolikelihood(own, v)

    # Some units are always on, and so are relabelled.
    biases = np.float32(rng.normal(size=(8, len(getattr(params, leaf)))))
    biases[rng.random(biases.shape) < 0.1] = 6
    batch = jax.jit(jax.vmap(answers))(biases)
    for index in (1, 7):
        for found, expected in zip(batch, answers(biases[index]), strict=True):
            assert_close(found[index], expected, 2e-3, 1e-5)
