"""Keeps Gaussian hidden units free to learn any couplings of the visible ones.

Summing such units out leaves the log weight `v·M·v / 2` plus a linear term, where `M = W·Wᵀ`.
The entries off the diagonal are the couplings. Those on it are *self-couplings*, and act as biases,
since a discrete feature is its own square. So they are arbitrary, and no gradient moves them.

But `M` has no negative eigenvalue, so strong couplings need large self-couplings. Gradient steps
from small weights leave these too small: they press the least eigenvalue against 0, and there the
couplings stall, short of their size. So every few steps `fit` adds one number to the diagonal,
which puts that eigenvalue back at a fixed value. It changes the probability of no visible state.
"""

import jax.numpy as jnp
from jax import lax

from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot

# With less, the couplings learn slowly. With much more, each unit would hold itself in place, and
# chains would freeze.
_LEAST_EIGENVALUE = 4.0
# A decomposition costs about as much as one step for each hundred visible features. So many of
# them lengthen the interval by a step.
_MIN_INTERVAL = 10
_FEATURES_PER_STEP = 5


def reset_if_due(params: RBM, visible_means: Array, step: Array) -> RBM:
    """Returns a model with the same visible distribution, and at some steps new self-couplings.

    Only a model whose weights can give any `M` has that freedom. Any other is returned as it is.
    """
    num_visible, num_hidden = params.weights.shape
    is_free = params.connections is None and num_hidden >= num_visible
    if not (params.hidden_layer.layout.is_linear and is_free):
        return params
    interval = max(_MIN_INTERVAL, num_visible // _FEATURES_PER_STEP)
    return lax.cond(step % interval == 0, lambda: _reset(params, visible_means), lambda: params)


def _reset(params: RBM, visible_means: Array) -> RBM:
    """Moves the least eigenvalue to its place. The hidden units keep their means over the data."""
    left, singular_values, right = jnp.linalg.svd(params.weights, full_matrices=False)
    eigenvalues = jnp.square(singular_values)
    shift = _LEAST_EIGENVALUE - eigenvalues[-1]
    growth = jnp.sqrt(eigenvalues + shift) - singular_values
    change = dot(left * growth[None], right)

    weights = params.weights + change
    hidden_bias = params.hidden_bias - dot(visible_means, change)
    # The linear term is `v·(b + W·c)`, to which the diagonal adds half of itself.
    linear_change = dot(weights, hidden_bias) - dot(params.weights, params.hidden_bias) + shift / 2
    return params.replace(
        weights=weights, visible_bias=params.visible_bias - linear_change, hidden_bias=hidden_bias
    )
