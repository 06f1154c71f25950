"""From the weights of a run to an estimate, its error bar, and whether to believe them.

The spread of the forward weights is not enough, since chains that all miss a mode agree with each
other. So some chains run in reverse. A reverse chain's log weight is about log Z, plus the log of
how much more often the model visits its start than forward chains end there. One that is far above
every forward weight thus began in a region that they miss. That gap is called its excess.

Some reverse chains start at peaks, the best modes that a search has found. Resampling copies
forward chains, and all copies of one chain are called a family.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jrbm.mcmc.annealing.importance import effective_sample_size, flattened_shares, logmeanexp
from jrbm.mcmc.annealing.measured import (
    MIN_EFFECTIVE_CHAINS,
    is_one_number,
    rounding_error,
    small_sample_factor,
)
from jrbm.mcmc.annealing.particles import Particles, sum_by_family
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, logsumexp, sigmoid, softmax

# A typical start's bound is at most so many standard deviations below those of the forward chains.
_TYPICAL_DEVIATIONS = 2
# Nats that are added to the spread of some bounds, lest equal ones make all others implausible.
_MIN_SPREAD = 0.5
# A smaller missed share only widens the error bar.
_MAX_MISSED_SHARE = 0.2
# In nats. If log weights are rounded by more, the modes have the wrong shares.
_MAX_ROUNDING = 0.25
# Where a few states hold the mass, the lower bound is all but exact. A precise estimate may fall
# this many nats short of it for want of one rare state, which also only widens the error bar.
_MAX_SHORTFALL = 0.02
# The excess, in nats, at which a reverse chain shows a miss. One that began at a peak, or that
# condemns a run alone, needs more than a typical one, as chance puts it higher.
_TYPICAL_EXCESS = 0.5
_PEAK_EXCESS = 2
_HEAVY_EXCESS = 3
# A suggested budget is this many times the last, at least and at most.
_MIN_RISE = 3
_MAX_RISE = 100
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

    log_z: Array
    stderr: Array
    reliable: Array
    effective_sample_size: Array
    reverse_log_z: Array
    missed_share: Array
    lower_bound: Array
    log_weights: Array
    reverse_log_weights: Array
    suggested_sweeps: Array | float = math.nan
    used_data: Array | bool = False

    def __repr__(self) -> str:
        if not (is_one_number(self.log_z) and is_one_number(self.stderr)):
            return (
                f"Estimate(log_z={self.log_z!r}, stderr={self.stderr!r}, "
                f"reliable={self.reliable!r})"
            )
        return f"log Z = {self.log_z:.4f} ± {self.stderr:.4f} ({_verdict(self)})"


class Run(NamedTuple):
    """What the diagnostics need to know of the long run.

    Attributes:
        forward: The log weight of each forward chain.
        family_shares: The share of the weight that descends from each first forward chain.
        lineage_gains: What each forward chain and its ancestors gained, leaving out resampling.
        reverse: The log weight of each reverse chain, with the sign that makes it estimate log Z.
        start_bounds: The mean-field bound on the log weight of the mode in which each reverse
            chain began.
        is_peak: Whether that start is a peak. Different peaks lie in different modes.
        is_typical: Whether that start is no peak, and about as good as where forward chains end.
        is_heavy: Whether that start is at least as good as their average end.
        lower_bound: A value that log Z is known to exceed.
        is_fitted: Whether the base was fitted to a search. Its chains then go where that search
            went, so a typical start from another search must confirm that they went everywhere.
        rounding: How far rounding may have moved a log weight, if that is more than its size shows.
    """

    forward: Array
    family_shares: Array
    lineage_gains: Array
    reverse: Array
    start_bounds: Array
    is_peak: Array
    is_typical: Array
    is_heavy: Array
    lower_bound: Array
    is_fitted: Array
    rounding: Array | float = 0.0


def summarise(
    particles: Particles,
    *,
    start_bounds: Array,
    num_peaks: int,
    end_bounds: Array,
    lower_bound: Array,
    is_fitted: Array,
) -> Run:
    """Returns what the diagnostics need to know of the particles at the end of a run.

    A state's *bound* is a lower bound on the log weight of the mode that it lies in.

    Args:
        particles: The reverse chains, and then the forward ones.
        start_bounds: The bound at the start of each reverse chain.
        num_peaks: So many of the first reverse chains began at peaks.
        end_bounds: The bound at the end of each forward chain.
        lower_bound: As in `Run`.
        is_fitted: As in `Run`.
    """
    num_reverse = len(start_bounds)
    forward = particles.log_weights[num_reverse:]
    families = particles.families[num_reverse:] - num_reverse
    shares = flattened_shares(forward)
    is_peak = np.arange(num_reverse) < num_peaks
    return Run(
        forward=forward,
        family_shares=sum_by_family(families, softmax(forward), len(forward)),
        lineage_gains=particles.gains[num_reverse:].sum(1),
        reverse=-particles.log_weights[:num_reverse],
        start_bounds=start_bounds,
        is_peak=is_peak,
        is_typical=~is_peak & is_typical(start_bounds, end_bounds, shares),
        is_heavy=start_bounds >= dot(shares, end_bounds),
        lower_bound=lower_bound,
        is_fitted=is_fitted,
    )


def is_plausible(bounds: Array, usual: Array, shares: Array, num_deviations: float) -> Array:
    """Says which `bounds` are at most so many standard deviations below the mean of `usual`.

    The mean and the deviation weigh the usual bounds by `shares`, which add up to 1.
    """
    mean = dot(shares, usual)
    deviation = xp.sqrt(dot(shares, xp.square(usual - mean)))
    return bounds >= mean - num_deviations * (deviation + _MIN_SPREAD)


def is_typical(bounds: Array, end_bounds: Array, shares: Array) -> Array:
    """Says which states are about as good as those where forward chains end, by their bounds."""
    return is_plausible(bounds, end_bounds, shares, _TYPICAL_DEVIATIONS)


def log_total_of_distinct(states: Array, log_weights: Array) -> Array:
    """Returns the log of the summed weight of some discrete states, with each counted once."""
    multipliers = random.spawn(np.ones(2, np.uint32), states.shape[1])[:, 0]
    # Two states that share a hash by chance count as one, which only lowers the total.
    hashes = ((states > 0).astype(np.uint32) * multipliers[None]).sum(1, dtype=np.uint32)
    order = xp.argsort(hashes)
    hashes = xp.rows_at(hashes, order)
    is_first = xp.pad(hashes[1:] != hashes[:-1], (1, 0), constant_values=True)
    return logsumexp(xp.where(is_first, xp.rows_at(log_weights, order), -np.inf))


@host_or_jit
def diagnose(run: Run, offset: Array, num_sweeps: Array | float, used_data: bool) -> Estimate:
    """Returns the estimate that a run gives, with its error bar and its verdict.

    Args:
        run: The run. Only `log_z` keeps the gradient of its forward weights.
        offset: A constant to add to every log weight. It comes last, since it may be huge.
        num_sweeps: The budget of the run.
        used_data: Whether the run had data.
    """
    log_z = logmeanexp(run.forward) + offset
    run = xp.stop_gradient(run)
    offset = xp.stop_gradient(offset)

    num_effective = effective_sample_size(run.family_shares)
    # Where the forward weights spread, chance alone puts some reverse ones a little above them all.
    excess = run.reverse - (run.lineage_gains.max() + run.lineage_gains.std())
    missed_share = xp.maximum(
        _missed_typical_share(run, excess),
        missed_mass(logmeanexp(run.forward), excess, run.start_bounds, run.is_peak),
    )
    stderr = _standard_error(run, offset, num_effective, missed_share)
    lower_bound = offset + run.lower_bound
    reliable = (
        (num_effective >= MIN_EFFECTIVE_CHAINS)
        & (missed_share <= _MAX_MISSED_SHARE)
        & ~(run.is_heavy & (excess > _HEAVY_EXCESS)).any()
        & (run.is_typical.any() | ~run.is_fitted)
        & ~_is_below_bound(log_z, stderr, lower_bound)
        & (run.rounding <= _MAX_ROUNDING)
    )
    rise = xp.where(reliable, 1, _rise_in_budget(run, excess, num_effective))
    return Estimate(
        log_z=log_z,
        stderr=stderr,
        reliable=reliable,
        effective_sample_size=num_effective,
        reverse_log_z=offset + _reverse_log_z(run),
        missed_share=missed_share,
        lower_bound=lower_bound,
        log_weights=offset + run.forward,
        reverse_log_weights=offset + run.reverse,
        suggested_sweeps=rise * num_sweeps,
        used_data=xp.asarray(used_data),
    )


def missed_mass(log_z: Array, excess: Array, start_bounds: Array, is_peak: Scalar) -> Array:
    """Returns the least share of Z that lies in the modes that reverse chains show to be missed.

    Args:
        log_z: The estimate of the forward chains, which leaves those modes out.
        excess: How far each reverse chain's log weight is above every forward one.
        start_bounds: The least log weight of the mode in which each began.
        is_peak: Whether each began at a peak.
    """
    missed_bounds = xp.where(excess > _PEAK_EXCESS, start_bounds, -np.inf)
    # The masses of different peaks add up. Any other starts may share a mode.
    of_peaks = logsumexp(xp.where(is_peak, missed_bounds, -np.inf))
    log_mass = xp.maximum(of_peaks, missed_bounds.max(initial=-np.inf))
    return sigmoid(log_mass - log_z)


def _num_typical(run: Run) -> Array:
    """Counts the typical reverse chains. It gives at least 1, so that it can be divided by."""
    return xp.maximum(run.is_typical.sum(), 1).astype(run.forward.dtype)


def _missed_typical_share(run: Run, excess: Array) -> Array:
    """Returns the share of the typical reverse chains that began where no forward one arrives."""
    is_missed = run.is_typical & (excess > _TYPICAL_EXCESS)
    return is_missed.sum(dtype=run.forward.dtype) / _num_typical(run)


def _reverse_log_z(run: Run) -> Array:
    """Returns the log of the harmonic mean of the typical reverse weights, or NaN if none is."""
    log_inverse_sum = logsumexp(xp.where(run.is_typical, -run.reverse, -np.inf))
    return xp.where(run.is_typical.any(), xp.log(_num_typical(run)) - log_inverse_sum, np.nan)


def _standard_error(run: Run, offset: Array, num_effective: Array, missed_share: Array) -> Array:
    """Adds in quadrature the sampling error, the missed mass, rounding, and any small shortfall."""
    shares = run.family_shares
    variance = len(shares) * shares.var(ddof=1) * small_sample_factor(num_effective)
    rounding = xp.maximum(rounding_error(run.forward.max() + offset), run.rounding)
    shortfall = xp.clip(run.lower_bound - logmeanexp(run.forward), 0, _MAX_SHORTFALL)
    return xp.sqrt(variance + xp.square(missed_share) + xp.square(rounding) + xp.square(shortfall))


def _is_below_bound(log_z: Array, stderr: Array, lower_bound: Array) -> Array:
    """Says whether an estimate is more than three standard errors below what log Z must exceed."""
    return log_z + 3 * stderr < lower_bound


def _rise_in_budget(run: Run, excess: Array, num_effective: Array) -> Array:
    """Returns how many times its budget an unreliable run needs, or infinity if none would do.

    The variance of the log weights falls in step with the budget, and should be about 1. So should
    the gap between the estimate and what reverse chains or the lower bound show.
    """
    variance = run.lineage_gains.var()
    heavy_excess = xp.where(run.is_heavy, excess, 0).max(initial=0)
    gap = xp.maximum(heavy_excess, run.lower_bound - logmeanexp(run.forward))
    rise = xp.maximum(xp.maximum(variance, gap), 2 * MIN_EFFECTIVE_CHAINS / num_effective)
    is_barrier = (gap > _BARRIER + variance) & (num_effective >= MIN_EFFECTIVE_CHAINS)
    is_hopeless = is_barrier | (run.rounding > _MAX_ROUNDING)
    return xp.where(is_hopeless, np.inf, xp.clip(rise, _MIN_RISE, _MAX_RISE))


def _verdict(estimate: Estimate) -> str:
    """Says in words whether to believe an estimate, and if not, why and what to try."""
    chains = f"{estimate.effective_sample_size:.0f} of {len(estimate.log_weights)} chains effective"
    if estimate.reliable:
        if math.isnan(estimate.reverse_log_z):
            return f"reliable: {chains}"
        return f"reliable: {chains}, reverse estimate {estimate.reverse_log_z:.2f}"
    if not math.isfinite(estimate.log_z):
        return "UNRELIABLE: an input was invalid; call it outside jit to see which"
    if _is_rounded(estimate):
        return (
            f"UNRELIABLE: {estimate.log_z.dtype} cannot resolve such large log weights; use a "
            "float64 model in JAX's 64-bit mode, or a smaller beta"
        )

    if _is_below_bound(estimate.log_z, estimate.stderr, estimate.lower_bound):
        cause = f"log Z is known to be at least {estimate.lower_bound:.2f}"
    elif estimate.missed_share > _MAX_MISSED_SHARE:
        percentage = math.floor(min(100 * float(estimate.missed_share), 99))
        cause = f"annealing misses at least {percentage}% of the mass, and perhaps nearly all"
    elif estimate.effective_sample_size < MIN_EFFECTIVE_CHAINS:
        cause = f"only {chains}"
    elif math.isnan(estimate.reverse_log_z):
        cause = "a second search did not find the modes that the first one led the chains to"
    else:
        cause = "annealing misses a heavy mode that the search found"
    return f"UNRELIABLE: {cause}; {_advice(estimate)}"


def _is_rounded(estimate: Estimate) -> bool:
    """With no reverse chain or bound to show a barrier, only rounding makes more sweeps useless."""
    shows_barrier = len(estimate.reverse_log_weights) > 0 or _is_below_bound(
        estimate.log_z, estimate.stderr, estimate.lower_bound
    )
    return math.isinf(estimate.suggested_sweeps) and not shows_barrier


def _advice(estimate: Estimate) -> str:
    """Says what to try after an unreliable estimate."""
    sweeps = float(estimate.suggested_sweeps)
    if math.isinf(sweeps):
        advice = "a larger num_sweeps will not help, as a barrier stops the chains"
    elif math.isnan(sweeps):
        # An estimate from an early pickle has no suggestion.
        advice = "raise num_sweeps"
    else:
        to_one_digit = float(f"{sweeps:.1g}")
        advice = f"try num_sweeps={int(to_one_digit):_}"
    return advice if estimate.used_data else f"{advice}; pass data= if you have any"
