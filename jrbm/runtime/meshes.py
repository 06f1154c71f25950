"""Loops spread over the devices of a mesh. Devices talk only before and after a loop.

A caller's own sharded rows stay where they are. Otherwise sharded values exist only in here, and
what goes in and comes out is the same on every device. So the rest of the library need not know
whether a mesh's axes are Auto or Explicit.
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
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

from jrbm.runtime import xp
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import is_traced
from jrbm.runtime.loops import Progress, run_loop
from jrbm.runtime.random import fingerprint
from jrbm.runtime.trees import static_partial

Tree = TypeVar("Tree")


def check_mesh(mesh: Any) -> None:
    if mesh is not None and (not isinstance(mesh, Mesh) or mesh.empty):
        raise ValueError(
            f"mesh must be a jax.sharding.Mesh with devices, but is {type(mesh).__name__}. "
            "Make one with jax.make_mesh((jax.device_count(),), ('devices',))."
        )


def _explicit_sharding(array: Any) -> Any:
    """The sharding in an array's type, if it splits the array over an Explicit axis."""
    if isinstance(array, jax.Array) and any(jax.typeof(array).sharding.spec):
        return array.sharding if not is_traced(array) else jax.typeof(array).sharding
    return None


def replicated(tree: Tree) -> Tree:
    """Gathers arrays that are split over Explicit axes, on which most indexing is an error."""

    def gather(array: Any) -> Any:
        sharding = _explicit_sharding(array)
        return array if sharding is None else jax.reshard(array, sharding.update(spec=P()))

    return jax.tree.map(gather, tree)


@jax.jit(static_argnums=(0, 1, 2))
def _on_devices(
    function: Callable[..., Any], mesh: Mesh, split: tuple[bool, bool], shared: Any, own: Any
) -> Any:
    """Calls `function(mesh, shared, own)` on each device.

    `split` says whether `own`, and whether the result, has a part for each device.
    """
    own_spec, out_spec = (P(mesh.axis_names) if flag else P() for flag in split)
    # A user's function was traced with no mesh, and would fail the check of what varies. Only a
    # shared result needs that check, for its gradient.
    specs: Any = {"in_specs": (P(), own_spec), "out_specs": out_spec, "check_vma": not split[1]}
    mapped = jax.shard_map(partial(function, mesh), mesh=mesh, **specs)
    return mapped(shared, own)


def _all_equal(mesh: Mesh, _: None, word: jax.Array) -> jax.Array:
    # Each device writes its own slot, so no compiler can take the copies to be equal already.
    slots = jnp.where(jnp.arange(mesh.size) == lax.axis_index(mesh.axis_names), word, 0)
    words = lax.psum(slots, mesh.axis_names)
    return (words == words[0]).all()


def _usable(mesh: Mesh, tree: Any) -> Mesh:
    """The mesh with the axis types that its surroundings expect."""
    seen = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree)]
    if mesh.abstract_mesh in [jax.sharding.get_abstract_mesh(), *seen]:
        return mesh
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _publish(mesh: Mesh, tree: Tree) -> Tree:
    """This host's values, as arrays that are replicated over the mesh."""

    def publish(leaf: Any) -> jax.Array:
        values = np.asarray(leaf)
        return jax.make_array_from_callback(
            values.shape, NamedSharding(mesh, P()), lambda _: values
        )

    return jax.tree.map(publish, tree)


def _from_first_device(mesh: Mesh, _: None, tree: Tree) -> Tree:
    is_first = lax.axis_index(mesh.axis_names) == 0

    def send(leaf: jax.Array) -> jax.Array:
        own = jnp.where(is_first, leaf, jnp.zeros_like(leaf))
        sent = lax.psum(own.astype(np.int32) if own.dtype == bool else own, mesh.axis_names)
        return sent.astype(own.dtype)

    return jax.tree.map(send, tree)


@contextlib.contextmanager
def _on_mesh(mesh: Mesh) -> Iterator[None]:
    """For concrete work. `set_mesh` refuses even the context of a rule for derivatives."""
    with jax.core.eval_context(), jax.set_mesh(mesh):
        yield


