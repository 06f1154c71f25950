"""Generators of hard models whose log Z is known, one for each way in which annealing can fail.

Each takes a NumPy generator and returns a `Case`. The models of a family come in one or two shapes,
so that a study of hundreds compiles few programs. Tests use them too.
"""

import jax
import numpy as np
from scipy.special import logsumexp

import jrbm
from benchmarks import solvable
from benchmarks.solvable import Case
from jrbm import ising


def _summed(name, model, data=None):
    """Returns a case whose log Z is summed exactly."""
    return Case(name, model, float(jrbm.log_partition(model)), data)


def _of_spins(name, model, log_z=None, beta=1.0):
    """Returns the case of an Ising model's RBM with Gaussian hidden units."""
    if log_z is None:
        log_z = float(ising.log_partition(model, beta=beta))
    params, offset = jrbm.from_ising(model, beta=beta)
    return Case(name, params, log_z - float(offset), None)


def _joined(name, parts):
    """Returns independent cases side by side, whose modes multiply in number."""
    model = solvable.join([part.model for part in parts])
    return Case(name, model, sum(part.log_z for part in parts), None)


def _softplus(inputs):
    return np.logaddexp(0, inputs)


def sparse_code(rng, num_visible=48, num_hidden=12):
    """Each hidden unit draws a picture of its own, and is about as likely on alone as all off."""
    weights = rng.choice([-1.0, 1], (num_visible, num_hidden)) * rng.uniform(1, 5, num_hidden)
    visible_bias = np.full(num_visible, -1.0)
    hidden_bias = _softplus(visible_bias).sum() - _softplus(visible_bias[:, None] + weights).sum(0)
    return _summed("sparse code", solvable.make(weights, visible_bias, hidden_bias))


def uneven_sparse_code(rng):
    """The same with normal weights, in which only some units are likely on alone."""
    weights = rng.normal(size=(80, 18)) * rng.uniform(0.5, 4, 18)
    visible_bias = rng.normal(-1, 1, 80)
    balanced = _softplus(visible_bias).sum() - _softplus(visible_bias[:, None] + weights).sum(0)
    hidden_bias = balanced + rng.normal(0, 2, 18)
    return _summed("uneven sparse code", solvable.make(weights, visible_bias, hidden_bias))


def joined_sparse_codes(rng):
    """Four sparse codes, which have thousands of modes between them."""
    return _joined("joined sparse codes", [sparse_code(rng, 24, 6) for _ in range(4)])


def categorical_code(rng):
    """A sparse code over categorical columns."""
    weights = rng.normal(size=(20, 4, 10)) * rng.uniform(1, 5, 10)
    hidden_bias = 20 * np.log(4) - logsumexp(weights, axis=1).sum(0) + rng.normal(size=10)
    model = solvable.make(weights.reshape(80, 10), np.zeros(80), hidden_bias)
    return _summed("categorical code", model.replace(visible=jrbm.Categorical(20, 4)))


def gaussian_code(rng):
    """A sparse code over Gaussian columns: a mixture of normals that lie far apart."""
    weights = rng.normal(size=(20, 14)) * rng.uniform(0.5, 2, 14)
    hidden_bias = -np.square(weights).sum(0) / 2 + rng.normal(size=14)
    model = solvable.make(weights, np.zeros(20), hidden_bias)
    return _summed("Gaussian code", model.replace(visible=jrbm.Gaussian(20)))


def assignment_rules(side):
    """Returns a row of 0 and 1 for each row and each column of a `side`×`side` assignment."""
    return np.vstack([np.kron(np.eye(side), np.ones(side)), np.kron(np.ones(side), np.eye(side))])


def assignment(rng):
    """A 5×5 assignment with random costs, whose rules are penalties."""
    rules = assignment_rules(5)
    penalties = rng.uniform(2, 20) * (rules.T @ rules - 4 * np.eye(25))
    costs = np.diag(rng.uniform(0, 3) * rng.random(25))
    return _of_spins("assignment", ising.from_qubo(penalties + costs))


def knapsack(rng):
    """25 items with random values, and a penalty on the square of the gap to a total size."""
    sizes = rng.integers(1, 6, 25).astype(float)
    total = sizes.sum() // rng.integers(2, 5)
    penalties = rng.uniform(0.2, 4) * (np.outer(sizes, sizes) - 2 * total * np.diag(sizes))
    return _of_spins("knapsack", ising.from_qubo(penalties - np.diag(2 * rng.random(25))))


