"""Annealing schedules: the inverse temperature β at each step of a run.

A schedule is a vector of β at evenly spaced times, from the start of a run to its end, and β is
linear in between. A chain follows it in one of three directions: forwards, in reverse, or not at
all, by staying at its last β.

A run is also cut into `NUM_STAGES` stages with equal numbers of steps, and records what each gains.
"""

import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot

NUM_STAGES = 16
# The directions.
FORWARD = 0
REVERSE = 1
STAYING = 2
# The spread of a unit's input at which it starts to freeze.
_FREEZING_INPUT = 2.0
# A short run's spreads are noisy, so a schedule follows them only this far, and is otherwise even.
_ADAPTED_SHARE = 0.6
# Slow mixing shows as covariance between the gains of stages up to this far apart.
_NEARBY_STAGES = 2


def betas_at(number: Array, num_steps: Array, schedule: Array, directions: Array) -> Array:
    """Returns each chain's β after so many of a run's steps."""
    num_pieces = len(schedule) - 1
    # One entry for each direction.
    steps_along = xp.stack([number, num_steps - number, num_steps])
    position = steps_along.astype(schedule.dtype) * (num_pieces / num_steps.astype(schedule.dtype))
    piece = xp.minimum(position.astype(np.int32), num_pieces - 1)
    fraction = position - piece.astype(schedule.dtype)
    betas = (1 - fraction) * xp.rows_at(schedule, piece) + fraction * xp.rows_at(
        schedule, piece + 1
    )
    # Rounding must not keep a run from its last β.
    betas = xp.where(steps_along == num_steps, schedule[-1], betas)
    return xp.rows_at(betas, directions)


def stage_at(number: Array, num_steps: Array) -> Array:
    """Returns the stage that the step with that number is in."""
    position = number.astype(np.float32) / num_steps.astype(np.float32) * NUM_STAGES
    return xp.minimum(position.astype(np.int32), NUM_STAGES - 1)


def slowing(dtype: np.dtype) -> np.ndarray:
    """Returns the schedule `β = 1 - (1 - t)²`, which spends most steps close to the model."""
    ramp = np.linspace(0, 1, NUM_STAGES + 1)
    return (ramp * (2 - ramp)).astype(dtype)


@host_or_jit(static_argnums=(1, 2))
def cooling(input_spread: Array, start: float, stop: float) -> Array:
    """Returns a schedule from a uniform base, for a time that runs from `start` to `stop`.

    β is 0 at time 0, and 1 from time 1 on. It rises evenly while the units' inputs are small, and
    then geometrically, since strong weights freeze at a low β. `input_spread` is the standard
    deviation of a unit's input in the model, while the others are random.
    """
    time = np.linspace(start, stop, NUM_STAGES + 1, dtype=input_spread.dtype)
    growth_rate = xp.log1p(input_spread / _FREEZING_INPUT) + 1e-3
    return xp.where(time < 1, xp.expm1(time * growth_rate) / xp.expm1(growth_rate), 1)


def part(schedule: Array, start: Array | float, stop: Array | float) -> Array:
    """Returns the schedule that follows another between two times, which count from 0 to 1."""
    ramp = np.linspace(0, 1, len(schedule), dtype=schedule.dtype)
    return xp.interp(start + (stop - start) * ramp, ramp, schedule).astype(schedule.dtype)


def time_of(schedule: Array, betas: Array) -> Array:
    """Returns the times, from 0 to 1, at which a rising schedule reaches some `betas`."""
    ramp = np.linspace(0, 1, len(schedule), dtype=schedule.dtype)
    return xp.interp(betas, schedule, ramp).astype(schedule.dtype)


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
