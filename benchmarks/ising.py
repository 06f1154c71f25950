"""Ising models, sparse and dense, beside any exact solvers that are installed."""

import functools
import importlib.util
import itertools
from functools import partial

import jax
import numpy as np
from scipy.spatial import Delaunay

import jrbm
from benchmarks import harness
from benchmarks.harness import interleave
from benchmarks.solvable import lattice, sherrington_kirkpatrick
from jrbm import ising
from jrbm.exact.elimination.ordering import best_order
from jrbm.ising import solvers

KEY = jax.random.key(0)


def chain_edges(count):
    return np.column_stack([np.arange(count - 1), np.arange(1, count)])


def square_edges(side):
    return np.argwhere(np.triu(lattice(side)))


def cubic_edges(count):
    """A random graph with three edges at each spin, by pairing stubs until none repeats."""
    rng = np.random.default_rng(0)
    while True:
        edges = np.sort(rng.permutation(np.arange(count).repeat(3)).reshape(-1, 2))
        if len(np.unique(edges, axis=0)) == len(edges) and (edges[:, 0] != edges[:, 1]).all():
            return edges


def planar_edges(count):
    """The neighbours among random regions of a plane. It stands in for an image's segments."""
    triangles = Delaunay(np.random.default_rng(0).random((count, 2))).simplices
    sides = triangles[:, [[0, 1], [1, 2], [0, 2]]].reshape(-1, 2)
    return np.unique(np.sort(sides), axis=0)


