"""log Z at any size: a search for modes, two pilot runs, then annealing both ways."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm import _modes, _path
from jrbm._ais import with_gradient
from jrbm._checks import ArrayLike, check_count, check_key, nan_unless
from jrbm._data import Data, check_data, check_no_row_options, column_means
from jrbm._layer import dot, sigmoid
from jrbm._mesh import check_mesh, replicated, run_chains
from jrbm._model import hidden_input
from jrbm._modes import NUM_PEAKS, Sightings
from jrbm._params import RBM, check_params, flip, flip_saturated, swap_layers, with_finite_biases
from jrbm._path import STAGES, Chains, Mixture
from jrbm._random import make_seeds
from jrbm._run import Progress, run
from jrbm._verdict import Estimate, judge, logmeanexp

_LEAST_SWEEPS = 1000
_ROWS_FOR_HIDDEN_MEANS = 1024
_PEAKS_IN_REVERSE = NUM_PEAKS // 2
# By Markov's inequality, a pilot's estimate is this far too high less than once in fifty.
_PILOT_SLACK = 4.0


class _Budget(NamedTuple):
    """Every run has the same number of chains, so that all share one compiled program."""

    num_chains: int
    flips_per_step: int
    search_steps: int  # in each of two searches
    pilot_steps: int  # in each of two pilots
    final_steps: int


def _divide(num_sweeps: int, smaller: int, larger: int) -> _Budget:
    chains = 16 * math.ceil(6.5 * num_sweeps**0.25 / 16)
    # Single flips pay where a few units each drive many. Two flips are charged as one sweep.
    flips = 4 if smaller <= 64 and larger >= 6 * smaller and num_sweeps >= 30_000 else 0
    # The choice of starts and the mean-field steps take products too.
    overhead = 9 * chains + min(_ROWS_FOR_HIDDEN_MEANS, num_sweeps // 50)
    steps = (num_sweeps - overhead) // (chains * (1 + flips // 2))
    search, pilot = max(1, int(0.035 * steps)), max(1, int(0.06 * steps))
    return _Budget(chains, flips, search, pilot, steps - 2 * (search + pilot))


@jax.jit(static_argnames="count")
def _draw_rows(
    key: jax.Array, data: Data, flipped: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """Rows with their holes filled, and the column means, both in the relabelled model's terms."""
    means = column_means(data, flipped.dtype)
    rows, observed = data.take(data.pick(make_seeds(key, ()), count), flipped.dtype)
    if observed is not None:
        rows = jnp.where(observed, rows, means[None])
    return flip(rows, flipped), flip(means, flipped)


class _Annealer:
    """The runs of one estimate, on a model whose hidden layer is the smaller."""

    def __init__(
        self, key: jax.Array, params: RBM, budget: _Budget, mesh: Mesh | None, bar: Progress
    ) -> None:
        self.key, self.params, self.budget, self.mesh, self.bar = key, params, budget, mesh, bar

    def next_key(self) -> jax.Array:
        self.key, key = jax.random.split(self.key)
        return key

    def anneal(self, base: Mixture, schedule: jax.Array, v: jax.Array, steps: int) -> Chains:
        chains = _path.start_chains(self.next_key(), self.params, base, schedule, v)
        path = _path.Path(self.params, base, steps, self.budget.flips_per_step)
        step = Partial(_path.step, path)
        if self.mesh is None:
            return run(step, chains, steps, self.bar)
        return run_chains(self.mesh, step, chains, steps, self.bar)

    def search(self, rows: jax.Array | None) -> Sightings:
        params, budget = self.params, self.budget
        schedule, v = _modes.search_starts(self.next_key(), params, rows, budget.num_chains)
        uniform = _modes.broad_base(params, jnp.full(sum(params.weights.shape), 0.5, v.dtype))
        return _modes.sight(params, self.anneal(uniform, schedule, v, budget.search_steps).visible)

    def estimate(self, rows: jax.Array | None, mean: jax.Array | None) -> tuple[jax.Array, ...]:
        """The last states of the forward chains, and then the arguments of `judge`."""
        params, count, half = self.params, self.budget.num_chains, self.budget.num_chains // 2
        # Reverse chains start from a search of their own, to which the base was not fitted.
        found = self.search(None if rows is None else rows[:half])
        held_out = self.search(None if rows is None else rows[half:count])
        shares = _first_shares(found)
        mean = dot(shares, found.means) if mean is None else mean
        base = _modes.broad_base(params, mean)
        schedule = 1 - jnp.linspace(1, 0, STAGES + 1, dtype=mean.dtype) ** 2
        # The last two parts hold places for the pilots, so that no shape changes.
        seen = _modes.pool(held_out, found, found, found)
        shares = jnp.pad(shares, (count, 2 * count))
        log_z = jnp.array(-jnp.inf, mean.dtype)
        for slot in (2 * count, 3 * count):
            pilot = self.anneal(
                base, jnp.tile(schedule, (count, 1)), found.visible, self.budget.pilot_steps
            )
            seen, shares, mean, log_z, schedule = _learn(
                params, pilot, slot, seen, shares, mean, log_z, schedule
            )
            peaks = _modes.find_peaks(seen)
            base = _modes.fit_base(self.next_key(), params, seen, shares, mean, peaks, log_z)

        schedules, v, start_bounds = _final_starts(self.next_key(), schedule, held_out, peaks)
        chains = self.anneal(base, schedules, v, self.budget.final_steps)
        return _evidence(params, chains, start_bounds, peaks, log_z)


