"""`fit`, which trains a model by maximum likelihood.

This file checks the call and sets up the run. step.py holds one step, checks.py scores held-out
rows between steps, and loop.py repeats the two.
"""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from jrbm.exact.solver import check_summable, count_terms
from jrbm.layers import standardisation
from jrbm.model import precision
from jrbm.model.checks import check_finite_biases, check_params, check_room
from jrbm.model.data import Dataset, check_dataset
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, labels, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, concrete, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import is_traced
from jrbm.runtime.public import public_function
from jrbm.train import averaging, collapse, early_stopping, loop
from jrbm.train.batches import Batching, count_holes
from jrbm.train.checkpoints import CallArguments, Checkpoint
from jrbm.train.methods import Method, make_method
from jrbm.train.optimizers import Optimizer, check_optimizer, default_optimizer
from jrbm.train.redaction import lacks_chains
from jrbm.train.results import FitResult
from jrbm.train.state import FitState, Iterate, StaticFields, restore_leaf
from jrbm.train.step import FitConfig, initial_state
from jrbm.train.validation import Validation
from jrbm.train.validation_budget import plan_estimates

if TYPE_CHECKING:
    import optax

# An exact gradient with this many terms costs about as much as a step with chains.
_TERMS_WORTH_A_STEP = 2**19
# A sum with this many costs about as much as a hundred steps, on a model of that size.
_TERMS_WORTH_A_CHECK = 2**31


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
    callback: Callable[[FitResult], object] | None = None,
    callback_every: int = 100,
    max_units: int = 32,
    progress: bool | None = None,
) -> FitResult:
    """Trains a model by maximum likelihood.

    Without a callback or a checkpoint it works under `jit`, and under `vmap` over keys, parameters
    and learning rates. It warns if the model ends with a mode far from its share of the data.

    Args:
        key: A JAX random key. A resumed run ignores it, and goes on from its state.
        params: The model to start from, usually `init(key, V, H, data=data)`. Its connections and
            its schema are kept, and weights outside the connections stay 0.
        data: Rows shaped `(N, columns)`. They stay in their own dtype on the device.
        num_steps: The number of updates in this call.
        method: Where the model's side of the gradient comes from. `"pcd"`: persistent chains.
            `"cd"`: chains that restart at the data, which is biased. `"tempered"`: parallel
            tempering. `"exact"`: enumeration. With none, it enumerates where that is cheap, and
            otherwise takes persistent chains that also jump between the data's modes.
        optimizer: Any optax optimizer. The default is Adam, with a rate that falls along a cosine
            to 0 at the last step. On resuming, the rate is that of one run of all the steps so far
            and to come. So an interrupted run goes on unchanged, and a finished one warms up again.
            Until its last step, the run hands out and scores an average of its latest parameters.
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
        validation: Held-out rows. Their mean log p is summed at each entry of the history, or where
            that is too dear, estimated at fewer entries. The result's `best_params` is the model
            with the best reliable score.
        validation_observed: A mask that is False at the holes of `validation`.
        patience: After this many scores with no gain, the run goes back to its best model. It
            finishes from there at a low rate, in half as many steps as led to that model.
        checkpoint: A file that holds the run as it goes. The same call resumes from it.
        state: `result.state` from an earlier call, to resume it. Pass `result.params` too.
        callback: Called with the result so far. If it returns True, training stops.
        callback_every: The steps between calls of `callback`, and between entries of the history.
        max_units: As in `log_partition`, for the gradient and for validation.
        progress: As in `log_partition`.

    Returns:
        The trained model, the state to resume from, and the history of this call.

    Raises:
        FloatingPointError: The run diverged. Its `.result` holds the last finite parameters. A
            traced run sets `diverged` instead.
        KeyboardInterrupt: On Ctrl-C. Its `.result` holds the run so far.
        OSError: The checkpoint could not be written. Once the run has begun, its `.result` holds
            the run so far. So does that of a `ValueError` for a model that cannot be scored.

    Examples:
        >>> import jax, jrbm
        >>> import jax.numpy as jnp
        >>> data = [[0, 0, 1], [1, 1, 0]]
        >>> params = jrbm.init(jax.random.key(0), 3, 2, data=data)
        >>> result = jrbm.fit(jax.random.key(1), params, data, num_steps=2000)
        >>> print(jnp.exp(jrbm.log_marginal(result.params, data)).sum() > 0.9)
        True
    """
    seed = random.seed_from(key)
    params = check_finite_biases(check_params(params), "fit")
    num_steps = checks.check_count(num_steps, "num_steps", minimum=0)
    callback_every = checks.check_count(callback_every, "callback_every", maximum=math.inf)
    if callback is not None and not callable(callback):
        raise ValueError(f"callback is {callback!r}, but must be a function of the result so far.")
    if batch_size is not None:
        batch_size = checks.check_count(batch_size, "batch_size")
        check_room(params, batch_size, "batch_size")
    max_units = checks.check_count(max_units, "max_units", minimum=0, maximum=math.inf)
    if method == "exact":
        check_summable(params, max_units, "use method='pcd'")
    log_z_terms = count_terms(params, max_units)

    dataset = check_dataset(params, data, sample_weight, observed)
    labels.check_columns(data=data, validation=validation)
    held_out = _check_validation(params, validation, validation_observed, patience)

    gradient_method = make_method(
        method,
        params,
        # With holes, each row needs a sum of its own.
        is_cheap_to_sum=log_z_terms <= _TERMS_WORTH_A_STEP and dataset.observed is None,
        batch_size=batch_size,
        num_chains=num_chains,
        gibbs_steps=gibbs_steps,
    )
    max_holes = count_holes(params.layer, dataset, are_sampled=gradient_method.has_chains)
    config = FitConfig(
        data=dataset,
        validation=held_out,
        optimizer=_make_optimizer(params, optimizer, weight_decay, gradient_method, batch_size),
        first_step=np.array(0, np.int32),
        num_steps=num_steps,
        steps_per_entry=min(callback_every, checks.MOST_COUNT),
        method=gradient_method,
        batching=Batching(batch_size, max_holes),
        center=bool(center),
    )
    traced = is_traced(seed, params, config, state) or config.optimizer.has_tracers
    if traced and (callback is not None or checkpoint is not None):
        raise ValueError(
            "A callback or a checkpoint cannot run under jit or vmap. Leave it out, or call fit "
            "outside them."
        )
    if is_traced():
        config = jax.tree.map(_as_constant, config)

    # The schema is no concern of training, and each new one would compile a loop. So it is taken
    # off here, and every result gets it back.
    model_fields = StaticFields.of(params)
    params = _nan_unless_data_is_valid(config, params.replace(schema=None))
    first_state = _first_state(config, seed, params, state)
    config = dataclasses.replace(config, first_step=first_state.step)
    if held_out is not None and not _is_cheap_to_score(held_out.data, log_z_terms):
        config = _with_estimates(config, params, is_unfinished=first_state.iterate is not None)
    start = loop.initial_loop_state(config, *averaging.take_back(params, first_state))

    if traced:
        result = loop.run_traced(config, start, model_fields)
    else:
        checkpoint_file = None
        if checkpoint is not None:
            strength = None if weight_decay is None else float(weight_decay)
            arguments = CallArguments(key, method, strength, has_state=state is not None)
            checkpoint_file = Checkpoint(checkpoint, config, start, arguments)
        result = loop.run_interruptibly(
            config,
            start,
            model_fields,
            callback=callback,
            checkpoint=checkpoint_file,
            progress=progress,
        )

    steps_to_judge = num_steps if traced else int(result.step)
    if not gradient_method.is_exact and steps_to_judge >= collapse.MIN_STEPS:
        is_check_exact = log_z_terms <= _TERMS_WORTH_A_CHECK
        result = _check_for_collapse(result, config.data, is_check_exact)
    if not traced:
        _warn_of_collapse(result, method)
        _warn_of_outliers(result)
        _warn_of_unreliable_score(result)
    return result


