"""How a layer's columns and their features are laid out. It depends on no parameter."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array

# Categorical columns of unlike widths share a group while padding at most doubles their features.
# A small group may waste this many more, since a group of its own would cost more to compile.
_SPARE_FEATURES = 64


class Segment(NamedTuple):
    """Neighbouring columns of one kind."""

    kind: Any  # a class of layer
    num_columns: int
    width: int = 1  # the features of each

    def layer(self) -> Any:
        """With default leaves."""
        return self.kind(*self[1 : 2 + self.kind.is_one_hot])


def take_or_fill(values: Array, index: np.ndarray, axis: int = -1, fill: float = 0) -> Array:
    """`take`, with `fill` for a place past the end, and as a slice where it can be one."""
    axis, start = axis % values.ndim, int(index[0])
    if index.max() >= values.shape[axis]:
        values = xp.concatenate(
            [values, xp.full_like(take_or_fill(values, index[:1] * 0, axis), fill)], axis
        )
    is_run = np.array_equal(index, np.arange(start, start + len(index)))
    return values[(*[slice(None)] * axis, slice(start, start + len(index)) if is_run else index)]


class Group(NamedTuple):
    """Columns of one kind and width, and where they stand in their whole layer."""

    layer: Any
    columns: np.ndarray
    features: np.ndarray  # (columns, width). A place past the layer's end pads a narrow column.

    def take(self, values: Array, axis: int = -1, fill: float = 0) -> Array:
        """The group's part of an axis that has an entry for each feature of the whole layer."""
        return take_or_fill(values, self.features.ravel(), axis, fill)


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    segments: tuple[Segment, ...]
    sizes: np.ndarray  # the number of states of each column, which is infinite for a real one
    widths: np.ndarray  # the number of features of each column

    @functools.cached_property
    def num_features(self) -> int:
        return int(self.widths.sum())

    @functools.cached_property
    def real(self) -> np.ndarray:
        """Whether each column holds real numbers."""
        return np.isinf(self.sizes)

    @functools.cached_property
    def is_discrete(self) -> bool:
        return not self.real.any()

    @functools.cached_property
    def is_binary(self) -> bool:
        return self.is_discrete and not any(run.kind.is_one_hot for run in self.segments)

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether each mean is its input, and so the normaliser a quadratic."""
        return all(run.kind.is_linear for run in self.segments)

    @functools.cached_property
    def num_bits(self) -> float:
        """log2 of the number of states."""
        return float(np.log2(self.sizes).sum())

    def missing_bits(self, observed: np.ndarray) -> np.ndarray:
        """log2 of the number of states of each row's holes."""
        groups = [
            (self.sizes[x.columns[0]], take_or_fill(observed, x.columns))
            for x in self.groups(False)
        ]
        counts = [(size, known.shape[-1] - known.sum(-1)) for size, known in groups]
        return np.sum([np.where(n > 0, np.log2(size), 0) * n for size, n in counts], axis=0)

    def matches(self, other: "Layout") -> bool:
        """Whether the columns are alike, however they are cut into runs."""
        pairs = zip(self.groups(False), other.groups(False), strict=False)
        return np.array_equal(self.widths, other.widths) and all(
            type(a.layer) is type(b.layer) and np.array_equal(a.columns, b.columns)
            for a, b in pairs
        )

    def spread(self, values: Array) -> Array:
        """Repeats each column's entry for each of its features."""
        if self.num_features == len(self.widths):
            return values
        return values[..., np.repeat(np.arange(len(self.widths)), self.widths)]

    @functools.cached_property
    def choices(self) -> np.ndarray:
        """The feature that each state of each column turns on, shaped `(columns, states)`.

        One place past the end is a state that turns none on. Two past it pads a column that has
        fewer states. A real column counts as having one.
        """
        sizes, widths, end = np.where(self.real, 1, self.sizes), self.widths, self.num_features
        codes = np.arange(int(sizes.max()))[None]
        offsets = codes - (self.sizes != widths)[:, None]
        places = np.where(offsets < 0, end, (np.cumsum(widths) - widths)[:, None] + offsets)
        return np.where(codes < sizes[:, None], places, end + 1).astype(np.int32)

    def blank_bias(self, dtype: Any) -> np.ndarray:
        """A bias with which each column's normaliser is 0: a discrete one has its first state."""
        bias = np.append(np.where(self.spread(self.real), 0, -np.inf), 0)
        bias[self.choices[:, 0]] = 0
        return bias[:-1].astype(dtype)

    def groups(self, padded: bool = True) -> list[Group]:
        """Its columns by kind. If `padded`, narrow columns may share a group with wider ones."""
        return self._groups[padded]

    @functools.cached_property
    def _groups(self) -> list[list[Group]]:
        return [_grouped(self, padded) for padded in (False, True)]

    def join(self, pieces: list[Array], by_column: bool = False) -> Array:
        """The groups' results, in the order of the layer's own features or columns."""
        places = [group.columns if by_column else group.features.ravel() for group in self.groups()]
        count = len(self.widths) if by_column else self.num_features
        return take_or_fill(
            xp.concatenate(pieces, axis=-1), np.argsort(np.concatenate(places))[:count]
        )


def _grouped(layout: Layout, padded: bool) -> list[Group]:
    widths, counts = layout.widths, [run.num_columns for run in layout.segments]
    found: list[tuple[Any, int, np.ndarray]] = []
    shapes = {(run.kind, run.width) for run in layout.segments}
    for kind, width in sorted(shapes, key=lambda x: (not x[0].is_one_hot, -x[1], x[0].__name__)):
        chosen = np.repeat(
            [(run.kind, run.width) == (kind, width) for run in layout.segments], counts
        )
        if found and padded and kind.is_one_hot:
            both = found[-1][2] | chosen
            if found[-1][1] * both.sum() <= 2 * widths[both].sum() + _SPARE_FEATURES:
                found[-1] = (*found[-1][:2], both)
                continue
        found.append((kind, width, chosen))

    groups, starts = [], np.cumsum(widths) - widths
    for kind, width, chosen in found:
        columns, steps = np.flatnonzero(chosen), np.arange(width)
        own = steps < widths[columns, None]
        features = np.where(own, starts[columns, None] + steps, layout.num_features)
        groups.append(
            Group(
                Segment(kind, len(columns), width).layer(),
                columns.astype(np.int32),
                features.astype(np.int32),
            )
        )
    return groups


@functools.lru_cache(maxsize=256)
def layout_of(runs: tuple[Segment, ...]) -> Layout:
    sizes = [np.inf if x.kind.is_real else x.width if x.kind.is_one_hot else 2.0 for x in runs]
    counts = [run.num_columns for run in runs]
    return Layout(
        runs, np.repeat(np.array(sizes, float), counts), np.repeat([x.width for x in runs], counts)
    )
