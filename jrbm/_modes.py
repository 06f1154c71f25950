"""Looking for a model's modes, and fitting a base distribution to what was found."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._layer import dot, logit, sigmoid, softplus
from jrbm._model import hidden_input, log_weight, visible_input
from jrbm._params import RBM
from jrbm._path import STAGES, Mixture

NUM_PEAKS = 8
_NUM_CLUSTERS = 15
NUM_COMPONENTS = 1 + _NUM_CLUSTERS + NUM_PEAKS
POWER_STEPS = 4
# A mixture is used only if the peaks come within this many nats of a pilot's log Z. Where they do
# not, the modes are too many to list, and narrow components would keep chains from the rest.
_FEW_MODES_GAP = 10.0


class Sightings(NamedTuple):
    """States of chains, each with the product distribution that fits the model around it."""

    visible: jax.Array
    means: jax.Array  # of both layers, side by side
    bounds: jax.Array  # the lower bound on log Z that each distribution gives


@jax.jit(static_argnames="count")
def search_starts(
    key: jax.Array, params: RBM, rows: jax.Array | None, count: int
) -> tuple[jax.Array, jax.Array]:
    """Schedules and states that lead to many modes, for a count that is a multiple of 16.

    A quarter are random, from all off to all on. A quarter follow the weights' strongest patterns,
    both ways up and whatever the biases say, since a heavy mode can hide behind its biases. Half
    are annealed from a high temperature, or are rows of data if there are any.
    """
    weights, dtype = params.weights, params.weights.dtype
    noise_key, spin_key = jax.random.split(key)
    quarter = count // 4
    density = jnp.tile(jnp.linspace(0, 1, quarter, dtype=dtype), 3)[:, None]
    noise = jax.random.uniform(noise_key, (3 * quarter, len(weights)), dtype) < density
    spins = jax.random.normal(spin_key, (quarter // 2, len(weights)), dtype)
    for _ in range(POWER_STEPS):
        spins = jnp.sign(dot(jnp.sign(dot(spins, weights)), weights.T))
    v = jnp.concatenate([spins > 0, spins < 0, noise]).astype(dtype)
    annealed = jnp.arange(count) >= 2 * quarter
    if rows is not None:
        v = v.at[2 * quarter :].set(rows)
        annealed &= jnp.arange(count) % 4 == 0
    cooling = jnp.minimum(jnp.linspace(0.2, 1.35, STAGES + 1, dtype=dtype), 1)
    return jnp.where(annealed[:, None], cooling[None], 1), v


@jax.jit
def sight(params: RBM, v: jax.Array) -> Sightings:
    """One mean-field step from each state."""
    logits = visible_input(params, sigmoid(hidden_input(params, v)))
    mean = sigmoid(logits)
    entropy = (softplus(-jnp.abs(logits)) + jnp.abs(logits) * sigmoid(-jnp.abs(logits))).sum(1)
    means = jnp.concatenate([mean, sigmoid(hidden_input(params, mean))], axis=1)
    return Sightings(v, means, log_weight(params, mean) + entropy)


def pool(*groups: Sightings) -> Sightings:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *groups)


@jax.jit
def find_peaks(seen: Sightings) -> Sightings:
    """The best sighting, then the best that is not near it, and so on."""

    def take(bounds: jax.Array, _: None) -> tuple[jax.Array, Sightings]:
        best = jnp.argmax(bounds)
        mean = seen.means[best]
        near = jnp.abs(seen.means - mean[None]).sum(1) <= jnp.maximum(1, (mean * (1 - mean)).sum())
        return jnp.where(near, -jnp.inf, bounds), Sightings(seen.visible[best], mean, bounds[best])

    return lax.scan(take, seen.bounds, length=NUM_PEAKS)[1]


@jax.jit
def tempered_shares(log_weights: jax.Array, least_fraction: float) -> jax.Array:
    """Normalised weights, flattened until that fraction of them is effective."""
    powers = jnp.append(2 ** -jnp.arange(0, 16, 0.25), 0).astype(log_weights.dtype)
    shares = jax.nn.softmax(jnp.outer(powers, log_weights))
    return shares[jnp.argmax(1 / jnp.square(shares).sum(1) >= least_fraction * len(log_weights))]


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


def plausible(bounds: jax.Array, usual: jax.Array, shares: jax.Array, slack: float) -> jax.Array:
    """Which bounds are within `slack` standard deviations of some weighted usual ones."""
    centre = dot(shares, usual)
    return bounds >= centre - slack * (jnp.sqrt(dot(shares, jnp.square(usual - centre))) + 0.5)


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
def broad_base(params: RBM, mean: jax.Array) -> Mixture:
    """One product distribution, in the shape of a full mixture so that one program serves both."""
    log_shares = jnp.full(NUM_COMPONENTS, -jnp.inf, mean.dtype).at[0].set(0)
    logits = logit(jnp.clip(mean, 0.002, 0.998))
    return _mixture(params, log_shares, jnp.tile(logits, (NUM_COMPONENTS, 1)))


@jax.jit
def fit_base(
    key: jax.Array,
    params: RBM,
    seen: Sightings,
    shares: jax.Array,
    mean: jax.Array,
    peaks: Sightings,
    log_z: jax.Array,
) -> Mixture:
    """A mixture of `mean`, clusters of the weighted sightings, and the peaks; or `mean` alone."""
    cluster_shares, centres = _cluster(key, seen.means, shares)
    in_peaks = jax.nn.logsumexp(peaks.bounds)
    gap = log_z - in_peaks
    peak_shares = jax.nn.log_softmax(peaks.bounds / 2) + jnp.minimum(0, (3 - gap) / 2)
    log_shares = jnp.concatenate(
        [
            jnp.full(1, math.log(0.1), mean.dtype),
            cluster_shares + math.log(0.9),
            peak_shares + math.log(0.3),
        ]
    )
    # Loose hidden units let a cluster's chains reach the modes around it.
    firmness = jnp.where(jnp.arange(len(mean)) < len(params.visible_bias), 1, 0.5).astype(
        mean.dtype
    )
    logits = logit(jnp.clip(jnp.concatenate([mean[None], centres, peaks.means]), 0.01, 0.99))
    logits = logits.at[1 : 1 + _NUM_CLUSTERS].multiply(firmness[None])
    broad = broad_base(params, mean)
    broad = broad._replace(bend=_fit_bend(params, broad, seen, shares))
    choices = _mixture(params, log_shares, logits), broad
    return jax.tree.map(lambda few, many: jnp.where(gap < _FEW_MODES_GAP, few, many), *choices)
