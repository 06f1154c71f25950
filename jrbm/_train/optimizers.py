"""A user's optimizer: whether `fit` can drive it, and which others are the same."""

import dataclasses
import functools
import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import close, is_traced
from jrbm._model import RBM


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Two that do the same arithmetic are equal, and so share a compiled loop."""

    transformation: Any = dataclasses.field(compare=False)
    identity: Any
    # Whether its state is half of the model, which the user combines with the parameters.
    holds_model: bool = False

    def init(self, params: RBM) -> Any:
        # A line search starts with Python scalars, whose types a loop would change.
        state = self.transformation.init(params)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def update(self, gradient: RBM, state: Any, params: RBM, value: Any, loss: Any) -> Any:
        update, extras = self.transformation.update, {}
        # Wrappers such as `MultiSteps` take extra arguments without being of optax's type for that.
        if any(x.kind is x.VAR_KEYWORD for x in inspect.signature(update).parameters.values()):
            extras = {"value": value, "grad": gradient, "value_fn": loss}
        with jax.numpy_dtype_promotion("standard"):  # optax mixes counts with rates.
            updates, new = update(gradient, state, params, **extras)
        # A float64 option would widen the state, which a loop cannot allow.
        return updates, jax.tree.map(_as_type_of, new, state)

    def toy_step(self, params: RBM, state: Any) -> Any:
        """An update for a made-up loss."""

        def loss(tree: RBM) -> Any:
            return sum(jnp.square(leaf - 0.3).sum() for leaf in jax.tree.leaves(tree))

        value, gradient = jax.value_and_grad(loss)(params)
        return self.update(gradient, state, params, value, loss)


def _as_type_of(new: Any, old: jax.Array) -> Any:
    return new if jnp.result_type(new) == old.dtype else jnp.asarray(new, old.dtype)


def _as_numbers(leaf: jax.Array) -> jax.Array:
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return (jax.random.key_data(leaf) if is_key else leaf).ravel().astype(np.float32)


def _name(transformation: Any, state: Any) -> str:
    """From the types in its state, since optax's functions have no names of their own."""
    words = dict.fromkeys(re.findall(r"(?:ScaleBy)?(\w+?)State\b", str(jax.tree.structure(state))))
    names = [re.sub("(?<=.)([A-Z])", r"_\1", word).lower() for word in words if word != "Empty"]
    return ", ".join(names) or str(getattr(transformation.init, "__qualname__", transformation))


@functools.lru_cache(maxsize=8)
def _examine(transformation: Any, structure: Any, likes: tuple[Any, ...]) -> Optimizer:
    optimizer, params, state = Optimizer(transformation, transformation), None, None

    def first_step(*leaves: jax.Array) -> jax.Array:
        point = structure.unflatten(leaves)
        start = optimizer.init(point)
        updates, new = optimizer.toy_step(point, start)
        if [x.shape for x in jax.tree.leaves(updates)] != [x.shape for x in leaves]:
            raise TypeError("its updates are not shaped as the parameters")
        return jnp.concatenate(list(map(_as_numbers, jax.tree.leaves((start, updates, new)))))

    try:
        params = structure.unflatten(likes)
        state = jax.eval_shape(optimizer.init, params)
        traced = close(first_step, *likes)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"fit cannot drive this optimizer ({_name(transformation, state)}): {error}. It passes "
            "an RBM and its mean gradient, with value, grad and value_fn. For an optimizer that "
            "needs more, write your own loop around contrastive_loss or log_marginal."
        ) from error
    shape, constants = jax.tree.structure(state), jax.tree.leaves(traced)
    identity = transformation
    if not is_traced(constants):
        values = (np.asarray(x if x.dtype.kind in "biuf" else _as_numbers(x)) for x in constants)
        identity = traced.program, shape, tuple(x.tobytes() for x in values)
    return Optimizer(transformation, identity, "ScheduleFree" in str(shape))


def check_optimizer(transformation: Any, params: RBM) -> Optimizer:
    if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
        raise ValueError(
            f"optimizer is {transformation!r}, but must come from optax, as optax.adam(0.01) does."
        )
    leaves, structure = jax.tree.flatten(params)
    likes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    return _examine(transformation, structure, likes)
