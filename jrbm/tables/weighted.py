"""A table as its distinct rows with their weights, so that repeats and order do not matter."""

from typing import Any

import numpy as np

from jrbm.runtime.arrays import is_sparse
from jrbm.tables import schema as schemas

_MOST_REPEATED_ROWS = 100_000
# A whole number stands anywhere in its cell. So small tables are copied up to about this size.
_ROWS_TO_FILL_CELLS = 3000


def repeated_rows(weights: np.ndarray) -> np.ndarray:
    """Row numbers to infer a schema from. A whole weight counts as so many rows, within reason."""
    counts = np.ceil(weights / max(1, weights.sum() / _MOST_REPEATED_ROWS))
    return np.repeat(
        np.arange(len(weights)), np.where((weights % 1).any(), weights > 0, counts).astype(int)
    )


def distinct_rows(table: Any, weights: np.ndarray) -> tuple[Any, np.ndarray]:
    if is_sparse(table):
        table = table.tocsr().astype(float)
        table.sum_duplicates()
        table.eliminate_zeros()
        pieces = (
            np.split(x, table.indptr[1:-1]) for x in (table.indices.astype(float), table.data)
        )
        keys = np.array([a.tobytes() + b.tobytes() for a, b in zip(*pieces, strict=True)], object)
    else:
        # Two floats hold the digits of the widest one, whose own bytes include padding.
        known = np.nan_to_num(table, nan=np.pi * 1e300) + 0
        parts = (
            [known]
            if known.dtype == float
            else [known.astype(float), (known - known.astype(float)).astype(float)]
        )
        keys = np.hstack(parts).view(f"V{8 * len(parts) * table.shape[1]}")[:, 0]
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    return table[first], np.bincount(places, weights)


def spread_over_cells(
    random: np.random.Generator, schema: schemas.Schema, readings: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """States with each whole number at a random place in its cell, and the row of each."""
    counts = np.ceil(
        _ROWS_TO_FILL_CELLS * weights / weights.sum() * (schemas.num_nodes(schema) > 1)
    )
    sources = np.repeat(np.arange(len(weights)), counts.clip(1).astype(int))
    offsets = random.uniform(-0.499, 0.499, (len(sources), readings.shape[1]))
    return schemas.encode(schema, readings[sources], offsets).states, sources
