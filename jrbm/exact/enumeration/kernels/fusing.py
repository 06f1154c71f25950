"""How the kernels of accelerators lay out a sum, so that the compiler fuses it into one reduction.

The terms of such a sum have an entry for each state of a tile and each column, and are too many to
store. They come from small tables. A barrier before the sum makes XLA store those, or else it may
compute their entries again for every state.

After any change, check the bytes with `python -m benchmarks.accelerator --compile-only`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jrbm.exact.enumeration.kernels.columns import Halves
from jrbm.runtime.arrays import Array


def unroll(low: Array, high: Array) -> list[tuple[Array, Array]]:
    """Returns a pair of slices for each index of two tables' first axis.

    XLA fuses no reduction into another, so a short inner sum or product is written out over these.

    Args:
        low: Shaped `(inner terms, outer terms, low states)`.
        high: Shaped `(inner terms, outer terms, high states)`.

    Returns:
        Pairs `(low, high)`, which broadcast to `(outer terms, high states, low states)`.
    """
    low, high = lax.optimization_barrier((low, high))
    lows = jnp.unstack(low[:, :, None, :])
    highs = jnp.unstack(high[:, :, :, None])
    return list(zip(lows, highs, strict=True))


def sum_both_ways(make_terms: Callable[..., Array], *operands: Array | Halves) -> Halves:
    """Returns the sums of some terms for each low state, and for each high one.

    `make_terms(*operands)` gives them shaped `(high states, low states, features)`. It runs twice.
    """
    operands = lax.optimization_barrier(operands)
    for_each_low = make_terms(*operands).sum(0)
    # If XLA could see that both sums have the same terms, it would store them to share them.
    operands, for_each_low = lax.optimization_barrier((operands, for_each_low))
    return Halves(low=for_each_low, high=make_terms(*operands).sum(1))
