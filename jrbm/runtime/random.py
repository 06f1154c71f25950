"""Random numbers that cost little beside the matrix products of a sweep, and nothing to compile.

Threefry, JAX's generator, would take about as long as the products. Here a key only gives each
chain a *seed*: two words of 32 bits, on a last axis of length 2. A random number is then a hash of
its step and unit, keyed by the seed, which XLA fuses into the loop that uses it. Chains never share
state, so a sharded batch needs no communication. NumPy and JAX give the same numbers.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, Scalar, is_key, key_words
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, match_rank

# Up to this length, a matrix product is the quickest cumulative sum.
_MOST_FOR_A_PRODUCT = 64
# The counters for the two words of a new seed.
_PAIR = np.arange(2, dtype=np.uint32)
# Any unrelated words would do. These are the leading bits of the golden ratio's fraction.
_ROUND_CONSTANTS = np.array([0x9E3779B9, 0x7F4A7C15, 0xF39CC060, 0x5CEDC834], np.uint32)


def seed_from(key: object) -> Array:
    """Returns the seed for one typed key of any kind, or for the older array of uint32."""
    if isinstance(key, jax.Array | np.ndarray):
        is_one_typed_key = is_key(key) and key.ndim == 0
        is_one_raw_key = not is_key(key) and key.dtype == np.uint32 and key.shape in ((2,), (4,))
        if is_one_typed_key or is_one_raw_key:
            return _absorb(key_words(key))
    raise ValueError(
        "The first argument must be one random key, such as jax.random.key(0). "
        "For several keys, use jax.vmap."
    )


@host_or_jit
def _absorb(words: Array) -> Array:
    """Mixes a key's words into a seed by Feistel rounds, as two keys may differ in one bit."""
    if words.size % 2:
        words = xp.pad(words.ravel(), (0, 1))
    left: Array = np.zeros(1, np.uint32)
    right: Array = np.zeros(1, np.uint32)
    for first, second in words.reshape(-1, 2, 1):
        left = left ^ first
        right = right ^ second
        for constant in _ROUND_CONSTANTS:
            mixed = left ^ _scramble(right + constant)
            left = right
            right = mixed
    return xp.concatenate([left, right])


