"""Entropies and divergences, of the joint distribution or of one layer."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jrbm._base import Tally, checks, dot, jit_light, tally
from jrbm._exact import averages
from jrbm._exact.door import Sum, prepare
from jrbm._exact.kernels import Plan, Sides, log_weight
from jrbm._exact.sums import Options, log_z, sum_tiles, with_plan, zero
from jrbm._model import RBM, Frame, Moments, map_moments

_LAYERS = ("joint", "visible", "hidden")


def _finite(bias: jax.Array) -> jax.Array:
    return jnp.where(jnp.isneginf(bias), 0, bias)


def _relabelling(p: Frame, q: Frame) -> tuple[jax.Array, ...]:
    """Shifts and stretches that take the features of `p`, and its hidden units, to those of `q`."""
    (start, slope), (other_start, other_slope) = p.units(), q.units()
    differs = jnp.abs(p.flipped - q.flipped)
    return (start - other_start) / other_slope, slope / other_slope, differs, 1 - 2 * differs


@jit_light
def _joint_log_weight(p: Frame, q: Frame, means: Moments) -> jax.Array:
    """The mean of -E under `q`, from the moments of `p`, in which it is affine."""
    shift, stretch, *flips = _relabelling(p, q)
    own, other, mapped = p.params, q.params, map_moments(means, shift, stretch, *flips)
    products = _finite(own.visible_bias) * means.visible + (own.weights * means.visible_hidden).sum(
        1
    )
    return (
        other.layer.mean_base(shift, stretch, means.visible, products).sum()
        + dot(_finite(other.visible_bias), mapped.visible)
        + dot(_finite(other.hidden_bias), mapped.hidden)
        + (other.weights * mapped.visible_hidden).sum()
    )


def _add_log_weights(plan: Plan, other: Plan | None, tile: jax.Array, total: Tally) -> Tally:
    logs = plan.log_weights(tile)
    total, weights = tally.weigh(total, logs)
    terms = weights * (logs if other is None else logs - other.log_weights(tile))
    return tally.add(total, (weights.sum(1).sum(), terms.sum(1).sum()))


def _sum_log_weights(plan: Plan, options: Options, other: Sides | None) -> jax.Array:
    total = sum_tiles(
        _add_log_weights, plan, (zero(plan),) * 2, options, other and plan.sibling(other)
    )
    return total.sums[1] / total.sums[0] - (total.scale + jnp.log(total.sums[0]))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _mean_log_ratio(model: Sides, other: Sides | None, options: Options) -> jax.Array:
    """The mean over the listed states of log p, less their log weight under any other model."""
    return with_plan(_sum_log_weights, model, dataclasses.replace(options, method="states"), other)


@_mean_log_ratio.defjvp
def _mean_log_ratio_jvp(options: Options, primals: Any, tangents: Any) -> Any:
    def plain(model: Sides, other: Sides | None) -> jax.Array:
        def ratio(state: jax.Array) -> jax.Array:
            h = model.listed.features(state)
            return log_weight(model, h) - (0 if other is None else log_weight(other, h))

        def add_up(states: jax.Array, weights: jax.Array) -> jax.Array:
            return dot(weights, jnp.where(weights == 0, 0, jax.vmap(ratio)(states)))

        reducer = averages.make_reducer(add_up, model, len(model.weights))
        return averages.mean(model, reducer, options) - log_z(model, options)

    return jax.jvp(plain, primals[:2], tangents)


def _prepare(params: RBM, layer: str, **options: Any) -> tuple[Sum, Frame]:
    checks.check_choice(layer, "layer", _LAYERS)
    alternative = (
        "average log_marginal over samples" if layer == "visible" else "use a smaller model"
    )
    return prepare(
        params, alternative=alternative, listed=None if layer == "joint" else layer, **options
    )


def entropy(
    params: RBM,
    *,
    layer: str = "joint",
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact entropy in nats. By default it is that of `v` and `h` together, not of `v` alone.

    The joint entropy needs only the smaller layer to be enumerated. With Gaussian columns it is a
    differential entropy, in the data's own units. `layer="visible"` or `"hidden"` gives the entropy
    of that layer alone, and enumerates it. The other options are those of `log_partition`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.entropy(model, layer='visible'):.4f}")
        1.1859
    """
    total, frame = _prepare(params, layer, max_units=max_units, mesh=mesh, progress=progress)
    if layer != "joint":
        return -_mean_log_ratio(total.sides(), None, total.options)
    log_z, log_weight = total.log_z_and_mean(partial(_joint_log_weight, frame, frame))
    return log_z - log_weight


def kl_divergence(
    p: RBM,
    q: RBM,
    *,
    layer: str = "joint",
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact `KL(p ‖ q)` in nats, for two models of one shape. The options are as in `entropy`.

    The default compares the joint distributions, and so tells apart models that only number their
    hidden units differently. It bounds `layer="visible"`, which compares what they say of data.

    Example:
        >>> import jrbm
        >>> p, q = jrbm.RBM([[0]], [0], [0]), jrbm.RBM([[0]], [1], [0])
        >>> print(f"{jrbm.kl_divergence(p, q):.4f}")
        0.1201
    """
    options = {"max_units": max_units, "mesh": mesh, "progress": progress}
    (total, own), (other, theirs) = _prepare(p, layer, **options), _prepare(q, layer, **options)
    p, q = own.params, theirs.params
    columns = [np.stack([each.layer.sizes, each.layer.widths]) for each in (p, q)]
    if p.weights.shape != q.weights.shape or not np.array_equal(columns[0], columns[1]):
        raise ValueError(
            f"p is {p} and q is {q}, but they must have the same columns and as many hidden units. "
            "For other models, average the difference of their log_marginal over samples of p."
        )
    if layer == "joint":
        log_z, gap = total.log_z_and_mean(
            lambda means: _joint_log_weight(own, own, means) - _joint_log_weight(own, theirs, means)
        )
        value = gap - log_z
    else:
        relabelling, sides = _relabelling(own, theirs), other.sides()
        shift, sign = relabelling[:2] if layer == "visible" else relabelling[2:]
        # The states of `q`, under the labels that `p` gives them.
        relabelled = sides._replace(
            weights=sides.weights * sign[None],
            summed_bias=sides.summed_bias + dot(sides.weights, shift),
            listed_bias=sign * sides.listed_bias,
        )
        value = _mean_log_ratio(total.sides(), relabelled, total.options) - dot(
            shift, sides.listed_bias
        )
    names = ["visible_bias", "hidden_bias"] if layer == "joint" else [f"{layer}_bias"]
    excluded = [jnp.isneginf(getattr(q, n)) & jnp.isfinite(getattr(p, n)) for n in names]
    return value + other.log_z() + jnp.where(jnp.concatenate(excluded).any(), jnp.inf, 0.0)
