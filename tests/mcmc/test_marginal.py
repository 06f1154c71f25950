from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jrbm
from jrbm.exact import rows as exact_rows
from jrbm.mcmc import marginal
from tests import oracle
from tests.joint import MODELS, Truth, punch
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
estimate = partial(jrbm.estimate_log_marginal, KEY, num_sweeps=20_000)
TRUTH = Truth("b" * 16, 6, 0.8)
ROWS = punch(TRUTH.draw(40), 0.5)
OBSERVED = ~np.isnan(ROWS)


def assert_covers(measured, truth, most_stderr):
    assert np.all(measured.reliable), measured
    assert np.all(measured.stderr < most_stderr), measured
    assert np.all(abs(measured.value - truth) < 4 * measured.stderr), (measured, truth)


@pytest.fixture
def annealed(monkeypatch):
    """It gains an entry for each row, or each traced batch of rows, that is annealed."""
    calls = []
    anneal_row = marginal.anneal_row

    def record(*args):
        calls.append(None)
        return anneal_row(*args)

    monkeypatch.setattr(marginal, "anneal_row", record)
    return calls


def test_rows_that_are_summed_carry_only_the_error_of_log_z(annealed):
    log_p = estimate(TRUTH.params, ROWS, observed=OBSERVED)
    errors = log_p.value - TRUTH.log_p(ROWS)
    assert not annealed
    assert_covers(log_p, TRUTH.log_p(ROWS), 0.03)
    assert np.ptp(errors) < 1e-4
    assert_close(log_p.stderr, np.full(40, log_p.mean().stderr), atol=1e-6)


def test_only_the_dear_rows_are_annealed(annealed):
    rows = ROWS[:3].copy()
    rows[:2] = np.nan_to_num(rows[:2])
    rows[0, :2] = np.nan
    log_p = estimate(TRUTH.params, rows, observed=~np.isnan(rows), max_units=2, log_z=TRUTH.log_z())
    assert len(annealed) == 1
    assert_covers(log_p, TRUTH.log_p(rows), 0.02)
    assert log_p.stderr[:2].max() < 1e-4 < log_p.stderr[2]


def test_many_rows_share_one_program_and_their_error_bars_are_honest(annealed, monkeypatch):
    monkeypatch.setattr(exact_rows, "_MOST_ANNEALED_ROWS_ONE_BY_ONE", 8)
    options = {"max_units": 0, "log_z": TRUTH.log_z(), "num_sweeps": 120_000}
    log_p = estimate(TRUTH.params, ROWS, observed=OBSERVED, data=ROWS, **options)
    assert len(annealed) == 1
    errors = (log_p.value - TRUTH.log_p(ROWS)) / log_p.stderr
    assert 0.6 < np.sqrt(np.mean(errors**2)) < 1.4
    assert_covers(log_p.mean(), TRUTH.log_p(ROWS).mean(), log_p.stderr.mean() / 4)


def test_an_accelerator_anneals_rows_side_by_side(monkeypatch):
    monkeypatch.setattr(exact_rows, "default_device", lambda: SimpleNamespace(platform="gpu"))
    score = partial(estimate, TRUTH.params, observed=OBSERVED, max_units=0, log_z=0.0)
    # Each of the 40 rows has 32 chains, of 16 units.
    assert "f32[40,32,16]" in str(jax.make_jaxpr(score)(ROWS))


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_layer(name):
    joint = MODELS[name]()
    rows = punch(joint.draw(2), 0.5, seed=1)
    log_p = estimate(joint.params, rows, observed=~np.isnan(rows), max_units=0, num_sweeps=4000)
    assert_covers(log_p, joint.log_p(rows), 0.1)


@pytest.mark.parametrize("max_units", [0, 20])
def test_given_needs_no_log_z(max_units):
    given = np.arange(16) < 6
    log_p = estimate(
        TRUTH.params, ROWS[:2], observed=OBSERVED[:2], given=given, max_units=max_units
    )
    expected = TRUTH.log_p(ROWS[:2]) - TRUTH.log_p(np.where(given, ROWS[:2], np.nan))
    assert_covers(log_p, expected, 1e-3 if max_units else 0.03)


def test_an_earlier_estimate_of_log_z_brings_its_error_and_its_verdict():
    rows = TRUTH.draw(3)
    log_z = jrbm.Measured(np.float32(TRUTH.log_z()), np.float32(0.25), np.False_)
    log_p = estimate(TRUTH.params, rows, log_z=log_z)
    assert_close(log_p.value, TRUTH.log_p(rows))
    assert_close(log_p.mean().stderr, 0.25)
    assert not log_p.reliable.any()
    with pytest.raises(ValueError, match="log Z cancels"):
        estimate(TRUTH.params, rows, given=True, log_z=log_z)


def test_an_impossible_row_is_certain():
    params = oracle.M.replace(visible_bias=np.float32([-np.inf, 0]))
    log_p = estimate(params, [1, np.nan], observed=[True, False], max_units=0)
    assert log_p.value == -np.inf
    assert log_p.reliable


def test_traced_rows_and_masks_on_a_mesh_with_a_gradient(cpu_devices):
    mesh = jax.make_mesh((2,), ("devices",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def score(params, rows, observed):
        options = {"max_units": 0, "log_z": TRUTH.log_z(), "mesh": mesh}
        log_p = estimate(params, rows, observed=observed, **options)
        return log_p.value.mean(), log_p

    rows = np.nan_to_num(ROWS[:8])
    gradient, log_p = jax.device_get(score(TRUTH.params, rows, OBSERVED[:8]))
    assert_covers(log_p, TRUTH.log_p(ROWS[:8]), 0.05)
    # With a constant log Z, the gradient in a bias is the mean of its unit given the rows.
    assert_close(gradient.visible_bias, TRUTH.impute(ROWS[:8]).mean(0), atol=0.1)

    rows[3, OBSERVED[3].argmax()] = 7
    _, log_p = jax.device_get(score(TRUTH.params, rows, OBSERVED[:8]))
    assert np.flatnonzero(~log_p.reliable).tolist() == [3]
    assert np.isnan(log_p.value[3])
