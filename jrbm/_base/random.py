"""Uniform numbers that cost little beside the matrix products of a sweep.

Threefry, JAX's generator, would take about as long as the products. Here it only seeds each chain
with 64 bits. A number is then a keyed hash of its step and unit, which XLA fuses into the loop that
uses it. Chains never share state, so a sharded batch needs no communication.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jrbm._base.maths import dot

# Up to this length, a matrix product is the quickest cumulative sum.
_MOST_FOR_A_PRODUCT = 64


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


def spawn(seed: jax.Array, count: int) -> jax.Array:
    """`count` seeds from one."""
    return _hash(seed, jnp.arange(2 * count, dtype=jnp.uint32)).reshape(count, 2)


def for_rows(seed: jax.Array, numbers: jax.Array) -> jax.Array:
    """A seed for each row, which depends on its number alone. `numbers` has a last axis of 1."""
    words = lax.broadcast_to_rank(jnp.arange(2, dtype=jnp.uint32), numbers.ndim)
    return _hash(lax.broadcast_to_rank(seed, numbers.ndim), 2 * numbers + words)


def integers(seeds: jax.Array, limit: int) -> jax.Array:
    """One number from 0 to `limit - 1` for each seed."""
    words = _hash(seeds, jnp.arange(2, dtype=jnp.uint32))
    # The topmost words would favour small numbers, so those are drawn again.
    fair = words[..., 0] <= np.uint32(2**32 // limit * limit - 1)
    return (jnp.where(fair, words[..., 0], words[..., 1]) % limit).astype(jnp.int32)


def uniform(seeds: jax.Array, width: int, dtype: DTypeLike) -> jax.Array:
    """`width` numbers in (0, 1] for each seed, on a grid of 2**-31."""
    words = _hash(seeds, jnp.arange(width, dtype=jnp.uint32))
    return ((words >> 1).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-31


def normal(seeds: jax.Array, width: int, dtype: DTypeLike) -> jax.Array:
    """`width` standard normals for each seed, by Box and Muller: a quantile of 1 is infinite."""
    radius, turn = (uniform(fold(seeds, part), width, dtype) for part in (0, 1))
    return jnp.sqrt(-2 * jnp.log(radius)) * jnp.cos(math.tau * turn)


def choose(seeds: jax.Array, logits: jax.Array) -> jax.Array:
    """An index along the last axis, drawn in proportion to `exp(logits)`.

    `logits` has the leading axes of `seeds`, and may have more of its own.
    """
    *shape, count = logits.shape
    coins = uniform(seeds, math.prod(shape[seeds.ndim - 1 :]), logits.dtype).reshape(*shape, 1)
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    if count > _MOST_FOR_A_PRODUCT:
        ends = jnp.cumsum(weights, -1)
    else:
        ends = dot(weights, jnp.triu(jnp.ones((count, count), logits.dtype)))
    # Rounding must never choose a weight of 0. On a CPU, argmax would take ten times as long.
    ends = jnp.where(weights > 0, ends, 0)
    places = lax.broadcast_to_rank(jnp.arange(count, dtype=logits.dtype), logits.ndim)
    is_past = ends >= coins * ends.max(-1, keepdims=True)
    return jnp.where(is_past, places, count - 1).min(-1).astype(np.int32)


@jax.jit
def sum_tree(weights: jax.Array) -> jax.Array:
    """Partial sums in heap order: entry `i` is the sum of entries `2i` and `2i + 1`.

    Unlike a cumulative sum, it keeps every weight's relative precision.
    """
    levels = [jnp.pad(weights, (0, (1 << (len(weights) - 1).bit_length()) - len(weights)))]
    while len(levels[-1]) > 1:
        levels.append(levels[-1][::2] + levels[-1][1::2])
    return jnp.concatenate([levels[-1], *reversed(levels)])


def descend(tree: jax.Array, seeds: jax.Array) -> jax.Array:
    """For each seed in a vector, an index drawn in proportion to the weights of a `sum_tree`."""
    leaves = len(tree) // 2

    def down(level: jax.Array, node: jax.Array) -> jax.Array:
        left, right = tree[2 * node], tree[2 * node + 1]
        coin = uniform(fold(seeds, level), 1, tree.dtype)[:, 0]
        # The lighter side takes the small numbers, where the uniforms are finest.
        lighter = (coin * (left + right) <= jnp.minimum(left, right)) & (left > 0) & (right > 0)
        return 2 * node + (lighter == (right < left)).astype(node.dtype)

    root = jnp.ones_like(seeds[:, 0], jnp.int32)
    return lax.fori_loop(0, leaves.bit_length() - 1, down, root) - leaves


@jax.jit
def fingerprint(tree: object) -> jax.Array:
    """A 32-bit hash of the shapes and bits of some arrays."""
    word = jnp.uint32(0)
    for leaf in jax.tree.leaves(lax.stop_gradient(tree)):
        words = (leaf.astype(np.uint32) if leaf.itemsize < 4 else leaf).ravel().view(np.uint32)
        places = _scramble(jnp.arange(1, len(words) + 1, dtype=jnp.uint32))
        word = _scramble(word + _scramble(words ^ places).sum(dtype=jnp.uint32))
    return word
