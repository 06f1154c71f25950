"""Samplers for dimod: one that returns a model's lowest states exactly, and one that anneals."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jrbm import ising
from jrbm.ising.annealing import chains, reads
from jrbm.ising.inputs import as_floats, is_mapping
from jrbm.ising.states import as_spins, in_own_values
from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.weights import at_temperature
from jrbm.runtime.checks import check_choice, check_count, import_extra
from jrbm.runtime.loops import Progress
from jrbm.runtime.machine import check_memory

dimod = import_extra("dimod", "dimod")

_SCHEDULE_TYPES = ("linear", "geometric", "custom")
_DEFAULT_SWEEPS = 1000
# An `interrupt_function` is asked after each batch of so many reads.
_READS_PER_BATCH = 128
# Energies are computed from a copy of the reads in float64.
_BYTES_PER_READ_SPIN = 24


class ExactSolver(dimod.Sampler):  # type: ignore[name-defined]
    """A `dimod.Sampler` that gives the lowest states of a binary quadratic model.

    Unlike `dimod.ExactSolver` it does not store every state, so it reaches dense models of about 40
    variables, and sparse ones of thousands.

    Examples:
        >>> from jrbm.dimod import ExactSolver
        >>> best = ExactSolver().sample_ising({"a": 1}, {("a", "b"): -2}).first
        >>> print(best.sample["b"], best.energy)
        -1 -3.0
    """

    @property
    def parameters(self) -> dict[str, list[str]]:
        """The keywords that `sample` takes, each with the properties that bear on it."""
        return {"num_reads": [], "max_units": [], "mesh": [], "progress": []}

    @property
    def properties(self) -> dict[str, Any]:
        """It has none."""
        return {}

    def sample(
        self,
        bqm: Any,
        num_reads: int = 1,
        *,
        max_units: int = 32,
        mesh: Mesh | None = None,
        progress: bool | None = None,
        **unknown: Any,
    ) -> Any:
        """Returns a `dimod.SampleSet` of the lowest states, all distinct and lowest first.

        Args:
            bqm: A `dimod.BinaryQuadraticModel`. One with no variables gives no samples.
            num_reads: How many states to return. If the model has fewer, all are returned.
            max_units: As in `jrbm.ising.log_partition`. So are `mesh` and `progress`.
            unknown: Other samplers' keywords are ignored with a warning, as dimod asks.
        """
        self.remove_unknown_kwargs(**unknown)
        k = check_count(num_reads, "num_reads")
        if isinstance(bqm, dimod.BinaryQuadraticModel) and not bqm.num_variables:
            return dimod.SampleSet.from_samples([], bqm.vartype, energy=[])
        model = ising.from_dimod(bqm)
        best = ising.lowest(model, k, max_units=max_units, mesh=mesh, progress=progress)
        samples = (best.states.astype(np.int8), model.labels)
        return dimod.SampleSet.from_samples(samples, bqm.vartype, energy=best.energies)


class AnnealingSampler(dimod.Sampler):  # type: ignore[name-defined]
    """A `dimod.Sampler` for simulated annealing, which takes D-Wave's arguments.

    It stands in for `dwave.samplers.SimulatedAnnealingSampler`. All reads run side by side, so 64
    of them take little longer than a few.

    Examples:
        >>> from jrbm.dimod import AnnealingSampler
        >>> samples = AnnealingSampler().sample_ising({"a": 1}, {("a", "b"): -2}, num_reads=10)
        >>> print(len(samples), samples.first.energy)
        10 -3.0
    """

    @property
    def parameters(self) -> dict[str, list[str]]:
        """The keywords that `sample` takes, each with the properties that bear on it."""
        return {
            "beta_range": [],
            "num_reads": [],
            "num_sweeps": [],
            "num_sweeps_per_beta": [],
            "beta_schedule_type": ["beta_schedule_options"],
            "seed": [],
            "interrupt_function": [],
            "beta_schedule": [],
            "initial_states": [],
            "initial_states_generator": [],
            "randomize_order": [],
            "proposal_acceptance_criteria": [],
            "progress": [],
        }

    @property
    def properties(self) -> dict[str, Any]:
        """The values that `beta_schedule_type` may have."""
        return {"beta_schedule_options": _SCHEDULE_TYPES}

    def sample(
        self,
        bqm: Any,
        beta_range: Sequence[float] | None = None,
        num_reads: int | None = None,
        num_sweeps: int | None = None,
        *,
        num_sweeps_per_beta: int = 1,
        beta_schedule_type: str = "geometric",
        seed: int | None = None,
        interrupt_function: Callable[[], bool] | None = None,
        beta_schedule: Sequence[float] | None = None,
        initial_states: Any = None,
        initial_states_generator: str = "random",
        randomize_order: bool = False,
        proposal_acceptance_criteria: str = "Metropolis",
        progress: bool | None = None,
        **unknown: Any,
    ) -> Any:
        """Returns a `dimod.SampleSet` with a row for each read. Its energies are in float64.

        If you give neither `beta_range` nor `beta_schedule`, each read ends with a short tabu
        search, which finds the cheap solutions of a QUBO with large penalties. If you give one, a
        read is the last state of its chain.

        Args:
            bqm: A `dimod.BinaryQuadraticModel`.
            beta_range: The first and the last inverse temperature. The default is D-Wave's.
            num_reads: The number of independent chains. The default is one for each initial state,
                or else 1.
            num_sweeps: The sweeps of each read, 1,000 by default.
            num_sweeps_per_beta: How many sweeps share each β. It must divide `num_sweeps`.
            beta_schedule_type: "geometric", "linear", or "custom" for `beta_schedule`.
            seed: A whole number from 0 on. With none, each call gives other reads.
            interrupt_function: It is called after each batch of reads. If it returns True, the
                reads so far are returned.
            beta_schedule: Each β of a custom schedule.
            initial_states: Where the chains start, as `dimod.as_samples` takes them.
            initial_states_generator: What starts the reads that have no initial state: "random",
                "tile" to repeat the given ones, or "none" for an error.
            randomize_order: Whether each update goes to a random spin, the same in all reads of a
                batch. Otherwise a sweep visits each spin once.
            proposal_acceptance_criteria: "Metropolis", or "Gibbs" for the heat bath.
            progress: As in `jrbm.ising.log_partition`.
            unknown: Other samplers' keywords are ignored with a warning, as dimod asks.
        """
        began = time.perf_counter_ns()
        self.remove_unknown_kwargs(**unknown)
        criterion = str(proposal_acceptance_criteria).capitalize()
        check_choice(criterion, "proposal_acceptance_criteria", ("Metropolis", "Gibbs"))
        if not (interrupt_function is None or callable(interrupt_function)):
            raise ValueError("interrupt_function must be a function that takes no arguments.")
        rng = np.random.default_rng(_check_optional_count(seed, "seed", minimum=0))
        num_reads = _check_optional_count(num_reads, "num_reads", minimum=1)
        if isinstance(bqm, dimod.BinaryQuadraticModel) and not bqm.num_variables:
            energies = [float(bqm.offset)] * (num_reads or 1)
            return dimod.SampleSet.from_samples([{}] * len(energies), bqm.vartype, energy=energies)

        model = ising.from_dimod(bqm)
        form = SpinForm.of(at_temperature(model, 1.0)[0])
        schedule = _read_schedule(
            form, beta_schedule_type, beta_range, beta_schedule, num_sweeps, num_sweeps_per_beta
        )
        given = _read_initial_states(model, initial_states)
        starts = _starts_of_reads(rng, given, num_reads, initial_states_generator)
        batch_size = len(starts) if interrupt_function is None else _READS_PER_BATCH
        total_sweeps = chains.padded_chains(len(starts)) * schedule.num_sweeps

        prepared = time.perf_counter_ns()
        batches = []
        with Progress("Annealing", total_sweeps, progress) as bar:
            for first in range(0, len(starts), batch_size):
                spins = reads.run_reads(
                    rng,
                    form,
                    starts[first : first + batch_size],
                    schedule.betas,
                    schedule.num_sweeps,
                    bar,
                    is_heat_bath=criterion == "Gibbs",
                    is_order_random=bool(randomize_order),
                )
                if beta_range is None and beta_schedule is None:
                    spins = reads.polish(rng, form, spins, schedule.num_sweeps)
                batches.append(spins)
                if interrupt_function is not None and interrupt_function():
                    break

        sampled = time.perf_counter_ns()
        states = in_own_values(model, np.vstack(batches))
        samples = dimod.SampleSet.from_samples(
            (states, model.labels), bqm.vartype, energy=ising.energy(model, states)
        )
        timing = {
            "preprocessing_ns": prepared - began,
            "sampling_ns": sampled - prepared,
            "postprocessing_ns": time.perf_counter_ns() - sampled,
        }
        samples.info.update(
            beta_range=schedule.beta_range, beta_schedule_type=beta_schedule_type, timing=timing
        )
        return samples


def _read_initial_states(model: ising.Ising, initial_states: Any) -> np.ndarray:
    """Returns states of either vartype as rows of spins, in the order of the model's labels."""
    if initial_states is None:
        return np.zeros((0, model.num_spins), np.int8)
    # dimod itself mixes up the values of dictionaries whose keys are in different orders.
    has_mappings = isinstance(initial_states, list) and any(map(is_mapping, initial_states))
    blocks = []
    for part in initial_states if has_mappings else [initial_states]:
        values, labels = dimod.as_samples(part)
        column_of = {label: column for column, label in enumerate(labels)}
        if column_of.keys() != set(model.labels or ()):
            raise ValueError(
                "initial_states must give a value to each variable of bqm, and no other."
            )
        if not (np.isin(values, (-1, 1)).all() or np.isin(values, (0, 1)).all()):
            raise ValueError("The values of initial_states must be -1 and 1, or 0 and 1.")
        blocks.append(values[:, [column_of[label] for label in model.labels or ()]])
    return np.asarray(as_spins(np.vstack(blocks)))


