"""A scikit-learn estimator over the library's functions. It needs the `sklearn` extra."""

import warnings
from typing import Any, Self

import jax
import numpy as np

import jrbm
from jrbm import _io
from jrbm._base import checks, import_extra, is_sparse
from jrbm._exact import hidden_mean_given

import_extra("sklearn", "sklearn")

from sklearn import base, utils  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["RBMDensity"]

_LEAST_VALIDATION_ROWS = 10
_MOST_VALIDATION_ROWS = 2000
_BURN_IN_SWEEPS = 1000


def _key(random_state: Any) -> jax.Array:
    return jax.random.key(utils.check_random_state(random_state).randint(2**31 - 1))


class RBMDensity(
    base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, base.DensityMixin, base.BaseEstimator
):
    """A density over the rows of a table, which may mix flags, labels, measurements and holes.

    It takes pandas and polars frames, whose columns it matches by name, and arrays, dense or
    sparse. `Schema.infer` chooses each column's kind.

    Args:
        n_components: The number of hidden units.
        random_state: A seed, or a NumPy `RandomState`.
        num_steps: The number of updates.
        categorical: As in `Schema.infer`.
        ignore: As in `Schema.infer`.
        real: As in `Schema.infer`.
        warp: As in `Schema.infer`. Scores are in the table's own units either way.
        validation_fraction: The share of the rows that is held out to choose the best step.
        max_units: Above 2^max_units states, log Z is estimated and samples come from chains.
        num_sweeps: The budget of that estimate.

    Attributes:
        params_: The model.
        schema_: Its columns.
        history_: The record of its training.
        log_z_: Its log Z.
        estimate_: The `Estimate` that `log_z_` comes from, or None if that is exact.
    """

    def __init__(
        self,
        n_components: int = 16,
        *,
        random_state: Any = None,
        num_steps: int = 3000,
        categorical: Any = (),
        ignore: Any = (),
        real: Any = (),
        warp: bool = True,
        validation_fraction: float = 0.1,
        max_units: int = 30,
        num_sweeps: int = 1_000_000,
    ) -> None:
        self.n_components, self.random_state, self.num_steps = n_components, random_state, num_steps
        self.categorical, self.ignore, self.real, self.warp = categorical, ignore, real, warp
        self.validation_fraction = validation_fraction
        self.max_units, self.num_sweeps = max_units, num_sweeps
