"""Two ways for Gibbs chains to reach modes that sweeps alone would never cross to.

Jumps. If a model fits its data, the hidden states that rows of data lead to are about as frequent
as the model's own. So they make good proposals, in every mode that the data has, and resampling by
importance gives each mode the model's own share of the chains. The rows that the proposals are
drawn around are called anchors. Where the hidden states are very many and all differ, no proposal
is ever taken, so a large model first makes a cheap test of whether that is so.

Scouts. The gradient is blind to a mode that no chain visits, so one can grow far from the data
until it outweighs the data by hundreds of nats. Scouts are spare chains that start from corrupted
rows, and start afresh every few steps. One such stretch is a trip. A scout that ends its trip in a
far likelier state than any chain joins the chains, so that the gradient wears its mode down.

Here `v` and `h` hold the features of `N` chains, shaped `(N, V)` and `(N, H)`, and `seeds` holds a
seed for each, shaped `(N, 2)`. `to_visible` holds the visible inputs `b + W·h`, shaped `(N, V)`.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jrbm.mcmc import tempered
from jrbm.mcmc.tempered import HalfSweep
from jrbm.model.energies import hidden_input, log_density, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot, logsumexp, sigmoid, softmax

# The proposals of one jump, which all chains share.
_NUM_PROPOSALS = 128
# Half of the proposals have their inputs shrunk by this, to cover the states between the anchors.
_SHRINKAGE = 0.5
# The largest share of the chains that moves in one jump. If all did, they would crowd onto its few
# best proposals.
_JUMPING_SHARE = 0.3
# A chain is within reach of another if the other's visible state gives its hidden one at most so
# many nats less than its own does. Jumps can succeed if this share of a few chains is so.
_REACH = 40.0
_MIN_SHARE_IN_REACH = 0.25
_NUM_CHAINS_TESTED = 32
# The nats by which a scout must outweigh every chain, which chance seldom gives.
_SCOUT_LEAD = 2.0
# Noise of this size picks at random among categories that are equally far from a row's own.
_TIE_BREAK = 1e-3
# A sweep's seeds are folded with a number for each use. Its two draws take 0 and 1.
_FOR_PROPOSALS = 2
_FOR_CHOICE = 3


class Jump(NamedTuple):
    """Where chains may jump to, and which of them.

    Attributes:
        anchors: The features of some states that mark the modes, shaped `(anchors, V)`.
        chains: The rows of `v` that may jump. None of them may be among the anchors.
        is_forced: If False, the jump is tried only if the chains' hidden states seem to be few.
    """

    anchors: Array
    chains: slice
    is_forced: Array | bool = True


def sweep(
    seeds: Array, params: RBM, v: Array, jump: Jump | None, is_due: Array | bool = True
) -> tuple[Array, Array]:
    """Takes one Gibbs sweep, and returns the new `v` and `h`.

    If there is a `jump` and it `is_due`, it comes between the draw of `h` and that of `v`.
    """
    half = tempered.draw_hidden(seeds, params, v)
    if jump is not None:
        if jump.is_forced is not True:
            is_due = is_due & (jump.is_forced | _are_within_reach(params, half))
        drawn = half
        half = xp.switch(is_due, [lambda: drawn, lambda: _jump(seeds, params, drawn, jump)])
    return tempered.draw_visible(seeds, params, half).visible, half.hidden


def _are_within_reach(params: RBM, half: HalfSweep) -> Array:
    """Returns whether many chains have a hidden state that another chain could have drawn too."""
    h = half.hidden[:_NUM_CHAINS_TESTED]
    inputs = half.hidden_input
    # Entry (i, j) is log p(h of chain i | v of chain j), less a term that depends on i alone.
    log_ps = dot(h, inputs.T) - params.hidden_layer.total_normaliser(inputs)[None]
    is_own = np.eye(len(h), len(inputs), dtype=np.bool_)
    is_near = ~is_own & (log_ps > jnp.diagonal(log_ps)[:, None] - _REACH)
    return is_near.any(1).sum() >= math.ceil(_MIN_SHARE_IN_REACH * len(h))


def _jump(seeds: Array, params: RBM, half: HalfSweep, jump: Jump) -> HalfSweep:
    """Moves some chains to proposed hidden states.

    Each chain picks among its own state and one shared pool of proposals, by their importance
    weights p(h) / q(h), where p is the model with `v` summed out and q is the distribution of the
    proposals. So a heavy mode that one proposal finds takes many chains at once.
    """
    hidden_layer = params.hidden_layer
    seeds = seeds[jump.chains]
    h, to_visible = half.hidden, half.visible_input

    # q is a mixture, with a component of independent units for each of these rows of inputs.
    components = _proposal_components(params, hidden_input(params, jump.anchors))
    pool_seeds = random.spawn(random.fold(seeds[0], _FOR_PROPOSALS), _NUM_PROPOSALS)
    chosen_components = components[random.integers(pool_seeds, len(components))]
    proposals = hidden_layer.draw(random.fold(pool_seeds, 0), chosen_components)

    # The candidates are the proposals, and then the chains' own states.
    candidates = xp.vstack([proposals, h[jump.chains]])
    candidate_inputs = xp.vstack([visible_input(params, proposals), to_visible[jump.chains]])
    log_p = dot(candidates, params.hidden_bias) + params.layer.total_normaliser(candidate_inputs)
    component_log_z = hidden_layer.total_normaliser(components)
    log_q = logsumexp(dot(candidates, components.T) - component_log_z[None])
    chosen = _choose_candidates(random.fold(seeds, _FOR_CHOICE), log_p - log_q)

    return half._replace(
        hidden=xp.put(h, jump.chains, candidates[chosen]),
        visible_input=xp.put(to_visible, jump.chains, candidate_inputs[chosen]),
    )


def _proposal_components(params: RBM, anchors: Array) -> Array:
    """Returns the anchors' hidden inputs, followed by a softer copy of each."""
    layer = params.hidden_layer
    softened = _SHRINKAGE * anchors
    if layer.layout.is_discrete:
        # However sure an anchor is of its state, a unit or so must differ.
        least_probability = 1 / (layer.num_columns + 2)
        softened = layer.inputs_for(layer.mean(softened), least_probability)
    return xp.concatenate([anchors, softened])


