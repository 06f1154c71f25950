"""One named column of a table: how its values become states, and come back."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jrbm.tables.frames import Cells, Values
from jrbm.tables.support import Support, around, few_values, find, infer_range
from jrbm.tables.text import loosely, number_in
from jrbm.tables.warps import Warp, choose_warp

# Text is taken for a name or a note when it has more values than this, in that share of its rows.
_FEW_LABELS, _MOST_NEW = 10, 0.8


class Encoded(NamedTuple):
    states: np.ndarray  # (rows, parts), with NaN at each hole
    log_jacobian: np.ndarray  # for a stray, its whole log density


def _in_single(label: Any) -> Any:
    """A fraction as float32 would hold it, since a file has only its shortest digits."""
    is_fraction = isinstance(label, float) and abs(label) < 2**24 and label % 1 != 0
    return float(np.float32(label)) if is_fraction else label


@dataclasses.dataclass(frozen=True)
class Column:
    """Its readings are codes, or for a column of numbers the numbers. NaN is a hole."""

    name: Any
    kind: str  # "binary", "categorical" or "gaussian"
    dtype: str
    labels: tuple[Any, ...] = ()  # one for each code
    warp: Warp = dataclasses.field(default_factory=Warp)
    support: Support | None = None

    @property
    def holds_numbers(self) -> bool:
        return self.kind == "gaussian" or self.support is not None

    @property
    def spikes(self) -> tuple[float, ...]:
        return self.support.spikes if self.support else ()

    @property
    def parts(self) -> list[tuple[str, int]]:
        """The kind and the labels of each of its columns in a model. A first one flags spikes."""
        flags = [("binary" if len(self.spikes) == 1 else "categorical", 1 + len(self.spikes))]
        return flags * bool(self.spikes) + [(self.kind, len(self.labels))]

    def __str__(self) -> str:
        if self.support is not None and self.labels:
            listed = (
                f"{self.labels[0]:g}"
                if len(self.labels) == 1
                else f"one of {len(self.labels)} values"
            )
            return (
                "binary"
                if self.labels == (0, 1)
                else "constant " * (len(self.labels) == 1) + listed
            )
        is_whole, warp = self.support is not None and self.support.nodes > 0, self.warp
        is_warped = bool(warp.width) or (not is_whole and (warp.lower, warp.upper) != (None, None))
        words = ["warped"] * is_warped + ["whole" if is_whole else self.kind]
        for word, end, side in ("from", warp.lower, 0.5), ("to", warp.upper, -0.5):
            if end is not None and self.support is not None:
                words.append(
                    f"{word} {float(self.support.from_line(np.array(end + side * is_whole))):g}"
                )
        return " ".join(words + [f"or exactly {spike:g}" for spike in self.spikes])

    @functools.cached_property
    def codes(self) -> dict[Any, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @functools.cached_property
    def loose_codes(self) -> dict[Any, int | None]:
        """For a label in another case or notation. None is one that could be either of two."""
        found: dict[Any, int | None] = {}
        for label, code in self.codes.items():
            key = _in_single(loosely(label))
            found[key] = None if key in found else code
        return found

    def unknown(self, value: Any) -> str:
        known = ", ".join(repr(label)[:30] for label in self.labels[:8])
        remedy = "name the column in real=" if self.labels == (0, 1) else "include it"
        return (
            f"{repr(value)[:60]} is an unknown category of column {self.name!r}, which has {known}"
            f"{', ...' * (len(self.labels) > 8)}. Correct it, make it a missing value, or train "
            f"again and {remedy}."
        )

    def code_of(self, value: Any, *, is_text: bool = False) -> int | None:
        """A reader turns "1" into 1, or 1 into "1", according to the other cells."""
        code = self.codes.get(value)
        if code is None and (
            is_text or not (isinstance(value, str) and isinstance(self.labels[0], str))
        ):
            return self.loose_codes.get(_in_single(loosely(value)))
        return code

    def read(self, cells: Cells, allows_unknown: bool = False) -> np.ndarray:
        """The readings. An unknown label may be taken for a hole."""
        if len(cells.known):
            _check_kind(self.name, cells)
        if self.holds_numbers:
            known = _numbers(self.name, cells, reads_text=bool(self.labels))
        else:
            values = cells.known.tolist()
            codes = {value: self.code_of(value) for value in set(values)}
            if None in codes.values() and not allows_unknown:
                raise ValueError(self.unknown(next(x for x in values if codes[x] is None)))
            known = np.array([codes[value] for value in values], float)
        readings = np.full(len(cells.holes), math.nan, known.dtype)
        readings[~cells.holes] = known
        return readings

    def is_doubtful(self, readings: np.ndarray) -> np.ndarray:
        """Numbers that the model is asked about, though they lie past all that training saw."""
        if self.support is None or self.labels:
            return np.zeros(len(readings), bool)
        is_past = (readings < self.support.low) | (readings > self.support.high)
        return is_past & self.support.is_inside(readings) & (find(self.spikes, readings) < 0)

    def encode(self, readings: np.ndarray, offsets: Any = 0.0, doubts: bool = False) -> Encoded:
        """`offsets` move whole numbers in their cells. With `doubts`, doubtful ones are strays."""
        support, logs = self.support, np.zeros(len(readings))
        if not self.holds_numbers:
            return Encoded(readings.astype(float)[:, None], logs)
        codes = find(self.labels or self.spikes, readings)
        inside = (
            ~np.isnan(readings) if support is None else support.is_inside(readings) & (codes < 0)
        )
        inside &= not self.labels and ~(doubts & self.is_doubtful(readings))
        if support is not None:
            strays = ~np.isnan(readings) & ~inside & (codes < 0)
            logs[strays] = support.log_stray(readings[strays], bool(self.labels))
            readings = support.on_line(readings) + (support.nodes > 0) * offsets
        if self.labels:
            return Encoded(np.where(codes < 0, math.nan, codes)[:, None], logs)
        states = np.full(len(readings), math.nan)
        states[inside], logs[inside] = (
            self.warp.apply(readings[inside]),
            self.warp.log_slope(readings[inside]),
        )
        flags = [np.where(inside | (codes >= 0), codes + 1, math.nan)] * bool(self.spikes)
        return Encoded(np.stack([*flags, states], axis=1), logs)

    def decode(self, states: np.ndarray) -> Values:
        """From its parts' states. A flag that lies between two codes takes the nearer."""
        if self.kind != "gaussian":
            values = [None if x != x else self.labels[round(x)] for x in states[:, 0].tolist()]
            return Values(values, self.dtype, self.labels)
        with np.errstate(over="ignore"):
            numbers = self.warp.undo(states[:, -1])
        numbers = numbers if self.support is None else self.support.from_line(numbers)
        for code, spike in enumerate(self.spikes, 1):
            numbers[states[:, 0].round() == code] = spike
        is_huge = (abs(numbers) > 2**53) & (abs(numbers) < 2**127)
        values = [None if x != x else x for x in numbers.astype(float).tolist()]
        for row in np.flatnonzero(is_huge):
            values[row] = int(numbers[row])
        return Values(values, self.dtype, ())


