"""Energy, free energy and the conditionals of one layer given the other."""

import jax

from jrbm._checks import ArrayLike, check_broadcast, check_states
from jrbm._layer import add_bias, bias_term, dot, sigmoid, softplus
from jrbm._params import RBM, check_params


def hidden_input(params: RBM, v: jax.Array) -> jax.Array:
    """c + v·W"""
    return add_bias(dot(v, params.weights), params.hidden_bias)


def visible_input(params: RBM, h: jax.Array) -> jax.Array:
    """b + W·h"""
    return add_bias(dot(h, params.weights.T), params.visible_bias)


@jax.jit
def log_weight(params: RBM, v: jax.Array) -> jax.Array:
    """-F(v), for inputs that are already checked."""
    return bias_term(v, params.visible_bias) + softplus(hidden_input(params, v)).sum(-1)


def check_visible(params: RBM, v: ArrayLike, name: str = "v") -> tuple[RBM, jax.Array]:
    params = check_params(params)
    return params, check_states(v, params.weights.shape[0], params.weights.dtype, name)


def check_hidden(params: RBM, h: ArrayLike) -> tuple[RBM, jax.Array]:
    params = check_params(params)
    return params, check_states(h, params.weights.shape[1], params.weights.dtype, "h")


def energy(params: RBM, v: ArrayLike, h: ArrayLike) -> jax.Array:
    """The energy of joint states, `E(v, h) = -v·W·h - b·v - c·h`.

    Args:
        params: The model.
        v: Visible states, shaped `(..., V)`.
        h: Hidden states, shaped `(..., H)`. Their leading axes broadcast against those of `v`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.energy(model, [1, 0], [1, 1]))
        0.75
    """
    params, v = check_visible(params, v)
    h = check_states(h, params.weights.shape[1], v.dtype, "h")
    rank = len(check_broadcast(v=v.shape[:-1], h=h.shape[:-1])) + 1
    v, h = (jax.lax.broadcast_to_rank(states, rank) for states in (v, h))
    coupling = (dot(v, params.weights) * h).sum(-1)
    return -coupling - bias_term(v, params.visible_bias) - bias_term(h, params.hidden_bias)


def free_energy(params: RBM, v: ArrayLike) -> jax.Array:
    """The energy with the hidden layer summed out, `F(v) = -b·v - Σ_j softplus(c_j + (v·W)_j)`.

    Args:
        params: The model, of any size.
        v: Visible states in [0, 1], shaped `(..., V)`.

    Returns:
        One value for each state, shaped `(...)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.free_energy(model, [1, 0]):.4f}")
        -1.6343
    """
    return -log_weight(*check_visible(params, v))


def hidden_mean(params: RBM, v: ArrayLike) -> jax.Array:
    """`p(h = 1 | v) = sigmoid(c + v·W)`, shaped `(..., H)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.hidden_mean(model, [1, 0])[0]:.4f}")
        0.6225
    """
    return sigmoid(hidden_input(*check_visible(params, v)))


def visible_mean(params: RBM, h: ArrayLike) -> jax.Array:
    """`p(v = 1 | h) = sigmoid(b + W·h)`, shaped `(..., V)`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.visible_mean(model, [0, 1])[1]:.4f}")
        0.8808
    """
    return sigmoid(visible_input(*check_hidden(params, h)))
