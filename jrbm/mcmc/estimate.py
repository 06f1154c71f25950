"""An estimate of log Z at any size, in four parts:

1. Two searches look for the model's modes (modes.py).
2. Three pilot runs choose a base distribution and a schedule (pilots.py).
3. Sequential Monte Carlo anneals from that base, while a few chains run in reverse (smc.py).
4. The weights give the estimate, and the reverse chains its verdict (diagnostics.py).
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jrbm.mcmc import bases, importance, modes, pilots, schedules, tempered
from jrbm.mcmc.diagnostics import NUM_REVERSE_PEAKS, Estimate, Run, diagnose
from jrbm.mcmc.modes import MeanFields, Survey
from jrbm.mcmc.smc import Annealer, Chains
from jrbm.model.centring import CentredModel, recentre, with_finite_biases
from jrbm.model.checks import check_params
from jrbm.model.data import Dataset, check_optional_dataset, column_means
from jrbm.model.energies import hidden_means
from jrbm.model.rbm import RBM, prefers_visible, swap_layers
from jrbm.runtime import meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import check_count, nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.loops import Progress
from jrbm.runtime.maths import dot, softmax
from jrbm.runtime.public import public_function

_LEAST_SWEEPS = 1000
_MOST_SWEEPS = 10**12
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
_OVERHEAD_PER_CHAIN = 9
# The data's hidden means are taken over at most so many rows.
_MOST_ROWS = 1024
# Single flips pay where a few hidden units each drive many visible ones, given a fair budget.
_FLIPS_PER_STEP = 4
_MOST_HIDDEN_FOR_FLIPS = 64
_LEAST_FAN_OUT_FOR_FLIPS = 6
_LEAST_SWEEPS_FOR_FLIPS = 30_000
# By Markov's inequality, a pilot's estimate is this many nats too high less than once in fifty.
_PILOT_SLACK = 4.0
# A typical start's bound is at most so many standard deviations below those of the forward chains.
_TYPICAL_DEVIATIONS = 2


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
            better and the check stricter. For a model with a schema, pass the states and the mask
            from `schema.encode`.
        num_sweeps: The Gibbs sweeps of all chains together, at least 1,000. Once the estimate is
            reliable, four times the sweeps halve its error. Until then it suggests a budget.
        mesh: Devices to share the chains among, on one host or many.
        sample_weight: A weight for each row of `data`.
        observed: A mask that is False at the holes of `data`.
        progress: As in `log_partition`.

    Returns:
        An `Estimate`, with the value, its standard error and the verdict.

    Examples:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> estimate = jrbm.estimate_log_partition(jax.random.key(0), model, num_sweeps=20_000)
        >>> print(estimate.reliable, abs(estimate.log_z - 3.6541) < 0.02)
        True True
    """
    meshes.check_mesh(mesh)
    data_seed, annealing_seed = random.spawn(random.seed_from(key), 2)
    params = check_params(params)
    num_sweeps = check_count(num_sweeps, "num_sweeps", minimum=_LEAST_SWEEPS, maximum=_MOST_SWEEPS)
    dataset = check_optional_dataset(params, data, sample_weight, observed)
    has_data = dataset is not None

    inputs = (annealing_seed, params, dataset)
    centred = meshes.from_first_host(mesh, inputs, recentre(params))
    # Single flips and the search work best with the smaller layer as the hidden one.
    is_binary = params.layer.layout.is_binary and params.hidden_layer.layout.is_binary
    is_swapped = is_binary and prefers_visible(params)
    model = swap_layers(centred.params) if is_swapped else centred.params
    budget = _divide_budget(num_sweeps, model, has_data)
    sample = None
    if dataset is not None:
        sample = _sample_data(data_seed, dataset, centred, budget.num_rows, is_swapped)

    with Progress("Annealing", budget.total_steps, progress) as bar:
        annealer = Annealer(
            seed=annealing_seed,
            params=tempered.as_constant(model),
            num_chains=budget.num_chains,
            flips_per_step=budget.flips_per_step,
            mesh=mesh,
            bar=bar,
        )
        run, last_states = _make_runs(annealer, budget, sample)
    run, last_states = meshes.from_first_host(mesh, None, (run, last_states))

    forward = importance.with_gradient(run.forward, model, last_states)
    if dataset is not None:
        forward = nan_unless(dataset.valid, forward)
    return diagnose(run._replace(forward=forward), centred.offset, float(num_sweeps), has_data)


