"""Block Gibbs sampling."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jrbm._base import (
    AnyArray,
    ArrayLike,
    Piece,
    checks,
    concrete,
    dense,
    labels,
    map_rows,
    nan_unless,
    random,
    run,
)
from jrbm._layers import BINARY, Layer, cast_states, check_states, check_width, to_features
from jrbm._model.energies import hidden_input, map_hidden, map_visible, visible_input
from jrbm._model.rbm import RBM
from jrbm._model.tempered import sweep
from jrbm._model.validation import check_params

# A longer run would pay more for padded rows than for a program of its own.
_MOST_PADDED_STEPS = 100


def gibbs_step(
    seeds: jax.Array, params: RBM, observed: jax.Array | None, step: jax.Array, v: jax.Array
) -> jax.Array:
    new = sweep(random.fold(seeds, step), params, v).visible
    # A row that has gone NaN must show it even where it is clamped.
    return new if observed is None else jnp.where(observed & ~jnp.isnan(new), v, new)


@jax.jit
def _sample(seed: jax.Array, numbers: jax.Array, layer: Layer, inputs: jax.Array) -> jax.Array:
    drawn = layer.draw(random.for_rows(seed, numbers), inputs)
    return lax.stop_gradient(layer.states(drawn))


def sample_hidden(key: jax.Array, params: RBM, v: ArrayLike) -> jax.Array:
    """Draws `h` given `v`: zeros and ones, shaped `(..., H)`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_hidden(jax.random.key(0), model, [[1, 0], [0, 1], [1, 1]]).shape
        (3, 2)
    """
    seed = random.make_seeds(checks.check_key(key), ())

    def draw(piece: Piece, params: RBM, v: jax.Array) -> jax.Array:
        return _sample(seed, piece.numbers, BINARY, hidden_input(params, v))

    return map_visible(draw, params, v, seed)


def sample_visible(key: jax.Array, params: RBM, h: ArrayLike) -> jax.Array:
    """Draws `v` given `h`, shaped `(..., columns)`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_visible(jax.random.key(0), model, [1, 0]).shape
        (2,)
    """
    seed = random.make_seeds(checks.check_key(key), ())

    def draw(piece: Piece, params: RBM, h: jax.Array) -> jax.Array:
        return _sample(seed, piece.numbers, params.layer, visible_input(params, h))

    return map_hidden(draw, params, h, seed)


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
    key, params = checks.check_key(key), lax.stop_gradient(check_params(params))
    num_steps = checks.check_count(num_steps, "num_steps", minimum=0)
    layer, dtype = params.layer, params.weights.dtype
    seed = random.make_seeds(key, ())
    labels.check_mask("v", v, observed)
    v, masks = check_width(layer, dense(v), "v"), []
    if observed is not None:
        mask, valid = checks.check_mask(observed, v.shape)
        values = v if (known := concrete(v)) is None else known
        masks = [mask, unset := checks.select(mask, False, values != values)]
        v = checks.select(unset, False, v)

    def chains(piece: Piece, v: AnyArray, mask: Any = None, unset: Any = None) -> jax.Array:
        states, seeds = cast_states(layer, v, dtype), random.for_rows(seed, piece.numbers)
        start = to_features(layer, states)
        if mask is not None:
            drawn = layer.draw(random.fold(seeds, -1), jnp.zeros_like(start))
            start = jnp.where(layer.spread(unset), drawn, start)
            start = nan_unless(jnp.broadcast_to(valid[..., None], start.shape), start)
            mask = jnp.broadcast_to(mask, v.shape)
        step = Partial(gibbs_step, seeds, params, None if mask is None else layer.spread(mask))
        piece.bar.weight = piece.count / max(num_steps, 1)
        last = layer.states(run(step, start, num_steps, piece.bar))
        # The way through features and back may round a clamped value.
        return last if mask is None else jnp.where(mask & ~jnp.isnan(last), states, last)

    return map_rows(
        chains,
        (params, seed),
        check_states(layer, v),
        *masks,
        width=max(params.weights.shape),
        padding="paid" if num_steps <= _MOST_PADDED_STEPS else "none",
        progress=progress,
    )
