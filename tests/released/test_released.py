"""What was released keeps working, and what it saved keeps opening."""

import copy
import doctest
import inspect
import json
import pickle
import pickletools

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
    RING,
    RUNS,
    bounded_table,
    checkpointed,
    ising_models,
    labelled_qubo,
    mixed_model,
    rectified_model,
    ring_model,
    sheared_model,
    table,
    train,
    train_real,
)

# Machines differ in the last bits of functions such as asinh.
ROUNDING = {"rtol": 1e-12, "atol": 1e-12}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.fixture(scope="module")
def latest_classes():
    return pickle.loads((FILES / "classes-3.pickle").read_bytes())


@pytest.fixture(scope="module")
def later_classes():
    return pickle.loads((FILES / "classes-2.pickle").read_bytes())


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
        "--empty-rows=skip",
        "--max-units=5",
        "--sweeps=2000",
        "--seed=1",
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


def assert_encode_alike(schema, stored, frame):
    assert (str(schema), repr(schema.layer)) == (str(stored), repr(stored.layer))
    assert list(map(schema.labels, schema.names)) == list(map(stored.labels, stored.names))
    states = stored.encode(frame)[0]
    np.testing.assert_allclose(schema.encode(frame)[0], states, **ROUNDING)
    pd.testing.assert_frame_equal(schema.decode(states), stored.decode(states), **ROUNDING)


def test_released_calls_infer_the_same_schemas(classes):
    frame = table(pd.DataFrame)
    for warp, stored in zip([False, True], classes["schemas"], strict=True):
        assert_encode_alike(jrbm.Schema.infer(frame, warp=warp, support=False), stored, frame)
    path = FILES / "model-2-warped.safetensors"
    fitted = classes["estimators"]["pandas"]
    assert jrbm.load_schema(path) == fitted.schema_
    np.testing.assert_allclose(fitted.schema_.encode(frame)[0], classes["encoded"], **ROUNDING)
    found = jrbm.load_schema(path).log_marginal(jrbm.load(path), frame)
    oracle.assert_close(found, classes["scores"]["pandas"], 1e-4)


@pytest.mark.parametrize("name", ["pandas", "polars", "estimated"])
def test_a_pickled_estimator_scores_as_it_did(name, classes):
    model, rows = classes["estimators"][name], DATA if name == "estimated" else table(pd.DataFrame)
    oracle.assert_close(model.score_samples(rows), classes["scores"][name], 1e-4)
    assert np.isfinite(model.score_samples(model.sample(3))).all()
    assert not np.any(pd.isna(model.impute(rows)))
    assert model.transform(rows).shape == (len(rows), 2)
    assert model.get_params()["handle_unknown"] == "error"
    assert model.params_.schema == model.schema_


@pytest.mark.parametrize("name", REAL_RUNS)
@pytest.mark.slow
def test_a_released_run_on_real_columns_resumes(name, classes, tmp_path):
    path, steps = tmp_path / "run", []
    path.write_bytes((FILES / f"checkpoint-1-{name}.safetensors").read_bytes())
    train_real(name, num_steps=30, checkpoint=path, callback=lambda x: steps.append(int(x.step)))
    assert steps == [20, 30]
    if (run := classes["runs"].get(name)) is not None:
        assert train_real(name, run.params, state=run.state, num_steps=10).step == 30


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("3-rectified", rectified_model()),
        ("3-sheared", sheared_model()),
        ("4-connections", ring_model().replace(connections=RING)),
    ],
)
def test_models_of_later_versions_open(name, model):
    # The structure of a model includes its layers' kinds and its connections.
    chex.assert_trees_all_equal(jrbm.load(FILES / f"model-{name}.safetensors"), model)


def test_a_model_with_supports_opens(later_classes):
    frame = bounded_table(pd.DataFrame)
    path = FILES / "model-3-supports.safetensors"
    params = jrbm.load(path)
    chex.assert_trees_all_equal(params, later_classes["estimators"]["pandas"].params_)
    scores = later_classes["scores"]["pandas"]
    oracle.assert_close(params.schema.log_marginal(params, frame), scores, 1e-4)
    oracle.assert_close(jrbm.sklearn.RBMDensity.load(path).score_samples(frame), scores, 1e-4)


