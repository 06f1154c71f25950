"""No result depends on where a real column's zero lies, or on its unit."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jrbm
from jrbm.__main__ import main
from tests.joint import Joint
from tests.oracle import assert_close

KEY = jax.random.key(0)
FAR = jrbm.RBM([[0]], [0], [0], jrbm.Gaussian(1, loc=1e7, log_scale=np.log(0.1)))
NEAR_FAR = np.array([[1e7 + 0.4], [1e7 + 0.6]])


def answers(params, other, rows, shift, factor):
    """Each result for a first column that is `shift + factor·x`, taken back to the units of x."""
    first = np.array([1.0, 0, 0])
    stretch, offset = np.append(factor, np.ones(4)), np.append(shift, np.zeros(4))

    def moved(model):
        part, labels = model.visible.layers
        loc, log_scale = part.loc * stretch[:2] + offset[:2], part.log_scale + np.log(stretch[:2])
        part = jrbm.Gaussian(2, loc=loc, log_scale=log_scale, shear=part.shear)
        return model.replace(visible=jrbm.Mixed(part, labels))

    def back(x):
        return (np.float64(x) - offset[: x.shape[-1]]) / stretch[: x.shape[-1]]

    params, rows, known = moved(params), rows * stretch[:3] + shift * first, first == 0
    start = jrbm.init(KEY, params.layer, 2, data=rows, scale=0.5)
    unit_free = [
        jrbm.log_marginal(params, rows) + np.log(factor),
        jrbm.log_marginal(params, rows, observed=known),
        jrbm.log_marginal(params, rows, observed=~known) + np.log(factor),
        jrbm.log_marginal(start, rows) + np.log(factor),
        jrbm.log_pseudolikelihood(params, rows) + np.log(factor),
        jrbm.hidden_mean(params, rows),
        jrbm.entropy(params) - np.log(factor),
        jrbm.kl_divergence(params, moved(other)),
        jrbm.covariance(params) / np.outer(stretch, stretch),
        jrbm.contrastive_loss(params, rows[:2], rows[2:]),
    ]
    in_units = [
        jrbm.impute(params, rows, known),
        jrbm.conditionals(params, rows),
        jrbm.moments(params).visible,
        jrbm.sample(KEY, params, 5),
        jrbm.gibbs(KEY, params, rows, observed=known),
        jrbm.most_probable(params).visible,
    ]
    return unit_free, list(map(back, in_units))


@given(
    seed=st.integers(0, 1000),
    sheared=st.booleans(),
    power=st.integers(-60, 60),
    steps=st.integers(-(2**12), 2**12),
)
def test_shifting_or_scaling_a_column_changes_results_as_the_mathematics_says(
    seed, sheared, power, steps
):
    models = [Joint(["g", "g", 3], "bb", seed=seed + n, sheared=sheared) for n in (0, 1)]
    for model in models:  # So that the shifted `loc` is a float32 too.
        model.visible.loc = np.round(model.visible.loc * 8) / 8
    rows = models[0].draw(8) + np.random.default_rng(seed).normal(0, 0.1, (8, 3)) * [1, 1, 0]
    arguments = models[0].params, models[1].params, rows
    before, after = answers(*arguments, 0, 1), answers(*arguments, steps * 2.0**power, 2.0**power)
    for found, expected in zip(after[0], before[0], strict=True):
        assert_close(found, expected, 2e-4, 2e-5)
    for found, expected in zip(after[1], before[1], strict=True):
        assert_close(found, expected, 1e-4 + abs(steps) * 2**-22)  # A result is rounded, too.


def test_a_divergence_far_from_zero():
    p, q = (jrbm.RBM([[0]], [b], [0], jrbm.Gaussian(1, loc=1e7)) for b in (0, 0.4))
    assert_close(jrbm.kl_divergence(p, q), 0.08)


def test_a_divergence_never_rounds_below_zero():
    for seed in range(10):
        params = Joint("b" * 300, "bbb", 3, seed).params
        assert 0 <= jrbm.kl_divergence(params, params) < 0.01


def test_wide_rows_are_centred_before_they_are_rounded(tmp_path, capsys):
    assert_close(jrbm.log_marginal(FAR, NEAR_FAR), [-6.616, -16.616], 1e-3)
    start = jrbm.init(KEY, jrbm.Gaussian(1), 1, data=NEAR_FAR, scale=0)
    assert_close(jrbm.log_marginal(start, NEAR_FAR), -np.log(0.02 * np.pi * np.e) / 2, 1e-3)
    jrbm.save(tmp_path / "m", FAR)
    np.save(tmp_path / "v.npy", NEAR_FAR)
    (tmp_path / "v.csv").write_text("10000000.4\n10000000.6\n")
    for name in ("v.npy", "v.csv"):
        assert main([str(tmp_path / "m"), str(tmp_path / name), "--json"]) == 0
        assert_close(json.loads(capsys.readouterr().out)["mean_log_p"], -11.616, 1e-3)


def test_a_dtype_that_cannot_tell_says_so():
    for call in (lambda: jrbm.log_marginal(FAR, np.float32(NEAR_FAR)), lambda: jrbm.moments(FAR)):
        with pytest.raises(ValueError, match="precision"):
            call()
    assert np.isnan(jax.jit(jrbm.log_marginal)(FAR, NEAR_FAR)).all()


def test_a_huge_deviation_is_no_divergence():
    rows = 1e25 * np.random.default_rng(0).normal(size=(50, 1))
    params = jrbm.init(KEY, jrbm.Gaussian(1), 1, data=rows, scale=0)
    expected = -np.log(2 * np.pi * np.e * rows.var()) / 2
    assert_close(jrbm.log_marginal(params, rows).mean(), expected, 1e-3)


def test_a_shear_with_known_values():
    layer = jrbm.Gaussian(2, shear=[[0, 0], [-0.8, 0]])
    params = jrbm.RBM([[0.5], [-0.25]], [0, 0], [0], layer)
    assert_close(jrbm.log_marginal(params, [1, 2]), -3.03405904)
    assert_close(jrbm.log_marginal(params, [np.nan, 2], observed=[False, True]), -2.2870727)
    assert_close(jrbm.impute(params, [np.nan, 2], [False, True]), [1.22416228, 2])
    upper = params.replace(visible=jrbm.Gaussian(2, shear=[[5, 7], [-0.8, 9]]))
    assert_close(jrbm.log_marginal(upper, [1, 2]), -3.03405904)


def test_a_correlated_start_is_the_best_normal():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 3)) + 100
    params = jrbm.init(KEY, jrbm.Gaussian(3), 1, data=rows, scale=0, correlated=True)
    assert_close(jrbm.covariance(params), np.cov(rows.T, ddof=0), 1e-3, 1e-3)


@pytest.mark.slow
def test_gradients_in_the_states_are_right_or_raise():
    truth = Joint(["g", "g", 3], "bb", sheared=True)
    row, step = truth.draw(1)[0], np.array([1e-5, 0, 0])

    def mean(v):
        return truth.given(v * [1, np.nan, 1]).moments()[0][1]

    slopes = jax.grad(lambda v: jrbm.conditionals(truth.params, v)[1])(np.float32(row))
    assert_close(slopes[0], (mean(row + step) - mean(row - step)) / 2e-5, 1e-4)
    assert np.isnan(slopes[2])
    with pytest.raises(ValueError, match="codes have no gradient"):
        jax.grad(jrbm.free_energy, 1)(Joint([3, 3], "b").params, np.float32([0, 1]))
