"""Block Gibbs sampling: draw `h` given `v`, then `v` given `h`, and so on.

Each row has a seed of its own, made from the key and the row's number. So its draws do not depend
on how the rows are cut into batches or shared among devices, or on `jit`.
"""

from typing import NamedTuple

import jax
from jax.tree_util import Partial

from jrbm.layers.base import Layer
from jrbm.layers.holes import Holes
from jrbm.layers.standardisation import CastStates, to_features, to_states
from jrbm.layers.states import cast_states
from jrbm.mcmc.tempered import draw_hidden, draw_visible
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.energies import hidden_input, map_states, terms_per_row
from jrbm.model.rbm import RBM, is_heavy, swap_layers
from jrbm.model.rows import check_rows
from jrbm.runtime import checks, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, Scalar, dense, select
from jrbm.runtime.batches import Batch, RowCost, map_rows
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, is_traced
from jrbm.runtime.loops import run_loop
from jrbm.runtime.public import public_function

# The step whose random numbers start a chain's empty columns. Sweeps count from 0.
_START_STEP = -1


@public_function
def sample_hidden(key: jax.Array, params: RBM, v: ArrayLike) -> Array:
    """Draws `h` given `v`. States shaped `(..., columns)` give states shaped `(..., units)`.

    Examples:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_hidden(jax.random.key(0), model, [[1, 0], [0, 1], [1, 1]]).shape
        (3, 2)
    """
    seed = random.seed_from(key)
    params = with_resolved_units(check_params(params), "hidden")
    return map_states(Partial(_draw_hidden, seed), params, check_rows(params, v).states)


@public_function
def sample_visible(key: jax.Array, params: RBM, h: ArrayLike) -> Array:
    """Draws `v` given `h`. States shaped `(..., units)` give states shaped `(..., columns)`.

    Examples:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_visible(jax.random.key(0), model, [1, 0]).shape
        (2,)
    """
    seed = random.seed_from(key)
    swapped = swap_layers(with_resolved_units(check_params(params), "visible"))
    return map_states(Partial(_draw_hidden, seed), swapped, check_rows(swapped, h, name="h").states)


def _draw_hidden(seed: Array, params: RBM, v: Array, row_numbers: Array) -> Array:
    seeds = random.for_rows(seed, row_numbers)
    h = params.hidden_layer.draw(seeds, hidden_input(params, v))
    return xp.stop_gradient(to_states(params.hidden_layer, h))


@public_function
def gibbs(
    key: jax.Array,
    params: RBM,
    v: ArrayLike,
    *,
    num_steps: int = 1,
    observed: ArrayLike | None = None,
    progress: bool | None = None,
) -> Array:
    """Runs one block Gibbs chain from each row of `v`, and returns the last visible states.

    Chains can take very long to pass between modes. Where the smaller layer can be enumerated,
    `sample` and `impute` are exact. No gradient flows through the draws.

    Args:
        key: A JAX random key.
        params: The model, of any size.
        v: Starting states, shaped `(..., columns)`.
        num_steps: The number of sweeps. Each draws `h`, then `v`.
        observed: A mask that broadcasts against `v`. Columns where it is True stay as they are. The
            others start from `v`, or at random where `v` is NaN.
        progress: As in `log_partition`.

    Examples:
        >>> import jax, jrbm
        >>> import jax.numpy as jnp
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> v = jrbm.gibbs(jax.random.key(0), model, [1, jnp.nan], observed=[True, False])
        >>> print(v[0])
        1.0
    """
    seed = random.seed_from(key)
    params = xp.stop_gradient(with_resolved_units(check_params(params), "visible"))
    num_steps = checks.check_count(num_steps, "num_steps", minimum=0)
    layer = params.layer
    rows = check_rows(params, v, observed)

    tables = [rows.states]
    max_holes = None
    if rows.mask is not None:
        starts = dense(rows.states)
        is_empty = select(~rows.mask, xp.isnan(starts), False)
        # A hole that is not empty starts its chain, so it too must hold a state.
        starts = check_rows(params, select(~is_empty, starts, False)).states
        tables = [starts, rows.mask, is_empty]
        max_holes = Holes.most_in(layer, rows.mask)

    def run_chains(batch: Batch, context: tuple[RBM, Array], starts: Array, *masks: Array) -> Array:
        placed_params, _ = context
        states = cast_states(layer, starts, params.weights.dtype)
        clamp = None
        if masks:
            mask, is_empty = masks
            clamp = _Clamp(mask, is_empty, rows.valid)
        chains = _start_chains(layer, seed, batch.numbers, states, clamp, max_holes)
        if not is_traced(chains):
            batch.bar.weight = batch.count / max(num_steps, 1)
        step = Partial(gibbs_step, chains.seeds, placed_params, chains.holes)
        last = run_loop(step, chains.v, num_steps, batch.bar, batch.on_host, is_heavy(params))
        return _last_states(layer, last, states, clamp)

    # A row holds its features, and as many again for each vector in the basis of its holes.
    num_basis_vectors = 0 if max_holes is None else max_holes
    numbers_per_row = max(params.weights.shape) * (1 + num_basis_vectors)
    cost = RowCost(numbers_per_row, terms=2 * terms_per_row(params), steps=num_steps)
    return map_rows(run_chains, (params, seed), *tables, cost=cost, progress=progress)


