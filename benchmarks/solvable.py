"""Large models whose log Z has a closed form, worked out in NumPy float64. Tests use them too."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

import jrbm


class Case(NamedTuple):
    """A model whose log Z is known.

    Attributes:
        name: What the tables call it.
        model: The model.
        log_z: Its true log Z.
        data: Rows that it fits, or None.
        is_easy: Whether it has no modes that chains are slow to cross.
    """

    name: str
    model: jrbm.RBM
    log_z: float
    data: np.ndarray | None
    is_easy: bool = False


def make(weights, visible_bias, hidden_bias):
    """Returns a binary model with those parameters, rounded to float32."""
    return jrbm.RBM(
        weights=np.asarray(weights, np.float32),
        visible_bias=np.asarray(visible_bias, np.float32),
        hidden_bias=np.asarray(hidden_bias, np.float32),
    )


def join(models):
    """Returns one model that has independent `models` side by side. Their log Z values add."""
    return make(
        block_diag(*[model.weights for model in models]),
        np.concatenate([model.visible_bias for model in models]),
        np.concatenate([model.hidden_bias for model in models]),
    )


def lattice(side, is_periodic=False):
    """Returns the bonds of a `side`×`side` square lattice, as a symmetric matrix of 0 and 1."""
    distances = 0
    for coordinates in np.divmod(np.arange(side * side), side):
        gaps = abs(coordinates[:, None] - coordinates[None])
        distances += np.minimum(gaps, side - gaps) if is_periodic else gaps
    return (distances == 1).astype(float)


def sherrington_kirkpatrick(count, seed=0):
    """Returns the couplings of `count` spins, and weak fields that part mirror-image states."""
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.normal(size=(count, count)), 1) / count**0.5
    return upper + upper.T, 0.1 * rng.normal(size=count)


def _checkerboard_bonds(side, is_periodic):
    """Returns a lattice's bonds, with a row for each black square and a column for each white."""
    rows, columns = np.divmod(np.arange(side * side), side)
    is_black = (rows + columns) % 2 == 0
    return lattice(side, is_periodic)[is_black][:, ~is_black]


def ising_torus(side, coupling):
    """Returns an Ising torus of even `side`, with a layer for each colour, and its log Z."""
    couplings = coupling * _checkerboard_bonds(side, is_periodic=True)
    model = make(4 * couplings, -2 * couplings.sum(1), -2 * couplings.sum(0))
    return model, kaufman(side, coupling) - couplings.sum()


def ising_table(side, temperature):
    """Returns every state of a small Ising torus, as rows of 0 and 1, and its log probability."""
    num_spins = side * side
    v = (np.arange(2**num_spins)[:, None] >> np.arange(num_spins)) & 1
    spins = (2 * v - 1).reshape(-1, side, side)
    neighbours = np.roll(spins, 1, axis=1) + np.roll(spins, 1, axis=2)
    log_weights = (spins * neighbours).sum((1, 2)) / temperature
    return v, log_weights - np.logaddexp.reduce(log_weights)


def kaufman(side, coupling):
    """Returns log Z of the spins of an Ising torus, from the four products of Kaufman (1949)."""
    twice = 2 * coupling
    angles = np.pi * np.arange(2 * side) / side
    gamma = np.arccosh(np.maximum(np.cosh(twice) / np.tanh(twice) - np.cos(angles), 1))
    # This one changes its sign at the critical coupling.
    gamma[0] = twice + np.log(np.tanh(coupling))
    even = side * gamma[0::2] / 2
    odd = side * gamma[1::2] / 2
    factors = 2 * np.array([np.cosh(even), np.sinh(even), np.cosh(odd), np.sinh(odd)])
    log_products = np.log(abs(factors)).sum(1)
    signs = np.sign(factors).prod(1)
    largest = log_products.max()
    log_sum = largest + np.log((signs * np.exp(log_products - largest)).sum())
    return log_sum - np.log(2) + side**2 / 2 * np.log(2 * np.sinh(twice))


def count_log_weights(size, weight, bias):
    """Returns the log weight of each number of active hidden units, in `equal_weights`."""
    counts = np.arange(size + 1)
    log_ways = np.array([math.log(math.comb(size, count)) for count in range(size + 1)])
    return log_ways + bias * counts + size * np.logaddexp(0, bias + weight * counts)


def equal_weights(size, weight, bias):
    """Returns a `size`×`size` model with one weight and one bias throughout, and its log Z."""
    model = make(np.full((size, size), weight), np.full(size, bias), np.full(size, bias))
    # The model holds the rounded values.
    log_weights = count_log_weights(size, float(np.float32(weight)), float(np.float32(bias)))
    return model, np.logaddexp.reduce(log_weights)


def relabel(model, log_z, visible, hidden):
    """Returns the same model with the units flagged by two 0/1 vectors inverted, and its log Z."""
    weights = np.asarray(model.weights, float)
    visible_bias = np.asarray(model.visible_bias, float)
    hidden_bias = np.asarray(model.hidden_bias, float)
    visible_signs = 1 - 2 * visible
    hidden_signs = 1 - 2 * hidden
    relabelled = make(
        visible_signs[:, None] * weights * hidden_signs,
        visible_signs * (visible_bias + weights @ hidden),
        hidden_signs * (hidden_bias + visible @ weights),
    )
    offset = visible @ weights @ hidden + visible_bias @ visible + hidden_bias @ hidden
    return relabelled, log_z - offset


def ring(length, reach, scale=0.5, seed=0):
    """Returns a random model whose hidden units each join `reach` neighbours on a ring, and log Z.

    Z is the trace of a product of transfer matrices, between runs of `reach - 1` visible units.
    """
    rng = np.random.default_rng(seed)
    filters = np.float32(scale * rng.normal(size=(length, reach)))
    visible_bias = np.float32(scale * rng.normal(size=length))
    hidden_bias = np.float32(scale * rng.normal(size=length))
    units = np.arange(length)[:, None]
    weights = np.zeros((length, length))
    weights[(units + np.arange(reach)) % length, units] = filters

    # A window is a state of one hidden unit's neighbours, as the bits of a number.
    windows = np.arange(2**reach)
    v = (windows[:, None] >> np.arange(reach)) & 1
    size = 2 ** (reach - 1)
    product = np.eye(size)
    log_scale = 0.0
    for unit in range(length):
        hidden_factors = 1 + np.exp(hidden_bias[unit] + v @ np.float64(filters[unit]))
        visible_factors = np.exp(visible_bias[unit] * v[:, 0])
        transfer = np.zeros((size, size))
        transfer[windows % size, windows // 2] = visible_factors * hidden_factors
        product = product @ transfer
        log_scale += np.log(product.max())
        product /= product.max()
    return make(weights, visible_bias, hidden_bias), log_scale + np.log(np.trace(product))


def grid_glass(side, scale, seed=0):
    """Returns spins on an open square grid, with couplings drawn evenly from ±`scale`."""
    rng = np.random.default_rng(seed)
    bonds = _checkerboard_bonds(side, is_periodic=False)
    couplings = bonds * rng.uniform(-scale, scale, bonds.shape)
    black_fields = rng.uniform(-1, 1, bonds.shape[0])
    white_fields = rng.uniform(-1, 1, bonds.shape[1])
    return make(
        4 * couplings,
        2 * (black_fields - couplings.sum(1)),
        2 * (white_fields - couplings.sum(0)),
    )
