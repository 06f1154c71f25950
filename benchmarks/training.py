"""What `fit` reaches at its defaults, scored on test data. large_training.py has 784×500."""

import itertools
import time
import warnings
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris
from sklearn.mixture import GaussianMixture
from sklearn.neural_network import BernoulliRBM

import jrbm
from benchmarks import harness, solvable
from benchmarks.harness import reference
from benchmarks.large_training import mnist

KEY = jax.random.key(0)


class Trained(NamedTuple):
    """The best model of a run, and the time that it took, compilation included."""

    params: jrbm.RBM
    seconds: float


def _train(data, hidden, num_steps, seed=0, visible=None, **options):
    """Trains a new model. The visible layer is binary unless one is given."""
    started = time.perf_counter()
    init_key, fit_key = jax.random.split(jax.random.key(seed))
    visible = data.shape[1] if visible is None else visible
    start = jrbm.init(init_key, visible, hidden, data=data)
    result = jrbm.fit(fit_key, start, data, num_steps=num_steps, **options)
    params = jax.block_until_ready(result.best_params)
    return Trained(params, time.perf_counter() - started)


def _mean_log_p(params, data, log_z=None):
    return float(jrbm.log_marginal(params, data, log_z=log_z).mean())


def against_sklearn():
    """Time to reach the best of BernoulliRBM in 20 epochs, compilation included: 5 times less."""
    train, test = mnist()
    train_floats = np.float32(train)
    their_runs = []
    for rate in (0.05, 0.1, 0.2):
        started = time.perf_counter()
        estimator = BernoulliRBM(20, learning_rate=rate, batch_size=100, n_iter=20, random_state=0)
        estimator.fit(train_floats)
        seconds = time.perf_counter() - started
        log_p = _mean_log_p(jrbm.from_sklearn(estimator), test)
        their_runs.append({"run": f"scikit-learn, rate {rate}", "log p": log_p, "seconds": seconds})
        yield their_runs[-1]

    their_best = max(their_runs, key=lambda run: run["log p"])
    for num_steps in (100, 200, 400, 800, 1600):
        jax.clear_caches()
        params, seconds = _train(train, 20, num_steps)
        log_p = _mean_log_p(params, test)
        yield {
            "run": f"jrbm, {num_steps} steps",
            "log p": log_p,
            "seconds": seconds,
            "ratio": their_best["seconds"] / seconds,
        }
        if log_p >= their_best["log p"]:
            break


def mnist_20():
    """MNIST, 20 hidden units, 60,000 steps: at least -132."""
    train, test = mnist()
    params, seconds = _train(train, 20, 60_000)
    yield {"log p": _mean_log_p(params, test), "seconds": seconds}


def mushrooms():
    """Mushrooms, 23 hidden units, 10,000 steps, the best by validation: a mean of -12.7."""
    data = np.load(reference("mushrooms.npz"))
    for seed, patience in [(0, None), (1, None), (2, None), (0, 3)]:
        options = {"validation": data["valid"], "patience": patience, "callback_every": 250}
        params, seconds = _train(data["train"], 23, 10_000, seed, **options)
        log_p = _mean_log_p(params, data["test"])
        yield {"seed": seed, "patience": patience, "log p": log_p, "seconds": seconds}