class _Budget(NamedTuple):
    """How the sweeps of one estimate are spent.

    Attributes:
        num_chains: The chains in each run, a multiple of 16.
        num_rows: The rows to draw from the data, at least one for each chain.
        flips_per_step: How many single hidden units each step tries to flip.
        search_steps: The steps of each of the two searches.
        pilot_steps: The steps of each pilot.
        final_steps: The steps of the long run.
    """

    num_chains: int
    num_rows: int
    flips_per_step: int
    search_steps: int
    pilot_steps: int
    final_steps: int

    @property
    def total_steps(self) -> int:
        """The steps of all runs together."""
        return 2 * self.search_steps + pilots.NUM_PILOTS * self.pilot_steps + self.final_steps


def _divide_budget(num_sweeps: int, params: RBM, has_data: bool) -> _Budget:
    """Divides `num_sweeps` among the chains and the runs."""
    surplus = 1.0
    if not has_data:
        surplus = min(max(1, num_sweeps / _FEW_CHAINS_UP_TO), 10)
    growth = num_sweeps**0.25 * surplus**0.2
    num_chains = 16 * math.ceil(_CHAINS_FACTOR * growth / 16)
    rows_for_means = min(_MOST_ROWS, num_sweeps // 50)
    flips_per_step = _FLIPS_PER_STEP if _flips_pay(num_sweeps, params) else 0

    overhead = _OVERHEAD_PER_CHAIN * num_chains + rows_for_means
    # Two flips are charged as one sweep.
    sweeps_per_step = num_chains * (1 + flips_per_step // 2)
    num_steps = (num_sweeps - overhead) // sweeps_per_step
    discounted_steps = num_steps * min(1, (_FULL_SHARES_UP_TO / num_sweeps) ** 0.25)
    search_steps = max(1, int(_SEARCH_SHARE * discounted_steps))
    pilot_steps = max(1, int(_PILOT_SHARE * discounted_steps))
    return _Budget(
        num_chains=num_chains,
        num_rows=max(num_chains, rows_for_means),
        flips_per_step=flips_per_step,
        search_steps=search_steps,
        pilot_steps=pilot_steps,
        final_steps=num_steps - 2 * search_steps - pilots.NUM_PILOTS * pilot_steps,
    )


def _flips_pay(num_sweeps: int, params: RBM) -> bool:
    """Says whether flips of single hidden units are worth the sweeps that they cost."""
    num_visible, num_hidden = params.weights.shape
    return (
        params.hidden_layer.layout.is_binary
        and num_hidden <= _MOST_HIDDEN_FOR_FLIPS
        and num_visible >= _LEAST_FAN_OUT_FOR_FLIPS * num_hidden
        and num_sweeps >= _LEAST_SWEEPS_FOR_FLIPS
    )


class _DataSample(NamedTuple):
    """The data, as the model that is annealed sees it.

    Attributes:
        rows: The visible features of some random rows, with each hole at its column's mean.
        mean: The means of both layers side by side, shaped `(V + H,)`.
    """

    rows: Array
    mean: Array


@host_or_jit(static_argnums=(3, 4))
def _sample_data(
    seed: Array, dataset: Dataset, centred: CentredModel, num_rows: int, is_swapped: bool
) -> _DataSample:
    """Draws rows for the centred model. If its layers are swapped, they are hidden means."""
    dataset = xp.stop_gradient(dataset)
    centred = xp.stop_gradient(centred)
    params = with_finite_biases(centred.params)
    means = column_means(params.layer, dataset, params.weights.dtype)
    features = dataset.draw(seed, num_rows, params.layer, means)
    # The centred model's features are shifted, and `to_centred` converts to them.
    v = centred.visible.to_centred(features)
    h = hidden_means(params, v)
    visible_mean = centred.visible.to_centred(means)
    if is_swapped:
        return _DataSample(rows=h, mean=xp.concatenate([h.mean(0), visible_mean]))
    return _DataSample(rows=v, mean=xp.concatenate([visible_mean, h.mean(0)]))


def _make_runs(
    annealer: Annealer, budget: _Budget, sample: _DataSample | None
) -> tuple[Run, Array]:
    """Makes the searches, the pilots and the long run.

    It returns the summary of the long run, and the last states of its forward chains.
    """
    # Reverse chains start from a search of their own, to which the base was not fitted.
    searched = _search(annealer, budget.search_steps, sample, first_row=0)
    held_out = _search(annealer, budget.search_steps, sample, first_row=budget.num_chains // 2)
    data_mean = None if sample is None else sample.mean
    survey = modes.first_survey(searched, held_out, data_mean)
    route, survey = pilots.choose_route(annealer, survey, budget.pilot_steps)

    reverse_starts = _reverse_starts(annealer.next_seed(), survey.peaks, held_out)
    starts = schedules.both_ways(route.schedule, reverse_starts.visible, budget.num_chains)
    chains = annealer.anneal_with_resampling(route.base, starts, budget.final_steps)
    return _summarise(annealer.params, chains, reverse_starts.bounds, survey)


def _search(
    annealer: Annealer, num_steps: int, sample: _DataSample | None, first_row: int
) -> MeanFields:
    """Runs chains from varied starts, and returns the mean fields around their last states.

    With data, half of the chains start from its rows, beginning at `first_row`.
    """
    params = annealer.params
    rows = None
    if sample is not None:
        rows = sample.rows[first_row : first_row + annealer.num_chains // 2]
    starts = modes.search_starts(annealer.next_seed(), params, rows, annealer.num_chains)
    chains = annealer.anneal(bases.uniform_base(params), starts, num_steps)
    return modes.mean_fields(params, chains.visible)


@host_or_jit
def _reverse_starts(seed: Array, peaks: MeanFields, held_out: MeanFields) -> MeanFields:
    """Returns the best peaks, followed by a few at random from the better half of a search."""
    num_chains = len(held_out.bounds)
    better_half = xp.argsort(-held_out.bounds)[: num_chains // 2]
    shuffled = xp.argsort(random.uniform(seed, len(better_half), np.float32))
    num_chosen = num_chains // 16 + 4
    chosen = xp.rows_at(better_half, shuffled[:num_chosen])
    return modes.concatenate([peaks.first(NUM_REVERSE_PEAKS), held_out.take(chosen)])


@host_or_jit
def _summarise(
    params: RBM, chains: Chains, start_bounds: Array, survey: Survey
) -> tuple[Run, Array]:
    """Returns what the diagnostics need of the long run, and its forward chains' last states.

    `start_bounds` has the mean-field bound at the start of each reverse chain. Those come first.
    """
    num_reverse = len(start_bounds)
    forward = chains.log_weights[num_reverse:]
    last_states = chains.visible[num_reverse:]
    ancestors = np.arange(num_reverse, len(chains.family), dtype=np.int32)
    is_descendant = chains.family[None, num_reverse:] == ancestors[:, None]

    # A start counts only if it is about as good as the states where forward chains end.
    end_bounds = modes.mean_fields(params, last_states).bounds
    shares = importance.flattened_shares(forward)
    is_plausible = modes.is_plausible(start_bounds, end_bounds, shares, _TYPICAL_DEVIATIONS)
    is_peak = np.arange(num_reverse) < NUM_REVERSE_PEAKS
    run = Run(
        forward=forward,
        family_shares=dot(is_descendant.astype(forward.dtype), softmax(forward)),
        lineage_gains=chains.gains[num_reverse:].sum(1),
        reverse=-chains.log_weights[:num_reverse],
        start_bounds=start_bounds,
        is_typical=~is_peak & is_plausible,
        is_heavy=start_bounds >= dot(shares, end_bounds),
        lower_bound=xp.maximum(survey.peaks.bounds[0], survey.log_z - _PILOT_SLACK),
    )
    return run, last_states