def _spread(mesh: Mesh, work: Callable[..., Any], *trees: Any) -> Any:
    """Calls `work(mesh, *trees)` on the mesh, where all hosts have the first one's values.

    Hosts with different processors round differently. If each chose its own order of units by its
    own sums, they would not divide the same states between them.
    """

    def call(mesh: Mesh, trees: Any) -> Any:
        if mesh.is_multi_process:
            trees = _on_devices(_from_first_device, mesh, (False, False), None, trees)
        return work(mesh, *trees)

    if is_traced(trees):
        return call(_usable(mesh, trees), trees)
    with _on_mesh(mesh):
        # On the host, the result combines with the caller's arrays wherever they are.
        return jax.tree.map(np.asarray, call(mesh, _publish(mesh, trees)))


def from_first_host(mesh: Mesh | None, inputs: Any, derived: Tree) -> Tree:
    """The first host's `derived`, if all hosts have the same `inputs`. If traced, or else NaN."""
    if mesh is None or not mesh.is_multi_process:
        return derived
    word = fingerprint(inputs)
    if is_traced(inputs, word):
        same = _on_devices(_all_equal, _usable(mesh, inputs), (False, False), None, word)
    else:
        with _on_mesh(mesh):
            same = bool(_on_devices(_all_equal, mesh, (False, False), None, _publish(mesh, word)))
        if not same:
            raise ValueError(
                "The hosts of the mesh hold different parameters, keys or data. Load the same "
                "ones on each, or use jax.experimental.multihost_utils.broadcast_one_to_all."
            )
    shared = _spread(mesh, lambda _, tree: tree, derived)
    return jax.tree.map(lambda x: nan_unless(same, x) if x.dtype.kind == "f" else x, shared)


def _copy_for_device(mesh: Mesh, _: None, carry: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[None], carry)


def _take_own_step(mesh: Mesh, shared: tuple[Partial, jax.Array, jax.Array], carries: Tree) -> Tree:
    step, num_steps, turn = shared
    index = turn * mesh.size + lax.axis_index(mesh.axis_names)
    old = jax.tree.map(lambda leaf: leaf[0], carries)
    new = step(jnp.minimum(index, num_steps - 1), old)
    return jax.tree.map(lambda new, old: jnp.where(index < num_steps, new, old)[None], new, old)


def _merge(mesh: Mesh, merge: Partial, carries: Tree) -> Tree:
    return merge(jax.tree.map(lambda leaf: leaf[0], carries), mesh.axis_names)


def _turn(shared: tuple[Any, ...], index: jax.Array, parts: Tree, *, move: Any, mesh: Mesh) -> Tree:
    """One step of a loop, in which each device moves its own part."""
    return _on_devices(move, mesh, (True, True), (*shared, index), parts)


