"""Columns out of, and into, pandas frames, polars frames and plain arrays.

A known cell stays in its own type, and in its own frame: only holes are ever written.
"""

import contextlib
import numbers
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from jrbm.runtime.arrays import as_table, dense, is_sparse
from jrbm.runtime.checks import import_extra
from jrbm.tables.text import loosely


class Cells(NamedTuple):
    """A column as its table holds it."""

    known: np.ndarray  # the cells that are no holes, in a dtype of NumPy's or as objects
    holes: np.ndarray
    kind: str  # "number", "boolean", "text", or the name of a type that is none of them
    dtype: str  # as its own library spells it, for new tables alone
    categories: Sequence[Any] | None = None  # those that the dtype declares


class Values(NamedTuple):
    """What to write into a column, with None for a hole, and how a new one would hold it."""

    values: list[Any]
    dtype: str
    labels: tuple[Any, ...]


def _narwhals() -> Any:
    return import_extra("narwhals", "frames")


def library_of(table: Any) -> str:
    if not hasattr(table, "columns"):
        return "numpy"
    return "pandas" if hasattr(_wrapped(table).to_native(), "iloc") else "polars"


def _wrapped(frame: Any) -> Any:
    narwhals = _narwhals()
    try:
        return narwhals.from_native(frame, eager_only=True)
    except (TypeError, narwhals.exceptions.DuplicateError) as error:
        raise ValueError(
            f"This table cannot be read ({error}). Pass a pandas or polars DataFrame, in which "
            "each column has a name of its own."
        ) from None


def _as_given(frame: Any, table: Any) -> Any:
    return frame if isinstance(table, type(frame)) else frame.to_native()


def _kind_of(known: np.ndarray) -> str:
    if known.dtype != object:
        return "boolean" if known.dtype == bool else "number"
    kinds = set(map(type, known))
    others = [kind for kind in kinds if not issubclass(kind, str | numbers.Real | Decimal)]
    if others or any(issubclass(kind, str) for kind in kinds):
        return others[0].__name__ if others else "text"
    return "boolean" if kinds == {bool} else "number"


def _cells(series: Any) -> Cells:
    narwhals, native, dtype = _narwhals(), series.to_native(), series.dtype
    name = str(native.dtype) if hasattr(native, "iloc") else type(dtype).__name__
    holes = np.array(series.is_null().to_numpy(), bool)
    present, wide = series.filter(~series.is_null()), (narwhals.Int128, narwhals.UInt128)
    if dtype.is_numeric() and not isinstance(dtype, wide):
        known = np.asarray(present.to_numpy())
    else:
        each = (x.item() if isinstance(x, np.generic) else x for x in present.to_list())
        known = np.fromiter(each, object, len(present))
    kind = "date or time" if dtype.is_temporal() else _kind_of(known)
    if kind == "number":  # In polars and Arrow, NaN is a number.
        holes[~holes], known = known != known, known[known == known]
    if hasattr(native, "iloc") and name == "category":
        name = "ordered category" if native.cat.ordered else name
        return Cells(known, holes, "text", name, native.cat.categories.tolist())
    return Cells(known, holes, kind, name, getattr(dtype, "categories", None))


def one_cell(value: Any) -> Cells:
    known = np.fromiter([value.item() if isinstance(value, np.generic) else value], object)
    return Cells(known, np.zeros(1, bool), _kind_of(known), "object")


class Reader:
    """A table's columns by name. Those of an array are named by position."""

    def __init__(self, table: Any) -> None:
        self.is_array = not hasattr(table, "columns")
        self._table = as_table(table, "The table") if self.is_array else _wrapped(table)
        if self.is_array:
            self._table = self._table.tocsc() if is_sparse(table) else np.asarray(self._table)
        if len(self._table.shape) != 2:
            raise ValueError(
                f"The table has shape {self._table.shape}. Pass a DataFrame, or rows of columns."
            )
        self.num_rows, width = self._table.shape
        self.names = list(range(width) if self.is_array else self._table.columns)

    def __getitem__(self, name: Any) -> Cells:
        if not self.is_array:
            return _cells(self._table.get_column(name))
        values = dense(self._table[:, [name]])[:, 0]
        values = values if values.dtype.kind in "iu" else values.astype(float)
        return Cells(values[values == values], values != values, "number", "float64")


def take_rows(table: Any, index: np.ndarray) -> Any:
    return _wrapped(table)[index].to_native() if hasattr(table, "columns") else table[index]


def _held(values: list[Any], native: Any) -> list[Any]:
    """Values as a series holds them. A draw falls between integers, and past their range."""
    narwhals = _narwhals()
    if hasattr(native, "iloc") and native.dtype == object:
        return values
    dtype = narwhals.from_native(native, series_only=True).dtype
    sizes = {
        getattr(narwhals, f"{kind}{8 << power}"): (8 << power, kind)
        for kind in ("Int", "UInt")
        for power in range(5)
    }
    bits, kind = sizes.get(type(dtype), (0, None))

    def convert(value: Any) -> Any:
        if isinstance(dtype, narwhals.String):
            return str(value)
        if not dtype.is_numeric() and not isinstance(dtype, narwhals.Boolean):
            return value
        number = loosely(value) if isinstance(value, str) else value
        if bits:
            least = -(2 ** (bits - 1)) * (kind == "Int")
            return min(max(round(number), least), least + 2**bits - 1)
        if isinstance(dtype, narwhals.Decimal):
            scale = getattr(native.dtype, "pyarrow_dtype", native.dtype).scale
            return Decimal(f"{Decimal(number):.{scale}f}")
        return float(number) if dtype.is_float() else bool(number + 0)

    return [value if value is None else convert(value) for value in values]


