"""The way from a data frame to a model's states, and back."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jrbm.exact.marginal import log_marginal
from jrbm.exact.partition import log_partition
from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary, Categorical
from jrbm.layers.gaussian import Gaussian
from jrbm.layers.mixed import Mixed
from jrbm.layers.states import check_values
from jrbm.model.checks import check_shapes
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import ArrayLike, as_array, is_sparse
from jrbm.tables import frames
from jrbm.tables.columns import Column, Encoded, flag_column, infer_column, is_flags
from jrbm.tables.frames import Reader
from jrbm.tables.warps import Warp

_CELLS_AT_ONCE = 2**22
# Below this, float32 keeps enough decimals of log Z to subtract it from a free energy.
LARGEST_PRECISE_LOG_Z = 1e5


def _listed(names: Any, option: str, reader: Reader) -> list[Any]:
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if any(flags := [isinstance(name, bool | np.bool_) for name in names]):
        if all(flags) and len(names) == len(reader.names):
            return list(itertools.compress(reader.names, names))
        if not any(isinstance(name, bool) for name in reader.names):
            raise ValueError(
                f"{option} holds True or False, but is no mask of all {len(reader.names)} columns. "
                "Pass one flag for each column, or the names of some."
            )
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
        support: bool = False,
    ) -> "Schema":
        """The schema of a pandas or polars frame, or of an array, whose columns count from 0.

        Booleans are binary, and so are numbers that are all 0 or 1. Text and categories are
        categorical. Other numbers are Gaussian.

        Args:
            frame: The table. It should hold every label, or declare them in a category dtype.
            categorical: Columns that hold labels, whatever they look like: integer codes, say.
                These three options take names, or a boolean mask of all columns.
            ignore: Columns to leave out.
            real: Columns that are Gaussian, although they hold only a few values here.
            warp: Whether to straighten skewed measurements. The model then sees other units: add
                `log_jacobian` to its log p, or use `Schema.log_marginal`.
            support: Whether a column of numbers keeps to the values that it shows: a few, whole
                ones, those within bounds, or one that it often takes exactly. For the last it has
                two columns in the model. Other numbers then get a low, finite score.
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
            columns.append(
                infer_column(name, cells := reader[name], kinds.get(name), warp, support)
            )
            if columns[-1].holds_numbers and columns[-1].labels != (0, 1) and name not in kinds:
                are_all_flags &= is_flags(cells)
                constant.append(len(columns) - 1)
        # In a table of flags, such as pixels, some never change.
        if are_all_flags and any(x.kind == "binary" for x in columns):
            for place in constant:
                columns[place] = flag_column(names[place], columns[place].dtype, support)
        return cls(tuple(columns), frames.library_of(frame))

    def __repr__(self) -> str:
        listed = [f"{column.name!r}: {column}" for column in self._columns]
        return f"Schema({', '.join(listed if len(listed) < 13 else [*listed[:12], '...'])})"

    def __str__(self) -> str:
        """Every column, on a line of its own if they are many."""
        lines = [f"\n    {column.name!r}: {column}," for column in self._columns]
        return repr(self) if len(lines) < 5 else f"Schema({''.join(lines)}\n)"

    @property
    def names(self) -> tuple[Any, ...]:
        """The columns, in the model's order."""
        return tuple(column.name for column in self._columns)

    @functools.cached_property
    def layer(self) -> Layer:
        """The visible layer, for `init`."""
        parts: list[Layer] = []
        for (kind, size), run in itertools.groupby(part for x in self._columns for part in x.parts):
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
        v = encode(self, read(self, frame)).states
        return v, ~np.isnan(v)

    def log_jacobian(self, frame: Any) -> np.ndarray:
        """What to add to each row's log p for a density in the table's units: 0 with no warp."""
        return encode(self, read(self, frame)).log_jacobian

    def log_marginal(self, params: RBM, frame: Any, **options: Any) -> np.ndarray:
        """The log p of each row's known cells, in the table's own units.

        It is a mass in a discrete column, and a density in any other. The options are those of
        `jrbm.log_marginal`.
        """
        return score(
            check_schema(self, check_shapes(params).layer), params, read(self, frame), **options
        )

    def decode(self, v: ArrayLike) -> Any:
        """A table with the original labels and dtypes, and a hole for each NaN.

        `v` holds states, or means as from `impute`. Means give each column's likeliest label. A
        column of integers is rounded.
        """
        return build(self, as_states(self, v), {})


def read(
    schema: Schema, frame: Any, without: tuple[Any, ...] = (), allows_unknown: bool = False
) -> np.ndarray:
    """The columns' readings. Those in `without` are holes, and need not be there."""
    reader = Reader(frame)
    present = set(reader.names)
    if missing := [name for name in schema.names if name not in present and name not in without]:
        raise ValueError(
            f"The table has no column {missing[0]!r}; its columns are {reader.names[:20]}. "
            "Rename one, or add it, with missing values where it is unknown."
        )
    holes = np.full(reader.num_rows, np.nan)
    found = [
        holes if x.name in without else x.read(reader[x.name], allows_unknown)
        for x in schema._columns
    ]
    return np.stack(found, axis=1)


def stays_sparse(schema: Schema, table: Any) -> bool:
    """Whether a table is sparse, and its entries are already states."""
    is_plain = all(
        x.kind != "categorical" and x.warp == Warp() and not x.support for x in schema._columns
    )
    return is_sparse(table) and is_plain and schema.names == tuple(range(table.shape[1]))


