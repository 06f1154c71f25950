from functools import partial

import jax
import numpy as np
import pytest

import jrbm
from benchmarks import solvable
from jrbm.mcmc.annealing.annealer import Annealer
from jrbm.mcmc.annealing.diagnostics import Run, diagnose
from tests import oracle
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
estimate = partial(jrbm.estimate_log_partition, num_sweeps=100_000)
# Wide enough for the single flips.
PARAMS = oracle.random_model(48, 8, 0.6)
FIRST_OF_TEN = np.eye(10)[0]
# A run of 100 forward chains and 10 reverse ones, in which every diagnostic passes.
SOUND = Run(
    forward=np.zeros(100),
    family_shares=np.full(100, 0.01),
    lineage_gains=np.zeros(100),
    reverse=np.zeros(10),
    start_bounds=np.full(10, -20.0),
    is_peak=np.arange(10) < 2,
    is_typical=np.ones(10, bool),
    is_heavy=np.ones(10, bool),
    lower_bound=-1.0,
    is_fitted=np.True_,
)


def assert_covers(result, log_z, most_stderr):
    assert result.reliable, result
    assert abs(result.log_z - log_z) < 3.5 * result.stderr < 3.5 * most_stderr, result


@pytest.mark.runs_long
def test_error_bars_have_the_right_size():
    results = [estimate(jax.random.key(seed), PARAMS) for seed in range(20)]
    errors = [(result.log_z - oracle.summed(PARAMS)[0]) / result.stderr for result in results]
    assert all(result.reliable for result in results)
    assert 0.6 < np.sqrt(np.mean(np.square(errors))) < 1.5
    assert "± 0.0" in str(results[0])


def test_data_with_constant_columns_holes_and_weights_on_the_smaller_layer():
    rng = np.random.default_rng(0)
    data = np.float32(rng.random((30, 8)) < [0, 1, *[0.5] * 6])
    data[::3, 2] = np.nan
    options = {"data": data, "observed": ~np.isnan(data), "sample_weight": rng.random(30)}
    assert_covers(estimate(KEY, jrbm.transpose(PARAMS), **options), oracle.summed(PARAMS)[0], 0.05)


def test_extreme_biases():
    params = oracle.random_model(48, 8, 0.6)
    params.visible_bias[:20] = -np.inf
    params.visible_bias[20] = 200
    params.hidden_bias[0] = -np.inf
    assert_covers(estimate(KEY, params), oracle.summed(params)[0], 0.05)


def test_a_heavy_mode_behind_a_barrier():
    flags = np.random.default_rng(0).integers(2, size=(2, 72))
    params, log_z = solvable.relabel(*solvable.equal_weights(72, 0.1126, -4), *flags)
    plain = jrbm.ais(
        KEY, params, num_chains=100, betas=np.linspace(0, 1, 1000), base_logits=8 * flags[0] - 4
    )
    assert jax.nn.logsumexp(plain.log_weights) - np.log(100) < log_z - 3
    assert_covers(estimate(KEY, params), log_z, 0.1)


@pytest.mark.parametrize(("coupling", "most_stderr"), [(0.3, 0.015), (0.8, 0.15)])
def test_an_ising_torus_with_one_phase_or_two(coupling, most_stderr):
    """Only a product base is this accurate with one phase. A fitted one covers only one of two."""
    params, log_z = solvable.ising_torus(12, coupling)
    assert_covers(estimate(KEY, params), log_z, most_stderr)


@pytest.mark.runs_long
def test_many_blocks_that_each_have_two_phases():
    """A base that leans toward one phase misses the other, and no mixture holds all 2^8 modes."""
    weights = 1.5 * np.random.default_rng(0).normal(size=(9, 9))
    block = jrbm.from_spins(weights, np.full(9, 0.1), np.zeros(9))[0]
    params = solvable.join([block] * 8)
    log_z = 8 * oracle.log_z(block)
    data = jrbm.sample(KEY, block, 800).reshape(100, 72)
    assert_covers(estimate(KEY, params, data=data, num_sweeps=300_000), log_z, 0.2)


@pytest.mark.parametrize("coupling", [0.2, 0.44, 0.8])
def test_the_closed_forms_that_serve_as_truth(coupling):
    for params, log_z in (
        solvable.ising_torus(4, coupling),
        solvable.equal_weights(7, coupling, -1),
    ):
        assert_close(oracle.log_z(params), log_z)


@pytest.mark.runs_long
def test_a_stiff_model_is_trusted_only_when_it_is_right(reference):
    params = jrbm.load(reference / "mnist_784x20_stiff.safetensors")
    for seed in range(3):
        result = estimate(jax.random.key(seed), params)
        assert not result.reliable or abs(result.log_z - 277.0607) < 1
    assert_covers(estimate(KEY, params, num_sweeps=1_000_000), 277.0607, 0.2)


@pytest.mark.parametrize("scale", [0.6, 3], ids=["sweeps", "flips"])
def test_numpy_promotes_nothing_to_float64(scale, monkeypatch):
    dtypes = set()

    def record(_, run, particles, _first, _num_steps, _on_host):
        dtypes.update(leaf.dtype.name for leaf in jax.tree.leaves((run, particles)))
        return particles

    monkeypatch.setattr(Annealer, "_advance", record)
    estimate(KEY, oracle.random_model(48, 8, scale), data=np.eye(48))
    assert dtypes == {"float32", "int32", "uint32"}


