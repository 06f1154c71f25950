"""The door for rows with holes: their checks, and their way to the devices and back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import (
    ROUNDING,
    AnyArray,
    ArrayLike,
    checks,
    concrete,
    first_index,
    meshes,
    nan_unless,
    per_row,
    random,
)
from jrbm._exact.door import Sum, check_enumerable, check_size
from jrbm._exact.holes import sum_out_holes
from jrbm._exact.questions import LogWeight, Question
from jrbm._layers import check_states, check_width, to_features
from jrbm._model import Frame


class Evidence(NamedTuple):
    states: jax.Array  # with 0 at their holes
    mask: AnyArray  # with one row, or one for each state
    given: Any  # the states as the caller passed them, which show best how they are sharded


def check_evidence(total: Sum, v: ArrayLike, observed: ArrayLike, max_units: int) -> Evidence:
    params, given = total.params, v
    layer, num_hidden = params.layer, len(params.hidden_bias)
    v = check_width(layer, v, "v")
    mask, valid = checks.check_mask(observed, v.shape)
    v = check_states(layer, checks.select(mask, v, False), params.weights.dtype)
    if mask.size > layer.num_columns:
        mask = (np if isinstance(mask, np.ndarray) else jnp).broadcast_to(mask, v.shape)
    fallback = "use gibbs(observed=...) to draw the missing units"
    if not isinstance(mask, np.ndarray):
        remedy = f"close over a concrete mask, so that its holes can be counted, or {fallback}"
        if total.options.graph is None:
            check_size(params, max_units, remedy, "With a traced mask, a")
        # A bad mask must spoil its row even if it hides every unit.
        valid = valid[..., None]
        return Evidence(nan_unless(jnp.broadcast_to(valid, v.shape), v), mask | ~valid, given)
    if mask.size and total.options.graph is None:
        bits = layer.missing_bits(np.atleast_2d(mask))
        is_worst = bits == bits.max()
        count, row = (~np.atleast_2d(mask)[is_worst][0]).sum(), first_index(is_worst)
        subject = f"With {count} missing units and {num_hidden} hidden, row {row.strip('[]')}"
        check_enumerable(min(bits.max(), num_hidden), max_units, subject, fallback)
    return Evidence(v, mask, given)


def _is_possible(frame: Frame, evidence: Evidence, v: jax.Array) -> Any:
    """Whether each row's known columns have any probability. If plainly not, it raises."""
    never_on = jnp.isneginf(frame.params.visible_bias)
    if (flags := concrete(never_on)) is not None and not flags.any():
        return True
    known = jnp.broadcast_to(frame.params.layer.spread(evidence.mask), v.shape)
    impossible = (known & (v > ROUNDING) & per_row(never_on, v)).any(-1)
    if (flags := concrete(impossible)) is not None and flags.any():
        raise ValueError(
            f"Row {first_index(np.atleast_1d(flags)).strip('[]')} has probability 0: a known "
            "column holds a value whose bias is -inf. Mark it as missing, or use a finite bias."
        )
    return ~impossible


def ask_rows(
    question: Question, total: Sum, frame: Frame, evidence: Evidence, key: jax.Array | None = None
) -> jax.Array:
    """Each row's answer, in the terms of the frame."""
    states, mask, given = evidence
    v, batch = frame.enter(to_features(total.params.layer, states)), states.shape[:-1]
    valid = ~jnp.isnan(v).any(-1) & (question == LogWeight() or _is_possible(frame, evidence, v))
    is_whole = isinstance(given, jax.Array) and given.shape == states.shape
    split = meshes.split_rows(given if is_whole else v, total.options.mesh)
    table = (v, mask) if split.is_in_place else meshes.replicated((v, mask))
    rows, masks = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), table)
    seeds = None if key is None else random.make_seeds(key, (len(rows),))
    answers = sum_out_holes(
        total.params, rows, masks, total.options, question, seeds=seeds, split=split
    )
    # Going through `v` also gives the result the sharding of its rows.
    valid = valid.reshape(batch + (1,) * (answers.ndim - 1))
    return nan_unless(valid, answers.reshape(batch + answers.shape[1:]))
