"""The scores of scoring.py for a model of any size, with error bars.

A row that is cheap to sum is scored there, and carries only the error of log Z. Any other is
annealed once, with its whole numbers at the middle of their box. That gives samples `x` of its
holes, and their probabilities `q(x)`. They serve every node of the box, by importance sampling:

    p(row) · Z = mean_x mean_nodes exp(-F(node, x) + log correction) / q(x)
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jrbm.core import free_energy
from jrbm.exact.evidence import are_too_large
from jrbm.mcmc import budget
from jrbm.mcmc.annealing.measured import Measured
from jrbm.mcmc.annealing.population import Population
from jrbm.mcmc.sampling import anneal
from jrbm.model.rbm import RBM
from jrbm.tables import encoding, scoring
from jrbm.tables.encoding import Columns

_SAMPLES_PER_ROW = 64
# It bounds the memory of every sample at every node.
_ROWS_AT_ONCE = 256


def estimate_score(
    key: jax.Array,
    columns: Columns,
    params: RBM,
    readings: np.ndarray,
    *,
    log_z: Measured,
    num_sweeps: int,
    max_units: int,
    **options: Any,
) -> Measured:
    """Returns the score of each row of readings. The options are those of `anneal`."""
    params = params.replace(schema=None)
    middles, _ = encoding.encode_for_score(columns, readings, np.zeros_like(readings, float))
    observed = ~np.isnan(middles)
    is_large = np.broadcast_to(are_too_large(params, observed, max_units), len(readings))
    total = float(log_z.value)
    scores = np.empty(len(readings))
    scores[~is_large] = scoring.score(
        columns, params, readings[~is_large], log_z=total, max_units=max_units
    )
    variances = np.zeros(len(readings))
    is_reliable = np.full(len(readings), bool(log_z.reliable))

    large = np.flatnonzero(is_large)
    for first in range(0, len(large), _ROWS_AT_ONCE):
        rows = large[first : first + _ROWS_AT_ONCE]
        population = anneal(
            jax.random.fold_in(key, first),
            params,
            _SAMPLES_PER_ROW,
            v=middles[rows],
            observed=observed[rows],
            num_sweeps=max(num_sweeps, budget.least_for(_SAMPLES_PER_ROW, len(rows))),
            **options,
        )
        log_weights = _log_weights_of_boxes(columns, params, readings[rows], population)
        scores[rows] = log_weights.value - total
        variances[rows] = np.square(log_weights.stderr)
        is_reliable[rows] &= log_weights.reliable

    # The log of an unbiased estimate is too low by about its variance, in every row alike.
    shared = np.hypot(float(log_z.stderr), np.minimum(variances, np.sqrt(variances)))
    return Measured(scores, np.sqrt(float(log_z.stderr) ** 2 + variances), is_reliable, shared)


def _log_weights_of_boxes(
    columns: Columns, params: RBM, readings: np.ndarray, population: Population
) -> Measured:
    """Returns `log(p(row) · Z)` for some rows, from samples of their holes."""
    at_nodes, log_correction = scoring.encode_at_nodes(columns, readings)
    at_nodes = at_nodes.reshape(*log_correction.shape, -1)
    # The axes are samples, rows, nodes and columns.
    samples = np.asarray(population.states)[:, :, None]
    states = np.where(np.isnan(at_nodes), samples, at_nodes)
    log_densities = log_correction - np.asarray(free_energy(params, states), float)
    log_ratios = scoring.log_mean_over_nodes(log_densities) - np.asarray(population.log_probs)

    top = log_ratios.max(0)
    ratios = np.exp(log_ratios - top)[..., None]
    means = dataclasses.replace(population, states=ratios, far_states=ratios[:1]).mean()
    mean = np.asarray(means.value, float)[:, 0]
    stderr = np.hypot(np.asarray(means.stderr)[:, 0] / mean, population.log_z.stderr)
    return Measured(top + np.log(mean), stderr, np.asarray(means.reliable))
