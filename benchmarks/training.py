"""What `fit` reaches at its defaults, scored on test data."""

import itertools
import time
import warnings
from functools import partial

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris
from sklearn.mixture import GaussianMixture
from sklearn.neural_network import BernoulliRBM

import jrbm
from benchmarks import harness, solvable
from benchmarks.harness import reference


def _mnist():
    return np.load(reference("mnist_train.npz"))["x"], np.load(reference("mnist_test.npy"))


def _train(data, num_hidden, num_steps, seed=0, layer=None, **options):
    started = time.perf_counter()
    keys = jax.random.split(jax.random.key(seed))
    params = jrbm.init(keys[0], layer or data.shape[1], num_hidden, data=data)
    result = jrbm.fit(keys[1], params, data, num_steps=num_steps, **options)
    return jax.block_until_ready(result.best_params), time.perf_counter() - started


def _score(params, data, log_z=None):
    return float(jrbm.log_marginal(params, data, log_z=log_z).mean())


def against_sklearn():
    """Time to reach the best of BernoulliRBM in 20 epochs, compilation included: 5 times less."""
    train, test = _mnist()
    floats, runs = np.float32(train), []
    for rate in (0.05, 0.1, 0.2):
        started = time.perf_counter()
        estimator = BernoulliRBM(20, learning_rate=rate, batch_size=100, n_iter=20, random_state=0)
        estimator.fit(floats)
        elapsed = time.perf_counter() - started
        runs.append((_score(jrbm.from_sklearn(estimator), test), elapsed))
        yield {"run": f"scikit-learn, rate {rate}", "log p": runs[-1][0], "seconds": elapsed}
    best, their_seconds = max(runs)
    for steps in (100, 200, 400, 800, 1600):
        jax.clear_caches()
        params, elapsed = _train(train, 20, steps)
        score = _score(params, test)
        yield {
            "run": f"jrbm, {steps} steps",
            "log p": score,
            "seconds": elapsed,
            "ratio": their_seconds / elapsed,
        }
        if score >= best:
            break


def mnist_20():
    """MNIST, 20 hidden units, 60,000 steps: at least -132."""
    train, test = _mnist()
    params, elapsed = _train(train, 20, 60_000)
    yield {"log p": _score(params, test), "seconds": elapsed}


def mnist_500():
    """MNIST, 500 hidden units, 80,000 steps: at least -83.5, and reliable."""
    train, test = _mnist()
    params, elapsed = _train(train, 500, 80_000)
    estimate = jrbm.estimate_log_partition(jax.random.key(0), params, data=train)
    yield {
        "log p": _score(params, test, estimate.log_z),
        "seconds": elapsed,
        "estimate": str(estimate),
    }


def mushrooms():
    """Mushrooms, 23 hidden units, 10,000 steps, the best by validation: a mean of -12.7."""
    data = np.load(reference("mushrooms.npz"))
    for seed, patience in [(0, None), (1, None), (2, None), (0, 3)]:
        options = {"validation": data["valid"], "patience": patience, "callback_every": 250}
        params, elapsed = _train(data["train"], 23, 10_000, seed, **options)
        yield {
            "seed": seed,
            "patience": patience,
            "log p": _score(params, data["test"]),
            "seconds": elapsed,
        }


def ising():
    """KL from a 4×4 Ising torus, over ten seeds: each under 0.15. A run over 1 should warn."""
    for temperature, hidden, options in [
        *itertools.product([1.5, 1.8], [16, 64], [{}]),
        (1.5, 16, {"num_chains": 100}),
        (1.5, 16, {"method": "pcd"}),
    ]:
        v, log_p = solvable.ising_table(4, temperature)
        found, warned = [], []
        for seed in range(10):
            data = v[np.random.default_rng(seed).choice(len(v), 20_000, p=np.exp(log_p))]
            with warnings.catch_warnings(record=True, action="always") as caught:
                params, _ = _train(data, hidden, 3000, seed, **options)
            found.append(np.exp(log_p) @ (log_p - np.float64(jrbm.log_marginal(params, v))))
            warned.append(bool(caught))
        is_ruined = np.array(found) > 1
        yield {
            "T": temperature,
            "hidden": hidden,
            "options": options,
            "worst KL": max(found),
            "ruined": is_ruined.sum(),
            "of those, warned": (is_ruined & warned).sum(),
            "others warned": (~is_ruined & warned).sum(),
        }