def _pandas_series(column: Values) -> Any:
    pandas, dtype = import_extra("pandas", None), column.dtype
    if dtype.endswith("category"):
        dtype = pandas.CategoricalDtype(column.labels, ordered=dtype != "category")
    elif None in column.values and dtype.startswith(("int", "uint", "bool")):
        dtype = pandas.Series([], dtype=dtype).convert_dtypes().dtype  # These hold no holes.
    # Not every dtype can be had from its name, nor hold every label.
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        empty = _densified(pandas.Series([], dtype=dtype))
        return (
            pandas.Series(_held(column.values, empty), dtype=object)
            .astype(empty.dtype)
            .astype(dtype)
        )
    return pandas.Series(column.values)


def _densified(series: Any) -> Any:
    return series.sparse.to_dense() if hasattr(series, "sparse") else series


def _polars_series(column: Values) -> Any:
    polars = import_extra("polars", None)
    if column.dtype == "Enum":
        return polars.Series(column.values, dtype=polars.Enum(column.labels))
    # A decimal's scale is not kept.
    dtype = getattr(polars, column.dtype.replace("Decimal", "Float64"), None)
    return polars.Series(
        _held(column.values, polars.Series([], dtype=dtype)), dtype=dtype, strict=False
    )


def build(library: str, columns: Mapping[Any, Values]) -> Any:
    if library == "numpy":
        return np.array([column.values for column in columns.values()], float).T
    make = _pandas_series if library == "pandas" else _polars_series
    return import_extra(library, None).DataFrame({name: make(x) for name, x in columns.items()})


def like(table: Any, rows: np.ndarray) -> Any:
    """Rows of numbers, with the names and the index of `table` if it is a frame."""
    if (library := library_of(table)) == "numpy":
        return rows
    frame = _wrapped(table)
    native = frame.to_native()
    if library == "pandas":
        return _as_given(_wrapped(type(native)(rows, native.index, native.columns)), table)
    return _as_given(_wrapped(type(native)(rows, native.columns, orient="row")), table)


def _with_room(series: Any, cells: Cells, values: list[Any]) -> tuple[Any, list[Any]]:
    """The series with any new labels among its categories, and the values as it spells them."""
    native = series.to_native()
    if cells.categories is None:
        return series, values
    own = {loosely(x): x for x in cells.categories} | {x: x for x in cells.categories}
    values = [own.get(value, own.get(loosely(value), value)) for value in values]
    if not (new := [value for value in dict.fromkeys(values) if value not in own]):
        return series, values
    if hasattr(native, "iloc"):
        return _narwhals().from_native(native.cat.add_categories(new), series_only=True), values
    return series.cast(_narwhals().Enum([*cells.categories, *map(str, new)])), values


def _filled(series: Any, column: Values) -> Any:
    narwhals, native, cells = _narwhals(), series.to_native(), _cells(series)
    places, is_pandas = np.flatnonzero(cells.holes).tolist(), hasattr(native, "iloc")
    if hasattr(native, "sparse"):
        own = _filled(narwhals.from_native(_densified(native), series_only=True), column)
        return narwhals.from_native(own.to_native().astype(native.dtype), series_only=True)
    series, values = _with_room(series, cells, column.values)
    dtype = series.dtype
    if (
        not len(cells.known)
        and cells.categories is None
        and (column.labels or not dtype.is_numeric())
    ):
        # A column of nothing but holes has a dtype that says nothing.
        is_number = (
            column.labels and dtype.is_float() and _kind_of(np.array(values, object)) == "number"
        )
        if not is_number:
            new = (_pandas_series if is_pandas else _polars_series)(column)
            return narwhals.from_native(new, series_only=True).alias(series.name)
    if isinstance(dtype, narwhals.Categorical | narwhals.Enum) and not is_pandas:
        values = list(map(str, values))
    try:
        values = _held(values, native)
    except (TypeError, ValueError, ArithmeticError):
        raise ValueError(
            f"Column {series.name!r} has the dtype {dtype}, which cannot hold all of the labels "
            f"{list(column.labels[:8])}. Convert it to text."
        ) from None
    if dtype.is_float():  # pandas refuses to round them itself.
        values = np.array(values, cells.known.dtype).tolist()
    return series.scatter(places, values)


def fill_holes(table: Any, columns: Mapping[Any, Values]) -> Any:
    """A copy of a table, with those values at the holes of some columns."""
    if not hasattr(table, "columns"):
        rows = np.array(as_table(table, "The table"))
        rows = rows if rows.dtype.kind in "iuf" else rows.astype(float)
        for place, column in columns.items():
            rows[np.isnan(rows[:, place]), place] = column.values
        return rows
    frame = _wrapped(table).clone()
    return _as_given(
        frame.with_columns(*(_filled(frame.get_column(n), x) for n, x in columns.items())), table
    )
