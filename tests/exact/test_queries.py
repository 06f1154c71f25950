import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp

import jrbm
from benchmarks.solvable import join
from jrbm.exact import rows as holes
from tests import oracle
from tests.oracle import M, assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
SHAPES = [(7, 3), (4, 6)]
either_way = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])


def fields(moments):
    return jrbm.RBM(moments.visible_hidden, moments.visible, moments.hidden)


@either_way
@pytest.mark.parametrize("shape", SHAPES)
def test_moments(shape, wrap):
    params = oracle.random_model(*shape)
    params.visible_bias[:2], params.hidden_bias[:2] = [9, -np.inf], [8, 1e9]
    oracle.assert_fields_close(fields(wrap(jrbm.moments)(params)), oracle.moments(params))


def test_moments_under_vmap_and_grad():
    params = oracle.random_model(4, 3)
    batch = jax.tree.map(lambda x: np.stack([x, 0 * x]), params)
    assert_close(jax.vmap(jrbm.moments)(batch).visible, [oracle.moments(params)[1], [0.5] * 4])
    mean = oracle.moments(params)[1][0]
    slope = jax.grad(lambda params: jrbm.moments(params).visible[0])(params)
    assert_close(slope.visible_bias[0], mean * (1 - mean))


@either_way
@pytest.mark.parametrize("shape", SHAPES)
def test_every_mask(shape, wrap):
    params, masks = oracle.random_model(*shape, 1.5), oracle.states(shape[0]) == 1
    params.visible_bias[0] = 9
    rows = np.where(masks, np.random.default_rng(0).integers(2, size=masks.shape), np.nan)
    log_p, means = zip(*map(lambda *row: oracle.given(params, *row), rows, masks), strict=True)
    assert_close(wrap(jrbm.log_marginal)(params, rows, observed=masks), log_p)
    assert_close(wrap(jrbm.impute)(params, rows, masks), means)


def test_nothing_everything_and_one_unit_summed_out():
    params, v = oracle.random_model(7, 3), oracle.states(7)
    assert_close(jrbm.log_marginal(params, v, observed=False), 0)
    assert_close(jrbm.log_marginal(params, v, observed=True), oracle.log_p(params))
    both = jrbm.log_marginal(params, v, observed=[0, 0, 1, 1, 1, 1, 1]).reshape(-1, 2)
    without = jrbm.log_marginal(params, v, observed=[0, 0, 1, 1, 1, 1, 0])[::2]
    assert_close(logsumexp(both, axis=1), without)


def test_masks_broadcast_and_vmap():
    v, masks = oracle.states(2), np.array([[True, False], [False, True]])
    expected = [[oracle.given(M, row, mask)[0] for row in v] for mask in masks]
    assert_close(jrbm.log_marginal(M, v, observed=masks[:, None]), expected)
    assert_close(jax.vmap(lambda mask: jrbm.log_marginal(M, v, observed=mask))(masks), expected)
    assert jrbm.impute(M, v[:0], masks[0]).shape == (0, 2)


def test_a_masked_value_poisons_nothing():
    frame = pd.DataFrame([[1, pd.NA]], dtype="Int64")
    assert_close(jrbm.log_marginal(M, frame, observed=frame.notna()), [-0.92935658])
    assert_close(jrbm.impute(M, [1, 255], [True, False]), [1, 0.66393723])
    slopes = jax.grad(jrbm.log_marginal, (0, 1))(M, jnp.array([1, np.nan]), observed=[True, False])
    chex.assert_tree_all_finite(slopes)


def test_the_gradient_with_holes():
    params, masks = oracle.random_model(7, 3), np.random.default_rng(0).random((300, 7)) < 0.6
    gradient = jax.grad(lambda p: jrbm.log_marginal(p, np.ones(7), observed=masks).mean())(params)
    given = np.mean([oracle.given(params, np.ones(7), mask)[1] for mask in masks], axis=0)
    assert_close(gradient.visible_bias, given - oracle.moments(params)[1])


def test_a_few_holes_in_a_model_too_large_to_enumerate():
    params, rng = oracle.random_model(100, 80, 0.2), np.random.default_rng(0)
    w, b, c = oracle.arrays(params)
    row, observed = rng.integers(2, size=100), rng.permutation(100) >= 12
    completions = np.tile(row, (4096, 1))
    completions[:, ~observed] = oracle.states(12)
    logs = completions @ b + np.logaddexp(0, c + completions @ w).sum(1)
    assert_close(
        jrbm.log_marginal(params, row, observed=observed, log_z=5), logsumexp(logs) - 5, 1e-4
    )
    assert_close(jrbm.impute(params, row, observed), np.exp(logs - logsumexp(logs)) @ completions)


def conditional(params, row, observed):
    w, b, c = oracle.arrays(params)
    log_z, means = oracle.summed(
        jrbm.RBM(w[~observed], b[~observed], c + row[observed] @ w[observed])
    )
    return log_z + b[observed] @ row[observed], means[1]


