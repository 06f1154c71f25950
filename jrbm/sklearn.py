"""A scikit-learn estimator over the library's functions. It needs the `sklearn` extra."""

import warnings
from typing import Any, Self

import jax
import numpy as np

import jrbm
from jrbm import _io
from jrbm._base import checks, dense, import_extra, is_sparse
from jrbm._layers import to_states

import_extra("sklearn", "sklearn")

from sklearn import base, utils  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["RBMDensity"]

_BURN_IN_SWEEPS = 1000


def _key(random_state: Any) -> jax.Array:
    return jax.random.key(utils.check_random_state(random_state).randint(2**31 - 1))


class RBMDensity(
    base.ClassNamePrefixFeaturesOutMixin,
    base.TransformerMixin,
    base.DensityMixin,
    base.BaseEstimator,
):
    """A density over the rows of a table, which may mix flags, labels, measurements and holes.

    It takes pandas and polars frames, whose columns it matches by name, and arrays, dense or
    sparse. `Schema.infer` chooses each column's kind.

    Args:
        n_components: The number of hidden units.
        random_state: A seed, or a NumPy `RandomState`.
        num_steps: The number of updates.
        gibbs_steps: As in `fit`.
        categorical: As in `Schema.infer`.
        ignore: As in `Schema.infer`.
        real: As in `Schema.infer`.
        warp: As in `Schema.infer`. Scores are in the table's own units either way.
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
        gibbs_steps: int | None = 3,
        categorical: Any = (),
        ignore: Any = (),
        real: Any = (),
        warp: bool = True,
        max_units: int = 30,
        num_sweeps: int = 1_000_000,
    ) -> None:
        self.n_components, self.random_state = n_components, random_state
        self.num_steps, self.gibbs_steps = num_steps, gibbs_steps
        self.categorical, self.ignore, self.real, self.warp = categorical, ignore, real, warp
        self.max_units, self.num_sweeps = max_units, num_sweeps

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _table(self, X: Any, reset: bool = False) -> Any:
        """A frame as it is, if it is matched by name. Otherwise a checked array."""
        if not reset:
            check_is_fitted(self)
        if _io.library_of(X) != "numpy" and (reset or self._by_name_):
            return validate_data(self, X, skip_check_array=True) if reset else X
        if not reset and self._by_name_:
            raise ValueError(
                "The model was fitted on a data frame, and matches columns by name. Pass a frame "
                f"with the columns {list(self.schema_.names[:20])}."
            )
        X = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite="allow-nan")
        return X.toarray() if is_sparse(X) and np.isnan(X.data).any() else X

    def _encode(self, table: Any) -> tuple[Any, np.ndarray | None]:
        if _io.stays_sparse(self.schema_, table):
            return table, None
        v, observed = self.schema_.encode(table)
        return v, None if observed.all() else observed

    def fit(self, X: Any, y: Any = None) -> Self:
        """Trains on the rows of `X`, holes and all. `y` is ignored."""
        table, keys = self._table(X, reset=True), jax.random.split(_key(self.random_state), 3)
        size = checks.check_count(self.n_components, "n_components")
        self._by_name_ = _io.library_of(table) != "numpy"
        kinds = {"categorical": self.categorical, "ignore": self.ignore, "real": self.real}
        self.schema_ = jrbm.Schema.infer(table, warp=self.warp and not is_sparse(table), **kinds)
        layer, (v, observed) = self.schema_.layer, self._encode(table)
        start = jrbm.init(keys[0], layer, size, data=v, observed=observed)
        steps: dict[str, Any] = {"num_steps": self.num_steps, "gibbs_steps": self.gibbs_steps}
        result = jrbm.fit(keys[1], start, v, observed=observed, **steps)
        self.params_, self.history_, self._n_features_out = result.params, result.history, size
        self._chains_, self.estimate_ = result.state.chains, None
        if min(size, layer.layout.num_bits) <= self.max_units:
            self.log_z_ = float(jrbm.log_partition(self.params_, max_units=self.max_units))
        else:
            self.estimate_ = jrbm.estimate_log_partition(
                keys[2], self.params_, data=v, observed=observed, num_sweeps=self.num_sweeps
            )
            self.log_z_ = float(self.estimate_.log_z)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-likelihood of each row's known cells. It warns if log Z is in doubt."""
        v, observed = self._encode(table := self._table(X))
        if self.estimate_ is not None and not self.estimate_.reliable:
            warnings.warn(
                f"These scores rest on an unreliable estimate: {self.estimate_}. Raise num_sweeps, "
                "or lower n_components to max_units.",
                RuntimeWarning,
                stacklevel=2,
            )
        log_p = jrbm.log_marginal(
            self.params_, v, log_z=self.log_z_, observed=observed, max_units=self.max_units
        )
        return np.asarray(log_p, float) + self.schema_.log_jacobian(table)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def transform(self, X: Any) -> np.ndarray:
        """The mean of each hidden unit, given each row's known cells."""
        v, observed = self._encode(self._table(X))
        means = jrbm.hidden_mean(self.params_, v, observed=observed, max_units=self.max_units)
        return np.asarray(means, float)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """New rows, in a table like the one it was fitted on. The default seed is the estimator's.

        Where log Z is exact, so are they. Otherwise they are Gibbs chains that go on from training.
        """
        check_is_fitted(self)
        key = _key(self.random_state if random_state is None else random_state)
        count = checks.check_count(n_samples, "n_samples")
        if self.estimate_ is None:
            return self.schema_.decode(
                jrbm.sample(key, self.params_, count, max_units=self.max_units)
            )
        assert self._chains_ is not None
        chains = np.asarray(to_states(self.params_.layer, self._chains_))
        starts = chains[np.arange(count) % len(chains)]
        return self.schema_.decode(jrbm.gibbs(key, self.params_, starts, num_steps=_BURN_IN_SWEEPS))

    def impute(self, X: Any) -> Any:
        """A copy of `X` with its holes filled, each by its likeliest label or its exact mean.

        The mean of a warped column is taken on its warped scale, as a geometric mean is.
        """
        table = dense(self._table(X))
        means = jrbm.impute(self.params_, *self.schema_.encode(table), max_units=self.max_units)
        filled = _io.fill(self.schema_, table, means)
        return filled if self._by_name_ else _io.like(X, filled)

    def predict_column(self, X: Any, column: Any) -> np.ndarray:
        """The probability of each of `schema_.labels(column)`, given each row's other cells.

        The column's own values are ignored, and a frame need not have it.
        """
        table = self._table(X)
        if not (labels := self.schema_.labels(column)):
            raise ValueError(
                f"Column {column!r} is a measurement, and has no classes. Use impute for its mean, "
                "or name it in categorical=."
            )
        rows = _io.encode_without(self.schema_, table, column)
        means = np.asarray(jrbm.impute(self.params_, *rows, max_units=self.max_units), float)
        parts = np.split(means, np.cumsum(self.schema_.layer.layout.widths), axis=1)
        means = parts[self.schema_.names.index(column)]
        shares = means if means.shape[1] == len(labels) else np.hstack([1 - means, means])
        return shares.clip(0) / shares.clip(0).sum(1, keepdims=True)
