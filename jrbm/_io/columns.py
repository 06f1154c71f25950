"""One named column of a table: how its values become states, and come back."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jrbm._io.warps import Warp, choose_warp
from jrbm._io.words import loosely

# Text is taken for a name or a note when it has more values than this, in that share of its rows.
_FEW_LABELS, _MOST_NEW = 10, 0.8


class Cells(NamedTuple):
    """A column as its table holds it."""

    values: np.ndarray  # float64, or objects with None at each hole
    kind: str  # "number", "boolean", "text", or the name of a dtype that is none of them
    dtype: str  # as its own library spells it
    categories: Sequence[Any] | None = None  # those that the dtype declares


@dataclasses.dataclass(frozen=True)
class Column:
    name: Any
    kind: str  # "binary", "categorical" or "gaussian"
    dtype: str
    labels: tuple[Any, ...] = ()  # one for each code
    warp: Warp = dataclasses.field(default_factory=Warp)

    @functools.cached_property
    def codes(self) -> dict[Any, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @functools.cached_property
    def loose_codes(self) -> dict[Any, int | None]:
        """For a label in another case or notation. None is one that could be either of two."""
        found: dict[Any, int | None] = {}
        for label, code in self.codes.items():
            found[loosely(label)] = None if loosely(label) in found else code
        return found

    def unknown(self, value: Any) -> str:
        known = ", ".join(repr(label)[:30] for label in self.labels[:8])
        remedy = "name the column in real=" if self.labels == (0, 1) else "include it"
        return (
            f"{repr(value)[:60]} is an unknown category of column {self.name!r}, which has {known}"
            f"{', ...' * (len(self.labels) > 8)}. Correct it, make it a missing value, or train "
            f"again and {remedy}."
        )

    def _code(self, value: Any) -> float:
        if value is None or value != value:
            return math.nan
        code = self.codes.get(value)
        # A reader turns "1" into 1, or 1 into "1", according to the other cells.
        if code is None and isinstance(value, str) != isinstance(self.labels[0], str):
            code = self.loose_codes.get(loosely(value))
        if code is None:
            raise ValueError(self.unknown(value))
        return code

    def read(self, cells: Cells) -> np.ndarray:
        """Codes, or numbers before their warp, with NaN at each hole."""
        values = cells.values
        if self.kind != "gaussian":
            _check_kind(self.name, cells)
            if values.dtype == object:
                return np.array([self._code(value) for value in values], float)
            distinct, places = np.unique(values, return_inverse=True)
            return np.array([self._code(value) for value in distinct.tolist()], float)[places]
        if values.dtype == object:
            for value in values:
                if not isinstance(value, int | float | None):
                    raise ValueError(
                        f"Column {self.name!r} holds {repr(value)[:60]}, but was trained as "
                        "numbers. Convert it to a numeric dtype, with NaN or null for a hole."
                    )
        return _finite(self.name, values.astype(float))

    def write(self, values: np.ndarray) -> list[Any]:
        """The inverse of `read`, with None at each hole."""
        if self.kind == "gaussian":
            return [None if x != x else x for x in values.tolist()]
        return [None if x != x else self.labels[round(x)] for x in values.tolist()]


def _finite(name: Any, values: np.ndarray) -> np.ndarray:
    if np.isinf(values).any():
        raise ValueError(
            f"Column {name!r} holds an infinity, in row {np.isinf(values).argmax()}. Replace it "
            "with a number, or make it a missing value."
        )
    return values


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
    values = cells.values
    return cells.kind == "number" and bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def infer_column(name: Any, cells: Cells, kind: str | None, may_bend: bool) -> Column:
    """`kind` is the one that was asked for, if any."""
    _check_kind(name, cells)
    values = cells.values
    known = values[[x is not None for x in values] if values.dtype == object else ~np.isnan(values)]
    if not len(known):
        raise ValueError(
            f"Column {name!r} has no values. Fill it in, or leave it out with ignore=[{name!r}]."
        )
    if kind is None and cells.kind == "number":
        kind = "binary" if is_flags(cells) and known.min() < known.max() else "gaussian"
    if kind == "gaussian":
        numbers = Column(name, kind, cells.dtype).read(cells._replace(values=known))
        return Column(name, kind, cells.dtype, warp=choose_warp(numbers, may_bend))
    if kind == "binary" or (kind is None and cells.kind == "boolean"):
        return Column(name, "binary", cells.dtype, (0, 1) if kind else (False, True))
    labels = cells.categories
    if labels is None:
        labels = sorted(set(known.tolist()), key=lambda label: (isinstance(label, str), label))
        if "int" in cells.dtype.lower() and cells.kind == "number":
            labels = list(map(int, labels))
        if kind is None:
            _check_text(name, labels, len(known))
    return Column(name, "categorical", cells.dtype, tuple(labels))
