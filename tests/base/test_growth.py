"""Memory and compiled programs follow the job, and absurd jobs are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse

import jrbm
from benchmarks.growth import count_compilations
from tests import oracle
from tests.oracle import M, assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


def test_new_row_counts_seldom_compile():
    params, rows = oracle.random_model(5, 2), np.ones((400, 5), np.uint8)
    counts = [count_compilations(jrbm.log_marginal, params, rows[:n]) for n in range(1, 400, 4)]
    assert 1 <= np.count_nonzero(counts) <= 10


def test_equal_optimizers_share_a_program():
    def fit(rate):
        return jrbm.fit(KEY, M, np.eye(2), num_steps=2, optimizer=optax.adam(rate)).params.weights

    first = fit(0.123)
    assert count_compilations(fit, 0.123) == 0
    assert not np.allclose(fit(0.5), first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrbm.sample(KEY, M, 10**18), "limit"),
        (lambda: jrbm.fit(KEY, M, np.eye(2), num_steps=3 * 10**9), "limit"),
        (lambda: jrbm.init(KEY, 10**7, 10**7), "limit"),
        (lambda: jrbm.fit(KEY, M, np.eye(2), num_steps=jnp.ceil(2.5)), r"int\(\)"),
        (lambda: jrbm.log_marginal(M, list(np.ma.array(np.eye(2), mask=np.eye(2)))), "observed="),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_frames_whose_labels_disagree():
    v, observed = pd.DataFrame({"a": [1], "b": [0]}), pd.DataFrame({"b": [False], "a": [True]})
    with pytest.raises(ValueError, match="another order"):
        jrbm.log_marginal(M, v, observed=observed)


def test_sparse_rows_give_the_dense_results_and_are_never_whole(monkeypatch):
    rows = (np.random.default_rng(0).random((9000, 300)) < 0.01).astype(np.uint8)
    sparse, usual, sizes = scipy.sparse.coo_array(rows), scipy.sparse.csr_array.toarray, []
    monkeypatch.setattr(
        scipy.sparse.csr_array, "toarray", lambda x: (sizes.append(x.shape[0]), usual(x))[1]
    )

    def answers(data):
        params = jrbm.fit(KEY, jrbm.init(KEY, 300, 2, data=data), data, num_steps=3).params
        holes = jrbm.log_marginal(params, data, observed=np.arange(300) > 0)
        return params.weights, jrbm.hidden_mean(params, data), holes

    for found, expected in zip(answers(sparse), answers(rows), strict=True):
        assert_close(found, expected)
    assert 0 < max(sizes) <= 4096
    with pytest.raises(ValueError, match="2"):
        jrbm.free_energy(M, scipy.sparse.coo_array(([1, 1], ([0, 0], [1, 1])), (1, 2)))
