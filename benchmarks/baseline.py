"""The formulas as a careful JAX user would write them, with nothing from the library.

A `params` is anything with the fields of an RBM.
"""

import jax
import jax.numpy as jnp
import optax

# The states that the plain log Z holds at once.
TILE = 1024


def gaussian(inputs):
    """The normaliser of Gaussian columns."""
    return inputs**2 / 2


def categorical(count):
    """Returns the normaliser of columns that have `count` categories each."""
    return lambda inputs: jax.nn.logsumexp(inputs.reshape(-1, count), axis=-1)


def _dot(a, b):
    return jnp.matmul(a, b, precision="highest")


def _bits(numbers, count, dtype):
    return ((numbers[:, None] >> jnp.arange(count)[None]) & 1).astype(dtype)


def log_partition(params, checkpoint=False, normaliser=jax.nn.softplus):
    """Returns log Z, tile by tile. With `checkpoint`, a gradient computes each tile again."""
    w = params.weights
    b = params.visible_bias
    c = params.hidden_bias
    if w.shape[0] < w.shape[1] and params.visible is None:
        w = w.T
        b = params.hidden_bias
        c = params.visible_bias

    def log_weight(h):
        return _dot(c, h) + normaliser(b + _dot(w, h)).sum()

    def log_z_of_tile(number):
        states = _bits(number * TILE + jnp.arange(TILE), len(c), w.dtype)
        return jax.nn.logsumexp(jax.vmap(log_weight)(states))

    if checkpoint:
        log_z_of_tile = jax.checkpoint(log_z_of_tile)
    return jax.nn.logsumexp(jax.lax.map(log_z_of_tile, jnp.arange(2 ** len(c) // TILE)))


def banded_log_partition(params, width):
    """Returns log Z by a transfer matrix, if visible unit `i` meets hidden units `i` and on alone.

    There are `width` of those. The table has an entry for each of their states.
    """
    w = params.weights
    c = params.hidden_bias
    states = _bits(jnp.arange(2**width), width, w.dtype)
    rows = jnp.arange(len(w))[:, None]
    bands = w[rows, rows + jnp.arange(width)[None]]

    def step(table, unit):
        band, visible_bias, newest_bias = unit
        table = jnp.concatenate([table, table + newest_bias])
        table += jax.nn.softplus(visible_bias + _dot(states, band))
        return jax.nn.logsumexp(table.reshape(-1, 2), axis=1), None

    first = _dot(states[: 2 ** (width - 1), :-1], c[: width - 1])
    last, _ = jax.lax.scan(step, first, (bands, params.visible_bias, c[width - 1 :]))
    return jax.nn.logsumexp(last)


def gibbs(key, params, v, num_steps):
    """Returns binary chains after so many sweeps."""

    def draw(key, inputs):
        return jax.random.bernoulli(key, jax.nn.sigmoid(inputs)).astype(v.dtype)

    def sweep(v, keys):
        h = draw(keys[0], params.hidden_bias[None] + _dot(v, params.weights))
        return draw(keys[1], params.visible_bias[None] + _dot(h, params.weights.T)), None

    v, _ = jax.lax.scan(sweep, v, jax.random.split(key, (num_steps, 2)))
    return v


def train(key, params, data, num_steps, batch_size):
    """Returns a binary model after Adam's steps on persistent chains, with one sweep for each."""
    optimizer = optax.adam(1e-3)

    def mean_free_energy(params, v):
        inputs = params.hidden_bias[None] + _dot(v, params.weights)
        return -(_dot(v, params.visible_bias) + jax.nn.softplus(inputs).sum(1)).mean()

    def loss(params, batch, chains):
        return mean_free_energy(params, batch) - mean_free_energy(params, chains)

    def step(carry, keys):
        params, state, chains = carry
        batch = data[jax.random.randint(keys[0], (batch_size,), 0, len(data))]
        chains = gibbs(keys[1], params, chains, 1)
        updates, state = optimizer.update(jax.grad(loss)(params, batch, chains), state)
        return (optax.apply_updates(params, updates), state, chains), None

    start = (params, optimizer.init(params), data[:batch_size])
    (params, _, _), _ = jax.lax.scan(step, start, jax.random.split(key, (num_steps, 2)))
    return params
