"""Estimates of log p(v) at any size, for rows with any number of holes.

    log p(known columns) = their log weight - log Z

A whole row's log weight is `-F(v)`. That of a row with holes is the log Z of a smaller RBM, which
is summed if that is cheap, and otherwise annealed.
"""

import jax
import numpy as np
from jax.sharding import Mesh

from jrbm.exact import marginal
from jrbm.exact.conditioning import ConditionedModel
from jrbm.exact.evidence import are_too_large, ask_rows
from jrbm.exact.options import Options
from jrbm.exact.preparation import prepare
from jrbm.exact.rows import Question
from jrbm.mcmc import budget, leads
from jrbm.mcmc.annealing.diagnostics import Estimate, diagnose
from jrbm.mcmc.annealing.measured import Measured, rounding_error
from jrbm.mcmc.driver import Effort, anneal_centred
from jrbm.mcmc.holes import anneal_row, describe_annealing
from jrbm.model import precision
from jrbm.model.centring import CentredModel
from jrbm.model.rbm import RBM
from jrbm.model.rows import CheckedRows, check_rows
from jrbm.runtime import checks, meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike, Scalar, to_host
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.public import public_function
from jrbm.runtime.trees import static_partial

# A sum over 2 to this power states takes about as long as annealing a row.
MAX_SUMMED_UNITS = 20


