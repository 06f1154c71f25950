import dataclasses
from functools import partial

import jax
import numpy as np
import pytest

import jrbm
from benchmarks import solvable
from tests import oracle
from tests.layers.oracle import Truth, punch
from tests.oracle import assert_close, assert_fields_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)


def chain(kinds, scale=1.0, **options):
    """A model whose weights outside a band are not 0, and the truth for the band alone.

    The options' `max_units` forbids listing either layer.
    """
    truth = Truth(kinds, len(kinds), scale, **options)
    gaps = np.repeat(np.arange(len(kinds)), truth.widths)[:, None] - np.arange(len(kinds))
    mask = (gaps >= 0) & (gaps <= 1) & (np.random.default_rng(0).random(gaps.shape) < 0.9)
    params, truth.w = truth.params, truth.w * mask
    return params, truth, {"connections": mask, "max_units": 5}


LAYERS = pytest.mark.parametrize("kinds", ["b" * 8, [3, "b", 5, 1, 4, "b", 2, 3]], ids=str)


@LAYERS
def test_value_gradient_and_moments_under_jit_and_vmap(kinds):
    cases = [chain(kinds, scale) for scale in (0.01, 1, 30)]
    options, mask = cases[0][2], cases[0][2]["connections"]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *(case[0] for case in cases))
    found = jax.jit(jax.vmap(jax.value_and_grad(partial(jrbm.log_partition, **options))))(batch)
    for index, (params, truth, _) in enumerate(cases):
        value, gradient = jax.tree.map(lambda leaf, index=index: leaf[index], found)
        both, *means = truth.moments()
        assert_close(value, truth.log_z(), 2e-6, 2e-6)
        assert_close(jrbm.log_partition(params, **options), truth.log_z(), 2e-6, 2e-6)
        assert_fields_close(gradient, [both * mask, *means])
        assert not np.asarray(gradient.weights)[~mask].any()
        own = jrbm.moments(params, **options)
        assert_fields_close(
            jrbm.RBM(own.visible_hidden, own.visible, own.hidden), [both * mask, *means]
        )


def test_float64_extreme_biases_and_second_derivatives(x64):
    _, truth, options = chain([3, "b"] * 4, dtype=np.float64)
    truth.b[[0, 3]], truth.c[:2] = -np.inf, (-np.inf, 50)
    params = truth.params
    assert_close(jrbm.log_partition(params, **options), truth.log_z(), 1e-11)

    def log_z(bias):
        return jrbm.log_partition(dataclasses.replace(params, hidden_bias=bias), **options)

    h, p = oracle.states(8), np.exp(truth.table(truth.unknown)[0] - truth.log_z())
    assert_close(jax.hessian(log_z)(params.hidden_bias), np.cov(h.T, aweights=p, ddof=0), 1e-10)


@LAYERS
def test_holes_few_or_many_and_their_gradient(kinds):
    params, truth, options = chain(kinds)
    rows = punch(truth.draw(5), np.array([[0], [0.2], [0.8], [0.9], [1]]))
    known = ~np.isnan(rows)
    assert_close(jrbm.log_marginal(params, rows, observed=known, **options), truth.log_p(rows))
    assert_close(jrbm.impute(params, rows, known, **options), truth.impute(rows))

    def total(params, known):
        return jrbm.log_marginal(params, rows, observed=known, **options).sum()

    slopes = truth.slopes(lambda: truth.log_p(rows).sum())
    slopes[0] *= options["connections"]
    assert_fields_close(jax.jit(jax.grad(total))(params, known), slopes, 1e-4)


def shuffled(params):
    rng = np.random.default_rng(0)
    rows, columns = map(rng.permutation, params.weights.shape)
    w, b, c = oracle.arrays(params)
    return solvable.make(w[rows][:, columns], b[rows], c[columns])


def tree():
    """Each unit has three children, so no sweep is narrow. log Z is summed from the leaves up."""
    rng, count = np.random.default_rng(0), 364
    depths = np.repeat(np.arange(6), 3 ** np.arange(6))
    links, biases = np.zeros((count, count)), np.float64(np.float32(rng.normal(size=count)))
    logs = np.outer(biases, [0, 1])
    for child in range(count - 1, 0, -1):
        parent, weight = (child - 1) // 3, np.float32(rng.normal())
        links[child, parent] = links[parent, child] = weight
        logs[parent] += np.logaddexp(logs[child, 0], logs[child, 1] + np.array([0, weight]))
    even = depths % 2 == 0
    return solvable.make(links[even][:, ~even], biases[even], biases[~even]), np.logaddexp(*logs[0])