def _numbers(name: Any, cells: Cells, reads_text: bool = False) -> np.ndarray:
    """The known cells, in float64 unless that would round whole numbers."""
    known = cells.known
    if known.dtype == object:
        each: list[Any] = [number_in(x) if isinstance(x, str) and reads_text else x for x in known]
        if bad := [x for x, own in zip(known, each, strict=True) if isinstance(own, str | None)]:
            raise ValueError(
                f"Column {name!r} holds {repr(bad[0])[:60]}, but was trained as numbers. Convert "
                "it to a numeric dtype, with NaN or null for a hole."
            )
        known = np.array([x if isinstance(x, int) else float(x) for x in each], np.longdouble)
    is_wide = known.dtype.kind != "f" or known.itemsize > 8
    numbers = known.astype(float)
    if np.isinf(numbers).any():
        row = np.flatnonzero(~cells.holes)[np.isinf(numbers).argmax()]
        raise ValueError(
            f"Column {name!r} holds an infinity, in row {row}. Replace it with a number, or make "
            "it a missing value."
        )
    return known.astype(np.longdouble) if is_wide and (abs(numbers) >= 2**53).any() else numbers


def _check_kind(name: Any, cells: Cells) -> None:
    if cells.kind not in ("number", "boolean", "text"):
        raise ValueError(
            f"Column {name!r} holds {cells.kind} values, which are neither numbers nor labels. "
            "Convert it to one of those (a date to its day of the year, say), or leave it out with "
            f"ignore=[{name!r}]."
        )