@public_function
def estimate_log_marginal(
    key: jax.Array,
    params: RBM,
    v: ArrayLike,
    *,
    observed: ArrayLike | None = None,
    given: ArrayLike | None = None,
    data: ArrayLike | None = None,
    log_z: Estimate | Measured | ArrayLike | None = None,
    num_sweeps: int = budget.DEFAULT_SWEEPS,
    max_units: int = MAX_SUMMED_UNITS,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Measured:
    """Estimates what `log_marginal` computes, for a model of any size and any number of holes.

    A row that is cheap to sum is summed, and then carries only the error of log Z. The others are
    annealed together. The gradient of the value is a consistent estimate.

    Args:
        key: A JAX random key.
        params: The model.
        v: Visible states, shaped `(..., columns)`.
        observed: As in `log_marginal`. So is `given`, with which no log Z is needed.
        data: Rows that the model is meant to fit, as in `estimate_log_partition`. They lead to
            the modes. NaN marks a hole in them.
        log_z: An `Estimate` or a `Measured` to use again, or a number that is exact. With None,
            log Z is estimated.
        num_sweeps: The Gibbs sweeps of all chains together. Up to 32 annealed rows share them,
            and each further row takes a 32nd more. log Z takes half as many again, or with no
            such rows all of them.
        max_units: A row is summed if that takes at most `2**max_units` states.
        mesh: Devices to share the chains and the rows among, on one host or many.
        progress: As in `log_partition`.

    Returns:
        A `Measured` with a value, an error bar and a verdict for each row, all shaped `(...)`. Its
        `mean()` knows that the rows share the error of log Z.

    Examples:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> log_p = jrbm.estimate_log_marginal(jax.random.key(0), model, [1, 0], num_sweeps=20_000)
        >>> print(log_p.reliable, abs(log_p.value + 2.0198) < 0.02)
        True True
    """
    data_seed, known_seed, total_seed = random.spawn(random.seed_from(key), 3)
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    num_sweeps = budget.check_sweeps(num_sweeps)
    model = prepare(params, mesh)
    rows = check_rows(model.params, v, observed)
    condition = None if given is None else marginal.check_given(v, rows, given, log_z)
    total = None if log_z is None else _check_log_z(model, as_measured(log_z))
    dataset = leads.check_data(model.params, data)

    examples = leads.draw_examples(data_seed, dataset, model, budget.count_data_rows(num_sweeps))
    examples = meshes.from_first_host(mesh, (total_seed, dataset), examples)
    of_known = _log_weights(known_seed, model, examples, rows, options, num_sweeps)
    if condition is not None:
        total = _log_weights(total_seed, model, examples, condition, options, num_sweeps)
        return _difference(of_known, total, marginal.log_ratio(of_known.value, total.value))
    if total is None:
        num_sweeps = budget.for_log_z(num_sweeps, _count_annealed(model, rows, max_units))
        effort = Effort(num_sweeps=num_sweeps, mesh=mesh, progress=progress)
        total = _estimate_log_z(total_seed, model, examples, effort)
    return _difference(of_known, total, to_host(of_known.value) - total.value)


def as_measured(log_z: Estimate | Measured | ArrayLike) -> Measured:
    """Returns any log Z that a user may pass as a `Measured`. A plain number is exact."""
    if isinstance(log_z, Estimate):
        return Measured(log_z.log_z, log_z.stderr, log_z.reliable)
    return log_z if isinstance(log_z, Measured) else Measured(log_z, 0.0, np.True_)


def _check_log_z(model: CentredModel, log_z: Measured) -> Measured:
    """Returns the log Z of the centred model, for one that a user passed."""
    log_z = to_host(log_z)
    value = marginal.centred_log_z(model, log_z.value)
    stderr = xp.asarray(log_z.stderr).astype(value.dtype)
    return Measured(value, stderr, xp.asarray(log_z.reliable), stderr)


def _estimate_log_z(
    seed: Array, model: CentredModel, examples: leads.Examples | None, effort: Effort
) -> Measured:
    """Returns the log Z of the centred model."""
    model_leads = leads.for_whole_model(model.params, examples)
    run, _ = anneal_centred(seed, model.params, model_leads, effort)
    no_offset = np.zeros((), model.offset.dtype)
    return _measured(diagnose(run, no_offset, float(effort.num_sweeps), examples is not None))


def _count_annealed(model: CentredModel, rows: CheckedRows, max_units: int) -> int:
    if rows.mask is None:
        return 0
    is_annealed = are_too_large(model.params, rows.mask, max_units)
    return int(np.broadcast_to(is_annealed, rows.shape).sum())


def _log_weights(
    seed: Array,
    model: CentredModel,
    examples: leads.Examples | None,
    rows: CheckedRows,
    options: Options,
    num_sweeps: int,
) -> Measured:
    """Returns the log weight of each row's known columns, in the centred model."""
    zero: Array = np.zeros((), model.offset.dtype)
    if rows.mask is None:
        return _exact(marginal.log_probabilities(model, rows, zero, options))
    num_rows = _count_annealed(model, rows, options.max_units)
    effort = Effort(num_sweeps=budget.for_each_row(num_sweeps, num_rows))
    zero = checks.nan_unless(precision.check_row_precision(model), zero)
    question = Question(
        static_partial(_log_weight_of_row, zero, examples, effort=effort),
        is_log_weight=True,
        annealing=describe_annealing(effort, options.max_units),
    )
    return ask_rows(question, model, options, rows, seed)


def _log_weight_of_row(
    zero: Array, examples: leads.Examples | None, conditioned: ConditionedModel, *, effort: Effort
) -> Measured:
    """`zero` is NaN if the model's dtype cannot resolve its rows."""
    if not conditioned.is_annealed:
        return _exact(zero + conditioned.known_log_weight + conditioned.solver.log_z())
    run, offset, _ = anneal_row(conditioned, examples, effort)
    return _measured(diagnose(run, zero + offset, float(effort.num_sweeps), examples is not None))


@host_or_jit
def _exact(value: Array) -> Measured:
    zeros = xp.zeros_like(value)
    return Measured(value, zeros, xp.ones_like(value, bool), zeros)


def _measured(estimate: Estimate) -> Measured:
    """Returns an estimate of a log weight, with the part of its error that others would share.

    The log of an unbiased estimate is too low by about its variance, and missed mass lowers it too.
    Neither averages out over rows.
    """
    is_impossible = estimate.log_z == -np.inf
    stderr = xp.where(is_impossible, 0, estimate.stderr)
    bias = xp.square(stderr) + estimate.missed_share
    return Measured(
        estimate.log_z, stderr, estimate.reliable | is_impossible, xp.minimum(bias, stderr)
    )


@host_or_jit
def _difference(of_known: Measured, total: Measured, value: Array) -> Measured:
    """Gives `value`, which is the first log weight less the second, its error bar and verdict."""

    def spread(field: Scalar) -> Array:
        return xp.broadcast_to(field, value.shape)

    def shared_part(term: Measured) -> Array:
        is_repeated = term.value.size < value.size
        return spread(term.stderr if is_repeated else term.shared_stderr)

    stderr = xp.hypot(spread(of_known.stderr), spread(total.stderr))
    largest = xp.maximum(spread(xp.abs(of_known.value)), spread(xp.abs(total.value)))
    rounding = xp.where(xp.isfinite(value), rounding_error(xp.stop_gradient(largest)), 0)
    shared = xp.hypot(shared_part(of_known), shared_part(total))
    return Measured(
        value=value,
        stderr=checks.nan_unless(~xp.isnan(value), xp.maximum(stderr, rounding)),
        reliable=spread(of_known.reliable) & spread(total.reliable) & ~xp.isnan(value),
        shared_stderr=xp.maximum(shared, rounding),
    )
