"""Reads a text table, as people and programs save it, for a model.

The model settles what a table alone leaves open, such as its separator. If the model's schema has
names, the columns are found in the header. Otherwise they are matched by position. Whatever is
still ambiguous is an error, and whatever is skipped is reported.

Each cell becomes a reading: a label's code, or the number itself, or NaN if the cell is missing.
Throughout, `number` is a row's number in the file, from 1, and `place` a column's index, from 0.
"""

import array
import csv
import dataclasses
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jrbm.layers.states import first_fault
from jrbm.model.rbm import RBM
from jrbm.tables.columns import UNKNOWN, Column
from jrbm.tables.dialects import EMPTY_TEXT, SEPARATORS, Dialect, filled_width, find_separator
from jrbm.tables.encoding import Columns
from jrbm.tables.text import normalise_label, parse_number

# The separator and the header are looked for in so many lines.
_LINES_TO_SAMPLE = 50
_LONGEST_CELL = 2**31 - 1
_MOST_ROWS_IN_A_NOTE = 5
_HEADER_HINT = " If this row is a header, pass --header."
# A number such as 1,250 or 1.250, whose mark may be a decimal one or may group thousands.
_GROUPED_NUMBER = re.compile(r"\s*[+-]?[1-9]\d{0,2}([.,])\d{3}\s*")

# What a row of a file is taken for. All but data is skipped.
_RowKind = Literal["title", "header", "empty", "data"]


class CsvOptions(NamedTuple):
    """The command line's answers to what a file leaves open.

    Attributes:
        header: Whether the file has a header, or None to go by its looks.
        empty_rows: "skip", or "keep" for a row of empty cells that is as long as a row of data.
        handle_unknown: As in `Schema.log_marginal`.
    """

    header: bool | None
    empty_rows: str
    handle_unknown: str


class FileRows(NamedTuple):
    """The data in a file.

    Attributes:
        readings: A row of the schema's readings for each row of data, or of states if the model has
            no schema. NaN is a hole.
        numbers: The number of each row in the file, from 1.
        notes: What the user should be told, such as the rows that were skipped.
    """

    readings: np.ndarray
    numbers: np.ndarray
    notes: list[str]


class _Arrangement(NamedTuple):
    """Where the data stands in a file.

    Attributes:
        dialect: How its lines are cut into cells.
        length: The number of cells in a row.
        places: The cell of each of the model's columns, or None if they are matched by position.
        header_row: The number of the header, which is 0 if there is none. With None, the rows at
            the top are judged by their looks.
    """

    dialect: Dialect
    length: int
    places: list[int] | None
    header_row: int | None


def read_csv(path: Path, params: RBM, options: CsvOptions) -> FileRows:
    """Returns the rows of a UTF-8 text file, or raises a ValueError that names the bad place."""
    usual_limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            sample = list(itertools.islice(file, _LINES_TO_SAMPLE))
            return _CsvReader(params, options, sample).read(itertools.chain(sample, file))
    except UnicodeDecodeError:
        raise ValueError(
            "it is not UTF-8 text. Save it as 'CSV UTF-8', or as .npy with numpy.save."
        ) from None
    finally:
        csv.field_size_limit(usual_limit)


