"""A model to start training from."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm.layers import standardisation
from jrbm.layers.base import Layer, check_layer
from jrbm.layers.discrete import Binary
from jrbm.model.checks import check_shapes, check_sides, mask_weights
from jrbm.model.data import Dataset, MaskedRows, average, check_data, column_means, fold_rows
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, public_function
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import cholesky, dot, invert_triangle

# Of the correlations, toward none. It keeps a column that copies another at a finite density.
_LEAST_SHRINKAGE = 1e-4
# In deviations. A `loc` that is rounded further from its column's mean would upset training.
_MOST_ROUNDING = 8


def _whitening(data: Dataset, scores: Any, count: int, dtype: DTypeLike) -> Array:
    """The lower triangle that takes the correlation out of standard scores, with holes at 0."""

    def sums(rows: MaskedRows, weights: Array) -> tuple[Array, Array]:
        own = scores(rows)
        return dot(own.T * weights[None], own), xp.square(weights).sum()

    products, match_rank = fold_rows(data, dtype, sums)
    lengths, identity = xp.sqrt(xp.maximum(xp.diag(products), 1e-12)), np.eye(count, dtype=dtype)
    # The sample's smallest variances are far too small only as the columns approach the rows.
    shrinkage = xp.clip((count * match_rank) ** 3, _LEAST_SHRINKAGE, 1)
    correlations = products / lengths[None] / lengths[:, None] * (1 - identity)
    return invert_triangle(cholesky((1 - shrinkage) * correlations + identity))


@host_or_jit(static_argnums=2)
def standardise(layer: Layer, data: Dataset, dtype: DTypeLike) -> tuple[Layer, Array]:
    """The layer with any units fitted to the data, and the deviations by which `loc` is rounded."""
    if (group := standardisation.gaussian_group(layer)) is None:
        return layer, np.zeros(1, dtype)
    zeros = np.zeros(layer.num_features, dtype)

    def extremes(around: Layer) -> Any:
        def ends(rows: MaskedRows, weights: Array) -> Array:
            seen = (weights > 0)[:, None] & (
                True if rows.observed is None else layer.layout.spread(rows.observed)
            )
            return xp.stack(
                [xp.where(seen, sign * rows.offsets(around), -np.inf).max(0) for sign in (1, -1)]
            )

        found = xp.stop_gradient(fold_rows(data, dtype, ends, xp.maximum))
        return xp.where(xp.isfinite(found), found, 0)

    # From a column's own top, and in its own range, no digit is lost and no square overflows.
    top = group.take(extremes(standardisation.with_units(layer, loc=group.take(zeros)))[0])
    around = standardisation.with_units(layer, loc=top)
    widths = extremes(around).sum(0)
    unit = xp.where(widths > 0, widths, 1)[None]
    mean = average(data, layer, lambda rows: rows.offsets(around) / unit, zeros)

    def deviations(rows: MaskedRows) -> Array:
        return rows.offsets(around, mean * unit[0]) / unit - mean[None]

    variance = average(data, layer, lambda rows: xp.square(deviations(rows)), zeros)
    is_constant, offset = group.take(widths == 0), group.take(mean * unit[0])
    loc, spread = top + offset, xp.sqrt(xp.where(is_constant, 1, group.take(variance)))
    # A constant column shows its units only in its size.
    scale = xp.where(is_constant, xp.where(loc == 0, 1, abs(loc)), spread * group.take(unit[0]))
    leaves = {"loc": loc, "log_scale": xp.log(scale)}
    if group.layer.shear is not None:
        factors = xp.where(is_constant, 0, 1 / spread)[None]
        lower = _whitening(
            data, lambda rows: group.take(deviations(rows)) * factors, len(loc), dtype
        )
        leaves["log_scale"] -= xp.log(xp.diag(lower))
        leaves["shear"] = xp.tril(lower / xp.diag(lower)[None], -1)
    return standardisation.with_units(layer, **leaves), abs(offset - (loc - top)) / scale


def _fit_independent(layer: Layer, data: Dataset, dtype: DTypeLike) -> tuple[Layer, Array]:
    layer, rounding = standardise(layer, data, dtype)
    if (known := concrete(rounding)) is not None and (known > _MOST_ROUNDING).any():
        standardisation.check_resolved(layer, dtype, "parameters")
    valid = ~(rounding > _MOST_ROUNDING).any()
    if xp.has_tracers(data.rows) or data.residue is None:
        valid &= standardisation.check_resolved(layer, dtype, "data")
    return layer, nan_unless(valid, layer.inputs_for(column_means(layer, data, dtype), 0))


def _layer(given: int | Layer, name: str) -> Layer:
    if isinstance(given, Layer):
        return check_layer(given, name)
    return Binary(checks.check_count(given, name))


@public_function
def init(
    key: jax.Array,
    num_visible: int | Layer,
    num_hidden: int | Layer,
    *,
    data: ArrayLike | None = None,
    scale: float = 0.01,
    dtype: DTypeLike = jnp.float32,
    sample_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    correlated: bool = False,
    connections: ArrayLike | None = None,
) -> RBM:
    """A model with small random weights, to start training from.

    Args:
        key: A JAX random key.
        num_visible: The visible layer, or a number of binary units.
        num_hidden: The same for the hidden layer.
        data: Rows shaped `(N, columns)`. If given, the visible biases and the layer's own
            parameters fit each column alone, with probabilities kept about 0.001 away from 0.
            Otherwise all biases are 0.
        scale: The standard deviation of the weights.
        dtype: A floating-point type for the parameters.
        sample_weight: A weight for each row of `data`.
        observed: A mask that is False at the holes of `data`.
        correlated: Whether all Gaussian columns get one `shear`. It starts at the whitening of
            `data`, which is shrunk where the rows are few for the columns.
        connections: A boolean array shaped as the weights, which the model keeps. The weights
            outside it are 0.

    Example:
        >>> import jax, jrbm
        >>> params = jrbm.init(jax.random.key(0), 2, 3, data=[[1, 0], [1, 1], [0, 1], [1, 0]])
        >>> print(jax.nn.sigmoid(params.visible_bias).round(2))
        [0.75 0.5 ]
    """
    seed, layer = random.seed_from(key), _layer(num_visible, "num_visible")
    check_sides(layer, hidden := _layer(num_hidden, "num_hidden"))
    shape = layer.num_features, hidden.num_features
    check_memory(40 * shape[0] * shape[1], f"A {shape[0]}×{shape[1]} model", "Use fewer units.")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype is {np.dtype(dtype)}, but must be a float type such as float32.")
    spread = to_host(as_array(scale, "scale"))
    if xp.is_host(spread) and (spread.ndim or not 0 <= spread < np.inf):
        raise ValueError(f"scale is {scale}, but must be one finite number, 0 or more.")
    if (
        correlated
        and (group := standardisation.gaussian_group(layer))
        and group.layer.shear is None
    ):
        layer = standardisation.with_units(layer, shear=np.zeros((len(group.columns),) * 2))
    working = jax.dtypes.canonicalize_dtype(jnp.promote_types(dtype, jnp.float32))
    layer = jax.tree.map(lambda leaf: to_host(leaf).astype(working), layer)
    # The units that it came with say nothing of the data.
    blank = jax.tree.map(xp.zeros_like, layer)
    rows, visible_bias = (
        check_data(blank, working, data, sample_weight, observed),
        np.zeros(shape[0]),
    )
    if rows is not None:
        layer, visible_bias = _fit_independent(blank, rows, working)
    weights = spread.astype(working) * random.normal(
        random.spawn(seed, shape[0]), shape[1], working
    )
    layers = (
        x if isinstance(given, Layer) else None
        for x, given in [(layer, num_visible), (hidden, num_hidden)]
    )
    schema = num_visible.schema if isinstance(num_visible, Layer) else None
    params = RBM(
        weights, visible_bias, np.zeros(shape[1]), *layers, connections=connections, schema=schema
    )
    params = mask_weights(check_shapes(params))
    return jax.tree.map(lambda leaf: leaf.astype(jax.dtypes.canonicalize_dtype(dtype)), params)
