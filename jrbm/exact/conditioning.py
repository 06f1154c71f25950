"""Conditioning a model on the known columns of one row, which every exact question builds on.

Given those columns, the rest is again an RBM. Its visible layer is the row's holes, and its hidden
bias has gained the input from the known columns:

    W' = W[holes]        b' = b[holes]        c' = c + v[known]·W[known]

A question is a function of that smaller model. With nothing known, it is the whole model.

So that rows can share a compiled program, the smaller model has a fixed number of columns, its
`Capacity`. The columns that a row does not need are *spare*, and add nothing to any sum.
"""

import math
from typing import NamedTuple

import numpy as np

from jrbm.exact import sparse
from jrbm.exact.capacity import Capacity
from jrbm.exact.interface import Solver
from jrbm.exact.options import Options
from jrbm.exact.solver import choose_solver, enumerating_solver
from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.holes import first_holes, hole_basis
from jrbm.layers.layout import take_or_fill
from jrbm.model.centring import CentredLayer, CentredModel, hidden_input_bounds
from jrbm.model.checks import without_units
from jrbm.model.data import MaskedRows
from jrbm.model.energies import hidden_input
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import add_bias, bias_term, dot, match_rank

# A unit with this input is on, even in float64.
_SATURATED = 40.0


class RowFiller(NamedTuple):
    """The way from the features of a row's holes to whole rows, in the data's own units.

    Its methods are those of `CentredLayer`, which serves where nothing is known.

    Attributes:
        whole: The whole visible layer.
        values: The row's states, with 0 at its holes.
        observed: Its mask.
        known: The row's centred features, with nothing along its holes.
        places: Which feature of the whole layer each of the holes' is. Spare ones lie past the end.
        basis: The directions in which sheared holes move the Gaussian features, or None. Those
            holes come last.
    """

    whole: CentredLayer
    values: Array
    observed: Array
    known: Array
    places: Array
    basis: Array | None

    @property
    def layer(self) -> Layer:
        return self.whole.layer

    def means(self, holes: Array) -> Array:
        """Returns the whole rows' features, for the holes' features on the last axis."""
        features = self.whole.means(add_bias(self._scatter(holes), self.known))
        # The way through standard units and back may have rounded a known value.
        return self._at_known(features, self.layer.features(self.values))

    def states(self, holes: Array) -> Array:
        """As `means`, but returns states, with an entry for each column."""
        return self.layer.states(self.means(holes))

    def stretch(self, changes: Array) -> Array:
        """Returns the change in `means` for a change in the holes' features."""
        return self._at_known(self.whole.stretch(self._scatter(changes)), 0)

    def _scatter(self, holes: Array) -> Array:
        """Puts the holes' features in their places among zeros."""
        zeros = xp.zeros_like(holes, shape=(*holes.shape[:-1], self.layer.num_features + 1))
        features = xp.put(zeros, (..., self.places), holes)[..., :-1]
        if self.basis is None:
            return features
        sheared = dot(holes[..., -len(self.basis) :], self.basis)
        return standardisation.with_features(self.layer, features, sheared)

    def _at_known(self, features: Array, values: Array | float) -> Array:
        """Writes `values` at the known features. A NaN stays, since it marks a bad input."""
        is_known = match_rank(self.layer.layout.spread(self.observed), features)
        return xp.where(is_known & ~xp.isnan(features), match_rank(values, features), features)


class ConditionedModel(NamedTuple):
    """What is left of a model once some visible columns are known.

    Attributes:
        solver: The sums over the holes and the hidden layer.
        visible: The way from the solver's visible features to the user's whole rows.
        hidden: The same for the hidden features.
        known_log_weight: With the solver's log Z, it makes the log weight of the known columns.
        log_volume: That of a unit cube of the holes' features, in the data's own units.
        num_spare_real: How many of the solver's real-valued columns stand for no hole.
        seed: The row's own, for a question that draws.
        is_annealed: Whether the question must anneal the solver's model, and not sum over it.
    """

    solver: Solver
    visible: CentredLayer | RowFiller
    hidden: CentredLayer
    known_log_weight: Array
    log_volume: Array
    num_spare_real: Array | int = 0
    seed: Array | None = None
    is_annealed: bool = False


def unconditioned(model: CentredModel, options: Options, remedy: str) -> ConditionedModel:
    """Returns the whole model, with nothing known. `remedy` is as in `choose_solver`."""
    dtype = model.offset.dtype
    return ConditionedModel(
        solver=choose_solver(model, options, remedy),
        visible=model.visible,
        hidden=model.hidden,
        known_log_weight=dtype.type(0),
        log_volume=standardisation.log_scales(model.params.layer, dtype).sum(),
    )


class _Holes(NamedTuple):
    """One row's holes, as the visible layer of the smaller model.

    Attributes:
        layer: Their kinds, with spare columns up to the capacity.
        places: Which feature of the whole layer each of theirs is. Spare ones lie past the end.
        is_spare: For each of their columns, whether it stands for no hole.
        among_gaussians: Which of the Gaussian columns each Gaussian hole is, or None.
    """

    layer: Layer
    places: Array
    is_spare: Array
    among_gaussians: Array | None


