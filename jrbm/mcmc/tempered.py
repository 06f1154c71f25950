"""The tempered model and its Gibbs sweep, which sampling, annealing and training share.

At inverse temperature β, on the way from independent units to the model, the log weight of a joint
state is

    base(v) + base(h) + β·(v·(b + W·h) + c·h) + visible_pull·v + hidden_pull·h

where `base` is a layer's own term, which is 0 for discrete units. That is an RBM again, whose
inputs are β times the model's plus a pull, which is a bias toward the independent units.

Throughout this file `v` and `h` hold features, shaped `(..., V)` and `(..., H)`, and `seeds` holds
one seed for each chain, shaped `(..., 2)`. `to_hidden` is the untempered input `c + v·W`, and
`to_visible` is `b + W·h`.
"""

from typing import NamedTuple

from jrbm.model.centring import with_finite_biases
from jrbm.model.energies import hidden_input, visible_input
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot, match_rank


def as_constant(params: RBM) -> RBM:
    """Returns a checked model as annealing chains need it: finite, and with no gradient.

    Its weights are already 0 outside its connections. Those and its schema are dropped, so that all
    models of one shape share their compiled programs.
    """
    bare = params.replace(connections=None, schema=None)
    return with_finite_biases(xp.stop_gradient(bare))


def _against(pull: Array | float, inputs: Array) -> Array | float:
    """Gives a pull the rank of `inputs`, since a caller may forbid rank promotion."""
    return pull if isinstance(pull, float) else match_rank(pull, inputs)


class Temperature(NamedTuple):
    """One tempered model. Each field broadcasts against the inputs of a layer.

    Attributes:
        beta: The inverse temperature, which multiplies the model's own inputs.
        visible_pull: What is then added to the visible inputs.
        hidden_pull: What is then added to the hidden inputs.
    """

    beta: Array | float = 1.0
    visible_pull: Array | float = 0.0
    hidden_pull: Array | float = 0.0

    def visible(self, to_visible: Array) -> Array:
        """Returns the visible inputs at this temperature."""
        return self.beta * to_visible + _against(self.visible_pull, to_visible)

    def hidden(self, to_hidden: Array) -> Array:
        """Returns the hidden inputs at this temperature."""
        return self.beta * to_hidden + _against(self.hidden_pull, to_hidden)

    def swapped(self) -> "Temperature":
        """Returns the same temperature for the model with its layers swapped."""
        return Temperature(self.beta, visible_pull=self.hidden_pull, hidden_pull=self.visible_pull)


UNTEMPERED = Temperature()


def between(beta: Array, visible_logits: Array, hidden_logits: Array | float = 0.0) -> Temperature:
    """Returns the point `beta` of the way from independent units with those logits to the model."""
    return Temperature(
        beta,
        visible_pull=(1 - beta) * match_rank(visible_logits, beta),
        hidden_pull=(1 - beta) * _against(hidden_logits, beta),
    )


class HalfSweep(NamedTuple):
    """Chains that have drawn `h`, and not yet `v`. Other moves of `h` fit in here.

    Attributes:
        hidden: The new `h`.
        visible_input: `b + W·h`, for the new `h`.
        hidden_input: `c + v·W`, for the `v` that the sweep began with.
    """

    hidden: Array
    visible_input: Array
    hidden_input: Array


class JointStates(NamedTuple):
    """Both layers of some chains, with the input `b + W·h` that their log weights need."""

    visible: Array
    hidden: Array
    visible_input: Array


def draw_hidden(
    seeds: Array, params: RBM, v: Array, temperature: Temperature = UNTEMPERED
) -> HalfSweep:
    """Draws `h` given `v`. This is the first half of a block Gibbs sweep."""
    return draw_hidden_from(seeds, params, hidden_input(params, v), temperature)


def draw_hidden_from(
    seeds: Array, params: RBM, to_hidden: Array, temperature: Temperature = UNTEMPERED
) -> HalfSweep:
    """Does the same for a caller that already has the inputs of `v`."""
    h = params.hidden_layer.draw(random.fold(seeds, 0), temperature.hidden(to_hidden))
    return HalfSweep(hidden=h, visible_input=visible_input(params, h), hidden_input=to_hidden)


def draw_visible(
    seeds: Array, params: RBM, half: HalfSweep, temperature: Temperature = UNTEMPERED
) -> JointStates:
    """Draws `v` given `h`. This is the second half of a sweep, and takes the same seeds.

    The two halves use `random.fold(seeds, 0)` and `random.fold(seeds, 1)`, and leave the others to
    their callers.
    """
    v = params.layer.draw(random.fold(seeds, 1), temperature.visible(half.visible_input))
    return JointStates(visible=v, hidden=half.hidden, visible_input=half.visible_input)


def coupled_terms(params: RBM, states: JointStates) -> Array:
    """Returns what β multiplies in each joint state's log weight: `v·(b + W·h) + c·h`."""
    of_visible = (states.visible * states.visible_input).sum(-1)
    return of_visible + dot(states.hidden, params.hidden_bias)


def gain_of_visible(
    params: RBM, v: Array, to_hidden: Array, old: Temperature, new: Temperature
) -> Array:
    """Returns what the log weight of each `v` gains from `old` to `new`, with `h` summed out."""
    bias = match_rank(params.visible_bias, v)
    bias_change = (new.beta - old.beta) * bias + _against(new.visible_pull - old.visible_pull, v)
    hidden_gains = params.hidden_layer.normaliser_change(
        old.hidden(to_hidden), new.hidden(to_hidden)
    )
    return (v * bias_change).sum(-1) + hidden_gains.sum(-1)


def gain_of_hidden(
    params: RBM, h: Array, to_visible: Array, old: Temperature, new: Temperature
) -> Array:
    """Returns what the log weight of each `h` gains from `old` to `new`, with `v` summed out."""
    return gain_of_visible(swap_layers(params), h, to_visible, old.swapped(), new.swapped())
