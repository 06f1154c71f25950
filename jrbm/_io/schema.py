"""The way from a data frame to a model's states, and back."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from jrbm._base import ArrayLike, as_array, is_sparse
from jrbm._io import frames
from jrbm._io.columns import Column, infer_column, is_flags
from jrbm._io.frames import Reader
from jrbm._io.warps import Warp
from jrbm._layers import Binary, Categorical, Gaussian, Layer, Mixed, check_values


def _listed(names: Any, option: str, reader: Reader) -> list[Any]:
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in names:
        if name not in reader.names:
            raise ValueError(
                f"{option} names {name!r}, but the table has no such column. Choose among "
                f"{reader.names[:20]}."
            )
    return names


@dataclasses.dataclass(frozen=True, repr=False)
class Schema:
    """A table's columns: their names, kinds, labels and dtypes. Make one with `Schema.infer`.

    Example:
        >>> import jrbm, pandas
        >>> frame = pandas.DataFrame({"kind": ["elm", "ash", None], "height": [9.5, None, 12.0]})
        >>> schema = jrbm.Schema.infer(frame)
        >>> schema.layer
        Mixed(Categorical(1, 2), Gaussian(1))
        >>> v, observed = schema.encode(frame)
        >>> v.tolist()
        [[1.0, 9.5], [0.0, nan], [nan, 12.0]]
        >>> schema.decode(v).equals(frame)
        True
    """

    _columns: tuple[Column, ...]
    _library: str

    @classmethod
    def infer(
        cls,
        frame: Any,
        *,
        categorical: Any = (),
        ignore: Any = (),
        real: Any = (),
        warp: bool = False,
    ) -> "Schema":
        """The schema of a pandas or polars frame, or of an array, whose columns count from 0.

        Booleans are binary, and so are numbers that are all 0 or 1. Text and categories are
        categorical. Other numbers are Gaussian.

        Args:
            frame: The table. It should hold every label, or declare them in a category dtype.
            categorical: Columns that hold labels, whatever they look like: integer codes, say.
            ignore: Columns to leave out.
            real: Columns that are Gaussian, although they hold only 0 and 1 here.
            warp: Whether to straighten skewed measurements. The model then sees other units: add
                `log_jacobian` to its log p.
        """
        reader = Reader(frame)
        kinds = dict.fromkeys(_listed(real, "real", reader), "gaussian")
        kinds |= dict.fromkeys(_listed(categorical, "categorical", reader), "categorical")
        ignored = _listed(ignore, "ignore", reader)
        names = [name for name in reader.names if name not in ignored]
        if not names or not reader.num_rows:
            raise ValueError("The table is empty. Pass at least one row, and keep one column.")
        columns, constant, are_all_flags = [], [], True
        for name in names:
            columns.append(infer_column(name, cells := reader[name], kinds.get(name), warp))
            if columns[-1].kind == "gaussian" and name not in kinds:
                are_all_flags &= is_flags(cells)
                constant.append(len(columns) - 1)
        # In a table of flags, such as pixels, some never change.
        if are_all_flags and any(column.kind == "binary" for column in columns):
            for place in constant:
                columns[place] = dataclasses.replace(columns[place], kind="binary", labels=(0, 1))
        return cls(tuple(columns), frames.library_of(frame))

    def __repr__(self) -> str:
        listed = [f"{x.name!r}: {'warped ' * bool(x.warp.width)}{x.kind}" for x in self._columns]
        return f"Schema({', '.join(listed if len(listed) < 13 else [*listed[:12], '...'])})"

    @property
    def names(self) -> tuple[Any, ...]:
        """The columns, in the model's order."""
        return tuple(column.name for column in self._columns)

    @functools.cached_property
    def layer(self) -> Layer:
        """The visible layer, for `init`."""
        parts: list[Layer] = []
        for (kind, size), run in itertools.groupby(
            self._columns, lambda x: (x.kind, len(x.labels))
        ):
            count = len(list(run))
            simple = Binary if kind == "binary" else Gaussian
            parts.append(Categorical(count, size) if kind == "categorical" else simple(count))
        return parts[0] if len(parts) == 1 else Mixed(*parts)

    def labels(self, column: Any) -> tuple[Any, ...]:
        """A column's labels, in the order of their codes. A Gaussian column has none."""
        if column not in self.names:
            raise ValueError(f"There is no column {column!r}. Choose among {self.names[:20]}.")
        return self._columns[self.names.index(column)].labels

    def encode(self, frame: Any) -> tuple[np.ndarray, np.ndarray]:
        """A table's states, with NaN at its holes, and the mask that is False there.

        Columns are found by name, and any others are ignored.
        """
        v = apply_warps(self, read(self, frame))
        return v, ~np.isnan(v)

    def log_jacobian(self, frame: Any) -> np.ndarray:
        """What to add to each row's log p for a density in the table's units: 0 with no warp."""
        if not any(column.warp.width for column in self._columns):
            return np.zeros(Reader(frame).num_rows)
        return log_jacobian(self, read(self, frame))

    def decode(self, v: ArrayLike) -> Any:
        """A table with the original labels and dtypes, and a hole for each NaN.

        `v` holds states, or means as from `impute`. Means give each column's likeliest label. A
        column of integers is rounded.
        """
        values = unwarped_states(self, v).T
        pairs = zip(self._columns, values, strict=True)
        return frames.build(self._library, {column: column.write(x) for column, x in pairs})


