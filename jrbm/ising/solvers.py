"""The two ways to sum over an Ising model's states, and the choice between them.

| Solver | Method | Time |
|---|---|---|
| `Enumeration` | all states, on the quadratic kernel | 2^spins multiply-adds |
| `Elimination` | one spin at a time, along the edges | about spins × 2^width |
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias, cast

import jax
import numpy as np

from jrbm.exact import costs
from jrbm.exact.elimination import host
from jrbm.exact.elimination import plan as plans
from jrbm.exact.elimination import sums as elimination
from jrbm.exact.elimination.ordering import MAX_WIDTH
from jrbm.exact.elimination.plan import ENTRIES_PER_CONTRACTION, Plan
from jrbm.exact.enumeration import draws, ground_states
from jrbm.exact.enumeration import sums as enumeration
from jrbm.exact.enumeration.kernels.quadratic import QuadraticForm
from jrbm.exact.enumeration.tiles import MAX_UNITS
from jrbm.exact.interface import inner_product
from jrbm.exact.options import Options
from jrbm.ising.weights import LogWeight
from jrbm.runtime import meshes, xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.machine import default_device
from jrbm.runtime.maths import dot
from jrbm.runtime.public import on_device

# The quadratic kernel sums so many states in the time that elimination takes for one entry.
_STATES_PER_ENTRY = 64
# Up to so many spins, a concrete enumeration is as quick in float64 as in float32.
_MOST_SPINS_ALWAYS_WIDE = 20
# In nats. If float32 could round a log weight by more, a concrete enumeration takes float64.
_MOST_ROUNDING = 1e-3
# A coupling is rounded in every sum that it enters, and so counts up to about this many times.
_ROUNDINGS_IN_ENUMERATION = 8
_ROUNDINGS_IN_ELIMINATION = 32
# A sum is quick if it lists the states of so many spins, or takes the time of so many entries.
_MAX_QUICK_SPINS = 24
_QUICK_ENTRIES = 2**22


class Enumeration(NamedTuple):
    """Sums over all states. A unit of the kernel is 1 where its spin differs from the `_origin`.

    A huge field then enters only the states that it rules out, and rounds no other's weight.
    """

    log_weight: LogWeight
    options: Options

    def largest_term(self) -> Array:
        """Returns the size that sets the rounding of probabilities."""
        return _largest_term_in_enumeration(self.log_weight)

    def _states_of(self, units: Array) -> Array:
        log_weight, units = self.log_weight.in_one_dtype_with(units)
        origin, steps = _origin(log_weight)
        return origin[None] + steps[None] * units

    @contextlib.contextmanager
    def _form(self, *others: Array) -> Iterator[tuple[QuadraticForm, Options]]:
        """Yields the form and the options for its sum, in a mode and on a device that suit it.

        `others` is what else the sum depends on.
        """
        form = _as_quadratic_form(self.log_weight)
        options = self.options
        if not xp.is_host(form) or xp.has_tracers(others):
            form = jax.tree.map(lambda leaf: leaf.astype(self.log_weight.result_dtype), form)
            yield meshes.from_first_host(options.mesh, form, form), options
            return
        magnitude = np.abs(self.log_weight.couplings).sum()
        is_wide = (
            self.log_weight.result_dtype == np.float64
            or len(form.fields) <= _MOST_SPINS_ALWAYS_WIDE
            or magnitude * float(np.finfo(np.float32).eps) > _MOST_ROUNDING
        )
        device = None
        if is_wide:
            device, options = _place_for_float64(options)
        else:
            form = jax.tree.map(np.float32, form)
        # The sum runs at once, so that no `jit` around it meets a dtype of another mode.
        with jax.core.eval_context(), jax.enable_x64(bool(is_wide)), on_device(device):
            yield meshes.from_first_host(options.mesh, form, form), options

    def _log_z_of_form(self) -> Array:
        with self._form() as (form, options):
            return to_host(enumeration.log_z(form, options))

    def log_z(self) -> Array:
        return _log_weight_of_origin(self.log_weight) + self._log_z_of_form()

    def log_z_and_log_weights(self, states: Array) -> tuple[Array, Array]:
        """Both leave out the origin's log weight, which cancels from a probability."""
        log_weight, states = self.log_weight.in_one_dtype_with(states)
        origin, _ = _origin(log_weight)
        return self._log_z_of_form(), log_weight.relative_to(origin, states)

    def _moments(self) -> tuple[Array, QuadraticForm, QuadraticForm]:
        """Returns the form's log Z, the form, and the gradient: `<h·hᵀ> / 2` and `<h>`."""
        with self._form() as (form, options):
            log_z, gradient = to_host(enumeration.log_z_and_gradient(form, options))
        return log_z, form, cast(QuadraticForm, gradient)

    def means(self) -> Array:
        _, _, gradient = self._moments()
        return self._states_of(gradient.fields[None])[0]

    def covariance(self) -> Array:
        _, _, gradient = self._moments()
        return self._covariance_from(gradient)

    def log_z_and_means(self) -> tuple[Array, Array, Array]:
        """Returns log Z, the mean of `s·s'` on each edge, and the mean of each spin."""
        log_z, _, gradient = self._moments()
        means = self._states_of(gradient.fields[None])[0]
        first, second = self.log_weight.edges.T
        products = self._covariance_from(gradient)[first, second] + means[first] * means[second]
        return _log_weight_of_origin(self.log_weight) + log_z, products, means

    def _covariance_from(self, gradient: QuadraticForm) -> Array:
        of_units = 2 * gradient.couplings - xp.outer(gradient.fields, gradient.fields)
        _, steps = _origin(self.log_weight)
        return xp.outer(steps, steps) * of_units

    def log_z_and_mean_log_weight(self) -> tuple[Array, Array]:
        """Both leave out the origin's log weight, which cancels from the entropy."""
        log_z, form, gradient = self._moments()
        return log_z, inner_product(gradient, form)

    def draw(self, seeds: Array) -> Array:
        with self._form(seeds) as (form, options):
            units = to_host(draws.draw_hidden(xp.stop_gradient(form), options, seeds))
        return self._states_of(units)

    def best_states(self, k: int) -> Array:
        return self._states_of(ground_states.best_states(self._exact_form(), self.options, k))

    def count_best(self, tolerance: float) -> int:
        return ground_states.count_best(self._exact_form(), self.options, tolerance)

    def _exact_form(self) -> QuadraticForm:
        """Returns the form in float64, once any other hosts are known to have the same."""
        form = _as_quadratic_form(self.log_weight)
        meshes.from_first_host(self.options.mesh, form, np.zeros((), np.float32))
        return form


