import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jrbm
from tests import oracle
from tests.oracle import assert_close

PARAMS = oracle.random_model(4, 3)
ROWS = np.array([[1, 0, 1, 1], [0, 0, 1, 0]])
EXPECTED = oracle.log_p(PARAMS)[[11, 2]]


@pytest.mark.parametrize(
    "rows",
    [
        ROWS.tolist(),
        tuple(map(tuple, ROWS)),
        list(jnp.asarray(ROWS)),
        *(
            ROWS.astype(dtype)
            for dtype in (bool, np.uint8, np.float16, jnp.bfloat16, ">f8", object)
        ),
        np.asfortranarray(ROWS),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS).astype({0: bool, 1: "Int64", 2: "boolean", 3: float}),
        scipy.sparse.csr_array(ROWS),
        ROWS + 5e-7 * (2 * ROWS - 1),
    ],
)
def test_ordinary_array_likes(rows):
    log_p = jrbm.log_marginal(PARAMS, rows)
    assert isinstance(log_p, jax.Array)
    assert_close(log_p, EXPECTED)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int8])
def test_narrow_parameters_are_computed_in_float32(dtype):
    params = jax.tree.map(lambda x: x.astype(dtype), oracle.random_model(9, 6, scale=30))
    for function in (jrbm.log_partition, jax.jit(jrbm.log_partition)):
        assert function(params).dtype == np.float32
        assert_close(function(params), oracle.log_z(params), rtol=2e-6)


@pytest.mark.slow
def test_the_parameters_set_the_dtype(x64):
    assert jrbm.log_marginal(PARAMS, ROWS.astype(float)).dtype == np.float32
    assert jrbm.log_marginal(oracle.random_model(4, 3, dtype=float), ROWS).dtype == np.float64


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (2 * ROWS - 1, r"spins.*\(v \+ 1\) / 2"),
        (np.uint8(255 * ROWS), "grey levels"),
        (ROWS * 2**32, r"\[0, 1\]"),
        (ROWS * 1.001, r"\[0, 1\]"),
        ([1, 0, np.inf, 0], r"\[0, 1\]"),
        ([1, 0, np.nan, 0], r"NaN at \[2\].*observed="),
        (pd.DataFrame([[1, 0, pd.NA, 0]], dtype="Int64"), "NaN"),
        (np.ma.masked_equal(ROWS, 0), "NaN"),
        (ROWS[:, :3], "width 4"),
        (ROWS.T, "Transpose"),
        (ROWS.reshape(2, 2, 2), "Flatten"),
        (1, "width 4"),
        ([[1, 0, 1, 1], [1]], "equal length"),
        (ROWS.astype(str), "real numbers"),
        (ROWS * 1j, "real numbers"),
    ],
)
def test_bad_states_raise_even_when_closed_over(rows, message):
    with pytest.raises(ValueError, match=message):
        jrbm.log_marginal(PARAMS, rows)
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda params: jrbm.free_energy(params, rows))(PARAMS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": PARAMS.weights.T}, "transposed"),
        ({"weights": np.zeros((2, 4, 3))}, "vmap"),
        ({"visible_bias": np.zeros((4, 1))}, "ravel"),
        ({"hidden_bias": np.zeros(1)}, "hidden_bias"),
    ],
)
def test_bad_shapes_raise_at_trace_time_too(change, message):
    for function in (jrbm.log_partition, jax.jit(jrbm.log_partition)):
        with pytest.raises(ValueError, match=message):
            function(dataclasses.replace(PARAMS, **change))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("weights", np.nan),
        ("weights", -np.inf),
        ("visible_bias", np.inf),
        ("visible_bias", np.nan),
        ("hidden_bias", np.inf),
    ],
)
@pytest.mark.slow
def test_bad_parameters_raise_or_give_nan(field, value):
    params = oracle.random_model(4, 3)
    getattr(params, field).flat[1] = value
    with pytest.raises(ValueError, match=f"{field}.*finite"):
        jrbm.log_partition(params)
    assert np.isnan(jax.jit(jrbm.log_partition)(params))
    assert np.isnan(jax.grad(jrbm.log_partition)(params).weights).all()
    for function in (jrbm.free_energy, jrbm.hidden_mean, jrbm.log_marginal):
        assert np.isnan(jax.jit(function)(params, ROWS)).all()


def test_a_parameter_too_large_for_the_working_dtype_raises():
    with pytest.raises(ValueError, match="finite in float32"):
        jrbm.log_partition(dataclasses.replace(PARAMS, hidden_bias=np.full(3, 1e300)))


@pytest.mark.parametrize("bad", [-1, 255, np.nan, np.inf])
def test_a_bad_traced_row_is_nan_and_spoils_no_other(bad):
    log_p = jax.jit(jrbm.log_marginal)(PARAMS, np.vstack([ROWS, [[0, bad, 0, 0]]]))
    assert_close(log_p[:2], EXPECTED)
    assert np.isnan(log_p[2])


def test_a_model_past_the_limit_is_refused():
    large = oracle.random_model(40, 33)
    with pytest.raises(ValueError, match=r"max_units=33.*estimate_log_partition"):
        jrbm.log_partition(large)
    with pytest.raises(ValueError, match="log_z="):
        jrbm.log_marginal(large, np.zeros(40))
    with pytest.raises(ValueError, match="No max_units allows"):
        jrbm.log_partition(oracle.random_model(60, 60), max_units=60)
    assert jrbm.log_marginal(large, np.zeros(40), log_z=0) == -jrbm.free_energy(large, np.zeros(40))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrbm.log_partition(PARAMS, method="ais"), "Choose one of"),
        (lambda: jrbm.log_partition({"weights": 0}), "jrbm.RBM"),
        (lambda: jrbm.log_marginal(PARAMS, ROWS, log_z=np.nan), "finite"),
        (lambda: jrbm.log_marginal(PARAMS, ROWS, log_z=[1, 2]), "one number"),
        (lambda: jrbm.energy(PARAMS, ROWS, np.zeros((5, 3))), "broadcast"),
        (lambda: jrbm.init(0, 2, 2), "random key"),
        (lambda: jrbm.init(jax.random.key(0), 0, 2), "num_visible"),
        (lambda: jrbm.init(jax.random.key(0), 2, 2, scale=-1), "scale"),
        (lambda: jrbm.init(jax.random.key(0), 2, 2, dtype=int), "float"),
        (lambda: jrbm.init(jax.random.key(0), 3, 2, data=ROWS), "width 3"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises(ValueError, match=message):
        call()
