"""`RBMDensity` on tables as they come: odd columns, odd cells, few rows and small modes."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import train_test_split

from jrbm.sklearn import RBMDensity
from jrbm.train import collapse
from tests.oracle import assert_close

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Some cells are not among"),  # test_notices.py tests it.
]


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    kind = random.integers(2, size=600)
    columns = {
        "kind": np.array(["elm", "oak"])[kind],
        "gain": np.where(random.random(600) < 0.9, 0, random.lognormal(7, 1, 600)),
        "share": random.beta(0.7, 0.7, 600),
        "month": random.integers(1, 13, 600),
        "surgery": 1.0 + kind,
        "height": random.normal(20 + 10 * kind, 2),
        "loss": np.zeros(600),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def model(frame):
    return RBMDensity(4, random_state=0, num_steps=600).fit(frame)


def test_samples_and_fills_keep_to_their_columns(model, frame):
    holed = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.3)[:24]
    samples = model.sample(4000)
    assert_close((samples["gain"] == 0).mean(), (frame["gain"] == 0).mean(), 0.03)
    for found in (samples, model.impute(holed)):
        assert (found["gain"] >= 0).all()
        assert found["share"].between(0, 1).all()
        assert set(found["month"]) <= set(range(1, 13))
        assert set(found["surgery"]) == {1, 2}
        assert (found["loss"] == 0).all()


def test_one_odd_cell_has_a_modest_cost(model, frame):
    usual, odd = (model.score(frame[:1].assign(loss=x)) for x in (0, 2209))
    assert 3 < usual - odd < 30


def test_samples_given_some_columns(model):
    found = model.sample(500, given={"kind": "oak", "month": 3})
    assert (found[["kind", "month"]] == ["oak", 3]).all(axis=None)
    assert_close(found[["height", "surgery"]].mean(), [30, 2], 0.6)
    assert (model.sample(500, given={"height": 19.25})["kind"] == "elm").mean() > 0.9
    for given, name in [({"colour": 1}, "'colour'"), ({"kind": "ash"}, "'ash'.*'kind'")]:
        with pytest.raises(ValueError, match=name):
            model.sample(1, given=given)


def test_an_unknown_label_is_rare_or_a_hole_or_an_error(model, frame):
    rows = frame[:2].assign(kind=["ash", None])
    as_holes = model.score_samples(rows.assign(kind=None))
    assert_close(model.score_samples(rows) - as_holes, [np.log(1e-6), 0])
    other = pickle.loads(pickle.dumps(model)).set_params(handle_unknown="missing")
    assert_close(other.score_samples(rows), as_holes)
    for lenient in (model, other):
        assert lenient.impute(rows)["kind"].tolist() == ["ash", frame["kind"][1]]
    with pytest.raises(ValueError, match="'ash' is an unknown category"):
        other.set_params(handle_unknown="error").score(rows)


def test_a_failed_fit_changes_nothing(model, frame):
    fitted, fresh = pickle.loads(pickle.dumps(model)), RBMDensity()
    for each in (fitted, fresh):
        with pytest.raises(ValueError, match="num_steps"):
            each.set_params(num_steps=-1).fit(frame.iloc[:, ::-1])
    np.testing.assert_array_equal(fitted.score_samples(frame[:9]), model.score_samples(frame[:9]))
    with pytest.raises(NotFittedError):
        fresh.score(frame)


def test_a_constant_column_is_that_constant():
    scores, others = [], np.random.default_rng(0).normal(size=200)
    for value in (2024.0, 1e7, 1e-6, 0.1):
        table = pd.DataFrame({"x": others, "same": value})
        model = RBMDensity(2, random_state=0, num_steps=50).fit(table)
        assert (model.sample(20)["same"] == value).all()
        assert (model.impute(table[:5].assign(same=np.nan))["same"] == value).all()
        scores.append(model.score_samples(table))
    assert_close(scores[1:], [scores[0]] * 3)


def test_weights_act_as_copies():
    rows, weights = np.array([[1, 0, 1], [0, 1, 1], [0, 0, 0]]), [30, 10, 0]
    model = RBMDensity(2, random_state=0, num_steps=600).fit(rows, sample_weight=weights)
    assert_close(np.exp(model.score_samples(rows)), [0.75, 0.25, 0], 0.06)


@pytest.mark.parametrize("shape", [(300, 4), (6, 20), (3, 4), (1, 4)], ids=str)
def test_copies_sums_and_few_rows_have_finite_scores(shape):
    rows = np.random.default_rng(0).normal(size=(shape[0] + 5, shape[1]))
    rows[:, 2], rows[:, 3] = rows[:, 0], rows[:, 0] + rows[:, 1]
    model = RBMDensity(2, random_state=0, num_steps=300).fit(rows[5:])
    for table in (rows, rows + np.eye(*rows.shape), model.sample(5)):
        assert np.isfinite(model.score_samples(table)).all()


def test_few_rows_are_not_overfitted():
    train, test = np.random.default_rng(0).random((2, 60, 30)) < 0.5
    assert RBMDensity(8, random_state=0).fit(train).score(test) > 30 * np.log(0.5) - 1


def test_the_warning_of_a_collapse_is_passed_on(monkeypatch):
    monkeypatch.setattr(collapse, "has_collapsed", lambda *_: np.True_)
    with pytest.warns(RuntimeWarning, match="far too much mass"):
        RBMDensity(2, random_state=0, num_steps=300).fit(np.eye(4).repeat(30, axis=0))


def test_a_small_mode_does_not_take_the_mass(reference):
    table = pd.read_csv(reference / "horse_colic.csv", na_values="?").drop(columns="hospital")
    train = train_test_split(table, test_size=0.25, random_state=0)[0]
    samples = RBMDensity(random_state=0).fit(train).sample(1000)
    assert_close(samples["age"].mean(), 1.68, 0.5)
    assert set(samples["surgery"]) == {1, 2}
    assert (samples.min() >= 0).all()
