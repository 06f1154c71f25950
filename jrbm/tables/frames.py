"""Takes columns out of pandas frames, polars frames and plain arrays, and puts values into them.

narwhals gives both libraries one interface. A known cell stays in its own type and in its own
frame: only holes are ever written.
"""

import contextlib
import numbers
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from jrbm.runtime.arrays import as_table, dense, is_sparse
from jrbm.runtime.checks import import_extra
from jrbm.tables import notices
from jrbm.tables.text import normalise_label

# The libraries are optional, so their types cannot be named.
Table: TypeAlias = Any  # a pandas or polars frame, or an array, dense or sparse
Series: TypeAlias = Any  # narwhals' wrapper of a column
NativeSeries: TypeAlias = Any  # a column of pandas or polars
Library = Literal["numpy", "pandas", "polars"]


class Cells(NamedTuple):
    """A column as its table holds it.

    Attributes:
        known: The cells that are not holes, in a NumPy dtype or as objects.
        holes: Whether each row has a hole.
        kind: "number", "boolean", "text", or the name of a type that is none of those.
        dtype: The dtype, as its own library spells it.
        categories: The labels that the dtype declares, if it does.
    """

    known: np.ndarray
    holes: np.ndarray
    kind: str
    dtype: str
    categories: Sequence[Hashable] | None = None

    def at(self, row: int) -> object:
        """Returns the cell of a row that has no hole, as a Python value."""
        return _as_objects([self.known[np.count_nonzero(~self.holes[:row])]])[0]


class NewCells(NamedTuple):
    """What to write into a column.

    Attributes:
        values: Python values, with None for a hole.
        dtype: The dtype of a column that is made for them.
        labels: The categories of that dtype, if it has any.
    """

    values: list[Any]
    dtype: str
    labels: tuple[Hashable, ...]


def is_frame(table: Table) -> bool:
    return hasattr(table, "columns")


def library_of(table: Table) -> Library:
    if not is_frame(table):
        return "numpy"
    return "pandas" if _is_pandas(_wrap_frame(table).to_native()) else "polars"


def _narwhals() -> ModuleType:
    return import_extra("narwhals", "frames")


def _is_pandas(native: Table | NativeSeries) -> bool:
    return hasattr(native, "iloc")


def _wrap_frame(frame: Table) -> Table:
    narwhals = _narwhals()
    try:
        return narwhals.from_native(frame, eager_only=True)
    except (TypeError, narwhals.exceptions.DuplicateError) as error:
        raise ValueError(
            f"This table cannot be read ({error}). Pass a pandas or polars DataFrame, in which "
            "each column has a name of its own."
        ) from None


def _wrap_series(native: NativeSeries) -> Series:
    return _narwhals().from_native(native, series_only=True)


def _unwrap_like(wrapped: Table, original: Table) -> Table:
    """Takes narwhals' wrapper off, unless the user's own frame had one."""
    return wrapped if isinstance(original, type(wrapped)) else wrapped.to_native()


# Reading.


class TableReader:
    """Gives a table's columns by name. Those of an array are named by position.

    Attributes:
        names: The names of the columns, in order.
        num_rows: The number of rows.
    """

    def __init__(self, table: Table) -> None:
        self._is_frame = is_frame(table)
        self._table: Table
        if self._is_frame:
            self._table = _wrap_frame(table)
        elif is_sparse(table):
            self._table = as_table(table, "The table")
            self._table = self._table.tocsc()  # It is read by columns.
        else:
            self._table = np.asarray(as_table(table, "The table"))
        shape = self._table.shape
        if len(shape) != 2:
            raise ValueError(f"The table has shape {shape}. Pass a DataFrame, or rows of columns.")
        self.num_rows: int = shape[0]
        self.names: list[Hashable] = list(
            self._table.columns if self._is_frame else range(shape[1])
        )

    def __getitem__(self, name: Hashable) -> Cells:
        if self._is_frame:
            return _read_series(self._table.get_column(name))
        values = np.asarray(dense(self._table[:, [name]]))[:, 0]
        if values.dtype.kind not in "iu":
            values = values.astype(float)
        holes = np.isnan(values)
        return Cells(values[~holes], holes, "number", "float64")

    def describe_cells(self, is_marked: np.ndarray, names: Sequence[Hashable]) -> str:
        """Says how many cells are marked, and where. `is_marked` has a column for each name."""

        def cell(row: int, place: int) -> object:
            return self[names[place]].at(row)

        return notices.describe_cells(is_marked, names, self._row_name, cell)

    def _row_name(self, row: int) -> Hashable:
        """Returns what the user calls a row: its label in pandas, and otherwise its position."""
        if self._is_frame and _is_pandas(self._table.to_native()):
            return self._table.to_native().index[row]
        return row


