"""The one step that conditions a model on a row's known columns, under every exact question.

Given those columns, the rest is again an RBM: the row's holes, and a hidden layer with a new bias.
A question is a function of that smaller model. With nothing known, it is the whole one.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jrbm.exact.capacity import Capacity
from jrbm.exact.enumeration.sums import Options
from jrbm.exact.solver import Sum
from jrbm.layers import standardisation
from jrbm.layers.holes import first_holes, hole_basis
from jrbm.layers.layout import take_or_fill
from jrbm.model.centring import CentredLayer, CentredModel, input_bounds
from jrbm.model.checks import without_units
from jrbm.model.data import MaskedRows
from jrbm.model.energies import hidden_input
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import add_bias, bias_term, dot, match_rank

# A unit with this input is on, even in float64.
_SATURATED = 40.0


class Filling(NamedTuple):
    """The way from the features of the holes to the caller's whole states and means."""

    side: CentredLayer
    row: MaskedRows | None = None
    known: Array | None = None  # the row's features, with nothing along its holes
    places: Array | None = None  # of the holes' features. Spare ones lie past the end.
    basis: Array | None = None  # the directions of sheared holes, which come last

    def _spread(self, own: Array) -> Array:
        if self.row is None:
            return own
        layer = self.side.layer
        whole = xp.zeros_like(own, shape=(*own.shape[:-1], layer.num_features + 1))
        whole = xp.put(whole, (..., self.places), own)[..., :-1]
        if self.basis is None:
            return whole
        return standardisation.with_features(
            layer, whole, dot(own[..., -len(self.basis) :], self.basis)
        )

    def stretch(self, own: Array) -> Array:
        """The linear part of `means`."""
        found = self.side.stretch(self._spread(own))
        return found if self.row is None else self._unless_known(found, 0, by_feature=True)

    def _unless_known(self, found: Array, known: Any, by_feature: bool = False) -> Array:
        # The way through standard units and back may round a known value.
        mask = self.row.observed  # type: ignore[union-attr]
        mask = self.side.layer.layout.spread(mask) if by_feature else mask
        return xp.where(match_rank(mask, found) & ~xp.isnan(found), match_rank(known, found), found)

    def means(self, own: Array) -> Array:
        if self.row is None:
            return self.side.means(own)
        found = self.side.means(add_bias(self._spread(own), self.known))
        return self._unless_known(found, self.side.layer.features(self.row.states.values), True)

    def states(self, own: Array) -> Array:
        return self.side.layer.states(self.means(own))


class ConditionedModel(NamedTuple):
    total: Sum  # over the holes and the hidden layer
    visible: Filling
    hidden: CentredLayer
    seed: Array | None
    log_weight: Array  # of the known columns, beside the log Z of `total`
    log_volume: Array  # that a unit cube of the holes' features has in the data's units
    num_spare: Any = 0  # real columns of `total` that stand for no hole


def nothing_known(
    frame: CentredModel, options: Options, seed: Array | None = None
) -> ConditionedModel:
    dtype = frame.offset.dtype
    total, log_volume = (
        Sum(without_units(frame.params), options),
        standardisation.log_scales(frame.params.layer, dtype).sum(),
    )
    return ConditionedModel(
        total, Filling(frame.visible), frame.hidden, seed, dtype.type(0), log_volume
    )


def _hole_places(capacity: Capacity, params: RBM, observed: Array) -> tuple[Array, Array | None]:
    """The places of the holes' features, and of the real holes among the real columns."""
    end, places, real = len(params.visible_bias), [], None
    if capacity.counts is None:
        return xp.where(
            params.layer.layout.spread(observed), end, np.arange(end, dtype=np.int32)
        ), None
    for group, count in zip(params.layer.groups(capacity.padded), capacity.counts, strict=True):
        if count:
            holes = first_holes(take_or_fill(observed, group.columns), count)
            places.append(xp.rows_at(group.features.astype(np.int32), holes, end).ravel())
            real = holes if group.layer.is_real else real
    return xp.concatenate(places or [np.full(1, end, np.int32)]), real


def _capped(params: RBM) -> tuple[RBM, Array]:
    """An outlier may turn a unit on so hard that its bias would round away all else."""
    bias, zeros = params.hidden_bias, xp.zeros_like(params.hidden_bias)
    *_, bias, offset = params.hidden_layer.recentre(bias, zeros, zeros - math.inf)
    unbiased = params.replace(hidden_bias=np.zeros(bias.shape, bias.dtype))
    cap = _SATURATED - xp.stop_gradient(input_bounds(unbiased, 0)[0])
    excess = xp.where(bias > cap, bias - cap, 0).sum()
    return params.replace(hidden_bias=xp.where(bias > cap, cap, bias)), offset + excess


def condition(
    frame: CentredModel, options: Options, capacity: Capacity, row: MaskedRows, seed: Array | None
) -> ConditionedModel:
    params, layer, dtype = frame.params, frame.params.layer, frame.offset.dtype
    observed, layout = row.observed, layer.layout
    known = frame.visible.enter(standardisation.shrink(layer, row.offsets(layer)))
    places, real_holes = _hole_places(capacity, params, observed)
    holes = standardisation.without_units(layer) if capacity.counts is None else capacity.layer
    weights, bias = (
        xp.rows_at(params.weights, places, 0),
        xp.rows_at(params.visible_bias, places, -np.inf),
    )
    # A spare column adds nothing.
    is_spare = places[np.cumsum(holes.layout.widths) - holes.layout.widths] == len(known)
    bias = xp.where(holes.layout.spread(is_spare), holes.layout.blank_bias(dtype), bias)

    log_scales, basis, log_stretch = standardisation.log_scales(layer, dtype), None, dtype.type(0)
    own = xp.where(layout.spread(observed), known, 0)
    if (lines := standardisation.triangle(layer)) is not None:
        group = standardisation.gaussian_group(layer)
        assert group is not None
        sheared = group.take(known)
        if real_holes is not None:
            basis, log_stretch = hole_basis(lines, real_holes)
            sheared = sheared - dot(dot(basis, sheared), basis)
            # Recentring has left them no bias.
            weights = xp.vstack([weights[: -len(basis)], dot(basis, group.take(params.weights, 0))])
        own = standardisation.with_features(layer, own, sheared)

    rest = without_units(params).replace(
        weights=weights,
        visible_bias=bias,
        hidden_bias=hidden_input(params, own),
        visible=holes,
        connections=None,
        schema=None,
    )
    log_weight = bias_term(own, params.visible_bias)
    log_volume, num_spare = xp.where(observed, 0, log_scales).sum() - log_stretch, 0
    if not layout.is_discrete:
        rest, offset = _capped(rest)
        at_zero = xp.where(observed, 0, layer.base(np.zeros(len(own), dtype)))
        log_weight += (
            offset
            + (layer.base(own) - at_zero - xp.where(observed, log_scales, 0)).sum()
            - log_stretch
        )
        num_spare = (is_spare & holes.layout.real).sum(dtype=dtype)
    options = options.replace(graph=options.graph if capacity.counts is None else None)
    filling = Filling(frame.visible, row, own, places, basis)
    return ConditionedModel(
        Sum(rest, options), filling, frame.hidden, seed, log_weight, log_volume, num_spare
    )
