"""A linear map that comes with its own transpose.

JAX then runs a fast program in forward mode and in reverse mode, and never has to transpose one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

# Takes some constants and then a vector, all as flat arrays, and gives a list of arrays.
Map = Callable[..., Sequence[jax.Array]]


class _Maps(NamedTuple):
    transposed: Map
    plain: Map
    num_constants: int


_primitive = core.Primitive("linear_map")
_primitive.multiple_results = True


def linear_map(
    fast: Map, transposed: Map, plain: Map, constants: Sequence[Any], vector: Sequence[Any]
) -> Sequence[jax.Array]:
    """`fast(*constants, *vector)`. `plain` is the same map, in a form that has derivatives."""
    # Inside a caller's `shard_map`, the arrays may differ in how they vary over devices.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return plain(*constants, *vector)
    program, maps = (
        jax.make_jaxpr(fast)(*constants, *vector),
        _Maps(transposed, plain, len(constants)),
    )
    return _primitive.bind(*constants, *vector, program=program, maps=maps)


def _run(*arrays: jax.Array, program: Any, maps: _Maps) -> Sequence[jax.Array]:
    return core.jaxpr_as_fun(program)(*arrays)


def _transpose(cotangents: Any, *arrays: Any, program: Any, maps: _Maps) -> list[Any]:
    count = maps.num_constants

    def plain(*inputs: jax.Array) -> Any:
        zeros = [jnp.zeros(like.shape, like.dtype) for like in program.in_avals[count:]]
        return list(jax.vjp(partial(maps.plain, *inputs[:count]), *zeros)[1](list(inputs[count:])))

    vector = list(map(ad.instantiate_zeros, cotangents))
    image = linear_map(maps.transposed, core.jaxpr_as_fun(program), plain, arrays[:count], vector)
    pairs = zip(arrays, [*[None] * count, *image], strict=True)
    return [each if ad.is_undefined_primal(array) else None for array, each in pairs]


def _jvp(arrays: Any, tangents: Any, *, program: Any, maps: _Maps) -> Any:
    return jax.jvp(maps.plain, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(arrays: Any, axes: Any, *, program: Any, maps: _Maps) -> Any:
    count, pairs = maps.num_constants, list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    vector = [batching.bdim_at_front(array, axis, size) for array, axis in pairs[count:]]

    def batched(function: Map) -> Map:
        return lambda *x: jax.vmap(function, (*axes[:count], *[0] * (len(x) - count)))(*x)

    fast, transposed, plain = map(batched, (core.jaxpr_as_fun(program), *maps[:2]))
    image = linear_map(fast, transposed, plain, arrays[:count], vector)
    return image, [0] * len(image)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, program, maps: program.out_avals)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_transposes[_primitive] = _transpose
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