def _place_for_float64(options: Options) -> tuple[jax.Device | None, Options]:
    """Returns the device for a sum in float64, or None for the usual one, and its options.

    A TPU has no true float64. So the sum runs on the CPU, unless it has a mesh of CPUs or GPUs.
    """
    mesh = options.mesh
    if mesh is not None and mesh.devices.flat[0].platform != "tpu":
        return None, options
    device = default_device()
    if device.platform != "cpu":
        device = jax.local_devices(backend="cpu")[0]
    return device, options.replace(mesh=None)


@host_or_jit
def _origin(log_weight: LogWeight) -> tuple[Array, Array]:
    """Returns the state that units count from, and what each spin changes by when it leaves it.

    Each spin has the value that it favours while all others are halfway between their values. So
    a model has the same origin with values of 0 and 1 as with -1 and 1.
    """
    lower, higher = log_weight.values
    halfway = (lower + higher) / 2
    pulls = log_weight.fields
    if halfway != 0:
        pulls = pulls + halfway * log_weight.matrix().sum(1)
    origin = log_weight.favoured_by(pulls)
    return origin, 2 * (halfway - origin)


@host_or_jit
def _log_weight_of_origin(log_weight: LogWeight) -> Array:
    origin, _ = _origin(log_weight)
    return log_weight.of_states(origin[None])[0]


@host_or_jit
def _as_quadratic_form(log_weight: LogWeight) -> QuadraticForm:
    """Substitutes `s = origin + steps·h`, and returns the terms in `h`."""
    origin, steps = _origin(log_weight)
    matrix = log_weight.matrix()
    pulls = dot(matrix, origin)
    return QuadraticForm(xp.outer(steps, steps) * matrix, steps * (log_weight.fields + pulls))