def deal_steps(
    mesh: Mesh,
    step: Partial,
    carry: Tree,
    num_steps: int,
    merge: Callable[..., Tree],
    bar: Progress,
) -> Tree:
    """Deals a loop's steps to the devices in turn. `merge(carry, axes)` joins them at the end."""

    def loop(mesh: Mesh, step: Partial, carry: Tree) -> Tree:
        carries = _on_devices(_copy_for_device, mesh, (False, True), None, carry)
        turn = static_partial(_turn, (step, num_steps), move=_take_own_step, mesh=mesh)
        carries = run_loop(turn, carries, -(-num_steps // mesh.size), bar)
        return _on_devices(_merge, mesh, (True, False), Partial(merge), carries)

    return _spread(mesh, loop, step, carry)


def _own_chains(mesh: Mesh, _: None, chains: Tree) -> Tree:
    """This device's share. Where the chains do not divide, the last is repeated."""

    def share(leaf: jax.Array) -> jax.Array:
        size = -(-len(leaf) // mesh.size)
        return leaf.at[size * lax.axis_index(mesh.axis_names) + jnp.arange(size)].get(mode="clip")

    return jax.tree.map(share, chains)


def _move_own_chains(mesh: Mesh, shared: tuple[Partial, jax.Array], chains: Tree) -> Tree:
    step, index = shared
    return step(index, chains)


def _all_chains(mesh: Mesh, _: None, chains: Tree) -> Tree:
    return lax.all_gather(chains, mesh.axis_names, tiled=True, to="invarying")


def run_chains(mesh: Mesh, step: Partial, chains: Tree, num_steps: int, bar: Progress) -> Tree:
    """As `run`, for a carry whose leading axis holds independent chains."""

    def loop(mesh: Mesh, step: Partial, chains: Tree) -> Tree:
        parts = _on_devices(_own_chains, mesh, (False, True), None, chains)
        turn = static_partial(_turn, (step,), move=_move_own_chains, mesh=mesh)
        parts = run_loop(turn, parts, num_steps, bar)
        gathered = _on_devices(_all_chains, mesh, (True, False), None, parts)
        return jax.tree.map(lambda new, old: new[: len(old)], gathered, chains)

    return _spread(mesh, loop, step, chains)


class RowSplit(NamedTuple):
    """How the rows of a table are shared among devices, in equal runs."""

    mesh: Any = None
    axes: tuple[str, ...] = ()
    is_in_place: bool = False  # whether they already lie so

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def run(self, step: Partial, rows: Tree, num_steps: int, bar: Progress) -> Tree:
        """As `run`, for `step(share, index, rows)`, where each device sees its own rows."""
        if self.mesh is None:
            return run_loop(Partial(_on_one_device, step), rows, num_steps, bar)
        if self.is_in_place:
            return run_loop(static_partial(_in_place, step, split=self), rows, num_steps, bar)
        return run_chains(
            self.mesh, static_partial(_on_share, step, axes=self.axes), rows, num_steps, bar
        )


def _on_one_device(step: Partial, index: jax.Array, rows: Tree) -> Tree:
    return step(0, index, rows)


def _on_share(step: Partial, index: jax.Array, rows: Tree, *, axes: tuple[str, ...]) -> Tree:
    return step(lax.axis_index(axes), index, rows)


def _in_place(step: Partial, index: jax.Array, rows: Tree, *, split: RowSplit) -> Tree:
    mesh, axes, _ = split
    has_devices = isinstance(mesh, Mesh) or not jax.sharding.get_abstract_mesh().empty
    if not has_devices and not mesh.explicit_axes:
        # A `jit` that only closes over its sharded arrays runs on one device, where `shard_map`
        # fails. A tracer does not show which it is, so XLA is left to split the shares.
        shares = jax.tree.map(lambda x: x.reshape(split.size, -1, *x.shape[1:]), rows)
        moved = jax.vmap(step, (0, None, 0))(jnp.arange(split.size), index, shares)
        return jax.tree.map(lambda new, old: new.reshape(old.shape), moved, rows)

    specs: Any = {"in_specs": (P(), P(), P(axes)), "out_specs": P(axes), "check_vma": False}
    return jax.shard_map(partial(_on_share, axes=axes), mesh=mesh, **specs)(step, index, rows)


def split_rows(states: Any, mesh: Mesh | None) -> RowSplit:
    """The split of a batch that is sharded along its first axis alone, or else one over `mesh`."""
    is_hidden = xp.has_tracers(states)
    sharding = getattr(jax.typeof(states) if is_hidden else states, "sharding", None)
    if isinstance(sharding, NamedSharding) and not sharding.mesh.manual_axes and states.ndim > 1:
        first, *others = (*sharding.spec, None)
        # A traced array does not show how it lies on Auto axes.
        axes = first or (sharding.mesh.auto_axes if is_hidden and not mesh else ())
        split = RowSplit(sharding.mesh, (axes,) if isinstance(axes, str) else axes, True)
        if split.size > 1 and len(states) % split.size == 0 and not any(others):
            return split
    return RowSplit() if mesh is None else RowSplit(mesh, mesh.axis_names)
