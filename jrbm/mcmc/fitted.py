"""The path that estimates follow, from a base that has been fitted to the model.

With a base whose components `q_k` cover both layers, the distribution at inverse temperature β is

    p_β(v, h, k) ∝ share_k · q_k(v, h)^(1 - β) · exp(-β·E(v, h) + β·(1 - β)·bend(β)·(v, h))

The bend is an extra bias that acts only between the two ends, and runs linearly from the base's
early one to its late one. The normaliser is 1 at β = 0 and Z at β = 1. Given `k` this is an RBM, so
a Gibbs sweep moves it.
"""

import dataclasses
from typing import ClassVar

import jax
import numpy as np

from jrbm.mcmc import tempered
from jrbm.mcmc.annealing.path import Step
from jrbm.mcmc.bases import Base, log_normalisers
from jrbm.mcmc.flips import flip_hidden_units
from jrbm.mcmc.tempered import HalfSweep, JointStates, Temperature
from jrbm.model.energies import hidden_input, terms_per_row, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.maths import dot, log_softmax, logsumexp
from jrbm.runtime.trees import static_if_known
from jrbm.runtime.vmap_rules import for_every_model

# A step's seeds are folded with a number for each use.
_FOR_COMPONENT = 2
_FIRST_COMPONENT = np.zeros(1, np.int32)
# What the Python around one flip costs, as `suits_host` counts work.
_TERMS_PER_FLIP = 2**15


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FittedPath:
    """A `Path` from any `Base`.

    Where its two numbers are known they are static, so that only the moves it takes are compiled.

    Attributes:
        params: The model, from `tempered.as_constant`.
        base: The distribution at β = 0.
        is_product: Whether the base has only one component.
        num_flips: How many single hidden units each move tries to flip.
    """

    chain_axis: ClassVar[int] = 0
    params: RBM
    base: Base
    is_product: Array | int
    num_flips: Array | int

    @classmethod
    def of(cls, params: RBM, base: Base, num_flips: Scalar | int) -> "FittedPath":
        """Returns the path from a base, which may be a single product or a mixture."""
        is_product = static_if_known(base.log_shares[0] == 0)
        return cls(params, base, is_product, static_if_known(num_flips))

    def start(self, seeds: Array, states: Array, is_from_base: Array) -> JointStates:
        params = self.params
        base = self.base
        component = random.choose(random.fold(seeds, 0), xp.tile(base.log_shares, (len(seeds), 1)))
        hidden_logits = xp.where(
            is_from_base[:, None],
            xp.rows_at(base.hidden_logits, component),
            hidden_input(params, states),
        )
        h = params.hidden_layer.draw(random.fold(seeds, 1), hidden_logits)
        # A given state may be only near a mode, or even impossible, so it too is drawn again.
        to_visible = visible_input(params, h)
        logits = xp.where(
            is_from_base[:, None], xp.rows_at(base.visible_logits, component), to_visible
        )
        v = params.layer.draw(random.fold(seeds, 2), logits)
        return JointStates(visible=v, hidden=h, visible_input=to_visible)

    def move(self, step: Step, state: JointStates) -> tuple[JointStates, Array]:
        """A mixture changes β before the sweep. A product does so in two halves, around its draws.

        Only the weights differ. So under `vmap`, where both branches run, there is still one sweep.
        """
        zeros = xp.zeros_like(step.after)
        is_known_product = xp.is_host(self.is_product) and self.is_product
        only_component = _FIRST_COMPONENT if is_known_product else zeros.astype(np.int32)
        component, gain = xp.switch(
            for_every_model(self.is_product),
            [lambda: self._reweigh_mixture(step, state), lambda: (only_component, zeros)],
        )

        middle = (step.before + step.after) / 2
        hidden_betas = xp.switch(self.is_product, [lambda: step.after, lambda: middle])
        half = self._move_hidden(step, state.visible, self._temperature(component, hidden_betas))
        gain = xp.switch(
            self.is_product,
            [lambda: gain, lambda: self._reweigh_product(step, state.visible, half)],
        )

        last = self._temperature(component, step.after)
        return tempered.draw_visible(step.seeds, self.params, half, last), gain

    def states(self, state: JointStates) -> Array:
        return state.visible

    def terms_per_move(self, num_chains: int) -> float:
        of_sweep = 2 * num_chains * terms_per_row(self.params)
        return of_sweep + int(self.num_flips) * (of_sweep + _TERMS_PER_FLIP)

    def _reweigh_mixture(self, step: Step, state: JointStates) -> tuple[Array, Array]:
        """Returns a new component for each chain, and its gain with the component summed out."""
        params = self.params
        base = self.base
        change = step.after - step.before
        log_q = dot(state.visible, base.visible_logits.T) + dot(state.hidden, base.hidden_logits.T)
        log_q = log_q - log_normalisers(params, base.visible_logits, base.hidden_logits)[None]
        log_posterior = log_softmax(base.log_shares[None] + (1 - step.before[:, None]) * log_q)
        component_logits = log_posterior - change[:, None] * log_q
        gain = change * tempered.coupled_terms(params, state) + logsumexp(component_logits)

        return random.choose(random.fold(step.seeds, _FOR_COMPONENT), component_logits), gain

    def _reweigh_product(self, step: Step, v: Array, half: HalfSweep) -> Array:
        """Returns the gain of both halves, each with the layer that is drawn next summed out.

        That keeps the noise of the draws out of the weights. A mixture would pay for it `K` times.
        """
        params = self.params
        base = self.base
        first = self._temperature(_FIRST_COMPONENT, step.before)
        middle = self._temperature(_FIRST_COMPONENT, (step.before + step.after) / 2)
        last = self._temperature(_FIRST_COMPONENT, step.after)
        gain = tempered.gain_of_visible(params, v, half.hidden_input, first, middle)
        gain += tempered.gain_of_hidden(params, half.hidden, half.visible_input, middle, last)
        # The tempered models leave out the base's normaliser, whose power falls as β rises.
        base_log_z = log_normalisers(params, base.visible_logits[0], base.hidden_logits[0])
        return gain + (step.after - step.before) * base_log_z

    def _move_hidden(self, step: Step, v: Array, temperature: Temperature) -> HalfSweep:
        """Draws `h` given `v`, and then tries any flips."""
        half = tempered.draw_hidden(step.seeds, self.params, v, temperature)
        if xp.is_host(self.num_flips) and not self.num_flips:
            return half
        return flip_hidden_units(step, self.params, temperature, half, self.num_flips)

    def _temperature(self, component: Array, betas: Array) -> Temperature:
        """Returns each chain's `p_β(v, h | k)`, for its component `k` and its entry of `betas`."""
        base = self.base
        beta = betas[:, None]
        bend = beta * ((1 - beta) * base.early_bend[None] + beta * base.late_bend[None])
        visible_bend, hidden_bend = xp.split(bend, [base.visible_logits.shape[1]], axis=1)
        return tempered.between(
            beta,
            visible_logits=xp.rows_at(base.visible_logits, component) + visible_bend,
            hidden_logits=xp.rows_at(base.hidden_logits, component) + hidden_bend,
        )
