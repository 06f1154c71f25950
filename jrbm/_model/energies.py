"""Energy, free energy and the conditionals of one layer given the other."""

from collections.abc import Callable
from typing import Any

import jax

from jrbm._base import (
    AnyArray,
    ArrayLike,
    add_bias,
    bias_term,
    checks,
    dense,
    dot,
    map_rows,
    sigmoid,
    softplus,
)
from jrbm._layers import Binary, cast_states, check_states, map_features
from jrbm._model.rbm import RBM
from jrbm._model.validation import check_params


def hidden_input(params: RBM, v: jax.Array) -> jax.Array:
    """c + φ·W. Here and in all private code, `v` holds the features φ of visible states."""
    return add_bias(dot(v, params.weights), params.hidden_bias)


def visible_input(params: RBM, h: jax.Array) -> jax.Array:
    """b + W·h"""
    return add_bias(dot(h, params.weights.T), params.visible_bias)


@jax.jit
def log_weight(params: RBM, v: jax.Array) -> jax.Array:
    """-F(v) - base(v)"""
    return bias_term(v, params.visible_bias) + softplus(hidden_input(params, v)).sum(-1)


@jax.jit
def log_density(params: RBM, v: jax.Array) -> jax.Array:
    """-F(v)"""
    return params.layer.base(v).sum(-1) + log_weight(params, v)


def map_visible(function: Callable[..., jax.Array], params: RBM, v: ArrayLike, *more: Any) -> Any:
    """`function(piece, params, features)` over a user's rows. It closes over `more`."""
    params = check_params(params)
    call, layer = (lambda piece, x: function(piece, params, x)), params.layer
    return map_features(call, (params, more), layer, check_states(layer, v))


def map_hidden(function: Callable[..., jax.Array], params: RBM, h: ArrayLike, *more: Any) -> Any:
    params = check_params(params)
    call, layer = (lambda piece, x: function(piece, params, x)), Binary(len(params.hidden_bias))
    return map_features(call, (params, more), layer, check_states(layer, h, "h"))


@jax.jit
def _energy(params: RBM, v: jax.Array, h: jax.Array) -> jax.Array:
    v = params.layer.features(v)
    v, h = (jax.lax.broadcast_to_rank(states, max(v.ndim, h.ndim)) for states in (v, h))
    coupling = (dot(v, params.weights) * h).sum(-1) + params.layer.base(v).sum(-1)
    return -coupling - bias_term(v, params.visible_bias) - bias_term(h, params.hidden_bias)


def energy(params: RBM, v: ArrayLike, h: ArrayLike) -> jax.Array:
    """The energy of joint states, `E(v, h) = -base(v) - φ(v)·(b + W·h) - c·h`.

    Args:
        params: The model.
        v: Visible states, shaped `(..., columns)`.
        h: Hidden states, shaped `(..., H)`. Their leading axes broadcast against those of `v`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.energy(model, [1, 0], [1, 1]))
        0.75
    """
    params = check_params(params)
    layer, hidden, dtype = params.layer, Binary(len(params.hidden_bias)), params.weights.dtype
    v, h = check_states(layer, v), check_states(hidden, h, "h")
    batch = checks.check_broadcast(v=v.shape[:-1], h=h.shape[:-1])

    def of_rows(_: Any, v: AnyArray, h: AnyArray) -> jax.Array:
        return _energy(params, cast_states(layer, v, dtype), cast_states(hidden, h, dtype))

    if batch != v.shape[:-1] and batch != h.shape[:-1]:
        return of_rows(None, dense(v), dense(h))  # A table of all pairs would repeat each product.
    return map_rows(of_rows, params, v, h, width=max(params.weights.shape))


def free_energy(params: RBM, v: ArrayLike) -> jax.Array:
    """The energy with `h` summed out: `-F(v) = base(v) + b·φ(v) + Σ_j softplus(c + φ(v)·W)_j`.

    Args:
        params: The model, of any size.
        v: Visible states, shaped `(..., columns)`.

    Returns:
        One value for each state, shaped `(...)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.free_energy(model, [1, 0]):.4f}")
        -1.6343
    """
    return map_visible(lambda _, params, v: -log_density(params, v), params, v)


def hidden_mean(params: RBM, v: ArrayLike) -> jax.Array:
    """`p(h = 1 | v) = sigmoid(c + φ(v)·W)`, shaped `(..., H)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.hidden_mean(model, [1, 0])[0]:.4f}")
        0.6225
    """
    return map_visible(lambda _, params, v: sigmoid(hidden_input(params, v)), params, v)


def visible_mean(params: RBM, h: ArrayLike) -> jax.Array:
    """The mean of each feature given `h`. For a binary unit it is `sigmoid(b + W·h)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.visible_mean(model, [0, 1])[1]:.4f}")
        0.8808
    """

    def of_rows(_: Any, params: RBM, h: jax.Array) -> jax.Array:
        return params.layer.in_data_units(params.layer.mean(visible_input(params, h)))

    return map_hidden(of_rows, params, h)
