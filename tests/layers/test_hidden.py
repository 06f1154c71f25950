"""Hidden layers of every kind, and correlated columns, in what `test_every_cell.py` leaves out."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from safetensors import safe_open
from scipy import integrate, stats
from scipy.special import logsumexp, softmax

import jrbm
from jrbm.__main__ import main
from tests import oracle
from tests.joint import MODELS, Joint
from tests.oracle import M, assert_close

KEY = jax.random.key(0)
DOUBLE = jrbm.DoubleRectified(2, log_curvature=np.log([[2, 0.5], [1, 4]]), threshold=[-1, 0.5])
models = pytest.mark.parametrize("kind", [kind for kind in MODELS if kind != "binary"])


@pytest.mark.parametrize(
    ("hidden", "log_z", "log_p"),
    [
        (jrbm.Gaussian(2), 4.43465227, [-4.27840227, -0.15340227, -2.27840227, -3.65340227]),
        (jrbm.Rectified(2), 5.03026266, [-5.17661414, -0.05644267, -5.07406271, -3.14712991]),
        (jrbm.Categorical(1, 2), 2.91867191, [-2.2818009, -0.63063054, -1.81846535, -1.59273249]),
        (DOUBLE, 4.39021003, [-2.27941484, -0.16722153, -3.50839308, -3.8305004]),
    ],
    ids=str,
)
def test_known_values(hidden, log_z, log_p):
    params = M.replace(hidden=hidden)
    assert_close(jrbm.log_partition(params), log_z)
    assert_close(jrbm.log_marginal(params, oracle.states(2)), log_p)


def one_unit(x, hidden):
    """A hidden unit whose input is x, beside a visible one that adds nothing."""
    return jrbm.RBM(jnp.zeros((1, 1)), jnp.zeros(1), jnp.reshape(x, 1), hidden=hidden)


def by_quadrature(x, sides):
    """The normaliser, mean and variance. Each side is a sign, a curvature and a threshold."""
    logs, powers = [], []
    for sign, curvature, threshold in sides:
        pull = sign * x - threshold
        top, width = max(pull / curvature, 0), 1 / max(-pull, curvature**0.5)
        h = np.linspace(max(top - 12 * width, 0), top + 40 * width, 4001)
        own = pull * h - curvature * h**2 / 2 - np.log(2 * np.pi) / 2
        density = np.exp(own - own.max())
        mass = integrate.simpson(density, x=h)
        mean = integrate.simpson(density * h, x=h) / mass
        logs.append(own.max() + np.log(mass))
        powers.append([sign * mean, integrate.simpson(density * (h - mean) ** 2, x=h) / mass])
    shares, (means, variances) = softmax(logs), np.transpose(powers)
    return logsumexp(logs), shares @ means, shares @ (variances + (means - shares @ means) ** 2)


UNITS = {
    "gaussian": (jrbm.Gaussian(1), [(1, 1, 0), (-1, 1, 0)], 0),
    "rectified": (jrbm.Rectified(1), [(1, 1, 0)], np.log(2)),
    "two modes": (
        jrbm.DoubleRectified(1, log_curvature=np.log([[2, 0.5]]), threshold=[-3]),
        [(1, 2, -3), (-1, 0.5, -3)],
        0,
    ),
    "sparse": (jrbm.DoubleRectified(1, threshold=[60]), [(1, 1, 60), (-1, 1, 60)], 0),
}


@pytest.mark.parametrize("name", UNITS)
def test_the_slopes_of_a_normaliser_are_the_mean_and_the_variance(name):
    hidden, sides, constant = UNITS[name]
    inputs = np.float32([-1e4, -50, -8.1, -2.01, -1.99, -1, 0, 0.3, 4, 50, 300])

    def normaliser(x):
        return -jrbm.free_energy(one_unit(x, hidden), [0])

    def each(x):
        mean = jrbm.hidden_mean(one_unit(x, hidden), [0])[0]
        return normaliser(x), jax.grad(normaliser)(x), jax.hessian(normaliser)(x), mean

    logs, means, variances = np.transpose([by_quadrature(x, sides) for x in np.float64(inputs)])
    found = jax.jit(jax.vmap(each))(inputs)
    assert_close(found[0], logs + constant, 2e-6, 2e-6)
    assert_close([found[1], found[3]], [means, means], 1e-8, 2e-5)
    assert_close(found[2], variances, 0, 2e-4)
    assert_close([normaliser(x) for x in inputs], logs + constant, 2e-6, 2e-6)


@pytest.mark.parametrize("x", [-1e4, -50, -8.5, -7.5, -1, 3])
def test_a_rectified_draw_is_truncated_and_not_clipped(x):
    h = np.float64(jrbm.sample_hidden(KEY, one_unit(x, jrbm.Rectified(1)), np.zeros((50_000, 1))))
    assert (np.isfinite(h) & (h > 0)).all()
    tails = stats.norm.logsf(h[:, 0] - x) - stats.norm.logsf(-x)
    assert stats.kstest(np.exp(tails), "uniform").pvalue > 1e-3


@models
def test_energies_and_each_layer_given_the_other(kind):
    truth, count = MODELS[kind](), 40_000
    table, v = truth.given(), truth.draw(3)
    h = np.float32(table.h[np.random.default_rng(0).choice(len(table.h), 3, p=table.p.sum(0))])
    assert_close(jrbm.energy(truth.params, v[:, None], h), -truth.log_weights(v, h), 3e-5)
    weights = softmax(truth.log_weights(table.v, h[:1])[:, 0] + truth.visible.states()[1])
    assert_close(jrbm.visible_mean(truth.params, h[0]), weights @ table.features[0])
    draws = jrbm.sample_visible(KEY, truth.params, np.tile(h[0], (count, 1)))
    assert_close(truth.visible.plain_features(draws).mean(0), weights @ table.features[0], 0.03)
    given = truth.given(v[0])
    draws = truth.hidden.plain_features(jrbm.sample_hidden(KEY, truth.params, [v[0]] * count))
    assert_close(draws.mean(0), given.moments()[1], 0.03)
    assert_close(np.square(draws).mean(0), given.p[0] @ given.features[1] ** 2, 0.02, 0.03)


@models
@pytest.mark.parametrize("has_holes", [False, True])
@pytest.mark.slow
def test_the_gradient_in_every_leaf(kind, has_holes):
    truth = MODELS[kind]()
    rows = truth.draw(2)
    rows[0, :has_holes] = np.nan
    observed = ~np.isnan(rows) if has_holes else None
    found = jax.jit(jax.grad(lambda p: jrbm.log_marginal(p, rows, observed=observed).sum()))
    expected = truth.slopes(lambda: truth.log_p(rows).sum())
    for slopes, wanted in zip(jax.tree.leaves(found(truth.params)), expected, strict=True):
        assert_close(slopes, wanted, 1e-4)


@models
@pytest.mark.slow
def test_gradients_pass_through_questions_with_evidence(kind):
    truth = MODELS[kind]()
    row = truth.draw(1)[0]
    row[1:] = np.nan
    given = {"v": row, "observed": ~np.isnan(row)}

    def asked(params):
        entropy = jrbm.entropy(params, layer="joint", **given)
        return entropy + jrbm.covariance(params, **given)[-1, -1]

    def expected():
        return (table := truth.given(row)).entropy() + table.covariance()[-1, -1]

    found = jax.tree.leaves(jax.jit(jax.grad(asked))(truth.params))
    for slopes, wanted in zip(found, truth.slopes(expected), strict=True):
        assert_close(slopes, wanted, 1e-4)


@models
def test_each_column_given_the_others(kind):
    truth = MODELS[kind]()
    row = truth.draw(1)[0]
    tables = [truth.given(np.where(hole, np.nan, row)) for hole in np.eye(len(row), dtype=bool)]
    means = [tables[column].moments()[0][i] for i, column in enumerate(truth.visible.columns)]
    assert_close(jrbm.conditionals(truth.params, row), means, 2e-5)
    expected = sum(truth.given(row).log_z - table.log_z for table in tables)
    assert_close(jrbm.log_pseudolikelihood(truth.params, row), expected, 3e-5)


@models
def test_divergences(kind):
    p, q = MODELS[kind](), MODELS[kind](seed=1)
    table = p.given()
    ratios = table.log_weights - table.log_z - q.log_weights(table.v, table.h) + q.log_z()
    joint = jrbm.kl_divergence(p.params, q.params, layer="joint")
    assert_close(joint, (table.p * ratios).sum(), 1e-5, 1e-5)
    if "g" not in p.visible.kinds:
        logs = [np.log(x.given().p.sum(1)) for x in (p, q)]
        found = jrbm.kl_divergence(p.params, q.params, layer="visible")
        assert_close(found, np.exp(logs[0]) @ (logs[0] - logs[1]))
        assert_close(jrbm.entropy(p.params, layer="visible"), -np.exp(logs[0]) @ logs[0])


@models
@pytest.mark.slow
def test_chains_and_estimates(kind):
    truth = MODELS[kind]()
    row = truth.draw(1)[0]
    row[1:] = np.nan
    ends = jrbm.gibbs(KEY, truth.params, [row] * 16384, num_steps=40, observed=~np.isnan(row))
    features, table = truth.visible.plain_features(np.float64(ends)), truth.given(row)
    assert (np.asarray(ends)[:, 0] == row[0]).all()
    assert_close(features.mean(0), table.moments()[0], 0.04)
    assert_close(np.cov(features.T), table.covariance(), 0.02, 0.05)
    weights = jrbm.ais(KEY, truth.params, num_chains=2000, betas=np.linspace(0, 1, 50)).log_weights
    assert_close(logsumexp(weights, b=1 / 2000), truth.log_z(), 0.05)
    estimate = jrbm.estimate_log_partition(
        KEY, truth.params, data=truth.draw(50), num_sweeps=20_000
    )
    assert estimate.reliable
    assert abs(estimate.log_z - truth.log_z()) < 4 * estimate.stderr < 0.2


@pytest.mark.parametrize(
    ("kind", "method"),
    [(kind, None) for kind in MODELS if kind != "binary"]
    + [("mixed", method) for method in ("pcd", "cd", "tempered", "exact")],
)
@pytest.mark.slow
def test_training_at_the_defaults_nears_the_truth(kind, method):
    # Seeds at which the columns are far from independent.
    seed = {"correlated": 3, "double": 1}.get(kind, 4)
    truth = (
        Joint("bbbbb", ["d", 2, "r"], 0.9)
        if kind == "mixed"
        else MODELS[kind](scale=0.9, seed=seed)
    )
    data, layers = truth.draw(3000), (truth.params.layer, truth.params.hidden_layer)
    start = jrbm.init(KEY, *layers, data=data)
    options = {"num_chains": 100} if method is None else {"method": method}
    trained = jrbm.fit(KEY, start, data, num_steps=1000, **options).params
    first, last, best = (jrbm.log_marginal(x, data).mean() for x in (start, trained, truth.params))
    assert best - last < 0.25 * (best - first)


@models
def test_files_plots_and_the_command_line(kind, tmp_path, capsys):
    truth, path = MODELS[kind](), tmp_path / "model.safetensors"
    jrbm.save(path, truth.params)
    loaded = jrbm.load(path)
    chex.assert_trees_all_equal(loaded.replace(visible=loaded.layer), truth.params)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["jrbm_format_version"] == "3"
    rows = truth.draw(3)
    rows[0, 0] = np.nan
    np.save(tmp_path / "rows.npy", rows)
    assert main([str(path), str(tmp_path / "rows.npy")]) == 0
    assert f"{truth.log_p(rows).mean():.4f}" in capsys.readouterr().out
    ax = jrbm.plot.filters(truth.params, (1, len(truth.w)), columns=1, ax=Figure().subplots())
    assert_close(ax.images[0].get_array(), truth.w.T)


@pytest.mark.slow
def test_a_checkpoint_holds_a_hidden_layer(tmp_path):
    truth = MODELS["double"]()

    def fit(params=truth.params, **options):
        return jrbm.fit(KEY, params, truth.draw(20), num_steps=150, method="cd", **options)

    assert fit(checkpoint=tmp_path / "run", callback=lambda _: True).step == 100
    with pytest.raises(ValueError, match=r"another .*hidden"):
        fit(truth.params.replace(hidden=jrbm.Rectified(2)), checkpoint=tmp_path / "run")
    chex.assert_trees_all_equal(fit(checkpoint=tmp_path / "run"), fit())


@pytest.mark.parametrize("kind", ["categorical", "correlated", "gaussian"])
def test_layers_change_sides(kind):
    truth = MODELS[kind]()
    turned = jrbm.transpose(truth.params)
    assert_close(jrbm.log_partition(turned), truth.log_z())
    assert_close(jrbm.moments(turned).visible_hidden, truth.given().moments()[2].T)


@models
def test_couplings_are_the_curvature_of_the_normalisers(kind):
    truth = MODELS[kind]()
    rows = truth.draw(3)
    tables = list(map(truth.given, rows))
    features = truth.hidden.features_and_base(tables[0].h)[0]
    spread = np.mean([np.cov(features.T, aweights=x.p[0], ddof=0) for x in tables], 0)
    assert_close(jrbm.couplings(truth.params, rows), truth.w @ spread @ truth.w.T)
    if kind == "gaussian":
        assert_close(jrbm.couplings(truth.params), truth.w @ truth.w.T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrbm.init(KEY, jrbm.Gaussian(2), jrbm.Rectified(2)), "no discrete layer.*Binary"),
        (lambda: jrbm.log_partition(M.replace(visible=jrbm.Rectified(2))), "hidden=.*Gaussian"),
        (lambda: jrbm.transpose(M.replace(hidden=DOUBLE)), "cannot be the visible layer"),
        (lambda: jrbm.log_partition(M.replace(hidden=jrbm.Categorical(2, 2))), "4 features"),
        (lambda: jrbm.log_partition(jrbm.init(KEY, 60, jrbm.Rectified(2))), "estimate_log_part"),
        (lambda: jrbm.energy(M.replace(hidden=jrbm.Rectified(2)), [0, 0], [-1, 0]), "0 or more"),
        (lambda: jrbm.couplings(M), "Pass v"),
        (lambda: jrbm.to_spins(M.replace(hidden=DOUBLE)), "only binary"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
