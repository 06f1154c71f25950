"""What can be asked of an Ising model. Each function checks its input, and asks a solver."""

import dataclasses
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact.options import Options
from jrbm.ising import inputs, remedies
from jrbm.ising.model import Ising, check_ising
from jrbm.ising.solvers import IsingSolver, choose_solver
from jrbm.ising.states import check_states
from jrbm.ising.weights import LogWeight, at_temperature
from jrbm.model import precision
from jrbm.runtime import checks, meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import dot
from jrbm.runtime.public import public_function

# A difference from log Z is rounded about so many times at log Z's size.
_ROUNDINGS_OF_LOG_Z = 8
# It still has four digits in float32 if those roundings are at most so many times its own size.
_MAX_CANCELLATION_IN_LOG_P = 1000
# Two energies count as equal if they differ by so many roundings of the sum of all magnitudes.
_ROUNDINGS_PER_TIE = 4
# The start and the end of the error for probabilities that cannot be resolved.
_TOO_COLD = "The couplings times beta are"
_WARM_IT = "use a smaller beta (at βJ = 30 an edge is already a hard constraint)"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LowestStates:
    """Distinct states, lowest first. Both arrays are NumPy's, which keeps float64 in any mode.

    Attributes:
        states: Shaped `(k, spins)`, in the model's own values.
        energies: Shaped `(k,)`, in float64.
    """

    states: np.ndarray
    energies: np.ndarray


def energy(model: Ising, states: ArrayLike) -> Array:
    """The energy of each state, `offset - Σ over edges of J·s·s' - fields·s`.

    Args:
        model: The model.
        states: Shaped `(..., spins)`, in the model's own values.

    Returns:
        One number for each state, shaped `(...)`. For concrete input it is a NumPy array in
        float64, so that no digit is lost.

    Examples:
        >>> from jrbm import ising
        >>> print(ising.energy(ising.Ising([[0, 2], [2, 0]], [1, 0]), [[1, 1], [1, -1]]))
        [-3.  1.]
    """
    model = check_ising(model)
    log_weight, _ = at_temperature(model, 1.0)
    rows, shape = check_states(model, states)
    log_weight, rows = log_weight.in_one_dtype_with(rows)
    of_edges = log_weight.coupling_terms(rows, origins=xp.zeros_like(log_weight.couplings))
    log_weights = of_edges + dot(rows, log_weight.fields)
    return (model.offset.astype(rows.dtype) - log_weights).reshape(shape)[()]


