"""Population annealing (Hukushima and Iba 2003) through some temperatures, with samples at each.

β counts here as a fraction of the last one, at which the form is given.
"""

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import numpy as np

from jrbm.ising.annealing import bounds
from jrbm.ising.annealing.budget import Budget
from jrbm.ising.annealing.path import start_at_random, weigh
from jrbm.ising.annealing.pilot import Pilot
from jrbm.ising.sweeps.form import SpinForm
from jrbm.mcmc.annealing import diagnostics, schedules
from jrbm.mcmc.annealing.annealer import Annealer
from jrbm.mcmc.annealing.diagnostics import Run
from jrbm.mcmc.annealing.importance import effective_sample_size
from jrbm.mcmc.annealing.particles import Particles, sum_by_family
from jrbm.mcmc.annealing.population import draw_samples
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.maths import softmax

# The whole run may resample so many times. One that needed more would have too few families.
_NUM_LEGS = 32


class Stop(NamedTuple):
    """What the run holds at one β. Log weights are less β times that of the reference.

    Attributes:
        run: What the diagnostics need. Its log weights also leave out `spins · log 2`.
        spins: The samples, as rows of int8.
        log_weights: That of each sample.
        families: That of each sample.
    """

    run: Run
    spins: Array
    log_weights: Array
    families: Array


class _Context(NamedTuple):
    annealer: Annealer
    form: SpinForm
    pilot: Pilot
    pilot_log_weights: Array
    budget: Budget
    num_samples: int


def run_trial(annealer: Annealer, pilot: Pilot, budget: Budget) -> Array:
    """Returns the effective chains that a shorter run leaves at the last β.

    It only sets the length of the long run, so no estimate is chosen by its own luck.
    """
    path, schedule = pilot.path, pilot.schedule
    particles = start_at_random(annealer, path, budget.num_chains, schedule.dtype)
    particles = annealer.run_with_resampling(
        path, schedule, particles, budget.trial_steps, num_reverse=0, max_legs=_NUM_LEGS
    )
    shares = softmax(particles.log_weights)
    return effective_sample_size(sum_by_family(particles.families, shares, budget.num_chains))


def make_long_run(
    annealer: Annealer, form: SpinForm, pilot: Pilot, budget: Budget, betas: Array, num_samples: int
) -> Stop:
    """Returns the stops at some rising `betas`, on a leading axis."""
    pilot_log_weights = weigh(pilot.path.weight, pilot.ends)
    context = _Context(annealer, form, pilot, pilot_log_weights, budget, num_samples)
    particles = start_at_random(annealer, pilot.path, budget.num_chains, betas.dtype)
    seeds = random.spawn(annealer.next_seed(), len(betas))
    ranges = xp.stack([xp.pad(betas[:-1], (1, 0)), betas], axis=1)
    _, stops = xp.scan(partial(_go_to_next_stop, context), particles, (seeds, ranges))
    return stops


def _go_to_next_stop(
    context: _Context, particles: Particles, inputs: tuple[Array, Array]
) -> tuple[Particles, Stop]:
    """Takes the particles through a range of β, in its share of the pilot's schedule."""
    seed, beta_range = inputs
    annealer = dataclasses.replace(context.annealer, seed=seed)
    path = context.pilot.path
    start, stop = schedules.time_of(context.pilot.schedule, beta_range)
    schedule = schedules.part(context.pilot.schedule, start, stop)
    # Rounding must leave no gap between two ranges.
    schedule = xp.concatenate([beta_range[:1], schedule[1:-1], beta_range[1:]])

    def share_of(count: Scalar | int) -> Array:
        share = xp.asarray(count).astype(start.dtype) * (stop - start)
        return xp.maximum(xp.round(share).astype(np.int32), 1)

    num_steps = share_of(context.budget.num_steps)
    particles = annealer.run_with_resampling(
        path, schedule, particles, num_steps, num_reverse=0, max_legs=share_of(_NUM_LEGS)
    )
    # The run goes on from before this resampling, so that a stop adds no noise to later ones.
    equalised, chosen = draw_samples(
        annealer,
        path,
        schedule,
        particles,
        num_reverse=0,
        num_steps=context.budget.parting_steps,
        num_samples=context.num_samples,
    )
    return particles, _stop_at(context, beta_range[1], particles, equalised, chosen)


def _stop_at(
    context: _Context, beta: Array, particles: Particles, equalised: Particles, chosen: Array
) -> Stop:
    form, pilot = context.form, context.pilot
    rows = equalised.state[: form.num_spins].T
    log_weights = beta * weigh(pilot.path.weight, equalised.state)
    lower_bounds = [
        bounds.from_mean_field(form.times(beta), pilot.reference),
        bounds.from_states(
            xp.concatenate([pilot.ends[: form.num_spins].T, rows]),
            xp.concatenate([beta * context.pilot_log_weights, log_weights]),
        ),
    ]
    base_log_z = form.num_spins * math.log(2)
    run = diagnostics.summarise(
        particles,
        start_bounds=np.zeros(0, beta.dtype),
        num_peaks=0,
        end_bounds=log_weights,
        lower_bound=xp.maximum(*lower_bounds) - base_log_z,
        is_fitted=np.array(False),
    )
    # A log weight is rounded at the size of its terms, and an estimate at that of its parts.
    terms = beta * weigh(pilot.path.weight.magnitudes(), equalised.state).mean()
    sizes = terms + xp.abs(run.forward.max()) + base_log_z
    return Stop(
        run=run._replace(rounding=np.finfo(beta.dtype).eps * sizes),
        spins=xp.rows_at(rows, chosen),
        log_weights=xp.rows_at(log_weights, chosen),
        families=xp.rows_at(equalised.families, chosen),
    )
