"""A model's equivalent in which no huge bias is left, and the way back from it.

A bias of 1e9 would otherwise be part of every likely state's log weight, and round away the
differences between them.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrbm._base import add_bias, dot, jit_light, per_row
from jrbm._layers import BINARY
from jrbm._model.rbm import RBM


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """A model's exact means. Those of discrete features are also the gradient of its log Z.

    Attributes:
        visible: The mean of each feature. For a Gaussian column it is in the data's own units.
        hidden: The mean of `h`, shaped `(H,)`.
        visible_hidden: The mean of each feature times each hidden unit, shaped as the weights.
    """

    visible: jax.Array
    hidden: jax.Array
    visible_hidden: jax.Array


def map_moments(
    own: Moments, shift: Any, stretch: Any, hidden_shift: Any, hidden_stretch: Any
) -> Moments:
    """Those of `shift + stretch·φ`, and of the like for `h`."""
    hidden = hidden_shift + hidden_stretch * own.hidden
    both = jnp.outer(own.visible, hidden_shift) + own.visible_hidden * hidden_stretch[None]
    both = jnp.outer(shift, hidden) + stretch[:, None] * both
    return Moments(shift + stretch * own.visible, hidden, both)


class Frame(NamedTuple):
    """The caller's features are `shift + sign·φ`, and its hidden units are inverted if flipped."""

    params: RBM
    shift: jax.Array
    sign: jax.Array
    flipped: jax.Array
    offset: jax.Array  # the caller's log Z, less that of `params`

    @jit_light
    def enter(self, features: jax.Array) -> jax.Array:
        return add_bias(features, -self.shift) * per_row(self.sign, features)

    @jit_light
    def leave(self, features: jax.Array) -> jax.Array:
        return add_bias(features * per_row(self.sign, features), self.shift)

    @jit_light
    def states(self, features: jax.Array) -> jax.Array:
        return self.params.layer.states(self.leave(features))

    @jit_light
    def means(self, features: jax.Array) -> jax.Array:
        return self.params.layer.in_data_units(self.leave(features))

    @jit_light
    def hidden(self, h: jax.Array) -> jax.Array:
        return add_bias(h * per_row(1 - 2 * self.flipped, h), self.flipped)

    @jit_light
    def units(self) -> tuple[jax.Array, jax.Array]:
        """`means` at 0, and its slope."""
        return jax.jvp(self.means, (jnp.zeros_like(self.sign),), (jnp.ones_like(self.sign),))

    @jit_light
    def moments(self, own: Moments) -> Moments:
        start, slope = self.units()
        return map_moments(own, start, slope, self.flipped, 1 - 2 * self.flipped)


def input_bounds(weights: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least and the most of `bias + weights·h`, over binary `h`."""
    return bias + jnp.minimum(weights, 0).sum(1), bias + jnp.maximum(weights, 0).sum(1)


def hidden_input_bounds(params: RBM) -> tuple[jax.Array, ...]:
    """The same for the hidden layer, over the mean features that any `h` gives."""
    features = params.layer.mean_bounds(*input_bounds(params.weights, params.visible_bias))
    terms = [bound[:, None] * params.weights for bound in features]
    return tuple(params.hidden_bias + end(*terms).sum(0) for end in (jnp.minimum, jnp.maximum))


@jit_light
def recentre(params: RBM) -> Frame:
    weights = params.weights
    lowest, _ = input_bounds(weights, params.visible_bias)
    hidden = BINARY.recentre(
        params.hidden_bias, jnp.zeros_like(weights[0]), hidden_input_bounds(params)[0]
    )
    visible = params.layer.recentre(params.visible_bias, dot(weights, hidden.shift), lowest)
    centred = params.replace(
        weights=weights * jnp.outer(visible.sign, hidden.sign),
        visible_bias=visible.bias,
        hidden_bias=hidden.bias + hidden.sign * dot(visible.shift, weights),
    )
    return Frame(centred, visible.shift, visible.sign, hidden.shift, visible.offset + hidden.offset)


@jit_light
def with_finite_biases(params: RBM) -> RBM:
    """Replaces each bias of -inf by one that acts the same, but gives 0 when multiplied by 0."""
    floor = -(float(jnp.finfo(params.weights.dtype).max) ** 0.8)
    return params.replace(
        visible_bias=jnp.maximum(params.visible_bias, floor),
        hidden_bias=jnp.maximum(params.hidden_bias, floor),
    )
