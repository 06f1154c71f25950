"""The path from random spins to an Ising model: `p*_β(s) = exp(β·log weight(s))`."""

import dataclasses
import math
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jrbm.ising.sweeps.flips import FlipRule
from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.sweeps.sweep import Sweep
from jrbm.ising.sweeps.terms import RelativeWeight
from jrbm.mcmc.annealing.annealer import Annealer, Starts
from jrbm.mcmc.annealing.particles import Particles
from jrbm.mcmc.annealing.path import Path, Step
from jrbm.mcmc.annealing.schedules import FORWARD
from jrbm.runtime import random
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.compiling import call_compiled
from jrbm.runtime.maths import sigmoid

# Metropolis's rule mixes faster, but can cycle forever, as on a ring or while β is small. So one
# sweep in so many is a heat bath.
_HEAT_BATH_PERIOD = 4
# One step in so many, from the first of a run on, offers the mirror image.
_MIRROR_PERIOD = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SpinPath:
    """A `Path` whose state is the array of spins.

    Its log weights leave out the base's normaliser, and β times the reference's log weight.

    Attributes:
        sweep: The model's sweep.
        weight: Its log weight, less that of a reference state.
    """

    chain_axis: ClassVar[int] = -1
    sweep: Sweep
    weight: RelativeWeight

    @classmethod
    def of(cls, form: SpinForm, reference: Array) -> "SpinPath":
        return cls(Sweep.of(form), RelativeWeight.of(form, reference))

    def start(self, seeds: Array, states: Array, is_from_base: Array) -> Array:
        return self.sweep.start(seeds, states, is_from_base)

    def move(self, step: Step, state: Array) -> tuple[Array, Array]:
        of_fields = self.weight.fields.total(state)
        gain = (step.after - step.before) * (self.weight.edges.total(state) + of_fields)
        field_sums = of_fields + self.weight.reference_field_sum
        is_mirror_due = step.number % _MIRROR_PERIOD == 0
        state = lax.cond(
            is_mirror_due, partial(_offer_mirror, step, field_sums), lambda x: x, state
        )
        is_heat_bath = step.number % _HEAT_BATH_PERIOD == 0
        rule = FlipRule.of(step.seeds, step.after, is_heat_bath=is_heat_bath)
        return self.sweep.apply(state, rule), gain

    def states(self, state: Array) -> Array:
        """Returns a row for each chain. It ends with the padding."""
        return state.T

    def terms_per_move(self, num_chains: int) -> float:
        """A sweep has no form in NumPy."""
        return math.inf


def _offer_mirror(step: Step, field_sums: Array, spins: Array) -> Array:
    """Offers each chain a flip of all its spins, which changes no edge and negates `fields·s`.

    It takes a chain between the two phases of a cold magnet, which single flips never do.
    """
    coins = random.uniform(step.seeds, 1, field_sums.dtype)[:, 0]
    is_accepted = coins < sigmoid(-2 * step.after * field_sums)
    return jnp.where(is_accepted[None], -spins, spins)


def weigh(weight: RelativeWeight, spins: Array) -> Array:
    """Returns `weight.log_weights(spins)`, from one compiled program."""
    return to_host(call_compiled(Partial(RelativeWeight.log_weights), weight, spins, is_heavy=True))


def start_at_random(annealer: Annealer, path: Path, num_chains: int, dtype: np.dtype) -> Particles:
    """Returns chains at β = 0."""
    no_states = np.zeros((num_chains, 0), np.int8)
    return annealer.start(path, np.zeros(1, dtype), _forwards(no_states))


def start_at(annealer: Annealer, path: Path, states: Array, dtype: np.dtype) -> Particles:
    """Returns a chain at each row of `states`."""
    return annealer.start(path, np.ones(1, dtype), _forwards(states))


def _forwards(states: Array) -> Starts:
    return Starts(np.full(len(states), FORWARD, np.int32), states)
