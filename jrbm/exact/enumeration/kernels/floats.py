"""Arithmetic for hot loops: one log for many factors, by adding their exponents as integers."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.runtime import xp


def _series(
    function: Callable[..., np.ndarray], degree: int, low: float, high: float
) -> np.ndarray:
    fitted = np.polynomial.Chebyshev.interpolate(function, degree, [low, high])
    return fitted.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32)


# XLA's own log and exp spend half their time on cases that cannot occur in a kernel. These degrees
# are exact to the rounding of float32.
_LOG_SERIES = _series(lambda x: np.log1p(x) / x, 8, 0.5**0.5 - 1, 2**0.5 - 1)
_LOG1P_SERIES = _series(lambda x: np.log1p(x) / x, 9, 0, 1)
_EXP2_SERIES = _series(np.exp2, 5, -0.5, 0.5)


def _polynomial(coefficients: np.ndarray, x: jax.Array) -> jax.Array:
    """By Estrin's scheme: a hot loop is too long for the processor to hide a chain of steps."""
    terms = list(coefficients)
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [lax.add(lax.mul(x, odd), even) for even, odd in pairs] + terms[
            len(terms) // 2 * 2 :
        ]
        x = lax.mul(x, x)
    return terms[0]


def log1p(x: jax.Array) -> jax.Array:
    """For x from 0 to 1."""
    return x * _polynomial(_LOG1P_SERIES, x) if x.dtype == np.float32 else jnp.log1p(x)


def rise_and_tail(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """max(x, 0) and exp(-|x|), for x that is not NaN. Integers compare in one instruction."""
    if x.dtype != np.float32:
        return lax.max(x, x.dtype.type(0)), lax.exp(-lax.abs(x))
    word, integer = x.view(np.int32), np.int32
    size = lax.min(lax.bitwise_and(word, integer(2**31 - 1)), np.float32(86).view(integer))
    power = lax.mul(size.view(np.float32), np.float32(-1 / math.log(2)))
    # Adding a large number rounds. Clearing the sign stops XLA from cancelling it again.
    large = np.float32(3 * 2**22)
    rounded = lax.bitwise_and(lax.add(power, large).view(integer), integer(2**31 - 1))
    fraction = lax.sub(power, lax.sub(rounded.view(np.float32), large))
    tail = lax.add(
        _polynomial(_EXP2_SERIES, fraction).view(integer), lax.shift_left(rounded, integer(23))
    )
    return lax.max(word, integer(0)).view(np.float32), tail.view(np.float32)


def reduce(combine: Callable[..., jax.Array], terms: Sequence[jax.Array]) -> jax.Array:
    """Combines terms as a tree, whose branches a processor can overlap."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(reduce(combine, terms[:half]), reduce(combine, terms[half:]))


def slices(array: jax.Array) -> Sequence[jax.Array]:
    """The entries along axis 3, which a hot loop unrolls. Each keeps that axis, with length 1."""
    return lax.split(array, [1] * array.shape[3], axis=3)


def sum_of_fusion(terms: jax.Array) -> jax.Array:
    """Sums a hot loop's result over axis 1, and drops the unrolled axis.

    The select changes no value that matters. Without it XLA's CPU backend pulls the end of the hot
    loop into the reduction, and computes the rest once for each operand: five times slower.
    """
    return jnp.where(terms > jnp.finfo(terms.dtype).min, terms, jnp.nan)[:, :, :, 0].sum(1)


def _log(values: jax.Array, exponent: jax.Array) -> jax.Array:
    """log(values · 2**exponent)"""
    if values.dtype != np.float32:
        return jnp.log(values) + exponent.astype(values.dtype) * math.log(2)
    start = np.float32(0.5**0.5).view(np.int32)
    word = lax.sub(values.view(np.int32), start)
    x = lax.add(lax.bitwise_and(word, np.int32(2**23 - 1)), start).view(np.float32) - np.float32(1)
    exponent += lax.shift_right_arithmetic(word, np.int32(23))
    return x * _polynomial(_LOG_SERIES, x) + exponent.astype(np.float32) * math.log(2)


def log_of_product(factors: Sequence[jax.Array], shift: int = 0) -> jax.Array:
    """log(2**shift · Π factors), for positive normal floats whose product may be out of range."""
    dtype = factors[0].dtype
    info, integer = jnp.finfo(dtype), np.dtype(f"int{8 * dtype.itemsize}").type
    bias, words = info.maxexp - 1, [factor.view(integer) for factor in factors]
    exponents = [lax.shift_right_logical(word, integer(info.nmant)) for word in words]
    fraction, one = integer((1 << info.nmant) - 1), integer(bias << info.nmant)
    mantissas = [lax.bitwise_or(lax.bitwise_and(word, fraction), one).view(dtype) for word in words]
    return _log(
        reduce(lax.mul, mantissas), reduce(lax.add, exponents) + (shift - len(words) * bias)
    )


@xp.custom_jvp
def quotient(above: jax.Array, below: jax.Array) -> jax.Array:
    return above / below


@quotient.defjvp
def _quotient_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    # The stock rule squares the denominator, which may be near the end of its range.
    value = quotient(*primals)
    return value, (tangents[0] - value * tangents[1]) / primals[1]
