"""First calls: each in a fresh process, with no cache on disk, and in turn with its baseline's.

The clock starts once the libraries are imported and the model is on the device.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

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
print(harness.seconds(first_calls.prepare(sys.argv[2])), harness.peak_megabytes())"""
ROOT = Path(__file__).parent.parent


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
    mnist = jrbm.load(reference("mnist_784x20.safetensors"))
    digits = np.load(reference("mnist_test.npy"))[:100]
    small = random_model(6, 4)
    rows = np.eye(6)
    checkpointed = partial(baseline.log_partition, checkpoint=True)
    known = np.random.default_rng(0).random(digits.shape) > 0.004
    large = random_model(784, 100, 0.05)
    return {
        "baseline": partial(jax.jit(baseline.log_partition), mnist),
        "baseline gradient": partial(jax.jit(jax.grad(checkpointed)), mnist),
        "log_partition": partial(jrbm.log_partition, mnist),
        "log_marginal": partial(jrbm.log_marginal, mnist, digits),
        "holes": partial(jrbm.impute, mnist, digits, known),
        "jit": partial(jax.jit(jrbm.log_partition), mnist),
        "jit(grad)": partial(jax.jit(jax.grad(jrbm.log_partition)), mnist),
        "plain 6×4": partial(jax.jit(_plain_log_z), small),
        "log_marginal 6×4": partial(jrbm.log_marginal, small, rows),
        "sample 6×4": partial(jrbm.sample, key, small, 100),
        "fit 6×4": partial(jrbm.fit, key, small, rows, num_steps=200),
        "estimate": partial(jrbm.estimate_log_partition, key, large, num_sweeps=20_000),
    }[name]


class FirstCall(NamedTuple):
    timing: Timing
    megabytes: float  # the median of the processes' peaks


def in_fresh_processes(*cases, rounds=5):
    """Each case is a call's name, and the checkout that it takes jrbm from."""

    def measure(name, tree):
        settings = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, "-c", _CHILD, str(tree), name]
        return np.float64(subprocess.check_output(command, cwd=ROOT, env=settings).split())

    figures = np.array([[measure(*case) for case in cases] for _ in range(rounds)])
    results = []
    for seconds, megabytes in figures.transpose(1, 2, 0).tolist():
        results.append(FirstCall(Timing(seconds[0], seconds), float(np.median(megabytes))))
    return results


def _against(plain, targets):
    calls = in_fresh_processes(*((name, ROOT) for name in [plain, *targets]))
    theirs, *ours = [call.timing for call in calls]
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
    harness.main(__doc__, mnist, small, counts)
