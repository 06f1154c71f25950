"""The optimizers that `fit` drives: its default Adam, and any that a user takes from optax.

An optimizer is an argument of the compiled training loop, so it is a pytree, and its static part
decides which calls share a program. optax is imported inside functions throughout this package,
since it takes longer to load than the rest of the library.
"""

import abc
import dataclasses
import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import is_traced, to_device
from jrbm.train.state import OptimizerState, StaticFields

if TYPE_CHECKING:
    import optax


class Objective(NamedTuple):
    """What an optimizer is told of the loss at one step.

    Attributes:
        value: The loss, which a plateau rule watches.
        gradient: Its gradient, in the form of the model.
        function: The loss at any other parameters, which a line search calls.
    """

    value: Array
    gradient: RBM
    function: Callable[[RBM], Array]


class Optimizer(abc.ABC):
    """What a training step asks of an optimizer.

    Attributes:
        holds_model: Whether its state holds a copy of the parameters, as a schedule-free
            optimizer's does. Their coordinates must then stay put, so they are not centred.
        has_tracers: Whether it closes over traced values, as under `vmap` over its rate.
        is_averaged: Whether the user gets a running average of the parameters that it moves.
    """

    holds_model: bool = False
    has_tracers: bool = False
    is_averaged: bool = False

    @abc.abstractmethod
    def init(self, params: RBM) -> OptimizerState:
        """Returns the state before the first step."""

    @abc.abstractmethod
    def update(
        self, params: RBM, state: OptimizerState, objective: Objective
    ) -> tuple[RBM, OptimizerState]:
        """Returns the updates, which are to be multiplied by `step_size`, and the next state."""

    def step_size(self, params: RBM, step: Array, last_step: Array) -> Array | float:
        """Returns the factor on that step's updates. An optax optimizer has its rate within it."""
        return 1.0


def update_on_toy_loss(
    optimizer: Optimizer, params: RBM, state: OptimizerState, scale: Array | float = 1.0
) -> tuple[RBM, OptimizerState]:
    """Takes one update on a made-up quadratic loss, to see what an optimizer does.

    Checkpoints hold figures that come from this loss, so it must not change.
    """

    def loss(point: RBM) -> Array:
        squares = [jnp.square(leaf - 0.3).sum() for leaf in jax.tree.leaves(point)]
        return scale * functools.reduce(jnp.add, squares)

    value, gradient = jax.value_and_grad(loss)(params)
    return optimizer.update(params, state, Objective(value, gradient, loss))


# The default optimizer. benchmarks/training.py measures these settings.


class AdamSettings(NamedTuple):
    """The decay rates of Adam's two moments, and the epsilon under its quotient."""

    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-6


# Little momentum keeps the model from running ahead of its chains. An epsilon as large as a
# batch's noise keeps the weights of rare units from wandering.
_ADAM_FOR_NOISY_GRADIENTS = AdamSettings(b1=0.5, eps=0.01)
# Chains that give the gradient before their last sweep trail the model further. With momentum on
# top of that, MNIST at 784×500 scores 0.6 nats less.
_ADAM_FOR_EARLY_GRADIENTS = AdamSettings(b1=0.0, eps=0.01)
# The gradient of a real unit shrinks with its weights, and a long memory would stall a weak one.
_ADAM_FOR_REAL_HIDDEN_UNITS = AdamSettings(b2=0.9)
# Without it, weights grow until the chains freeze, and a longer run ends worse.
_WEIGHT_DECAY = 1e-4
# Chains stay steady with less where there is no momentum.
_WEIGHT_DECAY_FOR_EARLY_GRADIENTS = 7.5e-5
# The peak rate was tuned on a model and a run of these sizes. Larger ones need smaller steps.
_PEAK_RATE = 0.06
_TUNED_HIDDEN_UNITS = 20
_TUNED_STEPS = 10_000
# Below these sizes the rate rises no further.
_LEAST_HIDDEN_UNITS = 10
_LEAST_STEPS = 1000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DefaultOptimizer(Optimizer):
    """Adam, with a penalty on `abs(W) + W²/2` and a rate that falls along a squared cosine.

    Attributes:
        weight_decay: The strength of the penalty, or None. As a leaf, it may be traced, and a new
            value compiles nothing.
        adam: Adam's own settings.
        is_averaged: True wherever the gradient is noisy.
    """

    weight_decay: Array | None
    adam: AdamSettings = dataclasses.field(metadata={"static": True})
    is_averaged: bool = dataclasses.field(default=False, metadata={"static": True})

    def _transformation(self) -> "optax.GradientTransformation":
        import optax

        adam = optax.scale_by_adam(**self.adam._asdict())
        strength = self.weight_decay
        if strength is None:
            return adam

        def add_penalty(gradient: RBM, params: RBM) -> RBM:
            pull = strength * (jnp.sign(params.weights) + params.weights)
            return gradient.replace(weights=gradient.weights + pull)

        return optax.chain(optax.stateless(add_penalty), adam)

    def init(self, params: RBM) -> OptimizerState:
        # Adam starts from zeros, and NumPy makes those without compiling anything.
        shapes = jax.eval_shape(self._transformation().init, params)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

    def update(
        self, params: RBM, state: OptimizerState, objective: Objective
    ) -> tuple[RBM, OptimizerState]:
        return _optax_update(self._transformation(), params, state, objective)

    def step_size(self, params: RBM, step: Array, last_step: Array) -> Array:
        """Returns minus the learning rate, which falls from its peak at step 0 to 0 at the last."""
        relative_size = max(len(params.hidden_bias), _LEAST_HIDDEN_UNITS) / _TUNED_HIDDEN_UNITS
        relative_length = jnp.maximum(last_step, _LEAST_STEPS) / _TUNED_STEPS
        peak = _PEAK_RATE / math.sqrt(relative_size) * relative_length**-0.25
        return -peak * share_of_peak_rate(step / last_step)


