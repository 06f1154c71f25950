"""A short run of independent chains, which finds a schedule and some low states."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jrbm.ising.annealing.path import SpinPath, start_at_random, weigh
from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.sweeps.terms import RelativeWeight
from jrbm.mcmc.annealing import schedules
from jrbm.mcmc.annealing.annealer import Annealer
from jrbm.mcmc.annealing.schedules import NUM_STAGES
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit

# The pilot's usual share of all sweeps, and the most that it takes to have enough steps.
_SHARE = 0.06
_MAX_SHARE = 0.2
_MIN_CHAINS = 128
_MAX_CHAINS = 1024
# With fewer steps, a stage says nothing about how fast its chains mix.
_MIN_STEPS = 2 * NUM_STAGES
_WANTED_STEPS = 4 * NUM_STAGES
# The heat capacity of a spin is seldom more than this.
_MAX_HEAT_CAPACITY = 2


class Pilot(NamedTuple):
    """What the pilot has found.

    Attributes:
        path: The path, whose reference is the best state found.
        schedule: One from 0 to 1.
        reference: That best state.
        ends: The spins at which the chains ended.
    """

    path: SpinPath
    schedule: Array
    reference: Array
    ends: Array


class PilotSize(NamedTuple):
    num_chains: int
    num_steps: int

    @classmethod
    def of(cls, num_sweeps: int, max_chains: int) -> "PilotSize":
        """Returns the pilot for a whole budget. Its stages are equally long."""
        wanted = np.clip(_SHARE * num_sweeps / _WANTED_STEPS, _MIN_CHAINS, _MAX_CHAINS)
        num_chains = min(2 ** int(np.log2(wanted)), max_chains)
        stages = int(_SHARE * num_sweeps / num_chains / NUM_STAGES)
        if _MAX_SHARE * num_sweeps >= num_chains * _MIN_STEPS:
            return cls(num_chains, max(stages * NUM_STAGES, _MIN_STEPS))
        return cls(num_chains, max(1, int(_SHARE * num_sweeps / num_chains)))

    @property
    def num_sweeps(self) -> int:
        return self.num_chains * self.num_steps


def run_pilot(annealer: Annealer, form: SpinForm, size: PilotSize) -> Pilot:
    """Cools random spins to β = 1, on a schedule that suits the scale of the couplings."""
    favoured = xp.where(form.fields < 0, np.int8(-1), np.int8(1))
    path = SpinPath.of(form, reference=favoured)
    schedule = schedules.cooling(form.local_field_spreads().max(), 0, 1)
    particles = start_at_random(annealer, path, size.num_chains, schedule.dtype)
    particles = annealer.run(path, schedule, particles, size.num_steps)
    if size.num_steps >= _MIN_STEPS:
        schedule = _adapt(schedule, particles.gains, form.num_spins)

    ends = particles.state
    reference = ends[: form.num_spins, weigh(path.weight, ends).argmax()]
    path = dataclasses.replace(path, weight=RelativeWeight.of(form, reference))
    return Pilot(path, schedule, reference, ends)


@host_or_jit(static_argnums=2)
def _adapt(schedule: Array, gains: Array, num_spins: int) -> Array:
    """As `schedules.adapt`, with no stage's gains spread wider than they could be in equilibrium.

    There their deviation is `Δ log β` times the root of the heat capacity. Chains that froze at
    different energies show far more, which no number of steps at that β would lessen.
    """
    log_rises = xp.diff(schedule) / schedule[1:]
    limits = log_rises * (_MAX_HEAT_CAPACITY * num_spins) ** 0.5
    deviations = gains - gains.mean(0)[None]
    factors = limits / xp.maximum(deviations.std(0), limits)
    shares = np.full(len(gains), 1 / len(gains), gains.dtype)
    return schedules.adapt(schedule, deviations * factors[None], shares)