@pytest.mark.parametrize("outward", [[0.97, 0.999, 1 - 1e-9, 1, 1.5, 1e9], [0.09, 1e-3, 0, -5]])
@pytest.mark.filterwarnings("ignore:Some cells are not among")
def test_a_stored_model_scores_odd_cells_by_the_same_rule(outward):
    params = jrbm.load(FILES / "model-3-supports.safetensors")
    rows = bounded_table(pd.DataFrame).iloc[[0] * len(outward)].assign(part=outward)
    scores = params.schema.log_marginal(params, rows)
    assert np.isfinite(scores).all()
    assert (np.diff(scores) < 0).all()


def test_an_estimators_file_opens():
    model = jrbm.sklearn.RBMDensity.load(FILES / "model-3-estimator.safetensors")
    assert (model.num_steps, model.handle_unknown) == (200, "missing")
    scores = np.load(FILES / "model-3-estimator-scores.npy")
    oracle.assert_close(model.score_samples(bounded_table(pd.DataFrame)), scores, 1e-4)


def test_later_pickles_of_layers_models_and_answers_open(later_classes):
    rectified, sheared = models = [rectified_model(), sheared_model()]
    layers = [jrbm.Rectified(2), rectified.hidden, sheared.visible]
    chex.assert_trees_all_equal(
        [later_classes["models"], later_classes["layers"]], [models, layers]
    )
    answers = jrbm.moments(rectified), jrbm.most_probable(sheared, k=2)
    stored = later_classes["moments"], later_classes["likeliest"]
    chex.assert_trees_all_close(stored, answers, rtol=1e-5, atol=1e-6)
    assert later_classes["ais"].log_weights.shape == (2,)
    oracle.assert_close(later_classes["estimate"].log_z, oracle.log_z(ring_model()), atol=0.05)
    assert "log Z" in repr(later_classes["estimate"])


def test_later_pickles_of_runs_open(later_classes):
    for name, run in later_classes["runs"].items():
        with np.load(FILES / f"run-ring-{name}.npz") as file:
            leaves = jax.tree.leaves((run.params, run.state))
            chex.assert_trees_all_equal(leaves, list(file.values()))
        assert "step=20" in repr(run)
        assert len(run.history.validation) == 2
        assert run.best_params.weights.shape == (8, 8)
    default, cd, tempered, exact = (run.history for run in later_classes["methods"])
    figures = [default.log_likelihood, cd.flip_rate, tempered.swap_rate, exact.log_likelihood]
    assert np.isfinite(figures).all()


def test_later_pickles_of_schemas_open(later_classes):
    frame = bounded_table(pd.DataFrame)
    plain, full = later_classes["schemas"]
    assert_encode_alike(jrbm.Schema.infer(frame, warp=False, support=False), plain, frame)
    assert full == jrbm.load_schema(FILES / "model-3-supports.safetensors")
    pd.testing.assert_frame_equal(full.decode(full.encode(frame)[0]), frame, rtol=1e-9)


@pytest.mark.parametrize("name", ["pandas", "polars", "array"])
def test_a_later_pickled_estimator_scores_as_it_did(name, later_classes):
    model = later_classes["estimators"][name]
    rows = bounded_table(pd.DataFrame)
    if name == "array":
        rows = rows.drop(columns="kind").to_numpy()
    oracle.assert_close(model.score_samples(rows), later_classes["scores"][name], 1e-4)
    assert model.params_.schema == model.schema_
    assert model.handle_unknown == ("missing" if name == "array" else "error")
    assert np.isfinite(model.score_samples(model.sample(3))).all()
    assert not np.any(pd.isna(model.impute(rows)))


