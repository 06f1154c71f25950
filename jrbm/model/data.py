"""Rows of data, with their weights and holes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.standardisation import CastStates
from jrbm.layers.states import cast_states, check_values, check_width
from jrbm.runtime import checks, labels, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, SparseRows, as_table, concrete, is_sparse, to_host
from jrbm.runtime.batches import padded_count
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot

_ROWS_AT_ONCE = 1024
# Keeps the bias of a constant column finite, and within reach of training.
_LEAST_MEAN = 1e-3


class MaskedRows(NamedTuple):
    """Some rows of data, cast and with 0 at their holes."""

    states: CastStates
    observed: Array  # None if there are no holes

    def offsets(self, layer: Layer, usual: Array | None = None) -> Array:
        """As `units.offsets`, with `usual` or else 0 at the holes."""
        found = standardisation.offsets(layer, self.states)
        if self.observed is None:
            return found
        return xp.where(
            layer.layout.spread(self.observed), found, 0 if usual is None else usual[None]
        )

    def features(self, layer: Layer, means: Array) -> Array:
        """With each hole at the mean of its column."""
        return standardisation.shrink(
            layer, self.offsets(layer, standardisation.stretch(layer, means))
        )


class Dataset(NamedTuple):
    """Checked states. `rows` keeps its compact dtype, and may hold anything at its holes."""

    rows: Array | SparseRows
    shares: Array | None  # one for each row, with a mean of 1
    observed: Array | None  # boolean, shaped as `rows`
    residue: Array | None  # what the working dtype rounds away
    valid: Array  # False if a traced value is bad
    picker: Array | None  # the `sum_tree` of the shares
    count: Any  # of the rows that are not padding

    def pick(self, seed: Array, count: int) -> Array:
        """Independent row numbers, so that neither the order nor the count of rows biases them."""
        seeds = random.spawn(seed, count)
        if self.picker is None:
            return random.integers(seeds, self.count)
        return random.descend(self.picker, seeds)

    def take(self, index: Array, dtype: DTypeLike) -> MaskedRows:
        states = CastStates(
            *(x if x is None else x[index].astype(dtype) for x in (self.rows, self.residue))
        )
        if self.observed is None:
            return MaskedRows(states, None)
        observed = self.observed[index]
        return MaskedRows(jax.tree.map(lambda x: xp.where(observed, x, 0), states), observed)

    def draw(self, seed: Array, count: int, layer: Layer, means: Array) -> Array:
        """The features of some random rows, with each hole at the mean of its column."""
        return self.take(self.pick(seed, count), means.dtype).features(layer, means)

    def weights(self, index: Array, dtype: DTypeLike) -> Array:
        """The shares of those rows in a mean over all. Padding has none."""
        weights = (index < self.count).astype(dtype) / xp.asarray(self.count).astype(dtype)
        return (
            weights
            if self.shares is None
            else weights * xp.rows_at(self.shares, index).astype(dtype)
        )

    def padded(self, least: int) -> "Dataset":
        """With one of a few numbers of rows, so that a new count seldom compiles."""
        if isinstance(self.rows, SparseRows) or not xp.is_host(self):
            return self
        size = padded_count(len(self.rows), least)
        rows, shares, observed, residue = jax.tree.map(lambda x: pad_rows(x, size), self[:4])
        picker = (
            None if shares is None else random.sum_tree(xp.put(shares, slice(self.count, None), 0))
        )
        return Dataset(rows, shares, observed, residue, self.valid, picker, self.count)


def pad_rows(table: Array, size: int) -> Array:
    """Repeats the last row."""
    return table if len(table) == size else xp.rows_at(table, np.arange(size))


def check_data(
    layer: Layer,
    dtype: DTypeLike,
    data: ArrayLike | None,
    sample_weight: ArrayLike | None,
    observed: ArrayLike | None,
    name: str = "data",
) -> Dataset | None:
    if data is None:
        if sample_weight is not None or observed is not None:
            raise ValueError("sample_weight and observed describe rows of data. Pass data= too.")
        return None
    labels.check_mask(name, data, observed)
    labels.check_rows(**{name: data, "sample_weight": sample_weight})
    rows = as_table(data, name)
    if 0 in rows.shape:
        raise ValueError(f"{name} is empty (shape {rows.shape}). Pass at least one row.")
    rows = to_host(check_width(layer, rows, name))
    if rows.ndim != 2:
        raise ValueError(
            f"{name} has shape {rows.shape}, but must be a table of rows. "
            f"Use reshape(-1, {layer.num_columns})."
        )
    valid: Array = np.True_
    mask = shares = picker = residue = None
    if observed is not None:
        mask, valid = checks.check_mask(observed, rows.shape, may_add_rows=False)
        mask, valid = xp.broadcast_to(mask, rows.shape), valid.all()
    values, known = concrete(rows), None if mask is None else concrete(mask)
    if values is None or (mask is not None and known is None):
        fine = layer.is_valid(rows)
        valid &= (fine if mask is None else fine | ~mask).all()
    else:
        check_values(layer, values, name, known)
    valid &= standardisation.check_resolved(layer, dtype if values is None else rows.dtype, name)
    if isinstance(rows, np.ndarray) and not layer.layout.is_discrete:
        residue = cast_states(layer, rows, dtype).residue
    if isinstance(rows, np.ndarray) and np.issubdtype(rows.dtype, np.integer):
        rows = rows.astype(np.uint8 if layer.layout.sizes.max() <= 256 else float, copy=False)
    if sample_weight is not None:
        shares = checks.check_sample_weight(sample_weight, rows.shape[:1])
        valid, picker = valid & xp.isfinite(shares).all(), random.sum_tree(shares)
    if is_sparse(rows):
        checks.check_count(rows.nnz, "The number of stored entries", minimum=0)
        rows = SparseRows.of(rows)
    return Dataset(rows, shares, mask, residue, valid, picker, np.int32(len(rows)))


def fold_rows(
    data: Dataset, dtype: DTypeLike, measure: Callable[[MaskedRows, Array], Any], join: Any = xp.add
) -> Any:
    """Joins `measure(rows, their weights)` over all blocks of rows."""
    size = min(len(data.rows), _ROWS_AT_ONCE)

    def of_block(block: Array) -> Any:
        index = block * size + np.arange(size, dtype=np.int32)
        rows = data.take(xp.minimum(index, len(data.rows) - 1), dtype)
        return measure(rows, data.weights(index, dtype))

    def add_block(block: Array, total: Any) -> Any:
        return jax.tree.map(join, total, of_block(block))

    first, count = of_block(np.int32(0)), -(-len(data.rows) // size)
    return first if count == 1 else xp.loop(1, count, add_block, first)


def average(
    data: Dataset, layer: Layer, measure: Callable[[MaskedRows], Array], unseen: Array
) -> Array:
    """The weighted mean of each feature's measure over its known cells, or else `unseen`."""

    def sums(rows: MaskedRows, weights: Array) -> tuple[Array, Array]:
        if rows.observed is None:
            return dot(weights, measure(rows)), weights.sum()
        seen = layer.layout.spread(rows.observed)
        return dot(weights, xp.where(seen, measure(rows), 0)), dot(
            weights, seen.astype(weights.dtype)
        )

    total, seen = fold_rows(data, unseen.dtype, sums)
    return nan_unless(data.valid, xp.where(seen > 0, total / xp.where(seen > 0, seen, 1), unseen))


@host_or_jit(static_argnums=2)
def column_means(layer: Layer, data: Dataset, dtype: DTypeLike) -> Array:
    """The mean features, kept away from the edges of their range."""
    unseen = layer.mean(np.zeros(layer.num_features, dtype))
    means = standardisation.shrink(
        layer, average(data, layer, lambda rows: rows.offsets(layer), unseen)
    )
    return layer.mean(layer.inputs_for(means, _LEAST_MEAN))
