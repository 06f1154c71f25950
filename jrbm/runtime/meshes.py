"""Loops that are spread over the devices of a mesh. Devices talk only before and after a loop.

There is one such loop, `run_split_loop`. Its carry has a leading axis, which is split among the
devices: the chains of an estimate, the rows of a table, or one running sum for each device.

Rows that the caller has sharded stay where they are. Otherwise sharded arrays exist only in this
file, and what goes in and comes out is the same on every device. So the rest of the library need
not know whether a mesh's axes are Auto or Explicit.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.checks import spoil_floats
from jrbm.runtime.compiling import is_traced
from jrbm.runtime.loops import Progress, run_loop
from jrbm.runtime.random import fingerprint
from jrbm.runtime.trees import static_partial

Tree = TypeVar("Tree")


class RowSplit(NamedTuple):
    """How the leading axis of some arrays is shared among devices, in equal runs.

    Attributes:
        mesh: The devices, or None for just the default one.
        axes: The mesh's axes over which the rows are split.
        is_in_place: Whether the rows already lie so, and are to stay there.
    """

    mesh: Mesh | AbstractMesh | None = None
    axes: tuple[str, ...] = ()
    is_in_place: bool = False

    @classmethod
    def over(cls, mesh: Mesh | None) -> "RowSplit":
        """Returns the split over every device of `mesh`, for rows that are not yet sharded."""
        return cls() if mesh is None else cls(mesh, mesh.axis_names)

    @property
    def num_shares(self) -> int:
        if self.mesh is None:
            return 1
        return math.prod(self.mesh.shape[axis] for axis in self.axes)


def check_mesh(mesh: object) -> None:
    """Raises unless `mesh` is None, or a mesh that has devices."""
    if mesh is not None and (not isinstance(mesh, Mesh) or mesh.empty):
        raise ValueError(
            f"mesh must be a jax.sharding.Mesh with devices, but is {type(mesh).__name__}. "
            "Make one with jax.make_mesh((jax.device_count(),), ('devices',))."
        )


def split_rows(rows: Array, mesh: Mesh | None) -> RowSplit:
    """Returns the split of a batch that is sharded along its first axis alone, or else `mesh`'s."""
    is_tracer = xp.has_tracers(rows)
    sharding = getattr(jax.typeof(rows) if is_tracer else rows, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.manual_axes or rows.ndim < 2:
        return RowSplit.over(mesh)

    axes = sharding.spec[0] if sharding.spec else None
    later_axes = sharding.spec[1:]
    if not axes and is_tracer and mesh is None:
        # A tracer does not show how it lies on Auto axes, so it is taken to lie along all of them.
        axes = sharding.mesh.auto_axes
    if isinstance(axes, str):
        axes = (axes,)
    split = RowSplit(sharding.mesh, axes or (), is_in_place=True)
    if split.num_shares > 1 and rows.shape[0] % split.num_shares == 0 and not any(later_axes):
        return split
    return RowSplit.over(mesh)


def replicated(tree: Tree) -> Tree:
    """Gathers the arrays that are split over Explicit axes, on which most indexing is an error."""

    def gather(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or not any(jax.typeof(leaf).sharding.spec):
            return leaf
        sharding: Any = jax.typeof(leaf).sharding if is_traced(leaf) else leaf.sharding
        return jax.reshard(leaf, sharding.update(spec=P()))

    return jax.tree.map(gather, tree)


def run_split_loop(
    step: Partial, carry: Tree, num_steps: Scalar | int, split: RowSplit, bar: Progress
) -> Tree:
    """As `run_loop`, with each device moving its own share of the carry's leading axis.

    Args:
        step: `step(share, index, rows)` returns the next `rows`, which are one device's part of
            the carry. `share` is the number of that part.
        carry: A pytree whose leaves have one leading axis. Unless it is split in place, its length
            need not divide among the devices.
        num_steps: The length of the loop.
        split: Which devices take part.
        bar: It is advanced by one for each step.
    """
    if split.mesh is None:
        return run_loop(Partial(_step_on_one_device, step), carry, num_steps, bar)
    if split.is_in_place:
        return run_loop(static_partial(_step_in_place, step, split=split), carry, num_steps, bar)

    assert isinstance(split.mesh, Mesh)
    is_concrete = not is_traced(step, carry)
    with _entering(split.mesh, (step, carry)) as (mesh, (step, carry)):
        shares = _on_each_device(_take_share, mesh, False, True, carry)
        turn = static_partial(_step_in_place, step, split=RowSplit(mesh, mesh.axis_names, True))
        shares = run_loop(turn, shares, num_steps, bar)
        gathered = _on_each_device(_gather_shares, mesh, True, False, shares)
        if is_concrete:
            # On the host, the result combines with the caller's arrays wherever they are.
            gathered = jax.tree.map(np.asarray, gathered)
        return jax.tree.map(lambda new, old: new[: len(old)], gathered, carry)


def from_first_host(mesh: Mesh | None, inputs: object, derived: Tree) -> Tree:
    """Sends host 0's `derived` to every host of the mesh.

    Raises if the hosts' `inputs` differ. Under `jit` it cannot raise, so it returns NaN.
    """
    if mesh is None or not mesh.is_multi_process:
        return derived
    hashed = fingerprint(inputs)
    is_concrete = not is_traced(derived)
    with _entering(mesh, hashed, from_first=False) as (usable, hashed):
        hosts_agree = _on_each_device(_all_equal, usable, False, False, hashed)
        if not xp.has_tracers(hosts_agree):
            hosts_agree = bool(hosts_agree)
    if hosts_agree is False:
        raise ValueError(
            "The hosts of the mesh hold different parameters, keys or data. Load the same "
            "ones on each, or use jax.experimental.multihost_utils.broadcast_one_to_all."
        )
    with _entering(mesh, derived) as (_, shared):
        if is_concrete:
            shared = jax.tree.map(np.asarray, shared)
    return spoil_floats(hosts_agree, shared)


@contextlib.contextmanager
def _entering(mesh: Mesh, tree: Tree, from_first: bool = True) -> Iterator[tuple[Mesh, Tree]]:
    """Yields the mesh to use, and `tree` replicated over it.

    If `from_first`, all hosts get the first one's values. Hosts with different processors round
    differently, and if each ordered the units by its own sums they would not divide the same states
    between them.
    """
    with contextlib.ExitStack() as stack:
        if is_traced(tree):
            mesh = _with_expected_axis_types(mesh, tree)
        else:
            # `set_mesh` refuses any context but the plainest, even that of a rule for derivatives.
            stack.enter_context(jax.core.eval_context())
            stack.enter_context(jax.set_mesh(mesh))
            tree = jax.tree.map(partial(_replicate, mesh), tree)
        if from_first and mesh.is_multi_process:
            tree = _on_each_device(_from_first_device, mesh, False, False, tree)
        yield mesh, tree


def _with_expected_axis_types(mesh: Mesh, tree: object) -> Mesh:
    """Returns `mesh` if the trace around it or `tree` uses it, or else a copy with Auto axes."""
    in_use = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    in_use.append(jax.sharding.get_abstract_mesh())
    if mesh.abstract_mesh in in_use:
        return mesh
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _replicate(mesh: Mesh, leaf: Array) -> jax.Array:
    """Puts this host's values on each of its devices, with no check that other hosts agree."""
    values = np.asarray(leaf)
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, P()), lambda _: values)


