"""Objectives that need no log Z."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from jrbm._checks import ROUNDING, ArrayLike, check_states
from jrbm._data import check_sample_weight
from jrbm._layer import softplus
from jrbm._model import check_visible, hidden_input, log_weight
from jrbm._params import RBM, flip, flip_saturated
from jrbm._run import Progress, run

_TERMS_AT_ONCE = 2**21


def weighted_mean(values: jax.Array, shares: jax.Array | None) -> jax.Array:
    if shares is None:
        return values.mean()
    # A row of weight zero is left out, even if it is impossible.
    return (
        jnp.where((shares == 0) & jnp.isinf(values), 0, values) * shares.astype(values.dtype)
    ).mean()


def contrastive_loss(
    params: RBM, v: ArrayLike, negatives: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> jax.Array:
    """`mean F(v) - mean F(negatives)`. Only its gradient has meaning: it is not a likelihood.

    If the negatives are samples of the model, the gradient is unbiased for that of the mean
    negative log-likelihood. No gradient flows through the negatives.

    Args:
        params: The model.
        v: Data, shaped `(..., V)`.
        negatives: Any number of states from `gibbs` or `sample`.
        sample_weight: Weights shaped `(...)`, for a weighted mean over `v`. For minibatches, draw
            rows in proportion to their weights instead, as `fit` does: normalising the weights
            within each small batch biases the result.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.contrastive_loss(model, [[1, 1]], [[0, 0]]):.4f}")
        -1.0152
    """
    params, v = check_visible(params, v)
    negatives = check_states(negatives, v.shape[-1], v.dtype, "negatives")
    for name, states in (("v", v), ("negatives", negatives)):
        if states.size == 0:
            raise ValueError(f"{name} is empty, so it has no mean. Pass at least one row.")
    shares = None if sample_weight is None else check_sample_weight(sample_weight, v.shape[:-1])
    params, flips = flip_saturated(params)
    v, negatives = flip(v, flips.visible), flip(lax.stop_gradient(negatives), flips.visible)
    return log_weight(params, negatives).mean() - weighted_mean(log_weight(params, v), shares)


def log_conditionals(
    weights: jax.Array, bias: jax.Array, units: jax.Array, inputs: jax.Array
) -> jax.Array:
    """log p(a unit's value | the other visible units), from what flipping it would gain.

    The units, with their biases and rows of weights, broadcast against hidden `inputs`.
    """
    sign = 1 - 2 * units
    gain = (softplus(inputs + sign[..., None] * weights) - softplus(inputs)).sum(-1)
    never_on = jnp.isneginf(bias)
    logs = -softplus(gain + sign * jnp.where(never_on, 0, bias))
    return logs * ~never_on + jnp.where(never_on & (units > ROUNDING), -jnp.inf, 0)


@jax.checkpoint
def _score_rows(params: RBM, rows: jax.Array) -> jax.Array:
    inputs = hidden_input(params, rows)[:, None]
    return log_conditionals(params.weights[None], params.visible_bias[None], rows, inputs).sum(1)


def _score_batch(params: RBM, batches: jax.Array, index: jax.Array, scores: jax.Array) -> jax.Array:
    return scores.at[index].set(_score_rows(params, batches[index]))


def log_pseudolikelihood(params: RBM, v: ArrayLike, *, progress: bool | None = None) -> jax.Array:
    """`Σ_i log p(v_i | the other units)`, exactly, for each state and at any size.

    It is on its own scale, and is no bound on `log p(v)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_pseudolikelihood(model, [1, 0]):.4f}")
        -1.6304
    """
    params, v = check_visible(params, v)
    params, flips = flip_saturated(params)
    count, width = math.prod(v.shape[:-1]), v.shape[-1]
    size = max(1, min(_TERMS_AT_ONCE // params.weights.size, count))
    rows = jnp.pad(flip(v, flips.visible).reshape(count, width), ((0, size - count % size), (0, 0)))
    batches = rows.reshape(-1, size, width)
    num_batches = -(-count // size)
    with Progress("Rows", num_batches, progress) as bar:
        scores = run(
            Partial(_score_batch, params, batches),
            jnp.zeros_like(batches[..., 0]),
            num_batches,
            bar,
        )
    return scores.ravel()[:count].reshape(v.shape[:-1])
