import sys

import jax
import numpy as np
import pandas
import pytest
from scipy.special import expit, logsumexp
from sklearn.neural_network import BernoulliRBM

import jrbm
from tests import oracle
from tests.oracle import assert_close

PARAMS = oracle.random_model(5, 3)
V = oracle.states(5)


def test_from_sklearn_copies_the_model():
    estimator = BernoulliRBM(3, learning_rate=1, batch_size=4, random_state=0).fit(
        np.float32(V[:8])
    )
    params = jrbm.from_sklearn(estimator)
    expected = estimator.transform(V)
    estimator.partial_fit(np.float32(V[:4]))
    assert_close(jrbm.hidden_mean(params, V), expected)


def test_to_sklearn_gives_a_working_estimator():
    estimator = jrbm.to_sklearn(PARAMS).set_params(random_state=0)
    assert_close(estimator.transform(V), jrbm.hidden_mean(PARAMS, V))
    oracle.assert_fields_close(jrbm.from_sklearn(estimator), oracle.arrays(PARAMS), atol=0)
    v = np.zeros((20_000, 5))
    for _ in range(30):
        v = estimator.gibbs(v)
    assert oracle.chi_square_p(v, np.exp(oracle.log_p(PARAMS))) > 1e-3
    assert np.isfinite(estimator.score_samples(V)).all()
    assert len(estimator.get_feature_names_out()) == 3
    estimator.partial_fit(V[:10])
    assert (estimator.components_ != PARAMS.weights.T).any()


@pytest.mark.parametrize(
    ("estimator", "message"), [(BernoulliRBM(), "not fitted"), (PARAMS, "not a Bern")]
)
def test_bad_estimators(estimator, message):
    with pytest.raises(ValueError, match=message):
        jrbm.from_sklearn(estimator)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.neural_network", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[sklearn\]"'):
        jrbm.to_sklearn(PARAMS)


def test_spins_both_ways():
    couplings, visible, hidden = oracle.arrays(PARAMS)
    s = 2 * V - 1
    t = 2 * oracle.states(3) - 1
    table = s @ couplings @ t.T + (s @ visible)[:, None] + t @ hidden
    params, offset = jax.jit(jrbm.from_spins)(couplings, visible, hidden)
    assert_close(oracle.joint_table(params) + offset, table)
    assert_close(jrbm.log_partition(params) + offset, logsumexp(table))
    for back, original in zip(
        jrbm.to_spins(params), (couplings, visible, hidden, offset), strict=True
    ):
        assert_close(back, original)


def test_spins_refuse_what_they_cannot_hold():
    with pytest.raises(ValueError, match="-30"):
        jrbm.to_spins(jrbm.RBM([[0]], [-np.inf], [0]))
    with pytest.raises(ValueError, match="visible_field has shape"):
        jrbm.from_spins([[0]], [[0]], [0])


def test_converters_leave_out_weights_outside_the_connections():
    connections = np.arange(15).reshape(5, 3) % 2 == 0
    sparse = PARAMS.replace(connections=connections)
    masked = PARAMS.replace(weights=PARAMS.weights * connections)
    assert_close(jrbm.to_sklearn(sparse).components_, masked.weights.T, atol=0)
    for actual, expected in zip(jrbm.to_spins(sparse), jrbm.to_spins(masked), strict=True):
        assert_close(actual, expected)


def test_to_sklearn_keeps_the_names_of_a_schema():
    frame = pandas.DataFrame({"wet": [0, 1, 1], "cold": [True, False, True]})
    schema = jrbm.Schema.infer(frame)
    estimator = jrbm.to_sklearn(oracle.M.replace(visible=schema.layer, schema=schema))
    inputs = frame.to_numpy(float) @ oracle.M.weights + oracle.M.hidden_bias
    assert_close(estimator.transform(frame), expit(inputs))
    with pytest.raises(ValueError, match="same order"):
        estimator.transform(frame[["cold", "wet"]])
