"""Users' matrices, lists of edges and fields, checked and read into one number for each edge.

Concrete numbers are copied into NumPy, and keep all their digits whatever JAX's mode is.
"""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.runtime import meshes, xp
from jrbm.runtime.arrays import Array, ArrayLike, as_array, concrete, is_sparse
from jrbm.runtime.checks import first_index, nan_unless

# Two entries of a symmetric matrix may differ by this share of their size, from rounding.
_ASYMMETRY = 1e-5
# A sum that cancels may also leave so many roundings of the matrix's largest entry.
_ROUNDINGS = 8


class Pairs(NamedTuple):
    """A square matrix `M`, by the pairs `i < j` at which it has an entry.

    Attributes:
        edges: The pairs, shaped `(pairs, 2)`. A traced matrix has them all.
        upper: `M[i, j]` for each.
        lower: `M[j, i]` for each.
        diagonal: `M[i, i]` for each row.
    """

    edges: np.ndarray
    upper: Array
    lower: Array
    diagonal: Array


def is_mapping(values: object) -> bool:
    """Whether `values` is a dictionary or the like. SciPy's DOK arrays count as arrays."""
    return isinstance(values, Mapping) and not hasattr(values, "toarray")


def is_graph(values: object) -> bool:
    """Whether `values` is a networkx graph."""
    return hasattr(values, "nodes") and hasattr(values, "is_directed")


def is_nested(values: object) -> bool:
    """Whether `values` is a sequence that holds anything but plain numbers."""
    if not isinstance(values, Sequence) or isinstance(values, str):
        return False
    return not all(issubclass(kind, int | float | np.generic) for kind in set(map(type, values)))


def check_no_mappings(values: ArrayLike, name: str) -> None:
    """Raises if `values` is or holds a mapping or a graph, of which NumPy would read the keys."""
    if hasattr(values, "to_numpy_vectors"):
        raise ValueError(f"{name} is a dimod model. Use jrbm.ising.from_dimod.")
    if is_graph(values):
        raise ValueError(
            f"{name} is a graph, but must be an array. Use jrbm.ising.Ising(graph), or make a "
            "matrix with networkx.to_scipy_sparse_array."
        )
    if is_mapping(values):
        raise ValueError(
            f"{name} is or holds a mapping, but must be an array. Pass the numbers alone, in the "
            "order of the spins or edges."
        )
    if is_nested(values):
        for value in values:
            check_no_mappings(value, name)


def as_floats(values: ArrayLike, name: str) -> Array:
    """Returns finite floats. Those of at most 32 bits become float32, and all else float64."""
    check_no_mappings(values, name)
    array = as_array(values, name)
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4
    known = concrete(array)
    if known is None:
        return meshes.replicated(array).astype(np.float32 if is_narrow else float)
    known = known.astype(np.float32 if is_narrow else np.float64)
    check_finite(known, name)
    return known


def check_finite(values: np.ndarray, name: str) -> None:
    is_bad = ~np.isfinite(values)
    if is_bad.any():
        place = first_index(is_bad) if values.ndim else ""
        raise ValueError(
            f"{name}{place} is not finite. For a hard constraint, use a finite number that "
            "outweighs the others."
        )


def read_matrix(matrix: ArrayLike, name: str) -> Pairs:
    """Reads an array, a frame or a SciPy sparse matrix. A sparse one is never made dense."""
    if is_sparse(matrix):
        _check_square(matrix.shape, name)
        entries = matrix.tocoo()
        values = as_floats(entries.data, f"{name}.data")
        return pair_up(entries.row, entries.col, np.asarray(values), matrix.shape[0])

    array = as_floats(matrix, name)
    _check_square(array.shape, name)
    if isinstance(array, np.ndarray):
        rows, columns = np.nonzero(array)
        return pair_up(rows, columns, array[rows, columns], len(array))
    rows, columns = np.triu_indices(len(array), 1)
    edges = np.column_stack([rows, columns])
    return Pairs(edges, array[rows, columns], array[columns, rows], jnp.diag(array))


def _check_square(shape: tuple[int, ...], name: str) -> None:
    if len(shape) == 2 and shape[0] == shape[1] > 0:
        return
    remedy = "For two sets of spins use from_spins, and for a batch of models jax.vmap."
    if len(shape) == 1:
        remedy = "A vector of couplings needs jrbm.ising.Ising(couplings, edges=edges)."
    raise ValueError(
        f"{name} has shape {shape}, but must be square, with a row for each spin. {remedy}"
    )


