from functools import partial

import jax
import numpy as np
import pytest

import jrbm
from benchmarks import solvable
from jrbm.runtime import machine
from tests import oracle
from tests.joint import MODELS, punch
from tests.oracle import M, assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
anneal = partial(jrbm.anneal, num_sweeps=40_000)
PARAMS = oracle.random_model(6, 4)
ROWS = np.array([[1, np.nan, 0, np.nan, np.nan, 1], [np.nan] * 6, [1, 0, 1, 1, 0, 0]])


def assert_covers(measured, truth, most_stderr):
    assert np.all(measured.reliable), measured
    assert np.all(measured.stderr < most_stderr), measured
    assert np.all(abs(measured.value - truth) <= 4 * measured.stderr + 1e-5), (measured, truth)


@pytest.fixture(scope="module")
def population():
    return anneal(KEY, PARAMS)


def test_samples_means_entropy_and_log_z(population):
    p = np.exp(oracle.log_p(PARAMS))
    assert population.states.shape == (1000, 6)
    assert oracle.chi_square_p(population.states, p) > 1e-3
    assert_close(population.mean().value, population.states.mean(0))
    assert_covers(population.mean(), p @ oracle.states(6), 0.03)
    assert_covers(population.entropy(), -p @ np.log(p), 0.1)
    assert_covers(population.log_z, oracle.log_z(PARAMS), 0.02)
    assert str(population).startswith("Population of 1,000 samples: log Z = ")


def test_a_function_may_return_any_pytree(population):
    p = np.exp(oracle.log_p(PARAMS))
    v = oracle.states(6)
    means = population.mean(lambda v: {"pairs": v[:, None] * v[None], "wave": 1j * v.sum(), "2": 2})
    assert (abs(means.value["pairs"] - (v.T * p) @ v) < 4 * means.stderr["pairs"]).all()
    assert abs(means.value["wave"] - 1j * p @ v.sum(1)) < 4 * abs(means.stderr["wave"])
    assert (means.value["2"], means.stderr["2"]) == (2, 0)
    with pytest.raises(ValueError, match="function of one state"):
        population.mean(3)


def test_what_was_never_seen_still_has_an_error_bar():
    params = PARAMS.replace(visible_bias=np.float32([-14, -np.inf, 0, 0, 0, 0]))
    means = anneal(KEY, params).mean()
    assert means.value[:2].tolist() == [0, 0]
    assert 1e-3 < means.stderr[0] < 1e-2
    assert means.stderr[1] == 0


@pytest.mark.runs_long
def test_error_bars_know_that_copies_are_not_independent():
    """Sweeps never cross between the two modes, and a short run resamples often."""
    params, _ = solvable.equal_weights(12, 1.0, -5.95)
    lit = oracle.summed(params)[1][1].sum()
    errors = []
    for key in jax.random.split(KEY, 40):
        means = anneal(key, params).mean(lambda v: v.sum())
        assert means.reliable
        errors.append((means.value - lit) / means.stderr)
    assert 0.6 < np.sqrt(np.mean(np.square(errors))) < 1.3


def test_repeating_each_sample_does_not_shrink_the_error_bar(population):
    def repeated(field):
        return np.repeat(field, 10, axis=0)

    copies = jrbm.Population(
        *map(repeated, (population.states, population.log_probs, population.families)),
        population.estimate,
        population.far_states,
    )
    assert_close(copies.mean().stderr, population.mean().stderr, atol=1e-4)


def test_a_few_samples_give_no_reliable_mean():
    population = anneal(KEY, PARAMS, 1)
    assert population.reliable
    assert population.states.shape == (1, 6)
    assert not population.mean().reliable
    assert np.isposinf(population.mean().stderr).all()


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_layer_with_and_without_evidence(name):
    joint = MODELS[name]()
    features = joint.params.layer.features
    whole = anneal(KEY, joint.params)
    assert_covers(whole.mean(features), joint.given().moments()[0], 0.2)
    assert_covers(whole.log_z, joint.log_z(), 0.05)

    rows = punch(joint.draw(2), 0.5, seed=1)
    filled = anneal(KEY, joint.params, 500, v=rows, observed=~np.isnan(rows))
    assert filled.states.shape == (500, *rows.shape)
    assert_close(filled.states[7][~np.isnan(rows)], rows[~np.isnan(rows)])
    tables = [joint.given(row) for row in rows]
    assert_covers(filled.mean(features), np.array([x.moments()[0] for x in tables]), 0.3)
    assert_covers(filled.log_z, np.array([table.log_z for table in tables]), 0.05)
    # log p of the holes is that of the whole row, less that of its known columns.
    expected = joint.given(np.float64(filled.states[0, 1])).log_z - tables[1].log_z
    assert_close(filled.log_probs[0, 1], expected, atol=0.1)


