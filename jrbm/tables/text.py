"""Lines of text, cut into cells, and what a cell stands for."""

import csv
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

SEPARATORS = ",\t;| "
_WORDS = dict.fromkeys(["", "?", "na", "n/a", "#n/a", "null"], math.nan) | {"true": 1, "false": 0}
# Stands for a cell of two quotes, which `csv` reads as an empty one.
EMPTY_TEXT = "\ue000"


@functools.lru_cache(maxsize=4096)
def number_in(cell: str) -> float | None:
    """NaN for a missing value, and None for any other word. A whole number keeps every digit."""
    text = cell.strip().lower()
    if text in _WORDS or "_" in text:
        return _WORDS.get(text)
    try:
        # A comma can be left in a cell only as a decimal mark.
        return (
            int(text)
            if text.lstrip("+-").isdecimal() and len(text) < 40
            else float(text.replace(",", "."))
        )
    except ValueError:
        return None


def loosely(label: Any) -> Any:
    """The same for labels that differ only in case, in spaces around them, or in notation."""
    number = number_in(text := str(label))
    return text.strip().casefold() if number is None or math.isnan(number) else number


class Dialect(NamedTuple):
    separator: str
    keeps_spaces: bool = False
    marks_empty_text: bool = False

    def split(self, lines: Iterable[str]) -> Any:
        if self.separator == " ":
            lines = (line.strip() + "\n" for line in lines)
        if self.marks_empty_text:
            mark = re.escape(self.separator)
            quotes = re.compile(f'(?<![^{mark}])""(?![^{mark}\r\n])')
            lines = (quotes.sub(f'""{EMPTY_TEXT}', line) for line in lines)
        skips = self.separator == " " or not self.keeps_spaces
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=skips)

    def read(
        self, lines: Iterable[str], is_row: Callable[[list[str]], bool] | None = None
    ) -> Iterator[tuple[int, list[str]]]:
        """Rows, numbered from 1. A quoted cell may span lines, unless one of them `is_row`."""
        reader, line = self.split(lines), 1
        remedy = "Remove the stray quote, or close it on its own line."
        try:
            for number, cells in enumerate(reader, 1):
                if is_row and reader.line_num > line:
                    inner = self.separator.join(cells).splitlines()[1:]
                    if any(is_row(each.split(self.separator)) for each in inner):
                        raise ValueError(
                            f"a quote that opens on line {line} runs to line {reader.line_num}, "
                            f"and would swallow the rows between. {remedy}"
                        )
                yield number, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {line} cannot be read: {error}. {remedy}") from None


def filled_width(cells: list[str], least: int) -> int:
    """The number of cells, less the empty ones at the end, but at least `least`."""
    return next((n for n in range(len(cells), least, -1) if cells[n - 1].strip()), least)


def separator_for(lines: list[str], width: int) -> str:
    """The one that gives the most lines the model's width, or failing that the most cells."""

    def merit(separator: str) -> tuple[int, int]:
        rows = [cells for line in lines for _, cells in Dialect(separator).read([line])]
        fitting = sum(len(cells) >= width == filled_width(cells, width) for cells in rows)
        return fitting * (width > 1), sum(map(len, rows)) * (separator != " ")

    return max(SEPARATORS, key=merit)
