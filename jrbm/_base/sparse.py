"""SciPy's sparse tables, which stay sparse until some rows are taken."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import checks


def is_sparse(values: Any) -> bool:
    return hasattr(values, "tocsr") and values.ndim == 2


def as_table(values: checks.ArrayLike, name: str) -> Any:
    """As `as_array`, but a sparse table gives CSR with one entry at most for each cell."""
    if not is_sparse(values):
        return checks.as_array(values, name)
    table = values.tocsr()
    checks.as_array(table.data, name)
    if not table.has_canonical_format:
        table = table.copy()
        table.sum_duplicates()
    return table


def dense(table: Any) -> Any:
    return checks.as_array(table, "A sparse table") if is_sparse(table) else table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseRows:
    """CSR on a device. Indexing it with row numbers gives dense rows."""

    starts: jax.Array
    columns: jax.Array
    values: jax.Array
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    longest: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, table: Any) -> Self:
        checks.check_count(table.nnz, "The number of stored entries", minimum=0)
        # One spare entry, as nothing can be gathered from an empty array.
        parts = table.indptr, np.pad(table.indices, (0, 1)), np.pad(table.data, (0, 1))
        starts, columns, values = map(jnp.asarray, parts)
        return cls(starts, columns, values, table.shape, int(np.diff(table.indptr).max()))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: jax.Array) -> jax.Array:
        steps = jnp.arange(self.longest, dtype=self.starts.dtype)[None]
        places = self.starts[index][:, None] + steps
        is_own = places < self.starts[index + 1][:, None]
        columns = jnp.where(is_own, self.columns[places], self.shape[1])
        rows = jnp.zeros((len(index), self.shape[1]), self.values.dtype)
        return rows.at[jnp.arange(len(index))[:, None], columns].set(
            self.values[places], mode="drop"
        )