def encode(
    schema: Schema, readings: np.ndarray, offsets: np.ndarray | None = None, doubts: bool = False
) -> Encoded:
    """As `Column.encode`. `offsets` is shaped as the readings."""
    offsets = np.zeros(readings.shape[1]) if offsets is None else offsets
    each = [
        x.encode(readings[:, i], offsets[..., i], doubts) for i, x in enumerate(schema._columns)
    ]
    return Encoded(np.hstack([x.states for x in each]), np.sum([x.log_jacobian for x in each], 0))


def num_nodes(schema: Schema) -> int:
    """The points at which the mass of a row's whole numbers is summed, or 0 if it has none."""
    return max(column.support.nodes if column.support else 0 for column in schema._columns)


def _log_masses(
    schema: Schema, params: RBM, readings: np.ndarray, doubts: bool, options: Any
) -> np.ndarray:
    """A row's whole numbers span a box, over which the density is averaged on a Latin hypercube."""
    count, width = max(num_nodes(schema), 1), readings.shape[1]
    # Fixed irrational strides shuffle the columns, so that a score never changes.
    strides = np.sqrt(2 + np.arange(width) * np.pi)
    ranks = np.argsort(np.outer(np.arange(count), strides) % 1, axis=0, stable=True)
    nodes, found, size = (ranks + 0.5) / count - 0.5, [], max(1, _CELLS_AT_ONCE // (count * width))
    for first in range(0, max(len(readings), 1), size):
        rows = readings[first : first + size]
        v, logs = encode(schema, rows.repeat(count, 0), np.tile(nodes, (len(rows), 1)), doubts)
        observed = ~np.isnan(v) if np.isnan(v).any() else None
        logs += np.asarray(log_marginal(params, v, observed=observed, **options), float)
        found.append(np.logaddexp.reduce(logs.reshape(-1, count), axis=1) - np.log(count))
    return np.concatenate(found)


def score(schema: Schema, params: RBM, readings: np.ndarray, **options: Any) -> np.ndarray:
    if options.get("log_z") is None:
        sums = {name: value for name, value in options.items() if name != "log_z"}
        log_z = float(log_partition(params, **sums))
        options["log_z"] = log_z if abs(log_z) < LARGEST_PRECISE_LOG_Z else None
    logs = _log_masses(schema, params, readings, False, options)
    # A number past all that training saw may be the model's, or a stray.
    rows = np.any([x.is_doubtful(readings[:, i]) for i, x in enumerate(schema._columns)], axis=0)
    if rows.any():
        logs[rows] = np.logaddexp(
            logs[rows], _log_masses(schema, params, readings[rows], True, options)
        )
    return logs


def places(schema: Schema) -> dict[Any, slice]:
    """Where each column's parts stand among those of the model."""
    ends = np.cumsum([len(column.parts) for column in schema._columns]).tolist()
    return dict(zip(schema.names, map(slice, [0, *ends], ends), strict=False))


def as_states(schema: Schema, v: ArrayLike) -> np.ndarray:
    """Checked states, from states or from means."""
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
    return rows


def encode_given(schema: Schema, given: Any) -> tuple[np.ndarray, dict[Any, Any]]:
    """One row of states from the values of some columns, and those values as a table has them."""
    if not isinstance(given, Mapping):
        raise ValueError(f"given is {given!r}, but must be a dictionary from columns to values.")
    readings, fixed = np.full((1, len(schema.names)), np.nan, np.longdouble), {}
    for name, value in given.items():
        schema.labels(name)
        column = schema._columns[place := schema.names.index(name)]
        readings[:, place] = own = column.read(frames.one_cell(value))
        if np.isnan(states := column.encode(own).states).all():
            raise ValueError(
                f"given has {value!r} for column {name!r}, which is {column} and never held such a "
                "value. Give one that is like those of the training rows, or leave the column out."
            )
        fixed[name] = column.decode(states).values[0] if column.labels else value
    return encode(schema, readings).states[0], fixed


def build(schema: Schema, states: np.ndarray, fixed: Mapping[Any, Any]) -> Any:
    """A new table, in which some columns have a fixed value."""
    own = places(schema)
    columns = {
        column.name: column.decode(states[:, own[column.name]]) for column in schema._columns
    }
    columns |= {name: columns[name]._replace(values=[x] * len(states)) for name, x in fixed.items()}
    return frames.build(schema._library, columns)


def fill(schema: Schema, frame: Any, states: np.ndarray) -> Any:
    """A copy of a table, in which only the holes have changed."""
    reader, own, columns = Reader(frame), places(schema), {}
    for column in schema._columns:
        if (holes := reader[column.name].holes).any():
            columns[column.name] = column.decode(states[holes, own[column.name]])
    return frames.fill_holes(frame, columns)


def check_schema(schema: Any, layer: Layer) -> Schema:
    if not isinstance(schema, Schema):
        raise ValueError(f"schema is a {type(schema).__name__}. Pass one from Schema.infer.")
    own = schema.layer
    if not own.layout.matches(layer.layout):
        raise ValueError(
            f"The schema's layer is {own}, but the model's is {layer}. Pass the schema that the "
            "model was trained with."
        )
    return schema
