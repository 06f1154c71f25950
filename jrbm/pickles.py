"""Opens the pickles of earlier releases. No other file knows what those looked like.

A pickle names each class by its module, and holds each object's attributes by name. So classes that
have moved are offered under their former modules, and attributes that have changed are converted.
New pickles name the public module, `jrbm`, which does not move.
"""

import sys
import types
from typing import Any

import jrbm
from jrbm import (
    RBM,
    AISResult,
    Binary,
    Categorical,
    DoubleRectified,
    Estimate,
    FitResult,
    FitState,
    Gaussian,
    History,
    Mixed,
    Moments,
    MostProbable,
    Rectified,
    Schema,
)
from jrbm.layers.layout import Segment
from jrbm.tables.columns import Column
from jrbm.tables.schema import describe_schema, schema_from
from jrbm.tables.support import Support
from jrbm.tables.transforms import Warp
from jrbm.train.state import EarlyStoppingState

# An object's attributes, by name.
State = dict[str, Any]

# Each method of training once had a class of its own.
_HISTORIES: dict[str, type] = {
    "History": History,
    "AutomaticHistory": History,
    "ChainHistory": History,
    "ExactHistory": History,
    "TemperedHistory": History,
}
# The classes that each former module held.
_FORMER_MODULES: dict[str, dict[str, type]] = {
    "jrbm._ais": {"AISResult": AISResult},
    "jrbm._anneal.ais": {"AISResult": AISResult},
    "jrbm._anneal.verdict": {"Estimate": Estimate},
    "jrbm._exact.states": {"MostProbable": MostProbable},
    "jrbm._fit": {"FitResult": FitResult},
    "jrbm._history": _HISTORIES,
    "jrbm._io.columns": {"Column": Column},
    "jrbm._io.schema": {"Schema": Schema},
    "jrbm._io.support": {"Support": Support},
    "jrbm._io.warps": {"Warp": Warp},
    "jrbm._kernels": {"Moments": Moments},
    "jrbm._layers.binary": {"Binary": Binary},
    "jrbm._layers.categorical": {"Categorical": Categorical},
    "jrbm._layers.gaussian": {"Gaussian": Gaussian},
    "jrbm._layers.layout": {"Run": Segment},
    "jrbm._layers.mixed": {"Mixed": Mixed},
    "jrbm._layers.rectified": {"DoubleRectified": DoubleRectified, "Rectified": Rectified},
    "jrbm._model.frame": {"Moments": Moments},
    "jrbm._model.rbm": {"RBM": RBM},
    "jrbm._params": {"RBM": RBM},
    "jrbm._train.history": _HISTORIES,
    "jrbm._train.results": {"FitResult": FitResult, **_HISTORIES},
    "jrbm._train.state": {"FitState": FitState, "Watch": EarlyStoppingState},
    "jrbm._update": {"FitState": FitState},
    "jrbm._verdict": {"Estimate": Estimate},
}


def install() -> None:
    """Makes new pickles name the public module, and lets old ones find their classes."""
    for name in jrbm.__all__:
        public = getattr(jrbm, name)
        if isinstance(public, type):
            public.__module__ = "jrbm"
    for name, classes in _FORMER_MODULES.items():
        module = types.ModuleType(name)
        vars(module).update(classes)
        sys.modules[name] = module
    for cls, method_name, method in [
        (Mixed, "__getstate__", _get_mixed_state),
        (Mixed, "__setstate__", _set_mixed_state),
        (Schema, "__getstate__", describe_schema),
        (Schema, "__setstate__", _set_schema_state),
    ]:
        setattr(cls, method_name, method)


def upgrade_estimator(state: State) -> State:
    """Returns the attributes of a pickled `RBMDensity`, as today's class has them."""
    # The first estimators had no such option, and refused an unknown label.
    state = {"handle_unknown": "error"} | state
    if "params_" in state and state["params_"].schema is None:
        state["params_"] = state["params_"].replace(schema=state["schema_"])
    return state


def _get_mixed_state(layer: Mixed) -> State:
    """The segments become plain tuples, so that the pickle names no private class."""
    return vars(layer) | {"parts": tuple(map(tuple, layer.parts))}


def _set_mixed_state(layer: Mixed, state: State) -> None:
    """Early pickles hold a layer for each part, or for a Gaussian part its number of columns."""
    segments = []
    for part in state["parts"]:
        if isinstance(part, tuple):
            segments.append(Segment._make(part))
        elif isinstance(part, int):
            segments.append(Segment(Gaussian, part))
        else:
            segments.append(part.segments[0])
    vars(layer).update(state, parts=tuple(segments))


def _set_schema_state(schema: Schema, state: State) -> None:
    """A new pickle holds the schema's description, as a file does. Old ones hold its columns."""
    if "_columns" in state:
        state = describe_schema(Schema(state["_columns"], state["_library"]))
    vars(schema).update(vars(schema_from(state)))
