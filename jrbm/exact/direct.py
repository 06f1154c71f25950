"""The formula as it is written: a `vmap` over the hidden states, and a `logsumexp`.

    log Z = logsumexp over h of ( c·h + Σ_i softplus(b_i + (W·h)_i) )

Softplus is the normaliser of `Binary` in layers/discrete.py, and other kinds have their own. All
states are held at once, so this serves a small sum, or one tile of a large one. Every faster kernel
gives the same numbers. For a concrete model, `xp.vmap` is NumPy's broadcasting.
"""

import jax

from jrbm.model.energies import visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot, logsumexp


def log_z(params: RBM, states: Array) -> Array:
    """Returns the log of the total weight of some hidden states, shaped `(states, features)`."""
    log_weights = xp.vmap(log_weight, in_axes=(None, 0))(params, states)
    return logsumexp(log_weights)


def log_weight(params: RBM, h: Array) -> Array:
    """Returns `c·h + Σ softplus(b + W·h)`: the log weight of `h`, with `v` summed out."""
    summed_out = params.layer.total_normaliser(visible_input(params, h))
    return dot(h, params.hidden_bias) + summed_out


def gradient(params: RBM, states: Array, weights: Array) -> RBM:
    """Returns the gradient in `params` of `Σ weights · log_weight(params, states)`.

    If `weights` are the probabilities of all the states, it is the gradient of log Z: the means of
    `v·hᵀ`, `v` and `h`. It is written out so that NumPy can compute it.
    """
    inputs = visible_input(params, states)
    visible_means = params.layer.mean(inputs)
    weighted_states = weights[:, None] * states
    layer_gradient = params.visible
    if jax.tree.leaves(params.visible):
        # A layer's own parameters have no such formula, so JAX differentiates in them.
        layer_gradient = jax.grad(lambda x: dot(weights, x.normaliser(inputs).sum(1)))(params.layer)
    return params.replace(
        weights=dot(weighted_states.T, visible_means).T,
        visible_bias=dot(weights, visible_means),
        hidden_bias=weighted_states.sum(0),
        visible=layer_gradient,
    )
