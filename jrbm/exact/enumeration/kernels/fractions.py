"""The means of binary units over a tile, and their derivatives, with no exponential for each state.

A unit's mean is `exp(l) / (exp(l) + exp(-a))`, where `l ≥ 0` and `a` are the halves of its input.
The hot loops are laid out as binary.py describes.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jrbm.exact.enumeration.kernels.floats import reduce, slices, sum_of_fusion

# Longer loops than these no longer fit in one fusion.
_FRACTIONS_PER_SUM, _CHANGES_PER_SUM, _UNITS_PER_SUM = 64, 16, 56


def _odds_against(inputs: jax.Array) -> jax.Array:
    """exp(-a), clipped where the mean has rounded to 0."""
    return jnp.exp(jnp.minimum(-inputs, math.log(jnp.finfo(inputs.dtype).max) - 3))


def _sum_over_rows(
    add_up: Callable[..., jax.Array],
    pairs: Sequence[jax.Array],
    owns: Sequence[jax.Array],
    others: Sequence[jax.Array],
    count: int,
    lanes: int,
) -> jax.Array:
    """Sums over k a function of `pairs[j, k]`, `owns[j, unit]` and `others[k, unit]`.

    `add_up` sums `count` terms. It gets a list for each of `pairs` and of `others`, and the `owns`.
    """
    (rows, terms), lanes = pairs[0].shape, math.gcd(lanes, owns[0].shape[1])
    count = min(count, terms)
    # The axes are: block of units, block of k, j, k within its block, unit within its block.
    total = add_up(
        *(slices(x.reshape(1, rows, -1, count, 1).transpose(0, 2, 1, 3, 4)) for x in pairs),
        *(
            slices(x.reshape(terms // count, 1, count, -1, lanes).transpose(3, 0, 1, 2, 4))
            for x in others
        ),
        *(x.reshape(rows, 1, -1, 1, lanes).transpose(2, 1, 0, 3, 4) for x in owns),
    )
    return sum_of_fusion(total).transpose(1, 0, 2).reshape(rows, -1)


def _add_fractions(above: list[jax.Array], others: list[jax.Array], own: jax.Array) -> jax.Array:
    """Σ above / (own + other), in pairs, which halves the divisions but squares each divisor."""
    below = [lax.add(each, own) for each in others]
    pairs = [
        lax.div(lax.add(lax.mul(a, d), lax.mul(c, b)), lax.mul(b, d))
        for a, b, c, d in zip(above[::2], below[::2], above[1::2], below[1::2], strict=True)
    ]
    return reduce(lax.add, pairs)


def weighted_means(
    growth: jax.Array, inputs: jax.Array, weights: jax.Array, lanes: int
) -> tuple[jax.Array, jax.Array]:
    """Sums of weight × mean, for each row of `growth = exp(l)` and for each row of `inputs = a`.

    The second uses `exp(a) / (exp(a) + exp(-l))`. Each form is scaled to the middle of the range.
    """
    info = jnp.finfo(inputs.dtype)
    down, up = 2.0 ** (2 - info.maxexp // 2), 2.0 ** (info.maxexp // 4 - 2)
    odds = jnp.exp(jnp.minimum(inputs, 3 - math.log(info.eps)))

    def total(weights: jax.Array, own: jax.Array, other: jax.Array) -> jax.Array:
        return own * _sum_over_rows(
            _add_fractions, [weights], [own], [other], _FRACTIONS_PER_SUM, lanes
        )

    by_low = total(weights.T, down * growth, down * _odds_against(inputs))
    return by_low, total(weights, up * odds, up / growth)


def change_of_means(
    growth: jax.Array,
    inputs: jax.Array,
    weights: jax.Array,
    changes: Sequence[jax.Array],
    lanes: int,
) -> tuple[jax.Array, jax.Array]:
    """The derivative of `weighted_means`, for changes in `l`, `a` and the weights."""
    low, high = [growth, changes[0]], [_odds_against(inputs), changes[1]]

    def total(pairs: list[jax.Array], owns: list[jax.Array], others: list[jax.Array]) -> jax.Array:
        def add_up(*operands: jax.Array) -> jax.Array:
            *lists, own, own_change = operands
            terms = []
            for weight, weight_change, other, other_change in zip(*lists, strict=True):
                inverse = lax.div(own.dtype.type(1), lax.add(own, other))
                on, off = (own, other) if owns is low else (other, own)
                pull = lax.mul(
                    lax.mul(weight, lax.mul(off, inverse)), lax.add(own_change, other_change)
                )
                terms.append(lax.mul(lax.mul(on, inverse), lax.add(weight_change, pull)))
            return reduce(lax.add, terms)

        return _sum_over_rows(add_up, pairs, owns, others, _CHANGES_PER_SUM, lanes)

    return total([weights.T, changes[2].T], low, high), total([weights, changes[2]], high, low)


def change_of_normalisers(
    growth: jax.Array, inputs: jax.Array, changes: Sequence[jax.Array], lanes: int
) -> jax.Array:
    """Σ over units of mean × the change in `l + a`, shaped `(high, low)`."""
    width = growth.shape[1]
    count = max(n for n in range(1, min(_UNITS_PER_SUM, width // 2) + 1) if width % n == 0)
    lows = (
        x.reshape(len(x) // lanes, lanes, -1, 1, count).transpose(0, 2, 3, 4, 1)
        for x in (growth, changes[0])
    )
    highs = (
        x.reshape(1, len(x), -1, count, 1).transpose(0, 2, 1, 3, 4)
        for x in (_odds_against(inputs), changes[1])
    )
    terms = [
        lax.mul(lax.div(on, lax.add(on, off)), lax.add(first, second))
        for on, first, off, second in zip(*map(slices, (*lows, *highs)), strict=True)
    ]
    return sum_of_fusion(reduce(lax.add, terms)).transpose(1, 0, 2).reshape(len(inputs), -1)
