"""A table of data with its weights and holes, from which rows are drawn and means are taken.

`init`, `fit`, `couplings` and the estimates hold their data so. It stays in its own compact dtype,
and only the rows in use are cast to floats.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.standardisation import CastStates
from jrbm.layers.states import are_states, rounding_residue
from jrbm.model.rbm import RBM
from jrbm.model.rows import check_rows
from jrbm.runtime import checks, labels, meshes, random, xp
from jrbm.runtime.arrays import (
    Array,
    ArrayLike,
    SparseMatrix,
    SparseRows,
    dense,
    is_sparse,
    stays_on_device,
)
from jrbm.runtime.batches import gather_rows, padded_count, reduce_rows
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, jit
from jrbm.runtime.maths import dot

Subject = TypeVar("Subject")
Result = TypeVar("Result")

# How near to 0 or 1 a column's mean may be. It keeps the bias of a constant column finite, and
# within reach of training.
_MIN_MEAN = 1e-3


class MaskedRows(NamedTuple):
    """Some rows in the working dtype.

    Attributes:
        states: Shaped `(rows, columns)`, with 0 at the holes.
        observed: False at the holes, or None if there are none.
    """

    states: CastStates
    observed: Array | None

    def offsets(self, layer: Layer, at_holes: Array | None = None) -> Array:
        """Returns the features in the data's units, less `loc`, shaped `(rows, features)`.

        A hole gets its entry of the vector `at_holes`, or with none 0.
        """
        offsets = standardisation.offsets(layer, self.states)
        if self.observed is None:
            return offsets
        filler = 0 if at_holes is None else at_holes[None]
        return xp.where(layer.layout.spread(self.observed), offsets, filler)

    def features(self, layer: Layer, means: Array) -> Array:
        """Returns the standard features, with each hole at its entry of the standard `means`."""
        offsets = self.offsets(layer, at_holes=standardisation.to_data_scale(layer, means))
        return standardisation.to_standard_scale(layer, offsets)


class Dataset(NamedTuple):
    """A checked table of `N` rows.

    Attributes:
        rows: The states, shaped `(N, columns)`, in a compact dtype. A hole may hold anything.
        shares: Each row's weight, scaled to a mean of 1, or None if all are equal.
        observed: A boolean mask shaped as `rows`, or None if there are no holes.
        residue: What the working dtype rounds off `rows`, as in `CastStates`.
        valid: One flag, which is False if a traced value is bad.
        picker: The `random.sum_tree` of the shares, if there are any.
        count: The number of rows that are not padding.
    """

    rows: Array | SparseRows
    shares: Array | None
    observed: Array | None
    residue: Array | None
    valid: Array
    picker: Array | None
    count: Array  # type: ignore[assignment]

    def pick(self, seed: Array, count: int) -> Array:
        """Draws so many row numbers, in proportion to the weights.

        They are independent, so that neither the order nor the number of the rows biases them.
        """
        seeds = random.spawn(seed, count)
        if self.picker is None:
            return random.integers(seeds, self.count)
        return random.descend(self.picker, seeds)

    def take(self, row_numbers: Array, dtype: DTypeLike) -> MaskedRows:
        """Returns those rows, cast to `dtype`."""
        values = gather_rows(self.rows, row_numbers).astype(dtype)
        residue = None
        if self.residue is not None:
            residue = gather_rows(self.residue, row_numbers).astype(dtype)
        states = CastStates(values, residue)
        if self.observed is None:
            return MaskedRows(states, None)
        observed = gather_rows(self.observed, row_numbers)
        return MaskedRows(jax.tree.map(lambda x: xp.where(observed, x, 0), states), observed)

    def draw(self, seed: Array, count: int, layer: Layer, means: Array) -> Array:
        """Returns the features of so many random rows, with each hole at its entry of `means`."""
        return self.take(self.pick(seed, count), means.dtype).features(layer, means)

    def weights(self, row_numbers: Array, dtype: DTypeLike) -> Array:
        """Returns the weights of those rows in a mean over all. A row past the end has none."""
        is_row = row_numbers < self.count
        weights = is_row.astype(dtype) / self.count.astype(dtype)
        if self.shares is None:
            return weights
        return weights * xp.rows_at(self.shares, row_numbers).astype(dtype)

    def padded(self, least: int) -> "Dataset":
        """Pads a dense table on the host to one of a few lengths, so a new one seldom compiles."""
        if isinstance(self.rows, SparseRows) or not xp.is_host(self):
            return self
        length = padded_count(len(self.rows), least)
        padded = self._replace(
            rows=pad_rows(self.rows, length),
            observed=None if self.observed is None else pad_rows(self.observed, length),
            residue=None if self.residue is None else pad_rows(self.residue, length),
        )
        if self.shares is None:
            return padded
        shares = pad_rows(self.shares, length)
        picker = random.sum_tree(xp.put(shares, slice(int(self.count), None), 0))
        return padded._replace(shares=shares, picker=picker)


def pad_rows(table: Array, length: int) -> Array:
    """Returns the table with its last row repeated, up to that length."""
    return table if len(table) == length else xp.rows_at(table, np.arange(length))


def check_dataset(
    params: RBM,
    data: ArrayLike,
    sample_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    name: str = "data",
) -> Dataset:
    """Checks a user's table `(N, columns)` for a checked model, with any weights and mask.

    An error calls the table `name`. Rows that are sharded, or on an accelerator, stay there.
    """
    if data is None:
        raise ValueError(f"{name} is None. Pass a table with a row for each state.")
    layer = params.layer
    dtype = params.weights.dtype
    labels.check_rows(**{name: data, "sample_weight": sample_weight})
    rows, mask, is_mask_valid = check_rows(params, data, observed, name, may_add_rows=False)
    if 0 in rows.shape:
        raise ValueError(f"{name} is empty (shape {rows.shape}). Pass at least one row.")
    if rows.ndim != 2:
        raise ValueError(
            f"{name} has shape {rows.shape}, but must be a table of rows. "
            f"Use reshape(-1, {layer.num_columns})."
        )

    valid = xp.all(is_mask_valid)
    if xp.has_tracers(rows, mask):
        valid = valid & are_states(layer, dense(rows), mask)
    residue = None
    if xp.has_tracers(rows):
        valid = valid & standardisation.check_resolved(layer, dtype, name)
    else:
        valid = valid & standardisation.check_resolved(layer, rows.dtype, name)
        residue = None if is_sparse(rows) else rounding_residue(layer, rows, dtype)

    shares = None
    picker = None
    if sample_weight is not None:
        shares = meshes.replicated(checks.check_sample_weight(sample_weight, rows.shape[:1]))
        picker = random.sum_tree(shares)
        valid = valid & xp.isfinite(shares).all()

    num_rows = rows.shape[0]
    # NumPy has no symbolic sizes.
    arrays = jnp if jax.export.is_symbolic_dim(num_rows) else xp
    return Dataset(
        rows=_compact(layer, rows),
        shares=shares,
        observed=None if mask is None else arrays.broadcast_to(mask, rows.shape),
        residue=residue,
        valid=valid,
        picker=picker,
        count=arrays.asarray(num_rows, np.int32),
    )


def check_optional_dataset(
    params: RBM, data: ArrayLike | None, sample_weight: ArrayLike | None, observed: ArrayLike | None
) -> Dataset | None:
    """As `check_dataset`, for a function that also works with no data. Then it returns None."""
    if data is not None:
        return check_dataset(params, data, sample_weight, observed)
    if sample_weight is not None or observed is not None:
        raise ValueError("sample_weight and observed describe rows of data. Pass data= too.")
    return None


def _compact(layer: Layer, rows: Array | SparseMatrix) -> Array | SparseRows:
    """Returns checked rows in the form in which programs take them."""
    if is_sparse(rows):
        table = SparseRows.of(rows)
        checks.check_count(int(table.starts[-1]), "The number of stored entries", minimum=0)
        return table
    if isinstance(rows, np.ndarray) and np.issubdtype(rows.dtype, np.integer):
        # JAX would wrap a 64-bit integer around, where it only rounds a float.
        fits_a_byte = layer.layout.sizes.max() <= 256
        return rows.astype(np.uint8 if fits_a_byte else float, copy=False)
    return rows


def where_the_rows_are(
    function: Callable[[Subject, Dataset, DTypeLike], Result],
) -> Callable[[Subject, Dataset, DTypeLike], Result]:
    """As `host_or_jit`, for a pass over a dataset. Rows on an accelerator are not fetched."""
    on_host_if_concrete = host_or_jit(function, static_argnums=2)
    compiled = jit(function, static_argnums=2)

    @functools.wraps(function)
    def call(subject: Subject, data: Dataset, dtype: DTypeLike) -> Result:
        run = compiled if stays_on_device(data.rows) else on_host_if_concrete
        return run(subject, data, dtype)

    return call


def reduce_dataset(
    data: Dataset,
    dtype: DTypeLike,
    measure: Callable[[MaskedRows, Array], Result],
    join: Callable[[Any, Any], Any] = xp.add,
) -> Result:
    """Returns the sum, or another `join`, of `measure(rows, their weights)` over all batches.

    The weights of all the rows add up to 1. The last batch is padded with rows of weight 0.
    """
    num_rows = data.rows.shape[0]

    def measure_batch(row_numbers: Array) -> Result:
        last_row = data.count - 1
        rows = data.take(xp.minimum(row_numbers, last_row), dtype)
        return measure(rows, data.weights(row_numbers, dtype))

    return reduce_rows(measure_batch, num_rows, join)


def average(
    data: Dataset, layer: Layer, measure: Callable[[MaskedRows], Array], if_unseen: Array
) -> Array:
    """Returns each feature's weighted mean of a measure, over the rows in which it is known.

    `measure` gives `(rows, features)`. A feature that is never known gets its entry of `if_unseen`.
    """

    def sums(rows: MaskedRows, weights: Array) -> tuple[Array, Array]:
        if rows.observed is None:
            return dot(weights, measure(rows)), xp.sum(weights)
        is_known = layer.layout.spread(rows.observed)
        total = dot(weights, xp.where(is_known, measure(rows), 0))
        return total, dot(weights, is_known.astype(weights.dtype))

    total, weight = reduce_dataset(data, if_unseen.dtype, sums)
    is_seen = weight > 0
    means = total / xp.where(is_seen, weight, 1)
    return nan_unless(data.valid, xp.where(is_seen, means, if_unseen))


@where_the_rows_are
def column_means(layer: Layer, data: Dataset, dtype: DTypeLike) -> Array:
    """Returns the data's mean standard features, with each probability kept away from 0."""
    with_no_input = layer.mean(np.zeros(layer.num_features, dtype))
    mean_offsets = average(data, layer, lambda rows: rows.offsets(layer), with_no_input)
    means = standardisation.to_standard_scale(layer, mean_offsets)
    return layer.mean(layer.inputs_for(means, _MIN_MEAN))