class _CsvReader:
    """One pass over a file, with what it has seen so far."""

    def __init__(self, params: RBM, options: CsvOptions, sample: list[str]) -> None:
        self.options = options
        self.layer = params.layer
        self.schema = params.schema
        self.columns: Columns
        if self.schema is None:  # Then every cell is a number: a category is given by its code.
            self.columns = [Column(i, "gaussian", "float64") for i in range(self.layer.num_columns)]
            self.real_places = np.flatnonzero(self.layer.layout.real).tolist()
        else:
            self.columns = self.schema.columns
            self.real_places = [i for i, column in enumerate(self.columns) if column.holds_numbers]
        self.label_places = [i for i, column in enumerate(self.columns) if not column.holds_numbers]
        has_names = self.schema is not None and self.schema.library != "numpy"
        self.arrangement = _arrange(self.columns, has_names, sample, options.header)

        self.row_numbers: list[int] = []
        self.skipped: dict[_RowKind, list[int]] = defaultdict(list)
        self.unknown_labels: list[str] = []  # where each stands
        self.num_spare: int | None = None  # the empty cells at the end of the first row of data
        self.marks = _NumberMarks()

    def read(self, lines: Iterable[str]) -> FileRows:
        # float32 holds any code, and halves the memory of a large table of them.
        values = array.array("d" if self.real_places else "f")
        for number, cells in self.arrangement.dialect.rows(lines, self._looks_like_data):
            is_empty = not any(map(str.strip, cells))
            kind = self._judge_empty(cells, number) if is_empty else self._judge(cells, number)
            if kind != "data":
                self.skipped[kind].append(number)
                continue
            if is_empty:
                values.extend([math.nan] * len(self.columns))
            else:
                values.extend(self._parse(self._select(cells, number), number))
            self.row_numbers.append(number)

        self.marks.check()
        readings = np.frombuffer(values, values.typecode).reshape(-1, len(self.columns))
        self._check_values(readings)
        return FileRows(readings, np.array(self.row_numbers), self._notes())

    # Which rows are data.

    @property
    def _is_at_top(self) -> bool:
        return not self.row_numbers and not self.skipped["header"]

    def _judge(self, cells: list[str], number: int) -> _RowKind:
        """Returns "title", "header" or "data" for a row that is not empty."""
        if not self._is_at_top:
            return "data"
        header_row = self.arrangement.header_row
        if header_row is None:
            return self._judge_by_looks(cells, number)
        if number == header_row:
            return "header"
        return "title" if number < header_row else "data"

    def _judge_by_looks(self, cells: list[str], number: int) -> _RowKind:
        """Judges a row at the top of a file in which no header was found by its names."""
        width = len(self.columns)
        values = [parse_number(cell) for cell in cells if cell.strip()]
        if all(value is None for value in values):
            return "header" if len(values) >= width else "title"
        if len(cells) < width and values[0] is None:
            return "title"
        # Programs number columns that have no names. But a row of 0 and 1 alone is data.
        counts_upward = values in (list(range(width)), list(range(1, width + 1)))
        if counts_upward and values[-1] not in (0, 1):
            if self.schema is None and not self.layer.is_valid(np.array(values)).all():
                return "header"
            if self.options.header is None:
                raise ValueError(
                    f"row {number} counts upward, so it is a header or a state that looks like "
                    "one. Pass --header or --no-header."
                )
        return "header" if self.options.header else "data"

    def _judge_empty(self, cells: list[str], number: int) -> _RowKind:
        """Returns "empty" or "data" for a row of empty cells."""
        length = self.arrangement.length
        is_above_header = number < (self.arrangement.header_row or 0)
        num_cells = max(len(cells), 1)  # A blank line is one empty cell.
        is_as_long_as_data = num_cells in (length, length + (self.num_spare or 0))
        is_kept = self.options.empty_rows == "keep" and is_as_long_as_data and not is_above_header
        return "data" if is_kept else "empty"

    def _looks_like_data(self, cells: list[str]) -> bool:
        """Whether a line inside a quoted cell is more likely a row than part of a note."""
        length = self.arrangement.length
        if len(cells) < length:
            return False
        if self.arrangement.places is None:
            return True
        if filled_width(cells, length) > length:
            return False
        chosen = [cells[place] for place in self.arrangement.places]
        are_numbers = all(parse_number(chosen[i]) is not None for i in self.real_places)
        codes = [_read_label(self.columns[i], chosen[i]) for i in self.label_places]
        return are_numbers and UNKNOWN not in codes

    # From a row's cells to its readings.

    def _select(self, cells: list[str], number: int) -> list[str]:
        """Returns the model's cells of a row, in the model's order."""
        length = self.arrangement.length
        places = self.arrangement.places
        has_extra_cells = filled_width(cells, length) > length
        if self.num_spare is None:
            self.num_spare = max(len(cells) - filled_width(cells, length), 0)
        if places is not None:
            if len(cells) >= length and not has_extra_cells:
                return [cells[place] for place in places]
            raise ValueError(
                f"row {number} has {len(cells)} columns, but {length} were expected. Give each "
                "row one cell for each column, and quote any cell that holds a separator."
            )

        # With no header to go by, a row that ends unlike the others may have its cells shifted.
        if len(cells) == length + self.num_spare and not has_extra_cells:
            return cells[:length]
        if len(cells) < length + self.num_spare:
            remedy = "Give each row one cell for each unit, empty if the unit is missing."
            if self.num_spare:
                remedy += " Earlier rows end with a separator."
        elif cells[-1].strip():
            remedy = "Remove any index or label column (in pandas, save with index=False)."
        else:
            remedy = "Remove any separator at the end of the line, and any index or label column."
        raise ValueError(
            f"row {number} has {len(cells)} columns, but the model has {length}. {remedy}"
        )

    def _parse(self, cells: list[str], number: int) -> list[float]:
        """Returns the readings of the model's cells."""
        texts = cells
        if self.arrangement.dialect.marks_empty_text:
            texts = [cell.replace(EMPTY_TEXT, "") for cell in cells]
        readings: list = list(map(parse_number, texts))
        for place in self.label_places:
            readings[place] = _read_label(self.columns[place], cells[place])
            if readings[place] == UNKNOWN:
                readings[place] = self._read_unknown(texts[place], number, place)
        if None in readings:
            place = readings.index(None)
            raise ValueError(
                f"{self._locate(texts[place], number, place)} is not a number. Use a number (a "
                "code for a category), or leave the cell empty if it is missing."
                + self._header_hint(self._is_at_top)
            )
        for place in self.real_places:
            text = texts[place]
            if _GROUPED_NUMBER.fullmatch(text):
                location = self._locate(text, number, place)
                self.marks.note_grouped(text, self.columns[place], location)
            else:
                self.marks.note_decimal(text)
        return readings

    def _read_unknown(self, label: str, number: int, place: int) -> float:
        if self.options.handle_unknown == "error":
            raise ValueError(f"row {number}: {self.columns[place].describe_unknown(label)}")
        self.unknown_labels.append(self._locate(label, number, place))
        return UNKNOWN if self.options.handle_unknown == "rare" else math.nan

    def _check_values(self, readings: np.ndarray) -> None:
        """Raises unless each number is finite, and with no schema a state of its column."""
        if self.schema is None:
            is_valid = np.asarray(self.layer.is_valid(readings)) | np.isnan(readings)
        else:
            is_valid = ~np.isinf(readings)
        if is_valid.all():
            return
        row, place = np.argwhere(~is_valid)[0].tolist()
        location = self._locate(f"{readings[row, place]:.8g}", self.row_numbers[row], place)
        if self.schema is not None:
            raise ValueError(f"{location} is not finite. Use a number, or leave the cell empty.")
        _, complaint = first_fault(self.layer, readings, is_valid, "data")
        hint = self._header_hint(is_first_row=row == 0)
        raise ValueError(f"{location} is outside the column's values. It {complaint}{hint}")

    # Messages.

    def _locate(self, cell: str, number: int, place: int) -> str:
        if self.arrangement.places is None:
            return f"row {number}, column {place + 1}: {cell[:40]!r}"
        return f"row {number}: {cell[:40]!r} in column {self.columns[place].name!r}"

    def _header_hint(self, is_first_row: bool) -> str:
        return _HEADER_HINT if is_first_row and self.arrangement.header_row is None else ""

    def _notes(self) -> list[str]:
        notes = []
        for kind in ("title", "empty"):
            if self.skipped[kind]:
                notes.append(_describe_skipped(kind, self.skipped[kind]))
        if self.skipped["header"] and self.arrangement.places is None:
            skipped = _describe_skipped("header", self.skipped["header"])
            notes.append(f"{skipped}; columns were matched by position, as the model has no names")
        if self.unknown_labels:
            notes.append(
                f"unknown labels scored as {self.options.handle_unknown}: "
                f"{len(self.unknown_labels)}, the first in {self.unknown_labels[0]}"
            )
        return notes


