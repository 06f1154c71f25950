"""Entropies and divergences, of the joint distribution or of one layer."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact.enumeration import averages, tally
from jrbm.exact.enumeration.kernels.direct import log_weight
from jrbm.exact.enumeration.kernels.plan import Plan, Sides
from jrbm.exact.enumeration.sums import Options, log_z, read_means, sum_tiles, with_plan
from jrbm.exact.enumeration.tally import Tally
from jrbm.exact.evidence import ask, has_evidence
from jrbm.exact.given import ConditionedModel, nothing_known
from jrbm.exact.partition import Affine, map_moments
from jrbm.exact.rows import Question
from jrbm.exact.solver import prepare
from jrbm.layers import standardisation
from jrbm.model.centring import CentredLayer, CentredModel
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import checks, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.compiling import host_or_jit, public_function
from jrbm.runtime.maths import dot

_LAYERS = ("joint", "visible", "hidden")
_NORMAL_ENTROPY = math.log(math.tau * math.e) / 2


def _finite(bias: Array) -> Array:
    return xp.where(bias == -np.inf, 0, bias)


def _relabelling(p: CentredLayer, q: CentredLayer) -> Affine:
    """From the features of `p` to those of `q`. No column's distance from 0 enters it."""

    def linear(changes: Array) -> Array:
        moved = standardisation.shrink(q.layer, p.stretch(changes))
        return moved * q.sign[(None,) * (moved.ndim - 1)]

    gap = standardisation.origin(p.layer, p.shift.dtype) - standardisation.origin(
        q.layer, p.shift.dtype
    )
    return q.enter(
        standardisation.shrink(q.layer, gap + standardisation.stretch(p.layer, p.shift))
    ), linear


def _mean_base(p: RBM, q: RBM, gradient: RBM, relabelling: Affine, is_sheared: bool) -> Array:
    """That of the visible layer of `q`, under `p`. By Stein, `E[z·zᵀ] = I + E[z·inputsᵀ]`."""
    (shift, linear), size = relabelling, len(p.visible_bias)
    if q.layer.layout.is_discrete:
        return shift.dtype.type(0)
    noise = np.eye(size, dtype=shift.dtype) if is_sheared else np.ones((1, size), shift.dtype)
    pulls = linear(gradient.weights.T) * linear(p.weights.T)
    squares = xp.square(shift) + xp.square(linear(noise)).sum(0) + pulls.sum(0)
    squares += linear(gradient.visible_bias) * (2 * shift + linear(_finite(p.visible_bias)))
    return q.layer.mean_base(squares, p.layer, gradient.layer)


@host_or_jit
def _joint_log_weight(
    p: RBM, q: RBM, sides: list[tuple[CentredLayer, CentredLayer]] | None, gradient: RBM
) -> Array:
    """The mean of -E under `q`, in standard units, from the gradient of the log Z of `p`.

    It is affine in that gradient. `sides` has each layer of both, unless they are the same model.
    """
    maps: list[Affine] = [
        (xp.zeros_like(x), lambda same: same) for x in (p.visible_bias, p.hidden_bias)
    ]
    sheared = [False, False]
    if sides is not None:
        maps = [_relabelling(*pair) for pair in sides]
        sheared = [
            any(standardisation.triangle(x.layer) is not None for x in pair) for pair in sides
        ]
    means = map_moments(gradient, *maps)
    return (
        _mean_base(p, q, gradient, maps[0], sheared[0])
        + _mean_base(swap_layers(p), swap_layers(q), swap_layers(gradient), maps[1], sheared[1])
        + dot(_finite(q.visible_bias), means.visible)
        + dot(_finite(q.hidden_bias), means.hidden)
        + (q.weights * means.visible_hidden).sum()
    )


def _joint_log_ratio(
    p: RBM, q: RBM, sides: list[tuple[CentredLayer, CentredLayer]], gradient: RBM
) -> Array:
    return _joint_log_weight(p, p, None, gradient) - _joint_log_weight(p, q, sides, gradient)


def _add_log_weights(plan: Plan, other: Plan | None, tile: Array, total: Tally) -> Tally:
    logs = plan.log_weights(tile)
    total, weights = tally.weigh(total, logs)
    terms = weights * (logs if other is None else logs - other.log_weights(tile))
    return tally.add(total, (weights.sum(1).sum(), terms.sum(1).sum()))


def _sum_log_weights(plan: Plan, options: Options, other: Sides | None) -> Array:
    step = Partial(_add_log_weights, plan, other and plan.sibling(other))
    own_log_z, mean = read_means(sum_tiles(step, plan, np.zeros((), plan.dtype), options))
    return mean - own_log_z


