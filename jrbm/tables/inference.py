"""Chooses how each column of a table is modelled, from its cells."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jrbm.tables import notices, ranges
from jrbm.tables.columns import Column, Kind, check_cell_kind, read_numbers
from jrbm.tables.frames import Cells, TableReader
from jrbm.tables.relations import straighten
from jrbm.tables.strays import find_strays
from jrbm.tables.text import normalise_label
from jrbm.tables.transforms import choose_warp

# One name, several names, or a boolean mask of all columns.
ColumnChoice = Hashable | Iterable[Hashable]

# Text with no more labels than this is always a category.
_FEW_LABELS = 10
# With more labels than this share of its cells, it is a name or a note.
_MOST_SHARE_OF_NEW_LABELS = 0.8
# If no more than this share of its labels are words, it is numbers with a word for a hole.
_MOST_SHARE_OF_WORDS = 0.1
# Relations are looked for among all pairs of columns, and the estimator correlates no more.
MOST_RELATED_COLUMNS = 500


class InferenceOptions(NamedTuple):
    """The options of `Schema.infer`, which explains them."""

    categorical: ColumnChoice
    ignore: ColumnChoice
    real: ColumnChoice
    warp: bool
    support: bool


def infer_columns(table: TableReader, options: InferenceOptions) -> list[Column]:
    """Returns a column for each of the table's that is not ignored, in the table's order."""
    kinds: dict[Hashable, Kind] = {}
    for name in _chosen_names(options.real, "real", table.names):
        kinds[name] = "gaussian"
    for name in _chosen_names(options.categorical, "categorical", table.names):
        kinds[name] = "categorical"
    ignored = _chosen_names(options.ignore, "ignore", table.names)
    names = [name for name in table.names if name not in ignored]
    if not names or not table.num_rows:
        raise ValueError("The table is empty. Pass at least one row, and keep one column.")

    columns = [_infer_column(name, table[name], kinds.get(name), options) for name in names]
    columns = _with_constant_flags(columns, table, kinds, options.support)
    _warn_of_strays(columns, table)
    num_gaussian = sum(column.kind == "gaussian" for column in columns)
    if not options.warp or not 0 < num_gaussian <= MOST_RELATED_COLUMNS:
        return columns

    # Each warp was chosen for its column alone, and may spoil a relation with other columns. So
    # it is compared with a straight version, which has no bend.
    straight = list(columns)
    no_bends = options._replace(warp=False)
    for place, name in enumerate(names):
        if columns[place].kind == "gaussian":
            straight[place] = _infer_column(name, table[name], kinds.get(name), no_bends)
    if straight == columns:
        return columns
    readings = np.stack([column.read(table[column.name]) for column in columns], axis=1)
    return straighten(columns, straight, readings)


def _warn_of_strays(columns: list[Column], table: TableReader) -> None:
    measured = [column for column in columns if column.holds_numbers and column.labels != (0, 1)]
    are_strays = [find_strays(column.read(table[column.name])) for column in measured]
    if np.any(are_strays):
        where = table.describe_cells(np.transpose(are_strays), [column.name for column in measured])
        notices.warn(
            f"Some cells lie far from the rest of their columns: {where}. They are modelled as "
            "real values. Remove any row of totals, and make any code for a hole a missing value."
        )


def _chosen_names(choice: ColumnChoice, option: str, names: list[Hashable]) -> list[Hashable]:
    """Returns the names that the value of an option stands for."""
    chosen: list[Hashable]
    if isinstance(choice, Iterable) and not isinstance(choice, str):
        chosen = list(choice)
    else:
        chosen = [choice]
    are_flags = [isinstance(entry, bool | np.bool_) for entry in chosen]
    if all(are_flags) and len(chosen) == len(names):
        return list(itertools.compress(names, chosen))
    if any(are_flags) and not any(isinstance(name, bool) for name in names):
        raise ValueError(
            f"{option} holds True or False, but is no mask of all {len(names)} columns. "
            "Pass one flag for each column, or the names of some."
        )
    for name in chosen:
        if name not in names:
            raise ValueError(
                f"{option} names {name!r}, but the table has no such column. Choose among "
                f"{names[:20]}."
            )
    return chosen


def _infer_column(
    name: Hashable, cells: Cells, kind: Kind | None, options: InferenceOptions
) -> Column:
    """Returns one column. `kind` is the one that the user asked for, if any."""
    check_cell_kind(name, cells)
    if not len(cells.known):
        raise ValueError(
            f"Column {name!r} has no values. Fill it in, or leave it out with ignore=[{name!r}]."
        )
    if kind == "gaussian" or (kind is None and cells.kind == "number"):
        return _column_of_numbers(name, cells, kind == "gaussian", options)
    if kind is None and cells.kind == "boolean":
        return Column(name, "binary", cells.dtype, (False, True))
    if cells.categories is not None:
        return Column(name, "categorical", cells.dtype, tuple(cells.categories))
    labels = sorted(set(cells.known.tolist()), key=lambda label: (isinstance(label, str), label))
    if kind is None:
        _check_is_category(name, labels, len(cells.known))
    return Column(name, "categorical", cells.dtype, tuple(labels))


def _column_of_numbers(
    name: Hashable, cells: Cells, is_real: bool, options: InferenceOptions
) -> Column:
    """Returns a column for numeric cells. With `is_real` it is Gaussian in any case."""
    numbers = read_numbers(name, cells)
    if not is_real and _are_flags(cells) and numbers.min() < numbers.max():
        return _flag_column(name, cells.dtype, options.support)
    if not options.support:
        return Column(name, "gaussian", cells.dtype, warp=choose_warp(numbers, options.warp))
    if is_real:
        support, warp = ranges.infer_plain_range(numbers, options.warp)
        return Column(name, "gaussian", cells.dtype, warp=warp, support=support)

    values = ranges.few_values(numbers)
    if values is None:
        support, warp = ranges.infer_range(numbers, options.warp)
        return Column(name, "gaussian", cells.dtype, warp=warp, support=support)
    labels = tuple(map(_as_label, values))
    kind: Kind = "binary" if len(labels) == 2 else "categorical"
    return Column(name, kind, cells.dtype, labels, support=ranges.support_of_values(values))


def _as_label(value: np.floating) -> float:
    """Returns a Python number: an integer, with every digit, if an integer dtype could hold it."""
    return int(value) if value == np.rint(value) and abs(value) < 2**127 else float(value)


def _are_flags(cells: Cells) -> bool:
    return cells.kind == "number" and bool(((cells.known == 0) | (cells.known == 1)).all())


def _flag_column(name: Hashable, dtype: str, has_support: bool) -> Column:
    support = ranges.support_of_values(np.arange(2)) if has_support else None
    return Column(name, "binary", dtype, (0, 1), support=support)


def _with_constant_flags(
    columns: list[Column], table: TableReader, kinds: dict[Hashable, Kind], has_support: bool
) -> list[Column]:
    """Makes columns that are always 0 or always 1 binary, if the table's numbers are all flags.

    Among flags, such as pixels, there are often some that never change in the training rows.
    """
    non_flags = {
        column.name
        for column in columns
        if column.holds_numbers and column.labels != (0, 1) and column.name not in kinds
    }
    has_flags = any(column.kind == "binary" for column in columns)
    if not has_flags or not all(_are_flags(table[name]) for name in non_flags):
        return columns
    return [
        _flag_column(column.name, column.dtype, has_support) if column.name in non_flags else column
        for column in columns
    ]


def _check_is_category(name: Hashable, labels: Sequence[Hashable], num_cells: int) -> None:
    """Raises if a column of text looks like numbers, names or notes."""
    if len(labels) <= _FEW_LABELS:
        return
    remedy = f"leave it out with ignore=[{name!r}], or insist with categorical=[{name!r}]."
    words = [label for label in labels if isinstance(normalise_label(label), str)]
    if 0 < len(words) <= _MOST_SHARE_OF_WORDS * len(labels):
        raise ValueError(
            f"Column {name!r} is text, but holds numbers apart from {words[0]!r}. Read that as a "
            f"missing value (na_values= in pandas, null_values= in polars), {remedy}"
        )
    if len(labels) > _MOST_SHARE_OF_NEW_LABELS * num_cells:
        raise ValueError(
            f"Column {name!r} has {len(labels)} different values in {num_cells} rows, so it is a "
            f"name or a note, and no category. Group its values, convert it to numbers, {remedy}"
        )
