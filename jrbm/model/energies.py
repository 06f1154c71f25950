"""Energy, free energy and the means of one layer given the other."""

import math
from typing import Any

import jax
from jax.tree_util import Partial

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.standardisation import CastStates, to_data_units, to_features
from jrbm.layers.states import cast_states, check_states
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import checks, xp
from jrbm.runtime.arrays import Array, ArrayLike, dense
from jrbm.runtime.batches import Batch, RowCost, map_rows
from jrbm.runtime.compiling import public_function, suits_host
from jrbm.runtime.loops import Progress
from jrbm.runtime.maths import add_bias, bias_term, dot, match_rank

# NumPy takes as long for so many multiply-adds as for one exponential.
_PRODUCTS_PER_TERM = 8


def hidden_input(params: RBM, v: Array) -> Array:
    """c + φ·W. Here and in all private code, `v` and `h` hold features, in standard units."""
    return add_bias(dot(v, params.weights), params.hidden_bias)


def visible_input(params: RBM, h: Array) -> Array:
    """b + W·ψ"""
    return add_bias(dot(h, params.weights.T), params.visible_bias)


def hidden_means(params: RBM, v: Array) -> Array:
    return params.hidden_layer.mean(hidden_input(params, v))


def log_base(layer: Layer, features: Array) -> Array:
    """`base` for whole states, in the data's own units."""
    if layer.layout.is_discrete:
        return features.dtype.type(0)
    return layer.base(features).sum(-1) - standardisation.log_scales(layer, features.dtype).sum()


def log_weight(params: RBM, v: Array) -> Array:
    """-F(v) - base(v)"""
    summed = params.hidden_layer.normaliser(hidden_input(params, v)).sum(-1)
    return bias_term(v, params.visible_bias) + summed


def log_density(params: RBM, v: Array) -> Array:
    """-F(v)"""
    return log_base(params.layer, v) + log_weight(params, v)


def terms_per_row(params: RBM) -> float:
    """The work of one pass through the weights, as `suits_host` counts it."""
    return sum(params.weights.shape) + params.weights.size / _PRODUCTS_PER_TERM


def _of_states(function: Partial, params: RBM, numbers: Array, states: CastStates) -> Any:
    return function(params, to_features(params.layer, states), numbers)


def map_states(
    function: Partial,
    params: RBM,
    v: Array,
    terms: float | None = None,
    progress: bool | None = False,
) -> Any:
    """`function(params, features, row numbers)` over checked rows. It is written with `xp`.

    One that needs more than a pass through the weights holds all its `terms` for a row at once.
    """

    def call(batch: Batch, context: Any, rows: Array) -> Any:
        states = cast_states(params.layer, rows, params.weights.dtype)
        return batch.call(Partial(_of_states), *context, batch.numbers, states)

    width, terms = int(terms or max(params.weights.shape)), terms or terms_per_row(params)
    return map_rows(call, (function, params), v, cost=RowCost(width, terms), progress=progress)


def means_given_other(params: RBM, v: Array, _: Array) -> Array:
    return to_data_units(params.hidden_layer, hidden_means(params, v))


def _energy(params: RBM, v: CastStates, h: CastStates) -> Array:
    visible, hidden = to_features(params.layer, v), to_features(params.hidden_layer, h)
    visible, hidden = match_rank(visible, hidden), match_rank(hidden, visible)
    coupling = (dot(visible, params.weights) * hidden).sum(-1)
    own = log_base(params.layer, visible) + bias_term(visible, params.visible_bias)
    return (
        -coupling
        - own
        - log_base(params.hidden_layer, hidden)
        - bias_term(hidden, params.hidden_bias)
    )


@public_function
def energy(params: RBM, v: ArrayLike, h: ArrayLike) -> jax.Array:
    """Of joint states: `E(v, h) = -base(v) - base(h) - φ(v)·(b + W·ψ(h)) - c·ψ(h)`.

    Args:
        params: The model.
        v: Visible states, shaped `(..., columns)`.
        h: Hidden states, shaped `(..., units)`. Their leading axes broadcast against those of `v`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.energy(model, [1, 0], [1, 1]))
        0.75
    """
    params = check_params(params)
    layers, dtype = (params.layer, params.hidden_layer), params.weights.dtype
    v, h = check_states(layers[0], v), check_states(layers[1], h, "h")
    shape = checks.check_broadcast(v=v.shape[:-1], h=h.shape[:-1])

    def of_rows(batch: Batch, params: RBM, *rows: Array) -> Array:
        cast = (cast_states(*each, dtype) for each in zip(layers, rows, strict=True))
        return batch.call(Partial(_energy), params, *cast)

    # Cut into rows, a table of all pairs would repeat each product.
    if shape not in (v.shape[:-1], h.shape[:-1]):
        on_host = xp.is_host(params, v, h) and suits_host(math.prod(shape) * terms_per_row(params))
        return of_rows(Batch(shape, Progress("", 0, False), on_host), params, dense(v), dense(h))
    cost = RowCost(max(params.weights.shape), terms_per_row(params))
    return map_rows(of_rows, params, v, h, cost=cost)


@public_function
def visible_mean(params: RBM, h: ArrayLike) -> jax.Array:
    """The mean of each feature given `h`. For a binary unit it is `sigmoid(b + W·h)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.visible_mean(model, [0, 1])[1]:.4f}")
        0.8808
    """
    swapped = swap_layers(with_resolved_units(check_params(params), "visible"))
    return map_states(Partial(means_given_other), swapped, check_states(swapped.layer, h, "h"))
