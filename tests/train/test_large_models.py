"""The step of a large model, which shares a product and skips idle jumps, on small ones."""

import jax
import numpy as np
import pytest

import jrbm
from benchmarks import solvable
from jrbm.mcmc import tempered
from jrbm.runtime import random
from jrbm.train import jumps, methods
from tests import oracle
from tests.released import runs
from tests.train.shared import KEY, SPY

pytestmark = pytest.mark.slow
# No other test has this many chains, and so none shares a program with these.
STILL = {"optimizer": SPY, "center": False, "num_chains": 101, "gibbs_steps": 2}


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(methods, "_WEIGHTS_OF_LARGE_MODEL", 0)


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("is_bimodal", [False, True])
@pytest.mark.filterwarnings("ignore:The model has lost a mode")
def test_the_mean_gradient_is_the_exact_one(is_bimodal):
    params = oracle.random_model(16, 16, 0.5)
    if is_bimodal:
        # Sweeps alone would keep half of the chains in the lighter mode.
        params = solvable.equal_weights(16, 1 + 1.5 / 256, -8)[0]
    rows = np.repeat([[0], [1]], 16, axis=1)
    total = jrbm.fit(KEY, params, rows, num_steps=199, batch_size=None, **STILL).state.optimizer

    weights, _, hidden_bias = oracle.arrays(params)
    h = 1 / (1 + np.exp(-(hidden_bias + rows @ weights)))
    in_data = rows.T @ h / 2, rows.mean(0), h.mean(0)
    expected = [a - b for a, b in zip(oracle.summed(params)[1], in_data, strict=True)]
    oracle.assert_fields_close(jax.tree.map(lambda x: x / 199, total), expected, atol=0.03)


@pytest.mark.usefixtures("all_are_large")
def test_a_checkpoint_from_a_run_with_momentum_resumes(tmp_path):
    path = tmp_path / "run"
    path.write_bytes((runs.FILES / "checkpoint-1.1-wide.safetensors").read_bytes())
    with pytest.raises(ValueError, match="another optimizer"):
        runs.train_wide(runs.wide_model(), num_steps=30, checkpoint=path, optimizer=SPY)
    seen = []
    runs.train_wide(runs.wide_model(), num_steps=30, checkpoint=path, callback=seen.append)
    assert [so_far.step for so_far in seen] == [20, 30]


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize(("gibbs_steps", "has_momentum"), [(1, True), (2, False)])
def test_an_early_gradient_gets_no_momentum(gibbs_steps, has_momentum):
    options = {"num_steps": 1, "num_chains": 3, "gibbs_steps": gibbs_steps}
    result = jrbm.fit(KEY, oracle.random_model(4, 3), np.eye(4), **options)
    _, adam = result.state.optimizer
    # After one step the moments are (1 - b1) times the gradient, and 0.001 times its square.
    share = abs(adam.mu.hidden_bias) / np.sqrt(1000 * adam.nu.hidden_bias)
    oracle.assert_close(share, np.full(3, 0.5 if has_momentum else 1), 1e-3)


@pytest.mark.parametrize(("num_modes", "is_tried"), [(1, True), (40, True), (10_000, False)])
def test_a_jump_is_tried_only_where_chains_share_their_modes(num_modes, is_tried):
    generator = np.random.default_rng(0)
    patterns = np.float32(generator.random((num_modes, 200)) < 0.5)
    v = patterns[generator.integers(num_modes, size=100)]
    params = oracle.random_model(200, 300, 0.5)
    half = tempered.draw_hidden(random.spawn(random.seed_from(KEY), 100), params, v)
    assert jumps._are_within_reach(params, half) == is_tried
