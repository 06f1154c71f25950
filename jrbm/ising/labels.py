"""The names of spins: their standard order, and those that frames and series give.

Arrays are read by position. Where labels say otherwise that would be wrong, so it is an error.
"""

import contextlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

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


def in_standard_order(labels: Iterable[Hashable]) -> Labels:
    """Returns the distinct labels sorted, or if they cannot be, in the order that they came in.

    dimod orders the columns of its sample sets in the same way.
    """
    distinct: list[Any] = list(dict.fromkeys(labels))
    with contextlib.suppress(TypeError):
        distinct = sorted(distinct)
    return tuple(distinct)


def are_positions(labels: Sequence[Hashable]) -> bool:
    """Whether the labels are 0, 1, 2 and so on."""
    return tuple(labels) == tuple(range(len(labels)))


def labels_of_matrix(matrix: ArrayLike, name: str) -> Labels | None:
    """Returns the labels of a square matrix, whose rows and columns must be the same spins."""
    rows = labels_along(matrix, 0)
    columns = labels_along(matrix, 1)
    if rows is None or columns is None or rows == columns:
        return columns
    # A frame that was given names on one axis has default numbers on the other.
    if set(rows) != set(columns):
        if are_positions(rows):
            return columns
        if are_positions(columns):
            return rows
    raise ValueError(
        f"The labels of the rows of {name} do not match those of its columns. Put both in the "
        f"same order, as with {name}.loc[{name}.columns]."
    )


def check_field_labels(fields: ArrayLike, name: str, spins: Labels | None) -> None:
    """Raises if `fields` is a series whose labels are not those of the `spins`, in their order."""
    remedy = f"{name}.reindex(labels)"
    _check_match(labels_along(fields, 0), spins, name, remedy)


def check_state_labels(states: ArrayLike, spins: Labels | None) -> None:
    """The same for the columns of a frame of states, or for a series that is one state."""
    last_axis = len(getattr(states, "shape", ())) - 1
    _check_match(labels_along(states, last_axis), spins, "states", "states[list(model.labels)]")


def _check_match(labels: Labels | None, spins: Labels | None, name: str, remedy: str) -> None:
    if labels is None:
        return
    if spins is None:
        # Such spins are known by their positions. Any names will do, but no shuffled positions.
        spins = tuple(range(len(labels)))
        if set(labels) != set(spins):
            return
    for label, spin in zip(labels, spins, strict=False):
        if label != spin:
            raise ValueError(
                f"The labels of {name} do not match those of the couplings: {label!r} stands in "
                f"the place of {spin!r}. Put them in the same order with {remedy}, or pass "
                f"{name}.to_numpy() to match them by position."
            )
