"""Pilot runs: short anneals from three bases, which choose the base and schedule of the long run.

A base is the distribution that annealing starts from. In each pilot a few chains run in reverse
from the peaks, which are the best modes found so far, to show what the base misses.
"""

from typing import NamedTuple

import jax
import numpy as np

from jrbm.mcmc import bases, search
from jrbm.mcmc.annealing import importance, schedules
from jrbm.mcmc.annealing.annealer import Annealer, Starts, both_ways
from jrbm.mcmc.annealing.diagnostics import missed_mass
from jrbm.mcmc.annealing.particles import Particles
from jrbm.mcmc.bases import Base
from jrbm.mcmc.budget import Budget
from jrbm.mcmc.fitted import FittedPath
from jrbm.mcmc.modes import MeanFields, mean_fields
from jrbm.mcmc.survey import Survey, update_survey
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.compiling import host_or_jit

# A short run may take so many times the usual work in NumPy. Often only one pilot anneals from a
# mixture, and would otherwise compile a program for itself alone.
_SHORT_RUN_LEEWAY = 4
# The routes, in the order of their pilots.
_PRODUCT, _MIXTURE, _UNIFORM = range(3)
# The rest are tuned on the models in `benchmarks/`. A mixture is taken for its effective fraction
# if that is so large, and so far ahead of the product's.
_MIXTURE_MIN_FRACTION = 0.2
_MIXTURE_MIN_LEAD = 0.17
# Or for an estimate that is so many nats above both others and beyond the uniform base's reach,
# unless its log weights are spread so many times more widely than the product's.
_MIXTURE_MIN_EXCESS = 4
_MIXTURE_MAX_SPREAD = 3
# The uniform base's log weights may be spread so many times more widely than the product's. That
# is more if the product misses a noticeable share.
_UNIFORM_MAX_SPREAD = 1.1
_UNIFORM_MAX_SPREAD_IF_MISSED = 2.5
_NOTICEABLE_SHARE = 0.05
# A long run from it is expected to gain so many times the variance of its pilot's log weights.
_UNIFORM_GAIN = 0.15


class Route(NamedTuple):
    """A way to the model: a base to start from, and a schedule from 0 to 1."""

    base: Base
    schedule: Array


class Choice(NamedTuple):
    """What the pilots have found.

    Attributes:
        route: The best route.
        is_fitted: Whether its base was fitted to the search, and so shares the search's luck.
        survey: The survey, with what the pilots have added.
        end_bounds: The mean-field bound at each last state of the pilot that took that route.
        end_shares: How much each of those counts.
        lower_bound: A value that log Z exceeds, by the pilots' weights.
    """

    route: Route
    is_fitted: Array
    survey: Survey
    end_bounds: Array
    end_shares: Array
    lower_bound: Array


class _Pilot(NamedTuple):
    """What one pilot has shown.

    Attributes:
        ends: The mean fields around the last states of its forward chains.
        log_weights: Those chains' log weights.
        log_z: Their estimate.
        missed_share: The share of Z in the peaks that they are known to miss.
        better_schedule: Its schedule, adapted to where the log weights spread.
    """

    ends: MeanFields
    log_weights: Array
    log_z: Array
    missed_share: Array
    better_schedule: Array


def run_briefly(
    annealer: Annealer, path: FittedPath, schedule: Array, starts: Starts, num_steps: Scalar | int
) -> Particles:
    """Makes a short run of independent chains."""
    particles = annealer.start(path, schedule, starts)
    return annealer.run(path, schedule, particles, num_steps, leeway=_SHORT_RUN_LEEWAY)


def choose_route(annealer: Annealer, params: RBM, budget: Budget, survey: Survey) -> Choice:
    """Runs three pilots, and returns the best route."""
    slowing = schedules.slowing(params.weights.dtype)

    route = Route(bases.product_base(params, survey), slowing)
    product = _run_pilot(annealer, params, budget, route, survey.peaks)
    survey = update_survey(params, survey, product.ends, product.log_weights, 0)

    route = Route(bases.mixture_base(annealer.next_seed(), params, survey), slowing)
    mixture = _run_pilot(annealer, params, budget, route, survey.peaks)
    survey = update_survey(params, survey, mixture.ends, mixture.log_weights, 1)

    # These chains may end far from the model, so only their estimate joins the survey.
    uniform_base = bases.uniform_base(params)
    route = Route(uniform_base, schedules.cooling(search.input_spread(params), 0, 1))
    uniform = _run_pilot(annealer, params, budget, route, survey.peaks)
    survey = survey._replace(log_z=xp.maximum(survey.log_z, uniform.log_z))

    pilots = [product, mixture, uniform]
    best = _best_pilot(pilots)
    # The first two bases are fitted again, to all that the pilots have shown.
    seed = annealer.next_seed()
    base = xp.switch(
        best,
        [
            lambda: bases.product_base(params, survey),
            lambda: bases.mixture_base(seed, params, survey),
            lambda: uniform_base,
        ],
    )
    return _choose(best, base, pilots, survey)