def tree_with_clique_edges(tree_size, clique_size):
    """A binary tree whose last leaf belongs to a clique."""
    tree = [((child - 1) // 2, child) for child in range(1, tree_size)]
    clique = itertools.combinations(range(tree_size - 1, tree_size - 1 + clique_size), 2)
    return np.array([*tree, *clique])


GRAPHS = {
    "chain of 5,000": partial(chain_edges, 5000),
    "16×16": partial(square_edges, 16),
    "20×20": partial(square_edges, 20),
    "cubic, 100": partial(cubic_edges, 100),
    "planar, 229": partial(planar_edges, 229),
    "tree of 1,023, clique of 18": partial(tree_with_clique_edges, 1023, 18),
}


def glass(edges):
    """Returns a model on those edges, with normal couplings and fields."""
    rng = np.random.default_rng(0)
    return ising.Ising(rng.normal(size=len(edges)), rng.normal(size=edges.max() + 1), edges=edges)


def as_first_call(question, model):
    """Asks with no order remembered, so that finding one is part of the time."""
    solvers._make_plan.cache_clear()
    return question(model)


def ground_energy(model):
    return ising.lowest(model).energies[0]


class TreeDecomposition:
    """dwave-samplers' answers for one model. It is given jrbm's order, at no cost to its time."""

    def __init__(self, model):
        import dimod
        from dwave import samplers

        quadratic = (*model.edges.T, -model.couplings)
        bqm = dimod.BQM.from_numpy_vectors(-model.fields, quadratic, 0, "SPIN")
        self.order = best_order(model.num_spins, model.edges.tolist())
        options = {"num_reads": 1, "elimination_order": self.order.variables}
        self._sum = partial(samplers.TreeDecompositionSampler().sample, bqm, beta=1, **options)
        self._minimise = partial(samplers.TreeDecompositionSolver().sample, bqm, **options)

    def log_z(self):
        return self._sum(marginals=False).info["log_partition_function"]

    def means(self):
        shares = self._sum(marginals=True).info["variable_marginals"]
        return np.array([2 * shares[spin] - 1 for spin in sorted(shares)])

    def ground_energy(self):
        return self._minimise().first.energy


def _against_dwave(question, peer_question, target):
    if importlib.util.find_spec("dwave") is None:
        yield {"ratio": "dwave-samplers is not installed"}
        return
    for name, make_edges in GRAPHS.items():
        model = glass(make_edges())
        peer = TreeDecomposition(model)
        calls = (partial(as_first_call, question, model), partial(peer_question, peer))
        ours, theirs = interleave(*calls, rounds=1, check=True, repeats=(3, 1))
        row = {"graph": name, "width": peer.order.width, "seconds": ours.seconds}
        yield row | {"dwave": theirs.seconds, "ratio": theirs.over(ours), "target": target}


def sparse_log_z():
    """log Z without jit, ordering included, against dwave-samplers' tree decomposition."""
    return _against_dwave(ising.log_partition, TreeDecomposition.log_z, 1.5)


def sparse_means():
    """All means, likewise."""
    return _against_dwave(ising.means, TreeDecomposition.means, 1)


def sparse_ground_state():
    """A ground state, likewise."""
    return _against_dwave(ground_energy, TreeDecomposition.ground_energy, 1)


def long_chain():
    """log Z and means of a chain: time in step with its length, and a peak under 500 MB."""
    for count in (5000, 50_000):
        model = glass(chain_edges(count))
        row = {"spins": count}
        for question in (ising.log_partition, ising.means):
            row[question.__name__] = harness.seconds(partial(as_first_call, question, model))
        yield row | {"peak MB": harness.peak_megabytes()}


def published_grid():
    """Returns uai_grids_17, which is stored as an RBM, as an Ising model on both its layers."""
    couplings, visible, hidden, _ = jrbm.to_spins(jrbm.load(harness.reference(_GRID)))
    rows, columns = np.nonzero(couplings)
    edges = np.column_stack([rows, len(visible) + columns])
    return ising.Ising(
        np.asarray(couplings)[rows, columns], np.append(visible, hidden), edges=edges
    )


_GRID = "uai_grids_17.safetensors"


def traced():
    """jit(grad(log_partition)): compiled within 10 s. And a heat capacity without jit."""
    small = glass(square_edges(16))
    for name, model in [("16×16", small), ("uai_grids_17", published_grid())]:
        gradient = jax.jit(jax.grad(ising.log_partition))
        compile_seconds = harness.seconds(lambda: gradient.lower(model).compile())  # noqa: B023
        (timing,) = interleave(partial(gradient, model), rounds=1)
        yield {"work": f"gradient, {name}", "compile s": compile_seconds, "seconds": timing.seconds}
    curvature = jax.grad(jax.grad(lambda beta: ising.log_partition(small, beta=beta)))
    (timing,) = interleave(partial(curvature, 1.0), rounds=3)
    row = {"work": "heat capacity, 16×16", "compile s": timing.compile_seconds}
    yield row | {"seconds": timing.seconds}


@functools.cache
def dense(count):
    return ising.Ising(*sherrington_kirkpatrick(count))


def as_rbm():
    """Dense models, from the couplings to the answer, against the same as an RBM: at least 1."""

    def log_z(couplings, fields):
        return ising.log_partition(ising.Ising(couplings, fields))

    def rbm_log_z(couplings, fields):
        params, offset = jrbm.from_ising(couplings, fields)
        return jrbm.log_partition(params) + offset

    def rbm_ground_state(couplings, fields):
        return 2 * jrbm.most_probable(jrbm.from_ising(couplings, fields)[0]).visible[0] - 1

    tasks = {"log Z": (log_z, rbm_log_z), "ground state": (_ground_state, rbm_ground_state)}
    for (task, functions), count in itertools.product(tasks.items(), (16, 24, 32)):
        calls = [partial(function, *sherrington_kirkpatrick(count)) for function in functions]
        ours, theirs = interleave(*calls, rounds=5, check=True)
        yield {"task": task, "spins": count, "ms": 1e3 * ours.seconds, "ratio": theirs.over(ours)}


def _ground_state(couplings, fields):
    return ising.lowest(ising.Ising(couplings, fields)).states[0]


def _qubolite(couplings, fields):
    import qubolite

    linear = np.diag(2 * (couplings.sum(1) - fields))
    bits = qubolite.solving.brute_force(qubolite.qubo(linear - 4 * np.triu(couplings)))[0]
    return 2 * bits - 1


def dense_peers():
    """Dense models, against dwave-samplers and qubolite."""

    def compare(task, package, target, ours, make_theirs):
        row = {"task": task, "peer": package}
        if importlib.util.find_spec(package) is None:
            return row | {"ratio": "not installed"}
        mine, peer = interleave(ours, make_theirs(), rounds=1, check=True, repeats=(9, 1))
        row |= {"ms": 1e3 * mine.seconds, "first s": mine.first, "peer s": peer.seconds}
        return row | {"ratio": peer.over(mine), "target": target}

    log_z = partial(ising.log_partition, dense(24))
    yield compare("log Z, 24", "dwave", 300, log_z, lambda: TreeDecomposition(dense(24)).log_z)
    inputs = sherrington_kirkpatrick(30)
    state = partial(_ground_state, *inputs)
    yield compare("ground state, 30", "qubolite", 100, state, lambda: partial(_qubolite, *inputs))


def forty():
    """40 spins, against 2^40 multiply-adds in a large product: at most 1.5, under 1,000 MB."""
    elapsed = harness.seconds(partial(ising.log_partition, dense(40), max_units=40))
    peak = harness.peak_megabytes()
    yield {"seconds": elapsed, "ratio": elapsed * harness.product_rate() / 2**40, "peak MB": peak}


def dense_questions():
    """At 32 spins, in calls of log_partition."""
    cases = {
        "ground state": (ising.lowest, 5),
        "lowest ten": (partial(ising.lowest, k=10), 5),
        "covariance": (ising.covariance, 4),
        "entropy": (ising.entropy, 4),
        "1,000 samples": (partial(ising.sample, KEY, num_samples=1000), 4),
        "log Z at β = 10": (partial(ising.log_partition, beta=10), 10),
    }
    calls = [partial(question, dense(32)) for question, _ in cases.values()]
    unit, *timings = interleave(partial(ising.log_partition, dense(32)), *calls, rounds=5)
    for (name, (_, most)), timing in zip(cases.items(), timings, strict=True):
        yield {"query": name, "ms": 1e3 * timing.seconds, "ratio": timing.over(unit), "most": most}


if __name__ == "__main__":
    # The sections that report the process's peak memory come first.
    harness.main(
        __doc__,
        long_chain,
        forty,
        sparse_log_z,
        sparse_means,
        sparse_ground_state,
        traced,
        as_rbm,
        dense_peers,
        dense_questions,
    )