def _check_validation(
    params: RBM, rows: ArrayLike | None, observed: ArrayLike | None, patience: int | None
) -> Validation | None:
    """Checks the held-out rows, if there are any. So far they are to be scored at every entry."""
    if rows is None:
        if patience is not None or observed is not None:
            raise ValueError(
                "patience and validation_observed need held-out rows. Pass validation=."
            )
        return None
    if patience is not None:
        patience = checks.check_count(patience, "patience")
    data = check_dataset(params, rows, observed=observed, name="validation")
    return Validation(data, first_check=0, entries_per_check=1, budget=None, patience=patience)


def _is_cheap_to_score(data: Dataset, log_z_terms: float) -> bool:
    """`log_z_terms` is the number of terms in the model's exact log Z."""
    num_sums = 1 if data.observed is None else len(data.rows)
    return num_sums * log_z_terms <= _TERMS_WORTH_A_CHECK


def _with_estimates(config: FitConfig, params: RBM, is_unfinished: bool) -> FitConfig:
    """Returns the call with its held-out rows estimated, at as many entries as it can afford.

    The checks are counted back from the last entry, so a resumed run has those of an unbroken one.
    """
    assert config.validation is not None
    earlier_steps = int(config.first_step) if xp.is_host(config.first_step) else 0
    last_step = earlier_steps + config.num_steps
    num_rows = config.batching.size or len(config.data.rows)
    plan = plan_estimates(
        params,
        config.validation.data,
        config.method.sweeps_per_step(params, num_rows),
        num_steps=last_step,
        paying_steps=last_step if is_unfinished else config.num_steps,
    )
    entries_per_check = math.ceil(plan.steps_per_check / config.steps_per_entry)
    first_check = (config.num_entries - 1) % entries_per_check
    if earlier_steps + (first_check + 1) * config.steps_per_entry < plan.steps_per_check:
        first_check = min(first_check + entries_per_check, config.num_entries - 1)
    validation = dataclasses.replace(
        config.validation,
        first_check=first_check,
        entries_per_check=entries_per_check,
        budget=plan.budget,
    )
    return dataclasses.replace(config, validation=validation)


