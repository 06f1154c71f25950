"""A log weight on spins of ±1, which is the form that sweeps take whatever a model's values are."""

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jrbm.ising.inputs import sum_by_place
from jrbm.ising.weights import LogWeight
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.trees import register_leaves

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class Adjacency(NamedTuple):
    """The edges at each spin. Each edge has two entries, and those of one spin are consecutive.

    Attributes:
        degrees: The number of entries of each spin.
        spins: The spin that each entry belongs to.
        ranks: Its place among the entries of that spin.
        neighbours: The spin at the other end of its edge.
        edge_numbers: The number of its edge.
    """

    degrees: np.ndarray
    spins: np.ndarray
    ranks: np.ndarray
    neighbours: np.ndarray
    edge_numbers: np.ndarray


@register_leaves("couplings", "fields")
@dataclasses.dataclass(frozen=True, eq=False)
class SpinForm:
    """The function `Σ over edges of couplings·s·s' + fields·s`, for `s = ±1`.

    Attributes:
        couplings: One for each edge.
        fields: One for each spin.
        edges: As in the model.
    """

    couplings: Array
    fields: Array
    edges: np.ndarray

    @classmethod
    def of(cls, log_weight: LogWeight) -> "SpinForm":
        """Returns the form that differs from a model's log weight by a constant."""
        form = cls(log_weight.couplings, log_weight.fields, log_weight.edges)
        if log_weight.values == (-1, 1):
            return form
        # x = (s + 1) / 2.
        fields = form.fields / 2 + form.sum_at_spins(form.couplings) / 4
        return cls(form.couplings / 4, fields, form.edges)

    @property
    def num_spins(self) -> int:
        return len(self.fields)

    def times(self, factor: Array) -> "SpinForm":
        return SpinForm(factor * self.couplings, factor * self.fields, self.edges)

    def astype(self, dtype: DTypeLike) -> "SpinForm":
        return SpinForm(self.couplings.astype(dtype), self.fields.astype(dtype), self.edges)

    def sum_at_spins(self, of_edges: Array) -> Array:
        """Adds up, for each spin, the numbers of its edges."""
        return sum_by_place(xp.tile(of_edges, 2), self.edges.T.ravel(), self.num_spins)

    def local_fields(self, spins: Array) -> Array:
        """Returns `field + Σ over neighbours of coupling·s'` at each spin, for one vector `s`."""
        first, second = self.edges.T
        on_first = sum_by_place(self.couplings * spins[second], first, self.num_spins)
        on_second = sum_by_place(self.couplings * spins[first], second, self.num_spins)
        return self.fields + on_first + on_second

    def local_field_spreads(self) -> Array:
        """Returns the root mean square of each local field, while all spins are random."""
        return xp.sqrt(xp.square(self.fields) + self.sum_at_spins(xp.square(self.couplings)))

    @functools.cached_property
    def adjacency(self) -> Adjacency:
        ends = self.edges.ravel()
        order = np.argsort(ends, stable=True)
        degrees = np.bincount(ends, minlength=self.num_spins)
        spins = ends[order]
        first_entries = np.cumsum(degrees) - degrees
        return Adjacency(
            degrees=degrees,
            spins=spins,
            ranks=np.arange(len(ends)) - first_entries[spins],
            neighbours=self.edges[:, ::-1].ravel()[order],
            edge_numbers=order // 2,
        )

    @functools.cached_property
    def sparse_matrix(self) -> "csr_array":
        """Concrete couplings as a symmetric matrix."""
        from scipy.sparse import csr_array

        adjacency = self.adjacency
        starts = np.append(0, np.cumsum(adjacency.degrees))
        entries = (self.couplings[adjacency.edge_numbers], adjacency.neighbours, starts)
        return csr_array(entries, shape=(self.num_spins, self.num_spins))


def take_or_zero(values: Array, places: np.ndarray) -> Array:
    """Returns `values[places]`, with 0 where a place is past the end. It fills padded tables."""
    return xp.rows_at(xp.pad(values, (0, 1)), places)
