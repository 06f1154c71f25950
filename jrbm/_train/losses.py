"""Objectives that need no log Z."""

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._base import ArrayLike, checks, labels, random
from jrbm._layers import check_features
from jrbm._model import RBM, by_column, check_params, each_group, in_batches, log_density, recentre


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
        v: Data, shaped `(..., columns)`.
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
    labels.check_columns(v=v, negatives=negatives)
    labels.check_rows(v=v, sample_weight=sample_weight)
    params = check_params(params)
    v = check_features(params.layer, v, params.weights.dtype)
    negatives = checks.as_array(negatives, "negatives")
    if isinstance(negatives, jax.core.Tracer):
        negatives = lax.stop_gradient(negatives)
    negatives = check_features(params.layer, negatives, v.dtype, "negatives")
    for name, states in (("v", v), ("negatives", negatives)):
        if states.size == 0:
            raise ValueError(f"{name} is empty, so it has no mean. Pass at least one row.")
    shares = None
    if sample_weight is not None:
        shares = checks.check_sample_weight(sample_weight, v.shape[:-1])
    frame = recentre(params)
    positive, negative = (log_density(frame.params, frame.enter(x)) for x in (v, negatives))
    return negative.mean() - weighted_mean(positive, shares)


def sampled_pseudolikelihood(
    seed: jax.Array, params: RBM, v: jax.Array, inputs: jax.Array
) -> jax.Array:
    """An unbiased estimate for each row, from one random column of each kind."""
    logs = params.layer.base(v).sum(1)
    for group in params.layer.groups():
        features, weights, bias = by_column(group, params, v)
        columns = random.integers(random.spawn(seed, len(v)), len(bias))
        picked = features[jnp.arange(len(v)), columns], weights[columns], bias[columns]
        logs += len(bias) * group.layer.log_conditionals(*picked, inputs)
    return logs


def _score_rows(params: RBM, v: jax.Array) -> jax.Array:
    logs = [params.layer.base(v), *each_group("log_conditionals", params, v)]
    return jnp.broadcast_to(jnp.hstack(logs).sum(1, keepdims=True), v.shape)


def log_pseudolikelihood(params: RBM, v: ArrayLike, *, progress: bool | None = None) -> jax.Array:
    """`Σ_i log p(v_i | the other columns)`, exactly, for each state and at any size.

    It is on its own scale, and is no bound on `log p(v)`. A Gaussian column gives a density, whose
    normaliser is integrated on a grid that is exact to rounding.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_pseudolikelihood(model, [1, 0]):.4f}")
        -1.6304
    """
    return in_batches(_score_rows, lambda _, logs: logs[..., 0], params, v, progress)
