"""The one tempered model, and the one Gibbs sweep, which sampling, annealing and training share.

At inverse temperature β, on the way from independent units to the model, the log weight of a joint
state is

    base(v) + base(h) + β·(v·(b + W·h) + c·h) + visible_pull·v + hidden_pull·h

That is an RBM again, whose inputs are β times the model's plus a pull.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jrbm.model.energies import hidden_input, visible_input
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import random
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot, match_rank


class Temperature(NamedTuple):
    """Each field broadcasts against the inputs of a layer. The defaults are the model itself."""

    beta: Any = 1.0
    visible_pull: Any = 0.0
    hidden_pull: Any = 0.0

    def visible(self, inputs: Array) -> Array:
        return self.beta * inputs + match_rank(self.visible_pull, inputs)

    def hidden(self, inputs: Array) -> Array:
        return self.beta * inputs + match_rank(self.hidden_pull, inputs)


def between(beta: Array, visible_logits: Array, hidden_logits: Any = 0.0) -> Temperature:
    """A point on the way from independent units with those logits."""
    pulls = ((1 - beta) * match_rank(x, beta) for x in (visible_logits, hidden_logits))
    return Temperature(beta, *pulls)


class Sweep(NamedTuple):
    """New states, and the model's own inputs from which they were drawn."""

    visible: Array
    hidden: Array
    visible_input: Array
    hidden_input: Array


def sweep(
    seeds: Array,
    params: RBM,
    v: Array,
    first: Temperature = Temperature(),  # noqa: B008
    second: Temperature | None = None,
    revise: Callable[[Array, Array], tuple[Array, Array]] | None = None,
) -> Sweep:
    """Draws h given v at the first temperature, then v given h at the second, or the same.

    `revise` may move h and the visible inputs between the two draws, by any step that keeps the
    distribution of h.
    """
    to_hidden = hidden_input(params, v)
    h = params.hidden_layer.draw(random.fold(seeds, 0), first.hidden(to_hidden))
    to_visible = visible_input(params, h)
    if revise is not None:
        h, to_visible = revise(h, to_visible)
    v = params.layer.draw(random.fold(seeds, 1), (second or first).visible(to_visible))
    return Sweep(v, h, to_visible, to_hidden)


def coupled_terms(params: RBM, v: Array, h: Array, to_visible: Array) -> Array:
    """What β multiplies in a joint state's log weight."""
    return (v * to_visible).sum(-1) + dot(h, params.hidden_bias)


def gain_of_visible(
    params: RBM, v: Array, to_hidden: Array, old: Temperature, new: Temperature
) -> Array:
    """The change in the log weight of `v`, with the hidden layer summed out."""
    bias = match_rank(params.visible_bias, v)
    own = v * ((new.beta - old.beta) * bias + match_rank(new.visible_pull - old.visible_pull, v))
    other = params.hidden_layer.normaliser_change(old.hidden(to_hidden), new.hidden(to_hidden))
    return own.sum(-1) + other.sum(-1)


def gain_of_hidden(
    params: RBM, h: Array, to_visible: Array, old: Temperature, new: Temperature
) -> Array:
    """The same for `h`."""
    old, new = (Temperature(x.beta, x.hidden_pull, x.visible_pull) for x in (old, new))
    return gain_of_visible(swap_layers(params), h, to_visible, old, new)
