"""The loop around the training steps, and the result that it gives.

Under `jit` or `vmap` it is one compiled loop. Otherwise it runs in short blocks, between which
Python shows progress, calls back, writes checkpoints and sees Ctrl-C. Both take the same steps.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.model.data import Dataset, pad_rows
from jrbm.model.rbm import RBM, is_heavy
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import is_traced, to_device
from jrbm.runtime.loops import Progress, run_in_blocks, run_traced_loop, traced_loop
from jrbm.runtime.machine import check_memory
from jrbm.train.checkpoints import Checkpoint
from jrbm.train.early_stopping import Validation, has_stopped, resume_watch
from jrbm.train.optimizers import UserOptimizer
from jrbm.train.redaction import without_rows
from jrbm.train.results import FitResult, History
from jrbm.train.state import FitState, LoopState, StaticFields
from jrbm.train.step import FitConfig, train_step

# The history has room for a multiple of this many entries, so that most runs share a compiled loop.
_ENTRIES_AT_A_TIME = 1024
# An entry's sums and their working copies.
_BYTES_PER_ENTRY = 64
# Tables are padded for the same reason. Where batches are drawn, padding costs only memory, so a
# table gets about this many cells, in no more than so many rows.
_PADDED_CELLS = 2**19
_MAX_PADDED_ROWS = 4096
# Where every row is used it costs time, and more so if rows have holes.
_PADDED_WHOLE_TABLE = 256
_PADDED_TABLE_WITH_HOLES = 32


def initial_loop_state(config: FitConfig, params: RBM, state: FitState) -> LoopState:
    """Returns the loop's first carry, with an empty history.

    The history has a column for each figure, and one more for the validation score.
    """
    num_entries = config.num_steps // config.steps_per_entry
    num_entries = (num_entries // _ENTRIES_AT_A_TIME + 1) * _ENTRIES_AT_A_TIME
    check_memory(_BYTES_PER_ENTRY * num_entries, "The history", "Raise callback_every.")
    history_sums = np.zeros((num_entries, len(config.figure_names) + 1), params.weights.dtype)
    return LoopState(params, state, np.array(False), history_sums)


def run_traced(config: FitConfig, start: LoopState, model_fields: StaticFields) -> FitResult:
    """Takes all steps in one loop. The models in the result have those `model_fields`."""
    start = start._replace(state=resume_watch(config.validation, start.params, start.state))
    config = _settle_centring(config, start.state)
    on_device = config
    if not is_traced():
        # Under `vmap` alone the loop runs on after this call, so it needs arrays of its own. With
        # jit disabled, too, nothing else would move them where a tracer can index them.
        on_device, start = to_device((config, start))
    if isinstance(config.optimizer, UserOptimizer):
        end = _run_uncached(on_device, start)
    else:
        end = run_traced_loop(Partial(train_step, on_device), start, config.num_steps)
    # The steps taken are traced, so the history has room for all that were planned.
    return _make_result(config, without_rows(end, config.data), config.num_steps, model_fields)


def _run_uncached(config: FitConfig, start: LoopState) -> LoopState:
    """Runs a traced loop in a program of its own, which goes when this call ends.

    A user's optimizer may close over tracers, or have its own rules for derivatives. JAX's caches
    keep the static parts of arguments, so the program closes over the optimizer instead.
    """

    @jax.jit
    def run(data: Dataset, validation: Validation | None, start: LoopState) -> LoopState:
        step = Partial(train_step, dataclasses.replace(config, data=data, validation=validation))
        return traced_loop(step, start, config.num_steps)

    return run(config.data, config.validation, start)


def run_interruptibly(
    config: FitConfig,
    start: LoopState,
    model_fields: StaticFields,
    *,
    callback: Callable[[FitResult], object] | None,
    checkpoint: Checkpoint | None,
    progress: bool | None,
) -> FitResult:
    """Takes the steps in blocks. The models in the result have those `model_fields`.

    If the checkpoint holds part of this call, the run goes on from there. An error that ends the
    run gets the result so far as its attribute `result`.
    """
    num_rows = len(config.data.rows)
    config = _pad_tables(config)
    saved = None if checkpoint is None else checkpoint.load()
    if saved is None:
        start = start._replace(state=resume_watch(config.validation, start.params, start.state))
    else:
        start = saved
    latest = _resize_guesses(start, len(config.data.rows))
    is_worth_saving = config.num_steps == 0

    def steps_taken() -> int:
        return int(latest.state.step) - int(config.first_step)

    def point_to_keep() -> LoopState:
        return _resize_guesses(without_rows(latest, config.data), num_rows)

    def result_so_far() -> FitResult:
        return _make_result(config, point_to_keep(), steps_taken(), model_fields)

    has_pauses = callback is not None or checkpoint is not None
    blocks = run_in_blocks(
        Partial(train_step, _settle_centring(config, start.state)),
        latest,
        config.num_steps,
        done=steps_taken(),
        pause_every=config.steps_per_entry if has_pauses else None,
        is_heavy=is_heavy(start.params),
    )
    try:
        try:
            with Progress("Training", config.num_steps, progress) as bar:
                bar.reach(steps_taken())
                for steps_done, latest in blocks:
                    bar.reach(steps_done)
                    is_worth_saving = True
                    if latest.diverged:
                        raise _divergence_error(int(latest.state.step) + 1)
                    # The first entry is saved before any callback sees it.
                    is_first_entry = steps_done == config.steps_per_entry
                    if checkpoint is not None and (is_first_entry or checkpoint.is_due()):
                        checkpoint.save(point_to_keep())
                    ends_entry = steps_done % config.steps_per_entry == 0
                    if callback is not None and ends_entry and callback(result_so_far()):
                        break
                    if has_stopped(config.validation, latest.state):
                        break
        finally:
            if checkpoint is not None and is_worth_saving and not latest.diverged:
                checkpoint.save(point_to_keep())
    except (FloatingPointError, KeyboardInterrupt, OSError) as error:
        vars(error)["result"] = result_so_far()
        raise
    return result_so_far()


def _divergence_error(step: int) -> FloatingPointError:
    return FloatingPointError(
        f"Training diverged at step {step}: the parameters overflowed or became NaN. Lower the "
        "learning rate. The last finite parameters are in this error's .result.params."
    )


def _settle_centring(config: FitConfig, state: FitState) -> FitConfig:
    """Turns centring off for an optimizer whose copy of the model is in plain parameters."""
    if not config.optimizer.holds_model:
        return config
    # Only a state that an early release saved holds a centred copy. Its offset is not 0.
    offset = to_host(state.hidden_offset)
    is_copy_centred = xp.is_host(offset) and bool(offset.any())
    return dataclasses.replace(config, center=config.center and is_copy_centred)


def _pad_tables(config: FitConfig) -> FitConfig:
    """Pads the training and validation rows to one of a few counts. The padding has no weight."""
    data = config.data
    if config.batching.size is not None:
        rows_for_cells = _PADDED_CELLS // data.rows.shape[1]
        next_power_of_two = 2 ** rows_for_cells.bit_length()
        min_rows = min(next_power_of_two, _MAX_PADDED_ROWS)
    elif data.observed is None:
        min_rows = _PADDED_WHOLE_TABLE
    else:
        min_rows = _PADDED_TABLE_WITH_HOLES
    validation = None if config.validation is None else config.validation.padded()
    return dataclasses.replace(config, data=data.padded(min_rows), validation=validation)


def _resize_guesses(loop_state: LoopState, num_rows: int) -> LoopState:
    """Pads the guesses at the holes to the rows of a padded table, or cuts them back."""
    guesses = loop_state.state.guesses
    if guesses is None or len(guesses) == num_rows:
        return loop_state
    state = dataclasses.replace(loop_state.state, guesses=pad_rows(to_host(guesses), num_rows))
    return loop_state._replace(state=state)


def _make_result(
    config: FitConfig, loop_state: LoopState, num_steps: int, model_fields: StaticFields
) -> FitResult:
    """Returns the result at that point, with a history that covers `num_steps` of this call."""
    loop_state = model_fields.set_in(loop_state)
    step = loop_state.state.step
    result = FitResult(
        params=loop_state.params,
        state=loop_state.state,
        history=_make_history(config, to_host(loop_state.history_sums), to_host(step), num_steps),
        step=step,
        diverged=loop_state.diverged,
        collapsed=np.array(False),
    )
    return to_device(result)


def _make_history(config: FitConfig, sums: Array, step: Array, num_steps: int) -> History:
    """Turns each entry's sums into means, for a run that has reached that `step`.

    If a traced run has stopped short of `num_steps`, the entries past its end are NaN.
    """
    entry_length = min(config.steps_per_entry, num_steps)
    starts = np.arange(0, num_steps, config.steps_per_entry, dtype=np.int32)
    steps_taken = step - config.first_step
    counts = xp.clip(steps_taken - starts, 0, entry_length)
    end_steps = xp.minimum(config.first_step + starts + counts, step)

    sums = sums[: len(starts)]
    means = sums[:, :-1] / counts.astype(sums.dtype)[:, None]
    figures = dict(zip(config.figure_names, means.T, strict=True))
    if config.validation is None:
        return History(end_steps, **figures)
    # An entry that was cut short has no score, unless the planned end of the call cut it.
    is_planned_end = (counts > 0) & (end_steps == config.last_step)
    is_scored = (counts == config.steps_per_entry) | is_planned_end
    scores = nan_unless(is_scored, sums[:, -1])
    return History(
        end_steps, **figures, validation=scores, validation_metric=config.validation.metric
    )
