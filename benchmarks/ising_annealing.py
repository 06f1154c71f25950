"""Ising models of any size: sweeps beside dwave-samplers', low states, log Z, and fits."""

import importlib.util
import subprocess
import sys
from functools import partial

import jax
import numpy as np

from benchmarks import harness, ising_models
from benchmarks.harness import interleave
from benchmarks.ising import published_grid
from benchmarks.ising_models import all_pairs, max_cut, normal, square_edges, summed, torus_edges
from benchmarks.solvable import kaufman
from jrbm import ising

NUM_READS = 128
NUM_SWEEPS = 1000
SPEED_TARGETS = (10, 6, 3, 5, 6)
BEST_CUTS = {"bqp250-1": 45607, "t3g5_5555": 10933215, "G1": 11624}
_CHILD = """import scipy.optimize, scipy.sparse
from benchmarks import harness, ising_annealing
print(harness.seconds(ising_annealing.{}), harness.peak_megabytes())"""


def in_fresh_process(call):
    """Returns the seconds and the peak MB of a call that this module makes from that source.

    The clock starts once the libraries are imported.
    """
    output = subprocess.check_output([sys.executable, "-c", _CHILD.format(call)], text=True)
    return tuple(map(float, output.split()))


def sampling(name, sampler=None, num_reads=NUM_READS):
    """Returns a call that gives the energies of a sampler's reads on one of the five graphs."""
    import dimod

    from jrbm.dimod import AnnealingSampler

    model = ising_models.five_graphs()[name]
    quadratic = (*model.edges.T, -model.couplings)
    bqm = dimod.BQM.from_numpy_vectors(-model.fields, quadratic, 0, "SPIN")
    sample = (sampler or AnnealingSampler()).sample
    return lambda: sample(bqm, num_reads=num_reads, num_sweeps=NUM_SWEEPS, seed=0).record.energy


def _keeping(results, call):
    return lambda: results.append(call())


def sweeps():
    """128 reads of 1,000 sweeps, from a BQM to a sample set, against dwave-samplers' annealer."""
    if importlib.util.find_spec("dwave") is None:
        yield {"ratio": "dwave-samplers is not installed"}
        return
    from dwave.samplers import SimulatedAnnealingSampler

    for (name, model), target in zip(
        ising_models.five_graphs().items(), SPEED_TARGETS, strict=True
    ):
        our_energies, their_energies = [], []
        ours = _keeping(our_energies, sampling(name))
        theirs = _keeping(their_energies, sampling(name, SimulatedAnnealingSampler()))
        ours()
        # The other compiles nothing, so its one call goes between some of ours.
        our_times = [harness.seconds(ours) for _ in range(2)]
        their_time = harness.seconds(theirs)
        our_time = np.median([*our_times, harness.seconds(ours)])
        first, _ = in_fresh_process(f"sampling({name!r})")
        yield {
            "graph": name,
            "seconds": our_time,
            "ns for an update": 1e9 * our_time / (NUM_READS * NUM_SWEEPS * model.num_spins),
            "dwave": their_time,
            "ratio": their_time / our_time,
            "target": target,
            "first call": first,
            "its ratio": their_time / first,
            "mean energy": f"{np.mean(our_energies):.1f}",
            "dwave's": f"{np.mean(their_energies):.1f}",
            "error of each": np.std(their_energies) / NUM_READS**0.5,
        }


def few_reads():
    """The same on the first graph, with fewer reads than fill a vector."""
    if importlib.util.find_spec("dwave") is None:
        return
    from dwave.samplers import SimulatedAnnealingSampler

    name = next(iter(ising_models.five_graphs()))
    for num_reads in (1, 10):
        calls = [sampling(name, x, num_reads) for x in (None, SimulatedAnnealingSampler())]
        ours, theirs = interleave(*calls, rounds=3)
        yield {"reads": num_reads, "seconds": ours.seconds, "ratio": theirs.over(ours)}


def cutting(name, seed=0):
    """Returns a call that gives the best cut that is found at the defaults."""
    model = max_cut(name)

    def cut():
        (energy,) = ising.estimate_lowest(jax.random.key(seed), model).energies
        return (-model.couplings.sum() - energy) / 2

    return cut


def cuts():
    """Published best cuts at the defaults: found for 9 keys in 10, and within 10 s."""
    for name, best in BEST_CUTS.items():
        found = []
        times = [harness.seconds(_keeping(found, cutting(name, seed))) for seed in range(10)]
        first, _ = in_fresh_process(f"cutting({name!r})")
        row = {"instance": name, "found of 10": found.count(best)}
        yield row | {"seconds": np.median(times), "first call": first}


