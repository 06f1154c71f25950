"""The direct kernel: one softplus for each hidden state and visible unit, for any weights."""

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._layer import dot, sigmoid, softplus
from jrbm._params import RBM

# For each lane of the platform: about a thousand states of an MNIST model on a CPU.
_TERMS_AT_ONCE = 2**17


def _batch_size(params: RBM, low: jax.Array, high: jax.Array, lanes: int) -> int:
    fitting = max(1, _TERMS_AT_ONCE * lanes // (len(low) * len(params.visible_bias)))
    return min(len(high), 1 << (fitting.bit_length() - 1))


def _inputs(params: RBM, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The two parts of b + W·h: one row for each low state, and one for each high state."""
    low_weights, high_weights = jnp.split(params.weights, [low.shape[1]], axis=1)
    return dot(low, low_weights.T), params.visible_bias[None] + dot(high, high_weights.T)


def log_normalisers(params: RBM, low: jax.Array, high: jax.Array, lanes: int) -> jax.Array:
    """Σ_i softplus(b + W·h)_i for each state of a tile, shaped `(high, low)`."""
    from_low, from_high = _inputs(params, low, high)

    @jax.checkpoint
    def row(high_part: jax.Array) -> jax.Array:
        return jax.vmap(lambda low_part: softplus(high_part + low_part).sum())(from_low)

    return lax.map(row, from_high, batch_size=_batch_size(params, low, high, lanes))


def weighted_means(
    params: RBM, low: jax.Array, high: jax.Array, weights: jax.Array, lanes: int
) -> tuple[jax.Array, jax.Array]:
    """Sums of weight × p(v = 1 | h): for each low state `(low, V)`, and each high `(high, V)`."""
    from_low, from_high = _inputs(params, low, high)

    @jax.checkpoint
    def add_rows(
        by_low: jax.Array, rows: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        high_parts, row_weights = rows
        means = sigmoid(high_parts[:, None] + from_low[None])
        by_high = dot(row_weights[:, None], means)[:, 0]
        terms = row_weights[:, :, None] * means
        return by_low + terms.sum(0), by_high

    size = _batch_size(params, low, high, lanes)
    batches = tuple(x.reshape(-1, size, x.shape[1]) for x in (from_high, weights))
    start = jnp.zeros_like(weights, shape=from_low.shape)
    by_low, by_high = lax.scan(add_rows, start, batches)  # type: ignore[arg-type]
    return by_low, by_high.reshape(from_high.shape)
