"""The pairwise couplings that a model's hidden units induce between its visible features.

Summing `h` out leaves `Σ normaliser(c + φ·W)` in the log weight of `v`. Its Hessian in `φ` is

    J(v) = W · Cov(h | v) · Wᵀ
"""

import numpy as np
from jax.typing import DTypeLike

from jrbm.layers.standardisation import to_features
from jrbm.model.checks import check_params
from jrbm.model.data import Dataset, MaskedRows, check_dataset, reduce_dataset, where_the_rows_are
from jrbm.model.energies import hidden_input
from jrbm.model.rbm import RBM
from jrbm.model.rows import check_rows
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import dot
from jrbm.runtime.public import public_function

# The matrix and the copies that are made of it take about this many bytes for each entry.
_BYTES_PER_COUPLING = 24


@public_function
def couplings(params: RBM, v: ArrayLike | None = None) -> Array:
    """The Hessian of `Σ normaliser(c + φ·W)` in `φ`, averaged over the rows of `v`.

    It is the model's nearest pairwise one around those rows. For Gaussian hidden units it is
    `W·Wᵀ`, and needs no `v`.

    Args:
        params: The model, of any size.
        v: Visible states, shaped `(..., columns)`.

    Returns:
        A symmetric matrix, shaped `(features, features)`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25], hidden=jrbm.Gaussian(2))
        >>> print(jrbm.couplings(model)[0, 1])
        -5.5
    """
    params = check_params(params)
    size = params.layer.num_features
    remedy = "Use a model of fewer columns."
    check_memory(_BYTES_PER_COUPLING * size**2, f"A {size}×{size} matrix", remedy)
    if v is None:
        if not params.hidden_layer.layout.is_linear:
            raise ValueError(
                f"The couplings of {params.hidden_layer} hidden units depend on the state. Pass v, "
                "the rows to average over, such as the training data."
            )
        v = np.zeros(params.layer.num_columns, np.uint8)
    if getattr(v, "ndim", None) != 2:
        v = check_rows(params, v).states.reshape(-1, params.layer.num_columns)
    return _mean_hessian(params, check_dataset(params, v, name="v"), params.weights.dtype)


@where_the_rows_are
def _mean_hessian(params: RBM, data: Dataset, dtype: DTypeLike) -> Array:
    hidden = params.hidden_layer
    # Given v, the only hidden features that are related are the categories of one unit.
    units = hidden.layout.spread(np.arange(hidden.num_columns))
    are_rivals = (units[:, None] == units[None]) & ~np.eye(len(units), dtype=bool)

    def covariance(rows: MaskedRows, weights: Array) -> Array:
        """Returns the weighted sum of `Cov(h | v)` over some rows."""
        inputs = hidden_input(params, to_features(params.layer, rows.states))
        variances = xp.diag(dot(weights, hidden.variance(inputs)))
        if not are_rivals.any():
            return variances
        means = hidden.mean(inputs)
        return xp.where(are_rivals, -dot(means.T * weights[None], means), variances)

    mean_covariance = reduce_dataset(data, dtype, covariance)
    hessian = dot(dot(params.weights, mean_covariance), params.weights.T)
    is_valid = data.valid & ~xp.isnan(params.hidden_bias).any()
    return nan_unless(is_valid, (hessian + hessian.T) / 2)
