"""Work on any number of rows, in bounded memory and with few compiled programs.

Outside `jit`, each new shape would compile again. So a table is cut into pieces of a few sizes.
Cutting, padding and joining are done on the host, where they compile nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base.blocks import Progress, is_traced
from jrbm._base.checks import check_memory
from jrbm._base.sparse import dense, is_sparse

_NUMBERS_AT_ONCE = 2**22
_SIZES = (1, 4, 16, 64, 256, 1024, 4096)
# About what the dispatch of one more piece costs.
_ROWS_PER_CALL = 128


@dataclasses.dataclass(frozen=True)
class Piece:
    """Where some rows stand in their table. Any rows past `count` repeat the last, as padding."""

    first: int
    count: int
    shape: tuple[int, ...]
    bar: Progress  # counts rows

    @property
    def numbers(self) -> jax.Array:
        """Each row's own, on a last axis of length 1."""
        offsets = jnp.arange(math.prod(self.shape), dtype=np.uint32).reshape(*self.shape, 1)
        return offsets + np.uint32(self.first)


def _is_spread(array: Any) -> bool:
    return isinstance(array, jax.Array) and len(array.sharding.device_set) > 1


def _flat(table: Any, batch: tuple[int, ...]) -> Any:
    if is_sparse(table) and table.shape[:-1] == batch:
        return table
    table = np.asarray(dense(table))
    if table.ndim == 1:
        return table
    return np.broadcast_to(table, (*batch, table.shape[-1])).reshape(math.prod(batch), -1)


def _piece_size(count: int, width: int, padding: str) -> int:
    sizes = [size for size in _SIZES if size == 1 or size * width <= _NUMBERS_AT_ONCE]
    if padding == "paid":
        fitting = (size for size in sizes if size <= 2 * count)
        return min(fitting, key=lambda size: math.ceil(count / size) * (size + _ROWS_PER_CALL))
    if padding == "skipped":
        return min((size for size in sizes[2:] if size >= count), default=sizes[-1])
    return min(count, sizes[-1])


def map_rows(
    function: Callable[..., Any],
    context: Any,
    *tables: Any,
    width: int,
    padding: Literal["paid", "skipped", "none"] = "paid",
    row_axis: int = 0,
    progress: bool | None = False,
) -> Any:
    """`function(piece, *tables)`, for a function that treats each row alone.

    Args:
        function: It gives arrays that have the tables' leading axes, from `row_axis` on.
        context: The arrays that it closes over. If any is traced or sharded, it gets whole tables.
        tables: Their leading axes broadcast. A vector is shared by all rows.
        width: About how many numbers it holds for a row.
        padding: Whether it pays for padding, skips it, or must get none.
        row_axis: See `function`.
        progress: Whether a bar may show.
    """
    batch = np.broadcast_shapes(*(table.shape[:-1] for table in tables))
    count = math.prod(batch)
    with Progress("Rows", count, progress) as bar:
        arrays = jax.tree.leaves((context, tables))
        if not batch or not count or is_traced(arrays) or any(map(_is_spread, arrays)):
            return function(Piece(0, count, batch, bar), *map(dense, tables))
        flat = [_flat(table, batch) for table in tables]
        size, joined = _piece_size(count, width, padding), None
        for first in range(0, count, size):
            own = min(size, count - first)
            length = own if padding == "none" else size
            index = np.minimum(np.arange(first, first + length), count - 1)
            rows = [table if table.ndim == 1 else dense(table[index]) for table in flat]
            found = function(Piece(first, own, (length,), bar), *rows)
            if batch == (length,):
                return found
            parts = [np.moveaxis(np.asarray(x), row_axis, 0) for x in jax.tree.leaves(found)]
            if joined is None:
                needed = 2 * count * sum(part[0].nbytes for part in parts)
                check_memory(needed, f"The result for {count} rows", "Pass fewer rows at a time.")
                joined = [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
            for whole, part in zip(joined, parts, strict=True):
                whole[first : first + own] = part[:own]

    def place(whole: np.ndarray, like: jax.Array) -> jax.Array:
        shape = (*like.shape[:row_axis], *batch, *like.shape[row_axis + 1 :])
        owners = [x.sharding for x in arrays if getattr(x, "committed", False)]
        return jax.device_put(np.moveaxis(whole, 0, row_axis).reshape(shape), *owners[:1])

    return jax.tree.map(place, jax.tree.unflatten(jax.tree.structure(found), joined or []), found)
