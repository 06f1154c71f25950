"""Large models whose log Z has a closed form, in NumPy float64. The tests use them too."""

import math

import numpy as np

import jrbm


def make(weights, visible_bias, hidden_bias):
    return jrbm.RBM(*(np.asarray(x, np.float32) for x in (weights, visible_bias, hidden_bias)))


def join(models):
    """Independent models side by side. Their log Z values add."""
    shapes = np.array([model.weights.shape for model in models])
    weights = np.zeros(shapes.sum(0))
    for model, (row, column) in zip(models, shapes.cumsum(0), strict=True):
        rows, columns = model.weights.shape
        weights[row - rows : row, column - columns : column] = model.weights
    biases = ([getattr(m, name) for m in models] for name in ("visible_bias", "hidden_bias"))
    return make(weights, *map(np.concatenate, biases))


def lattice(side, is_periodic=False):
    """The bonds of a square lattice, as a symmetric matrix of 0 and 1."""
    gaps = [abs(x[:, None] - x[None]) for x in np.divmod(np.arange(side * side), side)]
    return 1.0 * (sum(np.minimum(gap, side - gap) if is_periodic else gap for gap in gaps) == 1)


def sherrington_kirkpatrick(count, seed=0):
    """Couplings, and weak fields that part each state from its mirror image."""
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.normal(size=(count, count)), 1) / count**0.5
    return upper + upper.T, 0.1 * rng.normal(size=count)


def _between_colours(bonds):
    """From the black squares of a checkerboard to the white ones."""
    black = sum(np.divmod(np.arange(len(bonds)), math.isqrt(len(bonds)))) % 2 == 0
    return bonds[black][:, ~black]


def ising_torus(side, coupling):
    """An even `side`×`side` Ising torus, with one layer for each checkerboard colour, and log Z."""
    couplings = coupling * _between_colours(lattice(side, is_periodic=True))
    model = make(4 * couplings, -2 * couplings.sum(1), -2 * couplings.sum(0))
    return model, kaufman(side, coupling) - couplings.sum()


def ising_table(side, temperature):
    """Every state of a small Ising torus, as rows of 0 and 1, and its log probability."""
    v = np.arange(2 ** (side * side))[:, None] >> np.arange(side * side) & 1
    spins = (2 * v - 1).reshape(-1, side, side)
    logs = (spins * (np.roll(spins, 1, 1) + np.roll(spins, 1, 2))).sum((1, 2)) / temperature
    return v, logs - np.logaddexp.reduce(logs)


def kaufman(side, coupling):
    """log Z of the spins, as the four products of Kaufman (1949)."""
    twice = 2 * coupling
    angles = np.pi * np.arange(2 * side) / side
    gamma = np.arccosh(np.maximum(np.cosh(twice) / np.tanh(twice) - np.cos(angles), 1))
    gamma[0] = twice + np.log(np.tanh(coupling))
    factors = np.array(
        [2 * f(side * gamma[start::2] / 2) for start in (0, 1) for f in (np.cosh, np.sinh)]
    )
    logs, signs = np.log(abs(factors)).sum(1), np.sign(factors).prod(1)
    total = logs.max() + np.log((signs * np.exp(logs - logs.max())).sum())
    return total - np.log(2) + side**2 / 2 * np.log(2 * np.sinh(twice))


def count_log_weights(size, weight, bias):
    """For an equal-weight square model, the log weight of each number of active hidden units."""
    counts = np.arange(size + 1)
    ways = np.array([math.log(math.comb(size, count)) for count in range(size + 1)])
    return ways + bias * counts + size * np.logaddexp(0, bias + weight * counts)


def equal_weights(size, weight, bias):
    """A `size`×`size` model with one weight and one bias throughout, and its log Z."""
    model = make(np.full((size, size), weight), np.full(size, bias), np.full(size, bias))
    stored = float(model.weights[0, 0]), float(model.visible_bias[0])
    return model, np.logaddexp.reduce(count_log_weights(size, *stored))


def relabel(model, log_z, visible, hidden):
    """The same model with the units flagged by two 0/1 vectors inverted, and its log Z."""
    w, b, c = (np.asarray(x, float) for x in (model.weights, model.visible_bias, model.hidden_bias))
    s, t = 1 - 2 * visible, 1 - 2 * hidden
    offset = visible @ w @ hidden + b @ visible + c @ hidden
    return make(s[:, None] * w * t, s * (b + w @ hidden), t * (c + visible @ w)), log_z - offset


def ring(length, reach, scale=0.5, seed=0):
    """A random model in which each hidden unit joins `reach` neighbours on a ring, and log Z.

    log Z is the trace of a product of transfer matrices, between runs of `reach - 1` visible units.
    """
    rng = np.random.default_rng(seed)
    own, b, c = (np.float32(scale * rng.normal(size=s)) for s in [(length, reach), length, length])
    weights, units = np.zeros((length, length)), np.arange(length)[:, None]
    weights[(units + np.arange(reach)) % length, units] = own
    windows = np.arange(2**reach)
    v, size = windows[:, None] >> np.arange(reach) & 1, 2 ** (reach - 1)
    product, log_z = np.eye(size), 0.0
    for unit in range(length):
        transfer = np.zeros((size, size))
        factors = np.exp(b[unit] * v[:, 0]) * (1 + np.exp(c[unit] + v @ np.float64(own[unit])))
        transfer[windows % size, windows // 2] = factors
        product = product @ transfer
        log_z += np.log(product.max())
        product /= product.max()
    return make(weights, b, c), log_z + np.log(np.trace(product))


def grid_glass(side, scale, seed=0):
    """Spins on an open square grid, with couplings drawn evenly from `-scale` to `scale`."""
    rng = np.random.default_rng(seed)
    links = _between_colours(lattice(side))
    couplings = links * rng.uniform(-scale, scale, links.shape)
    fields = (rng.uniform(-1, 1, count) for count in links.shape)
    biases = (2 * (field - couplings.sum(axis)) for field, axis in zip(fields, (1, 0), strict=True))
    return make(4 * couplings, *biases)
