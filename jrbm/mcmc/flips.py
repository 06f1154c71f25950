"""Metropolis flips of single binary hidden units, with the visible layer summed out.

A hidden unit with strong weights drives the visible ones, and they in turn hold it fixed. Block
Gibbs sampling then almost never flips it, even where both of its states are equally likely. Such a
unit is *trapped*. With the visible layer summed out, nothing holds it.
"""

from jrbm.mcmc.annealing.path import Step
from jrbm.mcmc.tempered import HalfSweep, Temperature
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit

# A step's seeds are folded with a number for each use.
_FOR_FLIPS = 3
# With this feedback, a Gibbs sweep flips a unit about as often as the flips would come round to it.
_TRAPPING_FEEDBACK = 12
# A unit that fewer others hold, as on a lattice, freezes no sooner than its neighbours do. Then
# flips repay the sweeps that they cost only if they come round to it within so many steps.
_MIN_HOLDERS = 5
_MAX_STEPS_PER_ROUND = 8
# So many flips take about as long as two sweeps. Where the units that are summed out are Gaussian,
# a flip takes no exponentials.
_FLIPS_PER_STEP = 4
_FLIPS_PER_STEP_IF_LINEAR = 24


def flips_per_step(params: RBM) -> int:
    """Returns how many flips a step tries, if it tries any."""
    count = _FLIPS_PER_STEP_IF_LINEAR if params.layer.layout.is_linear else _FLIPS_PER_STEP
    return min(count, len(params.hidden_bias))


@host_or_jit
def has_trapped_units(params: RBM) -> Array:
    """Says whether some hidden unit raises its own input so much that flips would pay for it."""
    weights = params.weights.T
    response = params.layer.mean(weights / 2) - params.layer.mean(-weights / 2)
    by_holder = weights * response
    feedback = by_holder.sum(1)
    is_trapped = feedback > _TRAPPING_FEEDBACK
    if len(weights) <= _MAX_STEPS_PER_ROUND * flips_per_step(params):
        return is_trapped.any()
    # Holders are counted as effective samples are.
    has_many_holders = xp.square(feedback) > _MIN_HOLDERS * xp.square(by_holder).sum(1)
    return (is_trapped & has_many_holders).any()


def flip_hidden_units(
    step: Step, params: RBM, temperature: Temperature, half: HalfSweep, num_flips: Array | int
) -> HalfSweep:
    """Tries to flip so many hidden units in turn. The next step goes on to the next ones."""
    num_hidden = len(params.hidden_bias)
    biases = temperature.hidden(params.hidden_bias[None])
    coins = random.uniform(
        random.fold(step.seeds, _FOR_FLIPS), flips_per_step(params), biases.dtype
    )
    thresholds = xp.log(coins)
    # The step's number is reduced first, lest the product overflow.
    first_unit = step.number % num_hidden * num_flips

    def try_flip(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        h, to_visible = state
        unit = (first_unit + turn.astype(first_unit.dtype)) % num_hidden
        sign = 1 - 2 * h[:, unit]
        proposed = to_visible + xp.outer(sign, params.weights[:, unit])
        visible_gains = params.layer.normaliser_change(
            temperature.visible(to_visible), temperature.visible(proposed)
        )
        is_accepted = thresholds[:, turn] < visible_gains.sum(1) + sign * biases[:, unit]
        h = xp.put(h, (slice(None), unit), h[:, unit] + xp.where(is_accepted, sign, 0))
        return h, xp.where(is_accepted[:, None], proposed, to_visible)

    h, to_visible = xp.loop(0, num_flips, try_flip, (half.hidden, half.visible_input))
    return half._replace(hidden=h, visible_input=to_visible)
