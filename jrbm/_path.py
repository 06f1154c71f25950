"""Annealing between a mixture of product distributions and the model.

With components `q_k` over both layers, the distribution at inverse temperature β is

    p_β(v, h, k) ∝ share_k · q_k(v, h)^(1 - β) · exp(-β·E(v, h) + β·(1 - β)·bend·(v, h))

Its normaliser is 1 at β = 0 and Z at β = 1. Given `k` it is an RBM, so a Gibbs sweep moves it.
"""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jrbm._gibbs import draw_layer, flip_units, sweep
from jrbm._layer import dot, softplus
from jrbm._model import hidden_input, visible_input
from jrbm._params import RBM
from jrbm._random import fold, make_seeds, uniform

# A schedule is linear within each of this many stages, which have equal numbers of steps.
STAGES = 16


class Mixture(NamedTuple):
    log_shares: jax.Array  # (K,)
    visible: jax.Array  # (K, V) logits
    hidden: jax.Array  # (K, H) logits
    bend: jax.Array  # (V + H,) fields that act only on the way


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Path:
    """What all chains of one run share."""

    params: RBM
    base: Mixture
    num_steps: int
    flips_per_step: int = dataclasses.field(metadata={"static": True})


class Chains(NamedTuple):
    """What each chain has of its own, on a leading axis."""

    seeds: jax.Array
    schedule: jax.Array  # β at the STAGES + 1 ends of the stages; it may rise, fall or stay
    visible: jax.Array
    hidden: jax.Array
    visible_input: jax.Array
    gains: jax.Array  # the log weight gathered in each stage


def _choose(seeds: jax.Array, logits: jax.Array) -> jax.Array:
    noise = uniform(seeds, logits.shape[1], logits.dtype) * (1 - 2.0**-23)
    return jnp.argmax(logits - jnp.log(-jnp.log(noise)), axis=1)


@jax.jit
def start_chains(
    key: jax.Array, params: RBM, base: Mixture, schedule: jax.Array, v: jax.Array
) -> Chains:
    """Chains whose schedule starts at 0 are drawn from the base. The others start from `v`."""
    seeds, own = make_seeds(key, (2, len(v)))
    k = _choose(fold(own, 0), jnp.tile(base.log_shares, (len(v), 1)))
    from_base = schedule[:, :1] == 0
    h = draw_layer(fold(own, 1), jnp.where(from_base, base.hidden[k], hidden_input(params, v)))
    v = jnp.where(from_base, draw_layer(fold(own, 2), base.visible[k]), v)
    return Chains(seeds, schedule, v, h, visible_input(params, h), jnp.zeros_like(schedule[:, 1:]))


def _position(path: Path, schedule: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The stage that a step is in, and each chain's β there, as a column."""
    position = (index / path.num_steps * STAGES).astype(schedule.dtype)
    stage = jnp.minimum(position.astype(int), STAGES - 1)
    part = position - stage
    beta = (1 - part) * schedule[:, stage] + part * schedule[:, stage + 1]
    return stage, jnp.where(index == path.num_steps, schedule[:, -1], beta)[:, None]


def step(path: Path, index: jax.Array, chains: Chains) -> Chains:
    """Adds the change of β to the weights, with `k` summed out, and then moves the chains."""
    params, base, seeds = path.params, path.base, fold(chains.seeds, index)
    v, h = chains.visible, chains.hidden
    stage, before = _position(path, chains.schedule, index)
    _, beta = _position(path, chains.schedule, index + 1)

    normalisers = softplus(base.visible).sum(1) + softplus(base.hidden).sum(1)
    log_q = dot(v, base.visible.T) + dot(h, base.hidden.T) - normalisers[None]
    components = jax.nn.log_softmax(base.log_shares[None] + (1 - before) * log_q)
    components -= (beta - before) * log_q
    log_p = (v * chains.visible_input).sum(1) + dot(h, params.hidden_bias)
    visible_bend, hidden_bend = jnp.split(base.bend, [v.shape[1]])
    bent = (1 - beta - before)[:, 0] * (dot(v, visible_bend) + dot(h, hidden_bend))
    gain = (beta - before)[:, 0] * (log_p + bent) + jax.nn.logsumexp(components, axis=1)

    k = _choose(fold(seeds, 2), components)
    visible_pull = (1 - beta) * (base.visible[k] + beta * visible_bend[None])
    hidden_pull = (1 - beta) * (base.hidden[k] + beta * hidden_bend[None])

    flips = partial(
        flip_units,
        fold(seeds, 3),
        params,
        index,
        path.flips_per_step,
        beta,
        visible_pull,
        hidden_pull,
    )
    moved = sweep(
        seeds,
        params,
        v,
        lambda inputs: beta * inputs + hidden_pull,
        lambda inputs: beta * inputs + visible_pull,
        flips if path.flips_per_step else None,
    )
    return chains._replace(
        visible=moved.visible,
        hidden=moved.hidden,
        visible_input=moved.visible_input,
        gains=chains.gains.at[:, stage].add(gain),
    )


@jax.jit
def adapt_schedule(schedule: jax.Array, gains: jax.Array, shares: jax.Array) -> jax.Array:
    """Gives each stage steps in proportion to the spread of its gains in a pilot run.

    That minimises the variance of the log weights. Covariance with nearby stages counts too: it is
    how slow mixing shows in a short run.
    """
    deviations = gains - dot(shares, gains)[None]
    covariance = dot(shares[None] * deviations.T, deviations)
    nearby = jnp.triu(jnp.tril(covariance, 2), -2).sum(1)
    spread = jnp.sqrt(jnp.maximum(nearby, jnp.diag(covariance))) + 1e-9
    ends = jnp.cumsum(0.6 * spread / spread.sum() + 0.4 / STAGES)
    even = jnp.linspace(0, 1, STAGES + 1, dtype=schedule.dtype)
    return jnp.interp(even, jnp.pad(ends, (1, 0)), schedule).at[0].set(0).at[-1].set(1)
