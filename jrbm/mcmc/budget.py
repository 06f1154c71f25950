"""How the sweeps of one estimate are divided among its chains and its runs."""

import math
from typing import NamedTuple

import numpy as np

from jrbm.mcmc.flips import flips_per_step, has_trapped_units
from jrbm.mcmc.modes import NUM_PEAKS
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Scalar
from jrbm.runtime.batches import padded_count
from jrbm.runtime.checks import check_count

DEFAULT_SWEEPS = 1_000_000
_MIN_SWEEPS = 1000
MAX_SWEEPS = 10**12
# What each sample adds to the default budget, and the least that it needs.
_DEFAULT_SWEEPS_PER_SAMPLE = 500
_MIN_SWEEPS_PER_SAMPLE = 20
# So many rows share one budget. Each further row takes as much as one of them.
_ROWS_PER_BUDGET = 32
# A step holds about so many arrays the size of its chains' states.
COPIES_OF_CHAINS = 10
NUM_SEARCHES = 2
NUM_PILOTS = 3
# The shares of the budget for each search and each pilot, tuned on the models in `benchmarks/`.
_SEARCH_SHARE = 0.035
_PILOT_SHARE = 0.045
# Past this budget they have little left to learn, and their shares shrink.
_FULL_SHARES_UP_TO = 200_000
# Times the fourth root of the budget: a larger budget goes mostly into longer chains.
_CHAINS_FACTOR = 4.4
# With no data to lead them to the modes, their number grows faster from here to ten times as much.
_FEW_CHAINS_UP_TO = 100_000
# Starts and mean-field steps take matrix products too: about so many sweeps for each chain.
_OVERHEAD_PER_CHAIN = 10
# The data's hidden means are taken over at most so many rows.
_MAX_ROWS = 1024
# A step that also flips single units is charged as this many sweeps.
_SWEEPS_PER_STEP_WITH_FLIPS = 3
# The share of the long run's steps that come after its last resampling, if there are samples.
_SETTLING_SHARE = 0.04
# Flips pay only if they come round to each unit often: so many times in the long run.
_MIN_VISITS = 15
_MAX_HIDDEN_FOR_FLIPS = 256


class Budget(NamedTuple):
    """How the sweeps are spent. The numbers of steps and flips are traced if the model is.

    Attributes:
        num_chains: The chains of each search and each pilot, a multiple of 16.
        num_peaks: The chains of a run that go in reverse from the best modes.
        num_typical: Those that go in reverse from typical states.
        num_forward: The forward chains of the long run.
        num_flips: How many single hidden units each step tries to flip.
        search_steps: The steps of each search.
        pilot_steps: The steps of each pilot.
        final_steps: The steps of the long run.
        settling_steps: The steps that follow it at β = 1, if there are samples to draw.
    """

    num_chains: int
    num_peaks: int
    num_typical: int
    num_forward: int
    num_flips: Scalar | int
    search_steps: Scalar | int
    pilot_steps: Scalar | int
    final_steps: Scalar | int
    settling_steps: Scalar | int

    @property
    def num_reverse(self) -> int:
        """The reverse chains of the long run."""
        return self.num_peaks + self.num_typical

    @property
    def total_sweeps(self) -> float:
        """The steps of all chains of all runs, for a progress bar. It is 0 if they are traced."""
        if xp.has_tracers(self):
            return 0
        short_steps = NUM_SEARCHES * int(self.search_steps) + NUM_PILOTS * int(self.pilot_steps)
        num_final_chains = self.num_reverse + self.num_forward
        final_steps = int(self.final_steps) + int(self.settling_steps)
        return self.num_chains * short_steps + num_final_chains * final_steps


def check_sweeps(num_sweeps: int) -> int:
    """Returns a budget that a user gave, if it is within the limits."""
    return check_count(num_sweeps, "num_sweeps", minimum=_MIN_SWEEPS, maximum=MAX_SWEEPS)


def least_for(num_samples: int, num_rows: int) -> int:
    """Returns the least budget for so many samples of each row."""
    return _MIN_SWEEPS_PER_SAMPLE * num_samples * count_sharing(num_rows)


def ample_for(num_samples: int, num_rows: int, base: int = DEFAULT_SWEEPS) -> int:
    """Returns a budget that does for those samples what `base` does for an estimate of log Z."""
    return base + _DEFAULT_SWEEPS_PER_SAMPLE * num_samples * count_sharing(num_rows)


def check_for_samples(num_sweeps: int | None, num_samples: int, num_rows: int) -> int:
    """Returns a budget that suffices for so many samples of each row, or for None the default."""
    if num_sweeps is None:
        return ample_for(num_samples, num_rows)
    num_sweeps = check_sweeps(num_sweeps)
    needed = least_for(num_samples, num_rows)
    if num_sweeps < needed:
        of_rows = "" if num_rows == 1 else f" for each of {num_rows:,} rows"
        raise ValueError(
            f"num_sweeps={num_sweeps:,} is too few for num_samples={num_samples:,}{of_rows}. Pass "
            f"at least num_sweeps={needed:_}, leave it out, or ask for fewer samples."
        )
    return num_sweeps