def test_rows_that_share_a_mask_among_rows_that_do_not(monkeypatch):
    params, rng = oracle.random_model(400, 15, 0.2), np.random.default_rng(0)
    rows = rng.integers(2, size=(12, 400))
    masks = np.array([rng.permutation(400) < 200 for _ in range(3)])[[0] * 4 + [1, 2] + [0] * 6]
    expected = [conditional(params, *row)[0] for row in zip(rows, masks, strict=True)]
    in_batches = jrbm.log_marginal(params, rows, observed=masks, log_z=0)
    monkeypatch.setattr(holes, "_MOST_TERMS_UNINTERRUPTED", 1)
    one_by_one = jrbm.log_marginal(params, rows, observed=masks, log_z=0)
    assert_close([in_batches, one_by_one], [expected] * 2, rtol=2e-6)


@pytest.mark.runs_long
def test_half_of_each_digit_under_the_stiff_model(reference):
    params = jrbm.load(reference / "mnist_784x20_stiff.safetensors")
    digits, top = np.load(reference / "mnist_test.npy")[:100], np.arange(784) < 392
    log_p, filled = (
        jrbm.log_marginal(params, digits, observed=top),
        jrbm.impute(params, digits[:4], top),
    )
    assert ((jrbm.log_marginal(params, digits) < log_p) & (log_p < 0)).all()
    # The oracle takes the hidden states in 256 parts, by fixing eight of the units.
    w, b, c = oracle.arrays(params)
    parts = []
    for fixed in oracle.states(8):
        part = jrbm.RBM(w[:, 8:], b + w[:, :8] @ fixed, c[8:])
        log_weight, means = conditional(part, digits[3], top)
        parts.append((log_weight + c[:8] @ fixed, means))
    logs, means = map(np.array, zip(*parts, strict=True))
    assert_close(log_p[3], logsumexp(logs) - 277.0606995907, atol=5e-4)
    assert_close(filled[3, 392:], np.exp(logs - logsumexp(logs)) @ means, atol=5e-5)


def test_new_masks_compile_nothing(caplog):
    params, rng = oracle.random_model(30, 20, 0.1), np.random.default_rng(0)

    def fill():
        return jrbm.impute(
            params,
            np.ones((300, 30)),
            rng.random((300, 30)).argsort(1) >= rng.integers(9, size=(300, 1)),
        )

    fill()
    with jax.log_compiles():
        fill()
    assert "Compiling" not in caplog.text


def test_an_impossible_row_spoils_no_other():
    params = dataclasses.replace(M, visible_bias=[-np.inf, 0])
    log_p = jrbm.log_marginal(params, [[1, 0], [0, 1], [1, 1]], observed=[[1, 0], [1, 0], [0, 1]])
    assert_close(log_p, [-np.inf, 0, oracle.log_p(params)[1]])


@pytest.mark.parametrize(
    ("observed", "message"),
    [
        ([1, 2], "boolean or 0/1"),
        ([0.5, 1], "boolean or 0/1"),
        ([1, 0, 1], "broadcast"),
        ([0, 1], "NaN"),
    ],
)
def test_bad_masks(observed, message):
    with pytest.raises(ValueError, match=message):
        jrbm.impute(M, [1, np.nan], observed)


def test_bad_traced_rows_are_nan():
    v, masks = np.array([[1, 0], [1, 0], [3, 0]]), np.array([[1, 0], [2, 2], [1, 0]])
    assert np.isnan(jax.jit(jrbm.log_marginal)(M, v, observed=masks)).tolist() == [0, 1, 1]
    assert np.isnan(jax.jit(jrbm.impute)(M, v, masks)).tolist() == [[0, 0], [1, 1], [1, 1]]


def test_a_row_past_the_limit_is_named():
    params, observed = oracle.random_model(60, 50), np.ones((5, 60), bool)
    observed[3, :40] = False
    with pytest.raises(ValueError, match=r"row 3 .*observed=observed"):
        jrbm.impute(params, np.zeros(60), observed)
    with pytest.raises(ValueError, match="traced mask"):
        jax.jit(jrbm.impute)(params, np.zeros(60), observed)


@pytest.mark.parametrize("shape", SHAPES)
def test_samples_pass_a_chi_square_test(shape):
    params = oracle.random_model(*shape)
    params.visible_bias[0] = 5
    v = jrbm.sample(KEY, params, 200_000)
    assert oracle.chi_square_p(v, np.exp(oracle.log_p(params))) > 1e-3


def test_samples_across_many_tiles():
    parts = [oracle.random_model(7, 8, 0.5, seed) for seed in range(3)]
    v = np.asarray(jrbm.sample(KEY, join(parts), 100_000))
    for part, columns in zip(parts, np.split(v, 3, axis=1), strict=True):
        assert oracle.chi_square_p(columns, np.exp(oracle.log_p(part))) > 1e-3
    assert abs(np.corrcoef(v[1:].T, v[:-1].T)[:21, 21:]).max() < 0.015


def test_sample_under_jit_and_vmap():
    biases = np.float32([[3, -3], [-1, 1], [0, np.nan]])

    def draw(bias):
        return jrbm.sample(KEY, jrbm.RBM(np.zeros((2, 3)), bias, np.zeros(3)), 20_000).mean(0)

    means = jax.jit(jax.vmap(draw))(biases)
    assert_close(means[:2], expit(biases[:2]), atol=0.01)
    assert np.isnan(means[2]).all()
