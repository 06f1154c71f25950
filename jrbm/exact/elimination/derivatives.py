"""Traced log Z and marginals, with derivatives of any order and in any mode, in bounded memory.

The marginals are the gradient of log Z. Their derivative along some directions is linear in each
direction, and as a derivative of one number it is symmetric in them and in its result. So

- its forward derivative is a sum of such derivatives, with one direction added or replaced;
- its transpose in a direction is itself, with the cotangent in that direction's place.

As a JAX primitive with those two rules, it turns reverse mode into forward derivatives too, and no
step of a loop is ever stored. `runtime/linear_map.py` does that for one order alone, and a
`custom_jvp` may be lost when a scan around it is differentiated. A primitive is also traced only
when it is lowered, and so with the blocks of the platform that it will run on.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jrbm.exact.elimination import traced
from jrbm.exact.elimination.blocks import Schedule, make_schedule
from jrbm.exact.elimination.plan import Plan
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import jit
from jrbm.runtime.machine import default_device

# Under `vmap`, larger sums take their turns, so that memory does not grow with the batch.
_MOST_TERMS_SIDE_BY_SIDE = 2**16

# It takes the point and the directions, which all have one shape. Any axes before the last are a
# batch. With no direction it gives log Z too, broadcast to that shape, or with `only_log_z`
# nothing else.
_primitive = core.Primitive("marginals_along")
_primitive.multiple_results = True


def log_z(plan: Plan, log_factors: Array) -> jax.Array:
    """As `traced.log_z`, with derivatives of any order."""
    (value,) = _bind(plan, log_factors, only_log_z=True)
    return value[0]


def log_z_and_marginals(plan: Plan, log_factors: Array) -> tuple[jax.Array, jax.Array]:
    """As `traced.marginals`, with derivatives of any order."""
    marginals, value = _bind(plan, log_factors)
    return value[0], marginals


def marginals_along(plan: Plan, log_factors: Array, *directions: Array) -> jax.Array:
    """Returns the derivative of the marginals along each of the `directions` in turn."""
    (derivative,) = _bind(plan, log_factors, *directions)
    return derivative


def _bind(plan: Plan, *arrays: Array, only_log_z: bool = False) -> list[jax.Array]:
    if jax.sharding.get_abstract_mesh().manual_axes:
        # Inside a caller's `shard_map`, this makes each array vary over devices as any other does.
        ones = math.prod(jnp.ones_like(array) for array in arrays)
        arrays = tuple(array * ones for array in arrays)
    return _primitive.bind(*arrays, plan=plan, only_log_z=only_log_z)


def _sum(schedule: Schedule, log_factors: Array) -> list[Array]:
    return [jnp.broadcast_to(traced.log_z(schedule, log_factors), log_factors.shape)]


def _differentiate(schedule: Schedule, log_factors: Array, *directions: Array) -> list[Array]:
    if not directions:
        value, marginals = traced.marginals(schedule, log_factors)
        return [marginals, jnp.broadcast_to(value, marginals.shape)]
    first, *others = directions
    _, changes = jax.jvp(
        lambda point: _differentiate(schedule, point, *others), [log_factors], [first]
    )
    return [changes[0]]


@partial(jit, static_argnums=1)
def _evaluate_batch(schedule: Schedule, only_log_z: bool, *arrays: Array) -> list[Array]:
    function: Callable[..., list[Array]] = partial(_sum if only_log_z else _differentiate, schedule)
    if schedule.plan.terms > _MOST_TERMS_SIDE_BY_SIDE:
        function = sequential_vmap(function)
    for _ in arrays[0].shape[:-1]:
        function = jax.vmap(function)
    return function(*arrays)


def _evaluate(*arrays: Array, plan: Plan, only_log_z: bool, is_cpu: bool) -> list[Array]:
    return _evaluate_batch(make_schedule(plan, is_cpu=is_cpu), only_log_z, *arrays)


def _evaluate_at_once(*arrays: Array, **options: Any) -> list[Array]:
    return _evaluate(*arrays, **options, is_cpu=default_device().platform == "cpu")


def _result_types(log_factors: Any, *directions: Any, plan: Plan, only_log_z: bool) -> list[Any]:
    return [log_factors] if directions or only_log_z else [log_factors, log_factors]


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], *, plan: Plan, only_log_z: bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    results = _bind(plan, *arrays)
    if only_log_z:
        marginals, value = results
        return [value], [_change_of_log_z(marginals, tangents[0])]
    terms = []
    for index, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero):
            continue
        # A change of the point is one more direction, and that of a direction takes its place.
        kept = [array for place, array in enumerate(arrays) if place == 0 or place != index]
        terms.append(marginals_along(plan, *kept, tangent))
    changes = [sum(terms[1:], start=terms[0])]
    if len(arrays) == 1:
        changes.append(_change_of_log_z(results[0], tangents[0]))
    return results, changes


def _change_of_log_z(marginals: jax.Array, tangent: Array) -> jax.Array:
    return jnp.broadcast_to((marginals * tangent).sum(-1, keepdims=True), marginals.shape)


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, plan: Plan, only_log_z: bool
) -> list[jax.Array | None]:
    known = [array for array in arrays if not ad.is_undefined_primal(array)]
    image = marginals_along(plan, *known, ad.instantiate_zeros(cotangents[0]))
    return [image if ad.is_undefined_primal(array) else None for array in arrays]


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, plan: Plan, only_log_z: bool
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    batches = [batching.bdim_at_front(array, axis, size) for array, axis in pairs]
    results = _bind(plan, *batches, only_log_z=only_log_z)
    return results, [0] * len(results)


_primitive.def_impl(_evaluate_at_once)
_primitive.def_abstract_eval(_result_types)
mlir.register_lowering(_primitive, mlir.lower_fun(partial(_evaluate, is_cpu=False)))
mlir.register_lowering(_primitive, mlir.lower_fun(partial(_evaluate, is_cpu=True)), platform="cpu")
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
