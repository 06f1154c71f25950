"""The speed of annealing, and the accuracy and honesty of estimates."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jrbm
from benchmarks import families, harness, rivals, zoo
from benchmarks.harness import interleave, reference
from benchmarks.solvable import Case

RIVALS = {
    "plain AIS": rivals.plain_ais,
    "adapted AIS": rivals.adapted_ais,
    "tempered sampling": rivals.tempered_sampling,
}


@functools.cache
def _large_case():
    """Returns the MNIST model with 500 hidden units, whose log Z is itself an estimate."""
    model = jrbm.load(reference("mnist_784x500_cd25.safetensors"))
    return Case("mnist_784x500_cd25", model, 451.27, np.load(reference("mnist_train.npz"))["x"])


def _jrbm(key, params, data, num_sweeps):
    """Calls `estimate_log_partition` as a rival is called."""
    return jrbm.estimate_log_partition(key, params, data=data, num_sweeps=num_sweeps)


def _trials(estimator, case, num_sweeps, num_seeds):
    """Returns a table's row with an estimator's errors on one case, over several seeds."""
    results = [
        estimator(jax.random.key(seed), case.model, case.data, num_sweeps)
        for seed in range(num_seeds)
    ]
    errors = np.array([float(result.log_z) - case.log_z for result in results])
    stderrs = np.array([float(result.stderr) for result in results])
    is_trusted = np.array([bool(result.reliable) for result in results])
    return {
        "runs": num_seeds,
        "RMSE": np.sqrt(np.mean(errors**2)),
        "worst": abs(errors).max(),
        "mean stderr": stderrs.mean(),
        "trusted": int(is_trusted.sum()),
        "trusted but wrong": int((is_trusted & (abs(errors) > 3 * stderrs)).sum()),
    }


def speed():
    """jit(ais) at 784×500 with 100 chains, against its two products alone: at most 1.75."""
    params = _large_case().model
    num_chains = 100
    num_steps = 500

    @jax.jit
    def products(weights, v):
        dot = partial(jnp.matmul, precision="highest")
        return jax.lax.fori_loop(0, num_steps, lambda _, v: dot(dot(v, weights), weights.T), v)

    @jax.jit
    def anneal(params):
        betas = np.linspace(0, 1, num_steps + 1)
        return jrbm.ais(jax.random.key(0), params, num_chains=num_chains, betas=betas)

    v = jnp.zeros((num_chains, len(params.visible_bias)))
    ours, floor = interleave(
        partial(anneal, params), partial(products, params.weights, v), rounds=9
    )
    yield {
        "sweeps/s": num_chains * num_steps / ours.seconds,
        "ratio": ours.over(floor),
        "compile s": ours.compile_seconds,
    }


def large():
    """mnist_784x500_cd25 with its training data, 16 seeds: RMSE at most 0.24 and 0.07."""
    for num_sweeps in (100_000, 1_000_000):
        yield {"sweeps": num_sweeps} | _trials(_jrbm, _large_case(), num_sweeps, num_seeds=16)


def grid():
    """uai_grids_17 with no data, at the default budget: within 2 nats."""
    model = jrbm.load(reference("uai_grids_17.safetensors"))
    log_z = float(jrbm.log_partition(model.replace(connections=model.weights != 0)))
    yield _trials(_jrbm, Case("uai_grids_17", model, log_z, data=None), 1_000_000, num_seeds=8)


def cost():
    """Other estimators on mnist_784x500_cd25 with its training data."""
    for name, estimator in RIVALS.items():
        for num_sweeps, num_seeds in [(100_000, 6), (1_000_000, 3)]:
            figures = _trials(estimator, _large_case(), num_sweeps, num_seeds)
            yield {"estimator": name, "sweeps": num_sweeps} | figures


def stiff():
    """mnist_784x20_stiff with no data, at the default budget: within 1 nat, or not trusted."""
    model = jrbm.load(reference("mnist_784x20_stiff.safetensors"))
    case = Case("mnist_784x20_stiff", model, 277.0606995907, data=None)
    for name, estimator in [("jrbm", _jrbm), ("plain AIS", rivals.plain_ais)]:
        yield {"estimator": name} | _trials(estimator, case, 1_000_000, num_seeds=8)


def coverage():
    """The zoo at 100,000 sweeps: 390 of 448 runs trusted, and under 1% of those wrong."""
    rows = []
    for with_data in zoo.build():
        for case in (with_data, with_data._replace(data=None)):
            ours = _trials(_jrbm, case, 100_000, num_seeds=8)
            plain = _trials(rivals.plain_ais, case, 100_000, num_seeds=8)
            labels = {"model": case.name, "easy": case.is_easy, "data": case.data is not None}
            rival = {"AIS RMSE": plain["RMSE"], "AIS wrong": plain["trusted but wrong"]}
            rows.append(labels | ours | rival)
    yield from rows
    for is_easy in (True, False):
        group = [row for row in rows if row["easy"] == is_easy]
        counts = ("runs", "trusted", "trusted but wrong", "AIS wrong")
        totals = {name: sum(row[name] for row in group) for name in counts}
        yield {"model": "all", "easy": is_easy} | totals


def untuned():
    """Hard families that nothing was tuned on, at 100,000 sweeps: at most 1 in 200 badly wrong."""
    rows = []
    for family in families.UNTUNED:
        errors = []
        is_trusted = []
        for seed in range(30):
            case = family(np.random.default_rng(seed))
            for key in (seed, seed + 1000):
                result = _jrbm(jax.random.key(key), case.model, case.data, 100_000)
                errors.append(abs(float(result.log_z) - case.log_z) / float(result.stderr))
                is_trusted.append(bool(result.reliable))
        trusted = np.array(errors)[is_trusted]
        counts = {"runs": len(errors), "trusted": len(trusted)}
        counts |= {f"off by {size} errors": int((trusted > size).sum()) for size in (3, 4)}
        rows.append(counts)
        yield {"family": case.name} | counts
    yield {"family": "all"} | {name: sum(row[name] for row in rows) for name in rows[0]}


def many_chains():
    """100,000 chains against 10,000, with resampling: at most 12 times the time."""
    model = families.sparse_code(np.random.default_rng(0)).model

    def anneal(count):
        return jrbm.anneal(jax.random.key(0), model, count, num_sweeps=60 * count).states

    many, few = interleave(partial(anneal, 100_000), partial(anneal, 10_000), rounds=1)
    yield {"seconds": many.seconds, "ratio": many.over(few), "peak MB": harness.peak_megabytes()}


if __name__ == "__main__":
    harness.main(__doc__, speed, large, grid, cost, stiff, coverage, untuned, many_chains)
