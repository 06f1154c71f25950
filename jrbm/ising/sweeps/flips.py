"""When a spin flips.

A flip lowers the log weight by `Δ = 2·β·s·f`, where `f` is the spin's local field. Metropolis's
rule accepts it with probability `min(1, exp(-Δ))`, and the heat bath with `1 / (exp(Δ) + 1)`.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.runtime import random
from jrbm.runtime.arrays import Array, Scalar

# With these, `1 + c₁·x + … + c₅·x⁵` is `2^x` within 1e-7 of it, for x from 0 to 1.
_POWER_COEFFICIENTS = (0.6931513633, 0.2401641478, 0.0558004678, 0.0090166586, 0.0018671966)
# No random number is small enough to beat odds of 2 to this power.
_MAX_EXPONENT = 40
_FLOAT32_BIAS = 127
_FLOAT32_FRACTION_BITS = 23


class FlipRule(NamedTuple):
    """The rule of one sweep.

    Attributes:
        words: A random word for each chain.
        bits_per_field: For each chain, `Δ / log 2` for a local field of 1.
        heat_bath: 1 for the heat bath, and 0 for Metropolis's rule.
    """

    words: Array
    bits_per_field: Array
    heat_bath: Array

    @classmethod
    def of(cls, seeds: Array, betas: Array, *, is_heat_bath: Scalar) -> "FlipRule":
        """Returns the rule for chains with those seeds, at those inverse temperatures."""
        heat_bath = jnp.asarray(is_heat_bath).astype(betas.dtype)
        return cls(seeds[:, 0], 2 / math.log(2) * betas, heat_bath)

    def apply(self, spins: Array, local_fields: Array, numbers: Array) -> jax.Array:
        """Returns rows of spins, shaped `(rows, chains)`, after each was offered a flip.

        `numbers` has one for each row, which no other row of the sweep may have.
        """
        dtype = local_fields.dtype
        odds_against = _power_of_two(self.bits_per_field[None] * local_fields * spins.astype(dtype))
        coins = random.uniform_table(numbers, self.words, dtype)
        return jnp.where(coins * (odds_against + self.heat_bath) < 1, -spins, spins)


def _power_of_two(exponents: Array) -> jax.Array:
    """`2^x` in the range that matters. XLA's own, with its care for all else, slows a sweep."""
    clipped = jnp.clip(exponents, -_MAX_EXPONENT, _MAX_EXPONENT)
    if clipped.dtype != np.float32:
        return jnp.exp2(clipped)
    whole = jnp.floor(clipped)
    fraction = clipped - whole
    series = jnp.zeros_like(fraction)
    for coefficient in reversed(_POWER_COEFFICIENTS):
        series = (series + coefficient) * fraction
    bits = (whole.astype(np.int32) + _FLOAT32_BIAS) << _FLOAT32_FRACTION_BITS
    return (1 + series) * lax.bitcast_convert_type(bits, np.float32)
