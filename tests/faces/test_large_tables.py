"""The estimator and a schema, where the model is too large for exact sums over holes."""

import jax
import numpy as np
import pandas as pd
import pytest

from jrbm.mcmc.annealing import diagnostics
from jrbm.sklearn import RBMDensity
from tests.oracle import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    kind = random.integers(3, size=150)
    columns = {
        "kind": np.array(list("abc"))[kind],
        "mass": 2 * kind + random.normal(0, 0.5, 150),
        "count": np.round(40 + 6 * kind + random.normal(0, 3, 150)),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def holes(frame):
    rows = frame[:3].copy()
    rows.loc[0, "mass"] = np.nan
    rows.loc[1, ["kind", "mass"]] = np.nan
    return rows


@pytest.fixture(scope="module")
def exact(frame):
    return RBMDensity(4, random_state=0, num_steps=200).fit(frame)


@pytest.fixture(scope="module")
def annealed(exact, tmp_path_factory):
    """The same model, with a limit that no sum over its hidden units meets."""
    path = tmp_path_factory.mktemp("estimator") / "file"
    exact.save(path)
    estimator = RBMDensity.load(path).set_params(max_units=2, num_sweeps=30_000)
    estimator._find_log_z(seed=0)
    return estimator


def test_it_scores_and_fills_rows_with_holes(exact, annealed, holes):
    assert annealed.estimate_.reliable
    error_of_log_z = annealed.log_z_ - exact.log_z_
    assert abs(error_of_log_z) < 4 * annealed.estimate_.stderr
    scores = annealed.score_samples(holes) + error_of_log_z
    assert_close(scores, exact.score_samples(holes), atol=0.1)
    assert_close(annealed.transform(holes), exact.transform(holes), atol=0.1)
    filled = annealed.impute(holes)
    assert_close(filled["mass"], exact.impute(holes)["mass"], atol=0.4)
    pd.testing.assert_frame_equal(filled[2:], holes[2:])
    shares = annealed.predict_column(holes, "kind")
    assert_close(shares, exact.predict_column(holes, "kind"), atol=0.1)
    assert (shares > 0).all()


def test_it_samples_given_some_columns(exact, annealed):
    drawn = annealed.sample(200, given={"kind": "c"})
    assert (drawn["kind"] == "c").all()
    expected = exact.sample(5000, given={"kind": "c"})["mass"]
    assert abs(drawn["mass"].mean() - expected.mean()) < 0.3 * expected.std()


def test_it_warns_of_unreliable_rows_and_samples(annealed, holes, monkeypatch):
    monkeypatch.setattr(diagnostics, "MIN_EFFECTIVE_CHAINS", 10**6)
    for method in (annealed.score_samples, annealed.impute):
        with pytest.warns(RuntimeWarning, match="2 of 3 rows rest on an unreliable.*row 0"):
            method(holes)
    with pytest.warns(RuntimeWarning, match="samples rest on an unreliable"):
        annealed.sample(3)


def test_a_schema_estimates_scores_with_error_bars(exact, holes):
    params = exact.params_
    scores = params.schema.estimate_log_marginal(
        jax.random.key(0), params, holes, max_units=0, num_sweeps=20_000
    )
    assert scores.reliable.all()
    assert (abs(scores.value - exact.score_samples(holes)) < 4 * scores.stderr).all()
    assert scores.mean().stderr < 0.05
