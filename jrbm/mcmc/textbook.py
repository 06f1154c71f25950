"""The path of Salakhutdinov and Murray (2008), which `ais` and parallel tempering follow.

Its base has independent visible units with given logits, and hidden units with no input.
"""

import dataclasses
from typing import ClassVar

import jax

from jrbm.mcmc import tempered
from jrbm.mcmc.annealing.path import Step
from jrbm.mcmc.tempered import JointStates
from jrbm.model.energies import terms_per_row
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot

# A move makes two draws and one change of weight, each about one pass through the weights.
_PASSES_PER_MOVE = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TextbookPath:
    """A `Path` whose log weights leave out the base's normaliser, which is `base_log_z`.

    Attributes:
        params: The model, from `tempered.as_constant`.
        base_logits: The visible biases at β = 0.
    """

    chain_axis: ClassVar[int] = 0
    params: RBM
    base_logits: Array

    def start(self, seeds: Array, states: Array, is_from_base: Array) -> JointStates:
        drawn = self.params.layer.draw(seeds, xp.broadcast_to(self.base_logits, states.shape))
        return self.at(xp.where(is_from_base[:, None], drawn, states))

    def at(self, v: Array) -> JointStates:
        """Returns chains at the features `v`. A move reads no more, so the rest is left blank."""
        h = xp.zeros_like(v, shape=(len(v), len(self.params.hidden_bias)))
        return JointStates(visible=v, hidden=h, visible_input=xp.zeros_like(v))

    def move(self, step: Step, state: JointStates) -> tuple[JointStates, Array]:
        params = self.params
        before = tempered.between(step.before[:, None], self.base_logits)
        after = tempered.between(step.after[:, None], self.base_logits)
        half = tempered.draw_hidden(step.seeds, params, state.visible, after)
        # The weight belongs to the state before the move.
        gain = tempered.gain_of_visible(params, state.visible, half.hidden_input, before, after)
        return tempered.draw_visible(step.seeds, params, half, after), gain

    def states(self, state: JointStates) -> Array:
        return state.visible

    def terms_per_move(self, num_chains: int) -> float:
        return _PASSES_PER_MOVE * num_chains * terms_per_row(self.params)

    def log_weight_per_beta(self, state: JointStates) -> Array:
        """Returns the derivative in β of the log weight of each state after a move."""
        return tempered.coupled_terms(self.params, state) - dot(state.visible, self.base_logits)

    def base_log_z(self) -> Array:
        """Returns log Z at β = 0."""
        visible = self.params.layer.total_normaliser(self.base_logits)
        hidden = self.params.hidden_layer.total_normaliser(xp.zeros_like(self.params.hidden_bias))
        return visible + hidden
