"""The zoo: easy and hard models whose log Z is known, each with data."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jrbm
from benchmarks import solvable
from benchmarks.harness import gaussian_model, protein_model, reference
from benchmarks.solvable import Case

NUM_ROWS = 2000


def build():
    """Returns all cases. They share one random generator, so their order decides their values."""
    rng = np.random.default_rng(0)
    return [
        *_random_models(rng),
        *_trained_models(rng),
        *_ising_tori(rng),
        *_traps(rng),
        *_glasses(rng),
        *_other_layers(),
    ]


def _enumerated(name, model, data, is_easy=False):
    """Returns a case whose log Z is summed exactly."""
    return Case(name, model, float(jrbm.log_partition(model)), data, is_easy)


def _join(name, parts, rng):
    """Returns independent cases side by side. The result is easy if they all are."""
    data = np.hstack([part.data[rng.integers(len(part.data), size=NUM_ROWS)] for part in parts])
    model = solvable.join([part.model for part in parts])
    log_z = sum(part.log_z for part in parts)
    return Case(name, model, log_z, data, all(part.is_easy for part in parts))


def _gibbs_rows(model, rng):
    """Returns the ends of Gibbs chains that began with all units off, or all on."""
    start = np.repeat(rng.integers(2, size=(500, 1)), len(model.visible_bias), axis=1)
    return np.asarray(jrbm.gibbs(jax.random.key(0), model, start, num_steps=1000), np.uint8)


def _exact_rows(model):
    """Returns exact samples."""
    return np.asarray(jrbm.sample(jax.random.key(0), model, NUM_ROWS))


def _random_model(num_visible, num_hidden, scale, rng):
    """Returns a case whose parameters are all normal, with that standard deviation."""
    model = solvable.make(
        scale * rng.normal(size=(num_visible, num_hidden)),
        scale * rng.normal(size=num_visible),
        scale * rng.normal(size=num_hidden),
    )
    name = f"random {num_visible}×{num_hidden}"
    return _enumerated(name, model, _gibbs_rows(model, rng), is_easy=True)


def _random_models(rng):
    narrow = _random_model(60, 18, 0.3, rng)
    wide = _random_model(300, 20, 0.1, rng)
    return [narrow, wide, _join("join of 6 random", [narrow] * 6, rng)]


def _train(data, num_hidden, num_steps, seed):
    """Maximises the likelihood by its exact gradient, which leaves modes that are hard to cross."""
    params = jrbm.init(jax.random.key(seed), data.shape[1], num_hidden, data=data, scale=0.1)
    optimizer = optax.adam(0.03)

    def loss(params):
        return -jrbm.log_marginal(params, data).mean()

    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    trained, _ = jax.lax.fori_loop(0, num_steps, step, (params, optimizer.init(params)))
    return trained


def _trained_models(rng):
    digits = load_digits().data > 7
    soft = _enumerated("digits, short run", _train(digits, 12, 60, seed=0), digits, is_easy=True)
    sharp = _enumerated("digits, long run", _train(digits, 16, 1500, seed=1), digits)
    rows = np.load(reference("mushrooms.npz"))["train"]
    mushrooms = _enumerated("mushrooms", _train(rows, 14, 1000, seed=2), rows)
    images = np.load(reference("mnist_train.npz"))["x"]
    mnist = [
        _enumerated(name, jrbm.load(reference(f"{name}.safetensors")), images)
        for name in ("mnist_784x20", "mnist_784x20_stiff")
    ]
    return [
        soft,
        sharp,
        mushrooms,
        _join("join of 5 short digits", [soft] * 5, rng),
        _join("join of 4 long digits", [sharp] * 4, rng),
        _join("join of 3 mushrooms", [mushrooms] * 3, rng),
        *mnist,
        _join("join of both MNIST", mnist, rng),
    ]


def _ising_torus(side, coupling, rng, is_easy=False):
    model, log_z = solvable.ising_torus(side, coupling)
    return Case(f"Ising {side}², K={coupling}", model, log_z, _gibbs_rows(model, rng), is_easy)


def _ising_tori(rng):
    """Returns tori below, at and above the critical coupling of 0.44."""
    return [
        _ising_torus(16, 0.25, rng, is_easy=True),
        _ising_torus(16, 0.44, rng),
        _ising_torus(24, 0.44, rng),
        _ising_torus(16, 0.7, rng),
    ]


def _trap(name, size, bias, lead, rng):
    """Returns a case in which all off is the wide basin, but all on is `lead` nats heavier."""
    weight = (lead - 2 * size * bias) / size**2
    model, log_z = solvable.equal_weights(size, weight, bias)
    shares = np.exp(solvable.count_log_weights(size, weight, bias) - log_z)
    counts = rng.choice(size + 1, NUM_ROWS, p=shares / shares.sum())
    data = rng.logistic(size=(NUM_ROWS, size)) < (bias + weight * counts)[:, None]
    return Case(name, model, log_z, data)


def _relabelled(case, rng):
    """Inverts a random half of a square model's units, so that no mode is all on or all off."""
    visible, hidden = rng.integers(2, size=(2, len(case.model.visible_bias)))
    model, log_z = solvable.relabel(case.model, case.log_z, visible, hidden)
    return case._replace(model=model, log_z=log_z, data=case.data ^ (visible == 1))


def _narrow_trap(rng):
    """Returns a case whose heavy mode needs nearly every unit on before it attracts."""
    model = solvable.make(np.ones((40, 20)), np.full(40, -1), np.full(20, -37))
    return _enumerated("trap, narrow", model, rng.random((NUM_ROWS, 40)) < 0.99)


def _traps(rng):
    heavy = _trap("trap, 8 nats", size=60, bias=-4, lead=8, rng=rng)
    even = _trap("trap, even", size=100, bias=-3, lead=0.5, rng=rng)
    relabelled = _relabelled(_trap("trap, relabelled", size=80, bias=-5, lead=5, rng=rng), rng)
    joined = _join("join of 4 relabelled traps", [relabelled] * 4, rng)
    return [heavy, even, relabelled, joined, _narrow_trap(rng)]


def _spin_glass(num_visible, num_hidden, scale, rng):
    """Returns a case whose modes have mirror images, which a weak field makes a little lighter."""
    weights = scale * rng.normal(size=(num_visible, num_hidden))
    model, _ = jrbm.from_spins(weights, np.full(num_visible, 0.1), np.zeros(num_hidden))
    return _enumerated("spin glass", model, _exact_rows(model))


def _grid_glass(side, scale, rng):
    """Returns a case with very many valleys. Its data are quenched states, and not samples."""
    model = solvable.grid_glass(side, scale)
    log_z = float(jrbm.log_partition(model.replace(connections=model.weights != 0)))
    return Case(f"grid glass {side}², ±{scale}", model, log_z, _gibbs_rows(model, rng))


def _glasses(rng):
    single = _spin_glass(48, 16, 0.7, rng)
    parts = [_spin_glass(12, 8, 1.5, rng) for _ in range(10)]
    ring, ring_log_z = solvable.ring(300, 6, 1.5)
    return [
        single,
        _join("join of 10 spin glasses", parts, rng),
        _grid_glass(16, 1, rng),
        _grid_glass(12, 3, rng),
        Case("ring of 300", ring, ring_log_z, _gibbs_rows(ring, rng)),
    ]


def _other_layers():
    proteins = np.load(reference("lattice_proteins.npz"))["train"]
    gaussian = gaussian_model(26)
    return [
        _enumerated("categorical_27x20x20", protein_model(), proteins),
        _enumerated("gaussian_64x40, 26 units", gaussian, _exact_rows(gaussian)),
    ]
