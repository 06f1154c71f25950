"""A layer's structure as plain data, for files."""

from typing import Any

from jrbm._layers.binary import Binary
from jrbm._layers.categorical import Categorical
from jrbm._layers.gaussian import Gaussian
from jrbm._layers.layer import Layer
from jrbm._layers.mixed import Mixed

_KINDS = {"binary": Binary, "categorical": Categorical, "gaussian": Gaussian}


def describe(layer: Layer) -> Any:
    """A dictionary for a layer of one kind, and a list of them for a mixed one."""
    if isinstance(layer, Mixed):
        return [describe(part) for part in layer.layers]
    sizes = {name: value for name, value in vars(layer).items() if name.startswith("num_")}
    return {"kind": type(layer).__name__.lower()} | sizes


def from_description(description: Any, num_features: int) -> Layer:
    """The layer, with default leaves. It may have no more than `num_features` features."""
    if isinstance(description, list):
        return Mixed(*(from_description(dict(part), num_features) for part in description))
    sizes = dict(description)
    kind = _KINDS[sizes.pop("kind")]
    if max(sizes.values()) > num_features:
        raise ValueError(f"{description} is too large for weights with {num_features} rows.")
    return kind(**sizes)
