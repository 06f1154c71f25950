"""What was released keeps working, and what it saved keeps opening."""

import json
import pickle

import chex
import jax
import numpy as np
import pandas as pd
import pytest

import jrbm
import jrbm.sklearn
from jrbm.__main__ import main
from tests import oracle
from tests.released.runs import (
    DATA,
    FIELDS,
    FILES,
    REAL_RUNS,
    RUNS,
    checkpointed,
    mixed_model,
    table,
    train,
    train_real,
)


@pytest.fixture(scope="module")
def results():
    return pickle.loads((FILES / "results.pickle").read_bytes())


@pytest.fixture(scope="module")
def classes():
    return pickle.loads((FILES / "classes.pickle").read_bytes())


def test_every_released_flag(tmp_path, capsys):
    (tmp_path / "data.csv").write_text("0,0,0\n1,1,0\n,,\n")
    files = [FILES / "model-1.safetensors", tmp_path / "data.csv", "--output", tmp_path / "out.csv"]
    flags = [
        "--json",
        "--header",
        "--empty-rows",
        "skip",
        "--max-units",
        "5",
        "--sweeps",
        "2000",
        "--seed",
        "1",
    ]
    assert main([*map(str, files), *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert list(report) == ["log_z", "mean_log_p", "rows", "missing_cells"]
    oracle.assert_close(report["mean_log_p"], oracle.log_p(jrbm.RBM(*FIELDS))[6])
    assert (tmp_path / "out.csv").read_text().startswith("row,log_p\n2,")
    assert main(["--estimate"]) == 1
    assert "needs a model file" in capsys.readouterr().err


def test_a_binary_model_has_three_leaves_in_order():
    model = jrbm.RBM(*FIELDS)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(model)]
    assert paths == [".weights", ".visible_bias", ".hidden_bias"]
    assert list(vars(model)) == ["weights", "visible_bias", "hidden_bias"]


@pytest.mark.parametrize(
    "read",
    [
        lambda: jrbm.load(FILES / "model-1.safetensors"),
        lambda: pickle.loads((FILES / "model.pickle").read_bytes()),
    ],
    ids=["version 1", "pickle"],
)
def test_a_saved_model_opens(read):
    model = jrbm.RBM(*FIELDS)
    chex.assert_trees_all_equal(read(), model)
    oracle.assert_close(jrbm.log_partition(read()), oracle.log_z(model))


def test_a_version_2_model_opens():
    chex.assert_trees_all_equal(jrbm.load(FILES / "model-2.safetensors"), mixed_model())


def test_a_stored_schema_opens():
    schema = jrbm.load_schema(FILES / "model-2-schema.safetensors")
    frame = schema.decode([[1.158231, 1, 0]])
    assert frame[["kind", "wet"]].to_numpy().tolist() == [["b", False]]
    oracle.assert_close(frame["mass"], [0.135335 + 1.158231 * np.sinh(1)])


@pytest.mark.slow
def test_a_version_1_checkpoint_resumes(tmp_path):
    path, steps = tmp_path / "run", []
    path.write_bytes((FILES / "checkpoint-1.safetensors").read_bytes())
    result = checkpointed(path, callback=lambda result: steps.append(int(result.step)))
    assert steps == [20, 30]
    assert (np.diff(result.history.validation) > 0).all()


def test_pickled_results_open(results):
    model = jrbm.RBM(*FIELDS)
    oracle.assert_close(results["moments"].visible, oracle.moments(model)[1])
    oracle.assert_close(results["estimate"].log_z, oracle.log_z(model), atol=0.05)
    assert isinstance(results["ais"], jrbm.AISResult)
    assert isinstance(results["tempered"].history, jrbm.History)
    assert "step=20" in repr(jax.tree.map(np.asarray, results["default"]))


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_state_kept_by_the_documented_recipe_resumes(name, results):
    blank = train(name, num_steps=0)
    with np.load(FILES / f"run-{name}.npz") as file:
        params, state = jax.tree.structure((blank.params, blank.state)).unflatten(file.values())
    # The pickle holds the same arrays by name, so each leaf has landed in its own field.
    chex.assert_trees_all_equal((params, state), (results[name].params, results[name].state))
    result = train(name, params, state=state, num_steps=20)
    assert result.step == 40
    if name == "exact":
        chex.assert_trees_all_close(result.params, results["exact, resumed"].params, atol=1e-4)
    elif name != "tempered":
        before, after = (jrbm.log_marginal(p, DATA).mean() for p in (params, result.params))
        assert after > before


def test_pickled_layers_models_and_answers_open(classes):
    model = mixed_model()
    layers = [jrbm.Binary(2), jrbm.Categorical(2, 3), jrbm.Gaussian(1, loc=[3]), model.layer]
    chex.assert_trees_all_equal([classes["model"], classes["layers"]], [model, layers])
    assert list(map(repr, classes["layers"])) == list(map(repr, layers))
    answers = jrbm.moments(classes["model"]), jrbm.most_probable(classes["model"], k=2)
    chex.assert_trees_all_close((classes["moments"], classes["likeliest"]), answers, rtol=1e-5)
    assert classes["ais"].log_weights.shape == (2,)
    assert all(isinstance(run.history, jrbm.History) for run in classes["methods"])


def test_released_calls_infer_the_same_schemas(classes):
    frame = table(pd.DataFrame)
    assert [jrbm.Schema.infer(frame, warp=warp) for warp in (False, True)] == classes["schemas"]
    path, fitted = FILES / "model-2-warped.safetensors", classes["estimators"]["pandas"]
    assert jrbm.load_schema(path) == fitted.schema_
    np.testing.assert_array_equal(fitted.schema_.encode(frame)[0], classes["encoded"])
    found = jrbm.load_schema(path).log_marginal(jrbm.load(path), frame)
    oracle.assert_close(found, classes["scores"]["pandas"], 1e-4)


@pytest.mark.parametrize("name", ["pandas", "polars", "estimated"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickled_estimator_scores_as_it_did(name, classes):
    model, rows = classes["estimators"][name], DATA if name == "estimated" else table(pd.DataFrame)
    oracle.assert_close(model.score_samples(rows), classes["scores"][name], 1e-4)
    assert np.isfinite(model.score_samples(model.sample(3))).all()
    assert not np.any(pd.isna(model.impute(rows)))
    assert model.transform(rows).shape == (len(rows), 2)
    assert model.get_params()["handle_unknown"] == "error"


@pytest.mark.parametrize("name", REAL_RUNS)
@pytest.mark.slow
def test_a_released_run_on_real_columns_resumes(name, classes, tmp_path):
    path, steps = tmp_path / "run", []
    path.write_bytes((FILES / f"checkpoint-1-{name}.safetensors").read_bytes())
    train_real(name, num_steps=30, checkpoint=path, callback=lambda x: steps.append(int(x.step)))
    assert steps == [20, 30]
    if (run := classes["runs"].get(name)) is not None:
        assert train_real(name, run.params, state=run.state, num_steps=10).step == 30
