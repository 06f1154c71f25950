"""A model keeps its schema, and is never scored through another, or through none."""

import json
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import safetensors.numpy

import jrbm
from jrbm import Schema
from jrbm.__main__ import main
from jrbm.sklearn import RBMDensity
from tests.oracle import assert_close

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"mass": RANDOM.lognormal(size=100), "age": RANDOM.exponential(size=100)})
SCHEMA = Schema.infer(TABLE)


@pytest.fixture(scope="module")
def params():
    v = SCHEMA.encode(TABLE)[0]
    return jrbm.fit(KEY, jrbm.init(KEY, SCHEMA.layer, 2, data=v), v, num_steps=2).params


def test_training_saving_and_loading_keep_the_schema(params, tmp_path, capsys):
    path = tmp_path / "model"
    assert params.schema == SCHEMA
    jrbm.save(path, params)
    jrbm.save(path, jrbm.load(path))
    for copy in (jrbm.load(path), pickle.loads(pickle.dumps(params))):
        assert jax.tree.structure(copy) == jax.tree.structure(params)
        assert hash(copy.schema) == hash(SCHEMA)
    TABLE.to_csv(tmp_path / "table.csv")
    assert main([str(path), str(tmp_path / "table.csv"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert_close(report["mean_log_p"], SCHEMA.log_marginal(params, TABLE).mean())


@pytest.mark.parametrize(
    "other",
    [
        Schema.infer(TABLE, warp=False),
        Schema.infer(TABLE[:50]),
        Schema.infer(TABLE[["age", "mass"]]),
        Schema.infer(TABLE, warp=False, support=False),
    ],
    ids=["not warped", "other rows", "swapped", "plain"],
)
def test_another_schema_is_refused(other, params, tmp_path):
    with pytest.raises(ValueError, match=r"trained with.*params\.schema"):
        other.log_marginal(params, TABLE)
    with pytest.raises(ValueError, match=r"trained with.*params\.schema"):
        jrbm.save(tmp_path / "model", params, schema=other)


@pytest.mark.parametrize("support", [False, True])
def test_another_schema_is_refused_in_any_units(support):
    for rows in (1e-12 * TABLE[["mass"]], 1e16 + 100 * TABLE[["mass"]]):
        params = jrbm.init(KEY, Schema.infer(rows, real="mass", support=support).layer, 2)
        with pytest.raises(ValueError, match="trained with"):
            Schema.infer(rows[:50], real="mass", support=support).log_marginal(params, rows)


def test_a_frame_is_not_scored_without_the_schema(params):
    with pytest.raises(ValueError, match="schema"):
        jrbm.log_marginal(params, TABLE)


def test_a_schema_that_differs_by_rounding_or_by_library_is_accepted(params, tmp_path):
    path = tmp_path / "model"
    jrbm.save(path, params)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    stored = json.loads(metadata["jrbm_schema"])
    for column in stored["columns"]:
        for key in ("centre", "softness", "warped_deviation"):
            column[key] *= 1 + 2**-50
    metadata["jrbm_schema"] = json.dumps(stored)
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)
    nudged = jrbm.load(path)
    assert nudged.schema != SCHEMA
    expected = SCHEMA.log_marginal(params, TABLE)
    for schema in (SCHEMA, nudged.schema, Schema.infer(pl.DataFrame(TABLE.to_dict("list")))):
        assert_close(schema.log_marginal(nudged, TABLE), expected)


def test_equality_tells_types_apart_and_survives_nan(tmp_path):
    def schema_of(labels, name="x"):
        return Schema.infer(pd.DataFrame({name: pd.Categorical(labels)}))

    assert len({schema_of([0, 1]), schema_of([False, True]), schema_of([0.0, 1.0])}) == 3
    assert schema_of(["a", "b"]) == schema_of(["b", "a"]) != schema_of(["a", "c"])
    intervals = pd.cut([1, 5], 2)
    assert schema_of(intervals) == pickle.loads(pickle.dumps(schema_of(intervals)))
    first, second = (schema_of(["a"], name=float("nan")) for _ in range(2))
    assert first == second


def test_the_schema_and_the_estimator_have_the_same_defaults(params):
    assert RBMDensity(2, num_steps=0).fit(TABLE).params_.schema == SCHEMA
    assert (SCHEMA.decode(jrbm.sample(KEY, params, 2000)) > 0).all(axis=None)
    assert not hasattr(SCHEMA, "log_jacobian")
