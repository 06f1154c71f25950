"""What a kind of unit must provide. Either side of a model can use any kind.

A layer has columns, and each column one or more features `φ`. Given its inputs `x`, one for each
feature, a layer's columns are independent, with density `exp(base(φ) + φ·x - normaliser(x))`.
Users pass states, with an entry for each column. Inside, the library holds features alone, in
standard units. layout.py says where they lie, and units.py leads to and from the data's units.
"""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from jrbm.layers.layout import Group, Layout, Segment, layout_of
from jrbm.runtime import checks, xp
from jrbm.runtime.arrays import Array, as_array
from jrbm.runtime.compiling import to_device

# Of columns, and of categories. Tables of them are made on the host.
_MOST_SIZE = 2**24


class Recentring(NamedTuple):
    """New features, with `old = shift + sign·new`, their bias, and the log weight taken out."""

    shift: Array
    sign: Array
    bias: Array
    offset: Array


class Layer:
    """Methods act on the last axis of their arguments, and are written with `xp`."""

    is_real: ClassVar[bool] = False
    is_one_hot: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False
    may_be_visible: ClassVar[bool] = True
    num_columns: int
    # `Schema.layer` sets it, so that `init` can hand the schema to the model.
    schema: Any = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("num_"):
                vars(self)[name] = checks.check_count(value, name, maximum=_MOST_SIZE)
        for name, shape in self.leaf_shapes().items():
            value = getattr(self, name)
            if value is None and name != "shear":
                vars(self)[name] = np.zeros(shape, np.float32)
            elif isinstance(value, int | float) and not isinstance(value, bool):
                vars(self)[name] = to_device(np.full(shape, float(value)))
            elif isinstance(value, list | tuple) or hasattr(value, "to_numpy"):
                vars(self)[name] = to_device(as_array(value, name).astype(float))

    def __repr__(self) -> str:
        sizes = [str(value) for name, value in vars(self).items() if name.startswith("num_")]
        return f"{type(self).__name__}({', '.join(sizes)})"

    def leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    @property
    def segments(self) -> tuple[Segment, ...]:
        return (Segment(type(self), self.num_columns, getattr(self, "num_categories", 1)),)

    @property
    def layout(self) -> Layout:
        return layout_of(self.segments)

    @property
    def num_features(self) -> int:
        return self.layout.num_features

    def groups(self, padded: bool = True) -> list[Group]:
        """Those of the layout, each with its own leaves."""
        return [self.layout.groups()[0]._replace(layer=self)]

    def part(self, kind: type) -> Any:
        """All its columns of a kind that has leaves, as one layer, or None."""
        return self if isinstance(self, kind) else None

    def with_part(self, part: "Layer") -> "Layer":
        return part

    def replace(self, **leaves: Any) -> Self:
        """A copy with those leaves, which may be None."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self) | leaves)
        return copy

    # States, and their features.

    def is_valid(self, v: Array) -> Array:
        """Whether each entry is a state of its column."""
        raise NotImplementedError

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        """What is wrong with `bad`, among this kind's `values`, and the remedy."""
        raise NotImplementedError

    def features(self, v: Array) -> Array:
        return v

    def states(self, features: Array) -> Array:
        return features

    def base(self, features: Array) -> Array:
        """One for each column."""
        return xp.zeros_like(features[..., : self.num_columns])

    def mean_base(self, squares: Array, own: Self, slopes: Self) -> Array:
        """The sum of its mean `base` under a model whose layer is `own`.

        That model gives the mean `squares` of the features, and the `slopes` of its log Z.
        """
        return squares.dtype.type(0)

    # The distribution given inputs.

    def normaliser(self, inputs: Array) -> Array:
        """One for each column."""
        raise NotImplementedError

    def normaliser_change(self, before: Array, after: Array) -> Array:
        """`normaliser(after) - normaliser(before)`. Not for derivatives."""
        return self.normaliser(after) - self.normaliser(before)

    def mean(self, inputs: Array) -> Array:
        """The mean features, which are the slope of the normaliser."""
        raise NotImplementedError

    def variance(self, inputs: Array) -> Array:
        """That of each feature, which is the slope of its mean."""
        raise NotImplementedError

    def mode(self, inputs: Array) -> Array:
        """The likeliest features."""
        raise NotImplementedError

    def peak(self, inputs: Array) -> Array:
        """For each column, the most of `base(φ) - base(0) + φ·inputs`, which the mode reaches."""
        raise NotImplementedError

    def draw(self, seeds: Array, inputs: Array) -> Array:
        """Random features. NaN stays NaN, where a comparison would give a plausible state."""
        raise NotImplementedError

    def inputs_for(self, means: Array, margin: float) -> Array:
        """The inverse of `mean`, with each probability kept about `margin` away from 0."""
        raise NotImplementedError

    def recentre(self, bias: Array, push: Array, lowest: Array) -> Recentring:
        """Takes what all likely states share out of `bias + push`. `lowest` bounds the inputs."""
        zeros = xp.zeros_like(bias)
        return Recentring(zeros, zeros + 1, bias + push, zeros[0])


def check_layer(layer: Any, subject: str) -> Layer:
    """`layer`, with leaves that are arrays of the right shapes."""
    if not isinstance(layer, Layer):
        raise ValueError(f"{subject} must be a layer, such as jrbm.Gaussian(3), but is {layer!r}.")
    layer = jax.tree.map_with_path(lambda path, leaf: as_array(leaf, path[-1].name), layer)
    for group in layer.groups():
        for name, shape in group.layer.leaf_shapes().items():
            if (leaf := getattr(group.layer, name)) is not None and leaf.shape != shape:
                raise ValueError(
                    f"{name} has shape {leaf.shape}, but the columns of {group.layer} call for "
                    f"{shape}. For a batch of models, use jax.vmap."
                )
    return layer
