"""The energy of a joint state, and what follows from it when one layer is given.

    -E(v, h) = base(v) + base(h) + b·φ(v) + c·ψ(h) + φ(v)·W·ψ(h)
    -F(v)    = base(v) + b·φ(v) + Σ normaliser(c + φ(v)·W)

For binary units, `φ(v) = v`, `base` is 0, and the normaliser is softplus. Outside the public
functions, `v` and `h` always hold features in standard units, shaped `(..., features)`.
"""

import math
from typing import Any

import jax
from jax.tree_util import Partial

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.standardisation import CastStates, to_data_units, to_features
from jrbm.layers.states import cast_states, cast_traced
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.rbm import RBM, swap_layers
from jrbm.model.rows import check_rows
from jrbm.runtime import checks, xp
from jrbm.runtime.arrays import Array, ArrayLike, dense
from jrbm.runtime.batches import Batch, RowCost, map_rows
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import call_compiled, suits_host
from jrbm.runtime.maths import add_bias, bias_term, dot, match_rank
from jrbm.runtime.public import public_function
from jrbm.runtime.reductions import all_in_row

# NumPy takes as long for this many multiply-adds as for one exponential.
_PRODUCTS_PER_TERM = 8


def hidden_input(params: RBM, v: Array) -> Array:
    """Returns `c + v·W`, shaped `(..., hidden features)`."""
    return add_bias(dot(v, params.weights), params.hidden_bias)


def visible_input(params: RBM, h: Array) -> Array:
    """Returns `b + W·h`, shaped `(..., visible features)`."""
    return add_bias(dot(h, params.weights.T), params.visible_bias)


def hidden_means(params: RBM, v: Array) -> Array:
    """Returns the mean of `h` given `v`: `sigmoid(c + v·W)` for binary units."""
    return params.hidden_layer.mean(hidden_input(params, v))


def log_weight(params: RBM, v: Array) -> Array:
    """Returns `b·v + Σ normaliser(c + v·W)`, which is `-F(v)` without its base: `(...)`."""
    summed_out = params.hidden_layer.total_normaliser(hidden_input(params, v))
    return bias_term(v, params.visible_bias) + summed_out


def log_base(layer: Layer, features: Array) -> Array:
    """Returns `base` summed over the columns, as a density in the data's own units: `(...)`."""
    if layer.layout.is_discrete:
        return features.dtype.type(0)
    return layer.base(features).sum(-1) - standardisation.log_scales(layer, features.dtype).sum()


def log_density(params: RBM, v: Array) -> Array:
    """Returns `-F(v)`, the log of the unnormalised probability or density: `(...)`."""
    return log_base(params.layer, v) + log_weight(params, v)


def terms_per_row(params: RBM) -> float:
    """Returns the work of one row's pass through the weights, as `suits_host` counts it."""
    return terms_per_pass(*params.weights.shape)


def terms_per_pass(num_visible: int, num_hidden: int) -> float:
    """Returns the same for any weights with so many rows and columns."""
    return num_visible + num_hidden + num_visible * num_hidden / _PRODUCTS_PER_TERM


def _cost_of_a_pass(params: RBM) -> RowCost:
    return RowCost(numbers=max(params.weights.shape), terms=terms_per_row(params))


def map_states(function: Partial, params: RBM, states: Array) -> Any:
    """Calls `function(params, features, row numbers)` on batches of states, and joins the results.

    Args:
        function: It is written with `xp`, treats each row alone, and costs about one pass through
            the weights. The row numbers, shaped `(..., 1)`, let it give each row its own seed.
        params: A checked model.
        states: Those of `check_rows`, shaped `(..., columns)`.
    """

    def of_batch(batch: Batch, context: tuple[Partial, RBM], states: Array) -> Any:
        if xp.has_tracers(states):
            return batch.call(Partial(_call_on_traced_states), *context, states, batch.numbers)
        cast = cast_states(params.layer, states, params.weights.dtype)
        return batch.call(Partial(_call_on_features), *context, cast, batch.numbers)

    return map_rows(of_batch, (function, params), states, cost=_cost_of_a_pass(params))


