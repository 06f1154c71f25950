"""How the sweeps of `anneal` are divided among its chains, its pilot and its temperatures."""

import math
from typing import NamedTuple

import numpy as np

from jrbm.ising.annealing import chains
from jrbm.ising.annealing.pilot import PilotSize
from jrbm.ising.sweeps.form import SpinForm
from jrbm.mcmc.budget import MAX_SWEEPS
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.checks import check_count

# The default budget starts from so many sweeps for each spin, within a limit on the work of all.
_SWEEPS_PER_SPIN = 10_000
_MAX_STARTING_WORK = 3e9
# It is never less than so many sweeps, nor than so many for each sample and each β.
_MIN_DEFAULT_SWEEPS = 50_000
_DEFAULT_SWEEPS_PER_SAMPLE = 50
# A trial with this share of its steps shows how many would leave so many effective chains, for an
# error of 0.07 in log Z. The steps then grow by at most this factor, and up to this much work.
_TRIAL_SHARE = 0.25
_WANTED_EFFECTIVE_CHAINS = 200
_MAX_GROWTH = 32
_MAX_GROWN_WORK = 5e10
# A β takes one step to reach it, and one to part the copies. So many more go to the pilot and to
# the chains that are padding.
_MIN_STEPS_PER_BETA = 2
_SPARE_STEPS = 2
# Times the root of the budget. Long chains cross barriers, and many chains keep frozen modes.
_CHAINS_FACTOR = 0.8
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
        pilot: The size of the pilot.
        num_chains: The chains of the long run.
        num_steps: Its steps, from β = 0 to the last β. After a trial they may be traced.
        parting_steps: The steps at each β that was asked for, before its samples are taken.
        trial_steps: Those of a trial of the long run, or 0 if the user has set the budget.
        max_steps: The most that `num_steps` may grow to.
    """

    pilot: PilotSize
    num_chains: int
    num_steps: Array | int
    parting_steps: int
    trial_steps: int
    max_steps: int

    @property
    def preparing_sweeps(self) -> int:
        return self.pilot.num_sweeps + self.num_chains * self.trial_steps

    def long_run_sweeps(self, num_betas: int) -> Array:
        steps = xp.asarray(self.num_steps + num_betas * self.parting_steps)
        return float(self.num_chains) * steps.astype(np.float32)

    def after_trial(self, num_effective: Array) -> "Budget":
        """Returns the budget that suits a model whose trial left so many effective chains.

        The chains that it takes to make an effective one, less 1, fall in step with their length.
        """
        waste = self.num_chains / num_effective - 1
        wanted_waste = max(self.num_chains / _WANTED_EFFECTIVE_CHAINS - 1, 1)
        needed = xp.nan_to_num(self.trial_steps * waste / wanted_waste)
        steps = xp.clip(needed, int(self.num_steps), self.max_steps)
        return self._replace(num_steps=xp.asarray(steps).astype(np.int32))


def divide_budget(
    num_sweeps: int | None, form: SpinForm, num_samples: int, num_betas: int
) -> Budget:
    """Checks a budget, or chooses one, and divides it."""
    min_steps = _MIN_STEPS_PER_BETA * num_betas + _SPARE_STEPS
    min_chains = max(num_samples, chains.FULL_GROUP)
    is_default = num_sweeps is None
    if is_default:
        affordable = _MAX_STARTING_WORK / chains.work_of_sweep(form)
        least = max(_MIN_DEFAULT_SWEEPS, min_chains * (_DEFAULT_SWEEPS_PER_SAMPLE + 4 * min_steps))
        num_sweeps = int(max(min(_SWEEPS_PER_SPIN * form.num_spins, affordable), least))
    num_sweeps = check_count(num_sweeps, "num_sweeps", maximum=MAX_SWEEPS)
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
    trial_steps = math.ceil(_TRIAL_SHARE * num_steps) if is_default else 0
    affordable_steps = int(_MAX_GROWN_WORK / (num_chains * chains.work_of_sweep(form)))
    max_steps = max(num_steps, min(_MAX_GROWTH * num_steps, affordable_steps))
    return Budget(pilot, num_chains, num_steps, parting_steps, trial_steps, max_steps)
