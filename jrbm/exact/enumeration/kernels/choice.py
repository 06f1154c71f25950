"""The choice of the fastest kernel for a model, whose hidden layer is the one to be listed.

| Plan | Lists | Sums out |
|---|---|---|
| `quadratic.py` | binary units | Gaussian columns alone, or nothing for a `QuadraticForm` |
| `split.py` | binary units | any mix of binary, categorical and Gaussian columns |
| `direct.py` | any discrete layer | any layer |

The choice depends on shapes and kinds of layer alone. So a model has the same tiles whether it is
concrete or traced, and `jit` changes no draw.
"""

from typing import TypeAlias, cast

from jrbm.exact.enumeration.kernels import direct, quadratic, split
from jrbm.exact.enumeration.kernels.plan import Plan
from jrbm.exact.enumeration.tiles import Limits
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.compiling import host_or_jit

Model: TypeAlias = RBM | quadratic.QuadraticForm

# A smaller sum is done before a fast kernel has made its tables.
_LEAST_TERMS = 2**18
_LEAST_UNITS = 9


@host_or_jit(static_argnums=(1, 2, 3))
def make_plan(model: Model, method: str, limits: Limits, num_devices: int) -> Plan:
    """Returns the plan for a sum over a model's hidden states.

    Args:
        model: A checked and centred model, with finite biases.
        method: `"auto"` takes the fastest plan, `"states"` the fastest that gives each state a
            weight of its own, and `"direct"` the plain formula.
        limits: The shape of tile that suits the platform.
        num_devices: How many will share the tiles.
    """
    if isinstance(model, quadratic.QuadraticForm) or _suits_quadratic(model, method):
        is_plain = method != "auto"
        # It lacks two methods of a `Plan`, which are called only for an RBM with `method="states"`.
        return cast(Plan, quadratic.make_plan(model, limits, num_devices, is_plain))

    direct_plan = direct.make_plan(model, limits, num_devices)
    if method == "direct" or not _repays_tables(model):
        return direct_plan
    tiling = split.choose_tiling(model, limits, num_devices)
    if tiling is None:
        return direct_plan
    in_numpy = xp.is_host(model) and num_devices == 1 and direct_plan.suits_host()
    return split.make_plan(model, tiling, is_plain=in_numpy)


def _suits_quadratic(model: RBM, method: str) -> bool:
    return method == "auto" and model.layer.layout.is_linear and _repays_tables(model)


def _repays_tables(model: RBM) -> bool:
    """Whether the listed units are binary, and the sum is long enough for a fast kernel."""
    num_features, num_units = model.weights.shape
    is_long = num_units >= _LEAST_UNITS and num_features * 2**num_units >= _LEAST_TERMS
    return is_long and model.hidden_layer.layout.is_binary
