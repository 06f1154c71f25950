"""Tells the user how many cells are not what their columns hold, and where they are."""

import warnings
from collections.abc import Callable, Hashable, Sequence

import numpy as np

_MAX_COLUMNS_TO_LIST = 5
_MAX_ROWS_TO_LIST = 3


def describe_cells(
    is_marked: np.ndarray,
    column_names: Sequence[Hashable],
    row_name: Callable[[int], object],
    cell: Callable[[int, int], object],
) -> str:
    """Returns words such as "2 in all. Column 'mass' has 2: -999 in row 3, -999 in row 271".

    Args:
        is_marked: Whether to count each cell, shaped `(rows, columns)`.
        column_names: What the user calls each column.
        row_name: Gives the same for the index of a row.
        cell: Gives the value at the indices of a row and a column.
    """
    places = np.flatnonzero(is_marked.any(axis=0)).tolist()
    sentences = [f"{is_marked.sum():,} in all"]
    for place in places[:_MAX_COLUMNS_TO_LIST]:
        rows = np.flatnonzero(is_marked[:, place]).tolist()
        examples = [
            f"{_spell(cell(row, place))} in row {row_name(row)}" for row in rows[:_MAX_ROWS_TO_LIST]
        ]
        if len(rows) > _MAX_ROWS_TO_LIST:
            examples.append("and so on")
        sentences.append(f"Column {column_names[place]!r} has {len(rows):,}: {', '.join(examples)}")
    if len(places) > _MAX_COLUMNS_TO_LIST:
        sentences.append(f"The rest are in {len(places) - _MAX_COLUMNS_TO_LIST:,} more columns")
    return ". ".join(sentences)


def _spell(value: object) -> str:
    return f"{float(value):.10g}" if isinstance(value, float | np.floating) else repr(value)[:40]


def warn(message: str) -> None:
    """Warns from the line that called a method of `Schema`, which calls this through two others."""
    warnings.warn(message, RuntimeWarning, stacklevel=5)
