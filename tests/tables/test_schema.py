import json
import math

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import safetensors.numpy
import scipy.integrate
import scipy.stats

import jrbm
from jrbm import Schema
from jrbm.__main__ import main
from tests.joint import Truth
from tests.oracle import M, assert_close

COLUMNS = {"size": [1.5, None, -2.0], "land": ["NA", "DE", "=1+1"], "wet": [True, False, None]}
TRUTH = Truth(["g", 3, "b"], 3)
STATES = np.array([[1.5, 2, 1], [np.nan, 1, 0], [-2, 0, np.nan]])
libraries = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])


def plain_schema(frame, **options):
    """Its states are the table's own numbers, which an oracle can score."""
    return Schema.infer(frame, warp=False, support=False, **options)


def stored(schema, folder):
    path = folder / "model.safetensors"
    jrbm.save(path, jrbm.init(jax.random.key(0), schema.layer, 2))
    return jrbm.load_schema(path)


@libraries
def test_columns_are_matched_by_name(make):
    schema = plain_schema(make(COLUMNS))
    assert repr(schema.layer) == "Mixed(Gaussian(1), Categorical(1, 3), Binary(1))"
    for other in (pd.DataFrame, pl.DataFrame):
        v, observed = schema.encode(other({"extra": [1, 2, 3]} | dict(reversed(COLUMNS.items()))))
        np.testing.assert_array_equal(v, STATES)
        np.testing.assert_array_equal(observed, ~np.isnan(STATES))


def test_pandas_dtypes_come_back_from_a_file(tmp_path):
    frame = pd.DataFrame(
        {
            "text": ["1", "2", "10"],
            "object": pd.Series(["a", None, "b"], dtype=object),
            "string": pd.Series(["é", None, "NA"], dtype="string"),
            "code": np.array([30, 10, 20], np.int16),
            "count": pd.Series([3, None, 7], dtype="Int64"),
            "flag": np.array([0, 1, 1], np.uint8),
            "bool": [True, True, False],
            "boolean": pd.Series([True, None, False], dtype="boolean"),
            "grade": pd.Categorical(["lo", "hi", None], ["lo", "mid", "hi"], ordered=True),
            "single": np.array([0.1, 2, np.nan], np.float32),
            "clock": [1.7e9, 1.7e9 + 1, 1.7e9 + 3],
            7: ["same"] * 3,
        }
    )
    schema = plain_schema(frame, categorical=["code"])
    assert stored(schema, tmp_path) == schema
    real = math.inf
    assert list(schema.layer.layout.sizes) == [3, 2, 2, 3, real, 2, 2, 2, 3, real, real, 1]
    v = schema.encode(frame)[0].astype(np.float32)
    pd.testing.assert_frame_equal(stored(schema, tmp_path).decode(v), frame, check_exact=True)


def test_polars_dtypes_come_back_from_a_file(tmp_path):
    frame = pl.DataFrame(COLUMNS | {"n": [3, None, 9], "e": list("bab"), "c": list("xyy")})
    frame = frame.cast({"n": pl.UInt8, "e": pl.Enum(list("cba")), "c": pl.Categorical})
    schema = stored(plain_schema(frame), tmp_path)
    found = schema.decode(schema.encode(frame)[0])
    assert found.schema == frame.schema
    assert found.equals(frame)
    assert schema.decode([0, 0, 0, -4.2, 0, 0])["n"][0] == 0


def test_means_decode_to_the_likeliest_labels():
    found = plain_schema(pd.DataFrame(COLUMNS)).decode([[0.5, 0.2, 0.7, 0.1, 0.8]])
    assert found.iloc[0].tolist() == [0.5, "DE", True]


def test_labels_that_a_reader_took_for_numbers():
    schema = Schema.infer(pd.DataFrame({"a": ["1", "2", "10"]}))
    assert schema.encode(pd.DataFrame({"a": [10.0, 2.0]}))[0].tolist() == [[1], [2]]


@libraries
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([pd.Timestamp(2020, 1, 1).to_pydatetime()], "'bad'.*date.*ignore="),
        ([f"name {n}" for n in range(50)], "'bad' has 50 different.*ignore="),
        ([*map(str, range(30)), "NA"] * 3, "'bad'.*'NA'.*null_values"),
        ([1.0, math.inf], "'bad'.*infinity"),
        ([math.nan], "'bad' has no values"),
    ],
)
def test_columns_that_cannot_be_modelled(make, values, message):
    frame = make({"bad": values, "good": [1.5] * len(values)})
    with pytest.raises(ValueError, match=message):
        Schema.infer(frame)
    assert Schema.infer(frame, ignore="bad").names == ("good",)


@libraries
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (COLUMNS | {"land": ["FR"] * 3}, "'FR' is an unknown category of column 'land'"),
        (COLUMNS | {"size": ["big"] * 3}, "'size' holds 'big'"),
        ({"size": [1.0], "wet": [True]}, "no column 'land'"),
    ],
)
def test_tables_that_do_not_suit(make, columns, message):
    with pytest.raises(ValueError, match=message):
        Schema.infer(make(COLUMNS)).encode(make(columns))


