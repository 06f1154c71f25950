"""Distributions to anneal from, fitted to what is known of a model."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._anneal.modes import NUM_PEAKS, Sightings, plausible
from jrbm._anneal.path import Mixture
from jrbm._anneal.pilots import Knowledge
from jrbm._base import dot, jit_once, random, softplus
from jrbm._layers import BINARY
from jrbm._model import RBM, hidden_input, hidden_input_bounds, input_bounds, visible_input

_NUM_CLUSTERS = 15
_NUM_COMPONENTS = 1 + _NUM_CLUSTERS + NUM_PEAKS
# Least probabilities. A mixture's components are fitted to few states, and so are kept looser.
_PRODUCT_MARGIN, _MIXTURE_MARGIN = 0.002, 0.01
# The weights of a mixture's overall mean, clusters and peaks, fitted to the zoo in `benchmarks/`.
_MEAN_SHARE, _CLUSTER_SHARE, _PEAK_SHARE = 0.1, 0.9, 0.3


def _logits(params: RBM, means: jax.Array, margin: float) -> tuple[jax.Array, jax.Array]:
    visible, hidden = jnp.split(means, [len(params.visible_bias)], axis=1)
    return params.layer.inputs_for(visible, margin), BINARY.inputs_for(hidden, margin)


def _cluster(
    seed: jax.Array, params: RBM, means: jax.Array, shares: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The log shares and means of a mixture of products, by EM from spread-out starts."""
    overall = dot(shares, means)[None]

    def pick(distances: jax.Array, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
        chosen = means[random.choose(seed, jnp.log(shares * distances + 1e-30))]
        return jnp.minimum(distances, jnp.square(means - chosen[None]).sum(1)), chosen

    def improve(_: int, mixture: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        log_shares, centres = mixture
        visible, hidden = _logits(params, centres, _MIXTURE_MARGIN)
        normalisers = params.layer.normaliser(visible).sum(1) + softplus(hidden).sum(1)
        fits = dot(means, jnp.hstack([visible, hidden]).T) + (log_shares - normalisers)[None]
        members = jax.nn.softmax(fits) * shares[:, None]
        mass = members.sum(0) + 1e-12
        size = (jnp.square(mass) / (jnp.square(members).sum(0) + 1e-20))[:, None]
        # A cluster with few members leans on the overall mean.
        centres = (size * dot(members.T, means) / mass[:, None] + overall / 2) / (size + 0.5)
        return jnp.log(mass), centres

    far = jnp.full_like(shares, means.shape[1])
    _, starts = lax.scan(pick, far, random.spawn(seed, _NUM_CLUSTERS))
    return lax.fori_loop(0, 6, improve, (jnp.zeros_like(starts[:, 0]), (starts + overall) / 2))


def _mixture(params: RBM, log_shares: jax.Array, visible: jax.Array, hidden: jax.Array) -> Mixture:
    """Caps the logits at what the inputs can reach, so that a unit that is never on starts off."""
    bounds = [x[None] for x in input_bounds(params.weights, params.visible_bias)]
    hidden_bounds = [x[None] for x in hidden_input_bounds(params)]
    return Mixture(
        jax.nn.log_softmax(log_shares),
        params.layer.attainable(visible, *bounds),
        BINARY.attainable(hidden, *hidden_bounds),
        jnp.zeros_like(hidden, shape=(2, sum(params.weights.shape))),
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


@jit_once
def product_base(params: RBM, mean: jax.Array) -> Mixture:
    """One product distribution, in the shape of a full mixture so that one program serves both."""
    log_shares = jnp.full(_NUM_COMPONENTS, -jnp.inf, mean.dtype).at[0].set(0)
    means = jnp.tile(mean, (_NUM_COMPONENTS, 1))
    return _mixture(params, log_shares, *_logits(params, means, _PRODUCT_MARGIN))


@jit_once
def uniform_base(params: RBM) -> Mixture:
    visible, hidden = jnp.zeros_like(params.visible_bias), jnp.zeros_like(params.hidden_bias)
    return product_base(params, jnp.concatenate([params.layer.mean(visible), BINARY.mean(hidden)]))


@jit_once
def bent_base(params: RBM, known: Knowledge) -> Mixture:
    """A product base, whose early bend cancels the first push that β gives its means."""
    base = product_base(params, known.mean)
    v, h = params.layer.mean(base.visible[0]), BINARY.mean(base.hidden[0])
    early = [base.visible[0] - visible_input(params, h), base.hidden[0] - hidden_input(params, v)]
    late = _fit_bend(params, base, known.seen, known.shares)
    return base._replace(bend=jnp.stack([jnp.concatenate(early), late]))


@jit_once
def mixture_base(seed: jax.Array, params: RBM, known: Knowledge) -> Mixture:
    """A mixture of the mean, clusters of the weighted sightings, and the peaks."""
    mean, peaks = known.mean, known.peaks
    cluster_shares, centres = _cluster(seed, params, known.seen.means, known.shares)
    gap = known.log_z - jax.nn.logsumexp(peaks.bounds)
    peak_shares = jax.nn.log_softmax(peaks.bounds / 2) + jnp.minimum(0, (3 - gap) / 2)
    log_shares = jnp.concatenate(
        [
            jnp.full(1, math.log(_MEAN_SHARE), mean.dtype),
            cluster_shares + math.log(_CLUSTER_SHARE),
            peak_shares + math.log(_PEAK_SHARE),
        ]
    )
    visible, hidden = _logits(params, jnp.vstack([mean, centres, peaks.means]), _MIXTURE_MARGIN)
    # Loose hidden units let a cluster's chains reach the modes around it.
    return _mixture(params, log_shares, visible, hidden.at[1 : 1 + _NUM_CLUSTERS].multiply(0.5))
