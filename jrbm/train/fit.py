"""`fit`: the checks before training."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jrbm.exact.solver import check_summable, count_terms
from jrbm.layers import standardisation
from jrbm.model import precision
from jrbm.model.checks import check_finite_biases, check_params
from jrbm.model.data import Dataset, check_data
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, labels, random, xp
from jrbm.runtime.arrays import ArrayLike, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import is_traced, public_function
from jrbm.train import cd, collapse, exact, loop, pcd, tempering, update
from jrbm.train.checkpoints import Checkpoint, restore
from jrbm.train.recipe import Method, make_recipe
from jrbm.train.results import FitResult
from jrbm.train.state import FitState
from jrbm.train.update import Setting
from jrbm.train.validation import AFFORDABLE_TERMS, first_watch, make_validation

if TYPE_CHECKING:
    import optax

_METHODS = {"pcd": pcd.METHOD, "cd": cd.METHOD, "tempered": tempering.METHOD, "exact": exact.METHOD}
# An exact gradient with this many terms costs about as much as a step with chains.
_CHEAP_TERMS = 2**19


def _choose_method(method: str | None, terms: float, data: Dataset, wants_chains: bool) -> Method:
    """With none named, the exact gradient where that is cheap. With holes it never is."""
    if method is not None:
        checks.check_choice(method, "method", tuple(_METHODS))
        return _METHODS[method]
    is_cheap = terms <= _CHEAP_TERMS and data.observed is None
    return exact.WITH_CHAINS if is_cheap and not wants_chains else pcd.WITH_JUMPS


def _check_state(state: Any, expected: FitState) -> FitState:
    if not isinstance(state, FitState):
        raise ValueError(
            f"state is a {type(state).__name__}. Pass result.state from an earlier fit."
        )
    # Validation may start or end at any call.
    watch = expected.watch and (state.watch or expected.watch)
    state = dataclasses.replace(state, watch=watch)
    for field in dataclasses.fields(state):
        given, wanted = (jax.tree.map(np.shape, getattr(s, field.name)) for s in (state, expected))
        if jax.tree.flatten(given) != jax.tree.flatten(wanted):
            raise ValueError(
                f"state.{field.name} does not suit this call. Resume with the same method, kind of "
                "optimizer, num_chains, model size and observed=, or leave state out to start anew."
            )
    return jax.tree.map(restore, state, expected)


@public_function
def fit(
    key: jax.Array,
    params: RBM,
    data: ArrayLike,
    *,
    num_steps: int,
    method: str | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    weight_decay: float | None = None,
    batch_size: int | None = 100,
    num_chains: int | None = None,
    gibbs_steps: int | None = None,
    center: bool = True,
    sample_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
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
    and learning rates. It warns if the model ends with a mode far from its share of the data.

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
        weight_decay: The strength of the default optimizer's penalty on `abs(W) + W²/2`. With None
            it is slight, to keep chains moving, or 0 with `"exact"`.
        batch_size: The rows for each step, drawn with replacement. `None` takes all rows. With
            `"exact"` that allows a line search, as in `optax.lbfgs`.
        num_chains: The number of chains, at each temperature if there are several.
        gibbs_steps: The sweeps of each chain for each step.
        center: Whether the optimizer sees centred parameters, which train better. With False it
            sees the plain ones, as it must in order to freeze some.
        sample_weight: A weight for each row. Rows are drawn in proportion to it.
        observed: A mask that is False at the holes of `data`, which are summed or sampled out.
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
        OSError: The checkpoint could not be written. So does its `.result`, once the run has begun.

    Example:
        >>> import jax, jrbm
        >>> import jax.numpy as jnp
        >>> data = [[0, 0, 1], [1, 1, 0]]
        >>> params = jrbm.init(jax.random.key(0), 3, 2, data=data)
        >>> result = jrbm.fit(jax.random.key(1), params, data, num_steps=2000)
        >>> print(jnp.exp(jrbm.log_marginal(result.params, data)).sum() > 0.9)
        True
    """
    seed, params = random.seed_from(key), check_finite_biases(check_params(params), "fit")
    num_steps = checks.check_count(num_steps, "num_steps", minimum=0)
    every = checks.check_count(callback_every, "callback_every", maximum=math.inf)
    every = min(every, checks.MOST_COUNT)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback is {callback!r}, but must be a function of the result so far.")
    max_units = checks.check_count(max_units, "max_units", minimum=0, maximum=math.inf)
    if (
        rows := check_data(params.layer, params.weights.dtype, data, sample_weight, observed)
    ) is None:
        raise ValueError("data is None. Pass a table with a row for each state.")
    held_out = None
    if method == "exact":
        check_summable(params, max_units, "use method='pcd'")
    if validation is not None:
        labels.check_columns(data=data, validation=validation)
        patience = None if patience is None else checks.check_count(patience, "patience")
        held_out = make_validation(params, validation, validation_observed, patience, max_units)
    elif patience is not None or validation_observed is not None:
        raise ValueError("patience and validation_observed need held-out rows. Pass validation=.")
    wants_chains = (num_chains, gibbs_steps) != (None, None)
    terms = count_terms(params, max_units)
    chosen = _choose_method(method, terms, rows, wants_chains)
    sizes: dict[str, Any] = {
        "batch_size": batch_size,
        "num_chains": num_chains,
        "gibbs_steps": gibbs_steps,
    }
    recipe = make_recipe(
        params,
        rows,
        chosen,
        optimizer=optimizer,
        weight_decay=weight_decay,
        center=center,
        **sizes,
    )
    valid = rows.valid
    if rows.observed is not None and chosen.has_chains:
        valid &= standardisation.check_resolved(
            params.layer, params.weights.dtype, "draws for its holes"
        )
    params = jax.tree.map(lambda field: nan_unless(valid, field), params)

    traced = is_traced(seed, params, rows, held_out, state) or recipe.optimizer.has_tracers
    if traced and (callback is not None or checkpoint is not None):
        raise ValueError(
            "A callback or a checkpoint cannot run under jit or vmap. Leave it out, or call fit "
            "outside them."
        )
    if traced:
        recipe = dataclasses.replace(recipe, optimizer=recipe.optimizer.alone())
    first = update.first_state(recipe, seed, params, rows)
    first = dataclasses.replace(first, watch=first_watch(params) if held_out else None)
    start = first if state is None else to_host(_check_state(state, first))
    if xp.is_host(start.step):
        checks.check_count(int(start.step) + num_steps, "The last step", minimum=0)
    setting = Setting(recipe, rows, params.connections, held_out, every, start.step + num_steps)
    run, file = loop.first_run(setting, params, start, num_steps), None
    if checkpoint is not None:
        origin = start.seed if state else jax.random.bits(key, (2,), np.uint32)
        options = {
            "method": method,
            "patience": patience,
            "weight_decay": weight_decay and float(weight_decay),
        }
        file = Checkpoint(
            checkpoint, setting, run, {"key": key, "state": (start.step, origin)}, options
        )
    is_resumed = held_out is not None and state is not None and state.watch is not None
    if traced:
        result = loop.train_whole(setting, run, num_steps, is_resumed)
    else:
        result = loop.train(setting, run, num_steps, is_resumed, callback, file, progress)
    if not chosen.is_exact and (num_steps if traced else int(result.step)) >= collapse.LEAST_STEPS:
        plain = dataclasses.replace(result.state, optimizer=None)
        flag = collapse.has_collapsed(result.params, plain, rows, terms <= AFFORDABLE_TERMS)
        result = dataclasses.replace(result, collapsed=flag)
    if not traced:
        _warn(result, method, int(result.step) - int(start.step) >= min(every, max(num_steps, 1)))
    return result


def _warn(result: FitResult, method: str | None, was_scored: bool) -> None:
    problems = []
    if result.collapsed:
        remedy = "Train it again with no method named" if method else "Train it for longer"
        problems.append(
            "The model has lost a mode of the data, or given one far too much mass, so its "
            f"likelihood is poor. {remedy}, or with method='tempered', or with method='exact' "
            "if it is small enough."
        )
    if (watch := result.state.watch) is not None and was_scored:
        best = np.asarray(watch.scores)[0]
        if not precision.is_resolved(best, best.dtype):
            problems.append(
                f"The best validation score is {best:.3g}, too low to tell models apart, so "
                "best_params means nothing. Look for an outlier among the validation rows."
            )
    for problem in problems:
        warnings.warn(problem, RuntimeWarning, stacklevel=4)
