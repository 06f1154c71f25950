"""Weighted chains, which the literature calls particles, and their resampling.

Resampling spends the later sweeps on the particles that have gained the most weight. Without it the
variance of an estimate grows exponentially with that of the log weights, and with it about
linearly. The copies of one first ancestor are a *family*, and only families are independent.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jrbm.mcmc.annealing import importance
from jrbm.mcmc.annealing.path import State
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, to_host
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import softmax


class Particles(NamedTuple):
    """The chains of a run. Each field has a row for each.

    Attributes:
        seeds: The seed from which a chain's random numbers come.
        directions: The way in which it follows the run's schedule, as in schedules.py.
        state: What the path keeps for the chains.
        gains: The log weight that a chain and its ancestors gained in each stage of the run,
            shaped `(chains, NUM_STAGES)`.
        lost_to_rounding: What the last addition to `gains` rounded away. The next one adds it back,
            as in Kahan summation, since a long run adds very many small terms to a large one.
        credit: What resampling has added to the log weight.
        families: The row of the chain's first ancestor.
    """

    seeds: Array
    directions: Array
    state: State
    gains: Array
    lost_to_rounding: Array
    credit: Array
    families: Array

    @property
    def log_weights(self) -> Array:
        """Each chain's log weight. It is about log Z, or for a reverse chain about -log Z."""
        return self.gains.sum(1) + self.credit


@host_or_jit(static_argnums=(2, 3, 4))
def resample(
    seed: Array, particles: Particles, num_reverse: int, chain_axis: int, threshold: float
) -> Particles:
    """Replaces the particles by copies in proportion to their weights, if those are uneven.

    Each copy has the mean weight. Each row keeps its seed, so that copies part at once.

    Args:
        seed: For the choice of copies.
        particles: The particles.
        num_reverse: So many of the first run in reverse, and are left as they are.
        chain_axis: That of the path.
        threshold: The weights are uneven if their effective fraction is below it.
    """
    log_weights = particles.log_weights[num_reverse:]

    def replace_by_copies() -> Particles:
        reverse_rows = np.arange(num_reverse, dtype=np.int32)
        forward_rows = num_reverse + systematic_ancestors(seed, softmax(log_weights))
        ancestors = xp.concatenate([reverse_rows, forward_rows])
        gains = xp.rows_at(particles.gains, ancestors)
        credit = importance.logmeanexp(log_weights) - gains[num_reverse:].sum(1)
        return particles._replace(
            state=jax.tree.map(
                lambda leaf: xp.take(leaf, ancestors, axis=chain_axis, mode="clip"), particles.state
            ),
            gains=gains,
            credit=xp.concatenate([particles.credit[:num_reverse], credit]),
            families=xp.rows_at(particles.families, ancestors),
        )

    is_uneven = importance.effective_fraction(log_weights) < threshold
    return xp.switch(is_uneven, [lambda: particles, replace_by_copies])


def equalise(seed: Array, particles: Particles, num_reverse: int, chain_axis: int) -> Particles:
    """As `resample`, however even the weights are."""
    return resample(seed, particles, num_reverse, chain_axis, math.inf)


def split(particles: Particles, size: int, chain_axis: int) -> list[Particles]:
    """Cuts concrete particles into groups of so many, which must divide their number."""
    particles = to_host(particles)
    num_groups = len(particles.seeds) // size

    def group(number: int) -> Particles:
        rows = slice(number * size, (number + 1) * size)
        return _map_chains(
            lambda axis, leaf: leaf.swapaxes(0, axis)[rows].swapaxes(0, axis), chain_axis, particles
        )

    return [group(number) for number in range(num_groups)]


def join(groups: list[Particles], chain_axis: int) -> Particles:
    """The inverse of `split`."""
    return _map_chains(lambda axis, *leaves: np.concatenate(leaves, axis), chain_axis, *groups)


def _map_chains(function: Callable[..., Array], chain_axis: int, *groups: Particles) -> Particles:
    """Maps over the groups' arrays. `function` first takes the axis along which the chains lie."""
    states = [group.state for group in groups]
    rests = [group._replace(state=None) for group in groups]
    state = jax.tree.map(partial(function, chain_axis), *states)
    return jax.tree.map(partial(function, 0), *rests)._replace(state=state)


def systematic_ancestors(seed: Array, shares: Array) -> Array:
    """Returns as many rows as there are `shares`, in order, each about as often as its share.

    Evenly spaced marks, with one random offset, each choose the row on whose share they fall.
    """
    count = len(shares)
    rows = np.arange(count, dtype=np.int32)
    # The running number of copies is large. Its surplus over one a row rounds far less.
    surplus = xp.cumsum(count * shares - 1)
    offset = random.uniform(seed, 1, shares.dtype)
    copies_so_far = rows + xp.ceil(surplus + offset).astype(np.int32)
    ancestors = xp.searchsorted(copies_so_far, rows, side="right")
    return xp.minimum(ancestors, count - 1).astype(np.int32)


def sum_by_family(families: Array, values: Array, num_families: int) -> Array:
    """Adds up the rows of `values` within each family. The result has a row for each family."""
    if not xp.is_host(families, values):
        return jax.ops.segment_sum(values, families, num_families)
    sums = np.zeros((num_families, *values.shape[1:]), values.dtype)
    np.add.at(sums, families, values)
    return sums
