"""Block Gibbs sampling."""

from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.layers.base import Layer
from jrbm.layers.holes import Holes
from jrbm.layers.standardisation import CastStates, to_features, to_states
from jrbm.layers.states import cast_states, check_states, check_width
from jrbm.mcmc.tempered import sweep
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.energies import hidden_input, map_states, terms_per_row
from jrbm.model.rbm import RBM, is_heavy, swap_layers
from jrbm.runtime import checks, labels, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, dense, select, to_host
from jrbm.runtime.batches import Batch, RowCost, map_rows
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, is_traced, public_function
from jrbm.runtime.loops import run_loop


def gibbs_step(seeds: Array, params: RBM, holes: Holes | None, step: Array, v: Array) -> Array:
    new = sweep(random.fold(seeds, step), params, v).visible
    return new if holes is None else holes.redrawn(params.layer, v, new)


def _draw_other(seed: Array, params: RBM, v: Array, numbers: Array) -> Array:
    drawn = params.hidden_layer.draw(random.for_rows(seed, numbers), hidden_input(params, v))
    return xp.stop_gradient(to_states(params.hidden_layer, drawn))


def draw_other(seed: Array, params: RBM, states: Array) -> Array:
    """Hidden states for checked visible ones."""
    return map_states(Partial(_draw_other, seed), params, states)


@public_function
def sample_hidden(key: jax.Array, params: RBM, v: ArrayLike) -> jax.Array:
    """Draws `h` given `v`, shaped `(..., units)`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_hidden(jax.random.key(0), model, [[1, 0], [0, 1], [1, 1]]).shape
        (3, 2)
    """
    seed, params = random.seed_from(key), with_resolved_units(check_params(params), "hidden")
    return draw_other(seed, params, check_states(params.layer, v))


@public_function
def sample_visible(key: jax.Array, params: RBM, h: ArrayLike) -> jax.Array:
    """Draws `v` given `h`, shaped `(..., columns)`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_visible(jax.random.key(0), model, [1, 0]).shape
        (2,)
    """
    seed, params = random.seed_from(key), with_resolved_units(check_params(params), "visible")
    return draw_other(seed, swap_layers(params), check_states(params.hidden_layer, h, "h"))


@host_or_jit(static_argnums=4)
def _start(layer: Layer, seed: Array, numbers: Array, given: tuple[Any, ...], most: Any) -> Any:
    """Each chain's seed, its holes, and its first features."""
    (states, mask, unset, valid), seeds = given, random.for_rows(seed, numbers)
    if mask is None:
        return seeds, None, to_features(layer, states)
    blank = xp.zeros_like(layer.features(states.values))
    drawn = to_states(layer, layer.draw(random.fold(seeds, -1), blank))
    start = to_features(layer, states._replace(values=xp.where(unset, drawn, states.values)))
    start = nan_unless(xp.broadcast_to(valid[..., None], start.shape), start)
    return seeds, Holes.of(layer, xp.broadcast_to(mask, states.values.shape), most), start


@host_or_jit
def _finish(layer: Layer, last: Array, states: CastStates, mask: Array | None) -> Array:
    found = to_states(layer, last)
    if mask is None:
        return found
    # The way through features and back may round a clamped value.
    return xp.where(xp.broadcast_to(mask, found.shape) & ~xp.isnan(found), states.values, found)


@public_function
def gibbs(
    key: jax.Array,
    params: RBM,
    v: ArrayLike,
    *,
    num_steps: int = 1,
    observed: ArrayLike | None = None,
    progress: bool | None = None,
) -> jax.Array:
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

    Example:
        >>> import jax, jrbm
        >>> import jax.numpy as jnp
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> v = jrbm.gibbs(jax.random.key(0), model, [1, jnp.nan], observed=[True, False])
        >>> print(v[0])
        1.0
    """
    seed, params = random.seed_from(key), with_resolved_units(check_params(params), "visible")
    num_steps = checks.check_count(num_steps, "num_steps", minimum=0)
    params, dtype = xp.stop_gradient(params), params.weights.dtype
    labels.check_mask("v", v, observed)
    layer, masks, valid, most = params.layer, [], np.True_, None
    v = to_host(check_width(layer, dense(v), "v"))
    if observed is not None:
        mask, valid = checks.check_mask(observed, v.shape)
        masks = [mask, unset := select(mask, False, v != v)]
        v, most = select(unset, False, v), Holes.most_in(layer, mask)

    def chains(batch: Batch, context: Any, v: Array, mask: Any = None, unset: Any = None) -> Array:
        states = cast_states(layer, v, dtype)
        seeds, holes, start = _start(layer, seed, batch.numbers, (states, mask, unset, valid), most)
        step = Partial(gibbs_step, seeds, context[0], holes)
        if not is_traced(start):
            batch.bar.weight = batch.count / max(num_steps, 1)
        last = run_loop(step, start, num_steps, batch.bar, batch.on_host, is_heavy(params))
        return _finish(layer, last, states, mask)

    return map_rows(
        chains,
        (params, seed),
        check_states(layer, v),
        *masks,
        cost=RowCost(
            max(params.weights.shape) * (1 + (most or 0)), 2 * terms_per_row(params), num_steps
        ),
        progress=progress,
    )
