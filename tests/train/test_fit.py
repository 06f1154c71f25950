"""What `fit` learns by each method, how it stops and resumes, and what it refuses."""

import dataclasses
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jrbm
from tests import oracle
from tests.oracle import assert_close
from tests.train.shared import SPY, fit_few_rows

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
TRUTH = oracle.random_model(4, 2, 1.5, seed=3)
V = oracle.states(4)
P = np.exp(oracle.log_p(TRUTH))
START = oracle.random_model(4, 3, 0.1)
METHODS = ["pcd", "cd", "tempered", "exact"]
ADAM = optax.adam(0.02)
fit = partial(jrbm.fit, KEY)


def divergence(params):
    return P @ (np.log(P) - oracle.log_p(params))


@pytest.mark.parametrize("method", METHODS)
def test_defaults_learn_a_small_distribution(method):
    result = fit(START, V, sample_weight=P, num_steps=2050, method=method)
    assert divergence(result.params) < 0.01 < divergence(START) / 10
    history = result.history
    assert history.step.tolist() == [*range(100, 2001, 100), 2050]
    chex.assert_tree_all_finite(history)
    expected = P @ jrbm.log_pseudolikelihood(result.params, V)
    assert_close(history.log_pseudolikelihood[-3:].mean(), expected, atol=0.08)
    if method == "exact":
        assert_close(history.log_likelihood[-1], P @ np.log(P), atol=0.06)


@pytest.mark.runs_long
def test_a_long_run_on_separate_modes_stays_good():
    stripes = np.repeat(V[:, :, None], 4, axis=2)
    bars = np.concatenate([stripes, stripes.transpose(0, 2, 1)]).reshape(32, 16)
    params = fit(jrbm.init(KEY, 16, 16, data=bars), bars, num_steps=8000).params
    # The best possible is -3.38.
    assert jrbm.log_marginal(params, bars).mean() > -3.6


def test_scouts_find_a_heavy_mode_far_from_the_data():
    trap = jrbm.RBM(np.full((30, 30), 0.5), np.full(30, -6.0), np.full(30, -6.0))
    options = {"num_steps": 50, "method": "pcd", "optimizer": SPY, "center": False}
    few = fit(trap, np.zeros((1, 30)), num_chains=20, **options)
    many = fit(trap, np.zeros((1, 30)), num_chains=100, **options)
    assert few.state.chains.mean(1).max() < 0.2
    assert many.state.chains[:100].mean(1).max() > 0.8


def test_exact_with_lbfgs_recovers_a_known_model():
    options = {"method": "exact", "batch_size": None, "optimizer": optax.lbfgs()}
    assert divergence(fit(START, V, sample_weight=P, num_steps=400, **options).params) < 2e-5


@pytest.mark.parametrize(
    ("method", "holes"), [(None, False), ("pcd", True), ("tempered", False), (None, True)]
)
def test_the_mean_gradient_is_the_exact_one(method, holes):
    params = oracle.random_model(4, 3)
    rows = V[[3, 5, 14]]
    observed = np.array([[1, 0, 0, 1], [1, 1, 1, 1], [0, 1, 1, 0]], bool) | (not holes)
    data = np.where(observed, rows, np.nan)
    options = {"optimizer": SPY, "center": False, "observed": observed if holes else None}
    state = fit(params, data, num_steps=2000, method=method, gibbs_steps=2, **options).state
    exact = jax.grad(lambda p: -jrbm.log_marginal(p, data, observed=observed).mean())(params)
    mean = jax.tree.map(lambda total: total / 2000, state.optimizer)
    oracle.assert_fields_close(mean, oracle.arrays(exact), atol=0.02)


def test_weighted_rows_act_as_repeated_rows():
    options = {"method": "exact", "batch_size": None, "optimizer": ADAM, "num_steps": 30}
    weighted = fit(START, V[[3, 5, 6]], sample_weight=[3, 0, 1], **options)
    repeated = fit(START, V[[3, 3, 3, 6]], **options)
    chex.assert_trees_all_close(weighted.params, repeated.params, atol=1e-4)


def test_a_centred_step_follows_the_centred_gradient():
    result = fit(
        START, V[[3, 5, 14]], num_steps=1, method="exact", batch_size=None, optimizer=optax.sgd(1.0)
    )
    mu = np.float64(result.state.visible_offset)
    nu = np.float64(result.state.hidden_offset)
    dw, db, dc = oracle.arrays(
        jax.grad(lambda p: jrbm.log_marginal(p, V[[3, 5, 14]]).mean())(START)
    )
    dw = dw - np.outer(mu, dc) - np.outer(db, nu)
    w, b, c = oracle.arrays(START)
    oracle.assert_fields_close(result.params, (w + dw, b + db - dw @ nu, c + dc - mu @ dw))


