"""How many holes a compiled program has room for. Rows with about as many holes share one.

A row's sum lists either its holes or the hidden layer, whichever has fewer states. Each new count
of holes would compile again, so counts are rounded up, as far as that is cheap.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from jrbm.exact import sparse
from jrbm.exact.options import LayerName
from jrbm.exact.solver import exceeds
from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.discrete import Binary
from jrbm.layers.layout import Layout, Segment
from jrbm.layers.mixed import Mixed
from jrbm.model.energies import terms_per_pass


class _Rounding(NamedTuple):
    """A way to round up the counts of holes that are listed.

    Attributes:
        least: Each kind of column gets room for at least so many.
        spare_bits: A count may gain columns that have about `2**spare_bits` states between them.
        most_terms: It is used only if a row then costs no more than this.
    """

    least: int
    spare_bits: int
    most_terms: int


# Where the holes are listed, each spare column multiplies the work. The coarsest way comes first.
_ROUNDINGS = (
    _Rounding(least=1, spare_bits=8, most_terms=2**13),
    _Rounding(least=1, spare_bits=4, most_terms=2**15),
    _Rounding(least=0, spare_bits=4, most_terms=2**17),
    _Rounding(least=0, spare_bits=2, most_terms=2**25),
)
# Where the hidden layer is listed, a spare column only adds to the work, so a few sizes serve.
_NUM_SIZES = 7
_LEAST_SIZE = 32
# Annealing compiles for long, so all such rows of a call share one of these sizes.
_NUM_ANNEALED_SIZES = 16
_LEAST_ANNEALED_SIZE = 16


class Annealing(NamedTuple):
    """What a question that can anneal does with a row that is too large to sum.

    Attributes:
        num_sweeps: The Gibbs sweeps that it spends on the row.
        num_chains: The most chains that it holds for the row.
        max_units: It sums over up to `2**max_units` states. With None it anneals every row.
    """

    num_sweeps: int
    num_chains: int
    max_units: int | None


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The holes that one program has room for.

    Attributes:
        counts: The most holes in each of the visible layer's `groups(padded)`.
        padded: Whether narrow categorical columns share a group with wider ones.
        segments: The kinds of those holes.
        bits: log2 of the number of states that a sum lists.
        terms: The work for one row, in states times features.
        lists_hidden: Whether the sum lists the hidden layer, and not the holes.
        elimination: If not None, the sum follows this plan instead, with any number of holes.
        is_annealed: Whether there is no sum, since the rows are annealed.
    """

    counts: tuple[int, ...]
    padded: bool
    segments: tuple[Segment, ...]
    bits: float
    terms: float
    lists_hidden: bool
    elimination: sparse.EliminationPlan | None = None
    is_annealed: bool = False

    @functools.cached_property
    def layer(self) -> Layer:
        """The holes as a layer. With room for none, it is one spare binary column."""
        layers = [segment.layer() for segment in self.segments]
        if not layers:
            return Binary(1)
        return standardisation.without_units(layers[0] if len(layers) == 1 else Mixed(*layers))


