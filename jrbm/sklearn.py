"""A scikit-learn estimator over the library's functions. It needs the `sklearn` extra."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

import jrbm
from jrbm.layers.standardisation import to_states
from jrbm.runtime import checks, labels
from jrbm.runtime.arrays import as_array, dense, is_sparse
from jrbm.runtime.checks import import_extra
from jrbm.tables import frames, weighted
from jrbm.tables import schema as schemas
from jrbm.train import held_out

import_extra("sklearn", "sklearn")

from sklearn import base, utils  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["RBMDensity"]

_BURN_IN_SWEEPS = 1000
# A shear has a parameter for each pair of columns.
_MOST_CORRELATED = 500


def _seed(random_state: Any) -> int:
    return utils.check_random_state(random_state).randint(2**31 - 1)


def _with_mask(v: Any) -> tuple[Any, np.ndarray | None]:
    return v, None if is_sparse(v) or not np.isnan(v).any() else ~np.isnan(v)


class RBMDensity(
    base.ClassNamePrefixFeaturesOutMixin,
    base.TransformerMixin,
    base.DensityMixin,
    base.BaseEstimator,
):
    """A density over the rows of a table, which may mix flags, labels, measurements and holes.

    It takes pandas and polars frames, whose columns it matches by name, and arrays, dense or
    sparse. `Schema.infer` chooses each column's kind and the values that it can hold. Measurements
    are correlated, and training stops early if rows that it holds out begin to score worse.

    Args:
        n_components: The number of hidden units.
        random_state: A seed, or a NumPy `RandomState`.
        num_steps: The most updates.
        gibbs_steps: As in `fit`.
        categorical: As in `Schema.infer`.
        ignore: As in `Schema.infer`.
        real: As in `Schema.infer`.
        warp: As in `Schema.infer`. Scores are in the table's own units either way.
        max_units: Above 2^max_units states, log Z is estimated and samples come from chains.
        num_sweeps: The budget of that estimate.
        handle_unknown: `"error"` refuses a label that training never saw. `"missing"` takes its
            cell for a hole, which `impute` leaves as it is.

    Attributes:
        params_: The model.
        schema_: Its columns.
        history_: The record of its training.
        log_z_: Its log Z.
        estimate_: The `Estimate` that `log_z_` comes from, or None if that is exact.
    """

    handle_unknown = "error"  # for pickles that have none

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
        handle_unknown: str = "error",
    ) -> None:
        self.n_components, self.random_state = n_components, random_state
        self.num_steps, self.gibbs_steps = num_steps, gibbs_steps
        self.categorical, self.ignore, self.real, self.warp = categorical, ignore, real, warp
        self.max_units, self.num_sweeps, self.handle_unknown = max_units, num_sweeps, handle_unknown

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _table(self, X: Any, reset: bool = False) -> Any:
        """A frame as it is, if it is matched by name. Otherwise a checked array."""
        if not reset:
            check_is_fitted(self)
        if hasattr(X, "columns") and (reset or self._by_name_):
            return validate_data(self, X, skip_check_array=True) if reset else X
        if not reset and self._by_name_:
            raise ValueError(
                "The model was fitted on a data frame, and matches columns by name. Pass a frame "
                f"with the columns {list(self.schema_.names[:20])}."
            )
        X = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite="allow-nan")
        return X.toarray() if is_sparse(X) and np.isnan(X.data).any() else X

    def _read(self, table: Any, without: tuple[Any, ...] = ()) -> Any:
        checks.check_choice(self.handle_unknown, "handle_unknown", ("error", "missing"))
        return schemas.read(self.schema_, table, without, self.handle_unknown == "missing")

    def _encode(self, table: Any, without: tuple[Any, ...] = ()) -> tuple[Any, np.ndarray | None]:
        if schemas.stays_sparse(self.schema_, table) and not without:
            return table, None
        return _with_mask(schemas.encode(self.schema_, self._read(table, without)).states)

    def _means(self, v: np.ndarray) -> np.ndarray:
        return np.asarray(
            jrbm.impute(self.params_, v, ~np.isnan(v), max_units=self.max_units), float
        )

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Trains on the rows of `X`, holes and all. `y` is ignored.

        A whole `sample_weight` acts as so many copies of its row. If it fails, nothing has changed.
        """
        trial = copy.copy(self)
        trial._fit(X, sample_weight)
        self.__dict__ = dict(vars(trial))
        return self

    def _fit(self, X: Any, sample_weight: Any) -> None:
        table, seed = self._table(X, reset=True), _seed(self.random_state)
        random, self._by_name_ = np.random.default_rng(seed), hasattr(table, "columns")
        size = self._n_features_out = checks.check_count(self.n_components, "n_components")
        num_steps = checks.check_count(self.num_steps, "num_steps", minimum=0)
        steps: dict[str, Any] = {"num_steps": num_steps, "gibbs_steps": self.gibbs_steps}
        weights, examples = np.ones(table.shape[0]), table
        if sample_weight is not None:
            labels.check_rows(X=X, sample_weight=sample_weight)
            checks.check_sample_weight(sample_weight, weights.shape)
            weights = np.asarray(as_array(sample_weight, "sample_weight"), float)
            examples = frames.take_rows(table, weighted.repeated_rows(weights))
            table, weights = frames.take_rows(table, np.flatnonzero(weights)), weights[weights > 0]
        kinds = {"categorical": self.categorical, "ignore": self.ignore, "real": self.real}
        is_dense = not is_sparse(table)
        self.schema_ = jrbm.Schema.infer(
            examples, warp=self.warp and is_dense, support=is_dense, **kinds
        )
        stays_sparse, layer = schemas.stays_sparse(self.schema_, table), self.schema_.layer
        rows, weights = weighted.distinct_rows(
            table if stays_sparse else self._read(table), weights
        )
        held = held_out.hold_out(random, weights)
        steps["weight_decay"] = held_out.weight_decay_for(layer.num_features, weights)

        shares, sources = np.ones(len(weights)), np.arange(len(weights))
        if schemas.num_nodes(self.schema_):
            rows, sources = weighted.spread_over_cells(random, self.schema_, rows, weights)
            shares = 1 / np.bincount(sources)
        elif not stays_sparse:
            rows = schemas.encode(self.schema_, rows).states
        weights, held = ((x * shares)[sources] for x in (weights, held))
        (v, observed), keys = _with_mask(rows), [jax.random.key(seed ^ n) for n in (0, 2**30)]
        correlated = is_dense and 1 < layer.layout.real.sum() <= _MOST_CORRELATED
        data = {"data": v, "observed": observed}

        def start_for(own: np.ndarray) -> jrbm.RBM:
            return jrbm.init(keys[0], layer, size, correlated=correlated, sample_weight=own, **data)

        result = held_out.fit_with_held_out(keys[1], start_for, v, observed, weights, held, **steps)
        self.params_, self.history_ = result.params, result.history
        self._chains_, self.estimate_ = result.state.chains, None
        if min(size, layer.layout.num_bits) <= self.max_units:
            self.log_z_ = float(jrbm.log_partition(self.params_, max_units=self.max_units))
        else:
            self.estimate_ = jrbm.estimate_log_partition(
                keys[0], self.params_, num_sweeps=self.num_sweeps, sample_weight=weights, **data
            )
            self.log_z_ = float(self.estimate_.log_z)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-likelihood of each row's known cells. It warns if log Z is in doubt."""
        table = self._table(X)
        if self.estimate_ is not None and not self.estimate_.reliable:
            warnings.warn(
                f"These scores rest on an unreliable estimate: {self.estimate_}. Raise num_sweeps, "
                "or lower n_components to max_units.",
                RuntimeWarning,
                stacklevel=2,
            )
        sums: Any = {"log_z": self.log_z_, "max_units": self.max_units}
        if schemas.stays_sparse(self.schema_, table):
            return np.asarray(jrbm.log_marginal(self.params_, table, **sums), float)
        return schemas.score(self.schema_, self.params_, self._read(table), **sums)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def transform(self, X: Any) -> np.ndarray:
        """The mean of each hidden unit, given each row's known cells."""
        v, observed = self._encode(self._table(X))
        means = jrbm.hidden_mean(self.params_, v, observed=observed, max_units=self.max_units)
        return np.asarray(means, float)

    def sample(
        self,
        n_samples: int = 1,
        random_state: Any = None,
        *,
        given: Mapping[Any, Any] | None = None,
    ) -> Any:
        """New rows, in a table like the one it was fitted on. The default seed is the estimator's.

        They may be `given` the values of some columns, as in `{"species": "Gentoo"}`. Where log Z
        is exact, so are they. Otherwise they are Gibbs chains that go on from training.
        """
        check_is_fitted(self)
        key = jax.random.key(_seed(self.random_state if random_state is None else random_state))
        count = checks.check_count(n_samples, "n_samples")
        v, fixed = schemas.encode_given(self.schema_, {} if given is None else given)
        if self.estimate_ is None:
            evidence = {"v": v, "observed": ~np.isnan(v)} if fixed else {}
            drawn = jrbm.sample(key, self.params_, count, max_units=self.max_units, **evidence)
        else:
            chains = to_states(*jax.tree.map(np.asarray, (self.params_.layer, self._chains_)))
            starts = np.where(np.isnan(v), chains[np.arange(count) % len(chains)], v)
            drawn = jrbm.gibbs(
                key, self.params_, starts, num_steps=_BURN_IN_SWEEPS, observed=~np.isnan(v)
            )
        return schemas.build(self.schema_, np.asarray(drawn, float), fixed)

    def impute(self, X: Any) -> Any:
        """A copy of `X` with its holes filled, each by its likeliest label or its exact mean.

        The mean of a warped column is taken on its warped scale, as a geometric mean is. A column
        takes a value that it often has exactly if that is likelier than not.
        """
        table = dense(self._table(X))
        v = self._encode(table)[0]
        states = schemas.as_states(self.schema_, self._means(v))
        # The mean of a column with spikes is the one that it has apart from them.
        flags = np.array(
            [x.start for x in schemas.places(self.schema_).values() if x.stop - x.start > 1], int
        )
        if len(rows := np.flatnonzero(np.isnan(v[:, flags]).any(1))):
            v[:, flags] = np.nan_to_num(v[:, flags])
            apart = schemas.as_states(self.schema_, self._means(v[rows]))
            states[rows[:, None], flags + 1] = apart[:, flags + 1]
        filled = schemas.fill(self.schema_, table, states)
        return filled if self._by_name_ else frames.like(X, filled)

    def predict_column(self, X: Any, column: Any) -> np.ndarray:
        """The probability of each of `schema_.labels(column)`, given each row's other cells.

        The column's own values are ignored, and a frame need not have it.
        """
        table = self._table(X)
        if not (classes := self.schema_.labels(column)):
            raise ValueError(
                f"Column {column!r} is a measurement, and has no classes. Use impute for its mean, "
                "or name it in categorical=."
            )
        means = self._means(self._encode(table, (column,))[0])
        parts = np.split(means, np.cumsum(self.schema_.layer.layout.widths), axis=1)
        means = parts[schemas.places(self.schema_)[column].start]
        shares = means if means.shape[1] == len(classes) else np.hstack([1 - means, means])
        return shares.clip(0) / shares.clip(0).sum(1, keepdims=True)
