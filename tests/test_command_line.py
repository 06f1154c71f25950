import json
import subprocess
import sys

import numpy as np
import pytest

import jrbm
from jrbm.__main__ import main
from tests import oracle
from tests.layers.oracle import Truth
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("quick_compile")

PARAMS = oracle.random_model(3, 2)
ROWS = np.array([[1, 0, 1], [0, 0, 1]])
LOG_P = oracle.log_p(PARAMS)[[5, 1]]
CLEAN = f"log Z = {oracle.log_z(PARAMS):.4f}\nmean log p(v) = {LOG_P.mean():.4f}\n"
CLEAN += "rows = 2, missing cells = 0\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    jrbm.save("model.safetensors", PARAMS)
    np.save("data.npy", ROWS)

    def call(*arguments, text=None):
        if text is not None:
            (tmp_path / "data.csv").write_bytes(text.encode() if isinstance(text, str) else text)
            arguments = ("model.safetensors", "data.csv", *arguments)
        return main(list(map(str, arguments))), *capsys.readouterr()

    return call


def assert_refused(outcome, *parts):
    status, out, err = outcome
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert all(part in err for part in parts), err


def test_the_built_in_example(tmp_path):
    out = subprocess.check_output([sys.executable, "-m", "jrbm"], text=True)
    assert "sum of p(v) = 1.0000" in out


def test_npy(run):
    assert run("model.safetensors", "data.npy") == (0, CLEAN, "")


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("1,0,1\n0,0,1\n", ""),
        ("1\t0\t1\r\n0\t0\t1", ""),
        ("\ufeff1,0;0,0;1,0\n0;0;1\n", ""),
        ("1.0e+00  0.0e+00 1.0e+00 \n0 0 1\n", ""),
        ('"TRUE", "false", True\n0,0,1\n', ""),
        ("a|b|c\n1|0|1\n0|0|1\n", "header row 1"),
        ("0,1,2\n1,0,1\n0,0,1\n", "header row 1"),
        ("Survey, 2020\n\na,b,c\n1,0,1\n\n0,0,1\n\n", "empty rows 2, 5, 7"),
        ("My survey of things;;\n;;\na;b;c\n1;0;1\n0;0;1\n", "title row 1"),
    ],
)
def test_tables_as_people_save_them(run, text, note):
    status, out, err = run(text=text)
    assert (status, out) == (0, CLEAN)
    assert note in err if note else not err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,0,1\n0,oops,1\n", "row 3, column 2: 'oops' is not a number"),
        ("1,x,1\n0,0,1\n", "row 1, column 2"),
        ("yes,no,yes\nno,no,yes\n", "row 2, column 1"),
        ("1,0,1\n0,255,1\n", "row 2, column 2: '255' is outside"),
        (",a,b,c\n0,1,0,1\n", "index=False"),
        ("1,0,1,\n", "end of the line"),
        ("1,0,1\n0,1\n", "row 2 has 2 columns"),
        ("1,0,1\n,,\n", "--empty-rows"),
        ("a,b,c\n", "no rows"),
        ("1,0,1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_tables_that_are_wrong_or_ambiguous(run, text, message):
    assert_refused(run(text=text), "data.csv", message)


def test_flags_settle_what_is_ambiguous(run):
    assert run("--header", "--empty-rows", "skip", text="1,1,1\n1,0,1\n,,\n0,0,1\n")[1] == CLEAN
    assert "rows = 2, missing cells = 3" in run("--empty-rows", "keep", text="1,0,1\n,,\n")[1]


@pytest.mark.parametrize("separator", ",\t")
def test_empty_cells_are_summed_out(run, separator):
    text = "a,b,c\n1,0,1\n,1,NA\n".replace(",", separator)
    report = json.loads(run("--json", "--output", "out.csv", text=text)[1])
    expected = [LOG_P[0], oracle.given(PARAMS, np.ones(3), np.array([False, True, False]))[0]]
    assert_close(np.loadtxt("out.csv", delimiter=",", skiprows=1).T, [[2, 3], expected])
    assert_close(report["mean_log_p"], np.mean(expected))
    assert (report["rows"], report["missing_cells"]) == (2, 2)


def test_a_huge_bias_costs_no_precision(run):
    params = jrbm.RBM(PARAMS.weights, [0, 0, 1e9], PARAMS.hidden_bias)
    jrbm.save("model.safetensors", params)
    assert f"{oracle.log_p(params)[[5, 1]].mean():.4f}" in run("model.safetensors", "data.npy")[1]


def test_bad_files(run, tmp_path):
    assert_refused(run("absent.safetensors", "data.npy"), "absent.safetensors", "No such file")
    assert_refused(run("model.safetensors", "absent.npy"), "absent.npy", "No such file")
    assert_refused(run("data.npy", "model.safetensors"), "not a safetensors file")
    assert_refused(run("model.safetensors", "data.npy", "--output", "data.npy"), "replace")
    assert_refused(run("model.safetensors", "data.npy", "--output", "no/such.csv"), "folder")
    for length in (0, 40, -3):
        (tmp_path / "cut.npy").write_bytes((tmp_path / "data.npy").read_bytes()[:length])
        assert_refused(run("model.safetensors", "cut.npy"), "cut.npy", "truncated")
    np.save("data.npy", ROWS[:, :2])
    assert_refused(run("model.safetensors", "data.npy"), "width 3")


def test_a_large_model_needs_the_estimate_flag(run):
    assert_refused(run("model.safetensors", "data.npy", "--max-units", 1), "--estimate")
    assert_refused(run("--estimate", "--max-units", 1, text="1,0,1\n1,,\n"), "row 2 has 2 missing")


def test_the_published_likelihood_of_a_large_model(run, reference, quick_compile):
    quick_compile.undo()
    files = reference / "mnist_784x500_cd25.safetensors", reference / "mnist_test.npy"
    report = json.loads(run(*files, "--estimate", "--json")[1])
    assert report["reliable"]
    assert_close(report["mean_log_p"], -86.34, atol=0.35)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("x,k,y\n-1.5,2,1250.5\n0.25,,3\n", [], None),
        ("-1,5;2;1250,5\n0,25;NA;3\n", [], None),
        ("0,1,2\n-1.5,2,1250.5\n0.25,,3\n", ["--header"], None),
        ("0,1,2\n-1.5,2,1250.5\n", [], "--no-header"),
        ("1\t2\t1,250\n", [], "row 1, column 3: '1,250' may have a decimal mark"),
        ("1,5;2;1.250\n", [], "thousands"),
        ("1,2,0\n1,3,0\n", [], "row 2, column 2: '3' is outside"),
        ("1,2,0\n1,2,inf\n", [], "row 2, column 3"),
    ],
)
def test_a_table_of_mixed_columns(run, text, flags, message):
    truth = Truth(["g", 3, "g"], 2)
    truth.loc[2], truth.log_scale[2] = 500, 6
    jrbm.save("model.safetensors", truth.params)
    outcome = run("--json", *flags, text=text)
    if message:
        assert_refused(outcome, message)
    else:
        expected = truth.log_p([[-1.5, 2, 1250.5], [0.25, np.nan, 3]]).mean()
        assert_close(json.loads(outcome[1])["mean_log_p"], expected)


def test_a_first_row_that_only_looks_like_a_header(run):
    jrbm.save("model.safetensors", Truth([3] * 3, 50).params)
    assert "rows = 2" in run("--no-header", text="0,1,2\n2,,0\n")[1]
