"""log Z as a careful JAX user would write it, with nothing from the library."""

import jax
import jax.numpy as jnp

TILE = 1024


def gaussian(inputs):
    return inputs**2 / 2


def categorical(count):
    return lambda inputs: jax.nn.logsumexp(inputs.reshape(-1, count), axis=-1)


def log_partition(params, checkpoint=False, normaliser=jax.nn.softplus):
    w, b, c = params.weights, params.visible_bias, params.hidden_bias
    if w.shape[0] < w.shape[1] and params.visible is None:
        w, b, c = w.T, c, b

    def log_weight(h):
        inputs = b + jnp.matmul(w, h, precision="highest")
        return jnp.dot(c, h, precision="highest") + normaliser(inputs).sum()

    def tile(number):
        numbers = number * TILE + jnp.arange(TILE)
        states = ((numbers[:, None] >> jnp.arange(len(c))[None]) & 1).astype(w.dtype)
        return jax.nn.logsumexp(jax.vmap(log_weight)(states))

    tiles = jnp.arange(2 ** len(c) // TILE)
    return jax.nn.logsumexp(jax.lax.map(jax.checkpoint(tile) if checkpoint else tile, tiles))
