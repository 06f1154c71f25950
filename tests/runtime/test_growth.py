"""Memory and compiled programs follow the job, and absurd jobs are refused."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jrbm
from benchmarks.growth import count_compilations
from jrbm.runtime import machine
from tests import oracle
from tests.oracle import M, assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


WIDE, ROWS = oracle.random_model(600, 3, 0.1), np.random.default_rng(0).random((4000, 600)) < 0.5


def test_new_row_counts_seldom_compile():
    params, rows = oracle.random_model(2000, 400, 0.01), np.ones((400, 2000), np.uint8)
    score = partial(jrbm.log_marginal, params, log_z=0)
    counts = [count_compilations(score, rows[:n]) for n in range(1, 400, 4)]
    assert 1 <= np.count_nonzero(counts) <= 10


@pytest.mark.parametrize(
    "call",
    [
        lambda n: jrbm.fit(KEY, WIDE, ROWS[:n], num_steps=1),
        lambda n: jrbm.gibbs(KEY, WIDE, ROWS[:n], num_steps=2),
        lambda n: jrbm.sample(KEY, WIDE, 3 * n),
        lambda n: jrbm.log_marginal(WIDE, ROWS[: n // 10], observed=ROWS[-n // 10 :]),
        lambda n: jrbm.impute(WIDE, ROWS[: n // 10], ROWS[-n // 10 :]),
    ],
    ids=["fit", "gibbs", "sample", "log_marginal", "impute"],
)
def test_twelve_nearby_counts_share_their_programs(call):
    assert 1 <= sum(count_compilations(call, count) for count in range(1000, 1120, 10)) <= 3


def test_finding_holes_takes_work_in_step_with_the_columns(cpu_devices):
    def operations(num_columns):
        fill = jax.jit(partial(jrbm.impute, oracle.random_model(num_columns, 1)))
        rows = np.zeros((16, num_columns), bool)
        return fill.lower(rows, rows).cost_analysis()["flops"]

    assert operations(4000) < 15 * operations(400)


def test_a_small_model_compiles_nothing():
    def calls():
        params = jrbm.init(KEY, 6, 4, data=np.eye(6))
        v = np.asarray(jrbm.gibbs(KEY, params, jrbm.sample(KEY, params, 100)))
        jrbm.impute(params, v[:5], v[5:10]), jrbm.log_marginal(params, v)
        jrbm.moments(params), jrbm.covariance(params), jrbm.entropy(params)
        jrbm.most_probable(params, k=2), jrbm.conditionals(params, v)

    jax.random.key_data(KEY)
    assert count_compilations(calls) == 0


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


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
    ids=["version 2", "version 1"],
)
def test_a_containers_limit_is_the_memory(line, file, tmp_path, monkeypatch, cpu_devices):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("20000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(line)
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    with pytest.raises(ValueError, match=r"memory of 0\.02 GB"):
        jrbm.sample(KEY, M, 10**6)


def test_the_default_device_is_the_one_that_is_asked_and_used():
    device = jax.devices("cpu")[3]
    with jax.default_device(device):
        assert machine.default_device() == device
        assert jrbm.log_partition(M).devices() == {device}
    with jax.default_device("cpu"):
        assert machine.default_device().platform == "cpu"
    assert jrbm.moments(jax.device_put(M, device)).visible.devices() == {device}
