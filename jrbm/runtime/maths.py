"""Arithmetic that keeps its precision on every device, and through derivatives."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, Scalar
from jrbm.runtime.vmap_rules import for_every_model

# How far a value may stray from where it belongs by rounding alone.
ROUNDING = 1e-6
# BLAS's threads spin after a product, and would take cores from the kernel that runs next. It
# starts none for a product of up to this many multiply-adds, so products are cut into such pieces,
_TERMS_ON_ONE_THREAD = 2**18
# unless they are so long that the threads repay it.
_LEAST_TERMS_FOR_THREADS = 2**26
# A second factor that is too large for such pieces is cut into blocks of columns, of this size.
_BLOCK_SIZE = 2**13
_LEAST_ROWS_FOR_BLOCKS = 16
# A pass over fewer numbers takes less time than a branch around it.
_LEAST_SIZE_TO_BRANCH = 2**15


def dot(a: Array, b: Array) -> Array:
    """Returns `a @ b` at full precision. By default, GPUs and TPUs would round its inputs."""
    if xp.is_host(a, b):
        return _dot_in_numpy(np.asarray(a), np.asarray(b))
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def sum_of_rows(weights: Array, rows: Array) -> Array:
    """Returns `weights @ rows` for a vector. As a product, XLA takes four times as long on CPUs."""
    return (weights[:, None] * rows).sum(0)


def _dot_in_numpy(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns `a @ b`, on one thread unless it is long."""
    if b.ndim == 1:
        return (a * b).sum(-1)
    if b.ndim > 2 or b.size == 0 or a.size * b.shape[1] >= _LEAST_TERMS_FOR_THREADS:
        return a @ b
    depth, width = b.shape
    rows = a.reshape(-1, depth)
    piece_size = _TERMS_ON_ONE_THREAD // b.size
    if piece_size < 2 and min(len(rows), width) >= _LEAST_ROWS_FOR_BLOCKS:
        blocks = np.array_split(b, min(width, math.ceil(b.size / _BLOCK_SIZE)), axis=1)
        return np.concatenate([_dot_in_numpy(a, block) for block in blocks], axis=-1)
    # A product with a vector gets threads much sooner, and einsum uses no BLAS.
    if min(piece_size, len(rows), width) < 2:
        return np.einsum("...i,ij->...j", a, b)
    if len(rows) <= piece_size:
        product = rows @ b
    else:
        padded = np.pad(rows, ((0, -len(rows) % piece_size), (0, 0)))
        product = (padded.reshape(-1, piece_size, depth) @ b).reshape(-1, width)[: len(rows)]
    return product.reshape(*a.shape[:-1], width)


def match_rank(values: Scalar | float, rows: Scalar) -> Array:
    """Gives `values` leading axes of length 1, up to the rank of `rows`. A scalar stays as it is.

    Broadcasting would do the same, but a user may have set JAX to forbid that.
    """
    missing = rows.ndim - np.ndim(values)
    if missing > 0 and np.ndim(values) > 0:
        return xp.expand_dims(values, tuple(range(missing)))
    return values  # type: ignore[return-value]


def add_bias(inputs: Array, bias: Array) -> Array:
    """Adds a vector to each row of `inputs`."""
    return inputs + match_rank(bias, inputs)


def bias_term(states: Array, bias: Array, shift: Array | None = None) -> Array:
    """Returns `(states - shift) · bias` by row. A bias of -inf counts only if its unit is on."""
    never_on = bias == -np.inf
    finite_bias = xp.where(never_on, 0, bias)
    shifted = states if shift is None else add_bias(states, -shift)
    # Unlike a matrix product, XLA fuses this form, and so stores no shifted rows.
    finite_part = (shifted * match_rank(finite_bias, states)).sum(-1)
    if xp.is_host(bias) and not never_on.any():
        return finite_part
    zeros = xp.zeros_like(finite_part)

    def minus_infinity_where_on() -> Array:
        is_impossible = ((states > ROUNDING) & match_rank(never_on, states)).any(-1)
        return xp.where(is_impossible, -np.inf, zeros)

    if jax.export.is_symbolic_dim(states.size) or states.size < _LEAST_SIZE_TO_BRANCH:
        return finite_part + minus_infinity_where_on()
    # Few models have such a bias, and the test takes longer than the product.
    has_none = for_every_model(~xp.any(never_on))
    return finite_part + xp.switch(has_none, [minus_infinity_where_on, lambda: zeros])


