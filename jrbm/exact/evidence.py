"""Rows with holes, as users pass them: their checks, and their way to an answer."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jrbm.exact.enumeration.sums import Options
from jrbm.exact.given import nothing_known
from jrbm.exact.rows import Question, answer_rows, is_impossible
from jrbm.exact.solver import check_enumerable, check_listable, check_size
from jrbm.layers.states import cast_states, check_states, check_width
from jrbm.model.centring import CentredModel
from jrbm.model.data import MaskedRows
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, labels, meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, concrete, select
from jrbm.runtime.batches import Piece, map_rows
from jrbm.runtime.checks import first_index, nan_unless

_FALLBACK = "use gibbs(observed=...) to draw the missing units"


class Evidence(NamedTuple):
    states: Array  # as the caller passed them
    mask: Array  # a vector, or with leading axes that broadcast against theirs
    valid: Any  # False where a traced mask is neither 0 nor 1


def _check_holes(params: RBM, options: Options, mask: Array) -> None:
    """Refuses a row whose sum would be too large."""
    hidden, max_units = params.hidden_layer, options.max_units
    if options.listed == "hidden":
        check_listable(params, "hidden", max_units, _FALLBACK)
    elif not isinstance(mask, np.ndarray):
        remedy = f"close over a concrete mask, so that its holes can be counted, or {_FALLBACK}"
        if options.listed == "visible":
            check_listable(params, "visible", max_units, remedy)
        check_size(params, max_units, remedy, "With a traced mask, a")
    elif mask.size:
        bits = params.layer.layout.missing_bits(np.atleast_2d(mask))
        worst = np.atleast_2d(mask)[np.unravel_index(bits.argmax(), bits.shape)]
        row = first_index(bits == bits.max()).strip("[]")
        if options.listed == "visible" and bits.max() == math.inf:
            raise ValueError(
                f"Row {row} has a hole in a continuous column, so its states cannot be summed "
                "over. Pass layer='hidden', or average over completions from sample."
            )
        subject = f"With {(~worst).sum()} missing units and {hidden.num_columns} hidden, row {row}"
        other = math.inf if options.listed else hidden.layout.num_bits
        check_enumerable(min(bits.max(), other), max_units, subject, _FALLBACK)


def check_evidence(params: RBM, options: Options, v: ArrayLike, observed: ArrayLike) -> Evidence:
    labels.check_mask("v", v, observed)
    v = check_width(params.layer, v, "v")
    mask, valid = checks.check_mask(observed, v.shape)
    v = check_states(params.layer, v, observed=mask)
    if options.graph is None:
        _check_holes(params, options, mask)
    return Evidence(v, mask, valid)


def _check_possible(frame: CentredModel, rows: MaskedRows, first: int) -> None:
    if (bias := concrete(frame.params.visible_bias)) is None or not np.isneginf(bias).any():
        return
    if (flags := concrete(is_impossible(frame, rows))) is not None and flags.any():
        raise ValueError(
            f"Row {first + flags.argmax()} has probability 0: a known column holds a value whose "
            "bias is -inf. Mark it as missing, or use a finite bias."
        )


def ask_rows(
    question: Question,
    frame: CentredModel,
    options: Options,
    evidence: Evidence,
    seed: Array | None = None,
) -> Any:
    """The answers, with the leading axes of the rows."""
    layer, dtype, mesh = frame.params.layer, frame.offset.dtype, options.mesh

    def ask(piece: Piece, _: Any, given: Array, mask: Array) -> Any:
        states = cast_states(layer, select(mask, given, False), dtype)
        shape = states.values.shape
        mask = xp.broadcast_to(mask, shape) if mask.size > shape[-1] else mask
        if not isinstance(mask, np.ndarray):
            # A bad mask must spoil its row even if it hides every unit.
            fine = evidence.valid[..., None]
            states = states._replace(values=nan_unless(xp.broadcast_to(fine, shape), states.values))
            mask = mask | ~fine
        is_whole = isinstance(given, jax.Array) and given.shape == shape
        split = meshes.split_rows(given if is_whole else states.values, mesh)
        rows = MaskedRows(states, mask)
        if not split.is_in_place:
            rows = meshes.replicated(
                rows._replace(states=meshes.from_first_host(mesh, (rows, seed), states))
            )
        rows = jax.tree.map(lambda x: x.reshape(-1, shape[-1]), rows)
        if not question.is_weight:
            _check_possible(frame, rows, piece.first)
        seeds = None if seed is None else random.for_rows(seed, piece.numbers).reshape(-1, 2)
        if not piece.count:  # One made-up row shows the answer's shape.
            rows = jax.tree.map(
                lambda x: np.ones((1, shape[-1]), x.dtype) * (x.dtype == bool), rows
            )
            seeds = None if seed is None else seed[None]
        found = answer_rows(question, frame, options, rows, seeds=seeds, split=split, bar=piece.bar)
        found = found if piece.count else jax.tree.map(lambda x: x[:0], found)
        return jax.tree.map(lambda x: x.reshape(piece.shape + x.shape[1:]), found)

    width = max(layer.num_features, question.size)
    context = question, frame, seed
    return map_rows(ask, context, *evidence[:2], width=width, terms=None, progress=options.progress)


def has_evidence(v: Any, observed: Any) -> bool:
    if (v is None) != (observed is None):
        raise ValueError("v and observed go together. Pass both, as in observed=~np.isnan(v).")
    return v is not None


def ask(
    question: Question,
    frame: CentredModel,
    options: Options,
    v: ArrayLike | None,
    observed: ArrayLike | None,
    seed: Array | None = None,
) -> Any:
    """The answer for the whole model, or for each row of `v` given its known columns."""
    if v is None:
        return question.answer(nothing_known(frame, options, seed))
    return ask_rows(
        question, frame, options, check_evidence(frame.params, options, v, observed), seed
    )
