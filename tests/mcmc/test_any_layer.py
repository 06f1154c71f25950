import jax
import numpy as np
import pytest
from scipy.special import softmax

import jrbm
from tests.joint import Truth, punch
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


def test_ais_is_unbiased_and_so_is_its_gradient(truth):
    def estimate(params):
        base = np.linspace(-0.5, 0.5, len(truth.b))
        result = jrbm.ais(
            KEY, params, num_chains=50_000, betas=np.linspace(0, 1, 12), base_logits=base
        )
        return jax.nn.logsumexp(result.log_weights) - np.log(50_000), result

    (log_z, result), gradient = jax.jit(jax.value_and_grad(estimate, has_aux=True))(truth.params)
    assert_close(log_z, truth.log_z(), atol=0.02)
    assert_close(gradient.weights, truth.gradient()[0], atol=0.04)
    assert not np.any(jax.tree.leaves(gradient.visible))
    mean = softmax(result.log_weights) @ result.visible
    assert_close(mean, truth.draw(100_000).mean(0), atol=0.06)


@pytest.mark.parametrize("kinds", [["g", 3, "b", 5, 1] * 5, [4, 4]], ids=["mixed", "narrow"])
def test_the_estimate(kinds):
    truth = Truth(kinds, 8, 0.5)
    truth.b[1] = -np.inf
    truth.loc[0] = 1e4
    data = punch(truth.draw(200), 0.1)
    options = {"data": data, "observed": ~np.isnan(data)} if truth.real else {}
    result = jrbm.estimate_log_partition(KEY, truth.params, num_sweeps=60_000, **options)
    assert result.reliable
    assert abs(result.log_z - truth.log_z()) < 3.5 * result.stderr < 0.2
