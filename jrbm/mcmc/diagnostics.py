"""From annealing weights to an estimate, its error bar, and whether to believe them."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, concrete
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import logsumexp, sigmoid, softmax

PEAKS_IN_REVERSE = 4
# With fewer, the spread of the weights says little about their mean.
_LEAST_EFFECTIVE_CHAINS = 12
# Few families understate their own variance, by about this many over their number.
_SMALL_SAMPLE_EXCESS = 6
# A smaller missed share only widens the error bar.
_MOST_MISSED_SHARE = 0.2
# Nats above every forward weight at which a reverse chain shows a miss. One that began at a peak,
# or that condemns a run alone, needs more than a typical one, as chance puts it higher.
_TYPICAL_EXCESS, _PEAK_EXCESS, _HEAVY_EXCESS = 0.5, 2, 3
# A suggested budget is this many times the last, at least and at most.
_LEAST_RISE, _MOST_RISE = 3, 100
# Longer runs close a gap between forward and reverse chains that is due to haste, which also
# spreads the forward weights. A gap of this many nats beyond their variance is a barrier.
_BARRIER = 10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """An estimate of log Z. Printed, it is one line with the verdict, and its cause if it is bad.

    Attributes:
        log_z: The estimate. Its gradient is a consistent estimate of the gradient of log Z.
        stderr: Its standard error, widened by the mass that the reverse chains show to be missed.
        reliable: False if any diagnostic failed. Then the error may be many times `stderr`, and
            `log_z` is most likely too low. True is evidence, not proof.
        effective_sample_size: How many of the forward chains count, given their uneven weights.
            Those that resampling has copied from one chain count as one.
        reverse_log_z: The estimate from chains run backwards. It would be too high on average if
            they began at exact samples. They do not, so it is no bound. It is NaN if no reverse
            chain began at a typical state.
        missed_share: The least share of the model that the run is known to miss.
        lower_bound: A value that log Z exceeds, from mean-field theory or a pilot run.
        log_weights: The forward chains' log weights, whose logmeanexp is `log_z`.
        reverse_log_weights: The same quantity for each reverse chain.
        suggested_sweeps: For an unreliable estimate, the `num_sweeps` to try next, or infinity if
            more would not help. For a reliable one, the budget that it had.
        used_data: Whether the call had `data`.
    """

    log_z: jax.Array
    stderr: jax.Array
    reliable: jax.Array
    effective_sample_size: jax.Array
    reverse_log_z: jax.Array
    missed_share: jax.Array
    lower_bound: jax.Array
    log_weights: jax.Array
    reverse_log_weights: jax.Array
    suggested_sweeps: jax.Array | float = math.nan
    used_data: jax.Array | bool = False

    def __repr__(self) -> str:
        log_z = self.log_z
        if (
            not isinstance(log_z, jax.Array | np.generic | np.ndarray)
            or log_z.ndim
            or concrete(self.stderr) is None
            or concrete(log_z) is None
        ):
            return f"Estimate(log_z={log_z!r}, stderr={self.stderr!r}, reliable={self.reliable!r})"
        found = f"log Z = {log_z:.4f} ± {self.stderr:.4f}"
        chains = f"{self.effective_sample_size:.0f} of {len(self.log_weights)} chains effective"
        if self.reliable:
            reverse = f", reverse estimate {self.reverse_log_z:.2f}"
            return f"{found} (reliable: {chains}{'' if np.isnan(self.reverse_log_z) else reverse})"
        if not np.isfinite(log_z):
            return f"{found} (UNRELIABLE: an input was invalid; call it outside jit to see which)"
        if _below_bound(self):
            cause = f"log Z is known to be at least {self.lower_bound:.2f}"
        elif self.missed_share > _MOST_MISSED_SHARE:
            share = math.floor(min(100 * float(self.missed_share), 99))
            cause = f"annealing misses at least {share}% of the mass, and perhaps nearly all"
        elif self.effective_sample_size < _LEAST_EFFECTIVE_CHAINS:
            cause = f"only {chains}"
        else:
            cause = "annealing misses a heavy mode that the search found"
        return f"{found} (UNRELIABLE: {cause}; {_advice(self)})"


def _advice(estimate: Estimate) -> str:
    sweeps = float(estimate.suggested_sweeps)
    if math.isinf(sweeps):
        advice = "a larger num_sweeps will not help, as a barrier stops the chains"
    elif math.isnan(sweeps):
        advice = "raise num_sweeps"
    else:
        advice = f"try num_sweeps={int(float(f'{sweeps:.1g}')):_}"
    return advice if estimate.used_data else f"{advice}; pass data= if you have any"


def _below_bound(estimate: Estimate) -> Array:
    return estimate.log_z + 3 * estimate.stderr < estimate.lower_bound


def logmeanexp(values: Array) -> Array:
    return logsumexp(values) - math.log(len(values))


def effective_size(log_weights: Array) -> Array:
    return 1 / xp.square(softmax(log_weights)).sum()


def missed_mass(log_z: Array, excess: Array, start_bounds: Array) -> Array:
    """The least share of Z in the modes that reverse chains show to be missed.

    The first chains start at different peaks, whose masses add. Any others may share a mode.
    """
    bounds = xp.where(excess > _PEAK_EXCESS, start_bounds, -np.inf)
    mass = xp.maximum(logsumexp(bounds[:PEAKS_IN_REVERSE]), bounds.max())
    return sigmoid(mass - log_z)


class Record(NamedTuple):
    """The log weights of a run, and what is known of the start of each reverse chain.

    A reverse chain's log weight is about log Z plus the log of how much more often the model
    visits its start than forward chains end there. So one far above every forward weight began in
    a region that they miss, which the spread of their own weights cannot show.
    """

    forward: Array
    families: Array  # the share of the weight that descends from each first forward chain
    lineages: Array  # what each forward chain and its ancestors gained, resampling apart
    reverse: Array
    start_bounds: Array  # the least log weight of the mode around the start
    typical: Array
    heavy: Array
    lower_bound: Array


def _rise_in_budget(lineages: Array, effective: Array, gap: Array) -> Array:
    """The variance of the log weights falls as the budget rises, and should be about 1."""
    variance = lineages.var()
    wanted = xp.maximum(xp.maximum(variance, gap), 2 * _LEAST_EFFECTIVE_CHAINS / effective)
    is_barred = (gap > _BARRIER + variance) & (effective >= _LEAST_EFFECTIVE_CHAINS)
    return xp.where(is_barred, np.inf, xp.clip(wanted, _LEAST_RISE, _MOST_RISE))


@host_or_jit
def judge(record: Record, offset: Array, num_sweeps: float, used_data: bool) -> Estimate:
    """`offset` is added to every log weight, but only at the end, since it may be huge."""
    log_z = logmeanexp(record.forward) + offset
    record, offset = xp.stop_gradient((record, offset))
    forward, shares, lineages, reverse, start_bounds, typical, heavy, lower_bound = record
    effective, excess = 1 / xp.square(shares).sum(), reverse - lineages.max()
    num_typical = xp.maximum(typical.sum(), 1).astype(forward.dtype)
    missed = xp.maximum(
        (typical & (excess > _TYPICAL_EXCESS)).sum(dtype=forward.dtype) / num_typical,
        missed_mass(logmeanexp(forward), excess, start_bounds),
    )
    variance = len(shares) * shares.var(ddof=1) * (1 + _SMALL_SAMPLE_EXCESS / effective)
    rounding = 16 * np.finfo(forward.dtype).eps * (1 + abs(forward.max() + offset))
    backwards = xp.log(num_typical) - logsumexp(xp.where(typical, -reverse, -np.inf))
    estimate = Estimate(
        log_z=log_z,
        stderr=xp.sqrt(variance + xp.square(missed) + xp.square(rounding)),
        reliable=xp.asarray(False),
        effective_sample_size=effective,
        reverse_log_z=xp.where(typical.any(), offset + backwards, np.nan),
        missed_share=missed,
        lower_bound=offset + lower_bound,
        log_weights=offset + forward,
        reverse_log_weights=offset + reverse,
        used_data=xp.asarray(used_data),
    )
    reliable = (
        (effective >= _LEAST_EFFECTIVE_CHAINS)
        & (missed <= _MOST_MISSED_SHARE)
        & ~(heavy & (excess > _HEAVY_EXCESS)).any()
        & ~_below_bound(estimate)
    )
    gap = xp.maximum(xp.where(heavy, excess, 0).max(), lower_bound - logmeanexp(forward))
    rise = xp.where(reliable, 1, _rise_in_budget(lineages, effective, gap))
    return dataclasses.replace(estimate, reliable=reliable, suggested_sweeps=rise * num_sweeps)
