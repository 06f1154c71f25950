"""How many chains run, and how they are shared among the cores of a CPU."""

import math

from jrbm.ising.sweeps.form import SpinForm
from jrbm.mcmc.annealing.annealer import Annealer
from jrbm.runtime.arrays import Array
from jrbm.runtime.batches import padded_count
from jrbm.runtime.loops import Progress
from jrbm.runtime.machine import count_cores, default_device

# So many chains fill the vector loops of a sweep. Fewer take nearly as long.
FULL_GROUP = 64
# The rows of a larger group no longer stay in the nearest cache.
_MAX_GROUP = 512
_SMALL_GROUP = 16
# An edge adds this share of a spin's time to a sweep.
_WORK_PER_EDGE = 1 / 8
# The bytes that a spin of a chain takes at the peak, with the copies that resampling makes.
BYTES_PER_SPIN = 6


def padded_chains(count: int) -> int:
    """Returns the least number of chains, from `count` on, for which sweeps are efficient."""
    if count == 1:
        return 1
    return _SMALL_GROUP if count <= _SMALL_GROUP else padded_count(count, FULL_GROUP)


def work_of_sweep(form: SpinForm) -> float:
    """Returns the work of one chain's sweep. Two cores do about 10⁹ of it in a second."""
    return form.num_spins + _WORK_PER_EDGE * len(form.edges)


def make_annealer(seed: Array, bar: Progress, num_chains: int, *pilot_chains: int) -> Annealer:
    """Returns an annealer for runs with those numbers of chains, which come from `padded_chains`.

    On a CPU, all the runs have groups of one size, and so share one program.
    """
    if default_device().platform != "cpu":
        return Annealer(seed, bar)
    for_each_core = max(FULL_GROUP, num_chains // count_cores())
    power_of_two = 1 << (for_each_core.bit_length() - 1)
    group_size = math.gcd(power_of_two, _MAX_GROUP, num_chains, *pilot_chains)
    return Annealer(seed, bar, chains_per_thread=group_size)
