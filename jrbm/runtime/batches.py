"""Work on any number of rows, in bounded memory and with few compiled programs.

Outside `jit`, each new number of rows would compile again. So rows go through a function in batches
of a few sizes. `run_jobs` is the one loop that does so, and `map_rows` is its usual form, in which
all rows go through the same function.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, SparseMatrix, SparseRows, dense, is_sparse, stays_on_device
from jrbm.runtime.checks import check_broadcast
from jrbm.runtime.compiling import call_compiled, for_many_calls, is_traced, suits_host
from jrbm.runtime.loops import Progress
from jrbm.runtime.machine import check_memory
from jrbm.runtime.meshes import RowSplit, run_split_loop, split_rows

Result = TypeVar("Result")

# These bound the memory of a batch.
_NUMBERS_AT_ONCE = 2**22
_MOST_ROWS_AT_ONCE = 4096
_ROWS_REDUCED_AT_ONCE = 1024
# What one more batch costs, in rows: for a short call, and for each step of a long loop.
_ROWS_PER_CALL = 128
_ROWS_PER_STEP = 16
_MOST_STEPS_IN_A_SHORT_CALL = 100
# Padding may waste as many terms as take about the time of one more compilation.
_MOST_WASTE = 2**29


class Job(NamedTuple):
    """Some rows of a table, which go through one function in batches of one size.

    Attributes:
        function: It takes a batch of the table, and returns a pytree with the same leading axis.
        rows: The numbers of the rows, in the order in which they are to run.
        batch_size: The rows in a batch. The last batch is padded by repeating a row.
        work: The cost of one row, relative to the rows of other jobs.
    """

    function: Callable[[Any], Any]
    rows: np.ndarray
    batch_size: int
    work: float = 1.0


def run_jobs(jobs: list[Job], table: Any, bar: Progress, split: RowSplit | None = None) -> Any:
    """Runs every row of `table` through its job, and returns the results in the table's order.

    Args:
        jobs: Between them they name each row once. Their results have one structure.
        table: A pytree whose leaves have a leading axis for the rows.
        bar: It counts rows.
        split: With None, the host cuts the batches and joins the results, which compiles nothing.
            Otherwise the rows may be traced, and a compiled loop does so on each of the split's
            devices. Each job's function must then be a `Partial` that can be traced.
    """
    if split is None:
        return _run_from_host(jobs, table, bar)
    first = jobs[0]
    is_one_batch = len(jobs) == 1 and len(first.rows) <= first.batch_size
    if is_one_batch and split.mesh is None:
        return call_compiled(first.function, table)
    return _run_on_devices(jobs, table, bar, split)


def _run_from_host(jobs: list[Job], table: Any, bar: Progress) -> Any:
    num_rows = sum(len(job.rows) for job in jobs)
    total_work = sum(job.work * len(job.rows) for job in jobs)
    work_done = 0.0
    results = None
    for job in jobs:
        for first in range(0, len(job.rows), job.batch_size):
            rows = job.rows[first : first + job.batch_size]
            padded = np.pad(rows, (0, job.batch_size - len(rows)), mode="edge")
            answers = job.function(_take_rows(table, padded))
            work_done += job.work * len(rows)
            bar.reach(num_rows * work_done / total_work)
            if job.batch_size == len(rows) == num_rows and _are_consecutive(rows):
                return answers
            answers = jax.tree.map(np.asarray, answers)
            if results is None:
                results = _allocate(answers, num_rows)
            for result, answer in zip(*map(jax.tree.leaves, (results, answers)), strict=True):
                result[rows] = answer[: len(rows)]
    return results


def _are_consecutive(rows: np.ndarray) -> bool:
    return bool((np.diff(rows) == 1).all())


def _take_rows(table: Any, rows: np.ndarray) -> Any:
    # A slice copies nothing.
    index = slice(rows[0], rows[-1] + 1) if _are_consecutive(rows) else rows
    return jax.tree.map(lambda leaf: dense(leaf[index]), table)


def _allocate(batch: Any, num_rows: int) -> Any:
    """Returns empty arrays like those of `batch`, with room for so many rows."""
    bytes_per_row = sum(leaf[0].nbytes for leaf in jax.tree.leaves(batch))
    subject = f"The result for {num_rows} rows"
    # It is copied once more on its way to the device.
    check_memory(2 * num_rows * bytes_per_row, subject, "Pass fewer rows at a time.")
    return jax.tree.map(lambda leaf: np.empty((num_rows, *leaf.shape[1:]), leaf.dtype), batch)


def _run_on_devices(jobs: list[Job], table: Any, bar: Progress, split: RowSplit) -> Any:
    first_leaf = jax.tree.leaves(table)[0]
    num_rows = len(first_leaf)
    blank = jnp.zeros_like(first_leaf[:, 0], bool)

    def like_rows(array: Array) -> jax.Array:
        """Broadcasts to all rows. Going through the table gives the result its sharding."""
        never = blank.reshape(-1, *[1] * (array.ndim - 1))
        return jnp.where(never, jnp.zeros((), array.dtype), array)

    table = jax.tree.map(like_rows, table)
    schedules = [_schedule(job, num_rows, split.num_shares) for job in jobs]
    first_batch = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((schedules[0].shape[2], *leaf.shape[1:]), leaf.dtype),
        table,
    )
    shapes = jax.eval_shape(call_compiled, jobs[0].function, first_batch)
    results = jax.tree.map(lambda x: like_rows(jnp.zeros((1, *x.shape[1:]), x.dtype)), shapes)

    total_work = sum(job.work * schedule[0].size for job, schedule in zip(jobs, schedules))  # noqa: B905
    for job, schedule in zip(jobs, schedules, strict=True):
        _, num_batches, batch_size = schedule.shape
        bar.weight = num_rows * job.work * batch_size / total_work
        step = Partial(_run_batch, job.function, schedule)
        table, results = run_split_loop(step, (table, results), num_batches, split, bar)
    return results


def _schedule(job: Job, num_rows: int, num_shares: int) -> np.ndarray:
    """Returns the rows of each device's batches, shaped `(devices, batches, batch size)`.

    They are numbered within the device's share. Padding is one past its end.
    """
    share_size = math.ceil(num_rows / num_shares)
    owners, places = np.divmod(job.rows, share_size)
    batch_size = min(job.batch_size, share_size)
    num_batches = math.ceil(np.bincount(owners).max() / batch_size)
    schedule = np.full((num_shares, num_batches * batch_size), share_size, np.int32)
    for share in range(num_shares):
        own_places = places[owners == share]
        schedule[share, : len(own_places)] = own_places
    return schedule.reshape(num_shares, num_batches, batch_size)


def _answer_rows_at(function: Partial, table: Any, rows: Array) -> Any:
    return call_compiled(function, jax.tree.map(lambda leaf: xp.rows_at(leaf, rows), table))


def _run_batch(
    function: Partial, schedule: Array, share: Array, index: Array, carry: tuple[Any, Any]
) -> tuple[Any, Any]:
    table, results = carry
    rows = schedule[share, index]
    # Without a checkpoint, a gradient would keep the intermediate values of every batch.
    answer = jax.checkpoint(_answer_rows_at) if schedule.shape[1] > 1 else _answer_rows_at
    answers = answer(function, table, rows)
    return table, jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop"), results, answers)


class RowCost(NamedTuple):
    """What a function costs for one row, from which `map_rows` sizes its batches.

    Attributes:
        numbers: About how many numbers it holds in memory.
        terms: Its work in one step, as `suits_host` counts. With None, the function arranges its
            own programs, and so gets no padding.
        steps: The length of its loop, if it has one.
    """

    numbers: int
    terms: float | None
    steps: int = 1


@dataclasses.dataclass(frozen=True)
class Batch:
    """What a function of some rows is told about them.

    Attributes:
        shape: Their leading axes.
        bar: The bar of the whole table, which counts rows.
        on_host: Whether the whole table is too little work to compile.
        rows: The number of each in the table, or None if they are the whole table.
    """

    shape: tuple[int, ...]
    bar: Progress
    on_host: bool = False
    rows: Array | None = None

    @property
    def count(self) -> int:
        """The number of rows that are not padding."""
        if isinstance(self.rows, np.ndarray):
            return int(self.rows[-1] - self.rows[0]) + 1
        return math.prod(self.shape)

    @property
    def numbers(self) -> Array:
        """The number of each row in the table, in uint32 and shaped `(*shape, 1)`."""
        if self.rows is not None:
            return self.rows.reshape(*self.shape, 1)
        is_symbolic = any(map(jax.export.is_symbolic_dim, self.shape))
        arange = jnp.arange if is_symbolic else np.arange
        return arange(math.prod(self.shape), dtype=np.uint32).reshape(*self.shape, 1)

    def call(self, function: Partial, *args: Any) -> Any:
        """Calls a function that is written with `xp`: in NumPy if `on_host`, or else compiled."""
        return function(*args) if self.on_host else call_compiled(function, *args)


def map_rows(
    function: Callable[..., Result],
    context: Any,
    *tables: Array | SparseMatrix,
    cost: RowCost,
    progress: bool | None = False,
) -> Result:
    """Calls `function(batch, context, *rows)` on batches of rows, and joins the results.

    Tables that are small, traced, or to stay on their devices are passed whole, as one batch.

    Args:
        function: It treats each row alone, and returns arrays with the leading axes of its rows.
        context: A pytree of the other arrays that it needs.
        tables: Arrays whose leading axes broadcast. A vector is shared by all rows.
        cost: What the function costs for one row.
        progress: Whether a bar may show.
    """
    shape = check_broadcast(**{str(i): table.shape[:-1] for i, table in enumerate(tables)})
    num_rows = math.prod(shape)
    if is_traced(context, tables) and jax.export.is_symbolic_dim(num_rows):
        return function(Batch(shape, Progress("Rows", 0, False)), context, *tables)

    is_little_work = cost.terms is not None and suits_host(
        num_rows * cost.terms, max(cost.steps, 1)
    )
    on_host = is_little_work and xp.is_host(context, tables)
    is_whole = on_host or not shape or not num_rows or any(map(stays_on_device, tables))
    with Progress("Rows", num_rows, progress) as bar:
        if is_whole or is_traced(context, tables):
            return function(Batch(shape, bar, on_host), context, *map(dense, tables))

        if cost.terms is not None:
            context = for_many_calls(context)

        def run_batch(cut: tuple[np.ndarray, list[np.ndarray | None]]) -> Result:
            numbers, parts = cut
            rows = [x if part is None else part for x, part in zip(vectors, parts, strict=True)]
            return function(Batch(numbers.shape, bar, rows=numbers), context, *rows)

        vectors = [np.asarray(table) if table.ndim == 1 else None for table in tables]
        matrices = [None if table.ndim == 1 else _as_matrix(table, shape) for table in tables]
        numbers = np.arange(num_rows, dtype=np.uint32)
        jobs = _consecutive_jobs(run_batch, num_rows, cost)
        results = run_jobs(jobs, (numbers, matrices), bar)
    if len(shape) == 1:
        return results
    return jax.tree.map(lambda result: result.reshape(shape + result.shape[1:]), results)


def map_traced_rows(function: Partial, rows: Array, cost: RowCost) -> Any:
    """Returns `function(rows)` for a matrix of rows, in bounded memory even if they are traced.

    It is for a function that holds far more numbers for each row than the row has.
    """
    batch_size = max(1, _NUMBERS_AT_ONCE // cost.numbers)
    num_rows = rows.shape[0]
    if jax.export.is_symbolic_dim(num_rows) or num_rows <= batch_size:
        return function(rows)
    # Two batches are the most that are held at once, in a gradient.
    job = Job(function, np.arange(num_rows), max(1, batch_size // 2))
    return run_jobs([job], rows, Progress("Rows", num_rows, False), split_rows(rows, None))


def reduce_rows(
    measure: Callable[[Array], Result], num_rows: int, join: Callable[[Any, Any], Any]
) -> Result:
    """Joins `measure(row numbers)` over batches of a table's rows, leaf by leaf.

    The last batch runs on past the end, and `measure` must make those numbers count for nothing.
    The loop is compiled if what `measure` returns is traced, and otherwise runs in NumPy.
    """
    if jax.export.is_symbolic_dim(num_rows):
        return measure(jnp.arange(num_rows, dtype=np.int32))
    batch_size = min(num_rows, _ROWS_REDUCED_AT_ONCE)
    first_rows = np.arange(batch_size, dtype=np.int32)

    def add_batch(index: Array, total: Result) -> Result:
        return jax.tree.map(join, total, measure(index * batch_size + first_rows))

    total = measure(first_rows)
    if num_rows == batch_size:
        return total
    return xp.loop(1, math.ceil(num_rows / batch_size), add_batch, total)


def gather_rows(table: Array | SparseRows, rows: Array) -> Array:
    """Returns `table[rows]`, split as `rows` is, even if either is split over Explicit axes."""
    if isinstance(table, SparseRows) or xp.is_host(table, rows):
        return table[rows]
    table = jnp.asarray(table)
    split: list[Any] = [array for array in (rows, table) if any(jax.typeof(array).sharding.spec)]
    if not split:
        return table[rows]
    # JAX does not infer how such a result lies. Outside a trace it needs the devices too.
    sharding = jax.typeof(split[0]).sharding if is_traced(split) else split[0].sharding
    return table.at[rows].get(out_sharding=sharding.update(spec=jax.typeof(rows).sharding.spec))


def _as_matrix(table: Array | SparseMatrix, shape: tuple[int, ...]) -> np.ndarray | SparseMatrix:
    """Broadcasts a table to the leading axes `shape`, and flattens those."""
    if is_sparse(table) and table.shape[:-1] == shape:
        return table
    values = np.asarray(dense(table))
    return np.broadcast_to(values, (*shape, values.shape[-1])).reshape(math.prod(shape), -1)


def _consecutive_jobs(function: Callable[[Any], Any], num_rows: int, cost: RowCost) -> list[Job]:
    """Returns the jobs that take all rows through `function` in order."""
    rows = np.arange(num_rows)
    most = max(1, min(_NUMBERS_AT_ONCE // cost.numbers, _MOST_ROWS_AT_ONCE))
    if cost.terms is not None:
        return [Job(function, rows, _batch_size(num_rows, most, cost.terms, cost.steps))]
    # With no padding, the rows that are left over make a smaller batch.
    end = num_rows - num_rows % most
    jobs = [Job(function, rows[:end], most), Job(function, rows[end:], num_rows - end)]
    return [job for job in jobs if len(job.rows)]


def _batch_size(num_rows: int, most: int, terms: float, steps: int) -> int:
    """Returns the cheapest of a few sizes of batch, so that a new count of rows seldom compiles."""
    if steps <= _MOST_STEPS_IN_A_SHORT_CALL:
        sizes = [2**bits for bits in range(0, most.bit_length(), 2)]
        overhead = _ROWS_PER_CALL
    else:
        sizes = [2**bits for bits in range(most.bit_length())]
        overhead = _ROWS_PER_STEP
    sizes = [size for size in sizes if size <= 2 * num_rows]
    size = min(sizes, key=lambda size: math.ceil(num_rows / size) * (size + overhead))

    padding = -num_rows % size
    if steps > _MOST_STEPS_IN_A_SHORT_CALL and padding * terms * steps > _MOST_WASTE:
        return math.ceil(num_rows / math.ceil(num_rows / most))
    return size


def padded_count(count: int, least: int) -> int:
    """Returns one of a few sizes that hold `count`: powers of 2, or finer steps if it is large."""
    if count <= 8 * least:
        return max(least, 1 << (count - 1).bit_length())
    step = 1 << (count.bit_length() - 3)
    return math.ceil(count / step) * step
