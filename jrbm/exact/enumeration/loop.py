"""The one pass over all the listed states: plan it for the platform, then visit each tile."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.exact.enumeration import running_sum
from jrbm.exact.enumeration.kernels.choice import Model, make_plan
from jrbm.exact.enumeration.kernels.plan import Plan
from jrbm.exact.enumeration.running_sum import RunningSum
from jrbm.exact.options import Options
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.compiling import call_compiled, is_traced, jit
from jrbm.runtime.loops import Progress, run_loop
from jrbm.runtime.machine import default_device
from jrbm.runtime.meshes import RowSplit, run_split_loop
from jrbm.runtime.trees import static_partial

Carry = TypeVar("Carry")
Function = TypeVar("Function", bound=Callable[..., Any])


def for_each_platform(function: Function) -> Function:
    """Decorates `function(model, options, *args)`, which then gets options with their `limits`.

    A CPU and an accelerator want other tiles. A traced program may yet be lowered for either, so it
    holds the function in both forms, and JAX keeps the one that it needs.
    """

    def on_either(model: Model, options: Options, *args: Any) -> Any:
        return lax.platform_dependent(
            cpu=lambda: function(model, options.for_platform("cpu"), *args),
            default=lambda: function(model, options.for_platform("gpu"), *args),
        )

    on_either_compiled = jit(on_either)

    @functools.wraps(function)
    def call(model: Model, options: Options, *args: Any) -> Any:
        model = to_host(model)
        # A rule for derivatives runs outside the public function that silenced these.
        with np.errstate(all="ignore"):
            if options.limits is not None:
                return function(model, options, *args)
            if options.mesh is not None:
                platform = options.mesh.devices.flat[0].platform
                return function(model, options.for_platform(platform), *args)
            if not is_traced(model, args):
                platform = default_device().platform
                return function(model, options.for_platform(platform, is_own_program=True), *args)
            if xp.is_host(model) and is_traced():
                # A model that a jitted function closes over is still planned in NumPy.
                return on_either(model, options, *args)
            return on_either_compiled(model, options, *args)

    return cast(Function, call)


def plan_sum(model: Model, options: Options) -> Plan:
    """Returns the kernel for a model, with its tables. `options` must have their `limits`."""
    mesh = options.mesh
    if mesh is not None and mesh.is_multi_process:
        # Hosts that round differently must still choose alike, so the choice is left to a program.
        return call_compiled(static_partial(_make_plan, options=options), model)
    return _make_plan(model, options=options)


def _make_plan(model: Model, *, options: Options) -> Plan:
    assert options.limits is not None
    num_devices = 1 if options.mesh is None else options.mesh.size
    return make_plan(model, options.method, options.limits, num_devices)


def sum_over_tiles(
    add_tile: Partial, plan: Plan, options: Options, zeros: Any = None, extra_terms: float = 0
) -> tuple[Array, Any]:
    """Applies `total = add_tile(tile, total)` to a `RunningSum`, and returns log Z and its means.

    The weighted sums start as `zeros`. The other arguments are as in `over_tiles`.
    """
    start = RunningSum.empty(plan.dtype, zeros)
    total = over_tiles(add_tile, start, running_sum.merge, plan, options, extra_terms)
    return running_sum.log_total_and_means(total)


def over_tiles(
    step: Partial,
    carry: Carry,
    merge: Callable[[Carry], Carry],
    plan: Plan,
    options: Options,
    extra_terms: float = 0,
) -> Carry:
    """Applies `carry = step(tile, carry)` for the number of every tile, and returns the last carry.

    Args:
        step: The work on one tile.
        carry: What it starts from.
        merge: On a mesh, each device has a carry of its own. This joins them from a leading axis.
        plan: It says how many tiles there are.
        options: They hold any mesh, and whether to show progress.
        extra_terms: The step's work beside the plan's own, by which a small sum stays in NumPy. It
            is infinite for a step that is not written with `xp`.
    """
    mesh = options.mesh
    num_tiles = plan.tiling.num_tiles
    description = f"2^{plan.tiling.num_bits:.3g} states"
    if mesh is None:
        with Progress(description, num_tiles, options.progress) as bar:
            on_host = plan.suits_host(extra_terms) and xp.is_host(step, carry)
            if on_host or num_tiles > 1:
                return run_loop(step, carry, num_tiles, bar, on_host, plan.is_heavy)
            # A lone tile does not depend on its number. XLA would lift a kernel's terms out of a
            # loop over it, and compile and store each of them apart.
            carry = call_compiled(step, np.zeros((), np.int32), carry, is_heavy=plan.is_heavy)
            bar.advance(1)
            return to_host(carry)

    num_turns = math.ceil(num_tiles / mesh.size)
    carries = jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (mesh.size, *leaf.shape)), carry)
    turn = static_partial(_take_turn, step, num_tiles=num_tiles, num_devices=mesh.size)
    with Progress(description, num_turns, options.progress) as bar:
        return merge(run_split_loop(turn, carries, num_turns, RowSplit.over(mesh), bar))


def _take_turn(
    step: Partial, device: Array, turn: Array, carries: Carry, *, num_tiles: int, num_devices: int
) -> Carry:
    """One device's step. Tiles are dealt in turn, and in the last turn some devices get none."""
    tile = turn.astype(np.int32) * num_devices + device
    old = jax.tree.map(lambda leaf: leaf[0], carries)
    new = step(jnp.minimum(tile, num_tiles - 1), old)
    return jax.tree.map(lambda new, old: jnp.where(tile < num_tiles, new, old)[None], new, old)
