"""A table as its distinct rows and their weights, so that neither repeats nor order matter."""

from typing import NamedTuple

import numpy as np

from jrbm.runtime.arrays import is_sparse
from jrbm.tables import encoding
from jrbm.tables.encoding import Columns
from jrbm.tables.frames import Table

# A schema is inferred from no more copies of rows than this, however large their weights.
_MOST_REPEATED_ROWS = 100_000
# A whole number stands anywhere in its cell. To show that, a small table is copied up to this size.
_ROWS_TO_FILL_CELLS = 3000
# Just inside a cell's edge, which may be a bound.
_LARGEST_OFFSET = 0.499
# Stands for a hole where rows are compared by their bytes, since NaN has many bit patterns.
_HOLE = np.pi * 1e300


class Copies(NamedTuple):
    """The states that a model is trained on.

    Attributes:
        states: One or more for each row of the table.
        sources: The row that each of them stands for.
    """

    states: Table
    sources: np.ndarray

    def share(self, weights: np.ndarray) -> np.ndarray:
        """Divides the weight of each row among its copies."""
        return (weights / np.bincount(self.sources))[self.sources]


def repeated_rows(weights: np.ndarray) -> np.ndarray:
    """Returns the row numbers to infer a schema from. Whole weights count as so many rows."""
    if (weights % 1).any():
        return np.flatnonzero(weights)
    counts = np.ceil(weights / max(1, weights.sum() / _MOST_REPEATED_ROWS))
    return np.repeat(np.arange(len(weights)), counts.astype(int))


def distinct_rows(rows: Table, weights: np.ndarray) -> tuple[Table, np.ndarray]:
    """Returns the distinct rows of an array in a fixed order, and the total weight of each."""
    if is_sparse(rows):
        rows = rows.tocsr().astype(float)
        rows.sum_duplicates()
        rows.eliminate_zeros()
        keys = _sparse_keys(rows)
    else:
        keys = _dense_keys(rows)
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return rows[firsts], np.bincount(groups, weights)


def _sparse_keys(rows: Table) -> np.ndarray:
    """Returns the bytes of each row of a canonical CSR matrix."""
    columns = np.split(rows.indices.astype(float), rows.indptr[1:-1])
    values = np.split(rows.data, rows.indptr[1:-1])
    keys = [
        row_columns.tobytes() + row_values.tobytes()
        for row_columns, row_values in zip(columns, values, strict=True)
    ]
    return np.array(keys, object)


def _dense_keys(rows: np.ndarray) -> np.ndarray:
    """Returns the bytes of each row."""
    values = np.nan_to_num(rows, nan=_HOLE) + 0  # Adding 0 turns -0 into 0.
    if values.dtype != float:
        # The bytes of the widest floats include padding, so two of float64 hold their digits.
        leading = values.astype(float)
        values = np.hstack([leading, (values - leading).astype(float)])
    bytes_per_row = values.itemsize * values.shape[1]
    return np.ascontiguousarray(values).view(f"V{bytes_per_row}")[:, 0]


def training_copies(
    random: np.random.Generator, columns: Columns, readings: np.ndarray, weights: np.ndarray
) -> Copies:
    """Encodes rows for training, with each whole number at a random place in its cell."""
    sources = np.arange(len(weights))
    num_nodes = encoding.num_nodes(columns)
    if not num_nodes:
        return Copies(encoding.encode(columns, readings), sources)
    if num_nodes > 1:  # With one node, cells are too narrow to need copies.
        counts = np.ceil(_ROWS_TO_FILL_CELLS * weights / weights.sum())
        sources = np.repeat(sources, counts.clip(1).astype(int))
    offsets = random.uniform(-_LARGEST_OFFSET, _LARGEST_OFFSET, (len(sources), len(columns)))
    return Copies(encoding.encode(columns, readings[sources], offsets), sources)
