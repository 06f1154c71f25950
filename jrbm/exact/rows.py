"""One question, asked of each row of a table with holes.

The rows are sorted into jobs. Those with about as many holes share a compiled program, which is a
`vmap` of the question over a batch. A few rows, or rows with long sums, go one by one instead, and
so are planned in NumPy.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.exact import sparse
from jrbm.exact.capacity import Annealing, Capacity, CapacityChooser
from jrbm.exact.conditioning import condition
from jrbm.exact.options import Options
from jrbm.layers.standardisation import CastStates
from jrbm.model.centring import CentredModel
from jrbm.model.data import MaskedRows
from jrbm.model.rbm import is_heavy
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.batches import Job, run_jobs
from jrbm.runtime.checks import spoil_floats
from jrbm.runtime.compiling import call_compiled, for_many_calls, is_traced
from jrbm.runtime.loops import Progress
from jrbm.runtime.machine import default_device
from jrbm.runtime.maths import ROUNDING, match_rank
from jrbm.runtime.meshes import RowSplit
from jrbm.runtime.trees import static_partial

# These bound the memory of a batch.
_TERMS_AT_ONCE = 2**22
_MOST_ROWS_AT_ONCE = 256
# Rows with one mask share their normalisers, but each has its own tile of weights in the cache.
_ROWS_THAT_SHARE = 8
# Planning a row in NumPy takes a few milliseconds, and compiling a batch about a second. So a job
# goes row by row if it has few rows, or if each takes long anyway.
_MOST_ROWS_ONE_BY_ONE = 24
_LEAST_TERMS_ONE_BY_ONE = 2**25
# A row with more terms runs in blocks that Ctrl-C can stop, and shares its tiles among a mesh.
_MOST_TERMS_UNINTERRUPTED = 2**32
# If room for every column costs no more, all rows take that, and so share one program.
_NEGLIGIBLE_TERMS = 2**14
# Draws depend on what is listed. A traced mask always has room for every column, so a concrete one
# goes further to do the same, and then `jit` changes no draw.
_NEGLIGIBLE_TERMS_FOR_DRAWS = 2**22
# Spare columns may waste about as many terms as take the time of one more compilation.
_MOST_WASTE = 2**26
# The program for annealed rows takes as long to compile as so many take to plan in NumPy.
_MOST_ANNEALED_ROWS_ONE_BY_ONE = 48
# These bound the time of a batch on an accelerator.
_MOST_ANNEALED_ROWS_AT_ONCE = 128
_ANNEALED_TERMS_AT_ONCE = 2**37


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Question:
    """Something to compute for each row.

    Attributes:
        answer: It takes the row's `ConditionedModel`, and returns a pytree of arrays.
        size: About how many numbers it holds for a row.
        is_log_weight: Whether the answer is a log weight. That is -inf for an impossible row, where
            any other answer is an error.
        is_ranking: Whether it needs the weights of states that are too unlikely to show in a sum.
        annealing: What it does with a row that is too large to sum, or None if it has no such way.
    """

    answer: Partial
    size: int = dataclasses.field(default=1, metadata={"static": True})
    is_log_weight: bool = dataclasses.field(default=False, metadata={"static": True})
    is_ranking: bool = dataclasses.field(default=False, metadata={"static": True})
    annealing: Annealing | None = dataclasses.field(default=None, metadata={"static": True})


class _Call(NamedTuple):
    """What all rows of one call share."""

    question: Question
    model: CentredModel
    options: Options


class _Table(NamedTuple):
    """What each row has of its own.

    Attributes:
        states: Shaped `(rows, columns)`, with 0 at the holes.
        masks: One for each row, or one for all. It is None once a shared mask has been split off.
        seeds: One for each row, or None if the question does not draw.
    """

    states: CastStates
    masks: Array | None
    seeds: Array | None


class _RowGroup(NamedTuple):
    """Rows that share a program.

    Attributes:
        capacity: The holes that it has room for.
        rows: The numbers of the rows, in running order.
        batch_size: The rows that it takes at once.
        shares_mask: Whether the rows of each batch have the same mask.
    """

    capacity: Capacity
    rows: np.ndarray
    batch_size: int
    shares_mask: bool


def is_impossible(model: CentredModel, rows: MaskedRows) -> Array:
    """Returns, for each row, whether a known column holds a value whose bias is -inf."""
    is_on = rows.offsets(model.params.layer) > ROUNDING
    never_on = model.params.visible_bias == -np.inf
    return xp.any(is_on & match_rank(never_on, is_on), axis=-1)


def answer_rows(
    question: Question,
    model: CentredModel,
    options: Options,
    rows: MaskedRows,
    *,
    seeds: Array | None = None,
    most_holes: int | None = None,
    split: RowSplit | None = None,
    bar: Progress | None = None,
) -> Any:
    """Returns the answer to a question for each row of a table that has at least one.

    Args:
        question: What to compute.
        model: The whole model.
        options: How to take each row's sum.
        rows: A matrix of states, with one row of mask for them all or one for each.
        seeds: One for each row, for a question that draws.
        most_holes: A bound on the holes in any row of a traced mask, which cannot be counted.
        split: How devices share the rows. With None there is one device.
        bar: A progress bar that counts rows.
    """
    call = _Call(question, model, options.replace(progress=False))
    assert rows.observed is not None
    table = _Table(rows.states, rows.observed, seeds)
    split = split or RowSplit()
    bar = bar or Progress("Rows", 0, False)
    chooser = _capacity_chooser(call, is_drawing=seeds is not None)
    if jax.export.is_symbolic_dim(rows.states.values.shape[0]):
        # Rows that cannot be counted cannot be cut into batches.
        (capacity,), _ = _choose_capacities(chooser, table, most_holes, is_concrete=False)
        return _answer_batch(call, *_split_off_mask(table), capacity=capacity, shares_mask=False)

    is_concrete = xp.is_host(table) and not is_traced(call)
    capacities, choices = _choose_capacities(chooser, table, most_holes, is_concrete)
    groups = _group_rows(call, table, capacities, choices, split)
    has_long_rows = any(capacity.terms > _MOST_TERMS_UNINTERRUPTED for capacity in capacities)
    if is_concrete and (split.mesh is None or has_long_rows):
        masks = np.broadcast_to(rows.observed, rows.states.values.shape)
        table = table._replace(masks=masks)
        return run_jobs([_job_from_host(call, group) for group in groups], table, bar)

    # The devices share the rows, and so do not share each row's sum.
    call = call._replace(options=call.options.replace(mesh=None))
    shared_mask, table = _split_off_mask(table)
    jobs = [_traceable_job(call, group, shared_mask) for group in groups]
    return run_jobs(jobs, table, bar, split)


def _split_off_mask(table: _Table) -> tuple[Array | None, _Table]:
    """Returns the mask that all rows share and the table without it, or else None and the table."""
    if table.masks is None or table.masks.shape[0] != 1:
        return None, table
    return table.masks[0], table._replace(masks=None)


def _answer_row(call: _Call, capacity: Capacity, entry: _Table) -> Any:
    """Conditions the model on one row, and asks the question. Bad traced input gives NaN."""
    question, model, options = call
    row = MaskedRows(entry.states, entry.masks)
    valid = ~xp.isnan(row.states.values).any() & ~xp.isnan(model.params.hidden_bias).any()
    if not question.is_log_weight:
        valid &= ~is_impossible(model, row)
    conditioned = condition(model, options, capacity, row, may_cap=not question.is_ranking)
    answer = question.answer(conditioned._replace(seed=entry.seeds))
    return spoil_floats(valid, answer)


def _answer_lone_row(call: _Call, capacity: Capacity, batch: _Table) -> Any:
    """Answers a batch of one row with no `vmap`, so that it can run in NumPy."""
    row = jax.tree.map(lambda leaf: leaf[0], batch)
    return jax.tree.map(lambda leaf: leaf[None], _answer_row(call, capacity, row))


def _answer_batch(
    call: _Call, mask: Array | None, batch: _Table, *, capacity: Capacity, shares_mask: bool
) -> Any:
    """Answers a batch inside a program. `mask` is that of all rows, if the batch has none."""
    if shares_mask and batch.masks is not None:
        mask = batch.masks[0]
    if batch.states.values.shape[0] == 1:
        lone = batch if mask is None else batch._replace(masks=mask[None])
        return _answer_lone_row(call, capacity, lone)
    if mask is None:
        return jax.vmap(partial(_answer_row, call, capacity))(batch)

    # With one mask only the hidden bias differs among rows, so `vmap` computes the rest once.
    def answer(states: CastStates, seed: Array | None) -> Any:
        return _answer_row(call, capacity, _Table(states, mask, seed))

    return jax.vmap(answer)(batch.states, batch.seeds)


def _traceable_job(call: _Call, group: _RowGroup, mask: Array | None) -> Job:
    function = static_partial(
        _answer_batch, call, mask, capacity=group.capacity, shares_mask=group.shares_mask
    )
    return Job(function, group.rows, group.batch_size, group.capacity.terms)


def _job_from_host(call: _Call, group: _RowGroup) -> Job:
    """Returns the job for concrete rows: one by one, or in compiled batches."""
    if _goes_one_by_one(group):
        answer = partial(_answer_lone_row, call, group.capacity)
        return Job(answer, group.rows, 1, group.capacity.terms)

    platform = default_device().platform
    options = call.options.replace(mesh=None).for_platform(platform, is_own_program=True)
    job = _traceable_job(for_many_calls(call._replace(options=options)), group, None)
    compiled = partial(call_compiled, job.function, is_heavy=is_heavy(call.model.params))
    return job._replace(function=compiled)


def _goes_one_by_one(group: _RowGroup) -> bool:
    """Whether some concrete rows are too few, or too long, to repay a compiled batch."""
    terms = group.capacity.terms
    if terms > _MOST_TERMS_UNINTERRUPTED:
        return True
    if group.capacity.is_annealed:
        return len(group.rows) <= _MOST_ANNEALED_ROWS_ONE_BY_ONE
    if group.shares_mask and terms > _TERMS_AT_ONCE:
        return False
    return len(group.rows) <= _MOST_ROWS_ONE_BY_ONE or terms >= _LEAST_TERMS_ONE_BY_ONE


def _capacity_chooser(call: _Call, is_drawing: bool) -> CapacityChooser:
    params = call.model.params
    listed = call.options.listed
    return CapacityChooser(
        visible=params.layer.layout,
        hidden=params.hidden_layer.layout,
        listed=listed,
        elimination=None if listed else sparse.choose_plan(params, call.options.max_units),
        negligible_terms=_NEGLIGIBLE_TERMS_FOR_DRAWS if is_drawing else _NEGLIGIBLE_TERMS,
        annealing=call.question.annealing,
    )


def _choose_capacities(
    chooser: CapacityChooser, table: _Table, most_holes: int | None, is_concrete: bool
) -> tuple[list[Capacity], np.ndarray]:
    """Returns some capacities, and which of them each row takes. One choice may serve all rows."""
    num_rows, num_columns = table.states.values.shape
    observed = table.masks
    if not isinstance(observed, np.ndarray):
        capacity = chooser.for_any_mask(num_columns if most_holes is None else most_holes)
        return [capacity], np.zeros(1, int)

    capacities, choices = chooser.for_masks(observed)
    if len(observed) > 1 or table.seeds is not None:
        return capacities, choices
    # Spare columns only let later calls share a program. A user's own program is not shared, and
    # with many rows the waste would cost more than a compilation.
    exact = chooser.exactly_for(observed)
    if not is_concrete:
        return [exact], choices
    waste = num_rows * (capacities[0].terms - exact.terms)
    return [exact] if waste > _MOST_WASTE and not exact.lists_hidden else capacities, choices


def _group_rows(
    call: _Call,
    table: _Table,
    capacities: list[Capacity],
    choices: np.ndarray,
    split: RowSplit,
) -> list[_RowGroup]:
    """Sorts the rows by their capacities, and by their masks where sharing one saves work."""
    num_rows = len(table.states.values)
    observed = table.masks
    assert observed is not None
    groups = []
    for choice, capacity in enumerate(capacities):
        rows = np.flatnonzero(np.broadcast_to(choices, num_rows) == choice)
        is_long = _TERMS_AT_ONCE < capacity.terms <= _MOST_TERMS_UNINTERRUPTED
        if call.question.is_log_weight and is_long and capacity.lists_hidden:
            sharing, rows = _split_off_shared_masks(rows, observed, num_rows, split)
            groups.append(_RowGroup(capacity, sharing, _ROWS_THAT_SHARE, shares_mask=True))
        batch_size = _batch_size(call, capacity)
        shares_mask = len(observed) == 1 and batch_size > 1
        groups.append(_RowGroup(capacity, rows, batch_size, shares_mask))
    return [group for group in groups if len(group.rows)]


def _batch_size(call: _Call, capacity: Capacity) -> int:
    """Returns how many rows to take at once."""
    question = call.question
    if not capacity.is_annealed:
        fitting = _TERMS_AT_ONCE // max(capacity.terms, question.size)
        return int(min(max(fitting, 1), _MOST_ROWS_AT_ONCE))
    if default_device().platform == "cpu":
        # One row's chains already fill a CPU, and under `vmap` every branch would run.
        return 1
    assert question.annealing is not None
    num_hidden = len(call.model.params.hidden_bias)
    num_visible = capacity.layer.num_features
    of_chains = question.annealing.num_chains * (num_visible + num_hidden)
    numbers = of_chains + num_visible * num_hidden + question.size
    fitting = min(_TERMS_AT_ONCE // numbers, _ANNEALED_TERMS_AT_ONCE // capacity.terms)
    return int(min(max(fitting, 1), _MOST_ANNEALED_ROWS_AT_ONCE))


def _split_off_shared_masks(
    rows: np.ndarray, observed: Array, num_rows: int, split: RowSplit
) -> tuple[np.ndarray, np.ndarray]:
    """Returns those of `rows` that make full batches with one mask and one device, and the rest."""
    if len(observed) == 1:
        masks = np.zeros(len(rows), int)
    elif isinstance(observed, np.ndarray):
        _, masks = np.unique(np.packbits(observed[rows], axis=1), axis=0, return_inverse=True)
    else:
        return rows[:0], rows
    devices = rows // -(-num_rows // split.num_shares)
    kinds = masks.ravel() * split.num_shares + devices
    order = np.argsort(kinds, stable=True)
    rows = rows[order]
    kinds = kinds[order]
    first = np.searchsorted(kinds, kinds, "left")
    count = np.searchsorted(kinds, kinds, "right") - first
    is_in_full_batch = np.arange(len(rows)) - first < count - count % _ROWS_THAT_SHARE
    return rows[is_in_full_batch], rows[~is_in_full_batch]
