"""The command line's data files: `.npy`, and text tables as people save them.

The model's width settles what a table alone leaves open, such as its separator. Whatever is still
ambiguous is an error, and whatever is skipped is reported.
"""

import array
import csv
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from jrbm._layers import Layer, check_values, check_width, first_fault

_SEPARATORS = ",\t;| "
_LINES_TO_SAMPLE = 50
_WORDS = {"": math.nan, "na": math.nan, "true": 1.0, "false": 0.0}
# Either mark may be a decimal one, or may group thousands.
_GROUPED = re.compile(r"\s*[+-]?[1-9]\d{0,2}([.,])\d{3}\s*")


class Table(NamedTuple):
    rows: np.ndarray  # NaN where a unit is missing
    numbers: np.ndarray  # each row's number in its file, from 1
    skipped: list[str]


def read_table(path: Path, layer: Layer, *, header: bool | None, empty_rows: str | None) -> Table:
    try:
        if path.suffix.lower() == ".npy":
            table = _read_npy(path, layer)
        else:
            table = _read_text(path, layer, header, empty_rows)
        if not len(table.rows):
            raise ValueError("it is empty: there are no rows of data.")
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', or as .npy with numpy.save."
        ) from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None
    return table


def _read_npy(path: Path, layer: Layer) -> Table:
    try:
        with np.errstate(all="raise"):
            stored = np.lib.format.open_memmap(path, mode="r")
    except (ArithmeticError, SyntaxError, TokenError, TypeError, ValueError) as error:
        raise ValueError(
            f"it is truncated, or is not a .npy file of numbers ({error}). Use numpy.save."
        ) from None
    rows = np.asarray(check_width(layer, stored, "data")).reshape(-1, layer.num_columns)
    check_values(layer, rows, "data", ~np.isnan(rows) if rows.dtype.kind == "f" else None)
    return Table(rows, np.arange(1, len(rows) + 1), [])


@functools.lru_cache(maxsize=4096)
def _number(cell: str) -> float | None:
    text = cell.strip().lower()
    try:
        # A comma can be left in a cell only as a decimal mark.
        return _WORDS[text] if text in _WORDS else float(text.replace(",", "."))
    except ValueError:
        return None


def _rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    lines = map(str.strip, lines) if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(lines: list[str], width: int) -> str:
    """The one that gives the most lines the model's width, or failing that the most cells."""

    def merit(separator: str) -> tuple[int, int]:
        counts = [len(cells) for cells in _rows(lines, separator)]
        return counts.count(width) * (width > 1), sum(counts) * (separator != " ")

    return max(_SEPARATORS, key=merit)


def _heading(cells: list[str], layer: Layer, header: bool | None, number: int) -> str | None:
    """What a row above the data is, if it is certainly not data."""
    width = layer.num_columns
    filled = [cell for cell in cells if cell.strip()]
    values = [_number(cell) for cell in filled]
    if all(value is None for value in values):
        return "header" if len(filled) >= width else "title"
    if values in (list(range(width)), list(range(1, width + 1))) and values[-1] not in (0, 1):
        if not layer.is_valid(np.array(values)).all():
            return "header"
        if header is None:
            raise ValueError(
                f"row {number} counts upward, so it is a header or a state that looks like one. "
                "Pass --header or --no-header."
            )
    return "title" if len(cells) < width and values[0] is None else None


def _values(cells: list[str], width: int, number: int, is_first: bool) -> array.array:
    hint = " If this row is a header, pass --header." if is_first else ""
    if len(cells) != width:
        if len(cells) < width:
            remedy = "Give each row one cell for each unit, empty if the unit is missing."
        elif not cells[-1].strip():
            remedy = "Remove any separator at the end of the line, and any index or label column."
        else:
            remedy = "Remove any index or label column (in pandas, save with index=False)."
        raise ValueError(
            f"row {number} has {len(cells)} columns, but the model has {width} visible units. "
            + remedy
        )
    values: list = list(map(_number, cells))
    if None not in values:
        return array.array("f", values)
    column = values.index(None)
    raise ValueError(
        f"row {number}, column {column + 1}: {cells[column][:40]!r} is not a number. Use a number "
        f"(a code for a category), or leave the cell empty if the unit is missing.{hint}"
    )


def _note_marks(marks: dict[str, str], cells: list[str], real: list[int], number: int) -> None:
    """Keeps the first real cell with a decimal comma, and the first with each doubtful mark."""
    for column in real:
        if grouped := _GROUPED.fullmatch(cell := cells[column]):
            marks.setdefault(grouped[1], f"row {number}, column {column + 1}: {cell!r}")
        elif "," in cell:
            marks["decimal comma"] = cell


def _check_cells(table: Table, layer: Layer, marks: dict[str, str]) -> None:
    if place := marks.get("." if "decimal comma" in marks else ","):
        raise ValueError(
            f"{place} may have a decimal mark or a thousands separator. Save the numbers with a "
            "decimal point, and no separator."
        )
    if not (valid := layer.is_valid(table.rows) | np.isnan(table.rows)).all():
        (row, column), complaint = first_fault(layer, table.rows, valid, "data")
        raise ValueError(
            f"row {table.numbers[row]}, column {column + 1}: '{table.rows[row, column]:.8g}' is "
            f"outside the column's values. It {complaint}"
            + " If this row is a header, pass --header."
            * int(row == 0)
        )


def _read_text(path: Path, layer: Layer, header: bool | None, empty_rows: str | None) -> Table:
    width, real = layer.num_columns, np.flatnonzero(np.isinf(layer.sizes)).tolist()
    marks: dict[str, str] = {}
    values = array.array("f")
    numbers: list[int] = []
    doubtful: list[int] = []
    skipped: dict[str, list[int]] = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        sample = list(itertools.islice(file, _LINES_TO_SAMPLE))
        separator = _separator(sample, width)
        for number, cells in enumerate(_rows(itertools.chain(sample, file), separator), 1):
            at_top = not numbers and "header" not in skipped
            if any(map(str.strip, cells)):
                kind = _heading(cells, layer, header, number) if at_top else None
                if at_top and header:
                    kind = kind or "header"
                if kind == "header":
                    doubtful.clear()  # Nothing above a header is data.
            else:
                could_be_data = max(len(cells), 1) == width
                kind, cells = (
                    None if could_be_data and empty_rows == "keep" else "empty",
                    [""] * width,
                )
                if could_be_data and empty_rows is None:
                    doubtful.append(number)
            if kind:
                skipped.setdefault(kind, []).append(number)
            else:
                values += _values(cells, width, number, at_top)
                numbers.append(number)
                _note_marks(marks, cells, real, number)
    if doubtful:
        raise ValueError(
            f"row {doubtful[0]} is empty, so it is a gap or a state with every unit missing. "
            "Pass --empty-rows skip or --empty-rows keep."
        )
    rows = np.frombuffer(values, np.float32).reshape(-1, width)
    table = Table(rows, np.array(numbers), [_describe(*item) for item in skipped.items()])
    _check_cells(table, layer, marks)
    return table


def _describe(kind: str, numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:5])) + (
        f" and {len(numbers) - 5} more" if numbers[5:] else ""
    )
    return f"skipped {kind} row{'s' * (len(numbers) > 1)} {listed}"
