"""Base distributions, from which annealing starts: uniform, a fitted product, or a mixture.

Each is a mixture of product distributions over both layers, whose normaliser is 1:

    q(v, h) = Σ_k share_k · q_k(v, h)
    q_k(v, h) ∝ exp(base(v) + base(h) + visible_logits_k·v + hidden_logits_k·h)

There `base(v)` and `base(h)` are the layers' own terms, which are 0 for discrete units. A base is
fitted to a survey: the means, states and best modes (peaks) that earlier short runs have found.
"""

import math
from typing import NamedTuple

import numpy as np

from jrbm.mcmc.annealing.diagnostics import is_plausible
from jrbm.mcmc.modes import NUM_PEAKS, neutral_inputs
from jrbm.mcmc.survey import Survey
from jrbm.model.centring import visible_input_bounds
from jrbm.model.energies import hidden_input, visible_input
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, log_softmax, logsumexp, softmax

_NUM_CLUSTERS = 15
# A mixture has a component for the overall mean, for each cluster, and for each peak.
_NUM_COMPONENTS = 1 + _NUM_CLUSTERS + NUM_PEAKS
# The weights of those three kinds of component, tuned on the models in `benchmarks/`.
_MEAN_SHARE = 0.1
_CLUSTER_SHARE = 0.9
_PEAK_SHARE = 0.3
# Peaks keep their whole share while their bounds together are within so many nats of log Z.
_PEAK_SLACK = 3
# Least probabilities. A mixture's components are fitted to few states, and so are kept looser.
_PRODUCT_MARGIN = 0.002
_MIXTURE_MARGIN = 0.01
# A base need only be roughly right, so its fits stop after a few steps.
_EM_STEPS = 6
_CONJUGATE_GRADIENT_STEPS = 40
# States whose bounds are more standard deviations below the usual would spoil a regression.
_OUTLIER_DEVIATIONS = 3


class Base(NamedTuple):
    """A mixture of `K` product distributions, and the bend of the path that leaves it.

    A single product has this shape too, with all its weight on the first component, so that one
    compiled program serves any base. The bend is a field on both layers that acts only on the way
    to the model. Only a single product may have one that is not 0.

    Attributes:
        log_shares: The log probability of each component, shaped `(K,)`.
        visible_logits: Each component's visible inputs, shaped `(K, V)`.
        hidden_logits: Each component's hidden inputs, shaped `(K, H)`.
        early_bend: The bend near β = 0, shaped `(V + H,)`.
        late_bend: The bend near β = 1, likewise.
    """

    log_shares: Array
    visible_logits: Array
    hidden_logits: Array
    early_bend: Array
    late_bend: Array


def log_normalisers(params: RBM, visible_logits: Array, hidden_logits: Array) -> Array:
    """Returns log Z of each of `K` products, for logits shaped `(K, V)` and `(K, H)`."""
    visible = params.layer.total_normaliser(visible_logits)
    return visible + params.hidden_layer.total_normaliser(hidden_logits)


@host_or_jit
def uniform_base(params: RBM) -> Base:
    """Returns the product that favours no state of a discrete unit, and so no mode.

    Summed out, real units couple the discrete ones by β², while their biases grow as β. On the way
    the biases would then overrule the couplings, so the path bends to make them grow as β² too.
    """
    visible_mean = params.layer.mean(neutral_inputs(params))
    hidden_mean = params.hidden_layer.mean(neutral_inputs(swap_layers(params)))
    base = _product(params, xp.concatenate([visible_mean, hidden_mean]))
    faces_real_units = np.repeat(
        [params.hidden_layer.layout.real.all(), params.layer.layout.real.all()],
        params.weights.shape,
    )
    bend = xp.where(faces_real_units, _opposing_bend(params, base), 0)
    return base._replace(early_bend=bend, late_bend=bend)


@host_or_jit
def product_base(params: RBM, survey: Survey) -> Base:
    """Returns the product with the survey's means, and a bend that is fitted to the survey."""
    base = _product(params, survey.mean)
    return base._replace(
        early_bend=_opposing_bend(params, base), late_bend=_fit_late_bend(params, base, survey)
    )


