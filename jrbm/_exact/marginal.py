"""The probability of visible states, whole or in part, and of the units that are missing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jrbm._base import AnyArray, ArrayLike, as_array, concrete, nan_unless
from jrbm._exact.door import prepare
from jrbm._exact.evidence import ask_rows, check_evidence
from jrbm._exact.questions import HiddenMeans, LogWeight, Means
from jrbm._layers import check_states, map_features, to_features
from jrbm._model import RBM, Frame, log_density, precision


def _check_log_z(log_z: ArrayLike, frame: Frame) -> jax.Array:
    """That of the recentred model."""
    if hasattr(log_z, "log_z"):
        raise ValueError("log_z must be a number. From an Estimate, pass estimate.log_z.")
    array = as_array(log_z, "log_z")
    if array.ndim:
        raise ValueError(f"log_z has shape {array.shape}, but must be one number, for one model.")
    value = concrete(array)
    if value is not None and not np.isfinite(value):
        raise ValueError(f"log_z is {value}, but must be finite. Get it from log_partition.")
    given = jnp.asarray(array, frame.offset.dtype)
    valid = precision.check_resolved(given, "log_z is", "leave log_z out, so that it can cancel")
    return nan_unless(jnp.isfinite(given) & valid, given - frame.offset)


@jax.jit
def _log_p(frame: Frame, log_z: jax.Array, v: jax.Array) -> jax.Array:
    return log_density(frame.params, frame.enter(v)) - log_z


def log_marginal(
    params: RBM,
    v: ArrayLike,
    *,
    log_z: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    connections: ArrayLike | None = None,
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
    total, frame = prepare(
        params, max_units, alternative, mesh, None, connections, progress=progress
    )
    layer = frame.params.layer
    log_z = None if log_z is None else _check_log_z(log_z, frame)
    # Bad rows are refused before the long sum.
    rows: Any = (
        check_states(layer, v)
        if observed is None
        else check_evidence(total, v, observed, max_units)
    )
    log_z = total.log_z() if log_z is None else log_z
    if (valid := precision.check_rows(frame)) is not True:
        log_z = nan_unless(valid, log_z)
    if observed is not None:
        return ask_rows(LogWeight(), total, frame, rows, lambda x, *_: x - log_z, context=log_z)
    return map_features(lambda _, v: _log_p(frame, log_z, v), (frame, log_z), layer, rows)


def impute(
    params: RBM,
    v: ArrayLike,
    observed: ArrayLike,
    *,
    connections: ArrayLike | None = None,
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
    total, frame = prepare(params, max_units, None, mesh, None, connections, progress=progress)
    layer = frame.params.layer

    def finish(means: jax.Array, states: jax.Array, mask: AnyArray) -> jax.Array:
        # The way into the frame and back may round an observed value.
        known = jnp.broadcast_to(layer.spread(mask), means.shape) & ~jnp.isnan(means)
        given = to_features(jax.tree.map(jnp.zeros_like, layer), states)
        return jnp.where(known, given, frame.means(means))

    return ask_rows(Means(), total, frame, check_evidence(total, v, observed, max_units), finish)


def hidden_mean_given(params: RBM, v: ArrayLike, observed: ArrayLike, max_units: int) -> jax.Array:
    """As `impute`, for the hidden units."""
    total, frame = prepare(params, max_units, None, None, None, None, progress=None)
    evidence = check_evidence(total, v, observed, max_units)
    return ask_rows(HiddenMeans(), total, frame, evidence, lambda h, *_: frame.hidden(h))
