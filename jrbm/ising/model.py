"""The container of an Ising model, and the ways to make one."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from jrbm.ising import inputs, mappings
from jrbm.ising.labels import (
    Labels,
    check_field_labels,
    in_standard_order,
    labels_along,
    labels_of_matrix,
)
from jrbm.runtime import meshes
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.trees import register_leaves


@register_leaves("couplings", "fields", "offset")
@dataclasses.dataclass(frozen=True, eq=False, repr=False, init=False)
class Ising:
    """Spins with the energy `E(s) = offset - Σ over edges of J·s·s' - fields·s`.

    It is a pytree whose leaves are `couplings`, `fields` and `offset`. Concrete ones are NumPy
    copies, so float64 and integer input keep their digits even when JAX's 64-bit mode is off.

    Args:
        couplings: A symmetric matrix with no diagonal: an array, a frame or a SciPy sparse matrix.
            Its edges are its nonzero entries, or all pairs if it is traced. It may also be a
            dictionary `{(label, label): J}` with each pair once, or a networkx graph whose edges
            have a `weight`. With `edges`, it is instead one number for each edge, or one for all.
        fields: One number for each spin, one for all, or a dictionary `{label: field}`. The default
            is 0, as it is for a spin that the dictionary leaves out.
        edges: The two spins of each edge, shaped `(edges, 2)` and counted from 0, or a networkx
            graph. There are as many spins as fields or labels, or else as the edges reach.
        offset: A constant in the energy.
        labels: A name for each spin. By default a frame or a series gives them in its own order,
            and a dictionary of couplings or a graph gives them sorted.
        binary: Whether the variables take the values 0 and 1, in place of -1 and 1.

    Attributes:
        couplings: `J` for each edge.
        fields: One for each spin.
        offset: One number.
        edges: Shaped `(edges, 2)`. It is not a leaf.
        labels: A tuple of names, or None.
        binary: As above.

    Examples:
        >>> from jrbm import ising
        >>> ising.Ising([1.0, -2.0], 0.5, edges=[(0, 1), (1, 2)])
        Ising(3 spins, 2 edges)
    """

    couplings: Array
    fields: Array
    offset: Array
    edges: np.ndarray
    labels: Labels | None
    binary: bool

    def __init__(
        self,
        couplings: ArrayLike,
        fields: ArrayLike | None = None,
        *,
        edges: ArrayLike | None = None,
        offset: ArrayLike = 0.0,
        labels: Iterable[Hashable] | None = None,
        binary: bool = False,
    ) -> None:
        names = None if labels is None else tuple(labels)
        edge_list, strengths, names, num_spins = _read_graph(couplings, edges, fields, names)
        if fields is None:
            field_values: Array = np.zeros((), strengths.dtype)
        elif inputs.is_mapping(fields):
            field_values = mappings.read_fields(fields, names or range(num_spins), "fields")
        else:
            field_values = inputs.as_floats(fields, "fields")
            check_field_labels(fields, "fields", names)
        if names is None:
            names = labels_along(fields, 0)
        field_values = inputs.one_for_each(field_values, num_spins, "fields", "spins")
        _check_labels(names, num_spins)

        edge_list = edge_list.astype(np.int32)
        edge_list.setflags(write=False)
        # The class is frozen, so its fields are set through its dictionary.
        vars(self).update(
            couplings=strengths,
            fields=field_values,
            offset=_read_offset(offset),
            edges=edge_list,
            labels=names,
            binary=bool(binary),
        )

    @property
    def num_spins(self) -> int:
        return self.fields.shape[-1]

    @property
    def values(self) -> tuple[int, int]:
        """The two values that a variable takes, the lower first."""
        return (0, 1) if self.binary else (-1, 1)

    def replace(self, **changes: Any) -> "Ising":
        """Returns a copy with those attributes changed. `couplings` has one number for each edge.

        Examples:
            >>> from jrbm import ising
            >>> print(ising.Ising([[0, 1], [1, 0]]).replace(fields=0.5).fields)
            [0.5 0.5]
        """
        fields = changes.get("fields", self.fields)
        if inputs.is_mapping(fields):
            spins = changes.get("labels", self.labels)
            spins = range(self.num_spins) if spins is None else tuple(spins)
            changes["fields"] = mappings.read_fields(fields, spins, "fields")
        elif np.ndim(fields) == 0:
            field = inputs.as_floats(np.float32(0) if fields is None else fields, "fields")
            changes["fields"] = inputs.one_for_each(field, self.num_spins, "fields", "spins")
        return Ising(**(vars(self) | changes))

    def __repr__(self) -> str:
        if not isinstance(self.fields, jax.Array | np.ndarray) or self.fields.ndim != 1:
            return f"Ising({self.couplings!r}, {self.fields!r}, offset={self.offset!r})"
        kind = "binary variables" if self.binary else "spins"
        return f"Ising({self.num_spins} {kind}, {len(self.edges)} edges)"


def _read_graph(
    couplings: ArrayLike, edges: ArrayLike | None, fields: ArrayLike | None, labels: Labels | None
) -> tuple[np.ndarray, Array, Labels | None, int]:
    """Returns the edges, a coupling for each, the labels if any, and the number of spins."""
    if inputs.is_graph(edges):
        edge_list, labels = mappings.read_labelled_edges(edges, fields, labels)
        strengths = inputs.as_floats(couplings, "couplings")
    elif edges is not None:
        edge_list = inputs.read_edges(edges)
        strengths = inputs.as_floats(couplings, "couplings")
    elif inputs.is_graph(couplings):
        edge_list, labels = mappings.read_labelled_edges(couplings, fields, labels)
        strengths = mappings.read_weights(couplings)
    elif inputs.is_mapping(couplings):
        edge_list, labels = mappings.read_labelled_edges(couplings, fields, labels)
        strengths = mappings.read_values(couplings, "couplings")
    else:
        pairs = inputs.read_matrix(couplings, "couplings")
        if labels is None:
            labels = labels_of_matrix(couplings, "couplings")
        return pairs.edges, inputs.symmetric_couplings(pairs), labels, len(pairs.diagonal)

    strengths = inputs.one_for_each(strengths, len(edge_list), "couplings", "edges")
    num_spins = _count_spins(edge_list, fields, labels)
    if num_spins == 0:
        raise ValueError("The model has no spins. Pass an edge, or a field for each spin.")
    inputs.check_edges_in_range(edge_list, num_spins)
    return edge_list, strengths, labels, num_spins


def _count_spins(edges: np.ndarray, fields: ArrayLike | None, labels: Labels | None) -> int:
    """Returns the number of labels or of fields, or else the highest spin's number plus 1."""
    if labels is not None:
        return len(labels)
    numbers = edges.ravel()
    if inputs.is_mapping(fields):
        keys = [key for key in fields or () if isinstance(key, int | np.integer)]
        numbers = np.append(numbers, np.array(keys, np.int64))
    elif fields is not None:
        shape = inputs.as_floats(fields, "fields").shape
        if shape:
            return shape[-1]

    count = int(numbers.max(initial=-1)) + 1
    if count > 0 and numbers.min() > 0:
        raise ValueError(
            "No edge has spin 0, so the number of spins is unclear. If the edges count from 1, "
            f"pass np.asarray(edges) - 1, for {count - 1} spins. If they count from 0 and spin 0 "
            f"has no edge, pass a field for each of {count} spins, as fields=np.zeros({count})."
        )
    return count


