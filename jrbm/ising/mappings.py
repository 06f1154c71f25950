"""Dictionaries and networkx graphs, whose numbers are found by the labels of their spins."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jrbm.ising import inputs
from jrbm.ising.labels import Labels, are_positions, in_standard_order
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike


class LabelledEdges(NamedTuple):
    """The edges of a dictionary or a graph.

    Attributes:
        edges: The places in `labels` of each edge's two spins, shaped `(edges, 2)`.
        labels: The name of each spin.
    """

    edges: np.ndarray
    labels: Labels


def read_values(entries: Mapping[Any, Any], name: str) -> Array:
    """Returns a mapping's values as a vector, in the order of its keys."""
    values = inputs.as_floats(list(entries.values()), f"list({name}.values())")
    if values.ndim != 1:
        raise ValueError(
            f"Each value of {name} must be one number. For a batch of models, use jax.vmap."
        )
    return values


def read_keys(entries: Mapping[Any, Any], name: str) -> list[tuple[Hashable, Hashable]]:
    """Returns a mapping's keys, which must be pairs of labels."""
    if not all(isinstance(key, tuple) and len(key) == 2 for key in entries):
        raise ValueError(
            f"{name} must map pairs of labels to numbers, as {{('a', 'b'): 1.0}} does."
        )
    return list(entries)


def read_qubo(entries: Mapping[Any, Any]) -> tuple[inputs.Pairs, Labels]:
    """Reads a square matrix from `{(row, column): value}`, and returns its labels too."""
    if not entries:
        raise ValueError("Q is empty, but must map pairs of labels to numbers.")
    pairs = read_keys(entries, "Q")
    labels = in_standard_order(label for pair in pairs for label in pair)
    rows, columns = _places_of_pairs(pairs, labels, "Q").T
    return inputs.pair_up(rows, columns, read_values(entries, "Q"), len(labels)), labels


def read_weights(graph: Any) -> Array:
    """Returns the `weight` of each edge of a graph, or 1 for each if no edge has any attribute."""
    attributes = [data for _, _, data in graph.edges(data=True)]
    if any(attributes) and not all("weight" in data for data in attributes):
        raise ValueError(
            "The graph's edges have attributes, but not each has a 'weight'. Give the couplings "
            "with Ising(couplings, edges=graph), in the order of graph.edges."
        )
    return inputs.as_floats([data.get("weight", 1) for data in attributes], "The graph's weights")


def read_labelled_edges(source: Any, fields: ArrayLike, labels: Labels | None) -> LabelledEdges:
    """Reads the edges of a graph, or the keys of a dictionary of couplings.

    Unless `labels` lists the spins, they are those that `source` or a dictionary of `fields` names.
    """
    if inputs.is_graph(source):
        pairs = list(source.edges())
        named = list(source.nodes)
    else:
        pairs = read_keys(source, "couplings")
        named = [label for pair in pairs for label in pair]
        if inputs.is_mapping(fields):
            named += list(fields)
    _check_distinct(pairs)
    if labels is None:
        labels = in_standard_order(named)
        _check_order_is_clear(fields, tuple(dict.fromkeys(named)), labels)
    _places(named, labels, "couplings")
    return LabelledEdges(_places_of_pairs(pairs, labels, "couplings"), labels)


def read_fields(fields: Mapping[Any, Any], spins: Sequence[Hashable], name: str) -> Array:
    """Returns a field for each of the `spins`. One that `fields` leaves out has a field of 0."""
    values = read_values(fields, name)
    zeros = xp.zeros_like(values, shape=len(spins))
    return xp.put(zeros, _places(list(fields), spins, name), values)


def _places(labels: Sequence[Hashable], spins: Sequence[Hashable], name: str) -> np.ndarray:
    """Returns the place of each of the `labels` among the `spins`."""
    places = {spin: place for place, spin in enumerate(spins)}
    for label in labels:
        if label in places:
            continue
        if are_positions(spins):
            raise ValueError(
                f"{name} names {label!r}, but the spins are numbered from 0 to {len(spins) - 1}. "
                "Use those numbers, or name the spins with labels= or a frame of couplings."
            )
        raise ValueError(f"{name} names {label!r}, which is not among the labels of the spins.")
    return np.array([places[label] for label in labels], np.int64)


def _places_of_pairs(
    pairs: Sequence[tuple[Hashable, Hashable]], spins: Labels, name: str
) -> np.ndarray:
    return _places([label for pair in pairs for label in pair], spins, name).reshape(-1, 2)


def _check_distinct(pairs: Sequence[tuple[Hashable, Hashable]]) -> None:
    """A pair that stands twice could mean one coupling, as in a matrix, or the sum of two."""
    seen = set()
    for first, second in pairs:
        if first == second:
            raise ValueError(
                f"An edge joins spin {first!r} to itself. Leave it out, or if it is a linear term "
                "of a QUBO, use jrbm.ising.from_qubo."
            )
        if frozenset((first, second)) in seen:
            raise ValueError(
                f"The spins {first!r} and {second!r} are joined twice. List each pair once, in "
                "either order, with its whole coupling."
            )
        seen.add(frozenset((first, second)))


def _check_order_is_clear(fields: ArrayLike, as_named: Labels, labels: Labels) -> None:
    """Raises if a plain vector of fields could be in either of two orders."""
    if as_named == labels or are_positions(labels):
        return
    if fields is None or inputs.is_mapping(fields) or hasattr(fields, "axes"):
        return
    if inputs.as_floats(fields, "fields").ndim > 0:
        raise ValueError(
            "fields is a vector, which could follow the sorted labels or the order in which they "
            "first appear. Pass a dictionary of fields, or give their order with labels=."
        )
