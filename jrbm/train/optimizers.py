"""A user's optimizer: whether `fit` can drive it, and which others are the same."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, key_words
from jrbm.runtime.closures import close, structure_of
from jrbm.runtime.compiling import jit

# Gradients of these sizes bring out a clip, an epsilon and a weight decay.
_PROBE_SCALES = (1.0, 1e4, 1e-7, 0.0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Two that do the same arithmetic are equal, and so share a compiled loop."""

    transformation: Any = dataclasses.field(compare=False)
    identity: Any
    # Whether its state starts from the parameters, so that their coordinates must stay put.
    holds_model: bool = False
    has_tracers: bool = False  # as it does under `vmap` over its rate
    is_default: bool = False

    def alone(self) -> "Optimizer":
        """One that shares no program, since equal values say nothing of derivatives."""
        return self if self.is_default else dataclasses.replace(self, identity=self.transformation)

    def init(self, params: RBM) -> Any:
        # A line search starts with Python scalars, whose types a loop would change.
        state = self.transformation.init(params)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def first_state(self, params: RBM) -> Any:
        if not self.is_default:
            return _init(self, params)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(self.init, params))

    def update(self, gradient: RBM, state: Any, params: RBM, value: Any, loss: Any) -> Any:
        update, extras = self.transformation.update, {}
        # Wrappers such as `MultiSteps` take extra arguments without being of optax's type for that.
        if any(x.kind is x.VAR_KEYWORD for x in inspect.signature(update).parameters.values()):
            extras = {"value": value, "grad": gradient, "value_fn": loss}
        with jax.numpy_dtype_promotion("standard"):  # optax mixes counts with rates.
            updates, new = update(gradient, state, params, **extras)
        # A float64 option would widen the state, which a loop cannot allow.
        return updates, jax.tree.map(_as_type_of, new, state)

    def toy_step(self, params: RBM, state: Any, scale: Any = 1.0) -> Any:
        """An update for a made-up loss."""

        def loss(tree: RBM) -> Any:
            return scale * sum(jnp.square(leaf - 0.3).sum() for leaf in jax.tree.leaves(tree))

        value, gradient = jax.value_and_grad(loss)(params)
        return self.update(gradient, state, params, value, loss)


def _as_type_of(new: Any, old: Array) -> Any:
    return new if jnp.result_type(new) == old.dtype else jnp.asarray(new, old.dtype)


_init = jit(Optimizer.init, 0)


@functools.partial(jit, level=0)
def probe(optimizer: Optimizer, params: RBM, state: Any, counts: Array) -> Array:
    """The size of three steps on a made-up loss, for each scale of it and each count of steps."""
    import optax

    def sizes(case: tuple[Array, Array]) -> Array:
        def step(carry: Any, _: None) -> tuple[Any, Array]:
            point, (updates, own) = carry[0], optimizer.toy_step(carry[0], carry[1], case[0])
            updates = optax.tree.cast_like(updates, point)
            return (optax.apply_updates(point, updates), own), optax.tree.norm(updates)

        own = jax.tree.map(
            lambda x: x + case[1] if x.dtype == counts.dtype and not x.ndim else x, state
        )
        return jax.lax.scan(step, (optax.tree.ones_like(params), own), length=3)[1]

    scales = np.array(_PROBE_SCALES, params.weights.dtype)
    cases = np.repeat(scales, len(counts)), jnp.tile(counts, len(scales))
    return jax.lax.map(sizes, cases).reshape(len(scales), len(counts), -1)


def _described(transformation: Any, state: Any) -> str:
    """For a message, since optax's functions have no names of their own."""
    if state is None:
        return str(getattr(transformation.init, "__qualname__", transformation))
    parts = state if type(state) is tuple else [state]
    return ", ".join(type(part).__name__ for part in parts).lower()


@functools.lru_cache(maxsize=8)
def _examine(transformation: Any, structure: Any, likes: tuple[Any, ...]) -> Optimizer:
    optimizer, params, state = Optimizer(transformation, transformation), None, None

    def first_step(*leaves: Array) -> Array:
        point = structure.unflatten(leaves)
        start = optimizer.init(point)
        updates, new = optimizer.toy_step(point, start)
        if [x.shape for x in jax.tree.leaves(updates)] != [x.shape for x in leaves]:
            raise TypeError("its updates are not shaped as the parameters")
        return jnp.concatenate(
            [
                key_words(x).ravel().astype(np.float32)
                for x in jax.tree.leaves((start, updates, new))
            ]
        )

    try:
        params = structure.unflatten(likes)
        start, state = jax.make_jaxpr(optimizer.init, return_shape=True)(params)
        traced = close(first_step, *likes)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"fit cannot drive this optimizer ({_described(transformation, state)}): {error}. It "
            "passes an RBM and its mean gradient, with value, grad and value_fn. For an optimizer "
            "that needs more, write your own loop around contrastive_loss or log_marginal."
        ) from error
    _, reads = partial_eval.dce_jaxpr(start.jaxpr, True)
    constants = jax.tree.leaves(traced)
    identity = traced.program, jax.tree.structure(state), structure_of(constants)
    return Optimizer(transformation, identity, any(reads), xp.has_tracers(constants))


def check_optimizer(transformation: Any, params: RBM) -> Optimizer:
    if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
        raise ValueError(
            f"optimizer is {transformation!r}, but must come from optax, as optax.adam(0.01) does."
        )
    leaves, structure = jax.tree.flatten(params)
    likes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    return _examine(transformation, structure, likes)
