"""The plan of a sparse sum: the order in which units are summed out, and where each is kept.

A column of either layer becomes as many bits as its codes need. Summing out a bit leaves a
table over its later neighbours, which the first of them takes over. That makes a tree. Each bit
keeps one axis of the tables for its whole life, so that all steps have one shape.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jrbm.layers.layout import Layout

# Past the model's own parameters stand two more: one that adds nothing, and one that forbids.
NOTHING, NEVER = -2, -1


class Steps(NamedTuple):
    """A row for each bit. Its terms add a parameter to the states where `state & mask == value`."""

    parameters: Any
    masks: Any
    values: Any
    bit: Any  # a power of 2
    level: Any  # where in the stack of tables its own is
    target: Any  # where its parent's is
    is_leaf: Any
    is_root: Any
    turn: Any  # past the last one, for a row that only pads


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    connections: np.ndarray
    layouts: tuple[Layout, Layout]
    places: list[np.ndarray]  # the turns of each column's bits, visible columns first
    later: list[int]  # for each turn, the set of later ones that its table depends on

    @property
    def width(self) -> int:
        return max(map(int.bit_count, self.later))

    @property
    def terms(self) -> int:
        return len(self.later) << self.width + 6

    @functools.cached_property
    def steps(self) -> Steps:
        """In chunks of about the root of their number, which a gradient keeps one at a time."""
        axes = [0] * len(self.later)
        for turn in reversed(range(len(axes))):
            taken = sum(axes[other] for other in _members(self.later[turn]))
            axes[turn] = ~taken & (taken + 1)
        terms: list[list[tuple[int, int, int]]] = [[] for _ in axes]
        for parameter, turns, code in _terms(self):
            value = sum(axes[turn] for place, turn in enumerate(turns) if code >> place & 1)
            terms[min(turns)].append((parameter, sum(axes[turn] for turn in turns), value))

        rows = [(terms[turn], axes[turn], *rest, turn) for turn, *rest in _walk(self.later)]
        size, most = math.isqrt(len(rows)), max(map(len, terms))
        rows += [([(NEVER, 1, 1)], 1, 0, 0, True, True, len(axes))] * (-len(rows) % size)
        listed, *others = zip(*rows, strict=True)
        table = np.array([own + [(NOTHING, 0, 0)] * (most - len(own)) for own in listed], np.int32)
        fields = [
            *np.moveaxis(table, 2, 0),
            *np.array(others[:3], np.int32),
            *np.array(others[3:5]),
        ]
        fields.append(np.array(others[5], np.int32))
        return Steps(*(field.reshape(-1, size, *field.shape[1:]) for field in fields))


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def _codes(layout: Layout, places: list[np.ndarray]) -> Iterator[tuple[int, list[int], int]]:
    """Each code of each column: its entry of `choices`, the column's bits, and the code."""
    for choices, turns in zip(layout.choices.tolist(), places, strict=False):
        for code in range(2 ** len(turns)):
            yield (
                choices[code] if code < len(choices) else layout.num_features + 1,
                turns.tolist(),
                code,
            )


def _terms(graph: Graph) -> Iterator[tuple[int, list[int], int]]:
    """Each parameter's place in the flattened model, the bits that it acts on, and their code."""
    (count, num_hidden), start = graph.connections.shape, graph.connections.size
    features: list[dict[int, tuple[list[int], int]]] = [{}, {}]
    for side, layout in enumerate(graph.layouts):
        for feature, turns, code in _codes(
            layout, graph.places[side * len(graph.layouts[0].sizes) :]
        ):
            if feature > layout.num_features:
                yield NEVER, turns, code
            elif feature < layout.num_features:
                features[side][feature] = turns, code
                yield start + side * count + feature, turns, code
    for feature, unit in np.argwhere(graph.connections).tolist():
        (turns, code), (others, other) = features[0][feature], features[1][unit]
        yield feature * num_hidden + unit, turns + others, code + (other << len(turns))


