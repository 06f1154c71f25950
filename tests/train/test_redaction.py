"""No result and no checkpoint holds a training row, and a run goes on as if they did."""

import dataclasses
import pickle

import chex
import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jrbm

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
ADAM = optax.adam(0.01)
RANDOM = np.random.default_rng(0)
ROWS = np.c_[RANDOM.normal(50, 3, (30, 4)), RANDOM.integers(3, size=30)].astype(np.float32)
OBSERVED = RANDOM.random(ROWS.shape) < 0.8
# With these units the features are the states, so a chain at a row holds its very numbers.
START = jrbm.init(KEY, jrbm.Mixed(jrbm.Gaussian(4), jrbm.Categorical(1, 3)), 3)
START = START.replace(visible_bias=np.float32([50, 50, 50, 50, 0, 0, 0]))
NUMBERS = ROWS[:, :4][OBSERVED[:, :4]]


def train(params=START, key=KEY, **options):
    options = {"method": "pcd", "observed": OBSERVED, "gibbs_steps": 1} | options
    return jrbm.fit(key, params, ROWS, optimizer=ADAM, callback_every=2, **options)


def count_cells(content):
    """Returns how many of the table's known numbers stand in those bytes."""
    return sum(number.tobytes() in content for number in NUMBERS)


@pytest.mark.parametrize("method", ["pcd", "tempered"])
@pytest.mark.parametrize("num_steps", [0, 1, 4])
def test_no_known_cell_is_kept(method, num_steps, tmp_path):
    seen = []
    path = tmp_path / "run"
    result = train(method=method, num_steps=num_steps, checkpoint=path, callback=seen.append)
    assert count_cells(pickle.dumps(ROWS)) == len(NUMBERS)
    assert count_cells(pickle.dumps([result, seen])) == 0
    assert count_cells(path.read_bytes()) == 0
    (guesses,) = (array for array in load_file(path).values() if array.shape == ROWS.shape)
    np.testing.assert_array_equal(guesses, result.state.guesses)
    for column, is_known in zip(guesses.T, OBSERVED.T, strict=True):
        assert len(set(column[is_known])) == 1


def test_a_traced_run_keeps_no_known_cell_and_goes_on():
    @jax.jit
    def run():
        blank = train(num_steps=0)
        return blank, train(blank.params, jax.random.key(1), state=blank.state, num_steps=4)

    blank, result = run()
    assert count_cells(pickle.dumps([blank, result])) == 0
    chex.assert_trees_all_close(result.params, train(num_steps=4).params, atol=1e-3)


@pytest.mark.parametrize("first_steps", [0, 2])
def test_two_parts_equal_one_whole(first_steps):
    first = train(num_steps=first_steps)
    second = train(first.params, jax.random.key(1), state=first.state, num_steps=4 - first_steps)
    whole = train(num_steps=4)
    chex.assert_trees_all_equal((second.params, second.state), (whole.params, whole.state))


def test_a_checkpoint_with_holes_ends_where_an_unbroken_run_does(tmp_path):
    path = tmp_path / "run"
    assert train(num_steps=6, checkpoint=path, callback=lambda _: True).step == 2
    chex.assert_trees_all_equal(train(num_steps=6, checkpoint=path), train(num_steps=6))


def test_chains_that_the_caller_sets_are_used():
    blank = train(num_steps=0).state
    state = dataclasses.replace(blank, chains=np.ones_like(blank.chains))
    assert (train(state=state, num_steps=1).state.chains != train(num_steps=1).state.chains).any()
