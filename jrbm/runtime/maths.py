"""Arithmetic that keeps its precision on every device, and through derivatives."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.runtime import xp
from jrbm.runtime.arrays import Array

# How far a value may stray from where it belongs by rounding alone.
ROUNDING = 1e-6
# BLAS's threads spin after a product, and would take cores from the kernel that runs next. It
# starts none for a product of up to the first size, so all but long ones are cut into such pieces.
_TERMS_ON_ONE_THREAD, _LEAST_TERMS_FOR_THREADS = 2**18, 2**26


def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision. By default GPUs and TPUs round its inputs."""
    if not xp.is_host(a, b):
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
    if b.ndim == 1:
        return (a * b).sum(-1)
    if b.ndim > 2 or not b.size or a.size * b.shape[1] >= _LEAST_TERMS_FOR_THREADS:
        return a @ b
    rows, size = a.reshape(-1, len(b)), _TERMS_ON_ONE_THREAD // b.size
    if min(size, len(rows), b.shape[1]) < 2:  # Those with a vector get threads much sooner.
        return np.einsum("...i,ij->...j", a, b)
    if len(rows) <= size:
        return (rows @ b).reshape(*a.shape[:-1], b.shape[1])
    pieces = np.pad(rows, ((0, -len(rows) % size), (0, 0))).reshape(-1, size, len(b))
    return (pieces @ b).reshape(-1, b.shape[1])[: len(rows)].reshape(*a.shape[:-1], b.shape[1])


def match_rank(values: Array, rows: Array) -> Array:
    """`values` with the rank of `rows`, since a caller may forbid rank promotion."""
    spare = rows.ndim - np.ndim(values)
    return values[(None,) * spare] if spare > 0 and np.ndim(values) else values


def add_bias(inputs: Array, bias: Array) -> Array:
    return inputs + match_rank(bias, inputs)


def bias_term(states: Array, bias: Array) -> Array:
    """`states · bias`, where a bias of -inf counts only if its unit is on."""
    never_on = bias == -np.inf
    if xp.is_host(bias) and not never_on.any():
        return dot(states, bias)
    impossible = ((states > ROUNDING) & match_rank(never_on, states)).any(-1)
    return dot(states, xp.where(never_on, 0, bias)) + xp.where(
        impossible, -np.inf, bias.dtype.type(0)
    )


@xp.custom_jvp
def sigmoid(logits: Array) -> Array:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-logits)) if xp.is_host(logits) else lax.logistic(logits)


# The stock slope, s·(1 - s), rounds to 0 above 17.
sigmoid.defjvps(lambda tangent, mean, logits: tangent * (mean * sigmoid(-logits)))


@xp.custom_jvp
def softplus(logits: Array) -> Array:
    """log(1 + exp(logits))"""
    return xp.maximum(logits, 0) + xp.log1p(xp.exp(-abs(logits)))


softplus.defjvps(lambda tangent, _, logits: tangent * sigmoid(logits))


def logsumexp(logs: Array, axis: int = -1) -> Array:
    top = xp.stop_gradient(logs).max(axis, keepdims=True)
    top = xp.where(xp.isfinite(top), top, 0)
    return xp.log(xp.exp(logs - top).sum(axis)) + top.squeeze(axis)


def log_softmax(logits: Array) -> Array:
    logits = logits - xp.stop_gradient(logits).max(-1, keepdims=True)
    return logits - xp.log(xp.exp(logits).sum(-1, keepdims=True))


def softmax(logits: Array) -> Array:
    weights = xp.exp(logits - xp.stop_gradient(logits).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def invert_triangle(lower: Array) -> Array:
    if xp.is_host(lower):
        return np.tril(np.linalg.inv(lower.astype(float))).astype(lower.dtype)
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def cholesky(matrix: Array) -> Array:
    if xp.is_host(matrix):
        return np.linalg.cholesky(matrix.astype(float)).astype(matrix.dtype)
    return lax.linalg.cholesky(matrix)
