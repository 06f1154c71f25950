"""The probability of visible states, whole or in part, and of the units that are missing."""

import jax
import jax.numpy as jnp
import numpy as np

from jrbm import _enumerate
from jrbm._checks import (
    AnyArray,
    ArrayLike,
    as_array,
    check_mask,
    check_states,
    check_width,
    concrete,
    first_index,
    nan_unless,
    select,
)
from jrbm._enumerate import Options, check_enumerable, check_model_size
from jrbm._mesh import replicated
from jrbm._missing import sum_out_holes
from jrbm._model import check_visible, log_weight
from jrbm._params import RBM, check_params, flip, flip_saturated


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
    """States with 0 at their holes, and a mask with one row or with one for each state."""
    num_visible, num_hidden = params.weights.shape
    v = check_width(v, num_visible, "v")
    mask, valid = check_mask(observed, v.shape)
    v = check_states(select(mask, v, False), num_visible, params.weights.dtype)
    if mask.size > num_visible:
        mask = (np if isinstance(mask, np.ndarray) else jnp).broadcast_to(mask, v.shape)
    fallback = "use gibbs(observed=...) to draw the missing units"
    if not isinstance(mask, np.ndarray):
        subject = f"With a traced mask, a {num_visible}×{num_hidden} model"
        remedy = f"close over a concrete mask, so that its holes can be counted, or {fallback}"
        check_enumerable(min(num_visible, num_hidden), max_units, subject, remedy)
        # A bad mask must spoil its row even if it hides every unit.
        valid = valid[..., None]
        v = nan_unless(jnp.broadcast_to(valid, v.shape), v)
        mask = mask | ~valid
    elif mask.size:
        holes = np.atleast_1d(num_visible - mask.sum(-1))
        worst = int(holes.max())
        row = first_index(holes == worst)
        subject = f"With {worst} missing units and {num_hidden} hidden, row {row.strip('[]')}"
        check_enumerable(min(worst, num_hidden), max_units, subject, fallback)
    return v, mask


def _by_row(
    params: RBM, v: jax.Array, mask: AnyArray, *, fill: bool, progress: bool | None
) -> jax.Array:
    rows, masks = replicated(v).reshape(-1, v.shape[-1]), replicated(mask).reshape(-1, v.shape[-1])
    answers = sum_out_holes(replicated(params), rows, masks, fill=fill, progress=progress)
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
    progress: bool | None = None,
) -> jax.Array:
    """The exact `log p(v) = -F(v) - log Z`, or the log-probability of the observed units alone.

    Values between 0 and 1 are accepted, but the result is a log-probability only at 0 and 1.

    Args:
        params: The model.
        v: Visible states, shaped `(..., V)`.
        log_z: The model's log Z, if you have it. Then the model may have any size. Beware that a
            constant contributes no gradient: to train, leave it out, or compute it from `params`
            inside the function that you differentiate.
        observed: A boolean mask that broadcasts against `v`. Units where it is False are summed
            out, whatever `v` holds there. Each row enumerates the smaller of its missing units and
            the hidden layer. A traced mask cannot be counted, so then each row enumerates the
            model's smaller layer.
        max_units: The most units to enumerate, for log Z and for any row.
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
    if observed is None:
        params, v = check_visible(params, v)
    else:
        params = check_params(params)
        v, observed = _check_holes(params, v, observed, max_units)
    if log_z is None:
        check_model_size(params, max_units, "pass log_z= from estimate_log_partition")
        params, flips = flip_saturated(params)
        v, log_z = flip(v, flips.visible), _enumerate.log_z(params, Options(progress=progress))
    else:
        log_z = _check_log_z(log_z, params)
        if observed is not None:
            params, flips = flip_saturated(params)
            v, log_z = flip(v, flips.visible), log_z - flips.offset
    if observed is None:
        return log_weight(params, v) - log_z
    return _by_row(params, v, observed, fill=False, progress=progress) - log_z


def impute(
    params: RBM,
    v: ArrayLike,
    observed: ArrayLike,
    *,
    max_units: int = 32,
    progress: bool | None = None,
) -> jax.Array:
    """The exact `p(v_i = 1 | the observed units)` for each unit. Observed units keep their values.

    It needs no log Z, so a few holes in a model of any size are exact. The arguments are those of
    `log_marginal`.

    Example:
        >>> import jrbm
        >>> import jax.numpy as jnp
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.impute(model, [1, jnp.nan], [True, False])[1]:.4f}")
        0.6639
    """
    params = check_params(params)
    v, mask = _check_holes(params, v, observed, max_units)
    params, flips = flip_saturated(params)
    filled = flip(
        _by_row(params, flip(v, flips.visible), mask, fill=True, progress=progress), flips.visible
    )
    # Flipping twice rounds a value between 0 and 1.
    return jnp.where(jnp.broadcast_to(mask, v.shape) & ~jnp.isnan(filled), v, filled)
