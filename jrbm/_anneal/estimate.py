"""log Z at any size: a search for modes, pilot runs, then annealing both ways."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm import _model
from jrbm._anneal import bases, modes, path, pilots, population
from jrbm._anneal.ais import with_gradient
from jrbm._anneal.modes import Sightings
from jrbm._anneal.path import STAGES, Chains, Mixture
from jrbm._anneal.pilots import NUM_PILOTS, Knowledge, Lesson
from jrbm._anneal.verdict import PEAKS_IN_REVERSE, Estimate, Evidence, judge
from jrbm._base import (
    ArrayLike,
    Progress,
    checks,
    dot,
    is_traced,
    jit_once,
    loop,
    meshes,
    nan_unless,
    random,
    run,
    sigmoid,
)
from jrbm._model import RBM, Data, Frame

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


class _Budget(NamedTuple):
    """Every run has the same number of chains, so that all share one compiled program."""

    num_chains: int
    flips_per_step: int
    search_steps: int  # in each of two searches
    pilot_steps: int  # in each pilot
    final_steps: int


def _divide(num_sweeps: int, num_visible: int, num_hidden: int, *, has_data: bool) -> _Budget:
    surplus = 1 if has_data else min(max(1, num_sweeps / _FEW_CHAINS_UP_TO), 10)
    growth = num_sweeps**0.25 * surplus**0.2
    chains = 16 * math.ceil(_CHAINS_FACTOR * growth / 16)
    # Single flips pay where a few units each drive many. Two flips are charged as one sweep.
    flips = 4 if num_hidden <= 64 and num_visible >= 6 * num_hidden and num_sweeps >= 30_000 else 0
    # The choice of starts and the mean-field steps take products too.
    overhead = 9 * chains + min(_ROWS_FOR_HIDDEN_MEANS, num_sweeps // 50)
    steps = (num_sweeps - overhead) // (chains * (1 + flips // 2))
    learning = steps * min(1, (_FULL_SHARES_UP_TO / num_sweeps) ** 0.25)
    search, pilot = max(1, int(_SEARCH_SHARE * learning)), max(1, int(_PILOT_SHARE * learning))
    return _Budget(chains, flips, search, pilot, steps - 2 * search - NUM_PILOTS * pilot)


@jit_once(static_argnames="count")
def _draw_rows(
    seed: jax.Array, data: Data, frame: Frame, count: int
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Rows with their holes filled, and the means, each for both layers of the recentred model."""
    params = _model.with_finite_biases(frame.params)
    means = _model.column_means(params.layer, data, params.weights.dtype)
    index = data.pick(seed, count)
    rows = frame.enter(data.take_filled(params.layer, index, means))
    hidden = sigmoid(_model.hidden_input(params, rows))
    return [rows, hidden], [frame.enter(means), hidden.mean(0)]


@jit_once
def _split(seed: jax.Array) -> tuple[jax.Array, ...]:
    """Two seeds from one, or from a key. JAX's generator is slow to compile, so it runs once."""
    return tuple(random.spawn(seed if seed.ndim else random.make_seeds(seed, ()), 2))


class _Annealer:
    """The runs of one estimate."""

    def __init__(
        self, seed: jax.Array, params: RBM, budget: _Budget, mesh: Mesh | None, bar: Progress
    ) -> None:
        self.seed, self.params, self.budget, self.mesh, self.bar = seed, params, budget, mesh, bar
        self.uniform = bases.uniform_base(params)

    def next_seed(self) -> jax.Array:
        self.seed, seed = _split(self.seed)
        return seed

    def anneal(
        self, base: Mixture, schedule: jax.Array, v: jax.Array, steps: int, most_legs: int = 1
    ) -> Chains:
        length = math.ceil(steps / most_legs)
        legs, flips = steps // length, self.budget.flips_per_step

        def leg(number: Any, chains: Chains) -> Chains:
            chains = population.resample(chains, number) if legs > 1 else chains
            own = path.Path(self.params, base, legs * length, number * length, flips)
            if self.mesh is None:
                return run(Partial(path.step, own), chains, length, self.bar)
            return meshes.run_chains(self.mesh, Partial(path.step, own), chains, length, self.bar)

        chains = path.start_chains(self.next_seed(), self.params, base, schedule, v)
        if is_traced(chains) and legs > 1:
            return loop(0, legs, leg, chains)
        for number in range(legs):
            chains = leg(number, chains)
        return chains

    def search(self, rows: jax.Array | None) -> Sightings:
        budget = self.budget
        schedule, v = modes.search_starts(self.next_seed(), self.params, rows, budget.num_chains)
        chains = self.anneal(self.uniform, schedule, v, budget.search_steps)
        return modes.sight(self.params, chains.visible)

    def pilot(self, peaks: Sightings, base: Mixture, schedule: ArrayLike) -> tuple[Chains, Lesson]:
        schedules, v = _pilot_starts(schedule, peaks, self.budget.num_chains)
        chains = self.anneal(base, schedules, v, self.budget.pilot_steps)
        return chains, pilots.assess(chains, peaks)

    def fit_base(self, known: Knowledge) -> tuple[Knowledge, Mixture, jax.Array]:
        """Runs the pilots, and returns what they found, the best base and its schedule."""
        params, ramp = self.params, np.linspace(0, 1, STAGES + 1)
        even, slowing = (betas.astype(known.mean.dtype) for betas in (ramp, ramp * (2 - ramp)))

        chains, product = self.pilot(known.peaks, bases.bent_base(params, known), slowing)
        known = pilots.learn(params, known, chains, 0)
        base = bases.mixture_base(self.next_seed(), params, known)
        chains, mixture = self.pilot(known.peaks, base, slowing)
        known = pilots.learn(params, known, chains, 1)
        _, uniform = self.pilot(known.peaks, self.uniform, path.cooling(params, even))
        known = known._replace(log_z=jnp.maximum(known.log_z, uniform.log_z))

        options = [
            bases.bent_base(params, known),
            bases.mixture_base(self.next_seed(), params, known),
            self.uniform,
        ]
        base, schedule = pilots.choose(options, [product, mixture, uniform])
        return known, base, schedule

    def estimate(
        self, rows: jax.Array | None, mean: jax.Array | None
    ) -> tuple[jax.Array, Evidence]:
        """The last states of the forward chains, and what `judge` needs."""
        params, count, half = self.params, self.budget.num_chains, self.budget.num_chains // 2
        # Reverse chains start from a search of their own, to which the base was not fitted.
        found = self.search(None if rows is None else rows[:half])
        held_out = self.search(None if rows is None else rows[half:count])
        known, base, schedule = self.fit_base(pilots.first_knowledge(found, held_out, mean))
        schedules, v, bounds = _final_starts(self.next_seed(), schedule, held_out, known.peaks)
        chains = self.anneal(base, schedules, v, self.budget.final_steps, _MOST_LEGS)
        return _evidence(params, chains, bounds, known)


