"""Derivatives of the marginals, of any order and in any mode, in bounded memory.

The marginals are the gradient of log Z. Their derivative along some directions is linear in each
direction, and as a derivative of one number it is symmetric in them and in its result. So

- its forward derivative is a sum of such derivatives, with one direction added or replaced;
- its transpose in a direction is itself, with the cotangent in that direction's place.

As a JAX primitive with those two rules, it turns reverse mode into forward derivatives too, and no
step of a loop is ever stored. `runtime/linear_map.py` does that for one order alone.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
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

_primitive = core.Primitive("marginals_along")


def marginals_along(plan: Plan, log_factors: Array, *directions: Array) -> jax.Array:
    """Returns the derivative of the marginals along each of the `directions` in turn.

    All arrays have one shape. Any axes before the last are a batch.
    """
    # Inside a caller's `shard_map`, the arrays may differ in how they vary over devices.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return _evaluate(log_factors, *directions, plan=plan)
    return _primitive.bind(log_factors, *directions, plan=plan)


def in_turn_if_large(plan: Plan, function: Callable[..., Result]) -> Callable[..., Result]:
    """Returns `function`, which under `vmap` runs in a loop if the plan's tables are large."""
    return sequential_vmap(function) if plan.terms > _MOST_TERMS_SIDE_BY_SIDE else function


def _differentiate(plan: Plan, log_factors: Array, *directions: Array) -> jax.Array:
    if not directions:
        _, marginals = traced.marginals(plan, log_factors)
        return marginals
    first, *others = directions
    _, change = jax.jvp(lambda point: _differentiate(plan, point, *others), [log_factors], [first])
    return change


@jit
def _differentiate_batch(plan: Plan, *arrays: Array) -> jax.Array:
    function = in_turn_if_large(plan, partial(_differentiate, plan))
    for _ in arrays[0].shape[:-1]:
        function = jax.vmap(function)
    return function(*arrays)


def _evaluate(*arrays: Array, plan: Plan) -> jax.Array:
    return _differentiate_batch(plan, *arrays)


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, plan: Plan) -> tuple[Array, Array]:
    terms = []
    for index, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero):
            continue
        # A change of the point is one more direction, and that of a direction takes its place.
        kept = [array for place, array in enumerate(arrays) if place == 0 or place != index]
        terms.append(marginals_along(plan, *kept, tangent))
    return marginals_along(plan, *arrays), sum(terms[1:], start=terms[0])


def _transpose(cotangent: Any, *arrays: Any, plan: Plan) -> list[jax.Array | None]:
    known = [array for array in arrays if not ad.is_undefined_primal(array)]
    image = marginals_along(plan, *known, ad.instantiate_zeros(cotangent))
    return [image if ad.is_undefined_primal(array) else None for array in arrays]


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, plan: Plan
) -> tuple[jax.Array, int]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    stacked = [batching.bdim_at_front(array, axis, size) for array, axis in pairs]
    return marginals_along(plan, *stacked), 0


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda log_factors, *directions, plan: log_factors)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