@dataclasses.dataclass(frozen=True)
class CapacityChooser:
    """Chooses the capacities for the rows of one call.

    Attributes:
        visible: The layout of the whole visible layer.
        hidden: That of the hidden layer.
        listed: The layer that must be listed, if the question says.
        elimination: The plan for a sum along the whole graph, if the model has a good one.
        negligible_terms: If room for every column costs no more than this, all rows take that.
        annealing: That of the question, if it can anneal.
    """

    visible: Layout
    hidden: Layout
    listed: LayerName | None
    elimination: sparse.EliminationPlan | None
    negligible_terms: int
    annealing: Annealing | None = None

    def for_masks(self, observed: np.ndarray) -> tuple[list[Capacity], np.ndarray]:
        """Returns some capacities, and which of them each row of a mask takes."""
        counts = np.hstack([self._count_holes(observed, padded) for padded in (True, False)])
        distinct_counts, kind_of_row = np.unique(counts, axis=0, return_inverse=True)
        cut = len(self.visible.groups(True))
        chosen = [self._rounded(row[:cut], row[cut:]) for row in distinct_counts.tolist()]
        annealed = [capacity for capacity in chosen if capacity.is_annealed]
        if annealed:
            widest = max(annealed, key=lambda capacity: capacity.counts)
            chosen = [widest if capacity.is_annealed else capacity for capacity in chosen]
        distinct = list(dict.fromkeys(chosen))
        choice_of_kind = np.array([distinct.index(capacity) for capacity in chosen])
        return distinct, choice_of_kind[kind_of_row.ravel()]

    def for_any_mask(self, most_holes: int) -> Capacity:
        """Returns a capacity for any row with up to so many holes, wherever they are."""
        padded = [min(most_holes, len(group.columns)) for group in self.visible.groups(True)]
        exact = [min(most_holes, len(group.columns)) for group in self.visible.groups(False)]
        return self._rounded(padded, exact)

    def exactly_for(self, observed: np.ndarray) -> Capacity:
        """Returns a capacity with no spare columns, for a mask shaped `(1, columns)`."""
        return self._snug(self._count_holes(observed, False)[0].tolist())

    def _count_holes(self, observed: np.ndarray, padded: bool) -> np.ndarray:
        """Returns the number of holes in each row and group, shaped `(rows, groups)`."""
        counts = []
        for group in self.visible.groups(padded):
            num_known = observed.take(group.columns, axis=1).sum(1)
            counts.append(len(group.columns) - num_known)
        return np.stack(counts, axis=1)

    def _with_room_for(self, counts: list[int], padded: bool) -> Capacity:
        """Returns the capacity for so many holes in each group, or for all its columns if fewer."""
        fitting = []
        segments = []
        hole_bits = 0.0
        for count, group in zip(counts, self.visible.groups(padded), strict=True):
            count = min(int(count), len(group.columns))
            fitting.append(count)
            if count:
                segments.append(group.layer.segments[0]._replace(num_columns=count))
                hole_bits += count * math.log2(group.layer.layout.sizes[0])
        if self.listed is None:
            lists_hidden = hole_bits >= self.hidden.num_bits
        else:
            lists_hidden = self.listed == "hidden"
        num_features = sum(segment.num_columns * segment.width for segment in segments)
        bits = self.hidden.num_bits if lists_hidden else hole_bits
        # The cap keeps it finite. Such a sum is refused, or follows the graph.
        terms = max(self.hidden.num_features, num_features) * 2.0 ** min(bits, 99)
        return Capacity(tuple(fitting), padded, tuple(segments), bits, terms, lists_hidden)

    def _snug(self, counts: list[int]) -> Capacity:
        """Returns the capacity for just so many holes in each group, or the graph if cheaper."""
        snug = self._with_room_for(counts, padded=False)
        plan = self.elimination
        if plan is not None and snug.terms > self.hidden.num_features << plan.width:
            return Capacity((), False, (), plan.width, plan.terms, False, plan)
        return snug

    def _rounded(self, padded_counts: list[int], exact_counts: list[int]) -> Capacity:
        """Returns a capacity for a row's counts of holes, in the padded groups and the others."""
        snug = self._snug(exact_counts)
        if self._must_anneal(snug):
            return self._for_annealing(max(padded_counts))
        if snug.elimination is not None:
            return snug
        num_columns = len(self.visible.sizes)
        whole = self._with_room_for([num_columns] * len(padded_counts), padded=True)
        if whole.terms <= self.negligible_terms:
            return whole

        if not snug.lists_hidden:
            rounded = self._round_listed_holes(padded_counts)
            if rounded is None:
                return snug
            if not rounded.lists_hidden:
                return rounded
        step = max(_LEAST_SIZE, math.ceil(num_columns / _NUM_SIZES))
        count = _round_up(max(1, *padded_counts), step)
        return self._with_room_for([count] * len(padded_counts), padded=True)

    def _must_anneal(self, snug: Capacity) -> bool:
        """Whether the question anneals a row that has just the holes of a capacity."""
        if self.annealing is None:
            return False
        if self.annealing.max_units is None:
            return True
        return self.elimination is None and exceeds(snug.bits, self.annealing.max_units)

    def _for_annealing(self, most_holes: int) -> Capacity:
        """Returns a capacity for annealing, with room for so many holes in each padded group."""
        assert self.annealing is not None
        step = max(_LEAST_ANNEALED_SIZE, math.ceil(len(self.visible.sizes) / _NUM_ANNEALED_SIZES))
        count = _round_up(max(most_holes, 1), step)
        room = self._with_room_for([count] * len(self.visible.groups(True)), padded=True)
        terms = self.annealing.num_sweeps * terms_per_pass(
            room.layer.num_features, self.hidden.num_features
        )
        return dataclasses.replace(room, terms=terms, lists_hidden=False, is_annealed=True)

    def _round_listed_holes(self, counts: list[int]) -> Capacity | None:
        """Returns the coarsest rounding of the padded groups' counts that is cheap, if any is."""
        for rounding in _ROUNDINGS:
            rounded = []
            for count, group in zip(counts, self.visible.groups(True), strict=True):
                if group.layer.is_real:
                    # Real columns cannot be listed, so these rows have no hole in them.
                    rounded.append(0)
                    continue
                bits_per_column = math.log2(max(2, group.layer.layout.sizes[0]))
                step = max(1, int(rounding.spare_bits / bits_per_column))
                rounded.append(_round_up(max(count, rounding.least), step))
            capacity = self._with_room_for(rounded, padded=True)
            if capacity.terms <= rounding.most_terms:
                return capacity
        return None


def _round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step
