"""The array types, and the conversion of what users pass: lists, frames and sparse matrices."""

import dataclasses
import math
import sys
from typing import Any, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.runtime import labels, xp
from jrbm.runtime.machine import check_memory

# Concrete values stay in NumPy, where work on them compiles nothing.
Array: TypeAlias = jax.Array | np.ndarray
# One number, of the kind that a sum over an array gives.
Scalar: TypeAlias = jax.Array | np.ndarray | np.generic
# Anything that NumPy reads as numbers: arrays, nested lists, data frames, sparse matrices.
ArrayLike: TypeAlias = Any
# One of SciPy's, which are recognised by their methods since SciPy is slow to import.
SparseMatrix: TypeAlias = Any

Tree = TypeVar("Tree")


def as_array(values: ArrayLike, name: str) -> Array:
    """Returns `values` as an array of real numbers, in its own dtype.

    Missing entries become NaN. An error calls the argument `name`.
    """
    array = values if isinstance(values, jax.Array) else _convert(values, name)
    kinds = (jnp.bool_, jnp.integer, jnp.floating)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        raise ValueError(
            f"{name} has dtype {array.dtype}, but must hold real numbers or booleans. "
            "Convert it, for example with astype(float)."
        )
    return array


def _convert(values: ArrayLike, name: str) -> Array:
    """Converts anything but a JAX array. A list that holds tracers becomes a JAX array."""
    is_list_of_series = isinstance(values, list | tuple) and values and hasattr(values[0], "axes")
    if is_list_of_series:
        for row in values[1:]:
            labels.check_columns(**{f"{name}[0]": values[0], "row": row})
    values = _densify_and_unmask(values)
    try:
        # A bare buffer is copied, since `public_function` guards only arrays against later changes.
        array = np.asarray(values) if hasattr(values, "__array__") else np.array(values)
        if array.dtype == object:
            pandas = sys.modules.get("pandas")
            if pandas is not None:
                array = np.where(pandas.isna(array), np.nan, array)
            array = array.astype(float)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not an array of numbers ({error}). "
            "Pass rows of equal length that hold numbers alone."
        ) from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _densify_and_unmask(values: ArrayLike) -> ArrayLike:
    """Makes sparse and masked arrays plain, in nested lists too. NumPy itself would drop a mask."""
    if hasattr(values, "toarray"):
        num_bytes = math.prod(values.shape) * values.dtype.itemsize
        check_memory(num_bytes, f"A dense array of shape {values.shape}", "Pass fewer rows.")
        return values.toarray()
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    if not isinstance(values, list | tuple):
        return values
    if all(issubclass(kind, int | float | np.generic) for kind in set(map(type, values))):
        return values
    return [_densify_and_unmask(value) for value in values]


def is_key(array: object) -> bool:
    """Whether `array` is a typed random key, or an array of them."""
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def key_words(array: Array) -> Array:
    """Returns the integers inside a typed key, and any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def concrete(array: Any) -> np.ndarray | None:
    """Returns the values of `array` in NumPy, or None if they cannot be read.

    They cannot if the array is traced, lies partly on other hosts, or is a typed key.
    """
    if isinstance(array, jax.core.Tracer) or is_key(array):
        return None
    if isinstance(array, jax.Array):
        is_readable = array.is_fully_addressable or array.is_fully_replicated
        return np.asarray(array) if is_readable else None
    # While it traces, JAX wraps constants in NumPy-like types of its own.
    return np.asarray(array) if hasattr(array, "aval") else array


def is_spread(array: object) -> bool:
    """Whether `array` is concrete, and split among several devices."""
    if not isinstance(array, jax.Array) or xp.has_tracers(array):
        return False
    return not array.sharding.is_fully_replicated


def stays_on_device(rows: object) -> bool:
    """Whether a concrete batch is split among devices or on an accelerator, and so stays there."""
    if not isinstance(rows, jax.Array) or xp.has_tracers(rows):
        return False
    return is_spread(rows) or any(device.platform != "cpu" for device in rows.devices())


def has_jax_values(tree: object) -> bool:
    """Whether any leaf is one of JAX's arrays, or a constant that it has wrapped while tracing."""
    return any(hasattr(leaf, "aval") for leaf in jax.tree.leaves(tree))


def to_host(tree: Tree) -> Tree:
    """Returns `tree` with each array in NumPy, unless it is traced or split among devices."""
    if not has_jax_values(tree):
        return tree

    def fetch(leaf: Any) -> Any:
        if not hasattr(leaf, "aval") or is_spread(leaf):
            return leaf
        values = concrete(leaf)
        return leaf if values is None else values

    return jax.tree.map(fetch, tree)


def select(mask: Array, chosen: Array, otherwise: Array | float) -> Array:
    """`where`, for arguments of any ranks and dtypes. Concrete ones stay so, even inside `jit`."""
    if xp.is_host(mask, chosen, otherwise):
        return np.where(mask, chosen, otherwise)
    rank = max(np.ndim(mask), np.ndim(chosen), np.ndim(otherwise))

    def with_full_rank(values: Array | float) -> jax.Array:
        return jax.lax.broadcast_to_rank(jnp.asarray(values), rank)

    with jax.ensure_compile_time_eval(), jax.numpy_dtype_promotion("standard"):
        return jnp.where(with_full_rank(mask), with_full_rank(chosen), with_full_rank(otherwise))


def is_sparse(values: Any) -> bool:
    """Whether `values` is a SciPy sparse matrix."""
    return hasattr(values, "tocsr") and values.ndim == 2


def as_table(values: ArrayLike, name: str) -> Array | SparseMatrix:
    """As `as_array`, but a sparse matrix stays sparse: CSR, with at most one entry for a cell."""
    if not is_sparse(values):
        return as_array(values, name)
    table = values.tocsr()
    as_array(table.data, name)
    if not table.has_canonical_format:
        table = table.copy()
        table.sum_duplicates()
    return table


def dense(table: Array | SparseMatrix) -> Array:
    """Returns a sparse matrix as an array, and anything else as it is."""
    return as_array(table, "A sparse table") if is_sparse(table) else table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseRows:
    """A CSR matrix as a pytree. Indexing it with a vector of row numbers gives dense rows.

    Attributes:
        starts: Where each row's entries begin, followed by where the last row's end.
        columns: The column of each entry.
        values: The value of each entry.
        shape: The shape of the dense matrix.
        longest: The most entries that any row has.
    """

    starts: Array
    columns: Array
    values: Array
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    longest: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, table: SparseMatrix) -> Self:
        """Wraps a SciPy matrix in CSR form."""
        # One spare entry, since nothing can be gathered from an empty array.
        columns = np.pad(table.indices, (0, 1))
        values = np.pad(table.data, (0, 1))
        longest = int(np.diff(table.indptr).max())
        return cls(table.indptr, columns, values, table.shape, longest)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Array) -> Array:
        num_columns = self.shape[1]
        offsets = np.arange(self.longest, dtype=self.starts.dtype)
        entries = self.starts[index][:, None] + offsets[None]
        is_in_row = entries < self.starts[index + 1][:, None]
        # Entries past the end of a row go to a spare column, which is then cut off.
        columns = xp.where(is_in_row, xp.rows_at(self.columns, entries), num_columns)
        rows = xp.zeros_like(self.values, shape=(len(index), num_columns + 1))
        cells = (np.arange(len(index))[:, None], columns)
        return xp.put(rows, cells, xp.rows_at(self.values, entries))[:, :-1]
