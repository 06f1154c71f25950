"""Loops spread over the devices of a mesh. Devices talk only before and after a loop.

Sharded values exist only in here: what goes in and what comes out is the same on every device. So
the rest of the library need not know whether a mesh's axes are Auto or Explicit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial

from jrbm._base.blocks import Progress, is_traced, run
from jrbm._base.checks import nan_unless
from jrbm._base.random import fingerprint
from jrbm._base.tally import Tally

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


def _varying(mesh: Mesh, tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: lax.pcast(leaf, mesh.axis_names, to="varying"), tree)


@jax.jit(static_argnums=(0, 1, 2))
def _on_devices(
    function: Callable[..., Any], mesh: Mesh, split: tuple[bool, bool], shared: Any, own: Any
) -> Any:
    """Calls `function(mesh, shared, own)` on each device.

    `split` says whether `own`, and whether the result, has a part for each device.
    """
    own_spec, out_spec = (P(mesh.axis_names) if flag else P() for flag in split)
    mapped = jax.shard_map(
        partial(function, mesh), mesh=mesh, in_specs=(P(), own_spec), out_specs=out_spec
    )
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


def _spread(
    mesh: Mesh, loop: Callable[[Mesh, Partial, Tree], Tree], step: Partial, carry: Tree
) -> Tree:
    """Runs `loop` on the mesh, once its hosts agree on the inputs."""
    if is_traced(step, carry):
        mesh = _usable(mesh, (step, carry))
        result = loop(mesh, step, carry)
        if not mesh.is_multi_process:
            return result
        same = _on_devices(_all_equal, mesh, (False, False), None, fingerprint((step, carry)))
        return jax.tree.map(lambda x: nan_unless(same, x) if x.dtype.kind == "f" else x, result)

    word = fingerprint((step, carry)) if mesh.is_multi_process else None
    with jax.set_mesh(mesh):
        if word is not None and not _on_devices(
            _all_equal, mesh, (False, False), None, _publish(mesh, word)
        ):
            raise ValueError(
                "The hosts of the mesh hold different parameters, keys or data. Load the same "
                "ones on each, or use jax.experimental.multihost_utils.broadcast_one_to_all."
            )
        result = jax.tree.map(np.asarray, loop(mesh, *_publish(mesh, (step, carry))))
    # Tied to no device, the result combines with the caller's arrays wherever they are.
    return jax.tree.map(jnp.asarray, result)


def _copy_for_device(mesh: Mesh, _: None, tally: Tally) -> Tally:
    return _varying(mesh, jax.tree.map(lambda leaf: leaf[None], tally))


def _add_own_tile(
    mesh: Mesh, shared: tuple[Partial, jax.Array, jax.Array], tallies: Tally
) -> Tally:
    step, num_tiles, turn = _varying(mesh, shared)
    tile = turn * mesh.size + lax.axis_index(mesh.axis_names)
    old = jax.tree.map(lambda leaf: leaf[0], tallies)
    new = step(jnp.minimum(tile, num_tiles - 1), old)
    return jax.tree.map(lambda new, old: jnp.where(tile < num_tiles, new, old)[None], new, old)


def _merge(mesh: Mesh, _: None, tallies: Tally) -> Tally:
    scale = lax.pmax(lax.stop_gradient(tallies.scale[0]), mesh.axis_names)
    shrink = jnp.exp(tallies.scale[0] - scale)
    parts = jax.tree.map(lambda leaf: leaf[0] * shrink, (tallies.sums, tallies.errors))
    return Tally(scale, *lax.psum(parts, mesh.axis_names))


@jax.tree_util.register_static
class _Static(tuple[Any, ...]):
    """Values that a `Partial` should treat as constants."""


def _turn(static: _Static, shared: tuple[Any, ...], index: jax.Array, parts: Tree) -> Tree:
    """One step of a loop, in which each device moves its own part."""
    move, mesh = static
    return _on_devices(move, mesh, (True, True), (*shared, index), parts)


def sum_tiles(mesh: Mesh, step: Partial, tally: Tally, num_tiles: int, bar: Progress) -> Tally:
    """Deals the tiles to the devices in turn, and merges their tallies at the end."""

    def loop(mesh: Mesh, step: Partial, tally: Tally) -> Tally:
        tallies = _on_devices(_copy_for_device, mesh, (False, True), None, tally)
        turn = Partial(_turn, _Static([_add_own_tile, mesh]), (step, num_tiles))
        tallies = run(turn, tallies, -(-num_tiles // mesh.size), bar)
        return _on_devices(_merge, mesh, (True, False), None, tallies)

    return _spread(mesh, loop, step, tally)


def _own_chains(mesh: Mesh, _: None, chains: Tree) -> Tree:
    """This device's share. Where the chains do not divide, the last is repeated."""

    def share(leaf: jax.Array) -> jax.Array:
        size = -(-len(leaf) // mesh.size)
        return leaf.at[size * lax.axis_index(mesh.axis_names) + jnp.arange(size)].get(mode="clip")

    return jax.tree.map(share, _varying(mesh, chains))


def _move_own_chains(mesh: Mesh, shared: tuple[Partial, jax.Array], chains: Tree) -> Tree:
    step, index = _varying(mesh, shared)
    return step(index, chains)


def _all_chains(mesh: Mesh, _: None, chains: Tree) -> Tree:
    return lax.all_gather(chains, mesh.axis_names, tiled=True, to="invarying")


def run_chains(mesh: Mesh, step: Partial, chains: Tree, num_steps: int, bar: Progress) -> Tree:
    """As `run`, for a carry whose leading axis holds independent chains."""

    def loop(mesh: Mesh, step: Partial, chains: Tree) -> Tree:
        parts = _on_devices(_own_chains, mesh, (False, True), None, chains)
        turn = Partial(_turn, _Static([_move_own_chains, mesh]), (step,))
        parts = run(turn, parts, num_steps, bar)
        gathered = _on_devices(_all_chains, mesh, (True, False), None, parts)
        return jax.tree.map(lambda new, old: new[: len(old)], gathered, chains)

    return _spread(mesh, loop, step, chains)
