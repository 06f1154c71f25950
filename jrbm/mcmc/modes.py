"""Looking for a model's modes, and describing them by mean field theory.

Around any state lies a product distribution `q` that fits the model there. It bounds log Z:

    log Z ≥ E_q[-E(v, h)] + entropy(q)

The bound is also about the log weight of the mode that the state is in, so it ranks the modes.
The best few modes that lie apart are called peaks. What is known of them, and of where the rest of
the mass lies, is gathered in a `Survey`, to which base distributions for annealing are fitted.
"""

from typing import NamedTuple

import jax
import numpy as np

from jrbm.mcmc import importance, schedules
from jrbm.mcmc.schedules import Starts
from jrbm.model.energies import hidden_means, log_weight, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot

NUM_PEAKS = 8
# A survey keeps room for the last states of this many pilot runs.
_NUM_SURVEYED_PILOTS = 2
# Enough to turn noise into one of the weights' strong patterns, and not always the strongest.
_POWER_STEPS = 4
# A search starts warm, and reaches β = 1 before its end, so that its chains can settle.
_COOLING_START = 0.2
_COOLING_STOP = 1.35
# Logits of noise run from minus this to plus this: from nearly all units off to nearly all on.
_NOISE_LOGIT = 5.0
# How far a pilot moves the means. The data's are often better, so only a good pilot moves those.
_MEAN_RATE = 0.4
# Nats that are added to the spread of some bounds, lest equal ones make all others implausible.
_LEAST_SPREAD = 0.5


class MeanFields(NamedTuple):
    """Some states, each with the product distribution that fits the model around it.

    Attributes:
        visible: The features of the states, shaped `(N, V)`.
        means: Each distribution's means of both layers side by side, shaped `(N, V + H)`.
        bounds: The lower bound on log Z that each distribution gives, shaped `(N,)`.
    """

    visible: Array
    means: Array
    bounds: Array

    def take(self, rows: Array) -> "MeanFields":
        """Returns the mean fields with those row numbers."""
        return jax.tree.map(lambda field: xp.rows_at(field, rows), self)

    def first(self, count: int) -> "MeanFields":
        """Returns the first `count` mean fields."""
        return jax.tree.map(lambda field: field[:count], self)


def concatenate(groups: list[MeanFields]) -> MeanFields:
    """Returns the mean fields of all groups, in order."""
    return jax.tree.map(lambda *fields: xp.concatenate(fields), *groups)


@host_or_jit
def mean_fields(params: RBM, v: Array) -> MeanFields:
    """Takes one mean-field step from each row of the features `v`, shaped `(N, V)`."""
    logits = visible_input(params, hidden_means(params, v))
    mean = params.layer.mean(logits)
    # This includes the mean of the layer's `base`, which `log_weight` leaves out.
    entropy = params.layer.normaliser(logits).sum(1) - (logits * mean).sum(1)
    return MeanFields(
        visible=v,
        means=xp.concatenate([mean, hidden_means(params, mean)], axis=1),
        bounds=log_weight(params, mean) + entropy,
    )


def is_plausible(bounds: Array, usual: Array, shares: Array, num_deviations: float) -> Array:
    """Says which `bounds` are at most so many standard deviations below the mean of `usual`.

    The mean and the deviation weigh the usual bounds by `shares`, which add up to 1.
    """
    mean = dot(shares, usual)
    deviation = xp.sqrt(dot(shares, xp.square(usual - mean)))
    return bounds >= mean - num_deviations * (deviation + _LEAST_SPREAD)


def _find_peaks(fields: MeanFields) -> MeanFields:
    """Returns `NUM_PEAKS` mean fields: the best, then the best that is not near it, and so on."""

    def take_best(bounds: Array, _: Array) -> tuple[Array, MeanFields]:
        best = xp.argmax(bounds)
        peak = fields._replace(bounds=bounds).take(best)
        distances = xp.abs(fields.means - peak.means[None]).sum(1)
        radius = xp.maximum(1, (peak.means * (1 - peak.means)).sum())
        return xp.where(distances <= radius, -np.inf, bounds), peak

    _, peaks = xp.scan(take_best, fields.bounds, np.arange(NUM_PEAKS))
    return peaks


