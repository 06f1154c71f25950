"""A text table's columns, found by the names in a schema."""

import math
from typing import NamedTuple, Self

from jrbm.tables.columns import Column
from jrbm.tables.schema import Schema
from jrbm.tables.text import (
    EMPTY_TEXT,
    SEPARATORS,
    Dialect,
    filled_width,
    loosely,
    number_in,
    separator_for,
)


def _places(name: object, cells: list[str]) -> list[int]:
    exact = [place for place, cell in enumerate(cells) if cell == str(name)]
    return exact or [place for place, cell in enumerate(cells) if loosely(cell) == loosely(name)]


def _as_number(column: Column, cell: str) -> str:
    is_empty_text, cell = cell == EMPTY_TEXT, cell.replace(EMPTY_TEXT, "")
    number = number_in(cell)
    if column.holds_numbers:
        if number is None or math.isinf(number):
            raise ValueError(
                f"{cell[:40]!r} in column {column.name!r} is not a finite number. Use one, or "
                "leave the cell empty if it is missing."
            )
        return cell
    # A label comes first: NA may be Namibia.
    is_bare = not (cell.strip() or is_empty_text or cell in set(column.labels) - {""})
    code = None if is_bare else column.code_of(cell, is_text=True)
    if code is None and (number is None or not math.isnan(number)):
        raise ValueError(column.unknown(cell))
    return "" if code is None else str(code)


def _dialect(schema: Schema, separator: str) -> Dialect:
    labels = [
        x for column in schema._columns for x in (column.name, *column.labels) if isinstance(x, str)
    ]
    return Dialect(separator, any(label.startswith(" ") for label in labels), "" in labels)


class Header(NamedTuple):
    schema: Schema
    dialect: Dialect
    number: int  # of its row, or 0 if the file has none
    length: int
    places: list[int]

    @classmethod
    def find(cls, schema: Schema, lines: list[str], is_there: bool | None) -> Self:
        """The first row with the most names. The columns of an array have none to look for."""
        width = len(schema.names)
        if is_there is False or schema._library == "numpy":
            dialect = _dialect(schema, separator_for(lines, width))
            return cls(schema, dialect, int(bool(is_there)), width, list(range(width)))
        wanted = set(map(loosely, schema.names))
        rows = [
            (separator, number, cells)
            for separator in SEPARATORS
            for number, cells in _dialect(schema, separator).read(lines)
        ]
        separator, number, cells = max(
            rows, key=lambda row: len(wanted & set(map(loosely, row[2]))), default=(",", 0, [])
        )
        found = [_places(name, cells) for name in schema.names]
        if not any(found):
            raise ValueError(
                f"it has no header with the model's columns, {list(schema.names[:8])}. Add one, or "
                "pass --no-header to match them by position."
            )
        for name, places in zip(schema.names, found, strict=True):
            if len(places) != 1:
                raise ValueError(
                    f"its header, in row {number}, has {len(places) or 'no'} columns named "
                    f"{name!r}. It needs one, with empty cells where the value is unknown."
                )
        return cls(
            schema,
            _dialect(schema, separator),
            number,
            filled_width(cells, 1),
            [x[0] for x in found],
        )

    def heading(self, number: int) -> str | None:
        return "title" if number < self.number else "header" if number == self.number else None

    def is_row(self, cells: list[str]) -> bool:
        try:
            return bool(self.in_order(cells, 0))
        except ValueError:
            return False

    def in_order(self, cells: list[str], number: int) -> list[str]:
        """The model's cells, with each label replaced by its code."""
        if len(cells) < self.length or filled_width(cells, self.length) > self.length:
            raise ValueError(
                f"row {number} has {len(cells)} columns, but {self.length} were expected. Give "
                "each row one cell for each column, and quote any cell that holds a separator."
            )
        try:
            pairs = zip(self.schema._columns, self.places, strict=True)
            return [_as_number(column, cells[place]) for column, place in pairs]
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from None
