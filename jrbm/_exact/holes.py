"""Sums over the missing units of each row.

Given a row's observed units, the rest is again an RBM: its holes, and the hidden layer with a new
bias. So each row is one more enumeration, of whichever of those two has fewer states.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm._base import AnyArray, Piece, Progress, is_traced, meshes
from jrbm._exact.capacity import Capacity, capacities
from jrbm._exact.door import Sum
from jrbm._exact.graphs import Graph
from jrbm._exact.questions import LogWeight, Question, Row
from jrbm._exact.sums import Options
from jrbm._layers import Binary, Mixed, pick
from jrbm._model import RBM, connected, hidden_input, hidden_input_bounds

# These bound the memory of a batch.
_TERMS_AT_ONCE, _MOST_ROWS_AT_ONCE = 2**22, 256
# Rows with one mask share their normalisers, but each has its own tile of weights in the cache.
_ROWS_THAT_SHARE = 8
# A row with more terms than this runs on its own, in blocks that Ctrl-C can stop.
_MOST_TERMS_UNINTERRUPTED = 2**32
# A unit with this input is on, even in float64.
_SATURATED = 40.0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Job:
    """One compiled program."""

    capacity: Capacity
    question: Question
    shared: bool  # whether the rows of a batch have one mask
    options: Options
    split: meshes.RowSplit


def _rest(capacity: Capacity, params: RBM, observed: jax.Array) -> tuple[RBM, jax.Array]:
    """The model of a row's holes, and where its features are in the whole layer."""
    layers, places, biases, end = [], [], [], len(params.visible_bias)
    if capacity.graph is not None:
        known, blank = params.layer.spread(observed), params.layer.blank_bias()
        bias = jnp.where(known, jnp.asarray(blank, params.weights.dtype), params.visible_bias)
        rest = connected(params, ~known[:, None]).replace(visible_bias=bias)
        return rest, jnp.where(known, end, jnp.arange(end))
    for group, count in zip(params.layer.groups(capacity.padded), capacity.counts, strict=True):
        if count:
            # Spare places point past the end, and become columns that add nothing.
            layer, missing = group.layer.resized(count), ~pick(observed, group.columns)
            (holes,) = jnp.nonzero(missing, size=count, fill_value=len(missing))
            own = jnp.asarray(group.features).at[holes].get(mode="fill", fill_value=end).ravel()
            bias = params.visible_bias.at[own].get(mode="fill", fill_value=-np.inf)
            spare = jnp.asarray(layer.blank_bias(), bias.dtype)
            biases.append(jnp.where(layer.spread(holes < len(missing)), bias, spare))
            layers.append(layer)
            places.append(own)
    if not layers:
        layers, places = [Binary(1)], [jnp.full(1, end)]
        biases = [jnp.full(1, -np.inf, params.visible_bias.dtype)]
    index = jnp.concatenate(places)
    weights = params.weights.at[index].get(mode="fill", fill_value=0)
    rest = params.replace(
        weights=weights, visible_bias=jnp.concatenate(biases), visible=Mixed(*layers)
    )
    return rest, index


def _answer(job: _Job, params: RBM, v: jax.Array, observed: jax.Array, seed: Any) -> jax.Array:
    known = jnp.where(params.layer.spread(observed), v, 0)
    rest, places = _rest(job.capacity, params, observed)
    options = dataclasses.replace(job.options, graph=job.capacity.graph)
    bias = hidden_input(params, known)
    offset: Any = 0.0
    if params.layer.num_bits == math.inf:
        # An outlier may turn a unit on so hard that its bias would round away all else.
        unbiased = rest.replace(hidden_bias=jnp.zeros_like(bias))
        cap = _SATURATED - jax.lax.stop_gradient(hidden_input_bounds(unbiased)[0])
        bias, offset = jnp.where(bias > cap, cap, bias), jnp.where(bias > cap, bias - cap, 0).sum()
    total = Sum(rest.replace(hidden_bias=bias), options)
    return job.question(Row(params, known, observed, seed, total, places, offset))


def _answer_batch(
    job: _Job, params: RBM, v: jax.Array, observed: jax.Array, seeds: Any
) -> jax.Array:
    answer = partial(_answer, job, params)
    if len(v) == 1:
        return answer(*jax.tree.map(lambda x: x[0], (v, observed, seeds)))[None]
    if job.shared:
        # Only the hidden bias is batched, so `vmap` computes the normalisers once.
        return jax.vmap(answer, (0, None, 0))(v, observed[0], seeds)
    return jax.vmap(answer)(v, observed, seeds)


# The features, their mask, any seeds, and the answers so far.
_Rows = tuple[Any, ...]


def _step(job: _Job, params: RBM, batches: jax.Array, index: jax.Array, table: _Rows) -> _Rows:
    rows = batches[job.split.own_index(), index]
    inputs: Any = params, *jax.tree.map(lambda x: x.at[rows].get(mode="clip"), table[:3])
    answer = partial(_answer_batch, job)
    if is_traced(inputs) and batches.shape[1] > 1:
        # Otherwise a gradient would keep the moments of every row.
        answer = jax.checkpoint(answer)  # type: ignore[assignment]
    return *table[:3], table[3].at[rows].set(answer(*inputs), mode="drop")