@public_function
def log_partition(
    model: Ising,
    *,
    beta: ArrayLike = 1.0,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact `log Z = log Σ over s of exp(-β·E(s))`.

    Its gradient in β is minus the mean energy, and `β²` times its second derivative is the heat
    capacity. Its gradient in the model holds β times the mean of each `s·s'` and of each `s`.

    Args:
        model: The model.
        beta: The inverse temperature, as one number. For a sweep, use `jax.vmap`.
        max_units: A model is refused if it has more spins than this, and its graph is wider too.
        mesh: Devices to share an enumeration among. A sum along the graph runs on one.
        progress: Whether to show a bar. `None` shows one in a terminal or a notebook, once the
            call has run for two seconds. A traced call shows none.

    Examples:
        >>> from jrbm import ising
        >>> triangle = ising.Ising(-1, edges=[(0, 1), (1, 2), (0, 2)])
        >>> print(f"{ising.log_partition(triangle):.4f}")
        2.7978
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    log_weight, constant = at_temperature(check_ising(model), beta)
    solver = choose_solver(log_weight, options, remedies.LOG_PARTITION)
    log_z = constant + solver.log_z()
    find_size = Partial(type(solver).largest_term, xp.stop_gradient(solver))
    return _as_result(precision.with_resolved_gradient(find_size, log_z), log_weight)


@public_function
def log_prob(
    model: Ising,
    states: ArrayLike,
    *,
    beta: ArrayLike = 1.0,
    log_z: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact `log p(s) = -β·E(s) - log Z`. The options are those of `log_partition`.

    States shaped `(..., spins)` give a result shaped `(...)`. If you pass the model's `log_z` at
    this β, as from `anneal`, nothing is summed and the model may have any size. The result then has
    the error of that log Z, and its gradient lacks that of log Z unless `log_z` carries it.

    Examples:
        >>> from jrbm import ising
        >>> print(f"{ising.log_prob(ising.Ising([[0, 1], [1, 0]]), [1, 1]):.4f}")
        -0.8201
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    rows, shape = check_states(check_ising(model), states)
    if log_z is not None:
        return _log_prob_given_log_z(check_ising(model), beta, rows, log_z).reshape(shape)
    solver = _solver_for_probabilities(model, beta, options, remedies.LOG_PROB)
    log_z, log_weights = solver.log_z_and_log_weights(rows)
    log_p = -_log_z_less(log_z.astype(log_weights.dtype), log_weights)
    return _as_result(log_p.reshape(shape), solver.log_weight)


@public_function
def means(
    model: Ising,
    *,
    beta: ArrayLike = 1.0,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact mean of each spin, shaped `(spins,)`. The options are those of `log_partition`.

    Examples:
        >>> from jrbm import ising
        >>> print(f"{ising.means(ising.Ising([[0, 1], [1, 0]], [1, 0]))[1]:.4f}")
        0.5800
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    solver = _solver_for_probabilities(model, beta, options, remedies.MEANS)
    return _as_result(solver.means(), solver.log_weight)


@public_function
def covariance(
    model: Ising,
    *,
    beta: ArrayLike = 1.0,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact covariance, shaped `(spins, spins)`. The options are those of `log_partition`.

    Along a graph it takes one sum for each spin. The means of the edges' products alone are much
    cheaper, from the gradient of `log_partition`.

    Examples:
        >>> from jrbm import ising
        >>> print(f"{ising.covariance(ising.Ising([[0, 1], [1, 0]]))[0, 1]:.4f}")
        0.7616
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    solver = _solver_for_probabilities(model, beta, options, remedies.COVARIANCE)
    size = model.num_spins
    check_memory(32 * size**2, f"A {size}×{size} covariance", "Use draws from sample.")
    matrix = solver.covariance()
    # Rounding leaves it a little unsymmetric.
    return _as_result((matrix + matrix.T) / 2, solver.log_weight)


@public_function
def entropy(
    model: Ising,
    *,
    beta: ArrayLike = 1.0,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact entropy of the spins, in nats. The options are those of `log_partition`.

    Examples:
        >>> from jrbm import ising
        >>> print(f"{ising.entropy(ising.Ising([[0, 1], [1, 0]]), beta=0):.4f}")
        1.3863
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    solver = _solver_for_probabilities(model, beta, options, remedies.ENTROPY)
    log_z, mean_log_weight = solver.log_z_and_mean_log_weight()
    return _as_result(_log_z_less(log_z, mean_log_weight), solver.log_weight)


@public_function
def sample(
    key: jax.Array,
    model: Ising,
    num_samples: int,
    *,
    beta: ArrayLike = 1.0,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """Independent, exact draws, shaped `(num_samples, spins)`, in the model's own values.

    They have no gradient. The options are those of `log_partition`.

    Examples:
        >>> import jax
        >>> from jrbm import ising
        >>> spins = ising.sample(jax.random.key(0), ising.Ising([[0, 1], [1, 0]]), 100_000)
        >>> print(f"{(spins[:, 0] * spins[:, 1]).mean():.1f}")
        0.8
    """
    seed = random.seed_from(key)
    count = checks.check_count(num_samples, "num_samples", minimum=0)
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    solver = _solver_for_probabilities(model, beta, options, remedies.SAMPLE, beside=seed)
    check_memory(16 * count * model.num_spins, f"num_samples={count:,}", "Draw fewer at a time.")
    draws = _as_result(solver.draw(random.spawn(seed, count)), solver.log_weight)
    return meshes.from_first_host(mesh, seed, xp.stop_gradient(draws))


def lowest(
    model: Ising,
    k: int = 1,
    *,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> LowestStates:
    """The `k` states of lowest energy, or all states if there are fewer. Ties come in any order.

    They are right to float64's rounding at any scale, whether or not JAX's 64-bit mode is on. The
    model must be concrete. The options are those of `log_partition`.

    Examples:
        >>> from jrbm import ising
        >>> best = ising.lowest(ising.Ising([[0, -2], [-2, 0]], [1, 0]), k=2)
        >>> print(best.states[0], best.energies)
        [ 1. -1.] [-3. -1.]
    """
    k = checks.check_count(k, "k")
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    solver = _solver_for_ground_states(model, options, "lowest", remedies.LOWEST)
    k = min(k, 2**model.num_spins)
    check_memory(32 * k * model.num_spins, f"k={k:,}", "Ask for fewer states.")
    states = np.asarray(solver.best_states(k), solver.log_weight.result_dtype)
    energies = np.asarray(energy(model, states))
    order = np.argsort(energies, stable=True)
    return LowestStates(states[order], energies[order])


def degeneracy(
    model: Ising, *, max_units: int = 32, mesh: Mesh | None = None, progress: bool | None = None
) -> int:
    """The number of ground states, as a Python integer of any size.

    Energies that differ by float64's rounding count as equal, as `0.1 + 0.2` and `0.3` do. That is
    1e-15 of the sum of all coefficients' magnitudes, so whole numbers that add up to less than 1e15
    are compared exactly. The model must be concrete. The options are those of `log_partition`.

    Examples:
        >>> from jrbm import ising
        >>> ising.degeneracy(ising.Ising(-1, edges=[(0, 1), (1, 2), (0, 2)]))
        6
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    solver = _solver_for_ground_states(model, options, "degeneracy", remedies.DEGENERACY)
    coefficients = solver.log_weight.coefficients
    tolerance = _ROUNDINGS_PER_TIE * np.finfo(np.float64).eps * xp.abs(coefficients).sum()
    return solver.count_best(float(tolerance))


def _solver_for_probabilities(
    model: Ising, beta: ArrayLike, options: Options, remedy: str, beside: Array | None = None
) -> IsingSolver:
    """Refuses a model whose probabilities its dtype cannot resolve. A traced one gives NaN.

    `beside` is any other input of the call. If it is traced, the sum cannot be in NumPy's float64.
    """
    log_weight, _ = at_temperature(check_ising(model), beta)
    solver = choose_solver(log_weight, options, remedy)
    largest_term = xp.stop_gradient(solver.largest_term())
    if xp.has_tracers(beside):
        largest_term = largest_term.astype(log_weight.result_dtype)
    is_resolved = precision.check_resolved(largest_term, _TOO_COLD, _WARM_IT)
    log_weight = dataclasses.replace(log_weight, fields=nan_unless(is_resolved, log_weight.fields))
    return solver._replace(log_weight=log_weight)


def _log_prob_given_log_z(
    model: Ising, beta: ArrayLike, rows: Array, log_z: ArrayLike
) -> jax.Array:
    log_weight, constant = at_temperature(model, beta)
    log_z = _check_log_z(log_z)
    dtype = np.dtype(np.float64) if xp.is_host(log_weight, rows, log_z) else log_weight.result_dtype
    # A log Z in float32 has lost its last digits, even if the rest is in float64.
    size = xp.stop_gradient(log_z).astype(min(log_z.dtype, dtype))
    is_resolved = precision.check_resolved(size, "log_z is", "lower the model's offset or beta")
    log_weight, rows = log_weight.in_one_dtype_with(rows)
    gap = nan_unless(is_resolved, (constant.astype(dtype) - log_z.astype(dtype)))
    return _as_result(log_weight.of_states(rows).astype(dtype) + gap, log_weight)


def _check_log_z(log_z: ArrayLike) -> Array:
    if hasattr(log_z, "reliable"):
        raise ValueError("log_z must be a number. From a Population, pass population.log_z.value.")
    value = inputs.as_floats(log_z, "log_z")
    if value.ndim:
        raise ValueError(f"log_z has shape {value.shape}, but must be one number, for one β.")
    return value


def _log_z_less(log_z: Array, log_weights: Array) -> Array:
    """Returns `log_z - log_weights`, unless both are too large for their dtype to tell the gap.

    That takes many edges that even the likely states go against, as in a large, cold glass.
    """
    size = _ROUNDINGS_OF_LOG_Z * xp.abs(log_z)
    return precision.check_difference(
        log_z - log_weights, size, _TOO_COLD, _WARM_IT, max_cancellation=_MAX_CANCELLATION_IN_LOG_P
    )


def _solver_for_ground_states(
    model: Ising, options: Options, caller: str, remedy: str
) -> IsingSolver:
    log_weight, _ = at_temperature(check_ising(model), 1.0)
    if not xp.is_host(log_weight):
        raise ValueError(
            f"{caller} needs a concrete model, since it works in NumPy's float64. Call it outside "
            "jit, vmap and grad."
        )
    # A power of 2 changes no digit and no order, and keeps every sum far from float64's ends.
    largest = xp.abs(log_weight.coefficients).max()
    _, exponent = np.frexp(largest)
    near_one = jax.tree.map(lambda leaf: np.ldexp(leaf, -exponent), log_weight)
    return choose_solver(near_one, options, remedy)


def _as_result(value: Array, log_weight: LogWeight) -> jax.Array:
    """Casts to the working dtype. `public_function` then turns a NumPy array into JAX's."""
    return cast(jax.Array, value.astype(log_weight.result_dtype))
