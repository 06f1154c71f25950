"""Looking for a model's modes, and weighing the states that were found."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm._anneal.path import STAGES, cooling
from jrbm._base import dot, jit_once, random, sigmoid
from jrbm._model import RBM, hidden_input, log_weight, visible_input

NUM_PEAKS = 8
# Enough to turn noise into one of the weights' strong patterns, and not always the strongest.
_POWER_STEPS = 4
# A search cools from this point of its ramp, and reaches 1 early, so that its chains can settle.
_COOLING = 0.2, 1.35
# Logits of noise, from nearly all units off to nearly all on.
_NOISE_LOGIT = 5.0


class Sightings(NamedTuple):
    """States of chains, each with the product distribution that fits the model around it."""

    visible: jax.Array
    means: jax.Array  # of both layers, side by side
    bounds: jax.Array  # the lower bound on log Z that each distribution gives


@jit_once(static_argnames="count")
def search_starts(
    seed: jax.Array, params: RBM, rows: jax.Array | None, count: int
) -> tuple[jax.Array, jax.Array]:
    """Schedules and states that lead to many modes, for a count that is a multiple of 16.

    A quarter are random, from all off to all on. A quarter follow the weights' strongest patterns,
    both ways up and whatever the biases say, since a heavy mode can hide behind its biases. Half
    are annealed from a high temperature, or are rows of data if there are any.
    """
    layer, weights, dtype = params.layer, params.weights, params.weights.dtype
    quarter, centre = count // 4, layer.mean(jnp.zeros_like(params.visible_bias))[None]
    density = jnp.tile(jnp.linspace(0, 1, quarter, dtype=dtype), 3)[:, None]
    logits = jnp.clip(jnp.log(density / (1 - density)), -_NOISE_LOGIT, _NOISE_LOGIT)
    noise = layer.draw(
        random.spawn(random.fold(seed, 0), 3 * quarter), jnp.tile(logits, len(weights))
    )
    pull = (
        random.uniform(random.spawn(random.fold(seed, 1), quarter // 2), len(weights), dtype) - 0.5
    )

    def sharpen(_: int, pull: jax.Array) -> jax.Array:
        return dot(jnp.sign(dot(layer.mode(pull) - centre, weights)), weights.T)

    pull = lax.fori_loop(0, _POWER_STEPS, sharpen, pull)
    v = jnp.concatenate([layer.mode(pull), layer.mode(-pull), noise])
    annealed = jnp.arange(count) >= 2 * quarter
    if rows is not None:
        v = v.at[2 * quarter :].set(rows)
        annealed &= jnp.arange(count) % 4 == 0
    schedule = cooling(params, jnp.linspace(*_COOLING, STAGES + 1, dtype=dtype))
    return jnp.where(annealed[:, None], schedule[None], 1), v


@jit_once
def sight(params: RBM, v: jax.Array) -> Sightings:
    """One mean-field step from each state."""
    logits = visible_input(params, sigmoid(hidden_input(params, v)))
    mean, entropy = params.layer.mean(logits), params.layer.entropy(logits).sum(1)
    means = jnp.concatenate([mean, sigmoid(hidden_input(params, mean))], axis=1)
    return Sightings(v, means, log_weight(params, mean) + entropy)


def pool(*groups: Sightings) -> Sightings:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *groups)


def find_peaks(seen: Sightings) -> Sightings:
    """The best sighting, then the best that is not near it, and so on."""

    def take(bounds: jax.Array, _: None) -> tuple[jax.Array, Sightings]:
        best = jnp.argmax(bounds)
        mean = seen.means[best]
        near = jnp.abs(seen.means - mean[None]).sum(1) <= jnp.maximum(1, (mean * (1 - mean)).sum())
        return jnp.where(near, -jnp.inf, bounds), Sightings(seen.visible[best], mean, bounds[best])

    return lax.scan(take, seen.bounds, length=NUM_PEAKS)[1]


def tempered_shares(log_weights: jax.Array, least_fraction: float) -> jax.Array:
    """Normalised weights, flattened until that fraction of them is effective."""
    powers = jnp.append(2 ** -np.arange(0, 16, 0.25), 0.0).astype(log_weights.dtype)
    shares = jax.nn.softmax(jnp.outer(powers, log_weights))
    return shares[jnp.argmax(1 / jnp.square(shares).sum(1) >= least_fraction * len(log_weights))]


def plausible(bounds: jax.Array, usual: jax.Array, shares: jax.Array, slack: float) -> jax.Array:
    """Which bounds are within `slack` standard deviations of some weighted usual ones."""
    centre = dot(shares, usual)
    return bounds >= centre - slack * (jnp.sqrt(dot(shares, jnp.square(usual - centre))) + 0.5)
