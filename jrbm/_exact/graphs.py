"""The plan of a sparse sum: the order in which units are summed out, and where each is kept.

A column becomes as many bits as its codes need, and a hidden unit one. Summing out a bit leaves a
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

from jrbm._layers import Layer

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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    connections: np.ndarray
    choices: np.ndarray  # as `Layer.choices` gives them
    places: list[np.ndarray]  # the turns of each column's bits, and then of each hidden unit
    later: list[int]  # for each turn, the set of later ones that its table depends on

    @property
    def width(self) -> int:
        return max(map(int.bit_count, self.later))

    @property
    def terms(self) -> int:
        return len(self.later) << self.width + 1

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

        rows = [(terms[turn], axes[turn], *rest) for turn, *rest in _walk(self.later)]
        size, most = math.isqrt(len(rows)), max(map(len, terms))
        rows += [([(NEVER, 1, 1)], 1, 0, 0, True, True)] * (-len(rows) % size)
        listed, *others = zip(*rows, strict=True)
        table = np.array([own + [(NOTHING, 0, 0)] * (most - len(own)) for own in listed], np.int32)
        fields = [*np.moveaxis(table, 2, 0), *np.array(others[:3], np.int32), *np.array(others[3:])]
        return Steps(*(field.reshape(-1, size, *field.shape[1:]) for field in fields))


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def _terms(graph: Graph) -> Iterator[tuple[int, list[int], int]]:
    """Each parameter's place in the flattened model, the bits that it acts on, and their code."""
    (count, num_hidden), num_columns = graph.connections.shape, len(graph.choices)
    hidden = [int(turns[0]) for turns in graph.places[num_columns:]]
    for unit, turn in enumerate(hidden):
        yield count * num_hidden + count + unit, [turn], 1
    for choices, turns in zip(graph.choices.tolist(), graph.places, strict=False):
        for code in range(2 ** len(turns)):
            feature = choices[code] if code < len(choices) else count + 1
            if feature > count:
                yield NEVER, turns.tolist(), code
            elif feature < count:
                yield count * num_hidden + feature, turns.tolist(), code
                for unit in np.flatnonzero(graph.connections[feature]).tolist():
                    yield feature * num_hidden + unit, [hidden[unit], *turns.tolist()], 2 * code + 1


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
def _graph(structure: Any, packed: bytes, num_hidden: int) -> Graph:
    layer = structure.unflatten([])
    flags = np.unpackbits(np.frombuffer(packed, np.uint8), count=layer.num_features * num_hidden)
    connections = flags.reshape(-1, num_hidden).astype(bool)
    links = np.logical_or.reduceat(connections, np.cumsum(layer.widths) - layer.widths)
    bits = np.append(np.maximum(np.ceil(np.log2(layer.sizes)), 1), np.ones(num_hidden)).astype(int)
    found = (_eliminate(links, bits, order) for order in _orders(links))
    return min((Graph(connections, layer.choices(), *x) for x in found), key=lambda x: x.width)


def make_graph(layer: Layer, connections: np.ndarray) -> Graph:
    """For a discrete layer. Equal connections give the same object, and so compile once."""
    static = jax.tree.structure(layer)
    return _graph(static, np.packbits(connections).tobytes(), connections.shape[1])
