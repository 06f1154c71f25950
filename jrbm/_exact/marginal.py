"""The probability of visible states, whole or in part, and of the units that are missing."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jrbm._base import ArrayLike, as_array, concrete, nan_unless
from jrbm._exact.door import prepare
from jrbm._exact.evidence import ask_rows, check_evidence
from jrbm._exact.questions import LogWeight, Means
from jrbm._layers import check_features, to_features
from jrbm._model import RBM, log_density


def _check_log_z(log_z: ArrayLike, params: RBM) -> jax.Array:
    if hasattr(log_z, "log_z"):
        raise ValueError("log_z must be a number. From an Estimate, pass estimate.log_z.")
    array = as_array(log_z, "log_z")
    if array.ndim:
        raise ValueError(f"log_z has shape {array.shape}, but must be one number, for one model.")
    value = concrete(array)
    if value is not None and not np.isfinite(value):
        raise ValueError(f"log_z is {value}, but must be finite. Get it from log_partition.")
    return nan_unless(jnp.isfinite(array), jnp.asarray(array, params.weights.dtype))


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
    params = frame.params
    log_z = None if log_z is None else _check_log_z(log_z, params) - frame.offset
    if observed is None:
        logs = log_density(
            params, frame.enter(check_features(params.layer, v, params.weights.dtype))
        )
    else:
        logs = ask_rows(LogWeight(), total, frame, check_evidence(total, v, observed, max_units))
    return logs - (total.log_z() if log_z is None else log_z)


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
    layer, evidence = frame.params.layer, check_evidence(total, v, observed, max_units)
    filled = frame.means(ask_rows(Means(), total, frame, evidence))
    # The way into the frame and back may round an observed value.
    known = jnp.broadcast_to(layer.spread(evidence.mask), filled.shape) & ~jnp.isnan(filled)
    return jnp.where(
        known, to_features(jax.tree.map(jnp.zeros_like, layer), evidence.states), filled
    )
