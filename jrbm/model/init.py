"""A model to start training from: small random weights, and columns that fit the data alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm.layers import standardisation
from jrbm.layers.base import Layer, check_layer
from jrbm.layers.discrete import Binary
from jrbm.layers.layout import Group
from jrbm.model.checks import check_shapes, check_sides, mask_weights
from jrbm.model.data import (
    Dataset,
    MaskedRows,
    average,
    check_optional_dataset,
    column_means,
    reduce_dataset,
    where_the_rows_are,
)
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import cholesky, dot, invert_triangle
from jrbm.runtime.public import public_function

# Drawing a weight holds about this many bytes for a moment.
_BYTES_PER_WEIGHT = 40
# Correlations are always shrunk this much, so a column that copies another has a finite density.
_MIN_SHRINKAGE = 1e-4
# Keeps the correlations of a constant column from being 0 / 0.
_MIN_VARIANCE = 1e-12
# A `loc` that is rounded by more deviations than this would upset training.
_MAX_ROUNDING = 8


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
        num_visible: The visible layer, or a number of binary units. If it is a `Schema`'s layer,
            the model keeps that schema.
        num_hidden: The hidden layer, or a number of binary units.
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

    Examples:
        >>> import jax, jrbm
        >>> params = jrbm.init(jax.random.key(0), 2, 3, data=[[1, 0], [1, 1], [0, 1], [1, 0]])
        >>> print(jax.nn.sigmoid(params.visible_bias).round(2))
        [0.75 0.5 ]
    """
    seed = random.seed_from(key)
    visible = _as_layer(num_visible, "num_visible")
    hidden = _as_layer(num_hidden, "num_hidden")
    check_sides(visible, hidden)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype is {np.dtype(dtype)}, but must be a float type such as float32.")
    is_wide = np.dtype(dtype) == np.float64
    working_dtype = jax.dtypes.canonicalize_dtype(np.float64 if is_wide else np.float32)

    if correlated:
        visible = _with_a_shear(visible)
    visible = jax.tree.map(lambda leaf: to_host(leaf).astype(working_dtype), visible)
    params = RBM(
        _draw_weights(seed, visible.num_features, hidden.num_features, scale, working_dtype),
        visible_bias=np.zeros(visible.num_features),
        hidden_bias=np.zeros(hidden.num_features),
        visible=visible if isinstance(num_visible, Layer) else None,
        hidden=hidden if isinstance(num_hidden, Layer) else None,
        connections=connections,
        schema=num_visible.schema if isinstance(num_visible, Layer) else None,
    )
    params = mask_weights(check_shapes(params))

    # The units that the layer came with say nothing of the data.
    blank = params.replace(visible=jax.tree.map(xp.zeros_like, params.visible))
    dataset = check_optional_dataset(blank, data, sample_weight, observed)
    if dataset is not None:
        params = _fit_each_column(blank, dataset)
    return jax.tree.map(lambda leaf: leaf.astype(jax.dtypes.canonicalize_dtype(dtype)), params)


def _as_layer(layer_or_count: int | Layer, name: str) -> Layer:
    if isinstance(layer_or_count, Layer):
        return check_layer(layer_or_count, name)
    return Binary(checks.check_count(layer_or_count, name))


def _with_a_shear(layer: Layer) -> Layer:
    """Gives any Gaussian columns a shear of zeros, unless they have one."""
    group = standardisation.gaussian_group(layer)
    if group is None or group.layer.shear is not None:
        return layer
    count = len(group.columns)
    return standardisation.with_units(layer, shear=np.zeros((count, count)))


def _draw_weights(seed: Array, rows: int, columns: int, scale: float, dtype: DTypeLike) -> Array:
    subject = f"A {rows}×{columns} model"
    check_memory(_BYTES_PER_WEIGHT * rows * columns, subject, "Use fewer units.")
    deviation = to_host(as_array(scale, "scale"))
    if xp.is_host(deviation) and (deviation.ndim or not 0 <= deviation < np.inf):
        raise ValueError(f"scale is {scale}, but must be one finite number, 0 or more.")
    return deviation.astype(dtype) * random.normal(random.spawn(seed, rows), columns, dtype)


def _fit_each_column(params: RBM, data: Dataset) -> RBM:
    """Returns the model with the visible biases and units that fit the data, if `W` were 0."""
    dtype = params.weights.dtype
    layer, rounding = to_host(standardise(params.layer, data, dtype))
    # Rows that keep a residue need only a `loc` near their mean. Others must fit the dtype too.
    is_valid = ~(xp.max(rounding) > _MAX_ROUNDING)
    if xp.is_host(is_valid) and not is_valid:
        standardisation.check_resolved(layer, dtype, "parameters")
    if data.residue is None:
        is_valid = is_valid & standardisation.check_resolved(layer, dtype, "data")
    bias = layer.inputs_for(to_host(column_means(layer, data, dtype)), 0)
    visible = None if params.visible is None else layer
    return params.replace(visible_bias=nan_unless(is_valid, bias), visible=visible)


