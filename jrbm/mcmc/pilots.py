"""What short runs teach about a model: its modes, its means, and which base suits it."""

from typing import NamedTuple

import jax
import numpy as np

from jrbm.mcmc import modes
from jrbm.mcmc.diagnostics import PEAKS_IN_REVERSE, effective_size, logmeanexp, missed_mass
from jrbm.mcmc.modes import MeanFields
from jrbm.mcmc.path import STAGES, Chains, Mixture
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot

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


class PilotState(NamedTuple):
    seen: MeanFields
    shares: Array  # how much each mean field counts
    mean: Array  # of both layers, side by side
    peaks: MeanFields
    log_z: Array  # the highest of the pilots' estimates
    has_data: Array


class PilotSummary(NamedTuple):
    """What one pilot shows about its own base."""

    schedule: Array
    effective_share: Array
    missed: Array
    log_z: Array
    spread: Array  # of the forward log weights


@host_or_jit
def first_knowledge(found: MeanFields, held_out: MeanFields, mean: Array | None) -> PilotState:
    count, has_data = len(found.bounds), np.bool_(mean is not None)
    shares = (1 / count + modes.tempered_shares(found.bounds, EFFECTIVE_SHARE)) / 2
    mean = dot(shares, found.means) if mean is None else mean
    # The last parts hold places for the pilots, so that no shape changes.
    seen = modes.pool(held_out, *[found] * (1 + _NUM_FITTED_PILOTS))
    shares = xp.pad(shares, (count, _NUM_FITTED_PILOTS * count))
    log_z = xp.full_like(mean[0], -np.inf)
    return PilotState(seen, shares, mean, modes.find_peaks(seen), log_z, has_data)


def _adapt_schedule(schedule: Array, gains: Array, shares: Array) -> Array:
    """Gives each stage steps in proportion to the spread of its gains.

    That minimises the variance of the log weights. Covariance with nearby stages counts too: it is
    how slow mixing shows in a short run. But where gains only repeat those of the stage before,
    the chains are frozen, and more steps would change nothing.
    """
    deviations = gains - dot(shares, gains)[None]
    covariance = dot(shares[None] * deviations.T, deviations)
    nearby = xp.triu(xp.tril(covariance, 2), -2).sum(1)
    own = xp.diag(covariance) + 1e-18
    repeated = xp.pad(xp.square(xp.diag(covariance, 1) / xp.sqrt(own[1:])) / own[:-1], (1, 0))
    spread = xp.sqrt(xp.maximum(nearby, own) * xp.maximum(1 - repeated, 1e-3))
    ends = xp.cumsum(_ADAPTED_SHARE * spread / spread.sum() + (1 - _ADAPTED_SHARE) / STAGES)
    even = np.linspace(0, 1, STAGES + 1, dtype=schedule.dtype)
    inner = xp.interp(even[1:-1], xp.pad(ends, (1, 0)), schedule).astype(schedule.dtype)
    return xp.pad(inner, 1, constant_values=(0, 1))


def _split(pilot: Chains) -> tuple[Array, Array, Array]:
    """Log weights, reverse and forward, and the forward shares. The first chains ran in reverse."""
    reverse, forward = xp.split(pilot.gains.sum(1), [PEAKS_IN_REVERSE])
    return -reverse, forward, modes.tempered_shares(forward, EFFECTIVE_SHARE)


@host_or_jit
def assess(pilot: Chains, peaks: MeanFields) -> PilotSummary:
    reverse, forward, shares = _split(pilot)
    return PilotSummary(
        schedule=_adapt_schedule(pilot.schedule[-1], pilot.gains[PEAKS_IN_REVERSE:], shares),
        effective_share=effective_size(forward) / len(forward),
        missed=missed_mass(
            logmeanexp(forward), reverse - forward.max(), peaks.bounds[:PEAKS_IN_REVERSE]
        ),
        log_z=logmeanexp(forward),
        spread=forward.std(),
    )


@host_or_jit(static_argnums=3)
def learn(params: RBM, known: PilotState, pilot: Chains, number: int) -> PilotState:
    """Moves what is known toward the last states of a pilot."""
    _, forward, shares = _split(pilot)
    new = modes.mean_fields(params, pilot.visible[PEAKS_IN_REVERSE:])
    slot = (2 + number) * len(pilot.visible)

    def put(whole: Array, part: Array) -> Array:
        return xp.put(whole, slice(slot, slot + len(part)), part)

    seen = jax.tree.map(put, known.seen, new)
    quality = xp.minimum(effective_size(forward) / len(forward) / EFFECTIVE_SHARE, 1)
    rate = _MEAN_RATE * xp.where(known.has_data, xp.square(quality), 1)
    return PilotState(
        seen,
        put(0.5 * known.shares, 0.5 * shares),
        known.mean + rate * (dot(shares, new.means) - known.mean),
        modes.find_peaks(seen),
        xp.maximum(known.log_z, logmeanexp(forward)),
        known.has_data,
    )


@host_or_jit
def choose(bases: list[Mixture], summaries: list[PilotSummary]) -> tuple[Mixture, Array]:
    """Picks the long run's base and schedule from a fitted product, a mixture and a uniform base.

    The product is the most accurate, unless there are modes that it never reaches. A mixture gains
    little from a long run, so it must already work in its pilot, and do clearly better there. The
    uniform base favours no valley of a rugged model, so it is taken where its weights are no more
    spread than the product's, and its estimate is within reach.
    """
    product, mixture, uniform = summaries
    lead = (mixture.effective_share - mixture.missed) - (product.effective_share - product.missed)
    mixes = (mixture.effective_share > _MIXTURE_SHARE) & (lead > _MIXTURE_LEAD)
    is_close = uniform.log_z + 2 * uniform.spread > product.log_z
    chosen = xp.where(mixes, 1, xp.where((uniform.spread < product.spread) & is_close, 2, 0))
    options = [(base, summary.schedule) for base, summary in zip(bases, summaries, strict=True)]
    return jax.tree.map(lambda *fields: xp.take(xp.stack(fields), chosen, 0), *options)
