"""Ising models by a table of every state, in float64, and random models to test on."""

import itertools

import numpy as np
from scipy.special import logsumexp

from jrbm import ising


class Table:
    def __init__(self, model, beta=1.0):
        count = len(model.fields)
        bits = (np.arange(2**count)[:, None] >> np.arange(count)) & 1
        self.states = np.float64(bits if model.binary else 2 * bits - 1)
        upper = np.zeros((count, count))
        upper[tuple(model.edges.T)] = model.couplings
        pulls = self.states @ upper + np.float64(model.fields)[None]
        self.energies = float(model.offset) - (pulls * self.states).sum(1)
        self.log_z = logsumexp(-beta * self.energies)
        self.log_p = -beta * self.energies - self.log_z
        self.p = np.exp(self.log_p)

    @property
    def means(self):
        return self.p @ self.states

    @property
    def covariance(self):
        return self.covariance_of(self.states, self.states)

    @property
    def entropy(self):
        return -self.p @ self.log_p

    def covariance_of(self, first, second):
        return (first - self.p @ first).T * self.p @ (second - self.p @ second)

    def rows_of(self, states):
        return (np.asarray(states) == 1) @ 2 ** np.arange(self.states.shape[1])


def random_edges(rng, count, density):
    """In any order, and with either spin first."""
    pairs = [pair for pair in itertools.combinations(range(count), 2) if rng.random() < density]
    return rng.permutation(rng.permuted(np.reshape(pairs, (-1, 2)), axis=1))


def random_model(rng, count, density=1.0, *, scale=1.0, field=1.0, binary=False):
    edges = random_edges(rng, count, density)
    couplings = scale * rng.normal(size=len(edges))
    fields = scale * field * rng.normal(size=count)
    return ising.Ising(couplings, fields, edges=edges, offset=scale * rng.normal(), binary=binary)


def grid_edges(rows, columns):
    spins = np.arange(rows * columns).reshape(rows, columns)
    across = np.column_stack([spins[:, :-1].ravel(), spins[:, 1:].ravel()])
    down = np.column_stack([spins[:-1].ravel(), spins[1:].ravel()])
    return np.vstack([across, down])


def glass(rng, rows, columns, *, scale=1.0, field=0.0):
    edges = grid_edges(rows, columns)
    couplings = scale * rng.normal(size=len(edges))
    return ising.Ising(couplings, scale * field * rng.normal(size=rows * columns), edges=edges)


def each_method(model):
    """Options for enumeration, which any small model gets, and options that rule it out."""
    return [{}, {"max_units": len(model.fields) - 1}]


def assignment(rng, size, penalty, cost=1.0):
    """A QUBO whose feasible states are permutations, and the energy of each of those."""
    ones, eye = np.ones(size), np.eye(size)
    rules = np.vstack([np.kron(eye, ones), np.kron(ones, eye)])
    costs = cost * rng.random((size, size))
    model = ising.from_qubo(
        penalty * (rules.T @ rules - 4 * np.eye(size**2)) + np.diag(costs.ravel())
    )
    columns = np.array(list(itertools.permutations(range(size))))
    return model, costs[np.arange(size), columns].sum(1) - 2 * size * penalty


def with_hub(rng, count, *, scale=1.0, field=0.0):
    """A ring, and a last spin that is joined to all of it."""
    ring = np.arange(count - 1)
    rim = np.column_stack([ring, np.roll(ring, 1)])
    edges = np.vstack([rim, np.column_stack([ring, np.full_like(ring, count - 1)])])
    couplings = scale * rng.normal(size=len(edges))
    return ising.Ising(couplings, scale * field * rng.normal(size=count), edges=edges)
