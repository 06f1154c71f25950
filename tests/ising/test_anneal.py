"""Populations of Ising models against tables of all states, and how often their error bars hold."""

import inspect

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import jrbm
from benchmarks.ising_models import torus_edges
from benchmarks.solvable import kaufman
from jrbm import ising
from jrbm.ising.annealing import bounds, chains
from jrbm.ising.sweeps.form import SpinForm
from tests.interrupting import output_after_ctrl_c
from tests.ising.oracle import Table, assignment, glass, random_model, with_hub

KEY = jax.random.key(0)
BETAS = np.array([0, 0.4, 1, 3])
MODEL = glass(np.random.default_rng(0), 3, 4, field=0.5).replace(offset=2.5)


def anneal(model, seed=0, **options):
    return ising.anneal(jax.random.key(seed), model, **{"num_sweeps": 100_000} | options)


def scores(measured, truth):
    assert np.all(measured.reliable)
    return (np.float64(measured.value) - truth) / measured.stderr


def assert_covers(measured, truth, most_stderr):
    assert np.abs(scores(measured, truth)).max() < 4
    assert np.max(measured.stderr) < most_stderr


def test_every_answer_at_every_beta():
    model = MODEL.replace(binary=True)
    tables = [Table(model, beta) for beta in BETAS]
    population = anneal(model, beta=BETAS)
    assert isinstance(population, jrbm.Population)
    assert population.states.shape == (4, 1000, 12)
    assert set(np.unique(population.states)) == set(model.values)
    assert "all reliable" in repr(population)

    def energy(state):
        return ising.energy(model, state)

    variances = np.array([t.covariance_of(t.energies, t.energies) for t in tables])
    assert_covers(population.log_z, [t.log_z for t in tables], 0.05)
    assert_covers(population.mean(), np.array([t.means for t in tables]), 0.06)
    assert_covers(population.entropy(), [t.entropy for t in tables], 0.15)
    assert_covers(population.mean(energy), [t.p @ t.energies for t in tables], 0.2)
    assert_covers(population.variance(energy), variances, 0.1 * variances.max())
    for table, states, log_probs in zip(
        tables, population.states, population.log_probs, strict=True
    ):
        np.testing.assert_allclose(log_probs, table.log_p[table.rows_of(states)], atol=0.15)


@pytest.mark.runs_long
def test_error_bars_are_neither_too_narrow_nor_too_wide():
    of_log_z, of_means = [], []
    for seed in range(16):
        rng = np.random.default_rng(seed)
        model = with_hub(rng, 12, field=0.3) if seed % 2 else glass(rng, 3, 4, scale=2, field=0.1)
        table = Table(model)
        population = anneal(model, seed, num_sweeps=30_000)
        of_log_z.append(scores(population.log_z, table.log_z))
        of_means.append(scores(population.mean(), table.means))
    for found in (of_log_z, of_means):
        assert 0.5 < np.sqrt(np.mean(np.square(found))) < 1.3
        assert np.abs(found).max() < 4


@pytest.mark.parametrize("beta", [0, -1.5, np.zeros(2)])
def test_a_beta_of_zero_or_less(beta):
    assert_covers(anneal(MODEL, beta=beta).log_z, Table(MODEL, np.min(beta)).log_z, 0.05)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_any_scale_of_couplings(scale):
    model = jax.tree.map(lambda leaf: scale * leaf, MODEL)
    assert_covers(anneal(model, beta=2 / scale).log_z, Table(MODEL, 2).log_z, 0.05)
    # At β = 1 it is all but free, or wholly frozen.
    population = anneal(model)
    assert_covers(population.log_z, Table(model).log_z, 1e-4 * max(scale, 1))
    assert_covers(population.mean(), Table(model).means, 0.1)


@pytest.mark.parametrize("field", [0, 0.004])
def test_both_phases_of_a_cold_magnet_keep_their_shares(field):
    population = anneal(ising.Ising(1, field, edges=torus_edges(8, 8)), beta=2.0)
    total_field = 2 * 64 * field
    assert_covers(population.log_z, kaufman(8, 2.0) + np.log(np.cosh(total_field)), 0.15)
    assert_covers(population.mean(), np.tanh(total_field), 0.06)


