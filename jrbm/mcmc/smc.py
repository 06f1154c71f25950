"""Sequential Monte Carlo from a base distribution to the model: annealing, with resampling.

With a base whose components `q_k` cover both layers, the distribution at inverse temperature β is

    p_β(v, h, k) ∝ share_k · q_k(v, h)^(1 - β) · exp(-β·E(v, h) + β·(1 - β)·bend(β)·(v, h))

The bend is an extra bias that acts only between the two ends, and runs linearly from the base's
early one to its late one. The normaliser is 1 at β = 0 and Z at β = 1. Given `k` this is an RBM, so
a Gibbs sweep moves it. Each step adds the change of `log p_β` to a chain's log weight, and then
moves the chain. A forward chain goes from β = 0 to 1, and a reverse chain from 1 to 0.

Resampling spends the later sweeps on the chains that have gained the most weight. Without it the
variance of an estimate grows exponentially with that of the log weights, and with it about
linearly. The copies of one chain are a family, and only families are independent.
"""

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.mcmc import tempered
from jrbm.mcmc.bases import Base, log_normalisers
from jrbm.mcmc.schedules import Starts, stage_at
from jrbm.mcmc.tempered import Sweep, Temperature
from jrbm.model.energies import hidden_input, terms_per_row, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import for_many_calls, host_or_jit, is_traced, suits_host, to_device
from jrbm.runtime.loops import Progress, run_loop
from jrbm.runtime.maths import dot, log_softmax, logsumexp
from jrbm.runtime.meshes import RowSplit, run_split_loop
from jrbm.runtime.trees import static_if_known

# A run may resample between this many legs. Devices talk only there.
_MOST_LEGS = 64
# Above this fraction of effective chains, resampling would add more noise than it removes.
_RESAMPLING_THRESHOLD = 0.6
# A short run may take so many times the usual work in NumPy. Often only one pilot anneals from a
# mixture, and would otherwise compile a program for itself alone.
_SHORT_RUN_LEEWAY = 4
# A step's seeds are folded with a number for each use. The Gibbs sweep takes 0 and 1.
_FOR_COMPONENT = 2
_FOR_FLIPS = 3


