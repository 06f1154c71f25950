"""`fit`: the checks before training, and the loop around its steps."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm import _base
from jrbm._base import ArrayLike, Progress, checks, is_traced, nan_unless
from jrbm._exact import check_size
from jrbm._model import RBM, check_data, check_finite_biases, check_params
from jrbm._train import cd, exact, pcd, tempering, update
from jrbm._train.history import History, figure_names
from jrbm._train.recipe import make_recipe
from jrbm._train.state import FitState, Run

if TYPE_CHECKING:
    import optax

_METHODS = {"pcd": pcd.METHOD, "cd": cd.METHOD, "tempered": tempering.METHOD, "exact": exact.METHOD}
# The history's buffer grows in steps of this size, so that most runs share a compiled loop.
_ENTRIES = 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """What `fit` returns, and what its callback sees.

    Attributes:
        params: The trained model, in plain parameters.
        state: Pass it back with `params` to resume.
        history: Figures from this call, with an entry every `callback_every` steps and at the end.
        step: The number of steps taken, over all calls.
        diverged: Whether the run stopped because its next parameters were not finite.
    """

    params: RBM
    state: FitState
    history: History
    step: jax.Array
    diverged: jax.Array

    def __repr__(self) -> str:
        return f"FitResult({self.params!r}, step={self.step}, diverged={self.diverged})"


def _check_state(state: Any, expected: FitState) -> FitState:
    if not isinstance(state, FitState):
        raise ValueError(
            f"state is a {type(state).__name__}. Pass result.state from an earlier fit."
        )
    for field in dataclasses.fields(state):
        given, wanted = (jax.tree.map(jnp.shape, getattr(s, field.name)) for s in (state, expected))
        if jax.tree.flatten(given) != jax.tree.flatten(wanted):
            raise ValueError(
                f"state.{field.name} does not suit this call. Resume with the same method, kind of "
                "optimizer, num_chains, model size and observed=, or leave state out to start anew."
            )
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), state, expected)


def _result(
    kind: type[History], run: Run, first_step: Any, planned: int | None, every: int
) -> FitResult:
    """`planned` sets the history's length in a traced run, which cannot count its steps."""
    # On the host, histories of every length compile nothing.
    xp: Any = np if planned is None else jnp
    done = xp.asarray(run.state.step) - first_step
    starts = xp.arange(0, done if planned is None else planned, every, dtype=np.int32)
    ends = xp.minimum(starts + every, done)
    sums = xp.asarray(run.figures)[: len(starts)]
    means = sums / xp.maximum(ends - starts, 0).astype(sums.dtype)[:, None]
    history = kind(*map(jax.device_put, [first_step + ends, *means.T]))
    return FitResult(run.params, run.state, history, run.state.step, run.diverged)


def fit(
    key: jax.Array,
    params: RBM,
    data: ArrayLike,
    *,
    num_steps: int,
    method: str = "pcd",
    optimizer: "optax.GradientTransformation | None" = None,
    batch_size: int | None = 100,
    num_chains: int | None = None,
    gibbs_steps: int | None = None,
    center: bool = True,
    sample_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    state: FitState | None = None,
    callback: Callable[[FitResult], Any] | None = None,
    callback_every: int = 100,
    max_units: int = 32,
    progress: bool | None = None,
) -> FitResult:
    """Trains a model by maximum likelihood.

    Without a callback it works under `jit`, and under `vmap` over keys, parameters and learning
    rates.

    Args:
        key: A JAX random key. A resumed run ignores it, and goes on from its state.
        params: The model to start from, usually `init(key, V, H, data=data)`.
        data: Rows shaped `(N, columns)`. They stay in their own dtype on the device.
        num_steps: The number of updates in this call.
        method: Where the model's side of the gradient comes from. `"pcd"`: persistent chains.
            `"cd"`: chains that restart at the data, which is biased. `"tempered"`: parallel
            tempering, for well-separated modes. `"exact"`: enumeration.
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
        state: `result.state` from an earlier call, to resume it. Pass `result.params` too.
        callback: Called with the result so far. If it returns True, training stops.
        callback_every: The steps between calls of `callback`, and between entries of the history.
        max_units: The most units that `"exact"` may enumerate.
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
    every = checks.check_count(callback_every, "callback_every")
    if callback is not None and not callable(callback):
        raise ValueError(f"callback is {callback!r}, but must be a function of the result so far.")
    checks.check_choice(method, "method", tuple(_METHODS))
    if (rows := check_data(params.layer, data, sample_weight, observed)) is None:
        raise ValueError("data is None. Pass a table with a row for each state.")
    chosen, kind = _METHODS[method], _METHODS[method].history
    recipe = make_recipe(
        params, rows, chosen, optimizer, batch_size, num_chains, gibbs_steps, center
    )
    if chosen.is_exact:
        check_size(params, max_units, "use method='pcd'")
    if is_traced(rows):
        params = jax.tree.map(lambda field: nan_unless(rows.valid, field), params)
    setting = recipe, key, params, rows
    if state is None:
        state = update.first_state(*setting)
    else:
        state = _check_state(state, jax.eval_shape(update.first_state, *setting))

    first_step = state.step if is_traced(state.step) else np.asarray(state.step)
    entries = (num_steps // every // _ENTRIES + 1) * _ENTRIES
    figures = np.zeros((entries, len(figure_names(kind))), params.weights.dtype)
    run = Run(params, state, *jax.device_put((np.False_, figures)))
    step = Partial(update.step, recipe, rows, every, first_step + num_steps)

    if is_traced(step, run) or _base.closes_over_tracers(step, run):
        if callback is not None:
            raise ValueError(
                "A callback cannot run under jit or vmap. Leave it out, or call fit outside them."
            )
        return _result(kind, _base.run_whole(step, run, num_steps), first_step, num_steps, every)

    def so_far() -> FitResult:
        return _result(kind, run, first_step, None, every)

    try:
        with Progress("Training", num_steps, progress) as bar:
            reported = 0
            pause = every if callback else None
            for done, run in _base.blocks(step, run, num_steps, pause_every=pause):  # noqa: B020
                bar.advance(done - reported)
                reported = done
                if run.diverged:
                    raise _with_result(_divergence(int(run.state.step) + 1), so_far())
                if callback and done % every == 0 and callback(so_far()):
                    break
    except KeyboardInterrupt as interrupt:
        _with_result(interrupt, so_far())
        raise
    return so_far()


def _divergence(step: int) -> FloatingPointError:
    return FloatingPointError(
        f"Training diverged at step {step}: the parameters overflowed or became NaN. Lower the "
        "learning rate. The last finite parameters are in this error's .result.params."
    )


def _with_result(error: BaseException, result: FitResult) -> BaseException:
    vars(error)["result"] = result
    return error