def blocks():
    parts = [oracle.random_model(3, 2, seed=seed) for seed in range(30)]
    parts.append(solvable.make([[0]], [1], [-2]))
    return solvable.join(parts), sum(map(oracle.log_z, parts))


@pytest.mark.parametrize(
    ("make", "width"),
    [
        (tree, 1),
        (blocks, 2),
        (partial(solvable.ring, 300, 5), 9),
        (partial(solvable.ising_torus, 8, 0.44), 17),
    ],
    ids=["tree", "blocks", "ring", "torus"],
)
def test_large_models_in_any_numbering(make, width):
    params, log_z = make()
    params = shuffled(params)
    options = {"connections": params.weights != 0, "max_units": width}
    value, gradient = jax.value_and_grad(partial(jrbm.log_partition, **options))(params)
    assert_close(value, log_z, 1e-5, 2e-6)
    # A parameter's slope must agree with the change from forbidding its unit.
    off = dataclasses.replace(params, hidden_bias=np.append(-np.inf, params.hidden_bias[1:]))
    assert_close(
        gradient.hidden_bias[0], -np.expm1(jrbm.log_partition(off, **options) - value), 2e-4
    )


@pytest.mark.runs_long
def test_the_published_grid(reference):
    params = jrbm.load(reference / "uai_grids_17.safetensors")
    found = jrbm.log_partition(params, connections=params.weights != 0, max_units=20)
    assert_close(found, 2998.72, 0.02)


def test_a_small_or_gaussian_model_is_only_masked():
    for kinds in ("bbb", ["g", 3, "b"]):
        params, truth, options = chain(kinds)
        assert_close(jrbm.log_partition(params, **options), truth.log_z())


def test_exact_training_past_enumeration():
    params = solvable.ring(40, 2, 1.5)[0]
    mask = params.weights != 0
    data = jrbm.gibbs(KEY, params, np.zeros((2000, 40)), num_steps=100)
    options = {"method": "exact", "connections": mask, "validation": data[:500]}
    result = jrbm.fit(
        KEY, jrbm.init(KEY, 40, 40, data=data, scale=0.5), data, num_steps=600, **options
    )
    true, learnt = (
        jrbm.log_marginal(x, data[:500], connections=mask) for x in (params, result.params)
    )
    assert learnt.mean() > true.mean() - 0.1
    assert_close(result.history.validation[-1], learnt.mean(), 1e-4)
    assert not np.asarray(result.params.weights)[~mask].any()


def test_refusals_name_the_width_and_the_remedy(monkeypatch):
    ring, dense = solvable.ring(60, 4)[0], oracle.random_model(70, 60)
    with pytest.raises(ValueError, match=r"connections=params\.weights != 0"):
        jrbm.log_partition(ring)
    with pytest.raises(ValueError, match=r"estimate_log_partition\.$"):
        jrbm.log_partition(dense)
    with pytest.raises(ValueError, match=r"width of 6, more than max_units=3\. Pass max_units=6"):
        jrbm.moments(ring, connections=ring.weights != 0, max_units=3)
    with pytest.raises(ValueError, match="width of 60, whose tables no memory holds"):
        jrbm.log_partition(dense, connections=dense.weights != 0, max_units=100)
    with pytest.raises(ValueError, match="only discrete"):
        jrbm.log_partition(Truth("g" * 60, 60).params, connections=ring.weights != 0)
    with pytest.raises(ValueError, match="traced"):
        jax.jit(lambda mask: jrbm.log_partition(ring, connections=mask))(ring.weights != 0)
    monkeypatch.setattr(jrbm.runtime.machine, "memory_size", lambda: 1000)
    ring = solvable.ring(60, 9)[0]
    with pytest.raises(ValueError, match=r"width of 16.* GB"):
        jrbm.log_partition(ring, connections=ring.weights != 0)