class Chains(NamedTuple):
    """The state of a run. Each field has a row for each chain.

    Attributes:
        seeds: The seed from which each chain's random numbers come.
        schedules: β at the ends of the stages, shaped `(chains, NUM_STAGES + 1)`.
        visible: The features `v`.
        hidden: The features `h`.
        visible_input: `b + W·h`.
        gains: The log weight that the chain and its ancestors gained in each stage, shaped
            `(chains, NUM_STAGES)`.
        credit: What resampling has added to the log weight.
        family: The row of the chain's first ancestor.
    """

    seeds: Array
    schedules: Array
    visible: Array
    hidden: Array
    visible_input: Array
    gains: Array
    credit: Array
    family: Array

    @property
    def log_weights(self) -> Array:
        """Each chain's log weight. It is about log Z, or for a reverse chain about -log Z."""
        return self.gains.sum(1) + self.credit


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Path:
    """What all chains of one run share.

    Attributes:
        params: The model, which is the distribution at β = 1.
        base: The distribution at β = 0.
        is_product: Whether the base has only one component. Where that is known it is static, so
            that only one kind of step is compiled.
        num_steps: The steps of the whole run.
        flips_per_step: How many single hidden units each step tries to flip.
    """

    params: RBM
    base: Base
    is_product: Array | int
    num_steps: int
    flips_per_step: int = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class Annealer:
    """Makes the runs of one estimate, each with a new seed.

    Attributes:
        seed: The seed from which the next ones are drawn.
        params: The model, from `tempered.as_constant`.
        num_chains: The chains of each run. All have as many, so that they share compiled programs.
        flips_per_step: How many single hidden units each step tries to flip.
        mesh: The devices that share the chains, or None.
        bar: The progress bar, which counts the steps of all runs.
    """

    seed: Array
    params: RBM
    num_chains: int
    flips_per_step: int
    mesh: Mesh | None
    bar: Progress

    def next_seed(self) -> Array:
        """Returns a seed that no other call returns."""
        self.seed, seed = random.spawn(self.seed, 2)
        return seed

    def anneal(self, base: Base, starts: Starts, num_steps: int) -> Chains:
        """Makes a short run of independent chains, and returns their last state."""
        on_host = suits_host(self._terms_per_step(), num_steps, _SHORT_RUN_LEEWAY)
        chains = _start_chains(self.next_seed(), self.params, base, starts)
        path = self._path(base, num_steps, on_host)
        return self._advance(path, chains, 0, num_steps, on_host)

    def anneal_with_resampling(self, base: Base, starts: Starts, num_steps: int) -> Chains:
        """Makes a run of at most `num_steps`, in equal legs between which it may resample.

        The reverse chains must come first. They are never resampled.
        """
        on_host = suits_host(self._terms_per_step(), num_steps)
        leg_length = math.ceil(num_steps / _MOST_LEGS)
        num_legs = num_steps // leg_length
        chains = _start_chains(self.next_seed(), self.params, base, starts)
        path = self._path(base, num_legs * leg_length, on_host)

        def run_leg(leg: Array | int, chains: Chains) -> Chains:
            chains = _resample(chains, leg)
            return self._advance(path, chains, leg * leg_length, leg_length, on_host)

        if is_traced(chains):
            return xp.loop(0, num_legs, run_leg, to_device(chains))
        for leg in range(num_legs):
            chains = run_leg(leg, chains)
        return chains

    def _terms_per_step(self) -> float:
        """Returns the work of one step of all chains, as `suits_host` counts it."""
        return 2 * self.num_chains * (1 + self.flips_per_step) * terms_per_row(self.params)

    def _path(self, base: Base, num_steps: int, on_host: bool) -> Path:
        """Returns the path of a run, with its arrays where its steps will use them."""
        path = Path(
            params=self.params,
            base=base,
            is_product=static_if_known(base.log_shares[0] == 0),
            num_steps=num_steps,
            flips_per_step=self.flips_per_step,
        )
        return for_many_calls(path) if self.mesh is None and not on_host else path

    def _advance(
        self, path: Path, chains: Chains, first_index: Array | int, num_steps: int, on_host: bool
    ) -> Chains:
        """Takes some steps from `first_index` on, over the mesh if there is one."""
        if self.mesh is None:
            return run_loop(Partial(_step, path, first_index), chains, num_steps, self.bar, on_host)
        step = Partial(_step_on_share, path, first_index)
        return run_split_loop(step, chains, num_steps, RowSplit.over(self.mesh), self.bar)


@host_or_jit
def _start_chains(seed: Array, params: RBM, base: Base, starts: Starts) -> Chains:
    """Draws the chains that start at β = 0 from the base, and `h` given `v` for the others."""
    num_chains = len(starts.visible)
    step_seeds, start_seeds = random.spawn(seed, 2 * num_chains).reshape(2, num_chains, 2)
    is_from_base = starts.schedules[:, :1] == 0
    log_shares = xp.tile(base.log_shares, (num_chains, 1))
    component = random.choose(random.fold(start_seeds, 0), log_shares)

    hidden_logits = xp.where(
        is_from_base,
        xp.rows_at(base.hidden_logits, component),
        hidden_input(params, starts.visible),
    )
    h = params.hidden_layer.draw(random.fold(start_seeds, 1), hidden_logits)
    visible_logits = xp.rows_at(base.visible_logits, component)
    drawn = params.layer.draw(random.fold(start_seeds, 2), visible_logits)
    gains = xp.zeros_like(starts.schedules[:, 1:])
    return Chains(
        seeds=step_seeds,
        schedules=starts.schedules,
        visible=xp.where(is_from_base, drawn, starts.visible),
        hidden=h,
        visible_input=visible_input(params, h),
        gains=gains,
        credit=gains[:, 0],
        family=np.arange(num_chains, dtype=np.int32),
    )