@pytest.mark.parametrize("penalty", [10, 1000])
def test_a_population_that_freezes_keeps_its_weights(penalty):
    model, energies = assignment(np.random.default_rng(0), 6, penalty)
    population = anneal(model, beta=2.0)
    assert_covers(population.log_z, logsumexp(-2 * energies), 0.2)


def test_costs_that_float32_loses_are_unreliable():
    model, energies = assignment(np.random.default_rng(0), 4, 1e8, cost=3)
    population = anneal(model)
    assert not population.reliable
    assert "float32 cannot resolve" in repr(population)
    with jax.enable_x64():
        population = anneal(model)
        assert population.states.dtype == np.float64
        assert_covers(population.log_z, logsumexp(-energies), 0.2)


def test_the_default_budget_grows_only_where_it_is_needed():
    model = glass(np.random.default_rng(0), 6, 6)
    warm, cold = (ising.anneal(KEY, model, beta=beta) for beta in (0.5, 20))
    assert_covers(cold.log_z, ising.log_partition(model, beta=20), 0.15)
    assert cold.estimate.suggested_sweeps > 1.1 * warm.estimate.suggested_sweeps


def test_too_short_a_run_is_unreliable_and_suggests_a_budget():
    population = anneal(glass(np.random.default_rng(0), 8, 8), beta=5.0, num_sweeps=5000)
    assert not population.reliable
    assert not population.mean().reliable
    assert "try num_sweeps=" in repr(population)
    assert "data" not in repr(population)


def test_chains_that_agree_on_too_little_are_unreliable(monkeypatch):
    # As if the pilot had found a state that outweighs all that the long run reaches.
    monkeypatch.setattr(bounds, "from_states", lambda *_: np.float32(20))
    assert "known to be at least" in repr(anneal(MODEL))


@pytest.mark.parametrize("scale", [0.01, 1, 10])
def test_both_bounds_hold_and_are_tight_where_they_should_be(scale):
    model = random_model(np.random.default_rng(0), 8, 0.5, scale=scale)
    table = Table(model)
    relative = table.energies.min() - table.energies
    form = SpinForm(model.couplings, model.fields, model.edges)
    gap = logsumexp(relative) - bounds.from_mean_field(form, table.states[relative.argmax()])
    assert -1e-12 < gap < (1.5 if scale == 1 else 0.02)
    twice = bounds.from_states(np.tile(table.states, (2, 1)), np.tile(relative, 2))
    assert twice == pytest.approx(logsumexp(relative), abs=1e-12)


def test_the_number_of_cores_changes_nothing(monkeypatch):
    model = MODEL.replace(couplings=np.sign(MODEL.couplings), fields=0)
    expected = anneal(model, num_sweeps=20_000)
    monkeypatch.setattr(chains, "count_cores", lambda: 16)
    found = anneal(model, num_sweeps=20_000)
    np.testing.assert_array_equal(found.states, expected.states)


@pytest.mark.slow
def test_under_jit_and_vmap():
    @jax.jit
    def log_z(model, betas):
        with jax.numpy_dtype_promotion("strict"):
            return ising.anneal(KEY, model, 128, beta=betas).log_z

    # The second is not rising, and the third has a coupling that is not finite.
    betas = np.float32([[0.5, 1.5], [1, 0.5], [0.5, 1.5]])
    models = jax.tree.map(lambda leaf: np.float32([leaf, leaf, leaf]), MODEL)
    models.couplings[2, 0] = np.inf
    found = jax.vmap(log_z)(models, betas)
    good = jax.tree.map(lambda field: field[0], found)
    assert_covers(good, [Table(MODEL, 0.5).log_z, Table(MODEL, 1.5).log_z], 0.15)
    assert np.isnan(found.value[1:]).all()
    assert not found.reliable[1:].any()


