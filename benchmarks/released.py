"""This tree against an earlier release, in one process. Each ratio is this tree's time over its.

JRBM_RELEASED_DIR names a checkout of that release, as from `git worktree add DIR COMMIT`.
"""

import functools
import importlib
import os
import sys
from functools import partial

import jax
import numpy as np

import jrbm
from benchmarks import harness
from benchmarks.harness import interleave, random_model, reference

KEY = jax.random.key(0)


@functools.cache
def _released():
    def take_modules():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] == "jrbm"}

    if "JRBM_RELEASED_DIR" not in os.environ:
        sys.exit("Set JRBM_RELEASED_DIR to a checkout of the release to compare with.")
    current = take_modules()
    sys.path.insert(0, os.environ["JRBM_RELEASED_DIR"])
    package = importlib.import_module("jrbm")
    sys.path.pop(0)
    take_modules()
    sys.modules.update(current)
    return package


def _both(call, params, wrap=lambda f: f):
    leaves = jax.tree.leaves(params)
    return [partial(wrap(partial(call, lib)), lib.RBM(*leaves)) for lib in (jrbm, _released())]


def _compare(cases):
    for name, call, params, wrap, rounds in cases:
        ours, theirs = interleave(*_both(call, params, wrap), rounds=rounds)
        yield {"call": name, "ms": 1e3 * ours.seconds, "ratio": ours.over(theirs)}


def _files():
    stiff = jrbm.load(reference("mnist_784x20_stiff.safetensors"))
    large = jrbm.load(reference("mnist_784x500_cd25.safetensors"))
    return stiff, large, np.load(reference("mnist_test.npy"))


def exact():
    """Exact answers, compilation apart: at most 1.05."""
    stiff, large, digits = _files()
    own, few = (np.random.default_rng(0).random((n, 784)) < p for n, p in [(8, 0.5), (500, 0.997)])
    jit, plain = jax.jit, lambda f: f

    def value(lib, params):
        return lib.log_partition(params)

    yield from _compare(
        [
            ("log Z", value, stiff, jit, 15),
            ("log Z, untraced", value, stiff, plain, 15),
            ("log Z, 20×20", value, random_model(20, 20), jit, 31),
            ("log Z, scale 30", value, random_model(784, 17, 30), jit, 5),
            ("gradient", lambda lib, p: jax.grad(lib.log_partition)(p), stiff, jit, 9),
            ("10,000 samples", lambda lib, p: lib.sample(KEY, p, 10_000), stiff, jit, 9),
            (
                "own masks",
                lambda lib, p: lib.log_marginal(p, digits[:8], observed=own),
                stiff,
                jit,
                5,
            ),
            ("few holes", lambda lib, p: lib.impute(p, digits[:500], few), large, plain, 5),
            ("scores", lambda lib, p: lib.log_marginal(p, digits, log_z=451), large, plain, 9),
        ]
    )


def chains():
    """Annealing and training, compilation apart: at most 1.05."""
    stiff, large, digits = _files()
    betas = np.linspace(0, 1, 201)

    def anneal(lib, params):
        return lib.ais(KEY, params, num_chains=100, betas=betas).log_weights

    def estimate(lib, params):
        return lib.estimate_log_partition(KEY, params, data=digits, num_sweeps=100_000).log_z

    def train(method, steps, lib, params):
        return lib.fit(KEY, params, digits, num_steps=steps, method=method).params

    yield from _compare(
        [
            ("ais", anneal, large, jax.jit, 7),
            ("estimate", estimate, stiff, lambda f: f, 3),
            ("pcd", partial(train, "pcd", 200), stiff, lambda f: f, 5),
            ("tempered", partial(train, "tempered", 40), stiff, lambda f: f, 5),
        ]
    )


def compilation():
    """First calls less second ones, tracing included: at most 0.5 for the estimate and `fit`."""
    stiff, _, digits = _files()
    for name, call in [
        ("log_partition", lambda lib, p: lib.log_partition(p)),
        (
            "estimate",
            lambda lib, p: lib.estimate_log_partition(KEY, p, data=digits, num_sweeps=30_000),
        ),
        ("fit", lambda lib, p: lib.fit(KEY, p, digits, num_steps=100)),
    ]:
        rounds = []
        for _ in range(3):
            rounds.append([])
            for each in _both(call, stiff):
                jax.clear_caches()
                rounds[-1].append(harness.seconds(each) - harness.seconds(each))
        ours, theirs = np.transpose(rounds)
        yield {"call": name, "seconds": np.median(ours), "ratio": np.median(ours / theirs)}


if __name__ == "__main__":
    harness.main(__doc__, exact, chains, compilation)
