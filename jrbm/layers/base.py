"""What a kind of unit must provide. Either side of a model can use any kind.

A layer has columns, and each column one or more features `φ`. Given its inputs `x`, one for each
feature, a layer's columns are independent, and each has the density

    p(φ | x) = exp(base(φ) + φ·x - normaliser(x))

Users pass *states*, with an entry for each column. Inside, the library holds *features* alone, in
standard units. layout.py says where they lie, and standardisation.py leads to and from the data's
own units.
"""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from jrbm.layers.layout import Group, Kind, Layout, Segment, layout_of
from jrbm.runtime import checks, xp
from jrbm.runtime.arrays import Array, Scalar, as_array
from jrbm.runtime.compiling import to_device

# The most columns, and the most categories. Tables of that length are made on the host.
_MAX_SIZE = 2**24


class Recentring(NamedTuple):
    """A change of features, `old = shift + sign·new`, after which no bias is huge.

    Attributes:
        shift: One for each feature.
        sign: 1 or -1 for each feature.
        bias: The bias of the new features.
        offset: The log weight that the change takes out of every state.
    """

    shift: Array
    sign: Array
    bias: Array
    offset: Scalar


class ColumnTerms(NamedTuple):
    """All that a visible column's distribution given the other columns depends on.

    The leading axes, for rows and columns, broadcast against each other.

    Attributes:
        features: Those of the column's value, shaped `(..., width)`.
        weights: Its rows of the weights, shaped `(..., width, hidden features)`.
        bias: Its biases, shaped `(..., width)`.
        hidden_inputs: `c + φ·W` over all columns, this one too, shaped `(..., hidden features)`.
    """

    features: Array
    weights: Array
    bias: Array
    hidden_inputs: Array


