"""The mean log probability of the listed layer, from which its entropy and divergences follow."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.exact import direct
from jrbm.exact.enumeration import averages, sums
from jrbm.exact.enumeration.kernels.plan import Plan
from jrbm.exact.enumeration.loop import for_each_platform, plan_sum, sum_over_tiles
from jrbm.exact.enumeration.running_sum import RunningSum
from jrbm.exact.options import Options
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot


@partial(xp.custom_jvp, nondiff_argnums=(1,))
@for_each_platform
def mean_log_ratio(model: RBM, options: Options, other: RBM | None) -> Array:
    """Returns the mean under `model` of `log p(h)`, less the log weight of `h` under any `other`.

    It takes the log weights that the kernel gives anyway, and so costs little more than log Z.
    """
    plan = plan_sum(model, options.replace(method="states"))
    other_plan = None if other is None else plan.with_same_tiles(other)
    add_tile = Partial(_add_log_ratios, plan, other_plan)
    log_z, mean = sum_over_tiles(add_tile, plan, options, np.zeros((), plan.dtype))
    return mean - log_z


def _add_log_ratios(plan: Plan, other: Plan | None, tile: Array, total: RunningSum) -> RunningSum:
    log_weights = plan.log_weights(tile)
    total, weights = total.rescaled_for(log_weights)
    log_ratios = log_weights if other is None else log_weights - other.log_weights(tile)
    return total.add(weights.sum(1).sum(), (weights * log_ratios).sum(1).sum())


@mean_log_ratio.defjvp
def _mean_log_ratio_jvp(options: Options, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Derivatives take it as the mean of a function, which `averages` can differentiate."""

    def as_average(model: RBM, other: RBM | None) -> Array:
        weighted_sum = Partial(_sum_log_ratios, model, other)
        summand = averages.make_summand(weighted_sum, model, (), len(model.visible_bias))
        return averages.mean(model, options, summand) - sums.log_z(model, options)

    return jax.jvp(as_average, primals, tangents)


def _sum_log_ratios(model: RBM, other: RBM | None, states: Array, weights: Array) -> Array:
    h = model.hidden_layer.features(states)
    log_ratios = direct.log_weight(model, h)
    if other is not None:
        log_ratios = log_ratios - direct.log_weight(other, h)
    return dot(weights, xp.where(weights == 0, 0, log_ratios))
