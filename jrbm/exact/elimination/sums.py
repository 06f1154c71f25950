"""What elimination can answer, for the model `p(x) ∝ exp(Σ over factors f of log_factors[f][x])`.

`plan.py` says how `log_factors` is laid out. An entry of -inf forbids the states that use it.
Concrete factors go to `host.py`, and traced ones to `traced.py`. Results have their dtype.
"""

from functools import partial

import numpy as np
from jax import lax

from jrbm.exact.elimination import derivatives, host, traced
from jrbm.exact.elimination.blocks import make_schedule
from jrbm.exact.elimination.choosers import Sampler
from jrbm.exact.elimination.derivatives import marginals_along
from jrbm.exact.elimination.plan import Plan, count_entries
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import jit
from jrbm.runtime.loops import Progress
from jrbm.runtime.maths import dot

# A covariance runs as many clamped models at once as have so many entries in all their tables.
_ENTRIES_PER_BATCH = 2**22


def _on_host(array: Array) -> np.ndarray | None:
    """Returns `array` in NumPy, or None if it is traced or split among devices."""
    values = to_host(array)
    return values if isinstance(values, np.ndarray) else None


@partial(xp.custom_jvp, nondiff_argnums=(0, 2))
def log_z(plan: Plan, log_factors: Array, progress: bool | None) -> Array:
    """Returns the log of the total weight of all states."""
    values = _on_host(log_factors)
    if values is None:
        return derivatives.log_z(plan, log_factors)
    with np.errstate(all="ignore"):
        return host.log_z(plan, values[None], progress).astype(values.dtype)[0]


@log_z.defjvp
def _log_z_jvp(
    plan: Plan, progress: bool | None, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    value, marginals = log_z_and_marginals(plan, primals[0], progress)
    return value, dot(marginals, tangents[0])


@partial(xp.custom_jvp, nondiff_argnums=(0, 2))
def log_z_and_marginals(
    plan: Plan, log_factors: Array, progress: bool | None
) -> tuple[Array, Array]:
    """Returns log Z and its gradient, which is the probability of each entry of `log_factors`."""
    values = _on_host(log_factors)
    if values is None:
        return derivatives.log_z_and_marginals(plan, log_factors)
    with np.errstate(all="ignore"):
        (value,), (marginals,) = host.marginals(plan, values[None], progress)
        marginals = nan_unless(~np.isnan(value), marginals)
        return value.astype(values.dtype), marginals.astype(values.dtype)


@log_z_and_marginals.defjvp
def _marginals_jvp(
    plan: Plan, progress: bool | None, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    value, marginals = log_z_and_marginals(plan, primals[0], progress)
    changes = (dot(marginals, tangents[0]), marginals_along(plan, primals[0], tangents[0]))
    return (value, marginals), changes


def covariance(plan: Plan, log_factors: Array, entries: np.ndarray, progress: bool | None) -> Array:
    """Returns the covariance matrix of some events, each that a state uses one of the `entries`.

    Row `a` is `p(a) · (p(b | a) - p(b))`, which takes one sum with the event `a` clamped.
    """
    values = _on_host(log_factors)
    if values is None:
        return _traced_covariance(plan, log_factors, entries.astype(np.int32))
    batch_size = max(1, _ENTRIES_PER_BATCH // count_entries(plan.contractions))
    with np.errstate(all="ignore"), Progress("Rows", len(entries), progress) as bar:
        _, marginals = log_z_and_marginals(plan, values.astype(np.float64), False)
        means = marginals[entries]
        matrix = np.zeros((len(entries), len(entries)), values.dtype)
        possible = np.flatnonzero(means != 0)
        for start in range(0, len(possible), batch_size):
            rows = possible[start : start + batch_size]
            models = np.asarray(_clamp(plan, values, entries[rows]))
            _, clamped = host.marginals(plan, models, False)
            matrix[rows] = means[rows, None] * (clamped[:, entries] - means)
            bar.advance(len(rows))
        bar.reach(len(entries))
    return matrix


@jit
def _traced_covariance(plan: Plan, log_factors: Array, entries: Array) -> Array:
    def means_given(entry: Array) -> Array:
        (clamped,) = _clamp(plan, log_factors, entry[None])
        _, marginals = log_z_and_marginals(plan, clamped, False)
        return marginals[entries]

    _, marginals = log_z_and_marginals(plan, log_factors, False)
    means = marginals[entries]
    return means[:, None] * (lax.map(means_given, entries) - means[None])


def _clamp(plan: Plan, log_factors: Array, entries: Array) -> Array:
    """Returns `log_factors` for each of the `entries`, with the rest of its factor forbidden."""
    owners = plan.entry_owners
    is_in_factor = owners[None] == xp.rows_at(owners, entries)[:, None]
    is_other = np.arange(len(owners), dtype=entries.dtype)[None] != entries[:, None]
    return xp.where(is_in_factor & is_other, -np.inf, log_factors[None])


def draw(plan: Plan, log_factors: Array, seeds: Array, progress: bool | None) -> Array:
    """Returns an exact draw for each seed, as zeros and ones shaped `(draws, variables)`."""
    values = _on_host(log_factors)
    host_seeds = _on_host(seeds)
    if values is None or host_seeds is None:
        value, states = _traced_draw(plan, xp.stop_gradient(log_factors), Sampler(seeds))
    else:
        with np.errstate(all="ignore"):
            value, states = host.draw(plan, values, Sampler(host_seeds), progress)
    return nan_unless(~xp.isnan(value), states.T.astype(log_factors.dtype))


def best_states(
    plan: Plan, log_factors: Array, k: int, progress: bool | None
) -> tuple[Array, Array]:
    """Returns the `k` best log weights, best first, and their states, shaped `(k, variables)`.

    Past the last state a log weight is -inf, and that of a forbidden state is hugely negative.
    """
    values = _on_host(log_factors)
    with np.errstate(all="ignore"):
        if values is None:
            scores, states = _traced_best_states(plan, xp.stop_gradient(log_factors), k)
        else:
            scores, states = host.best_states(plan, values, k, progress)
        return scores.astype(log_factors.dtype), states.T.astype(log_factors.dtype)


@jit
def _traced_draw(plan: Plan, log_factors: Array, sampler: Sampler) -> tuple[Array, Array]:
    return lax.platform_dependent(
        cpu=lambda: traced.draw(make_schedule(plan, is_cpu=True), log_factors, sampler),
        default=lambda: traced.draw(make_schedule(plan, is_cpu=False), log_factors, sampler),
    )


@partial(jit, static_argnums=2)
def _traced_best_states(plan: Plan, log_factors: Array, k: int) -> tuple[Array, Array]:
    return lax.platform_dependent(
        cpu=lambda: traced.best_states(make_schedule(plan, is_cpu=True), log_factors, k),
        default=lambda: traced.best_states(make_schedule(plan, is_cpu=False), log_factors, k),
    )
