"""What is particular to each kind of layer, and its bad input."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jrbm
from tests import oracle
from tests.joint import MIXED, Truth
from tests.oracle import assert_close

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
TRUTH = Truth(MIXED, 3, 0.7)
ROW = TRUTH.draw(1)[0]


def test_a_gaussian_draw_is_more_than_its_mean():
    params = jrbm.RBM([[0.75]], [0], [-0.125], jrbm.Gaussian(1, loc=1, log_scale=[np.log(2)]))
    assert_close(jrbm.log_marginal(params, [3]), -1.8327059)
    assert_close(jrbm.visible_mean(params, [1]), [2.5])
    v = jrbm.sample_visible(KEY, params, np.ones((400_000, 1)))
    assert_close([v.mean(), v.var(), (abs(v - 2.5) > 6).mean() * 100], [2.5, 4, 0.27], atol=0.03)


def test_a_density_integrates_to_one():
    params, grid = Truth("gg", 4).params, np.linspace(-40, 40, 401)
    p = np.exp(np.float64(jrbm.log_marginal(params, np.stack(np.meshgrid(grid, grid), -1))))
    assert_close(p.sum() * 0.2**2, 1)


def test_a_logit_that_would_overflow():
    params = jrbm.RBM([[200], [0], [-200]], [0, 0, 0], [0], jrbm.Categorical(1, 3))
    assert_close(jrbm.log_partition(params), 200)
    value, gradient = jax.value_and_grad(jrbm.log_marginal)(params, [2])
    assert_close(value, -200)
    oracle.assert_fields_close(gradient, ([[-1], [0], [0]], [-1, 0, 1], [-1]))


def test_two_categories_equal_a_binary_unit():
    binary, v = oracle.random_model(4, 3), oracle.states(4)
    weights, bias = (np.insert(x, range(4), 0, axis=0) for x in jax.tree.leaves(binary)[:2])
    params = jrbm.RBM(weights, bias, binary.hidden_bias, jrbm.Categorical(4, 2))
    assert_close(jrbm.log_marginal(params, v), oracle.log_p(binary))
    assert_close(jrbm.moments(params).visible[1::2], oracle.moments(binary)[1])


@pytest.mark.parametrize("in_layer", [True, False])
def test_a_column_far_from_zero(in_layer):
    """The offset is in `loc`, or else in the bias, where log Z is 5e7."""
    truth = Truth("ggb", 3, 0.5)
    truth.w = np.round(truth.w * 8) / 8
    truth.loc[0], truth.log_scale[0] = 1e6 * in_layer, truth.stored(np.log(np.array(100.0)))
    if not in_layer:
        truth.b[0], truth.c = 1e4, -1e4 * truth.w[0]
    rows = truth.draw(20)
    assert_close(rows[:, 0], 1e6, atol=1000)
    assert_close(
        jrbm.log_marginal(truth.params, rows), truth.log_p(rows), 1e-5 if in_layer else 0.01
    )


@pytest.mark.parametrize("bias", [-np.inf, -1e9, 1e9])
@pytest.mark.parametrize("num_hidden", [2, 5])
def test_an_extreme_category(bias, num_hidden):
    truth = Truth([3, "b", 3], num_hidden)
    truth.b[1] = bias
    rows = truth.all_rows()
    assert_close(jrbm.log_marginal(truth.params, rows), truth.log_p(rows), rtol=1e-6)
    oracle.assert_fields_close(jax.grad(jrbm.log_partition)(truth.params), truth.gradient())


def test_rounding_does_not_decide_how_a_unit_is_labelled():
    """With 64 weights of -0.1 and a bias of 6.4, the least input is 0 but for rounding."""
    bias = np.float32([6.4, 6.4])
    centred = jrbm.Binary(2).recentre(bias, 0 * bias, lowest=np.float32([-1e-6, 1e-6]))
    assert centred.sign[0] == centred.sign[1]


def test_the_only_leaves_are_loc_and_log_scale():
    assert not jax.tree.leaves([jrbm.Binary(2), jrbm.Mixed(jrbm.Categorical(2, 3))])
    assert_close(jax.tree.leaves(jrbm.Gaussian(2)), np.zeros((2, 2)), atol=0)
    layer = pickle.loads(pickle.dumps(jrbm.Mixed(TRUTH.params.visible, jrbm.Gaussian(1, loc=[7]))))
    assert (layer.num_columns, layer.num_features) == (7, 10)
    assert_close(jax.tree.leaves(layer)[0], [*TRUTH.loc[TRUTH.real], 7])
    assert_close(layer.layers[3].log_scale, TRUTH.log_scale[3:4])
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.parts = ()


def test_interleaving_does_not_grow_the_program():
    def size(kinds):
        truth = Truth(kinds, 12)
        score = jax.jit(jax.grad(lambda params, v: jrbm.log_marginal(params, v).sum()))
        return score.lower(truth.params, np.zeros((5, len(kinds)))).as_text().count("\n")

    interleaved = [kind for count in range(33) for kind in ("g", "b", 3 + count % 4)]
    assert size(interleaved) < 1.3 * size(["g"] * 33 + ["b"] * 33 + [4] * 33)


@pytest.mark.parametrize(
    ("column", "value", "remedy"),
    [
        (1, -1, "observed="),
        (1, 0.5, "Gaussian"),
        (1, 3, "num_categories"),
        (4, 2, "num_categories"),
        (5, 1, "from 0 to 0"),
        (3, np.inf, "observed="),
        (0, 1e300, "finite in float32"),
        (2, 1.7, "Gaussian"),
    ],
)
def test_a_bad_value_names_its_column_or_spoils_its_row(column, value, remedy):
    rows = np.array([ROW, ROW])
    rows[1, column] = value
    for call in (jrbm.free_energy, lambda params, v: jrbm.fit(KEY, params, v, num_steps=1)):
        with pytest.raises(ValueError, match=f"Column {column} .*{remedy}"):
            call(TRUTH.params, rows)
    with np.errstate(over="ignore"):
        log_p = jax.jit(jrbm.log_marginal)(TRUTH.params, np.float32(rows))
    assert np.isnan(log_p).tolist() == [False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jrbm.free_energy(TRUTH.params, np.zeros(9)), "one-hot"),
        (lambda: jrbm.free_energy(Truth([3, 3], 1).params, np.zeros((5, 2, 3))), "one-hot"),
        (lambda: jrbm.free_energy(Truth([3, 3], 1).params, [1, 3]), "subtract 1"),
        (lambda: jrbm.free_energy(oracle.M, [0.3, -2.5]), "Column 1 .*Gaussian"),
        (lambda: jrbm.Categorical(2, 0), "num_categories"),
        (lambda: jrbm.Gaussian(2.5), "num_columns"),
        (lambda: jrbm.Mixed(), "at least one"),
        (lambda: jrbm.Mixed([jrbm.Binary(1)]), "must be a layer"),
        (lambda: jrbm.Mixed(jrbm.Gaussian(2, loc=[0])), "loc has shape"),
        (lambda: jrbm.to_spins(TRUTH.params), "only binary"),
        (lambda: jrbm.to_sklearn(TRUTH.params), "only binary"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("layer", "bias", "message", "is_shape"),
    [
        (jrbm.Categorical(2, 3), [0, 0], "2 rows.*6 features.*each category", True),
        ("gaussian", [0, 0], "must be a layer", True),
        (jrbm.Gaussian(2, loc=np.zeros((2, 1))), [0, 0], "loc has shape", True),
        (jrbm.Gaussian(2, log_scale=np.array([0, -np.inf])), [0, 0], r"log_scale\[1\]", False),
        (jrbm.Gaussian(2), [0, -np.inf], "column 1", False),
        (jrbm.Categorical(1, 2), [-np.inf, -np.inf], "column 0", False),
    ],
)
def test_bad_models(layer, bias, message, is_shape):
    params = jrbm.RBM(jnp.ones((2, 1)), bias, [0], layer)
    with pytest.raises(ValueError, match=message):
        jrbm.log_partition(params)
    if not is_shape:
        assert np.isnan(jax.jit(jrbm.log_partition)(params))