def _describe_skipped(kind: _RowKind, numbers: list[int]) -> str:
    listed = ", ".join(map(str, numbers[:_MOST_ROWS_IN_A_NOTE]))
    if len(numbers) > _MOST_ROWS_IN_A_NOTE:
        listed += f" and {len(numbers) - _MOST_ROWS_IN_A_NOTE} more"
    return f"skipped {kind} {'rows' if len(numbers) > 1 else 'row'} {listed}"


def _read_label(column: Column, cell: str) -> float:
    """Returns a code, NaN for a hole, or `UNKNOWN`. A label comes first: NA may be Namibia."""
    text = cell.replace(EMPTY_TEXT, "")
    is_blank = not cell.strip() and (not cell or cell not in column.labels)
    if is_blank:
        return math.nan
    code = column.code_of(text, is_from_text=True)
    if code != UNKNOWN:
        return code
    number = parse_number(text)
    return math.nan if number is not None and math.isnan(number) else UNKNOWN


# Finding the separator and the header.


class _Header(NamedTuple):
    """A row that may be the header: how it was cut, its number in the file, and its cells."""

    dialect: Dialect
    number: int
    cells: list[str]


def _arrange(
    columns: Columns, has_names: bool, sample: list[str], has_header: bool | None
) -> _Arrangement:
    """Returns the arrangement that the first lines of a file show."""
    if has_names and has_header is not False:
        return _arrange_by_header(columns, sample)
    dialect = _dialect_for(columns, find_separator(sample, len(columns)))
    # A row of labels looks like a header, so with names the user's word is final.
    return _Arrangement(dialect, len(columns), None, header_row=0 if has_names else None)


