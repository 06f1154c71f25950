"""Long sums of weights that are given as logs, in bounded memory and without drift."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array


class Tally(NamedTuple):
    """Weighted sums. Each is `exp(scale) * (sums + errors)`.

    `errors` keeps what rounding drops from `sums`. Without it a float32 sum stops growing after
    about 2**24 terms.
    """

    scale: Array
    sums: Any
    errors: Any


def empty(zeros: Any) -> Tally:
    dtype = jax.tree.leaves(zeros)[0].dtype
    return Tally(np.full((), np.finfo(dtype).min, dtype), zeros, zeros)


def weigh(tally: Tally, log_weights: Array) -> tuple[Tally, Array]:
    """Moves `tally` to a scale that suits some new weights too, and gives those on it."""
    # A whole number seldom changes, and only a change rounds the sums.
    scale = xp.maximum(tally.scale, xp.ceil(xp.stop_gradient(log_weights).max()))
    shrink = xp.exp(tally.scale - scale)
    sums, errors = jax.tree.map(lambda leaf: leaf * shrink, (tally.sums, tally.errors))
    return Tally(scale, sums, errors), xp.exp(log_weights - scale)


def add(tally: Tally, terms: Any) -> Tally:
    """Kahan's compensated sum."""
    terms = jax.tree.map(xp.add, terms, tally.errors)
    sums = jax.tree.map(xp.add, tally.sums, terms)
    errors = jax.tree.map(lambda term, new, old: term - (new - old), terms, sums, tally.sums)
    return Tally(tally.scale, sums, errors)


def merge(tally: Tally, axes: tuple[str, ...]) -> Tally:
    """Inside `shard_map`: the tallies of all devices, as one."""
    scale = lax.pmax(lax.stop_gradient(tally.scale), axes)
    parts = jax.tree.map(
        lambda leaf: leaf * xp.exp(tally.scale - scale), (tally.sums, tally.errors)
    )
    return Tally(scale, *lax.psum(parts, axes))