def _walk(later: list[int]) -> list[tuple[int, int, int, bool, bool]]:
    """Children before parents, with each one's level, its target, and whether it is leaf or root.

    The largest child comes first and leaves its table in place, so the stack stays shallow.
    """
    children: list[list[int]] = [[] for _ in later]
    sizes = [1] * len(later)
    for turn, others in enumerate(later):
        if others:
            parent = next(_members(others))
            children[parent].append(turn)
            sizes[parent] += sizes[turn]
    waiting, found = [(turn, 0, 0) for turn, others in enumerate(later) if not others], []
    while waiting:
        turn, level, target = waiting.pop()
        found.append((turn, level, target, not children[turn], not later[turn]))
        ranked = sorted(children[turn], key=sizes.__getitem__, reverse=True)
        waiting += [(child, level + (child != ranked[0]), level) for child in ranked]
    return found[::-1]


def _orders(links: np.ndarray) -> Iterator[np.ndarray]:
    """Orders of the columns and hidden units. Sweeps suit lattices, and least degree trees."""
    # Imported late: they take longer to load than this whole library.
    from scipy import sparse
    from scipy.sparse.csgraph import laplacian, reverse_cuthill_mckee
    from scipy.sparse.linalg import spilu

    pairs = sparse.csr_matrix(links, dtype=np.float32)
    whole = sparse.bmat([[None, pairs], [pairs.T, None]], "csr")
    yield reverse_cuthill_mckee(whole, True)
    matrix = (laplacian(whole) + sparse.identity(whole.shape[0])).tocsc()
    factors = spilu(matrix, 1, 1, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})
    yield np.argsort(factors.perm_c)
    layers = np.split(np.arange(whole.shape[0]), [len(links)])
    for first, second in (layers, layers[::-1]):
        # With one layer summed out, the other as its maker numbered it, or as a sweep.
        yield np.concatenate([first, second])
        if whole[first].getnnz(1).max() <= 64:  # Otherwise it is hopeless, and the product is slow.
            shared = (whole[second] @ whole[:, second]).tocsr()
            yield np.concatenate([first, second[reverse_cuthill_mckee(shared, True)]])


def _eliminate(links: np.ndarray, bits: np.ndarray, order: np.ndarray) -> tuple[Any, list[int]]:
    owners = np.repeat(order, bits[order])
    starts = (np.cumsum(bits[order]) - bits[order])[np.argsort(order)]
    later, count = [], len(links)
    for turn, owner in enumerate(owners):
        near = np.zeros(len(order), bool)
        if owner < count:
            near[count:] = links[owner]
        else:
            near[:count] = links[:, owner - count]
        near[owner] = True
        packed = np.packbits(near[owners], bitorder="little")
        later.append(int.from_bytes(packed.tobytes(), "little") >> turn + 1 << turn + 1)
    for others in later:
        if others:
            later[next(_members(others))] |= others & (others - 1)
    return [start + np.arange(size) for start, size in zip(starts, bits, strict=True)], later


@functools.lru_cache(maxsize=8)
def _graph(visible: Layout, hidden: Layout, packed: bytes) -> Graph:
    shape, layouts = (visible.num_features, hidden.num_features), (visible, hidden)
    flags = np.unpackbits(np.frombuffer(packed, np.uint8), count=math.prod(shape))
    links = connections = flags.reshape(shape).astype(bool)
    for axis, layout in enumerate(layouts):
        links = np.logical_or.reduceat(links, np.cumsum(layout.widths) - layout.widths, axis)
    bits = np.ceil(np.log2(np.append(visible.sizes, hidden.sizes))).clip(1).astype(int)
    found = (
        Graph(connections, layouts, *_eliminate(links, bits, order)) for order in _orders(links)
    )
    return min(found, key=lambda graph: graph.width)


def make_graph(visible: Layout, hidden: Layout, connections: np.ndarray) -> Graph:
    """For discrete layers. Equal connections give the same object, and so compile once."""
    return _graph(visible, hidden, np.packbits(connections).tobytes())
