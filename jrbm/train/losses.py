"""The objective for a training loop of one's own."""

import jax

from jrbm.layers.standardisation import CastStates, to_features
from jrbm.layers.states import cast_states, check_states
from jrbm.model.centring import recentre
from jrbm.model.checks import check_params
from jrbm.model.energies import log_density
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, labels, xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, dense
from jrbm.runtime.compiling import host_or_jit, public_function


def weighted_sum(values: Array, weights: Array) -> Array:
    """A row of weight zero is left out, even if it is impossible."""
    return (xp.where((weights == 0) & xp.isinf(values), 0, values) * weights).sum()


@host_or_jit
def _contrast(params: RBM, v: CastStates, negatives: CastStates, shares: Array | None) -> Array:
    frame = recentre(params)
    positive, negative = (
        log_density(frame.params, frame.visible.enter(to_features(params.layer, states)))
        for states in (v, negatives)
    )
    if shares is None:
        return negative.mean() - positive.mean()
    return negative.mean() - weighted_sum(positive, shares.astype(positive.dtype) / shares.size)


@public_function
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
    given = {"v": dense(v), "negatives": xp.stop_gradient(as_array(negatives, "negatives"))}
    rows = [check_states(params.layer, states, name) for name, states in given.items()]
    for name, states in zip(given, rows, strict=True):
        if states.size == 0:
            raise ValueError(f"{name} is empty, so it has no mean. Pass at least one row.")
    shares = None
    if sample_weight is not None:
        shares = checks.check_sample_weight(sample_weight, rows[0].shape[:-1])
    return _contrast(
        params, *(cast_states(params.layer, x, params.weights.dtype) for x in rows), shares
    )
