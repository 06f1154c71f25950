"""How often, and how well, a run can afford to estimate the log p of its held-out rows.

All work is counted in sweeps of one chain, and never by the clock, so that a run repeats.
"""

import math
from typing import NamedTuple

import numpy as np

from jrbm.mcmc.budget import count_sharing
from jrbm.model.data import Dataset
from jrbm.model.energies import terms_per_row
from jrbm.model.rbm import RBM, fewest_bits
from jrbm.runtime.arrays import concrete

# A row's holes are summed out if they have at most 2 to this power states, and else annealed.
MAX_UNITS_OF_ROW = 10

# The estimates get this share of the sweeps that the steps are worth. An annealing sweep costs
# half as much again as a plain one, so they then take about a sixth of the run.
_SHARE = 0.14
# The work of an estimate that does not grow with its budget, in terms as `suits_host` counts them.
_OVERHEAD_TERMS = 1e8
# With fewer sweeps for log Z, it is seldom reliable. More are better spent on further checks.
_MIN_SWEEPS = 10_000
_MAX_SWEEPS = 250_000
# Between those bounds, an estimate gets about this many sweeps for each check of the run. So a
# longer run has both more checks and better ones.
_SWEEPS_PER_CHECK_OF_RUN = 8000
# The last check matters most. It gets up to so many times the sweeps, from this share of them all.
_LAST_CHECK_FACTOR = 3
_SHARE_FOR_LAST_CHECK = 0.2
_SWEEPS_PER_ANNEALED_ROW = 2000
# Rows with holes may take this share of all the sweeps at one check. If they need more, only some
# of them are scored, and at least so many.
_MAX_SHARE_FOR_ROWS = 0.25
_MIN_ROWS = 32


class EstimateBudget(NamedTuple):
    """What one estimate of the held-out log p spends.

    Attributes:
        log_z_sweeps: The `num_sweeps` for log Z.
        last_log_z_sweeps: The same at the last check of a call.
        row_sweeps: The `num_sweeps` for the rows that must be annealed.
        num_rows: How many of the rows are scored.
    """

    log_z_sweeps: int
    last_log_z_sweeps: int
    row_sweeps: int
    num_rows: int


class Plan(NamedTuple):
    """The budget of each estimate, and the number of steps that pays for one."""

    budget: EstimateBudget
    steps_per_check: int


def plan_estimates(
    params: RBM, data: Dataset, sweeps_per_step: float, num_steps: int, paying_steps: int
) -> Plan:
    """Divides the work that a run can spare among its checks.

    Args:
        params: The model.
        data: The held-out rows.
        sweeps_per_step: What a step of training is worth.
        num_steps: The steps of the whole run, past and to come. A resumed run so keeps its plan.
        paying_steps: The steps that must pay for the last check. A short call that extends a
            finished run has few.
    """
    spare_per_step = _SHARE * sweeps_per_step
    spare = spare_per_step * max(num_steps, 1)
    row_costs = _costs_of_rows(params, data)
    num_rows = len(row_costs)
    if data.observed is not None:
        affordable_rows = int(_MAX_SHARE_FOR_ROWS * spare / row_costs.mean())
        num_rows = min(num_rows, max(affordable_rows, _MIN_ROWS))
    other_work = num_rows * row_costs.mean() + _OVERHEAD_TERMS / terms_per_row(params)

    sweeps = np.clip(math.sqrt(spare * _SWEEPS_PER_CHECK_OF_RUN), _MIN_SWEEPS, _MAX_SWEEPS)
    last_sweeps = min(_LAST_CHECK_FACTOR * sweeps, sweeps + _SHARE_FOR_LAST_CHECK * spare)
    steps_per_check = (sweeps + other_work) / ((1 - _SHARE_FOR_LAST_CHECK) * spare_per_step)
    most_sweeps = max(spare_per_step * paying_steps - other_work, _MIN_SWEEPS)
    num_annealed = int((row_costs == _SWEEPS_PER_ANNEALED_ROW).mean() * num_rows)
    budget = EstimateBudget(
        log_z_sweeps=int(min(sweeps, most_sweeps)),
        last_log_z_sweeps=int(min(last_sweeps, most_sweeps)),
        row_sweeps=_SWEEPS_PER_ANNEALED_ROW * count_sharing(num_annealed),
        num_rows=num_rows,
    )
    return Plan(budget, math.ceil(steps_per_check))


def _costs_of_rows(params: RBM, data: Dataset) -> np.ndarray:
    """Returns the sweeps that each row's log weight is worth. A traced mask may hide anything."""
    num_rows = len(data.rows)
    bits = np.zeros(num_rows)
    if data.observed is not None:
        mask = concrete(data.observed)
        bits += fewest_bits(params) if mask is None else params.layer.layout.missing_bits(mask)
    bits = np.minimum(bits, params.hidden_layer.layout.num_bits)
    return np.where(bits > MAX_UNITS_OF_ROW, _SWEEPS_PER_ANNEALED_ROW, 0.5 * 2 ** bits.clip(max=64))
