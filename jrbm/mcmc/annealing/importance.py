"""Statistics of importance weights, which are always held as their logs.

Each chain ends with a weight `w` whose expectation is Z. So `log mean(w)` estimates log Z, and the
normalised weights `w / Σw`, here called shares, turn the chains' last states into a sample.
"""

import math

import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import logsumexp, softmax

# Weights are flattened until this fraction of the chains counts, lest one chain teach everything.
MIN_EFFECTIVE_FRACTION = 0.3
# A lower bound discounts so many of the largest weights, and then so many standard errors.
_NUM_CLIPPED = 2
_BOUND_DEVIATIONS = 3.5
# By Markov's inequality, an estimate is this many nats too high less than once in fifty.
_MARKOV_SLACK = 4.0
# The powers of the weights that flattening tries, from 1 down to 0.
_FLATTENING_POWERS = np.append(2 ** -np.arange(0, 16, 0.25), 0.0)


def logmeanexp(log_weights: Array) -> Array:
    """Returns the log of the mean of a vector of weights."""
    return logsumexp(log_weights) - math.log(len(log_weights))


def lower_bound(log_weights: Array) -> Array:
    """Returns a value that log Z very probably exceeds, from the weights of independent chains.

    Only a lucky weight or two can make their mean much too high. So the largest are cut down to
    the next, and the mean of the rest is then lowered by several standard errors.
    """
    ceiling = xp.sort(log_weights)[-1 - _NUM_CLIPPED]
    clipped = xp.minimum(log_weights, ceiling)
    stderr = xp.sqrt(len(clipped) * softmax(clipped).var(ddof=1))
    by_markov = logmeanexp(log_weights) - _MARKOV_SLACK
    return xp.maximum(logmeanexp(clipped) - _BOUND_DEVIATIONS * stderr, by_markov)


def effective_sample_size(shares: Array) -> Array:
    """Returns `1 / Σ share²` along the last axis: how many equal weights would be as precise."""
    return 1 / xp.square(shares).sum(-1)


def effective_fraction(log_weights: Array) -> Array:
    """Returns the effective sample size of a vector of log weights, divided by their number."""
    return effective_sample_size(softmax(log_weights)) / len(log_weights)


def flattened_shares(log_weights: Array) -> Array:
    """Returns the shares of the highest power of the weights that leaves enough of them effective.

    They are biased, but vary little, and so suit the fitting of a base or a schedule.
    """
    powers = _FLATTENING_POWERS.astype(log_weights.dtype)
    candidates = softmax(powers[:, None] * log_weights[None])
    is_flat = effective_sample_size(candidates) >= MIN_EFFECTIVE_FRACTION * len(log_weights)
    return xp.rows_at(candidates, xp.argmax(is_flat))
