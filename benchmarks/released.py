"""This tree against an earlier release. The target is 0.9 of its speed, and no more memory.

JRBM_RELEASED_DIR names a checkout of commit fbfdff2, as from `git worktree add DIR fbfdff2`.
Later calls run in one process, and first calls in fresh ones.
"""

import functools
import importlib
import sys
from functools import partial

import jax
import numpy as np

import jrbm
from benchmarks import first_calls, harness
from benchmarks.harness import interleave, random_model, reference

KEY = jax.random.key(0)


@functools.cache
def _released():
    def take_modules():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] == "jrbm"}

    current = take_modules()
    sys.path.insert(0, harness.released_tree())
    package = importlib.import_module("jrbm")
    sys.path.pop(0)
    take_modules()
    sys.modules.update(current)
    return package


def _layer_in(lib, layer):
    """The same kinds of column, built from the classes of one copy of the library."""
    parts = []
    for segment in layer.segments:
        kind = getattr(lib, segment.kind.__name__)
        if kind is lib.Categorical:
            parts.append(kind(segment.num_columns, segment.width))
        else:
            parts.append(kind(segment.num_columns))
    return parts[0] if len(parts) == 1 else lib.Mixed(*parts)


def _model_in(lib, params):
    layer = None if params.visible is None else _layer_in(lib, params.visible)
    return jax.device_put(lib.RBM(params.weights, params.visible_bias, params.hidden_bias, layer))


def _compare(cases):
    """Each case is a name, `call(lib, params)`, a model, a wrapper like `jit`, and its rounds."""
    for name, call, params, wrap, rounds in cases:
        libraries = (jrbm, _released())
        calls = [partial(wrap(partial(call, lib)), _model_in(lib, params)) for lib in libraries]
        ours, theirs = interleave(*calls, rounds=rounds)
        yield {"call": name, "ms": 1e3 * ours.seconds, "speed": theirs.over(ours)}


def _files():
    stiff = jrbm.load(reference("mnist_784x20_stiff.safetensors"))
    large = jrbm.load(reference("mnist_784x500_cd25.safetensors"))
    return stiff, large, np.load(reference("mnist_test.npy"))


def plain(function):
    return function


def value(lib, params):
    return lib.log_partition(params)


def gradient(lib, params):
    return jax.grad(lib.log_partition)(params)


def exact():
    """Exact answers, compilation apart."""
    stiff, large, digits = _files()
    own, few = (np.random.default_rng(0).random((n, 784)) < p for n, p in [(8, 0.5), (500, 0.997)])
    jit = jax.jit

    yield from _compare(
        [
            ("log Z", value, stiff, jit, 15),
            ("log Z, untraced", value, stiff, plain, 15),
            ("log Z, 20×20", value, random_model(20, 20), jit, 31),
            ("log Z, 101×21", value, random_model(101, 21), jit, 15),
            ("log Z, 19×2003", value, random_model(19, 2003), jit, 15),
            ("log Z, times 3", value, jax.tree.map(lambda x: 3 * x, stiff), jit, 9),
            ("log Z, times 5", value, jax.tree.map(lambda x: 5 * x, stiff), jit, 9),
            ("log Z, times 10", value, jax.tree.map(lambda x: 10 * x, stiff), jit, 5),
            ("log Z, scale 30", value, random_model(784, 17, 30), jit, 5),
            ("gradient", gradient, stiff, jit, 9),
            ("gradient, 784×16, untraced", gradient, random_model(784, 16), plain, 9),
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


def layers():
    """Other kinds of column."""
    mixed = jrbm.Mixed(jrbm.Binary(300), jrbm.Categorical(27, 20), jrbm.Gaussian(64))
    yield from _compare(
        (f"{name}, {label}", call, params, wrap, 15)
        for name, params in [
            ("gaussian, 24 units", harness.gaussian_model(24)),
            ("gaussian, 30 units", harness.gaussian_model(30)),
            ("proteins", harness.protein_model()),
            ("mixed", random_model(mixed, 20, 0.1)),
        ]
        for label, call, wrap in [
            ("log Z", value, jax.jit),
            ("gradient", gradient, jax.jit),
            ("untraced", value, plain),
            ("untraced moments", lambda lib, p: lib.moments(p).visible, plain),
        ]
    )


def questions():
    """Other exact questions, under jit."""
    stiff, _, digits = _files()
    top, ring = np.arange(784) < 392, np.subtract.outer(*[np.arange(250)] * 2) % 250 < 8
    cases = {
        "joint entropy": lambda lib, p: lib.entropy(p),
        "hidden entropy": lambda lib, p: lib.entropy(p, layer="hidden"),
        "expectation": lambda lib, p: lib.expectation(jax.numpy.sum, p, layer="hidden"),
        "10 likeliest": lambda lib, p: lib.most_probable(p, k=10).log_p,
        "completions": lambda lib, p: lib.sample(KEY, p, 1000, v=digits[0], observed=top),
        "one mask": lambda lib, p: lib.log_marginal(p, digits[:32], observed=top),
        "hessian": lambda lib, p: jax.jvp(partial(gradient, lib), (p,), (p,))[1],
    }
    yield from _compare((name, call, stiff, jax.jit, 5) for name, call in cases.items())

    def sparse(lib, params):
        return lib.moments(params.replace(connections=ring)).visible

    yield from _compare([("sparse ring", sparse, random_model(250, 250), jax.jit, 5)])


def ising():
    """Small Ising models without jit, whose time goes on Python."""
    for num_spins in (6, 14, 20):
        upper = np.triu(np.random.default_rng(0).normal(size=(num_spins, num_spins)), 1)
        for name in ("log_partition", "means", "covariance", "entropy"):
            calls = [
                partial(getattr(lib.ising, name), lib.ising.Ising(upper + upper.T, 0.1))
                for lib in (jrbm, _released())
            ]
            ours, theirs = interleave(*calls, rounds=31, repeats=[21, 21])
            call = f"{name}, {num_spins} spins"
            yield {"call": call, "ms": 1e3 * ours.seconds, "speed": theirs.over(ours)}


def chains():
    """Annealing and training, compilation apart."""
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
            ("estimate", estimate, stiff, plain, 3),
            ("pcd", partial(train, "pcd", 200), stiff, plain, 5),
            ("tempered", partial(train, "tempered", 40), stiff, plain, 5),
        ]
    )


def first():
    """First calls with their compilation, and the peak memory of each process."""
    names = ["log_partition", "log_marginal", "jit", "jit(grad)", "holes", "sample 6×4", "fit 6×4"]
    for name in [*names, "estimate", "penguins"]:
        cases = [(name, first_calls.ROOT), (name, harness.released_tree())]
        ours, theirs = first_calls.in_fresh_processes(*cases, rounds=3)
        yield {
            "call": name,
            "seconds": ours.timing.seconds,
            "speed": theirs.timing.over(ours.timing),
            "MB": ours.megabytes,
            "released MB": theirs.megabytes,
        }


if __name__ == "__main__":
    harness.main(__doc__, exact, layers, questions, ising, chains, first)