def _opposing_bend(params: RBM, product: Base) -> Array:
    """Returns the bend that cancels the first push that a rising β gives to a product's means."""
    visible_logits = product.visible_logits[0]
    hidden_logits = product.hidden_logits[0]
    to_visible = visible_input(params, params.hidden_layer.mean(hidden_logits))
    to_hidden = hidden_input(params, params.layer.mean(visible_logits))
    return xp.concatenate([visible_logits - to_visible, hidden_logits - to_hidden])


@host_or_jit
def mixture_base(seed: Array, params: RBM, survey: Survey) -> Base:
    """Returns a mixture of the survey's mean, clusters of its mean fields, and its peaks."""
    peaks = survey.peaks
    # States far lighter than the best pilot's would only waste the chains that start there.
    is_heavy = survey.fields.bounds >= survey.least_bound
    shares = xp.where(is_heavy, survey.shares, 1e-6 * survey.shares)
    cluster_log_shares, cluster_means = _cluster(
        seed, params, survey.fields.means, shares / shares.sum()
    )
    # Bounds are rough, so they count at half their size.
    shortfall = survey.log_z - logsumexp(peaks.bounds)
    peak_log_shares = log_softmax(peaks.bounds / 2) + xp.minimum(0, (_PEAK_SLACK - shortfall) / 2)
    log_shares = xp.concatenate(
        [
            xp.full(1, math.log(_MEAN_SHARE), survey.mean.dtype),
            cluster_log_shares + math.log(_CLUSTER_SHARE),
            peak_log_shares + math.log(_PEAK_SHARE),
        ]
    )
    means = xp.vstack([survey.mean, cluster_means, peaks.means])
    visible_logits, hidden_logits = _logits(params, means, _MIXTURE_MARGIN)
    # Loose hidden units let a cluster's chains reach the modes around it.
    clusters = slice(1, 1 + _NUM_CLUSTERS)
    hidden_logits = xp.put(hidden_logits, clusters, hidden_logits[clusters] / 2)
    return _unbent_base(params, log_shares, visible_logits, hidden_logits)


def _product(params: RBM, mean: Array) -> Base:
    """Returns the one product distribution with that mean of both layers, shaped `(V + H,)`."""
    log_shares = np.full(_NUM_COMPONENTS, -np.inf, mean.dtype)
    log_shares[0] = 0
    means = xp.tile(mean, (_NUM_COMPONENTS, 1))
    visible_logits, hidden_logits = _logits(params, means, _PRODUCT_MARGIN)
    return _unbent_base(params, log_shares, visible_logits, hidden_logits)


def _logits(params: RBM, means: Array, margin: float) -> tuple[Array, Array]:
    """Returns the visible and the hidden inputs that give `means`, shaped `(K, V + H)`."""
    visible, hidden = xp.split(means, [len(params.visible_bias)], axis=1)
    return params.layer.inputs_for(visible, margin), params.hidden_layer.inputs_for(hidden, margin)


def _unbent_base(
    params: RBM, log_shares: Array, visible_logits: Array, hidden_logits: Array
) -> Base:
    """Normalises the shares, and keeps the logits within the model's reach."""
    no_bend = xp.zeros_like(hidden_logits, shape=sum(params.weights.shape))
    return Base(
        log_shares=log_softmax(log_shares),
        visible_logits=_attainable(params, visible_logits),
        hidden_logits=_attainable(swap_layers(params), hidden_logits),
        early_bend=no_bend,
        late_bend=no_bend,
    )


def _attainable(params: RBM, logits: Array) -> Array:
    """Limits visible logits, so that no state is likelier than the model's own inputs can make it.

    In particular, a unit that is never on starts off.
    """
    layout = params.layer.layout
    lowest, highest = visible_input_bounds(params)
    for_real = xp.clip(logits, lowest[None], highest[None])
    # A category's odds are best when it has its highest input, and the others their lowest.
    least_peak = layout.spread(params.layer.peak(lowest[None]))
    for_discrete = xp.minimum(logits, highest[None] - least_peak)
    return xp.where(layout.spread(layout.real)[None], for_real, for_discrete)


class _Clusters(NamedTuple):
    """A mixture of products as EM holds it: `(K,)` log shares, and `(K, V + H)` means."""

    log_shares: Array
    means: Array


