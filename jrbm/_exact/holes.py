"""Sums over the missing units of each row.

Given a row's observed units, the rest is again an RBM: its holes, and the hidden layer with a new
bias. So each row is one more enumeration, of whichever of those two layers is smaller.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jrbm._base import AnyArray, Progress, bias_term, is_traced, nan_unless, run
from jrbm._exact.door import Sum
from jrbm._model import RBM, hidden_input, replace

_TERMS_AT_ONCE = 2**22
_MOST_ROWS_AT_ONCE = 256
_ROWS_THAT_SHARE = 8
# A row with more terms than this runs on its own, in blocks that Ctrl-C can stop.
_MOST_TERMS_UNINTERRUPTED = 2**32


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Job:
    """One compiled program, for rows with at most `capacity` holes."""

    capacity: int
    fill: bool  # whether to give the means of the holes, or the row's log weight
    shared: bool = False  # whether the rows of a batch have one mask


def capacity_for(holes: int, num_visible: int, num_hidden: int) -> int:
    """Rounds a number of holes up to one of a few sizes, so that few programs are compiled."""
    if holes >= num_hidden:
        unit = max(16, -(-num_visible // 7))
    else:
        # Here each spare place doubles the work.
        unit = 4 if holes <= 8 else 2 if holes <= 16 else 1
    return min(max(1, -(-holes // unit)) * unit, num_visible)


def _terms(capacity: int, num_hidden: int) -> int:
    return max(capacity, num_hidden) << min(capacity, num_hidden)


def _answer(job: _Job, params: RBM, v: jax.Array, observed: jax.Array) -> jax.Array:
    """For one row: log Σ over its holes of exp(-F), or the row with its holes' means."""
    known = jnp.where(observed, v, 0)
    # Spare places point past the end, and become units that are never on.
    (holes,) = jnp.nonzero(~observed, size=job.capacity, fill_value=len(v))
    rest = replace(
        params,
        weights=params.weights.at[holes].get(mode="fill", fill_value=0),
        visible_bias=params.visible_bias.at[holes].get(mode="fill", fill_value=-np.inf),
        hidden_bias=hidden_input(params, known),
        visible=params.layer.resized(job.capacity),
    )
    if not job.fill:
        return bias_term(known, params.visible_bias) + Sum(rest).log_z()
    log_z, means = Sum(rest).log_z_and_moments()
    return nan_unless(~jnp.isnan(log_z), known.at[holes].set(means.visible, mode="drop"))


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
    observed: AnyArray, num_rows: int, num_hidden: int, fill: bool, most_holes: int | None
) -> Iterator[tuple[_Job, np.ndarray]]:
    """Each job, with its rows in the order to run them."""
    width = observed.shape[1]
    if isinstance(observed, np.ndarray):
        counts, places = np.unique(width - observed.sum(1), return_inverse=True)
        capacities = np.array([capacity_for(int(n), width, num_hidden) for n in counts])[places]
        packed = np.packbits(observed, axis=1).view(f"V{-(-width // 8)}")[:, 0]
        kinds = np.unique(packed, return_inverse=True)[1]
    else:
        holes = width if most_holes is None else most_holes
        capacities = np.array([capacity_for(holes, width, num_hidden)])
        kinds = np.arange(len(observed))
    capacities, kinds = (np.broadcast_to(x, num_rows) for x in (capacities, kinds))

    for capacity in map(int, np.unique(capacities)):
        rows = np.flatnonzero(capacities == capacity)
        rows = rows[np.argsort(kinds[rows], kind="stable")]
        shared = np.zeros(len(rows), bool)
        terms = _terms(capacity, num_hidden)
        if (
            not fill
            and capacity >= num_hidden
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
    for job, rows in _jobs(observed, num_rows, num_hidden, fill, most_holes):
        terms = _terms(job.capacity, num_hidden)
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
