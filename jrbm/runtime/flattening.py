"""A user's function of one state, checked and made to return one real vector.

Whatever averages such a function then adds up vectors, and unflattens the result at the end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm.runtime.arrays import Array
from jrbm.runtime.closures import hoist_constants, largest_array


class FlatFunction(NamedTuple):
    """A function of one state, with what is known of its result.

    Attributes:
        function: It returns the user's pytree as one vector, in the dtype of the state.
        shapes: That pytree, with the shape and the dtype of each leaf.
        length: The length of the vector.
        numbers_per_state: The size of the largest array that the function makes.
    """

    function: Partial
    shapes: Any
    length: int
    numbers_per_state: int

    def unflatten(self, vectors: Array) -> Any:
        """Returns the user's pytree, from vectors on the last axis. Other axes lead each leaf."""
        likes, structure = jax.tree.flatten(self.shapes)
        complex_dtype = np.result_type(vectors.dtype, 1j)
        leaves = []
        start = 0
        for like in likes:
            leaf = vectors[..., start : start + like.size]
            if _is_complex(like):
                imaginary = vectors[..., start + like.size : start + 2 * like.size]
                leaf = leaf.astype(complex_dtype) + 1j * imaginary.astype(complex_dtype)
            leaves.append(leaf.reshape(vectors.shape[:-1] + like.shape))
            start += _real_size(like)
        return jax.tree.unflatten(structure, leaves)

    def is_boolean(self) -> np.ndarray:
        """Says which entries of the vector were True or False."""
        likes = jax.tree.leaves(self.shapes)
        flags = [like.dtype == bool for like in likes]
        return np.repeat(flags, [_real_size(like) for like in likes])


def flatten_function(
    fn: Callable[[jax.Array], Any], state: jax.ShapeDtypeStruct, may_share: bool
) -> FlatFunction:
    """Traces `fn` for such a state. `may_share` is as in `hoist_constants`."""
    shapes, largest = _examine(fn, state)
    length = sum(_real_size(like) for like in jax.tree.leaves(shapes))
    function = hoist_constants(lambda x: _flatten(fn(x), state.dtype), state, may_share)
    return FlatFunction(function, shapes, length, max(largest, length))


def _examine(fn: Callable[[jax.Array], Any], state: jax.ShapeDtypeStruct) -> tuple[Any, int]:
    """Returns the shapes of what `fn` returns, and the size of the largest array that it makes."""

    def checked(state: jax.Array) -> Any:
        result = fn(state)
        leaves = jax.tree.leaves(result)
        numeric = jax.Array | np.ndarray | np.number | complex | float | int
        if not leaves or not all(isinstance(leaf, numeric) for leaf in leaves):
            raise ValueError(
                f"fn returned {result!r}, but must return an array, or a pytree of arrays, for one "
                "state. For example, lambda state: state.sum()."
            )
        return result

    traced, shapes = jax.make_jaxpr(checked, return_shape=True)(state)
    return shapes, largest_array(traced.jaxpr)


def _is_complex(like: jax.ShapeDtypeStruct | jax.Array) -> bool:
    return jnp.issubdtype(like.dtype, jnp.complexfloating)


def _real_size(like: jax.ShapeDtypeStruct) -> int:
    return 2 * like.size if _is_complex(like) else like.size


def _flatten(result: Any, dtype: np.dtype) -> jax.Array:
    """Returns a pytree as one real vector. A complex leaf gives its real part, then the other."""
    parts = []
    for leaf in jax.tree.leaves(result):
        vector = jnp.asarray(leaf).ravel()
        parts += [vector.real, vector.imag] if _is_complex(vector) else [vector]
    return jnp.concatenate([part.astype(dtype) for part in parts])
