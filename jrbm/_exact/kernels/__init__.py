"""A tile's log weights and their gradient, by the fastest kernel that is exact for the model."""

from typing import Any

import numpy as np

from jrbm._base import jit_light
from jrbm._exact.kernels import direct, gaussian, split
from jrbm._exact.kernels.direct import log_weight
from jrbm._exact.kernels.plan import Plan, Sides
from jrbm._exact.tiles import Limits

# A smaller sum is done before a tuned kernel has made its tables.
_LEAST_TERMS, _LEAST_UNITS = 2**18, 9


@jit_light(static_argnums=(1, 2, 3))
def make_plan(model: Sides, method: str, limits: Limits, num_devices: int) -> Any:
    """`method` is a user's, or `"states"` for the fastest plan that weighs each state alone."""
    width, count = model.weights.shape
    is_large = count >= _LEAST_UNITS and width << count >= _LEAST_TERMS
    if method != "direct" and is_large and model.listed.is_binary:
        if method == "auto" and np.isinf(model.summed.sizes).all():
            return gaussian.make_plan(model, limits, num_devices)
        if (plan := split.make_plan(model, limits, num_devices)) is not None:
            return plan
    return direct.make_plan(model, limits, num_devices)
