"""The probability of visible states."""

import jax
import jax.numpy as jnp
import numpy as np

from jrbm import _enumerate
from jrbm._checks import ArrayLike, as_array, concrete, nan_unless
from jrbm._enumerate import Options, check_model_size
from jrbm._model import check_visible, log_weight
from jrbm._params import RBM, flip, flip_saturated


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
    max_units: int = 32,
    progress: bool | None = None,
) -> jax.Array:
    """The exact `log p(v) = -F(v) - log Z`."""
    params, v = check_visible(params, v)
    if log_z is not None:
        return log_weight(params, v) - _check_log_z(log_z, params)
    check_model_size(params, max_units, "pass log_z= from estimate_log_partition")
    params, flips = flip_saturated(params)
    log_z = _enumerate.log_z(params, Options(progress=progress))
    return log_weight(params, flip(v, flips.visible)) - log_z
