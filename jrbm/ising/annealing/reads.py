"""Plain simulated annealing: independent chains on a schedule that the caller gives.

dimod calls the last state of such a chain a *read*.
"""

import dataclasses
import math
from typing import ClassVar

import jax
import numpy as np
from jax import lax

from jrbm.ising.annealing import tabu
from jrbm.ising.annealing.chains import make_annealer, padded_chains, work_of_sweep
from jrbm.ising.annealing.path import start_at
from jrbm.ising.sweeps.flips import FlipRule
from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.sweeps.rows import RowSweep
from jrbm.ising.sweeps.sweep import Sweep
from jrbm.mcmc.annealing.path import Step
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.loops import Progress

# At the coldest β of the default range, a sweep excites some spin with about this probability.
_LAST_EXCITATION = 0.01
# A schedule with so many pieces stands in for a smooth one, so that all lengths share one program.
_NUM_PIECES = 1024
# Tabu search takes enough steps to swap a few variables, or does this much work if that is more.
_MIN_TABU_STEPS = 8
_MIN_TABU_WORK = 2e6
# While it pays, it goes on until it has done as much work as the sweeps, and this much more.
_SPARE_TABU_WORK = 1e8
_TABU_SPINS_AT_ONCE = 2**20
# Beyond this, a coefficient or a β decides every flip that it enters. Their product fits float32.
_MAX_FACTOR = 1e15


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReadPath:
    """A `Path` that only sweeps. Its chains gain no weight.

    Attributes:
        sweep: The model's sweep.
        is_heat_bath: Whether flips follow the heat bath, and not Metropolis's rule.
        order_seed: With one, each visit of a sweep goes to a random spin.
    """

    chain_axis: ClassVar[int] = -1
    sweep: Sweep
    is_heat_bath: Scalar
    order_seed: Array | None

    def start(self, seeds: Array, states: Array, is_from_base: Array) -> Array:
        return self.sweep.start(seeds, states, is_from_base)

    def move(self, step: Step, state: Array) -> tuple[Array, Array]:
        rule = FlipRule.of(step.seeds, step.after, is_heat_bath=self.is_heat_bath)
        no_gain = xp.zeros_like(step.after)
        if self.order_seed is None:
            return self.sweep.apply(state, rule), no_gain

        by_rows = self.sweep.on_cpu
        assert isinstance(by_rows, RowSweep)
        seeds = random.spawn(random.fold(self.order_seed, step.number), len(state))
        rows = random.integers(seeds, by_rows.num_spins)

        def visit(number: Array, spins: Array) -> Array:
            return by_rows.update(spins, rows[number], rule, number=number)

        return lax.fori_loop(np.int32(0), by_rows.num_spins, visit, state), no_gain

    def states(self, state: Array) -> Array:
        """Returns a row for each chain. It ends with the padding."""
        return state.T

    def terms_per_move(self, num_chains: int) -> float:
        """A sweep has no form in NumPy."""
        return math.inf


def default_beta_range(form: SpinForm) -> tuple[float, float]:
    """Returns the range that dwave-samplers chooses.

    At its start, any flip is accepted at least half the time. At its end, even the spins on the
    weakest edge or field are seldom excited.
    """
    couplings = np.abs(form.couplings)
    fields = np.abs(form.fields)
    if not (couplings.any() or fields.any()):
        return 0.1, 1.0
    strongest = (fields + form.sum_at_spins(couplings)).max()
    weakest = min(values[values > 0].min(initial=np.inf) for values in (couplings, fields))
    weak_spins = np.union1d(form.edges[couplings == weakest], np.flatnonzero(fields == weakest))
    coldest = math.log(len(weak_spins) / _LAST_EXCITATION) / (2 * weakest)
    return float(math.log(2) / (2 * strongest)), float(coldest)


def spaced_schedule(
    first: float, last: float, num_betas: int, sweeps_per_beta: int, *, is_linear: bool
) -> np.ndarray:
    """Returns the schedule of so many β, spaced linearly or geometrically. A single β is `last`."""

    def betas_at(times: np.ndarray) -> np.ndarray:
        return first + (last - first) * times if is_linear else first * (last / first) ** times

    if num_betas > 1 and sweeps_per_beta == 1:
        # A schedule begins one step before its first sweep.
        return betas_at(np.linspace(-1 / (num_betas - 1), 1, _NUM_PIECES + 1))
    times = np.linspace(1, 0, num_betas)[::-1]
    return exact_schedule(betas_at(times).repeat(sweeps_per_beta))


def exact_schedule(betas: np.ndarray) -> np.ndarray:
    """Returns the schedule on which the sweeps have those β, one each."""
    return np.append(0.0, betas)


def run_reads(
    rng: np.random.Generator,
    form: SpinForm,
    starts: np.ndarray,
    schedule: np.ndarray,
    num_sweeps: int,
    bar: Progress,
    *,
    is_heat_bath: bool,
    is_order_random: bool,
) -> np.ndarray:
    """Takes a chain from each row of `starts` through a schedule, and returns their last states."""
    num_reads = len(starts)
    num_chains = padded_chains(num_reads)
    seed, order_seed = rng.integers(2**32, size=(2, 2), dtype=np.uint32)
    form, schedule = _in_float32(form, schedule)
    sweep = Sweep.by_rows(form) if is_order_random else Sweep.of(form)
    path = ReadPath(sweep, np.bool_(is_heat_bath), order_seed if is_order_random else None)
    annealer = make_annealer(seed, bar, num_chains)
    padded = np.pad(starts, ((0, num_chains - num_reads), (0, 0)), constant_values=1)
    particles = start_at(annealer, path, padded, schedule.dtype)
    particles = annealer.run(path, schedule, particles, num_sweeps)
    return np.ascontiguousarray(path.states(particles.state)[:num_reads, : form.num_spins])


def _in_float32(form: SpinForm, schedule: np.ndarray) -> tuple[SpinForm, np.ndarray]:
    """Moves a power of 2 from the coefficients to β, so that float32 holds both at any scale."""
    sizes = np.abs(np.append(form.couplings, form.fields))
    _, exponent = np.frexp(np.median(sizes[sizes > 0]) if sizes.any() else 1)

    def shift(values: Array, bits: int) -> np.ndarray:
        shifted = np.ldexp(np.asarray(values), bits)
        return np.clip(shifted, -_MAX_FACTOR, _MAX_FACTOR).astype(np.float32)

    return jax.tree.map(lambda leaf: shift(leaf, -exponent), form), shift(schedule, exponent)


def polish(
    rng: np.random.Generator, form: SpinForm, reads: np.ndarray, num_sweeps: int
) -> np.ndarray:
    """Returns, for each read of so many sweeps, the best state of a short tabu search from it."""
    min_steps = max(_MIN_TABU_STEPS, tabu.count_steps(form, len(reads), _MIN_TABU_WORK))
    max_work = num_sweeps * len(reads) * work_of_sweep(form) + _SPARE_TABU_WORK
    max_steps = min(num_sweeps, tabu.count_steps(form, len(reads), max_work))
    batches = np.array_split(reads, min(len(reads), math.ceil(reads.size / _TABU_SPINS_AT_ONCE)))
    walks = (tabu.walk(rng, form, batch, min_steps, max_steps) for batch in batches)
    return np.vstack([walk.best_of_each() for walk in walks])
