"""A unit normal around `u` that is cut off below 0, from which rectified units are made.

With Φ the normal distribution function, and λ = Φ' / Φ at `u`:

    log_normaliser(u) = u²/2 + log Φ(u)        mean(u) = u + λ        variance(u) = 1 - λ·(u + λ)

Each is the derivative of the one before. All three cancel for very negative `u`, so there they are
taken from Laplace's continued fraction, `Φ(-t) / Φ'(t) = 1/(t + 1/(t + 2/(t + 3/(t + ...))))`.
"""

import importlib
import math
from typing import NamedTuple

import numpy as np

from jrbm.layers.gaussian import LOG_ROOT_TAU
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit


class _Limits(NamedTuple):
    """Where the tail's formulas take over, for one width of float.

    Attributes:
        fraction_from: The `-u` above which the continued fraction is used.
        depth: The number of its terms that reach the rounding error there.
        inversion_until: The `-u` above which a draw's inverse distribution function underflows.
    """

    fraction_from: float
    depth: int
    inversion_until: float


# By the bytes of a float.
_LIMITS = {4: _Limits(2.0, 14, 8.0), 8: _Limits(4.0, 32, 30.0)}
# Its square is finite in float32.
_LARGEST_TO_SQUARE = 1e15


class _Cumulants(NamedTuple):
    log_normaliser: Array
    mean: Array
    variance: Array


def _special(name: str, x: Array) -> Array:
    """Applies SciPy's or JAX's special function. Either takes longer to import than all of jrbm."""
    library = importlib.import_module("scipy.special" if xp.is_host(x) else "jax.scipy.special")
    return getattr(library, name)(x)


def _normal_cdf(u: Array) -> Array:
    return _special("erfc", -u * math.sqrt(0.5)) / 2


def _fraction_tails(t: Array, depth: int) -> tuple[Array, Array]:
    """Returns `f(1)` and `f(2)`, where `f(k) = k / (t + f(k + 1))`."""
    # Far down, f(k) is close to f(k + 1), and so about solves a quadratic.
    root = xp.sqrt(xp.square(xp.minimum(t, _LARGEST_TO_SQUARE)) + 4 * depth + 2)
    tail = (2 * depth + 1) / (t + root)
    for k in range(depth - 1, 1, -1):
        tail = k / (t + tail)
    return 1 / (t + tail), tail


# It is long, and JAX then traces it once for all its uses.
@host_or_jit
def _cumulants(u: Array) -> _Cumulants:
    limits = _LIMITS[u.dtype.itemsize]
    is_tail = u < -limits.fraction_from
    # Both forms are computed, each from an argument that is clipped to its own range.
    t = xp.maximum(-u, limits.fraction_from)
    first, second = _fraction_tails(t, limits.depth)
    u = xp.maximum(u, -limits.fraction_from)
    mass = _normal_cdf(u)
    hazard = xp.exp(-xp.square(u) / 2 - LOG_ROOT_TAU) / mass
    # They share one log.
    log_mass = xp.log(xp.where(is_tail, 1 / (t + first), mass))
    return _Cumulants(
        log_normaliser=log_mass + xp.where(is_tail, -LOG_ROOT_TAU, xp.square(u) / 2),
        mean=xp.where(is_tail, first, u + hazard),
        variance=xp.where(is_tail, first * (second - first), 1 - hazard * (u + hazard)),
    )


@xp.custom_jvp
def log_normaliser(u: Array) -> Array:
    """Returns `u²/2 + log Φ(u)`: the log of `∫ N(h; 0, 1)·exp(u·h)` over `h ≥ 0`."""
    return _cumulants(u).log_normaliser


@xp.custom_jvp
def mean(u: Array) -> Array:
    """Returns the mean for each `u`."""
    return _cumulants(u).mean


def variance(u: Array) -> Array:
    """Returns the variance for each `u`."""
    return _cumulants(u).variance


# JAX's own derivatives would cancel, as the textbook forms do.
log_normaliser.defjvps(lambda tangent, _, u: tangent * mean(u))
mean.defjvps(lambda tangent, _, u: tangent * variance(u))


def draw(seeds: Array, u: Array) -> Array:
    """Returns a positive random number for each `u`, shaped `(..., units)`, from seeds `(..., 2)`.

    It solves `P(h > the draw) = coin` for a uniform coin.
    """
    limit = _LIMITS[u.dtype.itemsize].inversion_until
    floats = np.finfo(u.dtype)
    coins = random.uniform(seeds, u.shape[-1], u.dtype)

    clipped = xp.maximum(u, -limit)
    mass_above = xp.minimum(coins * _normal_cdf(clipped), 1 - floats.epsneg)
    by_inversion = clipped - _special("ndtri", mass_above)

    # Far out, the hazard is about linear in h, so its integral is a quadratic to solve.
    t = xp.maximum(-u, limit)
    hazard = t + 1 / (t + 2 / t)
    hazard_slope = 1 - 1 / (t * t + 6)
    integral = -xp.log(coins)
    curvature = 2 * integral * hazard_slope / hazard / hazard
    in_tail = 2 * integral / hazard / (1 + xp.sqrt(1 + curvature))

    return xp.maximum(xp.where(u < -limit, in_tail, by_inversion), floats.tiny)
