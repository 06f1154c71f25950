"""Looking for a model's modes, and weighing the states that were found."""

from typing import NamedTuple

import jax
import numpy as np

from jrbm.mcmc.path import STAGES, cooling
from jrbm.model.energies import hidden_means, log_weight, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, softmax

NUM_PEAKS = 8
# Enough to turn noise into one of the weights' strong patterns, and not always the strongest.
_POWER_STEPS = 4
# A search cools from this point of its ramp, and reaches 1 early, so that its chains can settle.
_COOLING = 0.2, 1.35
# Logits of noise, from nearly all units off to nearly all on.
_NOISE_LOGIT = 5.0


class MeanFields(NamedTuple):
    """States of chains, each with the product distribution that fits the model around it."""

    visible: Array
    means: Array  # of both layers, side by side
    bounds: Array  # the lower bound on log Z that each distribution gives


@host_or_jit(static_argnums=3)
def search_starts(seed: Array, params: RBM, rows: Array | None, count: int) -> tuple[Array, Array]:
    """Schedules and states that lead to many modes, for a count that is a multiple of 16.

    A quarter are random, from all off to all on. A quarter follow the weights' strongest patterns,
    both ways up and whatever the biases say, since a heavy mode can hide behind its biases. Half
    are annealed from a high temperature, or are rows of data if there are any.
    """
    layer, weights, dtype = params.layer, params.weights, params.weights.dtype
    quarter, centre = count // 4, layer.mean(xp.zeros_like(params.visible_bias))[None]
    density = xp.tile(np.linspace(0, 1, quarter, dtype=dtype), 3)[:, None]
    logits = xp.clip(xp.log(density / (1 - density)), -_NOISE_LOGIT, _NOISE_LOGIT)
    noise = layer.draw(
        random.spawn(random.fold(seed, 0), 3 * quarter), xp.tile(logits, len(weights))
    )
    pull = (
        random.uniform(random.spawn(random.fold(seed, 1), quarter // 2), len(weights), dtype) - 0.5
    )

    def sharpen(_: int, pull: Array) -> Array:
        return dot(xp.sign(dot(layer.mode(pull) - centre, weights)), weights.T)

    pull = xp.loop(0, _POWER_STEPS, sharpen, pull)
    v = xp.concatenate([layer.mode(pull), layer.mode(-pull), noise])
    annealed = np.arange(count) >= 2 * quarter
    if rows is not None:
        v = xp.concatenate([v[: 2 * quarter], rows])
        annealed &= np.arange(count) % 4 == 0
    schedule = cooling(params, np.linspace(*_COOLING, STAGES + 1, dtype=dtype))
    return xp.where(annealed[:, None], schedule[None], 1), v


@host_or_jit
def mean_fields(params: RBM, v: Array) -> MeanFields:
    """One mean-field step from each state."""
    logits = visible_input(params, hidden_means(params, v))
    mean = params.layer.mean(logits)
    entropy = params.layer.normaliser(logits).sum(1) - (logits * mean).sum(1)  # with the mean base
    means = xp.concatenate([mean, hidden_means(params, mean)], axis=1)
    return MeanFields(v, means, log_weight(params, mean) + entropy)


def pool(*groups: MeanFields) -> MeanFields:
    return jax.tree.map(lambda *parts: xp.concatenate(parts), *groups)


def find_peaks(seen: MeanFields) -> MeanFields:
    """The best mean field, then the best that is not near it, and so on."""

    def take(bounds: Array, _: Array) -> tuple[Array, MeanFields]:
        best = xp.argmax(bounds)
        mean = seen.means[best]
        near = abs(seen.means - mean[None]).sum(1) <= xp.maximum(1, (mean * (1 - mean)).sum())
        return xp.where(near, -np.inf, bounds), MeanFields(seen.visible[best], mean, bounds[best])

    return xp.scan(take, seen.bounds, np.arange(NUM_PEAKS))[1]


def tempered_shares(log_weights: Array, least_fraction: float) -> Array:
    """Normalised weights, flattened until that fraction of them is effective."""
    powers = xp.append(2 ** -np.arange(0, 16, 0.25), 0.0).astype(log_weights.dtype)
    shares = softmax(powers[:, None] * log_weights[None])
    return shares[xp.argmax(1 / xp.square(shares).sum(1) >= least_fraction * len(log_weights))]


def plausible(bounds: Array, usual: Array, shares: Array, slack: float) -> Array:
    """Which bounds are within `slack` standard deviations of some weighted usual ones."""
    centre = dot(shares, usual)
    return bounds >= centre - slack * (xp.sqrt(dot(shares, xp.square(usual - centre))) + 0.5)
