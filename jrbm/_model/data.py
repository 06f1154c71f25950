"""Rows of data, with their weights and holes."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jrbm._base import (
    AnyArray,
    ArrayLike,
    SparseRows,
    as_table,
    checks,
    concrete,
    dot,
    is_sparse,
    jit_light,
    labels,
    nan_unless,
    random,
)
from jrbm._layers import Layer, check_values, check_width

_ROWS_AT_ONCE = 1024
# Keeps the bias of a constant column finite, and within reach of training.
_LEAST_MEAN = 1e-3


class Data(NamedTuple):
    """Checked states. `rows` keeps its compact dtype, and may hold anything at its holes."""

    rows: jax.Array | SparseRows
    shares: jax.Array | None  # one for each row, with a mean of 1
    observed: jax.Array | None  # boolean, shaped as `rows`
    valid: ArrayLike  # False if a traced value is bad
    picker: jax.Array | None  # the `sum_tree` of the shares

    def pick(self, seed: jax.Array, count: int) -> jax.Array:
        """Independent row numbers, so that neither the order nor the count of rows biases them."""
        seeds = random.spawn(seed, count)
        if self.picker is None:
            return random.integers(seeds, len(self.rows))
        return random.descend(self.picker, seeds)

    def take(self, index: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
        """Some rows, cast and with 0 at their holes, and their mask."""
        rows = self.rows[index].astype(dtype)
        if self.observed is None:
            return rows, None
        return jnp.where(self.observed[index], rows, 0), self.observed[index]

    def take_filled(self, layer: Layer, index: jax.Array, means: jax.Array) -> jax.Array:
        """The features of some rows, with their means at the holes."""
        rows, observed = self.take(index, means.dtype)
        v = layer.features(rows)
        return v if observed is None else jnp.where(layer.spread(observed), v, means[None])


def check_data(
    layer: Layer,
    data: ArrayLike | None,
    sample_weight: ArrayLike | None,
    observed: ArrayLike | None,
    name: str = "data",
) -> Data | None:
    if data is None:
        if sample_weight is not None or observed is not None:
            raise ValueError("sample_weight and observed describe rows of data. Pass data= too.")
        return None
    labels.check_mask(name, data, observed)
    labels.check_rows(**{name: data, "sample_weight": sample_weight})
    rows: AnyArray = as_table(data, name)
    if 0 in rows.shape:
        raise ValueError(f"{name} is empty (shape {rows.shape}). Pass at least one row.")
    rows = check_width(layer, rows, name)
    if rows.ndim != 2:
        raise ValueError(
            f"{name} has shape {rows.shape}, but must be a table of rows. "
            f"Use reshape(-1, {layer.num_columns})."
        )
    valid: ArrayLike = np.True_
    mask = shares = picker = None
    if observed is not None:
        mask, valid = checks.check_mask(observed, rows.shape, may_add_rows=False)
        valid = valid.all()
    values, known = concrete(rows), None if mask is None else concrete(mask)
    if values is None or (mask is not None and known is None):
        fine = layer.is_valid(rows)
        valid &= (fine if mask is None else fine | ~jnp.broadcast_to(mask, rows.shape)).all()
    else:
        check_values(layer, values, name, known)
        if isinstance(rows, np.ndarray) and np.issubdtype(rows.dtype, np.integer):
            rows = rows.astype(np.uint8 if layer.sizes.max() <= 256 else float, copy=False)
    if sample_weight is not None:
        shares = checks.check_sample_weight(sample_weight, rows.shape[:1])
        valid, picker = valid & jnp.isfinite(shares).all(), random.sum_tree(shares)
    mask = None if mask is None else jnp.broadcast_to(mask, rows.shape)
    return Data(
        SparseRows.of(rows) if is_sparse(rows) else jnp.asarray(rows), shares, mask, valid, picker
    )


def _average(
    data: Data,
    measure: Callable[[jax.Array], jax.Array],
    spread: Callable[[jax.Array], jax.Array],
    unseen: jax.Array,
) -> jax.Array:
    """The weighted mean of `measure(rows)` over observed cells, or `unseen` if there are none."""
    count, dtype = len(data.rows), unseen.dtype
    size = min(count, _ROWS_AT_ONCE)

    def add_rows(block: jax.Array, sums: jax.Array) -> jax.Array:
        index = block * size + jnp.arange(size)
        shares = (index < count).astype(dtype)
        index = jnp.minimum(index, count - 1)
        if data.shares is not None:
            shares *= data.shares[index].astype(dtype)
        rows, observed = data.take(index, dtype)
        seen = spread(jnp.ones_like(rows, bool) if observed is None else observed)
        terms = jnp.where(seen, measure(rows), 0), seen.astype(dtype)
        return sums + jnp.stack([dot(shares, term) for term in terms])

    total, seen = lax.fori_loop(0, -(-count // size), add_rows, jnp.zeros((2, len(unseen)), dtype))
    return nan_unless(data.valid, jnp.where(seen > 0, total / jnp.where(seen > 0, seen, 1), unseen))


@jit_light(static_argnames="dtype")
def column_means(layer: Layer, data: Data, dtype: DTypeLike) -> jax.Array:
    """The mean features, kept away from the edges of their range."""
    unseen = layer.mean(jnp.zeros(layer.num_features, dtype))
    means = _average(data, layer.features, layer.spread, unseen)
    return layer.mean(layer.inputs_for(means, _LEAST_MEAN))


@jit_light(static_argnames="dtype")
def standardise(layer: Layer, data: Data, dtype: DTypeLike) -> Layer:
    """The layer with its own parameters, if it has any, fitted to the data."""
    zeros = jnp.zeros(layer.num_columns, dtype)
    rough = _average(data, lambda rows: rows, lambda seen: seen, zeros)
    # A second pass keeps the digits of a column that lies far from 0.
    mean = rough + _average(data, lambda rows: rows - rough[None], lambda seen: seen, zeros)
    variance = _average(data, lambda rows: jnp.square(rows - mean[None]), lambda seen: seen, zeros)
    return layer.standardised(mean, jnp.sqrt(variance))
