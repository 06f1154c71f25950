"""`Schema`: the way from a data frame to a model's states, and back."""

import dataclasses
import functools
import json
import operator
from collections.abc import Hashable
from typing import Any, Self, get_args

import jax
import numpy as np

from jrbm.layers.base import Layer
from jrbm.mcmc.annealing.diagnostics import Estimate
from jrbm.mcmc.annealing.measured import Measured
from jrbm.mcmc.budget import DEFAULT_SWEEPS
from jrbm.mcmc.estimate import estimate_log_partition
from jrbm.mcmc.marginal import MAX_SUMMED_UNITS, as_measured
from jrbm.model.checks import check_shapes
from jrbm.model.raw_rows import ColumnRanges
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import ArrayLike, is_sparse
from jrbm.tables import encoding, frames, scoring
from jrbm.tables.columns import Column
from jrbm.tables.descriptions import Description, column_from, describe_column, encode_alike
from jrbm.tables.estimated_scores import estimate_score
from jrbm.tables.extents import column_ranges
from jrbm.tables.frames import Library, Table, TableReader
from jrbm.tables.inference import ColumnChoice, InferenceOptions, infer_columns

_MOST_COLUMNS_IN_A_REPR = 12
_MOST_COLUMNS_ON_ONE_LINE = 4


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Schema:
    """A table's columns: their names, kinds, labels and dtypes. Make one with `Schema.infer`.

    A model that `init` makes from `schema.layer` holds the schema as `params.schema`, and keeps it
    through `fit`, `save` and `load`.

    Examples:
        >>> import jrbm, pandas
        >>> frame = pandas.DataFrame({"kind": ["elm", "ash", None], "doors": [2, 4, 2]})
        >>> schema = jrbm.Schema.infer(frame)
        >>> schema
        Schema('kind': categorical, 'doors': whole from 1)
        >>> schema.layer
        Mixed(Categorical(1, 2), Gaussian(1))
        >>> v, observed = schema.encode(frame)
        >>> v[:, 0].tolist()
        [1.0, 0.0, nan]
        >>> schema.decode(v).equals(frame)
        True
    """

    columns: tuple[Column, ...]
    library: Library  # the kind of table that `decode` makes
    # The number of columns in an array whose last was ignored. Any other's follows from the names.
    array_width: int | None = None

    @classmethod
    def infer(
        cls,
        frame: Table,
        *,
        categorical: ColumnChoice = (),
        ignore: ColumnChoice = (),
        real: ColumnChoice = (),
        warp: bool = True,
        support: bool = True,
    ) -> Self:
        """Returns the schema of a pandas or polars frame, or of an array, as `RBMDensity` would.

        Booleans are binary, and so are numbers that are all 0 or 1. Text and categories are
        categorical. Other numbers are Gaussian, unless they take only a few values. The columns of
        an array are named by position. Those of a sparse array get no warp and no support, so that
        it can stay sparse.

        Args:
            frame: The table. It should hold every label, or declare them in a category dtype.
            categorical: Columns that hold labels, whatever they look like: integer codes, say.
                These three options take names, or a boolean mask of all columns.
            ignore: Columns to leave out.
            real: Columns that are Gaussian, although they hold only a few values here.
            warp: Whether to make skewed measurements more nearly Gaussian, where that spoils no
                relation with other columns.
            support: Whether a column of numbers keeps to the values that it shows: a few, whole
                ones, those within bounds, or one that it often takes exactly. For the last it has
                two columns in the model. Any other number counts as the nearest of those, and gets
                a low, finite score.
        """
        is_dense = not is_sparse(frame)
        options = InferenceOptions(
            categorical, ignore, real, warp=warp and is_dense, support=support and is_dense
        )
        table = TableReader(frame)
        columns = tuple(infer_columns(table, options))
        library = frames.library_of(frame)
        hides_width = library == "numpy" and columns[-1].name != table.names[-1]
        return cls(columns, library, len(table.names) if hides_width else None)

    @property
    def names(self) -> tuple[Hashable, ...]:
        """The names of the columns, in the model's order."""
        return tuple(column.name for column in self.columns)

    @functools.cached_property
    def layer(self) -> Layer:
        """The visible layer, for `init`, which passes the schema on to the model."""
        return encoding.layer_of(self.columns).replace(schema=self)

    @functools.cached_property
    def ranges(self) -> ColumnRanges | None:
        """Where numbers and their states lie, by which a model refuses rows that are still raw."""
        return column_ranges(self.columns)

    def labels(self, column: Hashable) -> tuple[Any, ...]:
        """Returns a column's labels, in the order of their codes. A Gaussian column has none."""
        return self.columns[encoding.place_of(self.columns, column)].labels

    def encode(
        self, frame: Table, *, handle_unknown: str = "error"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns a table's states, with NaN at its holes, and the mask that is False there.

        The states are for training and for evidence. They are in the model's units, and a number
        far outside its column's range counts as one near it, so score with `Schema.log_marginal`.

        Args:
            frame: The table. Columns are found by name, and any others are ignored.
            handle_unknown: `"error"` refuses a label that the schema does not have. `"missing"`
                takes its cell for a hole.
        """
        readings = encoding.read(self.columns, frame, handle_unknown)
        states = encoding.encode(self.columns, readings)
        return states, ~np.isnan(states)

    def decode(self, v: ArrayLike) -> Table:
        """Returns a table with the original labels and dtypes, and a hole for each NaN.

        `v` holds rows of states, or of means as from `impute`. Means give each column's likeliest
        label. A column of integers is rounded, and a column with a support stays near its range.
        """
        states = encoding.check_states_or_means(self.layer, v)
        return frames.make_table(self.library, encoding.decode(self.columns, states))

    def log_marginal(
        self, params: RBM, frame: Table, *, handle_unknown: str = "rare", **options: Any
    ) -> np.ndarray:
        """Returns the log p of each row's known cells, in the table's own units.

        It is a mass in a discrete column, and a density in any other.

        Args:
            params: A model that was trained with this schema.
            frame: The table. Columns are found by name, and any others are ignored.
            handle_unknown: What a label that the schema does not have gets. `"rare"` is a low,
                finite score, `"missing"` takes its cell for a hole, and `"error"` refuses it.
            options: Those of `jrbm.log_marginal`, such as `log_z`.
        """
        check_schema_of(check_shapes(params), self)
        readings = encoding.read(self.columns, frame, handle_unknown)
        return scoring.score(self.columns, params, readings, **options)

    def estimate_log_marginal(
        self,
        key: jax.Array,
        params: RBM,
        frame: Table,
        *,
        log_z: Estimate | Measured | float | None = None,
        num_sweeps: int = DEFAULT_SWEEPS,
        max_units: int = MAX_SUMMED_UNITS,
        handle_unknown: str = "rare",
        **options: Any,
    ) -> Measured:
        """Estimates what `Schema.log_marginal` computes, at any size and with any holes.

        The arguments are those of that method, and of `jrbm.estimate_log_marginal`. The other
        options are `data`, `mesh` and `progress`.
        """
        check_schema_of(check_shapes(params), self)
        readings = encoding.read(self.columns, frame, handle_unknown)
        if log_z is None:
            log_z = estimate_log_partition(key, params, num_sweeps=num_sweeps, **options)
        limits = {"num_sweeps": num_sweeps, "max_units": max_units}
        return estimate_score(
            key, self.columns, params, readings, log_z=as_measured(log_z), **limits, **options
        )

    def __getstate__(self) -> Description:
        """A pickle holds the schema's description, as a file does."""
        return describe_schema(self)

    def __setstate__(self, state: Description) -> None:
        vars(self).update(vars(schema_from(state)))

    def __repr__(self) -> str:
        entries = [f"{column.name!r}: {column}" for column in self.columns]
        if len(entries) > _MOST_COLUMNS_IN_A_REPR:
            entries[_MOST_COLUMNS_IN_A_REPR:] = ["..."]
        return f"Schema({', '.join(entries)})"

    def __str__(self) -> str:
        """Lists every column, on a line of its own if they are many."""
        if len(self.columns) <= _MOST_COLUMNS_ON_ONE_LINE:
            return repr(self)
        lines = [f"    {column.name!r}: {column}," for column in self.columns]
        return "\n".join(["Schema(", *lines, ")"])

    # A schema is a static field of a model, which JAX hashes and compares at every compiled call.
    # One string makes that quick. It also tells 1 from True, and finds NaN equal to NaN.

    @functools.cached_property
    def _key(self) -> str:
        return json.dumps(describe_schema(self), default=repr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def describe_schema(schema: Schema) -> Description:
    """Returns the schema as a dictionary of plain values."""
    description = {"library": schema.library, "columns": list(map(describe_column, schema.columns))}
    if schema.array_width is None:
        return description
    return description | {"array_width": schema.array_width}


def schema_from(description: Description) -> Schema:
    """The inverse of `describe_schema`. It may raise KeyError, TypeError or ValueError."""
    library = description["library"]
    if library not in get_args(Library):  # `decode` imports it by this name.
        raise ValueError(f"the library {library!r} is unknown")
    columns = tuple(map(column_from, description["columns"]))
    width = description.get("array_width")
    return Schema(columns, library, None if width is None else operator.index(width))


def check_schema(schema: object, layer: Layer) -> Schema:
    """Returns `schema`, if it is one and its states suit the visible layer."""
    if not isinstance(schema, Schema):
        raise ValueError(f"schema is a {type(schema).__name__}. Pass one from Schema.infer.")
    if not schema.layer.layout.matches(layer.layout):
        raise ValueError(
            f"The schema's layer is {schema.layer}, but the model's is {layer}. Pass the schema "
            "that the model was trained with."
        )
    return schema


def check_schema_of(params: RBM, schema: object) -> Schema:
    """Returns `schema`, if it suits the model and encodes a table as any that the model holds."""
    checked = check_schema(schema, params.layer)
    if params.schema is None or params.schema == checked:
        return checked
    for column, trained in zip(checked.columns, params.schema.columns, strict=False):
        if not encode_alike(column, trained):
            raise ValueError(
                f"This schema encodes column {column.name!r} in another way than the schema that "
                "the model was trained with. Use the model's own, which is params.schema."
            )
    return checked
