"""Uniform numbers that cost little beside the matrix products of a sweep, and nothing to compile.

Threefry, JAX's generator, would take about as long as the products. Here a key only gives each
chain a seed of 64 bits. A number is then a keyed hash of its step and unit, which XLA fuses into
the loop that uses it. Chains never share state, so a sharded batch needs no communication.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, key_words
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, match_rank

# Up to this length, a matrix product is the quickest cumulative sum.
_MOST_FOR_A_PRODUCT = 64
_PAIR = np.arange(2, dtype=np.uint32)


def seed_from(key: Any) -> Array:
    """The seed for one typed key, or for the older array of uint32."""
    if isinstance(key, jax.Array | np.ndarray):
        words = key_words(key)
        if words.dtype == np.uint32 and words.shape in ((2,), (4,)):
            return _absorb(words)
    raise ValueError(
        "The first argument must be one random key, such as jax.random.key(0). "
        "For several keys, use jax.vmap."
    )


@host_or_jit
def _absorb(words: Array) -> Array:
    """Feistel's rounds, since keys such as 0 and 1 differ in one bit."""
    left = right = np.zeros(1, np.uint32)
    for first, second in words.reshape(-1, 2, 1):
        left, right = left ^ first, right ^ second
        for constant in np.array([0x9E3779B9, 0x7F4A7C15, 0xF39CC060, 0x5CEDC834], np.uint32):
            left, right = right, left ^ _scramble(right + constant)
    return xp.concatenate([left, right])


def _scramble(word: Array) -> Array:
    """MurmurHash3's 32-bit finaliser: a bijection in which each bit moves every other."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _hash(seeds: Array, counters: Array) -> Array:
    return _scramble(_scramble(match_rank(counters, seeds) + seeds[..., :1]) ^ seeds[..., 1:])


def fold(seeds: Array, step: Array | int) -> Array:
    """The seeds for one step, or for one use within a step."""
    return _hash(seeds, 2 * xp.asarray(step).astype(np.uint32) + _PAIR)


def spawn(seed: Array, count: int) -> Array:
    """`count` seeds from one. The first ones do not depend on the count."""
    return _hash(seed, _counters(seed, 2 * count)).reshape(count, 2)


def _counters(seeds: Array, count: int) -> Array:
    return (np if xp.is_host(seeds) else jnp).arange(count, dtype=np.uint32)


def for_rows(seed: Array, numbers: Array) -> Array:
    """A seed for each row, which depends on its number alone. `numbers` has a last axis of 1."""
    return _hash(match_rank(seed, numbers), 2 * numbers + match_rank(_PAIR, numbers))


def integers(seeds: Array, limit: Any) -> Array:
    """One number from 0 to `limit - 1` for each seed."""
    words, limit = _hash(seeds, _PAIR), xp.asarray(limit).astype(np.uint32)
    # The topmost words would favour small numbers, so those are drawn again.
    fair = words[..., 0] < np.uint32(2**32 - 1) // limit * limit
    return (xp.where(fair, words[..., 0], words[..., 1]) % limit).astype(np.int32)


def uniform(seeds: Array, width: int, dtype: DTypeLike) -> Array:
    """`width` numbers in (0, 1] for each seed, on a grid of 2**-31."""
    words = _hash(seeds, _counters(seeds, width))
    return ((words >> 1).astype(np.int32).astype(dtype) + 0.5) * 2.0**-31


def normal(seeds: Array, width: int, dtype: DTypeLike) -> Array:
    """`width` standard normals for each seed, by Box and Muller: a quantile of 1 is infinite."""
    radius, turn = (uniform(fold(seeds, part), width, dtype) for part in (0, 1))
    return xp.sqrt(-2 * xp.log(radius)) * xp.cos(math.tau * turn)


def choose(seeds: Array, logits: Array) -> Array:
    """An index along the last axis, drawn in proportion to `exp(logits)`.

    `logits` has the leading axes of `seeds`, and may have more of its own.
    """
    *shape, count = logits.shape
    coins = uniform(seeds, math.prod(shape[seeds.ndim - 1 :]), logits.dtype).reshape(*shape, 1)
    weights = xp.exp(logits - logits.max(-1, keepdims=True))
    if count > _MOST_FOR_A_PRODUCT:
        ends = xp.cumsum(weights, -1)
    else:
        ends = dot(weights, np.triu(np.ones((count, count), logits.dtype)))
    # Rounding must never choose a weight of 0. On a CPU, argmax would take ten times as long.
    ends = xp.where(weights > 0, ends, 0)
    places = match_rank(np.arange(count, dtype=logits.dtype), logits)
    is_past = ends >= coins * ends.max(-1, keepdims=True)
    return xp.where(is_past, places, count - 1).min(-1).astype(np.int32)


@host_or_jit
def sum_tree(weights: Array) -> Array:
    """Partial sums in heap order: entry `i` is the sum of entries `2i` and `2i + 1`.

    Unlike a cumulative sum, it keeps every weight's relative precision.
    """
    levels = [xp.pad(weights, (0, (1 << (len(weights) - 1).bit_length()) - len(weights)))]
    while len(levels[-1]) > 1:
        levels.append(levels[-1][::2] + levels[-1][1::2])
    return xp.concatenate([levels[-1], *reversed(levels)])


def descend(tree: Array, seeds: Array) -> Array:
    """For each seed in a vector, an index drawn in proportion to the weights of a `sum_tree`."""
    leaves = len(tree) // 2

    def down(level: Array, node: Array) -> Array:
        left, right = xp.rows_at(tree, 2 * node), xp.rows_at(tree, 2 * node + 1)
        coin = uniform(fold(seeds, level), 1, tree.dtype)[:, 0]
        # The lighter side takes the small numbers, where the uniforms are finest.
        lighter = (coin * (left + right) <= xp.minimum(left, right)) & (left > 0) & (right > 0)
        return 2 * node + (lighter == (right < left)).astype(node.dtype)

    root = xp.ones_like(seeds[:, 0], np.int32)
    return xp.loop(0, leaves.bit_length() - 1, down, root) - leaves


@host_or_jit
def fingerprint(tree: object) -> Array:
    """A 32-bit hash of the shapes and bits of some arrays."""
    word = np.zeros(1, np.uint32)
    for leaf in jax.tree.leaves(xp.stop_gradient(tree)):
        leaf = xp.asarray(leaf, jax.dtypes.canonicalize_dtype(xp.asarray(leaf).dtype))
        words = (leaf.astype(np.uint32) if leaf.itemsize < 4 else leaf).ravel().view(np.uint32)
        places = _scramble(_counters(words, len(words)) + 1)
        word = _scramble(word + _scramble(words ^ places).sum(dtype=np.uint32))
    return word[0]
