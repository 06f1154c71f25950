"""The whole way from a model to weighted samples of it, in three parts:

1. Two searches look for the model's modes (search.py).
2. Three pilot runs choose a base distribution and a schedule (pilots.py).
3. Sequential Monte Carlo anneals from that base, while a few chains run in reverse.

Every estimate for an RBM takes this way. annealing/diagnostics.py then judges the long run.
"""

from typing import NamedTuple

import numpy as np

from jrbm.mcmc import bases, modes, pilots, search
from jrbm.mcmc.annealing import diagnostics
from jrbm.mcmc.annealing.annealer import Annealer, both_ways
from jrbm.mcmc.annealing.diagnostics import Run
from jrbm.mcmc.annealing.particles import Particles
from jrbm.mcmc.budget import Budget
from jrbm.mcmc.fitted import FittedPath
from jrbm.mcmc.leads import Leads
from jrbm.mcmc.modes import MeanFields
from jrbm.mcmc.pilots import Choice
from jrbm.mcmc.survey import first_survey
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit


class LongRun(NamedTuple):
    """The end of the long run.

    Attributes:
        path: The path that it took.
        schedule: The schedule that it followed.
        particles: Its chains, with the reverse ones first.
        summary: What the diagnostics need to know of it.
    """

    path: FittedPath
    schedule: Array
    particles: Particles
    summary: Run


def make_long_run(annealer: Annealer, params: RBM, budget: Budget, leads: Leads | None) -> LongRun:
    """Makes the searches, the pilots and the long run, for a model from `tempered.as_constant`."""
    # Reverse chains start from a search of their own, which led the base to no mode.
    searched = _search(annealer, params, budget, leads, first_row=0)
    held_out = _search(annealer, params, budget, leads, first_row=budget.num_chains // 2)
    probes = search.probes(params, searched)
    data_mean = None if leads is None else leads.mean
    survey = first_survey(params, searched, held_out, probes, data_mean)
    choice = pilots.choose_route(annealer, params, budget, survey)

    peaks = modes.find_peaks(params, modes.concatenate([choice.survey.peaks, held_out]))
    typical = _typical_starts(annealer.next_seed(), held_out, choice, budget.num_typical)
    reverse_starts = modes.concatenate([peaks.first(budget.num_peaks), typical])
    starts = both_ways(reverse_starts.visible, budget.num_reverse + budget.num_forward)
    path = FittedPath.of(params, choice.route.base, budget.num_flips)
    schedule = choice.route.schedule
    particles = annealer.start(path, schedule, starts)
    particles = annealer.run_with_resampling(
        path, schedule, particles, budget.final_steps, budget.num_reverse
    )
    others = modes.concatenate([peaks, probes])
    summary = _summarise(params, particles, reverse_starts.bounds, choice, others, budget.num_peaks)
    return LongRun(path, schedule, particles, summary)


def _search(
    annealer: Annealer, params: RBM, budget: Budget, leads: Leads | None, first_row: int
) -> MeanFields:
    """Runs chains from varied starts, and returns the mean fields around their last states.

    With data, half of the chains start from its rows, beginning at `first_row`.
    """
    rows = None
    if leads is not None:
        rows = leads.rows[first_row : first_row + budget.num_chains // 2]
    starts = search.search_starts(annealer.next_seed(), params, rows, budget.num_chains)
    path = FittedPath.of(params, bases.uniform_base(params), budget.num_flips)
    schedule = search.search_schedule(params)
    particles = pilots.run_briefly(annealer, path, schedule, starts, budget.search_steps)
    return modes.mean_fields(params, path.states(particles.state))


@host_or_jit(static_argnums=3)
def _typical_starts(seed: Array, held_out: MeanFields, choice: Choice, count: int) -> MeanFields:
    """Picks at random among the best states of a search, which are as good as a pilot's ends.

    They are never more than the better half, nor fewer than are needed.
    """
    half = len(held_out.bounds) // 2
    better_half = xp.top_k(held_out.bounds, half)
    is_typical = diagnostics.is_typical(held_out.bounds, choice.end_bounds, choice.end_shares)
    is_candidate = np.arange(half) < xp.maximum(is_typical.sum(), count)
    lots = xp.where(is_candidate, random.uniform(seed, half, np.float32), 0)
    return held_out.take(xp.rows_at(better_half, xp.top_k(lots, count)))


@host_or_jit(static_argnums=5)
def _summarise(
    params: RBM,
    particles: Particles,
    start_bounds: Array,
    choice: Choice,
    others: MeanFields,
    num_peaks: int,
) -> Run:
    """Returns what the diagnostics need of the long run.

    `start_bounds` has the mean-field bound at the start of each reverse chain. Those come first.
    """
    survey = choice.survey
    last_states = particles.state.visible[len(start_bounds) :]
    seen = xp.concatenate([survey.peaks.visible, survey.fields.visible, others.visible])
    lower_bounds = [
        others.bounds[0],
        modes.bound_from_states(params, seen),
        choice.lower_bound,
    ]
    return diagnostics.summarise(
        particles,
        start_bounds=start_bounds,
        num_peaks=num_peaks,
        end_bounds=modes.mean_fields(params, last_states).bounds,
        lower_bound=xp.stack(lower_bounds).max(),
        is_fitted=choice.is_fitted,
    )
