"""The log probabilities of visible rows, whole or with holes, behind the functions of core.py.

For a whole row, `log p(v) = -F(v) - log Z`. For a row with holes, the weight of its known columns
is a sum over the holes too: the log Z of the smaller model that conditioning on them leaves.

Here `F` is the free energy. Most functions take a `CentredModel`, which has the user's distribution
but no huge bias. Its log weights and its log Z are the user's less `model.offset`, which cancels.
"""

import numpy as np
from jax.tree_util import Partial

from jrbm.exact.conditioning import ConditionedModel
from jrbm.exact.evidence import ask_rows
from jrbm.exact.options import Options
from jrbm.exact.rows import Question, answer_rows
from jrbm.exact.solver import choose_solver
from jrbm.layers.standardisation import to_features
from jrbm.model import precision
from jrbm.model.centring import CentredModel, recentre
from jrbm.model.data import MaskedRows
from jrbm.model.energies import log_base, log_density, map_states
from jrbm.model.rbm import RBM
from jrbm.model.rows import CheckedRows, check_rows
from jrbm.runtime import checks, labels, xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete, select, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit


def free_energies(params: RBM, v: ArrayLike) -> Array:
    """Returns `F(v)` for each whole row that a user passed, under a checked model."""
    return map_states(Partial(_free_energy), params, check_rows(params, v).states)


def _free_energy(params: RBM, v: Array, row_numbers: Array) -> Array:
    return -log_density(params, v)


def log_probabilities(
    model: CentredModel, rows: CheckedRows, log_z: Array, options: Options
) -> Array:
    """Returns the log weight of each row's known columns, less `log_z`, in the centred model.

    With the centred model's own log Z, that is the log probability of those columns.
    """
    log_z = nan_unless(precision.check_row_precision(model), log_z)
    if rows.mask is None:
        function = Partial(log_p_of_whole_rows, model, log_z)
        return map_states(function, model.params, rows.states)
    question = Question(Partial(_log_p_of_known_columns, log_z), is_log_weight=True)
    return ask_rows(question, model, options, rows)


def log_p_of_whole_rows(
    model: CentredModel, log_z: Array, params: RBM, v: Array, row_numbers: Array | None = None
) -> Array:
    """Returns the same for the user's standard features `v`. It is for `map_states`."""
    base = log_base(params.layer, model.visible.to_centred(v))
    return base + model.centred_log_weight(v) - log_z


def _log_p_of_known_columns(log_z: Array, conditioned: ConditionedModel) -> Array:
    """Adds one row's terms in its known columns alone to the log of the sum over all else."""
    return conditioned.known_log_weight + conditioned.solver.log_z() - log_z


def log_likelihoods(params: RBM, rows: MaskedRows, most_holes: int | None = None) -> Array:
    """Returns `log p` of each row, for a checked model and checked rows inside a program.

    No row may have more than `most_holes` holes. With None, any may have any number.
    """
    model = recentre(params)
    options = Options()
    log_z = choose_solver(model, options).log_z()
    if rows.observed is None:
        v = to_features(params.layer, rows.states)
        return log_p_of_whole_rows(model, log_z, model.params, v)
    question = Question(Partial(_log_p_of_known_columns, log_z), is_log_weight=True)
    return answer_rows(question, model, options, rows, most_holes=most_holes)


def check_given(
    v: ArrayLike, rows: CheckedRows, given: ArrayLike, log_z: ArrayLike | None
) -> CheckedRows:
    """Returns `rows` with only the columns known that are also `given`. `v` is the user's rows."""
    if log_z is not None:
        raise ValueError("log Z cancels from a conditional probability. Leave log_z out, or given.")
    labels.check_mask("v", v, given, "given")
    mask, valid = checks.check_mask(given, rows.states.shape, name="given")
    if rows.mask is not None:
        checks.check_broadcast(observed=rows.mask.shape, given=mask.shape)
        mask = select(rows.mask, mask, False)
        valid = select(xp.asarray(rows.valid), xp.asarray(valid), False)
    return CheckedRows(rows.states, mask, valid)


def log_conditionals(
    model: CentredModel, rows: CheckedRows, condition: CheckedRows, options: Options
) -> Array:
    """Returns `log p(known columns | those of the condition)`, as a ratio of two weights."""
    zero = np.zeros((), model.offset.dtype)
    of_known = log_probabilities(model, rows, zero, options)
    of_condition = log_probabilities(model, condition, zero, options)
    return log_ratio(of_known, of_condition)


@host_or_jit
def log_ratio(of_known: Array, of_condition: Array) -> Array:
    """Returns the first log weight less the second, and raises if the second is impossible."""
    weights = concrete(of_condition)
    if weights is not None and np.isneginf(weights).any():
        raise ValueError(
            f"What is given in row {np.isneginf(weights).argmax()} has probability 0: a column "
            "holds a value whose bias is -inf. Leave it out of given, or use a finite bias."
        )
    remedy = "leave out rows that lie so far from the model"
    valid = precision.check_resolved(of_condition, "The log weight of what is given is", remedy)
    rank = max(of_known.ndim, of_condition.ndim)
    of_known = of_known.reshape((1,) * (rank - of_known.ndim) + of_known.shape)
    return of_known - nan_unless(valid, of_condition)


def centred_log_z(model: CentredModel, log_z: ArrayLike) -> Array:
    """Checks a log Z that a user passed, and returns that of the centred model."""
    if hasattr(log_z, "log_z"):
        raise ValueError("log_z must be a number. From an Estimate, pass estimate.log_z.")
    array = to_host(as_array(log_z, "log_z"))
    if array.ndim:
        raise ValueError(f"log_z has shape {array.shape}, but must be one number, for one model.")
    if xp.is_host(array) and not xp.isfinite(array):
        raise ValueError(f"log_z is {array}, but must be finite. Get it from log_partition.")
    array = array.astype(model.offset.dtype)
    valid = precision.check_resolved(array, "log_z is", "leave log_z out, so that it can cancel")
    return nan_unless(xp.isfinite(array) & valid, array - model.offset)
