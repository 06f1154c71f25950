"""log Z at any size: a search for modes, pilot runs, then annealing both ways."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.mcmc import bases, modes, path, pilots, population
from jrbm.mcmc.ais import with_gradient
from jrbm.mcmc.diagnostics import PEAKS_IN_REVERSE, Estimate, Record, judge
from jrbm.mcmc.modes import MeanFields
from jrbm.mcmc.path import STAGES, Chains, Mixture
from jrbm.mcmc.pilots import NUM_PILOTS, PilotState, PilotSummary
from jrbm.model.centring import CentredModel, recentre, with_finite_biases
from jrbm.model.checks import check_params
from jrbm.model.data import Dataset, check_data, column_means
from jrbm.model.energies import hidden_means, terms_per_row
from jrbm.model.rbm import RBM, prefers_visible, swap_layers
from jrbm.runtime import checks, meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import (
    for_many_calls,
    host_or_jit,
    is_traced,
    public_function,
    suits_host,
    to_device,
)
from jrbm.runtime.loops import Progress, run_loop
from jrbm.runtime.maths import dot
from jrbm.runtime.trees import static_if_known

_LEAST_SWEEPS, _MOST_SWEEPS = 1000, 10**12
_ROWS_FOR_HIDDEN_MEANS = 1024
# By Markov's inequality, a pilot's estimate is this far too high less than once in fifty.
_PILOT_SLACK = 4.0
# The shares of the budget for each search and each pilot, fitted to the zoo in `benchmarks/`.
_SEARCH_SHARE, _PILOT_SHARE = 0.035, 0.045
# Past this budget they have little left to learn, and their shares shrink.
_FULL_SHARES_UP_TO = 200_000
# Times the fourth root of the budget: a larger budget goes mostly into longer chains.
_CHAINS_FACTOR = 4.4
# With no data to lead them to the modes, their number grows faster from here to ten times as much.
_FEW_CHAINS_UP_TO = 100_000
# The long run may resample between this many legs. Devices talk only there.
_MOST_LEGS = 64
_PILOT_LEEWAY = 4


class _Budget(NamedTuple):
    """Every run has the same number of chains, so that all share one compiled program."""

    num_chains: int
    flips_per_step: int
    search_steps: int  # in each of two searches
    pilot_steps: int  # in each pilot
    final_steps: int


def _divide(num_sweeps: int, params: RBM, *, has_data: bool) -> _Budget:
    num_visible, num_hidden = params.weights.shape
    surplus = 1 if has_data else min(max(1, num_sweeps / _FEW_CHAINS_UP_TO), 10)
    growth = num_sweeps**0.25 * surplus**0.2
    chains = 16 * math.ceil(_CHAINS_FACTOR * growth / 16)
    # Single flips pay where a few units each drive many. Two flips are charged as one sweep.
    drives_many = params.hidden_layer.layout.is_binary and 6 * num_hidden <= min(
        num_visible, 6 * 64
    )
    flips = 4 if drives_many and num_sweeps >= 30_000 else 0
    # The choice of starts and the mean-field steps take products too.
    overhead = 9 * chains + min(_ROWS_FOR_HIDDEN_MEANS, num_sweeps // 50)
    steps = (num_sweeps - overhead) // (chains * (1 + flips // 2))
    learning = steps * min(1, (_FULL_SHARES_UP_TO / num_sweeps) ** 0.25)
    search, pilot = max(1, int(_SEARCH_SHARE * learning)), max(1, int(_PILOT_SHARE * learning))
    return _Budget(chains, flips, search, pilot, steps - 2 * search - NUM_PILOTS * pilot)


@host_or_jit(static_argnums=3)
def _draw_rows(
    seed: Array, data: Dataset, frame: CentredModel, count: int
) -> tuple[list[Array], list[Array]]:
    """Rows with their holes filled, and the means, each for both layers of the recentred model."""
    params = with_finite_biases(frame.params)
    means = column_means(params.layer, data, params.weights.dtype)
    rows = frame.visible.enter(data.draw(seed, count, params.layer, means))
    hidden = hidden_means(params, rows)
    return [rows, hidden], [frame.visible.enter(means), hidden.mean(0)]


class _Annealer:
    """The runs of one estimate."""

    def __init__(
        self, seed: Array, params: RBM, budget: _Budget, mesh: Mesh | None, bar: Progress
    ) -> None:
        self.seed, self.params, self.budget, self.mesh, self.bar = seed, params, budget, mesh, bar
        self.uniform = bases.uniform_base(params)

    def next_seed(self) -> Array:
        self.seed, seed = random.spawn(self.seed, 2)
        return seed

    def anneal(
        self, base: Mixture, schedule: Array, v: Array, steps: int, most_legs: int = 1
    ) -> Chains:
        length = math.ceil(steps / most_legs)
        legs, flips = steps // length, self.budget.flips_per_step
        terms = 2 * len(v) * (1 + flips) * terms_per_row(self.params)
        # Only one pilot may need a mixture's program, so a short one does without.
        on_host = suits_host(terms, steps, _PILOT_LEEWAY if most_legs == 1 else 1)
        shared = (
            (self.params, base) if on_host or self.mesh else for_many_calls((self.params, base))
        )
        is_product = static_if_known(base.log_shares[0] == 0)

        def leg(number: Any, chains: Chains) -> Chains:
            chains = population.resample(chains, number) if legs > 1 else chains
            own = path.Path(shared[0], shared[1], legs * length, number * length, flips)
            step = Partial(path.step, own, is_product)
            if self.mesh is None:
                return run_loop(step, chains, length, self.bar, on_host)
            return meshes.run_chains(self.mesh, step, chains, length, self.bar)

        chains = path.start_chains(self.next_seed(), self.params, base, schedule, v)
        if is_traced(chains) and legs > 1:
            return xp.loop(0, legs, leg, to_device(chains))
        for number in range(legs):
            chains = leg(number, chains)
        return chains

    def search(self, rows: Array | None) -> MeanFields:
        budget = self.budget
        schedule, v = modes.search_starts(self.next_seed(), self.params, rows, budget.num_chains)
        chains = self.anneal(self.uniform, schedule, v, budget.search_steps)
        return modes.mean_fields(self.params, chains.visible)

    def pilot(
        self, peaks: MeanFields, base: Mixture, schedule: ArrayLike
    ) -> tuple[Chains, PilotSummary]:
        schedules, v = _pilot_starts(schedule, peaks, self.budget.num_chains)
        chains = self.anneal(base, schedules, v, self.budget.pilot_steps)
        return chains, pilots.assess(chains, peaks)

    def fit_base(self, known: PilotState) -> tuple[PilotState, Mixture, Array]:
        """Runs the pilots, and returns what they found, the best base and its schedule."""
        params, ramp = self.params, np.linspace(0, 1, STAGES + 1)
        even, slowing = (betas.astype(known.mean.dtype) for betas in (ramp, ramp * (2 - ramp)))

        chains, product = self.pilot(known.peaks, bases.bent_base(params, known), slowing)
        known = pilots.learn(params, known, chains, 0)
        base = bases.mixture_base(self.next_seed(), params, known)
        chains, mixture = self.pilot(known.peaks, base, slowing)
        known = pilots.learn(params, known, chains, 1)
        _, uniform = self.pilot(known.peaks, self.uniform, path.cooling(params, even))
        known = known._replace(log_z=xp.maximum(known.log_z, uniform.log_z))

        options = [
            bases.bent_base(params, known),
            bases.mixture_base(self.next_seed(), params, known),
            self.uniform,
        ]
        base, schedule = pilots.choose(options, [product, mixture, uniform])
        return known, base, schedule

    def estimate(self, rows: Array | None, mean: Array | None) -> tuple[Array, Record]:
        """The last states of the forward chains, and what `judge` needs."""
        params, count, half = self.params, self.budget.num_chains, self.budget.num_chains // 2
        # Reverse chains start from a search of their own, to which the base was not fitted.
        found = self.search(None if rows is None else rows[:half])
        held_out = self.search(None if rows is None else rows[half:count])
        known, base, schedule = self.fit_base(pilots.first_knowledge(found, held_out, mean))
        schedules, v, bounds = _final_starts(self.next_seed(), schedule, held_out, known.peaks)
        chains = self.anneal(base, schedules, v, self.budget.final_steps, _MOST_LEGS)
        return _record(params, chains, bounds, known)


def _both_ways(schedule: Array, v: Array, count: int) -> tuple[Array, Array]:
    """Schedules and states for `count` chains, of which the first run in reverse from `v`."""
    backwards = np.arange(count)[:, None] < len(v)
    schedules = xp.where(backwards, schedule[None, ::-1], schedule[None])
    return schedules, xp.pad(v, ((0, count - len(v)), (0, 0)))


@host_or_jit(static_argnums=2)
def _pilot_starts(schedule: Array, peaks: MeanFields, count: int) -> tuple[Array, Array]:
    return _both_ways(schedule, peaks.visible[:PEAKS_IN_REVERSE], count)


@host_or_jit
def _final_starts(
    seed: Array, schedule: Array, held_out: MeanFields, peaks: MeanFields
) -> tuple[Array, Array, Array]:
    """Reverse chains start from the best peaks, and then from the better half of a search."""
    count = len(held_out.bounds)
    better = xp.argsort(-held_out.bounds)[: count // 2]
    chosen = xp.take(
        better, xp.argsort(random.uniform(seed, len(better), np.float32))[: count // 16 + 4]
    )
    starts = modes.pool(
        jax.tree.map(lambda field: field[:PEAKS_IN_REVERSE], peaks),
        jax.tree.map(lambda field: xp.rows_at(field, chosen), held_out),
    )
    return *_both_ways(schedule, starts.visible, count), starts.bounds


@host_or_jit
def _record(
    params: RBM, chains: Chains, start_bounds: Array, known: PilotState
) -> tuple[Array, Record]:
    num_reverse = len(start_bounds)
    reverse, forward = xp.split(population.log_weights(chains), [num_reverse])
    v = chains.visible[num_reverse:]
    # A start counts only if it is about as good as the states where forward chains end.
    bounds = modes.mean_fields(params, v).bounds
    shares = modes.tempered_shares(forward, pilots.EFFECTIVE_SHARE)
    at_peak = np.arange(num_reverse) < PEAKS_IN_REVERSE
    return v, Record(
        forward=forward,
        families=population.family_shares(forward, chains.family[num_reverse:] - num_reverse),
        lineages=chains.gains[num_reverse:].sum(1),
        reverse=-reverse,
        start_bounds=start_bounds,
        typical=~at_peak & modes.plausible(start_bounds, bounds, shares, 2),
        heavy=start_bounds >= dot(shares, bounds),
        lower_bound=xp.maximum(known.peaks.bounds[0], known.log_z - _PILOT_SLACK),
    )


@host_or_jit
def _conclude(record: Record, params: RBM, v: Array, valid: Array, *context: Any) -> Estimate:
    forward = nan_unless(valid, with_gradient(record.forward, params, v))
    return judge(record._replace(forward=forward), *context)


@public_function
def estimate_log_partition(
    key: jax.Array,
    params: RBM,
    *,
    data: ArrayLike | None = None,
    num_sweeps: int = 1_000_000,
    mesh: Mesh | None = None,
    sample_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    progress: bool | None = None,
) -> Estimate:
    """Estimates log Z of a model of any size, and says whether to believe the result.

    It searches for modes, fits a base distribution and a schedule in pilot runs, and then
    anneals. Some chains run backwards, to expose modes that the others miss. No diagnostic can see
    a heavy mode that neither the search, the data nor the annealing reaches.

    Args:
        key: A JAX random key.
        params: The model.
        data: Rows that the model is meant to fit, shaped `(N, columns)`. They make the estimate
            better and the check stricter.
        num_sweeps: The Gibbs sweeps of all chains together, at least 1,000. Once the estimate is
            reliable, four times the sweeps halve its error. Until then it suggests a budget.
        mesh: Devices to share the chains among, on one host or many.
        sample_weight: A weight for each row of `data`.
        observed: A mask that is False at the holes of `data`.
        progress: As in `log_partition`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> estimate = jrbm.estimate_log_partition(jax.random.key(0), model, num_sweeps=20_000)
        >>> print(estimate.reliable, abs(estimate.log_z - 3.6541) < 0.02)
        True True
    """
    meshes.check_mesh(mesh)
    seed, params = random.seed_from(key), check_params(meshes.replicated(params))
    num_sweeps = checks.check_count(
        num_sweeps, "num_sweeps", minimum=_LEAST_SWEEPS, maximum=_MOST_SWEEPS
    )
    checked = check_data(params.layer, params.weights.dtype, data, sample_weight, observed)
    rows_seed, seed = random.spawn(seed, 2)
    frame = meshes.from_first_host(mesh, (seed, params, checked and checked[:3]), recentre(params))
    # Single flips and the search work best with the smaller layer as the hidden one.
    are_binary = params.layer.layout.is_binary and params.hidden_layer.layout.is_binary
    swapped = are_binary and prefers_visible(params)
    params = swap_layers(frame.params) if swapped else frame.params
    fixed = with_finite_biases(xp.stop_gradient(params))
    budget = _divide(num_sweeps, params, has_data=data is not None)

    rows = mean = None
    if checked is not None:
        count = max(budget.num_chains, min(_ROWS_FOR_HIDDEN_MEANS, num_sweeps // 50))
        layers, means = _draw_rows(rows_seed, *xp.stop_gradient((checked, frame)), count)
        rows, mean = layers[swapped], xp.concatenate(means[::-1] if swapped else means)

    steps = 2 * budget.search_steps + NUM_PILOTS * budget.pilot_steps + budget.final_steps
    with Progress("Annealing", steps, progress) as bar:
        v, record = _Annealer(seed, fixed, budget, mesh, bar).estimate(rows, mean)
    v, record = meshes.from_first_host(mesh, None, (v, record))
    valid: ArrayLike = True if checked is None else checked.valid
    return _conclude(record, params, v, valid, frame.offset, float(num_sweeps), data is not None)