def independent_set(rng):
    """A reward for each of 25 nodes of a random graph, and a penalty for both ends of an edge."""
    edges = np.triu(rng.random((25, 25)) < 0.25, 1)
    reward = rng.uniform(1, 8)
    return _of_spins("independent set", ising.from_qubo(reward * (2 * edges - np.eye(25))))


def magnet(rng):
    """A 12×12 torus from its critical point to far below, with a layer for each colour."""
    model, log_z = solvable.ising_torus(12, rng.uniform(0.44, 1))
    return Case("magnet", model, log_z, None)


def gaussian_magnet(rng):
    """A 10×10 torus in the same range, through Gaussian hidden units."""
    beta = rng.uniform(0.44, 0.8)
    model = ising.Ising(solvable.lattice(10, is_periodic=True))
    return _of_spins("magnet, Gaussian units", model, solvable.kaufman(10, beta), beta)


def magnet_in_a_field(rng):
    """A cold 10×10 lattice in random fields, whose two phases differ by a few nats."""
    model = ising.Ising(solvable.lattice(10), rng.normal(0, 0.15, 100))
    return _of_spins("magnet in a field", model, beta=rng.uniform(0.5, 0.9))


def glass(rng):
    """25 cold spins that are all coupled at random."""
    model = ising.Ising(*solvable.sherrington_kirkpatrick(25, rng.integers(2**31)))
    return _of_spins("glass", model, beta=rng.uniform(1, 6))


def grid_glass(rng):
    """A 12×12 grid with random couplings, and a layer for each colour."""
    model = solvable.grid_glass(12, rng.uniform(1, 3), rng.integers(2**31))
    log_z = float(jrbm.log_partition(model.replace(connections=model.weights != 0)))
    return Case("grid glass", model, log_z, None)


def hopfield(rng):
    """25 spins that store 2 to 5 patterns, through Gaussian hidden units."""
    patterns = rng.choice([-1.0, 1], (25, rng.integers(2, 6)))
    couplings = patterns @ patterns.T / 25
    np.fill_diagonal(couplings, 0)
    model = ising.Ising(couplings, rng.normal(0, 0.03, 25))
    return _of_spins("Hopfield", model, beta=rng.uniform(1.5, 5))


def dense_memory(rng):
    """22 spins and a Gaussian or rectified unit for each of 4 patterns, of unlike strengths."""
    patterns = rng.choice([-1.0, 1], (22, 4)) * rng.uniform(0.25, 0.5) * rng.uniform(0.95, 1.05, 4)
    hidden = jrbm.Gaussian(4) if rng.random() < 0.5 else jrbm.Rectified(4)
    model = solvable.make(2 * patterns, np.zeros(22), -patterns.sum(0))
    return _summed("memory, real units", model.replace(hidden=hidden))


def binary_memory(rng):
    """80 spins, and a hidden spin for each of 18 patterns."""
    patterns = rng.choice([-1.0, 1], (80, 18)) * rng.uniform(0.2, 0.8)
    model, _ = jrbm.from_spins(patterns, rng.normal(0, 0.05, 80), np.zeros(18))
    return _summed("memory, binary units", model)


def _plant(model, visible, hidden, strength):
    """Returns the model with a reward for each pair of units that both agree with a planted state.

    Each unit's agreement counts from a threshold, so that chance agreement is no lure.
    """
    s = 2.0 * visible - 1
    t = 2.0 * hidden - 1
    # A unit agrees by `s·v + (1 - visible)`.
    visible_start = (1 - visible).sum() - 0.55 * len(s)
    hidden_start = (1 - hidden).sum() - 0.55 * len(t)
    return solvable.make(
        model.weights + strength * np.outer(s, t),
        model.visible_bias + strength * s * hidden_start,
        model.hidden_bias + strength * t * visible_start,
    )


def _log_weight_of(model, hidden):
    inputs = np.float64(model.visible_bias) + np.float64(model.weights) @ hidden
    return hidden @ model.hidden_bias + _softplus(inputs).sum()


def _balance(model, modes, rng):
    """Changes the hidden biases as little as gives those hidden states about equal weights."""
    log_weights = np.array([_log_weight_of(model, hidden) for hidden in modes])
    changes = log_weights.mean() - log_weights + rng.normal(0, 1.5, len(modes))
    shift, *_ = np.linalg.lstsq(modes - modes.mean(0), changes - changes.mean())
    return model.replace(hidden_bias=np.float32(model.hidden_bias + shift))


