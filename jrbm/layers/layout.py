"""Where a layer's columns and their features lie. A layout depends on no parameter.

A binary or real column has one feature, and a categorical one has a feature for each category.
Features follow the order of their columns. Arithmetic goes by *groups*, each of which gathers the
columns of one kind from wherever they stand, so a program's size does not grow with their
interleaving. Everything here is worked out once, in NumPy.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np
from jax.typing import DTypeLike

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array

if TYPE_CHECKING:
    from jrbm.layers.base import Layer

Kind = TypeVar("Kind", bound="Layer")

# Categorical columns of unlike widths share a group while padding at most doubles their features.
# A small group may waste this many more, since a group of its own would cost more to compile.
_SPARE_FEATURES = 64
# Entries that lie in more runs than this are gathered, and not sliced.
_MOST_SLICES = 4


class Segment(NamedTuple):
    """Neighbouring columns of one kind.

    Attributes:
        kind: The class of their layer, such as `Binary`.
        num_columns: How many they are.
        width: The number of features of each.
    """

    kind: type["Layer"]
    num_columns: int
    width: int = 1

    def layer(self) -> "Layer":
        """Returns a layer of these columns alone, with default parameters."""
        construct: Callable[..., Layer] = self.kind
        if self.kind.is_one_hot:
            return construct(self.num_columns, self.width)
        return construct(self.num_columns)

    @property
    def num_states(self) -> float:
        """The number of states of each column, which is infinite for a real one."""
        if self.kind.is_real:
            return np.inf
        return self.width if self.kind.is_one_hot else 2


class Group(NamedTuple, Generic[Kind]):
    """All of a layer's columns of one kind and width.

    Attributes:
        layer: A layer of those columns alone.
        columns: Their places among the columns of the whole layer.
        features: The places of their features, shaped `(columns, width)`. A place past the end of
            the whole layer pads a column that is narrower than the group.
    """

    layer: Kind
    columns: np.ndarray
    features: np.ndarray

    def take(self, values: Array, axis: int = -1, fill: float = 0) -> Array:
        """Picks the group's features from an axis that has all the layer's. Padding gets `fill`."""
        return take_or_fill(values, self.features.ravel(), axis, fill)

    def take_columns(self, values: Array) -> Array:
        """Picks the group's columns from a last axis that has all the layer's."""
        return take_or_fill(values, self.columns)


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The columns of a layer. `layout_of` makes one, which equal layers share.

    Attributes:
        segments: The columns in order, as runs of one kind.
        sizes: The number of states of each column, which is infinite for a real one.
        widths: The number of features of each column.
    """

    segments: tuple[Segment, ...]
    sizes: np.ndarray
    widths: np.ndarray

    @functools.cached_property
    def num_features(self) -> int:
        """The number of features of all the columns."""
        return int(self.widths.sum())

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The place of each column's first feature."""
        # JAX remembers how it converted an array, so a cached int64 would not survive 64-bit mode.
        return (np.cumsum(self.widths) - self.widths).astype(np.int32)

    @functools.cached_property
    def real(self) -> np.ndarray:
        """Whether each column holds real numbers."""
        return np.isinf(self.sizes)

    @functools.cached_property
    def one_hot(self) -> np.ndarray:
        """Whether each column holds the code of a category."""
        return _for_each_column(self.segments, [run.kind.is_one_hot for run in self.segments])

    @functools.cached_property
    def is_discrete(self) -> bool:
        """Whether the layer's states can be listed."""
        return not self.real.any()

    @functools.cached_property
    def is_binary(self) -> bool:
        """Whether every column holds 0 or 1."""
        return self.is_discrete and not self.one_hot.any()

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether each mean equals its input, so that the normaliser is a quadratic."""
        return all(run.kind.is_linear for run in self.segments)

    @functools.cached_property
    def may_be_visible(self) -> bool:
        """Whether every column is of a kind that can hold data."""
        return all(run.kind.may_be_visible for run in self.segments)

    @functools.cached_property
    def num_bits(self) -> float:
        """log2 of the number of states of the whole layer."""
        return float(np.log2(self.sizes).sum())

    @functools.cached_property
    def choices(self) -> np.ndarray:
        """The feature that each state of each column turns on, shaped `(columns, states)`.

        `num_features` stands for a state that turns none on, such as a binary 0, and
        `num_features + 1` pads a column that has fewer states. A real column counts as having one
        state, which turns none on.
        """
        num_states = np.where(self.real, 1, self.sizes)[:, None]
        codes = np.arange(int(num_states.max()))[None]
        # Only in a one-hot column does the first state have a feature.
        offsets = np.where(self.one_hot[:, None], codes, codes - 1)
        places = np.where(offsets < 0, self.num_features, self.starts[:, None] + offsets)
        return np.where(codes < num_states, places, self.num_features + 1).astype(np.int32)

    def blank_bias(self, dtype: DTypeLike) -> np.ndarray:
        """Returns a bias with which each column's normaliser is 0, so that it adds to no sum.

        A discrete column is then always in its first state.
        """
        bias = np.full(self.num_features, -np.inf, dtype)
        bias[self.starts[self.real | self.one_hot]] = 0
        return bias

    def missing_bits(self, observed: np.ndarray) -> np.ndarray:
        """Returns log2 of the number of states of each row's holes, for a mask `(..., columns)`."""
        bits = np.zeros(observed.shape[:-1])
        for group in self.groups(padded=False):
            num_holes = len(group.columns) - np.count_nonzero(group.take_columns(observed), -1)
            bits_per_hole = math.log2(self.sizes[group.columns[0]])
            # A real column has infinitely many, which must not meet a count of 0.
            bits += np.where(num_holes > 0, bits_per_hole, 0) * num_holes
        return bits

    def matches(self, other: "Layout") -> bool:
        """Whether two layouts have the same columns, however those are cut into segments."""
        same_kinds = np.array_equal(self._kind_names(), other._kind_names())
        return same_kinds and np.array_equal(self.widths, other.widths)

    def _kind_names(self) -> np.ndarray:
        return _for_each_column(self.segments, [run.kind.__name__ for run in self.segments])

    def spread(self, values: Array) -> Array:
        """Takes `(..., columns)` to `(..., features)`, by repeating each column's entry."""
        num_columns = len(self.widths)
        if self.num_features == num_columns:
            return values
        return values[..., np.repeat(np.arange(num_columns), self.widths)]

    def groups(self, padded: bool = True) -> list[Group]:
        """Returns the columns by kind. If `padded`, narrow ones may join a group of wider ones."""
        return self._padded_groups if padded else self._unpadded_groups

    @functools.cached_property
    def _padded_groups(self) -> list[Group]:
        return _find_groups(self, padded=True)

    @functools.cached_property
    def _unpadded_groups(self) -> list[Group]:
        return _find_groups(self, padded=False)

    def join(self, pieces: list[Array]) -> Array:
        """Joins an array `(..., its features)` from each padded group into `(..., features)`."""
        places = np.concatenate([group.features.ravel() for group in self.groups()])
        # Padding sorts last, and is cut off.
        order = np.argsort(places)[: self.num_features]
        return take_or_fill(xp.concatenate(pieces, axis=-1), order)

    def join_columns(self, pieces: list[Array], padded: bool = True) -> Array:
        """Joins an array `(..., its columns)` from each group into `(..., columns)`."""
        places = np.concatenate([group.columns for group in self.groups(padded)])
        return take_or_fill(xp.concatenate(pieces, axis=-1), np.argsort(places))


