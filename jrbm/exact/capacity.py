"""How many holes a compiled program has room for. Rows with about as many share one."""

import dataclasses
import functools
import math

import numpy as np

from jrbm.exact.enumeration.sums import Options
from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary
from jrbm.layers.layout import Group, Layout, Segment
from jrbm.layers.mixed import Mixed

# Where the holes are listed, spare places multiply the work. So counts are rounded up only as far
# as is cheap: to at least so many columns of each kind, by so many bits, up to so many terms.
_ROUNDINGS = (1, 8, 2**13), (1, 4, 2**15), (0, 4, 2**17), (0, 2, 2**25)
# Where the hidden layer is listed, spare places only add to it, and a few sizes serve all rows.
_NUM_SIZES, _LEAST_SIZE = 7, 32
# If room for every column costs no more, all rows take that.
_NEGLIGIBLE_TERMS = 2**14


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The most holes that a row may have in each of the layer's `groups(padded)`.

    With no counts it may have any number, and is summed along the whole graph.
    """

    counts: tuple[int, ...] | None
    padded: bool
    segments: tuple[Segment, ...]  # of the holes
    terms: float  # the work for one row
    lists_hidden: bool

    @functools.cached_property
    def layer(self) -> Layer:
        layers = [run.layer() for run in self.segments] or [Binary(1)]
        return standardisation.without_units(layers[0] if len(layers) == 1 else Mixed(*layers))


def _capacity(
    visible: Layout, hidden: Layout, listed: str | None, padded: bool, counts: list[int]
) -> Capacity:
    groups = visible.groups(padded)
    counts = [min(int(n), len(group.columns)) for n, group in zip(counts, groups, strict=True)]
    used = [(n, group.layer) for n, group in zip(counts, groups, strict=True) if n]
    runs = tuple(layer.segments[0]._replace(num_columns=n) for n, layer in used)
    bits = sum(n * math.log2(layer.layout.sizes[0]) for n, layer in used)
    lists_hidden = bits >= hidden.num_bits if listed is None else listed == "hidden"
    width = max(hidden.num_features, sum(run.num_columns * run.width for run in runs))
    terms = width * 2.0 ** min(hidden.num_bits if lists_hidden else bits, 99)
    return Capacity(tuple(counts), padded, runs, terms, lists_hidden)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _capacity_for(
    visible: Layout, hidden: Layout, options: Options, padded: list[int], exact: list[int]
) -> Capacity:
    """For a row with so many holes in each padded group, and in each group that is not."""
    capacity, count = (
        functools.partial(_capacity, visible, hidden, options.listed),
        len(visible.sizes),
    )
    snug, graph = capacity(False, exact), options.graph
    if graph is not None and snug.terms > hidden.num_features << graph.width:
        return Capacity(None, False, (), graph.terms, False)
    if (whole := capacity(True, [count] * len(padded))).terms <= _NEGLIGIBLE_TERMS:
        return whole
    sizes = [max(2, group.layer.layout.sizes[0]) for group in visible.groups()]
    for least, spare_bits, most_terms in () if snug.lists_hidden else _ROUNDINGS:
        counts = [
            _round_up(max(own, least), max(1, int(spare_bits / math.log2(size))))
            * (size < math.inf)
            for own, size in zip(padded, sizes, strict=True)
        ]
        if (rounded := capacity(True, counts)).terms <= most_terms:
            snug = rounded
            break
    if not snug.lists_hidden:
        return snug
    unit = max(_LEAST_SIZE, math.ceil(count / _NUM_SIZES))
    return capacity(True, [_round_up(max(1, *padded), unit)] * len(padded))


def capacities(
    visible: Layout, hidden: Layout, options: Options, observed: np.ndarray | int
) -> tuple[list[Capacity], np.ndarray]:
    """Some capacities, and which of them each row of a mask takes.

    In place of a mask there may be a number: the most holes that any row has.
    """

    def count(group: Group) -> np.ndarray:
        if isinstance(observed, int):
            return np.full(1, min(observed, len(group.columns)))
        return len(group.columns) - observed.take(group.columns, axis=1).sum(1)

    groups = visible.groups()
    counts = np.stack([count(group) for group in groups + visible.groups(False)], axis=1)
    kinds, places = np.unique(counts, axis=0, return_inverse=True)
    found = [
        _capacity_for(visible, hidden, options, kind[: len(groups)], kind[len(groups) :])
        for kind in kinds.tolist()
    ]
    distinct = list(dict.fromkeys(found))
    return distinct, np.array([distinct.index(each) for each in found])[places.ravel()]