def _choose_candidates(seeds: Array, log_weights: Array) -> Array:
    """Returns the number of the candidate that each chain takes.

    `log_weights` holds the log importance weights of the proposals, and then those of the chains'
    own states.
    """
    proposal_log_weights = log_weights[:_NUM_PROPOSALS]
    chain_log_weights = log_weights[_NUM_PROPOSALS:]
    uniforms = random.uniform(seeds, 2, log_weights.dtype)

    # A chain's first uniform picks a proposal by its weight, and its second whether to go there.
    cumulative = xp.cumsum(softmax(proposal_log_weights))
    marks = uniforms[:, :1] * cumulative[-1]
    proposal = (cumulative[None] < marks).sum(1, dtype=np.int32)
    chance_to_jump = _JUMPING_SHARE * sigmoid(logsumexp(proposal_log_weights) - chain_log_weights)
    own_state = np.arange(_NUM_PROPOSALS, len(log_weights), dtype=np.int32)
    return xp.where(uniforms[:, 1] > chance_to_jump, own_state, proposal)


def scout_starts(seed: Array, params: RBM, v: Array) -> Array:
    """Returns `v` with random columns inverted: none in its first row, up to all in its last."""
    layer = params.layer
    num_scouts, num_features = v.shape
    seeds = random.spawn(seed, num_scouts)
    noise = random.uniform(seeds, layer.num_columns + num_features, v.dtype)
    coins, tie_breaks = xp.split(noise, [layer.num_columns], axis=1)
    inverted_share = np.linspace(0, 1, num_scouts, dtype=v.dtype)
    is_inverted = layer.layout.spread(coins <= inverted_share[:, None])
    # A column's opposite is its likeliest state under inputs that point away from its own state.
    middle = layer.mean(np.zeros((1, num_features), v.dtype))
    opposite = layer.mode(middle - v + _TIE_BREAK * tie_breaks)
    return xp.where(is_inverted, opposite, v)


def admit_best_scout(params: RBM, v: Array, num_chains: int, trip: Array) -> Array:
    """Ends a trip of the scouts, which follow the first `num_chains` rows of `v`.

    Returns the chains without the scouts. If the likeliest scout is far likelier than them all, it
    replaces one. They take turns at that, by the number of the `trip`.
    """
    log_densities = log_density(params, v)
    best_scout = num_chains + jnp.argmax(log_densities[num_chains:])
    has_found_mode = log_densities[best_scout] > log_densities[:num_chains].max() + _SCOUT_LEAD
    is_replaced = has_found_mode & (jnp.arange(num_chains, dtype=np.int32) == trip % num_chains)
    return jnp.where(is_replaced[:, None], v[best_scout][None], v[:num_chains])