def test_wrong_names_and_models(tmp_path):
    with pytest.raises(ValueError, match="categorical names 'Size'"):
        Schema.infer(pd.DataFrame(COLUMNS), categorical=["Size"])
    with pytest.raises(ValueError, match="name of its own"):
        Schema.infer(pd.DataFrame([[1, 2]], columns=["a", "a"]))
    with pytest.raises(ValueError, match="schema that the model was trained with"):
        jrbm.save(tmp_path / "m", M, schema=Schema.infer(pd.DataFrame(COLUMNS)))
    jrbm.save(tmp_path / "m", M)
    assert jrbm.load_schema(tmp_path / "m") is None
    tensors = safetensors.numpy.load_file(tmp_path / "m")
    safetensors.numpy.save_file(tensors, tmp_path / "m", {"jrbm_schema": '{"library": "os"}'})
    with pytest.raises(ValueError, match="schema cannot be read"):
        jrbm.load_schema(tmp_path / "m")


def test_a_warped_density_integrates_to_one(tmp_path):
    values = np.random.default_rng(0).lognormal(size=(500, 1))
    schema = stored(Schema.infer(values, support=False), tmp_path)
    v = schema.encode(values)[0]
    assert abs(scipy.stats.skew(v)) < 0.4 < 2 < scipy.stats.skew(values)
    assert_close(schema.decode(v), values)
    params = jrbm.init(jax.random.key(0), schema.layer, 2, data=v, scale=0.3)
    grid = np.sinh(np.linspace(-12, 12, 8001))[:, None]
    log_p = schema.log_marginal(params, grid)
    assert_close(scipy.integrate.trapezoid(np.exp(log_p), grid[:, 0]), 1, atol=1e-3)


def score(folder, capsys, text, *flags):
    jrbm.save(folder / "m", TRUTH.params, schema=plain_schema(pd.DataFrame(COLUMNS)))
    (folder / "d.csv").write_text(text, encoding="utf-8")
    status = main([str(folder / "m"), str(folder / "d.csv"), "--json", *flags])
    out, err = capsys.readouterr()
    return err if status else json.loads(out)["mean_log_p"]


@pytest.mark.parametrize(
    "text",
    [
        "size,land,wet\n1.5,NA,true\n-2,DE,false\n",
        ',wet,note,land,size\n0,1,"two\nlines",NA,1.5\n1,0,,DE,-2\n',
        "\ufeffMy size table\n\n Size ;LAND;Wet;\n1,5;na;TRUE;\n\n-2; de ;FALSE;\n",
        "land\tsize\twet\r\nNA\t1.5\tTrue\t\r\nDE\t-2\tFalse\t\r\n",
    ],
)
def test_the_command_line_matches_by_header(text, tmp_path, capsys):
    expected = TRUTH.log_p(np.array([[1.5, 2, 1], [-2, 1, 0]])).mean()
    assert_close(score(tmp_path, capsys, text), expected)


def test_holes_and_positions_on_the_command_line(tmp_path, capsys):
    expected = jrbm.log_marginal(TRUTH.params, [0, 1, 0], observed=[False, True, False])
    assert_close(score(tmp_path, capsys, "size,land,wet\nn/a,DE,\n"), expected)
    assert_close(score(tmp_path, capsys, "n/a,DE,\n", "--no-header"), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size,wet\n1,1\n", "no columns named 'land'"),
        ("size,land,wet,wet\n1,DE,1,1\n", "2 columns named 'wet'"),
        ("1,DE,1\n", "--no-header"),
        ("size,land,wet\n1,DE,1\ninf,DE,1\n", "row 3: 'inf' in column 'size'"),
        ("size,land,wet\nbig,DE,1\n", "'big' in column 'size'"),
        ("size,land,wet\n1,5,DE,1\n", "row 2 has 4 columns"),
        ('size,land,wet,note\n1,DE,1,"a\n2,DE,0,b"\n', "line 2"),
    ],
)
def test_files_that_do_not_suit(text, message, tmp_path, capsys):
    assert message in score(tmp_path, capsys, text)


