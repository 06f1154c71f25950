"""What a run carries from step to step."""

import dataclasses
from typing import Any, NamedTuple

import jax

from jrbm.layers.base import Layer
from jrbm.model.rbm import RBM


class EarlyStoppingState(NamedTuple):
    """What the validation rows have shown."""

    best: RBM
    average: RBM  # over the steps of the history's present entry
    scores: jax.Array  # the best of a model, and of an average
    stale: jax.Array  # the checks since either rose
    patience_ended: jax.Array  # at which step
    last_step: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FitState:
    """All that a run needs besides its parameters in order to go on. Pass it back as `state=`.

    It is a pytree of plain arrays. Its leaves are a saved format, which later releases will open.

    Attributes:
        step: The number of steps taken so far, over all calls.
    """

    step: jax.Array
    seed: jax.Array
    optimizer: Any
    visible_offset: jax.Array
    hidden_offset: jax.Array
    chains: jax.Array | None  # persistent visible features, followed by any scouts
    betas: jax.Array | None  # the ladder of tempering
    guesses: jax.Array | None  # the last draw at each of the data's holes
    origin: Layer | None = None  # a layer's own parameters, fitted to the data's columns
    watch: EarlyStoppingState | None = None


class Run(NamedTuple):
    """The carry of the training loop."""

    params: RBM
    state: FitState
    diverged: jax.Array
    figures: jax.Array  # for each entry of the history, the sums of its figures, and its score
