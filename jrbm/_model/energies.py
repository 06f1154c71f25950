"""Energy, free energy and the conditionals of one layer given the other."""

import jax

from jrbm._base import ArrayLike, add_bias, bias_term, checks, dot, sigmoid, softplus
from jrbm._layers import Binary, check_features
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


def check_visible(params: RBM, v: ArrayLike, name: str = "v") -> tuple[RBM, jax.Array]:
    params = check_params(params)
    return params, check_features(params.layer, v, params.weights.dtype, name)


def check_hidden(params: RBM, h: ArrayLike) -> tuple[RBM, jax.Array]:
    params = check_params(params)
    return params, check_features(Binary(len(params.hidden_bias)), h, params.weights.dtype, "h")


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
    params, v = check_visible(params, v)
    h = check_features(Binary(len(params.hidden_bias)), h, v.dtype, "h")
    rank = len(checks.check_broadcast(v=v.shape[:-1], h=h.shape[:-1])) + 1
    v, h = (jax.lax.broadcast_to_rank(states, rank) for states in (v, h))
    coupling = (dot(v, params.weights) * h).sum(-1) + params.layer.base(v).sum(-1)
    return -coupling - bias_term(v, params.visible_bias) - bias_term(h, params.hidden_bias)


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
    return -log_density(*check_visible(params, v))


def hidden_mean(params: RBM, v: ArrayLike) -> jax.Array:
    """`p(h = 1 | v) = sigmoid(c + φ(v)·W)`, shaped `(..., H)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.hidden_mean(model, [1, 0])[0]:.4f}")
        0.6225
    """
    return sigmoid(hidden_input(*check_visible(params, v)))


def visible_mean(params: RBM, h: ArrayLike) -> jax.Array:
    """The mean of each feature given `h`. For a binary unit it is `sigmoid(b + W·h)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.visible_mean(model, [0, 1])[1]:.4f}")
        0.8808
    """
    params, h = check_hidden(params, h)
    return params.layer.in_data_units(params.layer.mean(visible_input(params, h)))
