"""Every exact answer is right, or says that its dtype cannot resolve it."""

from functools import partial

import jax
import numpy as np
import pytest

import jrbm
from tests.joint import Truth
from tests.oracle import M, assert_close

pytestmark = pytest.mark.slow
HARD = M.replace(weights=np.array([[1e7, -2], [0.5, 3]], np.float32))


def test_a_hard_constraint_is_refused_in_float32():
    for call in (jrbm.moments, lambda params: jrbm.log_marginal(params, [1, 0])):
        with pytest.raises(ValueError, match="float64"):
            call(HARD)
    assert np.isnan(jax.jit(jrbm.log_marginal)(HARD, np.array([1, 0])))
    assert np.isnan(jax.jit(jax.grad(jrbm.log_partition))(HARD).weights).all()


def test_a_hard_constraint_in_float64(x64):
    log_p = jrbm.log_marginal(jax.tree.map(np.float64, HARD), [[1, 0], [1, 1]])
    assert_close(np.exp(log_p), [0.301, 0.699], atol=1e-3)


def test_evidence_of_probability_zero():
    params = M.replace(visible_bias=np.array([-np.inf, -1]))
    with pytest.raises(ValueError, match="probability 0"):
        jrbm.impute(params, [1, 0], [True, False])
    assert np.isnan(jax.jit(lambda v: jrbm.impute(params, v, [True, False]))(np.array([1, 0]))[1])


def awkward(kinds, seed):
    """Returns a small model that may have heavy tails, huge entries, or two equal hidden units."""
    truth = Truth(kinds, 3, seed=seed)
    random = np.random.default_rng(seed)
    if seed % 3 == 0:
        truth.w = truth.stored(random.standard_cauchy(truth.w.shape) * 3)
    for _ in range(random.integers(3)):
        field = [truth.w, truth.w, truth.b, truth.c][random.integers(4)]
        huge = np.float32(random.choice([-1, 1]) * 10 ** random.uniform(1, 9))
        field.flat[random.integers(field.size)] = huge
    if seed % 4 == 0:
        truth.w[:, 1] = truth.w[:, 0]
        truth.c[1] = truth.c[0]
    return truth


@pytest.mark.parametrize("kinds", ["bbbb", [3, 3], "ggg", ["g", 3, "b"]], ids=str)
def test_awkward_models_are_right_or_flagged(kinds):
    answered = []
    for seed in range(60):
        truth = awkward(kinds, seed)
        params = truth.params
        rows = truth.stored(truth.draw(3, seed))
        holed = rows.copy()
        holed[:, 0] = np.nan
        seen = ~np.isnan(holed)
        _, _, hidden_means = truth.moments()
        cases = [
            (jrbm.log_partition, truth.log_z()),
            (partial(jrbm.log_marginal, v=rows), truth.log_p(rows)),
            (partial(jrbm.log_marginal, v=holed, observed=seen), truth.log_p(holed)),
            (partial(jrbm.impute, v=holed, observed=seen), truth.impute(holed)),
            (lambda params: jrbm.moments(params).hidden, hidden_means),
            (partial(jrbm.expectation, abs, layer="hidden"), hidden_means),
        ]
        for number, (function, expected) in enumerate(cases):
            try:
                actual = function(params)
            except ValueError as error:
                if "float64" not in str(error):
                    raise
                answered.append(False)
                continue
            answered.append(True)
            # The bound that docs/method.md states.
            np.testing.assert_allclose(actual, expected, 1e-3, 2**-4, err_msg=f"{seed=} {number=}")
    assert 0.5 < np.mean(answered) < 1
