"""What a kind of unit must provide.

A layer has columns, and each column one or more features `φ(v)`. Given its inputs `x`, one for each
feature, a layer's columns are independent, with density `exp(base(v) + φ(v)·x - normaliser(x))`.
Users pass states, with an entry for each column. Inside, the library holds features alone.
"""

import abc
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jrbm._base import AnyArray

# Of columns, and of categories. Tables of them are made on the host.
MOST_SIZE = 2**24


class Recentring(NamedTuple):
    """New features, with `old = shift + sign·new`, their bias, and the log weight taken out."""

    shift: jax.Array
    sign: jax.Array
    bias: jax.Array
    offset: jax.Array


def pick(values: AnyArray, index: np.ndarray, axis: int = -1, fill: float = 0) -> Any:
    """`take`, with `fill` for a place past the end, and as a slice where it can be one."""
    axis, start = axis % values.ndim, int(index[0])
    if index.max() >= values.shape[axis]:
        values = jnp.concatenate([values, jnp.full_like(pick(values, index[:1], axis), fill)], axis)
    is_run = np.array_equal(index, np.arange(start, start + len(index)))
    return values[(*[slice(None)] * axis, slice(start, start + len(index)) if is_run else index)]


class Group(NamedTuple):
    """Columns of one kind and width, and where they stand in their whole layer."""

    layer: "Layer"
    columns: np.ndarray
    features: np.ndarray  # (columns, width). A place past the layer's end pads a narrow column.

    def take(self, values: jax.Array, axis: int = -1, fill: float = 0) -> jax.Array:
        """The group's part of an axis that has an entry for each feature of the whole layer."""
        return pick(values, self.features.ravel(), axis, fill)


