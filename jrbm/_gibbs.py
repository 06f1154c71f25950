"""Block Gibbs sampling. `sweep` is the one step that sampling, annealing and training share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jrbm._checks import (
    ArrayLike,
    check_count,
    check_key,
    check_mask,
    check_states,
    check_width,
    concrete,
    nan_unless,
    select,
)
from jrbm._layer import draw
from jrbm._model import check_hidden, check_visible, hidden_input, visible_input
from jrbm._params import RBM, check_params
from jrbm._random import fold, make_seeds, uniform
from jrbm._run import Progress, run

Tilt = Callable[[jax.Array], jax.Array]


class Sweep(NamedTuple):
    """New states, and the model's own inputs from which they were drawn."""

    visible: jax.Array
    hidden: jax.Array
    visible_input: jax.Array
    hidden_input: jax.Array


def draw_layer(seeds: jax.Array, logits: jax.Array) -> jax.Array:
    return draw(uniform(seeds, logits.shape[-1], logits.dtype), logits)


def _unchanged(inputs: jax.Array) -> jax.Array:
    return inputs


def sweep(
    seeds: jax.Array,
    params: RBM,
    v: jax.Array,
    tilt_hidden: Tilt = _unchanged,
    tilt_visible: Tilt = _unchanged,
    revise: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]] | None = None,
) -> Sweep:
    """Draws h given v, then v given h.

    A tilt turns a layer's inputs into its logits. `revise` may move h and the visible inputs
    between the two draws, by any step that keeps the distribution of h.
    """
    to_hidden = hidden_input(params, v)
    h = draw_layer(fold(seeds, 0), tilt_hidden(to_hidden))
    to_visible = visible_input(params, h)
    if revise is not None:
        h, to_visible = revise(h, to_visible)
    return Sweep(draw_layer(fold(seeds, 1), tilt_visible(to_visible)), h, to_visible, to_hidden)


def gibbs_step(
    seeds: jax.Array, params: RBM, observed: jax.Array | None, step: jax.Array, v: jax.Array
) -> jax.Array:
    new = sweep(fold(seeds, step), params, v).visible
    # A row that has gone NaN must show it even where it is clamped.
    return new if observed is None else jnp.where(observed & ~jnp.isnan(new), v, new)


@jax.jit
def _sample(key: jax.Array, logits: jax.Array) -> jax.Array:
    return draw_layer(make_seeds(key, logits.shape[:-1]), logits)


def sample_hidden(key: jax.Array, params: RBM, v: ArrayLike) -> jax.Array:
    """Draws `h` given `v`: zeros and ones, shaped `(..., H)`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_hidden(jax.random.key(0), model, [[1, 0], [0, 1], [1, 1]]).shape
        (3, 2)
    """
    return _sample(check_key(key), hidden_input(*check_visible(params, v)))


def sample_visible(key: jax.Array, params: RBM, h: ArrayLike) -> jax.Array:
    """Draws `v` given `h`: zeros and ones, shaped `(..., V)`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_visible(jax.random.key(0), model, [1, 0]).shape
        (2,)
    """
    return _sample(check_key(key), visible_input(*check_hidden(params, h)))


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
    `sample` and `impute` are exact. Draws are piecewise constant in the parameters, so no gradient
    flows through them.

    Args:
        key: A JAX random key.
        params: The model, of any size.
        v: Starting states, shaped `(..., V)`.
        num_steps: The number of sweeps. Each draws `h`, then `v`.
        observed: A mask that broadcasts against `v`. Units where it is True stay as they are. The
            others start from `v`, or from a coin toss where `v` is NaN.
        progress: As in `log_partition`.

    Example:
        >>> import jax, jrbm
        >>> import jax.numpy as jnp
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> v = jrbm.gibbs(jax.random.key(0), model, [1, jnp.nan], observed=[True, False])
        >>> print(v[0])
        1.0
    """
    key, params = check_key(key), check_params(params)
    num_steps = check_count(num_steps, "num_steps", minimum=0)
    width, dtype = params.weights.shape[0], params.weights.dtype
    start_key, key = jax.random.split(key)
    mask = None
    if observed is None:
        v = check_states(v, width, dtype)
    else:
        v = check_width(v, width, "v")
        mask, valid = check_mask(observed, v.shape)
        values = v if (known := concrete(v)) is None else known
        unset = select(mask, False, values != values)
        v = check_states(select(unset, False, v), width, dtype)
        coins = _sample(start_key, jnp.zeros_like(v))
        v = nan_unless(jnp.broadcast_to(valid[..., None], v.shape), jnp.where(unset, coins, v))
        mask = jnp.broadcast_to(mask, v.shape)
    step = Partial(gibbs_step, make_seeds(key, v.shape[:-1]), lax.stop_gradient(params), mask)
    with Progress("Gibbs sweeps", num_steps, progress) as bar:
        return run(step, v, num_steps, bar)
