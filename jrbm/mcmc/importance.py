"""Statistics of importance weights, which are always held as their logs.

Each chain ends with a weight `w` whose expectation is Z. So `log mean(w)` estimates log Z, and the
normalised weights `w / Σw`, here called shares, turn the chains' last states into a sample.
"""

import math

import numpy as np

from jrbm.model.energies import log_weight
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import logsumexp, softmax

# Weights are flattened until this fraction of the chains counts, lest one chain teach everything.
LEAST_EFFECTIVE_FRACTION = 0.3
# The powers of the weights that flattening tries, from 1 down to 0.
_FLATTENING_POWERS = np.append(2 ** -np.arange(0, 16, 0.25), 0.0)


def logmeanexp(log_weights: Array) -> Array:
    """Returns the log of the mean of a vector of weights."""
    return logsumexp(log_weights) - math.log(len(log_weights))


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
    is_flat = effective_sample_size(candidates) >= LEAST_EFFECTIVE_FRACTION * len(log_weights)
    return xp.rows_at(candidates, xp.argmax(is_flat))


@host_or_jit
def with_gradient(log_weights: Array, params: RBM, v: Array) -> Array:
    """Returns the same log weights, each with the derivative of `-F` at its chain's last state.

    The gradient of their logmeanexp is then the importance-weighted moments. Differentiating the
    chains themselves would ignore how the parameters move the draws, and never converge.

    Args:
        log_weights: One for each chain.
        params: The model, through which the gradient flows.
        v: The features of the last states, shaped `(chains, V)`.
    """
    at_end = log_weight(params, xp.stop_gradient(v))
    zero_with_gradient = xp.where(xp.isneginf(at_end), 0, at_end - xp.stop_gradient(at_end))
    return xp.stop_gradient(log_weights) + zero_with_gradient
