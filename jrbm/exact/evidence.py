"""Rows with holes, as users pass them: their checks, and their way to an answer."""

import math
from typing import Any

import jax
import numpy as np

from jrbm.exact import sparse
from jrbm.exact.options import Options
from jrbm.exact.rows import Question, answer_rows, is_impossible
from jrbm.exact.solver import check_enumerable, check_summable, exceeds
from jrbm.layers.states import cast_states
from jrbm.model.centring import CentredModel
from jrbm.model.data import MaskedRows
from jrbm.model.rbm import RBM, fewest_bits
from jrbm.model.rows import CheckedRows, check_rows
from jrbm.runtime import meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, concrete, select
from jrbm.runtime.batches import Batch, RowCost, map_rows
from jrbm.runtime.checks import first_index, nan_unless
from jrbm.runtime.maths import match_rank

_COUNT_THE_MASK = (
    "make the mask with NumPy and close over it, so that its holes can be counted (inside jit, "
    "even a constant that jnp makes is traced)"
)


def has_evidence(v: ArrayLike | None, observed: ArrayLike | None) -> bool:
    """Whether a user passed rows to condition on. It raises if they came without a mask."""
    if (v is None) != (observed is None):
        raise ValueError("v and observed go together. Pass both, as in observed=~np.isnan(v).")
    return v is not None


def check_evidence(
    params: RBM, options: Options, v: ArrayLike, observed: ArrayLike | None, remedy: str
) -> CheckedRows:
    """Checks a user's rows and any mask, and refuses a row whose sum would be too large.

    That error ends with the `remedy`, from remedies.py.
    """
    rows = check_rows(params, v, observed)
    if rows.mask is not None:
        check_holes(params, options, rows.mask, remedy)
    return rows


def are_too_large(params: RBM, mask: Array, max_units: int) -> np.ndarray:
    """Says for each row of `mask` whether its sum is past `max_units`, whatever it lists.

    A traced mask cannot be counted, so it gets one flag, which is that of log Z.
    """
    if sparse.choose_plan(params, max_units) is not None:
        return np.zeros((), bool)
    if not isinstance(mask, np.ndarray):
        return exceeds(fewest_bits(params), max_units)
    hole_bits = params.layer.layout.missing_bits(mask)
    return exceeds(np.minimum(hole_bits, params.hidden_layer.layout.num_bits), max_units)


def check_holes(
    params: RBM, options: Options, mask: Array, remedy: str, columns: str = "missing units"
) -> None:
    """Raises if the sum over the holes of any row of `mask` is too large.

    The error calls those holes `columns`.
    """
    max_units = options.max_units
    if options.listed is None and sparse.choose_plan(params, max_units) is not None:
        return
    if options.listed == "hidden":
        check_summable(params, max_units, remedy, "hidden")
    elif not isinstance(mask, np.ndarray):
        remedy = f"{_COUNT_THE_MASK}, or {remedy}"
        if options.listed == "visible":
            check_summable(params, max_units, remedy, "visible")
        shape = f"{params.layer.num_columns}×{params.hidden_layer.num_columns}"
        subject = f"With a traced mask, a {shape} model"
        check_enumerable(fewest_bits(params), max_units, subject, remedy)
    elif mask.size:
        _check_worst_row(params, options, np.atleast_2d(mask), remedy, columns)


def _check_worst_row(
    params: RBM, options: Options, mask: np.ndarray, remedy: str, columns: str
) -> None:
    hole_bits = params.layer.layout.missing_bits(mask)
    bits = hole_bits.max()
    row = first_index(hole_bits == bits).strip("[]")
    if options.listed is None:
        bits = min(bits, params.hidden_layer.layout.num_bits)
    elif bits == math.inf:
        raise ValueError(
            f"Row {row} has a hole in a continuous column, so its states cannot be summed "
            f"over. Pass layer='hidden', or {remedy}."
        )
    worst = mask[np.unravel_index(hole_bits.argmax(), hole_bits.shape)]
    num_hidden = params.hidden_layer.num_columns
    subject = f"With {(~worst).sum()} {columns} and {num_hidden} hidden, row {row}"
    check_enumerable(bits, options.max_units, subject, remedy)