def _call_on_features(function: Partial, params: RBM, states: CastStates, numbers: Array) -> Any:
    return function(params, to_features(params.layer, states), numbers)


def _call_on_traced_states(function: Partial, params: RBM, states: Array, numbers: Array) -> Any:
    """Makes the results of bad rows NaN. Doing so to the rows themselves would copy them all."""
    values, is_valid = cast_traced(params.layer, states, params.weights.dtype)
    is_valid_row = all_in_row(is_valid)

    def spoil(result: Array) -> Array:
        new_axes = (1,) * (result.ndim - is_valid_row.ndim)
        return nan_unless(is_valid_row.reshape(is_valid_row.shape + new_axes), result)

    return jax.tree.map(spoil, _call_on_features(function, params, CastStates(values), numbers))


def hidden_means_in_data_units(params: RBM, v: Array, row_numbers: Array) -> Array:
    """Returns the mean of `h` given `v`, in the data's own units. It is for `map_states`."""
    return to_data_units(params.hidden_layer, hidden_means(params, v))


@public_function
def visible_mean(params: RBM, h: ArrayLike) -> Array:
    """The mean of each visible feature given `h`. For a binary unit it is `sigmoid(b + W·h)`.

    Args:
        params: The model, of any size.
        h: Hidden states, shaped `(..., units)`.

    Returns:
        The means in the data's own units, shaped `(..., features)`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.visible_mean(model, [0, 1])[1]:.4f}")
        0.8808
    """
    swapped = swap_layers(with_resolved_units(check_params(params), "visible"))
    states = check_rows(swapped, h, name="h").states
    return map_states(Partial(hidden_means_in_data_units), swapped, states)


@public_function
def energy(params: RBM, v: ArrayLike, h: ArrayLike) -> Array:
    """The energy of joint states: `E(v, h) = -base(v) - base(h) - φ(v)·(b + W·ψ(h)) - c·ψ(h)`.

    Args:
        params: The model.
        v: Visible states, shaped `(..., columns)`.
        h: Hidden states, shaped `(..., units)`. Their leading axes broadcast against those of `v`.

    Returns:
        One value for each pair of states, shaped `(...)`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.energy(model, [1, 0], [1, 1]))
        0.75
    """
    params = check_params(params)
    v = check_rows(params, v).states
    h = check_rows(swap_layers(params), h, name="h").states
    shape = checks.check_broadcast(v=v.shape[:-1], h=h.shape[:-1])

    def cast(v: Array, h: Array) -> tuple[CastStates, CastStates]:
        dtype = params.weights.dtype
        return cast_states(params.layer, v, dtype), cast_states(params.hidden_layer, h, dtype)

    def of_batch(batch: Batch, params: RBM, v: Array, h: Array) -> Array:
        return batch.call(Partial(_energy), params, *cast(v, h))

    if shape in (v.shape[:-1], h.shape[:-1]):
        return map_rows(of_batch, params, v, h, cost=_cost_of_a_pass(params))
    # Cut into rows, a table of all pairs would repeat each product, so it is taken whole.
    visible, hidden = cast(dense(v), dense(h))
    if xp.is_host(params, v, h) and suits_host(math.prod(shape) * terms_per_row(params)):
        return _energy(params, visible, hidden)
    return call_compiled(Partial(_energy), params, visible, hidden)


def _energy(params: RBM, visible: CastStates, hidden: CastStates) -> Array:
    v = to_features(params.layer, visible)
    h = to_features(params.hidden_layer, hidden)
    v = match_rank(v, h)
    h = match_rank(h, v)
    of_visible = log_base(params.layer, v) + bias_term(v, params.visible_bias)
    of_hidden = log_base(params.hidden_layer, h) + bias_term(h, params.hidden_bias)
    of_both = (dot(v, params.weights) * h).sum(-1)
    return -(of_both + of_visible + of_hidden)
