"""The centred parameters in which the optimizer sees a model.

With offsets μ and λ near the means of the two layers, the same model can be written as

    -E = (v - μ)·W·(h - λ) + (b + W·λ)·v + (c + μ·W)·h + constant

The centred parameters are `W`, `b + W·λ` and `c + μ·W`. They take the large mean direction out of
the weights' gradient, and so train better. The parameters of Gaussian columns are also taken
relative to the data's own mean and deviation, so that training does not depend on the data's units.
"""

from typing import NamedTuple

import jax
from jax import lax

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import sum_of_rows
from jrbm.train.state import FitState


class Centring(NamedTuple):
    """The change between plain and centred parameters.

    Attributes:
        visible_offset: μ, shaped `(V,)`.
        hidden_offset: λ, shaped `(H,)`.
        origin: The visible layer, standardised on the data. None if it has no parameters.
        is_on: If False, the optimizer sees the plain parameters, and both methods change nothing.
    """

    visible_offset: Array
    hidden_offset: Array
    origin: Layer | None
    is_on: bool

    @classmethod
    def of(cls, state: FitState, is_on: bool) -> "Centring":
        """Returns the centring by the offsets that `state` holds."""
        return cls(state.visible_offset, state.hidden_offset, state.origin, is_on)

    def to_centred(self, params: RBM) -> RBM:
        """Returns the centred parameters of a model."""
        if not self.is_on:
            return params
        if self.origin is not None:
            params = params.replace(visible=standardisation.relative_to(params.layer, self.origin))
        return _shift_biases(params, self.visible_offset, self.hidden_offset)

    def to_plain(self, centred: RBM) -> RBM:
        """Returns the model that has those centred parameters."""
        if not self.is_on:
            return centred
        if self.origin is not None:
            layer = standardisation.absolute_from(centred.layer, self.origin)
            centred = centred.replace(visible=layer)
        return _shift_biases(centred, -self.visible_offset, -self.hidden_offset)

    def gradient_to_centred(self, centred: RBM, gradient: RBM) -> RBM:
        """Returns the gradient at `centred`, for one that is in plain parameters."""
        # Without the barrier, XLA would store each offset as a matrix, to share it with `to_plain`.
        visible, hidden = lax.optimization_barrier((self.visible_offset, self.hidden_offset))
        copy = self._replace(visible_offset=visible, hidden_offset=hidden)
        _, pull_back = jax.vjp(copy.to_plain, centred)
        return pull_back(gradient)[0]


def _shift_biases(params: RBM, visible_offset: Array, hidden_offset: Array) -> RBM:
    return params.replace(
        visible_bias=params.visible_bias + (params.weights * hidden_offset[None]).sum(1),
        hidden_bias=params.hidden_bias + sum_of_rows(visible_offset, params.weights),
    )