def _check_labels(labels: Labels | None, num_spins: int) -> None:
    if labels is not None and not len(labels) == len(set(labels)) == num_spins:
        raise ValueError(
            f"There are {len(labels)} labels, of which {len(set(labels))} differ, for {num_spins} "
            "spins. Give each spin one label of its own."
        )


def _read_offset(offset: ArrayLike) -> Array:
    value = inputs.as_floats(offset, "offset")
    if value.ndim:
        raise ValueError(
            f"offset has shape {value.shape}, but must be one number. For a batch of models, use "
            "jax.vmap."
        )
    return value


def from_qubo(Q: ArrayLike) -> Ising:
    """The model with the energy `x·Q·x`, for `x` of zeros and ones.

    Args:
        Q: Any square matrix, as an array, a frame or a SciPy sparse matrix. It may also be a
            dictionary `{(row, column): value}`, whose sorted labels become the model's.

    Examples:
        >>> from jrbm import ising
        >>> print(ising.lowest(ising.from_qubo([[-1, 3], [0, -2]])).states)
        [[0. 1.]]
    """
    labels: Labels | None
    if inputs.is_mapping(Q):
        pairs, labels = mappings.read_qubo(Q)
    else:
        pairs = inputs.read_matrix(Q, "Q")
        labels = labels_of_matrix(Q, "Q")
    upper = pairs.upper
    if isinstance(upper, np.ndarray):
        # The sum of two float32 entries may need more digits than either.
        upper = upper.astype(np.float64)
    couplings = -(upper + pairs.lower)
    return Ising(couplings, -pairs.diagonal, edges=pairs.edges, labels=labels, binary=True)


def from_dimod(bqm: Any) -> Ising:
    """The model with the same energies as a `dimod.BinaryQuadraticModel`, in the same values.

    `model.labels` names the variables. They are sorted, as the columns of dimod's sample sets are,
    or in the order of `bqm.variables` if they cannot be sorted.
    """
    if not (hasattr(bqm, "to_numpy_vectors") and hasattr(bqm, "vartype")):
        raise ValueError(
            f"bqm is a {type(bqm).__name__}, but must be a dimod.BinaryQuadraticModel. For a "
            "matrix, use from_qubo or Ising."
        )
    labels = list(in_standard_order(bqm.variables))
    # The offset that comes with them is cast to their dtype, which may be an integer one.
    linear, (rows, columns, quadratic), _ = bqm.to_numpy_vectors(labels)
    return Ising(
        -inputs.as_floats(quadratic, "bqm.quadratic"),
        -inputs.as_floats(linear, "bqm.linear"),
        edges=np.column_stack([rows, columns]),
        offset=bqm.offset,
        labels=labels,
        binary=bqm.vartype.name == "BINARY",
    )


def working_dtype(model: Ising) -> np.dtype:
    """Returns the dtype of results: float64 for a float64 model in 64-bit mode, or else float32."""
    dtype = np.promote_types(model.couplings.dtype, model.fields.dtype)
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def check_ising(model: Ising) -> Ising:
    """Returns a model whose leaves are floats of the right shapes, in NumPy if they are concrete.

    JAX rebuilds a model around any leaves, so each function checks them again.
    """
    if not isinstance(model, Ising):
        raise ValueError(
            f"model is a {type(model).__name__}, but must be a jrbm.ising.Ising. Make one with "
            "Ising, from_qubo or from_dimod."
        )
    model = meshes.replicated(model)
    couplings = inputs.as_floats(model.couplings, "couplings")
    fields = inputs.as_floats(model.fields, "fields")
    if couplings.shape != (len(model.edges),) or fields.ndim != 1:
        raise ValueError(
            f"The model's couplings have shape {couplings.shape} and its fields {fields.shape}, "
            "but it needs one for each edge and each spin. For a batch of models, use jax.vmap."
        )
    inputs.check_edges_in_range(model.edges, len(fields))
    leaves = [couplings, fields, _read_offset(model.offset)]
    return jax.tree.unflatten(jax.tree.structure(model), leaves)
