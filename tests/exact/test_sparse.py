"""Sparse RBMs, summed along their connections."""

from functools import partial

import jax
import numpy as np
import pytest

import jrbm
from benchmarks import solvable
from tests import oracle
from tests.joint import Truth, punch
from tests.oracle import assert_close, assert_fields_close

KEY = jax.random.key(0)
# It forbids listing either layer of a `chain`.
NARROW = {"max_units": 5}
LAYERS = pytest.mark.parametrize("kinds", ["b" * 8, [3, "b", 5, 1, 4, "b", 2, 3]], ids=str)


def chain(kinds, scale=1.0, **options):
    """A model whose weights outside its band of connections are not 0, and the truth for it."""
    truth = Truth(kinds, len(kinds), scale, **options)
    gaps = np.repeat(np.arange(len(kinds)), truth.widths)[:, None] - np.arange(len(kinds))
    mask = (gaps >= 0) & (gaps <= 1) & (np.random.default_rng(0).random(gaps.shape) < 0.9)
    params = truth.params.replace(connections=mask)
    truth.w = truth.w * mask
    return params, truth


def connected(params):
    return params.replace(connections=params.weights != 0)


@LAYERS
@pytest.mark.slow
def test_value_gradient_and_moments_under_jit_and_vmap(kinds):
    cases = [chain(kinds, scale) for scale in (0.01, 1, 30)]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *(params for params, _ in cases))
    log_z = partial(jrbm.log_partition, **NARROW)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(log_z)))(batch)
    for index, (params, truth) in enumerate(cases):
        gradient = jax.tree.map(lambda leaf, index=index: np.asarray(leaf)[index], gradients)
        products, visible, hidden = truth.moments()
        expected = [products * params.connections, visible, hidden]
        assert_close(values[index], truth.log_z(), 2e-6, 2e-6)
        assert_close(log_z(params), truth.log_z(), 2e-6, 2e-6)
        assert_fields_close(gradient, expected)
        assert not gradient.weights[~params.connections].any()
        means = jrbm.moments(params, **NARROW)
        assert_fields_close(jrbm.RBM(means.visible_hidden, means.visible, means.hidden), expected)


@pytest.mark.slow
def test_float64_extreme_biases_and_second_derivatives(x64):
    sparse, truth = chain([3, "b"] * 4, dtype=np.float64)
    truth.b[[0, 3]] = -np.inf
    truth.c[:2] = (-np.inf, 50)
    params = truth.params.replace(connections=sparse.connections)
    assert_close(jrbm.log_partition(params, **NARROW), truth.log_z(), 1e-11)

    def log_z(bias):
        return jrbm.log_partition(params.replace(hidden_bias=bias), **NARROW)

    p = np.exp(truth.table(truth.unknown)[0] - truth.log_z())
    expected = np.cov(oracle.states(8).T, aweights=p, ddof=0)
    assert_close(jax.jit(jax.hessian(log_z))(params.hidden_bias), expected, 1e-10)


@LAYERS
@pytest.mark.slow
def test_holes_few_or_many_and_their_gradient(kinds):
    params, truth = chain(kinds)
    rows = punch(truth.draw(5), np.array([[0], [0.2], [0.8], [0.9], [1]]))
    known = ~np.isnan(rows)
    assert_close(jrbm.log_marginal(params, rows, observed=known, **NARROW), truth.log_p(rows))
    assert_close(jrbm.impute(params, rows, known, **NARROW), truth.impute(rows))

    def total(params, known):
        return jrbm.log_marginal(params, rows, observed=known, **NARROW).sum()

    slopes = truth.slopes(lambda: truth.log_p(rows).sum())
    slopes[0] *= params.connections
    assert_fields_close(jax.jit(jax.grad(total))(params, known), slopes, 1e-4)


def states_and_covariance(params, **options):
    best = jrbm.most_probable(params, k=7, **options)
    return best.log_p, best.visible, best.hidden, jrbm.covariance(params, **options)


@LAYERS
def test_covariance_and_best_states_match_enumeration(kinds):
    params, _ = chain(kinds)
    params = params.replace(visible_bias=np.append(np.float32(-np.inf), params.visible_bias[1:]))
    dense = params.replace(weights=params.weights * params.connections, connections=None)
    rows = punch(np.asarray(jrbm.sample(KEY, dense, 2)), 0.8)
    for evidence in ({}, {"v": rows, "observed": ~np.isnan(rows)}):
        found = states_and_covariance(params, **evidence, **NARROW)
        for ours, expected in zip(found, states_and_covariance(dense, **evidence), strict=True):
            assert_close(ours, expected)


