"""What short runs have shown of where a model's mass lies. Bases for annealing are fitted to it."""

from typing import NamedTuple

import jax
import numpy as np

from jrbm.mcmc.annealing import importance
from jrbm.mcmc.budget import NUM_SEARCHES
from jrbm.mcmc.modes import MeanFields, concatenate, find_peaks
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, softmax

# A survey keeps room for the last states of this many pilot runs.
_NUM_SURVEYED_PILOTS = 2
# How far a pilot moves the means. The data's are often better, so only a good pilot moves those.
_MEAN_RATE = 0.4
# The model's own states have bounds within so many standard deviations of their mean.
_PLAUSIBLE_DEVIATIONS = 4


class Survey(NamedTuple):
    """What the searches and the pilot runs have shown so far.

    Attributes:
        fields: The mean fields around the last states of each search and pilot. There is a
            block of rows for each from the start, so that no shape changes.
        shares: How much each of `fields` counts in the fit of a base. They add up to 1.
        mean: The best guess at the means of both layers side by side, shaped `(V + H,)`.
        peaks: The best of all mean fields seen that lie apart, best first.
        log_z: The highest of the pilots' estimates, or -inf before the first.
        least_bound: Mean fields with a lower bound than this are unlike the best pilot's ends.
        has_data: Whether `mean` began as that of the data.
    """

    fields: MeanFields
    shares: Array
    mean: Array
    peaks: MeanFields
    log_z: Array
    least_bound: Array
    has_data: Array


@host_or_jit
def first_survey(
    params: RBM,
    searched: MeanFields,
    held_out: MeanFields,
    probes: MeanFields,
    data_mean: Array | None,
) -> Survey:
    """Returns the survey after the searches. The `probes` only add to the peaks.

    The `held_out` search has no share and adds no peak, so it leads no base to its modes. It only
    gives the fit of a product's bend more states.
    """
    num_chains = len(searched.bounds)
    shares = (1 / num_chains + importance.flattened_shares(searched.bounds)) / 2
    mean = dot(shares, searched.means) if data_mean is None else data_mean
    return Survey(
        fields=concatenate([held_out] + [searched] * (1 + _NUM_SURVEYED_PILOTS)),
        shares=xp.pad(shares, (num_chains, _NUM_SURVEYED_PILOTS * num_chains)),
        mean=mean,
        peaks=find_peaks(params, concatenate([searched, probes])),
        log_z=xp.full_like(mean[0], -np.inf),
        least_bound=xp.full_like(mean[0], -np.inf),
        has_data=xp.asarray(data_mean is not None),
    )


@host_or_jit(static_argnums=4)
def update_survey(
    params: RBM, survey: Survey, ends: MeanFields, log_weights: Array, pilot_number: int
) -> Survey:
    """Moves the survey toward the `ends` of a pilot's forward chains.

    `pilot_number` counts from 0, and names the block of the survey's rows that they take.
    """
    block_size = len(survey.shares) // (NUM_SEARCHES + _NUM_SURVEYED_PILOTS)
    start = (NUM_SEARCHES + pilot_number) * block_size
    block = slice(start, start + len(log_weights))

    log_z = importance.logmeanexp(log_weights)
    new_shares = importance.flattened_shares(log_weights)
    quality = importance.effective_fraction(log_weights) / importance.MIN_EFFECTIVE_FRACTION
    rate = _MEAN_RATE * xp.where(survey.has_data, xp.square(xp.minimum(quality, 1)), 1)
    return Survey(
        fields=jax.tree.map(lambda old, new: xp.put(old, block, new), survey.fields, ends),
        shares=xp.put(0.5 * survey.shares, block, 0.5 * new_shares),
        mean=survey.mean + rate * (dot(new_shares, ends.means) - survey.mean),
        peaks=find_peaks(params, concatenate([survey.peaks, ends])),
        log_z=xp.maximum(survey.log_z, log_z),
        least_bound=xp.where(
            log_z > survey.log_z, _least_bound(ends.bounds, log_weights), survey.least_bound
        ),
        has_data=survey.has_data,
    )


def _least_bound(bounds: Array, log_weights: Array) -> Array:
    """Returns a bound that the model's own states exceed, by the weighted ends of a pilot.

    One end may have all the weight, and then shows no spread. But the further the ends lie below
    log Z, the more states share the mass, and the more they vary.
    """
    shares = softmax(log_weights)
    mean = dot(shares, bounds)
    variance = dot(shares, xp.square(bounds - mean))
    gap = xp.maximum(importance.logmeanexp(log_weights) - mean, 1)
    return mean - _PLAUSIBLE_DEVIATIONS * xp.sqrt(variance + gap)
