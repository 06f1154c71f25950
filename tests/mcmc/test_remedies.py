"""The code in each refusal runs, and answers the question that was refused."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrbm
from tests import oracle
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
P = oracle.random_model(6, 4)
Q = oracle.random_model(6, 4, seed=1)
V = np.array([[1, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 0]])
OBSERVED = np.arange(6) < 3
EVIDENCE = {"v": V, "observed": OBSERVED}
GIVEN = np.arange(6) < 1


def lit(state):
    return state.sum()


def likeliest(**options):
    return jrbm.most_probable(P, layer="visible", **options).visible[..., 0, :]


def mean_draw(**options):
    return jrbm.sample(jax.random.key(0), P, 1000, **options).mean(0)


WITH_OR_WITHOUT_EVIDENCE = {
    "moments": partial(jrbm.moments, P),
    "covariance": partial(jrbm.covariance, P),
    "expectation": partial(jrbm.expectation, lit, P),
    "hidden expectation": partial(jrbm.expectation, lit, P, layer="hidden"),
    "joint entropy": partial(jrbm.entropy, P),
    "visible entropy": partial(jrbm.entropy, P, layer="visible"),
    "most_probable": likeliest,
    "sample": mean_draw,
}
QUESTIONS = {
    **WITH_OR_WITHOUT_EVIDENCE,
    **{
        f"{name} given rows": partial(f, **EVIDENCE) for name, f in WITH_OR_WITHOUT_EVIDENCE.items()
    },
    "log_partition": partial(jrbm.log_partition, P),
    "log_marginal": partial(jrbm.log_marginal, P, V),
    "log_marginal with holes": partial(jrbm.log_marginal, P, **EVIDENCE),
    "log_marginal given": partial(jrbm.log_marginal, P, V, given=GIVEN),
    "free_energy": partial(jrbm.free_energy, P, **EVIDENCE),
    "impute": partial(jrbm.impute, P, **EVIDENCE),
    "hidden_mean": partial(jrbm.hidden_mean, P, **EVIDENCE),
    "hidden entropy": partial(jrbm.entropy, P, layer="hidden"),
    **{
        f"{layer} divergence": partial(jrbm.kl_divergence, P, Q, layer=layer)
        for layer in ("joint", "visible", "hidden")
    },
}
# The same calls with a small budget.
QUICK = SimpleNamespace(**vars(jrbm))
for name in ("anneal", "estimate_log_partition", "estimate_log_marginal"):
    setattr(QUICK, name, partial(getattr(jrbm, name), num_sweeps=40_000))


def run(code):
    names = {"jrbm": QUICK, "jnp": jnp, "params": P, "p": P, "q": Q, "fn": lit, "given": GIVEN}
    names |= {"key": jax.random.key(0), "other_key": jax.random.key(1), "num_samples": 1000}
    names |= EVIDENCE
    *statements, result = code.split("; ")
    exec("\n".join(statements), names)
    return eval(result, names)


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_refusal_gives_code_that_answers_the_same_question(name):
    with pytest.raises(ValueError, match="too large") as refusal:
        QUESTIONS[name](max_units=1)
    answer = run(re.search("`(.+?)`", str(refusal.value))[1])
    if isinstance(answer, jrbm.Estimate):
        answer = answer.log_z
    if isinstance(answer, jrbm.Measured):
        answer = answer.value
    if name.startswith("sample"):
        answer = answer.mean(0)
    exact = QUESTIONS[name]()
    for estimated, expected in zip(jax.tree.leaves(answer), jax.tree.leaves(exact), strict=True):
        assert estimated.shape == expected.shape
        assert_close(estimated, expected, atol=0.06, rtol=0.05)


def test_a_mask_that_jnp_makes_inside_jit_is_told_to_use_numpy():
    def fill(arrays, v):
        return jrbm.impute(P, v, arrays.arange(6) < 5, max_units=1)

    with pytest.raises(ValueError, match="make the mask with NumPy"):
        jax.jit(partial(fill, jnp))(V)
    assert_close(jax.jit(partial(fill, np))(V), jrbm.impute(P, V, np.arange(6) < 5))
