"""Uniform numbers that cost little beside the matrix products of a sweep.

Threefry, JAX's generator, would take about as long as the products. Here it only seeds each chain
with 64 bits. A number is then a keyed hash of its step and unit, which XLA fuses into the loop that
uses it. Chains never share state, so a sharded batch needs no communication.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


def make_seeds(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """One seed for each of `shape` chains, on a last axis of two words."""
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def _scramble(word: jax.Array) -> jax.Array:
    """MurmurHash3's 32-bit finaliser: a bijection in which each bit moves every other."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _hash(seeds: jax.Array, counters: jax.Array) -> jax.Array:
    counters = lax.broadcast_to_rank(counters, seeds.ndim)
    return _scramble(_scramble(counters + seeds[..., :1]) ^ seeds[..., 1:])


def fold(seeds: jax.Array, step: jax.Array | int) -> jax.Array:
    """The seeds for one step, or for one use within a step."""
    return _hash(seeds, 2 * jnp.asarray(step).astype(jnp.uint32) + jnp.arange(2, dtype=jnp.uint32))


def uniform(seeds: jax.Array, width: int, dtype: DTypeLike) -> jax.Array:
    """`width` numbers in (0, 1] for each seed, on a grid of 2**-31."""
    words = _hash(seeds, jnp.arange(width, dtype=jnp.uint32))
    return ((words >> 1).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-31