def test_rows_of_weight_zero_are_never_learnt():
    data = [[1, 1], [0, 0], [1, 0]]
    result = fit(
        oracle.random_model(2, 2, 0.01), data, sample_weight=[0, 0, 2], batch_size=1, num_steps=1000
    )
    assert np.exp(oracle.log_p(result.params))[2] > 0.97


def test_weights_are_not_normalised_within_a_batch():
    result = fit(
        oracle.random_model(1, 1, 0.01),
        [[0], [1]],
        sample_weight=[1, 9],
        batch_size=1,
        num_steps=4000,
    )
    assert_close(np.exp(oracle.log_p(result.params))[1], 0.9, atol=0.025)


@pytest.mark.parametrize("method", ["pcd", "exact"])
def test_a_table_with_holes(method):
    rng = np.random.default_rng(0)
    observed = rng.random((6000, 4)) < 0.7
    data = np.where(observed, V[rng.choice(16, 6000, p=P)], np.nan)
    params = jrbm.init(KEY, 4, 3, data=data, observed=observed, scale=0.1)
    assert_close(jax.nn.sigmoid(params.visible_bias), np.nanmean(data, axis=0))
    assert (
        divergence(fit(params, data, observed=observed, num_steps=2000, method=method).params)
        < 0.01
    )


def test_weight_decay_shrinks_the_weights_and_none_is_the_default():
    def size(**options):
        return abs(fit_few_rows(num_steps=200, method="cd", **options).params.weights).mean()

    assert size() == size(weight_decay=1e-4) > 10 * size(weight_decay=0.3)


def test_plain_parameters_can_be_frozen():
    optimizer = optax.chain(ADAM, optax.freeze(jrbm.RBM(False, True, False)))
    params = fit(START, V[:5], num_steps=20, center=False, optimizer=optimizer).params
    np.testing.assert_array_equal(params.visible_bias, START.visible_bias)
    assert (params.weights != START.weights).all()


@pytest.mark.parametrize("method", ["pcd", "tempered"])
def test_two_halves_equal_one_whole_through_a_file(method, tmp_path):
    train = partial(fit, data=V, observed=V[::-1] + V[:, :1] > 0, method=method, optimizer=ADAM)
    half = train(START, num_steps=30)
    np.savez(tmp_path / "run.npz", *jax.tree.leaves((half.params, half.state)))
    blank = train(START, num_steps=0)
    with np.load(tmp_path / "run.npz") as file:
        params, state = jax.tree.structure((blank.params, blank.state)).unflatten(file.values())
    rest = train(params, state=state, num_steps=45)
    whole = train(START, num_steps=75)
    chex.assert_trees_all_equal((rest.params, rest.state), (whole.params, whole.state))
    assert rest.step == rest.history.step[-1] == 75


def test_a_callback_sees_each_interval_and_can_stop_the_run():
    seen = []

    def watch(result):
        seen.append((int(result.step), len(result.history.step)))
        return result.step >= 21

    assert fit(START, V, num_steps=100, callback=watch, callback_every=7).step == 21
    assert seen == [(7, 1), (14, 2), (21, 3)]


def test_an_interrupted_run_loses_nothing_and_resumes_its_schedule():
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        fit(START, V[:5], num_steps=250, callback=interrupt)
    partway = caught.value.result
    rest = fit(partway.params, V[:5], state=partway.state, num_steps=150)
    chex.assert_trees_all_equal(rest.params, fit(START, V[:5], num_steps=250, progress=True).params)


def test_divergence_names_the_step_and_keeps_the_last_finite_parameters():
    optimizer = optax.sgd(lambda count: jnp.where(count == 6, np.inf, 0.1))
    with pytest.raises(FloatingPointError, match="step 7") as caught:
        fit(START, V[:5], num_steps=50, optimizer=optimizer)
    assert caught.value.result.diverged
    expected = fit(START, V[:5], num_steps=6, optimizer=optimizer)
    chex.assert_trees_all_equal(caught.value.result.params, expected.params)


def test_vmap_over_learning_rates_where_one_diverges():
    def train(rate):
        return fit(START, V[:5], num_steps=150, optimizer=optax.sgd(rate), progress=False)

    batch = jax.vmap(train)(jnp.array([0.1, np.inf]))
    assert batch.diverged.tolist() == [False, True]
    assert batch.step.tolist() == [150, 0]
    chex.assert_tree_all_finite(batch.params)
    alone = train(0.1)
    assert_close(batch.params.weights[0], alone.params.weights, atol=0.01)
    assert_close(batch.history.gradient_norm[0], alone.history.gradient_norm, atol=0.01)