@partial(xp.custom_jvp, nondiff_argnums=(2,))
def _mean_log_ratio(model: Sides, other: Sides | None, options: Options) -> Array:
    """The mean over the listed states of log p, less their log weight under any other model."""
    return with_plan(_sum_log_weights, model, options.replace(method="states"), other)


def _add_log_ratios(model: Sides, other: Sides | None, states: Array, weights: Array) -> Array:
    h = model.listed.features(states)
    ratios = log_weight(model, h) - (0 if other is None else log_weight(other, h))
    return dot(weights, xp.where(weights == 0, 0, ratios))


@_mean_log_ratio.defjvp
def _mean_log_ratio_jvp(options: Options, primals: Any, tangents: Any) -> Any:
    def plain(model: Sides, other: Sides | None) -> Array:
        add_up = Partial(_add_log_ratios, model, other)
        reducer = averages.make_reducer(add_up, model, (), len(model.weights))
        return averages.mean(model, reducer, options) - log_z(model, options)

    return jax.jvp(plain, primals[:2], tangents)


def _prepare(params: RBM, layer: str, is_given: bool, *sums: Any) -> tuple[CentredModel, Options]:
    checks.check_choice(layer, "layer", _LAYERS)
    alternative = (
        "average log_marginal over samples" if layer == "visible" else "use a smaller model"
    )
    listed = None if layer == "joint" else layer
    return prepare(params, None if is_given else alternative, *sums, listed=listed)


def _entropy(given: ConditionedModel) -> Array:
    total = given.total
    model, is_joint = total.sides(), total.options.listed is None
    if not is_joint and not model.summed.layout.is_linear:
        return -_mean_log_ratio(model, None, total.options)
    own_log_z, mean = total.log_z_and_mean(
        Partial(_joint_log_weight, total.params, total.params, None)
    )
    if not is_joint:  # Gaussian units add the same to every state's entropy.
        return own_log_z - mean - model.summed.num_columns * _NORMAL_ENTROPY
    hidden = standardisation.log_scales(given.hidden.layer, mean.dtype).sum()
    return own_log_z - mean + (hidden + given.log_volume - given.num_spare * _NORMAL_ENTROPY)


@public_function
def entropy(
    params: RBM,
    *,
    layer: str = "joint",
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact entropy in nats. By default it is that of `v` and `h` together, not of `v` alone.

    The joint entropy needs only the smaller layer to be enumerated. With real columns it is a
    differential entropy, in the data's own units. `layer="visible"` or `"hidden"` gives the entropy
    of that layer alone, and enumerates it. With `v` and `observed`, as in `log_marginal`, it is
    that of what each row leaves unknown. The other options are those of `log_partition`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.entropy(model, layer='visible'):.4f}")
        1.1859
    """
    sums = max_units, mesh, progress
    frame, options = _prepare(params, layer, has_evidence(v, observed), *sums)
    return ask(Question(Partial(_entropy)), frame, options, v, observed)


@public_function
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
    sums = max_units, mesh, progress
    (own, options), (theirs, _) = (_prepare(model, layer, False, *sums) for model in (p, q))
    sides = [(own.visible, theirs.visible), (own.hidden, theirs.hidden)]
    if not all(first.layer.layout.matches(second.layer.layout) for first, second in sides):
        raise ValueError(
            f"p is {own.params} and q is {theirs.params}, but they must have the same columns and "
            "hidden units. For other models, average the difference of their log_marginal over "
            "samples of p."
        )
    total, other = (nothing_known(frame, options).total for frame in (own, theirs))
    p, q = total.params, other.params
    if layer == "joint":
        own_log_z, gap = total.log_z_and_mean(Partial(_joint_log_ratio, p, q, sides))
        scales = [
            standardisation.log_scales(side.layer, gap.dtype) for pair in sides for side in pair
        ]
        value = gap - own_log_z + (scales[1] - scales[0]).sum() + (scales[3] - scales[2]).sum()
    else:
        (shift, linear), model = _relabelling(*sides[layer == "hidden"]), other.sides()
        # The states of `q`, under the labels that `p` gives them.
        relabelled = model._replace(
            weights=linear(model.weights),
            summed_bias=model.summed_bias + dot(model.weights, shift),
            listed_bias=linear(model.listed_bias),
        )
        value = _mean_log_ratio(total.sides(), relabelled, options) - dot(shift, model.listed_bias)
    value = value + other.log_z()
    names = ["visible_bias", "hidden_bias"] if layer == "joint" else [f"{layer}_bias"]
    excluded = [(getattr(q, n) == -np.inf) & xp.isfinite(getattr(p, n)) for n in names]
    # Rounding may take it below 0.
    least = xp.where(
        xp.concatenate(excluded).any(), np.inf, xp.maximum(-xp.stop_gradient(value), 0)
    )
    return value + least
