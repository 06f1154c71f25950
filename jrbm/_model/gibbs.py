"""Block Gibbs sampling."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jrbm._base import ArrayLike, Progress, checks, concrete, nan_unless, random, run
from jrbm._layers import BINARY, Layer, check_features, check_width
from jrbm._model.energies import check_hidden, check_visible, hidden_input, visible_input
from jrbm._model.rbm import RBM
from jrbm._model.tempered import sweep
from jrbm._model.validation import check_params


def gibbs_step(
    seeds: jax.Array, params: RBM, observed: jax.Array | None, step: jax.Array, v: jax.Array
) -> jax.Array:
    new = sweep(random.fold(seeds, step), params, v).visible
    # A row that has gone NaN must show it even where it is clamped.
    return new if observed is None else jnp.where(observed & ~jnp.isnan(new), v, new)


@jax.jit
def _sample(key: jax.Array, layer: Layer, inputs: jax.Array) -> jax.Array:
    drawn = layer.draw(random.make_seeds(key, inputs.shape[:-1]), inputs)
    return lax.stop_gradient(layer.states(drawn))


def sample_hidden(key: jax.Array, params: RBM, v: ArrayLike) -> jax.Array:
    """Draws `h` given `v`: zeros and ones, shaped `(..., H)`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_hidden(jax.random.key(0), model, [[1, 0], [0, 1], [1, 1]]).shape
        (3, 2)
    """
    return _sample(checks.check_key(key), BINARY, hidden_input(*check_visible(params, v)))


def sample_visible(key: jax.Array, params: RBM, h: ArrayLike) -> jax.Array:
    """Draws `v` given `h`, shaped `(..., columns)`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> jrbm.sample_visible(jax.random.key(0), model, [1, 0]).shape
        (2,)
    """
    key, (params, h) = checks.check_key(key), check_hidden(params, h)
    return _sample(key, params.layer, visible_input(params, h))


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
    start_key, key = jax.random.split(key)
    v, mask = check_width(layer, v, "v"), None
    if observed is None:
        start = check_features(layer, v, dtype)
    else:
        mask, valid = checks.check_mask(observed, v.shape)
        values = v if (known := concrete(v)) is None else known
        unset = checks.select(mask, False, values != values)
        v = checks.select(unset, False, v)
        start = check_features(layer, v, dtype)
        drawn = layer.draw(random.make_seeds(start_key, v.shape[:-1]), jnp.zeros_like(start))
        start = jnp.where(layer.spread(unset), drawn, start)
        start = nan_unless(jnp.broadcast_to(valid[..., None], start.shape), start)
        mask = jnp.broadcast_to(mask, v.shape)
    seeds = random.make_seeds(key, v.shape[:-1])
    step = Partial(gibbs_step, seeds, params, None if mask is None else layer.spread(mask))
    with Progress("Gibbs sweeps", num_steps, progress) as bar:
        last = layer.states(run(step, start, num_steps, bar))
    # The way through features and back may round a clamped value.
    return last if mask is None else jnp.where(mask & ~jnp.isnan(last), jnp.asarray(v, dtype), last)