def ask_rows(
    question: Question,
    model: CentredModel,
    options: Options,
    evidence: CheckedRows,
    seed: Array | None = None,
) -> Any:
    """Returns the answer to a question for each row, with the rows' leading axes.

    A question that draws needs a `seed`, from which each row gets its own.
    """
    assert evidence.mask is not None

    def ask_batch(batch: Batch, context: object, states: Array, mask: Array) -> Any:
        rows = _cast(model, CheckedRows(states, mask, evidence.valid))
        rows, split = _share_out(rows, states, options, seed)
        rows = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), rows)
        if batch.count == 0:
            return _no_answers(question, model, options, rows, seed, batch.shape)
        if not question.is_log_weight:
            _check_possible(model, rows, batch)
        seeds = None if seed is None else random.for_rows(seed, batch.numbers).reshape(-1, 2)
        answers = answer_rows(
            question, model, options, rows, seeds=seeds, split=split, bar=batch.bar
        )
        return jax.tree.map(lambda x: x.reshape(batch.shape + x.shape[1:]), answers)

    cost = RowCost(numbers=max(model.params.layer.num_features, question.size), terms=None)
    return map_rows(
        ask_batch,
        (question, model, seed),
        evidence.states,
        evidence.mask,
        cost=cost,
        progress=options.progress,
    )


def _cast(model: CentredModel, evidence: CheckedRows) -> MaskedRows:
    """Returns rows in the working dtype, with 0 at their holes. The mask is one row, or all."""
    mask = evidence.mask
    assert mask is not None
    blanked = select(mask, evidence.states, False)
    states = cast_states(model.params.layer, blanked, model.offset.dtype)
    shape = states.values.shape
    if mask.size != shape[-1]:
        mask = xp.broadcast_to(mask, shape)
    if not isinstance(mask, np.ndarray):
        # A bad mask must spoil its row even if it hides every column.
        valid = xp.asarray(evidence.valid)[..., None]
        states = states._replace(values=nan_unless(xp.broadcast_to(valid, shape), states.values))
        mask = match_rank(mask, states.values) | match_rank(~valid, states.values)
    return MaskedRows(states, mask)


def _share_out(
    rows: MaskedRows, as_passed: Array, options: Options, seed: Array | None
) -> tuple[MaskedRows, meshes.RowSplit]:
    """Returns the rows, and how devices share them: as the user sharded them, or over a mesh."""
    values = rows.states.values
    is_as_passed = isinstance(as_passed, jax.Array) and as_passed.shape == values.shape
    split = meshes.split_rows(as_passed if is_as_passed else values, options.mesh)
    if split.is_in_place:
        return rows, split
    states = meshes.from_first_host(options.mesh, (rows, seed), rows.states)
    return meshes.replicated(rows._replace(states=states)), split


def _check_possible(model: CentredModel, rows: MaskedRows, batch: Batch) -> None:
    """Raises if a concrete row has probability 0, since nothing follows from it."""
    bias = concrete(model.params.visible_bias)
    if bias is None or not np.isneginf(bias).any():
        return
    flags = concrete(is_impossible(model, rows))
    if flags is not None and flags.any():
        raise ValueError(
            f"Row {batch.numbers.ravel()[flags.argmax()]} has probability 0: a known column holds "
            "a value whose bias is -inf. Mark it as missing, or use a finite bias."
        )


def _no_answers(
    question: Question,
    model: CentredModel,
    options: Options,
    rows: MaskedRows,
    seed: Array | None,
    shape: tuple[int, ...],
) -> Any:
    """Returns empty answers for a table with no rows. One made-up row shows their shapes."""
    width = model.params.layer.num_columns
    states = jax.tree.map(lambda x: np.zeros((1, width), x.dtype), rows.states)
    made_up = MaskedRows(states, np.ones((1, width), bool))
    seeds = None if seed is None else seed[None]
    answers = answer_rows(question, model, options, made_up, seeds=seeds)
    return jax.tree.map(lambda x: x[:0].reshape(shape + x.shape[1:]), answers)