def share_of_peak_rate(progress: Array) -> Array:
    """Returns the default schedule, which falls from 1 to 0 as `progress` rises from 0 to 1.

    The square gives a long tail of small steps, in which chains can catch up with the model.
    """
    return jnp.square((1 + jnp.cos(jnp.pi * progress)) / 2)


def default_optimizer(
    params: RBM, weight_decay: ArrayLike | None, *, has_chains: bool, is_noisy: bool, is_early: bool
) -> DefaultOptimizer:
    """Returns the default optimizer for a kind of gradient.

    Args:
        params: The model.
        weight_decay: The user's, or None for the default.
        has_chains: Whether the method runs chains.
        is_noisy: Whether the gradient comes from chains, or from rows that are drawn.
        is_early: Whether it is taken before the chains' last sweep.
    """
    if is_early:
        adam = _ADAM_FOR_EARLY_GRADIENTS
    elif is_noisy:
        adam = _ADAM_FOR_NOISY_GRADIENTS
    elif params.hidden_layer.layout.is_discrete:
        adam = AdamSettings()
    else:
        adam = _ADAM_FOR_REAL_HIDDEN_UNITS
    if weight_decay is None and not has_chains:
        return DefaultOptimizer(None, adam, is_averaged=is_noisy)
    if weight_decay is None:
        weight_decay = _WEIGHT_DECAY_FOR_EARLY_GRADIENTS if is_early else _WEIGHT_DECAY
    strength = _check_weight_decay(weight_decay)
    return DefaultOptimizer(strength.astype(params.weights.dtype), adam, is_averaged=is_noisy)


def _check_weight_decay(weight_decay: ArrayLike) -> Array:
    """Returns it as an array of floats. A traced one that is negative becomes NaN."""
    array = as_array(weight_decay, "weight_decay")
    if array.ndim == 0:
        value = concrete(array)
        if value is None:
            strength = array.astype(float)
            return nan_unless(strength >= 0, strength)
        if 0 <= value < math.inf:
            return value.astype(float)
    raise ValueError(f"weight_decay is {weight_decay}, but must be one finite number, 0 or more.")


# A user's optimizer.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UserOptimizer(Optimizer):
    """An optax optimizer that the caller of `fit` has passed.

    Attributes:
        transformation: The optimizer itself.
        model_fields: The connections and schema that each `RBM` has when the optimizer sees it.
        program_key: Two calls share a compiled loop only if this is equal. See `_program_key`.
    """

    transformation: "optax.GradientTransformation" = dataclasses.field(compare=False)
    model_fields: StaticFields = dataclasses.field(compare=False)
    program_key: Hashable = dataclasses.field(default_factory=object)
    holds_model: bool = False
    has_tracers: bool = False

    def init(self, params: RBM) -> OptimizerState:
        # The state may keep these very arrays, so it gets copies.
        state = self.transformation.init(self.model_fields.set_in(to_device(params)))
        # A line search starts with Python scalars, whose weak types a loop would change.
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
        return StaticFields.of(params).set_in(state)

    def update(
        self, params: RBM, state: OptimizerState, objective: Objective
    ) -> tuple[RBM, OptimizerState]:
        callers_fields = StaticFields.of(params)

        def loss(point: RBM) -> Array:
            return objective.function(callers_fields.set_in(point))

        updates_and_state = _optax_update(
            self.transformation,
            self.model_fields.set_in(params),
            self.model_fields.set_in(state),
            Objective(objective.value, self.model_fields.set_in(objective.gradient), loss),
        )
        return callers_fields.set_in(updates_and_state)


