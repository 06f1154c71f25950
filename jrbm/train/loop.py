"""The loop around the training steps, and the result that it gives.

Under `jit` or `vmap` it is one compiled loop. Otherwise it runs in short blocks, between which
Python shows progress, scores held-out rows, calls back, writes checkpoints and sees Ctrl-C. Both
take the same steps.
"""

import dataclasses
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.model.data import Dataset, pad_rows
from jrbm.model.rbm import RBM, is_heavy
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.compiling import for_many_calls, is_traced, to_device
from jrbm.runtime.loops import Progress, run_in_blocks, run_traced_loop, traced_loop
from jrbm.runtime.machine import check_memory
from jrbm.train import averaging, checks, early_stopping
from jrbm.train.checkpoints import Checkpoint
from jrbm.train.history import make_history
from jrbm.train.optimizers import UserOptimizer
from jrbm.train.redaction import without_rows
from jrbm.train.results import FitResult
from jrbm.train.state import FitState, LoopState, StaticFields, tree_where
from jrbm.train.step import FitConfig, train_step
from jrbm.train.validation import Validation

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


def initial_loop_state(config: FitConfig, params: RBM, lag: RBM, state: FitState) -> LoopState:
    """Returns the loop's first carry, with an empty history.

    The history has a column for each figure, and one more for the validation score.
    """
    num_entries = config.num_steps // config.steps_per_entry
    num_entries = (num_entries // _ENTRIES_AT_A_TIME + 1) * _ENTRIES_AT_A_TIME
    check_memory(_BYTES_PER_ENTRY * num_entries, "The history", "Raise callback_every.")
    history_sums = np.zeros((num_entries, len(config.figure_names) + 1), params.weights.dtype)
    verdicts = None
    if config.validation is not None and not config.validation.is_exact:
        verdicts = np.zeros((num_entries, 2), params.weights.dtype)
    kept_lag = lag if config.optimizer.is_averaged else None
    return LoopState(params, state, np.array(False), history_sums, kept_lag, verdicts)


def run_traced(config: FitConfig, start: LoopState, model_fields: StaticFields) -> FitResult:
    """Takes all steps in one loop. The models in the result have those `model_fields`."""
    start = checks.resume_watch(config, start)
    if config.num_steps > 0:
        start = checks.go_back_if_due(config, start)
    config = _settle_centring(config, start.state)
    # The last estimate has a budget of its own, and so follows the loop.
    ends_with_estimate = start.verdicts is not None and config.num_steps > 0
    in_loop = config
    if ends_with_estimate and len(checks.checked_entries(config)) == 1:
        in_loop = dataclasses.replace(config, validation=None)
    if not is_traced():
        # Under `vmap` alone the loop runs on after this call, so it needs arrays of its own. With
        # jit disabled, too, nothing else would move them where a tracer can index them.
        in_loop, start = to_device((in_loop, start))
    if isinstance(config.optimizer, UserOptimizer):
        end = _run_uncached(in_loop, start)
    else:
        end = run_traced_loop(Partial(_step_and_check, in_loop), start, config.num_steps)
    if ends_with_estimate:
        end = checks.run_check(config, end, config.num_entries - 1, is_last=True)
    # The steps taken are traced, so the history has room for all that were planned.
    return _make_result(config, without_rows(end, config.data), config.num_steps, model_fields)


def _run_uncached(config: FitConfig, start: LoopState) -> LoopState:
    """Runs a traced loop in a program of its own, which goes when this call ends.

    A user's optimizer may close over tracers, or have its own rules for derivatives. JAX's caches
    keep the static parts of arguments, so the program closes over the optimizer instead.
    """

    @jax.jit
    def run(data: Dataset, validation: Validation | None, start: LoopState) -> LoopState:
        traced_config = dataclasses.replace(config, data=data, validation=validation)
        return traced_loop(Partial(_step_and_check, traced_config), start, config.num_steps)

    return run(config.data, config.validation, start)


def _step_and_check(config: FitConfig, index: Array, loop_state: LoopState) -> LoopState:
    """Takes a step of a traced run, and any check that follows it, but not its last estimate."""
    loop_state = train_step(config, index, loop_state)
    validation = config.validation
    if validation is None:
        return loop_state
    entry, steps_before = xp.divmod(index, config.steps_per_entry)
    entries_since_first = entry - validation.first_check
    ends_call = index + 1 == config.num_steps
    is_due = (
        (steps_before + 1 == config.steps_per_entry)
        & (entries_since_first >= 0)
        & (entries_since_first % validation.entries_per_check == 0)
    )
    is_wanted = loop_state.state.step == config.first_step + index.astype(np.int32) + 1
    if validation.is_exact:
        is_due = is_due | ends_call
    else:
        is_due = is_due & ~ends_call
        is_wanted = is_wanted & ~early_stopping.has_stopped(loop_state.state)

    def check() -> LoopState:
        checked = checks.run_check(config, loop_state, entry, is_last=False)
        return tree_where(ends_call, checked, checks.go_back_if_due(config, checked))

    # The runs of a `vmap` differ only in the inner condition, so only it computes both branches.
    return lax.cond(
        is_due, lambda: lax.cond(is_wanted, check, lambda: loop_state), lambda: loop_state
    )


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
        start = checks.resume_watch(config, start)
    else:
        start = checks.replace_early_scores(config, saved, start)
    latest = _resize_guesses(start, len(config.data.rows))
    is_worth_saving = config.num_steps == 0

    def steps_taken() -> int:
        return int(latest.state.step) - int(config.first_step)

    def point_to_keep() -> LoopState:
        return _resize_guesses(without_rows(latest, config.data), num_rows)

    def result_so_far() -> FitResult:
        return _make_result(config, point_to_keep(), steps_taken(), model_fields)

    has_pauses = callback is not None or checkpoint is not None
    blocks = _blocks_and_checks(config, latest, steps_taken(), pauses_at_entries=has_pauses)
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
        finally:
            if checkpoint is not None and is_worth_saving and not latest.diverged:
                checkpoint.save(point_to_keep())
        latest, is_best = checks.score_last_entry(config, latest, steps_taken())
    except (FloatingPointError, KeyboardInterrupt, OSError, ValueError) as error:
        vars(error)["result"] = result_so_far()
        raise
    return dataclasses.replace(result_so_far(), is_best=is_best)


def _blocks_and_checks(
    config: FitConfig, latest: LoopState, done: int, *, pauses_at_entries: bool
) -> Iterator[tuple[int, LoopState]]:
    """Goes on after `done` steps. After each block, and any check, it yields them and the state."""
    # Without the held-out rows, the same program serves any of them.
    step_config = dataclasses.replace(_settle_centring(config, latest.state), validation=None)
    step = for_many_calls(Partial(train_step, step_config))
    entry_length = config.steps_per_entry
    check_ends = ((entry + 1) * entry_length for entry in checks.checked_entries(config))
    while done < config.num_steps and not early_stopping.has_stopped(latest.state):
        latest = checks.go_back_if_due(config, latest)
        stop = min(
            next((end for end in check_ends if end > done), config.num_steps), config.num_steps
        )
        if latest.state.watch is not None:
            stop = min(stop, int(latest.state.watch.last_step) - int(config.first_step))
        blocks = run_in_blocks(
            step,
            latest,
            stop,
            done=done,
            pause_every=entry_length if pauses_at_entries else None,
            is_heavy=is_heavy(latest.params),
        )
        for done, latest in blocks:
            if done == stop and config.validation is not None and not latest.diverged:
                is_last = done == config.num_steps or bool(early_stopping.has_stopped(latest.state))
                entry = (done - 1) // entry_length
                latest = checks.run_check(config, latest, entry, is_last=is_last)
            yield done, latest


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
    params, state = averaging.hand_out(loop_state)
    if state.watch is not None:
        # Until some model has a score, the latest counts as the best.
        watch = to_host(state.watch)
        best = tree_where(early_stopping.is_unscored(watch), to_host(params), watch.best)
        state = dataclasses.replace(state, watch=watch._replace(best=best))
    result = FitResult(
        params=params,
        state=state,
        history=make_history(config, loop_state, num_steps),
        step=state.step,
        diverged=loop_state.diverged,
        collapsed=np.array(False),
    )
    return to_device(model_fields.set_in(result))