@functools.lru_cache(maxsize=256)
def layout_of(segments: tuple[Segment, ...]) -> Layout:
    """Returns the layout of a layer with those segments."""
    sizes = _for_each_column(segments, [float(run.num_states) for run in segments])
    widths = _for_each_column(segments, [run.width for run in segments])
    return Layout(segments, sizes, widths)


def _for_each_column(segments: tuple[Segment, ...], values: list) -> np.ndarray:
    """Repeats a value for each segment, to give one for each column."""
    return np.repeat(values, [run.num_columns for run in segments])


def _find_groups(layout: Layout, padded: bool) -> list[Group]:
    """Returns the categorical groups from the widest down, and then the others by name."""
    segments = layout.segments
    shapes = {(run.kind, run.width) for run in segments}
    groups: list[Group] = []
    for kind, width in sorted(shapes, key=_group_order):
        is_member = [run.kind is kind and run.width == width for run in segments]
        columns = np.flatnonzero(_for_each_column(segments, is_member))
        if padded and kind.is_one_hot and groups:
            wider = groups[-1]
            merged = _make_group(layout, kind, np.union1d(wider.columns, columns))
            num_needed = layout.widths[merged.columns].sum()
            if merged.features.size <= 2 * num_needed + _SPARE_FEATURES:
                groups[-1] = merged
                continue
        groups.append(_make_group(layout, kind, columns))
    return groups


def _group_order(shape: tuple[type["Layer"], int]) -> tuple[bool, int, str]:
    kind, width = shape
    return not kind.is_one_hot, -width, kind.__name__


def _make_group(layout: Layout, kind: type["Layer"], columns: np.ndarray) -> Group:
    """Returns the group of those columns, padded to the widest of them."""
    width = int(layout.widths[columns].max())
    offsets = np.arange(width)
    is_padding = offsets >= layout.widths[columns, None]
    features = np.where(is_padding, layout.num_features, layout.starts[columns, None] + offsets)
    layer = Segment(kind, len(columns), width).layer()
    return Group(layer, columns.astype(np.int32), features.astype(np.int32))


def take_or_fill(values: Array, index: np.ndarray, axis: int = -1, fill: float = 0) -> Array:
    """Picks the entries `index` along an axis. An index equal to its length gives `fill`."""
    leading = tuple(slice(None) for _ in range(axis % values.ndim))
    if index.max() >= values.shape[axis]:
        filler = xp.full_like(values[(*leading, slice(1))], fill)
        values = xp.concatenate([values, filler], axis)
    # XLA fuses a few slices into what reads them, where a gather would transpose and copy.
    jumps = np.flatnonzero(index[1:] != index[:-1] + 1)
    if len(jumps) >= _MOST_SLICES:
        entries: tuple = (*leading, index)
        return values[entries]
    firsts = [index[0], *index[jumps + 1]]
    lasts = [*index[jumps], index[-1]]
    runs = [slice(int(first), int(last) + 1) for first, last in zip(firsts, lasts, strict=True)]
    pieces = [values[(*leading, run)] for run in runs]
    return pieces[0] if len(pieces) == 1 else xp.concatenate(pieces, axis)