@host_or_jit
def _largest_term_in_enumeration(log_weight: LogWeight) -> Array:
    """Returns about the largest sum that the kernel rounds on the way to a likely state's weight.

    The origin has a log weight of 0, so such a state loses no more on its negative terms than it
    gains on its positive ones. A huge penalty thus counts only through what could make up for it.
    """
    form = _as_quadratic_form(log_weight)
    origin, _ = _origin(log_weight)
    matrix = log_weight.matrix()
    # A matrix holds each coupling twice. That suits, since they enter more sums than fields do.
    gains = xp.maximum(form.couplings + xp.diag(form.fields), 0)
    # The kernel adds, and takes away again, the couplings between two of its three sets of units.
    moved_by_kernel = xp.abs(form.couplings) / 8
    moved_into_fields = xp.abs(xp.outer(origin, origin) * matrix) / 2
    at_any_signs = _ROUNDINGS_IN_ENUMERATION * xp.abs(matrix) / 2
    # One sum compiles sooner than several.
    bounds = xp.stack([gains + moved_by_kernel + moved_into_fields, at_any_signs])
    return bounds.sum((1, 2)).min()


class Elimination(NamedTuple):
    """Sums along the graph, on one device. A variable is 1 where its spin has the higher value.

    The factors are those of the spins, with two entries each, and then those of the edges.
    """

    log_weight: LogWeight
    options: Options
    plan: Plan

    def largest_term(self) -> Array:
        """Returns the size that sets the rounding of probabilities. Tables hold few couplings."""
        return _ROUNDINGS_IN_ELIMINATION * xp.abs(self.log_weight.couplings).max(initial=0)

    @property
    def _log_factors(self) -> Array:
        return _as_log_factors(self.log_weight)

    @property
    def _higher_entries(self) -> np.ndarray:
        """For each spin, the entry of its factor at which it has the higher value."""
        return 2 * np.arange(len(self.log_weight.fields), dtype=np.int32) + 1

    def _states_of(self, bits: Array) -> Array:
        lower, higher = self.log_weight.values
        return lower + (higher - lower) * bits

    def log_z(self) -> Array:
        return elimination.log_z(self.plan, self._log_factors, self.options.progress)

    def log_z_and_log_weights(self, states: Array) -> tuple[Array, Array]:
        log_weight, states = self.log_weight.in_one_dtype_with(states)
        return self.log_z(), log_weight.of_states(states)

    def means(self) -> Array:
        progress = self.options.progress
        _, marginals = elimination.log_z_and_marginals(self.plan, self._log_factors, progress)
        return self._states_of(marginals[self._higher_entries])

    def log_z_and_means(self) -> tuple[Array, Array, Array]:
        """Returns log Z, the mean of `s·s'` on each edge, and the mean of each spin."""
        progress = self.options.progress
        log_z, marginals = elimination.log_z_and_marginals(self.plan, self._log_factors, progress)
        values = np.array(self.log_weight.values, marginals.dtype)
        of_edges = marginals[2 * len(self.log_weight.fields) :].reshape(-1, 4)
        products = dot(of_edges, np.outer(values, values).ravel())
        return log_z, products, self._states_of(marginals[self._higher_entries])

    def covariance(self) -> Array:
        lower, higher = self.log_weight.values
        entries = self._higher_entries
        of_bits = elimination.covariance(
            self.plan, self._log_factors, entries, self.options.progress
        )
        return (higher - lower) ** 2 * of_bits

    def log_z_and_mean_log_weight(self) -> tuple[Array, Array]:
        log_factors = self._log_factors
        progress = self.options.progress
        log_z, marginals = elimination.log_z_and_marginals(self.plan, log_factors, progress)
        return log_z, (marginals * log_factors).sum()

    def draw(self, seeds: Array) -> Array:
        log_factors = self._log_factors
        if not xp.is_host(seeds):
            log_factors = log_factors.astype(self.log_weight.result_dtype)
        return self._states_of(
            elimination.draw(self.plan, log_factors, seeds, self.options.progress)
        )

    def best_states(self, k: int) -> Array:
        _, bits = elimination.best_states(self.plan, self._log_factors, k, self.options.progress)
        return self._states_of(bits)

    def count_best(self, tolerance: float) -> int:
        log_factors = np.asarray(self._log_factors)
        return host.count_best(self.plan, log_factors, tolerance, self.options.progress)


