"""Lines of text, cut into cells."""

import csv
from collections.abc import Iterable, Iterator

SEPARATORS = ",\t;| "


def split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    lines = (line.strip() + "\n" for line in lines) if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def filled_width(cells: list[str], least: int) -> int:
    """The number of cells, less the empty ones at the end, but at least `least`."""
    return next((n for n in range(len(cells), least, -1) if cells[n - 1].strip()), least)


def separator_for(lines: list[str], width: int) -> str:
    """The one that gives the most lines the model's width, or failing that the most cells."""

    def merit(separator: str) -> tuple[int, int]:
        rows = [cells for line in lines for _, cells in read([line], separator, None)]
        fitting = sum(len(cells) >= width == filled_width(cells, width) for cells in rows)
        return fitting * (width > 1), sum(map(len, rows)) * (separator != " ")

    return max(SEPARATORS, key=merit)


def read(
    lines: Iterable[str], separator: str, width: int | None
) -> Iterator[tuple[int, list[str]]]:
    """Rows, numbered from 1. A quoted cell may span lines, unless it seems to hold rows."""
    reader, line = split(lines, separator), 1
    remedy = "Remove the stray quote, or close it on its own line."
    try:
        for number, cells in enumerate(reader, 1):
            last = reader.line_num  # type: ignore[attr-defined]
            if width and last > line:
                spanning = "".join(cell for cell in cells if "\n" in cell or "\r" in cell)
                if spanning.count(separator) >= width - 1:
                    raise ValueError(
                        f"a quote that opens on line {line} runs to line {last}, and would swallow "
                        f"the rows between. {remedy}"
                    )
            yield number, cells
            line = last + 1
    except csv.Error as error:
        raise ValueError(f"line {line} cannot be read: {error}. {remedy}") from None
