"""Exact answers about a whole model: log Z, moments and samples."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm import _enumerate
from jrbm._checks import check_choice, check_count, check_key, nan_unless
from jrbm._enumerate import Options, check_model_size, on_platform, swaps_layers
from jrbm._gibbs import draw_layer
from jrbm._kernels import Moments, Plan, tile_log_weights
from jrbm._mesh import check_mesh, replicated
from jrbm._model import visible_input
from jrbm._params import RBM, Flips, check_params, flip, flip_saturated
from jrbm._random import descend, fold, make_seeds, sum_tree, uniform
from jrbm._run import run
from jrbm._tiles import Tally, add, empty_tally, to_bits, weigh


def log_partition(
    params: RBM,
    *,
    method: str = "auto",
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact `log Z`, summed over every state of the smaller layer.

    Time doubles with each unit of that layer, and memory does not grow. The gradient is the
    model's moments, and takes one more pass in bounded memory.

    Args:
        params: The model.
        method: `"auto"` takes the factored kernel wherever the weights allow it. `"direct"` always
            takes one softplus for each state and unit. Both are exact.
        max_units: The most units to enumerate. A larger model raises a `ValueError`.
        mesh: Devices to share the states among, on one host or many. All its axes are used.
        progress: Whether to show a bar. `None` shows one in a terminal or a notebook, once the
            call has run for two seconds. A traced call shows none.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_partition(model):.4f}")
        3.6541
    """
    check_choice(method, "method", ("auto", "direct"))
    check_mesh(mesh)
    params = check_params(replicated(params))
    check_model_size(params, max_units, "use estimate_log_partition")
    params, flips = flip_saturated(params)
    return flips.offset + _enumerate.log_z(params, Options(method, progress, mesh))


@jax.jit
def _unflip(means: Moments, flips: Flips) -> Moments:
    sign, hidden = 1 - 2 * flips.visible, flip(means.hidden, flips.hidden)
    partly = (
        jnp.outer(means.visible, flips.hidden) + means.visible_hidden * (1 - 2 * flips.hidden)[None]
    )
    both = jnp.outer(flips.visible, hidden) + sign[:, None] * partly
    return Moments(flip(means.visible, flips.visible), hidden, both)


def moments(
    params: RBM, *, max_units: int = 32, mesh: Mesh | None = None, progress: bool | None = None
) -> Moments:
    """The model's exact means of `v`, `h` and `v·hᵀ`. The options are those of `log_partition`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.moments(model).visible[0]:.4f}")
        0.3948
    """
    check_mesh(mesh)
    params = check_params(replicated(params))
    check_model_size(params, max_units, "average over chains from gibbs or ais")
    params, flips = flip_saturated(params)
    _, means = _enumerate.log_z_and_moments(params, Options(progress=progress, mesh=mesh))
    return _unflip(means, flips)


# The weight so far, and each draw's tile and place within it.
_Draws = tuple[Tally, jax.Array, jax.Array]


def _offer_tile(plan: Plan, seeds: jax.Array, tile: jax.Array, draws: _Draws) -> _Draws:
    """Each draw moves into the tile with the tile's share of the weight so far."""
    tally, tiles, places = draws
    tally, weights = weigh(tally, tile_log_weights(plan, tile))
    tree, seeds = sum_tree(weights.ravel()), fold(seeds, tile)
    tally = add(tally, tree[1])
    moves = uniform(fold(seeds, 0), 1, tree.dtype)[:, 0] * tally.sums <= tree[1]
    tiles = jnp.where(moves, tile.astype(tiles.dtype), tiles)
    return tally, tiles, jnp.where(moves, descend(tree, fold(seeds, 1)), places)


@jax.jit
def _decode(plan: Plan, draws: _Draws) -> jax.Array:
    (tally, tiles, places), tiling, dtype = draws, plan.tiling, plan.params.weights.dtype
    parts = (
        to_bits(places, tiling.low_bits + tiling.high_bits, dtype),
        to_bits(tiles, tiling.number_bits, dtype),
    )
    return nan_unless(~jnp.isnan(tally.sums), jnp.concatenate(parts, axis=1)[:, plan.hidden_places])


def _draw_smaller_layer(plan: Plan, options: Options, seeds: jax.Array) -> jax.Array:
    nowhere = jnp.zeros(len(seeds), jnp.int32)
    draws = empty_tally(jnp.zeros((), plan.params.weights.dtype)), nowhere, nowhere
    with _enumerate.progress_bar(plan, options, plan.tiling.num_tiles) as bar:
        return _decode(
            plan, run(Partial(_offer_tile, plan, seeds), draws, plan.tiling.num_tiles, bar)
        )


@jax.jit
def _visible_states(seeds: jax.Array, params: RBM, flips: Flips, drawn: jax.Array) -> jax.Array:
    v = drawn if swaps_layers(params) else draw_layer(seeds, visible_input(params, drawn))
    return flip(v, flips.visible)


def sample(
    key: jax.Array,
    params: RBM,
    num_samples: int,
    *,
    max_units: int = 32,
    progress: bool | None = None,
) -> jax.Array:
    """Independent, exact draws of `v`, shaped `(num_samples, V)`. There is no chain to mix.

    All draws are made in one pass over the states. The options are those of `log_partition`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> v = jrbm.sample(jax.random.key(0), model, 100_000)
        >>> print(f"{v[:, 0].mean():.1f}")
        0.4
    """
    key, params = check_key(key), check_params(params)
    num_samples = check_count(num_samples, "num_samples", minimum=0)
    check_model_size(params, max_units, "run chains with gibbs")
    params, flips = flip_saturated(lax.stop_gradient(params))
    state_seeds, visible_seeds = make_seeds(key, (2, num_samples))
    drawn = on_platform(_draw_smaller_layer, params, Options(progress=progress), state_seeds)
    return _visible_states(visible_seeds, params, flips, drawn)
