"""Columns of several kinds side by side, and the description of any layer in a file.

Each method of `Mixed` hands every group of columns to the layer of its kind, and joins the results.
layout.py makes the groups, and base.py describes the methods.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jrbm.layers.base import Layer, Recentring, check_layer
from jrbm.layers.discrete import Binary, Categorical
from jrbm.layers.gaussian import Gaussian
from jrbm.layers.layout import Group, Kind, Segment
from jrbm.layers.rectified import DoubleRectified, Rectified
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.trees import register_leaves

# By their names in files.
_KINDS: dict[str, Callable[..., Layer]] = {
    "binary": Binary,
    "categorical": Categorical,
    "gaussian": Gaussian,
    "rectified": Rectified,
    "double_rectified": DoubleRectified,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}
# The input of a category that only pads its group, and so is never on.
_NEVER = -np.inf
_MAX_SEGMENTS_IN_REPR = 6


@register_leaves("gaussian", "double_rectified")
@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Mixed(Layer):
    """Layers side by side: their columns, and their rows of the weights, follow in the given order.

    It has one `loc` and one `log_scale`, with an entry for each Gaussian column in order, and so
    for its other leaves. One `shear` spans all those columns.

    Attributes:
        parts: The kind and size of each of the layers.
        gaussian: All the Gaussian columns as one layer, which holds their leaves, or None.
        double_rectified: The same for dReLU units.

    Examples:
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
        segments = tuple(segment for layer in checked for segment in layer.segments)
        gaussians = _parts_of_kind(checked, Gaussian)
        gaussian = Gaussian.concatenate(gaussians) if gaussians else None
        drelus = _parts_of_kind(checked, DoubleRectified)
        double_rectified = DoubleRectified.concatenate(drelus) if drelus else None
        object.__setattr__(self, "parts", segments)
        object.__setattr__(self, "gaussian", gaussian)
        object.__setattr__(self, "double_rectified", double_rectified)

    def __getstate__(self) -> dict[str, Any]:
        """Gives the parts as plain tuples, with each kind by its name in files if it has one."""
        parts = [(_NAMES.get(kind, kind), *sizes) for kind, *sizes in self.parts]
        return vars(self) | {"parts": parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = [Segment._make([_KINDS.get(kind, kind), *sizes]) for kind, *sizes in state["parts"]]
        vars(self).update(state, parts=tuple(parts))

    def __repr__(self) -> str:
        if len(self.parts) <= _MAX_SEGMENTS_IN_REPR:
            names = [repr(segment.layer()) for segment in self.parts]
        else:
            names = [repr(segment.layer()) for segment in self.parts[: _MAX_SEGMENTS_IN_REPR - 1]]
            names.append("...")
        return f"Mixed({', '.join(names)})"

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers that stand side by side, each with its own part of the leaves.

        Of a `shear`, each has only the block among its own columns.
        """
        num_passed: collections.Counter[type[Layer]] = collections.Counter()
        layers: list[Layer] = []
        for segment in self.parts:
            start = num_passed[segment.kind]
            num_passed[segment.kind] += segment.num_columns
            part = self.part(segment.kind)
            if isinstance(part, Gaussian | DoubleRectified):
                layers.append(part.cut(slice(start, start + segment.num_columns)))
            else:
                layers.append(segment.layer())
        return tuple(layers)

    @property
    def segments(self) -> tuple[Segment, ...]:
        return self.parts

    @property
    def num_columns(self) -> int:  # type: ignore[override]
        """The number of columns of all the layers."""
        return len(self.layout.sizes)

    def groups(self, padded: bool = True) -> list[Group]:
        groups = []
        for group in self.layout.groups(padded):
            part = self.part(type(group.layer))
            groups.append(group if part is None else Group(part, group.columns, group.features))
        return groups

    def part(self, kind: type[Kind]) -> Kind | None:
        for part in (self.gaussian, self.double_rectified):
            if isinstance(part, kind):
                return part
        return None

    def with_part(self, part: Layer) -> Layer:
        if isinstance(part, Gaussian):
            return self.replace(gaussian=part)
        return self.replace(double_rectified=part)

    def _split(self, values: Array, fill: float) -> list[tuple[Layer, Array]]:
        """Returns each group's layer and its share of `(..., features)`, padded with `fill`."""
        return [(group.layer, group.take(values, fill=fill)) for group in self.groups()]

    def is_valid(self, v: Array) -> Array:
        # In a padded group, a narrow column would accept the codes of the widest.
        groups = self.groups(padded=False)
        pieces = [group.layer.is_valid(group.take_columns(v)) for group in groups]
        return self.layout.join_columns(pieces, padded=False)

    def features(self, v: Array) -> Array:
        pieces = [group.layer.features(group.take_columns(v)) for group in self.groups()]
        return self.layout.join(pieces)

    def states(self, features: Array) -> Array:
        pieces = [layer.states(share) for layer, share in self._split(features, 0)]
        return self.layout.join_columns(pieces)

    def base(self, features: Array) -> Array:
        pieces = [layer.base(share) for layer, share in self._split(features, 0)]
        return self.layout.join_columns(pieces)

    def mean_base(self, squares: Array, model_layer: Self, slopes: Self) -> Scalar:
        total = squares.dtype.type(0)
        all_groups = zip(self.groups(), model_layer.groups(), slopes.groups(), strict=True)
        for group, in_model, in_slopes in all_groups:
            share = group.take(squares)
            total = total + group.layer.mean_base(share, in_model.layer, in_slopes.layer)
        return total

    def normaliser(self, inputs: Array) -> Array:
        pieces = [layer.normaliser(share) for layer, share in self._split(inputs, _NEVER)]
        return self.layout.join_columns(pieces)

    def normaliser_change(self, before: Array, after: Array) -> Array:
        pieces = []
        for group in self.groups():
            share_before = group.take(before, fill=_NEVER)
            share_after = group.take(after, fill=_NEVER)
            pieces.append(group.layer.normaliser_change(share_before, share_after))
        return self.layout.join_columns(pieces)

    def mean(self, inputs: Array) -> Array:
        pieces = [layer.mean(share) for layer, share in self._split(inputs, _NEVER)]
        return self.layout.join(pieces)

    def variance(self, inputs: Array) -> Array:
        pieces = [layer.variance(share) for layer, share in self._split(inputs, _NEVER)]
        return self.layout.join(pieces)

    def mode(self, inputs: Array) -> Array:
        pieces = [layer.mode(share) for layer, share in self._split(inputs, _NEVER)]
        return self.layout.join(pieces)

    def peak(self, inputs: Array) -> Array:
        pieces = [layer.peak(share) for layer, share in self._split(inputs, _NEVER)]
        return self.layout.join_columns(pieces)

    def draw(self, seeds: Array, inputs: Array) -> Array:
        pieces = []
        for number, (layer, share) in enumerate(self._split(inputs, _NEVER)):
            pieces.append(layer.draw(random.fold(seeds, number), share))
        return self.layout.join(pieces)

    def inputs_for(self, means: Array, margin: float) -> Array:
        # Padding is dropped in the join. Until then, a mean of 1 gives it a finite log.
        pieces = [layer.inputs_for(share, margin) for layer, share in self._split(means, 1)]
        return self.layout.join(pieces)

    def recentre(self, bias: Array, push: Array, lowest: Array) -> Recentring:
        pieces = [
            group.layer.recentre(
                group.take(bias, fill=_NEVER), group.take(push), group.take(lowest, fill=_NEVER)
            )
            for group in self.groups()
        ]
        return Recentring(
            shift=self.layout.join([piece.shift for piece in pieces]),
            sign=self.layout.join([piece.sign for piece in pieces]),
            bias=self.layout.join([piece.bias for piece in pieces]),
            offset=functools.reduce(xp.add, [piece.offset for piece in pieces]),
        )


def _parts_of_kind(layers: list[Layer], kind: type[Kind]) -> list[Kind]:
    parts = [layer.part(kind) for layer in layers]
    return [part for part in parts if part is not None]


def describe(layer: Layer) -> Any:
    """Returns a layer's kind and sizes as a dictionary, or for a mixed layer a list of those."""
    if isinstance(layer, Mixed):
        return [describe(segment.layer()) for segment in layer.segments]
    return {"kind": _NAMES[type(layer)], **layer.sizes()}


def from_description(description: Any, num_features: int) -> Layer:
    """Returns the layer that `describe` described, with default leaves.

    A size above `num_features` is refused, so that a damaged file cannot ask for a huge layer.
    """
    if isinstance(description, list):
        return Mixed(*(from_description(dict(part), num_features) for part in description))
    sizes = dict(description)
    kind = _KINDS[sizes.pop("kind")]
    if max(sizes.values()) > num_features:
        raise ValueError(f"{description} is too large for weights with {num_features} features.")
    return kind(**sizes)
