"""An estimator's means and samples for encoded rows, exact where that is possible.

A row whose sum is past `max_units` is annealed instead. NaN marks a hole throughout this file.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jrbm
from jrbm.exact.evidence import are_too_large
from jrbm.exact.solver import count_terms
from jrbm.mcmc import budget

# A mean of so many samples is off by a sixteenth of their spread, which no score of a fill shows.
_SAMPLES_PER_ROW = 256
# These bound the memory of the samples.
_ROWS_AT_ONCE = 1024
# The frames between a warning and the user's call of the estimator, at most.
_PACKAGE_FRAMES = 4


class Answers(NamedTuple):
    """A model, with the limit on its exact sums and the budget for its estimates."""

    model: jrbm.RBM
    max_units: int
    num_sweeps: int

    def visible_means(self, states: np.ndarray) -> np.ndarray:
        """Returns the mean of each feature, given each row's known columns."""
        return self._means(jrbm.impute, self.model.layer.features, states)

    def hidden_means(self, states: np.ndarray) -> np.ndarray:
        """Returns the same for each hidden feature."""
        return self._means(jrbm.hidden_mean, partial(jrbm.hidden_mean, self.model), states)

    def column_means(self, states: np.ndarray, column: int) -> np.ndarray:
        """As `visible_means`, where one discrete column matters most.

        Each sample gives that column's exact probabilities given its other columns, so no
        probability is 0 for want of samples.
        """
        others = np.arange(states.shape[1]) != column
        return self._means(jrbm.impute, partial(jrbm.impute, self.model, observed=others), states)

    def _means(
        self, exact: Callable[..., jax.Array], of_state: Callable[..., object], states: np.ndarray
    ) -> np.ndarray:
        """Returns what `exact` gives for each row, or else the mean of `of_state` over samples."""
        observed = ~np.isnan(states)
        is_large = np.broadcast_to(are_too_large(self.model, observed, self.max_units), len(states))
        small = ~is_large
        of_small = exact(
            self.model, states[small], observed=observed[small], max_units=self.max_units
        )
        means = np.empty((len(states), of_small.shape[1]))
        means[small] = of_small
        is_reliable = np.ones(len(states), bool)

        large = np.flatnonzero(is_large)
        for first in range(0, len(large), _ROWS_AT_ONCE):
            rows = large[first : first + _ROWS_AT_ONCE]
            population = jrbm.anneal(
                jax.random.key(first),
                self.model,
                _SAMPLES_PER_ROW,
                v=states[rows],
                observed=observed[rows],
                num_sweeps=max(self.num_sweeps, budget.least_for(_SAMPLES_PER_ROW, len(rows))),
            )
            measured = population.mean(of_state)
            means[rows] = measured.value
            is_reliable[rows] = measured.reliable
        warn_of_unreliable_rows(is_reliable)
        return means

    def sample(self, key: jax.Array, count: int, evidence: np.ndarray) -> np.ndarray:
        """Returns states that agree with one row of evidence."""
        observed = ~np.isnan(evidence)
        given: dict[str, Any]
        if observed.any():
            given = {"v": evidence, "observed": observed}
            is_large = bool(are_too_large(self.model, observed, self.max_units))
        else:
            given = {}
            is_large = count_terms(self.model, self.max_units) == math.inf
        if not is_large:
            return np.asarray(
                jrbm.sample(key, self.model, count, max_units=self.max_units, **given)
            )

        num_sweeps = budget.ample_for(count, num_rows=1, base=self.num_sweeps)
        population = jrbm.anneal(key, self.model, count, num_sweeps=num_sweeps, **given)
        if not population.reliable:
            warn(f"These samples rest on an unreliable estimate: {population.estimate}.")
        return np.asarray(population.states)


def warn_of_unreliable_rows(is_reliable: np.ndarray) -> None:
    """Warns if the annealing of any row's holes has failed a diagnostic."""
    rows = np.flatnonzero(~is_reliable)
    if len(rows):
        warn(
            f"The results for {len(rows):,} of {len(is_reliable):,} rows rest on an unreliable "
            f"estimate over their holes. The first is row {rows[0]}, counting from 0."
        )


def warn(finding: str) -> None:
    """Warns of an unreliable estimate, and adds the estimator's remedies."""
    warnings.warn(
        f"{finding} Raise num_sweeps, or lower n_components to max_units.",
        RuntimeWarning,
        stacklevel=_PACKAGE_FRAMES,
    )