def gibbs_step(seeds: Array, params: RBM, holes: Holes | None, step: Array, v: Array) -> Array:
    """Returns the features `v` after sweep number `step`. With `holes`, only those move."""
    seeds = random.fold(seeds, step)
    new = draw_visible(seeds, params, draw_hidden(seeds, params, v)).visible
    return new if holes is None else holes.redrawn(params.layer, v, new)


class _Clamp(NamedTuple):
    """Which columns of some chains stay as they are. The masks broadcast against the states.

    Attributes:
        mask: True at the clamped columns.
        is_empty: True at the free columns that the user gave no start.
        valid: For each row of a traced mask, whether it held only 0 and 1.
    """

    mask: Array
    is_empty: Array
    valid: Scalar


class _Chains(NamedTuple):
    """Some chains at their start.

    Attributes:
        seeds: One for each chain, shaped `(..., 2)`.
        holes: The features that may move, or None if all may.
        v: The visible features, shaped `(..., features)`.
    """

    seeds: Array
    holes: Holes | None
    v: Array


@host_or_jit(static_argnums=5)
def _start_chains(
    layer: Layer,
    seed: Array,
    row_numbers: Array,
    states: CastStates,
    clamp: _Clamp | None,
    max_holes: int | None,
) -> _Chains:
    """Gives each row its seed and its features, with any empty columns drawn at random."""
    seeds = random.for_rows(seed, row_numbers)
    if clamp is None:
        return _Chains(seeds, None, to_features(layer, states))
    no_inputs = xp.zeros_like(layer.features(states.values))
    drawn = to_states(layer, layer.draw(random.fold(seeds, _START_STEP), no_inputs))
    starts = xp.where(clamp.is_empty, drawn, states.values)
    v = to_features(layer, states._replace(values=starts))
    is_valid = xp.broadcast_to(xp.expand_dims(clamp.valid, -1), v.shape)
    v = nan_unless(is_valid, v)
    mask = xp.broadcast_to(clamp.mask, states.values.shape)
    return _Chains(seeds, Holes.of(layer, mask, max_holes), v)


@host_or_jit
def _last_states(layer: Layer, v: Array, starts: CastStates, clamp: _Clamp | None) -> Array:
    """Returns the states that have the features `v`, with clamped columns exactly as they began."""
    states = to_states(layer, v)
    if clamp is None:
        return states
    # The way through features and back may round a clamped value.
    is_kept = xp.broadcast_to(clamp.mask, states.shape) & ~xp.isnan(states)
    return xp.where(is_kept, starts.values, states)