def _run_pilot(
    annealer: Annealer, params: RBM, budget: Budget, route: Route, peaks: MeanFields
) -> _Pilot:
    """Anneals along `route`, with the first chains in reverse from the best `peaks`."""
    best_peaks = peaks.first(budget.num_peaks)
    starts = both_ways(best_peaks.visible, budget.num_chains)
    path = FittedPath.of(params, route.base, budget.num_flips)
    particles = run_briefly(annealer, path, route.schedule, starts, budget.pilot_steps)
    return _assess(params, particles, route.schedule, best_peaks.bounds)


@host_or_jit
def _assess(params: RBM, particles: Particles, schedule: Array, peak_bounds: Array) -> _Pilot:
    """Sums up a pilot whose first chains ran in reverse, from peaks with those bounds."""
    num_reverse = len(peak_bounds)
    reverse = -particles.log_weights[:num_reverse]
    forward = particles.log_weights[num_reverse:]
    log_z = importance.logmeanexp(forward)
    shares = importance.flattened_shares(forward)
    return _Pilot(
        ends=mean_fields(params, particles.state.visible[num_reverse:]),
        log_weights=forward,
        log_z=log_z,
        missed_share=missed_mass(log_z, reverse - forward.max(), peak_bounds, np.True_),
        better_schedule=schedules.adapt(schedule, particles.gains[num_reverse:], shares),
    )


@host_or_jit
def _choose(best: Array, base: Base, pilots: list[_Pilot], survey: Survey) -> Choice:
    """Returns the route from `base`, which pilot number `best` has tried."""
    chosen = jax.tree.map(lambda *fields: xp.rows_at(xp.stack(fields), best), *pilots)
    return Choice(
        route=Route(base, chosen.better_schedule),
        is_fitted=best != _UNIFORM,
        survey=survey,
        end_bounds=chosen.ends.bounds,
        end_shares=importance.flattened_shares(chosen.log_weights),
        lower_bound=xp.stack([importance.lower_bound(x.log_weights) for x in pilots]).max(),
    )


@host_or_jit
def _best_pilot(pilots: list[_Pilot]) -> Array:
    """Returns the number of the route to take. The product is the least noisy where it works."""
    product, _, uniform = pilots
    otherwise = xp.where(_prefers_uniform(product, uniform), _UNIFORM, _PRODUCT)
    return xp.where(_prefers_mixture(*pilots), _MIXTURE, otherwise).astype(np.int32)


def _prefers_mixture(product: _Pilot, mixture: _Pilot, uniform: _Pilot) -> Array:
    """Whether the mixture's chains are clearly more effective, or find far more mass."""
    product_fraction = importance.effective_fraction(product.log_weights)
    mixture_fraction = importance.effective_fraction(mixture.log_weights)
    lead = (mixture_fraction - mixture.missed_share) - (product_fraction - product.missed_share)
    is_more_effective = (mixture_fraction > _MIXTURE_MIN_FRACTION) & (lead > _MIXTURE_MIN_LEAD)

    finds_more = mixture.log_z > xp.maximum(product.log_z, uniform.log_z) + _MIXTURE_MIN_EXCESS
    is_steady = mixture.log_weights.std() < _MIXTURE_MAX_SPREAD * product.log_weights.std()
    is_beyond_reach = mixture.log_z > _reach(uniform)
    return is_more_effective | (finds_more & is_steady & is_beyond_reach)


def _prefers_uniform(product: _Pilot, uniform: _Pilot) -> Array:
    """Whether the uniform base, which favours no mode, does about as well as the product."""
    product_misses = product.missed_share > _NOTICEABLE_SHARE
    max_ratio = xp.where(product_misses, _UNIFORM_MAX_SPREAD_IF_MISSED, _UNIFORM_MAX_SPREAD)
    is_steady = uniform.log_weights.std() < max_ratio * product.log_weights.std()
    return is_steady & (_reach(uniform) > product.log_z)


def _reach(uniform: _Pilot) -> Array:
    """Returns an estimate that a long run from the uniform base is likely to reach.

    A short run falls short by up to half the variance of its log weights. On a rugged model a
    fitted base gets further at first, but then stays in the valleys that it was fitted to.
    """
    return uniform.log_z + _UNIFORM_GAIN * uniform.log_weights.var()
