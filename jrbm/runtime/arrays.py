"""Users' values as arrays: lists, frames, and SciPy's sparse tables, which stay sparse."""

import dataclasses
import math
import sys
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.runtime import labels, xp
from jrbm.runtime.machine import check_memory

# Anything that NumPy reads as numbers: arrays, nested lists, data frames.
ArrayLike = Any
# Concrete values stay in NumPy, where work on them compiles nothing.
Array: TypeAlias = jax.Array | np.ndarray
# One number, of the kind that a sum over an array gives.
Scalar: TypeAlias = jax.Array | np.ndarray | np.generic


def as_array(values: ArrayLike, name: str) -> Array:
    """`values` as an array of real numbers in its own dtype, with missing entries as NaN."""
    array = values if isinstance(values, jax.Array) else _from_host(values, name)
    if not any(jnp.issubdtype(array.dtype, k) for k in (jnp.bool_, jnp.integer, jnp.floating)):
        raise ValueError(
            f"{name} has dtype {array.dtype}, but must hold real numbers or booleans. "
            "Convert it, for example with astype(float)."
        )
    return array


def _unwrapped(values: Any) -> Any:
    """A sparse or masked array as a plain one. NumPy itself would drop the mask."""
    if hasattr(values, "toarray"):
        size = math.prod(values.shape) * values.dtype.itemsize
        check_memory(size, f"A dense array of shape {values.shape}", "Pass fewer rows.")
        return values.toarray()
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    if not isinstance(values, list | tuple):
        return values
    if all(issubclass(kind, int | float | np.generic) for kind in set(map(type, values))):
        return values
    return list(map(_unwrapped, values))


def _from_host(values: ArrayLike, name: str) -> Array:
    if isinstance(values, list | tuple) and values and hasattr(values[0], "axes"):
        for row in values[1:]:
            labels.check_columns(**{f"{name}[0]": values[0], "row": row})
    values = _unwrapped(values)
    try:
        array = np.asarray(values)
        if array.dtype == object:
            if pandas := sys.modules.get("pandas"):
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


def is_key(array: Array) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def key_words(array: Array) -> Array:
    """A typed key as plain numbers, and any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def concrete(array: Array) -> np.ndarray | None:
    """The values of `array`, or None where they are traced, lie on other hosts, or are keys."""
    if isinstance(array, jax.core.Tracer) or is_key(array):
        return None
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return None
    return np.asarray(array) if hasattr(array, "aval") else array


def is_spread(array: Array) -> bool:
    """Whether a concrete array is split among devices."""
    is_placed = isinstance(array, jax.Array) and not xp.has_tracers(array)
    return is_placed and not array.sharding.is_fully_replicated


def to_host(tree: Any) -> Any:
    """`tree`, with each array in NumPy unless it is traced or split among devices."""

    def fetch(leaf: Any) -> Any:
        values = concrete(leaf) if hasattr(leaf, "aval") and not is_spread(leaf) else None
        return leaf if values is None else values

    return jax.tree.map(fetch, tree)


def select(mask: Array, chosen: Array, otherwise: Any) -> Array:
    """`where`, for any ranks and dtypes. Concrete values stay concrete, even inside `jit`."""
    arrays = mask, chosen, otherwise
    if xp.is_host(arrays):
        return np.where(*arrays)
    rank = max(map(np.ndim, arrays))
    with jax.ensure_compile_time_eval(), jax.numpy_dtype_promotion("standard"):
        return jnp.where(*(jax.lax.broadcast_to_rank(jnp.asarray(x), rank) for x in arrays))


def is_sparse(values: Any) -> bool:
    return hasattr(values, "tocsr") and values.ndim == 2


def as_table(values: ArrayLike, name: str) -> Any:
    """As `as_array`, but a sparse table gives CSR with one entry at most for each cell."""
    if not is_sparse(values):
        return as_array(values, name)
    table = values.tocsr()
    as_array(table.data, name)
    if not table.has_canonical_format:
        table = table.copy()
        table.sum_duplicates()
    return table


def dense(table: Any) -> Any:
    return as_array(table, "A sparse table") if is_sparse(table) else table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseRows:
    """CSR as a pytree. Indexing it with row numbers gives dense rows."""

    starts: Array
    columns: Array
    values: Array
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    longest: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, table: Any) -> Self:
        # One spare entry, as nothing can be gathered from an empty array.
        parts = table.indptr, np.pad(table.indices, (0, 1)), np.pad(table.data, (0, 1))
        return cls(*parts, table.shape, int(np.diff(table.indptr).max()))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Array) -> Array:
        places = (
            self.starts[index][:, None] + np.arange(self.longest, dtype=self.starts.dtype)[None]
        )
        is_own = places < self.starts[index + 1][:, None]
        # Spare places go to a spare column.
        columns = xp.where(is_own, xp.rows_at(self.columns, places), self.shape[1])
        rows = xp.zeros_like(self.values, shape=(len(index), self.shape[1] + 1))
        cells = np.arange(len(index))[:, None], columns
        return xp.put(rows, cells, xp.rows_at(self.values, places))[:, :-1]
