"""Which compiled program sums out a row's holes. Rows with about as many holes share one."""

import dataclasses
import math

import jax
import numpy as np

from jrbm._exact.graphs import Graph
from jrbm._layers import Group, Layer

# Where the holes are listed, spare places multiply the work. So counts are rounded up only as far
# as is cheap: to at least so many columns of each kind, by so many bits, up to so many in all.
_ROUNDINGS = (1, 4, 10), (0, 4, 8), (0, 2, 16)
# Where the hidden layer is listed, spare places only add to it, and a few sizes serve all rows.
_NUM_SIZES, _LEAST_SIZE = 7, 16


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Capacity:
    """The most holes that a row may have in each of `layer.groups(padded)`."""

    counts: tuple[int, ...]
    padded: bool
    bits: float  # log2 of the states of so many holes
    num_features: int
    graph: Graph | None = None  # with one, any number: the row is a sum along the whole graph

    def terms(self, num_hidden: int) -> int:
        """The work for one row."""
        if self.graph is not None:
            return self.graph.terms
        return max(self.num_features, num_hidden) << math.ceil(min(self.bits, num_hidden))


def _capacity(layer: Layer, padded: bool, counts: list[int]) -> Capacity:
    groups = layer.groups(padded)
    counts = [min(int(n), len(group.columns)) for n, group in zip(counts, groups, strict=True)]
    used = [group.layer.resized(n) for n, group in zip(counts, groups, strict=True) if n]
    bits, num_features = sum(x.num_bits for x in used), sum(x.num_features for x in used)
    return Capacity(tuple(counts), padded, bits, num_features)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def capacity_for(
    layer: Layer, padded: list[int], exact: list[int], num_hidden: int, graph: Graph | None
) -> Capacity:
    """For a row with so many holes in each padded group, and in each group that is not."""
    snug = _capacity(layer, False, exact)
    if graph is not None and min(snug.bits, num_hidden) > graph.width:
        return Capacity((), False, 0, layer.num_features, graph)
    if snug.bits >= num_hidden:
        unit = max(_LEAST_SIZE, math.ceil(layer.num_columns / _NUM_SIZES))
        return _capacity(layer, True, [_round_up(max(padded), unit)] * len(padded))
    sizes = [max(2, group.layer.sizes[0]) for group in layer.groups()]
    for least, spare_bits, most_bits in _ROUNDINGS:
        counts = [
            _round_up(max(count, least), max(1, int(spare_bits / math.log2(size))))
            if size < math.inf
            else 0
            for count, size in zip(padded, sizes, strict=True)
        ]
        if (rounded := _capacity(layer, True, counts)).bits <= most_bits:
            return rounded
    return snug


def capacities(
    layer: Layer, observed: np.ndarray | int, num_hidden: int, graph: Graph | None
) -> tuple[list[Capacity], np.ndarray]:
    """Some capacities, and which of them each row of a mask takes.

    In place of a mask there may be a number: the most holes that any row has.
    """

    def count(group: Group) -> np.ndarray:
        if isinstance(observed, int):
            return np.full(1, observed)
        return len(group.columns) - observed.take(group.columns, axis=1).sum(1)

    groups = layer.groups()
    counts = np.stack([count(group) for group in groups + layer.groups(False)], axis=1)
    kinds, places = np.unique(counts, axis=0, return_inverse=True)
    found = [
        capacity_for(layer, kind[: len(groups)], kind[len(groups) :], num_hidden, graph)
        for kind in kinds.tolist()
    ]
    distinct = list(dict.fromkeys(found))
    return distinct, np.array([distinct.index(each) for each in found])[places.ravel()]
