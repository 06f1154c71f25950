"""One question, asked of each row of a table with holes.

Rows with about as many holes share a program, and go through it in batches of a fixed size. A few
rows, or long ones, go one by one, and so are planned on the host.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm.exact.capacity import Capacity, capacities
from jrbm.exact.enumeration.sums import Options
from jrbm.exact.given import condition
from jrbm.model.centring import CentredModel
from jrbm.model.data import MaskedRows
from jrbm.model.rbm import is_heavy
from jrbm.runtime import meshes, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.batches import compiled, compiled_heavy
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import for_many_calls, is_traced
from jrbm.runtime.loops import Progress
from jrbm.runtime.maths import ROUNDING
from jrbm.runtime.trees import static_partial

# These bound the memory of a batch.
_TERMS_AT_ONCE, _MOST_ROWS_AT_ONCE = 2**22, 256
# Rows with one mask share their normalisers, but each has its own tile of weights in the cache.
_ROWS_THAT_SHARE = 8
# Planning a row on the host takes a few milliseconds, and compiling a batch about a second.
_MOST_ROWS_ONE_BY_ONE, _LEAST_TERMS_ONE_BY_ONE = 24, 2**25
# A row with more terms runs in blocks that Ctrl-C can stop, and shares its tiles among a mesh.
_MOST_TERMS_UNINTERRUPTED = 2**32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Question:
    """`answer(given)` gives a pytree of about `size` numbers."""

    answer: Partial
    size: int = dataclasses.field(default=1, metadata={"static": True})
    # A weight is -inf for impossible evidence, and is cheaper for rows that have one mask.
    is_weight: bool = dataclasses.field(default=False, metadata={"static": True})


class _Job(NamedTuple):
    """One compiled program."""

    capacity: Capacity
    shared: bool  # whether the rows of a batch have one mask
    size: int  # of a batch


def is_impossible(frame: CentredModel, rows: MaskedRows) -> Array:
    """Whether a known column holds a value whose bias is -inf."""
    on, never_on = rows.offsets(frame.params.layer) > ROUNDING, frame.params.visible_bias == -np.inf
    return (on & never_on[(None,) * (on.ndim - 1)]).any(-1)


def _answer(
    question: Question,
    frame: CentredModel,
    options: Options,
    capacity: Capacity,
    row: MaskedRows,
    seed: Any,
) -> Any:
    valid = ~xp.isnan(row.states.values).any() & ~xp.isnan(frame.params.hidden_bias).any()
    valid &= question.is_weight or ~is_impossible(frame, row)
    found = question.answer(condition(frame, options, capacity, row, seed))
    return jax.tree.map(partial(nan_unless, valid), found)


def _answer_batch(
    question: Question,
    frame: CentredModel,
    options: Options,
    rows: MaskedRows,
    seeds: Any,
    *,
    job: _Job,
) -> Any:
    answer = partial(_answer, question, frame, options, job.capacity)
    if job.size == 1:
        return jax.tree.map(lambda x: x[None], answer(*jax.tree.map(lambda x: x[0], (rows, seeds))))
    if job.shared:
        # Only the hidden bias is batched, so `vmap` computes the normalisers once.
        return jax.vmap(answer, (MaskedRows(0, None), 0))(
            rows._replace(observed=rows.observed[0]), seeds
        )  # type: ignore[arg-type]
    return jax.vmap(answer)(rows, seeds)


def _sort_rows(
    question: Question,
    frame: CentredModel,
    options: Options,
    observed: np.ndarray | int,
    count: int,
    is_one_mask: bool,
) -> Iterator[tuple[_Job, np.ndarray]]:
    """Each job, and its rows in running order."""
    layouts = frame.params.layer.layout, frame.params.hidden_layer.layout
    found, choices = capacities(*layouts, options, observed)
    for choice, capacity in enumerate(found):
        rows = np.flatnonzero(np.broadcast_to(choices, count) == choice)
        is_worth_it = _TERMS_AT_ONCE < capacity.terms <= _MOST_TERMS_UNINTERRUPTED
        if question.is_weight and is_worth_it and capacity.lists_hidden:
            kinds = rows * (not is_one_mask)
            if isinstance(observed, np.ndarray) and not is_one_mask:
                packed = np.packbits(observed[rows], axis=1)
                kinds = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_inverse=True)[1]
            rows, kinds = rows[np.argsort(kinds, stable=True)], np.sort(kinds)
            first, last = (np.searchsorted(kinds, kinds, side) for side in ("left", "right"))
            shared = (
                np.arange(len(rows)) - first < (last - first) // _ROWS_THAT_SHARE * _ROWS_THAT_SHARE
            )
            if shared.any():
                yield _Job(capacity, True, _ROWS_THAT_SHARE), rows[shared]
            rows = rows[~shared]
        size = int(_TERMS_AT_ONCE // max(capacity.terms, question.size))
        if len(rows):
            yield _Job(capacity, False, min(max(size, 1), _MOST_ROWS_AT_ONCE)), rows


def _on_host(
    question: Question,
    frame: CentredModel,
    options: Options,
    table: tuple[MaskedRows, Any],
    jobs: Any,
    bar: Progress,
) -> Any:
    """For concrete rows, which the host sorts and joins."""
    count, placed = len(table[0].observed), None
    answers: list[np.ndarray] = []
    call = compiled_heavy if is_heavy(frame.params) else compiled
    bar.weight = count / sum(job.capacity.terms * len(rows) for job, rows in jobs)
    for job, rows in jobs:
        terms = job.capacity.terms
        is_alone = len(rows) <= _MOST_ROWS_ONE_BY_ONE or terms >= _LEAST_TERMS_ONE_BY_ONE
        is_alone = (is_alone and not job.shared) or terms > _MOST_TERMS_UNINTERRUPTED
        for first in range(0, len(rows), 1 if is_alone else job.size):
            if is_alone:
                own = rows[first]
                row = jax.tree.map(operator.itemgetter(own), table)
                found = jax.tree.map(
                    np.asarray, _answer(question, frame, options, job.capacity, *row)
                )
            else:
                own, placed = (
                    rows[first : first + job.size],
                    placed or for_many_calls((question, frame)),
                )
                batch = jax.tree.map(operator.itemgetter(np.resize(own, job.size)), table)
                found = call(
                    static_partial(_answer_batch, job=job),
                    *placed,
                    options.replace(mesh=None),
                    *batch,
                )
                found = jax.tree.map(lambda x: np.asarray(x)[: len(own)], found)  # noqa: B023
            leaves, structure = jax.tree.flatten(found)
            answers = answers or [
                np.empty((count, *x.shape[np.ndim(own) :]), x.dtype) for x in leaves
            ]
            for whole, leaf in zip(answers, leaves, strict=True):
                whole[own] = leaf
            bar.advance(terms * np.size(own))
    return jax.tree.unflatten(structure, answers)


def _answer_some(answer: Partial, table: tuple[MaskedRows, Any], rows: Array) -> Any:
    return compiled(answer, *jax.tree.map(lambda x: xp.rows_at(x, rows), table))


def _like_batch(size: int, array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((size, *array.shape[1:]), array.dtype)


def _step(
    answer: Partial, batches: Array, share: Array, index: Array, carry: tuple[Any, Any]
) -> Any:
    (table, answers), rows = carry, batches[share, index]
    # Otherwise a gradient would keep the moments of every row.
    call = jax.checkpoint(_answer_some) if batches.shape[1] > 1 else _answer_some
    found = call(answer, table, rows)
    return table, jax.tree.map(
        lambda whole, own: whole.at[rows].set(own, mode="drop"), answers, found
    )


def _on_devices(
    context: tuple[Any, ...],
    table: tuple[MaskedRows, Any],
    shares: list[Any],
    split: meshes.RowSplit,
    bar: Progress,
) -> Any:
    """For rows that are traced, or shared among devices. `shares` has the jobs of each device."""
    values = table[0].states.values
    size = math.ceil(len(values) / split.size)
    work: dict[_Job, dict[int, np.ndarray]] = {}
    for device, jobs in enumerate(shares):
        for job, rows in jobs:
            work.setdefault(job._replace(size=min(job.size, size)), {})[device] = rows
    # Going through the states gives each array their sharding.
    blank = jnp.zeros_like(values[:, 0], bool)

    def like_rows(array: Array) -> Array:
        return jnp.where(
            blank.reshape(-1, *[1] * (array.ndim - 1)), jnp.zeros((), array.dtype), array
        )

    table, answers = jax.tree.map(like_rows, table), None
    total = sum(job.capacity.terms * max(map(len, own.values())) for job, own in work.items())
    for job, own in work.items():
        count = math.ceil(max(map(len, own.values())) / job.size)
        batches = np.full((split.size, count, job.size), size, np.int32)
        for device, rows in own.items():
            batches[device].flat[: len(rows)] = rows
        answer = static_partial(_answer_batch, *context, job=job)
        if answers is None:
            like = jax.tree.map(partial(_like_batch, job.size), table)
            shapes = jax.eval_shape(compiled, answer, *like)
            answers = jax.tree.map(
                lambda x: like_rows(jnp.zeros((1, *x.shape[1:]), x.dtype)), shapes
            )
        bar.weight = len(values) * job.capacity.terms * job.size / total
        table, answers = split.run(Partial(_step, answer, batches), (table, answers), count, bar)
    return answers


def answer_rows(
    question: Question,
    frame: CentredModel,
    options: Options,
    rows: MaskedRows,
    *,
    seeds: Array | None = None,
    most_holes: int | None = None,
    split: meshes.RowSplit = meshes.RowSplit(),  # noqa: B008
    bar: Progress | None = None,
) -> Any:
    """The answer for each row of a table that has some, with one mask for all rows or one for each.

    A NumPy mask sorts the rows by their number of holes. Any other mask is taken to have
    `most_holes` in a row, or nothing but holes.
    """
    (count, width), observed = rows.states.values.shape, rows.observed
    bar, options = bar or Progress("", 0, False), options.replace(progress=False)

    def jobs_for(start: int, stop: int) -> list[tuple[_Job, np.ndarray]]:
        masks: Any = width if most_holes is None else most_holes
        if isinstance(observed, np.ndarray):
            masks = observed if len(observed) == 1 else observed[start:stop]
        return list(_sort_rows(question, frame, options, masks, stop - start, len(observed) == 1))

    if xp.is_host(rows, seeds) and not is_traced(question, frame):
        jobs = jobs_for(0, count)
        if split.mesh is None or any(x.capacity.terms > _MOST_TERMS_UNINTERRUPTED for x, _ in jobs):
            table = rows._replace(observed=np.broadcast_to(observed, (count, width))), seeds
            return _on_host(question, frame, options, table, jobs, bar)
    size = math.ceil(count / split.size)
    shares = [jobs_for(start, min(start + size, count)) for start in range(0, count, size)]
    return _on_devices(
        (question, frame, options.replace(mesh=None)), (rows, seeds), shares, split, bar
    )
