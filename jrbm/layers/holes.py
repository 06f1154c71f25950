"""The directions in which a row's features can still move, once its known columns are fixed.

Without a shear, those are just the features of its holes. With one, a Gaussian column moves several
features at once, along its column of `I + shear`. The holes of a row then span a subspace, and an
orthonormal basis of it gives them independent unit normals again.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, concrete
from jrbm.runtime.batches import gather_rows
from jrbm.runtime.maths import match_rank

# A count of holes is rounded up to a multiple of this, so that few programs serve all masks.
_COUNTS_PER_PROGRAM = 4


def first_holes(observed: Array, count: int) -> Array:
    """Returns the places of each row's first `count` holes, shaped `(..., count)`.

    `observed` is a mask `(..., columns)`. If a row has fewer holes, the spare places equal the
    number of columns.
    """
    num_columns = observed.shape[-1]
    columns = match_rank(np.arange(num_columns, dtype=np.int32), observed)
    places = xp.where(observed, num_columns, columns)
    # XLA compiles a sort sooner than a cumulative sum, and an unstable one runs faster.
    return xp.sort(places, axis=-1, stable=False)[..., :count]


def hole_basis(triangle: Array, holes: Array) -> tuple[Array, Array]:
    """Orthonormalises the moves of some sheared columns, by modified Gram-Schmidt.

    Args:
        triangle: `I + shear`.
        holes: Places among the Gaussian columns, from `first_holes`, shaped `(..., count)`.

    Returns:
        The basis, shaped `(..., count, Gaussian columns)`, with zeros for a spare hole. And the log
        of the volume that the moves span, shaped `(...)`.
    """
    # The row of zeros at the end is the move of a spare hole.
    moves = gather_rows(xp.pad(triangle.T, ((0, 1), (0, 0))), holes)
    count = holes.shape[-1]
    ranks = match_rank(np.arange(count, dtype=np.int32)[:, None], moves)

    def orthogonalise(rank: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Normalises one vector, and takes its direction out of all the later ones."""
        vectors, log_volume = carry
        vector = xp.take(vectors, rank, axis=-2)[..., None, :]
        squared_length = xp.square(vector).sum(-1, keepdims=True)
        squared_length = xp.where(squared_length == 0, 1, squared_length)
        direction = vector / xp.sqrt(squared_length)
        remainders = vectors - (vectors * direction).sum(-1, keepdims=True) * direction
        vectors = xp.where(ranks == rank, direction, vectors)
        vectors = xp.where(ranks > rank, remainders, vectors)
        return vectors, log_volume + xp.log(squared_length[..., 0, 0]) / 2

    return xp.loop(0, count, orthogonalise, (moves, xp.zeros_like(moves[..., 0, 0])))


class Holes(NamedTuple):
    """The holes of some rows, for Gibbs chains whose other columns are clamped.

    Attributes:
        known: Whether each feature belongs to a known column, shaped `(..., features)`.
        basis: That of `hole_basis`, or None if the layer has no shear.
    """

    known: Array
    basis: Array | None

    @staticmethod
    def most_in(layer: Layer, observed: Array) -> int | None:
        """Returns a bound on the sheared holes in any row of a mask, or None with no shear."""
        group = standardisation.gaussian_group(layer)
        if group is None or group.layer.shear is None:
            return None
        mask = concrete(observed)
        if mask is None:
            return len(group.columns)
        most = int((~group.take_columns(mask)).sum(-1).max(initial=1))
        rounded_up = math.ceil(most / _COUNTS_PER_PROGRAM) * _COUNTS_PER_PROGRAM
        return min(rounded_up, len(group.columns))

    @classmethod
    def of(cls, layer: Layer, observed: Array, most: int | None) -> Self:
        """Returns the holes of a mask `(..., columns)`. `most` is the bound from `most_in`."""
        known = layer.layout.spread(observed)
        group = standardisation.gaussian_group(layer)
        triangle = standardisation.triangle(layer)
        if group is None or triangle is None or most is None:
            return cls(known, None)
        basis, _ = hole_basis(triangle, first_holes(group.take_columns(observed), most))
        return cls(known, basis)

    def redrawn(self, layer: Layer, old: Array, new: Array) -> Array:
        """Returns the features `old`, with their holes drawn again.

        `new` is a draw of all the features, with none clamped. A NaN in it shows even in a clamped
        column.
        """
        features = xp.where(self.known & ~xp.isnan(new), old, new)
        group = standardisation.gaussian_group(layer)
        if group is None or self.basis is None:
            return features
        # The draw has unit variance, so its projection on the holes is the conditional draw.
        move = group.take(new - old)
        coordinates = (self.basis * move[..., None, :]).sum(-1, keepdims=True)
        projected = group.take(old) + (coordinates * self.basis).sum(-2)
        return standardisation.with_features(layer, features, projected)