def _scramble(word: Array) -> Array:
    """MurmurHash3's 32-bit finaliser: a bijection in which each bit moves every other."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


# A program calls it many times, and JAX then traces it once for each shape.
@host_or_jit
def _hash(seeds: Array, counters: Array) -> Array:
    """Returns a random word for each seed and counter, shaped `(..., counters)`."""
    return _scramble(_scramble(match_rank(counters, seeds) + seeds[..., :1]) ^ seeds[..., 1:])


def _counters(like: Array, count: int) -> Array:
    """Returns `arange(count)`. Inside a program it is computed, and not stored as a constant."""
    arange = np.arange if xp.is_host(like) else jnp.arange
    return arange(count, dtype=np.uint32)


def fold(seeds: Array, step: Scalar | int) -> Array:
    """Returns new seeds for one step, or for one use within a step, like `jax.random.fold_in`."""
    return _hash(seeds, 2 * xp.asarray(step).astype(np.uint32) + _PAIR)


def spawn(seed: Array, count: int) -> Array:
    """Returns `count` seeds from one. The first ones do not depend on the count."""
    return _hash(seed, _counters(seed, 2 * count)).reshape(count, 2)


def for_rows(seed: Array, numbers: Array) -> Array:
    """Returns a seed for each row, from its number alone. `numbers` is shaped `(..., 1)`."""
    return _hash(match_rank(seed, numbers), 2 * numbers + match_rank(_PAIR, numbers))


def integers(seeds: Array, limit: Scalar | int) -> Array:
    """Returns one integer from 0 to `limit - 1` for each seed."""
    words = _hash(seeds, _PAIR)
    modulus = xp.asarray(limit).astype(np.uint32)
    # The topmost words would favour small numbers, so those are drawn again.
    is_fair = words[..., 0] < np.uint32(2**32 - 1) // modulus * modulus
    return (xp.where(is_fair, words[..., 0], words[..., 1]) % modulus).astype(np.int32)


def uniform(seeds: Array, width: int, dtype: DTypeLike) -> Array:
    """Returns `width` numbers in (0, 1] for each seed, on a grid of 2**-31."""
    return _as_uniform(_hash(seeds, _counters(seeds, width)), dtype)


def uniform_table(numbers: Array, words: Array, dtype: DTypeLike) -> Array:
    """As `uniform`, with a row for each of some distinct `numbers`, and a column for each word.

    The `words` must be random, as those of seeds are. An entry takes half the work of `uniform`.
    """
    row_words = _scramble(numbers.astype(np.uint32))
    return _as_uniform(_scramble(row_words[:, None] + words[None]), dtype)


def _as_uniform(words: Array, dtype: DTypeLike) -> Array:
    return ((words >> 1).astype(np.int32).astype(np.dtype(dtype)) + 0.5) * 2.0**-31


def bits(seeds: Array, width: int) -> Array:
    """Returns `width` fair bits for each seed, as uint8."""
    words = _hash(seeds, _counters(seeds, math.ceil(width / 32)))
    return xp.unpackbits(words.view(np.uint8), axis=-1, count=width)


def normal(seeds: Array, width: int, dtype: DTypeLike) -> Array:
    """Returns `width` standard normals for each seed.

    It uses the method of Box and Muller, since the normal quantile of a uniform 1 is infinite.
    """
    radius = xp.sqrt(-2 * xp.log(uniform(fold(seeds, 0), width, dtype)))
    angle = math.tau * uniform(fold(seeds, 1), width, dtype)
    return radius * xp.cos(angle)


def choose(seeds: Array, logits: Array) -> Array:
    """Draws an index along the last axis of `logits`, in proportion to `exp(logits)`.

    `logits` has the leading axes of `seeds`, and may have more of its own.
    """
    *shape, count = logits.shape
    draws_per_seed = math.prod(shape[seeds.ndim - 1 :])
    coins = uniform(seeds, draws_per_seed, logits.dtype).reshape(*shape, 1)
    weights = xp.exp(logits - logits.max(-1, keepdims=True))
    if count > _MOST_FOR_A_PRODUCT:
        cumulative = xp.cumsum(weights, -1)
    else:
        cumulative = dot(weights, np.triu(np.ones((count, count), logits.dtype)))
    # Rounding must never choose a weight of 0.
    cumulative = xp.where(weights > 0, cumulative, 0)
    is_past = cumulative >= coins * cumulative.max(-1, keepdims=True)
    # The first True. On a CPU, argmax would take ten times as long.
    indices = match_rank(np.arange(count, dtype=logits.dtype), logits)
    return xp.where(is_past, indices, count - 1).min(-1).astype(np.int32)


@host_or_jit
def sum_tree(weights: Array) -> Array:
    """Returns a vector's partial sums in heap order: entry `i` adds entries `2i` and `2i + 1`.

    Unlike a cumulative sum, the tree keeps the relative precision of every weight.
    """
    num_leaves = 1 << (len(weights) - 1).bit_length()
    levels = [xp.pad(weights, (0, num_leaves - len(weights)))]
    while len(levels[-1]) > 1:
        levels.append(levels[-1][::2] + levels[-1][1::2])
    # Entry 0 is not used.
    return xp.concatenate([levels[-1], *reversed(levels)])


def descend(tree: Array, seeds: Array) -> Array:
    """Draws an index for each seed in a vector, in proportion to the weights of a `sum_tree`."""
    num_leaves = len(tree) // 2
    depth = num_leaves.bit_length() - 1

    def step_down(level: Array, node: Array) -> Array:
        left = xp.rows_at(tree, 2 * node)
        right = xp.rows_at(tree, 2 * node + 1)
        # Levels are counted from the leaves, so that padding the weights changes no draw.
        coin = uniform(fold(seeds, depth - 1 - level), 1, tree.dtype)[:, 0]
        goes_right = _takes_second(coin, left, right)
        return 2 * node + goes_right.astype(node.dtype)

    root = xp.ones_like(seeds[:, 0], np.int32)
    return xp.loop(0, depth, step_down, root) - num_leaves


def _takes_second(coin: Array, first: Array, second: Array) -> Array:
    """Whether a uniform `coin` chooses the second of two weights. It never chooses one of 0."""
    # The small coins are the finest, so a much lighter side takes those. Weights that are about
    # equal keep a fixed order, or their rounding would decide which coins go where.
    second_is_light = second < first / 3
    light = xp.where(second_is_light, second, first)
    takes_light = (coin * (first + second) <= light) & (light > 0)
    return takes_light == second_is_light


@host_or_jit
def fingerprint(tree: object) -> Array:
    """Returns a 32-bit hash of the sizes and the bits of some arrays."""
    hashed: Array = np.zeros(1, np.uint32)
    for leaf in jax.tree.leaves(xp.stop_gradient(tree)):
        array = xp.asarray(leaf)
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        if array.itemsize < 4:
            array = array.astype(np.uint32)
        if array.itemsize > 4 and array.dtype.kind == "f":
            # A TPU cannot view a float64 as integers, so it is cut in two floats first.
            leading = array.astype(np.float32)
            rest = xp.where(xp.isfinite(leading), array - leading.astype(array.dtype), 0)
            array = xp.stack([leading, rest.astype(np.float32)])
        words = array.ravel().view(np.uint32)
        positions = _scramble(_counters(words, len(words)) + 1)
        hashed = _scramble(hashed + _scramble(words ^ positions).sum(dtype=np.uint32))
    return hashed[0]
