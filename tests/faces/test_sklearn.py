import dataclasses
import datetime
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from safetensors.numpy import load_file
from scipy.special import expit
from sklearn import clone, config_context
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer
from sklearn.utils.estimator_checks import check_estimator

import jrbm
from jrbm.sklearn import RBMDensity
from tests import oracle
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
# test_notices.py tests that warning.
with_odd_cells = pytest.mark.filterwarnings("ignore:Some cells are not among")
ROWS = np.array([[1, 1, 0, 0], [0, 0, 1, 0]] * 10)


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    kind = random.integers(3, size=120)
    columns = {
        "kind": np.array(list("abc"))[kind],
        "mass": np.exp(kind + random.normal(0, 0.3, 120)),
    }
    table = pd.DataFrame(columns | {"big": kind == 2, "id": range(120)}, index=range(240, 0, -2))
    return table.assign(mass=table["mass"].mask(table["id"] % 9 == 0))


@pytest.fixture(scope="module")
def model(frame):
    return RBMDensity(3, random_state=0, num_steps=600, ignore=["id"]).fit(frame)


@with_odd_cells
def test_scikit_learns_own_checks():
    results = check_estimator(RBMDensity(2, num_steps=2), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


@with_odd_cells
def test_scores_are_a_normalised_density(model):
    mass = np.sinh(np.linspace(-9, 9, 2001))
    assert "warped" in repr(model.schema_)
    density = sum(
        np.exp(model.score_samples(pd.DataFrame({"big": big, "mass": mass, "kind": kind})))
        for kind in "abc"
        for big in (False, True)
    )
    assert_close(np.trapezoid(density, mass), 1, atol=1e-3)


def test_classes_and_hidden_means_follow_from_the_scores(model, frame):
    joint = np.exp([model.score_samples(frame.assign(kind=kind)) for kind in "abc"]).T
    shares = model.predict_column(frame.drop(columns="kind"), "kind")
    assert_close(shares, joint / joint.sum(1, keepdims=True), atol=1e-4)
    assert (np.array(list("abc"))[shares.argmax(1)] == frame["kind"]).mean() > 0.85
    assert (model.predict_column(frame, "big").argmax(1) == frame["big"]).all()
    each = np.array([model.transform(frame.assign(kind=kind)) for kind in "abc"])
    mixed = np.einsum("nk,knh->nh", shares, each)
    assert_close(model.transform(frame.assign(kind=None)), mixed, atol=1e-4)
    with pytest.raises(ValueError, match="'mass' is a measurement"):
        model.predict_column(frame, "mass")


def test_impute_changes_the_holes_alone(model, frame):
    holed = frame.assign(kind=frame["kind"].mask(frame["id"] % 9 == 1)).iloc[:, ::-1]
    filled = model.impute(holed)
    assert filled.notna().all().all()
    pd.testing.assert_frame_equal(filled.mask(holed.isna()), holed, check_exact=True)
    other = pl.DataFrame({name: [x if x == x else None for x in holed[name]] for name in holed})
    assert model.impute(other).to_dict(as_series=False) == filled.to_dict("list")
    assert model.sample(5).dtypes.equals(frame.dtypes.drop("id"))


def test_a_search_over_a_pipeline_prefers_the_trained_model():
    pipeline = make_pipeline(Binarizer(), RBMDensity(2, random_state=0))
    search = GridSearchCV(pipeline, {"rbmdensity__num_steps": [1, 500]}, cv=2).fit(ROWS)
    assert search.best_params_ == {"rbmdensity__num_steps": 500}
    params = search.best_estimator_[-1].params_
    assert_close(search.score_samples(ROWS[:2]), oracle.log_p(params)[[12, 2]], atol=1e-4)
    means = expit(ROWS @ np.asarray(params.weights) + np.asarray(params.hidden_bias))
    assert_close(search.transform(scipy.sparse.csr_array(ROWS)), means)


def test_an_unreliable_estimate_warns(tmp_path):
    model = RBMDensity(2, random_state=0, num_steps=5, max_units=1, num_sweeps=10_000).fit(ROWS)
    assert_close(model.score_samples(ROWS[:1]), oracle.log_p(model.params_)[[12]], atol=0.1)
    assert model.sample(3).shape == (3, 4)
    model.estimate_ = dataclasses.replace(model.estimate_, reliable=False)
    with pytest.warns(RuntimeWarning, match="unreliable"):
        scores = model.score_samples(ROWS)

    model.save(tmp_path / "m")
    loaded = RBMDensity.load(tmp_path / "m")
    with pytest.warns(RuntimeWarning, match="unreliable"):
        np.testing.assert_array_equal(loaded.score_samples(ROWS), scores)
    np.testing.assert_array_equal(loaded.sample(3), model.sample(3))


def test_a_saved_estimator_gives_the_same_answers(model, frame, tmp_path):
    model.save(tmp_path / "m")
    loaded = RBMDensity.load(tmp_path / "m")
    assert loaded.get_params() == model.get_params()
    assert list(loaded.feature_names_in_) == list(frame)
    assert loaded.params_.schema == loaded.schema_ == model.schema_
    np.testing.assert_array_equal(loaded.score_samples(frame), model.score_samples(frame))
    pd.testing.assert_frame_equal(loaded.impute(frame), model.impute(frame))
    pd.testing.assert_frame_equal(loaded.sample(5), model.sample(5))
    assert list(loaded.get_feature_names_out()) == list(model.get_feature_names_out())


def test_any_model_file_with_a_schema_loads_as_an_estimator(model, frame, tmp_path):
    jrbm.save(tmp_path / "m", model.params_)
    loaded = RBMDensity.load(tmp_path / "m")
    assert loaded.n_components == 3
    assert_close(loaded.score_samples(frame), model.score_samples(frame))
    jrbm.save(tmp_path / "m", oracle.M)
    with pytest.raises(ValueError, match="has no schema"):
        RBMDensity.load(tmp_path / "m")
    with pytest.raises(NotFittedError):
        RBMDensity().save(tmp_path / "m")


def saved_and_loaded(model, folder):
    model.save(folder / "m")
    return RBMDensity.load(folder / "m")


@pytest.mark.filterwarnings("ignore:These scores rest on an unreliable estimate")
def test_no_training_row_is_kept(tmp_path):
    rows = np.random.default_rng(0).normal(5e4, 1e4, (300, 5))
    model = RBMDensity(32, random_state=0, num_steps=0, num_sweeps=5000).fit(rows)
    model.save(tmp_path / "m")
    arrays = list(load_file(tmp_path / "m").values())
    arrays += jax.tree.leaves(vars(pickle.loads(pickle.dumps(model))))
    # A row would need a table with its five columns, and these two are the weights and the shear.
    assert {np.shape(array) for array in arrays if np.ndim(array) > 1} == {(5, 32), (5, 5)}
    assert not any(np.isin(array, rows).any() for array in arrays)


def test_annealed_samples_give_each_mode_its_share(tmp_path):
    """Sweeps never cross between all off and all on, which have about 20% and 80% of the mass."""
    schema = jrbm.Schema.infer(np.eye(8))
    params = jrbm.RBM(np.full((8, 2), 6.0), np.full(8, -6.0), np.full(2, -23.3))
    jrbm.save(tmp_path / "m", params, schema=schema)
    model = RBMDensity.load(tmp_path / "m")
    model.set_params(max_units=1, num_sweeps=10_000)
    are_all_on = model.sample(500, random_state=0).all(axis=1)
    assert_close(are_all_on.mean(), np.exp(oracle.log_p(params)[-1]), atol=0.1)
    assert model.sample(500, random_state=0, given={0: 1})[:, 0].all()


def test_output_and_requests_come_back(frame, tmp_path):
    model = RBMDensity(2, num_steps=0, ignore="id").set_output(transform="pandas").fit(frame)
    with config_context(enable_metadata_routing=True):
        model.set_fit_request(sample_weight="counts").set_score_request(sample_weight=False)
    loaded = saved_and_loaded(model, tmp_path)
    pd.testing.assert_frame_equal(loaded.transform(frame), model.transform(frame))
    routing = loaded.get_metadata_routing()
    assert routing.fit.requests == {"sample_weight": "counts"}
    assert routing.score.requests == {"sample_weight": False}


@pytest.mark.parametrize("kind", [list, tuple, set, frozenset])
def test_names_in_options_come_back(kind, tmp_path):
    table = pd.DataFrame({0: ROWS[:, 0], 1: ROWS[:, 2], ("id", 1): range(20)})
    model = RBMDensity(2, random_state=0, num_steps=0, ignore=kind([("id", 1)])).fit(table)
    loaded = saved_and_loaded(model, tmp_path)
    assert loaded.get_params() == model.get_params()
    assert type(loaded.ignore) is kind
    assert clone(loaded).fit(table).schema_ == model.schema_


def test_an_option_that_no_file_can_hold_is_refused(tmp_path):
    day = datetime.date(2020, 1, 1)
    model = RBMDensity(2, num_steps=0, ignore=[day]).fit(pd.DataFrame({0: [0, 1], day: [1, 0]}))
    with pytest.raises(ValueError, match=r"ignore holds datetime\.date.*pickle"):
        model.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_a_random_state_goes_on_where_it_was(bits, tmp_path):
    random = np.random.RandomState(getattr(np.random, bits)(0))
    mask = np.arange(4) == 1
    model = RBMDensity(np.int64(2), random_state=random, num_steps=0, ignore=mask).fit(ROWS)
    loaded = saved_and_loaded(model, tmp_path)
    assert loaded.ignore == [False, True, False, False]
    np.testing.assert_array_equal(loaded.sample(20), model.sample(20))


@pytest.mark.parametrize("ignored", [0, 3])
def test_a_bare_model_takes_the_table_that_it_was_fitted_on(ignored, tmp_path):
    model = RBMDensity(2, random_state=0, num_steps=0, ignore=[ignored]).fit(ROWS)
    jrbm.save(tmp_path / "bare", model.params_)
    bare = RBMDensity.load(tmp_path / "bare")
    holed = np.where(np.eye(20, 4), np.nan, ROWS)
    for loaded in bare, saved_and_loaded(bare, tmp_path):
        assert_close(loaded.score_samples(ROWS), model.score_samples(ROWS))
        np.testing.assert_array_equal(loaded.impute(holed), model.impute(holed))
        assert loaded.n_features_in_ == 4
        for other in ROWS[:, :3], np.c_[ROWS, ROWS[:, 0]]:
            with pytest.raises(ValueError, match="expecting 4 features"):
                loaded.score_samples(other)


@with_odd_cells
def test_a_search_weighs_its_scores_and_survives_a_label_that_a_fold_lacks():
    table = pd.DataFrame({"kind": ["a", "b"] * 10 + ["c"], "wet": [True, False, False] * 7})
    weights = np.arange(21) % 3
    weights[-1] = 5
    train, test = np.arange(12), np.arange(12, 21)
    search = GridSearchCV(RBMDensity(2, random_state=0), {"num_steps": [0]}, cv=[(train, test)])
    search.set_params(refit=False).fit(table, sample_weight=weights)
    fold = RBMDensity(2, random_state=0, num_steps=0).fit(table[:12], sample_weight=weights[train])
    scores = fold.score_samples(table[12:])
    assert -20 < scores[-1] < scores[:-1].min() - 5
    assert_close(search.best_score_, np.average(scores, weights=weights[test]))
    with pytest.raises(ValueError, match="not negative"):
        fold.score(table, sample_weight=-weights)
