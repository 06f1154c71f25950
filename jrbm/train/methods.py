"""The methods of training, which differ in where the model's side of the gradient comes from.

The gradient of the negative log-likelihood is a mean over the data less a mean over the model.
Three methods take the second mean from Gibbs chains, and the fourth sums it exactly.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.exact.marginal import log_likelihoods
from jrbm.mcmc import tempered
from jrbm.mcmc.tempering import run_ladder, tune_ladder
from jrbm.mcmc.textbook import TextbookPath
from jrbm.model.checks import check_room
from jrbm.model.data import Dataset
from jrbm.model.energies import hidden_input, hidden_means
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, random, xp
from jrbm.runtime.arrays import Array
from jrbm.train import jumps
from jrbm.train.batches import Batch
from jrbm.train.losses import contrastive_gradient, weighted_sum
from jrbm.train.state import FitState

_NUM_CHAINS = 100
# Smaller models have cheaper sweeps, and get more of them: as many as this over their number of
# weights, within the two bounds.
_WEIGHTS_SWEPT_PER_STEP = 90_000
_MIN_SWEEPS = 2
_MAX_SWEEPS = 30
# What a sweep at all temperatures costs, in sweeps at one.
_COST_OF_TEMPERED_SWEEP = 8
# What the optimizer's passes over the weights cost, in sweeps of one chain.
_COST_OF_UPDATE = 60

# From this many weights on, matrix products take most of a step, which then avoids all that it can.
_WEIGHTS_OF_LARGE_MODEL = 2**16

_NUM_SCOUTS = 8
# With fewer chains, a scout would outweigh them all by chance, and bias the gradient.
_MIN_CHAINS_FOR_SCOUTS = 50
# Enough for a scout to settle into a mode.
_SWEEPS_PER_TRIP = 30
# The rows of data that mark the modes for a jump. They cost about as much as a sweep.
_NUM_ANCHORS = 120
# A large model whose chains seem unable to jump still tries, once in so many trips.
_TRIPS_PER_FORCED_JUMP = 3

# Neighbouring temperatures stay close enough to swap if their number grows as the root of the
# number of units, within these bounds.
_MIN_TEMPERATURES = 6
_MAX_TEMPERATURES = 24


class GradientEstimate(NamedTuple):
    """What a method makes of one batch.

    Attributes:
        gradient: The gradient of the mean negative log-likelihood, in plain parameters.
        hidden_inputs: `c + v·W` for the batch's rows, shaped `(B, H)`, which the step uses again.
        figures: The method's own figures for the `History`, by name.
        loss: The mean negative log-likelihood, or None where chains leave it unknown.
        loss_function: That loss at any parameters, if it is the same function at every step.
    """

    gradient: RBM
    hidden_inputs: Array
    figures: dict[str, Array]
    loss: Array | None = None
    loss_function: Callable[[RBM], Array] | None = None


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """One way to get the gradient. It is a static argument of the compiled loop.

    Attributes:
        num_chains: The number of chains, at each temperature if there are several.
        gibbs_steps: The sweeps of each chain in one step.
    """

    num_chains: int
    gibbs_steps: int

    is_exact: ClassVar[bool] = False
    has_chains: ClassVar[bool] = True
    # The fields of `History` that it fills. Checkpoints hold them in this order.
    figure_names: ClassVar[tuple[str, ...]] = ("flip_rate",)

    def sweeps_per_step(self, params: RBM, num_rows: int) -> float:
        """Returns about what a step on so many rows is worth, in sweeps of one chain."""
        return self.num_chains * self.gibbs_steps + num_rows + _COST_OF_UPDATE

    def is_gradient_early(self, params: RBM) -> bool:
        """Returns whether a step takes its gradient before its last sweep, and not after it."""
        return False

    def init(self, seed: Array, params: RBM, data: Dataset, state: FitState) -> FitState:
        """Returns a run's first `state`, with any chains that the method keeps between steps."""
        return state

    @abc.abstractmethod
    def estimate(
        self, seed: Array, params: RBM, data: Dataset, state: FitState, batch: Batch
    ) -> tuple[GradientEstimate, FitState]:
        """Returns the gradient for a batch of `data`, and the state with its chains moved on."""


