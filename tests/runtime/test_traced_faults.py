"""A bad value that cannot raise must come out as NaN, whatever XLA's optimiser makes of the code.

So nothing here compiles quickly, and states come in each dtype, as arguments and as constants.
"""

import dataclasses

import jax
import numpy as np
import pytest

import jrbm
from jrbm.runtime.checks import nan_unless
from tests import oracle

pytestmark = [pytest.mark.slow, pytest.mark.optimised]
KEY = jax.random.key(0)
PARAMS = oracle.random_model(4, 3)
ROWS = np.array([[1, 0, 1, 1], [0, 0, 0, 0]])
DTYPES = [bool, np.uint8, np.float32]


@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_unless_spoils_zeros_and_keeps_the_rest(dtype):
    @jax.jit
    def spoil(valid, rows):
        rows, column = rows.astype(float), valid[:, None]
        flags = column, jax.numpy.broadcast_to(column, rows.shape)
        spoilt = [nan_unless(flag, rows) for flag in flags]
        return *spoilt, jax.numpy.log(jax.numpy.exp(spoilt[0]))

    for answer in spoil(np.array([True, False]), ROWS.astype(dtype)):
        np.testing.assert_allclose(answer, [ROWS[0], [np.nan] * 4], rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (4, 3), (40, 9)])
def test_bad_parameters_and_states(shape):
    params, v, h = oracle.random_model(*shape), np.ones(shape[0]), np.ones(shape[1])
    broken = dataclasses.replace(params, weights=params.weights + np.inf)

    @jax.jit
    def answers(params, v, h):
        means = jrbm.hidden_mean(params, v), jrbm.visible_mean(params, h)
        draws = jrbm.sample_hidden(KEY, params, v), jrbm.sample_visible(KEY, params, h)
        return *means, *draws, jrbm.free_energy(params, v), jrbm.energy(params, v, h)

    for inputs in [(broken, v, h), (broken, 0 * v, 0 * h), (params, 2 * v, 2 * h)]:
        assert all(np.isnan(answer).all() for answer in answers(*inputs))


@pytest.mark.parametrize("dtype", DTYPES)
def test_bad_parameters_with_constant_states(dtype):
    rows, mask = ROWS.astype(dtype), np.array([True, True, False, True])

    @jax.jit
    def answers(params):
        return (
            jrbm.log_marginal(params, rows, log_z=1.0),
            jrbm.log_pseudolikelihood(params, rows),
            jrbm.contrastive_loss(params, rows, rows),
            jrbm.impute(params, rows, mask),
            jrbm.gibbs(KEY, params, rows, observed=mask),
        )

    for answer in answers(dataclasses.replace(PARAMS, weights=PARAMS.weights * np.nan)):
        assert np.isnan(answer).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_bad_mask_spoils_its_row_alone(dtype):
    rows = ROWS.astype(dtype)

    def answers(v, mask):
        return (
            jrbm.log_marginal(PARAMS, v, observed=mask, log_z=1.0)[:, None],
            jrbm.impute(PARAMS, v, mask),
            jrbm.gibbs(KEY, PARAMS, v, observed=mask),
        )

    both = jax.jit(lambda v, mask: answers(v, mask) + answers(rows, mask))
    for bad in ([2, 2, 2, 2], [1, 1, 1, 2], [0, 0, -1, 0]):
        for answer in both(rows, np.array([[1, 0, 1, 0], bad])):
            assert np.isfinite(answer[0]).all()
            assert np.isnan(answer[1]).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_bad_options(dtype):
    @jax.jit
    def answers(v, weights, mask, betas, log_z):
        return (
            jrbm.contrastive_loss(PARAMS, v, v, sample_weight=weights),
            jrbm.init(KEY, 4, 3, data=v, sample_weight=weights).visible_bias,
            jrbm.init(KEY, 4, 3, data=v, observed=mask).visible_bias,
            jrbm.ais(KEY, PARAMS, num_chains=2, betas=betas).log_weights,
            jrbm.log_marginal(PARAMS, v, log_z=log_z),
        )

    options = np.zeros(2, dtype), np.full(4, 2), np.array([0, 1, 0], dtype), np.inf
    for answer in answers(ROWS.astype(dtype), *options):
        assert np.isnan(answer).all()
