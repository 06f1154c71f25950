"""The door for rows with holes: their checks, and their way to the devices and back."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import (
    ROUNDING,
    AnyArray,
    ArrayLike,
    Piece,
    checks,
    concrete,
    first_index,
    labels,
    map_rows,
    meshes,
    nan_unless,
    per_row,
    random,
)
from jrbm._exact.door import Sum, check_enumerable, check_size
from jrbm._exact.holes import sum_out_holes
from jrbm._exact.questions import LogWeight, Question
from jrbm._layers import cast_states, check_states, check_width, to_features
from jrbm._model import Frame


class Evidence(NamedTuple):
    states: AnyArray  # as the caller passed them
    mask: AnyArray  # a vector, or with leading axes that broadcast against theirs
    valid: Any  # False where a traced mask is neither 0 nor 1


def check_evidence(total: Sum, v: ArrayLike, observed: ArrayLike, max_units: int) -> Evidence:
    labels.check_mask("v", v, observed)
    params = total.params
    layer, num_hidden = params.layer, len(params.hidden_bias)
    v = check_width(layer, v, "v")
    mask, valid = checks.check_mask(observed, v.shape)
    v = check_states(layer, v, observed=mask)
    fallback = "use gibbs(observed=...) to draw the missing units"
    if total.options.graph is None and not isinstance(mask, np.ndarray):
        remedy = f"close over a concrete mask, so that its holes can be counted, or {fallback}"
        check_size(params, max_units, remedy, "With a traced mask, a")
    elif total.options.graph is None and mask.size:
        bits = layer.missing_bits(np.atleast_2d(mask))
        is_worst = bits == bits.max()
        worst = np.atleast_2d(mask)[np.unravel_index(is_worst.argmax(), bits.shape)]
        row = first_index(is_worst).strip("[]")
        subject = f"With {(~worst).sum()} missing units and {num_hidden} hidden, row {row}"
        check_enumerable(min(bits.max(), num_hidden), max_units, subject, fallback)
    return Evidence(v, mask, valid)


def _is_possible(frame: Frame, piece: Piece, v: jax.Array, mask: AnyArray) -> Any:
    """Whether each row's known columns have any probability. If plainly not, it raises."""
    if (bias := concrete(frame.params.visible_bias)) is not None and not np.isneginf(bias).any():
        return True
    known = jnp.broadcast_to(frame.params.layer.spread(mask), v.shape)
    never_on = per_row(jnp.isneginf(frame.params.visible_bias), v)
    impossible = (known & (v > ROUNDING) & never_on).any(-1)
    if (flags := concrete(impossible)) is not None and flags.any():
        raise ValueError(
            f"Row {piece.first + flags.argmax()} has probability 0: a known column holds a value "
            "whose bias is -inf. Mark it as missing, or use a finite bias."
        )
    return ~impossible


def ask_rows(
    question: Question,
    total: Sum,
    frame: Frame,
    evidence: Evidence,
    finish: Callable[[jax.Array, jax.Array, AnyArray], Any],
    key: jax.Array | None = None,
    row_axis: int = 0,
    context: Any = None,
) -> Any:
    """`finish(answers, states, mask)`, where the answers are in the terms of the frame.

    The states have 0 at their holes. `context` is what `finish` closes over.
    """
    params, mesh = total.params, total.options.mesh
    seed = None if key is None else random.make_seeds(key, ())

    def ask(piece: Piece, given: Any, mask: Any) -> Any:
        states = cast_states(params.layer, checks.select(mask, given, False), params.weights.dtype)
        if mask.size > params.layer.num_columns:
            mask = (np if isinstance(mask, np.ndarray) else jnp).broadcast_to(mask, states.shape)
        if not isinstance(mask, np.ndarray):
            # A bad mask must spoil its row even if it hides every unit.
            fine = evidence.valid[..., None]
            states, mask = nan_unless(jnp.broadcast_to(fine, states.shape), states), mask | ~fine
        is_whole = isinstance(given, jax.Array) and given.shape == states.shape
        split = meshes.split_rows(given if is_whole else states, mesh)
        if not split.is_in_place:
            states = meshes.agreed(mesh, (states, mask, seed), states)
        v = frame.enter(to_features(params.layer, states))
        valid = ~jnp.isnan(v).any(-1)
        valid &= question == LogWeight() or _is_possible(frame, piece, v, mask)
        table = (v, mask) if split.is_in_place else meshes.replicated((v, mask))
        rows, masks = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), table)
        seeds = None if seed is None else random.for_rows(seed, piece.numbers).reshape(-1, 2)
        answers = sum_out_holes(
            params, rows, masks, total.options, question, seeds=seeds, split=split, piece=piece
        )
        # Going through `v` also gives the result the sharding of its rows.
        valid = valid.reshape(piece.shape + (1,) * (answers.ndim - 1))
        answers = nan_unless(valid, answers.reshape(piece.shape + answers.shape[1:]))
        return finish(answers, states, mask)

    return map_rows(
        ask,
        (params, frame, seed, context),
        *evidence[:2],
        width=max(len(params.visible_bias), math.prod(question.shape(params))),
        # Padding would all fall to a mesh's last devices.
        padding="skipped" if mesh is None else "none",
        row_axis=row_axis,
        progress=total.options.progress,
    )
