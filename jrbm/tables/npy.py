"""Reads a `.npy` file of rows for a model."""

from pathlib import Path
from tokenize import TokenError

import jax
import numpy as np

from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary
from jrbm.layers.standardisation import CastStates, to_features, to_states
from jrbm.layers.states import check_values, check_width
from jrbm.model.rbm import RBM
from jrbm.tables import encoding
from jrbm.tables.columns import UNKNOWN
from jrbm.tables.csv import FileRows
from jrbm.tables.encoding import Columns

# An array seems to be encoded already if the schema finds more than this share of its cells odd,
# or takes it so many times further from the model's centre, by the sum of squares.
_MOST_SHARE_OF_ODD_CELLS = 0.05
_MOST_GROWTH_OF_DISTANCE = 1.2


def read_npy(path: Path, params: RBM) -> FileRows:
    """Returns the rows of an array: the schema's readings, or states if the model has no schema."""
    try:
        with np.errstate(all="raise"):
            stored = np.lib.format.open_memmap(path, mode="r")
    except (ArithmeticError, SyntaxError, TokenError, TypeError, ValueError) as error:
        raise ValueError(
            f"it is truncated, or is not a .npy file of numbers ({error}). Use numpy.save."
        ) from None

    if params.schema is None:
        readings = _as_rows(stored, params.layer)
        states = readings
    else:
        columns = params.schema.columns
        # A column with spikes is one in the file and two in the model. Only the width counts here.
        same_width = params.layer.num_columns == len(columns)
        readings = _as_rows(stored, params.layer if same_width else Binary(len(columns)))
        readings = readings.astype(float)
        _check_readings(columns, readings)
        states = encoding.encode(columns, readings)
    observed = ~np.isnan(states) if states.dtype.kind == "f" else None
    check_values(params.layer, states, "data", observed)
    return FileRows(readings, np.arange(1, len(readings) + 1), notes=[])


def _as_rows(stored: np.ndarray, layer: Layer) -> np.ndarray:
    return np.asarray(check_width(layer, stored, "data")).reshape(-1, layer.num_columns)


def _check_readings(columns: Columns, readings: np.ndarray) -> None:
    """Refuses the values that encoding would hide: infinities, and the code of an unknown label."""
    holds_codes = np.array([not column.holds_numbers for column in columns])
    is_bad = np.isinf(readings) | (holds_codes & (readings == UNKNOWN))
    if is_bad.any():
        row, place = np.argwhere(is_bad)[0]
        raise ValueError(
            f"row {row + 1}, column {place + 1} holds {readings[row, place]:g}. Use a finite "
            "number, a label's code from 0, or NaN for a hole."
        )


def seems_encoded(params: RBM, columns: Columns, readings: np.ndarray) -> bool:
    """Whether an array suits the model far better as it stands than through the schema."""
    layer = jax.tree.map(np.asarray, params.layer)
    if len(columns) != layer.num_columns or layer.layout.is_discrete:
        return False
    if not (layer.is_valid(readings) | np.isnan(readings)).all():
        return False
    if encoding.find_odd_numbers(columns, readings).mean() > _MOST_SHARE_OF_ODD_CELLS:
        return True
    through_schema = _distance_from_centre(layer, encoding.encode(columns, readings))
    # Rows like the training rows have about 1 for each cell, and less than that is no better.
    as_they_stand = max(_distance_from_centre(layer, readings), readings.size)
    return through_schema > _MOST_GROWTH_OF_DISTANCE * as_they_stand


def _distance_from_centre(layer: Layer, states: np.ndarray) -> float:
    """Returns 1 plus the sum of squares of the real columns, in the model's standard units."""
    centre = to_states(layer, np.zeros(layer.num_features))
    with np.errstate(all="ignore"):
        features = to_features(layer, CastStates(np.where(np.isnan(states), centre, states)))
        return 1 + float(np.square(features[:, layer.layout.spread(layer.layout.real)]).sum())