def single_cell(value: object) -> Cells:
    """Returns a column that holds one value."""
    known = _as_objects([value])
    return Cells(known, np.zeros(1, bool), _kind_of(known), "object")


def take_rows(table: Table, rows: np.ndarray) -> Table:
    """Returns the rows with those numbers, in a table of the same library."""
    return _wrap_frame(table)[rows].to_native() if is_frame(table) else table[rows]


def _as_objects(values: Sequence[object]) -> np.ndarray:
    """Returns an array of Python's own values, in which NumPy converts nothing."""
    plain = (value.item() if isinstance(value, np.generic) else value for value in values)
    return np.fromiter(plain, object, len(values))


def _kind_of(known: np.ndarray) -> str:
    """Returns the `Cells.kind` of a column with those known cells."""
    if known.dtype != object:
        return "boolean" if known.dtype == bool else "number"
    types = set(map(type, known))
    for cell_type in types:
        if not issubclass(cell_type, str | numbers.Real | Decimal):
            return cell_type.__name__
    if any(issubclass(cell_type, str) for cell_type in types):
        return "text"
    return "boolean" if types == {bool} else "number"


def _read_series(series: Series) -> Cells:
    narwhals = _narwhals()
    dtype = series.dtype
    holes = np.array(series.is_null().to_numpy(), bool)
    present = series.filter(~series.is_null())
    if dtype.is_numeric() and not isinstance(dtype, narwhals.Int128 | narwhals.UInt128):
        known = np.asarray(present.to_numpy())
    else:
        known = _as_objects(present.to_list())

    kind = "date or time" if dtype.is_temporal() else _kind_of(known)
    if kind == "number":  # To polars and Arrow, NaN is a number and not a hole.
        is_nan = known != known
        holes[~holes] = is_nan
        known = known[~is_nan]

    native = series.to_native()
    if not _is_pandas(native):
        return Cells(known, holes, kind, type(dtype).__name__, getattr(dtype, "categories", None))
    if str(native.dtype) != "category":
        return Cells(known, holes, kind, str(native.dtype))
    dtype_name = "ordered category" if native.cat.ordered else "category"
    return Cells(known, holes, "text", dtype_name, native.cat.categories.tolist())


# Making new tables.


def make_table(library: Library, columns: Mapping[Hashable, NewCells]) -> Table:
    """Returns a table of that library, with the named columns."""
    if library == "numpy":
        return np.array([cells.values for cells in columns.values()], float).T
    make_series = _pandas_series if library == "pandas" else _polars_series
    series = {name: make_series(cells) for name, cells in columns.items()}
    return import_extra(library, None).DataFrame(series)


def label_like(table: Table, rows: np.ndarray) -> Table:
    """Returns rows of numbers with the names and the index of `table`, if that is a frame."""
    if not is_frame(table):
        return rows
    native = _wrap_frame(table).to_native()
    if _is_pandas(native):
        frame = type(native)(rows, native.index, native.columns)
    else:
        frame = type(native)(rows, native.columns, orient="row")
    return _unwrap_like(_wrap_frame(frame), table)


def _pandas_series(cells: NewCells) -> NativeSeries:
    pandas = import_extra("pandas", None)
    dtype = cells.dtype
    if dtype.endswith("category"):
        dtype = pandas.CategoricalDtype(cells.labels, ordered=dtype != "category")
    elif None in cells.values and dtype.startswith(("int", "uint", "bool")):
        dtype = pandas.Series([], dtype=dtype).convert_dtypes().dtype  # one that can hold holes
    # Not every dtype can be had from its name, nor can hold every label.
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        example = pandas.Series([], dtype=dtype)
        if hasattr(example, "sparse"):
            example = example.sparse.to_dense()
        values = pandas.Series(_convert_for(example, cells.values), dtype=object)
        return values.astype(example.dtype).astype(dtype)
    return pandas.Series(cells.values)


def _polars_series(cells: NewCells) -> NativeSeries:
    polars = import_extra("polars", None)
    if cells.dtype == "Enum":
        return polars.Series(cells.values, dtype=polars.Enum(cells.labels))
    # A schema does not keep a decimal's scale.
    dtype = getattr(polars, cells.dtype.replace("Decimal", "Float64"), None)
    values = _convert_for(polars.Series([], dtype=dtype), cells.values)
    return polars.Series(values, dtype=dtype, strict=False)