def _dialect_for(columns: Columns, separator: str) -> Dialect:
    words = [word for column in columns for word in (column.name, *column.labels)]
    keeps_spaces = any(isinstance(word, str) and word.startswith(" ") for word in words)
    return Dialect(separator, keeps_spaces, marks_empty_text="" in words)


def _arrange_by_header(columns: Columns, sample: list[str]) -> _Arrangement:
    """Takes for the header the first row that has the most names, under any separator."""
    names = [column.name for column in columns]
    wanted = set(map(normalise_label, names))
    best: _Header | None = None
    most_names = 0
    for separator in SEPARATORS:
        dialect = _dialect_for(columns, separator)
        for number, cells in dialect.rows(sample):
            num_names = len(wanted & set(map(normalise_label, cells)))
            if num_names > most_names:
                best = _Header(dialect, number, cells)
                most_names = num_names
    if best is None:
        raise ValueError(
            f"it has no header with the model's columns, {names[:8]}. Add one, or pass --no-header "
            "to match them by position."
        )
    places = [_place_in_header(name, best.cells, best.number) for name in names]
    return _Arrangement(best.dialect, filled_width(best.cells, 1), places, best.number)


def _place_in_header(name: Hashable, cells: list[str], number: int) -> int:
    places = [place for place, cell in enumerate(cells) if cell == str(name)]
    if not places:
        key = normalise_label(name)
        places = [place for place, cell in enumerate(cells) if normalise_label(cell) == key]
    if len(places) != 1:
        raise ValueError(
            f"its header, in row {number}, has {len(places) or 'no'} columns named {name!r}. It "
            "needs one, with empty cells where the value is unknown."
        )
    return places[0]


# Telling decimal marks from thousands marks.


@dataclasses.dataclass
class _NumberMarks:
    """What a file's numbers have shown about its points and commas.

    Attributes:
        decimal: The marks that some number uses where they cannot group thousands.
        grouped: For each mark, the first place where it might.
        suspect: For each mark, the first place where the column suggests that it does.
    """

    decimal: set[str] = dataclasses.field(default_factory=set)
    grouped: dict[str, str] = dataclasses.field(default_factory=dict)
    suspect: dict[str, str] = dataclasses.field(default_factory=dict)

    def note_decimal(self, cell: str) -> None:
        """Notes the mark, if any, of a number in which it cannot group thousands."""
        if "," in cell:
            self.decimal.add(",")
        elif "." in cell:
            self.decimal.add(".")

    def note_grouped(self, cell: str, column: Column, location: str) -> None:
        """Notes a number such as 1.250, and refuses it if its column rules out a decimal mark."""
        mark = "," if "," in cell else "."
        self.grouped.setdefault(mark, location)
        as_decimal = float(cell.replace(",", "."))
        is_whole = _holds_whole_numbers(column)
        suits_decimal = column.reach.contains(as_decimal)
        suits_thousands = column.usual_range.contains(round(1000 * as_decimal))
        if is_whole and (as_decimal % 1 or (suits_thousands and not suits_decimal)):
            raise ValueError(_describe_doubtful_mark(location))
        if suits_thousands and (is_whole or not suits_decimal):
            self.suspect.setdefault(mark, location)

    def check(self) -> None:
        """Raises if a mark was read as a decimal one, and the file does not bear that out."""
        if "," in self.decimal:
            location = self.grouped.get(".")
        elif "," in self.grouped:
            location = self.grouped[","]
        else:
            location = None if "." in self.decimal else self.suspect.get(".")
        if location is not None:
            raise ValueError(_describe_doubtful_mark(location))


def _holds_whole_numbers(column: Column) -> bool:
    if column.labels:
        return all(isinstance(label, int) for label in column.labels)
    return column.num_nodes > 0 or column.dtype.lower().startswith(("int", "uint"))


def _describe_doubtful_mark(location: str) -> str:
    return (
        f"{location} may have a decimal mark or a thousands separator. Save the numbers with a "
        "decimal point, and no separator."
    )
