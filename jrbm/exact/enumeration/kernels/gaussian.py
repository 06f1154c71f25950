"""The kernel for Gaussian columns, where each state needs a weight of its own.

The listed units `h` are cut into *low* ones, whose states are the columns of a tile, and *high*
ones, whose states are its rows. A Gaussian unit's input `b + W·h` is then `a + l`, where `l` is the
low units' part of `W·h`, and `a` is the bias plus the high units' part. Summing them out adds

    Σ (a + l)² / 2 = Σ a² / 2 + Σ l² / 2 + Σ a·l

to a state's log weight. The first two sums depend on a row alone or a column alone, and the last is
a matrix product. A layer that is all Gaussian mostly takes `quadratic.py`, which is faster, but
sums many states into each entry of a tile.
"""

from typing import NamedTuple

from jrbm.exact.enumeration.kernels.columns import ColumnGroup, Halves
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot


class GaussianKernel(NamedTuple):
    """A `GroupKernel` that takes any weights. `columns.py` defines its methods' arguments."""

    columns: ColumnGroup

    @property
    def places(self) -> Array:
        return self.columns.all_places

    def add_normalisers(self, high: Array, total: Array) -> Array:
        inputs = self.columns.inputs(high)
        squares = xp.square(inputs.high).sum(1)[:, None] + xp.square(inputs.low).sum(1)[None]
        # Σ a·l = (a @ W_low) @ h_low, so a state costs one term for each low unit, however many
        # Gaussian units there are.
        fields = dot(inputs.high, self.columns.low_weights)
        return total + squares / 2 + dot(fields, self.columns.low_states.T)

    def sums(self, high: Array, weights: Array) -> Array:
        # A Gaussian unit's mean is its input, a + l.
        inputs = self.columns.inputs(high)
        weighted_means = Halves(
            low=weights.sum(0)[:, None] * inputs.low + dot(weights.T, inputs.high),
            high=weights.sum(1)[:, None] * inputs.high + dot(weights, inputs.low),
        )
        return self.columns.gradient(high, weighted_means)
