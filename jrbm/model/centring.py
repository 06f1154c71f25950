"""An equivalent of a model in which no huge bias is left, and the way back from it.

A bias of 1e9 would be part of every likely state's log weight, and round away the differences
between them. So each layer changes its features, by `old = shift + sign·new`: a binary unit that is
nearly always on becomes `1 - v`, and a Gaussian one is measured from its bias. A categorical column
has its largest bias subtracted from all. What all states then share is an offset to log Z.

Features here are in *standard units*: a Gaussian column has had its `loc` and scale taken out.
"""

from typing import NamedTuple

import numpy as np

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.model.energies import hidden_input
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import add_bias, bias_term, dot, match_rank

# A bias of -inf is replaced by minus this power of the largest float. The exponential of that is
# 0, and millions of them add up with no overflow.
_POWER_FOR_INFINITY = 0.8


class CentredLayer(NamedTuple):
    """One layer of a centred model. The user's features are `shift + sign·the centred ones`.

    Attributes:
        layer: The user's layer.
        shift: One for each feature, in standard units.
        sign: 1 or -1 for each feature.
    """

    layer: Layer
    shift: Array
    sign: Array

    def to_centred(self, features: Array) -> Array:
        """Takes the user's standard features `(..., features)` to centred ones."""
        return add_bias(features, -self.shift) * match_rank(self.sign, features)

    def from_centred(self, features: Array) -> Array:
        """Takes centred features back to the user's standard ones."""
        return add_bias(features * match_rank(self.sign, features), self.shift)

    def means(self, features: Array) -> Array:
        """Takes centred features, or their means, back to the data's own units."""
        return standardisation.to_data_units(self.layer, self.from_centred(features))

    def stretch(self, changes: Array) -> Array:
        """Takes differences of centred features to the data's units: the linear part of `means`."""
        return standardisation.to_data_scale(self.layer, changes * match_rank(self.sign, changes))

    def states(self, features: Array) -> Array:
        """Takes the centred features of some states to the user's states `(..., columns)`."""
        return self.layer.states(self.means(features))


class CentredModel(NamedTuple):
    """A model with the same distribution as the user's, over centred features.

    Attributes:
        params: The centred model. It has the user's connections and schema.
        visible: The way between its visible features and the user's.
        hidden: The same for the hidden features.
        offset: The user's log Z, less that of `params`.
        uncentred: The user's model.
    """

    params: RBM
    visible: CentredLayer
    hidden: CentredLayer
    offset: Array
    uncentred: RBM

    def swapped(self) -> "CentredModel":
        """Returns the same with `v` and `h` exchanged."""
        return CentredModel(
            params=swap_layers(self.params),
            visible=self.hidden,
            hidden=self.visible,
            offset=self.offset,
            uncentred=swap_layers(self.uncentred),
        )

    def centred_log_weight(self, v: Array) -> Array:
        """Returns the log weight under `params` of the user's standard features: `(...)`."""
        bias = self.visible.sign * self.params.visible_bias
        return bias_term(v, bias, self.visible.shift) + self.summed_out(v)

    def summed_out(self, v: Array) -> Array:
        """Returns the hidden units' summed normaliser under `params`, for the user's features.

        Centring only changes the sign of a binary unit's input, so those inputs come from the
        user's own weights. Under `vmap` over biases, all models then share one matrix product.
        """
        hidden = self.params.hidden_layer
        if not hidden.layout.is_binary:
            return hidden.total_normaliser(hidden_input(self.params, self.visible.to_centred(v)))
        inputs = hidden_input(self.uncentred, v)
        return hidden.total_normaliser(inputs * match_rank(self.hidden.sign, inputs))


@host_or_jit
def recentre(params: RBM) -> CentredModel:
    """Returns the centred equivalent of a checked model."""
    # The discrete layer goes first, since its shift adds to a Gaussian layer's bias.
    if not params.hidden_layer.layout.is_discrete:
        model = recentre(swap_layers(params)).swapped()
        return model._replace(params=model.params.replace(schema=params.schema))

    weights = params.weights
    lowest_hidden, _ = hidden_input_bounds(params)
    no_other_input = xp.zeros_like(params.hidden_bias)
    hidden = params.hidden_layer.recentre(params.hidden_bias, no_other_input, lowest_hidden)
    lowest_visible, _ = visible_input_bounds(params)
    visible = params.layer.recentre(params.visible_bias, dot(weights, hidden.shift), lowest_visible)
    centred = params.replace(
        weights=weights * visible.sign[:, None] * hidden.sign[None],
        visible_bias=visible.bias,
        hidden_bias=hidden.bias + hidden.sign * dot(visible.shift, weights),
    )
    return CentredModel(
        params=centred,
        visible=CentredLayer(params.layer, visible.shift, visible.sign),
        hidden=CentredLayer(params.hidden_layer, hidden.shift, hidden.sign),
        offset=xp.add(visible.offset, hidden.offset),
        uncentred=params,
    )


def visible_input_bounds(params: RBM) -> tuple[Array, Array]:
    """Returns the least and the most of each visible input `b + W·h`.

    They hold over all states of discrete hidden units, and over the means of real ones.
    """
    return _bounds(params.visible_bias, params.weights, params.hidden_layer, params.hidden_bias)


def hidden_input_bounds(params: RBM) -> tuple[Array, Array]:
    """Returns the same for each hidden input `c + v·W`."""
    return _bounds(params.hidden_bias, params.weights.T, params.layer, params.visible_bias)


def _bounds(bias: Array, weights: Array, other: Layer, other_bias: Array) -> tuple[Array, Array]:
    """Bounds `bias + weights @ x`, where `x` are features of the `other` layer."""
    if other.layout.is_discrete:
        return _sum_between(bias, 0, weights)
    # Then this layer is discrete, which bounds the other's inputs, and so its means.
    lowest, highest = _sum_between(other_bias, 0, weights.T)
    is_real = other.layout.spread(other.layout.real)
    least = xp.where(is_real, other.mean(lowest), 0)
    most = xp.where(is_real, other.mean(highest), 1)
    return _sum_between(bias, weights * least[None], weights * most[None])


def _sum_between(bias: Array, one_end: Array | int, other_end: Array) -> tuple[Array, Array]:
    """Bounds `bias` plus each row's sum of terms, where each term lies between its two ends."""
    lowest = bias + xp.minimum(one_end, other_end).sum(1)
    highest = bias + xp.maximum(one_end, other_end).sum(1)
    return lowest, highest


def with_finite_biases(params: RBM) -> RBM:
    """Replaces each bias of -inf by one that acts the same, but gives 0 when multiplied by 0."""
    floor = -(float(np.finfo(params.weights.dtype).max) ** _POWER_FOR_INFINITY)
    return params.replace(
        visible_bias=xp.maximum(params.visible_bias, floor),
        hidden_bias=xp.maximum(params.hidden_bias, floor),
    )
