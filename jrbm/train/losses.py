"""The contrastive loss, for a training loop of one's own, and its gradient as `fit` computes it.

With F the free energy, the gradient of the mean negative log-likelihood is

    mean over the data of ∂F(v)  -  mean over the model of ∂F(v)

Samples of the model, called negatives, stand in for the second mean.
"""

import jax
import numpy as np
from jax import lax

from jrbm.layers.base import Layer
from jrbm.layers.standardisation import CastStates, to_features
from jrbm.layers.states import cast_states
from jrbm.model.centring import recentre
from jrbm.model.checks import check_params
from jrbm.model.energies import log_density
from jrbm.model.rbm import RBM
from jrbm.model.rows import check_rows
from jrbm.runtime import checks, labels, meshes, xp
from jrbm.runtime.arrays import Array, ArrayLike, dense
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, sum_of_rows
from jrbm.runtime.public import public_function
from jrbm.train.batches import Batch


def weighted_sum(log_ps: Array, weights: Array) -> Array:
    """Returns `Σ weights·log_ps`. A row of weight 0 is left out, even if it is impossible."""
    is_left_out = (weights == 0) & xp.isinf(log_ps)
    return (xp.where(is_left_out, 0, log_ps) * weights).sum()


@public_function
def contrastive_loss(
    params: RBM, v: ArrayLike, negatives: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Array:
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

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.contrastive_loss(model, [[1, 1]], [[0, 0]]):.4f}")
        -1.0152
    """
    labels.check_columns(v=v, negatives=negatives)
    labels.check_rows(v=v, sample_weight=sample_weight)
    params = check_params(params)
    data_states = _cast_rows(params, v, "v")
    negative_states = xp.stop_gradient(_cast_rows(params, negatives, "negatives"))
    weights = None
    if sample_weight is not None:
        weights = checks.check_sample_weight(sample_weight, data_states.values.shape[:-1])

    if jax.sharding.get_abstract_mesh().empty:
        # Outside `jax.set_mesh`, JAX cannot differentiate a sum over rows on Explicit axes.
        data_states = meshes.replicated(data_states)
        negative_states = meshes.replicated(negative_states)
        weights = meshes.replicated(weights)
    return _free_energy_gap(params, data_states, negative_states, weights)


def _cast_rows(params: RBM, rows: ArrayLike, name: str) -> CastStates:
    """Checks some rows, and returns them in the model's dtype."""
    states = check_rows(params, dense(rows), name=name).states
    if states.size == 0:
        raise ValueError(f"{name} is empty, so it has no mean. Pass at least one row.")
    return cast_states(params.layer, states, params.weights.dtype)


@host_or_jit
def _free_energy_gap(
    params: RBM, data: CastStates, negatives: CastStates, weights: Array | None
) -> Array:
    """Returns the loss for checked input. The `weights` have a mean of 1."""
    # A huge bias would swamp the difference. So it is taken in an equivalent model with shifted
    # features, whose free energies are small. They differ from these by a constant, which cancels.
    centred = recentre(params)

    def minus_free_energy(states: CastStates) -> Array:
        features = to_features(params.layer, states)
        shifted_features = centred.visible.to_centred(features)
        return log_density(centred.params, shifted_features)

    data_terms = minus_free_energy(data)
    negative_terms = minus_free_energy(negatives)
    if weights is None:
        return xp.mean(negative_terms) - xp.mean(data_terms)
    shares = weights.astype(data_terms.dtype) / weights.size
    return xp.mean(negative_terms) - weighted_sum(data_terms, shares)


def contrastive_gradient(params: RBM, batch: Batch, negatives: Array, to_hidden: Array) -> RBM:
    """Computes the loss's gradient in one matrix product, where autodiff would take four.

    For the weights it is `mean over negatives of v·hᵀ - mean over data of v·hᵀ`, where `h` is the
    hidden mean given `v`. Both sets of rows share the product, with weights of opposite sign.

    Args:
        params: The model.
        batch: The `B` rows of data, with weights that add up to 1.
        negatives: The features of `N` chains, shaped `(N, V)`.
        to_hidden: The hidden inputs of the rows and then the chains, shaped `(B + N, H)`.
    """
    v = xp.concatenate([batch.features, negatives])
    chain_weights = np.full(len(negatives), 1 / len(negatives), v.dtype)
    signed_weights = xp.concatenate([-batch.weights, chain_weights])
    h = params.hidden_layer.mean(to_hidden)
    gradient = params.replace(
        weights=_sum_of_outer_products(v, signed_weights[:, None] * h),
        visible_bias=sum_of_rows(signed_weights, v),
        hidden_bias=sum_of_rows(signed_weights, h),
    )

    # A layer's own parameters, such as a Gaussian column's scale, are few and are left to autodiff.
    def loss_in_visible_layer(layer: Layer) -> Array:
        # These only standardise the columns. log Z does not depend on them, so the chains drop out.
        features = to_features(layer, batch.rows.states)
        return -dot(batch.weights, log_density(params.replace(visible=layer), features))

    def loss_in_hidden_layer(layer: Layer) -> Array:
        return dot(signed_weights, layer.total_normaliser(to_hidden))

    if jax.tree.leaves(params.visible):
        gradient = gradient.replace(visible=jax.grad(loss_in_visible_layer)(params.visible))
    if jax.tree.leaves(params.hidden):
        gradient = gradient.replace(hidden=jax.grad(loss_in_hidden_layer)(params.hidden))
    return gradient


def _sum_of_outer_products(v: Array, h: Array) -> Array:
    """Returns `vᵀ·h`, shaped `(V, H)`, for `v` shaped `(rows, V)` and `h` shaped `(rows, H)`.

    It transposes either `v`, or `h` and the result, whichever is less to move. The barriers keep
    XLA from folding those transposes into the product, which would be slower.
    """
    num_rows, num_hidden = h.shape
    if num_hidden < num_rows:
        h_transposed = lax.optimization_barrier(h.T)
        return lax.optimization_barrier(dot(h_transposed, v)).T
    return dot(lax.optimization_barrier(v.T), h)