@xp.custom_jvp
def sigmoid(logits: Array) -> Array:
    """Returns `1 / (1 + exp(-logits))`."""
    # `lax.logistic` is this formula too, but it ignores a request for accuracy.
    with np.errstate(over="ignore"):
        return 1 / (1 + xp.exp(-logits))


# The usual derivative, s·(1 - s), rounds to 0 above 17.
sigmoid.defjvps(lambda tangent, mean, logits: tangent * (mean * sigmoid(-logits)))


@xp.custom_jvp
def softplus(logits: Array) -> Array:
    """Returns `log(1 + exp(logits))`, with no overflow."""
    return xp.maximum(logits, 0) + xp.log1p(xp.exp(-xp.abs(logits)))


# The derivatives of max and abs would give 0 at 0.
softplus.defjvps(lambda tangent, _, logits: tangent * sigmoid(logits))


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def largest_log(logs: Array, axis: int | None) -> Array:
    """Returns the maximum along an axis, which is kept, to subtract from `logs` before `exp`.

    Its derivative is that of the largest logs too, so the subtraction centres their derivatives.
    Held constant, it would leave a second derivative as `E[x²] - E[x]²`, which rounding ruins.
    """
    return logs.max(axis, keepdims=True, initial=-np.inf)


@largest_log.defjvp
def _largest_log_jvp(
    axis: int | None, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (logs,) = primals
    (changes,) = tangents
    top = largest_log(logs, axis)
    # A test for equality could find none, as XLA may compute `logs` twice and round differently.
    is_near_top = logs >= top - 1
    count = xp.maximum(is_near_top.astype(logs.dtype).sum(axis, keepdims=True), 1)
    return top, xp.where(is_near_top, changes, 0).sum(axis, keepdims=True) / count


def logsumexp(logs: Array, axis: int = -1) -> Array:
    """Returns `log(sum(exp(logs)))` along an axis, with no overflow."""
    return _logsumexp(logs, axis)


@partial(xp.custom_jvp, nondiff_argnums=(1,))
def _logsumexp(logs: Array, axis: int) -> Array:
    top, weights = _scaled_weights(logs, axis)
    return xp.log(weights.sum(axis)) + top.squeeze(axis)


@_logsumexp.defjvp
def _logsumexp_jvp(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # Only later derivatives need centring, so this one skips that of `largest_log`.
    (logs,) = primals
    (changes,) = tangents
    top, weights = _scaled_weights(logs, axis)
    total = weights.sum(axis)
    return xp.log(total) + top.squeeze(axis), (weights * changes).sum(axis) / total


def _scaled_weights(logs: Array, axis: int) -> tuple[Array, Array]:
    """Returns a finite `top` near the largest log along an axis, and `exp(logs - top)`."""
    top = largest_log(logs, axis)
    top = xp.where(xp.isfinite(top), top, 0)
    return top, xp.exp(logs - top)


def log_softmax(logits: Array) -> Array:
    """Returns the log of `softmax`, with no underflow."""
    logits = logits - largest_log(logits, -1)
    return logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))


def softmax(logits: Array) -> Array:
    """Returns `exp(logits)`, scaled to add up to 1 along the last axis."""
    weights = xp.exp(logits - largest_log(logits, -1))
    return weights / weights.sum(-1, keepdims=True)


def invert_triangle(lower: Array) -> Array:
    """Returns the inverse of a lower triangular matrix."""
    if xp.is_host(lower):
        return np.tril(np.linalg.inv(lower.astype(float))).astype(lower.dtype)
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def cholesky(matrix: Array) -> Array:
    """Returns the lower triangle `L` for which `L @ L.T` is the positive definite `matrix`."""
    if xp.is_host(matrix):
        return np.linalg.cholesky(matrix.astype(float)).astype(matrix.dtype)
    return lax.linalg.cholesky(jnp.asarray(matrix))