def test_an_unknown_label_on_the_command_line(tmp_path, capsys):
    text = "size,land,wet\n1,FR,1\n"
    as_hole = TRUTH.log_p(np.array([[1, np.nan, 1]]))[0]
    assert_close(score(tmp_path, capsys, text), as_hole + np.log(1e-6))
    assert_close(score(tmp_path, capsys, text, "--handle-unknown", "missing"), as_hole)
    refusal = score(tmp_path, capsys, text, "--handle-unknown", "error")
    assert "row 2: 'FR' is an unknown category of column 'land'" in refusal
    assert main([str(tmp_path / "m"), str(tmp_path / "d.csv")]) == 0
    assert "1, the first in row 2: 'FR' in column 'land'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "bad_cell"),
    [
        ("3.600;39.1;1", "'3.600' in column 'mass'"),
        ("3,600;39,1;1", "'3,600' in column 'mass'"),
        ("4.000;39.1;1", "'4.000' in column 'mass'"),
        ("3600;39;2.000", "'2.000' in column 'count'"),
        ("3600;39.125;2.000", "'2.000' in column 'count'"),
        ("3600.000;39.125;2.000", None),
        ("3600;39.125;2", None),
    ],
)
def test_thousands_marks_are_not_read_as_decimal_ones(cells, bad_cell, tmp_path, capsys):
    random = np.random.default_rng(0)
    columns = {
        "mass": random.integers(2700, 6300, 200),
        "bill": random.normal(40, 3, 200),
        "count": random.integers(0, 3000, 200),
    }
    schema = Schema.infer(pd.DataFrame(columns))
    params = jrbm.init(jax.random.key(0), schema.layer, 2)
    jrbm.save(tmp_path / "m", params)
    (tmp_path / "d.csv").write_text(f"mass;bill;count\n{cells}\n")
    status = main([str(tmp_path / "m"), str(tmp_path / "d.csv"), "--json"])
    out, err = capsys.readouterr()
    if bad_cell:
        assert status == 1
        assert f"row 2: {bad_cell} may have a decimal mark or a thousands" in err
    else:
        row = pd.DataFrame({"mass": [3600], "bill": 39.125, "count": 2})
        assert_close(json.loads(out)["mean_log_p"], schema.log_marginal(params, row)[0])


WRITTEN = {
    "an empty label beside a hole": {"x": ["", None, "a", ""]},
    "a leading space": {"x": [" x", "x", None, "y"]},
    "underscores": {"x": ["2020_01", "202001", "2020_02", None]},
    "float32 labels": {"x": np.float32([0.1, 0.7, 0.1, 1e-3])},
    "a long note": {"x": list("abab"), "note": ["z" * 200_000, "", "a", "b"]},
    "a note of many lines": {"x": list("abab"), "note": ["one\ntwo, three\n\n" * 40, "", "a", "b"]},
}


@pytest.mark.parametrize("name", WRITTEN)
@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_a_file_that_a_library_wrote_gives_its_frames_result(name, writer, tmp_path, capsys):
    columns = WRITTEN[name] | {"y": [0.5, 1.5, -1.0, 2.0]}
    frame = pl.DataFrame(columns) if writer == "polars" else pd.DataFrame(columns)
    schema = Schema.infer(frame, categorical=["x"], ignore=set(columns) - {"x", "y"})
    params = jrbm.init(jax.random.key(0), schema.layer, 2, scale=1.0)
    jrbm.save(tmp_path / "m", params, schema=schema)
    if writer == "polars":
        frame.write_csv(tmp_path / "d.csv")
    else:
        frame.to_csv(tmp_path / "d.csv")
        frame = frame.replace("", None)  # pandas writes an empty label as it does a hole.
    assert main([str(tmp_path / "m"), str(tmp_path / "d.csv"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["mean_log_p"]
    assert_close(found, schema.log_marginal(params, frame).mean())


def test_a_label_matches_however_its_accents_are_composed(tmp_path):
    schema = Schema.infer(pd.DataFrame({"café": ["thé", "eau"]}))
    jrbm.save(tmp_path / "m", jrbm.init(jax.random.key(0), schema.layer, 2))
    (tmp_path / "d.csv").write_text("cafe\u0301\nthe\u0301\n", encoding="utf-8")
    assert main([str(tmp_path / "m"), str(tmp_path / "d.csv"), "--handle-unknown=error"]) == 0


def test_a_question_mark_is_a_hole_and_an_underscore_is_no_number(tmp_path, capsys):
    expected = TRUTH.log_p(np.array([[np.nan, 1, np.nan], [1.5, np.nan, 1]])).mean()
    assert_close(score(tmp_path, capsys, "size,land,wet\n?,DE,?\n1.5, ?, 1\n"), expected)
    assert "'2020_01' in column 'size'" in score(tmp_path, capsys, "size,land,wet\n2020_01,DE,1\n")


@pytest.mark.parametrize("support", [False, True])
def test_an_array_is_not_warped_twice(support, tmp_path, capsys):
    rows = np.random.default_rng(0).lognormal(3, 1, size=(300, 1))
    schema = Schema.infer(rows, support=support)
    v = schema.encode(rows)[0]
    params = jrbm.init(jax.random.key(0), schema.layer, 2, data=v)
    jrbm.save(tmp_path / "m", params, schema=schema)

    def run(array, *flags):
        np.save(tmp_path / "v.npy", array)
        status = main([str(tmp_path / "m"), str(tmp_path / "v.npy"), "--json", *flags])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)["mean_log_p"]

    assert "Pass --encoded" in run(v)
    assert_close(run(v, "--encoded"), jrbm.log_marginal(params, v).mean())
    assert_close(run(rows), schema.log_marginal(params, rows).mean())
