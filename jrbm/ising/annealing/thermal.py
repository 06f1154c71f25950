"""Samples, means and log Z of an Ising model of any size, at one temperature or at many."""

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jrbm.ising import inputs
from jrbm.ising.annealing import chains
from jrbm.ising.annealing.budget import Budget, divide_budget
from jrbm.ising.annealing.long_run import Stop, make_long_run, run_trial
from jrbm.ising.annealing.pilot import run_pilot
from jrbm.ising.model import Ising, check_ising
from jrbm.ising.states import in_own_values
from jrbm.ising.sweeps.form import SpinForm
from jrbm.ising.weights import LogWeight, at_temperature
from jrbm.mcmc.annealing.diagnostics import diagnose
from jrbm.mcmc.annealing.importance import logmeanexp
from jrbm.mcmc.annealing.population import COPIES_OF_SAMPLES, Population
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import check_count, first_index, nan_unless
from jrbm.runtime.loops import Progress
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import dot
from jrbm.runtime.public import public_function

# The squares of larger coefficients, added up, could overflow float32.
_MAX_COEFFICIENT = 1e15
_NUM_FAR_STATES = 24


@public_function
def anneal(
    key: jax.Array,
    model: Ising,
    num_samples: int = 1000,
    *,
    beta: ArrayLike = 1.0,
    num_sweeps: int | None = None,
    progress: bool | None = None,
) -> Population:
    """Samples of a model of any size, from which log Z and all means have error bars.

    Many chains cool from random spins, on a schedule that a pilot run fits to the model, and are
    resampled so that each mode keeps its right share. Check the result's `reliable`, or print it.

    Args:
        key: A JAX random key.
        model: The model.
        num_samples: How many to draw, at each β.
        beta: The inverse temperature, or a rising vector of them. One run then serves them all.
        num_sweeps: The sweeps of all chains together. Four times as many halve the error of log Z.
            By default a trial run chooses enough for an error of 0.07 or less, up to the work of
            about a minute on two cores.
        progress: As in `log_partition`.

    Returns:
        A `Population`. Its states are shaped `(num_samples, spins)`, in the model's own values.
        For a vector of β, they and every result have a leading axis with an entry for each.

    Examples:
        >>> import jax
        >>> from jrbm import ising
        >>> ring = ising.Ising(1, edges=[(i, (i + 1) % 20) for i in range(20)])
        >>> population = ising.anneal(jax.random.key(0), ring, beta=0.5)
        >>> print(population.reliable, abs(population.log_z.value - 16.265) < 0.05)
        True True
    """
    far_seed, seed = random.spawn(random.seed_from(key), 2)
    model = check_ising(model)
    num_samples = check_count(num_samples, "num_samples")
    last_beta, fractions = _read_betas(beta)
    log_weight, constant = at_temperature(model, last_beta)
    dtype = log_weight.result_dtype
    form = _check_range(SpinForm.of(xp.stop_gradient(log_weight))).astype(dtype)
    budget = divide_budget(num_sweeps, form, num_samples, len(fractions))
    _check_room(budget, form, num_samples, len(fractions))

    with Progress("Tuning", budget.preparing_sweeps, progress) as bar:
        annealer = chains.make_annealer(seed, bar, budget.num_chains, budget.pilot.num_chains)
        pilot = run_pilot(annealer, form, budget.pilot)
        if budget.trial_steps:
            budget = budget.after_trial(run_trial(annealer, pilot, budget))

    long_run_sweeps = budget.long_run_sweeps(len(fractions))
    bar_length = 0 if xp.has_tracers(long_run_sweeps) else int(long_run_sweeps)
    with Progress("Annealing", bar_length, progress) as bar:
        annealer = dataclasses.replace(annealer, bar=bar)
        betas = xp.stop_gradient(fractions).astype(dtype)
        stops = make_long_run(annealer, form, pilot, budget, betas, num_samples)
        bar.reach(bar_length)

    far_spins = random.bits(random.spawn(far_seed, _NUM_FAR_STATES), model.num_spins)
    spent = (long_run_sweeps + float(budget.pilot.num_sweeps)).astype(dtype)
    shared = _Shared(model, log_weight, constant, pilot.reference, far_spins, spent)
    _, population = xp.scan(partial(_population_at, shared), None, (fractions, stops))
    return population if np.ndim(beta) else jax.tree.map(lambda field: field[0], population)


