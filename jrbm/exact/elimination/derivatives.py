"""Derivatives of the marginals, of any order and in any mode, in bounded memory.

The marginals are the gradient of log Z. Their derivative along some directions is linear in each
direction, and as a derivative of one number it is symmetric in them and in its result. So

- its forward derivative is a sum of such derivatives, with one direction added or replaced;
- its transpose in a direction is itself, with the cotangent in that direction's place.

As a JAX primitive with those two rules, it turns reverse mode into forward derivatives too, and no
step of a loop is ever stored. `runtime/linear_map.py` does that for one order alone, and a
`custom_jvp` may be lost when a scan around it is differentiated.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jrbm.exact.elimination import traced
from jrbm.exact.elimination.plan import Plan
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import jit

Result = TypeVar("Result")

# Under `vmap`, larger sums take their turns, so that memory does not grow with the batch.
_MOST_TERMS_SIDE_BY_SIDE = 2**16

# It takes the point and the directions, which all have one shape. Any axes before the last are a
# batch. With no direction it gives log Z too, broadcast to that shape.
_primitive = core.Primitive("marginals_along")
_primitive.multiple_results = True


def log_z_and_marginals(plan: Plan, log_factors: Array) -> tuple[jax.Array, jax.Array]:
    """As `traced.marginals`, with derivatives of any order."""
    marginals, log_z = _bind(plan, log_factors)
    return log_z[0], marginals


def marginals_along(plan: Plan, log_factors: Array, *directions: Array) -> jax.Array:
    """Returns the derivative of the marginals along each of the `directions` in turn."""
    (derivative,) = _bind(plan, log_factors, *directions)
    return derivative


def in_turn_if_large(plan: Plan, function: Callable[..., Result]) -> Callable[..., Result]:
    """Returns `function`, which under `vmap` runs in a loop if the plan's tables are large."""
    return sequential_vmap(function) if plan.terms > _MOST_TERMS_SIDE_BY_SIDE else function


def _bind(plan: Plan, *arrays: Array) -> list[jax.Array]:
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Inside a caller's `shard_map`, this makes each array vary over devices as any other does.
        ones = math.prod(jnp.ones_like(array) for array in arrays)
        arrays = tuple(array * ones for array in arrays)
    return _primitive.bind(*arrays, plan=plan)


def _differentiate(plan: Plan, log_factors: Array, *directions: Array) -> list[Array]:
    if not directions:
        log_z, marginals = traced.marginals(plan, log_factors)
        return [marginals, jnp.broadcast_to(log_z, marginals.shape)]
    first, *others = directions
    _, changes = jax.jvp(lambda point: _differentiate(plan, point, *others), [log_factors], [first])
    return [changes[0]]


@jit
def _differentiate_batch(plan: Plan, *arrays: Array) -> list[Array]:
    function = in_turn_if_large(plan, partial(_differentiate, plan))
    for _ in arrays[0].shape[:-1]:
        function = jax.vmap(function)
    return function(*arrays)


def _evaluate(*arrays: Array, plan: Plan) -> list[Array]:
    return _differentiate_batch(plan, *arrays)


def _result_types(log_factors: Any, *directions: Any, plan: Plan) -> list[Any]:
    return [log_factors] if directions else [log_factors, log_factors]


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], *, plan: Plan
) -> tuple[list[jax.Array], list[jax.Array]]:
    results = _bind(plan, *arrays)
    terms = []
    for index, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero):
            continue
        # A change of the point is one more direction, and that of a direction takes its place.
        kept = [array for place, array in enumerate(arrays) if place == 0 or place != index]
        terms.append(marginals_along(plan, *kept, tangent))
    changes = [sum(terms[1:], start=terms[0])]
    if len(arrays) == 1:
        slope = (results[0] * tangents[0]).sum(-1, keepdims=True)
        changes.append(jnp.broadcast_to(slope, results[0].shape))
    return results, changes


def _transpose(cotangents: Sequence[Any], *arrays: Any, plan: Plan) -> list[jax.Array | None]:
    known = [array for array in arrays if not ad.is_undefined_primal(array)]
    image = marginals_along(plan, *known, ad.instantiate_zeros(cotangents[0]))
    return [image if ad.is_undefined_primal(array) else None for array in arrays]


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, plan: Plan
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    results = _bind(plan, *[batching.bdim_at_front(array, axis, size) for array, axis in pairs])
    return results, [0] * len(results)


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_result_types)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
