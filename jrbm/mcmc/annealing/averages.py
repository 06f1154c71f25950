"""The mean of a function over annealed samples, and its standard error, in bounded memory.

Samples that descend from one chain are a *family*. They are alike, and only whole families are
independent. So the variance of a mean is the sum of each family's squared pull on it. To bound the
memory, families are dealt into a fixed number of *groups*, which are independent too.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jrbm.mcmc.annealing.measured import small_sample_factor
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot, softmax

_NUM_GROUPS = 64
_NUMBERS_AT_ONCE = 2**20
# A kind of state that was seen rarely or never may be due this many times more often, in the
# square. With it, three error bars cover an event that was due five times and did not come.
_UNSEEN_VARIANCE = 3


class Samples(NamedTuple):
    """`N` samples of one distribution, which have equal weights.

    Attributes:
        states: Shaped `(N, columns)`.
        families: The number of each one's family.
        log_probs: The log probability of each. Only its derivatives are used: through them, a
            mean follows a change in the distribution.
        far_states: A few states from elsewhere, which show how far a function can stray.
        missed_share: The share of the distribution that the samples are known to miss.
    """

    states: Array
    families: Array
    log_probs: Array
    far_states: Array
    missed_share: Array


class Average(NamedTuple):
    """A vector of means, their standard errors, and how many independent samples they are worth."""

    mean: Array
    stderr: Array
    num_effective: Array


class _Sums(NamedTuple):
    """Of a function's values less those at the first sample: weighted sums, and both extremes."""

    by_group: Array
    lowest: Array
    highest: Array


def average(
    function: Callable[[Array], Array], least_reach: Array, samples: Samples, *, size: int
) -> Average:
    """Returns the mean of a function that takes a matrix of states to a matrix of values.

    Args:
        function: It holds about `size` numbers for each state.
        least_reach: For each value, how far it is known to be able to stray, even if no state
            shows it.
        samples: The samples.
    """
    weights = softmax(samples.log_probs - xp.stop_gradient(samples.log_probs))
    groups = samples.families % _NUM_GROUPS
    origin = xp.stop_gradient(function(samples.states[:1]))
    sums = _sum_in_batches(function, origin, samples.states, groups, weights, size)
    shift = sums.by_group.sum(0)
    mean = origin[0] + shift

    sums, shift, weights = xp.stop_gradient((sums, shift, weights))
    group_shares = dot(_membership(groups, weights.dtype), weights)
    pulls = sums.by_group - xp.outer(group_shares, shift)
    # Each group also pulls the mean toward itself, which hides a part of its own pull.
    shown_share = 1 - xp.square(group_shares).sum()
    variance = xp.where(shown_share > 0, xp.square(pulls).sum(0) / shown_share, np.inf)

    reach = xp.maximum(sums.highest - shift, shift - sums.lowest)
    far_gaps = xp.abs(xp.stop_gradient(function(samples.far_states)) - origin)
    far_reach = xp.where(xp.isfinite(far_gaps), far_gaps, 0).max(0)
    reach = xp.where(reach == 0, xp.maximum(far_reach, least_reach), reach)

    num_effective = _count_effective(samples.families, weights.dtype)
    unseen = _UNSEEN_VARIANCE / xp.square(num_effective) + xp.square(samples.missed_share)
    variance = variance * small_sample_factor(num_effective) + unseen * xp.square(reach)
    return Average(mean, xp.sqrt(variance), num_effective)


def average_squared_deviation(
    function: Callable[[Array], Array], least_reach: Array, samples: Samples, *, size: int
) -> Average:
    """As `average`, for the function's variance."""
    mean = average(function, least_reach, samples, size=size).mean

    def squared_deviation(states: Array) -> Array:
        return xp.square(function(states) - mean[None])

    return average(squared_deviation, xp.square(least_reach), samples, size=size)


def _membership(groups: Array, dtype: np.dtype) -> Array:
    """Returns 1 where a sample is in a group, shaped `(groups, samples)`."""
    return (np.arange(_NUM_GROUPS, dtype=groups.dtype)[:, None] == groups[None]).astype(dtype)


def _sum_in_batches(
    function: Callable[[Array], Array],
    origin: Array,
    states: Array,
    groups: Array,
    weights: Array,
    size: int,
) -> _Sums:
    count = len(states)
    num_batches = math.ceil(count / max(1, _NUMBERS_AT_ONCE // max(size, _NUM_GROUPS)))
    batch_size = math.ceil(count / num_batches)
    # The last batch is padded with the last sample, at a weight of 0.
    batches = np.arange(num_batches * batch_size, dtype=np.int32).reshape(num_batches, batch_size)
    zeros = xp.zeros_like(origin[0])
    start = _Sums(xp.tile(zeros, (_NUM_GROUPS, 1)), lowest=zeros, highest=zeros)
    add_batch = xp.checkpoint(partial(_add_batch, function))

    def step(sums: _Sums, rows: Array) -> tuple[_Sums, None]:
        batch = xp.rows_at(states, rows), xp.rows_at(groups, rows), xp.rows_at(weights, rows, 0)
        return add_batch(sums, origin, *batch), None

    sums, _ = xp.scan(step, start, batches)
    return sums


def _add_batch(
    function: Callable[[Array], Array],
    sums: _Sums,
    origin: Array,
    states: Array,
    groups: Array,
    weights: Array,
) -> _Sums:
    values = function(states) - origin
    return _Sums(
        by_group=sums.by_group + dot(_membership(groups, weights.dtype) * weights[None], values),
        lowest=xp.minimum(sums.lowest, xp.stop_gradient(values).min(0)),
        highest=xp.maximum(sums.highest, xp.stop_gradient(values).max(0)),
    )


def _count_effective(families: Array, dtype: np.dtype) -> Array:
    """Returns `1 / Σ share²` over the families."""
    ordered = xp.sort(families)
    sizes = xp.searchsorted(ordered, ordered, side="right") - xp.searchsorted(ordered, ordered)
    return len(families) / sizes.astype(dtype).mean()