def _solved_at_scale():
    rng = np.random.default_rng(0)
    torus = ising.Ising(1, edges=torus_edges(32, 32))
    yield (
        "32×32 torus",
        ising_models.Solved(torus, np.array([0.3, 0.44, 0.6]), partial(kaufman, 32)),
    )
    yield "20×20 glass, normal", summed(normal(rng, square_edges(20)), [1, 2, 3])
    yield "20×20 glass, ±1", summed(ising_models.signs(rng, square_edges(20)), [1, 2, 3])
    yield "uai_grids_17", summed(published_grid(), [1])


def log_z():
    """log Z at the defaults, in one run for each model: within 0.2, and reliable."""
    for name, (model, betas, exact) in _solved_at_scale():
        results = []
        call = partial(ising.anneal, jax.random.key(0), model, beta=betas)
        seconds = harness.seconds(_keeping(results, call))
        found = jax.tree.map(np.asarray, results[0].log_z)
        for index, beta in enumerate(betas):
            yield {
                "model": name,
                "beta": beta,
                "error": float(found.value[index]) - exact(beta),
                "stderr": float(found.stderr[index]),
                "reliable": found.reliable[index],
                "seconds": seconds,
            }


def cooling(side):
    model = ising.Ising(1, edges=torus_edges(side, side))
    options = {"num_samples": 128, "beta": 0.2, "num_sweeps": 40_000}
    return partial(ising.anneal, jax.random.key(0), model, **options)


def growth():
    """40,000 sweeps of a torus, as first calls: time and memory in step with the spins."""
    for side in (10, 100, 316):
        seconds, peak = in_fresh_process(f"cooling({side})")
        yield {"side": side, "seconds": seconds, "peak MB": peak}


def _scores(measured, truth):
    """Returns the errors of the reliable entries, in standard errors."""
    found = jax.tree.map(np.asarray, measured)
    return np.abs((found.value - np.array(truth)) / found.stderr)[found.reliable]


def _entropy(log_z, beta):
    return log_z(beta) - (log_z(beta * (1 + 1e-5)) - log_z(beta * (1 - 1e-5))) / 2e-5


def coverage():
    """Ten hard models of each family, with so few sweeps that many runs are near their limit."""
    for family in ising_models.FAMILIES:
        of_log_z, of_entropy = [], []
        count = 0
        for seed in range(100, 110):
            model, betas, exact = family(np.random.default_rng(seed))
            population = ising.anneal(jax.random.key(seed), model, beta=betas, num_sweeps=200_000)
            of_log_z.extend(_scores(population.log_z, [exact(beta) for beta in betas]))
            of_entropy.extend(_scores(population.entropy(), [_entropy(exact, x) for x in betas]))
            count += len(betas)
        row = {"family": family.__name__, "estimates": count, "reliable": len(of_log_z)}
        for name, scores in [("log Z", np.array(of_log_z)), ("entropy", np.array(of_entropy))]:
            row[f"{name}: RMS in stderrs"] = float(np.sqrt(np.mean(scores**2)))
            row[f"{name}: beyond 3"] = (scores > 3).sum()
            row[f"{name}: worst"] = float(scores.max())
        yield row


def _fit_row(truth, data, **options):
    results = []
    seconds = harness.seconds(_keeping(results, partial(ising.fit, data, **options)))
    (result,) = results
    found, wanted = result.model.couplings, truth.couplings
    return {
        "spins": truth.num_spins,
        "rows": len(data),
        "method": result.method,
        "converged": result.converged,
        "seconds": seconds,
        "relative error": np.linalg.norm(found - wanted) / np.linalg.norm(wanted),
        "RMS error": np.sqrt(np.mean((found - wanted) ** 2)),
        "slope": found @ wanted / (wanted @ wanted),
    }


def fits():
    """Couplings from rows. For 60 spins: a relative error of 0.13, within 10 s."""
    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    dense = normal(rng, all_pairs(60), 60**-0.5)
    yield _fit_row(dense, ising.anneal(key, dense, 20_000).states)
    small = normal(rng, all_pairs(24), 24**-0.5)
    yield _fit_row(small, ising.sample(key, small, 20_000))
    edges = square_edges(7)
    lattice = ising.Ising(rng.choice([-0.9, 0.9], len(edges)), 0.1, edges=edges)
    data = ising.sample(key, lattice, 10_000)
    for method in ("exact", "pseudolikelihood"):
        yield _fit_row(lattice, data, edges=edges, method=method)


if __name__ == "__main__":
    harness.main(__doc__, sweeps, few_reads, cuts, log_z, growth, coverage, fits)
