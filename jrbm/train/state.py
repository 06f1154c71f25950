"""What a training run carries from one step to the next.

The fields of these records, in their order, are a saved format: checkpoints and users' own files
hold their leaves by position, and pickles hold them by name.
"""

import dataclasses
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.layers.base import Layer
from jrbm.model.rbm import RBM
from jrbm.model.schemas import TableSchema
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, is_key

Tree = TypeVar("Tree")
# Each optax optimizer has a pytree of its own.
OptimizerState = Any


class EarlyStoppingState(NamedTuple):
    """What the validation rows have shown so far.

    Attributes:
        best: The model that scored best.
        average: The mean of the parameters over the steps since the last check. A run that
            averages its parameters anyway leaves it as it is.
        scores: The best score of a model and the best score of an average, shaped `(2,)`.
        stale: The number of checks since either score rose.
        patience_ended: The step at which patience ran out. Until then it is the largest int32.
        last_step: The step at which the run then stops. Until then it is the largest int32 too.
    """

    best: RBM
    average: RBM
    scores: Array
    stale: Array
    patience_ended: Array
    last_step: Array

    @property
    def best_score(self) -> Array:
        """The score of the model `best`."""
        return self.scores[0]


class Iterate(NamedTuple):
    """Where the optimizer of an unfinished run stands, while the user has the run's average.

    Attributes:
        params: The optimizer's own parameters.
        lag: Those less their average.
    """

    params: RBM
    lag: RBM


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FitState:
    """All that a run needs besides its parameters in order to go on. Pass it back as `state=`.

    It is a pytree of plain arrays. Its leaves are a saved format, which later releases will open.

    Attributes:
        step: The number of steps taken so far, over all calls.
        seed: The two words from which each step derives its random numbers.
        optimizer: The optax optimizer's state.
        visible_offset: The data's mean features, shaped `(V,)`. They centre the visible layer, and
            stand in for holes.
        hidden_offset: A running mean of the hidden features, shaped `(H,)`, which centres those.
        chains: The visible features of the persistent chains, shaped `(chains, V)`. The last few
            may be scouts, which only look for new modes. With tempering the shape is
            `(temperatures, chains, V)`. They are zeros before the first step, and None if the
            method keeps no chains.
        betas: The inverse temperatures of tempering, from 1 down to 0. Otherwise None.
        guesses: The last draw at each hole, shaped as the data. A known cell holds 0, or its
            Gaussian column's mean. None if no holes are sampled.
        origin: The visible layer with its Gaussian columns standardised on the data. The optimizer
            sees their parameters relative to these. None if the layer has no parameters.
        watch: What the validation rows have shown, or None if there are none.
        iterate: The optimizer's own parameters, if the result's are their average. That is so only
            before the last step of a run with the default optimizer. Otherwise it is None.
    """

    step: Array
    seed: Array
    optimizer: OptimizerState
    visible_offset: Array
    hidden_offset: Array
    chains: Array | None
    betas: Array | None
    guesses: Array | None
    origin: Layer | None = None
    watch: EarlyStoppingState | None = None
    iterate: Iterate | None = None


class LoopState(NamedTuple):
    """The carry of the training loop, which is also what a checkpoint holds.

    Attributes:
        params: The optimizer's own parameters, as plain ones.
        state: The rest of what a later call needs. Its `iterate` is None.
        diverged: Whether a step has given parameters that were not finite.
        history_sums: A row for each entry of this call's history. It holds the sum of each of the
            method's figures over the entry's steps, and then the validation score.
        lag: `params` less their running average, or None if the run keeps no average.
        verdicts: A row for each entry, if validation is estimated, and otherwise None. It holds the
            score's standard error, and then 1 if it is reliable, -1 if not, or 0 if none was taken.
    """

    params: RBM
    state: FitState
    diverged: Array
    history_sums: Array
    lag: RBM | None = None
    verdicts: Array | None = None


class StaticFields(NamedTuple):
    """The fields of an `RBM` that are no leaves, and so belong to its pytree structure.

    A state holds several trees in the model's form, such as Adam's moments and the best model. JAX
    combines two of them only if these fields agree, and compiles anew whenever they change.
    """

    connections: np.ndarray | None = None
    schema: TableSchema | None = None

    @classmethod
    def of(cls, params: RBM) -> "StaticFields":
        """Returns the fields that `params` has."""
        return cls(params.connections, params.schema)

    def set_in(self, tree: Tree) -> Tree:
        """Returns `tree` with these fields in every `RBM` that it holds."""

        def is_model(node: object) -> bool:
            return isinstance(node, RBM)

        def set_fields(node: object) -> object:
            return node.replace(**self._asdict()) if isinstance(node, RBM) else node

        return jax.tree.map(set_fields, tree, is_leaf=is_model)


def tree_where(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """Picks one of two pytrees of the same structure, by a scalar that may be traced."""
    return jax.tree.map(lambda first, second: xp.where(condition, first, second), if_true, if_false)


def restore_leaf(saved: Array, like: Array) -> Array:
    """Gives a leaf that has been through a file the type of `like` again."""
    if is_key(like):
        if is_key(saved):
            return saved
        return jax.random.wrap_key_data(jnp.asarray(saved), impl=jax.random.key_impl(like))
    # NumPy saves a bfloat16 as bare bytes.
    if isinstance(saved, np.ndarray) and saved.dtype == f"V{like.dtype.itemsize}":
        saved = saved.view(like.dtype)
    return xp.asarray(saved, like.dtype)