@pytest.mark.slow
def test_states_and_draws_under_jit_with_a_traced_mask():
    params, truth = chain([3, "b", 5, 1, 4, "b", 2, 3])
    rows = np.float32(truth.draw(2))
    known = np.arange(8)[None] == np.array([[1], [4]])

    def ask(params, known):
        options = {"v": rows, "observed": known, **NARROW}
        return *states_and_covariance(params, **options), jrbm.sample(KEY, params, 32, **options)

    for ours, expected in zip(jax.jit(ask)(params, known), ask(params, known), strict=True):
        assert_close(ours, expected)


def shuffled(params):
    rng = np.random.default_rng(0)
    rows, columns = map(rng.permutation, params.weights.shape)
    weights, visible_bias, hidden_bias = oracle.arrays(params)
    return solvable.make(weights[rows][:, columns], visible_bias[rows], hidden_bias[columns])


def tree():
    """Each unit has three children, so no sweep is narrow. log Z is summed from the leaves up."""
    rng = np.random.default_rng(0)
    depths = np.repeat(np.arange(6), 3 ** np.arange(6))
    count = len(depths)
    links = np.zeros((count, count))
    biases = np.float64(np.float32(rng.normal(size=count)))
    logs = np.outer(biases, [0, 1])
    for child in range(count - 1, 0, -1):
        parent = (child - 1) // 3
        weight = np.float32(rng.normal())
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
@pytest.mark.slow
def test_large_models_in_any_numbering(make, width):
    params, log_z = make()
    params = connected(shuffled(params))
    value, gradient = jax.value_and_grad(partial(jrbm.log_partition, max_units=width))(params)
    assert_close(value, log_z, 1e-5, 2e-6)
    # A parameter's slope must agree with the change from forbidding its unit.
    off = params.replace(hidden_bias=np.append(np.float32(-np.inf), params.hidden_bias[1:]))
    change = jrbm.log_partition(off, max_units=width) - value
    assert_close(gradient.hidden_bias[0], -np.expm1(change), 2e-4)


def test_the_published_grid(reference):
    params = connected(jrbm.load(reference / "uai_grids_17.safetensors"))
    assert_close(jrbm.log_partition(params, max_units=20), 2998.72, 0.02)


def test_a_small_or_gaussian_model_is_only_masked():
    for kinds in ("bbb", ["g", 3, "b"]):
        params, truth = chain(kinds)
        assert_close(jrbm.log_partition(params, **NARROW), truth.log_z())


@pytest.mark.slow
def test_exact_training_past_enumeration():
    params = connected(solvable.ring(40, 2, 1.5)[0])
    data = jrbm.sample(KEY, params, 2000)
    start = jrbm.init(KEY, 40, 40, data=data, scale=0.5, connections=params.connections)
    result = jrbm.fit(KEY, start, data, num_steps=600, method="exact", validation=data[:500])
    learnt = jrbm.log_marginal(result.params, data[:500]).mean()
    assert learnt > jrbm.log_marginal(params, data[:500]).mean() - 0.1
    assert_close(result.history.validation[-1], learnt, 1e-4)
    assert not np.asarray(result.params.weights)[~params.connections].any()


def test_refusals_name_the_width_and_the_remedy(monkeypatch):
    ring, _ = solvable.ring(60, 4)
    dense = oracle.random_model(70, 60)
    with pytest.raises(ValueError, match=r"connections=params\.weights != 0"):
        jrbm.log_partition(ring)
    with pytest.raises(ValueError, match=r"estimate_log_partition\(key, params\)`\.$"):
        jrbm.log_partition(dense)
    with pytest.raises(ValueError, match=r"width of 6, more than max_units=3\. Pass max_units=6"):
        jrbm.moments(connected(ring), max_units=3)
    with pytest.raises(ValueError, match="width of 60, whose tables no memory holds"):
        jrbm.log_partition(connected(dense), max_units=100)
    with pytest.raises(ValueError, match="discrete models alone"):
        jrbm.log_partition(Truth("g" * 60, 60).params.replace(connections=ring.weights != 0))
    with pytest.raises(ValueError, match="traced"):
        jax.jit(lambda mask: jrbm.log_partition(ring.replace(connections=mask)))(ring.weights != 0)
    monkeypatch.setattr(jrbm.runtime.machine, "memory_size", lambda: 1000)
    with pytest.raises(ValueError, match=r"width of 16.* GB"):
        jrbm.log_partition(connected(solvable.ring(60, 9)[0]))
