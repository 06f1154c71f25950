"""The one way to score a table: the log p of each row's known cells, in the table's own units.

    log p(row) = log mean_nodes exp(log p(states) + log correction)

The correction holds the slopes of the warps, which take numbers to the model's states, and the cost
of any cell that its column cannot hold. A row's whole numbers span a box of unit cells, whose mass
is the mean density at some fixed points in it, called nodes. With no whole column there is one
node, the row itself.
"""

from typing import Any

import numpy as np

from jrbm.core import log_marginal, log_partition
from jrbm.model.rbm import RBM
from jrbm.runtime.batches import Batch, RowCost, map_rows
from jrbm.tables import encoding
from jrbm.tables.encoding import Columns

# Below this, float32 keeps enough decimals of log Z to subtract it from a free energy.
_LARGEST_PRECISE_LOG_Z = 1e5


def precise_or_none(log_z: float) -> float | None:
    """Returns an exact log Z as `log_marginal` should get it: None if it is too large to subtract.

    `log_marginal` then sums it again, in a way that cancels its large part.
    """
    return log_z if abs(log_z) < _LARGEST_PRECISE_LOG_Z else None


def score(columns: Columns, params: RBM, readings: np.ndarray, **options: Any) -> np.ndarray:
    """Returns the score of each row of readings. The options are those of `log_marginal`."""
    # A schema is part of a model's pytree structure, so each new one would compile again.
    params = params.replace(schema=None)
    log_z = options.pop("log_z", None)
    if log_z is None:
        log_z = precise_or_none(float(log_partition(params, **options)))

    def score_batch(_batch: Batch, _context: None, rows: np.ndarray) -> np.ndarray:
        states, log_correction = encode_at_nodes(columns, rows)
        observed = encoding.observed_mask(states)
        log_p = log_marginal(params, states, observed=observed, log_z=log_z, **options)
        by_node = np.asarray(log_p, float).reshape(log_correction.shape)
        return log_mean_over_nodes(by_node + log_correction)

    cost = RowCost(numbers=_count_nodes(columns) * len(columns), terms=None)
    return map_rows(score_batch, None, readings, cost=cost)


def encode_at_nodes(columns: Columns, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the states at each node of each row, and their log corrections `(rows, nodes)`."""
    nodes = _latin_hypercube(_count_nodes(columns), len(columns))
    copies = rows.repeat(len(nodes), axis=0)
    offsets = np.tile(nodes, (len(rows), 1))
    states, log_correction = encoding.encode_for_score(columns, copies, offsets)
    return states, log_correction.reshape(len(rows), len(nodes))


def log_mean_over_nodes(log_densities: np.ndarray) -> np.ndarray:
    """Returns the log of the mean density, with the nodes on the last axis."""
    return np.logaddexp.reduce(log_densities, axis=-1) - np.log(log_densities.shape[-1])


def _count_nodes(columns: Columns) -> int:
    return max(encoding.num_nodes(columns), 1)


def _latin_hypercube(num_nodes: int, num_columns: int) -> np.ndarray:
    """Returns points in the unit cube around 0, which are evenly spaced along each axis."""
    # Fixed irrational strides shuffle the axes, so that a row's score never changes.
    strides = np.sqrt(2 + np.arange(num_columns) * np.pi)
    ranks = np.argsort(np.outer(np.arange(num_nodes), strides) % 1, axis=0, stable=True)
    return (ranks + 0.5) / num_nodes - 0.5
