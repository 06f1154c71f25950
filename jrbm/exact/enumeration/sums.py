"""The one pass over all listed states, and the derivatives of what it sums."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact.enumeration import tally, tiles
from jrbm.exact.enumeration.kernels import direct
from jrbm.exact.enumeration.kernels.choice import make_plan
from jrbm.exact.enumeration.kernels.plan import Plan, Sides
from jrbm.exact.enumeration.kernels.split import Split
from jrbm.exact.enumeration.tally import Tally
from jrbm.exact.graphs import Graph
from jrbm.runtime import machine, meshes, xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.batches import compiled
from jrbm.runtime.compiling import host_or_jit, is_traced, jit
from jrbm.runtime.linear_map import linear_map, per_platform
from jrbm.runtime.loops import Progress, run_loop
from jrbm.runtime.maths import logsumexp, softmax
from jrbm.runtime.trees import static_partial

# log2 of states × features.
_ONE_TILE_BITS = 17


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    method: str = "auto"
    progress: bool | None = False
    mesh: Mesh | None = None
    listed: str | None = None  # "visible" or "hidden", or else the layer with fewer states
    graph: Graph | None = None  # to sum along, in place of listing states
    max_units: int = dataclasses.field(default=32, compare=False)  # No program depends on it.
    limits: tuple[tuple[str, int], ...] = dataclasses.field(default_factory=tiles.chosen_limits)
    is_cpu: bool | None = None  # once that is settled

    def replace(self, **fields: Any) -> "Options":
        return dataclasses.replace(self, **fields)


def on_platform(work: Partial, model: Sides, options: Options, *args: Any) -> Any:
    """Calls `work(model, options, *args)`, with options that say where the code will run."""
    model = to_host(model)
    if options.is_cpu is not None:
        return work(model, options, *args)
    if options.mesh is None and is_traced(model, args):
        # A model that is known keeps its plan on the host, even inside `jit`.
        return (_per_platform if xp.is_host(model) else _jitted_per_platform)(
            work, model, options, *args
        )
    device = machine.default_device() if options.mesh is None else options.mesh.devices.flat[0]
    return _settled(device.platform == "cpu", work, model, options, *args)


def _settled(is_cpu: bool, work: Partial, model: Sides, options: Options, *args: Any) -> Any:
    with np.errstate(all="ignore"):
        return work(model, options.replace(is_cpu=is_cpu), *args)


def _per_platform(*args: Any) -> Any:
    return per_platform(_settled, *args)


_jitted_per_platform = jit(_per_platform)


def _planned(model: Sides, options: Options, *args: Any, work: Callable[..., Any]) -> Any:
    limits = (tiles.CPU if options.is_cpu else tiles.ACCELERATOR)._replace(**dict(options.limits))
    mesh = options.mesh
    plan = static_partial(
        _make_plan, method=options.method, limits=limits, count=mesh.size if mesh else 1
    )
    # Hosts that round differently must still compile the same program.
    return work(
        compiled(plan, model) if mesh and mesh.is_multi_process else plan(model), options, *args
    )


def _make_plan(model: Sides, *, method: str, limits: tiles.Limits, count: int) -> Plan:
    return make_plan(model, method, limits, count)


def with_plan(work: Callable[..., Any], model: Sides, options: Options, *args: Any) -> Any:
    """Calls `work(plan, options, *args)`, with tiles that suit where the code will run."""
    return on_platform(static_partial(_planned, work=work), model, options, *args)


def _planned_jvp(model: Sides, options: Options, change: Sides, *, work: Any) -> Any:
    return jax.jvp(lambda point: _planned(point, options, work=work), (model,), (change,))


def over_tiles(
    step: Partial,
    carry: Any,
    merge: Callable[..., Any],
    plan: Plan,
    options: Options,
    extra_terms: float = 0,
) -> Any:
    """Applies `carry = step(tile, carry)` to every tile. `merge` joins the carries of a mesh.

    `extra_terms` is a step's work beside the plan's own. If finite, the step is written with `xp`.
    """
    mesh, num_tiles = options.mesh, plan.tiling.num_tiles
    bits = math.log2(math.prod(plan.tiling.sizes)) + plan.tiling.middle
    turns = num_tiles if mesh is None else -(-num_tiles // mesh.size)
    with Progress(f"2^{bits:.3g} states", turns, options.progress) as bar:
        if mesh is None:
            is_heavy = isinstance(plan, Split) and not plan.summed.layout.is_binary
            return run_loop(step, carry, num_tiles, bar, plan.suits_host(extra_terms), is_heavy)
        return meshes.deal_steps(mesh, step, carry, num_tiles, merge, bar)


def sum_tiles(
    add_tile: Partial, plan: Plan, zeros: Any, options: Options, extra_terms: float = 0
) -> Tally:
    """The tally has the weight first, and then any `zeros`."""
    start = tally.empty((np.zeros((), plan.dtype), zeros))
    return over_tiles(add_tile, start, tally.merge, plan, options, extra_terms)


@host_or_jit
def read_means(total: Tally) -> tuple[Array, Any]:
    """log Z, and the means. Dividing by the summed weight keeps them exact if log Z is rounded."""
    weight, sums = total.sums
    return total.scale + xp.log(weight), jax.tree.map(lambda leaf: leaf / weight, sums)


def add_weights(plan: Plan, tile: Array, total: Tally) -> Tally:
    total, weight = tally.weigh(total, plan.log_z(tile))
    return tally.add(total, (weight, None))


@xp.checkpoint
def _add_sums(plan: Plan, tile: Array, total: Tally) -> Tally:
    total, weights = tally.weigh(total, plan.log_weights(tile))
    return tally.add(total, (weights.sum(1).sum(), plan.sums(tile, weights)))


def _sum_weights(plan: Plan, options: Options) -> Array:
    return read_means(sum_tiles(Partial(add_weights, plan), plan, None, options))[0]


_gradient_from = host_or_jit(lambda plan, means: plan.gradient(means))


def _sum_gradient(plan: Plan, options: Options) -> tuple[Array, list[Array]]:
    log_z, means = read_means(sum_tiles(Partial(_add_sums, plan), plan, plan.no_sums(), options))
    return log_z, _gradient_from(plan, means)


def _in_one_tile(model: Sides, options: Options) -> Plan | None:
    """For a sum inside `jit` that is so small that JAX may hold it all, and differentiate it."""
    is_small = model.listed.layout.num_bits + math.log2(max(model.weights.shape)) <= _ONE_TILE_BITS
    if not is_small or options.mesh is not None or xp.is_host(model) or not is_traced():
        return None
    return direct.make_plan(model, tiles.CPU, 1)


def log_z(model: Sides, options: Options) -> Array:
    plan = _in_one_tile(model, options)
    return _log_z(model, options) if plan is None else plan.log_z(np.int32(0))


def log_z_and_gradient(model: Sides, options: Options) -> tuple[Array, list[Array]]:
    """The gradient has an entry for each leaf of `model`: the mean of what that leaf multiplies."""
    if (plan := _in_one_tile(model, options)) is None:
        return _log_z_and_gradient(model, options)
    logs = plan.log_weights(np.int32(0))
    return logsumexp(logs[0]), plan.sums(np.int32(0), softmax(logs))


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def _log_z_and_gradient(model: Sides, options: Options) -> tuple[Array, list[Array]]:
    return with_plan(_sum_gradient, model, options)


@_log_z_and_gradient.defjvp
def _gradient_jvp(options: Options, primals: tuple[Sides], tangents: tuple[Sides]) -> Any:
    (leaves, structure), changes = jax.tree.flatten(primals[0]), jax.tree.leaves(tangents)

    def hessian_times(method: str, *arrays: Array) -> list[Array]:
        point, vector = map(
            partial(jax.tree.unflatten, structure), (arrays[: len(leaves)], arrays[len(leaves) :])
        )
        work = static_partial(_planned_jvp, work=_sum_gradient)
        return on_platform(work, point, options.replace(method=method), vector)[1][1]

    def plain(*arrays: Array) -> list[Array]:
        def gradient(*point: Array) -> list[Array]:
            return with_plan(_sum_gradient, jax.tree.unflatten(structure, point), plainly)[1]

        plainly = options.replace(method="direct")
        return jax.jvp(gradient, arrays[: len(leaves)], arrays[len(leaves) :])[1]

    # The fast kernels have forward derivatives alone, which is enough: a Hessian is symmetric.
    fast = partial(hessian_times, options.method)
    product = linear_map(fast, fast, plain, leaves, changes)
    value, gradient = log_z_and_gradient(primals[0], options)
    return (value, gradient), (slope_along(gradient, changes), list(product))


@host_or_jit
def slope_along(gradient: Any, changes: Any) -> Array:
    pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(changes), strict=True)
    return sum((slope * change).sum() for slope, change in pairs)


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def _log_z(model: Sides, options: Options) -> Array:
    return with_plan(_sum_weights, model, options)


@_log_z.defjvp
def _log_z_jvp(options: Options, primals: tuple[Sides], tangents: tuple[Sides]) -> Any:
    # Autodiff of the loop would store every tile.
    value, gradient = log_z_and_gradient(primals[0], options)
    return value, slope_along(gradient, tangents)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def log_z_and_slope(model: Sides, direction: Sides, options: Options) -> Any:
    """One slope takes less time than the whole gradient."""
    return on_platform(static_partial(_planned_jvp, work=_sum_weights), model, options, direction)


@log_z_and_slope.defjvp
def _slope_jvp(options: Options, primals: Any, tangents: Any) -> Any:
    def from_gradient(model: Sides, direction: Sides) -> Any:
        value, gradient = log_z_and_gradient(model, options)
        return value, slope_along(gradient, direction)

    return jax.jvp(from_gradient, primals, tangents)
