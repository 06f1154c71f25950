"""Derivatives of cold enumerated Ising models in float32, against tables in float64."""

import jax
import numpy as np
import pytest

from jrbm import ising
from tests.ising.oracle import Table, random_model
from tests.oracle import assert_close

pytestmark = pytest.mark.slow


def dense(couplings, fields=None):
    return ising.Ising(np.float32(couplings - np.diag(np.diag(couplings))), fields)


def partition(numbers):
    return dense(-np.outer(numbers, numbers))


def sk_glass(rng, count):
    upper = np.triu(rng.normal(size=(count, count)), 1) / np.sqrt(count)
    return dense(upper + upper.T)


def assignment(rng, size, penalty):
    rules = np.vstack([np.kron(np.eye(size), np.ones(size)), np.kron(np.ones(size), np.eye(size))])
    costs = rng.random(size**2)
    return ising.from_qubo(penalty * rules.T @ rules + np.diag(costs - 4 * penalty))


def independent_set(rng, like, penalty):
    """On a random part of the edges of another QUBO, so that the two share a program."""
    is_edge = rng.random(len(like.edges)) < 0.7
    return like.replace(couplings=-1.0 * penalty * is_edge, fields=rng.random(like.num_spins))


def cumulant(model, beta, order):
    """The second or third cumulant of `-β·E`."""
    truth = Table(model, float(beta))
    return truth.p @ (beta * (truth.p @ truth.energies - truth.energies)) ** order


def heat_capacity(model, beta):
    return beta**2 * jax.grad(jax.grad(lambda b: ising.log_partition(model, beta=b)))(beta)


def entropy_lost(model, beta):
    """The same number, as `-β·dS/dβ`."""
    return -beta * jax.grad(lambda b: ising.entropy(model, beta=b))(beta)


NUMBERS = partition([17, 13, 10, 6, 6, 1, 2, 1, 4, 16, 13, 18, 10, 12])


def test_the_heat_capacity_without_jit():
    assert_close(heat_capacity(NUMBERS, 1.0), 0.269, 2e-3, 0)
    assert_close(heat_capacity(NUMBERS, 3.0), 0.0008, 2e-4, 0)
    assert_close(heat_capacity(dense(-np.ones((5, 5))), 1000.0), 0, 1e-4, 0)


@pytest.mark.parametrize("count", [9, 16])
def test_the_heat_capacity_at_every_temperature(count):
    def both(couplings, beta):
        model = ising.Ising(couplings, edges=np.transpose(np.triu_indices(count, 1)))
        return heat_capacity(model, beta), entropy_lost(model, beta)

    sweep = jax.jit(jax.vmap(both, (None, 0)))
    rng = np.random.default_rng(count)
    for _ in range(3):
        for model, betas in [
            (sk_glass(rng, count), [1, 10, 100, 1000]),
            (partition(rng.integers(1, 19, count)), [0.01, 0.3, 1, 3]),
            (dense(-rng.uniform(1, 1.01, (1, 1)) * np.ones((count, count))), [1, 10, 100, 300]),
        ]:
            found = np.transpose(sweep(np.float32(model.couplings), np.float32(betas)))
            for beta, by_both_ways in zip(betas, found, strict=True):
                rounding = 2e-6 * beta * abs(model.couplings).sum()
                assert_close(by_both_ways, cumulant(model, beta, 2), max(2e-3, rounding), 5e-3)


def test_a_third_derivative():
    third = jax.jit(jax.grad(jax.grad(jax.grad(lambda b: ising.log_partition(NUMBERS, beta=b)))))
    for beta in (1.0, 3.0):
        assert_close(beta**3 * third(beta), cumulant(NUMBERS, beta, 3), 1e-2, 1e-2)


def test_a_hessian_in_the_couplings():
    def log_z(couplings):
        return ising.log_partition(ising.Ising(couplings, edges=NUMBERS.edges))

    truth = Table(NUMBERS)
    first, second = NUMBERS.edges.T
    products = truth.states[:, first] * truth.states[:, second]
    hessian = jax.jit(jax.hessian(log_z))(NUMBERS.couplings)
    assert_close(hessian, truth.covariance_of(products, products), 2e-3)


def test_penalties_of_a_thousand():
    rng = np.random.default_rng(0)

    @jax.jit
    def answers(model, states):
        mean_energy = -jax.grad(lambda beta: ising.log_partition(model, beta=beta))(1.0)
        probabilities = ising.means(model), ising.entropy(model), ising.log_prob(model, states)
        return mean_energy, heat_capacity(model, 1.0), *probabilities

    rooks = assignment(rng, 4, 1000)
    for model in (rooks, independent_set(rng, rooks, 1000)):
        truth = Table(model)
        rows = np.argsort(truth.energies)[:5]
        mean_energy, *others = answers(model, truth.states[rows])
        assert_close(mean_energy, truth.p @ truth.energies, 5e-3, 1e-6)
        expected = cumulant(model, 1, 2), truth.means, truth.entropy, truth.log_p[rows]
        for found, value in zip(others, expected, strict=True):
            assert_close(found, value, 5e-3, 0)


def test_the_mean_energy_of_an_assignment_without_jit():
    model = assignment(np.random.default_rng(1), 4, 1000)
    truth = Table(model)
    found = -jax.grad(lambda beta: ising.log_partition(model, beta=beta))(1.0)
    assert_close(found, truth.p @ truth.energies, 5e-3, 1e-6)


def test_a_larger_penalty_is_right_or_nan():
    rng = np.random.default_rng(0)
    means = jax.jit(lambda q: ising.means(ising.from_qubo(q)))
    for size in (2, 4, 8):
        for penalty in (100.3, 1000.3, 3000.3, 1e4, 1e6):
            q = np.float32(penalty + np.diag(rng.random(16) - 2 * size * penalty))
            found = means(q)
            if penalty < 2000 or not np.isnan(found).all():
                assert_close(found, Table(ising.from_qubo(np.float64(q))).means, 2**-6, 0)


def test_second_derivatives_through_a_scan():
    model = random_model(np.random.default_rng(0), 13, scale=0.3)
    betas = np.float32([0.5, 1])

    def total(betas):
        return jax.lax.map(lambda beta: ising.log_partition(model, beta=beta), betas).sum()

    expected = np.diag([cumulant(model, beta, 2) / beta**2 for beta in betas])
    assert_close(jax.jit(jax.jacrev(jax.grad(total)))(betas), expected, 1e-4)
    assert_close(jax.jit(jax.hessian(total))(betas), expected, 1e-4)
