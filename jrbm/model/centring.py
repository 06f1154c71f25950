"""A model's equivalent in which no huge bias is left, and the way back from it.

A bias of 1e9 would otherwise be part of every likely state's log weight, and round away the
differences between them.
"""

from typing import NamedTuple

import numpy as np

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.standardisation import to_data_units
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import add_bias, dot, match_rank


class CentredLayer(NamedTuple):
    """One layer of a recentred model. The caller's features are `shift + sign·own`."""

    layer: Layer
    shift: Array
    sign: Array

    def enter(self, features: Array) -> Array:
        return add_bias(features, -self.shift) * match_rank(self.sign, features)

    def leave(self, features: Array) -> Array:
        return add_bias(features * match_rank(self.sign, features), self.shift)

    def means(self, features: Array) -> Array:
        """In the data's own units."""
        return to_data_units(self.layer, self.leave(features))

    def stretch(self, changes: Array) -> Array:
        """The linear part of `means`."""
        return standardisation.stretch(self.layer, changes * match_rank(self.sign, changes))

    def states(self, features: Array) -> Array:
        return self.layer.states(self.means(features))


class CentredModel(NamedTuple):
    params: RBM
    visible: CentredLayer
    hidden: CentredLayer
    offset: Array  # the caller's log Z, less that of `params`

    def swapped(self) -> "CentredModel":
        return CentredModel(swap_layers(self.params), self.hidden, self.visible, self.offset)


def input_bounds(params: RBM, axis: int = 1) -> tuple[Array, Array]:
    """The least and the most of the visible inputs, or with `axis=0` of the hidden ones.

    They hold over the other layer's means, whatever this one's state.
    """
    bias, other = (
        (params.visible_bias, params.hidden_layer) if axis else (params.hidden_bias, params.layer)
    )
    terms = [0, params.weights]
    if not other.layout.is_discrete:
        real, ends = other.layout.spread(other.layout.real), input_bounds(params, 1 - axis)
        means = (xp.where(real, other.mean(ends[end]), end) for end in (0, 1))
        terms = [params.weights * xp.expand_dims(each, 1 - axis) for each in means]
    return bias + xp.minimum(*terms).sum(axis), bias + xp.maximum(*terms).sum(axis)


@host_or_jit
def recentre(params: RBM) -> CentredModel:
    if not params.hidden_layer.layout.is_discrete:
        return recentre(swap_layers(params)).swapped()
    weights, lowest = params.weights, input_bounds(params, 0)[0]
    hidden = params.hidden_layer.recentre(params.hidden_bias, xp.zeros_like(lowest), lowest)
    push, lowest = dot(weights, hidden.shift), input_bounds(params)[0]
    visible = params.layer.recentre(params.visible_bias, push, lowest)
    centred = params.replace(
        weights=weights * visible.sign[:, None] * hidden.sign[None],
        visible_bias=visible.bias,
        hidden_bias=hidden.bias + hidden.sign * dot(visible.shift, weights),
    )
    sides = CentredLayer(params.layer, *visible[:2]), CentredLayer(params.hidden_layer, *hidden[:2])
    return CentredModel(centred, *sides, visible.offset + hidden.offset)


def with_finite_biases(params: RBM) -> RBM:
    """Replaces each bias of -inf by one that acts the same, but gives 0 when multiplied by 0."""
    floor = -(float(np.finfo(params.weights.dtype).max) ** 0.8)
    return params.replace(
        visible_bias=xp.maximum(params.visible_bias, floor),
        hidden_bias=xp.maximum(params.hidden_bias, floor),
    )
