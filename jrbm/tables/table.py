"""The command line's data files: `.npy`, and text tables as people save them.

The model's width settles what a table alone leaves open, such as its separator. Whatever is still
ambiguous is an error, and whatever is skipped is reported.
"""

import array
import csv
import itertools
import re
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary
from jrbm.layers.states import check_values, check_width, first_fault
from jrbm.tables.headers import Header
from jrbm.tables.schema import Schema, encode
from jrbm.tables.text import Dialect, filled_width, number_in, separator_for

_LINES_TO_SAMPLE, _LONGEST_CELL = 50, 2**31 - 1
# Either mark may be a decimal one, or may group thousands.
_GROUPED = re.compile(r"\s*[+-]?[1-9]\d{0,2}([.,])\d{3}\s*")


class Table(NamedTuple):
    rows: np.ndarray  # states, or with a schema its readings. NaN is a missing unit.
    numbers: np.ndarray  # each row's number in its file, from 1
    notes: list[str]


def read_table(
    path: Path, layer: Layer, schema: Schema | None, *, header: bool | None, empty_rows: str | None
) -> Table:
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        if path.suffix.lower() == ".npy":
            table = _read_npy(path, layer, schema)
        else:
            table = _read_text(path, layer, schema, header, empty_rows)
        if not len(table.rows):
            raise ValueError("it is empty: there are no rows of data.")
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', or as .npy with numpy.save."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    finally:
        csv.field_size_limit(limit)
    return table


def _read_npy(path: Path, layer: Layer, schema: Schema | None) -> Table:
    try:
        with np.errstate(all="raise"):
            stored = np.lib.format.open_memmap(path, mode="r")
    except (ArithmeticError, SyntaxError, TokenError, TypeError, ValueError) as error:
        raise ValueError(
            f"it is truncated, or is not a .npy file of numbers ({error}). Use numpy.save."
        ) from None
    columns = (
        layer
        if schema is None or len(schema.names) == layer.num_columns
        else Binary(len(schema.names))
    )
    rows = states = np.asarray(check_width(columns, stored, "data")).reshape(
        -1, columns.num_columns
    )
    if schema is not None:
        states = encode(schema, rows := rows.astype(float)).states
    check_values(layer, states, "data", ~np.isnan(states) if states.dtype.kind == "f" else None)
    return Table(rows, np.arange(1, len(rows) + 1), [])


def _heading(cells: list[str], layer: Layer, header: bool | None, number: int) -> str | None:
    """What a row above the data is, if it is certainly not data."""
    width = layer.num_columns
    filled = [cell for cell in cells if cell.strip()]
    values = [number_in(cell) for cell in filled]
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


def _cut(cells: list[str], width: int, spare: int, number: int) -> list[str]:
    """A row without the `spare` empty cells at which every row of its file ends."""
    if len(cells) == width + spare == filled_width(cells, width) + spare:
        return cells[:width]
    if len(cells) < width + spare:
        remedy = "Give each row one cell for each unit, empty if the unit is missing."
        remedy += " Earlier rows end with a separator." * bool(spare)
    elif not cells[-1].strip():
        remedy = "Remove any separator at the end of the line, and any index or label column."
    else:
        remedy = "Remove any index or label column (in pandas, save with index=False)."
    raise ValueError(
        f"row {number} has {len(cells)} columns, but the model has {width} visible units. {remedy}"
    )


def _values(cells: list[str], number: int, is_first: bool) -> list[float]:
    hint = " If this row is a header, pass --header." if is_first else ""
    values: list = list(map(number_in, cells))
    if None not in values:
        return values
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


def _check_marks(marks: dict[str, str]) -> None:
    if place := marks.get("." if "decimal comma" in marks else ","):
        raise ValueError(
            f"{place} may have a decimal mark or a thousands separator. Save the numbers with a "
            "decimal point, and no separator."
        )


def _check_cells(table: Table, layer: Layer) -> None:
    if not (valid := layer.is_valid(table.rows) | np.isnan(table.rows)).all():
        (row, column), complaint = first_fault(layer, table.rows, valid, "data")
        raise ValueError(
            f"row {table.numbers[row]}, column {column + 1}: '{table.rows[row, column]:.8g}' is "
            f"outside the column's values. It {complaint}"
            + " If this row is a header, pass --header."
            * int(row == 0)
        )


def _read_text(
    path: Path, layer: Layer, schema: Schema | None, header: bool | None, empty_rows: str | None
) -> Table:
    are_real = layer.layout.real if schema is None else [x.holds_numbers for x in schema._columns]
    width, real = len(are_real), np.flatnonzero(are_real).tolist()
    marks: dict[str, str] = {}
    values = array.array("d" if real else "f")
    numbers: list[int] = []
    doubtful: list[int] = []
    skipped: dict[str, list[int]] = {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        sample = list(itertools.islice(file, _LINES_TO_SAMPLE))
        names = None if schema is None else Header.find(schema, sample, header)
        dialect = Dialect(separator_for(sample, width)) if names is None else names.dialect
        is_row = (lambda cells: len(cells) >= width) if names is None else names.is_row
        length, spare = width if names is None else names.length, None
        for number, cells in dialect.read(itertools.chain(sample, file), is_row):
            at_top = not numbers and "header" not in skipped
            if not any(map(str.strip, cells)):
                could_be_data = max(len(cells), 1) in (length, length + (spare or 0))
                kind = None if could_be_data and empty_rows == "keep" else "empty"
                if could_be_data and empty_rows is None:
                    doubtful.append(number)
                cells = [""] * (length + (spare or 0))
            elif not at_top:
                kind = None
            elif names is not None:
                kind = names.heading(number)
            else:
                kind = _heading(cells, layer, header, number) or ("header" if header else None)
            if kind == "header":
                doubtful.clear()  # Nothing above a header is data.
            if kind:
                skipped.setdefault(kind, []).append(number)
                continue
            if spare is None and any(cells):
                spare = max(len(cells) - filled_width(cells, length), 0)
            if names is None:
                cells = _cut(cells, width, spare or 0, number)
            else:
                cells = names.in_order(cells, number)
            values.extend(_values(cells, number, at_top))
            numbers.append(number)
            _note_marks(marks, cells, real, number)
    if doubtful:
        raise ValueError(
            f"row {doubtful[0]} is empty, so it is a gap or a state with every unit missing. "
            "Pass --empty-rows skip or --empty-rows keep."
        )
    notes = {kind: _describe(kind, rows) for kind, rows in skipped.items()}
    if names is not None:
        notes.pop("header", None)
    elif "header" in notes:
        notes["header"] += "; columns were matched by position, as the model has no schema"
    rows = np.frombuffer(values, values.typecode).reshape(-1, width)
    table = Table(rows, np.array(numbers), list(notes.values()))
    _check_marks(marks)
    if schema is None:
        _check_cells(table, layer)
    return table


def _describe(kind: str, numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:5])) + (
        f" and {len(numbers) - 5} more" if numbers[5:] else ""
    )
    return f"skipped {kind} row{'s' * (len(numbers) > 1)} {listed}"