def _starts_of_reads(
    rng: np.random.Generator, given: np.ndarray, num_reads: int | None, generator: str
) -> np.ndarray:
    """Returns the first state of each read: those that are given, and then the generator's."""
    check_choice(generator, "initial_states_generator", ("none", "tile", "random"))
    num_given, num_spins = given.shape
    count = num_reads or num_given or 1
    num_bytes = _BYTES_PER_READ_SPIN * chains.padded_chains(count) * num_spins
    check_memory(num_bytes, f"num_reads={count:,}", "Ask for fewer at a time.")
    if count <= num_given:
        return given[:count]
    if generator == "random":
        bits = rng.integers(2, size=(count - num_given, num_spins), dtype=np.int8)
        return np.vstack([given, as_spins(bits)])
    if generator == "none" or num_given == 0:
        raise ValueError(
            f"{num_given} initial states are insufficient for {count} reads. Give more, or pass "
            'initial_states_generator="random".'
        )
    return given[np.arange(count) % num_given]


class _Schedule(NamedTuple):
    betas: np.ndarray
    num_sweeps: int
    beta_range: list[float]


def _check_optional_count(value: object, name: str, *, minimum: int) -> int | None:
    return None if value is None else check_count(value, name, minimum=minimum, maximum=math.inf)


def _read_betas(values: Sequence[float], name: str) -> np.ndarray:
    betas = np.asarray(as_floats(values, name), np.float64)
    if betas.ndim != 1 or (betas < 0).any():
        raise ValueError(f"{name} must be a list of inverse temperatures, none of them negative.")
    return betas


