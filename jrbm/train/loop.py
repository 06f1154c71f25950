"""The loop around a run's steps: in one program if it is traced, and otherwise in blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.tree_util import Partial

from jrbm.model.data import pad_rows
from jrbm.model.rbm import RBM, is_heavy
from jrbm.runtime import xp
from jrbm.runtime.arrays import to_host
from jrbm.runtime.compiling import to_device
from jrbm.runtime.loops import Progress, run_in_blocks, run_traced_loop
from jrbm.runtime.machine import check_memory
from jrbm.train import update
from jrbm.train.checkpoints import Checkpoint
from jrbm.train.results import FitResult, figure_names
from jrbm.train.state import FitState, Run
from jrbm.train.update import Setting
from jrbm.train.validation import has_stopped, resumed_watch

# The history's buffer grows in steps of this size, so that most runs share a compiled loop.
_ENTRIES = 1024
# The least rows that a table is padded to. Drawn rows cost only memory, and whole tables time.
_CELLS_TO_DRAW_FROM, _ROWS_IN_A_WHOLE_TABLE, _ROWS_WITH_HOLES = 2**19, 256, 32


def first_run(setting: Setting, params: RBM, state: FitState, num_steps: int) -> Run:
    entries = (num_steps // setting.every // _ENTRIES + 1) * _ENTRIES
    check_memory(64 * entries, "The history", "Raise callback_every.")
    shape = entries, len(figure_names(setting.recipe.method.history)) + 1
    return Run(params, state, np.False_, np.zeros(shape, params.weights.dtype))  # type: ignore[arg-type]


def _result(setting: Setting, run: Run, first_step: Any, planned: int | None = None) -> FitResult:
    """`planned` sets the history's length in a traced run, which cannot count its steps."""
    (last_step, figures), every = to_host((run.state.step, run.figures)), setting.every
    done = last_step - first_step
    starts = np.arange(0, done if planned is None else planned, every, dtype=np.int32)
    ends = xp.minimum(starts + min(every, 2**30), done)
    sums, counts = figures[: len(starts)], xp.maximum(ends - starts, 0)
    means = sums[:, :-1] / counts.astype(sums.dtype)[:, None]
    history = setting.recipe.method.history(first_step + ends, *means.T)
    if setting.validation is not None:
        # An entry that was cut short has no score.
        is_scored = (counts == every) | ((counts > 0) & (first_step + ends == setting.last_step))
        scores, metric = xp.where(is_scored, sums[:, -1], np.nan), setting.validation.metric
        history = dataclasses.replace(history, validation=scores, validation_metric=metric)
    state, collapsed = run.state, xp.asarray(False)
    return to_device(FitResult(run.params, state, history, state.step, run.diverged, collapsed))


def _with_state(run: Run, **fields: Any) -> Run:
    return run._replace(state=dataclasses.replace(run.state, **fields))


def _with_guesses_for(count: int, run: Run) -> Run:
    guesses = run.state.guesses
    if guesses is None or len(guesses) == count:
        return run
    return _with_state(run, guesses=pad_rows(to_host(guesses), count))


def _padded(setting: Setting) -> Setting:
    data, validation = setting.data, setting.validation
    least = 1 << (_CELLS_TO_DRAW_FROM // data.rows.shape[1]).bit_length()
    if setting.recipe.batch_size is None:
        least = _ROWS_IN_A_WHOLE_TABLE if data.observed is None else _ROWS_WITH_HOLES
    validation = validation and dataclasses.replace(
        validation, data=validation.data.padded(_ROWS_WITH_HOLES)
    )
    return setting._replace(data=data.padded(min(least, 4096)), validation=validation)


def _step_for(setting: Setting, run: Run, num_steps: int) -> Partial:
    offset, recipe = to_host(run.state.hidden_offset), setting.recipe
    # A copy of the model must be in the plain parameters, unless the state's offsets are in use.
    if recipe.optimizer.holds_model and not (xp.is_host(offset) and offset.any()):
        setting = setting._replace(recipe=dataclasses.replace(recipe, center=False))
    return Partial(update.step, setting, num_steps)


def train_whole(setting: Setting, run: Run, num_steps: int, is_resumed: bool) -> FitResult:
    first_step = run.state.step
    if is_resumed:
        run = _with_state(run, watch=resumed_watch(setting.validation, run.params, run.state))
    run = run_traced_loop(_step_for(setting, run, num_steps), run, num_steps)
    return _result(setting, run, first_step, num_steps)


def train(
    setting: Setting,
    run: Run,
    num_steps: int,
    is_resumed: bool,
    callback: Callable[[FitResult], Any] | None,
    file: Checkpoint | None,
    progress: bool | None,
) -> FitResult:
    first_step, every, count = run.state.step, setting.every, len(setting.data.rows)
    setting = _padded(setting)
    if is_resumed:
        run = _with_state(run, watch=resumed_watch(setting.validation, run.params, run.state))
    run = _with_guesses_for(len(setting.data.rows), run if file is None else file.resume(run))
    reported, pause = int(run.state.step) - int(first_step), every if callback or file else None
    step, has_begun = _step_for(setting, run, num_steps), False

    pace: Any = {"done": reported, "pause_every": pause, "is_heavy": is_heavy(run.params)}

    def so_far() -> FitResult:
        return _result(setting, _with_guesses_for(count, run), first_step)

    try:
        try:
            with Progress("Training", num_steps, progress) as bar:
                bar.reach(reported)
                for done, run in run_in_blocks(step, run, num_steps, **pace):  # noqa: B020
                    bar.reach(done)
                    has_begun = True
                    if run.diverged:
                        raise _divergence(int(run.state.step) + 1)
                    if file and (file.is_due() or done == every):
                        file.save(_with_guesses_for(count, run))
                    if callback and done % every == 0 and callback(so_far()):
                        break
                    if has_stopped(setting.validation, run.state):
                        break
        finally:
            if file and (has_begun or not num_steps) and not run.diverged:
                file.save(_with_guesses_for(count, run))
    except (FloatingPointError, KeyboardInterrupt, OSError) as error:
        vars(error)["result"] = so_far()
        raise
    return so_far()


def _divergence(step: int) -> FloatingPointError:
    return FloatingPointError(
        f"Training diverged at step {step}: the parameters overflowed or became NaN. Lower the "
        "learning rate. The last finite parameters are in this error's .result.params."
    )