def test_jit_and_vmap_over_keys_parameters_and_data():
    def train(key, data):
        return jrbm.fit(key, jrbm.init(key, 4, 3), data, num_steps=300)

    batch = jax.jit(jax.vmap(train))(jax.random.split(KEY, 2), np.uint8([V[3:5], 255 * V[3:5]]))
    good = jax.tree.map(lambda leaf: leaf[0], batch.params)
    assert np.exp(oracle.log_p(good))[3:5].sum() > 0.8
    assert batch.diverged.tolist() == [False, True]
    assert np.isnan(batch.params.weights[1]).all()


def test_data_stays_compact():
    train = jax.jit(lambda data: fit(oracle.random_model(100, 3), data, num_steps=10).params)
    data = np.zeros((200_000, 100), np.uint8)
    assert train.lower(data).compile().memory_analysis().temp_size_in_bytes < 2 * data.nbytes


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_dtype_is_kept_in_64_bit_mode(dtype, x64):
    params = oracle.random_model(4, 3, dtype=dtype)
    result = fit(params, V, sample_weight=P, num_steps=3, batch_size=None, method="tempered")
    assert result.params.weights.dtype == dtype


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": V[:0]}, "empty"),
        ({"data": V[:, :3]}, "width 4"),
        ({"data": 2 * V - 1}, "spins"),
        ({"data": np.full((2, 4), np.nan)}, "observed="),
        ({"sample_weight": np.zeros(16)}, "all zero"),
        ({"sample_weight": P - 0.1}, "negative"),
        ({"sample_weight": [1]}, "one weight for each row"),
        ({"observed": np.ones((2, 16, 4))}, "broadcast"),
        ({"method": "sgd"}, "Choose one of"),
        ({"batch_size": 0}, "batch_size"),
        ({"optimizer": optax.adam}, "optax"),
        ({"optimizer": optax.lbfgs()}, "line search"),
        ({"checkpoint": 3}, "path"),
        ({"weight_decay": -1}, "0 or more"),
        ({"weight_decay": 0.1, "optimizer": ADAM}, "Leave one out"),
        ({"state": 3}, "result.state"),
        ({"method": "exact", "max_units": 2}, "method='pcd'"),
        ({"params": dataclasses.replace(START, hidden_bias=[0, 0, -np.inf])}, "-30"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"params": START, "data": V, "num_steps": 1} | options)


def test_a_state_from_another_kind_of_run_is_refused():
    state = fit(START, V, num_steps=0).state
    with pytest.raises(ValueError, match=r"state\.chains"):
        fit(START, V, num_steps=1, state=state, num_chains=7)


def test_a_callback_cannot_be_traced():
    with pytest.raises(ValueError, match="callback"):
        jax.jit(lambda: fit(START, V, num_steps=1, callback=print))()


def test_a_history_has_only_the_figures_of_its_method():
    histories = {name: fit(START, V, num_steps=0, method=name).history for name in [None, *METHODS]}
    assert {type(history) for history in histories.values()} == {jrbm.History}
    for figure, methods in {
        "log_likelihood": [None, "exact"],
        "flip_rate": [None, "pcd", "cd", "tempered"],
        "swap_rate": ["tempered"],
    }.items():
        assert [
            name for name in histories if getattr(histories[name], figure) is not None
        ] == methods


def aligned(array):
    """A copy on a 64-byte boundary, which a CPU device uses in place."""
    array = np.asarray(array)
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def test_a_result_does_not_change_with_its_inputs():
    earlier = fit(START, V, num_steps=0, validation=V)
    params, state = jax.tree.map(aligned, (earlier.params, earlier.state))
    result = fit(params, V, num_steps=0, validation=V, state=state)
    for leaf in jax.tree.leaves((params, state)):
        leaf[...] = 7
    chex.assert_trees_all_equal(result, earlier)


def test_a_run_under_vmap_does_not_read_its_rows_later():
    rows = aligned(np.float32(V[:5]))
    train = jax.vmap(lambda key: jrbm.fit(key, START, rows, num_steps=150, method="exact").params)
    keys = jax.random.split(KEY, 2)
    expected = jax.block_until_ready(train(keys))
    params = train(keys)
    rows[...] = 1
    chex.assert_trees_all_equal(params, expected)
