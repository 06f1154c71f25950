"""One step of training, the settings that it runs under, and the state before the first.

A step draws a batch, asks the method for a gradient, lets the optimizer move the centred
parameters, and adds its figures to the history.
"""

import dataclasses
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.layers import standardisation
from jrbm.layers.gaussian import Gaussian
from jrbm.model.checks import mask_weights
from jrbm.model.conditionals import sampled_pseudolikelihood
from jrbm.model.data import Dataset, column_means
from jrbm.model.energies import hidden_means
from jrbm.model.init import standardise
from jrbm.model.rbm import RBM
from jrbm.runtime import random
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import sum_of_rows
from jrbm.train import averaging, early_stopping, self_couplings
from jrbm.train.batches import Batch, Batching, draw_batch, fill_holes, initial_guesses
from jrbm.train.centring import Centring
from jrbm.train.losses import weighted_sum
from jrbm.train.methods import GradientEstimate, Method, is_large
from jrbm.train.optimizers import DefaultOptimizer, Objective, Optimizer
from jrbm.train.state import FitState, LoopState, OptimizerState, tree_where
from jrbm.train.validation import Validation

# The hidden offset follows the mean over about a hundred batches.
_OFFSET_RATE = 0.01
# The rows of a large model's batch whose pseudo-likelihood is taken.
_ROWS_SCORED = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FitConfig:
    """What stays the same through one call of `fit`.

    It is an argument of the compiled loop. The last three fields are static, and new values of the
    others compile nothing.

    Attributes:
        data: The training rows.
        validation: The held-out rows, or None. They are scored between steps, by checks.py.
        optimizer: What turns gradients into updates.
        first_step: The number of steps that earlier calls have taken.
        num_steps: The number of steps in this call.
        steps_per_entry: The steps in an entry of the history. Each entry ends with any callback.
        method: Where the gradient comes from.
        batching: How batches are made.
        center: Whether the optimizer sees centred parameters.
    """

    data: Dataset
    validation: Validation | None
    optimizer: Optimizer
    first_step: Array
    num_steps: int
    steps_per_entry: int
    method: Method = dataclasses.field(metadata={"static": True})
    batching: Batching = dataclasses.field(metadata={"static": True})
    center: bool = dataclasses.field(metadata={"static": True})

    @property
    def last_step(self) -> Array:
        """The number of steps after this call, unless it stops early."""
        return self.first_step + self.num_steps

    @property
    def num_entries(self) -> int:
        """The number of entries in the history of this call, unless it stops early."""
        return -(-self.num_steps // self.steps_per_entry)

    @property
    def figure_names(self) -> tuple[str, ...]:
        """The fields of `History` that each step adds to, in the order of their columns."""
        return ("log_pseudolikelihood", "gradient_norm", *self.method.figure_names)


def initial_state(config: FitConfig, seed: Array, params: RBM) -> FitState:
    """Returns the state of a new run that starts at `params`."""
    state = _state_from_data(config.method, seed, params, config.data)
    optimizer = config.optimizer
    if optimizer.holds_model:
        # An offset of 0 marks a state whose copy of the model is in plain parameters.
        state = dataclasses.replace(state, hidden_offset=0.0 * state.hidden_offset)
    centring = Centring.of(state, is_on=config.center and not optimizer.holds_model)
    return dataclasses.replace(
        state,
        optimizer=optimizer.init(centring.to_centred(params)),
        watch=None if config.validation is None else early_stopping.initial_watch(params),
    )


@host_or_jit(static_argnums=0)
def _state_from_data(method: Method, seed: Array, params: RBM, data: Dataset) -> FitState:
    """Returns the part of the first state that comes from the data: its offsets and chains."""
    layer = params.layer
    dtype = params.weights.dtype
    means = column_means(layer, data, dtype)
    guesses = None
    if data.observed is not None and method.has_chains:
        guesses = initial_guesses(layer, data, means)
    origin = None
    if jax.tree.leaves(layer):
        origin, _ = standardise(layer, data, dtype)
    state = FitState(
        step=np.array(0, np.int32),
        seed=seed,
        optimizer=None,
        visible_offset=means,
        hidden_offset=hidden_means(params, means),
        chains=None,
        betas=None,
        guesses=guesses,
        origin=origin,
    )
    return method.init(random.fold(seed, -1), params, data, state)


def train_step(config: FitConfig, index: Array, loop_state: LoopState) -> LoopState:
    """Takes the step numbered `index`, from 0, of this call."""
    params = loop_state.params
    state = loop_state.state
    method = config.method
    step_seed = random.fold(state.seed, state.step)
    batch_seed, hole_seed, chain_seed, score_seed = random.spawn(step_seed, 4)

    batch = draw_batch(batch_seed, params.layer, config.data, config.batching, state.visible_offset)
    if state.guesses is not None:
        batch, guesses = fill_holes(hole_seed, params, batch, state.guesses, method.gibbs_steps)
        state = dataclasses.replace(state, guesses=guesses)
    estimate, state = method.estimate(chain_seed, params, config.data, state, batch)

    pseudolikelihood = _pseudolikelihood(score_seed, params, batch, estimate.hidden_inputs)
    # A plateau rule needs a loss that falls as the model improves, and chains give none.
    loss = -pseudolikelihood if estimate.loss is None else estimate.loss
    new_params, optimizer_state, gradient_norm = _descend(config, params, state, estimate, loss)
    is_default = isinstance(config.optimizer, DefaultOptimizer)
    if is_default:
        # Unlike the state's own count, this is the same for all runs of a `vmap`.
        step = config.first_step + index.astype(np.int32)
        new_params = self_couplings.reset_if_due(new_params, state.visible_offset, step)

    # A line search needs its coordinates to stay put, and so does a copy of the model.
    hidden_offset = state.hidden_offset
    if estimate.loss_function is None and not config.optimizer.holds_model:
        batch_mean = sum_of_rows(batch.weights, params.hidden_layer.mean(estimate.hidden_inputs))
        hidden_offset = hidden_offset + _OFFSET_RATE * (batch_mean - hidden_offset)

    # A traced loop cannot end early. So a run that has stopped or diverged stands still.
    is_running = ~(loop_state.diverged | early_stopping.has_stopped(state))
    is_taken = is_running & _is_finite(new_params)
    change = jax.tree.map(lambda new, old: jnp.where(is_taken, new - old, 0), new_params, params)
    new_params = tree_where(is_taken, new_params, params)
    # A run may go on from here with a lower rate. The default optimizer has none to lower, and is
    # spared these passes over the weights.
    if not is_default:
        optimizer_state = tree_where(is_taken, optimizer_state, state.optimizer)
    new_state = dataclasses.replace(
        state,
        step=state.step + is_taken.astype(state.step.dtype),
        optimizer=optimizer_state,
        hidden_offset=tree_where(is_taken, hidden_offset, state.hidden_offset),
    )

    lag = loop_state.lag
    if lag is not None:
        is_last = (new_state.step == config.last_step) | early_stopping.has_stopped(new_state)
        lag = averaging.next_lag(lag, change, state.step, is_last)
    elif state.watch is not None:
        steps_into_entry = index % config.steps_per_entry + 1
        watch = early_stopping.update_average(state.watch, new_params, steps_into_entry)
        new_state = dataclasses.replace(new_state, watch=watch)

    figures = estimate.figures | {
        "log_pseudolikelihood": pseudolikelihood,
        "gradient_norm": gradient_norm,
    }
    history_row = jnp.stack([figures[name] for name in config.figure_names])
    entry = jnp.asarray(loop_state.history_sums).at[index // config.steps_per_entry, :-1]
    return loop_state._replace(
        params=new_params,
        state=new_state,
        diverged=loop_state.diverged | (is_running & ~is_taken),
        history_sums=entry.add(jnp.where(is_taken, history_row, 0)),
        lag=lag,
    )


def _pseudolikelihood(seed: Array, params: RBM, batch: Batch, hidden_inputs: Array) -> Array:
    """Estimates the batch's mean. Rows that were drawn are alike, so a large model takes a few."""
    rows = slice(None)
    weights = batch.weights
    if is_large(params) and batch.batching.size is not None:
        rows = slice(_ROWS_SCORED)
        weights = weights[rows] / weights[rows].sum()
    row_scores = sampled_pseudolikelihood(seed, params, batch.features[rows], hidden_inputs[rows])
    return weighted_sum(row_scores, weights)


def _descend(
    config: FitConfig, params: RBM, state: FitState, estimate: GradientEstimate, loss: Array
) -> tuple[RBM, OptimizerState, Array]:
    """Lets the optimizer take a step in centred parameters.

    Returns the new plain parameters, the optimizer's new state, and the norm of the gradient that
    it was given.
    """
    import optax

    centring = Centring.of(state, is_on=config.center)
    centred = centring.to_centred(params)
    # Updates are mapped, and not the parameters, so that a small step is not lost in rounding.
    _, updates_to_plain = jax.linearize(centring.to_plain, centred)
    gradient = mask_weights(centring.gradient_to_centred(centred, estimate.gradient))

    def loss_function(point: RBM) -> Array:
        if estimate.loss_function is None:
            _refuse_line_search()
        return estimate.loss_function(centring.to_plain(point))

    objective = Objective(loss, gradient, loss_function)
    updates, optimizer_state = config.optimizer.update(centred, state.optimizer, objective)
    step_size = config.optimizer.step_size(params, state.step, config.last_step)
    step_size = step_size * early_stopping.finishing_factor(state)
    updates = optax.tree.cast_like(updates, centred)
    updates = optax.tree.scale(jnp.asarray(step_size, params.weights.dtype), updates)
    # An optimizer that adds noise would move the absent weights too.
    updates = mask_weights(updates)
    # The barrier has XLA store them once, and not compute them again for each use.
    updates = lax.optimization_barrier(updates)
    new_params = optax.apply_updates(params, updates_to_plain(updates))

    if standardisation.triangle(params.layer) is not None:
        # The shear, which correlates Gaussian columns, is the one parameter that is no affine
        # function of the centred ones. So its change is taken exactly, and not from the linear map.
        before = centring.to_plain(centred)
        after = centring.to_plain(optax.apply_updates(centred, updates))
        shear = _shear(params) + (_shear(after) - _shear(before))
        layer = standardisation.with_units(new_params.layer, shear=shear)
        new_params = new_params.replace(visible=layer)
    if state.origin is not None:
        layer = standardisation.with_least_scale(new_params.layer, params.layer, state.origin)
        new_params = new_params.replace(visible=layer)
    return new_params, optimizer_state, optax.tree.norm(gradient)


def _shear(params: RBM) -> Array:
    """Returns the matrix that correlates the Gaussian visible columns, which must have one."""
    gaussian = params.layer.part(Gaussian)
    assert gaussian is not None
    assert gaussian.shear is not None
    return gaussian.shear


def _refuse_line_search() -> NoReturn:
    raise ValueError(
        "The optimizer uses a line search, which needs the same exact loss at every step. Pass "
        "method='exact' and batch_size=None, or an optimizer such as optax.adam."
    )


def _is_finite(params: RBM) -> Array:
    """Returns False for NaN and infinity, and for weights so large that their squares overflow."""
    other_leaves = jax.tree.leaves(params.replace(weights=None))
    other_values = jnp.concatenate([leaf.ravel() for leaf in other_leaves])
    # Zero times anything but a finite number is NaN.
    return jnp.isfinite(jnp.square(params.weights).sum() + (0 * other_values).sum())
