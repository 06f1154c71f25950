"""First calls: each in a fresh process, with no cache on disk, and in turn with its baseline's.

The clock starts once the libraries are imported and the model is on the device.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax  # noqa: F401 (`fit` imports it late)

import jrbm
from benchmarks import baseline, harness
from benchmarks.harness import Timing, random_model, reference

_CHILD = """import sys
sys.path.insert(0, sys.argv[1])
import jrbm
del sys.path[0]
from benchmarks import first_calls, harness
print(harness.seconds(first_calls.prepare(sys.argv[2])))"""
_ROOT = Path(__file__).parent.parent


def _plain_log_z(params):
    h = np.float32(np.arange(16)[:, None] >> np.arange(4) & 1)
    inputs = params.visible_bias[None] + h @ params.weights.T
    return jax.nn.logsumexp(h @ params.hidden_bias + jax.nn.softplus(inputs).sum(1))


def prepare(name):
    """The call, with everything that it is given."""
    key = jax.random.key(0)
    if name == "penguins":
        import pandas as pd

        from jrbm.sklearn import RBMDensity

        def fill():
            frame = pd.read_csv(reference("penguins.csv"))
            return RBMDensity(random_state=0).fit(frame).impute(frame)

        return fill
    mnist, small = jrbm.load(reference("mnist_784x20.safetensors")), random_model(6, 4)
    digits, rows = np.load(reference("mnist_test.npy"))[:100], np.eye(6)
    checkpointed = partial(baseline.log_partition, checkpoint=True)
    large = random_model(784, 100, 0.05)
    return {
        "baseline": partial(jax.jit(baseline.log_partition), mnist),
        "baseline gradient": partial(jax.jit(jax.grad(checkpointed)), mnist),
        "log_partition": partial(jrbm.log_partition, mnist),
        "log_marginal": partial(jrbm.log_marginal, mnist, digits),
        "jit": partial(jax.jit(jrbm.log_partition), mnist),
        "jit(grad)": partial(jax.jit(jax.grad(jrbm.log_partition)), mnist),
        "plain 6×4": partial(jax.jit(_plain_log_z), small),
        "log_marginal 6×4": partial(jrbm.log_marginal, small, rows),
        "sample 6×4": partial(jrbm.sample, key, small, 100),
        "fit 6×4": partial(jrbm.fit, key, small, rows, num_steps=200),
        "estimate": partial(jrbm.estimate_log_partition, key, large, num_sweeps=20_000),
    }[name]


def in_fresh_processes(*cases, rounds=5):
    """Each case is a call's name, and the checkout that it takes jrbm from."""

    def seconds(name, tree):
        settings = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, "-c", _CHILD, str(tree), name]
        return float(subprocess.check_output(command, cwd=_ROOT, env=settings))

    times = [[seconds(*case) for case in cases] for _ in range(rounds)]
    return [Timing(own[0], own) for own in map(list, zip(*times, strict=True))]


def _against(plain, targets):
    theirs, *ours = in_fresh_processes(*((name, _ROOT) for name in [plain, *targets]))
    for (name, target), timing in zip(targets.items(), ours, strict=True):
        row = {"call": name, "seconds": timing.seconds, "baseline s": theirs.seconds}
        yield row | {"ratio": theirs.over(timing), "target": target}


def mnist():
    """At 784×20: times as fast as the careful tiled sum, or as its gradient."""
    yield from _against("baseline", {"log_partition": 3, "log_marginal": 2.5, "jit": 1.2})
    yield from _against("baseline gradient", {"jit(grad)": 2})


def small():
    """At 6×4: times as long as a plain jitted log Z. The target is the most."""
    for row in _against("plain 6×4", {"log_marginal 6×4": 2, "sample 6×4": 3, "fit 6×4": 7}):
        yield row | {"ratio": 1 / row["ratio"]}


def released():
    """Against the checkout in JRBM_RELEASED_DIR: at most half as long as at commit 740d180."""
    for name in ("estimate", "penguins"):
        ours, theirs = in_fresh_processes((name, _ROOT), (name, harness.released_tree()), rounds=3)
        row = {"call": name, "seconds": ours.seconds, "released s": theirs.seconds}
        yield row | {"ratio": ours.over(theirs)}


def counts():
    """Twelve nearby counts at 784×20: at most 3 compilations of over 0.1 s, for each function."""
    params = jrbm.load(reference("mnist_784x20.safetensors"))
    rows, key = np.load(reference("mnist_test.npy")), jax.random.key(0)
    known = np.random.default_rng(0).random(rows.shape) > 0.004
    for name, call in {
        "fit": lambda n: jrbm.fit(key, params, rows[:n], num_steps=2),
        "gibbs": lambda n: jrbm.gibbs(key, params, rows[:n], num_steps=20),
        "sample": lambda n: jrbm.sample(key, params, n),
        "log_marginal": lambda n: jrbm.log_marginal(params, rows[:n], observed=known[-n:]),
        "impute": lambda n: jrbm.impute(params, rows[:n], known[-n:]),
    }.items():
        jax.clear_caches()
        times = [x for n in range(500, 560, 5) for x in harness.compilations(call, n)]
        yield {"function": name, "compilations": len(times), "long": sum(x > 0.1 for x in times)}


if __name__ == "__main__":
    harness.main(__doc__, mnist, small, released, counts)