def _read_schedule(
    form: SpinForm,
    kind: str,
    beta_range: Sequence[float] | None,
    beta_schedule: Sequence[float] | None,
    num_sweeps: int | None,
    sweeps_per_beta: int,
) -> _Schedule:
    """Checks the arguments of `sample` that set the schedule."""
    check_choice(kind, "beta_schedule_type", _SCHEDULE_TYPES)
    sweeps_per_beta = check_count(sweeps_per_beta, "num_sweeps_per_beta")
    if (kind == "custom") != (beta_schedule is not None):
        raise ValueError('beta_schedule and beta_schedule_type="custom" must be passed together.')
    ends = None if beta_range is None else _read_betas(beta_range, "beta_range").tolist()

    if beta_schedule is not None:
        betas = _read_betas(beta_schedule, "beta_schedule").repeat(sweeps_per_beta)
        own_ends = [*betas[:1].tolist(), *betas[-1:].tolist()]
        if num_sweeps not in (None, len(betas)) or ends not in (None, own_ends):
            raise ValueError(
                "num_sweeps or beta_range does not agree with beta_schedule. Leave both out."
            )
        return _Schedule(reads.exact_schedule(betas), len(betas), own_ends)

    wanted = _DEFAULT_SWEEPS if num_sweeps is None else num_sweeps
    count = check_count(wanted, "num_sweeps", minimum=0)
    num_betas, left_over = divmod(count, sweeps_per_beta)
    if left_over:
        raise ValueError(f"num_sweeps is {count}, but must be a multiple of num_sweeps_per_beta.")
    ends = list(reads.default_beta_range(form)) if ends is None else ends
    if len(ends) != 2 or (kind == "geometric" and min(ends) == 0):
        raise ValueError(
            f"beta_range is {ends}, but must be the first and the last β. To start from 0, pass "
            'beta_schedule_type="linear".'
        )
    first, last = ends
    betas = reads.spaced_schedule(
        first, last, num_betas, sweeps_per_beta, is_linear=kind == "linear"
    )
    return _Schedule(betas, count, ends)