def _make_optimizer(
    params: RBM,
    transformation: "optax.GradientTransformation | None",
    weight_decay: float | None,
    method: Method,
    batch_size: int | None,
) -> Optimizer:
    """Returns the user's optimizer, checked, or else the default one for that kind of gradient."""
    if transformation is None:
        return default_optimizer(
            params,
            weight_decay,
            has_chains=method.has_chains,
            is_noisy=not method.is_exact or batch_size is not None,
            is_early=method.is_gradient_early(params),
        )
    if weight_decay is not None:
        raise ValueError(
            "weight_decay is the default optimizer's, but optimizer= replaces that. Leave one out, "
            "or use the optimizer's own decay, as in optax.adamw."
        )
    return check_optimizer(transformation, params)


def _as_constant(leaf: Array) -> Array:
    """Fetches a concrete array that a `jit` closes over, since that `jit` may not span its mesh."""
    values = concrete(leaf)
    return leaf if values is None else values


def _nan_unless_data_is_valid(config: FitConfig, params: RBM) -> RBM:
    """Bad rows that are traced cannot raise an error, so they make the whole model NaN."""
    valid = config.data.valid
    if config.data.observed is not None and config.method.has_chains:
        dtype = params.weights.dtype
        valid = valid & standardisation.check_resolved(params.layer, dtype, "draws for its holes")
    return jax.tree.map(lambda leaf: nan_unless(valid, leaf), params)


