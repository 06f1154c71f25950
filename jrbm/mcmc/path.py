"""Annealing between a mixture of product distributions and the model.

With components `q_k` over both layers, the distribution at inverse temperature β is

    p_β(v, h, k) ∝ share_k · q_k(v, h)^(1 - β) · exp(-β·E(v, h) + β·(1 - β)·bend(β)·(v, h))

Its normaliser is 1 at β = 0 and Z at β = 1. Given `k` it is an RBM, so a Gibbs sweep moves it.
A base of one component takes a more accurate step, and only such a base may have a bend.
The bend is a field that runs linearly from an early one to a late one.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jrbm.mcmc import tempered
from jrbm.model.energies import hidden_input, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, log_softmax, logsumexp

# A schedule is linear within each of this many stages, which have equal numbers of steps.
STAGES = 16
# The spread of a unit's input at which it starts to freeze.
_FREEZING_INPUT = 2.0


class Mixture(NamedTuple):
    log_shares: Array  # (K,)
    visible: Array  # (K, V) logits
    hidden: Array  # (K, H) logits
    bend: Array  # (2, V + H) fields that act only on the way: near its start, and near its end


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Path:
    """What all chains of one run share."""

    params: RBM
    base: Mixture
    num_steps: int
    first_step: int  # of the present leg
    flips_per_step: int = dataclasses.field(metadata={"static": True})


class Chains(NamedTuple):
    """What each chain has of its own, on a leading axis."""

    seeds: Array
    schedule: Array  # β at the STAGES + 1 ends of the stages; it may rise, fall or stay
    visible: Array
    hidden: Array
    visible_input: Array
    gains: Array  # the log weight gathered in each stage, by the chain and its ancestors
    credit: Array  # what resampling has added to that
    family: Array  # the number of its first ancestor


@host_or_jit
def cooling(params: RBM, ramp: Array) -> Array:
    """β from a uniform base, along a ramp from 0 to 1.

    It is even while inputs are small, and then geometric: strong weights freeze at a low β.
    """
    spread = xp.sqrt(xp.square(params.weights).sum() / (2 * sum(params.weights.shape)))
    decades = xp.log1p(spread / _FREEZING_INPUT) + 1e-3
    return xp.where(ramp < 1, xp.expm1(ramp * decades) / xp.expm1(decades), 1)


@host_or_jit
def start_chains(seed: Array, params: RBM, base: Mixture, schedule: Array, v: Array) -> Chains:
    """Chains whose schedule starts at 0 are drawn from the base. The others start from `v`."""
    seeds, own = random.spawn(seed, 2 * len(v)).reshape(2, -1, 2)
    k = random.choose(random.fold(own, 0), xp.tile(base.log_shares, (len(v), 1)))
    from_base = schedule[:, :1] == 0
    h = params.hidden_layer.draw(
        random.fold(own, 1),
        xp.where(from_base, xp.rows_at(base.hidden, k), hidden_input(params, v)),
    )
    v = xp.where(from_base, params.layer.draw(random.fold(own, 2), xp.rows_at(base.visible, k)), v)
    gains, family = xp.zeros_like(schedule[:, 1:]), np.arange(len(v), dtype=np.int32)
    return Chains(seeds, schedule, v, h, visible_input(params, h), gains, gains[:, 0], family)


def _position(path: Path, schedule: Array, index: Array) -> tuple[Array, Array]:
    """The stage that a step is in, and each chain's β there, as a column."""
    position = (
        index.astype(schedule.dtype) / xp.asarray(path.num_steps).astype(schedule.dtype) * STAGES
    )
    stage = xp.minimum(position.astype(np.int32), STAGES - 1)
    part = position - stage.astype(position.dtype)
    beta = (1 - part) * schedule[:, stage] + part * schedule[:, stage + 1]
    return stage, xp.where(index == path.num_steps, schedule[:, -1], beta)[:, None]


