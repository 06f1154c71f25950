"""Cuts lines of text into cells, and finds the separator that does so."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

SEPARATORS = ",\t;| "
# Stands for a cell of two quotes, which the `csv` module cannot tell from an empty one.
EMPTY_TEXT = "\ue000"

_QUOTE_REMEDY = "Remove the stray quote, or close it on its own line."


class Dialect(NamedTuple):
    """How a file's lines are cut.

    Attributes:
        separator: The character between cells. A space stands for any number of them.
        keeps_spaces: Whether spaces at the start of a cell count, since some label has them.
        marks_empty_text: Whether `""` gives `EMPTY_TEXT`, since some label is empty.
    """

    separator: str
    keeps_spaces: bool = False
    marks_empty_text: bool = False

    def rows(
        self, lines: Iterable[str], looks_like_data: Callable[[list[str]], bool] | None = None
    ) -> Iterator[tuple[int, list[str]]]:
        """Yields the number of each row, from 1, and its cells.

        A quoted cell may span lines. But if one of those `looks_like_data`, the quote is taken for
        a stray one, which would swallow rows in silence, and is refused.
        """
        skips_spaces = self.separator == " " or not self.keeps_spaces
        reader = csv.reader(
            self._prepare(lines), delimiter=self.separator, skipinitialspace=skips_spaces
        )
        first_line = 1
        try:
            for number, cells in enumerate(reader, 1):
                if looks_like_data is not None and reader.line_num > first_line:
                    inner_lines = self.separator.join(cells).splitlines()[1:]
                    if any(looks_like_data(line.split(self.separator)) for line in inner_lines):
                        raise ValueError(
                            f"a quote that opens on line {first_line} runs to line "
                            f"{reader.line_num}, and would swallow the rows between. "
                            + _QUOTE_REMEDY
                        )
                yield number, cells
                first_line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"line {first_line} cannot be read: {error}. {_QUOTE_REMEDY}"
            ) from None

    def _prepare(self, lines: Iterable[str]) -> Iterable[str]:
        if self.separator == " ":
            lines = (line.strip() + "\n" for line in lines)
        if self.marks_empty_text:
            separator = re.escape(self.separator)
            bare_quotes = re.compile(f'(?<![^{separator}])""(?![^{separator}\r\n])')
            lines = (bare_quotes.sub(f'""{EMPTY_TEXT}', line) for line in lines)
        return lines


def filled_width(cells: list[str], least: int) -> int:
    """Returns the number of cells without the empty ones at the end, but at least `least`."""
    width = len(cells)
    while width > least and not cells[width - 1].strip():
        width -= 1
    return max(width, least)


def find_separator(lines: list[str], width: int) -> str:
    """Returns the separator that gives the most lines `width` cells, or else the most cells."""

    def merit(separator: str) -> tuple[int, int]:
        rows = [cells for line in lines for _, cells in Dialect(separator).rows([line])]
        long_enough = [cells for cells in rows if len(cells) >= width]
        fitting = [cells for cells in long_enough if filled_width(cells, width) == width]
        # Any separator that is absent gives one cell, and any title has many spaces.
        num_fitting = len(fitting) if width > 1 else 0
        num_cells = sum(map(len, rows)) if separator != " " else 0
        return num_fitting, num_cells

    return max(SEPARATORS, key=merit)
