"""Lets pickles from earlier releases find the classes that they name."""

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
from jrbm.tables.support import Support
from jrbm.tables.warps import Warp
from jrbm.train.state import EarlyStoppingState

# Each method of training once had a class of its own.
_HISTORIES: dict[str, type] = {
    "History": History,
    "AutomaticHistory": History,
    "ChainHistory": History,
    "ExactHistory": History,
    "TemperedHistory": History,
}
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


def _set_mixed_state(layer: Mixed, state: dict[str, Any]) -> None:
    """Early pickles hold a layer for each part, or for a Gaussian part its number of columns."""
    segments = []
    for part in state["parts"]:
        if isinstance(part, Segment):
            segments.append(part)
        elif isinstance(part, int):
            segments.append(Segment(Gaussian, part))
        else:
            segments.append(part.segments[0])
    vars(layer).update(state, parts=tuple(segments))


def install() -> None:
    """Makes new pickles name the public module, and lets old ones find their classes."""
    for name in jrbm.__all__:
        public = getattr(jrbm, name)
        if isinstance(public, type):
            public.__module__ = "jrbm"
    for name, classes in _FORMER_MODULES.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(classes)
    Mixed.__setstate__ = _set_mixed_state  # type: ignore[attr-defined]
