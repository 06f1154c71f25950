"""Rows of data with their weights and holes, and a model to start from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jrbm._checks import (
    AnyArray,
    ArrayLike,
    as_array,
    check_count,
    check_key,
    check_mask,
    check_range,
    check_width,
    concrete,
    first_index,
    in_range,
    nan_unless,
)
from jrbm._layer import dot, logit
from jrbm._params import RBM
from jrbm._random import descend, integers, spawn, sum_tree

_ROWS_AT_ONCE = 1024
# Keeps the bias of a constant column finite, and within reach of training.
_LEAST_MEAN = 1e-3


class Data(NamedTuple):
    """Checked data. `rows` keeps its compact dtype, and may hold anything at its holes."""

    rows: jax.Array
    shares: jax.Array | None  # one for each row, with a mean of 1
    observed: jax.Array | None  # boolean, shaped as `rows`
    valid: ArrayLike  # False if a traced value is bad
    picker: jax.Array | None  # the `sum_tree` of the shares

    def pick(self, seed: jax.Array, count: int) -> jax.Array:
        """Independent row numbers, so that neither the order nor the count of rows biases them."""
        seeds = spawn(seed, count)
        return (
            integers(seeds, len(self.rows)) if self.picker is None else descend(self.picker, seeds)
        )

    def take(self, index: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
        """Some rows, cast and with 0 at their holes, and their mask."""
        rows = self.rows[index].astype(dtype)
        if self.observed is None:
            return rows, None
        return jnp.where(self.observed[index], rows, 0), self.observed[index]

    def draw_filled(self, seed: jax.Array, count: int, means: jax.Array) -> jax.Array:
        """Random rows, with their columns' means at their holes."""
        rows, observed = self.take(self.pick(seed, count), means.dtype)
        return rows if observed is None else jnp.where(observed, rows, means[None])


def check_sample_weight(sample_weight: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """The weights divided by their mean. Bad traced weights are all NaN."""
    array = as_array(sample_weight, "sample_weight")
    if array.shape != shape:
        raise ValueError(
            f"sample_weight has shape {array.shape}, but needs one weight for each row: {shape}."
        )
    values = concrete(array)
    if values is None:
        weights = jnp.asarray(array, jnp.result_type(array, jnp.float32))
        weights = nan_unless((weights >= 0).all(), weights / lax.stop_gradient(weights.max()))
        return weights / weights.mean()
    values = values.astype(float)
    if (bad := ~np.isfinite(values) | (values < 0)).any():
        raise ValueError(
            f"sample_weight{first_index(bad)} is {values[bad][0]}, but weights must be finite and "
            "not negative. Give 0 to a row that should be left out."
        )
    if not values.any():
        raise ValueError("sample_weight is all zero. Give a positive weight to at least one row.")
    values = values / values.max()
    return jnp.asarray(values / values.mean())


def check_data(
    data: ArrayLike, width: int, sample_weight: ArrayLike | None, observed: ArrayLike | None
) -> Data:
    rows: AnyArray = as_array(data, "data")
    if rows.size == 0:
        raise ValueError(f"data is empty (shape {rows.shape}). Pass at least one row.")
    rows = check_width(rows, width, "data")
    if rows.ndim != 2:
        raise ValueError(
            f"data has shape {rows.shape}, but must be a table of rows. Use reshape(-1, {width})."
        )
    valid: ArrayLike = np.True_
    mask = None
    if observed is not None:
        mask, valid = check_mask(observed, rows.shape, may_add_rows=False)
        valid = valid.all()
    values, known = concrete(rows), None if mask is None else concrete(mask)
    if values is None or (mask is not None and known is None):
        fine = in_range(jnp.asarray(rows))
        valid &= (fine if mask is None else fine | ~jnp.broadcast_to(mask, rows.shape)).all()
    else:
        check_range(values if known is None else np.where(known, values, False), "data")
        if isinstance(rows, np.ndarray) and np.issubdtype(rows.dtype, np.integer):
            rows = rows.astype(np.uint8, copy=False)
    shares = None
    if sample_weight is not None:
        shares = check_sample_weight(sample_weight, rows.shape[:1])
        valid &= jnp.isfinite(shares).all()
    mask = None if mask is None else jnp.broadcast_to(mask, rows.shape)
    return Data(
        jnp.asarray(rows), shares, mask, valid, None if shares is None else sum_tree(shares)
    )


def check_no_row_options(sample_weight: ArrayLike | None, observed: ArrayLike | None) -> None:
    if sample_weight is not None or observed is not None:
        raise ValueError("sample_weight and observed describe the rows of data. Pass data= too.")


@jax.jit(static_argnames="dtype")
def column_means(data: Data, dtype: DTypeLike) -> jax.Array:
    """The weighted mean of each column's observed values, kept away from 0 and 1."""
    count, width = data.rows.shape
    size = min(count, _ROWS_AT_ONCE)

    def add_rows(block: jax.Array, sums: jax.Array) -> jax.Array:
        index = block * size + jnp.arange(size)
        shares = (index < count).astype(dtype)
        index = jnp.minimum(index, count - 1)
        if data.shares is not None:
            shares *= data.shares[index].astype(dtype)
        rows, observed = data.take(index, dtype)
        seen = jnp.ones_like(rows) if observed is None else observed.astype(dtype)
        return sums + jnp.stack([dot(shares, rows), dot(shares, seen)])

    on, seen = lax.fori_loop(0, -(-count // size), add_rows, jnp.zeros((2, width), dtype))
    means = jnp.where(seen > 0, on / jnp.where(seen > 0, seen, 1), 0.5)
    return nan_unless(data.valid, jnp.clip(means, _LEAST_MEAN, 1 - _LEAST_MEAN))


def init(
    key: jax.Array,
    num_visible: int,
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
        num_visible: The number of visible units.
        num_hidden: The number of hidden units.
        data: Rows shaped `(N, V)`. If given, each visible bias is the logit of its column's mean,
            which is first clipped to [0.001, 0.999]. Otherwise all biases are 0.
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
    key = check_key(key)
    shape = check_count(num_visible, "num_visible"), check_count(num_hidden, "num_hidden")
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype is {np.dtype(dtype)}, but must be a float type such as float32.")
    spread = concrete(as_array(scale, "scale"))
    if spread is not None and (spread.ndim or not 0 <= spread < np.inf):
        raise ValueError(f"scale is {scale}, but must be one finite number, 0 or more.")
    working = jnp.promote_types(dtype, jnp.float32)
    if data is None:
        check_no_row_options(sample_weight, observed)
        visible_bias = jnp.zeros(shape[0], working)
    else:
        checked = check_data(data, shape[0], sample_weight, observed)
        visible_bias = logit(column_means(checked, jax.dtypes.canonicalize_dtype(working)))
    weights = scale * jax.random.normal(key, shape, working)
    return RBM(weights.astype(dtype), visible_bias.astype(dtype), jnp.zeros(shape[1], dtype))
