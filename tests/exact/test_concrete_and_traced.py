"""The planner runs in NumPy or inside a program. Either way the answer is the same."""

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jrbm
from tests import oracle
from tests.joint import Joint
from tests.kernels import kernel_of
from tests.oracle import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.runs_long]

# Each is just too long a sum for NumPy, unless its kernel runs there too.
KERNELS = {
    "direct": ("Direct", "b" * 9, [3, "b", "b", 4]),
    "rectified": ("Direct", "b" * 10, "rd" * 40),
    "binary": ("Factored", "b" * 131, "b" * 14),
    "categorical": ("Products", "b" * 14, [5] * 27),
    "gaussian": ("Cube", "g" * 70, "b" * 14),
    "mixed": ("Factored Products Quadratic", ["g", 3, "b", 6, "b", 1] * 11, "b" * 14),
}
traced = jax.jit(jrbm.log_partition)


@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=12)
@given(log_scale=st.floats(-2, 1.5), seed=st.integers(0, 1000))
def test_a_concrete_call_and_a_traced_one_agree(name, log_scale, seed):
    kernel, *kinds = KERNELS[name]
    params = Joint(*kinds, 10**log_scale, seed).params
    assert kernel_of(params) == kernel_of(params, is_traced=True) == kernel
    concrete = float(jrbm.log_partition(params))
    assert_close(traced(params), concrete, oracle.tolerance(params, concrete))
