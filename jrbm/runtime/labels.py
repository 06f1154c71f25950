"""Checks that the labels of data frames agree, since their cells are matched by position.

Each check takes its two arguments by keyword, so that an error can use the caller's names for them.
Arguments that have no labels always pass.
"""

from typing import Any


def _column_labels(values: Any) -> list[object]:
    """Returns the labels along the last axis of a pandas object or a polars frame."""
    if hasattr(values, "axes"):
        return list(values.axes[-1])
    return list(getattr(values, "columns", ()))


def _is_pandas_frame(values: Any) -> bool:
    return len(getattr(values, "axes", ())) == 2


def check_columns(**arguments: Any) -> None:
    """Raises if two arguments, each with an entry for each column, order their labels unalike."""
    name, other_name = arguments
    labels = _column_labels(arguments[name])
    other_labels = _column_labels(arguments[other_name])
    known = {label for label in labels if isinstance(label, str | int)}
    for label, other in zip(labels, other_labels, strict=False):
        if isinstance(other, str | int) and other in known and other != label:
            raise ValueError(
                f"The columns of {other_name} are in another order than those of {name}: "
                f"{other!r} stands in the place of {label!r}. Columns are matched by position, so "
                f"pass {other_name}[{name}.columns]."
            )


def check_rows(**arguments: Any) -> None:
    """Raises if a table, and an argument with an entry for each row, order their rows unalike."""
    name, other_name = arguments
    if not _is_pandas_frame(arguments[name]) or not hasattr(arguments[other_name], "axes"):
        return
    index = arguments[name].axes[0]
    other_index = arguments[other_name].axes[0]
    if len(index) != len(other_index) or index.equals(other_index):
        return
    if set(index) == set(other_index):
        raise ValueError(
            f"The rows of {other_name} are in another order than those of {name}. Rows are matched "
            f"by position, so pass {other_name}.loc[{name}.index], or else its to_numpy()."
        )


def check_mask(name: str, table: Any, mask: Any, mask_name: str = "observed") -> None:
    """Raises if a mask orders its columns or rows unlike the table called `name`."""
    check_columns(**{name: table, mask_name: mask})
    if _is_pandas_frame(mask):
        check_rows(**{name: table, mask_name: mask})