def planted(rng):
    """A weak random model with up to three planted states, all about as heavy as their mirrors."""
    model = solvable.make(
        rng.normal(0, 0.2, (80, 18)), rng.normal(0, 0.5, 80), rng.normal(0, 0.5, 18)
    )
    modes = rng.integers(2, size=(rng.integers(1, 4), 18))
    for hidden in modes:
        model = _plant(model, rng.integers(2, size=80), hidden, rng.uniform(0.3, 1))
    return _summed("planted", _balance(model, np.vstack([modes, 1 - modes]), rng))


def joined_mirrors(rng):
    """Eight small glasses, each of which has two mirrored phases."""
    parts = []
    for _ in range(8):
        couplings = rng.uniform(0.6, 1.6) * rng.normal(size=(9, 9))
        model, _ = jrbm.from_spins(couplings, rng.normal(0, 0.15, 9), np.zeros(9))
        parts.append(_summed("glass", model))
    return _joined("joined mirrors", parts)


def trap(rng):
    """Two modes of 60×60 units, nearly as heavy, of which one is wide and the other narrow."""
    weight = rng.uniform(0.1, 0.3)
    # With this bias the model would be its own mirror image.
    bias = -30 * weight + rng.normal(0, 0.03)
    model, log_z = solvable.equal_weights(60, weight, bias)
    model, log_z = solvable.relabel(model, log_z, *rng.integers(2, size=(2, 60)))
    return Case("trap", model, log_z, None)


def strong_random(rng):
    """Normal weights that are large enough to freeze a Gibbs chain."""
    scale = rng.uniform(1, 4)
    weights = scale * rng.normal(size=(80, 18))
    visible_bias = -weights.sum(1) / 2 + rng.normal(size=80)
    hidden_bias = -weights.sum(0) / 2 + rng.normal(size=18)
    return _summed("strong random", solvable.make(weights, visible_bias, hidden_bias))


def _clusters(rng, num_rows, num_columns, num_values):
    """Returns codes around 3 to 12 random centres of unlike shares, with a little noise."""
    centres = rng.integers(num_values, size=(rng.integers(3, 13), num_columns))
    rows = centres[rng.choice(len(centres), num_rows, p=rng.dirichlet(np.full(len(centres), 2)))]
    is_noise = rng.random(rows.shape) < rng.uniform(0.02, 0.2)
    return np.where(is_noise, rng.integers(num_values, size=rows.shape), rows)


def _trained(name, rng, visible, hidden, rows):
    """Returns a model that has learnt the rows well. It comes with them half of the time."""
    key = jax.random.key(rng.integers(2**31))
    model = jrbm.init(key, visible, hidden, data=rows)
    model = jrbm.fit(key, model, rows, num_steps=1500, method="exact").params
    return _summed(name, model, rows if rng.random() < 0.5 else None)


def trained_binary(rng):
    """Binary units, fitted to clusters."""
    return _trained("trained, binary", rng, 48, 9, _clusters(rng, 500, 48, 2))


def trained_categorical(rng):
    """Categorical columns, fitted to clusters."""
    rows = _clusters(rng, 500, 16, 4)
    return _trained("trained, categorical", rng, jrbm.Categorical(16, 4), 9, rows)


def trained_gaussian(rng):
    """Gaussian columns, fitted to clusters."""
    rows = _clusters(rng, 500, 12, 3) + rng.normal(0, 0.2, (500, 12))
    return _trained("trained, Gaussian", rng, jrbm.Gaussian(12), 9, rows)


def trained_rectified(rng):
    """Hidden dReLU units, fitted to clusters of binary columns."""
    rows = _clusters(rng, 500, 10, 2)
    return _trained("trained, dReLU", rng, 10, jrbm.DoubleRectified(6), rows)


# The estimator's constants were chosen on the zoo, and on these families with seeds from 1,000 on.
TUNED = (
    sparse_code,
    uneven_sparse_code,
    joined_sparse_codes,
    gaussian_code,
    assignment,
    knapsack,
    magnet,
    gaussian_magnet,
    glass,
    grid_glass,
    hopfield,
    binary_memory,
    planted,
    joined_mirrors,
    trained_binary,
)
UNTUNED = (
    categorical_code,
    independent_set,
    magnet_in_a_field,
    dense_memory,
    trap,
    strong_random,
    trained_categorical,
    trained_gaussian,
    trained_rectified,
)
