"""Each of optax's optimizers works, or is refused by name, and none runs another's program."""

import gc
import weakref
from functools import partial

import chex
import jax
import numpy as np
import optax
import pytest
from optax import contrib

import jrbm
from benchmarks.growth import count_compilations
from tests import oracle

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
ROWS = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]])


def fit(optimizer, num_steps=300, **options):
    start = jrbm.init(KEY, 6, 3, scale=0.1)
    return jrbm.fit(KEY, start, ROWS, num_steps=num_steps, optimizer=optimizer, **options)


def log_p(params):
    return oracle.log_p(params)[[56, 7]].mean()


def plateau(rate):
    rule = contrib.reduce_on_plateau(patience=5, accumulation_size=20)
    return optax.chain(optax.adam(rate), rule)


WORKING = {
    "adafactor": optax.adafactor(0.05),
    "lion": optax.lion(0.01),
    "muon": contrib.muon(0.05),
    "prodigy": contrib.prodigy(),
    "multi_steps": optax.MultiSteps(plateau(0.1), 2),
    "inject": optax.inject_hyperparams(optax.adam)(0.05),
    "if_finite": optax.apply_if_finite(optax.adam(0.05), 3),
}


@pytest.mark.parametrize("name", WORKING)
def test_it_learns(name):
    assert log_p(fit(WORKING[name], method="exact").params) > -2


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [(optax.lookahead(optax.adam(0.1), 3, 0.5), "lookahead"), (contrib.sophia(0.1), "sophia")],
)
def test_it_is_refused_by_name(optimizer, name):
    with pytest.raises(ValueError, match=name):
        fit(optimizer)


def test_a_plateau_rule_waits_while_log_p_improves():
    waiting = fit(plateau(0.003), 1500).params
    plain = fit(optax.adam(0.003), 1500).params
    assert log_p(waiting) > log_p(plain) - 0.05


def test_a_schedule_free_average_is_as_good_a_model():
    result = fit(contrib.schedule_free_adamw(0.05), method="exact")
    average = contrib.schedule_free_eval_params(result.state.optimizer, result.params)
    assert log_p(average) > log_p(result.params) - 0.1 > -1.5


def test_a_float64_option(x64):
    assert log_p(fit(optax.adam(0.1, b1=np.float64(0.9)), method="exact").params) > -2


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.noisy_sgd(0.1, key=0),
        optax.noisy_sgd(0.1, key=jax.random.key(1)),
        optax.adam(0.1, mu_dtype="bfloat16"),
    ],
)
def test_unusual_states_resume_from_disk(optimizer, tmp_path):
    options = {"method": "cd", "checkpoint": tmp_path / "run"}
    assert fit(optimizer, callback=lambda _: True, **options).step == 100
    resumed = fit(optimizer, **options)
    whole = fit(optimizer, method="cd")
    np.testing.assert_array_equal(resumed.params.weights, whole.params.weights)


def test_optimizers_that_differ_only_in_their_gradient_share_no_program():
    start = jrbm.init(KEY, 6, 3, scale=0.1)

    def slope(change):
        optimizer = optax.stateless(lambda g, _: jax.tree.map(lambda x: -change(x), g))

        def trained(params):
            options = {"method": "exact", "batch_size": None, "center": False}
            return jrbm.fit(KEY, params, ROWS, num_steps=1, optimizer=optimizer, **options).params

        return jax.grad(lambda params: trained(params).visible_bias[0])(start).visible_bias[0]

    mean = oracle.moments(start)[1][0]
    oracle.assert_close(slope(lambda x: x), 1 - mean * (1 - mean))
    oracle.assert_close(slope(jax.lax.stop_gradient), 1)


def weights_after(optimizer, method="exact"):
    return fit(optimizer, num_steps=2, method=method, gibbs_steps=1).params.weights


def test_no_optimizer_runs_a_stale_program():
    rate = 0.3
    optimizer = optax.sgd(lambda count: rate)
    start = jrbm.init(KEY, 6, 3, scale=0.1).weights
    assert (weights_after(optimizer) != start).all()
    rate = 0.0
    for method in ("exact", "cd"):
        np.testing.assert_array_equal(weights_after(optimizer, method), start)
    assert (weights_after(optax.sgd(lambda count: 0.3), "cd") != start).all()


def test_an_array_that_an_optimizer_reads_may_change_in_place():
    rates = np.zeros(5000, np.float32)
    optimizer = optax.sgd(lambda count: jax.numpy.asarray(rates)[count + 2500])
    unmoved = weights_after(optimizer)
    rates[2500] = 0.3
    assert (weights_after(optimizer) != unmoved).all()


def test_an_optimizer_may_call_back_into_python():
    rate_shape = jax.ShapeDtypeStruct((), np.float32)
    optimizer = optax.sgd(lambda count: jax.pure_callback(lambda: np.float32(0.3), rate_shape))
    assert (weights_after(optimizer) != jrbm.init(KEY, 6, 3, scale=0.1).weights).all()


@pytest.mark.parametrize("optimizer", [None, WORKING["lion"]], ids=["default", "lion"])
def test_an_unchanged_optimizer_compiles_once(optimizer):
    counts = [count_compilations(weights_after, optimizer) for _ in range(2)]
    assert counts[1] == 0


def test_a_new_weight_decay_compiles_nothing_and_may_be_traced():
    def train(strength):
        return fit(None, num_steps=2, method="exact", weight_decay=strength).params.weights

    plain = train(0.5)
    assert count_compilations(train, 0.25) == 0
    with jax.checking_leaks():
        batch = jax.vmap(train)(np.float32([0.5, -1]))
    chex.assert_trees_all_close(batch[0], plain, atol=1e-6)
    np.testing.assert_array_equal(batch[1], jrbm.init(KEY, 6, 3, scale=0.1).weights)


def test_a_traced_call_does_not_keep_its_optimizer():
    optimizer = optax.sgd(0.1)
    reference = weakref.ref(optimizer.update)
    jax.eval_shape(partial(weights_after, optimizer))
    del optimizer
    gc.collect()
    assert reference() is None
