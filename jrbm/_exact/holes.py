"""Sums over the missing units of each row.

Given a row's observed units, the rest is again an RBM: its holes, and the hidden layer with a new
bias. So each row is one more enumeration, of whichever of those two has fewer states.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm._base import AnyArray, Progress, bias_term, is_traced, nan_unless, run
from jrbm._exact.capacity import Capacity, capacities
from jrbm._exact.door import Sum
from jrbm._layers import Mixed, pick
from jrbm._model import RBM, hidden_input, log_weight, replace

# These bound the memory of a batch.
_TERMS_AT_ONCE, _MOST_ROWS_AT_ONCE = 2**22, 256
# Rows with one mask share their normalisers, but each has its own tile of weights in the cache.
_ROWS_THAT_SHARE = 8
# A row with more terms than this runs on its own, in blocks that Ctrl-C can stop.
_MOST_TERMS_UNINTERRUPTED = 2**32


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Job:
    """One compiled program."""

    capacity: Capacity
    fill: bool  # whether to give the means of the holes, or the row's log weight
    shared: bool = False  # whether the rows of a batch have one mask


def _rest(capacity: Capacity, params: RBM, observed: jax.Array) -> tuple[RBM, jax.Array]:
    """The model of a row's holes, and where its features are in the whole layer."""
    layers, places, biases, end = [], [], [], len(params.visible_bias)
    for group, count in zip(params.layer.groups(capacity.padded), capacity.counts, strict=True):
        if count:
            # Spare places point past the end, and become columns that add nothing.
            layer, missing = group.layer.resized(count), ~pick(observed, group.columns)
            (holes,) = jnp.nonzero(missing, size=count, fill_value=len(missing))
            own = jnp.asarray(group.features).at[holes].get(mode="fill", fill_value=end).ravel()
            bias = params.visible_bias.at[own].get(mode="fill", fill_value=-np.inf)
            blank = jnp.asarray(layer.blank_bias(), bias.dtype)
            biases.append(jnp.where(layer.spread(holes < len(missing)), bias, blank))
            layers.append(layer)
            places.append(own)
    index = jnp.concatenate(places)
    weights = params.weights.at[index].get(mode="fill", fill_value=0)
    rest = replace(
        params, weights=weights, visible_bias=jnp.concatenate(biases), visible=Mixed(*layers)
    )
    return rest, index


def _answer(job: _Job, params: RBM, v: jax.Array, observed: jax.Array) -> jax.Array:
    """For one row: log Σ over its holes of exp(-F), or its features with the holes' means."""
    known = jnp.where(params.layer.spread(observed), v, 0)
    base = jnp.where(observed, params.layer.base(known), 0).sum()
    if not job.capacity.num_features:
        log_z = base + log_weight(params, known)
        return nan_unless(~jnp.isnan(log_z), known) if job.fill else log_z
    rest, places = _rest(job.capacity, params, observed)
    total = Sum(replace(rest, hidden_bias=hidden_input(params, known)))
    if not job.fill:
        return base + bias_term(known, params.visible_bias) + total.log_z()
    log_z, means = total.log_z_and_moments()
    return nan_unless(~jnp.isnan(log_z), known.at[places].set(means.visible, mode="drop"))


def _answer_batch(job: _Job, params: RBM, v: jax.Array, observed: jax.Array) -> jax.Array:
    answer = partial(_answer, job, params)
    if len(v) == 1:
        return answer(v[0], observed[0])[None]
    if job.shared:
        # Only the hidden bias is batched, so `vmap` computes the softplus terms once.
        return jax.vmap(answer, (0, None))(v, observed[0])
    return jax.vmap(answer)(v, observed)


def _step(
    job: _Job,
    params: RBM,
    v: jax.Array,
    observed: jax.Array,
    batches: jax.Array,
    index: jax.Array,
    answers: jax.Array,
) -> jax.Array:
    rows = batches[index]
    inputs = params, v.at[rows].get(mode="clip"), observed.at[rows].get(mode="clip")
    answer = partial(_answer_batch, job)
    if is_traced(inputs) and len(batches) > 1:
        # Otherwise a gradient would keep the moments of every row.
        answer = jax.checkpoint(answer)  # type: ignore[assignment]
    return answers.at[rows].set(answer(*inputs), mode="drop")


def _jobs(
    params: RBM, observed: AnyArray, num_rows: int, fill: bool, most_holes: int | None
) -> Iterator[tuple[_Job, np.ndarray]]:
    """Each job, with its rows in the order to run them."""
    width, num_hidden = observed.shape[1], len(params.hidden_bias)
    if isinstance(observed, np.ndarray):
        options, choices = capacities(params.layer, observed, num_hidden)
        packed = np.packbits(observed, axis=1).view(f"V{-(-width // 8)}")[:, 0]
        kinds = np.unique(packed, return_inverse=True)[1]
    else:
        holes = width if most_holes is None else most_holes
        options, choices = capacities(params.layer, holes, num_hidden)
        kinds = np.arange(len(observed))
    choices, kinds = (np.broadcast_to(x, num_rows) for x in (choices, kinds))

    for choice, capacity in enumerate(options):
        rows = np.flatnonzero(choices == choice)
        rows = rows[np.argsort(kinds[rows], kind="stable")]
        shared = np.zeros(len(rows), bool)
        terms = capacity.terms(num_hidden)
        if (
            not fill
            and capacity.bits >= num_hidden
            and _TERMS_AT_ONCE < terms <= _MOST_TERMS_UNINTERRUPTED
        ):
            first, last = (np.searchsorted(kinds[rows], kinds[rows], s) for s in ("left", "right"))
            in_full_batches = (last - first) // _ROWS_THAT_SHARE * _ROWS_THAT_SHARE
            shared = np.arange(len(rows)) - first < in_full_batches
        for sharing in (True, False):
            if (shared == sharing).any():
                yield _Job(capacity, fill, sharing), rows[shared == sharing]


def sum_out_holes(
    params: RBM,
    v: jax.Array,
    observed: AnyArray,
    *,
    fill: bool,
    progress: bool | None = False,
    most_holes: int | None = None,
) -> jax.Array:
    """`_answer` for each row of a table, with one mask for all rows or one for each.

    A NumPy mask sorts the rows by their number of holes. Any other mask is taken to have
    `most_holes` in a row, or nothing but holes.
    """
    num_rows, num_hidden = len(v), len(params.hidden_bias)
    answers = jnp.zeros(v.shape if fill else num_rows, v.dtype)
    if num_rows == 0:
        return answers
    work = []
    for job, rows in _jobs(params, observed, num_rows, fill, most_holes):
        terms = job.capacity.terms(num_hidden)
        size = min(max(1, _TERMS_AT_ONCE // terms), _MOST_ROWS_AT_ONCE, num_rows)
        size = _ROWS_THAT_SHARE if job.shared else size
        # Padded to the whole table, so that no shape depends on how many rows a job has.
        batches = np.full((-(-num_rows // size), size), num_rows, np.int32)
        batches.flat[: len(rows)] = rows
        work.append((job, batches, -(-len(rows) // size), terms * (1 if job.shared else size)))

    mask = jnp.asarray(observed)
    with Progress("Rows", sum(count * cost for *_, count, cost in work), progress) as bar:
        for job, batches, count, cost in work:
            step = Partial(_step, job, params, v, mask, jnp.asarray(batches))
            if cost <= _MOST_TERMS_UNINTERRUPTED or is_traced(step):
                answers = run(step, answers, count, bar, weight=cost)
                continue
            for index in range(count):
                answers = step(index, answers)
                bar.advance(cost)
    return answers
