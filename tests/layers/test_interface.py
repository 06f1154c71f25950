"""What every kind of unit must satisfy. A new kind joins `LAYERS`."""

import jax
import numpy as np
import pytest

import jrbm
from jrbm.layers.standardisation import CastStates, to_features, to_states
from jrbm.runtime import random
from tests.joint import KINDS, Joint, Truth
from tests.oracle import assert_close

LAYERS = [jrbm.Binary(3), *(Truth(kinds, 1).params.visible for kinds in KINDS.values())]
LAYERS += [Joint("b", kinds).params.hidden for kinds in ("rrr", "ddd", ["d", 3, "r", "g"])]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__),
]


def can_be_visible(layer):
    return layer.layout.may_be_visible


def inputs(layer, seed=0):
    return np.float32(np.random.default_rng(seed).normal(size=layer.num_features))


def test_the_mean_is_the_slope_of_the_normaliser(layer):
    x, other = inputs(layer), inputs(layer, 1)
    assert_close(layer.mean(x), jax.jit(jax.grad(lambda x: layer.normaliser(x).sum()))(x))
    assert_close(layer.variance(x), np.diag(jax.jit(jax.jacfwd(lambda x: layer.mean(x)))(x)))
    assert_close(layer.normaliser_change(x, other), layer.normaliser(other) - layer.normaliser(x))
    assert_close(layer.mean(layer.inputs_for(layer.mean(x), 0)), layer.mean(x))
    if can_be_visible(layer):  # Only a hole or a kernel's padding is ever blank.
        assert_close(layer.normaliser(layer.layout.blank_bias(np.float32)), 0)


def test_draws_are_states_with_the_right_mean_and_entropy(layer):
    x, count = inputs(layer), 100_000
    v = layer.draw(random.spawn(random.seed_from(jax.random.key(0)), count), np.tile(x, (count, 1)))
    assert layer.is_valid(to_states(layer, v)).all()
    assert_close(to_features(layer, CastStates(to_states(layer, v))), v)
    assert_close(v.mean(0), layer.mean(x), atol=0.015)
    surprise = layer.normaliser(x).sum() - (v @ x).mean()
    assert_close(layer.normaliser(x).sum() - x @ layer.mean(x), surprise, atol=0.03)


def test_recentring_takes_out_a_huge_bias_and_changes_no_probability(layer):
    bias, x = inputs(layer, 1), inputs(layer)
    bias[[0, -1]] = 30
    shift, sign, new_bias, offset = layer.recentre(bias - 1, np.ones_like(bias), bias - 3)
    assert new_bias.max() < 5 or not can_be_visible(layer)
    assert_close(shift + sign * layer.mean(new_bias + sign * x), layer.mean(bias + x))
    before, after = layer.normaliser(bias + x).sum(), layer.normaliser(new_bias + sign * x).sum()
    assert_close(after + offset + shift @ x, before, rtol=1e-6)


def test_a_model_keeps_its_layer_through_training(layer):
    sides = ["visible", "hidden"] if can_be_visible(layer) else ["hidden"]
    for side in sides:
        layers = (layer, 2) if side == "visible" else (2, layer)
        params = jrbm.init(jax.random.key(0), *layers)
        rows = np.zeros((1, params.layer.num_columns))
        result = jrbm.fit(jax.random.key(0), params, rows, num_steps=0)
        assert jax.tree.structure(getattr(result.params, side)) == jax.tree.structure(layer)
