"""Lets annealing run on traced arguments that lie on a mesh with Explicit axes.

`jax.make_mesh` makes such axes by default. On them JAX refuses every gather, scatter and branch
whose sharding it cannot infer, as under `vmap` over sharded keys, where each device indexes a
shared table with its own draws. On Auto axes the compiler chooses those shardings.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import PartitionSpec

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _is_on_explicit_axes(leaf: object) -> bool:
    """Says whether `leaf` is traced, and its type has a mesh with Explicit axes."""
    return isinstance(leaf, jax.core.Tracer) and bool(jax.typeof(leaf).sharding.mesh.explicit_axes)


def on_auto_axes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `function` see the Explicit axes of its traced arguments as Auto ones.

    Its results are replicated, apart from an axis that the caller's `vmap` adds. A call that passes
    `mesh=` shares out its own work, and is left as it is.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        # A list may be a long table of rows, so it is not searched.
        leaves, structure = jax.tree.flatten((args, options), lambda node: isinstance(node, list))
        explicit = {place: leaf for place, leaf in enumerate(leaves) if _is_on_explicit_axes(leaf)}
        if not explicit or options.get("mesh") is not None:
            return function(*args, **options)

        # Only those leaves pass through `auto_axes`, so that concrete ones stay concrete.
        def call_with(converted: dict[int, Any]) -> Result:
            new_leaves = [converted.get(place, leaf) for place, leaf in enumerate(leaves)]
            new_args, new_options = jax.tree.unflatten(structure, new_leaves)
            return function(*new_args, **new_options)

        sharding = jax.typeof(next(iter(explicit.values()))).sharding
        replicated = sharding.update(spec=PartitionSpec())
        return jax.sharding.auto_axes(call_with, out_sharding=replicated)(explicit)

    return call
