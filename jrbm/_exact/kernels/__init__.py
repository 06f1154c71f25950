"""A tile's log weights and their gradient, by the fastest kernel that is exact for the model."""

import jax

from jrbm._exact.kernels import direct, split
from jrbm._exact.kernels.plan import Plan, Sides
from jrbm._exact.tiles import Limits


@jax.jit(static_argnums=(1, 2, 3))
def make_plan(model: Sides, method: str, limits: Limits, num_devices: int) -> Plan:
    if method == "auto" and (plan := split.make_plan(model, limits, num_devices)) is not None:
        return plan
    return direct.make_plan(model, limits, num_devices)
