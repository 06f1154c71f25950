"""Low states of a model of any size: annealing, tabu search, and the best states' neighbours."""

import jax
import numpy as np

from jrbm.ising.annealing import chains, pilot, tabu
from jrbm.ising.annealing.path import start_at, start_at_random
from jrbm.ising.model import Ising, check_ising, working_dtype
from jrbm.ising.questions import LowestStates, energy
from jrbm.ising.states import as_spins, check_states, in_own_values
from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.weights import at_temperature
from jrbm.mcmc.annealing import schedules
from jrbm.mcmc.budget import MAX_SWEEPS
from jrbm.runtime import random
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import check_count
from jrbm.runtime.compiling import is_traced
from jrbm.runtime.loops import Progress
from jrbm.runtime.machine import check_memory

# The default budget has so many sweeps for each spin, within a limit on the work of all, but no
# fewer than a full group of chains needs to cool.
_SWEEPS_PER_SPIN = 4000
_MAX_DEFAULT_WORK = 1.5e9
_MIN_DEFAULT_SWEEPS = 64_000
# A chain gets about so many steps for each spin. The rest of the budget goes into more chains.
_STEPS_PER_SPIN = 4
_MIN_STEPS = 250
_MAX_CHAINS = 4096
# Resampling finds lower states in a glass. This share of the chains is left out of it, since the
# lowest state may lie in a valley that looks poor while it is warm.
_KEPT_SHARE = 0.25
# At the last β, a coefficient of this rank among the weakest has this size.
_WEAK_QUANTILE = 0.1
_COLD_COEFFICIENT = 3
# A coefficient that is larger than this at the last β is a hard constraint either way.
_MAX_COEFFICIENT = 1e12
# Chains from given states begin at this time of the schedule, and so keep much of them.
_REHEATING_TIME = 0.6
# Tabu search gets so many walkers. It may do as much work as the sweeps and this much more, in at
# most so many steps for each spin. It takes this share of them even if it finds nothing.
_NUM_WALKERS = 32
_SPARE_TABU_WORK = 5e8
_MAX_TABU_STEPS = 160
_MIN_TABU_SHARE = 1 / 16
# Neighbours are tried for so many rounds after there are enough states.
_NUM_ROUNDS = 16
_BYTES_PER_RESULT_SPIN = 64
_SPINS_AT_ONCE = 2**21


def estimate_lowest(
    key: jax.Array,
    model: Ising,
    k: int = 1,
    *,
    num_sweeps: int | None = None,
    initial_states: ArrayLike | None = None,
    progress: bool | None = None,
) -> LowestStates:
    """The `k` lowest distinct states that a search finds, in a model of any size.

    It anneals on a schedule that it fits to the model, and goes on from the best states by tabu
    search in float64. Nothing proves that no state is lower. The model must be concrete.

    Args:
        key: A JAX random key.
        model: The model.
        k: How many states to return. If the model has fewer, all are returned.
        num_sweeps: The sweeps of all chains together. The default grows with the model, up to the
            work of a few seconds.
        initial_states: One or more states to search near as well, as `energy` takes them. The
            result is never worse than they are.
        progress: As in `log_partition`.

    Examples:
        >>> import jax
        >>> from jrbm import ising
        >>> ring = ising.Ising(-1, edges=[(i, (i + 1) % 51) for i in range(51)])
        >>> print(ising.estimate_lowest(jax.random.key(0), ring, k=2).energies)
        [-49. -49.]
    """
    seed = random.seed_from(key)
    model = check_ising(model)
    k = min(check_count(k, "k"), 2**model.num_spins)
    given = np.zeros((0, model.num_spins)) if initial_states is None else initial_states
    given, _ = check_states(model, given, "initial_states")
    if is_traced(seed, model, given):
        raise ValueError(
            "estimate_lowest cannot be traced, since it works in NumPy's float64. Call it outside "
            "jit, vmap and grad."
        )
    num_bytes = _BYTES_PER_RESULT_SPIN * max(k, _NUM_WALKERS) * model.num_spins
    check_memory(num_bytes, f"A search for k={k:,}", "Ask for fewer states, or use fewer spins.")
    form = _at_last_beta(SpinForm.of(at_temperature(model, 1.0)[0]))
    if num_sweeps is None:
        affordable = _MAX_DEFAULT_WORK / chains.work_of_sweep(form)
        num_sweeps = int(
            max(min(_SWEEPS_PER_SPIN * form.num_spins, affordable), _MIN_DEFAULT_SWEEPS)
        )
    num_sweeps = check_count(num_sweeps, "num_sweeps", maximum=MAX_SWEEPS)
    given = np.asarray(as_spins(given))

    with Progress("Annealing", num_sweeps, progress) as bar:
        annealed = _anneal(seed, form, given, num_sweeps, bar)
        bar.reach(num_sweeps)
    starts = np.vstack([annealed, _best_distinct(form, given, max(k, _NUM_WALKERS))])
    walked = _walk(np.random.default_rng(np.asarray(seed)), form, starts, k, num_sweeps)
    found = _with_neighbours(form, np.vstack([starts, walked, -walked]), k)

    states = np.asarray(in_own_values(model, found), working_dtype(model))
    energies = np.asarray(energy(model, states))
    order = np.argsort(energies, stable=True)
    return LowestStates(states[order], energies[order])


