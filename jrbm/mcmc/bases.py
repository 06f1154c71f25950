"""Distributions to anneal from, fitted to what is known of a model."""

import math

import numpy as np

from jrbm.mcmc.modes import NUM_PEAKS, MeanFields, plausible
from jrbm.mcmc.path import Mixture
from jrbm.mcmc.pilots import PilotState
from jrbm.model.centring import input_bounds
from jrbm.model.energies import hidden_input, visible_input
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, log_softmax, logsumexp, softmax

_NUM_CLUSTERS, _BEND_STEPS = 15, 40
_NUM_COMPONENTS = 1 + _NUM_CLUSTERS + NUM_PEAKS
# Least probabilities. A mixture's components are fitted to few states, and so are kept looser.
_PRODUCT_MARGIN, _MIXTURE_MARGIN = 0.002, 0.01
# The weights of a mixture's overall mean, clusters and peaks, fitted to the zoo in `benchmarks/`.
_MEAN_SHARE, _CLUSTER_SHARE, _PEAK_SHARE = 0.1, 0.9, 0.3


def _logits(params: RBM, means: Array, margin: float) -> tuple[Array, Array]:
    visible, hidden = xp.split(means, [len(params.visible_bias)], axis=1)
    return params.layer.inputs_for(visible, margin), params.hidden_layer.inputs_for(hidden, margin)


def _cluster(seed: Array, params: RBM, means: Array, shares: Array) -> tuple[Array, Array]:
    """The log shares and means of a mixture of products, by EM from spread-out starts."""
    overall = dot(shares, means)[None]

    def pick(distances: Array, seed: Array) -> tuple[Array, Array]:
        chosen = xp.take(means, random.choose(seed, xp.log(shares * distances + 1e-30)), 0)
        return xp.minimum(distances, xp.square(means - chosen[None]).sum(1)), chosen

    def improve(_: int, mixture: tuple[Array, Array]) -> tuple[Array, Array]:
        log_shares, centres = mixture
        visible, hidden = _logits(params, centres, _MIXTURE_MARGIN)
        normalisers = params.layer.normaliser(visible).sum(1) + params.hidden_layer.normaliser(
            hidden
        ).sum(1)
        fits = dot(means, xp.hstack([visible, hidden]).T) + (log_shares - normalisers)[None]
        members = softmax(fits) * shares[:, None]
        mass = members.sum(0) + 1e-12
        size = (xp.square(mass) / (xp.square(members).sum(0) + 1e-20))[:, None]
        # A cluster with few members leans on the overall mean.
        centres = (size * dot(members.T, means) / mass[:, None] + overall / 2) / (size + 0.5)
        return xp.log(mass), centres

    far = xp.full_like(shares, means.shape[1])
    _, starts = xp.scan(pick, far, random.spawn(seed, _NUM_CLUSTERS))
    return xp.loop(0, 6, improve, (xp.zeros_like(starts[:, 0]), (starts + overall) / 2))


def _attainable(params: RBM, logits: Array) -> Array:
    """Visible logits that make no state likelier than the model's own inputs can."""
    layer, (lowest, highest) = params.layer, (bound[None] for bound in input_bounds(params))
    likeliest = xp.minimum(logits, highest - layer.layout.spread(layer.peak(lowest)))
    return xp.where(
        layer.layout.spread(layer.layout.real)[None], xp.clip(logits, lowest, highest), likeliest
    )


def _mixture(params: RBM, log_shares: Array, visible: Array, hidden: Array) -> Mixture:
    """A unit that is never on starts off."""
    logits = _attainable(params, visible), _attainable(swap_layers(params), hidden)
    bend = xp.zeros_like(hidden, shape=(2, sum(params.weights.shape)))
    return Mixture(log_softmax(log_shares), *logits, bend)


def _fit_bend(params: RBM, base: Mixture, seen: MeanFields, shares: Array) -> Array:
    """The linear part of log p - log q over the model's states, by ridge regression.

    Left alone, it shifts mass between kinds of state, say thin digits and thick ones, just below
    β = 1, where chains change kind most slowly. As the bend it moves that shift to lower β.
    """
    used = plausible(seen.bounds, seen.bounds, shares, 3).astype(shares.dtype)
    v, h = xp.split(seen.means, [len(params.visible_bias)], axis=1)
    target = (h * (hidden_input(params, v) - base.hidden[:1])).sum(1) + dot(
        v, params.visible_bias - base.visible[0]
    )
    target = used * (target - dot(used, target) / used.sum())
    features = used[:, None] * (seen.means - dot(used, seen.means)[None] / used.sum())
    ridge = 1 + xp.square(features).sum() / used.sum()

    def descend(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        """A step of conjugate gradients."""
        bend, left, way = state
        pushed, size = dot(dot(features, way), features) + ridge * way, dot(left, left)
        is_done = size <= 1e-10 * dot(start, start)
        length = xp.where(is_done, 0, size / dot(way, pushed))
        left = left - length * pushed
        return bend + length * way, left, left + xp.where(is_done, 0, dot(left, left) / size) * way

    start = dot(target, features)
    return xp.loop(0, _BEND_STEPS, descend, (xp.zeros_like(start), start, start))[0]


@host_or_jit
def product_base(params: RBM, mean: Array) -> Mixture:
    """One product distribution, in the shape of a full mixture so that one program serves both."""
    log_shares = np.where(np.arange(_NUM_COMPONENTS), -np.inf, 0).astype(mean.dtype)
    means = xp.tile(mean, (_NUM_COMPONENTS, 1))
    return _mixture(params, log_shares, *_logits(params, means, _PRODUCT_MARGIN))


@host_or_jit
def uniform_base(params: RBM) -> Mixture:
    visible, hidden = xp.zeros_like(params.visible_bias), xp.zeros_like(params.hidden_bias)
    return product_base(
        params, xp.concatenate([params.layer.mean(visible), params.hidden_layer.mean(hidden)])
    )


@host_or_jit
def bent_base(params: RBM, known: PilotState) -> Mixture:
    """A product base, whose early bend cancels the first push that β gives its means."""
    base = product_base(params, known.mean)
    v, h = params.layer.mean(base.visible[0]), params.hidden_layer.mean(base.hidden[0])
    early = [base.visible[0] - visible_input(params, h), base.hidden[0] - hidden_input(params, v)]
    late = _fit_bend(params, base, known.seen, known.shares)
    return base._replace(bend=xp.stack([xp.concatenate(early), late]))


@host_or_jit
def mixture_base(seed: Array, params: RBM, known: PilotState) -> Mixture:
    """A mixture of the mean, clusters of the weighted sightings, and the peaks."""
    mean, peaks = known.mean, known.peaks
    cluster_shares, centres = _cluster(seed, params, known.seen.means, known.shares)
    gap = known.log_z - logsumexp(peaks.bounds)
    peak_shares = log_softmax(peaks.bounds / 2) + xp.minimum(0, (3 - gap) / 2)
    log_shares = xp.concatenate(
        [
            xp.full(1, math.log(_MEAN_SHARE), mean.dtype),
            cluster_shares + math.log(_CLUSTER_SHARE),
            peak_shares + math.log(_PEAK_SHARE),
        ]
    )
    visible, hidden = _logits(params, xp.vstack([mean, centres, peaks.means]), _MIXTURE_MARGIN)
    # Loose hidden units let a cluster's chains reach the modes around it.
    clusters = slice(1, 1 + _NUM_CLUSTERS)
    return _mixture(params, log_shares, visible, xp.put(hidden, clusters, hidden[clusters] / 2))