def _convert_for(native: NativeSeries, values: list[Any]) -> list[Any]:
    """Returns the values as that series would hold them, with None for a hole."""
    if _is_pandas(native) and native.dtype == object:
        return values
    narwhals = _narwhals()
    dtype = _wrap_series(native).dtype
    if isinstance(dtype, narwhals.String):
        return [None if value is None else str(value) for value in values]
    if not dtype.is_numeric() and not isinstance(dtype, narwhals.Boolean):
        return values

    parsed: list[Any] = [
        normalise_label(value) if isinstance(value, str) else value for value in values
    ]
    known = [number for number in parsed if number is not None]
    converted: list[Any]
    if dtype.is_integer():  # A draw falls between integers, and may fall past their range.
        least, greatest = _integer_limits(type(dtype).__name__)
        converted = [min(max(round(number), least), greatest) for number in known]
    elif isinstance(dtype, narwhals.Decimal):
        scale = getattr(native.dtype, "pyarrow_dtype", native.dtype).scale
        converted = [Decimal(f"{Decimal(number):.{scale}f}") for number in known]
    elif dtype.is_float():
        converted = [float(number) for number in known]
    else:
        converted = [bool(float(number)) for number in known]  # `float` refuses a word.
    in_order = iter(converted)
    return [None if number is None else next(in_order) for number in parsed]


def _integer_limits(dtype_name: str) -> tuple[int, int]:
    """Returns the range of a dtype such as Int8 or UInt128. NumPy does not know the widest."""
    bits = int(dtype_name.partition("Int")[2])
    if dtype_name.startswith("U"):
        return 0, 2**bits - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


# Filling holes.


def fill_holes(table: Table, fills: Mapping[Hashable, NewCells]) -> Table:
    """Returns a copy of a table, with a value from `fills` at each hole of the named columns."""
    if is_frame(table):
        frame = _wrap_frame(table).clone()
        columns = [_fill_series(frame.get_column(name), cells) for name, cells in fills.items()]
        return _unwrap_like(frame.with_columns(*columns), table)
    rows: Table = np.array(as_table(table, "The table"))
    if rows.dtype.kind not in "iuf":
        rows = rows.astype(float)
    for place, cells in fills.items():
        rows[np.isnan(rows[:, place]), place] = cells.values
    return rows


def _fill_series(series: Series, fills: NewCells) -> Series:
    native = series.to_native()
    if hasattr(native, "sparse"):
        filled = _fill_series(_wrap_series(native.sparse.to_dense()), fills)
        return _wrap_series(filled.to_native().astype(native.dtype))

    cells = _read_series(series)
    if _needs_new_dtype(series, cells, fills):
        make_series = _pandas_series if _is_pandas(native) else _polars_series
        return _wrap_series(make_series(fills)).alias(series.name)

    values = fills.values
    if cells.categories is not None:
        series, values = _with_categories_for(series, cells.categories, values)
    narwhals = _narwhals()
    dtype = series.dtype
    if isinstance(dtype, narwhals.Categorical | narwhals.Enum) and not _is_pandas(native):
        values = list(map(str, values))
    try:
        values = _convert_for(native, values)
    except (TypeError, ValueError, ArithmeticError):
        raise ValueError(
            f"Column {series.name!r} has the dtype {dtype}, which cannot hold all of the labels "
            f"{list(fills.labels[:8])}. Convert it to text."
        ) from None
    if dtype.is_float():  # pandas refuses to round them itself.
        values = np.array(values, cells.known.dtype).tolist()
    return series.scatter(np.flatnonzero(cells.holes).tolist(), values)


def _needs_new_dtype(series: Series, cells: Cells, fills: NewCells) -> bool:
    """Whether a column is all holes, and so has a chance dtype that cannot hold the fills."""
    if len(cells.known) or cells.categories is not None:
        return False
    if not fills.labels:
        return not series.dtype.is_numeric()
    are_numbers = _kind_of(np.array(fills.values, object)) == "number"
    return not (are_numbers and series.dtype.is_float())


def _with_categories_for(
    series: Series, categories: Sequence[Hashable], values: list[Hashable]
) -> tuple[Series, list[Hashable]]:
    """Returns the series with a category for each value, and the values as it spells them."""
    spellings: dict[Hashable, Hashable] = {normalise_label(label): label for label in categories}
    spellings |= {label: label for label in categories}

    def spell(value: Hashable) -> Hashable:
        if value in spellings:
            return spellings[value]
        return spellings.get(normalise_label(value), value)

    spelled = [spell(value) for value in values]
    new_labels = [label for label in dict.fromkeys(spelled) if label not in spellings]
    if not new_labels:
        return series, spelled
    native = series.to_native()
    if _is_pandas(native):
        return _wrap_series(native.cat.add_categories(new_labels)), spelled
    return series.cast(_narwhals().Enum([*categories, *map(str, new_labels)])), spelled
