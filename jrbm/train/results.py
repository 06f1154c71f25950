"""What `fit` returns."""

import dataclasses

import jax

from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array
from jrbm.train.state import FitState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """Figures from one call of `fit`. Each entry is a mean over the steps since the one before.

    Each array has one value for each entry, but those of validation have one for each of
    `validation_steps`. A figure that the run lacks is None.

    Attributes:
        step: The step at which each entry ends.
        log_pseudolikelihood: An unbiased estimate of the batches' mean `log_pseudolikelihood`, from
            one random column of each row. Holes count as they were filled for that step.
        gradient_norm: The norm of the gradient that the optimizer was given.
        flip_rate: The mean change of the chains' hidden features in a sweep. Near 0, the chains are
            stuck. All methods but `"exact"` have it.
        swap_rate: The share of swaps between temperatures that are accepted, with `"tempered"`.
        log_likelihood: The exact mean `log p` of the batches, wherever the gradient is exact.
        validation: The mean log p of the validation rows, under the model that a callback sees.
        validation_steps: The step at which each score was taken. An exact one is taken at every
            entry. An estimate is taken at fewer, which include the last.
        validation_stderr: The standard error of each score, for these very rows. It is 0 if exact.
        validation_reliable: The verdict on each. An unreliable score is most likely too high.
        validation_metric: `"log_likelihood"` if the scores are exact. Where that would cost more
            than the training, it is `"estimated_log_likelihood"`.
    """

    step: Array
    log_pseudolikelihood: Array
    gradient_norm: Array
    _: dataclasses.KW_ONLY
    flip_rate: Array | None = None
    swap_rate: Array | None = None
    log_likelihood: Array | None = None
    validation: Array | None = None
    validation_steps: Array | None = None
    validation_stderr: Array | None = None
    validation_reliable: Array | None = None
    validation_metric: str | None = dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """What `fit` returns, and what its callback sees.

    Attributes:
        params: The trained model, in plain parameters, with the connections and the schema of the
            model that the call was given. Before the last step of a run with the default optimizer,
            it is an average over the latest steps.
        state: Pass it back with `params` to resume.
        history: Figures from this call, with an entry every `callback_every` steps and at the end.
        step: The number of steps taken, over all calls.
        diverged: Whether the run stopped because its next parameters were not finite.
        collapsed: Whether `params` was found to have given a mode far more or less mass than the
            data has. Only the end of a run with chains is checked, and False is no proof.
        is_best: Whether a callback stopped the run, and `params` then scored better than any model
            before. The state does not record that, so that the run can go on as if unbroken.
    """

    params: RBM
    state: FitState
    history: History
    step: Array
    diverged: Array
    collapsed: Array | bool = False
    is_best: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def best_params(self) -> RBM:
        """The model that scored best on `validation`, or `params` if none has a reliable score."""
        return self.params if self.state.watch is None or self.is_best else self.state.watch.best

    def __repr__(self) -> str:
        flags = f"diverged={self.diverged}, collapsed={self.collapsed}"
        return f"FitResult({self.params!r}, step={self.step}, {flags})"