class Layer:
    """The base of all layers, which are frozen dataclasses and pytrees.

    Methods act on the last axis of their arguments. They are written with `xp`, so they run in
    NumPy on concrete arrays, and can be traced.

    Attributes:
        is_real: Whether a column of this kind holds a real number.
        is_one_hot: Whether it holds a code, and has a feature for each category.
        is_linear: Whether its mean equals its input.
        may_be_visible: Whether it can hold data.
        num_columns: The number of columns.
        schema: `Schema.layer` sets it, so that `init` can hand it on. No layer looks into it.
    """

    is_real: ClassVar[bool] = False
    is_one_hot: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False
    may_be_visible: ClassVar[bool] = True
    num_columns: int
    schema: Any = None

    # Construction.

    def __post_init__(self) -> None:
        for name, size in self.sizes().items():
            object.__setattr__(self, name, checks.check_count(size, name, maximum=_MAX_SIZE))

    def _convert_leaf(self, name: str) -> None:
        """Makes an array of a parameter given as None for zeros, as one number, or as a list."""
        value = getattr(self, name)
        shape = self.leaf_shapes()[name]
        if value is None:
            value = np.zeros(shape, np.float32)
        elif isinstance(value, int | float) and not isinstance(value, bool):
            value = to_device(np.full(shape, float(value)))
        elif isinstance(value, list | tuple) or hasattr(value, "to_numpy"):
            value = to_device(as_array(value, name).astype(float))
        object.__setattr__(self, name, value)

    def replace(self, **fields: object) -> Self:
        """Returns a copy with those fields changed. They are neither converted nor checked."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **fields)
        return copy

    def __repr__(self) -> str:
        sizes = ", ".join(str(size) for size in self.sizes().values())
        return f"{type(self).__name__}({sizes})"

    # Structure.

    def sizes(self) -> dict[str, int]:
        """Returns the constructor's positional arguments, by name."""
        return {"num_columns": self.num_columns}

    def leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of the layer's own parameters, by name."""
        return {}

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The columns in order, as runs of one kind."""
        return (Segment(type(self), self.num_columns),)

    @property
    def layout(self) -> Layout:
        """Where the columns and their features lie."""
        return layout_of(self.segments)  # type: ignore[arg-type]

    @property
    def num_features(self) -> int:
        """The number of features, and so of the layer's biases."""
        return self.layout.num_features

    def groups(self, padded: bool = True) -> list[Group]:
        """Returns the groups of the layout, each with its share of this layer's parameters."""
        (group,) = self.layout.groups()
        return [Group(self, group.columns, group.features)]

    def part(self, kind: type[Kind]) -> Kind | None:
        """Returns all the columns of a kind that has parameters as one layer, or None if none."""
        return self if isinstance(self, kind) else None

    def with_part(self, part: "Layer") -> "Layer":
        """Returns the layer with `part` in the place of its columns of that kind."""
        return part

    # States `(..., columns)`, and their features `(..., features)`.

    def is_valid(self, v: Array) -> Array:
        """Returns whether each entry of `v`, which may have any dtype, is a state of its column."""
        raise NotImplementedError

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        """Ends an error that begins "Column 3 of v", with what is wrong and its remedy.

        `bad` is the entry that is no state, among the `values` of all the columns of this kind.
        `name` is what the user calls the states.
        """
        raise NotImplementedError

    def features(self, v: Array) -> Array:
        """Returns the features of some states."""
        return v

    def states(self, features: Array) -> Array:
        """Returns the states that have those features."""
        return features

    def base(self, features: Array) -> Array:
        """Returns each column's log weight when it has no input, shaped `(..., columns)`."""
        return xp.zeros_like(features[..., : self.num_columns])

    def mean_base(self, squares: Array, model_layer: Self, slopes: Self) -> Scalar:
        """Returns the mean of `base`, summed over the columns, under some model.

        Args:
            squares: The model's mean square of each feature.
            model_layer: The model's own layer, which may have other parameters than this one.
            slopes: The gradient of the model's log Z in `model_layer`.
        """
        return squares.dtype.type(0)

    # The distribution given inputs, which are shaped `(..., features)`.

    def normaliser(self, inputs: Array) -> Array:
        """Returns `log Σ exp(base(φ) + φ·inputs)` over each column's states: `(..., columns)`."""
        raise NotImplementedError

    def total_normaliser(self, inputs: Array) -> Array:
        """Returns the `normaliser` summed over the columns, shaped `(...)`."""
        return self.normaliser(inputs).sum(-1)

    def normaliser_change(self, before: Array, after: Array) -> Array:
        """Returns `normaliser(after) - normaliser(before)`, quickly. It is not for derivatives."""
        return self.normaliser(after) - self.normaliser(before)

    def gain(self, inputs: Array, moves: Array) -> Array:
        """Returns what the summed-out layer's log weight gains if its inputs move: `(...)`."""
        return (self.normaliser(inputs + moves) - self.normaliser(inputs)).sum(-1)

    def mean(self, inputs: Array) -> Array:
        """Returns the mean of each feature, which is the slope of the normaliser."""
        raise NotImplementedError

    def variance(self, inputs: Array) -> Array:
        """Returns the variance of each feature, which is the slope of its mean."""
        raise NotImplementedError

    def mode(self, inputs: Array) -> Array:
        """Returns the features of the likeliest state."""
        raise NotImplementedError

    def peak(self, inputs: Array) -> Array:
        """Returns each column's largest `base(φ) - base(0) + φ·inputs`, which its mode reaches."""
        raise NotImplementedError

    def draw(self, seeds: Array, inputs: Array) -> Array:
        """Returns the features of a random state, for each of the seeds `(..., 2)`.

        A NaN input gives NaN, where a comparison would give a plausible state.
        """
        raise NotImplementedError

    def inputs_for(self, means: Array, margin: float) -> Array:
        """Returns the inverse of `mean`, with each probability kept about `margin` away from 0."""
        raise NotImplementedError

    def recentre(self, bias: Array, push: Array, lowest: Array) -> Recentring:
        """Finds features for which what all likely states share is taken out of the bias.

        Args:
            bias: The layer's bias.
            push: What recentring the other layer adds to that bias.
            lowest: A lower bound on each input, over the states of the other layer.
        """
        zeros = xp.zeros_like(bias)
        return Recentring(shift=zeros, sign=zeros + 1, bias=bias + push, offset=zeros[0])

    # The distribution given the other visible columns.

    def conditional(self, column: ColumnTerms, hidden: "Layer") -> tuple[Array, Array]:
        """Sums the `hidden` layer out, for columns of this kind given all the others.

        Returns:
            The log probability of each column's value, shaped `(...)`, and the mean of its
            features, shaped `(..., width)`.
        """
        raise NotImplementedError


def check_layer(layer: object, subject: str) -> Layer:
    """Returns `layer` with parameters that are arrays, and raises unless their shapes are right.

    An error calls the layer `subject`.
    """
    if not isinstance(layer, Layer):
        raise ValueError(f"{subject} must be a layer, such as jrbm.Gaussian(3), but is {layer!r}.")
    layer = jax.tree.map_with_path(lambda path, leaf: as_array(leaf, path[-1].name), layer)
    for group in layer.groups():
        for name, shape in group.layer.leaf_shapes().items():
            leaf = getattr(group.layer, name)
            if leaf is not None and leaf.shape != shape:
                raise ValueError(
                    f"{name} has shape {leaf.shape}, but the columns of {group.layer} call for "
                    f"{shape}. For a batch of models, use jax.vmap."
                )
    return layer
