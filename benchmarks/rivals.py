"""The estimators that `estimate_log_partition` is measured against.

Each takes a key, a model, data or None, and a budget of sweeps, and returns a `Result`.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax, logsumexp, sigmoid, softmax, softplus

import jrbm

NUM_CHAINS = 100
_NUM_STAGES = 20
_NUM_TEMPERATURES = 100
_NUM_SHORT_ROUNDS = 10


class Result(NamedTuple):
    """An estimate and its standard error. A rival gives no verdict, so it counts as reliable."""

    log_z: jax.Array
    stderr: jax.Array
    reliable: bool = True


def plain_ais(key, params, data, num_sweeps):
    """Anneals on a linear schedule, from the data's marginals or from a uniform base."""
    betas = np.linspace(0, 1, num_sweeps // NUM_CHAINS + 1)
    return _anneal(key, params, _base_logits(params, data), betas)


def adapted_ais(key, params, data, num_sweeps):
    """Spends a tenth of the budget on finding where the weights spread, and slows down there."""
    pilot_key, final_key = jax.random.split(key)
    base_logits = _base_logits(params, data)
    num_steps = num_sweeps // NUM_CHAINS
    pilot_steps = num_steps // 10
    slopes = np.asarray(_pilot(pilot_key, params, base_logits, pilot_steps))
    spreads = [stage.sum(0).std() for stage in np.array_split(slopes, _NUM_STAGES)]
    stage_ends = np.cumsum([0, *spreads]) / np.sum(spreads)
    times = np.linspace(0, 1, num_steps - pilot_steps + 1)
    betas = np.interp(times, stage_ends, np.linspace(0, 1, _NUM_STAGES + 1))
    return _anneal(final_key, params, base_logits, betas)


def tempered_sampling(key, params, data, num_sweeps):
    """Runs Rao-Blackwellized tempered sampling (Carlson et al. 2016).

    A pilot run gives first normalisers by thermodynamic integration. Short rounds refine them, and
    a long one gives the estimate.
    """
    pilot_key, start_key, *round_keys = jax.random.split(key, _NUM_SHORT_ROUNDS + 3)
    base_logits = _base_logits(params, data)
    num_steps = num_sweeps // NUM_CHAINS
    slopes = np.asarray(_pilot(pilot_key, params, base_logits, num_steps // 10)).mean(1)
    integral = np.cumsum([0, *(slopes[1:] + slopes[:-1]) / 2]) / (len(slopes) - 1)
    betas = jnp.linspace(0, 1, _NUM_TEMPERATURES)
    log_z = jnp.interp(betas, jnp.linspace(0, 1, len(slopes)), integral)

    v = _draw_from_base(start_key, base_logits)
    rungs = jnp.arange(NUM_CHAINS)
    lengths = [num_steps // 50] * _NUM_SHORT_ROUNDS + [num_steps * 7 // 10]
    for round_key, length in zip(round_keys, lengths, strict=True):
        v, rungs, log_visits = _temper(round_key, params, base_logits, log_z, v, rungs, length)
        all_visits = logsumexp(log_visits, axis=0)
        log_z += all_visits - all_visits[0]
    variance = (softmax(log_visits[:, -1]) - softmax(log_visits[:, 0])).var(ddof=1)
    base_log_z = softplus(base_logits).sum() + len(params.hidden_bias) * np.log(2)
    return Result(base_log_z + log_z[-1], jnp.sqrt(NUM_CHAINS * variance))


def _base_logits(params, data):
    """Returns the visible biases at β = 0: those of the data's marginals, or else 0."""
    if data is None:
        return jnp.zeros(len(params.visible_bias))
    if params.visible is not None:
        return jrbm.init(jax.random.key(0), params.visible, 1, data=data).visible_bias
    return jax.scipy.special.logit(jnp.clip(jnp.asarray(data.mean(0), "float32"), 0.002, 0.998))


@jax.jit
def _anneal(key, params, base_logits, betas):
    """Runs annealed importance sampling, with the standard error of the delta method."""
    run = jrbm.ais(key, params, num_chains=NUM_CHAINS, betas=betas, base_logits=base_logits)
    log_z = logsumexp(run.log_weights) - np.log(NUM_CHAINS)
    return Result(log_z, jnp.sqrt(NUM_CHAINS * softmax(run.log_weights).var(ddof=1)))


def _draw_from_base(key, base_logits):
    """Draws the first visible state of each chain."""
    shape = (NUM_CHAINS, len(base_logits))
    return jax.random.bernoulli(key, sigmoid(base_logits), shape).astype(base_logits.dtype)


def _sweep(key, params, base_logits, beta, v):
    """Takes one Gibbs sweep at `beta`, a number or a column, and returns the new `v` and `h`."""
    hidden_key, visible_key = jax.random.split(key)
    hidden_logits = beta * (v @ params.weights + params.hidden_bias)
    h = jax.random.bernoulli(hidden_key, sigmoid(hidden_logits)).astype(v.dtype)
    visible_logits = beta * (h @ params.weights.T + params.visible_bias) + (1 - beta) * base_logits
    return jax.random.bernoulli(visible_key, sigmoid(visible_logits)).astype(v.dtype), h


def _slope(params, base_logits, v, h):
    """Returns the derivative in β of each joint state's log weight."""
    return -jrbm.energy(params, v, h) - v @ base_logits


@partial(jax.jit, static_argnames="num_steps")
def _pilot(key, params, base_logits, num_steps):
    """Anneals on a linear schedule, and returns the slopes, shaped `(num_steps, chains)`."""

    def step(v, key_and_beta):
        key, beta = key_and_beta
        v, h = _sweep(key, params, base_logits, beta, v)
        return v, _slope(params, base_logits, v, h)

    keys_and_betas = (jax.random.split(key, num_steps), jnp.linspace(0, 1, num_steps))
    _, slopes = jax.lax.scan(step, _draw_from_base(key, base_logits), keys_and_betas)
    return slopes


@partial(jax.jit, static_argnames="num_steps")
def _temper(key, params, base_logits, log_z, v, rungs, num_steps):
    """Runs simulated tempering, with `log_z` as the guess at each temperature's normaliser.

    It returns each chain's last state and rung, and the log of its expected visits to every rung.
    """
    betas = jnp.linspace(0, 1, len(log_z))

    def step(carry, key):
        v, rungs, log_visits = carry
        sweep_key, rung_key = jax.random.split(key)
        v, h = _sweep(sweep_key, params, base_logits, betas[rungs, None], v)
        log_posterior = log_softmax(jnp.outer(_slope(params, base_logits, v, h), betas) - log_z)
        rungs = jax.random.categorical(rung_key, log_posterior)
        return (v, rungs, jnp.logaddexp(log_visits, log_posterior)), None

    no_visits = jnp.full((NUM_CHAINS, len(log_z)), -jnp.inf)
    last, _ = jax.lax.scan(step, (v, rungs, no_visits), jax.random.split(key, num_steps))
    return last
