"""Observables, entropies, likeliest states, completions and conditionals, against joint tables."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jrbm
from tests import oracle
from tests.joint import MIXED, Truth, punch
from tests.model.test_any_layer import assert_drawn_from
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
DISCRETE = [3, "b", "b", 2]


def awkward(kinds, num_hidden, seed=0):
    """A unit that is saturated and one that is never on, in each layer."""
    truth = Truth(kinds, num_hidden, 0.7, seed)
    truth.b[1], truth.b[-3], truth.c[0], truth.c[1] = -np.inf, 6, 7 - 14 * seed, -np.inf
    return truth


def joint(truth, known=None):
    """Each joint state, with Gaussian columns at their means, and its log weight."""
    known, found = truth.unknown if known is None else known, []
    means, starts = truth.table(truth.unknown)[1], np.cumsum([0, *truth.widths])
    for row in truth.all_rows():
        if ((row == known) | np.isnan(row + known)).all():
            for number, h in enumerate(oracle.states(len(truth.c))):
                v = np.where(np.isnan(row), means[number, starts[:-1]], row)
                v = np.where(np.isnan(known), v, known)
                found.append((v, h, truth.table(v)[0][number]))
    return map(np.array, zip(*found, strict=True))


def layer_log_p(truth, layer):
    if layer == "visible":
        return truth.log_p(truth.all_rows())
    if layer == "hidden":
        return truth.table(truth.unknown)[0] - truth.log_z()
    return np.ravel([truth.table(row)[0] for row in truth.all_rows()]) - truth.log_z()


def mean_where_possible(log_p, values):
    return np.exp(log_p[log_p > -np.inf]) @ values[log_p > -np.inf]


@pytest.mark.parametrize("layer", ["visible", "hidden"])
def test_the_mean_of_a_pytree(layer):
    truth = awkward(DISCRETE, 4)
    states = truth.all_rows() if layer == "visible" else oracle.states(4)

    def observe(xp, s):
        return {"pairs": xp.outer(s, s), "same": s[0] == s[2], "wave": xp.exp(1j * s.sum())}

    found = jrbm.expectation(partial(observe, jnp), truth.params, layer=layer)
    for name, mean in found.items():
        values = np.array([observe(np, state)[name] for state in states])
        assert_close(mean, np.tensordot(np.exp(layer_log_p(truth, layer)), values, 1))


def test_a_function_may_be_infinite_where_nothing_occurs_and_read_a_changing_global():
    params, scale = jrbm.RBM([[0.0]], [-np.inf], [0]), [1.0]

    def observe(v):
        return scale[0] / (1 - v[0])

    assert_close(jrbm.expectation(observe, params), 1)
    scale[0] = 3.0
    assert_close(jrbm.expectation(observe, params), 3)


@pytest.mark.parametrize("kinds", [["b", 3, "g"] * 40, MIXED], ids=["tuned", "direct"])
def test_derivatives_in_the_model_and_in_the_closure(kinds, monkeypatch):
    monkeypatch.setenv("JRBM_TILES", "state_bits=10")
    truth = Truth(kinds, 11 if len(kinds) > 6 else 3, 0.1)
    h, w = oracle.states(len(truth.c)), np.linspace(-1, 1, len(truth.c))

    def mean(params, w):
        return jrbm.expectation(lambda h: jnp.sin(h @ w), params, layer="hidden")

    logs, features = truth.table(truth.unknown)
    p, values = softmax(logs), np.sin(h @ w)
    excess = p * (values - p @ values)
    value, (slopes, own) = jax.jit(jax.value_and_grad(mean, (0, 1)))(truth.params, w)
    assert_close(value, p @ values)
    assert_close(own, p * np.cos(h @ w) @ h)
    assert_close(slopes.hidden_bias, excess @ h)
    assert_close(slopes.weights[1], excess * features[:, 1] @ h)
    if len(kinds) == 6:
        assert_close(jax.jit(jax.jacfwd(mean))(truth.params, w).weights, slopes.weights)
        curvature = jax.jit(jax.jacrev(jax.grad(mean, 1), 1))(truth.params, w)
        assert_close(curvature, -(h.T * p * values) @ h)


def test_memory_follows_neither_the_states_nor_the_function():
    def slope(params):
        return jrbm.expectation(
            lambda h: jnp.outer(h, jnp.tile(h, 40)), params, layer="hidden"
        ).sum()

    compiled = jax.jit(jax.grad(slope)).lower(oracle.random_model(40, 32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (
        1e8 if jax.default_backend() == "cpu" else 2e9
    )


@pytest.mark.parametrize("layer", ["joint", "visible", "hidden"])
def test_entropy_and_divergence(layer):
    p, q = awkward(DISCRETE, 5), awkward(DISCRETE, 5, seed=1)
    q.b[-3] = -2
    own, other = layer_log_p(p, layer), layer_log_p(q, layer)
    with np.errstate(invalid="ignore"):
        expected = -mean_where_possible(own, own), mean_where_possible(own, own - other)

    @jax.jit
    def both(p, q):
        return jrbm.entropy(p, layer=layer), jrbm.kl_divergence(p, q, layer=layer)

    assert_close(both(p.params, q.params), expected)
    q.b[0] = q.c[2] = -np.inf
    assert both(p.params, q.params)[1] == np.inf


@pytest.mark.parametrize("layer", ["joint", "hidden"])
def test_entropy_and_divergence_on_the_tuned_kernels(layer):
    kinds = ["b", "g"] * 40 if layer == "joint" else "g" * 80
    p, q = Truth(kinds, 12, 0.1), Truth(kinds, 12, 0.1, seed=1)
    own, other = layer_log_p(p, "hidden"), layer_log_p(q, "hidden")
    entropy, divergence = -own, own - other
    # Given h, the columns are independent.
    for column, kind in enumerate(kinds if layer == "joint" else []):
        a, b = (t.summed_term(column, t.inputs(oracle.states(12))[column])[1][:, 0] for t in (p, q))
        if kind == "g":
            s, t = p.log_scale[column], q.log_scale[column]
            entropy = entropy + s + np.log(2 * np.pi * np.e) / 2
            divergence = (
                divergence + t - s + (np.exp(2 * s) + (a - b) ** 2) / np.exp(2 * t) / 2 - 0.5
            )
        else:
            entropy = entropy - a * np.log(a) - (1 - a) * np.log1p(-a)
            divergence = divergence + a * np.log(a / b) + (1 - a) * np.log((1 - a) / (1 - b))
    assert_close(jrbm.entropy(p.params, layer=layer), np.exp(own) @ entropy, rtol=3e-6)
    found = jrbm.kl_divergence(p.params, q.params, layer=layer)
    assert_close(found, np.exp(own) @ divergence, atol=2e-5, rtol=3e-6)


@pytest.mark.parametrize("layer", ["joint", "visible"])
def test_the_gradient_of_a_divergence(layer):
    p, q = Truth(["b", 3], 2), Truth(["b", 3], 2, seed=1)

    def expected():
        return np.exp(layer_log_p(p, layer)) @ (layer_log_p(p, layer) - layer_log_p(q, layer))

    slopes = jax.jit(jax.grad(partial(jrbm.kl_divergence, layer=layer), (0, 1)))(p.params, q.params)
    for found, truth in zip(slopes, (p, q), strict=True):
        oracle.assert_fields_close(found, truth.slopes(expected))


@pytest.mark.parametrize(("kinds", "num_hidden"), [(MIXED, 3), ("ggg", 3), (DISCRETE, 6)])
def test_covariance(kinds, num_hidden):
    truth = Truth(kinds, num_hidden, 0.7)
    truth.b[-3] = 4
    second, starts = 0, np.cumsum([0, *truth.widths])
    for row in truth.all_rows():
        logs, means = truth.table(row)
        second = second + (means.T * np.exp(logs - truth.log_z())) @ means
    second[starts[truth.real], starts[truth.real]] += np.exp(2 * truth.log_scale[truth.real])
    mean = truth.moments()[1]
    assert_close(jax.jit(jrbm.covariance)(truth.params), second - np.outer(mean, mean), atol=2e-5)


def assert_ranked(truth, best, known):
    v, h, logs = joint(truth, known)
    expected = np.sort(logs)[::-1] - logsumexp(truth.table(known)[0])
    count = min(np.isfinite(expected).sum(), len(best.log_p))
    assert_close(best.log_p[:count], expected[:count], atol=2e-5)
    found = np.hstack([best.visible, best.hidden])
    places = abs(found[:count, None] - np.hstack([v, h])).max(2).argmin(1)
    assert len(set(places)) == count
    assert_close(found[:count], np.hstack([v, h])[places])
    assert_close(logs[places] - logs[places[0]], expected[:count] - expected[0], atol=2e-5)
    assert np.isneginf(best.log_p[count:]).all()
    assert np.isnan(found[count:]).all()


@pytest.mark.parametrize(
    ("truth", "k"),
    [(awkward(MIXED, 3), 7), (awkward(DISCRETE, 5), 300), (Truth("bbb", 2, scale=0), 33)],
    ids=["mixed", "listed categories", "ties"],
)
def test_the_likeliest_states(truth, k):
    assert_ranked(truth, jax.jit(partial(jrbm.most_probable, k=k))(truth.params), truth.unknown)


def test_the_likeliest_completions_and_their_gradient():
    truth = Truth(MIXED, 3, 0.7)
    rows = punch(truth.draw(4), 0.5)
    rows[0], rows[1] = np.nan, truth.draw(1)
    best = jrbm.most_probable(truth.params, k=10, v=rows, observed=~np.isnan(rows))
    for index, row in enumerate(rows):
        assert_ranked(truth, jax.tree.map(lambda field, i=index: field[i], best), row)
    slopes = jax.jit(jax.grad(lambda params: jrbm.most_probable(params).log_p[0]))(truth.params)
    for found, expected in zip(
        jax.tree.leaves(slopes),
        truth.slopes(lambda: max([*joint(truth)][2]) - truth.log_z()),
        strict=True,
    ):
        assert_close(found, expected, atol=1e-4)


def test_the_likeliest_state_of_a_competition_model(reference):
    params = jrbm.load(reference / "uai_dbn_12.safetensors")
    mesh = (
        jax.make_mesh((2,), ("tiles",), devices=jax.devices("cpu"))
        if jax.default_backend() == "cpu"
        else None
    )
    best = jrbm.most_probable(params, k=3, mesh=mesh)
    assert_close(-jrbm.energy(params, best.visible, best.hidden)[0], 128.0701, atol=2e-4)
    assert_close(best.log_p[0], 128.0701 - 129.7399, atol=3e-4)


def test_completions():
    truth = Truth(MIXED, 3, 0.7)
    rows = np.array([truth.unknown, truth.draw(1)[0], [1.25, np.nan, 1, np.nan, np.nan, 0]])
    v = np.asarray(jrbm.sample(KEY, truth.params, 60_000, v=rows, observed=~np.isnan(rows)))
    assert v.shape == (60_000, 3, 6)
    assert ((v == rows) | np.isnan(rows)).all()
    assert_drawn_from(truth, v[:, 0])
    means = [(v[:, 2, 1] == 2).mean(), v[:, 2, 3].mean(), v[:, 2, 4].mean()]
    assert_close(means, truth.impute(rows[2:])[0, [3, 5, 7]], atol=0.02)
    assert abs(np.corrcoef(v[:, 0, 3], v[:, 2, 3])[0, 1]) < 0.02


def test_conditionals():
    truth = awkward(MIXED, 4)
    rows = truth.draw(3)
    owner = np.repeat(np.arange(6), truth.widths)
    each = np.array([truth.impute(np.where(hole, np.nan, rows)) for hole in np.eye(6)])
    assert_close(jrbm.conditionals(truth.params, rows), each[owner, :, np.arange(9)].T, rtol=1e-5)


@pytest.mark.parametrize("ask", [jrbm.impute, partial(jrbm.sample, KEY, num_samples=2)])
def test_evidence_of_probability_zero(ask):
    params = dataclasses.replace(oracle.M, visible_bias=np.float32([-np.inf, -1]))
    call = partial(ask, v=[1, 0], observed=[True, False])
    with pytest.raises(ValueError, match="probability 0"):
        call(params)
    assert np.isnan(jax.jit(call)(params)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jrbm.expectation(jnp.sum, oracle.random_model(40, 2)),
            "visible layer.*max_units=40",
        ),
        (lambda: jrbm.entropy(oracle.random_model(2, 60), layer="hidden"), "No max_units"),
        (lambda: jrbm.entropy(Truth("gb", 2).params, layer="visible"), "continuous.*hidden"),
        (lambda: jrbm.entropy(oracle.M, layer="both"), "Choose one of"),
        (lambda: jrbm.expectation(lambda v: None, oracle.M), "must return an array"),
        (lambda: jrbm.expectation(lambda v: "text", oracle.M), "must return an array"),
        (lambda: jrbm.expectation(oracle.M, jnp.sum), "comes first"),
        (lambda: jrbm.kl_divergence(oracle.M, oracle.random_model(2, 3)), "same columns"),
        (lambda: jrbm.kl_divergence(oracle.M, Truth("gg", 2).params), "same columns"),
        (lambda: jrbm.most_probable(oracle.M, k=0), "k must"),
        (lambda: jrbm.sample(KEY, oracle.M, 1, v=[0, 1]), "observed="),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
