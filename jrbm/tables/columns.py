"""One named column of a table: how its cells become a model's states, and come back.

    cells --read--> readings --encode--> states --decode--> cells

A reading is a label's code, or in a column of numbers the number itself. NaN is a hole, and
`UNKNOWN` is a label that training never saw. A column has one state in the model, or two if it has
spikes, which are values that it often takes exactly. Then the first is a flag, which is 0 unless
the cell is a spike, and the second is the number, warped to be more nearly Gaussian.

A number that the column cannot hold, such as a negative count, is called odd.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from jrbm.tables.frames import Cells, NewCells
from jrbm.tables.support import (
    RARE_SHARE,
    Interval,
    Support,
    find,
    find_evidence_range,
    find_reach,
    find_usual_range,
    log_odd_share,
)
from jrbm.tables.text import fold_text, normalise_label, parse_number
from jrbm.tables.transforms import Warp

Kind = Literal["binary", "categorical", "gaussian"]
UNKNOWN = -1


class Encoded(NamedTuple):
    """Some rows as the model sees them.

    Attributes:
        states: Shaped `(rows, columns in the model)`, with NaN at each hole.
        log_correction: What to add to each row's log p for a score in the table's own units: the
            warps' log slopes, and the cost of any odd number or unknown label.
    """

    states: np.ndarray
    log_correction: np.ndarray


@dataclasses.dataclass(frozen=True)
class Column:
    """How one column is modelled.

    Attributes:
        name: Its name in a frame, or its position in an array.
        kind: The kind of unit that stands for it.
        dtype: Its dtype, as its own library spells it.
        labels: The label of each code. In a column of a few numbers, they are those numbers.
        warp: The map from a Gaussian column's numbers to its states.
        support: The values that a column of numbers keeps to, or None if it keeps to none.
    """

    name: Hashable
    kind: Kind
    dtype: str
    labels: tuple[Any, ...] = ()
    warp: Warp = dataclasses.field(default_factory=Warp)
    support: Support | None = None

    @property
    def holds_numbers(self) -> bool:
        """Whether its readings are numbers, and not codes."""
        return self.kind == "gaussian" or self.support is not None

    @property
    def spikes(self) -> tuple[float, ...]:
        """The numbers that it often takes exactly, in order."""
        return () if self.support is None else self.support.spikes

    @property
    def num_nodes(self) -> int:
        """The number of points at which a whole number's mass is summed, or 0 if it has none."""
        return 0 if self.support is None else self.support.nodes

    @property
    def parts(self) -> list[tuple[Kind, int]]:
        """The kind and the number of labels of each of its columns in the model."""
        value = (self.kind, len(self.labels))
        if not self.spikes:
            return [value]
        flag_kind: Kind = "binary" if len(self.spikes) == 1 else "categorical"
        return [(flag_kind, 1 + len(self.spikes)), value]

    @functools.cached_property
    def reach(self) -> Interval:
        """The numbers that the model itself scores. Any beyond them are odd."""
        if self.support is None:
            return Interval(-math.inf, math.inf)
        if self.labels:
            return Interval(self.support.low, self.support.high)
        return find_reach(self.support, self.warp)

    @functools.cached_property
    def usual_range(self) -> Interval:
        """The numbers that samples and fills keep to, apart from the spikes."""
        return self.reach if self.support is None else find_usual_range(self.support, self.reach)

    @functools.cached_property
    def evidence_range(self) -> Interval:
        """The numbers that are trained on or conditioned on as they are, apart from the spikes."""
        if self.support is None:
            return self.usual_range
        return find_evidence_range(self.support, self.usual_range, self.warp)

    def __str__(self) -> str:
        if self.support is None:
            return f"warped {self.kind}" if self.warp.width else self.kind
        if self.labels == (0, 1):
            return "binary"
        if len(self.labels) == 1:
            return f"constant {self.labels[0]:g}"
        if self.labels:
            return f"one of {len(self.labels)} values"
        return _describe_range(self.support, self.warp)

    # From cells to readings.

    def read(self, cells: Cells) -> np.ndarray:
        """Returns a reading for each cell."""
        if len(cells.known):
            check_cell_kind(self.name, cells)
        if self.holds_numbers:
            known = read_numbers(self.name, cells, parses_text=bool(self.labels))
        else:
            labels = cells.known.tolist()
            codes = {label: self.code_of(label) for label in set(labels)}
            known = np.array([codes[label] for label in labels], float)
        readings = np.full(len(cells.holes), math.nan, known.dtype)
        readings[~cells.holes] = known
        return readings

    def code_of(self, label: Hashable, *, is_from_text: bool = False) -> int:
        """Returns a label's code, or `UNKNOWN`.

        A frame's reader turns "1" into 1, or 1 into "1", according to the other cells. So text and
        numbers match in any notation. Two texts match in any letter case and with any outer spaces,
        and in any notation too if `is_from_text` says that the label comes from a text file.
        """
        if label in self._codes:
            return self._codes[label]
        if isinstance(label, str) and isinstance(self.labels[0], str) and not is_from_text:
            return self._codes_by_text.get(fold_text(label), UNKNOWN)
        return self._codes_by_key.get(_label_key(label), UNKNOWN)

    def describe_unknown(self, label: Hashable) -> str:
        """Returns the message for a label that the column does not have."""
        known = [repr(known_label)[:30] for known_label in self.labels[:8]]
        if len(self.labels) > 8:
            known.append("...")
        remedy = "name the column in real=" if self.labels == (0, 1) else "include it"
        return (
            f"{repr(label)[:60]} is an unknown category of column {self.name!r}, which has "
            f"{', '.join(known)}. Correct it, make it a missing value, or train again and {remedy}."
        )

    @functools.cached_property
    def _codes(self) -> dict[Hashable, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @functools.cached_property
    def _codes_by_key(self) -> dict[Hashable, int]:
        return _codes_by(map(_label_key, self.labels))

    @functools.cached_property
    def _codes_by_text(self) -> dict[Hashable, int]:
        return _codes_by(fold_text(str(label)) for label in self.labels)

    # From readings to states.

    def encode(self, readings: np.ndarray, offsets: np.ndarray | float = 0.0) -> np.ndarray:
        """Returns states to train on or condition on, shaped `(rows, parts)`.

        An odd number counts as the nearest one in the usual range, and an unknown label as a hole.
        `offsets`, between -0.5 and 0.5, move whole numbers within their cells.
        """
        limits = self.evidence_range
        if self.spikes:
            # A number that lies past an outer spike is nearest to that spike.
            values = [*limits, *self.spikes]
            readings = np.clip(readings, min(values), max(values))
        return self._encode(readings, offsets, limits).states

    def encode_for_score(self, readings: np.ndarray, offsets: np.ndarray | float = 0.0) -> Encoded:
        """As `encode`, but numbers go as far as the reach, and the score's correction comes too."""
        return self._encode(readings, offsets, self.reach)

    def nearest(self, numbers: np.ndarray, limits: Interval) -> np.ndarray:
        """Returns the nearest value that the column can hold, for each number."""
        if self.support is None:
            return numbers
        if not self.labels:
            return self.support.nearest(numbers, limits)
        values = np.sort(np.array(self.labels, np.longdouble))
        midpoints = values[1:] / 2 + values[:-1] / 2
        places = np.searchsorted(midpoints, numbers)
        is_kept = np.isnan(numbers) | (find(self.labels, numbers) >= 0)
        return numbers if is_kept.all() else np.where(is_kept, numbers, values[places])

    def are_odd(self, readings: np.ndarray, limits: Interval | None = None) -> np.ndarray:
        """Returns whether each reading is a number that the column cannot hold.

        `limits` takes the place of the reach.
        """
        if self.support is None:
            return np.zeros(len(readings), bool)
        if self.labels:
            return ~np.isnan(readings) & (find(self.labels, readings) < 0)
        return abs(self.nearest(readings, limits or self.reach) - readings) > 0

    def _encode(
        self, readings: np.ndarray, offsets: np.ndarray | float, limits: Interval
    ) -> Encoded:
        """Encodes readings. A number outside `limits` counts as the nearest one, and is odd."""
        if not self.holds_numbers:
            is_unknown = readings == UNKNOWN
            codes = np.where(is_unknown, math.nan, readings).astype(float)
            return Encoded(codes[:, None], np.where(is_unknown, math.log(RARE_SHARE), 0))

        nearest = self.nearest(readings, limits)
        distances = abs(readings - nearest)
        is_odd = distances > 0
        if self.labels:
            codes = np.where(np.isnan(readings), math.nan, find(self.labels, nearest))
            encoded = Encoded(codes[:, None], np.zeros(len(readings)))
        else:
            encoded = self._encode_range(nearest, offsets, is_odd)
        if is_odd.any():
            encoded.log_correction[is_odd] += log_odd_share(distances[is_odd], self._odd_scale)
        return encoded

    def _encode_range(
        self, numbers: np.ndarray, offsets: np.ndarray | float, is_odd: np.ndarray
    ) -> Encoded:
        """Encodes numbers that the column can hold. `is_odd` marks the stand-ins for others."""
        support = self.support
        is_hole = np.isnan(numbers)
        flags = 1 + find(self.spikes, numbers)
        is_warped = ~is_hole & (flags == 0)
        if support is not None and support.is_whole:
            numbers = support.close_gaps(numbers) + offsets

        states = np.full(len(numbers), math.nan)
        states[is_warped] = self.warp.apply(numbers[is_warped])
        log_slopes = np.zeros(len(numbers))
        log_slopes[is_warped] = self.warp.log_slope(numbers[is_warped])
        if support is not None and not support.is_whole:
            # Beside a bound the warp is steep without limit. An odd number gains nothing from that.
            seen = np.clip(numbers[is_odd], support.low, support.high)
            log_slopes[is_odd] = np.minimum(log_slopes[is_odd], self.warp.log_slope(seen))

        if not self.spikes:
            return Encoded(states[:, None], log_slopes)
        return Encoded(np.stack([np.where(is_hole, math.nan, flags), states], axis=1), log_slopes)

    @property
    def _odd_scale(self) -> float:
        """The unit of an odd number's distance. Where scores are masses, it is at most 1."""
        span = 0 if self.support is None else self.support.high - self.support.low
        if self.labels or self.num_nodes:
            span = min(span, 1)
        return span or 1

    # From states to cells.

    def decode(self, states: np.ndarray) -> NewCells:
        """Returns the cells for states shaped `(rows, parts)`. Codes and flags are rounded."""
        if self.kind != "gaussian":
            codes = states[:, 0].tolist()
            labels = [None if math.isnan(code) else self.labels[round(code)] for code in codes]
            return NewCells(labels, self.dtype, self.labels)

        numbers = self.warp.invert(states[:, -1])
        if self.support is not None:
            numbers = self.usual_range.clip(self.support.reopen_gaps(numbers))
        for flag, spike in enumerate(self.spikes, 1):
            numbers[states[:, 0].round() == flag] = spike
        rounded = numbers.astype(float)
        values = rounded.tolist()
        for row in np.flatnonzero(np.isnan(rounded)):
            values[row] = None
        # float64 would round these, and an integer dtype of up to 128 bits can hold them.
        for row in np.flatnonzero((abs(rounded) >= 2**53) & (abs(rounded) < 2**127)):
            values[row] = int(numbers[row])
        return NewCells(values, self.dtype, ())


def _describe_range(support: Support, warp: Warp) -> str:
    """Returns words such as "warped gaussian from 0 or exactly 0"."""
    has_bounds = warp.lower is not None or warp.upper is not None
    words = ["whole" if support.is_whole else "gaussian"]
    if warp.width or (has_bounds and not support.is_whole):
        words.insert(0, "warped")
    # A whole column's bounds lie half a cell outside its values.
    inset = 0.5 if support.is_whole else 0
    if warp.lower is not None:
        least = support.reopen_gaps(np.array(warp.lower + inset))
        words.append(f"from {float(least):g}")
    if warp.upper is not None:
        greatest = support.reopen_gaps(np.array(warp.upper - inset))
        words.append(f"to {float(greatest):g}")
    words.extend(f"or exactly {spike:g}" for spike in support.spikes)
    return " ".join(words)


def _codes_by(keys: Iterable[Hashable]) -> dict[Hashable, int]:
    """Returns the code for the key of each label. A key that two share stands for neither."""
    codes: dict[Hashable, int] = {}
    for code, key in enumerate(keys):
        codes[key] = UNKNOWN if key in codes else code
    return codes


def _label_key(label: Hashable) -> Hashable:
    """Normalises a label, and rounds a fraction to float32, as a file may hold no more digits."""
    key = normalise_label(label)
    if isinstance(key, float) and abs(key) < 2**24 and key % 1:
        return float(np.float32(key))
    return key


def check_cell_kind(name: Hashable, cells: Cells) -> None:
    """Raises unless the cells are numbers or labels."""
    if cells.kind not in ("number", "boolean", "text"):
        raise ValueError(
            f"Column {name!r} holds {cells.kind} values, which are neither numbers nor labels. "
            "Convert it to one of those (a date to its day of the year, say), or leave it out with "
            f"ignore=[{name!r}]."
        )


def read_numbers(name: Hashable, cells: Cells, *, parses_text: bool = False) -> np.ndarray:
    """Returns the known cells in float64, or in wider floats if that would round whole numbers."""
    known = cells.known
    if known.dtype == object:
        known = np.array([_as_number(name, cell, parses_text) for cell in known], np.longdouble)
    numbers = known.astype(float)
    if np.isinf(numbers).any():
        row = np.flatnonzero(~cells.holes)[np.isinf(numbers).argmax()]
        raise ValueError(
            f"Column {name!r} holds an infinity, in row {row}. Replace it with a number, or make "
            "it a missing value."
        )
    may_be_rounded = known.dtype.kind != "f" or known.itemsize > 8
    if may_be_rounded and (abs(numbers) >= 2**53).any():
        return known.astype(np.longdouble)
    return numbers


def _as_number(name: Hashable, cell: str | float, parses_text: bool) -> float:
    number = parse_number(cell) if parses_text and isinstance(cell, str) else cell
    if number is None or isinstance(number, str):
        raise ValueError(
            f"Column {name!r} holds {repr(cell)[:60]}, but was trained as numbers. Convert it to a "
            "numeric dtype, with NaN or null for a hole."
        )
    return number if isinstance(number, int) else float(number)
