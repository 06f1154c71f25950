"""What is particular to a layer of binary units: its log-normaliser, mean and draw."""

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._checks import ROUNDING


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A matrix product at full precision. By default GPUs and TPUs round its inputs."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def add_bias(inputs: jax.Array, bias: jax.Array) -> jax.Array:
    """`inputs + bias`, also where the caller forbids rank promotion."""
    return inputs + lax.broadcast_to_rank(bias, inputs.ndim)


def bias_term(states: jax.Array, bias: jax.Array) -> jax.Array:
    """`states · bias`, where a bias of -inf counts only if its unit is on."""
    never_on = jnp.isneginf(bias)
    impossible = (states > ROUNDING) & lax.broadcast_to_rank(never_on, states.ndim)
    return dot(states, jnp.where(never_on, 0, bias)) + jnp.where(impossible.any(-1), -jnp.inf, 0)


@jax.custom_jvp
def sigmoid(logits: jax.Array) -> jax.Array:
    """A unit's mean."""
    return jax.nn.sigmoid(logits)


# The stock slope, s·(1 - s), rounds to 0 above 17.
sigmoid.defjvps(lambda tangent, mean, logits: tangent * (mean * sigmoid(-logits)))


@jax.custom_jvp
def softplus(logits: jax.Array) -> jax.Array:
    """A unit's log-normaliser, log(1 + exp(logits))."""
    return jax.nn.softplus(logits)


softplus.defjvps(lambda tangent, _, logits: tangent * sigmoid(logits))


def softplus_change(before: jax.Array, after: jax.Array) -> jax.Array:
    """`softplus(after) - softplus(before)`, with one log in place of two. Not for derivatives."""
    ratio = (1 + jnp.exp(-jnp.abs(after))) / (1 + jnp.exp(-jnp.abs(before)))
    return jnp.log(ratio) + (jnp.maximum(after, 0) - jnp.maximum(before, 0))


@jax.jit
def logit(mean: jax.Array) -> jax.Array:
    return jnp.log(mean) - jnp.log1p(-mean)


def draw(uniform: jax.Array, logits: jax.Array) -> jax.Array:
    """Units that are on with probability sigmoid(logits), from uniforms in (0, 1].

    NaN stays NaN, where a plain comparison would give a plausible 0.
    """
    logits = lax.stop_gradient(logits)
    on = uniform * (1 + jnp.exp(-logits)) <= 1
    return jnp.where(jnp.isnan(logits), jnp.nan, on.astype(logits.dtype))
