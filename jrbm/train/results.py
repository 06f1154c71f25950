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

    Each array has one value for each entry. A figure that the run's method lacks is None.

    Attributes:
        step: The step at which each entry ends.
        log_pseudolikelihood: An unbiased estimate of the batches' mean `log_pseudolikelihood`, from
            one random column of each row. Holes count as they were filled for that step.
        gradient_norm: The norm of the gradient that the optimizer was given.
        flip_rate: The mean change of the chains' hidden features in a sweep. Near 0, the chains are
            stuck. All methods but `"exact"` have it.
        swap_rate: The share of swaps between temperatures that are accepted, with `"tempered"`.
        log_likelihood: The exact mean `log p` of the batches, wherever the gradient is exact.
        validation: The mean score of the validation rows at the end of each entry, or None.
        validation_metric: What that score is. `"log_likelihood"` is the exact log p. Where that
            would cost more than the training, `"log_pseudolikelihood"` is taken from a fixed sample
            of cells, with each hole at its column's mean.
    """

    step: Array
    log_pseudolikelihood: Array
    gradient_norm: Array
    _: dataclasses.KW_ONLY
    flip_rate: Array | None = None
    swap_rate: Array | None = None
    log_likelihood: Array | None = None
    validation: Array | None = None
    validation_metric: str | None = dataclasses.field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult:
    """What `fit` returns, and what its callback sees.

    Attributes:
        params: The trained model, in plain parameters, with the connections and the schema of the
            model that the call was given.
        state: Pass it back with `params` to resume.
        history: Figures from this call, with an entry every `callback_every` steps and at the end.
        step: The number of steps taken, over all calls.
        diverged: Whether the run stopped because its next parameters were not finite.
        collapsed: Whether `params` was found to have given a mode far more or less mass than the
            data has. Only the end of a run with chains is checked, and False is no proof.
    """

    params: RBM
    state: FitState
    history: History
    step: Array
    diverged: Array
    collapsed: Array | bool = False

    @property
    def best_params(self) -> RBM:
        """The model that scored best on `validation`, or `params` if there was none."""
        return self.params if self.state.watch is None else self.state.watch.best

    def __repr__(self) -> str:
        flags = f"diverged={self.diverged}, collapsed={self.collapsed}"
        return f"FitResult({self.params!r}, step={self.step}, {flags})"