def _first_state(config: FitConfig, seed: Array, params: RBM, given: FitState | None) -> FitState:
    """Returns the state that the call begins with: the `given` one, checked, or else a new one."""
    blank = initial_state(config, seed, params)
    if given is None:
        return blank
    if not isinstance(given, FitState):
        raise ValueError(
            f"state is a {type(given).__name__}. Pass result.state from an earlier fit."
        )
    # The earlier run's model may have had other connections and another schema, or none.
    state = StaticFields.of(params).set_in(given)
    # Validation may also start or end at any call.
    if blank.watch is None or state.watch is None:
        state = dataclasses.replace(state, watch=blank.watch)
    if state.iterate is not None:
        blank = dataclasses.replace(blank, iterate=Iterate(params, params))
    _check_same_shapes(state, blank)
    state = to_host(jax.tree.map(restore_leaf, state, blank))
    if xp.is_host(state.step):
        checks.check_count(int(state.step) + config.num_steps, "The last step", minimum=0)
    return _with_first_chains(config, params, state)


def _with_first_chains(config: FitConfig, params: RBM, state: FitState) -> FitState:
    """Gives a state that has taken no step the chains that its run began with."""
    if state.chains is None:
        return state
    is_lacking = lacks_chains(state)
    if xp.is_host(is_lacking) and not is_lacking:
        return state
    first_chains = initial_state(config, state.seed, params).chains
    return dataclasses.replace(state, chains=xp.where(is_lacking, first_chains, state.chains))


def _check_same_shapes(state: FitState, expected: FitState) -> None:
    for field in dataclasses.fields(FitState):
        given_shapes = jax.tree.map(np.shape, getattr(state, field.name))
        expected_shapes = jax.tree.map(np.shape, getattr(expected, field.name))
        if jax.tree.flatten(given_shapes) != jax.tree.flatten(expected_shapes):
            raise ValueError(
                f"state.{field.name} does not suit this call. Resume with the same method, kind of "
                "optimizer, num_chains, model size and observed=, or leave state out to start anew."
            )


def _check_for_collapse(result: FitResult, data: Dataset, is_exact: bool) -> FitResult:
    """Returns the result with its field `collapsed` filled in."""
    # What the check does not read would only make it compile more often.
    params = result.params.replace(schema=None)
    state = dataclasses.replace(result.state, optimizer=None, watch=None, iterate=None)
    collapsed = collapse.has_collapsed(params, state, data, is_exact)
    return dataclasses.replace(result, collapsed=collapsed)


def _warn_of_collapse(result: FitResult, method: str | None) -> None:
    if not result.collapsed:
        return
    remedy = "Train it for longer" if method is None else "Train it again with no method named"
    _warn(
        "The model has lost a mode of the data, or given one far too much mass, so its likelihood "
        f"is poor. {remedy}, or with method='tempered', or with method='exact' if it is small "
        "enough."
    )


def _warn_of_outliers(result: FitResult) -> None:
    """Warns if the validation rows score so low that rounding hides any gain."""
    history = to_host(result.history)
    if history.validation is None or history.validation_reliable is None:
        return
    best_score = np.fmax.reduce(history.validation, initial=-np.inf)
    if history.validation_reliable.any() and not precision.is_resolved(
        best_score, best_score.dtype
    ):
        _warn(
            f"The best validation score is {best_score:.3g}, too low to tell models apart, so "
            "best_params means nothing. Look for an outlier among the validation rows."
        )


def _warn_of_unreliable_score(result: FitResult) -> None:
    """Warns if `best_params` is an earlier model only because the last estimate failed."""
    history = to_host(result.history)
    watch = to_host(result.state.watch)
    if watch is None or history.validation is None or history.validation_reliable is None:
        return
    if early_stopping.is_unscored(watch) or len(history.validation) == 0:
        return
    last_score = history.validation[-1]
    if not history.validation_reliable[-1] and last_score > watch.best_score:
        _warn(
            f"The last validation score, {last_score:.2f}, is an unreliable estimate, so "
            f"best_params is an earlier model that scored {watch.best_score:.2f}. To compare it "
            "with params, call estimate_log_marginal on both."
        )


def _warn(message: str) -> None:
    # The frames above this one are a check, `fit`, its decorator, and the user's call.
    warnings.warn(message, RuntimeWarning, stacklevel=5)
