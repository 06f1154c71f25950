"""Logs, exponentials and quotients for hot loops, which work near the ends of a float's range.

On a CPU, XLA's own log and exp spend half their time on cases that cannot occur in a kernel. Those
here read a float's *word*, which is its bits as an integer, and use a short polynomial. A TPU
cannot read the word of a float64, so they are not for the kernels of accelerators.

Hot loops call `lax` and not Python's operators, which take several times as long to trace.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.reductions import tree_reduce

_MANTISSA_BITS = 23
_ALL_BUT_THE_SIGN = np.int32(2**31 - 1)
# exp(-86) is near the least normal float32.
_LARGEST_EXPONENT = np.float32(86)
# A float32 of this size has no fraction, so adding it rounds to a whole number. That number can
# then be read from the low bits of the word.
_ROUNDER = np.float32(3 * 2**22)


def _fit_polynomial(
    function: Callable[[np.ndarray], np.ndarray], degree: int, start: float, stop: float
) -> np.ndarray:
    """Returns the coefficients, lowest first, of a polynomial close to `function` on a range."""
    chebyshev = np.polynomial.Chebyshev.interpolate(function, degree, [start, stop])
    return chebyshev.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32)


# These degrees are exact to the rounding of float32.
_LOG1P_OVER_X_NEAR_0 = _fit_polynomial(lambda x: np.log1p(x) / x, 8, 0.5**0.5 - 1, 2**0.5 - 1)
_LOG1P_OVER_X_UP_TO_1 = _fit_polynomial(lambda x: np.log1p(x) / x, 9, 0, 1)
_EXP2_NEAR_0 = _fit_polynomial(np.exp2, 5, -0.5, 0.5)


def _polynomial(coefficients: np.ndarray, x: Array) -> Array:
    """Evaluates by Estrin's scheme, as a hot loop is too long to hide a chain of steps in."""
    terms = list(coefficients)
    while len(terms) > 1:
        unpaired = terms[-1:] if len(terms) % 2 else []
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [lax.add(lax.mul(x, odd), even) for even, odd in pairs] + unpaired
        x = lax.mul(x, x)
    return terms[0]


def log1p(x: Array) -> Array:
    """Returns `log(1 + x)`, for `x` from 0 to 1."""
    if x.dtype != np.float32:
        return xp.log1p(x)
    return x * _polynomial(_LOG1P_OVER_X_UP_TO_1, x)


def ramp_and_tail(x: Array) -> tuple[Array, Array]:
    """Returns `max(x, 0)` and `exp(-|x|)`, for `x` that is not NaN.

    They make up `softplus(x) = ramp + log(1 + tail)`.
    """
    if x.dtype != np.float32:
        return lax.max(x, x.dtype.type(0)), xp.exp(-lax.abs(x))
    # Words are in the order of their floats, and compare in one instruction.
    word = x.view(np.int32)
    magnitude = lax.min(lax.bitwise_and(word, _ALL_BUT_THE_SIGN), _LARGEST_EXPONENT.view(np.int32))
    power_of_2 = lax.mul(magnitude.view(np.float32), np.float32(-1 / math.log(2)))
    # The sign is clear already. Clearing it stops XLA from cancelling the rounder again.
    whole = lax.bitwise_and(lax.add(power_of_2, _ROUNDER).view(np.int32), _ALL_BUT_THE_SIGN)
    fraction = lax.sub(power_of_2, lax.sub(whole.view(np.float32), _ROUNDER))
    mantissa = _polynomial(_EXP2_NEAR_0, fraction).view(np.int32)
    tail = lax.add(mantissa, lax.shift_left(whole, np.int32(_MANTISSA_BITS)))
    ramp = lax.max(word, np.int32(0))
    return ramp.view(np.float32), tail.view(np.float32)


def _word_type(dtype: np.dtype) -> type[np.signedinteger]:
    return np.int32 if dtype == np.float32 else np.int64


def log_of_product(factors: Sequence[Array], extra_exponent: int = 0) -> Array:
    """Returns `log(2**extra_exponent · Π factors)`, for positive, normal floats.

    The product may be out of range: mantissas are multiplied, and exponents added as integers.
    """
    dtype = factors[0].dtype
    info = jnp.finfo(dtype)
    word_type = _word_type(dtype)
    exponent_bias = info.maxexp - 1
    mantissa_mask = word_type((1 << info.nmant) - 1)
    word_of_one = word_type(exponent_bias << info.nmant)

    words = [factor.view(word_type) for factor in factors]
    exponents = [lax.shift_right_logical(word, word_type(info.nmant)) for word in words]
    mantissas = [
        lax.bitwise_or(lax.bitwise_and(word, mantissa_mask), word_of_one).view(dtype)
        for word in words
    ]
    mantissa = tree_reduce(lax.mul, mantissas)
    exponent = tree_reduce(lax.add, exponents) + (extra_exponent - len(words) * exponent_bias)
    return _log_of_scaled(mantissa, exponent)


def log_of_large_product(factors: Sequence[Array]) -> Array:
    """Returns `log(Π factors)` for finite factors of at least 1, sooner than `log_of_product`.

    The product of two such factors is in range, once one is moved to the bottom of the range.
    """
    dtype = factors[0].dtype
    info = jnp.finfo(dtype)
    word_type = _word_type(dtype)
    shift = -info.minexp
    products: list[Array] = []
    for first, second in zip(factors[::2], factors[1::2], strict=False):
        lowered = lax.sub(first.view(word_type), word_type(shift << info.nmant)).view(dtype)
        products.append(lax.mul(lowered, second))
    unpaired = factors[2 * len(products) :]
    return log_of_product([*products, *unpaired], extra_exponent=shift * len(products))


def _log_of_scaled(values: Array, exponent: Array) -> Array:
    """Returns `log(values · 2**exponent)`."""
    if values.dtype != np.float32:
        return xp.log(values) + exponent.astype(values.dtype) * math.log(2)
    # Each value is written as a power of 2, times a mantissa from √½ to √2.
    least_mantissa = np.float32(0.5**0.5).view(np.int32)
    word = lax.sub(values.view(np.int32), least_mantissa)
    mantissa = lax.add(lax.bitwise_and(word, np.int32(2**_MANTISSA_BITS - 1)), least_mantissa)
    excess = mantissa.view(np.float32) - np.float32(1)
    exponent = exponent + lax.shift_right_arithmetic(word, np.int32(_MANTISSA_BITS))
    log_mantissa = excess * _polynomial(_LOG1P_OVER_X_NEAR_0, excess)
    return log_mantissa + exponent.astype(np.float32) * math.log(2)


@xp.custom_jvp
def quotient(numerator: Array, denominator: Array) -> Array:
    """Divides. JAX's own derivative would square the denominator, which may leave the range."""
    return numerator / denominator


@quotient.defjvp
def _quotient_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[Array, Array]:
    numerator, denominator = primals
    numerator_change, denominator_change = tangents
    value = quotient(numerator, denominator)
    return value, (numerator_change - value * denominator_change) / denominator
