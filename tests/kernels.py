"""Which kernel a model gets, so that a test can show that it reaches the one that it names."""

import jax
import jax.numpy as jnp

from jrbm.exact.enumeration.kernels.choice import make_plan
from jrbm.exact.enumeration.kernels.split import SplitPlan
from jrbm.exact.options import Options
from jrbm.exact.preparation import check_and_centre
from jrbm.exact.solver import enumerating_solver


def plan_of(params, *, is_traced=False, method="auto", num_devices=1):
    """Returns a model's plan on a CPU, under any `JRBM_TILES`. A traced one has no values."""
    options = Options().for_platform("cpu")
    centred = check_and_centre(params, None).params
    model = enumerating_solver(centred, options).with_listed_as_hidden()

    def plan_for(model):
        return make_plan(model, method, options.limits, num_devices)

    if is_traced:
        return jax.eval_shape(plan_for, jax.tree.map(jnp.asarray, model))
    return plan_for(model)


def kernel_of(params, **options):
    """Returns `"Direct"`, `"Quadratic"`, or the names of a split plan's kernels, less fallbacks."""
    plan = plan_of(params, **options)
    if not isinstance(plan, SplitPlan):
        return type(plan).__module__.rpartition(".")[2].capitalize()
    names = {type(kernel).__name__.removesuffix("Kernel") for kernel in plan.kernels}
    return " ".join(sorted(names - {"OutOfRange"}))
