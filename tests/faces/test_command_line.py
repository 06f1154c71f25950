import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jrbm
from jrbm.__main__ import main
from jrbm.mcmc.annealing import diagnostics
from tests import oracle
from tests.joint import Truth
from tests.oracle import assert_close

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


@pytest.mark.slow
def test_the_built_in_example_and_a_second_run_from_its_cache(tmp_path):
    def output():
        return subprocess.check_output(
            [sys.executable, "-m", "jrbm"],
            text=True,
            stderr=subprocess.STDOUT,
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        )

    first = output()
    assert "sum of p(v) = 1.0000" in first
    assert any((tmp_path / "jrbm").iterdir())
    second = output()
    assert "sum of p(v) = 1.0000" in second
    assert second.count("\n") <= first.count("\n")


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
        ("1,0,1\n,,\n0,0,1\n,\n,,\n,,,,,,\n", "empty rows 2, 4, 5, 6"),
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
        ("1,0,1\n1,0,1,\n", "end of the line"),
        ("1,0,1\n0,1\n", "row 2 has 2 columns"),
        (",,\n,,\n", "no rows"),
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


def test_an_estimate_scores_rows_with_any_holes(run, monkeypatch):
    flags = ("--estimate", "--max-units", 1, "--sweeps", 20_000)
    report = json.loads(run(*flags, "--json", text="1,0,1\n1,,\n")[1])
    expected = (LOG_P[0] + np.logaddexp.reduce(oracle.log_p(PARAMS)[4:])) / 2
    assert abs(report["mean_log_p"] - expected) < 4 * report["mean_log_p_stderr"] < 0.1
    assert report["unreliable_rows"] == 0

    monkeypatch.setattr(diagnostics, "MIN_EFFECTIVE_CHAINS", 10**6)
    status, out, err = run(*flags, text="1,0,1\n1,,\n")
    assert status == 0
    assert out.count("±") == 2
    assert "UNRELIABLE scores for 1 of the rows with holes, beginning with 2" in err


@pytest.mark.optimised
@pytest.mark.slow
def test_the_published_likelihood_of_a_large_model(run, reference):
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


@pytest.mark.parametrize("text", ["1,0,1,\n0,0,1,\n", "a;b;c;;\n1;0;1;;\n0;0;1;;\n"])
def test_a_separator_at_the_end_of_every_row(run, text):
    assert run(text=text)[:2] == (0, CLEAN)


def test_names_without_a_schema_are_said_to_be_ignored(run):
    assert "matched by position" in run(text="c,b,a\n1,n/a,1\n")[2]


@pytest.mark.parametrize(
    ("text", "line"),
    [('"My data\n1,0,1\n1,1,0\n"x"\n0,0,1\n', 1), ('1,0,1\n1,"1,0\n' + "0,0,1\n" * 30_000, 2)],
    ids=["closed", "open"],
)
def test_a_stray_quote(run, text, line):
    assert_refused(run(text=text), f"line {line}", "quote")


def test_output_to_a_stream_keeps_its_earlier_lines(run):
    with open("log.txt", "a", encoding="utf-8") as log:
        print("earlier", file=log, flush=True)
        assert run("model.safetensors", "data.npy", "--output", f"/dev/fd/{log.fileno()}")[0] == 0
    assert Path("log.txt").read_text(encoding="utf-8").startswith("earlier\nrow,log_p\n1,")


def test_npy_headers_that_lie_or_are_cut(run):
    whole = Path("data.npy").read_bytes()
    Path("data.npy").write_bytes(whole[:30])
    assert_refused(run("model.safetensors", "data.npy"), "truncated")
    with open("data.npy", "wb") as file:
        header = {"descr": "<i8", "fortran_order": False, "shape": (2**62, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    assert_refused(run("model.safetensors", "data.npy"), "truncated")


def test_a_sparse_model_is_summed_along_its_connections(run):
    jrbm.save("pairs.safetensors", jrbm.RBM(np.eye(40), np.zeros(40), np.zeros(40)))
    assert run("pairs.safetensors")[1] == f"log Z = {40 * np.log(3 + np.e):.4f}\n"


def test_a_models_own_connections_are_used(run):
    weights = np.ones((40, 40))
    jrbm.save("pairs.safetensors", jrbm.RBM(weights, *np.zeros((2, 40)), connections=np.eye(40)))
    np.save("ones.npy", np.ones((1, 40)))
    report = json.loads(run("pairs.safetensors", "ones.npy", "--json")[1])
    assert_close(report["log_z"], 40 * np.log(3 + np.e))
    assert_close(report["mean_log_p"], 40 * np.log((1 + np.e) / (3 + np.e)), atol=1e-4)
