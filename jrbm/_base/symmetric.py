"""A linear map that is its own transpose, as a Hessian is.

Told so, JAX runs one fast program for forward and for reverse mode, and never has to transpose it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

# Takes some constants and then a vector, all as flat arrays, and gives a vector of the same shapes.
Map = Callable[..., Sequence[jax.Array]]

_primitive = core.Primitive("symmetric_map")
_primitive.multiple_results = True


def symmetric_map(fast: Map, plain: Map, *arrays: jax.Array) -> Sequence[jax.Array]:
    """`fast(*arrays)`. `plain` gives the same, and is what further derivatives go through."""
    return _primitive.bind(*arrays, program=jax.make_jaxpr(fast)(*arrays), plain=plain)


def _run(*arrays: jax.Array, program: Any, plain: Map) -> Sequence[jax.Array]:
    return core.jaxpr_as_fun(program)(*arrays)


def _transpose(cotangents: Any, *arrays: Any, program: Any, plain: Map) -> list[Any]:
    count = len(cotangents)
    vector = map(ad.instantiate_zeros, cotangents)
    image = _primitive.bind(*arrays[:-count], *vector, program=program, plain=plain)
    found = zip(arrays, [*[None] * (len(arrays) - count), *image], strict=True)
    return [each if ad.is_undefined_primal(array) else None for array, each in found]


def _jvp(arrays: Any, tangents: Any, *, program: Any, plain: Map) -> Any:
    return jax.jvp(plain, tuple(arrays), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(arrays: Any, axes: Any, *, program: Any, plain: Map) -> Any:
    # With the whole vector batched, the map is block diagonal, and so still symmetric.
    count, pairs = len(program.out_avals), list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    vector = [batching.bdim_at_front(array, axis, size) for array, axis in pairs[-count:]]
    over = partial(jax.vmap, in_axes=(*axes[:-count], *[0] * count))
    maps = over(core.jaxpr_as_fun(program)), over(plain)
    return symmetric_map(*maps, *arrays[:-count], *vector), [0] * count


_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, program, plain: program.out_avals)
mlir.register_lowering(_primitive, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_transposes[_primitive] = _transpose
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
