"""Which kernel a model gets, so that a test can show that it reaches the one that it names."""

import jax
import jax.numpy as jnp

from jrbm.exact.enumeration import tiles
from jrbm.exact.enumeration.kernels.choice import make_plan
from jrbm.exact.options import Options
from jrbm.exact.preparation import prepare
from jrbm.exact.solver import enumerating_solver


def kernel_of(params, *, is_traced=False, method="auto", num_devices=1):
    """The name of its plan, or those of the parts that are no fallback."""
    model = enumerating_solver(prepare(params, None).params, Options()).with_listed_as_hidden()

    def plan_for(model):
        return make_plan(model, method, tiles.CPU, num_devices)

    if is_traced:
        plan = jax.eval_shape(plan_for, jax.tree.map(jnp.asarray, model))
    else:
        plan = plan_for(model)
    names = {type(part).__name__ for part in getattr(plan, "parts", [plan])}
    return " ".join(sorted(names - {"Leftovers"}))
