"""The one pass over all listed states, and the derivatives of what it sums."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm._base import Progress, Tally, is_traced, jit_once, linear_map, meshes, run, tally
from jrbm._exact import tiles
from jrbm._exact.graphs import Graph
from jrbm._exact.kernels import Plan, Sides, make_plan


@dataclasses.dataclass(frozen=True)
class Options:
    method: str = "auto"
    progress: bool | None = False
    mesh: Mesh | None = None
    graph: Graph | None = None  # to sum along, in place of listing states
    limits: tuple[tuple[str, int], ...] = dataclasses.field(default_factory=tiles.chosen_limits)


def with_plan(work: Callable[..., Any], model: Sides, options: Options, *args: Any) -> Any:
    """Calls `work(plan, options, *args)`, with tiles that suit where the code will run."""
    if is_traced(model, args):
        return _on_lowered_platform(work, options, model, *args)
    devices = model.weights.devices() if options.mesh is None else options.mesh.devices.flat
    return _on_platform(work, options, next(iter(devices)).platform == "cpu", model, *args)


@jax.jit(static_argnums=(0, 1))
def _on_lowered_platform(work: Callable[..., Any], options: Options, *args: Any) -> Any:
    cpu, other = (partial(_on_platform, work, options, on_cpu) for on_cpu in (True, False))
    return lax.platform_dependent(*args, cpu=cpu, default=other)


def _on_platform(
    work: Callable[..., Any], options: Options, on_cpu: bool, model: Sides, *args: Any
) -> Any:
    limits = (tiles.CPU if on_cpu else tiles.ACCELERATOR)._replace(**dict(options.limits))
    num_devices = 1 if options.mesh is None else options.mesh.size
    return work(make_plan(model, options.method, limits, num_devices), options, *args)


def over_tiles(
    step: Partial, carry: Any, merge: Callable[..., Any], plan: Plan, options: Options
) -> Any:
    """Applies `carry = step(tile, carry)` to every tile. `merge` joins the carries of a mesh."""
    mesh, num_tiles = options.mesh, plan.tiling.num_tiles
    bits = math.log2(math.prod(plan.tiling.sizes)) + plan.tiling.middle
    turns = num_tiles if mesh is None else -(-num_tiles // mesh.size)
    with Progress(f"2^{bits:.3g} states", turns, options.progress) as bar:
        if mesh is None:
            return run(step, carry, num_tiles, bar)
        return meshes.deal_steps(mesh, step, carry, num_tiles, merge, bar)


def sum_tiles(
    add_tile: Callable[..., Tally], plan: Plan, zeros: Any, options: Options, *args: Any
) -> Tally:
    return over_tiles(
        Partial(add_tile, plan, *args), tally.empty(zeros), tally.merge, plan, options
    )


def zero(plan: Plan) -> jax.Array:
    """In the working dtype."""
    return jnp.zeros((), next(x.dtype for x in jax.tree.leaves(plan) if x.dtype.kind == "f"))


def add_weights(plan: Plan, tile: jax.Array, total: Tally) -> Tally:
    return tally.add(*tally.weigh(total, plan.log_z(tile)))


@jax.checkpoint
def _add_sums(plan: Plan, tile: jax.Array, total: Tally) -> Tally:
    total, weights = tally.weigh(total, plan.log_weights(tile))
    return tally.add(total, (weights.sum(1).sum(), plan.sums(tile, weights)))


@jit_once
def _read_log_z(total: Tally) -> jax.Array:
    return total.scale + jnp.log(total.sums)


@jit_once
def _read_gradient(plan: Plan, total: Tally) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    # Dividing by the summed weight keeps the means exact where log Z itself is rounded.
    weight, sums = total.sums
    return total.scale + jnp.log(weight), plan.gradient(jax.tree.map(lambda x: x / weight, sums))


def _sum_weights(plan: Plan, options: Options) -> jax.Array:
    return _read_log_z(sum_tiles(add_weights, plan, zero(plan), options))


def _sum_gradient(plan: Plan, options: Options) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _read_gradient(plan, sum_tiles(_add_sums, plan, (zero(plan), plan.no_sums()), options))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_z_and_gradient(model: Sides, options: Options) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    """The gradient has an entry for each leaf of `model`: the mean of what that leaf multiplies."""
    return with_plan(_sum_gradient, model, options)


@log_z_and_gradient.defjvp
def _gradient_jvp(options: Options, primals: tuple[Sides], tangents: tuple[Sides]) -> Any:
    (model,), changes = primals, jax.tree.leaves(tangents)
    structure = jax.tree.structure(model)

    def hessian_times(method: str, *arrays: jax.Array) -> Any:
        point, vector = (jax.tree.unflatten(structure, x) for x in (arrays[:3], arrays[3:]))
        chosen = dataclasses.replace(options, method=method)
        return jax.jvp(lambda x: list(with_plan(_sum_gradient, x, chosen)[1]), (point,), (vector,))[
            1
        ]

    # The fast kernels have forward derivatives alone, which is enough: a Hessian is symmetric.
    fast, plain = partial(hessian_times, options.method), partial(hessian_times, "direct")
    product = linear_map(fast, fast, plain, jax.tree.leaves(model), changes)
    value, gradient = log_z_and_gradient(model, options)
    return (value, gradient), (slope_along(gradient, changes), tuple(product))


def slope_along(gradient: tuple[jax.Array, ...], changes: Any) -> Any:
    pairs = zip(gradient, jax.tree.leaves(changes), strict=True)
    return sum((slope * change).sum() for slope, change in pairs)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_z(model: Sides, options: Options) -> jax.Array:
    return with_plan(_sum_weights, model, options)


@log_z.defjvp
def _log_z_jvp(options: Options, primals: tuple[Sides], tangents: tuple[Sides]) -> Any:
    # Autodiff of the loop would store every tile.
    value, gradient = log_z_and_gradient(primals[0], options)
    return value, slope_along(gradient, tangents)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def log_z_and_slope(model: Sides, direction: Sides, options: Options) -> Any:
    """One slope takes half the time of the whole gradient."""
    return jax.jvp(lambda point: with_plan(_sum_weights, point, options), (model,), (direction,))


@log_z_and_slope.defjvp
def _slope_jvp(options: Options, primals: Any, tangents: Any) -> Any:
    def from_gradient(model: Sides, direction: Sides) -> Any:
        value, gradient = log_z_and_gradient(model, options)
        return value, slope_along(gradient, direction)

    return jax.jvp(from_gradient, primals, tangents)
