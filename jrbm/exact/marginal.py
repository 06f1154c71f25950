"""The probability of visible states, whole or in part, and the means that go with them."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact.enumeration.sums import Options
from jrbm.exact.evidence import ask, ask_rows, check_evidence
from jrbm.exact.given import ConditionedModel, nothing_known
from jrbm.exact.rows import Question, answer_rows
from jrbm.exact.solver import MAX_UNITS, choose_graph, prepare
from jrbm.layers.standardisation import to_features
from jrbm.layers.states import check_states
from jrbm.model import precision
from jrbm.model.centring import CentredLayer, CentredModel, recentre
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.data import MaskedRows
from jrbm.model.energies import log_density, map_states, means_given_other
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import public_function


def _check_log_z(log_z: ArrayLike, frame: CentredModel) -> Array:
    """That of the recentred model."""
    if hasattr(log_z, "log_z"):
        raise ValueError("log_z must be a number. From an Estimate, pass estimate.log_z.")
    array = to_host(as_array(log_z, "log_z"))
    if array.ndim:
        raise ValueError(f"log_z has shape {array.shape}, but must be one number, for one model.")
    if xp.is_host(array) and not np.isfinite(array):
        raise ValueError(f"log_z is {array}, but must be finite. Get it from log_partition.")
    given = array.astype(frame.offset.dtype)
    valid = precision.check_resolved(given, "log_z is", "leave log_z out, so that it can cancel")
    return nan_unless(xp.isfinite(given) & valid, given - frame.offset)


def _log_p(side: CentredLayer, log_z: Array, params: RBM, v: Array, _: Any = None) -> Array:
    return log_density(params, side.enter(v)) - log_z


def _log_p_given(log_z: Array, given: ConditionedModel) -> Array:
    return given.log_weight + given.total.log_z() - log_z


def _log_p_question(log_z: Array) -> Question:
    return Question(Partial(_log_p_given, log_z), is_weight=True)


def log_likelihoods(params: RBM, rows: MaskedRows, most_holes: int | None = None) -> Array:
    """`log_marginal` inside a program, for checked rows with no more holes than that."""
    frame, options = recentre(params), Options(graph=choose_graph(params, MAX_UNITS, None))
    log_z = nothing_known(frame, options).total.log_z()
    if rows.observed is None:
        return _log_p(frame.visible, log_z, frame.params, to_features(params.layer, rows.states))
    return answer_rows(_log_p_question(log_z), frame, options, rows, most_holes=most_holes)


@public_function
def log_marginal(
    params: RBM,
    v: ArrayLike,
    *,
    log_z: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact `log p(v) = -F(v) - log Z`, or the log-probability of the observed units alone.

    With Gaussian columns it is a log density, in the data's own units. A binary column may hold
    values between 0 and 1, but the result is a log-probability only at 0 and 1.

    Args:
        params: The model.
        v: Visible states, shaped `(..., columns)`.
        log_z: The model's log Z, if you have it. Then the model may have any size. Beware that a
            constant contributes no gradient: to train, leave it out, or compute it from `params`
            inside the function that you differentiate.
        observed: A boolean mask that broadcasts against `v`. Columns where it is False are summed
            out, whatever `v` holds there. Each row enumerates its holes or the hidden layer,
            whichever has fewer states. A traced mask cannot be counted, so then each row
            enumerates as much as log Z does.
        connections: As in `log_partition`. Then a row may have any number of holes.
        max_units: As in `log_partition`, for log Z and for any row.
        mesh: Devices to share log Z and the rows with holes among. A batch that is already sharded
            needs none: each device sums its own rows.
        progress: As in `log_partition`.

    Returns:
        One value for each state, shaped `(...)`. An impossible state gives -inf.

    Example:
        >>> import jrbm
        >>> import jax.numpy as jnp
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_marginal(model, [1, 0]):.4f}")
        -2.0198
        >>> print(f"{jrbm.log_marginal(model, [1, jnp.nan], observed=[True, False]):.4f}")
        -0.9294
    """
    alternative = "pass log_z= from estimate_log_partition" if log_z is None else None
    sums = max_units, mesh, progress
    frame, options = prepare(params, alternative, *sums)
    log_z = None if log_z is None else _check_log_z(log_z, frame)
    # Bad rows are refused before the long sum.
    if observed is None:
        rows = check_states(frame.params.layer, v)
    else:
        rows = check_evidence(frame.params, options, v, observed)
    valid = precision.check_rows(frame)
    log_z = nan_unless(
        valid, nothing_known(frame, options).total.log_z() if log_z is None else log_z
    )
    if observed is not None:
        return ask_rows(_log_p_question(log_z), frame, options, rows)
    return map_states(Partial(_log_p, frame.visible, log_z), frame.params, rows)


def _free_energy(params: RBM, v: Array, _: Array) -> Array:
    return -log_density(params, v)


@public_function
def free_energy(
    params: RBM,
    v: ArrayLike,
    *,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The energy with `h` summed out: `-F(v) = base(v) + b·φ(v) + Σ normaliser(c + φ(v)·W)`.

    The normaliser of a binary unit is softplus.

    Args:
        params: The model, of any size.
        v: Visible states, shaped `(..., columns)`.
        observed: As in `log_marginal`: the holes are summed out too. So are the other options.

    Returns:
        One value for each state, shaped `(...)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.free_energy(model, [1, 0]):.4f}")
        -1.6343
    """
    if observed is None:
        params = check_params(params)
        return map_states(Partial(_free_energy), params, check_states(params.layer, v))
    sums = max_units, mesh, progress
    frame, options = prepare(params, None, *sums)
    question = _log_p_question(nan_unless(precision.check_rows(frame), -frame.offset))
    return -ask(question, frame, options, v, observed)


def _visible_means(given: ConditionedModel) -> Array:
    return given.visible.means(given.total.log_z_and_gradient()[1].visible_bias)


def _hidden_means(given: ConditionedModel) -> Array:
    return given.hidden.means(given.total.log_z_and_gradient()[1].hidden_bias)


@public_function
def hidden_mean(
    params: RBM,
    v: ArrayLike,
    *,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The mean of each hidden feature given `v`. For a binary unit it is `sigmoid(c + φ(v)·W)`.

    With `observed` it is given the known columns alone. The options are those of `log_marginal`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.hidden_mean(model, [1, 0])[0]:.4f}")
        0.6225
    """
    if observed is None:
        params = with_resolved_units(check_params(params), "hidden")
        return map_states(Partial(means_given_other), params, check_states(params.layer, v))
    sums = max_units, mesh, progress
    frame, options = prepare(params, None, *sums, results=("hidden",))
    question = Question(Partial(_hidden_means), len(frame.params.hidden_bias))
    return ask(question, frame, options, v, observed)


@public_function
def impute(
    params: RBM,
    v: ArrayLike,
    observed: ArrayLike,
    *,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact mean of each feature given the observed columns, which keep their values.

    It needs no log Z, so a few holes in a model of any size are exact. The arguments are those of
    `log_marginal`.

    Example:
        >>> import jrbm
        >>> import jax.numpy as jnp
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.impute(model, [1, jnp.nan], [True, False])[1]:.4f}")
        0.6639
    """
    sums = max_units, mesh, progress
    frame, options = prepare(params, None, *sums, results=("visible",))
    question = Question(Partial(_visible_means), len(frame.params.visible_bias))
    return ask_rows(question, frame, options, check_evidence(frame.params, options, v, observed))
