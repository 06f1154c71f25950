"""The one annealing loop, which is sequential Monte Carlo if it resamples.

Each step adds the change of `log p*_β` to a chain's log weight, and then moves the chain. For a
chain that goes from the base to the model, the expectation of that weight is Z.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.mcmc.annealing import schedules
from jrbm.mcmc.annealing.particles import Particles, join, resample, split
from jrbm.mcmc.annealing.path import Path, Step
from jrbm.mcmc.annealing.schedules import FORWARD, NUM_STAGES, REVERSE
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.compiling import for_many_calls, host_or_jit, is_traced, suits_host, to_device
from jrbm.runtime.loops import Progress, run_loop, run_loops_in_threads
from jrbm.runtime.meshes import RowSplit, run_split_loop

# A run may resample only between its legs, and devices talk only there. Legs have so many steps,
# unless that would make too few or too many.
_STEPS_PER_LEG = 40
_MIN_LEGS = 16
_MAX_LEGS = 64
# Above this fraction of effective chains, resampling would add more noise than it removes.
_RESAMPLING_THRESHOLD = 0.6


class Starts(NamedTuple):
    """How each chain of a run begins.

    Attributes:
        directions: The way in which each follows the schedule, as in schedules.py.
        states: A row for each. A chain that begins at β = 0 ignores its row, and is drawn from the
            base.
    """

    directions: Array
    states: Array


@host_or_jit(static_argnums=1)
def both_ways(reverse_states: Array, num_chains: int) -> Starts:
    """Starts one chain backwards from each of `reverse_states`, and then the rest forwards."""
    num_reverse = len(reverse_states)
    is_reverse = np.arange(num_chains) < num_reverse
    return Starts(
        directions=np.where(is_reverse, REVERSE, FORWARD).astype(np.int32),
        states=xp.pad(reverse_states, ((0, num_chains - num_reverse), (0, 0))),
    )


class _Run(NamedTuple):
    """What all chains of one run share."""

    path: Path
    schedule: Array
    num_steps: Array


@dataclasses.dataclass
class Annealer:
    """Makes the runs of one call, each with a new seed.

    A run's number of steps may be traced.

    Attributes:
        seed: The seed from which the next ones are drawn.
        bar: The progress bar, which counts the steps of all chains of all runs.
        mesh: The devices that share the chains, or None.
        chains_per_thread: For a path whose move XLA keeps on one core of a CPU, so many chains
            make a group. The groups of an untraced run then move side by side, in threads.
    """

    seed: Array
    bar: Progress
    mesh: Mesh | None = None
    chains_per_thread: int | None = None

    def next_seed(self) -> Array:
        """Returns a seed that no other call returns."""
        self.seed, seed = random.spawn(self.seed, 2)
        return seed

    def start(self, path: Path, schedule: Array, starts: Starts) -> Particles:
        """Returns particles at the start of a schedule, with log weights of 0."""
        return _start(self.next_seed(), path, schedule, starts)

    def run(
        self,
        path: Path,
        schedule: Array,
        particles: Particles,
        num_steps: Scalar | int,
        leeway: float = 1,
    ) -> Particles:
        """Takes independent chains through a schedule. `leeway` is as in `suits_host`."""
        on_host = _suits_host(path, particles, num_steps, leeway)
        run = self._place(path, schedule, num_steps, on_host)
        return self._advance(run, self._with_new_seeds(particles), 0, num_steps, on_host)

    def run_with_resampling(
        self,
        path: Path,
        schedule: Array,
        particles: Particles,
        num_steps: Scalar | int,
        num_reverse: int,
        max_legs: Scalar | int = _MAX_LEGS,
    ) -> Particles:
        """Takes particles through a schedule in legs, and resamples before each if need be.

        The first `num_reverse` chains run in reverse, and are never resampled.
        """
        on_host = _suits_host(path, particles, num_steps, leeway=1)
        run = self._place(path, schedule, num_steps, on_host)
        particles = self._with_new_seeds(particles)
        seed = self.next_seed()
        usual_legs = xp.clip(xp.floor_divide(num_steps, _STEPS_PER_LEG), _MIN_LEGS, max_legs)
        num_legs = xp.minimum(num_steps, usual_legs)
        leg_length, num_longer = xp.divmod(num_steps, num_legs)

        def run_leg(leg: Array | int, particles: Particles) -> Particles:
            particles = resample(
                random.fold(seed, leg),
                particles,
                num_reverse,
                path.chain_axis,
                _RESAMPLING_THRESHOLD,
            )
            first = leg * leg_length + xp.minimum(leg, num_longer)
            length = xp.where(leg < num_longer, leg_length + 1, leg_length)
            return self._advance(run, particles, first, length, on_host)

        if is_traced(run, particles):
            return xp.loop(0, num_legs, run_leg, to_device(particles))
        for leg in range(num_legs):
            particles = run_leg(leg, particles)
        return particles

    def _with_new_seeds(self, particles: Particles) -> Particles:
        """Each run counts its steps from 0, so particles that go on to another need new seeds."""
        return particles._replace(seeds=random.spawn(self.next_seed(), len(particles.seeds)))

    def _place(self, path: Path, schedule: Array, num_steps: Scalar | int, on_host: bool) -> _Run:
        """Returns a run whose large arrays are where its steps will use them."""
        run = _Run(path, schedule, xp.asarray(num_steps).astype(np.int32))
        return for_many_calls(run) if self.mesh is None and not on_host else run

    def _advance(
        self,
        run: _Run,
        particles: Particles,
        first: Scalar | int,
        num_steps: Scalar | int,
        on_host: bool,
    ) -> Particles:
        """Takes some steps from number `first` on, over the mesh if there is one."""
        self.bar.weight = len(particles.seeds)
        first = xp.asarray(first).astype(np.int32)
        if self.chains_per_thread is not None and not is_traced(run, particles, num_steps):
            axis = run.path.chain_axis
            groups = split(particles, self.chains_per_thread, axis)
            step = Partial(_step, run, first)
            return join(run_loops_in_threads(step, groups, int(num_steps), self.bar), axis)
        if self.mesh is None:
            return run_loop(Partial(_step, run, first), particles, num_steps, self.bar, on_host)
        step = Partial(_step_on_share, run, first)
        return run_split_loop(step, particles, num_steps, RowSplit.over(self.mesh), self.bar)


def _suits_host(path: Path, particles: Particles, num_steps: Scalar | int, leeway: float) -> bool:
    """Whether a run would be over in NumPy before a program for it was compiled."""
    if not xp.is_host(path, num_steps):
        return False
    return suits_host(path.terms_per_move(len(particles.seeds)), int(num_steps), leeway)


@host_or_jit
def _start(seed: Array, path: Path, schedule: Array, starts: Starts) -> Particles:
    num_chains = len(starts.directions)
    seeds = random.spawn(seed, num_chains)
    is_from_base = (starts.directions == FORWARD) & (schedule[0] == 0)
    zeros = np.zeros(num_chains, schedule.dtype)
    return Particles(
        seeds=seeds,
        directions=starts.directions,
        state=path.start(seeds, starts.states, is_from_base),
        gains=np.zeros((num_chains, NUM_STAGES), schedule.dtype),
        lost_to_rounding=zeros,
        credit=zeros,
        families=np.arange(num_chains, dtype=np.int32),
    )


def _step(run: _Run, first: Array, index: Array, particles: Particles) -> Particles:
    """Takes one step, and adds the log weight that it gains to that of its stage."""
    number = first + index.astype(np.int32)
    step = Step(
        number=number,
        seeds=random.fold(particles.seeds, number),
        before=schedules.betas_at(number, run.num_steps, run.schedule, particles.directions),
        after=schedules.betas_at(number + 1, run.num_steps, run.schedule, particles.directions),
    )
    state, gain = run.path.move(step, particles.state)

    stage = schedules.stage_at(number, run.num_steps)
    increment = gain + particles.lost_to_rounding
    before = particles.gains[:, stage]
    after = before + increment
    return particles._replace(
        state=state,
        gains=xp.put(particles.gains, np.s_[:, stage], after),
        lost_to_rounding=increment - (after - before),
    )


def _step_on_share(
    run: _Run, first: Array, _share: Array, index: Array, particles: Particles
) -> Particles:
    """Takes one step on one device. Chains carry their own seeds, so its number does not matter."""
    return _step(run, first, index, particles)
