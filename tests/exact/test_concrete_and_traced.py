"""The planner runs in NumPy or inside a program. Either way, sums and draws are the same."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jrbm
from benchmarks.harness import compilations
from tests import oracle
from tests.joint import Joint
from tests.kernels import kernel_of, plan_of
from tests.oracle import assert_close

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
MIXED = ["g", 3, "b", 6, "b", 1]
# Each is just too long a sum for NumPy, unless its kernel runs there too.
KERNELS = {
    "direct": ("Direct", "b" * 9, [3, "b", "b", 4]),
    "rectified": ("Direct", "b" * 10, "rd" * 40),
    "binary": ("Factored", "b" * 131, "b" * 14),
    "categorical": ("Categorical", "b" * 14, [5] * 27),
    "gaussian": ("Quadratic", "g" * 70, "b" * 14),
    "mixed": ("Categorical Factored Gaussian", MIXED * 11, "b" * 14),
}
# The kernel of a concrete model, that of a traced one, and the two layers.
DRAWS = {
    "too small for tables": ("Direct", "Direct", "b" * 63, "b" * 12),
    "binary": ("Plain", "Factored", "b" * 64, "b" * 12),
    "too large for NumPy": ("Factored", "Factored", "b" * 131, "b" * 14),
    "visible listed": ("Plain", "Categorical", "b" * 12, [5] * 19),
    "mixed": ("Plain", "Categorical Factored Gaussian", MIXED * 5, "b" * 12),
    "gaussian": ("Quadratic", "Quadratic", "g" * 70, "b" * 12),
}
traced_log_partition = jax.jit(jrbm.log_partition)
traced_sample = jax.jit(jrbm.sample, static_argnums=2)


@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=12)
@given(log_scale=st.floats(-2, 1.5), seed=st.integers(0, 1000))
def test_a_concrete_call_and_a_traced_one_agree(name, log_scale, seed):
    kernel, visible, hidden = KERNELS[name]
    params = Joint(visible, hidden, 10**log_scale, seed).params
    assert kernel_of(params) == kernel_of(params, is_traced=True) == kernel
    concrete = float(jrbm.log_partition(params))
    assert_close(traced_log_partition(params), concrete, oracle.tolerance(params, concrete))


def assert_same_draws(params):
    concrete = jrbm.sample(KEY, params, 300)
    traced = traced_sample(KEY, params, 300)
    is_same_row = np.isclose(concrete, traced, atol=1e-3).all(1)
    # Rounding may move a coin across a boundary.
    assert is_same_row.mean() > 0.98


@pytest.mark.parametrize("name", DRAWS)
def test_jit_changes_no_draw(name):
    concrete_kernel, traced_kernel, visible, hidden = DRAWS[name]
    params = Joint(visible, hidden, 0.2).params
    assert kernel_of(params) == concrete_kernel
    assert kernel_of(params, is_traced=True) == traced_kernel
    assert_same_draws(params)


@pytest.mark.parametrize("seed", range(4))
def test_jit_changes_no_draw_where_all_units_tie(seed):
    params = Joint("b" * 64, "b" * 12, 0.3, seed).params
    shifted_copies = [np.roll(params.weights[:, 0], 5 * unit) for unit in range(12)]
    assert_same_draws(params.replace(weights=np.stack(shifted_copies, axis=1)))


@pytest.mark.parametrize(
    ("visible", "num_hidden"),
    [
        ("b" * 1100, 8),
        ("b" * 511, 9),
        ("b" * 512, 9),
        ("b" * 16, 14),
        ("b" * 110, 14),
        ("b" * 111, 14),
        ("b" * 17, 17),
        ([20] * 27, 10),
        (MIXED * 9, 13),
        ("g" * 70, 12),
    ],
    ids=lambda value: str(value if isinstance(value, int) else len(value)),
)
def test_the_tiles_are_the_same_on_both_sides_of_each_threshold(visible, num_hidden):
    params = Joint(visible, "b" * num_hidden).params
    for method in ("auto", "states"):
        concrete = plan_of(params, method=method)
        assert concrete.tiling == plan_of(params, method=method, is_traced=True).tiling


@pytest.mark.parametrize("visible", ["b" * 65, MIXED * 6], ids=["binary", "mixed"])
def test_a_small_concrete_sum_compiles_nothing(visible):
    params = Joint(visible, "b" * 12).params
    assert kernel_of(params) == "Plain"
    assert not compilations(jrbm.log_partition, params)
    assert not compilations(jrbm.moments, params)
    assert not compilations(jrbm.sample, KEY, params, 300)
