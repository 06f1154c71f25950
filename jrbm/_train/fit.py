"""`fit`: the checks before training, and the loop around its steps."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm import _base
from jrbm._base import ArrayLike, Progress, checks, concrete, is_traced, labels, nan_unless
from jrbm._exact import choose_graph, count_terms
from jrbm._model import (
    RBM,
    check_connections,
    check_data,
    check_finite_biases,
    check_params,
    connected,
)
from jrbm._train import balanced, cd, collapse, exact, pcd, tempering, update
from jrbm._train.centring import probe_optimizer
from jrbm._train.checkpoints import Checkpoint, restore
from jrbm._train.history import figure_names
from jrbm._train.recipe import make_recipe
from jrbm._train.results import FitResult, make_result
from jrbm._train.state import FitState, Run
from jrbm._train.update import Setting
from jrbm._train.validation import first_watch, has_stopped, make_validation

if TYPE_CHECKING:
    import optax

_METHODS = {"pcd": pcd.METHOD, "cd": cd.METHOD, "tempered": tempering.METHOD, "exact": exact.METHOD}
# The history's buffer grows in steps of this size, so that most runs share a compiled loop.
_ENTRIES = 1024


def _check_state(state: Any, expected: FitState) -> FitState:
    if not isinstance(state, FitState):
        raise ValueError(
            f"state is a {type(state).__name__}. Pass result.state from an earlier fit."
        )
    # Validation may start or end at any call.
    watch = expected.watch and (state.watch or expected.watch)
    state = dataclasses.replace(state, watch=watch)
    for field in dataclasses.fields(state):
        given, wanted = (jax.tree.map(jnp.shape, getattr(s, field.name)) for s in (state, expected))
        if jax.tree.flatten(given) != jax.tree.flatten(wanted):
            raise ValueError(
                f"state.{field.name} does not suit this call. Resume with the same method, kind of "
                "optimizer, num_chains, model size and observed=, or leave state out to start anew."
            )
    return jax.tree.map(restore, state, expected)


def fit(
    key: jax.Array,
    params: RBM,
    data: ArrayLike,
    *,
    num_steps: int,
    method: str | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    batch_size: int | None = 100,
    num_chains: int | None = None,
    gibbs_steps: int | None = None,
    center: bool = True,
    sample_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    connections: ArrayLike | None = None,
    validation: ArrayLike | None = None,
    validation_observed: ArrayLike | None = None,
    patience: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    state: FitState | None = None,
    callback: Callable[[FitResult], Any] | None = None,
    callback_every: int = 100,
    max_units: int = 32,
    progress: bool | None = None,
) -> FitResult:
    """Trains a model by maximum likelihood.

    Without a callback or a checkpoint it works under `jit`, and under `vmap` over keys, parameters
    and learning rates. If the model ends with a mode lost or invented, it warns.

    Args:
        key: A JAX random key. A resumed run ignores it, and goes on from its state.
        params: The model to start from, usually `init(key, V, H, data=data)`.
        data: Rows shaped `(N, columns)`. They stay in their own dtype on the device.
        num_steps: The number of updates in this call.
        method: Where the model's side of the gradient comes from. `"pcd"`: persistent chains.
            `"cd"`: chains that restart at the data, which is biased. `"tempered"`: parallel
            tempering. `"exact"`: enumeration. With none, it enumerates where that is cheap, and
            otherwise takes persistent chains that also jump between the data's modes.
        optimizer: Any optax optimizer. The default is Adam, with a rate that falls along a cosine
            to 0 at the last step. On resuming, the rate is that of one run of all the steps so far
            and to come. So an interrupted run goes on unchanged, and a finished one warms up again.
            Except with `"exact"`, the default has a slight weight decay, to keep chains moving.
        batch_size: The rows for each step, drawn with replacement. `None` takes all rows. With
            `"exact"` that allows a line search, as in `optax.lbfgs`.
        num_chains: The number of chains, at each temperature if there are several.
        gibbs_steps: The sweeps of each chain for each step.
        center: Whether the optimizer sees centred parameters, which train better. With False it
            sees the plain ones, as it must in order to freeze some.
        sample_weight: A weight for each row. Rows are drawn in proportion to it.
        observed: A mask that is False at the holes of `data`, which are summed or sampled out.
        connections: A boolean array shaped as the weights. Those outside it are, and stay, 0.
            The exact gradient then follows their graph, as `log_partition` does.
        validation: Held-out rows, scored at each entry of the history. The result's `best_params`
            is the model that scored best.
        validation_observed: A mask that is False at the holes of `validation`.
        patience: After this many entries with no better score, the rate falls to 0 over half as
            many steps again as were taken, and the run stops.
        checkpoint: A file that holds the run as it goes. The same call resumes from it.
        state: `result.state` from an earlier call, to resume it. Pass `result.params` too.
        callback: Called with the result so far. If it returns True, training stops.
        callback_every: The steps between calls of `callback`, and between entries of the history.
        max_units: As in `log_partition`, for the gradient and for validation.
        progress: As in `log_partition`.

    Raises:
        FloatingPointError: The run diverged. Its `.result` holds the last finite parameters. A
            traced run sets `diverged` instead.
        KeyboardInterrupt: On Ctrl-C. Its `.result` holds the run so far.

    Example:
        >>> import jax, jrbm
        >>> import jax.numpy as jnp
        >>> data = [[0, 0, 1], [1, 1, 0]]
        >>> params = jrbm.init(jax.random.key(0), 3, 2, data=data)
        >>> result = jrbm.fit(jax.random.key(1), params, data, num_steps=2000)
        >>> print(jnp.exp(jrbm.log_marginal(result.params, data)).sum() > 0.9)
        True
    """
    key, params = checks.check_key(key), check_finite_biases(check_params(params), "fit")
    num_steps = checks.check_count(num_steps, "num_steps", minimum=0)
    every = checks.check_count(callback_every, "callback_every", maximum=math.inf)
    every = min(every, checks.MOST_COUNT)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback is {callback!r}, but must be a function of the result so far.")
    max_units = checks.check_count(max_units, "max_units", minimum=0, maximum=math.inf)
    if (rows := check_data(params.layer, data, sample_weight, observed)) is None:
        raise ValueError("data is None. Pass a table with a row for each state.")
    held_out, links = None, check_connections(params, connections)
    graph = choose_graph(
        params, links, max_units, "use method='pcd'" if method == "exact" else None
    )
    if validation is not None:
        labels.check_columns(data=data, validation=validation)
        patience = None if patience is None else checks.check_count(patience, "patience")
        held_out = make_validation(
            params, validation, validation_observed, patience, graph, max_units
        )
    elif patience is not None or validation_observed is not None:
        raise ValueError("patience and validation_observed need held-out rows. Pass validation=.")
    if method is None:
        chosen = balanced.choose(
            count_terms(params, graph, max_units), rows, (num_chains, gibbs_steps) != (None, None)
        )
    else:
        checks.check_choice(method, "method", tuple(_METHODS))
        chosen = _METHODS[method]
    recipe = make_recipe(
        params,
        rows,
        chosen,
        optimizer,
        batch_size,
        num_chains,
        gibbs_steps,
        center,
        graph if chosen.is_exact else None,
    )

    mask = None if links is None else jnp.asarray(links)
    params = connected(params, mask)
    if is_traced(rows):
        params = jax.tree.map(lambda field: nan_unless(rows.valid, field), params)
    watch, start = held_out and first_watch(params), (recipe, key, params, rows)
    if state is None:
        state = dataclasses.replace(update.first_state(*start), watch=watch)
    else:
        blank = jax.eval_shape(update.first_state, *start)
        state = _check_state(state, dataclasses.replace(blank, watch=watch))
        offset = concrete(state.hidden_offset)
        if center and recipe.optimizer.holds_model and offset is not None and offset.any():
            # Earlier releases centred these too, and left a state in those terms.
            recipe = dataclasses.replace(recipe, center=True)

    first_step = state.step if is_traced(state.step) else np.asarray(state.step)
    if not is_traced(first_step):
        checks.check_count(int(first_step) + num_steps, "The last step", minimum=0)
    setting = Setting(recipe, rows, mask, held_out, every, first_step + num_steps)
    entries = (num_steps // every // _ENTRIES + 1) * _ENTRIES
    checks.check_memory(64 * entries, "The history", "Raise callback_every.")
    figures = np.zeros((entries, len(figure_names(chosen.history)) + 1), params.weights.dtype)
    run = Run(params, state, *jax.device_put((np.False_, figures)))
    step = Partial(update.step, setting, num_steps)

    if is_traced(step, run) or _base.closes_over_tracers(step, run):
        if callback is not None or checkpoint is not None:
            raise ValueError(
                "A callback or a checkpoint cannot run under jit or vmap. Leave it out, or call "
                "fit outside them."
            )
        run = _base.run_whole(step, run, num_steps)
        return _judged(setting, make_result(setting, run, first_step, num_steps), num_steps)

    file = None
    if checkpoint is not None:
        arrays = {"key": key, "params": params, "data": rows[:3], "connections": mask}
        arrays |= {"validation": held_out and held_out.data[:3], "state": (state.step, state.seed)}
        options = {"num_steps": num_steps, "method": method, "center": recipe.center}
        options |= {"callback_every": every, "patience": patience, "layer": repr(params.layer)}
        options |= {n: getattr(recipe, n) for n in ("batch_size", "num_chains", "gibbs_steps")}
        probe = probe_optimizer(
            recipe, params, state, np.array([0, num_steps // 2, num_steps], np.int32)
        )
        file = Checkpoint(checkpoint, arrays, options, probe)
    result = _run_in_blocks(setting, step, run, num_steps, callback, file, progress)
    if (result := _judged(setting, result, int(result.step))).collapsed:
        remedy = "Train it again with no method named" if method else "Train it for longer"
        warnings.warn(
            "The model has lost a mode of the data, or invented one, so its likelihood is poor. "
            f"{remedy}, or with method='tempered', or with method='exact' if it is small enough.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


def _judged(setting: Setting, result: FitResult, num_steps: int) -> FitResult:
    if setting.recipe.method.is_exact or num_steps < collapse.LEAST_STEPS:
        return result
    flag = collapse.has_collapsed(result.params, result.state, setting.data)
    return dataclasses.replace(result, collapsed=flag)


def _run_in_blocks(
    setting: Setting,
    step: Partial,
    run: Run,
    num_steps: int,
    callback: Callable[[FitResult], Any] | None,
    file: Checkpoint | None,
    progress: bool | None,
) -> FitResult:
    first_step, every = np.asarray(run.state.step), setting.every
    run = run if file is None else file.resume(run)
    reported, pause = int(run.state.step) - int(first_step), every if callback or file else None

    def so_far() -> FitResult:
        return make_result(setting, run, first_step, None)

    try:
        with Progress("Training", num_steps, progress) as bar:
            bar.advance(reported)
            for done, run in _base.blocks(step, run, num_steps, done=reported, pause_every=pause):  # noqa: B020
                bar.advance(done - reported)
                reported = done
                if run.diverged:
                    raise _with_result(_divergence(int(run.state.step) + 1), so_far())
                if file:
                    file.save(run)
                if callback and done % every == 0 and callback(so_far()):
                    break
                if has_stopped(setting.validation, run.state):
                    break
    except KeyboardInterrupt as interrupt:
        _with_result(interrupt, so_far())
        raise
    finally:
        if file and not run.diverged:
            file.save(run, force=True)
    return so_far()


def _divergence(step: int) -> FloatingPointError:
    return FloatingPointError(
        f"Training diverged at step {step}: the parameters overflowed or became NaN. Lower the "
        "learning rate. The last finite parameters are in this error's .result.params."
    )


def _with_result(error: BaseException, result: FitResult) -> BaseException:
    vars(error)["result"] = result
    return error
