"""Whole tables on their way to a model's states, and back.

    cells --read--> readings --encode--> states --decode--> cells

These functions do for all columns of a schema what a `Column` does for one. Readings are shaped
`(rows, columns)`, and hold a label's code, or the number itself, or NaN at a hole. States are
shaped `(rows, model's columns)`, since one column of a table may have two parts in the model.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary, Categorical
from jrbm.layers.gaussian import Gaussian
from jrbm.layers.mixed import Mixed
from jrbm.layers.states import check_values
from jrbm.runtime.arrays import ArrayLike, as_array, is_sparse
from jrbm.runtime.checks import check_choice
from jrbm.tables import frames, notices
from jrbm.tables.columns import UNKNOWN, Column, Encoded
from jrbm.tables.frames import NewCells, Table, TableReader
from jrbm.tables.transforms import Warp

Columns = Sequence[Column]
UNKNOWN_CHOICES = ("rare", "missing", "error")


def layer_of(columns: Columns) -> Layer:
    """Returns the visible layer that holds the columns' states."""
    parts = [part for column in columns for part in column.parts]
    layers: list[Layer] = []
    for (kind, num_labels), run in itertools.groupby(parts):
        count = len(list(run))
        if kind == "categorical":
            layers.append(Categorical(count, num_labels))
        elif kind == "binary":
            layers.append(Binary(count))
        else:
            layers.append(Gaussian(count))
    return layers[0] if len(layers) == 1 else Mixed(*layers)