def test_a_mixed_model_with_connections_opens(latest_classes):
    model = mixed_model().replace(connections=np.array([[1, 0], [1, 1], [1, 1]], bool))
    chex.assert_trees_all_equal(jrbm.load(FILES / "model-4-mixed.safetensors"), model)
    chex.assert_trees_all_equal(latest_classes["connected"], model)
    oracle.assert_close(jrbm.log_partition(latest_classes["connected"]), jrbm.log_partition(model))


def test_a_saved_ising_model_opens():
    model = jrbm.load(FILES / "model-5-ising.safetensors")
    chex.assert_trees_all_equal(model, labelled_qubo(), strict=True)
    assert (model.labels, model.binary) == (("a", 7, ("t", 1), None), True)


def test_pickled_ising_models_and_their_answers_open(latest_classes):
    models = ising_models()
    chex.assert_trees_all_equal(latest_classes["ising"], models)
    assert latest_classes["ising"]["labelled"].labels == ("c", "a", "b")
    # E = 1.5 - (s0·s1 - 0.5·s0·s2 + 0.1·s1·s2) - (0.1·s0 + 0.2·s1 - 0.3·s2)
    lowest = latest_classes["lowest"]
    np.testing.assert_array_equal(lowest.states, [[1, 1, -1], [-1, -1, 1]])
    oracle.assert_close(
        jrbm.ising.energy(latest_classes["ising"]["dense"], lowest.states), [-0.5, 0.7]
    )
    assert isinstance(lowest, jrbm.ising.LowestStates)


def test_the_latest_pickled_estimates_open(latest_classes):
    oracle.assert_close(latest_classes["estimate"].log_z, oracle.log_z(ring_model()), atol=0.05)
    assert "log Z" in repr(latest_classes["estimate"])
    assert isinstance(latest_classes["ais"], jrbm.AISResult)
    assert latest_classes["ais"].log_weights.shape == (2,)


def test_a_pickled_estimator_loses_its_chains(latest_classes):
    assert b"_chains_" in (FILES / "classes-3.pickle").read_bytes()
    assert b"_chains_" not in pickle.dumps(latest_classes["estimator"])


def through_cloudpickle(value):
    # joblib, which scikit-learn needs, has it as a dependency or as a copy of its own.
    from joblib.externals.loky.cloudpickle_wrapper import dumps

    return pickle.loads(dumps(value))


@pytest.fixture(scope="module")
def everything(later_classes, latest_classes):
    """At least one instance of each class that a release has pickled."""
    schema = later_classes["schemas"][1]
    values = [later_classes[name] for name in ("layers", "models", "moments", "likeliest")]
    values += [latest_classes[name] for name in ("ising", "lowest", "estimate", "ais", "runs")]
    values += [schema.layer, latest_classes["connected"], latest_classes["estimator"].params_]
    return values


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_new_pickle_names_no_private_module(protocol, everything, latest_classes):
    pickled = pickle.dumps([everything, latest_classes["estimator"]], protocol)
    texts = {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)}
    modules = {text.split()[0] for text in texts if text.startswith("jrbm")}
    assert modules == {"jrbm", "jrbm.sklearn"}
    chex.assert_trees_all_equal(pickle.loads(pickled)[0], everything)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_cloudpickle])
def test_every_class_can_be_copied(duplicate, everything, later_classes):
    def is_ours(node):
        return type(node).__module__.startswith("jrbm")

    for value in jax.tree.leaves([everything, later_classes["schemas"]], is_leaf=is_ours):
        twin = duplicate(value)
        assert twin is not value
        assert type(twin) is type(value)
        if isinstance(value, jrbm.Schema):
            assert twin == value
        else:
            chex.assert_trees_all_equal(twin, value)


@pytest.mark.parametrize("module", [jrbm, jrbm.ising, jrbm.sklearn], ids=lambda x: x.__name__)
def test_pythons_tools_find_every_public_class(module):
    for name in module.__all__:
        cls = getattr(module, name)
        if not isinstance(cls, type):
            continue
        assert f"class {name}" in inspect.getsource(cls)
        found = {test.name for test in doctest.DocTestFinder().find(inspect.getmodule(cls))}
        if "replace" in vars(cls):
            assert f"{cls.__module__}.{name}.replace" in found
