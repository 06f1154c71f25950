"""Ising models to anneal: graphs to time sweeps on, and hard models whose answers are known."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import gammaln, logsumexp

from benchmarks.harness import reference
from benchmarks.solvable import kaufman
from jrbm import ising


def torus_edges(*sides):
    sites = np.arange(np.prod(sides)).reshape(sides)
    ends = [np.roll(sites, -1, axis).ravel() for axis in range(len(sides))]
    return np.column_stack([np.tile(sites.ravel(), len(sides)), np.concatenate(ends)])


def square_edges(side):
    edges = torus_edges(side, side)
    return edges[edges[:, 0] < edges[:, 1]]


def all_pairs(count):
    return np.column_stack(np.triu_indices(count, 1))


def random_edges(rng, num_spins, num_edges):
    return rng.choice(all_pairs(num_spins), num_edges, replace=False)


def normal(rng, edges, scale=1.0, field=0.0):
    """Returns a model with normal couplings and fields, of those deviations."""
    fields = field * rng.normal(size=edges.max() + 1)
    return ising.Ising(scale * rng.normal(size=len(edges)), fields, edges=edges)


def signs(rng, edges):
    return ising.Ising(rng.choice([-1, 1], len(edges)), edges=edges)


def five_graphs():
    rng = np.random.default_rng(0)
    return {
        "32×32 torus, ±1": signs(rng, torus_edges(32, 32)),
        "10×10×10 torus, normal": normal(rng, torus_edges(10, 10, 10)),
        "2,000 spins, 20,000 random edges, ±1": signs(rng, random_edges(rng, 2000, 20_000)),
        "800 spins, 19,000 random edges, -1": ising.Ising(-1, edges=random_edges(rng, 800, 19_000)),
        "all pairs of 300 spins, normal": normal(rng, all_pairs(300), 300**-0.5),
    }


def max_cut(name):
    """Returns a model whose energy is the sum of all weights, less twice a cut."""
    table = np.loadtxt(reference(f"{name}.txt"), skiprows=1)
    return ising.Ising(-table[:, 2], edges=table[:, :2] - 1)


class Solved(NamedTuple):
    """A model, some β, and a function that gives its exact log Z in float64 at any β."""

    model: ising.Ising
    betas: np.ndarray
    log_z: Callable[[float], float]


def summed(model, betas):
    def log_z(beta):
        with jax.enable_x64():
            return float(ising.log_partition(model, beta=beta))

    return Solved(model, np.array(betas, float), log_z)


def _from_levels(model, betas, energies, log_counts=0):
    return Solved(model, np.array(betas), lambda beta: logsumexp(log_counts - beta * energies))


def magnet(rng, side=12):
    """A ferromagnet with no field, above, at and below its critical point."""
    model = ising.Ising(1, edges=torus_edges(side, side))
    return Solved(model, np.array([0.3, 0.44, 0.6]), lambda beta: kaufman(side, beta))


def tilted_magnet(rng):
    """A cold ferromagnet whose two phases a tiny field parts."""
    field = 10 ** rng.uniform(-4, -1)
    return summed(ising.Ising(1, field, edges=square_edges(10)), [0.5, 1, 3])


def random_field_magnet(rng):
    return summed(ising.Ising(1, rng.normal(size=100), edges=square_edges(10)), [0.5, 1, 3])


def glass(rng):
    return summed(normal(rng, square_edges(10), field=rng.choice([0, 0.2])), [1, 2, 5])


def degenerate_glass(rng):
    return summed(signs(rng, square_edges(10)), [1, 3, 20])


def dense_glass(rng):
    return summed(normal(rng, all_pairs(20), 20**-0.5, 0.1), [1, 3, 30])


def scaled_glass(rng):
    """Its couplings are from 1e-6 to 1e6 in size, and it is hot, cold or wholly frozen."""
    scale = 10 ** rng.uniform(-6, 6)
    return summed(normal(rng, square_edges(8), scale, scale / 4), np.sort([1, 2 / scale]))


def spread_glass(rng):
    """The couplings of one model span four orders of magnitude."""
    edges = square_edges(8)
    couplings = rng.choice([-1, 1], len(edges)) * 10 ** rng.uniform(-2, 2, len(edges))
    return summed(ising.Ising(couplings, edges=edges), [0.1, 1, 10])


def hubs(rng):
    """Six hubs that are joined to each other, and to most of 120 other spins."""
    spokes = np.array(list(itertools.product(range(6), range(6, 126))))
    edges = np.vstack([all_pairs(6), spokes[rng.random(len(spokes)) < 0.7]])
    return summed(normal(rng, edges, field=0.3), [0.2, 1, 3])


def two_phases(rng):
    """A small, stiff magnet that is tied to a large, soft one, against the fields of both.

    The soft one orders last. Which way the stiff one should point changes as it does.
    """
    stiff, soft = 10, 60
    field, tie = rng.uniform(0.1, 0.5), rng.uniform(0.002, 0.01)
    is_stiff = np.arange(stiff + soft) < stiff
    edges = all_pairs(stiff + soft)
    couplings = np.array([1 / soft, tie, 1])[is_stiff[edges].sum(1)]
    model = ising.Ising(couplings, np.where(is_stiff, field, -field / 2), edges=edges)
    ups, soft_ups = np.indices((stiff + 1, soft + 1)).reshape(2, -1)
    a, b = 2 * ups - stiff, 2 * soft_ups - soft
    log_weights = (
        (a**2 - stiff) / 2 + (b**2 - soft) / (2 * soft) + tie * a * b + field * (a - b / 2)
    )
    log_counts = _log_choose(stiff, ups) + _log_choose(soft, soft_ups)
    return _from_levels(model, [0.7, 1.5, 4], -log_weights, log_counts)


def _log_choose(total, chosen):
    return gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1)


def assignment(rng, size=6):
    """A QUBO whose penalty, of 10 or 1,000, leaves next to no weight outside the permutations."""
    penalty = rng.choice([10, 1000])
    ones, eye = np.ones(size), np.eye(size)
    rules = np.vstack([np.kron(eye, ones), np.kron(ones, eye)])
    costs = rng.choice([0, 1, 4]) * rng.random((size, size))
    model = ising.from_qubo(
        penalty * (rules.T @ rules - 4 * np.eye(size**2)) + np.diag(costs.ravel())
    )
    columns = np.array(list(itertools.permutations(range(size))))
    energies = costs[np.arange(size), columns].sum(1) - 2 * size * penalty
    return _from_levels(model, [1.5, 3], energies)


def large_assignment(rng):
    """The same with more permutations than there are chains."""
    return assignment(rng, 8)


FAMILIES = (
    magnet,
    tilted_magnet,
    random_field_magnet,
    glass,
    degenerate_glass,
    dense_glass,
    scaled_glass,
    spread_glass,
    hubs,
    two_phases,
    assignment,
    large_assignment,
)