def proteins():
    """Lattice proteins, log p for each site: -1.88 with 20 hidden units, and -1.81 with 100."""
    data, layer = np.load(reference("lattice_proteins.npz")), jrbm.Categorical(27, 20)
    for hidden, steps in [(20, 10_000), (100, 20_000), (jrbm.DoubleRectified(100), 20_000)]:
        params, elapsed = _train(data["train"], hidden, steps, layer=layer)
        row, log_z = {"hidden": str(hidden), "steps": steps, "seconds": elapsed}, None
        if hidden != 20:
            estimate = jrbm.estimate_log_partition(
                jax.random.key(0), params, data=data["train"], num_sweeps=300_000
            )
            row["estimate"], log_z = str(estimate), estimate.log_z
        yield {"log p": _score(params, data["test"], log_z) / 27} | row


def sweeps():
    """Gibbs sweeps on the lattice proteins, with 100 dReLU units against binary ones: at most 2."""
    data, key = np.load(reference("lattice_proteins.npz"))["train"], jax.random.key(0)
    layers = jrbm.DoubleRectified(100), 100
    models = [jrbm.init(key, jrbm.Categorical(27, 20), x, data=data, scale=0.1) for x in layers]
    calls = (partial(jrbm.gibbs, key, x, data[:100], num_steps=500) for x in models)
    double, binary = harness.interleave(*calls, rounds=7)
    yield {"sweeps/s": 50_000 / double.seconds, "ratio": double.over(binary)}


def real():
    """Gaussian units, 14 hidden, the best on the validation rows: red wine at least -12.8."""
    sets = {"red wine": [np.load(reference("red_wine.npz"))[n] for n in ("train", "valid", "test")]}
    for load in (load_iris, load_diabetes, load_breast_cancer):
        rows = np.random.default_rng(0).permutation(load().data)
        sets[load.__name__[5:]] = np.split(rows, [len(rows) * 6 // 10, len(rows) * 8 // 10])
    for name, (train, valid, test) in sets.items():
        layer, row = jrbm.Gaussian(train.shape[1]), {"data": name}
        for label, options in [
            ("default", {}),
            ("patience 5", {"patience": 5}),
            ("chains", {"num_chains": 100}),
        ]:
            row[label] = _score(
                _train(train, 14, 3000, layer=layer, validation=valid, **options)[0], test
            )
        normals = {
            kind: GaussianMixture(covariance_type=kind).fit(train) for kind in ("diag", "full")
        }
        yield row | {f"one normal, {kind}": normal.score(test) for kind, normal in normals.items()}


def _clusters():
    """Eight random patterns of 100 units, of unequal frequency, with 5% of their units inverted."""
    rng = np.random.default_rng(0)
    patterns = rng.random((8, 100)) < 0.5
    rows = patterns[rng.choice(8, 3000, p=np.arange(1, 9) / 36)] ^ (rng.random((3000, 100)) < 0.05)
    return rows[:2000], rows[2000:]


def small():
    """Small data, and runs short and long. The best on bars is -3.38, and on clusters -21.8."""
    digits = np.random.default_rng(0).permutation(load_digits().data > 7)
    stripes = np.repeat(np.array(list(itertools.product([0, 1], repeat=4)))[:, :, None], 4, axis=2)
    bars = np.concatenate([stripes, stripes.transpose(0, 2, 1)]).reshape(32, 16)
    for name, train, test, hidden in [
        ("digits", digits[:1400], digits[1400:], 16),
        ("bars", bars, bars, 8),
        ("clusters", *_clusters(), 12),
    ]:
        for options in [{}, {"num_chains": 100}, {"method": "pcd"}, {"method": "tempered"}]:
            scores = {
                f"{n} steps": _score(_train(train, hidden, n, **options)[0], test)
                for n in (300, 3000)
            }
            yield {"data": name, "options": options} | scores


if __name__ == "__main__":
    harness.main(
        __doc__,
        against_sklearn,
        mnist_20,
        mnist_500,
        mushrooms,
        ising,
        proteins,
        sweeps,
        real,
        small,
    )
