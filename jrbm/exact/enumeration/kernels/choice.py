"""A tile's log weights and their gradient, by the fastest kernel that is exact for the model."""

from typing import Any, TypeAlias

from jrbm.exact.enumeration.kernels import direct, quadratic, split
from jrbm.exact.enumeration.tiles import Limits
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.compiling import host_or_jit

# What a plan can be made for. An RBM has its hidden layer listed.
Model: TypeAlias = RBM | quadratic.QuadraticForm

# A smaller sum is done before a tuned kernel has made its tables.
_LEAST_TERMS, _LEAST_UNITS = 2**18, 9


@host_or_jit(static_argnums=(1, 2, 3))
def make_plan(model: Model, method: str, limits: Limits, num_devices: int) -> Any:
    """`method` is a user's, or `"states"` for the fastest plan that weighs each state alone."""
    if isinstance(model, quadratic.QuadraticForm):
        return quadratic.make_plan(model, limits, num_devices)
    (width, count), plain = model.weights.shape, direct.make_plan(model, limits, num_devices)
    is_large = count >= _LEAST_UNITS and width << count >= _LEAST_TERMS
    if method == "direct" or not is_large or not model.hidden_layer.layout.is_binary:
        return plain
    if method == "auto" and model.layer.layout.is_linear:
        return quadratic.make_plan(model, limits, num_devices)
    if xp.is_host(model) and num_devices == 1 and plain.suits_host():
        return plain
    return split.make_plan(model, limits, num_devices) or plain
