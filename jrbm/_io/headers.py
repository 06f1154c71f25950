"""A text table's columns, found by the names in a schema."""

import math
from typing import NamedTuple, Self

from jrbm._io import records
from jrbm._io.columns import Column
from jrbm._io.schema import Schema
from jrbm._io.words import loosely, number_in


def _places(name: object, cells: list[str]) -> list[int]:
    exact = [place for place, cell in enumerate(cells) if cell == str(name)]
    return exact or [place for place, cell in enumerate(cells) if loosely(cell) == loosely(name)]


def _as_number(column: Column, cell: str) -> str:
    number = number_in(cell)
    if column.kind == "gaussian":
        if number is None or math.isinf(number):
            raise ValueError(
                f"{cell[:40]!r} in column {column.name!r} is not a finite number. Use one, or "
                "leave the cell empty if it is missing."
            )
        return cell
    # A label comes first: NA may be Namibia.
    code = column.codes.get(cell, column.loose_codes.get(loosely(cell)))
    if code is None and (number is None or not math.isnan(number)):
        raise ValueError(column.unknown(cell))
    return "" if code is None else str(code)


class Header(NamedTuple):
    schema: Schema
    separator: str
    number: int  # of its row, or 0 if the file has none
    length: int
    places: list[int]

    @classmethod
    def find(cls, schema: Schema, lines: list[str], is_there: bool | None) -> Self:
        """The first row with the most names. The columns of an array have none to look for."""
        width = len(schema.names)
        if is_there is False or schema._library == "numpy":
            separator = records.separator_for(lines, width)
            return cls(schema, separator, int(bool(is_there)), width, list(range(width)))
        wanted = set(map(loosely, schema.names))
        rows = [
            (separator, number, cells)
            for separator in records.SEPARATORS
            for number, cells in records.read(lines, separator, None)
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
        return cls(schema, separator, number, records.filled_width(cells, 1), [x[0] for x in found])

    def heading(self, number: int) -> str | None:
        return "title" if number < self.number else "header" if number == self.number else None

    def in_order(self, cells: list[str], number: int) -> list[str]:
        """The model's cells, with each label replaced by its code."""
        if len(cells) < self.length or records.filled_width(cells, self.length) > self.length:
            raise ValueError(
                f"row {number} has {len(cells)} columns, but {self.length} were expected. Give "
                "each row one cell for each column, and quote any cell that holds a separator."
            )
        try:
            pairs = zip(self.schema._columns, self.places, strict=True)
            return [_as_number(column, cells[place]) for column, place in pairs]
        except ValueError as error:
            raise ValueError(f"row {number}: {error}") from None