def _learn_torus(temperature, hidden, seed, **options):
    """Returns the KL divergence of one run from the torus, and whether the run warned."""
    states, log_p = solvable.ising_table(4, temperature)
    p = np.exp(log_p)
    data = states[np.random.default_rng(seed).choice(len(states), 20_000, p=p)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        params = _train(data, hidden, 3000, seed, **options).params
    return p @ (log_p - np.float64(jrbm.log_marginal(params, states))), bool(caught)


def ising():
    """KL from a 4×4 Ising torus, over ten seeds: each under 0.15. A run over 1 should warn."""
    for temperature, hidden, options in [
        (1.5, 16, {}),
        (1.5, 64, {}),
        (1.8, 16, {}),
        (1.8, 64, {}),
        (1.5, 16, {"num_chains": 100}),
        (1.5, 16, {"method": "pcd"}),
    ]:
        runs = [_learn_torus(temperature, hidden, seed, **options) for seed in range(10)]
        divergences = np.array([divergence for divergence, _ in runs])
        has_warned = np.array([warned for _, warned in runs])
        is_ruined = divergences > 1
        yield {
            "T": temperature,
            "hidden": hidden,
            "options": options,
            "worst KL": divergences.max(),
            "ruined": is_ruined.sum(),
            "of those, warned": (is_ruined & has_warned).sum(),
            "others warned": (~is_ruined & has_warned).sum(),
        }


def lattice():
    """Couplings of ±0.9 on a 7×7 lattice, by Gaussian hidden units: at least 0.93 of their size."""
    places = np.arange(49).reshape(7, 7)
    starts = np.concatenate([places[:, :-1].ravel(), places[:-1].ravel()])
    ends = np.concatenate([places[:, 1:].ravel(), places[1:].ravel()])
    for seed in range(8):
        truth = np.zeros((49, 49))
        truth[starts, ends] = np.random.default_rng(seed).choice([-0.9, 0.9], len(starts))
        edges = np.column_stack([starts, ends])
        model = jrbm.ising.Ising(truth[starts, ends], np.full(49, 0.1), edges=edges)
        data = (jrbm.ising.sample(jax.random.key(seed), model, 10_000) + 1) / 2
        params, seconds = _train(data, jrbm.Gaussian(49), 5000, seed)
        learnt = np.asarray(jrbm.to_ising(params)[0])
        yield {
            "seed": seed,
            "slope": (learnt * truth).sum() / np.square(truth).sum(),
            "RMS error": np.sqrt(np.square(learnt - truth)[np.triu_indices(49, 1)].mean()),
            "seconds": seconds,
        }


def proteins():
    """Lattice proteins, log p for each site: -1.88 with 20 hidden units, and -1.81 with 100."""
    data = np.load(reference("lattice_proteins.npz"))
    sites = jrbm.Categorical(27, 20)
    for hidden, num_steps in [(20, 10_000), (100, 20_000), (jrbm.DoubleRectified(100), 20_000)]:
        params, seconds = _train(data["train"], hidden, num_steps, visible=sites)
        row = {"hidden": str(hidden), "steps": num_steps, "seconds": seconds}
        log_z = None
        if hidden != 20:
            estimate = jrbm.estimate_log_partition(
                KEY, params, data=data["train"], num_sweeps=300_000
            )
            row["estimate"] = str(estimate)
            log_z = estimate.log_z
        yield {"log p": _mean_log_p(params, data["test"], log_z) / sites.num_columns} | row


def sweeps():
    """Gibbs sweeps on the lattice proteins, with 100 dReLU units against binary ones: at most 2."""
    data = np.load(reference("lattice_proteins.npz"))["train"]
    num_chains = 100
    num_sweeps = 500

    def sweeps_with(hidden):
        params = jrbm.init(KEY, jrbm.Categorical(27, 20), hidden, data=data, scale=0.1)
        return partial(jrbm.gibbs, KEY, params, data[:num_chains], num_steps=num_sweeps)

    rectified, binary = harness.interleave(
        sweeps_with(jrbm.DoubleRectified(100)), sweeps_with(100), rounds=7
    )
    yield {"sweeps/s": num_chains * num_sweeps / rectified.seconds, "ratio": rectified.over(binary)}


def _real_tables():
    """Yields each table's name, and its training, validation and test rows."""
    wine = np.load(reference("red_wine.npz"))
    yield "red wine", [wine["train"], wine["valid"], wine["test"]]
    loaders = {"iris": load_iris, "diabetes": load_diabetes, "breast_cancer": load_breast_cancer}
    for name, load in loaders.items():
        rows = np.random.default_rng(0).permutation(load().data)
        yield name, np.split(rows, [len(rows) * 6 // 10, len(rows) * 8 // 10])


def real():
    """Gaussian units, 14 hidden, the best on the validation rows: red wine at least -12.8."""
    variants = {"default": {}, "patience 5": {"patience": 5}, "chains": {"num_chains": 100}}
    for name, (train, valid, test) in _real_tables():
        row = {"data": name}
        visible = jrbm.Gaussian(train.shape[1])
        for label, options in variants.items():
            params = _train(train, 14, 3000, visible=visible, validation=valid, **options).params
            row[label] = _mean_log_p(params, test)
        for covariance in ("diag", "full"):
            normal = GaussianMixture(covariance_type=covariance).fit(train)
            row[f"one normal, {covariance}"] = normal.score(test)
        yield row


def _bars():
    """The 32 images of 4×4 pixels whose rows, or whose columns, are each all on or all off."""
    lines = np.array(list(itertools.product([0, 1], repeat=4)))
    stripes = np.repeat(lines[:, :, None], 4, axis=2)
    return np.concatenate([stripes, stripes.transpose(0, 2, 1)]).reshape(32, 16)


def _clusters():
    """Eight random patterns of 100 units, of unequal frequency, with 5% of their units inverted."""
    random = np.random.default_rng(0)
    patterns = random.random((8, 100)) < 0.5
    chosen = random.choice(8, 3000, p=np.arange(1, 9) / 36)
    return patterns[chosen] ^ (random.random((3000, 100)) < 0.05)


def small():
    """Small data, and runs short and long. The best on bars is -3.38, and on clusters -21.8."""
    digits = np.random.default_rng(0).permutation(load_digits().data > 7)
    bars = _bars()
    clusters = _clusters()
    for name, train, test, hidden in [
        ("digits", digits[:1400], digits[1400:], 16),
        ("bars", bars, bars, 8),
        ("clusters", clusters[:2000], clusters[2000:], 12),
    ]:
        for options in [{}, {"num_chains": 100}, {"method": "pcd"}, {"method": "tempered"}]:
            row = {"data": name, "options": options}
            for num_steps in (300, 3000):
                params = _train(train, hidden, num_steps, **options).params
                row[f"{num_steps} steps"] = _mean_log_p(params, test)
            yield row


if __name__ == "__main__":
    harness.main(
        __doc__,
        against_sklearn,
        mnist_20,
        mushrooms,
        ising,
        lattice,
        proteins,
        sweeps,
        real,
        small,
    )
