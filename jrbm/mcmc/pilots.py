"""Pilot runs: short anneals from three bases, which choose the base and schedule of the long run.

A base is the distribution that annealing starts from. In each pilot a few chains run in reverse
from the peaks, which are the best modes found so far, to show what the base misses.
"""

from typing import NamedTuple

import jax

from jrbm.mcmc import bases, importance, schedules
from jrbm.mcmc.bases import Base
from jrbm.mcmc.diagnostics import NUM_REVERSE_PEAKS, missed_mass
from jrbm.mcmc.modes import MeanFields, Survey, update_survey
from jrbm.mcmc.smc import Annealer, Chains
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit

NUM_PILOTS = 3
# The effective fraction that a mixture needs, and its lead over the product. Both are tuned on
# the models in `benchmarks/`.
_MIXTURE_LEAST_FRACTION = 0.17
_MIXTURE_LEAST_LEAD = 0.14


class Route(NamedTuple):
    """A way to the model: a base to start from, and a schedule from 0 to 1."""

    base: Base
    schedule: Array


class _Pilot(NamedTuple):
    """What one pilot run shows.

    Attributes:
        visible: The last states of its forward chains.
        log_weights: The log weights of its forward chains.
        log_z: Its estimate.
        missed_share: The least share of Z that its reverse chains show it to miss.
        better_schedule: A schedule that would have spread its weights less.
    """

    visible: Array
    log_weights: Array
    log_z: Array
    missed_share: Array
    better_schedule: Array


def choose_route(annealer: Annealer, survey: Survey, num_steps: int) -> tuple[Route, Survey]:
    """Runs three pilots of `num_steps` each, and returns the best route and the improved survey."""
    params = annealer.params
    slowing = schedules.slowing(params.weights.dtype)

    route = Route(bases.product_base(params, survey), slowing)
    product = _run_pilot(annealer, route, survey.peaks, num_steps)
    survey = update_survey(params, survey, product.visible, product.log_weights, 0)

    route = Route(bases.mixture_base(annealer.next_seed(), params, survey), slowing)
    mixture = _run_pilot(annealer, route, survey.peaks, num_steps)
    survey = update_survey(params, survey, mixture.visible, mixture.log_weights, 1)

    # These chains may end far from the model, so only their estimate joins the survey.
    uniform_base = bases.uniform_base(params)
    route = Route(uniform_base, schedules.cooling(params, 0, 1))
    uniform = _run_pilot(annealer, route, survey.peaks, num_steps)
    survey = survey._replace(log_z=xp.maximum(survey.log_z, uniform.log_z))

    routes = [
        Route(bases.product_base(params, survey), product.better_schedule),
        Route(bases.mixture_base(annealer.next_seed(), params, survey), mixture.better_schedule),
        Route(uniform_base, uniform.better_schedule),
    ]
    return _best_route(routes, [product, mixture, uniform]), survey


def _run_pilot(annealer: Annealer, route: Route, peaks: MeanFields, num_steps: int) -> _Pilot:
    """Anneals along `route`, with the first chains in reverse from the best `peaks`."""
    best_peaks = peaks.first(NUM_REVERSE_PEAKS)
    starts = schedules.both_ways(route.schedule, best_peaks.visible, annealer.num_chains)
    chains = annealer.anneal(route.base, starts, num_steps)
    return _assess(chains, route.schedule, best_peaks.bounds)


@host_or_jit
def _assess(chains: Chains, schedule: Array, peak_bounds: Array) -> _Pilot:
    """Sums up a pilot whose first chains ran in reverse, from peaks with those bounds."""
    num_reverse = len(peak_bounds)
    reverse = -chains.log_weights[:num_reverse]
    forward = chains.log_weights[num_reverse:]
    log_z = importance.logmeanexp(forward)
    shares = importance.flattened_shares(forward)
    return _Pilot(
        visible=chains.visible[num_reverse:],
        log_weights=forward,
        log_z=log_z,
        missed_share=missed_mass(log_z, reverse - forward.max(), peak_bounds),
        better_schedule=schedules.adapt(schedule, chains.gains[num_reverse:], shares),
    )


@host_or_jit
def _best_route(routes: list[Route], pilots: list[_Pilot]) -> Route:
    """Picks one of the routes from a fitted product, a mixture and a uniform base, in that order.

    The product is the most accurate, unless there are modes that it never reaches. A mixture gains
    little from a long run, so it must already work in its pilot, and do clearly better there. The
    uniform base favours no valley of a rugged model, so it is taken where its weights are no more
    spread than the product's, and its estimate is within reach.
    """
    product, mixture, uniform = pilots
    product_fraction = importance.effective_fraction(product.log_weights)
    mixture_fraction = importance.effective_fraction(mixture.log_weights)
    lead = (mixture_fraction - mixture.missed_share) - (product_fraction - product.missed_share)
    prefers_mixture = (mixture_fraction > _MIXTURE_LEAST_FRACTION) & (lead > _MIXTURE_LEAST_LEAD)

    uniform_spread = uniform.log_weights.std()
    is_within_reach = uniform.log_z + 2 * uniform_spread > product.log_z
    prefers_uniform = (uniform_spread < product.log_weights.std()) & is_within_reach

    def pick(of_product: Array, of_mixture: Array, of_uniform: Array) -> Array:
        of_single_product = xp.where(prefers_uniform, of_uniform, of_product)
        return xp.where(prefers_mixture, of_mixture, of_single_product)

    return jax.tree.map(pick, *routes)
