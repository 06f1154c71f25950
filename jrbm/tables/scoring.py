"""The one way to score a table: the log p of each row's known cells, in the table's own units.

    log p(row) = log mean_nodes exp(log p(states) + log correction)

The correction holds the slopes of the warps, which take numbers to the model's states, and the cost
of any cell that its column cannot hold. A row's whole numbers span a box of unit cells, whose mass
is the mean density at some fixed points in it, called nodes. With no whole column there is one
node, the row itself.
"""

from typing import Any

import jax
import numpy as np

from jrbm.core import log_marginal, log_partition
from jrbm.mcmc.annealing.diagnostics import Estimate
from jrbm.mcmc.annealing.measured import Measured
from jrbm.mcmc.marginal import estimate_log_marginal
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array
from jrbm.runtime.batches import Batch, RowCost, map_rows
from jrbm.runtime.maths import softmax
from jrbm.tables import encoding
from jrbm.tables.encoding import Columns

# Below this, float32 keeps enough decimals of log Z to subtract it from a free energy.
_LARGEST_PRECISE_LOG_Z = 1e5
# A row's nodes share its budget, but each keeps enough for a verdict.
_LEAST_SHARED_SWEEPS = 160_000
# Its nodes are nearly the same problem, so a real fault shows in many, and bad luck in few.
_LEAST_RELIABLE_SHARE = 0.75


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
    nodes = _nodes_of(columns)

    def score_batch(_batch: Batch, _context: None, rows: np.ndarray) -> np.ndarray:
        states, log_correction = _encode_at_nodes(columns, rows, nodes)
        observed = encoding.observed_mask(states)
        log_p = log_marginal(params, states, observed=observed, log_z=log_z, **options)
        return _log_mean_over_nodes(_by_row(log_p, nodes) + log_correction)

    return map_rows(score_batch, None, readings, cost=RowCost(numbers=nodes.size, terms=None))


def estimate_score(
    key: jax.Array,
    columns: Columns,
    params: RBM,
    readings: np.ndarray,
    *,
    log_z: Estimate | Measured | float,
    num_sweeps: int,
    **options: Any,
) -> Measured:
    """As `score`, at any size. The options are those of `estimate_log_marginal`."""
    params = params.replace(schema=None)
    nodes = _nodes_of(columns)
    node_sweeps = max(num_sweeps // len(nodes), min(num_sweeps, _LEAST_SHARED_SWEEPS))

    def score_batch(batch: Batch, _context: None, rows: np.ndarray) -> Measured:
        states, log_correction = _encode_at_nodes(columns, rows, nodes)
        log_p = estimate_log_marginal(
            jax.random.fold_in(key, batch.numbers.min(initial=2**31)),
            params,
            states,
            observed=encoding.observed_mask(states),
            log_z=log_z,
            num_sweeps=node_sweeps,
            **options,
        )
        log_densities = _by_row(log_p.value, nodes) + log_correction
        own_variances = _by_row(log_p.stderr, nodes) ** 2 - _by_row(log_p.shared_stderr, nodes) ** 2
        shares = np.nan_to_num(softmax(log_densities))
        shared = (shares * _by_row(log_p.shared_stderr, nodes)).sum(1)
        return Measured(
            value=_log_mean_over_nodes(log_densities),
            stderr=np.sqrt((shares**2 * own_variances.clip(0)).sum(1) + shared**2),
            reliable=_by_row(log_p.reliable, nodes).mean(1) >= _LEAST_RELIABLE_SHARE,
            shared_stderr=shared,
        )

    with np.errstate(invalid="ignore"):
        return map_rows(score_batch, None, readings, cost=RowCost(numbers=nodes.size, terms=None))


def _nodes_of(columns: Columns) -> np.ndarray:
    return _latin_hypercube(max(encoding.num_nodes(columns), 1), len(columns))


def _encode_at_nodes(
    columns: Columns, rows: np.ndarray, nodes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the states at each node of each row, and their log corrections `(rows, nodes)`."""
    copies = rows.repeat(len(nodes), axis=0)
    offsets = np.tile(nodes, (len(rows), 1))
    states, log_correction = encoding.encode_for_score(columns, copies, offsets)
    return states, _by_row(log_correction, nodes)


def _by_row(values: Array, nodes: np.ndarray) -> np.ndarray:
    return np.asarray(values, float).reshape(-1, len(nodes))


def _log_mean_over_nodes(log_densities: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(log_densities, axis=1) - np.log(log_densities.shape[1])


def _latin_hypercube(num_nodes: int, num_columns: int) -> np.ndarray:
    """Returns points in the unit cube around 0, which are evenly spaced along each axis."""
    # Fixed irrational strides shuffle the axes, so that a row's score never changes.
    strides = np.sqrt(2 + np.arange(num_columns) * np.pi)
    ranks = np.argsort(np.outer(np.arange(num_nodes), strides) % 1, axis=0, stable=True)
    return (ranks + 0.5) / num_nodes - 0.5
