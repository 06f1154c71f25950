"""Sherrington-Kirkpatrick models on the Gaussian kernel, beside any exact solvers installed."""

import importlib.util
from functools import partial

import jax
import numpy as np

import jrbm
from benchmarks import harness
from benchmarks.harness import interleave
from benchmarks.solvable import sherrington_kirkpatrick

KEY = jax.random.key(0)


def _model(count, beta=1):
    return jrbm.from_ising(*(beta * x for x in sherrington_kirkpatrick(count)))[0]


def _log_z(couplings, fields):
    params, offset = jrbm.from_ising(couplings, fields)
    return jrbm.log_partition(params) + offset


def _ground_state(couplings, fields):
    return jrbm.most_probable(jrbm.from_ising(couplings, fields)[0]).visible[0]


def _tree_decomposition(couplings, fields):
    import dimod
    from dwave.samplers import TreeDecompositionSampler

    model = dimod.BQM(-fields, -np.triu(couplings), 0, "SPIN")
    found = TreeDecompositionSampler().sample(model, num_reads=1, beta=1, marginals=False)
    return found.info["log_partition_function"]


def _qubolite(couplings, fields):
    import qubolite

    linear = np.diag(2 * (couplings.sum(1) - fields))
    return qubolite.solving.brute_force(qubolite.qubo(linear - 4 * np.triu(couplings)))[0]


def peers():
    """From the couplings to the answer, against dwave-samplers and qubolite."""
    for task, count, ours, theirs, package, target in [
        ("log Z", 24, _log_z, _tree_decomposition, "dwave", 300),
        ("ground state", 30, _ground_state, _qubolite, "qubolite", 100),
    ]:
        row = {"task": f"{task}, {count} spins", "peer": package}
        if importlib.util.find_spec(package) is None:
            yield row | {"ratio": "not installed"}
            continue
        calls = (partial(f, *sherrington_kirkpatrick(count)) for f in (ours, theirs))
        mine, peer = interleave(*calls, rounds=3, check=True, repeats=(9, 1))
        row |= {"ms": 1e3 * mine.seconds, "first s": mine.first, "peer s": peer.seconds}
        yield row | {"ratio": peer.over(mine), "target": target}


def forty():
    """40 spins, against 2^40 multiply-adds in a large product: at most 1.5, under 1,000 MB."""
    call, rate = partial(jrbm.log_partition, _model(40), max_units=40), harness.product_rate
    elapsed, peak = harness.seconds(call), harness.peak_megabytes()
    yield {"seconds": elapsed, "ratio": elapsed * rate() / 2**40, "peak MB": peak}


def questions():
    """At 32 spins, in calls of log_partition."""
    cases = [
        ("ground state", jrbm.most_probable, 5),
        ("best ten", partial(jrbm.most_probable, k=10), 5),
        ("covariance", jrbm.covariance, 4),
        ("entropy", partial(jrbm.entropy, layer="visible"), 4),
        ("1,000 samples", partial(jrbm.sample, KEY, num_samples=1000), 4),
    ]
    calls = (partial(f, _model(32)) for f in (jrbm.log_partition, *(case[1] for case in cases)))
    unit, *timings = interleave(*calls, rounds=9)
    for (name, _, most), timing in zip(cases, timings, strict=True):
        yield {"query": name, "ms": 1e3 * timing.seconds, "ratio": timing.over(unit), "most": most}


def cold():
    """log Z at 30 spins, against β = 1: at most 10 times as long at β = 10."""
    betas = 1, 5, 10, 30
    timings = interleave(*(partial(jrbm.log_partition, _model(30, x)) for x in betas), rounds=9)
    for beta, timing in zip(betas, timings, strict=True):
        yield {"β": beta, "ms": 1e3 * timing.seconds, "ratio": timing.over(timings[0])}


def maximum_entropy():
    """An exact fit to 100,000 samples of 24 spins: means and correlations within 0.002."""
    data = np.uint8(jrbm.sample(KEY, _model(24), 100_000))
    s, start = 2.0 * data - 1, jrbm.init(KEY, 24, jrbm.Gaussian(24), data=data)
    for steps in (500, 1000):
        found, options = [], {"num_steps": steps, "method": "exact", "batch_size": None}
        elapsed = harness.seconds(lambda: found.append(jrbm.fit(KEY, start, data, **options)))  # noqa: B023
        means = 2 * np.float64(jrbm.moments(found[0].params).visible) - 1
        pairs = 4 * jrbm.covariance(found[0].params) + np.outer(means, means)
        gaps = {"means": abs(means - s.mean(0)).max(), "pairs": abs(pairs - s.T @ s / len(s)).max()}
        yield {"steps": steps, "seconds": elapsed} | {n: float(x) for n, x in gaps.items()}


if __name__ == "__main__":
    harness.main(__doc__, forty, peers, questions, cold, maximum_entropy)
