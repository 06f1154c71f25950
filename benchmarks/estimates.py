"""The speed of annealing, and the accuracy and honesty of estimates."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jrbm
from benchmarks import harness, rivals, zoo
from benchmarks.harness import interleave, reference

LARGE_LOG_Z = 451.27
RIVALS = {
    "plain AIS": rivals.plain_ais,
    "adapted AIS": rivals.adapted_ais,
    "tempered sampling": rivals.tempered_sampling,
}


@functools.cache
def _large():
    params = jrbm.load(reference("mnist_784x500_cd25.safetensors"))
    return params, np.load(reference("mnist_train.npz"))["x"]


def _ours(key, params, data, num_sweeps):
    estimate = jrbm.estimate_log_partition(key, params, data=data, num_sweeps=num_sweeps)
    return estimate.log_z, estimate.stderr, estimate.reliable


def _trials(estimator, params, log_z, data, num_sweeps, seeds):
    """A rival gives no verdict, so all its runs count as trusted."""
    runs = np.array(
        [(*estimator(jax.random.key(s), params, data, num_sweeps), 1)[:3] for s in range(seeds)]
    )
    errors, trusted = runs[:, 0] - log_z, runs[:, 2] == 1
    return {
        "runs": seeds,
        "RMSE": np.sqrt(np.mean(errors**2)),
        "worst": abs(errors).max(),
        "mean stderr": runs[:, 1].mean(),
        "trusted": int(trusted.sum()),
        "trusted but wrong": int((trusted & (abs(errors) > 3 * runs[:, 1])).sum()),
    }


def speed():
    """jit(ais) at 784×500 with 100 chains, against its two products alone: at most 1.75."""
    params, _ = _large()

    def products(params, v):
        dot = partial(jnp.matmul, precision="highest")
        return jax.lax.fori_loop(
            0, 500, lambda _, v: dot(dot(v, params.weights), params.weights.T), v
        )

    anneal = partial(jrbm.ais, jax.random.key(0), num_chains=100, betas=np.linspace(0, 1, 501))
    ours, floor = interleave(
        partial(jax.jit(anneal), params),
        partial(jax.jit(products), params, jnp.zeros((100, 784))),
        rounds=9,
    )
    yield {
        "sweeps/s": 50_000 / ours.seconds,
        "ratio": ours.over(floor),
        "compile s": ours.compile_seconds,
    }


def large():
    """mnist_784x500_cd25 with its training data, 16 seeds: RMSE at most 0.45 and 0.05."""
    params, data = _large()
    for sweeps in (100_000, 1_000_000):
        yield {"sweeps": sweeps} | _trials(_ours, params, LARGE_LOG_Z, data, sweeps, 16)


def grid():
    """uai_grids_17 with no data, at the default budget: within 2 nats."""
    params = jrbm.load(reference("uai_grids_17.safetensors"))
    log_z = float(jrbm.log_partition(params, connections=np.asarray(params.weights) != 0))
    yield _trials(_ours, params, log_z, None, 1_000_000, 8)


def cost():
    """Other estimators on mnist_784x500_cd25 with its training data."""
    params, data = _large()
    for name, estimator in RIVALS.items():
        for sweeps, seeds in [(100_000, 6), (1_000_000, 3)]:
            yield {"estimator": name, "sweeps": sweeps} | _trials(
                estimator, params, LARGE_LOG_Z, data, sweeps, seeds
            )


def stiff():
    """mnist_784x20_stiff with no data, at the default budget: within 1 nat, or not trusted."""
    params = jrbm.load(reference("mnist_784x20_stiff.safetensors"))
    for name, estimator in [("jrbm", _ours), ("plain AIS", rivals.plain_ais)]:
        yield {"estimator": name} | _trials(estimator, params, 277.0606995907, None, 1_000_000, 8)


def coverage():
    """The zoo at 100,000 sweeps: 85% of runs trusted, and under 1% of those wrong."""
    rows = []
    for animal in zoo.build():
        for data in (animal.data, None):
            case = animal.model, animal.log_z, data, 100_000, 8
            plain = _trials(rivals.plain_ais, *case)
            row = {"model": animal.name, "easy": animal.easy, "data": data is not None}
            rows.append(
                row
                | _trials(_ours, *case)
                | {"AIS RMSE": plain["RMSE"], "AIS wrong": plain["trusted but wrong"]}
            )
    yield from rows
    for easy in (True, False):
        counts = ("runs", "trusted", "trusted but wrong", "AIS wrong")
        yield {"model": "all", "easy": easy} | {
            n: sum(r[n] for r in rows if r["easy"] == easy) for n in counts
        }


if __name__ == "__main__":
    harness.main(__doc__, speed, large, grid, cost, stiff, coverage)
