"""How the sweeps of `anneal` are divided among its chains, its pilot and its temperatures."""

import math
from typing import NamedTuple

from jrbm.ising.annealing import chains
from jrbm.ising.annealing.pilot import PilotSize
from jrbm.ising.sweeps.form import SpinForm
from jrbm.runtime.checks import check_count

# The default budget has so many sweeps for each spin, within a limit on the work of all.
_SWEEPS_PER_SPIN = 25_000
_MAX_DEFAULT_WORK = 8e9
# It is never less than so many sweeps, nor than so many for each sample and each β.
_MIN_DEFAULT_SWEEPS = 50_000
_DEFAULT_SWEEPS_PER_SAMPLE = 50
# A β takes one step to reach it, and one to part the copies. So many more go to the pilot and to
# the chains that are padding.
_MIN_STEPS_PER_BETA = 2
_SPARE_STEPS = 2
# Times the root of the budget. Long chains cross barriers, and many chains keep frozen modes.
_CHAINS_FACTOR = 1.4
# A small model gains little from long chains. It gets up to so many, with so many steps.
_MAX_SHORT_CHAINS = 8192
_STEPS_PER_SPIN = 4
_MIN_SHORT_STEPS = 128
# More chains than samples are run only as far as they hold so many spins.
_MAX_SPARE_SPINS = 2**26
# The share of the steps that part the copies which the last resampling has left.
_PARTING_SHARE = 0.04


class Budget(NamedTuple):
    """How the sweeps are spent.

    Attributes:
        num_sweeps: The whole budget.
        pilot: The size of the pilot.
        num_chains: The chains of the long run.
        num_steps: Its steps, from β = 0 to the last β.
        parting_steps: The steps at each β that was asked for, before its samples are taken.
    """

    num_sweeps: int
    pilot: PilotSize
    num_chains: int
    num_steps: int
    parting_steps: int


def divide_budget(
    num_sweeps: int | None, form: SpinForm, num_samples: int, num_betas: int
) -> Budget:
    """Checks a budget, or chooses one, and divides it."""
    min_steps = _MIN_STEPS_PER_BETA * num_betas + _SPARE_STEPS
    min_chains = max(num_samples, chains.FULL_GROUP)
    if num_sweeps is None:
        affordable = _MAX_DEFAULT_WORK / chains.work_of_sweep(form)
        least = max(_MIN_DEFAULT_SWEEPS, min_chains * (_DEFAULT_SWEEPS_PER_SAMPLE + 4 * min_steps))
        num_sweeps = int(max(min(_SWEEPS_PER_SPIN * form.num_spins, affordable), least))
    num_sweeps = check_count(num_sweeps, "num_sweeps", maximum=chains.MAX_SWEEPS)
    if num_sweeps < min_chains * min_steps:
        raise ValueError(
            f"num_sweeps={num_sweeps:,} is too few for num_samples={num_samples:,}, since it "
            f"counts the sweeps of all chains together. Pass at least {min_chains * min_steps:_}, "
            "or leave it out."
        )

    of_short_chains = num_sweeps / max(_STEPS_PER_SPIN * form.num_spins, _MIN_SHORT_STEPS)
    wanted = min(
        max(_CHAINS_FACTOR * math.sqrt(num_sweeps), min(of_short_chains, _MAX_SHORT_CHAINS)),
        _MAX_SPARE_SPINS / form.num_spins,
        num_sweeps / (4 * min_steps),
    )
    power_of_two = 2 ** round(math.log2(wanted))
    num_chains = chains.padded_chains(int(max(power_of_two, min_chains)))
    pilot = PilotSize.of(num_sweeps, num_chains)
    steps = (num_sweeps - pilot.num_sweeps) // num_chains
    parting_steps = max(1, int(_PARTING_SHARE * steps / num_betas))
    num_steps = max(1, steps - num_betas * parting_steps)
    check_count(num_steps, "The number of steps that num_sweeps gives a chain")
    return Budget(num_sweeps, pilot, num_chains, num_steps, parting_steps)