class Layer(abc.ABC):
    """Methods act on the last axis of their arguments. The defaults suit a discrete layer."""

    num_columns: int

    @property
    @abc.abstractmethod
    def sizes(self) -> np.ndarray:
        """The number of states of each column, which is infinite for a continuous one."""

    @property
    def widths(self) -> np.ndarray:
        """The number of features of each column."""
        return np.ones(self.num_columns, int)

    @property
    def num_features(self) -> int:
        return int(self.widths.sum())

    @property
    def num_bits(self) -> float:
        """log2 of the number of states."""
        return float(np.log2(self.sizes).sum())

    def missing_bits(self, observed: np.ndarray) -> np.ndarray:
        """log2 of the number of states of each row's holes."""
        groups = [(x.layer.sizes[0], pick(observed, x.columns)) for x in self.groups(False)]
        counts = [(size, known.shape[-1] - known.sum(-1)) for size, known in groups]
        return np.sum([np.where(n > 0, np.log2(size), 0) * n for size, n in counts], axis=0)

    @property
    def is_binary(self) -> bool:
        """Whether it could be a hidden layer."""
        return False

    @property
    def layers(self) -> tuple["Layer", ...]:
        """The layers that stand side by side in this one."""
        return (self,)

    def groups(self, padded: bool = True) -> list[Group]:
        """Its columns by kind. If `padded`, narrow columns may share a group with wider ones."""
        features = np.arange(self.num_features).reshape(self.num_columns, -1)
        return [Group(self, np.arange(self.num_columns), features)]

    def join(self, pieces: list[Any], by_column: bool = False) -> Any:
        """The groups' results, in the order of the layer's own features or columns."""
        places = [group.columns if by_column else group.features.ravel() for group in self.groups()]
        order = np.argsort(np.concatenate(places))[
            : self.num_columns if by_column else self.num_features
        ]
        xp: Any = np if isinstance(pieces[0], np.ndarray) else jnp
        return pick(xp.concatenate(pieces, axis=-1), order)

    def choices(self) -> np.ndarray:
        """The feature that each state of each column turns on, shaped `(columns, states)`.

        One place past the end is a state that turns none on. Two past it pads a column that has
        fewer states. A continuous column counts as having one.
        """
        sizes, widths, end = np.nan_to_num(self.sizes, posinf=1), self.widths, self.num_features
        codes = np.arange(int(sizes.max()))[None]
        offsets = codes - (self.sizes != widths)[:, None]
        places = np.where(offsets < 0, end, (np.cumsum(widths) - widths)[:, None] + offsets)
        return np.where(codes < sizes[:, None], places, end + 1)

    def spread(self, values: AnyArray) -> Any:
        """Repeats each column's entry for each of its features."""
        if self.num_features == self.num_columns:
            return values
        return values[..., np.repeat(np.arange(self.num_columns), self.widths)]

    def resized(self, num_columns: int) -> "Layer":
        """For a layer of one kind: another, with default leaves."""
        raise NotImplementedError

    # States, and their features.

    @abc.abstractmethod
    def is_valid(self, v: AnyArray) -> Any:
        """Whether each entry is a state of its column. NumPy input gives NumPy output."""

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        """For a layer of one kind: what is wrong with `bad`, among its `values`, and the remedy."""
        raise NotImplementedError

    def features(self, v: jax.Array) -> jax.Array:
        return v

    def states(self, features: jax.Array) -> jax.Array:
        return features

    def in_data_units(self, means: jax.Array) -> jax.Array:
        """Means of features, as users see them. This is affine."""
        return means

    def base(self, features: jax.Array) -> Any:
        """`base(v)` for each column."""
        return jnp.zeros_like(features[..., : self.num_columns])

    def mean_base(self, shift: Any, stretch: Any, means: jax.Array, products: Any) -> jax.Array:
        """The mean of `base(shift + stretch·φ)`, from the means of φ and of φ times its input."""
        return self.base(shift)

    def variance(self, means: jax.Array, of_means: jax.Array) -> jax.Array:
        """Each feature's, from its overall mean and the variance of its mean given `h`."""
        return means * (1 - means)

    # The distribution given inputs.

    @abc.abstractmethod
    def normaliser(self, inputs: jax.Array) -> jax.Array:
        """One for each column."""

    def normaliser_change(self, before: jax.Array, after: jax.Array) -> jax.Array:
        """`normaliser(after) - normaliser(before)`. Not for derivatives."""
        return self.normaliser(after) - self.normaliser(before)

    @abc.abstractmethod
    def mean(self, inputs: jax.Array) -> jax.Array:
        """The mean features, which are the slope of the normaliser."""

    @abc.abstractmethod
    def mode(self, inputs: jax.Array) -> jax.Array:
        """The likeliest features."""

    @abc.abstractmethod
    def peak(self, inputs: jax.Array) -> jax.Array:
        """For each column, the most of `base(φ) - base(0) + φ·inputs`, which the mode reaches."""

    @abc.abstractmethod
    def draw(self, seeds: jax.Array, inputs: jax.Array) -> jax.Array:
        """Random features. NaN stays NaN, where a comparison would give a plausible state."""

    @abc.abstractmethod
    def entropy(self, inputs: jax.Array) -> jax.Array:
        """The entropy plus the mean of `base`, for each column."""

    @abc.abstractmethod
    def inputs_for(self, means: jax.Array, margin: float) -> jax.Array:
        """The inverse of `mean`, with each probability kept about `margin` away from 0."""

    @abc.abstractmethod
    def attainable(self, inputs: jax.Array, lowest: jax.Array, highest: jax.Array) -> jax.Array:
        """`inputs`, with no state likelier than inputs within those bounds could make it."""

    def log_conditionals(
        self, features: jax.Array, weights: jax.Array, bias: jax.Array, inputs: jax.Array
    ) -> jax.Array:
        """For a layer of one kind: log p(a column's value | the other columns), less its `base`.

        The arguments broadcast as `(..., width)`, `(..., width, H)`, `(..., width)` and `(..., H)`.
        `inputs` are those of the hidden layer, from all columns.
        """
        raise NotImplementedError

    def conditional_means(
        self, features: jax.Array, weights: jax.Array, bias: jax.Array, inputs: jax.Array
    ) -> jax.Array:
        """The mean features under the same distributions."""
        raise NotImplementedError

    # Parameters.

    @abc.abstractmethod
    def recentre(self, bias: jax.Array, push: jax.Array, lowest: jax.Array) -> Recentring:
        """Takes what all likely states share out of `bias + push`. `lowest` bounds the inputs."""

    def mean_bounds(self, lowest: jax.Array, highest: jax.Array) -> tuple[Any, Any]:
        """Bounds on the mean features, for inputs within the given ones."""
        return jnp.zeros_like(lowest), jnp.ones_like(highest)

    def blank_bias(self) -> np.ndarray:
        """A bias with which each column's normaliser is 0."""
        return np.full(self.num_features, -np.inf)

    def standardised(self, mean: jax.Array, deviation: jax.Array) -> Self:
        """This layer, with leaves that suit columns of that mean and standard deviation."""
        return self

    def held_up(self, before: Self, origin: Self) -> Self:
        """This layer after a step from `before`, with no scale far below that of `origin`."""
        return self

    def relative_to(self, origin: Self) -> Self:
        """This layer, in the units of another."""
        return self

    def absolute_from(self, origin: Self) -> Self:
        """The inverse of `relative_to`."""
        return self
