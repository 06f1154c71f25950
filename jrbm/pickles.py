"""Makes new pickles that outlast a release, and opens those of earlier ones.

A pickle usually names each class by the module that defines it, which may move. Ours name only
`jrbm._rebuild` and the class's public name.

No other file knows what earlier pickles looked like. Classes that have moved are offered under
their former modules, and attributes that have changed are converted.
"""

import copyreg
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
from jrbm.tables.schema import describe_schema
from jrbm.tables.support import Support
from jrbm.tables.transforms import Warp
from jrbm.train.state import EarlyStoppingState, Iterate

# An object's attributes, by name.
State = dict[str, Any]


def _public_classes(module: types.ModuleType, prefix: str = "") -> dict[str, type]:
    members = {prefix + name: getattr(module, name) for name in module.__all__}
    return {name: member for name, member in members.items() if isinstance(member, type)}


# The classes by their names in new pickles. The last two are private parts of a `FitState`.
CLASSES: dict[str, type] = {
    **_public_classes(jrbm),
    **_public_classes(jrbm.ising, prefix="ising."),
    "EarlyStoppingState": EarlyStoppingState,
    "Iterate": Iterate,
}
_NAMES = {cls: name for name, cls in CLASSES.items()}


def _reduce(instance: object) -> tuple[Any, ...]:
    """Returns Python's own recipe for pickling or copying `instance`, with its class by name."""
    recipe: Any = instance.__reduce_ex__(2)
    _, (cls, *arguments), *rest = recipe
    return jrbm._rebuild, (_NAMES[cls], *arguments), *rest


# An early pickle makes one of the next two, which becomes today's class when it gets its state.


class _EarlyMixed:
    """Its parts are segments, or layers, or for a Gaussian part the number of columns."""

    def __setstate__(self, state: State) -> None:
        segments = []
        for part in state["parts"]:
            if isinstance(part, tuple):
                segments.append(part)
            elif isinstance(part, int):
                segments.append(Segment(Gaussian, part))
            else:
                segments.append(part.segments[0])
        _become(self, Mixed, state | {"parts": segments})


class _EarlySchema:
    """It holds its columns, where today's holds their descriptions."""

    def __setstate__(self, state: State) -> None:
        _become(self, Schema, describe_schema(Schema(state["_columns"], state["_library"])))


def _become(instance: Any, cls: type, state: State) -> None:
    instance.__class__ = cls
    instance.__setstate__(state)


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
    "jrbm._io.schema": {"Schema": _EarlySchema},
    "jrbm._io.support": {"Support": Support},
    "jrbm._io.warps": {"Warp": Warp},
    "jrbm._kernels": {"Moments": Moments},
    "jrbm._layers.binary": {"Binary": Binary},
    "jrbm._layers.categorical": {"Categorical": Categorical},
    "jrbm._layers.gaussian": {"Gaussian": Gaussian},
    "jrbm._layers.layout": {"Run": Segment},
    "jrbm._layers.mixed": {"Mixed": _EarlyMixed},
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
    """Tells `pickle` and `copy` how to take our classes apart, and where the former modules are."""
    for cls in CLASSES.values():
        copyreg.pickle(cls, _reduce)
    for name, classes in _FORMER_MODULES.items():
        module = types.ModuleType(name)
        vars(module).update(classes)
        sys.modules[name] = module


def upgrade_estimator(state: State) -> State:
    """Returns the attributes of a pickled `RBMDensity`, as today's class has them."""
    # The first estimators had no such option, and refused an unknown label.
    state = {"handle_unknown": "error"} | state
    # Estimators once kept their training chains, which could be rows of the user's table.
    state.pop("_chains_", None)
    if "params_" in state and state["params_"].schema is None:
        state["params_"] = state["params_"].replace(schema=state["schema_"])
    return state