def _at_last_beta(form: SpinForm) -> SpinForm:
    """Scales a form by a power of 2, which changes no digit, until even weak terms are frozen."""
    sizes = np.abs(np.append(form.couplings, form.fields))
    if not sizes.any():
        return form
    # Rounding leaves specks where terms cancel, as in the fields of a QUBO. They set no scale.
    is_field = np.arange(len(sizes)) >= len(form.couplings)
    specks = 1e-6 * form.sum_at_spins(np.abs(form.couplings))
    counts = (sizes > 0) & ~(is_field & (sizes < np.pad(specks, (len(form.couplings), 0))))
    weak = np.quantile(sizes[counts], _WEAK_QUANTILE, method="lower")
    exponent = int(np.ceil(np.log2(_COLD_COEFFICIENT) - np.log2(weak)))
    # Sums of the largest must still fit in float64.
    exponent = min(exponent, np.finfo(np.float64).maxexp // 2 - int(np.frexp(sizes.max())[1]))
    return jax.tree.map(lambda leaf: np.ldexp(leaf, exponent), form)


def _anneal(
    seed: Array, form: SpinForm, given: np.ndarray, num_sweeps: int, bar: Progress
) -> np.ndarray:
    """Returns the best distinct states at which chains end, as rows."""
    swept = jax.tree.map(lambda leaf: np.clip(leaf, -_MAX_COEFFICIENT, _MAX_COEFFICIENT), form)
    swept = swept.astype(np.float32)
    steps_wanted = max(_MIN_STEPS, _STEPS_PER_SPIN * form.num_spins)
    num_chains = int(np.clip(num_sweeps // steps_wanted, chains.FULL_GROUP * 2, _MAX_CHAINS))
    num_chains = 1 << (num_chains.bit_length() - 1)
    pilot_size = pilot.PilotSize.of(num_sweeps, num_chains)
    num_runs = 2 if len(given) else 1
    num_steps = max(1, (num_sweeps - pilot_size.num_sweeps) // (num_runs * num_chains))

    annealer = chains.make_annealer(seed, bar, num_chains, pilot_size.num_chains)
    path, schedule, _, pilot_ends = pilot.run_pilot(annealer, swept, pilot_size)
    runs = [(schedule, start_at_random(annealer, path, num_chains, schedule.dtype))]
    if len(given):
        best_given = _best_distinct(form, given, num_chains)
        repeated = best_given[np.arange(num_chains) % len(best_given)]
        cold_part = schedules.part(schedule, _REHEATING_TIME, 1)
        runs.append((cold_part, start_at(annealer, path, repeated, schedule.dtype)))

    ends = [pilot_ends]
    num_kept = int(_KEPT_SHARE * num_chains)
    for betas, particles in runs:
        ends.append(annealer.run_with_resampling(path, betas, particles, num_steps, num_kept).state)
    return _best_distinct(form, np.hstack(ends)[: form.num_spins].T, _NUM_WALKERS)


def _walk(
    rng: np.random.Generator, form: SpinForm, starts: np.ndarray, k: int, num_sweeps: int
) -> np.ndarray:
    """Returns the `k` best states that tabu search visits, from the best of `starts`."""
    best = _best_distinct(form, starts, _NUM_WALKERS)
    repeated = best[np.arange(_NUM_WALKERS) % len(best)]
    work = num_sweeps * chains.work_of_sweep(form) + _SPARE_TABU_WORK
    max_steps = min(tabu.count_steps(form, _NUM_WALKERS, work), _MAX_TABU_STEPS * form.num_spins)
    min_steps = max(1, int(_MIN_TABU_SHARE * max_steps))
    return tabu.walk(rng, form, repeated, min_steps, max_steps).best_distinct(k)


def _with_neighbours(form: SpinForm, states: np.ndarray, k: int) -> np.ndarray:
    """Returns the `k` best of some states and of those that a few flips lead to."""
    best = _best_distinct(form, states, k)
    rounds_left = _NUM_ROUNDS
    while rounds_left:
        log_weights, losses = tabu.flip_losses(form, best)
        after_flip = (log_weights[:, None] - losses).ravel()
        to_beat = log_weights.min() if len(best) == k else -np.inf
        # Some of these lead to states that are among the best already, and many to the same one.
        moves = np.flatnonzero(after_flip > to_beat)
        moves = moves[np.argsort(-after_flip[moves], stable=True)]
        rows, spins = np.divmod(moves, form.num_spins)
        neighbours = _first_new(best, rows, spins, k)
        if not len(neighbours):
            break
        rounds_left -= len(best) == k
        best = _best_distinct(form, np.vstack([best, neighbours]), k)
    return best


def _first_new(states: np.ndarray, rows: np.ndarray, spins: np.ndarray, count: int) -> np.ndarray:
    """Flips one spin in each of some rows, and returns the first results that `states` lacks."""
    words = tabu.hash_words(states.shape[1])
    known = tabu.hashes_of(states)
    hashes = known[rows] ^ words[spins]
    _, first = np.unique(hashes, return_index=True)
    chosen = np.sort(first[~np.isin(hashes[first], known)])[:count]
    neighbours = states[rows[chosen]]
    neighbours[np.arange(len(chosen)), spins[chosen]] *= -1
    return neighbours


def _best_distinct(form: SpinForm, states: np.ndarray, count: int) -> np.ndarray:
    """Returns up to so many of the best rows, each once, with the best first."""
    _, rows = np.unique(tabu.hashes_of(states), return_index=True)
    batches = np.array_split(rows, 1 + len(rows) * form.num_spins // _SPINS_AT_ONCE)
    log_weights = np.concatenate([tabu.flip_losses(form, states[batch])[0] for batch in batches])
    return states[rows[np.argsort(-log_weights, stable=True)[:count]]]