def for_each_row(num_sweeps: int, num_rows: int) -> int:
    """Returns the part of a budget that each of so many rows gets."""
    return max(num_sweeps // count_sharing(num_rows), _MIN_SWEEPS)


def for_log_z(num_sweeps: int, num_annealed_rows: int) -> int:
    """Returns the budget for log Z. Beside the errors of annealed rows, half of it does as well."""
    return max(num_sweeps // 2, _MIN_SWEEPS) if num_annealed_rows else num_sweeps


def count_sharing(num_rows: int) -> int:
    """Returns how many of so many rows share one budget."""
    return min(max(num_rows, 1), _ROWS_PER_BUDGET)


def count_final_chains(num_sweeps: int, num_samples: int) -> int:
    """Returns the most chains that the long run can have."""
    budget = _divide(num_sweeps, num_samples, has_data=False, num_flips=0)
    return budget.num_reverse + budget.num_forward


def count_data_rows(num_sweeps: int, has_data: bool = True) -> int:
    """Returns how many rows to draw from the data, which is at least one for each chain."""
    return max(_count_chains(num_sweeps, has_data), min(_MAX_ROWS, num_sweeps // 50))


def _count_chains(num_sweeps: int, has_data: bool) -> int:
    surplus = 1.0
    if not has_data:
        surplus = min(max(1, num_sweeps / _FEW_CHAINS_UP_TO), 10)
    growth = num_sweeps**0.25 * surplus**0.2
    return 16 * math.ceil(_CHAINS_FACTOR * growth / 16)


def divide_budget(num_sweeps: int, params: RBM, has_data: bool, num_samples: int) -> Budget:
    """Divides `num_sweeps` for a model, so that the long run has a forward chain for each sample.

    Steps flip single hidden units if some are trapped, and the budget lets the flips pay.
    """
    plain = _divide(num_sweeps, num_samples, has_data=has_data, num_flips=0)
    num_hidden = len(params.hidden_bias)
    num_flips = flips_per_step(params)
    flipping = _divide(num_sweeps, num_samples, has_data=has_data, num_flips=num_flips)
    may_flip = (
        params.hidden_layer.layout.is_binary
        and num_hidden <= _MAX_HIDDEN_FOR_FLIPS
        and int(flipping.final_steps) * num_flips >= _MIN_VISITS * num_hidden
    )
    if not may_flip:
        return plain
    is_trapped = has_trapped_units(params)

    def choose(name: str) -> Scalar:
        return xp.where(is_trapped, getattr(flipping, name), getattr(plain, name)).astype(np.int32)

    return plain._replace(
        num_flips=choose("num_flips"),
        search_steps=choose("search_steps"),
        pilot_steps=choose("pilot_steps"),
        final_steps=choose("final_steps"),
        settling_steps=choose("settling_steps"),
    )


def _divide(num_sweeps: int, num_samples: int, *, has_data: bool, num_flips: int) -> Budget:
    num_chains = _count_chains(num_sweeps, has_data)
    num_peaks = min(num_chains // 32 + 4, NUM_PEAKS)
    num_typical = num_chains // 16 + 4
    num_sampled_chains = padded_count(num_samples, least=16) if num_samples else 0
    num_final_chains = max(num_chains, num_peaks + num_typical + num_sampled_chains)

    overhead = _OVERHEAD_PER_CHAIN * num_chains + count_data_rows(num_sweeps, has_data)
    sweeps_per_step = _SWEEPS_PER_STEP_WITH_FLIPS if num_flips else 1
    # The steps of all chains together.
    total = (num_sweeps - overhead) // sweeps_per_step
    discounted_steps = total / num_chains * min(1, (_FULL_SHARES_UP_TO / num_sweeps) ** 0.25)
    search_steps = max(1, int(_SEARCH_SHARE * discounted_steps))
    pilot_steps = max(1, int(_PILOT_SHARE * discounted_steps))
    left = total - num_chains * (NUM_SEARCHES * search_steps + NUM_PILOTS * pilot_steps)
    last_steps = left // num_final_chains
    settling_steps = math.ceil(_SETTLING_SHARE * last_steps) if num_samples else 0
    return Budget(
        num_chains=num_chains,
        num_peaks=num_peaks,
        num_typical=num_typical,
        num_forward=num_final_chains - num_peaks - num_typical,
        num_flips=num_flips,
        search_steps=search_steps,
        pilot_steps=pilot_steps,
        final_steps=max(1, last_steps - settling_steps),
        settling_steps=settling_steps,
    )
