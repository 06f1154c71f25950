"""What only huge sums would show, tested on the tiler's parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import jrbm
from jrbm import _enumerate, _kernels, _tiles
from tests import oracle
from tests.oracle import assert_close


def test_the_running_sum_keeps_growing():
    def step(_, tally):
        tally, weights = _tiles.weigh(tally, jnp.full(1, 300.3))
        return _tiles.add(tally, weights.sum())

    tally = jax.lax.fori_loop(0, 2**25, step, _tiles.empty_tally(jnp.zeros(())))
    assert_close(tally.scale + np.log(tally.sums), 300.3 + 25 * np.log(2), atol=1e-4)


@pytest.mark.parametrize("num_units", [40, 50])
def test_tiles_at_the_far_end_of_a_huge_range(num_units):
    params = oracle.random_model(50, num_units, 0.2)
    tiling = _tiles.choose_tiling(params.weights.shape, on_cpu=True)
    plan = _kernels.make_plan(params, tiling, "auto")
    w, b, c = oracle.arrays(params)
    size = 2**num_units // tiling.num_tiles
    tally, expected = _tiles.empty_tally(jnp.zeros(())), []
    for tile in (tiling.num_tiles // 2 + 1, tiling.num_tiles - 1):
        numbers = tile * size + np.arange(size, dtype=np.int64)
        h = (numbers[:, None] >> np.asarray(plan.hidden_places)) & 1
        expected.append(h @ c + np.logaddexp(0, b + h @ w.T).sum(1))
        tally = jax.jit(_enumerate.add_weights)(plan, jnp.int32(tile), tally)
    assert_close(tally.scale + np.log(tally.sums), logsumexp(expected), rtol=2e-6)


def kernel_for(params):
    return _kernels.make_plan(
        params, _tiles.choose_tiling(params.weights.shape[-2:], True), "auto"
    ).kernel


def test_the_kernel_follows_the_weights():
    models = [oracle.random_model(131, 12, scale) for scale in (1, 6, 30)]
    assert [kernel_for(params) for params in models] == [0, 1, 2]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *models[:2])
    assert jax.vmap(kernel_for, out_axes=None)(batch) == 1


def test_the_stiff_reference_model_takes_the_fastest_kernel(reference):
    assert kernel_for(jrbm.load(reference / "mnist_784x20_stiff.safetensors")) == 0


def test_the_tiles_of_accelerators_give_the_same_answers():
    params = oracle.random_model(131, 13, 0.5)
    plan = _kernels.make_plan(params, _tiles.choose_tiling((131, 13), on_cpu=False), "auto")
    log_z, means = _enumerate._sum_moments(plan, _enumerate.Options())
    expected, moments = oracle.summed(params)
    assert_close(log_z, expected, rtol=2e-6)
    assert_close(means.visible_hidden, moments[0])
