"""Ising models as RBMs, against a table of every state of their spins."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp, softmax

import jrbm
from benchmarks.solvable import lattice, sherrington_kirkpatrick
from jrbm import ising
from tests import oracle
from tests.ising.oracle import Table, random_model
from tests.oracle import assert_close

KEY = jax.random.key(0)
TRIANGLE = np.eye(3) - 1


class Spins:
    def __init__(self, couplings, fields):
        self.s = 2 * oracle.states(len(fields)) - 1
        self.logs = ((self.s @ couplings) * self.s).sum(1) / 2 + self.s @ fields
        self.log_z = logsumexp(self.logs)
        self.p = softmax(self.logs)
        self.means = self.p @ self.s
        self.pairs = (self.s.T * self.p) @ self.s

    def logs_of(self, v):
        return self.logs[np.int64(v) @ 2 ** np.arange(self.s.shape[1])[::-1]]


def test_a_frustrated_triangle():
    params, offset = jrbm.from_ising(TRIANGLE)
    assert_close(jrbm.log_partition(params) + offset, 2.79784612)
    assert_close(4 * jrbm.covariance(params)[0, 1], -0.32524245)
    log_p = np.asarray(jrbm.log_marginal(params, oracle.states(3)))
    assert (log_p > log_p.max() - 1e-4).sum() == 6
    assert 0 < jrbm.most_probable(params).visible.sum() < 3


@pytest.mark.parametrize("binary", [False, True])
def test_an_ising_model_becomes_an_rbm(binary):
    model = random_model(np.random.default_rng(0), 7, binary=binary)
    truth = Table(model, beta=0.7)
    params, offset = jrbm.from_ising(model, beta=0.7)
    assert_close(jrbm.log_partition(params) + offset, truth.log_z)
    assert_close(jrbm.log_marginal(params, truth.states == 1), truth.log_p, 1e-5, 1e-6)


@pytest.mark.parametrize("beta", [0.01, 1, 10, 40])
@pytest.mark.parametrize("tiles", ["", pytest.param("product_bits=4", marks=pytest.mark.slow)])
def test_every_question_on_the_gaussian_kernel(beta, tiles, monkeypatch):
    """One tile runs in NumPy, and many are compiled."""
    monkeypatch.setenv("JRBM_TILES", tiles)
    couplings, fields = (beta * x for x in sherrington_kirkpatrick(18))
    truth = Spins(couplings, fields)
    params, offset = jrbm.from_ising(couplings, fields)
    slack = 1 + beta
    assert_close(jrbm.log_partition(params) + offset, truth.log_z, 2e-5 * slack)
    assert_close(2 * jrbm.moments(params).visible - 1, truth.means, 2e-5 * slack)
    spread = truth.pairs - np.outer(truth.means, truth.means)
    assert_close(4 * jrbm.covariance(params), spread, 5e-5 * slack)
    entropy = truth.log_z - truth.p @ truth.logs
    assert_close(jrbm.entropy(params, layer="visible"), entropy, 1e-4 * slack)
    s = 2 * np.float64(jrbm.sample(KEY, params, 4096)) - 1
    assert_close(s.T @ s / len(s), truth.pairs, 0.07)
    best = jrbm.most_probable(params, k=10).visible
    assert len(np.unique(best, axis=0)) == 10
    assert_close(truth.logs_of(best), np.sort(truth.logs)[:-11:-1], 1e-5 * beta)


@pytest.mark.slow
def test_the_gaussian_kernel_on_a_mesh(cpu_devices):
    couplings, fields = (3 * x for x in sherrington_kirkpatrick(16))
    truth = Spins(couplings, fields)
    params, offset = jrbm.from_ising(couplings, fields)
    mesh = jax.make_mesh((3,), ("tiles",), devices=jax.devices("cpu"))
    assert_close(jrbm.log_partition(params, mesh=mesh) + offset, truth.log_z, 1e-4)
    spread = truth.pairs - np.outer(truth.means, truth.means)
    assert_close(4 * jrbm.covariance(params, mesh=mesh), spread, 2e-4)
    assert_close(2 * jrbm.sample(KEY, params, 4096, mesh=mesh).mean(0) - 1, truth.means, 0.07)
    best = jrbm.most_probable(params, k=4, mesh=mesh).visible
    assert_close(truth.logs_of(best), np.sort(truth.logs)[:-5:-1])


@pytest.mark.slow
def test_the_gradient_on_a_lattice_where_eigenvalues_repeat():
    bonds = np.float32(lattice(4, is_periodic=True))
    fields = np.zeros(16, np.float32)

    def log_z(couplings, fields):
        params, offset = jrbm.from_ising(couplings, fields)
        return jrbm.log_partition(params) + offset

    betas = np.float32([0, 0.4, -0.7])
    both = jax.vmap(jax.value_and_grad(log_z, (0, 1)), (0, None))
    values, slopes = jax.jit(both)(betas[:, None, None] * bonds, fields)
    for beta, value, by_coupling, by_field in zip(betas, values, *slopes, strict=True):
        truth = Spins(beta * bonds, fields)
        assert_close(value, truth.log_z, 3e-5)
        assert_close(by_coupling, truth.pairs / 2, 1e-4)
        assert_close(by_field, truth.means, 1e-4)


def test_to_ising_is_the_inverse():
    couplings, fields = sherrington_kirkpatrick(7)
    params, offset = jrbm.from_ising(couplings, fields)
    for found, expected in zip(jrbm.to_ising(params), (couplings, fields, offset), strict=True):
        assert_close(found, expected)
    other = oracle.random_model(6, 3).replace(hidden=jrbm.Gaussian(3, loc=[1, 2, 3]))
    *ising, offset = jrbm.to_ising(other)
    assert_close(Spins(*ising).log_z, jrbm.log_partition(other) + offset)


@pytest.mark.parametrize(
    ("couplings", "fields", "message"),
    [
        ([[0, 1], [2, 0]], None, r"not symmetric.*\(J \+ J\.T\) / 2"),
        ([[1, 1], [1, 0]], None, "diagonal.*set it to 0"),
        ([[0, np.inf], [np.inf, 0]], None, "not finite"),
        ([[0, 1], [1, 0]], [0, np.nan], "not finite"),
    ],
)
def test_bad_values_raise_or_give_nan(couplings, fields, message):
    with pytest.raises(ValueError, match=message):
        jrbm.from_ising(couplings, fields)
    arrays = np.float32(couplings), np.float32(fields or [0, 0])
    assert np.isnan(jax.jit(lambda *x: jrbm.log_partition(jrbm.from_ising(*x)[0]))(*arrays))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrbm.from_ising(np.zeros((2, 3))), "square.*from_spins"),
        (lambda: jrbm.from_ising(TRIANGLE, [0, 0]), "each of 3 spins"),
        (lambda: jrbm.from_ising(np.triu(TRIANGLE)), r"triangular.*J \+ J\.T.*from_qubo"),
        (lambda: jrbm.from_ising(1e-50 * TRIANGLE), "out of range for float32.*jrbm.ising"),
        (lambda: jrbm.from_ising(ising.Ising(TRIANGLE), [0, 0, 0]), "holds its fields"),
        (lambda: jrbm.log_partition(jrbm.from_ising(lattice(8))[0]), "jrbm.ising"),
        (lambda: jrbm.to_ising(oracle.M), "to_spins"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e-9, 1e-4, 1, 100])
@pytest.mark.parametrize("count", [5, 12, 15])
def test_the_ground_state_does_not_depend_on_scale(scale, count):
    rng = np.random.default_rng(count)
    for coupling, field in [(1, 1), (1, 0), (0, 1)] * 2:
        upper = coupling * np.triu(rng.normal(size=(count, count)), 1)
        fields = field * rng.normal(size=count)
        truth = Spins(upper + upper.T, fields)
        params, _ = jrbm.from_ising(scale * (upper + upper.T), scale * fields)
        assert_close(truth.logs_of(jrbm.most_probable(params).visible[0]), truth.logs.max())


def test_labels_that_do_not_match_are_refused():
    frame = pd.DataFrame(TRIANGLE, index=list("abc"), columns=list("abc"))
    fields = pd.Series([1.0, 2, 3], index=list("abc"))
    assert_close(jrbm.to_ising(jrbm.from_ising(frame, fields)[0])[1], [1, 2, 3])
    jrbm.from_spins(frame, fields, fields)
    for call in [
        lambda: jrbm.from_ising(frame, fields[::-1]),
        lambda: jrbm.from_ising(frame[::-1], fields),
        lambda: jrbm.from_ising(TRIANGLE, pd.Series([1.0, 2, 3])[::-1]),
        lambda: jrbm.from_spins(frame, fields[::-1], fields),
        lambda: jrbm.from_spins(frame, fields, fields.rename({"a": "z"})),
    ]:
        with pytest.raises(ValueError, match=r"labels of .* do not match"):
            call()
