"""Long sums of weights that are given as logs, in bounded memory and without drift."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Tally(NamedTuple):
    """Weighted sums. Each is `exp(scale) * (sums + errors)`.

    `errors` keeps what rounding drops from `sums`. Without it a float32 sum stops growing after
    about 2**24 terms.
    """

    scale: jax.Array
    sums: Any
    errors: Any


def empty(zeros: Any) -> Tally:
    dtype = jax.tree.leaves(zeros)[0].dtype
    return Tally(jnp.full((), jnp.finfo(dtype).min, dtype), zeros, zeros)


def weigh(tally: Tally, log_weights: jax.Array) -> tuple[Tally, jax.Array]:
    """Moves `tally` to a scale that suits some new weights too, and gives those on it."""
    # A whole number seldom changes, and only a change rounds the sums.
    scale = jnp.maximum(tally.scale, jnp.ceil(lax.stop_gradient(log_weights).max()))
    shrink = jnp.exp(tally.scale - scale)
    sums, errors = jax.tree.map(lambda leaf: leaf * shrink, (tally.sums, tally.errors))
    return Tally(scale, sums, errors), jnp.exp(log_weights - scale)


def add(tally: Tally, terms: Any) -> Tally:
    """Kahan's compensated sum."""
    terms = jax.tree.map(jnp.add, terms, tally.errors)
    sums = jax.tree.map(jnp.add, tally.sums, terms)
    errors = jax.tree.map(lambda term, new, old: term - (new - old), terms, sums, tally.sums)
    return Tally(tally.scale, sums, errors)


def merge(tally: Tally, axes: tuple[str, ...]) -> Tally:
    """Inside `shard_map`: the tallies of all devices, as one."""
    scale = lax.pmax(lax.stop_gradient(tally.scale), axes)
    parts = jax.tree.map(
        lambda leaf: leaf * jnp.exp(tally.scale - scale), (tally.sums, tally.errors)
    )
    return Tally(scale, *lax.psum(parts, axes))
