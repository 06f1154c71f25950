"""Held-out rows, and their mean log p: exact where that is affordable, and otherwise estimated."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jrbm.exact.marginal import log_likelihoods
from jrbm.mcmc.annealing.diagnostics import Estimate
from jrbm.mcmc.estimate import estimate_log_partition
from jrbm.mcmc.marginal import estimate_log_marginal
from jrbm.model.data import Dataset
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.batches import gather_rows
from jrbm.runtime.checks import nan_unless
from jrbm.train.losses import weighted_sum
from jrbm.train.validation_budget import MAX_UNITS_OF_ROW, EstimateBudget

# Every row is scored, so padding costs time, and a small table gets only this much.
_MIN_PADDED_ROWS = 32
# So many training rows lead an estimate to the model's modes.
_NUM_LEADS = 1024
# A run's seed is folded with its steps, from 0, and with -1 and -2 for its start and its end.
_FOR_ESTIMATES = -3
# A row whose own annealing fails scores too low, which flatters no model. So a few may.
_MAX_UNRELIABLE_ROWS = 0.1


class Score(NamedTuple):
    """The mean log p of the held-out rows, its standard error, and whether to believe the two."""

    value: Array
    stderr: Array
    reliable: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Validation:
    """Held-out rows, and how they are used. Each scoring of them is called a check.

    Attributes:
        data: The rows.
        first_check: The entry of the call's history, from 0, that ends with its first check.
        entries_per_check: The number of entries from one check to the next.
        budget: What an estimate of the score may spend, or None if the score is exact.
        patience: The number of stale checks that ends training, or None to go on regardless.
    """

    data: Dataset
    first_check: int
    entries_per_check: int
    budget: EstimateBudget | None = dataclasses.field(metadata={"static": True})
    patience: int | None = dataclasses.field(metadata={"static": True})

    @property
    def is_exact(self) -> bool:
        """Whether the score is exact."""
        return self.budget is None

    @property
    def metric(self) -> str:
        """The name of the score."""
        return "log_likelihood" if self.is_exact else "estimated_log_likelihood"

    def padded(self) -> "Validation":
        """Adds weightless rows up to a round count, so that a new table seldom compiles anew."""
        if not self.is_exact:
            return self
        return dataclasses.replace(self, data=self.data.padded(_MIN_PADDED_ROWS))

    def score(
        self, params: RBM, seed: Array, training_data: Dataset, *, is_last: bool = False
    ) -> Score:
        """Returns the rows' weighted mean log p under a model from `check_params`.

        An estimate takes its random numbers from the run's `seed`, and its leads to the modes from
        `training_data`. Both are the same at every check. If the check `is_last`, it takes longer.
        """
        if self.budget is None:
            return self.exact_score(params)
        leads_seed, log_z_key, rows_seed = random.spawn(random.fold(seed, _FOR_ESTIMATES), 3)
        leads, known = _rows_at(training_data, training_data.pick(leads_seed, _NUM_LEADS))
        log_z = estimate_log_partition(
            log_z_key,
            params,
            data=leads,
            observed=known,
            num_sweeps=self.budget.last_log_z_sweeps if is_last else self.budget.log_z_sweeps,
            progress=False,
        )
        return _estimated_score(rows_seed, params, self.data, log_z, self.budget)

    def exact_score(self, params: RBM) -> Score:
        """Sums that mean, whatever it costs."""
        data = self.data
        row_numbers = np.arange(len(data.rows), dtype=np.int32)
        log_ps = log_likelihoods(params, data.take(row_numbers, params.weights.dtype))
        mean = weighted_sum(log_ps, data.weights(row_numbers, log_ps.dtype))
        return Score(nan_unless(data.valid, mean), np.zeros((), mean.dtype), np.array(True))


def _rows_at(data: Dataset, row_numbers: Array) -> tuple[Array, Array | None]:
    """Returns those rows and their mask, as a user would pass them."""
    rows = gather_rows(data.rows, row_numbers)
    return rows, None if data.observed is None else gather_rows(data.observed, row_numbers)


def _estimated_score(
    key: jax.Array, params: RBM, data: Dataset, log_z: Estimate, budget: EstimateBudget
) -> Score:
    """Scores as many rows as the budget allows, which are spread evenly over the table."""
    table_length = len(data.rows)
    row_numbers = np.linspace(0, table_length - 1, budget.num_rows).round().astype(np.int32)
    rows, observed = _rows_at(data, row_numbers)
    log_ps = estimate_log_marginal(
        key,
        params,
        rows,
        observed=observed,
        log_z=log_z,
        num_sweeps=budget.row_sweeps,
        max_units=MAX_UNITS_OF_ROW,
        progress=False,
    )
    values, reliable, stderr = to_host((log_ps.value, log_ps.reliable, log_ps.mean().stderr))
    weights = data.weights(row_numbers, values.dtype)
    weights = weights / weights.sum()
    mean = weighted_sum(values, weights)
    if budget.num_rows < table_length:
        # The rows that are left out might have scored otherwise.
        variance = weighted_sum(xp.square(values - mean), xp.square(weights))
        stderr = xp.sqrt(xp.square(stderr) + variance * (1 - budget.num_rows / table_length))
    # No row is reliable unless log Z is.
    is_reliable = xp.where(reliable, 0, weights).sum() <= _MAX_UNRELIABLE_ROWS
    return Score(nan_unless(data.valid, mean), stderr, is_reliable & data.valid)