def test_rows_keep_their_leading_axes_and_the_entropy_is_that_of_their_holes():
    rows = ROWS[:, None]
    population = anneal(KEY, PARAMS, 500, v=rows, observed=~np.isnan(rows), data=ROWS)
    assert population.states.shape == (500, 3, 1, 6)
    assert population.mean().value.shape == (3, 1, 6)
    entropies = []
    for row in ROWS:
        agrees = ((oracle.states(6) == row) | np.isnan(row)).all(1)
        p = np.exp(oracle.log_p(PARAMS))[agrees]
        entropies.append([-(p / p.sum()) @ np.log(p / p.sum())])
    assert_covers(population.entropy(), np.array(entropies), 0.1)
    assert str(population).endswith("for each of 3 distributions, all reliable")


def test_connections():
    connections = np.random.default_rng(0).random((6, 4)) < 0.5
    masked = PARAMS.replace(weights=PARAMS.weights * connections)
    population = anneal(KEY, PARAMS.replace(connections=connections))
    assert_covers(population.mean(), oracle.moments(masked)[1], 0.03)


def test_an_unreliable_population_says_why_and_what_to_try():
    population = anneal(KEY, solvable.grid_glass(12, 3), 50, num_sweeps=1500)
    assert not population.reliable
    assert not population.mean().reliable
    assert "UNRELIABLE" in str(population)
    assert "try num_sweeps=" in str(population)
    assert str(population.entropy()).endswith("(UNRELIABLE)")


def test_derivatives_of_means_follow_the_distribution():
    def answers(bias):
        population = anneal(KEY, M.replace(visible_bias=bias), 20_000, num_sweeps=500_000)
        return population.mean().value, population.entropy().value

    of_means, of_entropy = jax.jacfwd(answers)(M.visible_bias)
    v = oracle.states(2)
    p = np.exp(oracle.M_LOG_P)
    assert_close(of_means, np.cov(v.T, aweights=p, ddof=0), atol=0.01)
    assert_close(of_entropy, -(p * oracle.M_LOG_P) @ (v - p @ v), atol=0.02)


def test_under_jit_and_vmap_a_bad_model_spoils_no_other():
    broken = M.replace(hidden_bias=np.float32([0, np.nan]))
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), M, broken)
    populations = jax.jit(jax.vmap(partial(anneal, KEY)))(batch)
    assert populations.reliable.tolist() == [True, False]
    assert np.isnan(populations.states[1]).all()
    assert np.isnan(populations.log_z.value[1])
    assert_close(populations.log_z.value[0], oracle.M_LOG_Z, atol=0.03)
    assert_close(populations.mean().value[0], oracle.moments(M)[1], atol=0.06)
    assert "1 of them unreliable. At [1]" in str(populations)


def test_a_mesh_and_a_bar_change_no_draw(population, cpu_devices, capsys):
    mesh = jax.make_mesh((4,), ("devices",))
    shared = anneal(KEY, PARAMS, mesh=mesh, progress=True)
    assert (shared.states == population.states).all(1).mean() > 0.99
    assert "100%" in capsys.readouterr().err


def test_an_empty_table():
    population = jax.eval_shape(partial(anneal, KEY, PARAMS, 5, v=ROWS[:0], observed=True))
    assert population.states.shape == (5, 0, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 0}, "num_samples must be an integer of at least 1"),
        ({"num_samples": 5000}, "at least num_sweeps=100_000"),
        ({"v": ROWS, "observed": ~np.isnan(ROWS)}, "each of 3 rows.*num_sweeps=60_000"),
        ({"num_samples": 10**8, "num_sweeps": None}, "GB.*fewer"),
        ({"v": np.zeros((10**5, 6)), "observed": False, "num_sweeps": None}, "GB.*fewer rows"),
        ({"v": ROWS}, "v and observed go together"),
    ],
)
def test_bad_options_are_refused_at_once(options, message, monkeypatch):
    monkeypatch.setattr(machine, "memory_size", lambda: 2**30)
    with pytest.raises(ValueError, match=message):
        anneal(KEY, PARAMS, **options)


@pytest.mark.parametrize(
    ("value", "stderr", "text"),
    [(110.93, 1.24, "110.9 ± 1.2"), (-0.5, 0.00123, "-0.5000 ± 0.0012"), (2.0, 0.0, "2 ± 0")],
)
def test_a_measured_number_prints_the_digits_that_count(value, stderr, text):
    measured = jrbm.Measured(np.float32(value), np.float32(stderr), np.True_)
    assert str(measured) == f"{text} (reliable)"
    assert str(jax.jit(lambda same: same)(measured)) == str(measured)
