"""From the sums that the training loop keeps to the `History` that a user gets."""

import dataclasses

import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.train.checks import checked_entries
from jrbm.train.results import History
from jrbm.train.state import LoopState
from jrbm.train.step import FitConfig


def make_history(config: FitConfig, loop_state: LoopState, num_steps: int) -> History:
    """Returns the history of the first `num_steps` of this call.

    If a traced run has stopped short of them, the entries past its end are NaN.
    """
    sums, verdicts, step = to_host(
        (loop_state.history_sums, loop_state.verdicts, loop_state.state.step)
    )
    entry_length = min(config.steps_per_entry, num_steps)
    starts = np.arange(0, num_steps, config.steps_per_entry, dtype=np.int32)
    steps_taken = step - config.first_step
    counts = xp.clip(steps_taken - starts, 0, entry_length)
    end_steps = xp.minimum(config.first_step + starts + counts, step)

    sums = sums[: len(starts)]
    means = sums[:, :-1] / counts.astype(sums.dtype)[:, None]
    history = History(end_steps, **dict(zip(config.figure_names, means.T, strict=True)))
    if config.validation is None:
        return history
    history = dataclasses.replace(history, validation_metric=config.validation.metric)
    if verdicts is not None:
        return _with_estimates(config, history, sums[:, -1], verdicts)

    # An entry that was cut short has no score, unless the planned end of the call cut it.
    is_planned_end = (counts > 0) & (end_steps == config.last_step)
    is_scored = (counts == config.steps_per_entry) | is_planned_end
    scores = nan_unless(is_scored, sums[:, -1])
    return dataclasses.replace(
        history,
        validation=scores,
        validation_steps=end_steps,
        validation_stderr=nan_unless(is_scored, xp.zeros_like(scores)),
        validation_reliable=is_scored,
    )


def _with_estimates(config: FitConfig, history: History, scores: Array, verdicts: Array) -> History:
    """Adds the entries that have an estimate. A traced run has all that were planned to."""
    stderrs, marks = verdicts[: len(scores)].T
    if xp.is_host(marks):
        entries = np.flatnonzero(marks)
    else:
        entries = np.array([entry for entry in checked_entries(config) if entry < len(scores)], int)
    is_scored = marks[entries] != 0
    return dataclasses.replace(
        history,
        validation=nan_unless(is_scored, scores[entries]),
        validation_steps=history.step[entries],
        validation_stderr=nan_unless(is_scored, stderrs[entries]),
        validation_reliable=marks[entries] > 0,
    )
