"""Long sums of weights that are given as logs, in bounded memory and without drift."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import largest_log


class RunningSum(NamedTuple):
    """A total weight, and some weighted sums. Each stands for `exp(scale) · (sum + error)`.

    Attributes:
        scale: A whole number near the largest log weight so far. It has that log weight's
            derivative, which centres those of the weights, as in `largest_log`.
        sums: A pair: the total weight, and a pytree of the weighted sums.
        errors: What rounding has dropped from each. Without them, a float32 sum would stop growing
            after about 2**24 terms.
    """

    scale: Array
    sums: tuple[Array, Any]
    errors: tuple[Array, Any]

    @classmethod
    def empty(cls, dtype: np.dtype, zeros: Any = None) -> "RunningSum":
        """Returns a sum of no terms, whose weighted sums are shaped as `zeros`."""
        nothing = (np.zeros((), dtype), zeros)
        return cls(np.full((), np.finfo(dtype).min, dtype), nothing, nothing)

    def rescaled_for(self, log_weights: Array) -> tuple["RunningSum", Array]:
        """Returns this sum on a scale that suits some new weights too, and those on that scale."""
        top = largest_log(log_weights, None).squeeze()
        # A whole number seldom changes, and only a change rounds the sums.
        whole = xp.ceil(xp.stop_gradient(top))
        derivative_of_top = top - xp.stop_gradient(top)
        scale = xp.where(whole > self.scale, whole + derivative_of_top, self.scale)
        factor = xp.exp(self.scale - scale)
        sums, errors = jax.tree.map(lambda leaf: leaf * factor, (self.sums, self.errors))
        return RunningSum(scale, sums, errors), xp.exp(log_weights - scale)

    def add(self, weight: Array, weighted_sums: Any = None) -> "RunningSum":
        """Adds terms that are on its scale, by Kahan's compensated summation."""
        terms = jax.tree.map(xp.add, (weight, weighted_sums), self.errors)
        sums = jax.tree.map(xp.add, self.sums, terms)
        errors = jax.tree.map(lambda term, new, old: term - (new - old), terms, sums, self.sums)
        return RunningSum(self.scale, sums, errors)


@host_or_jit
def log_total_and_means(total: RunningSum) -> tuple[Array, Any]:
    """Returns the log of the total weight, and the weighted means.

    The means are divided by the summed weight, which keeps them exact even if its log is rounded.
    """
    weight, sums = total.sums
    return total.scale + xp.log(weight), jax.tree.map(lambda leaf: leaf / weight, sums)


@host_or_jit
def merge(parts: RunningSum) -> RunningSum:
    """Returns the total of several sums, which are stacked on a leading axis."""
    scale = largest_log(parts.scale, None).squeeze()
    factors = xp.exp(parts.scale - scale)

    def add_up(leaf: Array) -> Array:
        return (leaf * factors.reshape(-1, *[1] * (leaf.ndim - 1))).sum(0)

    return RunningSum(scale, jax.tree.map(add_up, parts.sums), jax.tree.map(add_up, parts.errors))
