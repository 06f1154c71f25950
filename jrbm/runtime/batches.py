"""Work on any number of rows, in bounded memory and with few compiled programs.

Outside `jit`, each new shape would compile again. So a table is cut into pieces of a few sizes.
Cutting, padding and joining are done on the host, where they compile nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.runtime import xp
from jrbm.runtime.arrays import dense, is_sparse, is_spread
from jrbm.runtime.compiling import for_many_calls, is_traced, jit, suits_host
from jrbm.runtime.loops import Progress
from jrbm.runtime.machine import check_memory

_NUMBERS_AT_ONCE = 2**22
_MOST_ROWS_AT_ONCE = 4096
# What one more piece costs, in rows: for a short call, and for each step of a long loop.
_ROWS_PER_CALL, _ROWS_PER_STEP = 128, 16
_MOST_STEPS_IN_A_SHORT_CALL = 100
# Padding may waste as many terms as take about the time of one more compilation.
_MOST_WASTE = 2**29

compiled, compiled_heavy = (
    jit(lambda function, *args: function(*args), is_heavy=is_heavy) for is_heavy in (False, True)
)


@dataclasses.dataclass(frozen=True)
class Piece:
    """Where some rows stand in their table. Any rows past `count` repeat the last, as padding."""

    first: int
    count: int
    shape: tuple[int, ...]
    bar: Progress  # counts rows
    on_host: bool  # whether the whole table is too little work to compile

    @property
    def numbers(self) -> np.ndarray:
        """Each row's own, on a last axis of length 1."""
        offsets = np.arange(math.prod(self.shape), dtype=np.uint32).reshape(*self.shape, 1)
        return offsets + np.uint32(self.first)

    def call(self, function: Partial, *args: Any) -> Any:
        """For a function that is written with `xp`."""
        return function(*args) if self.on_host else compiled(function, *args)


def padded_count(count: int, least: int) -> int:
    """One of a few sizes that hold `count`: powers of 2, and finer steps among large ones."""
    if count <= 8 * least:
        return max(least, 1 << (count - 1).bit_length())
    unit = 1 << count.bit_length() - 3
    return -(-count // unit) * unit


def _flat(table: Any, batch: tuple[int, ...]) -> Any:
    if is_sparse(table) and table.shape[:-1] == batch:
        return table
    table = np.asarray(dense(table))
    if table.ndim == 1:
        return table
    return np.broadcast_to(table, (*batch, table.shape[-1])).reshape(math.prod(batch), -1)


def _piece_size(count: int, most: int, terms: float, steps: int) -> int:
    is_short = steps <= _MOST_STEPS_IN_A_SHORT_CALL
    sizes = [2**bits for bits in range(0, most.bit_length(), 1 + is_short)]
    overhead = _ROWS_PER_CALL if is_short else _ROWS_PER_STEP
    size = min(
        (size for size in sizes if size <= 2 * count),
        key=lambda size: math.ceil(count / size) * (size + overhead),
    )
    is_wasteful = not is_short and -count % size * terms * steps > _MOST_WASTE
    return math.ceil(count / math.ceil(count / most)) if is_wasteful else size


def map_rows(
    function: Callable[..., Any],
    context: Any,
    *tables: Any,
    width: int,
    terms: float | None,
    steps: int = 1,
    is_whole: bool = False,
    progress: bool | None = False,
) -> Any:
    """`function(piece, context, *tables)`, for a function that treats each row alone.

    Args:
        function: It gives arrays that have the tables' leading axes.
        context: The other arrays that it needs. If any is traced, it gets whole tables.
        tables: Their leading axes broadcast. A vector is shared by all rows.
        width: About how many numbers it holds for a row.
        terms: Its work for a row in each step, as `suits_host` counts. With None it arranges its
            own programs, and gets no padding.
        steps: The length of its loop.
        is_whole: Whether it must get whole tables anyway.
        progress: Whether a bar may show.
    """
    batch = np.broadcast_shapes(*(table.shape[:-1] for table in tables))
    count, is_local = math.prod(batch), not any(map(is_spread, tables))
    on_host = terms is not None and suits_host(count * terms, max(steps, 1))
    on_host = on_host and xp.is_host(context, tables)
    with Progress("Rows", count, progress) as bar:
        is_whole = is_whole or on_host or not batch or not count or not is_local
        if is_whole or is_traced(context, tables):
            return function(Piece(0, count, batch, bar, on_host), context, *map(dense, tables))
        flat, joined = [_flat(table, batch) for table in tables], None
        size = max(1, min(_NUMBERS_AT_ONCE // width, _MOST_ROWS_AT_ONCE))
        if terms is not None:
            size, context = _piece_size(count, size, terms, steps), for_many_calls(context)
        for first in range(0, count, size):
            own = min(size, count - first)
            length = own if terms is None else size
            index = np.minimum(np.arange(first, first + length), count - 1)
            part = slice(first, first + own) if own == length else index
            rows = (table if table.ndim == 1 else dense(table[part]) for table in flat)
            found = function(Piece(first, own, (length,), bar, False), context, *rows)
            bar.reach(first + own)
            if batch == (length,):
                return found
            parts, structure = jax.tree.flatten(jax.tree.map(np.asarray, found))
            if joined is None:
                needed = 2 * count * sum(part[0].nbytes for part in parts)
                check_memory(needed, f"The result for {count} rows", "Pass fewer rows at a time.")
                joined = [np.empty((count, *part.shape[1:]), part.dtype) for part in parts]
            for whole, part in zip(joined, parts, strict=True):
                whole[first : first + own] = part[:own]
    return jax.tree.unflatten(
        structure, [whole.reshape(batch + whole.shape[1:]) for whole in joined or ()]
    )
