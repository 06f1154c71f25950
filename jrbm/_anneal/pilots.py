"""What short runs teach about a model: its modes, its means, and which base suits it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._anneal import modes
from jrbm._anneal.modes import Sightings
from jrbm._anneal.path import STAGES, Chains, Mixture
from jrbm._anneal.verdict import PEAKS_IN_REVERSE, effective_size, logmeanexp, missed_mass
from jrbm._base import dot, jit_once
from jrbm._model import RBM

NUM_PILOTS = 3
# Nothing is learnt from the pilot of the uniform base, which may end far from the model.
_NUM_FITTED_PILOTS = NUM_PILOTS - 1
# The effective share that a mixture needs, and its lead. Both are fitted to the zoo.
_MIXTURE_SHARE, _MIXTURE_LEAD = 0.17, 0.14
# Weights are flattened until this share of the chains counts, lest one chain teach everything.
EFFECTIVE_SHARE = 0.3
# A short run's spreads are noisy, so a schedule follows them only this far, and is otherwise even.
_ADAPTED_SHARE = 0.6
# How far a pilot moves the means. The data's are often better, so only a good pilot moves those.
_MEAN_RATE = 0.4


class Knowledge(NamedTuple):
    seen: Sightings
    shares: jax.Array  # how much each sighting counts
    mean: jax.Array  # of both layers, side by side
    peaks: Sightings
    log_z: jax.Array  # the highest of the pilots' estimates
    has_data: jax.Array


class Lesson(NamedTuple):
    """What one pilot shows about its own base."""

    schedule: jax.Array
    effective_share: jax.Array
    missed: jax.Array
    log_z: jax.Array
    spread: jax.Array  # of the forward log weights


@jit_once
def first_knowledge(found: Sightings, held_out: Sightings, mean: jax.Array | None) -> Knowledge:
    count, has_data = len(found.bounds), jnp.asarray(mean is not None)
    shares = (1 / count + modes.tempered_shares(found.bounds, EFFECTIVE_SHARE)) / 2
    mean = dot(shares, found.means) if mean is None else mean
    # The last parts hold places for the pilots, so that no shape changes.
    seen = modes.pool(held_out, *[found] * (1 + _NUM_FITTED_PILOTS))
    shares = jnp.pad(shares, (count, _NUM_FITTED_PILOTS * count))
    log_z = jnp.full_like(mean[0], -jnp.inf)
    return Knowledge(seen, shares, mean, modes.find_peaks(seen), log_z, has_data)


def _adapt_schedule(schedule: jax.Array, gains: jax.Array, shares: jax.Array) -> jax.Array:
    """Gives each stage steps in proportion to the spread of its gains.

    That minimises the variance of the log weights. Covariance with nearby stages counts too: it is
    how slow mixing shows in a short run. But where gains only repeat those of the stage before,
    the chains are frozen, and more steps would change nothing.
    """
    deviations = gains - dot(shares, gains)[None]
    covariance = dot(shares[None] * deviations.T, deviations)
    nearby = jnp.triu(jnp.tril(covariance, 2), -2).sum(1)
    own = jnp.diag(covariance) + 1e-18
    repeated = jnp.pad(jnp.square(jnp.diag(covariance, 1) / jnp.sqrt(own[1:])) / own[:-1], (1, 0))
    spread = jnp.sqrt(jnp.maximum(nearby, own) * jnp.maximum(1 - repeated, 1e-3))
    ends = jnp.cumsum(_ADAPTED_SHARE * spread / spread.sum() + (1 - _ADAPTED_SHARE) / STAGES)
    even = jnp.linspace(0, 1, STAGES + 1, dtype=schedule.dtype)
    return jnp.interp(even, jnp.pad(ends, (1, 0)), schedule).at[0].set(0).at[-1].set(1)


def _split(pilot: Chains) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Log weights, reverse and forward, and the forward shares. The first chains ran in reverse."""
    reverse, forward = jnp.split(pilot.gains.sum(1), [PEAKS_IN_REVERSE])
    return -reverse, forward, modes.tempered_shares(forward, EFFECTIVE_SHARE)


@jit_once
def assess(pilot: Chains, peaks: Sightings) -> Lesson:
    reverse, forward, shares = _split(pilot)
    return Lesson(
        schedule=_adapt_schedule(pilot.schedule[-1], pilot.gains[PEAKS_IN_REVERSE:], shares),
        effective_share=effective_size(forward) / len(forward),
        missed=missed_mass(
            logmeanexp(forward), reverse - forward.max(), peaks.bounds[:PEAKS_IN_REVERSE]
        ),
        log_z=logmeanexp(forward),
        spread=forward.std(),
    )


@jit_once
def learn(params: RBM, known: Knowledge, pilot: Chains, number: int) -> Knowledge:
    """Moves what is known toward the last states of a pilot."""
    _, forward, shares = _split(pilot)
    new = modes.sight(params, pilot.visible[PEAKS_IN_REVERSE:])
    slot = (2 + number) * len(pilot.visible)
    put = partial(lax.dynamic_update_slice_in_dim, start_index=slot, axis=0)
    seen = jax.tree.map(put, known.seen, new)
    quality = jnp.minimum(effective_size(forward) / len(forward) / EFFECTIVE_SHARE, 1)
    rate = _MEAN_RATE * jnp.where(known.has_data, jnp.square(quality), 1)
    return Knowledge(
        seen,
        put(0.5 * known.shares, 0.5 * shares),
        known.mean + rate * (dot(shares, new.means) - known.mean),
        modes.find_peaks(seen),
        jnp.maximum(known.log_z, logmeanexp(forward)),
        known.has_data,
    )


@jit_once
def choose(bases: list[Mixture], lessons: list[Lesson]) -> tuple[Mixture, jax.Array]:
    """Picks the long run's base and schedule from a fitted product, a mixture and a uniform base.

    The product is the most accurate, unless there are modes that it never reaches. A mixture gains
    little from a long run, so it must already work in its pilot, and do clearly better there. The
    uniform base favours no valley of a rugged model, so it is taken where its weights are no more
    spread than the product's, and its estimate is within reach.
    """
    product, mixture, uniform = lessons
    lead = (mixture.effective_share - mixture.missed) - (product.effective_share - product.missed)
    mixes = (mixture.effective_share > _MIXTURE_SHARE) & (lead > _MIXTURE_LEAD)
    is_close = uniform.log_z + 2 * uniform.spread > product.log_z
    choice = jnp.where(mixes, 1, jnp.where((uniform.spread < product.spread) & is_close, 2, 0))
    options = [(base, lesson.schedule) for base, lesson in zip(bases, lessons, strict=True)]
    return jax.tree.map(lambda *fields: lax.select_n(choice, *fields), *options)
