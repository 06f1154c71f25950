"""The probability of visible states, whole or in part, and of the units that are missing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jrbm._base import (
    AnyArray,
    ArrayLike,
    as_array,
    checks,
    concrete,
    first_index,
    meshes,
    nan_unless,
)
from jrbm._exact.door import Sum, check_enumerable, check_size, prepare
from jrbm._exact.holes import sum_out_holes
from jrbm._layers import check_features, check_states, check_width, to_features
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


def _check_holes(
    params: RBM, v: ArrayLike, observed: ArrayLike, max_units: int
) -> tuple[jax.Array, AnyArray]:
    """States with 0 at their holes, and a mask with one row or one for each state."""
    layer, num_hidden = params.layer, len(params.hidden_bias)
    v = check_width(layer, v, "v")
    mask, valid = checks.check_mask(observed, v.shape)
    v = check_states(layer, checks.select(mask, v, False), params.weights.dtype)
    if mask.size > layer.num_columns:
        mask = (np if isinstance(mask, np.ndarray) else jnp).broadcast_to(mask, v.shape)
    fallback = "use gibbs(observed=...) to draw the missing units"
    if not isinstance(mask, np.ndarray):
        remedy = f"close over a concrete mask, so that its holes can be counted, or {fallback}"
        check_size(params, max_units, remedy, "With a traced mask, a")
        # A bad mask must spoil its row even if it hides every unit.
        valid = valid[..., None]
        return nan_unless(jnp.broadcast_to(valid, v.shape), v), mask | ~valid
    if mask.size:
        bits = layer.missing_bits(np.atleast_2d(mask))
        is_worst = bits == bits.max()
        count, row = (~np.atleast_2d(mask)[is_worst][0]).sum(), first_index(is_worst)
        subject = f"With {count} missing units and {num_hidden} hidden, row {row.strip('[]')}"
        check_enumerable(min(bits.max(), num_hidden), max_units, subject, fallback)
    return v, mask


def _by_row(total: Sum, given: Any, v: jax.Array, mask: AnyArray, *, fill: bool) -> jax.Array:
    """`v` holds the features of the states as `given`, which show best how the batch is sharded."""
    is_whole = isinstance(given, jax.Array) and given.shape[:-1] == v.shape[:-1]
    split = meshes.split_rows(given if is_whole else v, total.options.mesh)
    table = (v, mask) if split.is_in_place else meshes.replicated((v, mask))
    rows, masks = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), table)
    answers = sum_out_holes(total.params, rows, masks, total.options, fill=fill, split=split)
    # Going through `v` also gives the result the sharding of its rows.
    spoilt = jnp.isnan(v).any(-1, keepdims=fill)
    return nan_unless(~spoilt, answers.reshape(v.shape if fill else v.shape[:-1]))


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
    total, frame = prepare(params, max_units, alternative, mesh, progress=progress)
    params, given = frame.params, v
    if observed is None:
        v = check_features(params.layer, v, params.weights.dtype)
    else:
        v, observed = _check_holes(params, v, observed, max_units)
        v = to_features(params.layer, v)
    log_z = total.log_z() if log_z is None else _check_log_z(log_z, params) - frame.offset
    if observed is None:
        return log_density(params, frame.enter(v)) - log_z
    return _by_row(total, given, frame.enter(v), observed, fill=False) - log_z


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
    total, frame = prepare(params, max_units, None, mesh, progress=progress)
    layer, given = frame.params.layer, v
    v, mask = _check_holes(frame.params, v, observed, max_units)
    features = frame.enter(to_features(layer, v))
    filled = frame.means(_by_row(total, given, features, mask, fill=True))
    # The way into the frame and back may round an observed value.
    known = jnp.broadcast_to(layer.spread(mask), filled.shape) & ~jnp.isnan(filled)
    return jnp.where(known, to_features(jax.tree.map(jnp.zeros_like, layer), v), filled)