def state_slices(columns: Columns) -> list[slice]:
    """Returns where each column's parts stand among the model's columns."""
    edges = itertools.accumulate((len(column.parts) for column in columns), initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def place_of(columns: Columns, name: Hashable) -> int:
    """Returns the place of the column with that name, or raises."""
    names = [column.name for column in columns]
    if name not in names:
        raise ValueError(f"There is no column {name!r}. Choose among {names[:20]}.")
    return names.index(name)


def num_nodes(columns: Columns) -> int:
    """Returns the number of points at which a row's mass is summed, or 0 if no column is whole."""
    return max(column.num_nodes for column in columns)


def are_sparse_states(columns: Columns, table: Table) -> bool:
    """Whether a table is sparse and its entries are already states, so that it can stay sparse."""
    if not is_sparse(table) or [column.name for column in columns] != list(range(table.shape[1])):
        return False
    for column in columns:
        if column.kind == "categorical" or column.warp != Warp() or column.support is not None:
            return False
    entries = table.tocoo()
    is_binary = np.array([column.kind == "binary" for column in columns])
    return bool(np.isin(entries.data[is_binary[entries.col]], (0, 1)).all())


def read(
    columns: Columns, table: Table, handle_unknown: str, left_out: Collection[Hashable] = ()
) -> np.ndarray:
    """Returns a table's readings, and warns of any cells that their columns cannot hold.

    Args:
        columns: They are found in the table by name, and any others are ignored.
        table: A frame or an array.
        handle_unknown: An unknown label reads as `UNKNOWN` with "rare", and as a hole with
            "missing". With "error" it is refused.
        left_out: The names of columns that read as holes, and need not be in the table.
    """
    check_choice(handle_unknown, "handle_unknown", UNKNOWN_CHOICES)
    reader = TableReader(table)
    present = set(reader.names)
    readings = []
    for column in columns:
        if column.name in left_out:
            readings.append(np.full(reader.num_rows, math.nan))
        elif column.name in present:
            readings.append(_read_cells(column, reader[column.name], handle_unknown))
        else:
            raise ValueError(
                f"The table has no column {column.name!r}; its columns are {reader.names[:20]}. "
                "Rename one, or add it, with missing values where it is unknown."
            )
    rows = np.stack(readings, axis=1)
    _warn_of_odd_cells(columns, reader, rows)
    return rows


def find_odd_numbers(columns: Columns, readings: np.ndarray) -> np.ndarray:
    """Returns whether each of the readings is a number that its column cannot hold."""
    return np.stack([column.are_odd(readings[:, i]) for i, column in enumerate(columns)], axis=1)


def _warn_of_odd_cells(columns: Columns, reader: TableReader, readings: np.ndarray) -> None:
    holds_codes = np.array([not column.holds_numbers for column in columns])
    is_odd = find_odd_numbers(columns, readings) | (holds_codes & (readings == UNKNOWN))
    if is_odd.any():
        where = reader.describe_cells(is_odd, [column.name for column in columns])
        notices.warn(
            f"Some cells are not among their columns' values: {where}. Such a number counts as the "
            "nearest one that its column can hold, and such a label as a hole. Both lower a score. "
            "Correct them, or make them missing values."
        )


def _read_cells(column: Column, cells: frames.Cells, handle_unknown: str) -> np.ndarray:
    readings = column.read(cells)
    if column.holds_numbers:
        return readings
    is_unknown = readings == UNKNOWN
    if handle_unknown == "missing":
        readings[is_unknown] = math.nan
    if handle_unknown == "error" and is_unknown.any():
        first = is_unknown[~cells.holes].argmax()
        raise ValueError(column.describe_unknown(cells.known.tolist()[first]))
    return readings


def encode(columns: Columns, readings: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
    """Returns states as `Column.encode` does. Any `offsets` are shaped as the readings."""
    if offsets is None:
        offsets = np.zeros((1, len(columns)))
    states = [column.encode(readings[:, i], offsets[:, i]) for i, column in enumerate(columns)]
    return np.hstack(states)


def encode_for_score(columns: Columns, readings: np.ndarray, offsets: np.ndarray) -> Encoded:
    """Returns states as `Column.encode_for_score` does, with the sum of the corrections."""
    states = []
    log_correction = np.zeros(len(readings))
    for i, column in enumerate(columns):
        encoded = column.encode_for_score(readings[:, i], offsets[:, i])
        states.append(encoded.states)
        log_correction += encoded.log_correction
    return Encoded(np.hstack(states), log_correction)


def observed_mask(states: Table) -> np.ndarray | None:
    """Returns the `observed=` of some states. With no holes it is None, which is quicker."""
    if is_sparse(states):
        return None
    is_hole = np.isnan(states)
    return ~is_hole if is_hole.any() else None


def encode_given(
    columns: Columns, given: Mapping[Hashable, object]
) -> tuple[np.ndarray, dict[Hashable, object]]:
    """Returns one row of states for the values of some columns, and those values as cells."""
    if not isinstance(given, Mapping):
        raise ValueError(f"given is {given!r}, but must be a dictionary from columns to values.")
    readings = np.full((1, len(columns)), math.nan, np.longdouble)
    cells = {}
    odd = []
    for name, value in given.items():
        place = place_of(columns, name)
        column = columns[place]
        (reading,) = _read_cells(column, frames.single_cell(value), "error")
        if np.isnan(reading):
            raise ValueError(
                f"given has {value!r} for column {name!r}, which is a missing value. Give one that "
                "is like those of the training rows, or leave the column out."
            )
        readings[0, place] = reading
        cells[name] = value if column.holds_numbers else column.labels[int(reading)]
        if column.are_odd(np.array([reading]), column.evidence_range)[0]:
            odd.append(place)
    states = encode(columns, readings)
    if odd:
        _warn_of_odd_evidence(columns, odd, cells, states)
    return states[0], cells


def _warn_of_odd_evidence(
    columns: Columns, places: list[int], given: Mapping[Hashable, object], states: np.ndarray
) -> None:
    """Warns that the columns at `places` are encoded, in `states`, as values other than given."""
    nearest = decode(columns, states)
    names = [columns[place].name for place in places]
    changes = [
        f"{name!r} is {given[name]}, and counts as {nearest[name].values[0]:.6g}" for name in names
    ]
    notices.warn(
        f"Some cells are not among their columns' values: {len(places)} in given. Column "
        f"{'. Column '.join(changes)}. The other columns are drawn for the values that count."
    )


def check_states_or_means(layer: Layer, v: ArrayLike) -> np.ndarray:
    """Returns rows of checked states. A row of means gives each column's likeliest label."""
    rows = np.atleast_2d(np.asarray(as_array(v, "v"), float))
    if rows.ndim != 2 or rows.shape[1] not in (layer.num_columns, layer.num_features):
        raise ValueError(
            f"v has shape {rows.shape}. Pass rows of {layer.num_columns} states, or of "
            f"{layer.num_features} means; reshape any further leading axes into one."
        )
    if rows.shape[1] != layer.num_columns:
        rows = np.stack([_likeliest(means) for means in split_features(layer, rows)], axis=1)
    # The mean of a column with one label is 1, but its code is 0.
    is_only_label = (layer.layout.sizes == 1) & (rows > 0.5) & (rows < 1.5)
    rows = np.where(is_only_label, 0, rows)
    check_values(layer, rows, "v", ~np.isnan(rows))
    return rows


def split_features(layer: Layer, features: np.ndarray) -> list[np.ndarray]:
    """Cuts rows of features into a block for each of the layer's columns."""
    return np.split(features, np.cumsum(layer.layout.widths)[:-1], axis=1)


def _likeliest(means: np.ndarray) -> np.ndarray:
    """Returns the likeliest code of a column with several features, and the mean of any other."""
    if means.shape[1] == 1:
        return means[:, 0]
    return np.where(np.isnan(means).any(axis=1), math.nan, means.argmax(axis=1))


def decode(columns: Columns, states: np.ndarray) -> dict[Hashable, NewCells]:
    """Returns each column's cells, by name."""
    return {
        column.name: column.decode(states[:, parts])
        for column, parts in zip(columns, state_slices(columns), strict=True)
    }


def fill_holes(columns: Columns, table: Table, states: np.ndarray) -> Table:
    """Returns a copy of a table, whose holes are filled from the states of the same rows."""
    reader = TableReader(table)
    fills = {}
    for column, parts in zip(columns, state_slices(columns), strict=True):
        holes = reader[column.name].holes
        if holes.any():
            fills[column.name] = column.decode(states[holes, parts])
    return frames.fill_holes(table, fills)