def pair_up(rows: np.ndarray, columns: np.ndarray, values: Array, size: int) -> Pairs:
    """Collects a matrix's entries by pair. Those at one place add up, as they do in SciPy."""
    first = np.minimum(rows, columns).astype(np.int64)
    second = np.maximum(rows, columns)
    keys, pair_of_entry = np.unique(first * size + second, return_inverse=True)
    upper = sum_by_place(xp.where(rows < columns, values, 0), pair_of_entry, len(keys))
    lower = sum_by_place(xp.where(rows > columns, values, 0), pair_of_entry, len(keys))
    diagonal = sum_by_place(xp.where(rows == columns, values, 0), rows, size)
    edges = np.column_stack(np.divmod(keys, size))
    is_edge = edges[:, 0] != edges[:, 1]
    if isinstance(values, np.ndarray):
        is_edge = (upper != 0) | (lower != 0)
    return Pairs(edges[is_edge], upper[is_edge], lower[is_edge], diagonal)


def sum_by_place(values: Array, places: np.ndarray, count: int) -> Array:
    """Returns `count` sums, each of the `values` whose place is its number."""
    if isinstance(values, np.ndarray):
        return np.bincount(places, values, count).astype(values.dtype)
    return jax.ops.segment_sum(values, places, count)


def symmetric_couplings(pairs: Pairs) -> Array:
    """Returns each edge's coupling, from a matrix that must be symmetric and have no diagonal.

    A traced matrix that is not so gives NaN.
    """
    edges, upper, lower, diagonal = pairs
    rounding = _ROUNDINGS * float(np.finfo(upper.dtype).eps) * xp.abs(upper).max(initial=0)
    differs = xp.abs(upper - lower) > _ASYMMETRY * xp.abs(upper) + rounding
    couplings = upper + (lower - upper) / 2
    if not isinstance(differs, np.ndarray):
        return nan_unless(~differs.any() & ~diagonal.any(), couplings)

    if differs.any() and not (upper.any() and lower.any()):
        raise ValueError(
            "couplings is triangular, but must be symmetric. If it lists each pair of spins once, "
            "pass J + J.T. To minimise x·Q·x over x in {0, 1}, use jrbm.ising.from_qubo(Q)."
        )
    if differs.any():
        raise ValueError(
            f"couplings is not symmetric, at {edges[differs.argmax()].tolist()}. Pass "
            "(J + J.T) / 2, which gives each state the same weight. For couplings between two sets "
            "of spins, use from_spins."
        )
    if diagonal.any():
        raise ValueError(
            "couplings has a diagonal that is not 0. A diagonal adds only a constant, so set it to "
            "0. If it holds the linear terms of a QUBO, use jrbm.ising.from_qubo."
        )
    return couplings


def read_edges(edges: ArrayLike) -> np.ndarray:
    """Returns whole numbers shaped `(edges, 2)`, in which each pair of spins stands once."""
    if isinstance(edges, Set):
        edges = list(edges)
    check_no_mappings(edges, "edges")
    pairs = concrete(as_array(edges, "edges"))
    if pairs is None:
        raise ValueError(
            "edges is traced, but must be concrete. Make it in NumPy and close over it, or pass "
            "the whole model to the jitted function."
        )
    if pairs.size == 0:
        return np.zeros((0, 2), np.int64)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(
            f"edges has shape {pairs.shape}, but must have a row of two spins for each edge. "
            "From two lists of spins, make it with np.column_stack. For a networkx graph, pass "
            "edges=graph."
        )
    if pairs.dtype == bool or not (np.isfinite(pairs) & (pairs == np.round(pairs))).all():
        raise ValueError("edges must hold whole numbers: the positions of spins, counted from 0.")
    pairs = pairs.astype(np.int64)

    is_loop = pairs[:, 0] == pairs[:, 1]
    if is_loop.any():
        raise ValueError(
            f"edges{first_index(is_loop)} joins spin {pairs[is_loop][0, 0]} to itself. Leave it "
            "out, and add its term to the offset, or for a binary variable to its field."
        )
    unordered = np.sort(pairs, axis=1)
    order = np.lexsort(unordered.T)
    repeats = np.flatnonzero((np.diff(unordered[order], axis=0) == 0).all(1))
    if len(repeats):
        earlier, later = order[repeats[0] : repeats[0] + 2]
        raise ValueError(
            f"edges[{later}] repeats edges[{earlier}], which joins the spins "
            f"{pairs[earlier].tolist()}. List each pair once, with the sum of its couplings."
        )
    return pairs


def check_edges_in_range(edges: np.ndarray, num_spins: int) -> None:
    is_outside = np.asarray(((edges < 0) | (edges >= num_spins)).any(1))
    if is_outside.any():
        raise ValueError(
            f"edges{first_index(is_outside)} is {edges[is_outside][0].tolist()}, which is out of "
            f"range for {num_spins} spins. Number them from 0, and pass a field for each."
        )


def one_for_each(values: Array, count: int, name: str, things: str) -> Array:
    """Returns a vector of that length, from one or from a single number."""
    if values.ndim == 0:
        return values[None].repeat(count)
    if values.shape != (count,):
        raise ValueError(
            f"{name} has shape {values.shape}, but needs one for each of {count} {things}, or one "
            "number for all. For a batch of models, use jax.vmap."
        )
    return values