def _run_chains(
    seed: Array, params: RBM, v: Array, num_sweeps: int, jump: jumps.Jump | None = None
) -> tuple[Array, Array]:
    """Returns the `v` and `h` of some chains after their sweeps. Any `jump` is in the first."""
    seeds = random.spawn(seed, len(v))

    def sweep(index: Array, states: tuple[Array, Array]) -> tuple[Array, Array]:
        v, _ = states
        return jumps.sweep(random.fold(seeds, index), params, v, jump, is_due=index == 0)

    h: Array = jnp.zeros_like(v, shape=(len(v), len(params.hidden_bias)))
    return xp.loop(0, num_sweeps, sweep, (v, h))


def _contrast(params: RBM, batch: Batch, v: Array, h: Array) -> tuple[GradientEstimate, Array]:
    """Contrasts the batch with chains whose last sweep drew `h`, and then `v`.

    Any rows of `v` past those of `h` are scouts, which do not count. It also returns the hidden
    inputs of all of `v`.
    """
    num_rows = len(batch.features)
    # The barrier has XLA draw `v` once, and not again for each use.
    v = lax.optimization_barrier(v)
    inputs = hidden_input(params, jnp.concatenate([batch.features, v]))
    counted_inputs = inputs[: num_rows + len(h)]
    gradient = contrastive_gradient(params, batch, v[: len(h)], counted_inputs)
    next_h = params.hidden_layer.mean(counted_inputs)[num_rows:]
    figures: dict[str, Array] = {"flip_rate": jnp.abs(next_h - h).mean()}
    return GradientEstimate(gradient, inputs[:num_rows], figures), inputs[num_rows:]


def is_large(params: RBM) -> bool:
    """Returns whether a model's steps are dear enough to be worth some savings."""
    return params.weights.size >= _WEIGHTS_OF_LARGE_MODEL


class ContrastiveDivergence(Method):
    """Chains that restart at the batch's rows in every step. The gradient is biased."""

    def estimate(
        self, seed: Array, params: RBM, data: Dataset, state: FitState, batch: Batch
    ) -> tuple[GradientEstimate, FitState]:
        if batch.batching.size is None:
            starts = data.pick(random.fold(seed, 0), self.num_chains)
        else:
            # The rows of a drawn batch already come in proportion to their weights.
            starts = jnp.arange(self.num_chains) % batch.batching.size
        v, h = _run_chains(random.fold(seed, 1), params, batch.features[starts], self.gibbs_steps)
        estimate, _ = _contrast(params, batch, v, h)
        return estimate, state


