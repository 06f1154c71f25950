"""Columns of several kinds, side by side.

Inside, columns are grouped by kind, so that a program's size does not grow with their interleaving.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jrbm.layers.base import Layer, Recentring, check_layer
from jrbm.layers.discrete import Binary, Categorical
from jrbm.layers.gaussian import Gaussian
from jrbm.layers.layout import Group, Segment, take_or_fill
from jrbm.layers.rectified import DoubleRectified, Rectified
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.trees import register_leaves

# By their names in files.
_KINDS: dict[str, Any] = {
    "binary": Binary,
    "categorical": Categorical,
    "gaussian": Gaussian,
    "rectified": Rectified,
    "double_rectified": DoubleRectified,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def _forward(method: str, fill: float = -np.inf, by_column: bool = False) -> Callable[..., Array]:
    """A method that each group answers for its own features. The default fill pads inputs."""

    def call(self: "Mixed", *args: Any) -> Array:
        def own(group: Group) -> list[Any]:
            return [group.take(x, fill=fill) if np.ndim(x) else x for x in args]

        pieces = [getattr(group.layer, method)(*own(group)) for group in self.groups()]
        return self.layout.join(pieces, by_column)

    return call


def _joined(parts: list[Layer]) -> Layer | None:
    """Layers of one kind, as one."""
    if not parts:
        return None
    count, leaves = sum(part.num_columns for part in parts), {}
    for name in parts[0].leaf_shapes():
        own = [getattr(part, name) for part in parts]
        if name != "shear":
            leaves[name] = xp.concatenate(own)
        elif any(block is not None for block in own):
            ends = np.cumsum([part.num_columns for part in parts]).tolist()
            blocks = [(x, end) for x, end in zip(own, ends, strict=True) if x is not None]
            leaves[name] = sum(xp.pad(x, (end - len(x), count - end)) for x, end in blocks)
    return parts[0].replace(num_columns=count, **leaves)


@register_leaves("gaussian", "double_rectified")
@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Mixed(Layer):
    """Layers side by side: their columns, and their rows of the weights, follow in the given order.

    It has one `loc` and one `log_scale`, with an entry for each Gaussian column in order, and so
    for its other leaves. One `shear` spans all those columns.

    Example:
        >>> import jrbm
        >>> layer = jrbm.Mixed(jrbm.Gaussian(2), jrbm.Categorical(1, 3), jrbm.Binary(1))
        >>> layer.num_columns, layer.num_features, layer.layers[1]
        (4, 6, Categorical(1, 3))
    """

    parts: tuple[Segment, ...]
    gaussian: Gaussian | None
    double_rectified: DoubleRectified | None = None

    def __init__(self, *layers: Layer) -> None:
        if not layers:
            raise ValueError("Mixed needs at least one layer, as in Mixed(Binary(2), Gaussian(3)).")
        checked = [check_layer(layer, "Each argument of Mixed") for layer in layers]
        vars(self)["parts"] = tuple(run for layer in checked for run in layer.segments)
        for kind in (Gaussian, DoubleRectified):
            own = [part for layer in checked if (part := layer.part(kind)) is not None]
            vars(self)[_NAMES[kind]] = _joined(own)

    def __repr__(self) -> str:
        names = [repr(run.layer()) for run in self.parts[:7]]
        return f"Mixed({', '.join(names if len(names) < 7 else [*names[:5], '...'])})"

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers that stand side by side, each with its own part of the leaves.

        Of a `shear`, each has only the block among its own columns.
        """
        ends, found = dict.fromkeys(_NAMES, 0), []
        for run in self.parts:
            own, leaves = slice(ends[run.kind], ends[run.kind] + run.num_columns), {}
            ends[run.kind], layer = own.stop, run.layer()
            for name, shape in layer.leaf_shapes().items():
                if (leaf := getattr(self.part(run.kind), name)) is not None:
                    rest = [own if name == "shear" else slice(None)] * (len(shape) - 1)
                    leaves[name] = leaf[..., own, *rest]
            found.append(layer.replace(**leaves))
        return tuple(found)

    @property
    def segments(self) -> tuple[Segment, ...]:
        return self.parts

    @property
    def num_columns(self) -> int:  # type: ignore[override]
        return len(self.layout.sizes)

    def groups(self, padded: bool = True) -> list[Group]:
        groups = self.layout.groups(padded)
        return [x._replace(layer=self.part(type(x.layer)) or x.layer) for x in groups]

    def part(self, kind: type) -> Any:
        return getattr(self, _NAMES[kind], None)

    def with_part(self, part: Layer) -> Layer:
        return self.replace(**{_NAMES[type(part)]: part})

    def is_valid(self, v: Array) -> Array:
        pieces = [
            group.layer.is_valid(take_or_fill(v, group.columns)) for group in self.groups(False)
        ]
        order = np.argsort(np.concatenate([group.columns for group in self.groups(False)]))
        return take_or_fill(xp.concatenate(pieces, axis=-1), order)

    def features(self, v: Array) -> Array:
        return self.layout.join(
            [x.layer.features(take_or_fill(v, x.columns)) for x in self.groups()]
        )

    states = _forward("states", fill=0, by_column=True)
    base = _forward("base", fill=0, by_column=True)
    normaliser = _forward("normaliser", by_column=True)
    normaliser_change = _forward("normaliser_change", by_column=True)
    mean = _forward("mean")
    variance = _forward("variance")
    mode = _forward("mode")
    peak = _forward("peak", by_column=True)
    inputs_for = _forward("inputs_for", fill=1)

    def mean_base(self, squares: Array, own: Layer, slopes: Layer) -> Array:
        groups = zip(self.groups(), own.groups(), slopes.groups(), strict=True)
        return sum(a.layer.mean_base(a.take(squares), b.layer, c.layer) for a, b, c in groups)

    def draw(self, seeds: Array, inputs: Array) -> Array:
        pieces = [
            group.layer.draw(random.fold(seeds, number), group.take(inputs, fill=-np.inf))
            for number, group in enumerate(self.groups())
        ]
        return self.layout.join(pieces)

    def recentre(self, bias: Array, push: Array, lowest: Array) -> Recentring:
        found = [
            x.layer.recentre(x.take(bias, fill=-np.inf), x.take(push), x.take(lowest, fill=-np.inf))
            for x in self.groups()
        ]
        *vectors, offsets = map(list, zip(*found, strict=True))
        shift, sign, new_bias = map(self.layout.join, vectors)
        return Recentring(shift, sign, new_bias, sum(offsets))


def describe(layer: Layer) -> Any:
    """For files: a dictionary for a layer of one kind, and a list of them for a mixed one."""
    if isinstance(layer, Mixed):
        return [describe(run.layer()) for run in layer.segments]
    sizes = {name: value for name, value in vars(layer).items() if name.startswith("num_")}
    return {"kind": _NAMES[type(layer)]} | sizes


def from_description(description: Any, num_features: int) -> Layer:
    """The layer, with default leaves. It may have no more than `num_features` features."""
    if isinstance(description, list):
        return Mixed(*(from_description(dict(part), num_features) for part in description))
    sizes = dict(description)
    kind = _KINDS[sizes.pop("kind")]
    if max(sizes.values()) > num_features:
        raise ValueError(f"{description} is too large for weights with {num_features} features.")
    return kind(**sizes)
