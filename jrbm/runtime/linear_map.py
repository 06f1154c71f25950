"""A linear map that comes with its own transpose, as a JAX primitive.

A `custom_jvp` rule gives forward derivatives, and JAX gets reverse ones by transposing what the
rule does. It cannot transpose a long loop without storing every step. With this primitive in the
rule, JAX runs a program of our choice in either mode. A `custom_vjp` would rule out forward mode.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

# It takes some constants and then a vector, each as a flat run of arrays, and returns a vector.
Map = Callable[..., Sequence[Any]]


class _Alternatives(NamedTuple):
    """The other forms of a map. The fields are as in `linear_map`."""

    transposed: Map
    plain: Map
    num_constants: int


_primitive = core.Primitive("linear_map")
_primitive.multiple_results = True


def linear_map(
    fast: Map, transposed: Map, plain: Map, constants: Sequence[Any], vector: Sequence[Any]
) -> Sequence[jax.Array]:
    """Returns `fast(*constants, *vector)`, which must be linear in `vector`.

    Args:
        fast: The map.
        transposed: Its transpose, which reverse mode runs.
        plain: The same map as `fast`, in a form that JAX can differentiate further.
        constants: The arrays that the map depends on in any way.
        vector: The arrays that it is linear in.
    """
    # Inside a caller's `shard_map`, the arrays may differ in how they vary over devices.
    if jax.sharding.get_abstract_mesh().manual_axes:
        return plain(*constants, *vector)
    program = jax.make_jaxpr(fast)(*constants, *vector)
    alternatives = _Alternatives(transposed, plain, len(constants))
    return _primitive.bind(*constants, *vector, program=program, alternatives=alternatives)


def _evaluate(*arrays: jax.Array, program: Any, alternatives: _Alternatives) -> Sequence[jax.Array]:
    return core.jaxpr_as_fun(program)(*arrays)


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, program: Any, alternatives: _Alternatives
) -> list[jax.Array | None]:
    """Applies the transposed map, which is a `linear_map` again, with the roles swapped."""
    num_constants = alternatives.num_constants

    def plain_transposed(*inputs: jax.Array) -> list[jax.Array]:
        plain = partial(alternatives.plain, *inputs[:num_constants])
        zeros = [jnp.zeros(like.shape, like.dtype) for like in program.in_avals[num_constants:]]
        _, pull_back = jax.vjp(plain, *zeros)
        return list(pull_back(list(inputs[num_constants:])))

    image = linear_map(
        alternatives.transposed,
        core.jaxpr_as_fun(program),
        plain_transposed,
        arrays[:num_constants],
        [ad.instantiate_zeros(cotangent) for cotangent in cotangents],
    )
    results: list[jax.Array | None] = [None] * num_constants
    for array, cotangent in zip(arrays[num_constants:], image, strict=True):
        results.append(cotangent if ad.is_undefined_primal(array) else None)
    return results


def _jvp(
    arrays: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    program: Any,
    alternatives: _Alternatives,
) -> tuple[Any, Any]:
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(alternatives.plain, tuple(arrays), tuple(tangents))


def _batch(
    arrays: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    program: Any,
    alternatives: _Alternatives,
) -> tuple[Sequence[jax.Array], list[int]]:
    """Maps every form over the batch. The whole vector gets a leading batch axis."""
    num_constants = alternatives.num_constants
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    vector = [batching.bdim_at_front(array, axis, size) for array, axis in pairs[num_constants:]]

    def batched(function: Map) -> Map:
        def call(*inputs: jax.Array) -> Sequence[jax.Array]:
            vector_axes = [0] * (len(inputs) - num_constants)
            return jax.vmap(function, (*axes[:num_constants], *vector_axes))(*inputs)

        return call

    image = linear_map(
        batched(core.jaxpr_as_fun(program)),
        batched(alternatives.transposed),
        batched(alternatives.plain),
        arrays[:num_constants],
        vector,
    )
    return image, [0] * len(image)


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *arrays, program, alternatives: program.out_avals)
mlir.register_lowering(_primitive, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_primitive] = _transpose
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