class PersistentChains(Method):
    """Chains that go on from step to step.

    In `state.chains` they are followed by a few scouts, which start from corrupted rows to look for
    modes far from the data. Scouts add nothing to the gradient, unless one finds such a mode.
    """

    def is_gradient_early(self, params: RBM) -> bool:
        # The gradient needs the chains' hidden inputs, and so does a sweep. So a large model takes
        # its last sweep after the gradient, and computes them once for both.
        return not self.is_exact and is_large(params) and self.gibbs_steps > 1

    def init(self, seed: Array, params: RBM, data: Dataset, state: FitState) -> FitState:
        num_scouts = _NUM_SCOUTS if self.num_chains >= _MIN_CHAINS_FOR_SCOUTS else 0
        chains = data.draw(seed, self.num_chains + num_scouts, params.layer, state.visible_offset)
        return dataclasses.replace(state, chains=chains)

    def estimate(
        self, seed: Array, params: RBM, data: Dataset, state: FitState, batch: Batch
    ) -> tuple[GradientEstimate, FitState]:
        assert state.chains is not None
        v = state.chains
        if len(v) > self.num_chains:
            v = self._relieve_scouts(random.fold(seed, 0), params, v, batch, state.step)
        scouts = v[self.num_chains :]
        jump = self._plan_jump(random.fold(seed, 2), params, data, state, scouts)

        is_sweep_left = self.is_gradient_early(params)
        num_sweeps = self.gibbs_steps - 1 if is_sweep_left else self.gibbs_steps
        v, h = _run_chains(random.fold(seed, 1), params, v, num_sweeps, jump)
        estimate, to_hidden = _contrast(params, batch, v, h[: self.num_chains])
        if is_sweep_left:
            seeds = random.spawn(random.fold(seed, 3), len(v))
            half = tempered.draw_hidden_from(seeds, params, to_hidden)
            v = tempered.draw_visible(seeds, params, half).visible
        return estimate, dataclasses.replace(state, chains=v)

    @property
    def _steps_per_trip(self) -> int:
        return math.ceil(_SWEEPS_PER_TRIP / self.gibbs_steps)

    def _relieve_scouts(
        self, seed: Array, params: RBM, v: Array, batch: Batch, step: Array
    ) -> Array:
        """If the scouts' trip ends at this step, admits the best, and restarts all from a row."""
        trip, steps_into_trip = jnp.divmod(step, self._steps_per_trip)

        def start_next_trip() -> Array:
            chains = jumps.admit_best_scout(params, v, self.num_chains, trip)
            row = batch.features[trip % len(batch.features)]
            scouts = jumps.scout_starts(seed, params, jnp.tile(row, (_NUM_SCOUTS, 1)))
            return jnp.concatenate([chains, scouts])

        return lax.cond(steps_into_trip == 0, start_next_trip, lambda: v)

    def _plan_jump(
        self, seed: Array, params: RBM, data: Dataset, state: FitState, scouts: Array
    ) -> jumps.Jump | None:
        """Returns this step's jump between modes. Plain persistent chains take none."""
        return None


class JumpingChains(PersistentChains):
    """Persistent chains that also jump between the modes that rows of data and scouts mark."""

    def _plan_jump(
        self, seed: Array, params: RBM, data: Dataset, state: FitState, scouts: Array
    ) -> jumps.Jump:
        rows = data.draw(seed, _NUM_ANCHORS, params.layer, state.visible_offset)
        jump = jumps.Jump(jnp.concatenate([rows, scouts]), chains=slice(self.num_chains))
        if not is_large(params):
            return jump
        # At the end of a trip a scout may be in a heavy mode, to which any chain would jump.
        is_forced = (state.step + 1) % (_TRIPS_PER_FORCED_JUMP * self._steps_per_trip) == 0
        return jump._replace(is_forced=is_forced)


class ParallelTempering(Method):
    """Chains on a ladder of temperatures, from the model to the data's independent columns.

    Neighbours on the ladder swap their states, and the ladder tunes itself until all swap alike.
    `state.chains` is shaped `(temperatures, chains, V)`, with the model's own chains first.
    """

    figure_names = ("flip_rate", "swap_rate")

    def sweeps_per_step(self, params: RBM, num_rows: int) -> float:
        hotter_chains = (_count_temperatures(params) - 1) * self.num_chains
        return super().sweeps_per_step(params, num_rows) + hotter_chains * self.gibbs_steps

    def init(self, seed: Array, params: RBM, data: Dataset, state: FitState) -> FitState:
        num_temperatures = _count_temperatures(params)
        rows = data.draw(seed, self.num_chains, params.layer, state.visible_offset)
        return dataclasses.replace(
            state,
            chains=xp.tile(rows, (num_temperatures, 1, 1)),
            betas=np.linspace(1, 0, num_temperatures, dtype=params.weights.dtype),
        )

    def estimate(
        self, seed: Array, params: RBM, data: Dataset, state: FitState, batch: Batch
    ) -> tuple[GradientEstimate, FitState]:
        assert state.chains is not None
        assert state.betas is not None
        path = TextbookPath(params, base_logits=params.layer.inputs_for(state.visible_offset, 0))
        sweeps_so_far = state.step * self.gibbs_steps
        end = run_ladder(seed, path, state.betas, state.chains, sweeps_so_far, self.gibbs_steps)

        estimate, _ = _contrast(params, batch, end.visible[0], end.coldest_hidden)
        estimate.figures["swap_rate"] = jnp.mean(end.swap_rates)
        betas = tune_ladder(state.betas, end.swap_rates)
        return estimate, dataclasses.replace(state, chains=end.visible, betas=betas)


