"""The one tempered model, and the one Gibbs sweep, which sampling, annealing and training share.

At inverse temperature β, on the way from independent units to the model, the log weight of a joint
state is

    base(v) + β·(φ(v)·(b + W·h) + c·h) + visible_pull·φ(v) + hidden_pull·h

That is an RBM again, whose inputs are β times the model's plus a pull.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jrbm._base import dot, per_row, random
from jrbm._layers import BINARY
from jrbm._model.energies import hidden_input, visible_input
from jrbm._model.rbm import RBM


class Temperature(NamedTuple):
    """Each field broadcasts against the inputs of a layer. The defaults are the model itself."""

    beta: Any = 1.0
    visible_pull: Any = 0.0
    hidden_pull: Any = 0.0

    def visible(self, inputs: jax.Array) -> jax.Array:
        return self.beta * inputs + per_row(self.visible_pull, inputs)

    def hidden(self, inputs: jax.Array) -> jax.Array:
        return self.beta * inputs + per_row(self.hidden_pull, inputs)


def between(beta: jax.Array, visible_logits: jax.Array, hidden_logits: Any = 0.0) -> Temperature:
    """A point on the way from independent units with those logits."""
    logits = (
        x if jnp.ndim(x) >= beta.ndim else per_row(x, beta) for x in (visible_logits, hidden_logits)
    )
    return Temperature(beta, *((1 - beta) * x for x in logits))


class Sweep(NamedTuple):
    """New states, and the model's own inputs from which they were drawn."""

    visible: jax.Array
    hidden: jax.Array
    visible_input: jax.Array
    hidden_input: jax.Array


def sweep(
    seeds: jax.Array,
    params: RBM,
    v: jax.Array,
    first: Temperature = Temperature(),  # noqa: B008
    second: Temperature | None = None,
    revise: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]] | None = None,
) -> Sweep:
    """Draws h given v at the first temperature, then v given h at the second, or the same.

    `revise` may move h and the visible inputs between the two draws, by any step that keeps the
    distribution of h.
    """
    to_hidden = hidden_input(params, v)
    h = BINARY.draw(random.fold(seeds, 0), first.hidden(to_hidden))
    to_visible = visible_input(params, h)
    if revise is not None:
        h, to_visible = revise(h, to_visible)
    v = params.layer.draw(random.fold(seeds, 1), (second or first).visible(to_visible))
    return Sweep(v, h, to_visible, to_hidden)


def slope(params: RBM, v: jax.Array, h: jax.Array, to_visible: jax.Array) -> jax.Array:
    """What β multiplies in a joint state's log weight."""
    return (v * to_visible).sum(-1) + dot(h, params.hidden_bias)


def gain_of_visible(
    params: RBM, v: jax.Array, to_hidden: jax.Array, old: Temperature, new: Temperature
) -> jax.Array:
    """The change in the log weight of `v`, with the hidden layer summed out."""
    bias = per_row(params.visible_bias, v)
    own = v * ((new.beta - old.beta) * bias + per_row(new.visible_pull - old.visible_pull, v))
    other = BINARY.normaliser_change(old.hidden(to_hidden), new.hidden(to_hidden))
    return own.sum(-1) + other.sum(-1)


def gain_of_hidden(
    params: RBM, h: jax.Array, to_visible: jax.Array, old: Temperature, new: Temperature
) -> jax.Array:
    """The change in the log weight of `h`, with the visible layer summed out."""
    bias = per_row(params.hidden_bias, h)
    own = h * ((new.beta - old.beta) * bias + per_row(new.hidden_pull - old.hidden_pull, h))
    other = params.layer.normaliser_change(old.visible(to_visible), new.visible(to_visible))
    return own.sum(-1) + other.sum(-1)