@host_or_jit(static_argnums=3)
def search_starts(seed: Array, params: RBM, rows: Array | None, num_chains: int) -> Starts:
    """Returns starts that lead to many modes, for a number of chains that is a multiple of 16.

    A quarter follow the weights' strongest patterns, both ways up and whatever the biases say,
    since a heavy mode can hide behind its biases. A quarter are random, from all off to all on.
    The other half are annealed from a high temperature. If there are `rows` of data, shaped
    `(num_chains / 2, V)`, that half starts from them, and only one in four of it is annealed.
    """
    quarter = num_chains // 4
    noise = _noise(random.fold(seed, 0), params, quarter, num_repeats=3)
    patterns = _strong_patterns(random.fold(seed, 1), params, quarter // 2)
    v = xp.concatenate([params.layer.mode(patterns), params.layer.mode(-patterns), noise])
    is_annealed = np.arange(num_chains) >= 2 * quarter
    if rows is not None:
        v = xp.concatenate([v[: 2 * quarter], rows])
        is_annealed &= np.arange(num_chains) % 4 == 0
    cooling = schedules.cooling(params, _COOLING_START, _COOLING_STOP)
    return Starts(schedules=xp.where(is_annealed[:, None], cooling[None], 1), visible=v)


def _noise(seed: Array, params: RBM, num_densities: int, num_repeats: int) -> Array:
    """Draws random visible features at densities from all off to all on, that many times over."""
    densities = np.linspace(0, 1, num_densities, dtype=params.weights.dtype)
    density: np.ndarray = np.tile(densities, num_repeats)[:, None]
    odds: np.ndarray = density / (1 - density)
    logits = np.log(odds).clip(-_NOISE_LOGIT, _NOISE_LOGIT)
    seeds = random.spawn(seed, len(logits))
    return params.layer.draw(seeds, np.tile(logits, len(params.visible_bias)))


def _strong_patterns(seed: Array, params: RBM, count: int) -> Array:
    """Returns visible inputs, shaped `(count, V)`, from a few power iterations on the weights."""
    weights = params.weights
    centre = params.layer.mean(xp.zeros_like(params.visible_bias))[None]

    def sharpen(_: Array, inputs: Array) -> Array:
        hidden_signs = xp.sign(dot(params.layer.mode(inputs) - centre, weights))
        return dot(hidden_signs, weights.T)

    noise = random.uniform(random.spawn(seed, count), len(weights), weights.dtype) - 0.5
    return xp.loop(0, _POWER_STEPS, sharpen, noise)


class Survey(NamedTuple):
    """What the searches and the pilot runs have shown so far of where the model's mass lies.

    Attributes:
        fields: The mean fields around the last states of their chains. There is a block of rows
            for each search and each pilot from the start, so that no shape changes.
        shares: How much each of `fields` counts in the fit of a base. They add up to 1.
        mean: The best guess at the means of both layers side by side, shaped `(V + H,)`.
        peaks: The `NUM_PEAKS` best of `fields` that lie apart, best first.
        log_z: The highest of the pilots' estimates, or -inf before the first.
        has_data: Whether `mean` began as that of the data.
    """

    fields: MeanFields
    shares: Array
    mean: Array
    peaks: MeanFields
    log_z: Array
    has_data: Array


@host_or_jit
def first_survey(searched: MeanFields, held_out: MeanFields, data_mean: Array | None) -> Survey:
    """Returns the survey after two searches. The `held_out` one only adds to the peaks."""
    num_chains = len(searched.bounds)
    shares = (1 / num_chains + importance.flattened_shares(searched.bounds)) / 2
    mean = dot(shares, searched.means) if data_mean is None else data_mean
    placeholders = [searched] * _NUM_SURVEYED_PILOTS
    fields = concatenate([held_out, searched, *placeholders])
    return Survey(
        fields=fields,
        shares=xp.pad(shares, (num_chains, _NUM_SURVEYED_PILOTS * num_chains)),
        mean=mean,
        peaks=_find_peaks(fields),
        log_z=xp.full_like(mean[0], -np.inf),
        has_data=xp.asarray(data_mean is not None),
    )


@host_or_jit(static_argnums=4)
def update_survey(
    params: RBM, survey: Survey, v: Array, log_weights: Array, pilot_number: int
) -> Survey:
    """Moves the survey toward the last states `v` of a pilot's forward chains.

    `pilot_number` counts from 0, and names the block of the survey's rows that they take.
    """
    num_searches = 2
    block_size = len(survey.shares) // (num_searches + _NUM_SURVEYED_PILOTS)
    start = (num_searches + pilot_number) * block_size
    block = slice(start, start + len(v))

    new_fields = mean_fields(params, v)
    new_shares = importance.flattened_shares(log_weights)
    fields = jax.tree.map(lambda old, new: xp.put(old, block, new), survey.fields, new_fields)
    quality = importance.effective_fraction(log_weights) / importance.LEAST_EFFECTIVE_FRACTION
    rate = _MEAN_RATE * xp.where(survey.has_data, xp.square(xp.minimum(quality, 1)), 1)
    return Survey(
        fields=fields,
        shares=xp.put(0.5 * survey.shares, block, 0.5 * new_shares),
        mean=survey.mean + rate * (dot(new_shares, new_fields.means) - survey.mean),
        peaks=_find_peaks(fields),
        log_z=xp.maximum(survey.log_z, importance.logmeanexp(log_weights)),
        has_data=survey.has_data,
    )
