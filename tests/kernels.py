"""Which kernel a model gets, so that a test can show that it reaches the one that it names."""

import jax
import jax.numpy as jnp

from jrbm.exact.enumeration import tiles
from jrbm.exact.enumeration.kernels.choice import make_plan
from jrbm.exact.given import nothing_known
from jrbm.exact.solver import prepare


def kernel_of(params, *, is_traced=False, method="auto", num_devices=1):
    """The name of its plan, or those of the parts that are no fallback."""
    frame, options = prepare(params, None, 50, None, False)
    model = nothing_known(frame, options).total.sides()

    def plan_for(model):
        return make_plan(model, method, tiles.CPU, num_devices)

    plan = (
        jax.eval_shape(plan_for, jax.tree.map(jnp.asarray, model)) if is_traced else plan_for(model)
    )
    names = {type(part).__name__ for part in getattr(plan, "parts", [plan])}
    return " ".join(sorted(names - {"Leftovers"}))
