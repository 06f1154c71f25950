"""Data frames are read by position, which is wrong where their labels say otherwise."""

from typing import Any


def _labels(values: Any, axis: int) -> list[Any]:
    """Along the first axis or the last. A polars frame has them on the last alone."""
    if hasattr(values, "axes"):
        return list(values.axes[axis])
    return list(getattr(values, "columns", ())) if axis else []


def check_columns(**pair: Any) -> None:
    """For two arguments with an entry for each column."""
    (name, own), (other_name, others) = ((n, _labels(x, -1)) for n, x in pair.items())
    known = {label for label in own if isinstance(label, str | int)}
    for label, other in zip(own, others, strict=False):
        if isinstance(other, str | int) and other in known and other != label:
            raise ValueError(
                f"The columns of {other_name} are in another order than those of {name}: "
                f"{other!r} stands in the place of {label!r}. Columns are matched by position, so "
                f"pass {other_name}[{name}.columns]."
            )


def check_rows(**pair: Any) -> None:
    """For a table, and an argument with an entry for each of its rows."""
    (name, table), (other_name, other) = pair.items()
    if not (len(getattr(table, "axes", ())) == 2 and hasattr(other, "axes")):
        return
    own, others = table.axes[0], other.axes[0]
    if len(own) == len(others) and not own.equals(others) and set(own) == set(others):
        raise ValueError(
            f"The rows of {other_name} are in another order than those of {name}. Rows are matched "
            f"by position, so pass {other_name}.loc[{name}.index], or else its to_numpy()."
        )


def check_mask(name: str, table: Any, observed: Any) -> None:
    check_columns(**{name: table, "observed": observed})
    if len(getattr(observed, "axes", ())) == 2:
        check_rows(**{name: table, "observed": observed})
