"""A model to start training from."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm._base import ArrayLike, as_array, checks, concrete, jit_light
from jrbm._layers import Binary, Layer, check_layer
from jrbm._model.data import Data, check_data, column_means, standardise
from jrbm._model.rbm import RBM


@jit_light(static_argnames="dtype")
def _fit_independent(layer: Layer, data: Data, dtype: DTypeLike) -> tuple[Layer, jax.Array]:
    layer = standardise(layer, data, dtype)
    return layer, layer.inputs_for(column_means(layer, data, dtype), 0)


def init(
    key: jax.Array,
    num_visible: int | Layer,
    num_hidden: int,
    *,
    data: ArrayLike | None = None,
    scale: float = 0.01,
    dtype: DTypeLike = jnp.float32,
    sample_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
) -> RBM:
    """A model with small random weights, to start training from.

    Args:
        key: A JAX random key.
        num_visible: The visible layer, or a number of binary units.
        num_hidden: The number of hidden units.
        data: Rows shaped `(N, columns)`. If given, the visible biases and the layer's own
            parameters fit each column alone, with probabilities kept about 0.001 away from 0.
            Otherwise all biases are 0.
        scale: The standard deviation of the weights.
        dtype: A floating-point type for the parameters.
        sample_weight: A weight for each row of `data`.
        observed: A mask that is False at the holes of `data`.

    Example:
        >>> import jax, jrbm
        >>> params = jrbm.init(jax.random.key(0), 2, 3, data=[[1, 0], [1, 1], [0, 1], [1, 0]])
        >>> print(jax.nn.sigmoid(params.visible_bias).round(2))
        [0.75 0.5 ]
    """
    key, given = checks.check_key(key), isinstance(num_visible, Layer)
    if given:
        layer = check_layer(num_visible, "num_visible")
    else:
        layer = Binary(checks.check_count(num_visible, "num_visible"))
    shape = layer.num_features, checks.check_count(num_hidden, "num_hidden")
    checks.check_memory(
        12 * shape[0] * shape[1], f"A {shape[0]}×{shape[1]} model", "Use fewer units."
    )
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype is {np.dtype(dtype)}, but must be a float type such as float32.")
    spread = concrete(as_array(scale, "scale"))
    if spread is not None and (spread.ndim or not 0 <= spread < np.inf):
        raise ValueError(f"scale is {scale}, but must be one finite number, 0 or more.")
    working = jax.dtypes.canonicalize_dtype(jnp.promote_types(dtype, jnp.float32))
    layer = jax.tree.map(lambda leaf: jnp.asarray(leaf, working), layer)
    rows, visible_bias = check_data(layer, data, sample_weight, observed), jnp.zeros(shape[0])
    if rows is not None:
        layer, visible_bias = _fit_independent(layer, rows, working)
    weights = scale * jax.random.normal(key, shape, working)
    params = RBM(weights, visible_bias, jnp.zeros(shape[1]), layer if given else None)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), params)
