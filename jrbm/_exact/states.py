"""Whole states: random ones and the likeliest ones, of the model or given some columns."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jrbm._base import ArrayLike, checks, concrete, jit_light, meshes, nan_unless, random
from jrbm._exact import questions
from jrbm._exact.door import prepare
from jrbm._exact.evidence import ask_rows, check_evidence
from jrbm._model import RBM, Frame, check_room


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MostProbable:
    """Joint states, best first. Past the last possible one, states are NaN and `log_p` is -inf.

    Attributes:
        visible: Shaped `(..., k, columns)`.
        hidden: Shaped `(..., k, H)`.
        log_p: `log p(v, h)`, shaped `(..., k)`. With known columns, it is conditional on them.
    """

    visible: jax.Array
    hidden: jax.Array
    log_p: jax.Array


def _is_given(v: Any, observed: Any) -> bool:
    if (v is None) != (observed is None):
        raise ValueError("v and observed go together. Pass both, as in observed=~np.isnan(v).")
    return v is not None


def _keep_known(states: jax.Array, known: jax.Array, mask: Any) -> jax.Array:
    """For states shaped `(..., count, columns)`. The way through features may round a value."""
    mask = jnp.broadcast_to(mask, known.shape)[..., None, :]
    return jnp.where(mask & ~jnp.isnan(states), known[..., None, :], states)


def sample(
    key: jax.Array,
    params: RBM,
    num_samples: int,
    *,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """Independent, exact draws of `v`, shaped `(num_samples, columns)`, with no chain to mix.

    With `v` and `observed`, as in `log_marginal`, they are completions of each row, shaped
    `(num_samples, ..., columns)`. All of a row's draws are made in one pass over the states.

    Draws have no gradient: `grad` takes them for constants. To differentiate a mean, use
    `expectation` or `moments`, or the score function `log_marginal` at the draws.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> v = jrbm.sample(jax.random.key(0), model, 100_000)
        >>> print(f"{v[:, 0].mean():.1f}")
        0.4
    """
    key, count = checks.check_key(key), checks.check_count(num_samples, "num_samples", minimum=0)
    alternative = None if _is_given(v, observed) else "run chains with gibbs"
    total, frame = prepare(params, max_units, alternative, mesh, progress=progress)
    total, frame = total._replace(params=lax.stop_gradient(total.params)), lax.stop_gradient(frame)
    check_room(total.params, count, "num_samples")
    if v is None:
        seeds = random.make_seeds(key, (2, count))
        return frame.states(meshes.agreed(mesh, seeds, total.draw(seeds)))

    def finish(drawn: jax.Array, states: jax.Array, mask: Any) -> jax.Array:
        return jnp.moveaxis(_keep_known(frame.states(drawn), states, mask), -2, 0)

    evidence = check_evidence(total, v, observed, max_units)
    if concrete(evidence.states) is None:
        evidence = evidence._replace(states=lax.stop_gradient(evidence.states))
    return ask_rows(questions.Draws(count), total, frame, evidence, finish, key, row_axis=1)


@jit_light
def _ranked(frame: Frame, log_p: jax.Array, v: jax.Array, h: jax.Array) -> MostProbable:
    # A bias of -inf was summed as a huge finite one.
    is_possible = log_p > -(float(jnp.finfo(log_p.dtype).max) ** 0.75)
    v, h = (
        nan_unless(jnp.broadcast_to(is_possible[..., None], x.shape), x)
        for x in (frame.states(v), frame.hidden(h))
    )
    return MostProbable(v, h, jnp.where(is_possible | jnp.isnan(log_p), log_p, -jnp.inf))


def most_probable(
    params: RBM,
    *,
    k: int = 1,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> MostProbable:
    """The `k` likeliest joint states `(v, h)`. The first need not have the likeliest `v` alone.

    With `v` and `observed`, as in `log_marginal`, they are each row's likeliest completions. A
    Gaussian column stands at its mean given `h`, so the states differ in their discrete units.
    Ties come in any order. Only `log_p` has a gradient.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.most_probable(model, v=[1, 0], observed=[True, False]).visible)
        [[1. 1.]]
    """
    k = checks.check_count(k, "k")
    alternative = None if _is_given(v, observed) else "keep the best states that gibbs visits"
    total, frame = prepare(params, max_units, alternative, mesh, progress=progress)
    count, layer = len(total.params.visible_bias), total.params.layer
    check_room(total.params, k, "k")
    if v is None:
        log_p, *states = total.likeliest(k)
        return _ranked(frame, log_p + layer.base(jnp.zeros(count, log_p.dtype)).sum(), *states)

    def finish(table: jax.Array, states: jax.Array, mask: Any) -> MostProbable:
        best = _ranked(frame, table[..., -1], table[..., :count], table[..., count:-1])
        return dataclasses.replace(best, visible=_keep_known(best.visible, states, mask))

    evidence = check_evidence(total, v, observed, max_units)
    return ask_rows(questions.Likeliest(k), total, frame, evidence, finish)
