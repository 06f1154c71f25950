"""Easy and hard models whose log Z is known, each with data."""

from typing import NamedTuple

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jrbm
from benchmarks import solvable
from benchmarks.harness import gaussian_model, protein_model, reference

ROWS = 2000


class Animal(NamedTuple):
    name: str
    easy: bool
    model: jrbm.RBM
    log_z: float
    data: np.ndarray


def _train(data, num_hidden, num_steps, seed):
    """Maximum likelihood by the exact gradient, which leaves modes that chains barely cross."""
    params = jrbm.init(jax.random.key(seed), data.shape[1], num_hidden, data=data, scale=0.1)
    optimizer = optax.adam(0.03)

    def step(_, carry):
        params, state = carry
        gradient = jax.grad(lambda p: -jrbm.log_marginal(p, data).mean())(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state

    return jax.lax.fori_loop(0, num_steps, step, (params, optimizer.init(params)))[0]


def _enumerable(name, easy, model, data):
    return Animal(name, easy, model, float(jrbm.log_partition(model)), data)


def _join(name, easy, parts, rng):
    data = np.hstack([part.data[rng.integers(len(part.data), size=ROWS)] for part in parts])
    model = solvable.join([part.model for part in parts])
    return Animal(name, easy, model, sum(part.log_z for part in parts), data)


def _by_gibbs(model, rng):
    start = np.repeat(rng.integers(2, size=(500, 1)), len(model.visible_bias), axis=1)
    return np.asarray(jrbm.gibbs(jax.random.key(0), model, start, num_steps=1000), np.uint8)


def _trap(name, size, bias, lead, rng, relabelled=False):
    """All units off is the wide basin, but all units on is `lead` nats heavier."""
    weight = (lead - 2 * size * bias) / size**2
    model, log_z = solvable.equal_weights(size, weight, bias)
    shares = np.exp(solvable.count_log_weights(size, weight, bias) - log_z)
    counts = rng.choice(size + 1, ROWS, p=shares / shares.sum())
    data = rng.logistic(size=(ROWS, size)) < (bias + weight * counts)[:, None]
    if relabelled:
        visible, hidden = rng.integers(2, size=(2, size))
        model, log_z = solvable.relabel(model, log_z, visible, hidden)
        data = data ^ (visible == 1)
    return Animal(name, False, model, log_z, data)


def _lopsided(name, size, weight, visible_bias, hidden_bias, rng):
    """Equal weights again, where the heavy mode needs nearly every unit on before it attracts."""
    shape = (size, 20)
    model = solvable.make(np.full(shape, weight), [visible_bias] * size, [hidden_bias] * 20)
    return _enumerable(name, False, model, rng.random((ROWS, size)) < 0.99)


def _spin_glass(name, shape, scale, rng):
    """Each mode has a mirror image, which a weak field makes a little lighter."""
    weights = scale * rng.normal(size=shape)
    model = jrbm.from_spins(weights, np.full(shape[0], 0.1), np.zeros(shape[1]))[0]
    return _enumerable(name, False, model, np.asarray(jrbm.sample(jax.random.key(0), model, ROWS)))


def _grid_glass(side, scale, rng):
    """Too large to enumerate, and with very many valleys. Its data are quenched, not samples."""
    model = solvable.grid_glass(side, scale)
    log_z = float(jrbm.log_partition(model, connections=model.weights != 0))
    return Animal(f"grid glass {side}², ±{scale}", False, model, log_z, _by_gibbs(model, rng))


def build():
    rng = np.random.default_rng(0)
    digits = load_digits().data > 7
    mushrooms = np.load(reference("mushrooms.npz"))["train"]
    mnist = np.load(reference("mnist_train.npz"))["x"]
    zoo = []

    for name, shape, scale in [("random 60×18", (60, 18), 0.3), ("random 300×20", (300, 20), 0.1)]:
        model = solvable.make(*(scale * rng.normal(size=s) for s in (shape, *shape)))
        zoo.append(_enumerable(name, True, model, _by_gibbs(model, rng)))
    zoo.append(_join("join of 6 random", True, zoo[:1] * 6, rng))
    soft = _enumerable("digits, short run", True, _train(digits, 12, 60, 0), digits)
    sharp = _enumerable("digits, long run", False, _train(digits, 16, 1500, 1), digits)
    fungus = _enumerable("mushrooms", False, _train(mushrooms, 14, 1000, 2), mushrooms)
    zoo += [soft, sharp, fungus]
    zoo.append(_join("join of 5 short digits", True, [soft] * 5, rng))
    zoo.append(_join("join of 4 long digits", False, [sharp] * 4, rng))
    zoo.append(_join("join of 3 mushrooms", False, [fungus] * 3, rng))
    for name in ("mnist_784x20", "mnist_784x20_stiff"):
        zoo.append(_enumerable(name, False, jrbm.load(reference(f"{name}.safetensors")), mnist))
    zoo.append(_join("join of both MNIST", False, zoo[-2:], rng))

    for side, coupling, easy in [
        (16, 0.25, True),
        (16, 0.44, False),
        (24, 0.44, False),
        (16, 0.7, False),
    ]:
        model, log_z = solvable.ising_torus(side, coupling)
        zoo.append(
            Animal(f"Ising {side}², K={coupling}", easy, model, log_z, _by_gibbs(model, rng))
        )

    zoo.append(_trap("trap, 8 nats", 60, -4, 8, rng))
    zoo.append(_trap("trap, even", 100, -3, 0.5, rng))
    zoo.append(_trap("trap, relabelled", 80, -5, 5, rng, relabelled=True))
    zoo.append(_join("join of 4 relabelled traps", False, zoo[-1:] * 4, rng))
    zoo.append(_lopsided("trap, narrow", 40, 1.0, -1.0, -37.0, rng))

    zoo.append(_spin_glass("spin glass", (48, 16), 0.7, rng))
    glasses = [_spin_glass("", (12, 8), 1.5, rng) for _ in range(10)]
    zoo.append(_join("join of 10 spin glasses", False, glasses, rng))

    zoo += [_grid_glass(16, 1, rng), _grid_glass(12, 3, rng)]
    model, log_z = solvable.ring(300, 6, 1.5)
    zoo.append(Animal("ring of 300", False, model, log_z, _by_gibbs(model, rng)))

    proteins, gaussian = np.load(reference("lattice_proteins.npz"))["train"], gaussian_model(26)
    zoo.append(_enumerable("categorical_27x20x20", False, protein_model(), proteins))
    samples = np.asarray(jrbm.sample(jax.random.key(0), gaussian, ROWS))
    zoo.append(_enumerable("gaussian_64x40, 26 units", False, gaussian, samples))
    return zoo
