"""Distributions to anneal from, fitted to what is known of a model."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._layer import dot, logit, softplus
from jrbm._model import hidden_input
from jrbm._modes import NUM_PEAKS, Sightings, plausible
from jrbm._params import RBM
from jrbm._path import Mixture
from jrbm._pilots import Knowledge

_NUM_CLUSTERS = 15
_NUM_COMPONENTS = 1 + _NUM_CLUSTERS + NUM_PEAKS


def _cluster(key: jax.Array, means: jax.Array, shares: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log shares and means of a Bernoulli mixture, by EM from spread-out seeds."""
    overall = dot(shares, means)[None]

    def seed(distances: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        chosen = means[jax.random.categorical(key, jnp.log(shares * distances + 1e-30))]
        return jnp.minimum(distances, jnp.square(means - chosen[None]).sum(1)), chosen

    def improve(_: int, mixture: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        log_shares, centres = mixture
        logits = logit(jnp.clip(centres, 0.01, 0.99))
        fits = dot(means, logits.T) + (log_shares - softplus(logits).sum(1))[None]
        members = jax.nn.softmax(fits) * shares[:, None]
        mass = members.sum(0) + 1e-12
        size = (jnp.square(mass) / (jnp.square(members).sum(0) + 1e-20))[:, None]
        # A cluster with few members leans on the overall mean.
        centres = (size * dot(members.T, means) / mass[:, None] + overall / 2) / (size + 0.5)
        return jnp.log(mass), centres

    far = jnp.full_like(shares, means.shape[1])
    _, seeds = lax.scan(seed, far, jax.random.split(key, _NUM_CLUSTERS))
    return lax.fori_loop(0, 6, improve, (jnp.zeros_like(seeds[:, 0]), (seeds + overall) / 2))


def _attainable(logits: jax.Array, weights: jax.Array, bias: jax.Array) -> jax.Array:
    """Caps logits at each unit's largest input, so that a unit that is never on starts off."""
    return jnp.minimum(logits, (bias + jnp.maximum(weights, 0).sum(1))[None])


def _mixture(params: RBM, log_shares: jax.Array, logits: jax.Array) -> Mixture:
    visible, hidden = jnp.split(logits, [len(params.visible_bias)], axis=1)
    return Mixture(
        jax.nn.log_softmax(log_shares),
        _attainable(visible, params.weights, params.visible_bias),
        _attainable(hidden, params.weights.T, params.hidden_bias),
        jnp.zeros_like(logits[0]),
    )


def _fit_bend(params: RBM, base: Mixture, seen: Sightings, shares: jax.Array) -> jax.Array:
    """The linear part of log p - log q over the model's states, by ridge regression.

    Left alone, it shifts mass between kinds of state, say thin digits and thick ones, just below
    β = 1, where chains change kind most slowly. As the bend it moves that shift to lower β.
    """
    # Imported late: jax.scipy takes longer to load than this whole library.
    from jax.scipy.sparse.linalg import cg

    used = plausible(seen.bounds, seen.bounds, shares, 3).astype(shares.dtype)
    v, h = jnp.split(seen.means, [len(params.visible_bias)], axis=1)
    target = (h * (hidden_input(params, v) - base.hidden[:1])).sum(1) + dot(
        v, params.visible_bias - base.visible[0]
    )
    target = used * (target - dot(used, target) / used.sum())
    features = used[:, None] * (seen.means - dot(used, seen.means)[None] / used.sum())
    ridge = 1 + jnp.square(features).sum() / used.sum()

    def normal(bend: jax.Array) -> jax.Array:
        return dot(dot(features, bend), features) + ridge * bend

    return cg(normal, dot(target, features), maxiter=40)[0]


@jax.jit
def product_base(params: RBM, mean: jax.Array) -> Mixture:
    """One product distribution, in the shape of a full mixture so that one program serves both."""
    log_shares = jnp.full(_NUM_COMPONENTS, -jnp.inf, mean.dtype).at[0].set(0)
    logits = logit(jnp.clip(mean, 0.002, 0.998))
    return _mixture(params, log_shares, jnp.tile(logits, (_NUM_COMPONENTS, 1)))


@jax.jit
def bent_base(params: RBM, known: Knowledge) -> Mixture:
    base = product_base(params, known.mean)
    return base._replace(bend=_fit_bend(params, base, known.seen, known.shares))


@jax.jit
def mixture_base(key: jax.Array, params: RBM, known: Knowledge) -> Mixture:
    """A mixture of the mean, clusters of the weighted sightings, and the peaks."""
    mean, peaks = known.mean, known.peaks
    cluster_shares, centres = _cluster(key, known.seen.means, known.shares)
    gap = known.log_z - jax.nn.logsumexp(peaks.bounds)
    peak_shares = jax.nn.log_softmax(peaks.bounds / 2) + jnp.minimum(0, (3 - gap) / 2)
    log_shares = jnp.concatenate(
        [
            jnp.full(1, math.log(0.1), mean.dtype),
            cluster_shares + math.log(0.9),
            peak_shares + math.log(0.3),
        ]
    )
    logits = logit(jnp.clip(jnp.concatenate([mean[None], centres, peaks.means]), 0.01, 0.99))
    # Loose hidden units let a cluster's chains reach the modes around it.
    logits = logits.at[1 : 1 + _NUM_CLUSTERS, len(params.visible_bias) :].multiply(0.5)
    return _mixture(params, log_shares, logits)