class _Rescaling(NamedTuple):
    """Measures each feature from its largest value, as a share of its range.

    In these terms no digit is lost and no square overflows, wherever a column lies.

    Attributes:
        layer: The visible layer, with `loc` at each Gaussian column's largest value.
        ranges: Each feature's largest value less its smallest, or 1 for a constant one.
    """

    layer: Layer
    ranges: Array

    def values(self, rows: MaskedRows) -> Array:
        return rows.offsets(self.layer) / self.ranges[None]

    def deviations(self, rows: MaskedRows, means: Array) -> Array:
        """Returns `values` less their `means`, with 0 at the holes."""
        offsets = rows.offsets(self.layer, at_holes=means * self.ranges)
        return offsets / self.ranges[None] - means[None]


@where_the_rows_are
def standardise(layer: Layer, data: Dataset, dtype: DTypeLike) -> tuple[Layer, Array]:
    """Fits `loc`, the scale and any shear, so that the data's features have mean 0 and variance 1.

    Returns:
        The layer, which is unchanged if it has no units. And how far each `loc` was rounded from
        its column's mean, in scales.
    """
    group = standardisation.gaussian_group(layer)
    if group is None:
        return layer, np.zeros(1, dtype)
    zeros = np.zeros(layer.num_features, dtype)

    from_zero = standardisation.with_units(layer, loc=group.take(zeros))
    largest, _ = _extremes(from_zero, data, dtype)
    top = group.take(largest)
    from_top = standardisation.with_units(layer, loc=top)
    largest, smallest = _extremes(from_top, data, dtype)
    ranges = largest - smallest
    rescaling = _Rescaling(from_top, xp.where(ranges > 0, ranges, 1))

    means = average(data, layer, rescaling.values, zeros)
    variances = average(data, layer, lambda x: xp.square(rescaling.deviations(x, means)), zeros)
    mean_from_top = group.take(means * rescaling.ranges)
    loc = top + mean_from_top
    is_constant = group.take(ranges == 0)
    deviation = xp.sqrt(xp.where(is_constant, 1, group.take(variances)))
    # A constant column shows its units only in its size.
    size = xp.where(loc == 0, 1, abs(loc))
    scale = xp.where(is_constant, size, deviation * group.take(rescaling.ranges))

    log_scale = xp.log(scale)
    shear = None
    if group.layer.shear is not None:
        to_scores = xp.where(is_constant, 0, 1 / deviation)
        lower = _whitening(data, group, rescaling, means, to_scores)
        # The diagonal of a shear is 1, so that of the whitening goes into the scales.
        log_scale = log_scale - xp.log(xp.diag(lower))
        shear = xp.tril(lower / xp.diag(lower)[None], -1)
    rounding = abs(mean_from_top - (loc - top)) / scale
    return standardisation.with_units(layer, loc=loc, log_scale=log_scale, shear=shear), rounding


def _extremes(layer: Layer, data: Dataset, dtype: DTypeLike) -> tuple[Array, Array]:
    """Returns each feature's largest and smallest known offset from `loc`, or 0 with none."""

    def of_batch(rows: MaskedRows, weights: Array) -> Array:
        counts = (weights > 0)[:, None]
        if rows.observed is not None:
            counts = counts & layer.layout.spread(rows.observed)
        offsets = rows.offsets(layer)
        largest = xp.where(counts, offsets, -np.inf).max(0)
        minus_smallest = xp.where(counts, -offsets, -np.inf).max(0)
        return xp.stack([largest, minus_smallest])

    both = xp.stop_gradient(reduce_dataset(data, dtype, of_batch, join=xp.maximum))
    largest, minus_smallest = xp.where(xp.isfinite(both), both, 0)
    return largest, -minus_smallest


def _whitening(
    data: Dataset, group: Group, rescaling: _Rescaling, means: Array, to_scores: Array
) -> Array:
    """Returns the lower triangle that takes the correlation out of the group's standard scores.

    A score is a rescaled value's deviation from `means`, times `to_scores`. A hole scores 0.
    """

    def sums(rows: MaskedRows, weights: Array) -> tuple[Array, Array]:
        scores = group.take(rescaling.deviations(rows, means)) * to_scores[None]
        return dot(scores.T * weights[None], scores), xp.square(weights).sum()

    # The squared weights add up to 1 / the effective number of rows.
    covariance, squared_weights = reduce_dataset(data, means.dtype, sums)
    num_columns = len(group.columns)
    # The sample's smallest variances are far too small only as the columns approach the rows.
    shrinkage = xp.clip((num_columns * squared_weights) ** 3, _MIN_SHRINKAGE, 1)
    deviations = xp.sqrt(xp.maximum(xp.diag(covariance), _MIN_VARIANCE))
    identity = np.eye(num_columns, dtype=means.dtype)
    off_diagonal = covariance / deviations[None] / deviations[:, None] * (1 - identity)
    return invert_triangle(cholesky((1 - shrinkage) * off_diagonal + identity))
