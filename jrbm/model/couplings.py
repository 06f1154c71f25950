"""The pairwise couplings that a model's hidden units induce between its visible features."""

import jax
import numpy as np

from jrbm.layers.states import check_width
from jrbm.model.checks import check_params
from jrbm.model.data import Dataset, MaskedRows, check_data, fold_rows
from jrbm.model.energies import hidden_input
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, public_function
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import dot


@host_or_jit
def _mean_hessian(params: RBM, data: Dataset) -> Array:
    layer, zeros = params.hidden_layer, xp.zeros_like(params.visible_bias)
    units = layer.layout.spread(np.arange(layer.num_columns))
    # Given v, the only hidden features that are related are the categories of one unit.
    are_rivals = (units[:, None] == units) & ~np.eye(len(units), dtype=bool)

    def covariance(rows: MaskedRows, weights: Array) -> Array:
        inputs = hidden_input(params, rows.features(params.layer, zeros))
        own = xp.diag(dot(weights, layer.variance(inputs)))
        if not are_rivals.any():
            return own
        means = layer.mean(inputs)
        return xp.where(are_rivals, -dot(means.T * weights[None], means), own)

    found = dot(dot(params.weights, fold_rows(data, zeros.dtype, covariance)), params.weights.T)
    return nan_unless(data.valid & ~xp.isnan(params.hidden_bias).any(), (found + found.T) / 2)


@public_function
def couplings(params: RBM, v: ArrayLike | None = None) -> jax.Array:
    """The Hessian of `Σ normaliser(c + φ·W)` in `φ`, averaged over the rows of `v`.

    It is shaped `(features, features)`, and is the model's nearest pairwise one around those rows.
    For Gaussian hidden units it is `W·Wᵀ`, and needs no `v`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25], hidden=jrbm.Gaussian(2))
        >>> print(jrbm.couplings(model)[0, 1])
        -5.5
    """
    params = check_params(params)
    layer, size = params.layer, len(params.weights)
    check_memory(24 * size**2, f"A {size}×{size} matrix", "Use a model of fewer columns.")
    if v is None:
        if not params.hidden_layer.layout.is_linear:
            raise ValueError(
                f"The couplings of {params.hidden_layer} hidden units depend on the state. Pass v, "
                "the rows to average over, such as the training data."
            )
        v = np.zeros(layer.num_columns, np.uint8)
    rows = check_width(layer, v, "v")
    rows = rows if rows.ndim == 2 else rows.reshape(-1, layer.num_columns)
    return _mean_hessian(params, check_data(layer, params.weights.dtype, rows, None, None, "v"))
