"""The directions in which a row's features can still move, once its known columns are fixed."""

from typing import NamedTuple, Self

import numpy as np

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.layout import take_or_fill
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, concrete
from jrbm.runtime.maths import match_rank

# Counts of holes are rounded up to this, so that few programs serve all masks.
_COUNTS_TO_A_PROGRAM = 4


def first_holes(observed: Array, count: int) -> Array:
    """The places of each row's first holes. Any spare ones lie one past the end."""
    passed = xp.cumsum((~observed).astype(np.int32), -1)[..., None, :]
    return (passed <= match_rank(np.arange(count, dtype=np.int32)[:, None], passed)).sum(-1)


def hole_basis(triangle: Array, holes: Array) -> tuple[Array, Array]:
    """Orthonormal rows that span the moves of those sheared columns, and their log volume.

    A spare hole gives a row of zeros. This is the modified method of Gram and Schmidt.
    """
    rows = xp.rows_at(triangle.T, holes, 0)
    ranks = match_rank(np.arange(holes.shape[-1], dtype=np.int32)[:, None], rows)

    def orthogonalise(rank: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, log_volume = found
        own = xp.take(rows, rank, axis=-2)[..., None, :]
        square = xp.square(own).sum(-1, keepdims=True)
        square = xp.where(square == 0, 1, square)
        own = own / xp.sqrt(square)
        later = rows - (rows * own).sum(-1, keepdims=True) * own
        rows = xp.where(ranks > rank, later, xp.where(ranks == rank, own, rows))
        return rows, log_volume + xp.log(square[..., 0, 0]) / 2

    return xp.loop(0, holes.shape[-1], orthogonalise, (rows, xp.zeros_like(rows[..., 0, 0])))


class Holes(NamedTuple):
    """Those of some rows, for chains whose other columns are clamped."""

    known: Array  # for each feature
    basis: Array | None  # for sheared columns

    @staticmethod
    def most_in(layer: Layer, observed: Array) -> int | None:
        """A bound on the sheared holes of any row, or None if there is no shear."""
        if (group := standardisation.gaussian_group(layer)) is None or group.layer.shear is None:
            return None
        if (mask := concrete(observed)) is None:
            return len(group.columns)
        most = int((~take_or_fill(mask, group.columns)).sum(-1).max(initial=1))
        return min(most + -most % _COUNTS_TO_A_PROGRAM, len(group.columns))

    @classmethod
    def of(cls, layer: Layer, observed: Array, most: int | None) -> Self:
        group, basis = standardisation.gaussian_group(layer), None
        if group is not None and most is not None:
            holes = first_holes(take_or_fill(observed, group.columns), most)
            basis = hole_basis(standardisation.triangle(layer), holes)[0]
        return cls(layer.layout.spread(observed), basis)

    def redrawn(self, layer: Layer, old: Array, new: Array) -> Array:
        """`old`, with its holes as in a free draw. A NaN there shows even in a clamped column."""
        found = xp.where(self.known & ~xp.isnan(new), old, new)
        if (group := standardisation.gaussian_group(layer)) is None or self.basis is None:
            return found
        # The draw has unit variance, so its projection is the conditional draw.
        along = (self.basis * group.take(new - old)[..., None, :]).sum(-1, keepdims=True)
        return standardisation.with_features(
            layer, found, group.take(old) + (along * self.basis).sum(-2)
        )
