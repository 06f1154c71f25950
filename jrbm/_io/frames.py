"""Columns out of, and into, pandas frames, polars frames and plain arrays."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jrbm._base import as_table, dense, import_extra, is_sparse
from jrbm._io.columns import Cells, Column


def library_of(table: Any) -> str:
    if not hasattr(table, "columns"):
        return "numpy"
    return "pandas" if hasattr(table, "iloc") else "polars"


def _wrapped(frame: Any) -> Any:
    narwhals = import_extra("narwhals", "frames")
    try:
        return narwhals.from_native(frame, eager_only=True)
    except (TypeError, narwhals.exceptions.DuplicateError) as error:
        raise ValueError(
            f"This table cannot be read ({error}). Pass a pandas or polars DataFrame, in which "
            "each column has a name of its own."
        ) from None


def _kind_of(values: Sequence[Any]) -> str:
    """For a column of objects."""
    kinds = {type(value) for value in values if value is not None}
    others = [kind for kind in kinds if not issubclass(kind, str | numbers.Real)]
    if others or any(issubclass(kind, str) for kind in kinds):
        return others[0].__name__ if others else "text"
    return "boolean" if kinds == {bool} else "number"


def _cells(series: Any) -> Cells:
    narwhals, native, dtype = import_extra("narwhals", "frames"), series.to_native(), series.dtype
    is_pandas = hasattr(native, "iloc")
    name = str(native.dtype) if is_pandas else type(dtype).__name__
    if dtype.is_numeric():
        values = (
            native.to_numpy(float, na_value=np.nan) if is_pandas else series.cast(narwhals.Float64)
        )
        return Cells(np.asarray(values, float), "number", name)
    values = np.empty(len(series), object)
    for row, (value, is_hole) in enumerate(
        zip(series.to_list(), series.is_null().to_list(), strict=True)
    ):
        values[row] = None if is_hole else value.item() if isinstance(value, np.generic) else value
    if name == "category":
        name = "ordered category" if native.cat.ordered else name
        return Cells(values, "text", name, native.cat.categories.tolist())
    if name == "Enum":
        return Cells(values, "text", name, dtype.categories)
    kind = "date or time" if dtype.is_temporal() else _kind_of(values.tolist())
    return Cells(values.astype(float) if kind == "number" else values, kind, name)


class Reader:
    """A table's columns by name. Those of an array are named by position."""

    def __init__(self, table: Any) -> None:
        self.is_array = library_of(table) == "numpy"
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
        return Cells(dense(self._table[:, [name]])[:, 0].astype(float), "number", "float64")


def _pandas_series(column: Column, values: list[Any]) -> Any:
    pandas = import_extra("pandas", "frames")
    dtype: Any = column.dtype
    if dtype.endswith("category"):
        dtype = pandas.CategoricalDtype(column.labels, ordered=dtype != "category")
    elif None in values and dtype.startswith(("int", "uint", "bool")):
        dtype = pandas.Series([], dtype=dtype).convert_dtypes().dtype  # These hold no holes.
    return pandas.Series(values, dtype=object).astype(dtype)


def _polars_series(column: Column, values: list[Any]) -> Any:
    polars = import_extra("polars", "frames")
    if column.dtype == "Enum":
        return polars.Series(values, dtype=polars.Enum(column.labels))
    # A decimal's scale is not kept, and a float's digits are not its own.
    dtype = getattr(polars, column.dtype.replace("Decimal", "Float64"))
    return polars.Series(values, dtype=dtype, strict=False)


def _held(column: Column, values: list[Any]) -> list[Any]:
    """A Gaussian falls between integers, and past their range, as below 0 for a count."""
    if column.kind != "gaussian" or "int" not in column.dtype.lower():
        return values
    limits = np.iinfo(column.dtype.lower().partition("[")[0].replace("128", "64"))
    return [x if x is None else min(max(round(x), limits.min), limits.max) for x in values]


def build(library: str, columns: Mapping[Column, list[Any]]) -> Any:
    if library == "numpy":
        return np.array(list(columns.values()), float).T
    make = _pandas_series if library == "pandas" else _polars_series
    series = {column.name: make(column, _held(column, x)) for column, x in columns.items()}
    return import_extra(library, "frames").DataFrame(series)


def like(table: Any, rows: np.ndarray) -> Any:
    """Rows of numbers, with the names and the index of `table` if it is a frame."""
    if (library := library_of(table)) == "pandas":
        return type(table)(rows, table.index, table.columns)
    return rows if library == "numpy" else type(table)(rows, table.columns, orient="row")


def _in_dtype_of(column: Column, cells: Cells) -> Column:
    """The column, with the dtype that a table gives it, where that can hold its values."""
    if column.kind == "gaussian":
        fits = "float" in cells.dtype.lower() or "int" in cells.dtype.lower()
    else:
        fits = cells.kind == "text" and isinstance(column.labels[0], str)
    if not fits:
        return column
    labels = tuple(dict.fromkeys([*(cells.categories or ()), *column.labels]))
    return dataclasses.replace(column, dtype=cells.dtype, labels=labels)


def with_columns(table: Any, columns: Mapping[Column, list[Any]]) -> Any:
    """A copy of a table, with new values in some of its columns."""
    library, reader = library_of(table), Reader(table)
    if library == "numpy":
        table = np.array(table, float)
        for column, values in columns.items():
            table[:, column.name] = values
        return table
    new = build(library, {_in_dtype_of(c, reader[c.name]): x for c, x in columns.items()})
    if library == "polars":
        return table.with_columns(new.get_columns())
    table = table.copy()
    for name in new:
        table[name] = new[name].array
    return table
