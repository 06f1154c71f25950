"""Training keeps a model's connections and its schema, and follows the connections."""

from functools import partial

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jrbm
from benchmarks.growth import count_compilations
from tests import oracle
from tests.train.shared import FEW_ROWS, KEY, SPY, START

pytestmark = pytest.mark.slow
MASK = np.random.default_rng(0).random((8, 6)) < 0.5
SPARSE = START.replace(connections=MASK)
fit = partial(jrbm.fit, KEY, data=FEW_ROWS)


def schema_of(names):
    return jrbm.Schema.infer(pd.DataFrame(np.eye(8, dtype=bool), columns=list(names)))


def assert_fields_kept(tree, model):
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, jrbm.RBM))
    models = [node for node in nodes if isinstance(node, jrbm.RBM)]
    assert models
    for kept in models:
        assert kept.schema == model.schema
        np.testing.assert_array_equal(kept.connections, model.connections)


@pytest.mark.parametrize(
    "options", [{}, {"method": "cd", "optimizer": optax.noisy_sgd(0.1, key=0)}]
)
def test_weights_outside_the_connections_stay_at_zero(options):
    params = fit(SPARSE, num_steps=150, **options).params
    np.testing.assert_array_equal(params.weights != 0, MASK)
    before = jrbm.log_marginal(START, FEW_ROWS).mean()
    assert jrbm.log_marginal(params, FEW_ROWS).mean() > before + 1


def test_the_exact_gradient_is_that_of_the_connected_model():
    options = {"method": "exact", "batch_size": None, "optimizer": SPY, "center": False}
    gradient = fit(SPARSE, num_steps=1, **options).state.optimizer

    dense = START.replace(weights=START.weights * MASK)
    weights, _, hidden_bias = oracle.arrays(dense)
    states = oracle.states(8)
    hidden_means = 1 / (1 + np.exp(-(hidden_bias + states @ weights)))
    excess = np.exp(oracle.log_p(dense)) - oracle.frequencies(FEW_ROWS)
    of_weights = MASK * ((states.T * excess) @ hidden_means)
    oracle.assert_fields_close(gradient, (of_weights, excess @ states, excess @ hidden_means))


@pytest.mark.parametrize(
    ("connections", "message"),
    [(np.ones((6, 8)), r"connections.*\(8, 6\)"), (START.weights, "True or False")],
)
def test_bad_connections(connections, message):
    with pytest.raises(ValueError, match=message):
        fit(START.replace(connections=connections), num_steps=1)


def test_every_result_keeps_both_fields(tmp_path):
    model = SPARSE.replace(schema=schema_of("abcdefgh"))
    train = partial(fit, method="cd", validation=FEW_ROWS, callback_every=2, num_steps=4)
    seen = []

    def interrupt(result):
        seen.append(result)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        train(model, callback=interrupt, checkpoint=tmp_path / "run")
    resumed = train(model, checkpoint=tmp_path / "run")
    extended = train(resumed.params, state=resumed.state)
    traced = jax.eval_shape(train, model)
    for result in [*seen, caught.value.result, resumed, extended, traced]:
        assert_fields_kept(result, model)

    renamed = model.replace(schema=schema_of("stuvwxyz"))
    assert count_compilations(lambda: train(renamed, state=resumed.state)) == 0
    assert_fields_kept(train(renamed, state=resumed.state), renamed)

    # A state may come from a model that had neither field.
    plain = train(START, num_steps=0)
    result = train(model, state=plain.state)
    assert_fields_kept(result, model)
    np.testing.assert_array_equal(result.best_params.weights != 0, MASK)


@pytest.mark.parametrize("is_mapped", [False, True], ids=["written out", "mapped from the model"])
def test_an_optimizers_mask_need_not_have_the_fields(is_mapped):
    model = SPARSE.replace(schema=schema_of("abcdefgh"))
    is_frozen = jrbm.RBM(False, True, True)
    if is_mapped:
        is_frozen = jax.tree.map(lambda leaf: leaf.ndim == 1, model)
    optimizer = optax.chain(optax.adam(0.1), optax.freeze(is_frozen))
    result = fit(model, num_steps=2, method="cd", center=False, optimizer=optimizer)
    assert_fields_kept(result, model)
    np.testing.assert_array_equal(result.params.visible_bias, model.visible_bias)
    assert (result.params.weights != model.weights).all()


def test_a_model_with_a_schema_refuses_a_raw_table():
    model = START.replace(schema=schema_of("abcdefgh"))
    table = pd.DataFrame(FEW_ROWS, columns=list("abcdefgh"))
    with pytest.raises(ValueError, match=r"data .*schema"):
        fit(model, data=table, num_steps=0)
    with pytest.raises(ValueError, match=r"validation .*schema"):
        fit(model, validation=table, num_steps=0)
    with pytest.raises(ValueError, match=r"negatives .*schema"):
        jrbm.contrastive_loss(model, FEW_ROWS, table)
