"""Data whose modes Gibbs sweeps cannot cross: the jumps between them, and the check at the end."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import jrbm
from benchmarks import solvable
from tests import oracle
from tests.oracle import assert_close
from tests.train.shared import SPY

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
BOTH = np.repeat([[0], [1]], 16, axis=1)
STILL = {"num_steps": 200, "optimizer": SPY, "center": False, "num_chains": 100, "gibbs_steps": 2}


def two_phases(lead):
    """All units off and all units on, of which the second is about `lead` nats heavier."""
    return solvable.equal_weights(16, 1 + lead / 256, -8)[0]


def test_jumps_give_each_mode_its_own_share_and_plain_chains_do_not():
    params = two_phases(1.5)
    exact = oracle.summed(params)[1][1] - 0.5
    jumping = jrbm.fit(KEY, params, BOTH, **STILL)
    plain = jrbm.fit(KEY, params, BOTH, method="pcd", **STILL)
    assert_close(jumping.state.optimizer.visible_bias / 200, exact, atol=0.03)
    assert abs(plain.state.optimizer.visible_bias / 200 - exact).min() > 0.15
    assert not jumping.collapsed


@pytest.mark.parametrize("rows", [BOTH, BOTH[:1]], ids=["lost", "invented"])
def test_a_collapse_is_reported_with_its_remedy(rows):
    with pytest.warns(RuntimeWarning, match="lost a mode.*no method named.*tempered"):
        result = jrbm.fit(KEY, two_phases(12), rows, method="pcd", **STILL)
    assert "collapsed=True" in repr(result)


@pytest.mark.parametrize("max_units", [32, 8], ids=["exact", "chains"])
def test_a_small_mode_that_takes_the_mass_is_reported(max_units):
    """The large mode keeps a quarter of its share, so only the small one's gain shows."""
    rows = BOTH.repeat([92, 8], axis=0)
    options = {"method": "pcd", "max_units": max_units}
    with pytest.warns(RuntimeWarning, match="far too much mass"):
        jrbm.fit(KEY, two_phases(1.2), rows, **options, **STILL)
    assert not jrbm.fit(KEY, two_phases(-2.44), rows, **options, **STILL).collapsed


def test_a_traced_run_says_so_in_its_result():
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), two_phases(0), two_phases(-12))
    result = jax.vmap(lambda params: jrbm.fit(KEY, params, BOTH, **STILL))(batch)
    assert result.collapsed.tolist() == [False, True]


@pytest.mark.parametrize("options", [{"method": "exact"}, {}], ids=["exact", "default"])
@pytest.mark.runs_long
def test_a_cold_ising_torus_keeps_both_phases(options):
    v, log_p = solvable.ising_table(4, 1.5)
    data = v[np.random.default_rng(0).choice(len(v), 20_000, p=np.exp(log_p))]
    for key in jax.random.split(KEY, 2):
        result = jrbm.fit(key, jrbm.init(key, 16, 16, data=data), data, num_steps=1500, **options)
        w, b, c = oracle.arrays(result.params)
        logs = v @ b + np.logaddexp(0, c + v @ w).sum(1)
        assert np.exp(log_p) @ (log_p - logs + logsumexp(logs)) < 0.15


@pytest.mark.parametrize(("num_hidden", "is_exact"), [(8, True), (30, False)])
def test_the_default_enumerates_only_where_that_is_cheap(num_hidden, is_exact):
    start = jrbm.init(KEY, 40, num_hidden)
    history = jrbm.fit(KEY, start, np.eye(40), num_steps=2).history
    assert (history.log_likelihood is not None) == is_exact
    assert np.isfinite(history.flip_rate).all()
