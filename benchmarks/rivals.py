"""The estimators that `estimate_log_partition` is measured against.

Each takes a key, a model, data or None, and a budget of sweeps, and gives log Z and its stderr.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp, softmax, softplus

import jrbm

CHAINS = 100


def _base(params, data):
    if data is None:
        return jnp.zeros(len(params.visible_bias))
    if params.visible is not None:
        return jrbm.init(jax.random.key(0), params.visible, 1, data=data).visible_bias
    return jax.scipy.special.logit(jnp.clip(jnp.asarray(data.mean(0), "float32"), 0.002, 0.998))


@jax.jit
def _anneal(key, params, base, betas):
    weights = jrbm.ais(key, params, num_chains=CHAINS, betas=betas, base_logits=base).log_weights
    return logsumexp(weights) - np.log(CHAINS), jnp.sqrt(CHAINS * softmax(weights).var(ddof=1))


def plain_ais(key, params, data, num_sweeps):
    """A linear schedule, from the data's marginals or from a uniform base."""
    return _anneal(key, params, _base(params, data), np.linspace(0, 1, num_sweeps // CHAINS + 1))


def _sweep(key, params, base, beta, v):
    """One Gibbs sweep at a β for each chain, given as a column."""
    keys = jax.random.split(key)
    h = jax.random.bernoulli(
        keys[0], jax.nn.sigmoid(beta * (v @ params.weights + params.hidden_bias))
    )
    logits = beta * (h @ params.weights.T + params.visible_bias) + (1 - beta) * base
    return jax.random.bernoulli(keys[1], jax.nn.sigmoid(logits)).astype(v.dtype), h.astype(v.dtype)


def _slope(params, base, v, h):
    """The derivative in β of a joint state's log weight."""
    return -jrbm.energy(params, v, h) - v @ base


def _start(key, base):
    return jax.random.bernoulli(key, jax.nn.sigmoid(base), (CHAINS, len(base))).astype(base.dtype)


@partial(jax.jit, static_argnames="steps")
def _pilot(key, params, base, steps):
    def step(v, inputs):
        v, h = _sweep(inputs[0], params, base, inputs[1], v)
        return v, _slope(params, base, v, h)

    inputs = jax.random.split(key, steps), jnp.linspace(0, 1, steps)
    return jax.lax.scan(step, _start(key, base), inputs)[1]


def adapted_ais(key, params, data, num_sweeps):
    """A tenth of the budget finds where the weights spread, and the schedule slows down there."""
    keys, base, steps = jax.random.split(key), _base(params, data), num_sweeps // CHAINS
    slopes = np.asarray(_pilot(keys[0], params, base, steps // 10))
    spread = [part.sum(0).std() for part in np.array_split(slopes, 20)]
    ends = np.cumsum([0, *spread]) / np.sum(spread)
    betas = np.interp(np.linspace(0, 1, steps - steps // 10 + 1), ends, np.linspace(0, 1, 21))
    return _anneal(keys[1], params, base, betas)


@partial(jax.jit, static_argnames="steps")
def _temper(key, params, base, log_z, v, rungs, steps):
    """Simulated tempering. Returns each chain's mean probability of each temperature."""
    betas = jnp.linspace(0, 1, len(log_z))

    def step(carry, key):
        (v, rungs, total), keys = carry, jax.random.split(key)
        v, h = _sweep(keys[0], params, base, betas[rungs, None], v)
        logits = jax.nn.log_softmax(jnp.outer(_slope(params, base, v, h), betas) - log_z)
        return (v, jax.random.categorical(keys[1], logits), jnp.logaddexp(total, logits)), None

    total = jnp.full((CHAINS, len(log_z)), -jnp.inf)
    return jax.lax.scan(step, (v, rungs, total), jax.random.split(key, steps))[0]


def tempered_sampling(key, params, data, num_sweeps):
    """Rao-Blackwellized tempered sampling (Carlson et al. 2016), with 100 temperatures.

    A pilot run gives first normalisers, and ten short rounds refine them.
    """
    keys, base, steps = jax.random.split(key, 13), _base(params, data), num_sweeps // CHAINS
    slopes = np.asarray(_pilot(keys[0], params, base, steps // 10)).mean(1)
    integral = np.cumsum([0, *(slopes[1:] + slopes[:-1]) / 2]) / (len(slopes) - 1)
    log_z = jnp.interp(jnp.linspace(0, 1, 100), jnp.linspace(0, 1, len(slopes)), integral)
    v, rungs = _start(keys[1], base), jnp.arange(CHAINS)
    for key, length in zip(keys[2:], [steps // 50] * 10 + [steps * 7 // 10], strict=True):
        v, rungs, total = _temper(key, params, base, log_z, v, rungs, length)
        visits = logsumexp(total, axis=0)
        log_z += visits - visits[0]
    spread = (softmax(total[:, -1]) - softmax(total[:, 0])).var(ddof=1)
    base_log_z = softplus(base).sum() + len(params.hidden_bias) * np.log(2)
    return base_log_z + log_z[-1], jnp.sqrt(CHAINS * spread)