def _flip_units(
    path: Path, seeds: Array, index: Array, at: tempered.Temperature, h: Array, inputs: Array
) -> tuple[Array, Array]:
    """Metropolis flips of a few hidden units in turn, with the visible layer summed out.

    Where one hidden unit drives many visible ones, they in turn hold it fixed, and block Gibbs
    sampling almost never flips it.
    """
    params, count = path.params, path.flips_per_step
    if not count:
        return h, inputs
    thresholds = xp.log(random.uniform(random.fold(seeds, 3), count, h.dtype))
    biases = at.hidden(params.hidden_bias[None])

    def flip(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        h, inputs = state
        unit = (index % h.shape[1] * count + turn) % h.shape[1]
        sign = 1 - 2 * h[:, unit]
        moved = inputs + xp.outer(sign, params.weights[:, unit])
        gain = params.layer.normaliser_change(at.visible(inputs), at.visible(moved)).sum(1)
        taken = thresholds[:, turn] < gain + sign * biases[:, unit]
        return xp.put(h, (slice(None), unit), h[:, unit] + xp.where(taken, sign, 0)), xp.where(
            taken[:, None], moved, inputs
        )

    return xp.loop(0, count, flip, (h, inputs))


def _temperature(base: Mixture, k: Array, beta: Array) -> tempered.Temperature:
    bend = beta * ((1 - beta) * base.bend[:1] + beta * base.bend[1:])
    visible_bend, hidden_bend = xp.split(bend, [base.visible.shape[1]], axis=1)
    return tempered.between(beta, base.visible[k] + visible_bend, base.hidden[k] + hidden_bend)


def _normalisers(path: Path) -> Array:
    base = path.base
    return path.params.layer.normaliser(base.visible).sum(1) + path.params.hidden_layer.normaliser(
        base.hidden
    ).sum(1)


def _step_from_mixture(
    path: Path, index: Array, chains: Chains, before: Array, after: Array
) -> tuple[tempered.Sweep, Array]:
    """Adds the change of β to the weights with `k` summed out, and then moves the chains."""
    params, base, seeds = path.params, path.base, random.fold(chains.seeds, index)
    v, h = chains.visible, chains.hidden
    log_q = dot(v, base.visible.T) + dot(h, base.hidden.T) - _normalisers(path)[None]
    components = log_softmax(base.log_shares[None] + (1 - before) * log_q)
    components -= (after - before) * log_q
    log_p = tempered.coupled_terms(params, v, h, chains.visible_input)
    gain = (after - before)[:, 0] * log_p + logsumexp(components)

    at = _temperature(base, random.choose(random.fold(seeds, 2), components), after)
    revise = partial(_flip_units, path, seeds, index, at)
    return tempered.sweep(seeds, params, v, at, revise=revise), gain


def _step_from_product(
    path: Path, index: Array, chains: Chains, before: Array, after: Array
) -> tuple[tempered.Sweep, Array]:
    """Changes β in two halves, each with the layer that is drawn next summed out.

    That keeps the noise of the draws out of the weights. A mixture would pay for it `K` times.
    """
    params, seeds, middle = path.params, random.fold(chains.seeds, index), (before + after) / 2
    first, mid, last = (
        _temperature(path.base, np.zeros(1, np.int32), b) for b in (before, middle, after)
    )
    to_hidden = hidden_input(params, chains.visible)
    h = tempered.draw_hidden(seeds, params, to_hidden, mid)
    h, to_visible = _flip_units(path, seeds, index, mid, h, visible_input(params, h))
    v = tempered.draw_visible(seeds, params, to_visible, last)
    moved = tempered.Sweep(v, h, to_visible, to_hidden)
    gain = tempered.gain_of_visible(params, chains.visible, moved.hidden_input, first, mid)
    gain += tempered.gain_of_hidden(params, moved.hidden, moved.visible_input, mid, last)
    return moved, gain + (after - before)[:, 0] * _normalisers(path)[0]


def step(path: Path, is_product: Any, index: Array, chains: Chains) -> Chains:
    index = index + path.first_step
    stage, before = _position(path, chains.schedule, index)
    _, after = _position(path, chains.schedule, index + 1)
    steps = [
        partial(x, path, index, chains, before, after)
        for x in (_step_from_mixture, _step_from_product)
    ]
    moved, gain = xp.switch(is_product, steps)
    return chains._replace(
        visible=moved.visible,
        hidden=moved.hidden,
        visible_input=moved.visible_input,
        gains=xp.put(chains.gains, (slice(None), stage), chains.gains[:, stage] + gain),
    )
