"""One log for many factors, by adding their exponents as integers."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def reduce(combine: Callable[..., jax.Array], terms: list[jax.Array]) -> jax.Array:
    """Combines terms as a tree, whose branches a processor can overlap."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(reduce(combine, terms[:half]), reduce(combine, terms[half:]))


def log_of_product(factors: list[jax.Array], shift: int = 0) -> jax.Array:
    """log Π (factor · 2**shift), for positive normal floats whose product may be out of range."""
    dtype = factors[0].dtype
    info, integer = jnp.finfo(dtype), np.dtype(f"int{8 * dtype.itemsize}").type
    bias, words = info.maxexp - 1, [factor.view(integer) for factor in factors]
    exponents = [lax.shift_right_logical(word, integer(info.nmant)) for word in words]
    fraction, one = integer((1 << info.nmant) - 1), integer(bias << info.nmant)
    mantissas = [lax.bitwise_or(lax.bitwise_and(word, fraction), one).view(dtype) for word in words]
    exponent = (reduce(lax.add, exponents) + len(words) * (shift - bias)).astype(dtype)
    return jnp.log(reduce(lax.mul, mantissas)) + exponent * math.log(2)
