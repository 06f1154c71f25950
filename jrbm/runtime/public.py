"""What happens on the way into and out of every public function."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import to_device
from jrbm.runtime.machine import default_device

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Tree = TypeVar("Tree")

# On CPUs this release fuses some sums of products into wrong code, unless the flag is set.
_FAULTY_JAXLIB = "0.10.2"
_FUSION_OFF = "--xla_cpu_experimental_ynn_fusion_type="

# JAX's state outside `jit`, `grad` and `vmap`. The arguments of a call do not show whether it is
# inside one, since its tracers may be in a list or in what a function closes over.
with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


@overload
def public_function(function: Callable[Arguments, Array]) -> Callable[Arguments, jax.Array]: ...
@overload
def public_function(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]: ...
def public_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that users call.

    The function runs on the device that its arguments are committed to, and returns JAX arrays.
    Its result does not change if the caller later changes a NumPy argument.
    """

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        leaves = jax.tree.leaves((args, options), is_leaf=_is_list)
        device = committed_device(leaves)
        # JAX runs a program after the call that starts it has returned, and on a CPU reads NumPy
        # arrays in place. So we wait for the result, or if it is traced we copy them first.
        has_buffers = any(_is_mutable_array(leaf) for leaf in leaves)
        is_traced = get_opaque_trace_state() != _NOT_TRACING
        if has_buffers and is_traced:
            args, options = _copy_buffers((args, options))
        with on_device(device), np.errstate(all="ignore"):
            _check_compiler()
            if _needs_auto_axes(leaves) and options.get("mesh") is None:
                return _call_on_auto_axes(function, args, options)
            result = to_device(function(*args, **options), device)
        if has_buffers and not is_traced:
            jax.block_until_ready(result)
        return result

    return call


def committed_device(leaves: list[object]) -> jax.Device | None:
    """Returns the one device that the concrete arrays among `leaves` are committed to, if any."""
    devices: set[jax.Device] = set()
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not xp.has_tracers(leaf) and leaf.committed:
            devices |= leaf.devices()
    return devices.pop() if len(devices) == 1 else None


def on_device(device: jax.Device | None) -> contextlib.AbstractContextManager[object]:
    """Makes `device` the default one for a block. With None, the default stays as it is."""
    return contextlib.nullcontext() if device is None else jax.default_device(device)


def _is_list(node: object) -> bool:
    """A list may be a long table of numbers, which is not worth walking through."""
    return isinstance(node, list)


def _is_mutable_array(leaf: object) -> bool:
    """Whether `leaf` is a NumPy array, a data frame or a sparse matrix."""
    is_array = hasattr(leaf, "__array__") or hasattr(leaf, "toarray")
    # JAX's own arrays, and the constants that it wraps while it traces, have an `aval`.
    return is_array and not hasattr(leaf, "aval") and not isinstance(leaf, np.generic)


def _copy_buffers(tree: Tree) -> Tree:
    def copy_if_mutable(leaf: object) -> object:
        return copy.deepcopy(leaf) if _is_mutable_array(leaf) else leaf

    return jax.tree.map(copy_if_mutable, tree, is_leaf=_is_list)


def _needs_auto_axes(leaves: list[object]) -> bool:
    """Whether traced arguments lie on Explicit axes of a mesh, with no sharded axis that shows.

    That is so under a `vmap` over sharded keys or models. JAX then refuses each gather and branch
    whose sharding it cannot infer, where on Auto axes the compiler would choose one.
    """
    shardings = [jax.typeof(leaf).sharding for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
    has_explicit_axes = any(sharding.mesh.explicit_axes for sharding in shardings)
    return has_explicit_axes and not any(any(sharding.spec) for sharding in shardings)


def _call_on_auto_axes(
    function: Callable[..., Result], args: tuple[object, ...], options: dict[str, object]
) -> Result:
    """Calls `function` with its mesh's axes as Auto. The result is sharded only as `vmap` adds."""
    leaves, structure = jax.tree.flatten((args, options), is_leaf=_is_list)
    # Only the tracers pass through JAX, so that concrete arguments stay concrete.
    tracers = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

    def call_with(converted: dict[int, object]) -> Result:
        new_leaves = [converted.get(i, leaf) for i, leaf in enumerate(leaves)]
        new_args, new_options = jax.tree.unflatten(structure, new_leaves)
        return to_device(function(*new_args, **new_options))

    shardings = [jax.typeof(tracer).sharding for tracer in tracers.values()]
    explicit = next(sharding for sharding in shardings if sharding.mesh.explicit_axes)
    replicated = explicit.update(spec=jax.sharding.PartitionSpec())
    return jax.sharding.auto_axes(call_with, out_sharding=replicated)(tracers)


def _check_compiler() -> None:
    """Raises if XLA is known to compile some of this library's sums to wrong numbers."""
    if jaxlib.__version__ != _FAULTY_JAXLIB or default_device().platform != "cpu":
        return
    # The flag has no effect if it was set after JAX started, so a sum is tried too.
    flags = os.environ.get("XLA_FLAGS", "").split()
    if _FUSION_OFF in flags and _sums_products_rightly():
        return
    raise RuntimeError(
        f"jaxlib {_FAULTY_JAXLIB} compiles some sums to wrong numbers on CPUs. Install another "
        f'version, as with pip install "jax!={_FAULTY_JAXLIB}" "jaxlib!={_FAULTY_JAXLIB}", or set '
        f"XLA_FLAGS={_FUSION_OFF} before Python starts, which turns the faulty fusion off."
    )


@functools.cache
def _sums_products_rightly() -> bool:
    """Tries a sum that the faulty fusion gets wrong."""
    random = np.random.default_rng(0)
    matrix = random.normal(size=(4096, 3)).astype(np.float32)
    vectors = random.normal(size=(8, 1, 3)).astype(np.float32)

    def project(matrix: np.ndarray | jax.Array, vectors: np.ndarray | jax.Array) -> jax.Array:
        return jnp.asarray(((matrix * vectors).sum(-1, keepdims=True) * matrix).sum(-1))

    with jax.core.eval_context(), jax.disable_jit(False):
        compiled = jax.jit(project)(matrix[None], vectors)
        return np.allclose(compiled, project(matrix[None], vectors), atol=1e-3)
