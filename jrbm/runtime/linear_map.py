"""Two additions to JAX's own operations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jrbm.runtime import xp
from jrbm.runtime.machine import default_device

# Takes some constants and then a vector, all as flat arrays, and gives a list of arrays.
Map = Callable[..., Sequence[jax.Array]]


class _Maps(NamedTuple):
    transposed: Map
    plain: Map
    num_constants: int


_linear = core.Primitive("linear_map")
_linear.multiple_results = True


def linear_map(
    fast: Map, transposed: Map, plain: Map, constants: Sequence[Any], vector: Sequence[Any]
) -> Sequence[jax.Array]:
    """`fast(*constants, *vector)`, a linear map that comes with its own transpose.

    JAX then runs a fast program in either mode, and never has to transpose one. `plain` is the
    same map, in a form that has derivatives.
    """
    # Inside a caller's `shard_map`, the arrays may differ in how they vary over devices.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return plain(*constants, *vector)
    program = jax.make_jaxpr(fast)(*constants, *vector)
    maps = _Maps(transposed, plain, len(constants))
    return _linear.static_partial(*constants, *vector, program=program, maps=maps)


def _run(*arrays: jax.Array, program: Any, **_: Any) -> Sequence[jax.Array]:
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


_linear.def_impl(_run)
_linear.def_abstract_eval(lambda *_, program, maps: program.out_avals)
mlir.register_lowering(_linear, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _jvp
batching.primitive_batchers[_linear] = _batch


_per_platform = core.Primitive("per_platform")
_per_platform.multiple_results = True


def per_platform(function: Callable[..., Any], *args: Any) -> Any:
    """`function(is_cpu, *args)`, traced for the platform in use.

    `lax.platform_dependent` would trace both cases at once. Here the other is traced only if the
    program is lowered for it, as by `jax.export`. Host arrays in `args` stay on the host.
    """
    leaves, structure = jax.tree.flatten(args)
    arrays, is_cpu = [x for x in leaves if not xp.is_host(x)], default_device().platform == "cpu"
    constants = [x if xp.is_host(x) else None for x in leaves]

    def call(is_cpu: bool, *arrays: jax.Array) -> Any:
        given = iter(arrays)
        return function(
            is_cpu,
            *jax.tree.unflatten(structure, [next(given) if x is None else x for x in constants]),
        )

    program, shapes = jax.make_jaxpr(partial(call, is_cpu), return_shape=True)(*arrays)

    def either(on_cpu: bool, *arrays: jax.Array) -> list[jax.Array]:
        own = core.jaxpr_as_fun(program) if on_cpu == is_cpu else partial(call, on_cpu)
        return list(map(jnp.asarray, jax.tree.leaves(own(*arrays))))

    if program.effects:
        found = _on_both(either, *arrays)
    else:
        found = _per_platform.static_partial(*arrays, program=program, either=either)
    return jax.tree.unflatten(jax.tree.structure(shapes), found)


def _on_both(either: Map, *arrays: jax.Array) -> Any:
    return lax.platform_dependent(
        *arrays, cpu=partial(either, True), default=partial(either, False)
    )


def _lower_for(is_cpu: bool, context: Any, *arrays: Any, program: Any, either: Map) -> Any:
    return mlir.lower_fun(partial(either, is_cpu), multiple_results=True)(context, *arrays)


def _jvp_on_both(arrays: Any, tangents: Any, *, program: Any, either: Map) -> Any:
    # Reverse mode has to see inside.
    changes = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(partial(_on_both, either), tuple(arrays), changes)


def _batch_per_platform(arrays: Any, axes: Any, *, program: Any, either: Map) -> Any:
    found = per_platform(lambda cpu, *x: jax.vmap(partial(either, cpu), tuple(axes))(*x), *arrays)
    return found, [0] * len(found)


_per_platform.def_impl(_run)
_per_platform.def_abstract_eval(lambda *_, program, either: program.out_avals)
mlir.register_lowering(_per_platform, partial(_lower_for, False))
mlir.register_lowering(_per_platform, partial(_lower_for, True), platform="cpu")
ad.primitive_jvps[_per_platform] = _jvp_on_both
batching.primitive_batchers[_per_platform] = _batch_per_platform