def read(schema: Schema, frame: Any, without: tuple[Any, ...] = ()) -> np.ndarray:
    """States before their warps. The columns in `without` are holes, and need not be there."""
    reader = Reader(frame)
    present = set(reader.names)
    if missing := [name for name in schema.names if name not in present and name not in without]:
        raise ValueError(
            f"The table has no column {missing[0]!r}; its columns are {reader.names[:20]}. "
            "Rename one, or add it, with missing values where it is unknown."
        )
    holes = np.full(reader.num_rows, np.nan)
    found = [holes if x.name in without else x.read(reader[x.name]) for x in schema._columns]
    return np.stack(found, axis=1)


def stays_sparse(schema: Schema, table: Any) -> bool:
    """Whether a table is sparse, and its entries are already states."""
    is_plain = all(x.kind != "categorical" and x.warp == Warp() for x in schema._columns)
    return is_sparse(table) and is_plain and schema.names == tuple(range(table.shape[1]))


def encode_without(schema: Schema, frame: Any, column: Any) -> tuple[np.ndarray, np.ndarray]:
    v = apply_warps(schema, read(schema, frame, (column,)))
    return v, ~np.isnan(v)


def apply_warps(schema: Schema, rows: np.ndarray) -> np.ndarray:
    return np.stack([x.warp.apply(rows[:, i]) for i, x in enumerate(schema._columns)], axis=1)


def log_jacobian(schema: Schema, rows: np.ndarray) -> np.ndarray:
    bent = [(i, x.warp) for i, x in enumerate(schema._columns) if x.warp.width]
    return sum((np.nan_to_num(warp.log_slope(rows[:, i])) for i, warp in bent), np.zeros(len(rows)))


def unwarped_states(schema: Schema, v: ArrayLike) -> np.ndarray:
    layer, rows = schema.layer, np.atleast_2d(np.asarray(as_array(v, "v"), float))
    if rows.ndim != 2 or rows.shape[1] not in (layer.num_columns, layer.num_features):
        raise ValueError(
            f"v has shape {rows.shape}. Pass rows of {layer.num_columns} states, or of "
            f"{layer.num_features} means; reshape any further leading axes into one."
        )
    if rows.shape[1] != layer.num_columns:
        parts = np.split(rows, np.cumsum(layer.layout.widths)[:-1], axis=1)
        rows = np.stack(
            [x[:, 0] if x.shape[1] == 1 else x.argmax(1) + 0 * x.sum(1) for x in parts], 1
        )
    # The mean of a column with one label is 1, but its code is 0.
    rows = np.where((layer.layout.sizes == 1) & (rows > 0.5) & (rows < 1.5), 0, rows)
    check_values(layer, rows, "v", ~np.isnan(rows))
    return np.stack([x.warp.undo(rows[:, i]) for i, x in enumerate(schema._columns)], axis=1)


def fill(schema: Schema, frame: Any, means: ArrayLike) -> Any:
    """A copy of a table, in which only the holes have changed."""
    known = read(schema, frame)
    rows = np.where(np.isnan(known), unwarped_states(schema, means), known).T
    columns = zip(schema._columns, rows, np.isnan(known).any(0), strict=True)
    return frames.with_columns(frame, {x: x.write(own) for x, own, holed in columns if holed})


def check_schema(schema: Any, layer: Layer) -> Schema:
    if not isinstance(schema, Schema):
        raise ValueError(f"schema is a {type(schema).__name__}. Pass one from Schema.infer.")
    own = schema.layer
    if not (
        np.array_equal(own.layout.sizes, layer.layout.sizes)
        and np.array_equal(own.layout.widths, layer.layout.widths)
    ):
        raise ValueError(
            f"The schema's layer is {own}, but the model's is {layer}. Pass the schema that the "
            "model was trained with."
        )
    return schema