def condition(
    model: CentredModel, options: Options, capacity: Capacity, row: MaskedRows, may_cap: bool
) -> ConditionedModel:
    """Returns what is left of `model` given one row, whose holes must fit in the `capacity`.

    If it `may_cap` huge hidden biases, no sum changes, but very unlikely states become less so.
    """
    params = model.params
    layer = params.layer
    dtype = model.offset.dtype
    observed = row.observed
    assert observed is not None
    holes = _find_holes(layer, capacity, observed)
    features = model.visible.to_centred(
        standardisation.to_standard_scale(layer, row.offsets(layer))
    )

    known = xp.where(layer.layout.spread(observed), features, 0)
    weights = xp.rows_at(params.weights, holes.places, 0)
    bias = xp.rows_at(params.visible_bias, holes.places, -np.inf)
    is_spare_feature = holes.layer.layout.spread(holes.is_spare)
    bias = xp.where(is_spare_feature, holes.layer.layout.blank_bias(dtype), bias)

    # Under a shear, a hole moves several features at once. The holes then span a subspace: the
    # smaller model gets a basis of it, and what is known is the rest of the features.
    basis = None
    log_stretch = dtype.type(0)
    triangle = standardisation.triangle(layer)
    if triangle is not None:
        gaussians = standardisation.gaussian_group(layer)
        assert gaussians is not None
        sheared = gaussians.take(features)
        if holes.among_gaussians is not None:
            basis, log_stretch = hole_basis(triangle, holes.among_gaussians)
            sheared = sheared - dot(dot(basis, sheared), basis)
            # Centring has left Gaussian columns no bias, so only their weights turn.
            turned = dot(basis, gaussians.take(params.weights, 0))
            weights = xp.vstack([weights[: -len(basis)], turned])
        known = standardisation.with_features(layer, known, sheared)

    rest = RBM(
        weights, bias, hidden_input(params, known), holes.layer, without_units(params).hidden
    )
    log_scales = standardisation.log_scales(layer, dtype)
    known_log_weight = bias_term(known, params.visible_bias)
    num_spare_real: Array | int = 0
    if not layer.layout.is_discrete:
        if may_cap:
            rest, excess = _cap_hidden_bias(rest)
            known_log_weight = known_log_weight + excess
        # The holes' own base is part of the smaller model.
        base_of_holes = xp.where(observed, 0, layer.base(np.zeros(len(known), dtype)))
        base = layer.base(known) - base_of_holes - xp.where(observed, log_scales, 0)
        known_log_weight = known_log_weight + (base.sum() - log_stretch)
        num_spare_real = (holes.is_spare & holes.layer.layout.real).sum(dtype=dtype)

    solver: Solver
    if capacity.elimination is None:
        solver = enumerating_solver(rest, options)
    else:
        rest = rest.replace(connections=params.connections)
        solver = sparse.EliminationSolver(rest, options, capacity.elimination)
    return ConditionedModel(
        solver=solver,
        visible=RowFiller(model.visible, row.states.values, observed, known, holes.places, basis),
        hidden=model.hidden,
        known_log_weight=known_log_weight,
        log_volume=xp.where(observed, 0, log_scales).sum() - log_stretch,
        num_spare_real=num_spare_real,
        is_annealed=capacity.is_annealed,
    )


def _find_holes(layer: Layer, capacity: Capacity, observed: Array) -> _Holes:
    """Locates the holes of one row, given its mask."""
    end = layer.num_features
    among_gaussians = None
    if capacity.elimination is not None:
        # A sum along the graph keeps every column in its place, and the known ones become spare.
        holes_layer = standardisation.without_units(layer)
        places = xp.where(layer.layout.spread(observed), end, np.arange(end, dtype=np.int32))
    else:
        holes_layer = capacity.layer
        pieces = []
        for group, count in zip(layer.groups(capacity.padded), capacity.counts, strict=True):
            if count == 0:
                continue
            columns = first_holes(take_or_fill(observed, group.columns), count)
            pieces.append(xp.rows_at(group.features.astype(np.int32), columns, end).ravel())
            if group.layer.is_real:
                among_gaussians = columns
        # A layer cannot be empty, so a capacity for no holes has one spare column.
        places = xp.concatenate(pieces) if pieces else np.full(1, end, np.int32)
    is_spare = places[holes_layer.layout.starts] == end
    return _Holes(holes_layer, places, is_spare, among_gaussians)


def _cap_hidden_bias(params: RBM) -> tuple[RBM, Array]:
    """Returns an equivalent model with no huge hidden bias, and the log weight taken out of it.

    An outlier among the known columns may turn a unit on so hard that its bias would round away
    everything else.
    """
    zeros = xp.zeros_like(params.hidden_bias)
    centred = params.hidden_layer.recentre(params.hidden_bias, zeros, zeros - math.inf)
    unbiased = params.replace(hidden_bias=np.zeros(zeros.shape, zeros.dtype))
    least_input, _ = hidden_input_bounds(unbiased)
    cap = _SATURATED - xp.stop_gradient(least_input)
    is_capped = centred.bias > cap
    excess = xp.where(is_capped, centred.bias - cap, 0).sum()
    capped = params.replace(hidden_bias=xp.where(is_capped, cap, centred.bias))
    return capped, centred.offset + excess
