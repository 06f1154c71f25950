"""What `fit` reaches at its defaults, scored on test data."""

import itertools
import time

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.neural_network import BernoulliRBM

import jrbm
from benchmarks import harness
from benchmarks.harness import reference


def _mnist():
    return np.load(reference("mnist_train.npz"))["x"], np.load(reference("mnist_test.npy"))


def _train(data, num_hidden, num_steps, seed=0, **options):
    started = time.perf_counter()
    keys = jax.random.split(jax.random.key(seed))
    params = jrbm.init(keys[0], data.shape[1], num_hidden, data=data)
    params = jrbm.fit(keys[1], params, data, num_steps=num_steps, **options).params
    return params, time.perf_counter() - started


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
    """MNIST, 20 hidden units, 60,000 steps: at least -135."""
    train, test = _mnist()
    params, elapsed = _train(train, 20, 60_000)
    yield {"log p": _score(params, test), "seconds": elapsed}


def mnist_500():
    """MNIST, 500 hidden units, 80,000 steps: at least -86.34, and reliable."""
    train, test = _mnist()
    params, elapsed = _train(train, 500, 80_000)
    estimate = jrbm.estimate_log_partition(jax.random.key(0), params, data=train)
    yield {
        "log p": _score(params, test, estimate.log_z),
        "seconds": elapsed,
        "estimate": str(estimate),
    }


def mushrooms():
    """Mushrooms, 23 hidden units, 10,000 steps, stopped on the validation rows: at least -15.15."""
    data = np.load(reference("mushrooms.npz"))
    for method, seed in [("pcd", 0), ("pcd", 1), ("pcd", 2), ("tempered", 0)]:
        seen = []
        options = {"method": method, "callback": seen.append, "callback_every": 500}
        _, elapsed = _train(data["train"], 23, 10_000, seed, **options)
        best = max(seen, key=lambda result: _score(result.params, data["valid"]))
        scores = {
            "log p": _score(best.params, data["test"]),
            "at the end": _score(seen[-1].params, data["test"]),
        }
        yield {"method": method, "seed": seed} | scores | {"seconds": elapsed}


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
        for method in ("pcd", "tempered", "exact"):
            scores = {
                f"{n} steps": _score(_train(train, hidden, n, method=method)[0], test)
                for n in (300, 3000, 20_000)
            }
            yield {"data": name, "method": method} | scores


if __name__ == "__main__":
    harness.main(__doc__, against_sklearn, mnist_20, mnist_500, mushrooms, small)