def _both_ways(schedule: jax.Array, v: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Schedules and states for `count` chains, of which the first run in reverse from `v`."""
    backwards = jnp.arange(count)[:, None] < len(v)
    schedules = jnp.where(backwards, schedule[None, ::-1], schedule[None])
    return schedules, jnp.pad(v, ((0, count - len(v)), (0, 0)))


@jit_once(static_argnames="count")
def _pilot_starts(schedule: jax.Array, peaks: Sightings, count: int) -> tuple[jax.Array, jax.Array]:
    return _both_ways(schedule, peaks.visible[:PEAKS_IN_REVERSE], count)


@jit_once
def _final_starts(
    seed: jax.Array, schedule: jax.Array, held_out: Sightings, peaks: Sightings
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Reverse chains start from the best peaks, and then from the better half of a search."""
    count = len(held_out.bounds)
    better = jnp.argsort(-held_out.bounds)[: count // 2]
    chosen = better[jnp.argsort(random.uniform(seed, len(better), np.float32))[: count // 16 + 4]]
    starts = modes.pool(
        jax.tree.map(lambda field: field[:PEAKS_IN_REVERSE], peaks),
        jax.tree.map(lambda field: field[chosen], held_out),
    )
    return *_both_ways(schedule, starts.visible, count), starts.bounds


@jit_once
def _evidence(
    params: RBM, chains: Chains, start_bounds: jax.Array, known: Knowledge
) -> tuple[jax.Array, Evidence]:
    num_reverse = len(start_bounds)
    reverse, forward = jnp.split(population.log_weights(chains), [num_reverse])
    v = chains.visible[num_reverse:]
    # A start counts only if it is about as good as the states where forward chains end.
    bounds = modes.sight(params, v).bounds
    shares = modes.tempered_shares(forward, pilots.EFFECTIVE_SHARE)
    at_peak = jnp.arange(num_reverse) < PEAKS_IN_REVERSE
    return v, Evidence(
        forward=forward,
        families=population.family_shares(forward, chains.family[num_reverse:] - num_reverse),
        lineages=chains.gains[num_reverse:].sum(1),
        reverse=-reverse,
        start_bounds=start_bounds,
        typical=~at_peak & modes.plausible(start_bounds, bounds, shares, 2),
        heavy=start_bounds >= dot(shares, bounds),
        lower_bound=jnp.maximum(known.peaks.bounds[0], known.log_z - _PILOT_SLACK),
    )


@jit_once
def _conclude(
    evidence: Evidence, params: RBM, v: jax.Array, valid: jax.Array, *context: Any
) -> Estimate:
    forward = nan_unless(valid, with_gradient(evidence.forward, params, v))
    return judge(evidence._replace(forward=forward), *context)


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
    key, params = checks.check_key(key), _model.check_params(meshes.replicated(params))
    num_sweeps = checks.check_count(
        num_sweeps, "num_sweeps", minimum=_LEAST_SWEEPS, maximum=_MOST_SWEEPS
    )
    checked = _model.check_data(params.layer, data, sample_weight, observed)
    rows_seed, seed = _split(key)
    frame = meshes.agreed(mesh, (seed, params, checked and checked[:3]), _model.recentre(params))
    # Single flips and the search work best with the smaller layer as the hidden one.
    swapped = params.layer.is_binary and _model.prefers_visible(params)
    params = _model.swap_layers(frame.params) if swapped else frame.params
    fixed = _model.with_finite_biases(lax.stop_gradient(params))
    budget = _divide(num_sweeps, *params.weights.shape, has_data=data is not None)

    rows = mean = None
    if checked is not None:
        count = max(budget.num_chains, min(_ROWS_FOR_HIDDEN_MEANS, num_sweeps // 50))
        layers, means = _draw_rows(rows_seed, *lax.stop_gradient((checked, frame)), count)
        rows, mean = layers[swapped], jnp.concatenate(means[::-1] if swapped else means)

    steps = 2 * budget.search_steps + NUM_PILOTS * budget.pilot_steps + budget.final_steps
    with Progress("Annealing", steps, progress) as bar:
        v, evidence = _Annealer(seed, fixed, budget, mesh, bar).estimate(rows, mean)
    v, evidence = meshes.agreed(mesh, None, (v, evidence))
    valid: ArrayLike = True if checked is None else checked.valid
    return _conclude(evidence, params, v, valid, frame.offset, float(num_sweeps), data is not None)