def _read_betas(beta: ArrayLike) -> tuple[ArrayLike, Array]:
    """Returns the last β, and a vector of each as a fraction of it. Bad traced ones give NaN."""
    if np.ndim(beta) == 0:
        return beta, np.ones(1, np.float32)
    betas = inputs.as_floats(beta, "beta")
    if betas.ndim > 1 or len(betas) == 0:
        raise ValueError(
            f"beta has shape {betas.shape}, but must be one number, or a vector of at least one."
        )
    falls = xp.diff(xp.pad(betas, (1, 0))) < 0
    if xp.is_host(falls) and falls.any():
        raise ValueError(
            f"beta{first_index(falls)} is {betas[falls][0]:g}, but a vector of β must rise, from 0 "
            "or more. Sort it, as with np.sort(1 / temperatures)."
        )
    # The fractions of a last β of 0 are taken of 1 instead, and are all 0.
    last = xp.where(betas[-1] > 0, betas[-1], 1)
    return nan_unless(~falls.any(), last), betas / last


def _check_range(form: SpinForm) -> SpinForm:
    largest = xp.abs(xp.append(form.couplings, form.fields)).max()
    if xp.is_host(largest) and largest > _MAX_COEFFICIENT:
        raise ValueError(
            f"The couplings or fields times beta reach {largest:.3g}, but annealing takes at most "
            f"{_MAX_COEFFICIENT:g}. Use a smaller beta, or jrbm.ising.fix_spins for a spin that a "
            "field holds, or for ground states jrbm.ising.estimate_lowest."
        )
    return dataclasses.replace(form, fields=nan_unless(largest <= _MAX_COEFFICIENT, form.fields))


def _check_room(budget: Budget, form: SpinForm, num_samples: int, num_betas: int) -> None:
    of_chains = chains.BYTES_PER_SPIN * budget.num_chains
    of_result = COPIES_OF_SAMPLES * num_betas * num_samples * form.fields.dtype.itemsize
    subject = f"num_samples={num_samples:,} at each of {num_betas:,} temperatures"
    # A chain has its gains, its seed and its family beside its spins.
    num_bytes = (of_chains + of_result) * (form.num_spins + 32)
    check_memory(num_bytes, subject, "Ask for fewer samples, or fewer temperatures at a time.")


class _Shared(NamedTuple):
    """What the populations at all β share. The log weight and its constant are at the last β."""

    model: Ising
    log_weight: LogWeight
    constant: Array
    reference: Array
    far_spins: Array
    num_sweeps: Array


def _population_at(
    shared: _Shared, _: None, fraction_and_stop: tuple[Array, Stop]
) -> tuple[None, Population]:
    fraction, stop = fraction_and_stop
    model = shared.model
    dtype = shared.log_weight.result_dtype
    log_weight, reference = shared.log_weight.in_one_dtype_with(
        in_own_values(model, shared.reference)
    )
    fraction = fraction.astype(log_weight.fields.dtype)
    (of_reference,) = log_weight.of_states(reference[None].astype(fraction.dtype))
    base_log_z = model.num_spins * math.log(2)
    offset = fraction * (shared.constant.astype(fraction.dtype) + of_reference) + base_log_z

    states = in_own_values(model, stop.spins).astype(dtype)
    log_probs = stop.log_weights - (logmeanexp(stop.run.forward) + base_log_z)
    if xp.has_tracers(offset):
        # Reweighting the samples gives the derivatives of every order.
        scaled = jax.tree.map(lambda leaf: fraction * leaf, log_weight)
        changes = _change_of_log_weight(scaled, reference.astype(dtype), states)
        offset += logmeanexp(changes)
        log_probs += changes - logmeanexp(changes)

    # No data could help, so the verdict is not to suggest any.
    estimate = diagnose(stop.run, offset.astype(dtype), shared.num_sweeps, True)
    is_valid = ~xp.isnan(estimate.log_z)
    return None, Population(
        states=nan_unless(is_valid, states),
        log_probs=log_probs,
        families=stop.families,
        estimate=dataclasses.replace(estimate, reliable=estimate.reliable & is_valid),
        far_states=in_own_values(model, shared.far_spins).astype(dtype),
    )


@jax.custom_jvp
def _change_of_log_weight(log_weight: LogWeight, reference: Array, states: Array) -> Array:
    """Returns 0 for each state, with the derivatives of its log weight less the reference's.

    Unlike `x - stop_gradient(x)`, it costs nothing unless it is differentiated.
    """
    return jnp.zeros(len(states), states.dtype)


@_change_of_log_weight.defjvp
def _change_of_log_weight_jvp(
    primals: tuple[LogWeight, Array, Array], tangents: tuple[LogWeight, Array, Array]
) -> tuple[Array, Array]:
    _, reference, states = primals
    change = tangents[0]
    products = reference[change.edges].prod(1)
    tangent = change.coupling_terms(states, products) + dot(states - reference[None], change.fields)
    return _change_of_log_weight(*primals), tangent