@pytest.mark.slow
def test_derivatives():
    model = MODEL.replace(binary=True)
    table = Table(model, 1.5)

    def log_z(model, beta):
        return anneal(model, beta=beta).log_z.value

    gradient = jax.grad(log_z)(model, 1.5)
    products = table.states[:, model.edges].prod(-1)
    np.testing.assert_allclose(gradient.couplings / 1.5, table.p @ products, atol=0.06)
    np.testing.assert_allclose(gradient.fields / 1.5, table.means, atol=0.06)
    assert gradient.offset == pytest.approx(-1.5)
    slope, curvature = jax.value_and_grad(jax.grad(log_z, 1), 1)(model, 1.5)
    assert slope == pytest.approx(-table.p @ table.energies, abs=0.15)
    assert curvature == pytest.approx(table.covariance_of(table.energies, table.energies), rel=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": [1, 0.5]}, r"beta\[1\] is 0.5, but a vector of β must rise"),
        ({"beta": [-1, 1]}, r"beta\[0\] is -1"),
        ({"beta": [[1]]}, "one number, or a vector"),
        ({"beta": []}, "one number, or a vector"),
        ({"beta": [1, np.nan]}, "not finite"),
        ({"beta": np.inf}, "must be finite"),
        ({"beta": 1e20}, "estimate_lowest"),
        ({"num_samples": 0}, "num_samples must be"),
        ({"num_sweeps": 1000}, "Pass at least 4_000"),
        ({"num_sweeps": 1e6}, "num_sweeps must be an integer"),
        ({"num_samples": 2 * 10**9, "num_sweeps": None}, "Ask for fewer samples"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        anneal(MODEL, **options)


def test_the_least_budget_runs_and_shows_a_bar(capsys):
    assert anneal(MODEL, num_sweeps=4000, progress=True).states.shape == (1000, 12)
    assert "100%" in capsys.readouterr().err


INTERRUPTED = """
import signal, jax
from jrbm import ising
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    ising.anneal(jax.random.key(0), ising.Ising([[0]]), num_sweeps=10**11, progress=True)
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.slow
def test_ctrl_c_stops_every_thread():
    assert output_after_ctrl_c(INTERRUPTED, num_frames=2).startswith(b"stopped")


REFUSED = {
    "log_partition": lambda table: table.log_z,
    "log_prob": lambda table: table.log_p[:3],
    "means": lambda table: table.means,
    "covariance": lambda table: table.covariance,
    "entropy": lambda table: table.entropy,
    "sample": lambda table: table.means,
    "lowest": lambda table: table.energies.min(),
    "degeneracy": lambda table: 1,
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.runs_long
def test_a_refusal_names_a_call_that_answers_the_question(name):
    table = Table(MODEL, 0.5)
    names = {"key": KEY, "model": MODEL, "states": table.states[:3], "num_samples": 1000, "k": 1}
    wanted = inspect.signature(getattr(ising, name)).parameters
    arguments = {key: value for key, value in (names | {"beta": 0.5}).items() if key in wanted}
    with pytest.raises(ValueError, match="a width of") as refusal:
        getattr(ising, name)(**arguments, max_units=2)

    *statements, expression = str(refusal.value).split("`")[1].split("; ")
    names |= {"ising": ising, "np": np, "beta": 0.5}
    exec("\n".join(statements), names)
    answer = eval(expression, names)
    answer = getattr(answer, "value", getattr(answer, "energies", answer))
    answer = answer.mean(0) if name == "sample" else answer
    np.testing.assert_allclose(answer, REFUSED[name](table), atol=0.15)


def test_log_prob_with_a_known_log_z():
    table = Table(MODEL, 2)

    def log_p(model, log_z):
        return ising.log_prob(model, table.states[:6].reshape(2, 3, 12), beta=2, log_z=log_z)

    expected = table.log_p[:6].reshape(2, 3)
    for found in (log_p(MODEL, table.log_z), jax.jit(log_p)(MODEL, table.log_z)):
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jacfwd(log_p, 1)(MODEL, table.log_z), -1)

    shifted = MODEL.replace(offset=MODEL.offset + 1e9)
    np.testing.assert_allclose(log_p(shifted, table.log_z - 2e9), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="log_z is too large for float32"):
        log_p(shifted, np.float32(table.log_z - 2e9))
    assert np.isnan(jax.jit(log_p)(shifted, table.log_z - 2e9)).all()
    with pytest.raises(ValueError, match=r"population\.log_z\.value"):
        log_p(MODEL, jrbm.Measured(1.0, 0.1, True))
    with pytest.raises(ValueError, match="one number"):
        log_p(MODEL, [1, 2])