def _optax_update(
    transformation: "optax.GradientTransformation",
    params: RBM,
    state: OptimizerState,
    objective: Objective,
) -> tuple[RBM, OptimizerState]:
    """Calls `transformation.update`, with the loss too if it takes further arguments."""
    # Wrappers such as `MultiSteps` take them without being of optax's type for that.
    arguments = inspect.signature(transformation.update).parameters.values()
    extras = {}
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments):
        extras = {
            "value": objective.value,
            "grad": objective.gradient,
            "value_fn": objective.function,
        }
    with jax.numpy_dtype_promotion("standard"):  # optax mixes counts with rates.
        updates, new_state = transformation.update(objective.gradient, state, params, **extras)

    # A float64 option would widen the state, which a loop cannot allow.
    def keep_dtype(new: Array, old: Array) -> Array:
        return new if jnp.result_type(new) == old.dtype else jnp.asarray(new, old.dtype)

    return updates, jax.tree.map(keep_dtype, new_state, state)


def check_optimizer(transformation: "optax.GradientTransformation", params: RBM) -> UserOptimizer:
    """Wraps a user's optimizer for training `params`. Raises if `fit` cannot drive it."""
    if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
        raise ValueError(
            f"optimizer is {transformation!r}, but must come from optax, as optax.adam(0.01) does."
        )
    # An optimizer's mask must have the structure of the model that it sees. One that is written as
    # `RBM(True, False, False)` has no connections or schema, and one mapped from `params` has them.
    try:
        return _examine(UserOptimizer(transformation, StaticFields()), params)
    except ValueError:
        if params.connections is None and params.schema is None:
            raise
    return _examine(UserOptimizer(transformation, StaticFields.of(params)), params)


def _examine(optimizer: UserOptimizer, params: RBM) -> UserOptimizer:
    """Traces the optimizer as it behaves now, and returns it with the other fields filled in."""
    model = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)

    @jax.jit
    def init_and_update(point: RBM, state: OptimizerState) -> list[Array]:
        updates, new_state = update_on_toy_loss(optimizer, point, state)
        if _leaf_shapes(updates) != _leaf_shapes(point):
            raise TypeError("its updates are not shaped as the parameters")
        return jax.tree.leaves((optimizer.init(point), updates, new_state))

    state = None
    try:
        init_jaxpr, state = jax.make_jaxpr(optimizer.init, return_shape=True)(model)
        closed_over = jax.make_jaxpr(init_and_update)(model, state).consts
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"fit cannot drive this optimizer ({_describe(optimizer, state)}): {error}. It "
            "passes an RBM and its mean gradient, with value, grad and value_fn. For an optimizer "
            "that needs more, write your own loop around contrastive_loss or log_marginal."
        ) from error
    # If the first state depends on the values of the parameters, it holds a copy of them.
    _, init_reads_leaf = partial_eval.dce_jaxpr(init_jaxpr.jaxpr, True)
    optimizer = dataclasses.replace(
        optimizer, holds_model=any(init_reads_leaf), has_tracers=xp.has_tracers(closed_over)
    )
    if is_traced(params, closed_over):
        return optimizer
    try:
        exported = jax.export.export(init_and_update)(model, state)
    except (NotImplementedError, ValueError):
        # JAX cannot export a call back into Python, say. Such an optimizer shares no program.
        return optimizer
    return dataclasses.replace(optimizer, program_key=_program_key(optimizer, exported))


def _program_key(optimizer: UserOptimizer, exported: jax.export.Exported) -> Hashable:
    """Returns a key that is equal only for the same optimizer object, while it computes the same.

    `jax.jit` would go by the object alone, and so run a stale program once a global that its
    schedule reads has changed. An exported function holds every number that it uses.
    """
    return id(optimizer.transformation), hashlib.sha256(exported.mlir_module_serialized).digest()


def _leaf_shapes(tree: RBM) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]


def _describe(optimizer: UserOptimizer, state: OptimizerState) -> str:
    """Names an optimizer by the classes of its state, since optax's functions have no names."""
    if state is None:
        transformation = optimizer.transformation
        return str(getattr(transformation.init, "__qualname__", transformation))
    chained_states = state if type(state) is tuple else [state]
    return ", ".join(type(link).__name__ for link in chained_states).lower()
