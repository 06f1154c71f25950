"""What only huge sums would show, tested on single tiles and on plans."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler
from scipy.special import logsumexp

import jrbm
from jrbm.exact.enumeration import sums, tiles
from jrbm.exact.enumeration.kernels.binary import IN_PAIRS, IN_RUNS, NO_FACTORS
from jrbm.exact.enumeration.kernels.choice import make_plan
from jrbm.exact.enumeration.running_sum import RunningSum
from tests import oracle
from tests.kernels import kernel_of, plan_of
from tests.oracle import assert_close

pytestmark = pytest.mark.slow


def plan_for(params, limits=tiles.CPU):
    """Returns the plan for a model as it stands, with no centring."""
    return make_plan(params, "auto", limits, 1)


def test_the_running_sum_keeps_growing():
    def step(_, total):
        total, weights = total.rescaled_for(jnp.full(1, 300.3))
        return total.add(weights.sum())

    total = jax.lax.fori_loop(0, 2**25, step, RunningSum.empty(np.float32))
    assert_close(total.scale + np.log(total.sums[0]), 300.3 + 25 * np.log(2), atol=1e-4)


@pytest.mark.parametrize("num_units", [40, 50])
@pytest.mark.runs_long
def test_tiles_at_the_far_end_of_a_huge_range(num_units):
    params = oracle.random_model(50, num_units, 0.2)
    plan = plan_for(params)
    tiling = plan.tiling
    w, b, c = oracle.arrays(params)
    size = 2**num_units // tiling.num_tiles
    total = RunningSum.empty(np.float32)
    expected = []
    for tile in (tiling.num_tiles // 2 + 1, tiling.num_tiles - 1):
        for numbers in np.split(tile * size + np.arange(size, dtype=np.int64), 256):
            h = np.float64((numbers[:, None] >> np.asarray(plan.unit_places)) & 1)
            expected.append(h @ c + oracle.softplus(b + h @ w.T).sum(1))
        total = jax.jit(sums.add_weight)(plan, jnp.int32(tile), total)
    assert_close(total.scale + np.log(total.sums[0]), logsumexp(expected), rtol=2e-6)


def test_a_lone_tile_stores_none_of_its_kernels_terms(monkeypatch):
    programs = []
    compile_program = compiler.backend_compile_and_load

    def compile_and_keep(*args, **options):
        programs.append(compile_program(*args, **options))
        return programs[-1]

    monkeypatch.setattr(compiler, "backend_compile_and_load", compile_and_keep)
    params = oracle.random_model(200, 14, 0.3)
    assert kernel_of(params) in ("Factored", "Fused")
    assert plan_of(params).tiling.num_tiles == 1
    assert_close(jrbm.moments(params).visible_hidden, oracle.summed(params)[1][0])
    stored = max(program.get_compiled_memory_stats().temp_size_in_bytes for program in programs)
    bytes_of_all_terms = 4 * 200 * 2**14
    assert stored < bytes_of_all_terms


def work_for(params):
    """Returns the form of the factored kernel, and how many units it leaves to the slower one."""
    factored, *slower = plan_for(params).kernels
    num_left_out = sum((kernel.places < len(params.weights)).sum() for kernel in slower)
    return factored.form + 0, num_left_out


def test_the_work_rises_in_steps_with_the_weights():
    models = [oracle.random_model(131, 14, scale) for scale in (1, 4, 7, 300)]
    forms, left_out = np.transpose([work_for(params) for params in models])
    assert forms.tolist() == [IN_RUNS, IN_PAIRS, IN_PAIRS, NO_FACTORS]
    assert left_out[0] == left_out[1] == 0 < left_out[2] < 65 < left_out[3]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    form_of_batch, left_out_in_batch = jax.vmap(work_for, out_axes=(None, 0))(batch)
    assert form_of_batch == IN_PAIRS
    assert left_out_in_batch.tolist() == left_out.tolist()


def test_the_stiff_reference_model_takes_the_fastest_kernel(reference):
    params = jrbm.load(reference / "mnist_784x20_stiff.safetensors")
    assert work_for(params) == (IN_RUNS, 0)
    (fused,) = plan_for(params, tiles.ACCELERATOR).kernels
    assert fused.is_factored


@pytest.mark.parametrize(("fused", "kernel"), [(0, "Factored"), (1, "Fused")])
def test_the_tiles_of_accelerators_give_the_same_answers(fused, kernel, monkeypatch):
    limits = tiles.ACCELERATOR._replace(fused=fused)
    shape = ",".join(f"{name}={value}" for name, value in limits._asdict().items())
    monkeypatch.setenv("JRBM_TILES", shape)
    params = oracle.random_model(131, 14, 0.5)
    assert kernel_of(params) == kernel
    assert fused or plan_of(params).kernels[0].lanes == 128
    log_z, gradient = jax.value_and_grad(jrbm.log_partition)(params)
    expected, moments = oracle.summed(params)
    assert_close(log_z, expected, rtol=2e-6)
    oracle.assert_fields_close(gradient, moments)
