"""The one pass over all states of the smaller layer, and the derivatives of what it sums."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm import _mesh
from jrbm._checks import check_count
from jrbm._kernels import Moments, Plan, make_plan, restore_order, tile_log_weights, tile_moments
from jrbm._params import RBM, swap_layers
from jrbm._run import Progress, is_traced, run
from jrbm._tiles import MAX_UNITS, Tally, Tiling, add, choose_tiling, empty_tally, weigh


@dataclasses.dataclass(frozen=True)
class Options:
    method: str = "auto"
    progress: bool | None = False
    mesh: Mesh | None = None


def check_enumerable(num_units: int, max_units: int, subject: str, alternative: str) -> None:
    """Refuses a sum over `num_units` units that is past the caller's limit, or the library's."""
    if num_units <= min(check_count(max_units, "max_units", minimum=0), MAX_UNITS):
        return
    if num_units > MAX_UNITS:
        remedy = f"No max_units allows more than {MAX_UNITS} units, so {alternative}"
    else:
        remedy = f"Pass max_units={num_units} (each unit doubles the time), or {alternative}"
    raise ValueError(
        f"{subject} needs a sum over the 2^{num_units} states of {num_units} units, which is too "
        f"large for max_units={max_units}. {remedy}."
    )


def check_model_size(params: RBM, max_units: int, alternative: str) -> None:
    visible, hidden = params.weights.shape
    check_enumerable(min(visible, hidden), max_units, f"A {visible}×{hidden} model", alternative)


def swaps_layers(params: RBM) -> bool:
    """Whether the visible layer is the one to enumerate."""
    return params.weights.shape[0] < params.weights.shape[1]


def on_platform(work: Callable[..., Any], params: RBM, options: Options, *args: Any) -> Any:
    """Calls `work(plan, options, *args)`, with tiles that suit where the code will run."""
    if is_traced(params, args):
        return _on_lowered_platform(work, params, options, *args)
    devices = params.weights.devices() if options.mesh is None else options.mesh.devices.flat
    on_cpu = next(iter(devices)).platform == "cpu"
    return _with_tiling(work, _tiling(params, options, on_cpu), options, params, *args)


@jax.jit(static_argnums=(0, 2))
def _on_lowered_platform(
    work: Callable[..., Any], params: RBM, options: Options, *args: Any
) -> Any:
    cpu, other = (_tiling(params, options, on_cpu) for on_cpu in (True, False))
    return lax.platform_dependent(
        params,
        *args,
        cpu=partial(_with_tiling, work, cpu, options),
        default=partial(_with_tiling, work, other, options),
    )


def _tiling(params: RBM, options: Options, on_cpu: bool) -> Tiling:
    shape = tuple(sorted(params.weights.shape, reverse=True))
    return choose_tiling(shape, on_cpu, 1 if options.mesh is None else options.mesh.size)


def _with_tiling(
    work: Callable[..., Any], tiling: Tiling, options: Options, params: RBM, *args: Any
) -> Any:
    params = swap_layers(params) if swaps_layers(params) else params
    return work(make_plan(params, tiling, options.method), options, *args)


def progress_bar(plan: Plan, options: Options, num_steps: int) -> Progress:
    return Progress(f"2^{plan.tiling.num_units} states", num_steps, options.progress)


def _over_tiles(
    add_tile: Callable[..., Tally], plan: Plan, tally: Tally, options: Options
) -> Tally:
    """Applies `tally = add_tile(plan, tile, tally)` to every tile."""
    step, num_tiles = Partial(add_tile, plan), plan.tiling.num_tiles
    if options.mesh is None:
        with progress_bar(plan, options, num_tiles) as bar:
            return run(step, tally, num_tiles, bar)
    with progress_bar(plan, options, -(-num_tiles // options.mesh.size)) as bar:
        return _mesh.sum_tiles(options.mesh, step, tally, num_tiles, bar)


def add_weights(plan: Plan, tile: jax.Array, tally: Tally) -> Tally:
    tally, weights = weigh(tally, tile_log_weights(plan, tile))
    return add(tally, weights.sum(1).sum())


@jax.checkpoint
def _add_moments(plan: Plan, tile: jax.Array, tally: Tally) -> Tally:
    tally, weights = weigh(tally, tile_log_weights(plan, tile))
    return add(tally, (weights.sum(1).sum(), tile_moments(plan, tile, weights)))


@jax.jit
def _read_log_z(tally: Tally) -> jax.Array:
    return tally.scale + jnp.log(tally.sums)


@jax.jit
def _read_moments(plan: Plan, tally: Tally) -> tuple[jax.Array, Moments]:
    # Dividing by the summed weight keeps the means exact where log Z itself is rounded.
    total, sums = tally.sums
    means = restore_order(plan, jax.tree.map(lambda leaf: leaf / total, sums))
    return tally.scale + jnp.log(total), means


def _sum_weights(plan: Plan, options: Options) -> jax.Array:
    tally = empty_tally(jnp.zeros((), plan.params.weights.dtype))
    return _read_log_z(_over_tiles(add_weights, plan, tally, options))


def _sum_moments(plan: Plan, options: Options) -> tuple[jax.Array, Moments]:
    visible, hidden = plan.params.weights.shape
    zeros = partial(jnp.zeros, dtype=plan.params.weights.dtype)
    tally = empty_tally(
        (zeros(()), Moments(zeros(visible), zeros(hidden), zeros((visible, hidden))))
    )
    return _read_moments(plan, _over_tiles(_add_moments, plan, tally, options))


def _moments_by_autodiff(params: RBM, options: Options) -> tuple[jax.Array, Moments]:
    log_z, means = on_platform(_sum_moments, params, options)
    if swaps_layers(params):
        means = Moments(means.hidden, means.visible, means.visible_hidden.T)
    return log_z, means


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_z_and_moments(params: RBM, options: Options) -> tuple[jax.Array, Moments]:
    return _moments_by_autodiff(params, options)


@log_z_and_moments.defjvp
def _moments_jvp(options: Options, primals: tuple[RBM], tangents: tuple[RBM]) -> Any:
    # The factored kernel works on the bits of floats, so second derivatives take the direct one.
    direct = dataclasses.replace(options, method="direct")
    return jax.jvp(partial(_moments_by_autodiff, options=direct), primals, tangents)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_z(params: RBM, options: Options) -> jax.Array:
    return on_platform(_sum_weights, params, options)


@log_z.defjvp
def _log_z_jvp(options: Options, primals: tuple[RBM], tangents: tuple[RBM]) -> Any:
    # The gradient is the moments. Autodiff of the loop would store every tile.
    value, means = log_z_and_moments(primals[0], options)
    (change,) = tangents
    slope = (
        (means.visible_hidden * change.weights).sum()
        + (means.visible * change.visible_bias).sum()
        + (means.hidden * change.hidden_bias).sum()
    )
    return value, slope
