"""The names of spins, as frames and series give them.

Arrays are read by position. Where labels say otherwise that would be wrong, so it is an error.
"""

from collections.abc import Hashable
from typing import TypeAlias

from jrbm.runtime.arrays import ArrayLike

Labels: TypeAlias = tuple[Hashable, ...]


def labels_along(values: ArrayLike, axis: int) -> Labels | None:
    """Returns the labels of a frame or a series along an axis, or None if it has none there."""
    if hasattr(values, "axes"):
        return tuple(values.axes[axis]) if axis < len(values.axes) else None
    # A polars frame names its columns alone.
    if axis == 1 and hasattr(values, "columns"):
        return tuple(values.columns)
    return None


def _are_positions(labels: Labels) -> bool:
    return labels == tuple(range(len(labels)))


def labels_of_matrix(couplings: ArrayLike) -> Labels | None:
    """Returns the labels of a square matrix, whose rows and columns must be the same spins."""
    rows = labels_along(couplings, 0)
    columns = labels_along(couplings, 1)
    if rows is None or columns is None or rows == columns:
        return columns
    # A frame that was given names on one axis has default numbers on the other.
    if set(rows) != set(columns):
        if _are_positions(rows):
            return columns
        if _are_positions(columns):
            return rows
    raise ValueError(
        "The labels of the rows of couplings do not match those of its columns. Put both in the "
        "same order, as with couplings.loc[couplings.columns]."
    )


def check_field_labels(fields: ArrayLike, name: str, spins: Labels | None) -> None:
    """Raises if `fields` is a series whose labels are not those of the `spins`, in their order.

    Spins with no labels are known by their positions. A series may then have any names, but not
    those positions in another order.
    """
    labels = labels_along(fields, 0)
    if labels is None:
        return
    if spins is None:
        spins = tuple(range(len(labels)))
        if set(labels) != set(spins):
            return
    for label, spin in zip(labels, spins, strict=False):
        if label != spin:
            raise ValueError(
                f"The labels of {name} do not match those of the couplings: {label!r} stands in "
                f"the place of {spin!r}. Put them in the same order with {name}.reindex(labels), "
                f"or pass {name}.to_numpy() to match them by position."
            )