@host_or_jit
def _as_log_factors(log_weight: LogWeight) -> Array:
    values = np.array(log_weight.values, log_weight.fields.dtype)
    of_spins = log_weight.fields[:, None] * (values[None] - log_weight.favoured[:, None])
    products = np.outer(values, values).ravel()
    from_favoured = products[None] - log_weight.favoured_products[:, None]
    of_edges = log_weight.couplings[:, None] * from_favoured
    return xp.concatenate([of_spins.ravel(), of_edges.ravel()])


IsingSolver: TypeAlias = Enumeration | Elimination


def choose_solver(log_weight: LogWeight, options: Options, remedy: str) -> IsingSolver:
    """Returns the quicker solver. If neither is within `max_units` it raises, with the `remedy`.

    The choice depends on the graph alone, so that `jit` changes no draw.
    """
    num_spins = len(log_weight.fields)
    edges = log_weight.edges
    time_to_list = costs.time_to_list(num_spins, 1 / _STATES_PER_ENTRY, options.max_units)
    # A spin or an edge takes a contraction, which takes time to start.
    time_to_beat = time_to_list - ENTRIES_PER_CONTRACTION * max(num_spins, len(edges))
    # The search for an order is skipped where not even the best could win.
    if time_to_beat <= 2 ** _least_width(num_spins, len(edges)):
        return Enumeration(log_weight, options)

    plan = _make_plan(num_spins, edges.tobytes(), min(options.max_units, MAX_WIDTH))
    if costs.should_eliminate(plan, time_to_beat, options.max_units):
        return Elimination(log_weight, options, plan)
    if time_to_list == math.inf:
        _refuse(log_weight, plan, options.max_units, remedy)
    return Enumeration(log_weight, options)


def is_quick(num_spins: int, edges: np.ndarray, max_units: int) -> bool:
    """Whether one of the solvers would sum over a graph in a few hundredths of a second."""
    if num_spins <= min(_MAX_QUICK_SPINS, max_units):
        return True
    time_left = _QUICK_ENTRIES - ENTRIES_PER_CONTRACTION * max(num_spins, len(edges))
    if time_left <= 2 ** _least_width(num_spins, len(edges)):
        return False
    plan = _make_plan(num_spins, edges.tobytes(), min(max_units, MAX_WIDTH))
    return costs.should_eliminate(plan, time_left, max_units)


def _least_width(num_spins: int, num_edges: int) -> int:
    """Returns a bound that holds for any order: a spin takes at most so many edges with it."""
    width = 0
    while width * num_spins - width * (width + 1) // 2 < num_edges and width <= MAX_WIDTH:
        width += 1
    return width


@functools.lru_cache(maxsize=8)
def _make_plan(num_spins: int, edges: bytes, max_width: int) -> Plan:
    """Equal graphs give the same object, so they are ordered once, and compiled once."""
    pairs = np.frombuffer(edges, np.int32).reshape(-1, 2).tolist()
    scopes = [(spin,) for spin in range(num_spins)] + [tuple(pair) for pair in pairs]
    return plans.make_plan(num_spins, scopes, max_width)


def _refuse(log_weight: LogWeight, plan: Plan, max_units: int, remedy: str) -> None:
    num_spins = len(log_weight.fields)
    if num_spins <= MAX_UNITS:
        remedy = f"list all states with max_units={num_spins} (each doubles the time), or {remedy}"
    is_complete = len(log_weight.couplings) == math.comb(num_spins, 2)
    if is_complete and xp.has_tracers(log_weight.couplings):
        remedy += ". A traced matrix has an edge for every pair, so for a sparse graph pass edges="
    plans.check_width(plan, max_units, f"The graph of {num_spins} spins has", remedy)
