"""The Markov chains that give training its samples of the model."""

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._gibbs import sweep
from jrbm._layer import dot
from jrbm._model import log_weight
from jrbm._params import RBM
from jrbm._random import fold, spawn, uniform

NUM_SCOUTS = 8
SWEEPS_PER_TRIP = 30
_SCOUT_LEAD = 2.0
_LADDER_RATE = 0.05


def run_chains(
    seed: jax.Array, params: RBM, v: jax.Array, num_sweeps: int
) -> tuple[jax.Array, jax.Array]:
    """Both layers' states after some sweeps."""
    seeds = spawn(seed, len(v))

    def advance(
        turn: jax.Array, states: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        moved = sweep(fold(seeds, turn), params, states[0])
        return moved.visible, moved.hidden

    h = jnp.zeros_like(v, shape=(len(v), len(params.hidden_bias)))
    return lax.fori_loop(0, num_sweeps, advance, (v, h))


def recall_scouts(
    seed: jax.Array, params: RBM, v: jax.Array, row: jax.Array, trip: jax.Array
) -> jax.Array:
    """Ends a trip of the scouts, which are the last rows of `v`, and starts the next.

    The gradient is blind to a mode that no chain visits, so one can grow to outweigh the data by
    hundreds of nats. Scouts start from a row of data, with anything from none to all of its units
    inverted. One that ends far heavier than every chain joins them, and wears its mode down.
    """
    count = len(v) - NUM_SCOUTS
    log_weights = log_weight(params, v)
    best = count + jnp.argmax(log_weights[count:])
    found = log_weights[best] > log_weights[:count].max() + _SCOUT_LEAD
    chains = jnp.where(
        found & (jnp.arange(count) == trip % count)[:, None], v[best][None], v[:count]
    )
    share = jnp.linspace(0, 1, NUM_SCOUTS, dtype=v.dtype)[:, None]
    inverted = uniform(spawn(seed, NUM_SCOUTS), len(row), v.dtype) <= share
    return jnp.concatenate([chains, jnp.where(inverted, 1 - row[None], row[None])])


def first_ladder(count: int, dtype: jnp.dtype) -> jax.Array:
    """Inverse temperatures, from the model at 1 down to the base at 0."""
    return jnp.linspace(1, 0, count, dtype=dtype)


def run_tempered(
    seed: jax.Array,
    params: RBM,
    base: jax.Array,
    betas: jax.Array,
    v: jax.Array,
    step: jax.Array,
    num_sweeps: int,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Parallel tempering toward independent units with logits `base`, on `v` shaped `(T, N, V)`.

    Returns the new states, the hidden states at β = 1, the new ladder, and the mean swap rate.
    """
    rungs, count = v.shape[:2]
    all_seeds = spawn(seed, rungs * count).reshape(rungs, count, 2)
    beta, gaps = betas[:, None, None], -jnp.diff(betas)

    def advance(turn: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        seeds = fold(all_seeds, turn)
        moved = sweep(
            seeds,
            params,
            carry[0],
            lambda inputs: beta * inputs,
            lambda inputs: beta * inputs + (1 - beta) * base[None, None],
        )
        v, h = moved.visible, moved.hidden
        slope = (v * (moved.visible_input - base[None, None])).sum(-1) + dot(h, params.hidden_bias)
        chance = jnp.exp(jnp.minimum(0, gaps[:, None] * (slope[1:] - slope[:-1])))
        # Even and odd pairs take turns, which carries a state along the ladder fastest.
        due = (jnp.arange(rungs - 1) + step * num_sweeps + turn) % 2 == 0
        swap = due[:, None] & (uniform(fold(seeds[1:], 2), 1, v.dtype)[..., 0] <= chance)
        shift = jnp.pad(swap, ((0, 1), (0, 0))).astype(int) - jnp.pad(swap, ((1, 0), (0, 0)))
        source = jnp.arange(rungs)[:, None] + shift, jnp.arange(count)[None]
        return v[source], h[source][0], carry[2] + chance.mean(1) / num_sweeps

    h = jnp.zeros_like(v, shape=(count, len(params.hidden_bias)))
    v, h, rates = lax.fori_loop(0, num_sweeps, advance, (v, h, jnp.zeros_like(gaps)))
    # Widen the gaps that are crossed easily, until all are crossed alike.
    gaps = jnp.maximum(gaps * jnp.exp(_LADDER_RATE * (rates - rates.mean())), 1e-4)
    betas = 1 - jnp.pad(jnp.cumsum(gaps), (1, 0)) / gaps.sum()
    return v, h, betas, rates.mean()
