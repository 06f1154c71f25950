"""Parallel tempering: chains at fixed points of a path, which swap their states.

The points are a *ladder* of inverse temperatures β, from 1 down to 0. Hot chains cross between
modes easily, and swaps pass their states on to the cold ones. Only compiled code calls this file.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jrbm.mcmc.annealing.path import Step
from jrbm.mcmc.textbook import TextbookPath
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array

# The ladder adapts slowly enough to average the noise of the swap rates.
_LADDER_RATE = 0.05
# Keeps neighbouring temperatures apart in float32.
_MIN_GAP = 1e-4
# A sweep's seeds are folded with a number for each use. Its two draws take 0 and 1.
_FOR_SWAPS = 2


class Ladder(NamedTuple):
    """The tempered chains after a sweep.

    Attributes:
        visible: Their visible features, shaped `(temperatures, chains, V)`.
        coldest_hidden: The hidden features of those at β = 1, shaped `(chains, H)`.
        swap_rates: For each gap between temperatures, the mean chance of a swap over the sweeps.
    """

    visible: Array
    coldest_hidden: Array
    swap_rates: Array


def run_ladder(
    seed: Array, path: TextbookPath, betas: Array, v: Array, first_sweep: Array, num_sweeps: int
) -> Ladder:
    """Sweeps the chains `v`, shaped as `Ladder.visible`, and tries swaps after each sweep.

    `first_sweep` is the number of sweeps that they have had before.
    """
    num_temperatures, num_chains, _ = v.shape
    chain_seeds = random.spawn(seed, num_temperatures * num_chains)
    chain_betas = jnp.repeat(betas, num_chains)
    gaps = -jnp.diff(betas)

    def by_temperature(rows: Array) -> Array:
        return rows.reshape(num_temperatures, num_chains, *rows.shape[1:])

    def sweep_and_swap(index: Array, ladder: Ladder) -> Ladder:
        number = first_sweep + index.astype(first_sweep.dtype)
        step = Step(number, random.fold(chain_seeds, index), before=chain_betas, after=chain_betas)
        drawn, _ = path.move(step, path.at(ladder.visible.reshape(len(chain_seeds), -1)))
        per_beta = by_temperature(path.log_weight_per_beta(drawn))
        acceptance = jnp.exp(jnp.minimum(0, gaps[:, None] * (per_beta[1:] - per_beta[:-1])))
        swap_seeds = random.fold(by_temperature(step.seeds)[1:], _FOR_SWAPS)
        sources = _swap_neighbours(swap_seeds, acceptance, number)
        return Ladder(
            visible=by_temperature(drawn.visible)[sources],
            coldest_hidden=by_temperature(drawn.hidden)[sources][0],
            swap_rates=ladder.swap_rates + acceptance.mean(1) / num_sweeps,
        )

    h: Array = jnp.zeros_like(v, shape=(num_chains, len(path.params.hidden_bias)))
    return xp.loop(0, num_sweeps, sweep_and_swap, Ladder(v, h, swap_rates=jnp.zeros_like(gaps)))


def _swap_neighbours(seeds: Array, acceptance: Array, sweep_number: Array) -> tuple[Array, Array]:
    """Draws swaps, and returns an index that picks each place's new state from the ladder.

    `acceptance` is the chance of a swap across each gap, shaped `(temperatures - 1, chains)`.
    """
    num_gaps, num_chains = acceptance.shape
    # Even and odd gaps take turns, which carries a state along the ladder fastest.
    is_due = (jnp.arange(num_gaps, dtype=np.int32) + sweep_number) % 2 == 0
    coins = random.uniform(seeds, 1, acceptance.dtype)[..., 0]
    is_swapped = is_due[:, None] & (coins <= acceptance)
    # It is +1 where a place takes its hotter neighbour's state, and -1 where its colder one's.
    shift = jnp.diff(jnp.pad(is_swapped.astype(int), ((1, 1), (0, 0))), axis=0)
    source_temperatures = jnp.arange(num_gaps + 1)[:, None] + shift
    return source_temperatures, jnp.arange(num_chains)[None]


def tune_ladder(betas: Array, swap_rates: Array) -> Array:
    """Returns new inverse temperatures, with wider gaps where the old were crossed easily."""
    gaps = -jnp.diff(betas) * jnp.exp(_LADDER_RATE * (swap_rates - swap_rates.mean()))
    gaps = jnp.maximum(gaps, _MIN_GAP)
    return 1 - jnp.pad(jnp.cumsum(gaps), (1, 0)) / gaps.sum()
