"""Labels match in any case, and the user is told of every cell that its column cannot hold."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jrbm
from jrbm import Schema
from jrbm.__main__ import main
from jrbm.sklearn import RBMDensity
from tests.oracle import assert_close
from tests.tables.test_odd_cells import SHAPES, independent_model

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "kind": RANDOM.choice(["Ash", "Élm"], 60),
        "girth": RANDOM.normal(44, 5, 60).round(1),
        "mass": RANDOM.normal(4200, 800, 60).round(),
    }
)
WITH_TOTALS = pd.concat([TABLE, TABLE[["girth", "mass"]].sum().to_frame().T], ignore_index=True)
WITH_CODES = TABLE.assign(mass=TABLE["mass"].mask(TABLE.index.isin([3, 41]), -999))
FAULTS = {
    "totals": (WITH_TOTALS, r"2 in all\. Column 'girth' has 1: .* row 60\. Column 'mass' has 1"),
    "codes": (WITH_CODES, r"2 in all\. Column 'mass' has 2: -999 in row 3, -999 in row 41\."),
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("notices") / "model"
    jrbm.save(path, independent_model(Schema.infer(TABLE), TABLE))
    return path


@pytest.fixture(scope="module")
def model(path):
    return RBMDensity.load(path)


@pytest.mark.parametrize("respell", [str.lower, str.upper, " {} ".format])
def test_labels_match_in_any_case(respell, model):
    other = TABLE.assign(kind=TABLE["kind"].map(respell))
    for frame in (other, other.astype({"kind": "category"}), pl.DataFrame(other.to_dict("list"))):
        np.testing.assert_array_equal(
            model.schema_.encode(frame)[0], model.schema_.encode(TABLE)[0]
        )
    assert model.score(other) == model.score(TABLE)
    assert model.sample(2, given={"kind": respell("Élm")})["kind"].tolist() == ["Élm"] * 2


def test_labels_that_training_told_apart_stay_apart():
    schema = Schema.infer(pd.DataFrame({"gene": ["Ab", "aB", "1.1"]}))
    assert schema.encode(pd.DataFrame({"gene": ["aB", "Ab"]}))[0].tolist() == [[2], [1]]
    for label in ("ab", "1.10"):
        with pytest.raises(ValueError, match="unknown category"):
            schema.encode(pd.DataFrame({"gene": [label]}))


@pytest.mark.parametrize("method", ["score", "impute", "transform"])
@pytest.mark.parametrize("fault", FAULTS)
def test_odd_cells_are_counted_and_located(fault, method, model):
    table, message = FAULTS[fault]
    with pytest.warns(RuntimeWarning, match=message):
        getattr(model, method)(table)


def test_an_unknown_label_is_located_by_the_frames_index(model):
    table = TABLE[:2].assign(kind=[None, "Oak"]).set_axis(["first", "second"])
    with pytest.warns(RuntimeWarning, match="'kind' has 1: 'Oak' in row second") as caught:
        model.schema_.log_marginal(model.params_, table)
    assert caught[0].filename == __file__
    model.schema_.log_marginal(model.params_, table, handle_unknown="missing")


def test_an_odd_given_value_is_reported(model):
    with pytest.warns(RuntimeWarning, match=r"1 in given\. Column 'mass' is 50000, and counts as"):
        model.sample(2, given={"mass": 50000, "girth": 44.0})


@pytest.mark.parametrize("fault", FAULTS)
def test_fit_reports_strays(fault):
    table, message = FAULTS[fault]
    with pytest.warns(RuntimeWarning, match=message):
        RBMDensity(1, num_steps=0).fit(table)


@pytest.mark.parametrize("name", SHAPES)
def test_strays_are_found_in_columns_of_any_shape_and_clean_ones_have_none(name):
    cells = SHAPES[name](np.random.default_rng(0).normal(size=300))
    Schema.infer(cells[:, None])
    strays = [-99999, cells.max() + 50 * np.ptp(cells)]
    if name == "few values":
        strays = strays[:1]
    with pytest.warns(RuntimeWarning, match=f"{len(strays)} in all.*-99999 in row 300"):
        Schema.infer(np.append(cells, strays)[:, None])


def test_the_command_line_reports_odd_cells_and_skips_empty_rows(path, model, tmp_path, capsys):
    def run(text):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        assert main([str(path), str(tmp_path / "table.csv"), "--json"]) == 0
        out, err = capsys.readouterr()
        return json.loads(out)["mean_log_p"], err

    score, err = run(TABLE.to_csv(index=False) + ",\n,,\n,,,,,\n")
    assert_close(score, model.score(TABLE))
    assert err.endswith("skipped empty rows 62, 63, 64\n")
    _, err = run(WITH_CODES.to_csv(index=False))
    assert "2 in all. Column 'mass' has 2: -999 in row 5, -999 in row 43" in err


def test_the_manuals_penalties(model):
    girth = model.schema_.columns[1]
    mass = model.schema_.columns[2]
    nearest = TABLE[:1].assign(girth=girth.reach.high, mass=mass.reach.high)
    moved = [
        nearest.assign(girth=girth.reach.high + np.ptp(TABLE["girth"])),
        nearest.assign(mass=mass.reach.high + 1),
        nearest.assign(mass=mass.reach.high + 1000),
    ]
    with pytest.warns(RuntimeWarning, match="3 in all"):
        scores = model.score_samples(pd.concat(moved))
    assert_close(model.score(nearest) - scores, [19, 19, 27], atol=0.5)