class _Move(NamedTuple):
    """One step of a run.

    Attributes:
        number: Its number within the run.
        seeds: Each chain's seed for this step.
        before: Each chain's β before the step, shaped `(chains, 1)`.
        after: Each chain's β after it, likewise.
    """

    number: Array
    seeds: Array
    before: Array
    after: Array


def _step(path: Path, first_index: Array | int, index_in_leg: Array, chains: Chains) -> Chains:
    """Takes one step, and adds the log weight that it gains to that of its stage."""
    index = index_in_leg + first_index
    stage, before = stage_at(index, path.num_steps, chains.schedules)
    _, after = stage_at(index + 1, path.num_steps, chains.schedules)
    move = _Move(index, random.fold(chains.seeds, index), before, after)
    from_mixture = partial(_step_from_mixture, path, move, chains)
    from_product = partial(_step_from_product, path, move, chains)
    moved, gain = xp.switch(path.is_product, [from_mixture, from_product])
    return chains._replace(
        visible=moved.visible,
        hidden=moved.hidden,
        visible_input=moved.visible_input,
        gains=xp.put(chains.gains, np.s_[:, stage], chains.gains[:, stage] + gain),
    )


def _step_on_share(
    path: Path, first_index: Array | int, _share: Array, index_in_leg: Array, chains: Chains
) -> Chains:
    """Takes one step on one device. Chains carry their own seeds, so its number does not matter."""
    return _step(path, first_index, index_in_leg, chains)


def _step_from_mixture(path: Path, move: _Move, chains: Chains) -> tuple[Sweep, Array]:
    """Changes β with the component summed out, and then draws the component, `h` and `v`.

    It returns the new states, and the log weight that each chain gains.
    """
    params = path.params
    base = path.base
    change = move.after - move.before
    log_q = dot(chains.visible, base.visible_logits.T) + dot(chains.hidden, base.hidden_logits.T)
    log_q = log_q - log_normalisers(params, base.visible_logits, base.hidden_logits)[None]
    log_p = tempered.coupled_terms(params, chains.visible, chains.hidden, chains.visible_input)
    log_posterior = log_softmax(base.log_shares[None] + (1 - move.before) * log_q)
    component_logits = log_posterior - change * log_q
    gain = change[:, 0] * log_p + logsumexp(component_logits)

    component = random.choose(random.fold(move.seeds, _FOR_COMPONENT), component_logits)
    temperature = _temperature(base, component, move.after)
    return _sweep(path, move, chains.visible, temperature, temperature), gain


def _step_from_product(path: Path, move: _Move, chains: Chains) -> tuple[Sweep, Array]:
    """Changes β in two halves, each with the layer that is drawn next summed out.

    That keeps the noise of the draws out of the weights. A mixture would pay for it `K` times.
    It returns the new states, and the log weight that each chain gains.
    """
    params = path.params
    base = path.base
    component = np.zeros(1, np.int32)
    first = _temperature(base, component, move.before)
    middle = _temperature(base, component, (move.before + move.after) / 2)
    last = _temperature(base, component, move.after)

    moved = _sweep(path, move, chains.visible, middle, last)
    gain = tempered.gain_of_visible(params, chains.visible, moved.hidden_input, first, middle)
    gain += tempered.gain_of_hidden(params, moved.hidden, moved.visible_input, middle, last)
    # The tempered models leave out the base's normaliser, whose power falls as β rises.
    base_log_z = log_normalisers(params, base.visible_logits, base.hidden_logits)[0]
    return moved, gain + (move.after - move.before)[:, 0] * base_log_z


def _temperature(base: Base, component: Array, beta: Array) -> Temperature:
    """Returns each chain's `p_β(v, h | k)`, for its component `k` and its row of `beta`."""
    bend = beta * ((1 - beta) * base.early_bend[None] + beta * base.late_bend[None])
    visible_bend, hidden_bend = xp.split(bend, [base.visible_logits.shape[1]], axis=1)
    return tempered.between(
        beta,
        visible_logits=xp.rows_at(base.visible_logits, component) + visible_bend,
        hidden_logits=xp.rows_at(base.hidden_logits, component) + hidden_bend,
    )


