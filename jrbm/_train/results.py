"""What `fit` returns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._model import RBM
from jrbm._train.history import History
from jrbm._train.state import FitState, Run
from jrbm._train.update import Setting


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
        collapsed: Whether `params` was found to have lost a mode of the data, or invented one. Only
            the end of a run with chains is checked, and False is no proof.
    """

    params: RBM
    state: FitState
    history: History
    step: jax.Array
    diverged: jax.Array
    collapsed: jax.Array | bool = False

    @property
    def best_params(self) -> RBM:
        """The model that scored best on `validation`, or `params` if there was none."""
        return self.params if self.state.watch is None else self.state.watch.best

    def __repr__(self) -> str:
        flags = f"diverged={self.diverged}, collapsed={self.collapsed}"
        return f"FitResult({self.params!r}, step={self.step}, {flags})"


def make_result(setting: Setting, run: Run, first_step: Any, planned: int | None) -> FitResult:
    """`planned` sets the history's length in a traced run, which cannot count its steps."""
    # On the host, histories of every length compile nothing.
    xp: Any = np if planned is None else jnp
    done, every = xp.asarray(run.state.step) - first_step, setting.every
    starts = xp.arange(0, done if planned is None else planned, every, dtype=np.int32)
    ends = xp.minimum(starts + every, done)
    sums, counts = xp.asarray(run.figures)[: len(starts)], xp.maximum(ends - starts, 0)
    means = sums[:, :-1] / counts.astype(sums.dtype)[:, None]
    history = setting.recipe.method.history(*map(jax.device_put, [first_step + ends, *means.T]))
    if setting.validation is not None:
        # An entry that was cut short has no score.
        is_scored = (counts == every) | ((counts > 0) & (first_step + ends == setting.last_step))
        scores = jax.device_put(xp.where(is_scored, sums[:, -1], xp.nan))
        metric = setting.validation.metric
        history = dataclasses.replace(history, validation=scores, validation_metric=metric)
    collapsed = jax.device_put(np.False_)
    return FitResult(run.params, run.state, history, run.state.step, run.diverged, collapsed)
