"""What short runs teach about a model: its modes, its means, and which base suits it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jrbm import _modes
from jrbm._layer import dot
from jrbm._modes import Sightings
from jrbm._params import RBM
from jrbm._path import STAGES, Chains
from jrbm._verdict import PEAKS_IN_REVERSE, effective_size, logmeanexp, missed_mass

NUM_PILOTS = 3
# A share of a pilot's chains, fitted to the zoo in `benchmarks/`.
_MIXTURE_MARGIN = 0.14


class Knowledge(NamedTuple):
    seen: Sightings
    shares: jax.Array  # how much each sighting counts
    mean: jax.Array  # of both layers, side by side
    peaks: Sightings
    log_z: jax.Array  # the highest of the pilots' estimates


class Lesson(NamedTuple):
    """What one pilot shows about its own base."""

    schedule: jax.Array
    effective_share: jax.Array
    missed: jax.Array


@jax.jit
def first_knowledge(found: Sightings, held_out: Sightings, mean: jax.Array | None) -> Knowledge:
    count = len(found.bounds)
    shares = (1 / count + _modes.tempered_shares(found.bounds, 0.25)) / 2
    mean = dot(shares, found.means) if mean is None else mean
    # The last parts hold places for the pilots, so that no shape changes.
    seen = _modes.pool(held_out, *[found] * (1 + NUM_PILOTS))
    shares = jnp.pad(shares, (count, NUM_PILOTS * count))
    return Knowledge(seen, shares, mean, _modes.find_peaks(seen), jnp.full_like(mean[0], -jnp.inf))


def _adapt_schedule(schedule: jax.Array, gains: jax.Array, shares: jax.Array) -> jax.Array:
    """Gives each stage steps in proportion to the spread of its gains.

    That minimises the variance of the log weights. Covariance with nearby stages counts too: it is
    how slow mixing shows in a short run.
    """
    deviations = gains - dot(shares, gains)[None]
    covariance = dot(shares[None] * deviations.T, deviations)
    nearby = jnp.triu(jnp.tril(covariance, 2), -2).sum(1)
    spread = jnp.sqrt(jnp.maximum(nearby, jnp.diag(covariance))) + 1e-9
    ends = jnp.cumsum(0.6 * spread / spread.sum() + 0.4 / STAGES)
    even = jnp.linspace(0, 1, STAGES + 1, dtype=schedule.dtype)
    return jnp.interp(even, jnp.pad(ends, (1, 0)), schedule).at[0].set(0).at[-1].set(1)


@jax.jit
def learn(params: RBM, known: Knowledge, pilot: Chains, number: int) -> tuple[Knowledge, Lesson]:
    """Moves what is known toward the last states of a pilot, whose first chains ran in reverse."""
    reverse, forward = jnp.split(pilot.gains.sum(1), [PEAKS_IN_REVERSE])
    new = _modes.sight(params, pilot.visible[PEAKS_IN_REVERSE:])
    shares = _modes.tempered_shares(forward, 0.3)
    lesson = Lesson(
        _adapt_schedule(pilot.schedule[-1], pilot.gains[PEAKS_IN_REVERSE:], shares),
        effective_size(forward) / len(forward),
        missed_mass(forward, -reverse, known.peaks.bounds[:PEAKS_IN_REVERSE]),
    )
    slot = (2 + number) * len(pilot.visible)
    put = partial(lax.dynamic_update_slice_in_dim, start_index=slot, axis=0)
    seen = jax.tree.map(put, known.seen, new)
    known = Knowledge(
        seen,
        put(0.5 * known.shares, 0.5 * shares),
        0.7 * known.mean + 0.3 * dot(shares, new.means),
        _modes.find_peaks(seen),
        jnp.maximum(known.log_z, logmeanexp(forward)),
    )
    return known, lesson


def prefers_mixture(mixture: Lesson, product: Lesson) -> jax.Array:
    """A product base gains far more from a long run, unless there are modes that it never reaches.

    So a mixture must already work in its pilot, and do clearly better there.
    """
    lead = (mixture.effective_share - mixture.missed) - (product.effective_share - product.missed)
    return jnp.minimum(mixture.effective_share, lead) > _MIXTURE_MARGIN
