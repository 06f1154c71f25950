"""log Z by enumeration, and its derivatives, all in bounded memory.

The hidden states are taken a *tile* at a time: a block of about a quarter of a million. A `Plan`
holds the tables of a kernel, and gives the log weights of any tile. JAX would differentiate the
loop by storing every tile. So each derivative is a sum of its own, and custom rules chain them:

| Derivative | Is | Taken by |
|---|---|---|
| first | the means of the features | one pass, which also gives log Z |
| second | a product with the Hessian | a forward derivative of that pass |
| third and later | | JAX's own rules, on the direct kernel |

A second derivative is a covariance. It stays accurate in a cold model because the derivatives of
the log weights are centred on those of the likeliest states: see `largest_log` in runtime/maths.py.
"""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import jax
from jax.tree_util import Partial

from jrbm.exact.enumeration.kernels.choice import Model
from jrbm.exact.enumeration.kernels.plan import Plan
from jrbm.exact.enumeration.loop import for_each_platform, plan_sum, sum_over_tiles
from jrbm.exact.enumeration.running_sum import RunningSum
from jrbm.exact.interface import inner_product
from jrbm.exact.options import Options
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.linear_map import linear_map
from jrbm.runtime.public import committed_device, on_device

AnyModel = TypeVar("AnyModel", bound=Model)


@partial(xp.custom_jvp, nondiff_argnums=(1,))
@for_each_platform
def log_z(model: Model, options: Options) -> Array:
    """Returns the log of the total weight of all the model's listed states."""
    plan = plan_sum(model, options)
    value, _ = sum_over_tiles(Partial(add_weight, plan), plan, options)
    return value


def add_weight(plan: Plan, tile: Array, total: RunningSum) -> RunningSum:
    """Adds the weight of one tile's states to a running sum."""
    total, weight = total.rescaled_for(plan.log_z(tile))
    return total.add(weight)


@log_z.defjvp
def _log_z_jvp(
    options: Options, primals: tuple[Model], tangents: tuple[Model]
) -> tuple[Array, Array]:
    # Outside `jit`, this is the first place where the arrays under a `grad` show their device.
    with on_device(committed_device(jax.tree.leaves(primals))):
        value, gradient = log_z_and_gradient(primals[0], options)
    return value, inner_product(gradient, tangents)


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def log_z_and_gradient(model: Model, options: Options) -> tuple[Array, Model]:
    """Returns log Z and its gradient, which for an RBM holds the means of `v·hᵀ`, `v` and `h`."""
    return _sum_gradient(model, options)


@for_each_platform
def _sum_gradient(model: AnyModel, options: Options) -> tuple[Array, AnyModel]:
    """As `log_z_and_gradient`, with no rule of its own, so that JAX differentiates its kernel."""
    plan = plan_sum(model, options)
    value, means = sum_over_tiles(Partial(_add_gradient, plan), plan, options, plan.zero_sums())
    return value, jax.tree.unflatten(jax.tree.structure(model), _gradient_leaves(plan, means))


@xp.checkpoint
def _add_gradient(plan: Plan, tile: Array, total: RunningSum) -> RunningSum:
    total, state_weights = total.rescaled_for(plan.log_weights(tile))
    # They are a table. Summed by rows first, it rounds less.
    tile_weight = state_weights.sum(1).sum()
    return total.add(tile_weight, plan.sums(tile, state_weights))


@host_or_jit
def _gradient_leaves(plan: Plan, means: object) -> list[Array]:
    return plan.gradient(means)


@log_z_and_gradient.defjvp
def _gradient_jvp(
    options: Options, primals: tuple[Model], tangents: tuple[Model]
) -> tuple[tuple[Array, Model], tuple[Array, Model]]:
    point, structure = jax.tree.flatten(primals[0])

    def hessian_times(method: str, *arrays: Array) -> Sequence[Array]:
        model = jax.tree.unflatten(structure, arrays[: len(point)])
        direction = jax.tree.unflatten(structure, arrays[len(point) :])
        return jax.tree.leaves(_hessian_times(model, options.replace(method=method), direction))

    # The fast kernels have forward derivatives alone. That is enough, as a Hessian is symmetric.
    fast = partial(hessian_times, options.method)
    plain = partial(hessian_times, "direct")
    product = linear_map(
        fast, transposed=fast, plain=plain, constants=point, vector=jax.tree.leaves(tangents)
    )
    with on_device(committed_device(point)):
        value, gradient = log_z_and_gradient(primals[0], options)
    changes = (inner_product(gradient, tangents), jax.tree.unflatten(structure, product))
    return (value, gradient), changes


@for_each_platform
def _hessian_times(model: AnyModel, options: Options, direction: AnyModel) -> AnyModel:
    _, (_, product) = jax.jvp(lambda point: _sum_gradient(point, options), (model,), (direction,))
    return product


@partial(xp.custom_jvp, nondiff_argnums=(1,))
@for_each_platform
def log_z_and_derivative(model: Model, options: Options, direction: Model) -> tuple[Array, Array]:
    """Returns log Z and its derivative along `direction`, in less time than the whole gradient."""

    # It is `log_z` without its rule, which would take the whole gradient.
    def value_at(point: Model) -> Array:
        plan = plan_sum(point, options)
        value, _ = sum_over_tiles(Partial(add_weight, plan), plan, options)
        return value

    return jax.jvp(value_at, (model,), (direction,))


@log_z_and_derivative.defjvp
def _derivative_jvp(
    options: Options, primals: tuple[Model, Model], tangents: tuple[Model, Model]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    def from_gradient(model: Model, direction: Model) -> tuple[Array, Array]:
        value, gradient = log_z_and_gradient(model, options)
        return value, inner_product(gradient, direction)

    return jax.jvp(from_gradient, primals, tangents)