def _check_text(name: Any, labels: Sequence[Any], count: int) -> None:
    if len(labels) <= _FEW_LABELS:
        return
    leave = f"leave it out with ignore=[{name!r}], or insist with categorical=[{name!r}]."
    words = [label for label in labels if isinstance(loosely(label), str)]
    if 0 < len(words) <= len(labels) // _FEW_LABELS:
        raise ValueError(
            f"Column {name!r} is text, but holds numbers apart from {words[0]!r}. Read that as a "
            f"missing value (na_values= in pandas, null_values= in polars), {leave}"
        )
    if len(labels) > _MOST_NEW * count:
        raise ValueError(
            f"Column {name!r} has {len(labels)} different values in {count} rows, so it is a name "
            f"or a note, and no category. Group its values, convert it to numbers, {leave}"
        )


def is_flags(cells: Cells) -> bool:
    return cells.kind == "number" and bool(((cells.known == 0) | (cells.known == 1)).all())


def flag_column(name: Any, dtype: str, with_support: bool) -> Column:
    return Column(
        name, "binary", dtype, (0, 1), support=around(np.arange(2)) if with_support else None
    )


def _column_of_numbers(
    name: Any, cells: Cells, is_named: bool, may_bend: bool, with_support: bool
) -> Column:
    numbers = _numbers(name, cells)
    if not is_named and is_flags(cells) and numbers.min() < numbers.max():
        return flag_column(name, cells.dtype, with_support)
    if not with_support:
        return Column(name, "gaussian", cells.dtype, warp=choose_warp(numbers, may_bend))
    if is_named or (values := few_values(numbers)) is None:
        support, warp = infer_range(numbers, may_bend, is_named)
        return Column(name, "gaussian", cells.dtype, warp=warp, support=support)
    labels = tuple(int(x) if x == np.rint(x) and abs(x) < 2**127 else float(x) for x in values)
    kind = "binary" if len(labels) == 2 else "categorical"
    return Column(name, kind, cells.dtype, labels, support=around(values))


def infer_column(
    name: Any, cells: Cells, kind: str | None, may_bend: bool, with_support: bool
) -> Column:
    """`kind` is the one that was asked for, if any."""
    _check_kind(name, cells)
    if not len(cells.known):
        raise ValueError(
            f"Column {name!r} has no values. Fill it in, or leave it out with ignore=[{name!r}]."
        )
    if kind == "gaussian" or (kind is None and cells.kind == "number"):
        return _column_of_numbers(name, cells, kind is not None, may_bend, with_support)
    if kind is None and cells.kind == "boolean":
        return Column(name, "binary", cells.dtype, (False, True))
    labels = cells.categories
    if labels is None:
        labels = sorted(set(cells.known.tolist()), key=lambda x: (isinstance(x, str), x))
        if kind is None:
            _check_text(name, labels, len(cells.known))
    return Column(name, "categorical", cells.dtype, tuple(labels))
