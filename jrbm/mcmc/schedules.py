"""Annealing schedules: the inverse temperature β at each step of a run.

A run is cut into `NUM_STAGES` stages with equal numbers of steps. A schedule is a vector of β at
the `NUM_STAGES + 1` ends of the stages, and β is linear in between. It may rise, fall or stay.
"""

from typing import NamedTuple

import numpy as np

from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot

NUM_STAGES = 16
# The spread of a unit's input at which it starts to freeze.
_FREEZING_INPUT = 2.0
# A short run's spreads are noisy, so a schedule follows them only this far, and is otherwise even.
_ADAPTED_SHARE = 0.6
# Slow mixing shows as covariance between the gains of stages up to this far apart.
_NEARBY_STAGES = 2


class Starts(NamedTuple):
    """How each chain of a run begins.

    Attributes:
        schedules: One for each chain, shaped `(chains, NUM_STAGES + 1)`.
        visible: First states, shaped `(chains, V)`. A chain whose schedule begins at 0 ignores its
            row, and is drawn from the base.
    """

    schedules: Array
    visible: Array


@host_or_jit(static_argnums=2)
def both_ways(schedule: Array, reverse_states: Array, num_chains: int) -> Starts:
    """Starts one chain backwards from each of `reverse_states`, and then the rest forwards."""
    num_reverse = len(reverse_states)
    is_reverse = np.arange(num_chains) < num_reverse
    return Starts(
        schedules=xp.where(is_reverse[:, None], schedule[None, ::-1], schedule[None]),
        visible=xp.pad(reverse_states, ((0, num_chains - num_reverse), (0, 0))),
    )


def stage_at(index: Array, num_steps: Array | int, schedules: Array) -> tuple[Array, Array]:
    """Returns the stage that step `index` is in, and each chain's β there, shaped `(chains, 1)`."""
    dtype = schedules.dtype
    position = index.astype(dtype) / xp.asarray(num_steps).astype(dtype) * NUM_STAGES
    stage = xp.minimum(position.astype(np.int32), NUM_STAGES - 1)
    fraction = position - stage.astype(dtype)
    beta = (1 - fraction) * schedules[:, stage] + fraction * schedules[:, stage + 1]
    # Rounding must not keep a run from its last β.
    beta = xp.where(index == num_steps, schedules[:, -1], beta)
    return stage, beta[:, None]


def slowing(dtype: np.dtype) -> np.ndarray:
    """Returns the schedule `β = 1 - (1 - t)²`, which spends most steps close to the model."""
    ramp = np.linspace(0, 1, NUM_STAGES + 1)
    return (ramp * (2 - ramp)).astype(dtype)


@host_or_jit(static_argnums=(1, 2))
def cooling(params: RBM, start: float, stop: float) -> Array:
    """Returns a schedule from a uniform base, for a time that runs from `start` to `stop`.

    β is 0 at time 0, and 1 from time 1 on. It rises evenly while the units' inputs are small, and
    then geometrically, since strong weights freeze at a low β.
    """
    time = np.linspace(start, stop, NUM_STAGES + 1, dtype=params.weights.dtype)
    input_spread = xp.sqrt(xp.square(params.weights).sum() / (2 * sum(params.weights.shape)))
    growth_rate = xp.log1p(input_spread / _FREEZING_INPUT) + 1e-3
    return xp.where(time < 1, xp.expm1(time * growth_rate) / xp.expm1(growth_rate), 1)


def adapt(schedule: Array, gains: Array, shares: Array) -> Array:
    """Returns a schedule that gives each stage steps in proportion to the spread of its gains.

    That minimises the variance of the log weights. Covariance with nearby stages counts too: it is
    how slow mixing shows in a short run. But where gains only repeat those of the stage before,
    the chains are frozen, and more steps would change nothing.

    Args:
        schedule: The schedule of a run from 0 to 1.
        gains: The log weight that its chains gained in each stage, shaped `(chains, NUM_STAGES)`.
        shares: How much each chain counts. They add up to 1.
    """
    deviations = gains - dot(shares, gains)[None]
    covariance = dot(shares[None] * deviations.T, deviations)
    variance = xp.diag(covariance) + 1e-18
    band = xp.triu(xp.tril(covariance, _NEARBY_STAGES), -_NEARBY_STAGES)
    # The squared correlation of each stage with the one before, which the first does not have.
    repeated = xp.square(xp.diag(covariance, 1) / xp.sqrt(variance[1:])) / variance[:-1]
    fresh = xp.maximum(1 - xp.pad(repeated, (1, 0)), 1e-3)
    spread = xp.sqrt(xp.maximum(band.sum(1), variance) * fresh)

    durations = _ADAPTED_SHARE * spread / spread.sum() + (1 - _ADAPTED_SHARE) / NUM_STAGES
    times = xp.pad(xp.cumsum(durations), (1, 0))
    even_times = np.linspace(0, 1, NUM_STAGES + 1, dtype=schedule.dtype)
    inner = xp.interp(even_times[1:-1], times, schedule).astype(schedule.dtype)
    return xp.pad(inner, 1, constant_values=(0, 1))
