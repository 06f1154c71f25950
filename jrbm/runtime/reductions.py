"""Sums that are written out over a few pieces, so that XLA compiles them as one fast loop.

A row is cut into pieces of one width. Those are combined entry by entry, and only the short row
that results is reduced. For softplus, the pieces then share one log.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import sigmoid, softplus

# More pieces in one loop would save little more, and take longer to compile.
_MOST_PIECES = 8
# The floats in one of a CPU's vectors.
_VECTOR_LENGTH = 8
# Its softplus is 0, even in float64. Unlike -inf, it passes `jax.debug_infs`.
_PADDING_LOGIT = -1000.0


@xp.custom_jvp
def sum_softplus(logits: Array) -> Array:
    """Returns `softplus(logits).sum(-1)`, with one log for several terms."""
    if xp.is_host(logits):
        return softplus(logits).sum(-1)
    pieces = _cut_into_pieces(logits, fill=_PADDING_LOGIT)
    # Without the barrier, XLA hands the sum to a library that stores every intermediate value.
    return lax.optimization_barrier(add_softplus(pieces)).sum(-1)


sum_softplus.defjvps(lambda tangent, _, logits: (tangent * sigmoid(logits)).sum(-1))


def all_in_row(flags: Array) -> Array:
    """Returns `flags.all(-1)`. XLA would store every flag first, and then read them one by one."""
    in_every_piece = tree_reduce(lax.bitwise_and, _cut_into_pieces(flags, fill=True))
    return jnp.all(in_every_piece, axis=-1)


def _cut_into_pieces(values: Array, fill: float) -> list[jax.Array]:
    """Cuts the last axis into a few pieces of one width, and pads the last piece with `fill`."""
    length = values.shape[-1]
    width = math.ceil(length / _MOST_PIECES)
    # Part of a vector is several times as slow. With a width of 1, vectors run across the rows.
    if width > 1:
        width += -width % _VECTOR_LENGTH
    pieces = jnp.split(values, list(range(width, length, width)), axis=-1)
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -length % width)]
    pieces[-1] = jnp.pad(pieces[-1], padding, constant_values=fill)
    return pieces


def add_softplus(terms: Sequence[Array]) -> Array:
    """Returns the sum of the softplus of a few arrays: `Σ max(x, 0) + log Π (1 + exp(-|x|))`."""
    ramps = [lax.max(x, x.dtype.type(0)) for x in terms]
    tails = [xp.exp(lax.neg(lax.abs(x))) for x in terms]
    return tree_reduce(lax.add, ramps) + xp.log1p(tree_reduce(multiply_excesses, tails))


def multiply_excesses(first: Array, second: Array) -> Array:
    """Returns `(1 + first)·(1 + second) - 1`, with no rounding near 1."""
    return first + second + first * second


def tree_reduce(combine: Callable[[Array, Array], Array], terms: Sequence[Array]) -> Array:
    """Combines terms as a balanced tree, whose branches a processor can overlap."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(tree_reduce(combine, terms[:half]), tree_reduce(combine, terms[half:]))
