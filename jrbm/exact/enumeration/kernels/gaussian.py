"""The part for Gaussian columns beside others."""

from typing import NamedTuple

import numpy as np

from jrbm.exact.enumeration.kernels.columns import Columns
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot


class Quadratic(NamedTuple):
    """The part for Gaussian columns beside others, where each state needs a weight of its own."""

    columns: Columns
    places: Array

    def log_normalisers(self, high: Array, total: Array) -> Array:
        tiling, (from_low, from_high) = self.columns.tiling, self.columns.halves(high)
        pulls = dot(from_high, self.columns.weights[:, : tiling.low])
        own = xp.square(from_high).sum(1)[:, None] + xp.square(from_low).sum(1)[None]
        return total + own / 2 + dot(pulls, tiling.low_states(high.dtype).T)

    def sums(self, high: Array, weights: Array) -> Array:
        from_low, from_high = self.columns.halves(high)
        by_low = weights.sum(0)[:, None] * from_low + dot(weights.T, from_high)
        by_high = weights.sum(1)[:, None] * from_high + dot(weights, from_low)
        return self.columns.sums(high, by_low, by_high)


def make_parts(columns: Columns, listed_bias: Array) -> list[Quadratic]:
    return [Quadratic(columns, np.arange(len(columns.bias), dtype=np.int32))]
