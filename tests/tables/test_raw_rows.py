"""A model with a schema refuses an array of the table's own numbers, and takes any real states."""

import jax
import numpy as np
import pytest
import scipy.sparse

import jrbm
from tests.oracle import assert_close
from tests.tables.test_odd_cells import SHAPES, independent_model

pytestmark = pytest.mark.filterwarnings("ignore:Some cells")
KEY = jax.random.key(0)
RAW = np.random.default_rng(0).normal([44, 200], [5, 14], (60, 2))
SCHEMA = jrbm.Schema.infer(RAW)
STATES, _ = SCHEMA.encode(RAW)
PARAMS = jrbm.init(KEY, SCHEMA.layer, 2, data=STATES)
REMEDY = r"own numbers.*params\.schema\.log_marginal.*schema\.encode"
FIRST = [True, False]

CALLS = {
    "log_marginal": lambda v: jrbm.log_marginal(PARAMS, v),
    "with holes": lambda v: jrbm.log_marginal(PARAMS, v, observed=FIRST),
    "free_energy": lambda v: jrbm.free_energy(PARAMS, v),
    "energy": lambda v: jrbm.energy(PARAMS, v, [0, 1]),
    "hidden_mean": lambda v: jrbm.hidden_mean(PARAMS, v),
    "impute": lambda v: jrbm.impute(PARAMS, v, FIRST),
    "conditionals": lambda v: jrbm.conditionals(PARAMS, v),
    "log_pseudolikelihood": lambda v: jrbm.log_pseudolikelihood(PARAMS, v),
    "couplings": lambda v: jrbm.couplings(PARAMS, v),
    "entropy": lambda v: jrbm.entropy(PARAMS, v=v, observed=FIRST),
    "sample": lambda v: jrbm.sample(KEY, PARAMS, 1, v=v, observed=FIRST),
    "sample_hidden": lambda v: jrbm.sample_hidden(KEY, PARAMS, v),
    "gibbs": lambda v: jrbm.gibbs(KEY, PARAMS, v),
    "init": lambda v: jrbm.init(KEY, SCHEMA.layer, 2, data=v),
    "fit": lambda v: jrbm.fit(KEY, PARAMS, v, num_steps=1),
    "validation": lambda v: jrbm.fit(KEY, PARAMS, STATES, validation=v, num_steps=1),
    "contrastive_loss": lambda v: jrbm.contrastive_loss(PARAMS, v, STATES),
    "estimate": lambda v: jrbm.estimate_log_partition(KEY, PARAMS, data=v),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_function_refuses_raw_rows(name):
    with pytest.raises(ValueError, match=REMEDY):
        CALLS[name](RAW)


@pytest.mark.parametrize(
    "rows",
    [
        RAW[0],
        RAW.tolist(),
        RAW.astype(int),
        RAW.reshape(3, 20, 2),
        RAW.repeat(100, 0),
        scipy.sparse.csr_array(RAW),
        np.where(RAW > 210, np.nan, RAW),
    ],
    ids=["one row", "list", "integers", "axes", "many", "sparse", "holes"],
)
def test_every_form_of_raw_rows_is_refused(rows):
    with pytest.raises(ValueError, match=REMEDY):
        jrbm.free_energy(PARAMS, rows)


def test_the_remedies_work():
    assert np.isfinite(jrbm.free_energy(PARAMS.replace(schema=None), RAW)).all()
    # The model's columns are nearly independent Gaussians, whose mean log density is known.
    expected = -np.log(RAW.std(0) * np.sqrt(2 * np.pi * np.e)).sum()
    assert_close(PARAMS.schema.log_marginal(PARAMS, RAW).mean(), expected, atol=0.01)


def test_traced_raw_rows_give_nan_and_traced_states_their_values():
    mask = np.broadcast_to(FIRST, RAW.shape)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        score = jax.jit(lambda params, v: jrbm.log_marginal(params, v, observed=mask))
        assert np.isnan(score(PARAMS, RAW)).all()
        assert_close(score(PARAMS, STATES), jrbm.log_marginal(PARAMS, STATES, observed=mask))
    assert np.isnan(jax.jit(lambda params: jrbm.free_energy(params, RAW))(PARAMS)).all()

    def slope(params):
        return jax.jit(jax.grad(lambda v: jrbm.free_energy(params, v).sum()))(STATES)

    assert_close(slope(PARAMS), slope(PARAMS.replace(schema=None)))


@pytest.mark.parametrize(
    "name", [name for name in SHAPES if name not in ("normal", "signed whole")]
)
def test_a_column_of_any_shape_is_refused_raw(name):
    # The two that are left out are centred on 0 and straight, so their states are their numbers.
    table = SHAPES[name](np.random.default_rng(0).normal(size=(400, 1)))
    params = independent_model(jrbm.Schema.infer(table[:300]), table[:300])
    for rows in (table[:300], table[300:]):
        with pytest.raises(ValueError, match=r"schema\.encode"):
            jrbm.free_energy(params, rows)


@pytest.mark.parametrize("support", [True, False])
@pytest.mark.parametrize("name", SHAPES)
def test_no_states_are_refused(name, support):
    table = SHAPES[name](np.random.default_rng(1).normal(size=(300, 1)))
    schema = jrbm.Schema.infer(table, support=support)
    params = independent_model(schema, table)
    ordered = np.sort(table, axis=0)
    for rows in (table, ordered[150:], ordered[:150], ordered[-30:], ordered[-1:], 1e3 * table):
        states, observed = schema.encode(rows)
        assert np.isfinite(jrbm.hidden_mean(params, states, observed=observed)).all()
    for model in (params, jrbm.init(KEY, schema.layer, 1)):
        samples = np.asarray(jrbm.sample(KEY, model, 300))
        for rows in (samples, samples.max(0), np.zeros_like(samples)):
            assert np.isfinite(jrbm.hidden_mean(model, rows)).all()


def test_a_column_with_no_support_is_refused_raw():
    far = 1e9 + RAW
    params = independent_model(jrbm.Schema.infer(far, support=False), far)
    with pytest.raises(ValueError, match=REMEDY):
        jrbm.free_energy(params, far)