@jax.jit(static_argnums=(0, 1, 2, 3))
def _on_each_device(
    function: Callable[[Mesh, Any], Any],
    mesh: Mesh,
    takes_shares: bool,
    gives_shares: bool,
    tree: Any,
) -> Any:
    """Calls `function(mesh, tree)` inside `shard_map`.

    The flags say whether its argument, and its result, are split among the devices or replicated.
    """
    in_specs = P(mesh.axis_names) if takes_shares else P()
    out_specs = P(mesh.axis_names) if gives_shares else P()
    mapped = jax.shard_map(
        partial(function, mesh), mesh=mesh, in_specs=(in_specs,), out_specs=out_specs
    )
    return mapped(tree)


def _all_equal(mesh: Mesh, word: jax.Array) -> jax.Array:
    # Each device writes its own slot, so no compiler can take the copies to be equal already.
    is_own_slot = jnp.arange(mesh.size) == lax.axis_index(mesh.axis_names)
    words = lax.psum(jnp.where(is_own_slot, word, 0), mesh.axis_names)
    return (words == words[0]).all()


def _from_first_device(mesh: Mesh, tree: Tree) -> Tree:
    is_first = lax.axis_index(mesh.axis_names) == 0

    def send(leaf: jax.Array) -> jax.Array:
        contribution = jnp.where(is_first, leaf, jnp.zeros_like(leaf))
        if leaf.dtype == bool:
            contribution = contribution.astype(np.int32)
        return lax.psum(contribution, mesh.axis_names).astype(leaf.dtype)

    return jax.tree.map(send, tree)


def _take_share(mesh: Mesh, tree: Tree) -> Tree:
    """Returns this device's rows. Where they do not divide, the last row is repeated."""

    def take(leaf: jax.Array) -> jax.Array:
        size = math.ceil(len(leaf) / mesh.size)
        first = size * lax.axis_index(mesh.axis_names)
        return leaf.at[first + jnp.arange(size, dtype=first.dtype)].get(mode="clip")

    return jax.tree.map(take, tree)


def _gather_shares(mesh: Mesh, shares: Tree) -> Tree:
    return lax.all_gather(shares, mesh.axis_names, tiled=True, to="invarying")


def _step_on_one_device(step: Partial, index: jax.Array, rows: Tree) -> Tree:
    return step(0, index, rows)


def _step_in_place(step: Partial, index: jax.Array, rows: Tree, *, split: RowSplit) -> Tree:
    """Takes one step of a loop, in which each device moves the rows that it holds."""
    assert split.mesh is not None
    has_devices = isinstance(split.mesh, Mesh) or not jax.sharding.get_abstract_mesh().empty
    if not has_devices and not split.mesh.explicit_axes:
        # A `jit` that only closes over its sharded arrays runs on one device, where `shard_map`
        # fails. A tracer does not show whether this is such a one, so XLA is left to split them.
        shares = jax.tree.map(lambda x: x.reshape(split.num_shares, -1, *x.shape[1:]), rows)
        moved = jax.vmap(step, (0, None, 0))(jnp.arange(split.num_shares), index, shares)
        return jax.tree.map(lambda new, old: new.reshape(old.shape), moved, rows)

    def step_own_rows(step: Partial, index: jax.Array, rows: Tree) -> Tree:
        return step(lax.axis_index(split.axes), index, rows)

    # A user's function was traced with no mesh, and would fail the check of what varies. Only a
    # result that the devices share needs that check, for its gradient.
    mapped = jax.shard_map(
        step_own_rows,
        mesh=split.mesh,
        in_specs=(P(), P(), P(split.axes)),
        out_specs=P(split.axes),
        check_vma=False,
    )
    return mapped(step, index, rows)