def _sort_rows(
    params: RBM,
    graph: Graph | None,
    observed: np.ndarray | int,
    num_rows: int,
    may_share: bool,
    is_one_mask: bool,
) -> Iterator[tuple[Capacity, bool, np.ndarray]]:
    """Each capacity, whether its batches have one mask each, and its rows in running order."""
    options, choices = capacities(params.layer, observed, len(params.hidden_bias), graph)
    kinds, num_hidden = np.arange(1 if is_one_mask else num_rows), len(params.hidden_bias)
    if isinstance(observed, np.ndarray):
        packed = np.packbits(observed, axis=1)
        kinds = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_inverse=True)[1]
    choices, kinds = (np.broadcast_to(x, num_rows) for x in (choices, kinds))

    for choice, capacity in enumerate(options):
        rows = np.flatnonzero(choices == choice)
        rows = rows[np.argsort(kinds[rows], kind="stable")]
        shared = np.zeros(len(rows), bool)
        is_worth_it = _TERMS_AT_ONCE < capacity.terms(num_hidden) <= _MOST_TERMS_UNINTERRUPTED
        if may_share and is_worth_it and capacity.bits >= num_hidden:
            first, last = (np.searchsorted(kinds[rows], kinds[rows], s) for s in ("left", "right"))
            in_full_batches = (last - first) // _ROWS_THAT_SHARE * _ROWS_THAT_SHARE
            shared = np.arange(len(rows)) - first < in_full_batches
        for sharing in (True, False):
            if (shared == sharing).any():
                yield capacity, sharing, rows[shared == sharing]


def sum_out_holes(
    params: RBM,
    v: jax.Array,
    observed: AnyArray,
    options: Options,
    question: Question = LogWeight(),  # noqa: B008
    *,
    seeds: jax.Array | None = None,
    most_holes: int | None = None,
    split: meshes.RowSplit = meshes.RowSplit(),  # noqa: B008
    piece: Piece | None = None,
) -> jax.Array:
    """The answer for each row of a table, with one mask for all rows or one for each.

    A NumPy mask sorts the rows by their number of holes. Any other mask is taken to have
    `most_holes` in a row, or nothing but holes.
    """
    width, num_hidden = observed.shape[1], len(params.hidden_bias)
    # Going through `v` gives each array a row for each state, and their sharding.
    shape, blank_rows = question.shape(params), jnp.zeros_like(v[:, :1], bool)
    answers = jnp.where(
        blank_rows.reshape(len(v), *[1] * len(shape)), 0, jnp.zeros((1, *shape), v.dtype)
    )
    if answers.size == 0:
        return answers
    share = math.ceil(len(v) / split.size)
    work: dict[_Job, np.ndarray] = {}
    num_rows, bar = (piece.count, piece.bar) if piece else (len(v), Progress("", 0, False))
    for device, start in enumerate(range(0, num_rows, share)):
        count, is_one_mask = min(share, num_rows - start), len(observed) == 1
        masks: Any = width if most_holes is None else most_holes
        if isinstance(observed, np.ndarray):
            masks = observed if is_one_mask else observed[start : start + count]
        for capacity, shared, rows in _sort_rows(
            params, options.graph, masks, count, question == LogWeight(), is_one_mask
        ):
            size = min(
                max(1, _TERMS_AT_ONCE // max(capacity.terms(num_hidden), math.prod(shape))),
                _MOST_ROWS_AT_ONCE,
                share,
            )
            size = _ROWS_THAT_SHARE if shared else size
            # Padded to the whole table, so that no shape depends on how many rows a job has.
            blank = np.full((split.size, math.ceil(share / size), size), share, np.int32)
            job = _Job(capacity, question, shared, Options(), split)
            work.setdefault(job, blank)[device].flat[: len(rows)] = rows

    seeds = None if seeds is None else jnp.where(blank_rows, 0, seeds)
    table: _Rows = v, jnp.asarray(observed) | blank_rows, seeds, answers
    counts = [int((batches[..., 0] < share).sum(1).max()) for batches in work.values()]
    costs = [job.capacity.terms(num_hidden) * (job.shared or work[job].shape[2]) for job in work]
    for job, count, cost in zip(work, counts, costs, strict=True):
        bar.weight = num_rows * cost / sum(map(operator.mul, counts, costs))
        step = Partial(_step, job, params, jnp.asarray(work[job]))
        if cost <= _MOST_TERMS_UNINTERRUPTED or split.is_in_place or is_traced(step, table):
            table = split.run(step, table, count, bar)
            continue
        # A long row shares out its own tiles.
        own = Options(mesh=options.mesh)
        alone = dataclasses.replace(job, options=own, split=meshes.RowSplit())
        rows = (work[job] + share * np.arange(split.size)[:, None, None])[work[job] < share]
        batches = jnp.asarray(rows.reshape(1, -1, 1))
        for index in range(len(rows)):
            table = _step(alone, params, batches, jnp.asarray(index), table)
            bar.advance(index % split.size == 0)
    return table[3]
