"""A model that has a schema never takes a data frame for its encoded rows."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jrbm

KEY = jax.random.key(0)
FRAME = pd.DataFrame(np.random.default_rng(0).lognormal(size=(40, 2)), columns=["part", "whole"])
SCHEMA = jrbm.Schema.infer(FRAME)
ROWS, _ = SCHEMA.encode(FRAME)
PARAMS = jrbm.init(KEY, SCHEMA.layer, 2, data=ROWS)
REMEDY = r"has a schema.*params\.schema\.log_marginal\(params, table\).*schema\.encode"

CALLS = {
    "log_marginal": lambda v: jrbm.log_marginal(PARAMS, v),
    "with holes": lambda v: jrbm.log_marginal(PARAMS, v, observed=[True, False]),
    "free_energy": lambda v: jrbm.free_energy(PARAMS, v),
    "energy": lambda v: jrbm.energy(PARAMS, v, [0, 1]),
    "hidden_mean": lambda v: jrbm.hidden_mean(PARAMS, v),
    "impute": lambda v: jrbm.impute(PARAMS, v, [True, False]),
    "conditionals": lambda v: jrbm.conditionals(PARAMS, v),
    "log_pseudolikelihood": lambda v: jrbm.log_pseudolikelihood(PARAMS, v),
    "couplings": lambda v: jrbm.couplings(PARAMS, v),
    "entropy": lambda v: jrbm.entropy(PARAMS, v=v, observed=[True, False]),
    "sample": lambda v: jrbm.sample(KEY, PARAMS, 1, v=v, observed=[True, False]),
    "sample_hidden": lambda v: jrbm.sample_hidden(KEY, PARAMS, v),
    "gibbs": lambda v: jrbm.gibbs(KEY, PARAMS, v),
    "init": lambda v: jrbm.init(KEY, SCHEMA.layer, 2, data=v),
    "fit": lambda v: jrbm.fit(KEY, PARAMS, v, num_steps=1),
    "validation": lambda v: jrbm.fit(KEY, PARAMS, ROWS, validation=v, num_steps=1),
    "contrastive_loss": lambda v: jrbm.contrastive_loss(PARAMS, v, ROWS),
    "estimate": lambda v: jrbm.estimate_log_partition(KEY, PARAMS, data=v),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_function_refuses_a_frame(name):
    with pytest.raises(ValueError, match=REMEDY):
        CALLS[name](FRAME)


@pytest.mark.parametrize(
    "table",
    [
        pl.DataFrame(FRAME.to_dict("list")),
        FRAME.assign(kind="a"),
        FRAME.iloc[0],
        [FRAME.iloc[0], FRAME.iloc[1]],
        {"part": 0.3, "whole": 0.9},
    ],
    ids=["polars", "text", "one row", "a list of rows", "dictionary"],
)
def test_every_form_of_table_is_refused(table):
    with pytest.raises(ValueError, match=REMEDY):
        jrbm.log_marginal(PARAMS, table)


def test_a_traced_model_refuses_a_frame():
    with pytest.raises(ValueError, match=REMEDY):
        jax.jit(lambda params: jrbm.free_energy(params, FRAME))(PARAMS)


def test_a_model_with_real_hidden_units_refuses_a_frame():
    flags = FRAME > 1
    params = jrbm.init(KEY, jrbm.Schema.infer(flags).layer, jrbm.Gaussian(2))
    with pytest.raises(ValueError, match=REMEDY):
        jrbm.log_marginal(params, flags)


def test_encoded_rows_hidden_states_and_models_without_a_schema_pass():
    assert np.isfinite(jrbm.log_marginal(PARAMS, ROWS)).all()
    assert np.isfinite(jrbm.visible_mean(PARAMS, pd.DataFrame([[0, 1]]))).all()
    assert np.isfinite(jrbm.log_marginal(PARAMS.replace(schema=None), FRAME)).all()


def test_the_repr_shows_a_schema_and_the_transpose_has_none():
    assert repr(PARAMS).endswith(", with a schema)")
    assert jrbm.transpose(PARAMS).schema is None