def _cluster(seed: Array, params: RBM, points: Array, shares: Array) -> _Clusters:
    """Fits a mixture of products to `points`, shaped `(N, V + H)`, by expectation maximisation.

    `shares` says how much each point counts.
    """
    overall_mean = dot(shares, points)[None]

    def em_step(_: Array, clusters: _Clusters) -> _Clusters:
        visible_logits, hidden_logits = _logits(params, clusters.means, _MIXTURE_MARGIN)
        offsets = clusters.log_shares - log_normalisers(params, visible_logits, hidden_logits)
        log_joint = dot(points, xp.hstack([visible_logits, hidden_logits]).T) + offsets[None]
        responsibilities = softmax(log_joint) * shares[:, None]
        mass = responsibilities.sum(0) + 1e-12
        num_members = (xp.square(mass) / (xp.square(responsibilities).sum(0) + 1e-20))[:, None]
        total = num_members * dot(responsibilities.T, points) / mass[:, None]
        # Each cluster gets half a member at the overall mean, on which a small one then leans.
        return _Clusters(xp.log(mass), (total + overall_mean / 2) / (num_members + 0.5))

    centres = _spread_out_centres(seed, points, shares)
    start = _Clusters(xp.zeros_like(centres[:, 0]), (centres + overall_mean) / 2)
    return xp.loop(0, _EM_STEPS, em_step, start)


def _spread_out_centres(seed: Array, points: Array, shares: Array) -> Array:
    """Picks a point for each cluster as k-means++ does, favouring those far from earlier picks."""

    def pick(squared_distances: Array, seed: Array) -> tuple[Array, Array]:
        row = random.choose(seed, xp.log(shares * squared_distances + 1e-30))
        centre = xp.rows_at(points, row)
        return xp.minimum(squared_distances, xp.square(points - centre[None]).sum(1)), centre

    far = xp.full_like(shares, points.shape[1])
    _, centres = xp.scan(pick, far, random.spawn(seed, _NUM_CLUSTERS))
    return centres


def _fit_late_bend(params: RBM, base: Base, survey: Survey) -> Array:
    """Returns the linear part of `log p - log q` over the model's states, shaped `(V + H,)`.

    Left alone, that part shifts mass between kinds of state, say thin digits and thick ones, just
    below β = 1, where chains change kind most slowly. As the bend, it moves that shift to lower β.
    """
    means = survey.fields.means
    bounds = survey.fields.bounds
    used = is_plausible(bounds, bounds, survey.shares, _OUTLIER_DEVIATIONS).astype(means.dtype)
    num_used = used.sum()

    v, h = xp.split(means, [len(params.visible_bias)], axis=1)
    hidden_terms = (h * (hidden_input(params, v) - base.hidden_logits[:1])).sum(1)
    log_ratios = hidden_terms + dot(v, params.visible_bias - base.visible_logits[0])

    targets = used * (log_ratios - dot(used, log_ratios) / num_used)
    features = used[:, None] * (means - dot(used, means)[None] / num_used)
    penalty = 1 + xp.square(features).sum() / num_used
    return _ridge_regression(features, targets, penalty)


class _Iterate(NamedTuple):
    """The state of conjugate gradients. Each field is a vector as long as the solution."""

    solution: Array
    residual: Array
    direction: Array


def _ridge_regression(features: Array, targets: Array, penalty: Array) -> Array:
    """Solves `(XᵀX + penalty)·w = Xᵀy` by conjugate gradients, which never form `XᵀX`."""
    right_side = dot(targets, features)

    def step(_: Array, last: _Iterate) -> _Iterate:
        image = dot(dot(features, last.direction), features) + penalty * last.direction
        error = dot(last.residual, last.residual)
        has_converged = error <= 1e-10 * dot(right_side, right_side)
        length = xp.where(has_converged, 0, error / dot(last.direction, image))
        residual = last.residual - length * image
        momentum = xp.where(has_converged, 0, dot(residual, residual) / error)
        return _Iterate(
            solution=last.solution + length * last.direction,
            residual=residual,
            direction=residual + momentum * last.direction,
        )

    start = _Iterate(xp.zeros_like(right_side), residual=right_side, direction=right_side)
    return xp.loop(0, _CONJUGATE_GRADIENT_STEPS, step, start).solution