@jax.jit
def _first_shares(found: Sightings) -> jax.Array:
    return (1 / len(found.bounds) + _modes.tempered_shares(found.bounds, 0.25)) / 2


@jax.jit
def _learn(
    params: RBM,
    pilot: Chains,
    slot: int,
    seen: Sightings,
    shares: jax.Array,
    mean: jax.Array,
    log_z: jax.Array,
    schedule: jax.Array,
) -> tuple[Sightings, jax.Array, jax.Array, jax.Array, jax.Array]:
    """Moves what is known of the model toward a pilot's weighted last states."""
    log_weights = pilot.gains.sum(1)
    new, new_shares = _modes.sight(params, pilot.visible), _modes.tempered_shares(log_weights, 0.3)
    return (
        jax.tree.map(
            lambda old, part: lax.dynamic_update_slice_in_dim(old, part, slot, 0), seen, new
        ),
        lax.dynamic_update_slice_in_dim(0.3 * shares, 0.7 * new_shares, slot, 0),
        0.6 * mean + 0.4 * dot(new_shares, new.means),
        jnp.maximum(log_z, logmeanexp(log_weights)),
        _path.adapt_schedule(schedule, pilot.gains, new_shares),
    )


@jax.jit
def _final_starts(
    key: jax.Array, schedule: jax.Array, held_out: Sightings, peaks: Sightings
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Reverse chains come first: from the best peaks, then from the better half of a search."""
    count = len(held_out.bounds)
    better = jnp.argsort(-held_out.bounds)[: count // 2]
    chosen = jax.random.permutation(key, better)[: count // 8 + 4]
    starts = _modes.pool(
        jax.tree.map(lambda field: field[:_PEAKS_IN_REVERSE], peaks),
        jax.tree.map(lambda field: field[chosen], held_out),
    )
    num_reverse = len(starts.bounds)
    backwards = jnp.arange(count)[:, None] < num_reverse
    schedules = jnp.where(backwards, schedule[None, ::-1], schedule[None])
    return schedules, held_out.visible.at[:num_reverse].set(starts.visible), starts.bounds


@jax.jit
def _evidence(
    params: RBM, chains: Chains, start_bounds: jax.Array, peaks: Sightings, pilot_log_z: jax.Array
) -> tuple[jax.Array, ...]:
    num_reverse = len(start_bounds)
    reverse, forward = jnp.split(chains.gains.sum(1), [num_reverse])
    v = chains.visible[num_reverse:]
    # A start counts only if it is about as good as the states where forward chains end.
    bounds, shares = _modes.sight(params, v).bounds, _modes.tempered_shares(forward, 0.3)
    at_peak = jnp.arange(num_reverse) < _PEAKS_IN_REVERSE
    typical = ~at_peak & _modes.plausible(start_bounds, bounds, shares, 2)
    heavy = _modes.plausible(start_bounds, bounds, shares, 0)
    lower_bound = jnp.maximum(peaks.bounds[0], pilot_log_z - _PILOT_SLACK)
    return v, forward, -reverse, typical, heavy, lower_bound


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

    It searches for modes, fits a base distribution and a schedule in two pilot runs, and then
    anneals. Some chains run backwards, to expose modes that the others miss. No diagnostic can see
    a heavy mode that neither the search, the data nor the annealing reaches.

    Args:
        key: A JAX random key.
        params: The model.
        data: Rows that the model is meant to fit, shaped `(N, V)`. They make the estimate better
            and the check stricter.
        num_sweeps: The Gibbs sweeps of all chains together, at least 1,000. Once the estimate is
            reliable, four times the sweeps halve its error.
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
    check_mesh(mesh)
    key, params = check_key(key), check_params(replicated(params))
    num_sweeps = check_count(num_sweeps, "num_sweeps", minimum=_LEAST_SWEEPS)
    num_visible, num_hidden = params.weights.shape
    budget = _divide(num_sweeps, *sorted(params.weights.shape))
    params, flips = flip_saturated(params)
    rows_key, key = jax.random.split(key)
    swapped = num_visible < num_hidden
    fixed = with_finite_biases(lax.stop_gradient(params))

    rows = mean = None
    valid = jnp.array(True)
    if data is None:
        check_no_row_options(sample_weight, observed)
    else:
        checked = lax.stop_gradient(check_data(data, num_visible, sample_weight, observed))
        count = max(budget.num_chains, min(_ROWS_FOR_HIDDEN_MEANS, num_sweeps // 50))
        rows, visible_mean = _draw_rows(rows_key, checked, flips.visible, count)
        hidden = sigmoid(hidden_input(fixed, rows))
        means = [visible_mean, hidden.mean(0)]
        rows, means = (hidden, means[::-1]) if swapped else (rows, means)
        mean, valid = jnp.concatenate(means), checked.valid
    if swapped:
        params, fixed = swap_layers(params), swap_layers(fixed)

    steps = 2 * (budget.search_steps + budget.pilot_steps) + budget.final_steps
    with Progress("Annealing", steps, progress) as bar:
        v, forward, reverse, typical, heavy, bound = _Annealer(
            key, fixed, budget, mesh, bar
        ).estimate(rows, mean)
    forward = nan_unless(valid, with_gradient(forward, params, v))
    return judge(forward, reverse, typical, heavy, bound, flips.offset)
