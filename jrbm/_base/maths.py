"""Arithmetic that keeps its precision on every device, and through derivatives."""

import jax
import jax.numpy as jnp
from jax import lax

# How far a value may stray from where it belongs by rounding alone.
ROUNDING = 1e-6


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A matrix product at full precision. By default GPUs and TPUs round its inputs."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def per_row(values: jax.Array, rows: jax.Array) -> jax.Array:
    """`values` with the rank of `rows`, since a caller may forbid rank promotion."""
    return lax.broadcast_to_rank(values, rows.ndim) if jnp.ndim(values) else values


def add_bias(inputs: jax.Array, bias: jax.Array) -> jax.Array:
    return inputs + per_row(bias, inputs)


def bias_term(states: jax.Array, bias: jax.Array) -> jax.Array:
    """`states · bias`, where a bias of -inf counts only if its unit is on."""
    never_on = jnp.isneginf(bias)
    impossible = (states > ROUNDING) & per_row(never_on, states)
    return dot(states, jnp.where(never_on, 0, bias)) + jnp.where(impossible.any(-1), -jnp.inf, 0.0)


@jax.custom_jvp
def sigmoid(logits: jax.Array) -> jax.Array:
    return jax.nn.sigmoid(logits)


# The stock slope, s·(1 - s), rounds to 0 above 17.
sigmoid.defjvps(lambda tangent, mean, logits: tangent * (mean * sigmoid(-logits)))


@jax.custom_jvp
def softplus(logits: jax.Array) -> jax.Array:
    """log(1 + exp(logits))"""
    return jax.nn.softplus(logits)


softplus.defjvps(lambda tangent, _, logits: tangent * sigmoid(logits))