def _count_temperatures(params: RBM) -> int:
    count = round(math.sqrt(sum(params.weights.shape)))
    return min(max(count, _MIN_TEMPERATURES), _MAX_TEMPERATURES)


class ExactGradient(Method):
    """The gradient of the exact log-likelihood, with any holes summed out."""

    is_exact = True
    has_chains = False
    figure_names = ("log_likelihood",)

    def estimate(
        self, seed: Array, params: RBM, data: Dataset, state: FitState, batch: Batch
    ) -> tuple[GradientEstimate, FitState]:
        return _exact_estimate(params, batch), state


class ExactGradientWithChains(PersistentChains):
    """The exact gradient, where `fit` chooses it by itself.

    Its chains only follow along. They give `flip_rate`, and let the run go on with `"pcd"`.
    """

    is_exact = True
    figure_names = ("flip_rate", "log_likelihood")

    def estimate(
        self, seed: Array, params: RBM, data: Dataset, state: FitState, batch: Batch
    ) -> tuple[GradientEstimate, FitState]:
        assert state.chains is not None
        estimate = _exact_estimate(params, batch)
        v, h = _run_chains(seed, params, state.chains, num_sweeps=1)
        estimate.figures["flip_rate"] = jnp.abs(hidden_means(params, v) - h).mean()
        return estimate, dataclasses.replace(state, chains=v)


def _exact_estimate(params: RBM, batch: Batch) -> GradientEstimate:
    """Differentiates the batch's exact mean negative log-likelihood."""

    def loss_function(params: RBM, scale: Array | float = 1) -> Array:
        log_ps = log_likelihoods(params, batch.rows, batch.batching.max_holes)
        return -weighted_sum(log_ps, scale * batch.weights)

    # A long sum of equal fractions rounds the same way at every step, and one of ones is exact.
    scale = 1 / batch.weights.max()
    scaled = jax.value_and_grad(loss_function)(params, scale)
    loss, gradient = jax.tree.map(lambda leaf: leaf / scale, scaled)
    return GradientEstimate(
        gradient,
        hidden_inputs=hidden_input(params, batch.features),
        figures={"log_likelihood": -loss},
        loss=loss,
        loss_function=loss_function if batch.batching.size is None else None,
    )


_METHODS: dict[str, type[Method]] = {
    "pcd": PersistentChains,
    "cd": ContrastiveDivergence,
    "tempered": ParallelTempering,
    "exact": ExactGradient,
}


def make_method(
    name: str | None,
    params: RBM,
    *,
    is_cheap_to_sum: bool,
    batch_size: int | None,
    num_chains: int | None,
    gibbs_steps: int | None,
) -> Method:
    """Returns the method that `fit` knows by that name, with defaults for the sizes that are None.

    With no name it takes the exact gradient if that is cheap, unless the caller has given the
    chains a size. Otherwise it takes chains that jump.
    """
    if name is not None:
        checks.check_choice(name, "method", tuple(_METHODS))
        kind = _METHODS[name]
    elif is_cheap_to_sum and num_chains is None and gibbs_steps is None:
        kind = ExactGradientWithChains
    else:
        kind = JumpingChains

    if num_chains is None:
        has_chain_per_row = kind is ContrastiveDivergence and batch_size is not None
        num_chains = batch_size if has_chain_per_row else _NUM_CHAINS
    num_chains = checks.check_count(num_chains, "num_chains")
    check_room(params, num_chains, "num_chains")

    if gibbs_steps is None:
        gibbs_steps = round(_WEIGHTS_SWEPT_PER_STEP / params.weights.size)
        gibbs_steps = min(max(gibbs_steps, _MIN_SWEEPS), _MAX_SWEEPS)
        if kind is ParallelTempering:
            gibbs_steps = max(1, gibbs_steps // _COST_OF_TEMPERED_SWEEP)
    return kind(num_chains, checks.check_count(gibbs_steps, "gibbs_steps"))
