"""`RBMDensity`: a scikit-learn estimator over the library's functions.

It needs the `sklearn` extra.
"""

import copy
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

import jrbm
from jrbm import files, pickles
from jrbm.exact.solver import count_terms
from jrbm.runtime import checks, labels
from jrbm.runtime.arrays import ArrayLike, as_array, dense, is_sparse
from jrbm.runtime.checks import import_extra
from jrbm.sklearn import answers, records
from jrbm.tables import encoding, frames, scoring, weighted
from jrbm.tables.estimated_scores import estimate_score
from jrbm.tables.frames import Table
from jrbm.tables.inference import MOST_RELATED_COLUMNS, ColumnChoice
from jrbm.train.held_out import fit_with_held_out, hold_out, weight_decay_for

import_extra("sklearn", "sklearn")

from sklearn import base, config_context, utils  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["RBMDensity"]

RandomState = int | np.random.RandomState | None


class _TrainingRows(NamedTuple):
    """A table as `fit` takes it.

    Attributes:
        states: Its encoded rows, with NaN at the holes. They may be sparse.
        observed: The mask that is False there, or None if there are no holes.
        weights: The weight of each row.
        held_out: The part of that weight which only shows when to stop.
        weight_decay: One that suits the number of rows, or None for the default.
    """

    states: Table
    observed: np.ndarray | None
    weights: np.ndarray
    held_out: np.ndarray
    weight_decay: float | None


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
        max_units: Above 2^max_units states, log Z, samples and sums over holes are annealed.
        num_sweeps: The budget of each such estimate.
        handle_unknown: What a label that training never saw gets. `"rare"` is a low, finite score,
            `"missing"` scores its cell as a hole, and `"error"` refuses it. With the first two it
            is no evidence about its row, and `impute` leaves it as it is.

    Attributes:
        params_: The model, which holds the schema.
        schema_: Its columns.
        history_: The record of its training, or None if it was loaded from a file.
        log_z_: Its log Z.
        estimate_: The `Estimate` that `log_z_` comes from, or None if that is exact.
    """

    params_: jrbm.RBM
    schema_: jrbm.Schema
    history_: jrbm.History | None
    log_z_: float
    estimate_: jrbm.Estimate | None
    _by_name_: bool  # whether it was fitted on a frame

    def __init__(
        self,
        n_components: int = 16,
        *,
        random_state: RandomState = None,
        num_steps: int = 3000,
        gibbs_steps: int | None = 3,
        categorical: ColumnChoice = (),
        ignore: ColumnChoice = (),
        real: ColumnChoice = (),
        warp: bool = True,
        max_units: int = 30,
        num_sweeps: int = 1_000_000,
        handle_unknown: str = "rare",
    ) -> None:
        self.n_components = n_components
        self.random_state = random_state
        self.num_steps = num_steps
        self.gibbs_steps = gibbs_steps
        self.categorical = categorical
        self.ignore = ignore
        self.real = real
        self.warp = warp
        self.max_units = max_units
        self.num_sweeps = num_sweeps
        self.handle_unknown = handle_unknown

    def __sklearn_tags__(self) -> utils.Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.upgrade_estimator(state))

    # Training.

    def fit(self, X: Table, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Trains on the rows of `X`, holes and all. `y` is ignored.

        A whole `sample_weight` acts as so many copies of its row. If it fails, nothing has changed.
        """
        trial = copy.copy(self)
        trial._fit(X, sample_weight)
        self.__dict__ = dict(vars(trial))
        return self

    def _fit(self, X: Table, sample_weight: ArrayLike | None) -> None:
        self._by_name_ = frames.is_frame(X)
        if self._by_name_:
            table = validate_data(self, X, skip_check_array=True)
        else:
            table = self._check_array(X, reset=True)
        seed = _draw_seed(self.random_state)
        self._n_features_out = checks.check_count(self.n_components, "n_components")
        checks.check_count(self.num_steps, "num_steps", minimum=0)
        checks.check_choice(self.handle_unknown, "handle_unknown", encoding.UNKNOWN_CHOICES)

        weights = np.ones(table.shape[0])
        examples = table
        if sample_weight is not None:
            weights = _check_weights(X, sample_weight, table.shape[0])
            examples = frames.take_rows(table, weighted.repeated_rows(weights))
            table = frames.take_rows(table, np.flatnonzero(weights))
            weights = weights[weights > 0]
        self.schema_ = jrbm.Schema.infer(
            examples,
            categorical=self.categorical,
            ignore=self.ignore,
            real=self.real,
            warp=self.warp,
        )

        rows = self._training_rows(table, weights, np.random.default_rng(seed))
        result = self._train(rows, seed, may_correlate=not is_sparse(table))
        self.params_ = result.params.replace(schema=self.schema_)
        self.history_ = result.history
        self._find_log_z(seed, rows)

    def _training_rows(
        self, table: Table, weights: np.ndarray, random: np.random.Generator
    ) -> _TrainingRows:
        columns = self.schema_.columns
        stays_sparse = encoding.are_sparse_states(columns, table)
        rows = table if stays_sparse else self._read(table)
        rows, weights = weighted.distinct_rows(rows, weights)
        # A row is held out before it is copied, so that no copy of it is trained on.
        held_out = hold_out(random, weights)
        if stays_sparse:
            copies = weighted.Copies(rows, np.arange(len(weights)))
        else:
            copies = weighted.training_copies(random, columns, rows, weights)
        return _TrainingRows(
            states=copies.states,
            observed=encoding.observed_mask(copies.states),
            weights=copies.share(weights),
            held_out=copies.share(held_out),
            weight_decay=weight_decay_for(self.schema_.layer.num_features, weights),
        )

    def _train(self, rows: _TrainingRows, seed: int, may_correlate: bool) -> jrbm.FitResult:
        layer = encoding.layer_of(self.schema_.columns)
        # A shear has a parameter for each pair of columns.
        is_correlated = may_correlate and 1 < layer.layout.real.sum() <= MOST_RELATED_COLUMNS

        def initial_model(weights: np.ndarray) -> jrbm.RBM:
            return jrbm.init(
                jax.random.key(seed),
                layer,
                self.n_components,
                data=rows.states,
                observed=rows.observed,
                sample_weight=weights,
                correlated=is_correlated,
            )

        return fit_with_held_out(
            jax.random.key(seed ^ 2**30),  # Another key, which costs no compiled `split`.
            initial_model,
            rows.states,
            rows.observed,
            rows.weights,
            rows.held_out,
            num_steps=int(self.num_steps),
            gibbs_steps=self.gibbs_steps,
            weight_decay=rows.weight_decay,
        )

    def _find_log_z(self, seed: int, rows: _TrainingRows | None = None) -> None:
        """Sums log Z if that is within `max_units`, and otherwise estimates it with any rows."""
        if count_terms(self._model, self.max_units) < math.inf:
            self.estimate_ = None
            self.log_z_ = float(jrbm.log_partition(self._model, max_units=self.max_units))
        else:
            self.estimate_ = jrbm.estimate_log_partition(
                jax.random.key(seed),
                self._model,
                data=None if rows is None else rows.states,
                observed=None if rows is None else rows.observed,
                sample_weight=None if rows is None else rows.weights,
                num_sweeps=self.num_sweeps,
            )
            self.log_z_ = float(self.estimate_.log_z)

    # Questions.

    def score_samples(self, X: Table) -> np.ndarray:
        """Returns the log-likelihood of each row's known cells.

        Above `max_units` they are estimates, and it warns of any that are unreliable.
        """
        table = self._check_table(X)
        if self.estimate_ is not None and not self.estimate_.reliable:
            answers.warn(f"These scores rest on an unreliable estimate: {self.estimate_}.")
        columns = self.schema_.columns
        log_z = scoring.precise_or_none(self.log_z_) if self.estimate_ is None else self.log_z_
        options: dict[str, Any] = {"log_z": log_z, "max_units": self.max_units}
        if encoding.are_sparse_states(columns, table):
            return np.asarray(jrbm.log_marginal(self._model, table, **options), float)
        readings = self._read(table)
        if self.estimate_ is None:
            return scoring.score(columns, self._model, readings, **options)
        # The verdict on log Z has had its warning.
        options["log_z"] = jrbm.Measured(self.log_z_, self.estimate_.stderr, np.True_)
        options["num_sweeps"] = self.num_sweeps
        scores = estimate_score(jax.random.key(0), columns, self._model, readings, **options)
        answers.warn_of_unreliable_rows(np.asarray(scores.reliable))
        return scores.value

    def score(self, X: Table, y: object = None, sample_weight: ArrayLike | None = None) -> float:
        """Returns the mean of `score_samples`, weighted by any `sample_weight`."""
        scores = self.score_samples(X)
        if sample_weight is None:
            return float(scores.mean())
        weights = _check_weights(X, sample_weight, len(scores))
        return float(np.average(scores[weights > 0], weights=weights[weights > 0]))

    def transform(self, X: Table) -> np.ndarray:
        """Returns the mean of each hidden unit, given each row's known cells."""
        table = self._check_table(X)
        stays_sparse = encoding.are_sparse_states(self.schema_.columns, table)
        states = table if stays_sparse else self._encode(table)
        if encoding.observed_mask(states) is None:
            return np.asarray(jrbm.hidden_mean(self._model, states), float)
        return self._answers.hidden_means(states)

    def sample(
        self,
        n_samples: int = 1,
        random_state: RandomState = None,
        *,
        given: Mapping[Hashable, Any] | None = None,
    ) -> Table:
        """Returns new rows, in a table like the one that it was fitted on.

        They are exact within `max_units`. Above it they are annealed, with a warning if that fails.

        Args:
            n_samples: The number of rows.
            random_state: A seed. The default is the estimator's.
            given: The values of some columns, as in `{"species": "Gentoo"}`.
        """
        check_is_fitted(self)
        seed = _draw_seed(self.random_state if random_state is None else random_state)
        count = checks.check_count(n_samples, "n_samples")
        columns = self.schema_.columns
        evidence, given_cells = encoding.encode_given(columns, {} if given is None else given)
        states = self._answers.sample(jax.random.key(seed), count, evidence)
        cells = encoding.decode(columns, np.asarray(states, float))
        for name, value in given_cells.items():
            cells[name] = cells[name]._replace(values=[value] * count)
        return frames.make_table(self.schema_.library, cells)

    def impute(self, X: Table) -> Table:
        """Returns a copy of `X` with each hole filled by its likeliest label or its mean.

        The mean of a warped column is taken on its warped scale, as a geometric mean is. A column
        takes a value that it often has exactly if that is likelier than not.
        """
        table = dense(self._check_table(X))
        columns = self.schema_.columns
        layer = self.schema_.layer
        evidence = self._encode(table)
        states = encoding.check_states_or_means(layer, self._answers.visible_means(evidence))

        # A spike is a value that a column often takes exactly. Such a column has two states: a flag
        # for the spike, and then the number. If a hole is not filled with a spike, its number must
        # be the mean given that the flag is 0.
        slices = zip(columns, encoding.state_slices(columns), strict=True)
        flags = np.array([parts.start for column, parts in slices if column.spikes], int)
        rows = np.flatnonzero(np.isnan(evidence[:, flags]).any(axis=1))
        if len(rows):
            evidence[:, flags] = np.nan_to_num(evidence[:, flags])
            means = self._answers.visible_means(evidence[rows])
            without_spikes = encoding.check_states_or_means(layer, means)
            states[np.ix_(rows, flags + 1)] = without_spikes[:, flags + 1]

        filled = encoding.fill_holes(columns, table, states)
        return filled if self._by_name_ else frames.label_like(X, filled)

    def predict_column(self, X: Table, column: Hashable) -> np.ndarray:
        """Returns the probability of each of `schema_.labels(column)`, given the rest of each row.

        The column's own values are ignored, and a frame need not have it.
        """
        table = self._check_table(X)
        classes = self.schema_.labels(column)
        if not classes:
            raise ValueError(
                f"Column {column!r} is a measurement, and has no classes. Use impute for its mean, "
                "or name it in categorical=."
            )
        columns = self.schema_.columns
        place_in_table = encoding.place_of(columns, column)
        place_in_model = encoding.state_slices(columns)[place_in_table].start
        means = self._answers.column_means(self._encode(table, left_out=[column]), place_in_model)
        shares = encoding.split_features(self.schema_.layer, means)[place_in_model]
        if shares.shape[1] < len(classes):  # A binary column has only the mean of its second label.
            shares = np.hstack([1 - shares, shares])
        shares = shares.clip(0)
        return shares / shares.sum(axis=1, keepdims=True)

    # Files.

    def save(self, path: files.FilePath) -> None:
        """Writes a model file, which `jrbm.load` and the command line read too.

        It also holds the options, log Z, and what `set_output` and the `set_*_request` methods
        chose, so `RBMDensity.load` gives the same answers at once. It holds no training row.
        """
        check_is_fitted(self)
        routing = self.get_metadata_routing()
        record = records.Record(
            options=self.get_params(),
            log_z=self.log_z_,
            estimate=self.estimate_,
            num_features=self.n_features_in_,
            feature_names=getattr(self, "feature_names_in_", None),
            # scikit-learn has no public way to read this back.
            output=getattr(self, "_sklearn_output_config", {}).get("transform"),
            weight_requests={
                "fit": routing.fit.requests.get("sample_weight"),
                "score": routing.score.requests.get("sample_weight"),
            },
        )
        records.write(path, self.params_.replace(schema=self.schema_), record)

    @classmethod
    def load(cls, path: files.FilePath) -> Self:
        """Returns a fitted estimator from `save`, or from any model file that has a schema.

        For the latter it has the default options, and sums or estimates log Z as `fit` does.
        """
        with files.open_model_file(path) as file:
            params = file.read_model()
            if not isinstance(params.schema, jrbm.Schema):
                raise ValueError(
                    "it has no schema, so its columns are unknown. Use jrbm.load, or write it "
                    "again with jrbm.save(path, params, schema=schema)."
                )
            estimator = cls(params.hidden_layer.num_columns)
            estimator._adopt(params, params.schema)
            record = records.read(file)
            if record is not None:
                estimator._restore(record)
                return estimator
        estimator._find_log_z(seed=0)
        return estimator

    def _adopt(self, params: jrbm.RBM, schema: jrbm.Schema) -> None:
        """Sets the attributes that follow from a model alone."""
        self.params_ = params
        self.schema_ = schema
        self.history_ = None
        self.estimate_ = None
        self._by_name_ = schema.library != "numpy"
        self._n_features_out = params.hidden_layer.num_features
        names: Any = schema.names
        self.n_features_in_ = len(names) if self._by_name_ else schema.array_width or max(names) + 1
        if all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)

    def _restore(self, record: records.Record) -> None:
        """Sets what `save` wrote beside the model."""
        self.set_params(**record.options)
        self.log_z_ = record.log_z
        self.estimate_ = record.estimate
        self.n_features_in_ = record.num_features
        if record.feature_names is not None:
            self.feature_names_in_ = record.feature_names
        self.set_output(transform=record.output)
        with config_context(enable_metadata_routing=True):
            self.set_fit_request(sample_weight=record.weight_requests.get("fit"))
            self.set_score_request(sample_weight=record.weight_requests.get("score"))

    # From tables to states.

    @property
    def _model(self) -> jrbm.RBM:
        """The model without its schema, so that the folds of a search share compiled programs."""
        return self.params_.replace(schema=None)

    def _check_table(self, X: Table) -> Table:
        """Returns a frame as it is, if columns are matched by name, and otherwise an array."""
        check_is_fitted(self)
        if not self._by_name_:
            return self._check_array(X, reset=False)
        if not frames.is_frame(X):
            raise ValueError(
                "The model was fitted on a data frame, and matches columns by name. Pass a frame "
                f"with the columns {list(self.schema_.names[:20])}."
            )
        return X

    def _check_array(self, X: Table, reset: bool) -> Table:
        X = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite="allow-nan")
        return X.toarray() if is_sparse(X) and np.isnan(X.data).any() else X

    def _read(self, table: Table, left_out: Iterable[Hashable] = ()) -> np.ndarray:
        return encoding.read(self.schema_.columns, table, self.handle_unknown, list(left_out))

    def _encode(self, table: Table, left_out: Iterable[Hashable] = ()) -> np.ndarray:
        return encoding.encode(self.schema_.columns, self._read(table, left_out))

    @property
    def _answers(self) -> answers.Answers:
        return answers.Answers(self._model, self.max_units, self.num_sweeps)


def _draw_seed(random_state: RandomState) -> int:
    return utils.check_random_state(random_state).randint(2**31 - 1)


def _check_weights(X: Table, sample_weight: ArrayLike, num_rows: int) -> np.ndarray:
    """Returns the weights as they were given, in float64."""
    labels.check_rows(X=X, sample_weight=sample_weight)
    checks.check_sample_weight(sample_weight, (num_rows,))
    return np.asarray(as_array(sample_weight, "sample_weight"), float)