def _sweep(
    path: Path, move: _Move, v: Array, for_hidden: Temperature, for_visible: Temperature
) -> Sweep:
    """Draws `h` and tries the flips at one temperature, and then draws `v` at another."""
    params = path.params
    to_hidden = hidden_input(params, v)
    h = tempered.draw_hidden(move.seeds, params, to_hidden, for_hidden)
    to_visible = visible_input(params, h)
    if path.flips_per_step:
        h, to_visible = _flip_hidden_units(path, move, for_hidden, h, to_visible)
    v = tempered.draw_visible(move.seeds, params, to_visible, for_visible)
    return Sweep(visible=v, hidden=h, visible_input=to_visible, hidden_input=to_hidden)


def _flip_hidden_units(
    path: Path, move: _Move, temperature: Temperature, h: Array, to_visible: Array
) -> tuple[Array, Array]:
    """Makes Metropolis flips of a few binary hidden units in turn, with `v` summed out.

    Where one hidden unit drives many visible ones, they in turn hold it fixed, and block Gibbs
    sampling almost never flips it. This returns the new `h`, and the visible inputs for it.
    """
    params = path.params
    num_hidden = h.shape[1]
    uniforms = random.uniform(random.fold(move.seeds, _FOR_FLIPS), path.flips_per_step, h.dtype)
    thresholds = xp.log(uniforms)
    biases = temperature.hidden(params.hidden_bias[None])
    # The step's number is reduced first, lest the product overflow.
    first_unit = move.number % num_hidden * path.flips_per_step

    def try_flip(turn: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        h, to_visible = state
        unit = (first_unit + turn) % num_hidden
        sign = 1 - 2 * h[:, unit]
        proposed = to_visible + xp.outer(sign, params.weights[:, unit])
        visible_gains = params.layer.normaliser_change(
            temperature.visible(to_visible), temperature.visible(proposed)
        )
        is_accepted = thresholds[:, turn] < visible_gains.sum(1) + sign * biases[:, unit]
        h = xp.put(h, np.s_[:, unit], h[:, unit] + xp.where(is_accepted, sign, 0))
        return h, xp.where(is_accepted[:, None], proposed, to_visible)

    return xp.loop(0, path.flips_per_step, try_flip, (h, to_visible))


@host_or_jit
def _resample(chains: Chains, leg: Array | int) -> Chains:
    """Makes a systematic resampling of the forward chains, if their weights are uneven.

    Each then has their mean weight. Each row keeps its seed, so that copies part at once.
    """
    dtype = chains.credit.dtype
    num_chains = len(chains.family)
    rows = np.arange(num_chains, dtype=np.int32)
    is_forward = chains.schedules[:, 0] == 0
    num_forward = is_forward.sum(dtype=dtype)
    log_weights = xp.where(is_forward, chains.log_weights, -np.inf)
    weights = xp.exp(log_weights - log_weights.max())
    cumulative = dot(np.tri(num_chains, dtype=dtype), weights)
    total = cumulative[-1]

    # Evenly spaced marks, with one random offset, each choose the chain on whose weight they fall.
    # The steps fold their seeds with numbers from 0 up, so negative ones are free.
    offset = random.uniform(random.fold(chains.seeds[0], -1 - leg), 1, dtype)
    places = rows.astype(dtype) - (num_chains - num_forward)
    marks = (places + offset) / num_forward * total
    chosen = xp.minimum((cumulative[None] < marks[:, None]).sum(1), num_chains - 1)

    is_uneven = xp.square(total) < _RESAMPLING_THRESHOLD * num_forward * dot(weights, weights)
    is_replaced = is_forward & is_uneven
    parents = xp.where(is_replaced, chosen, rows)
    copies = jax.tree.map(lambda field: xp.rows_at(field, parents), chains)
    log_mean_weight = log_weights.max() + xp.log(total / num_forward)
    credit = xp.where(is_replaced, log_mean_weight - copies.gains.sum(1), chains.credit)
    return copies._replace(seeds=chains.seeds, credit=credit)
