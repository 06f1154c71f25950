"""A model's equivalent in which no huge bias is left, and the way back from it.

A bias of 1e9 would otherwise be part of every likely state's log weight, and round away the
differences between them.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jrbm._base import Array, add_bias, dot, host_or_jit, per_row, xp
from jrbm._layers import Layer, to_data_units, units
from jrbm._model.rbm import RBM, swap_layers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """A model's exact means. Those of discrete features are also the gradient of its log Z.

    Attributes:
        visible: The mean of each feature. For a Gaussian column it is in the data's own units.
        hidden: The same for the hidden layer.
        visible_hidden: The mean of each product of the two, shaped as the weights.
    """

    visible: jax.Array
    hidden: jax.Array
    visible_hidden: jax.Array


class Side(NamedTuple):
    """One layer of a recentred model. The caller's features are `shift + sign·own`."""

    layer: Layer
    shift: Array
    sign: Array

    def enter(self, features: Array) -> Array:
        return add_bias(features, -self.shift) * per_row(self.sign, features)

    def leave(self, features: Array) -> Array:
        return add_bias(features * per_row(self.sign, features), self.shift)

    def means(self, features: Array) -> Array:
        """In the data's own units."""
        return to_data_units(self.layer, self.leave(features))

    def stretch(self, changes: Array) -> Array:
        """The linear part of `means`."""
        return units.stretch(self.layer, changes * per_row(self.sign, changes))

    def states(self, features: Array) -> Array:
        return self.layer.states(self.means(features))


class Frame(NamedTuple):
    params: RBM
    visible: Side
    hidden: Side
    offset: Array  # the caller's log Z, less that of `params`

    def swapped(self) -> "Frame":
        return Frame(swap_layers(self.params), self.hidden, self.visible, self.offset)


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
def recentre(params: RBM) -> Frame:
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
    sides = Side(params.layer, *visible[:2]), Side(params.hidden_layer, *hidden[:2])
    return Frame(centred, *sides, visible.offset + hidden.offset)


def with_finite_biases(params: RBM) -> RBM:
    """Replaces each bias of -inf by one that acts the same, but gives 0 when multiplied by 0."""
    floor = -(float(np.finfo(params.weights.dtype).max) ** 0.8)
    return params.replace(
        visible_bias=xp.maximum(params.visible_bias, floor),
        hidden_bias=xp.maximum(params.hidden_bias, floor),
    )