def test_progress_changes_nothing():
    quiet = estimate(KEY, PARAMS, progress=False)
    shown = estimate(KEY, PARAMS, progress=True)
    np.testing.assert_array_equal(quiet.log_weights, shown.log_weights)


@pytest.mark.runs_long
def test_the_gradient_is_consistent():
    gradients = [
        jax.grad(lambda params, key=key: estimate(key, params).log_z)(PARAMS)
        for key in jax.random.split(KEY, 12)
    ]
    mean = jax.tree.map(lambda *leaves: np.mean(leaves, axis=0), *gradients)
    oracle.assert_fields_close(mean, oracle.summed(PARAMS)[1], atol=0.05)


def test_weights_outside_the_connections_count_as_zero():
    """The visible layer is the smaller, so the estimator swaps the layers and their connections."""
    params = oracle.random_model(8, 48, 0.6)
    connections = np.random.default_rng(0).random((8, 48)) < 0.5
    masked = params.replace(weights=params.weights * connections)

    def run(params):
        return estimate(KEY, params, num_sweeps=2000).log_z

    log_z, gradient = jax.value_and_grad(run)(params.replace(connections=connections))
    masked_log_z, masked_gradient = jax.value_and_grad(run)(masked)
    assert_close(log_z, masked_log_z)
    assert_close(gradient.weights, masked_gradient.weights * connections)
    assert not np.asarray(gradient.weights)[~connections].any()


@pytest.mark.parametrize("num_sweeps", [1000, 29_999, 30_000, 10**6, 10**9])
@pytest.mark.parametrize("scale", [0.1, 3], ids=["sweeps", "flips"])
def test_the_budget_is_kept(num_sweeps, scale, monkeypatch):
    spent = []

    def count_sweeps(_, run, particles, _first, num_steps, _on_host):
        sweeps_per_step = 3 if run.path.num_flips else 1
        spent.append(int(num_steps) * len(particles.seeds) * sweeps_per_step)
        return particles

    monkeypatch.setattr(Annealer, "_advance", count_sweeps)
    estimate(KEY, oracle.random_model(48, 8, scale), num_sweeps=num_sweeps)
    assert min(spent) > 0
    assert 0.5 < sum(spent) / num_sweeps <= 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"family_shares": np.pad([0.5, 0.5], (0, 98))}, "only 2 of 100 chains"),
        ({"reverse": np.repeat([0.0, 1.0], 5)}, "at least 50% of the mass"),
        ({"reverse": 2.5 * FIRST_OF_TEN, "start_bounds": np.zeros(10)}, "least 50%"),
        ({"reverse": 9 * FIRST_OF_TEN}, "a heavy mode"),
        ({"is_typical": np.zeros(10, bool)}, "a second search"),
        ({"lower_bound": 1.0}, "at least 1.00"),
    ],
)
def test_each_diagnostic_names_its_cause(change, cause):
    assert diagnose(SOUND, 0.0, 1e5, False).reliable
    result = diagnose(SOUND._replace(**change), 0.0, 1e5, False)
    assert all(part in str(result) for part in ("UNRELIABLE", cause, "try num_sweeps=", "data="))
    assert "\n" not in str(result)
    assert 2e5 < result.suggested_sweeps <= 1e7


def test_a_tiny_shortfall_from_the_lower_bound_only_widens_the_error_bar():
    result = diagnose(SOUND._replace(lower_bound=0.01), 0.0, 1e5, False)
    assert result.reliable
    assert_close(result.stderr, 0.01)


def test_a_barrier_is_no_matter_of_budget():
    result = diagnose(SOUND._replace(reverse=50 * FIRST_OF_TEN), 0.0, 1e5, True)
    assert result.suggested_sweeps == np.inf
    assert "will not help" in str(result)
    assert "data=" not in str(result)


@pytest.mark.runs_long
def test_the_suggested_budget_settles_a_rugged_model():
    params = solvable.grid_glass(12, 3)
    result = estimate(KEY, params, num_sweeps=10_000)
    assert not result.reliable
    for _ in range(2):
        if not result.reliable:
            result = estimate(KEY, params, num_sweeps=int(result.suggested_sweeps))
    assert_covers(result, jrbm.log_partition(params.replace(connections=params.weights != 0)), 0.35)


def test_light_modes_that_are_missed_add_up_in_the_error_bar():
    missed = SOUND._replace(
        reverse=np.float32([2.5] * 2 + [0] * 8),
        start_bounds=np.full(10, np.log(0.025 / 0.95)),
        is_typical=np.arange(10) > 1,
    )
    result = diagnose(missed, 0.0, 1e5, False)
    assert result.reliable
    assert_close(result.stderr, 0.05, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_sweeps": 10}, "num_sweeps.*at least 1000"),
        ({"data": np.zeros((3, 5))}, "width 48"),
        ({"data": np.full((3, 48), 255)}, "grey levels"),
        ({"data": np.zeros((0, 48))}, "empty"),
        ({"sample_weight": [1]}, "data="),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        estimate(KEY, PARAMS, **options)
