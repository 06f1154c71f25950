"""The rows that a model is fitted to, and the graph that it is fitted on."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import numpy as np

from jrbm.ising import inputs
from jrbm.ising.labels import Labels, labels_along
from jrbm.ising.model import Ising
from jrbm.runtime import labels as frame_labels
from jrbm.runtime.arrays import ArrayLike, as_array, concrete
from jrbm.runtime.checks import check_sample_weight
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import dot

_CELLS_AT_ONCE = 2**14
_MIN_ROWS_AT_ONCE = 128
# The optimiser keeps a few dozen vectors with an entry for each edge.
_BYTES_PER_EDGE = 512


@dataclasses.dataclass(frozen=True)
class Rows:
    """Checked data.

    Attributes:
        spins: ±1 in int8, shaped `(rows, spins)`.
        shares: Each row's share of the weight. They add up to 1.
        count: The number of rows, or the sum of their weights if that is more.
        binary: Whether the data held 0 and 1.
        labels: The names of a frame's columns, or None.
    """

    spins: np.ndarray
    shares: np.ndarray
    count: float
    binary: bool
    labels: Labels | None

    @functools.cached_property
    def means(self) -> np.ndarray:
        return np.sum([dot(spins, shares) for spins, shares in self.batches()], axis=0)

    def batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields spins in float64, shaped `(spins, rows of a batch)`, and those rows' shares."""
        size = max(_MIN_ROWS_AT_ONCE, _CELLS_AT_ONCE // self.spins.shape[1])
        for start in range(0, len(self.spins), size):
            batch = self.spins[start : start + size].T
            yield batch.astype(np.float64, order="C"), self.shares[start : start + size]


def read_rows(data: ArrayLike, sample_weight: ArrayLike | None) -> Rows:
    """Checks a table of ±1, or of 0 and 1, and merges its equal rows."""
    inputs.check_no_mappings(data, "data")
    table = _as_concrete(data, "data")
    if table.ndim != 2 or table.size == 0:
        raise ValueError(
            f"data has shape {table.shape}, but must have a row for each sample and a column for "
            "each spin."
        )
    labels = labels_along(data, 1)
    binary = _holds_zeros_and_ones(table, labels)

    weights = np.ones(len(table))
    if sample_weight is not None:
        frame_labels.check_rows(data=data, sample_weight=sample_weight)
        weights = _as_concrete(sample_weight, "sample_weight").astype(np.float64)
        check_sample_weight(weights, (len(table),))
    count = max(np.count_nonzero(weights), weights.sum())

    is_up = table > 0
    packed = np.ascontiguousarray(np.packbits(is_up, axis=1))
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, firsts, row_of = np.unique(keys, return_index=True, return_inverse=True)
    shares = np.bincount(row_of, weights / weights.max())
    spins = np.where(is_up[firsts], np.int8(1), np.int8(-1))
    return Rows(spins, shares / shares.sum(), float(count), binary, labels)


def _as_concrete(values: ArrayLike, name: str) -> np.ndarray:
    array = concrete(as_array(values, name))
    if array is None:
        raise ValueError(
            f"{name} is traced, but fit works in NumPy's float64. Call it outside jit, vmap and "
            "grad."
        )
    return array


def _holds_zeros_and_ones(table: np.ndarray, labels: Labels | None) -> bool:
    """Says which values a table has, and raises if they are no pair. Ones alone count as spins."""

    def first_cell(flags: np.ndarray) -> str:
        row, column = np.unravel_index(flags.argmax(), flags.shape)
        return f"row {row}, column {int(column) if labels is None else labels[column]!r}"

    is_hole = np.isnan(table)
    if is_hole.any():
        raise ValueError(
            f"data has holes (NaN) in {is_hole.sum():,} of its cells, first in "
            f"{first_cell(is_hole)}. An Ising model is fitted to whole rows, so leave out those "
            "with holes, or train an RBM with jrbm.fit(..., observed=)."
        )
    is_zero = table == 0
    is_minus_one = table < 0
    is_other = ~is_zero & (np.abs(table) != 1)
    if is_other.any():
        raise ValueError(
            f"data holds {table[is_other][0]:g} in {first_cell(is_other)}, but its values must be "
            "-1 and 1, or 0 and 1. Convert them, as with data > threshold."
        )
    if is_zero.any() and is_minus_one.any():
        raise ValueError(
            f"data holds -1 in {first_cell(is_minus_one)} and 0 in {first_cell(is_zero)}, but its "
            "values must be -1 and 1, or 0 and 1. If one of them marks holes, leave out those rows."
        )
    return bool(table.dtype == bool or is_zero.any())


def read_graph(edges: ArrayLike | None, rows: Rows) -> Ising:
    """Returns a model with the edges and labels that the fitted one will have."""
    num_spins = rows.spins.shape[1]
    if edges is None:
        num_pairs = math.comb(num_spins, 2)
        subject = f"A fit of all {num_pairs:,} pairs"
        check_memory(_BYTES_PER_EDGE * num_pairs, subject, "Pass edges= for a sparse graph.")
        edges = np.column_stack(np.triu_indices(num_spins, 1))
    if not inputs.is_graph(edges):
        return Ising(0.0, np.zeros(num_spins), edges=edges, labels=rows.labels)
    graph = Ising(0.0, edges=edges, labels=rows.labels)
    if graph.num_spins != num_spins:
        raise ValueError(
            f"The graph has {graph.num_spins} nodes, but data has {num_spins} columns. Give it a "
            "node for each column."
        )
    return graph
