"""One step of training: a batch, a gradient, and a centred update."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jrbm import _enumerate, _negatives
from jrbm._data import Data
from jrbm._gibbs import gibbs_step
from jrbm._history import figure_names
from jrbm._layer import dot, logit, sigmoid
from jrbm._losses import log_conditionals, weighted_mean
from jrbm._missing import sum_out_holes
from jrbm._model import hidden_input, log_weight
from jrbm._params import RBM, flip, flip_saturated
from jrbm._random import fold, integers, make_seeds, spawn
from jrbm._recipe import Recipe, default_rate

_OFFSET_RATE = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class FitState:
    """All that a run needs besides its parameters in order to go on. Pass it back as `state=`.

    It is a pytree of plain arrays. Apart from `step`, its fields may change between releases.

    Attributes:
        step: The number of steps taken so far, over all calls.
    """

    step: jax.Array
    seed: jax.Array
    optimizer: Any
    visible_offset: jax.Array
    hidden_offset: jax.Array
    chains: jax.Array | None  # persistent visible states, followed by any scouts
    betas: jax.Array | None  # the ladder of tempering
    guesses: jax.Array | None  # the last draw at each of the data's holes


class Run(NamedTuple):
    """The carry of the training loop."""

    params: RBM
    state: FitState
    diverged: jax.Array
    figures: jax.Array  # for each entry of the history, the sums of its figures


def _centred(params: RBM, visible: jax.Array, hidden: jax.Array) -> RBM:
    """The same model, with its weights acting on `v - visible` and `h - hidden`.

    This takes the large mean direction out of the weights' gradient. It is linear, and negated
    offsets undo it.
    """
    return RBM(
        params.weights,
        params.visible_bias + dot(params.weights, hidden),
        params.hidden_bias + dot(visible, params.weights),
    )


@jax.jit
def first_state(
    recipe: Recipe, key: jax.Array, params: RBM, data: Data, means: jax.Array
) -> FitState:
    seed = make_seeds(key, ())
    offsets = means, sigmoid(hidden_input(params, means))
    chains = betas = guesses = None
    if recipe.method in ("pcd", "tempered"):
        chains = data.draw_filled(fold(seed, -1), recipe.num_chains + recipe.num_scouts, means)
        if recipe.method == "tempered":
            betas = _negatives.first_ladder(recipe.num_temperatures, means.dtype)
            chains = jnp.tile(chains, (len(betas), 1, 1))
    if data.observed is not None and recipe.method != "exact":
        guesses = jnp.broadcast_to(means > 0.5, data.rows.shape)
    optimizer = recipe.optimizer.init(_centred(params, *offsets) if recipe.center else params)
    # A line search starts with Python scalars, whose types a loop would change.
    optimizer = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), optimizer)
    return FitState(jnp.int32(0), seed, optimizer, *offsets, chains, betas, guesses)


class _Batch(NamedTuple):
    numbers: jax.Array
    rows: jax.Array
    observed: jax.Array | None
    shares: jax.Array | None


def _draw_batch(recipe: Recipe, data: Data, seed: jax.Array, dtype: jnp.dtype) -> _Batch:
    if recipe.batch_size is None:
        index = jnp.arange(len(data.rows))
        shares = None if data.shares is None else data.shares.astype(dtype)
    else:
        index, shares = data.pick(seed, recipe.batch_size), None
    return _Batch(index, *data.take(index, dtype), shares)


def _exact_loss(recipe: Recipe, batch: _Batch, params: RBM) -> jax.Array:
    params, flips = flip_saturated(params)
    v = flip(batch.rows, flips.visible)
    if batch.observed is None:
        log_weights = log_weight(params, v)
    else:
        log_weights = sum_out_holes(
            params, v, batch.observed, fill=False, most_holes=recipe.most_holes
        )
    return _enumerate.log_z(params, _enumerate.Options()) - weighted_mean(log_weights, batch.shares)


def _fill_holes(
    recipe: Recipe, seed: jax.Array, params: RBM, batch: _Batch, guesses: jax.Array
) -> tuple[_Batch, jax.Array]:
    """Each row keeps a clamped chain of its own, which moves whenever the row is drawn."""
    assert batch.observed is not None
    seeds = spawn(seed, len(batch.rows))
    rows = lax.fori_loop(
        0,
        recipe.gibbs_steps,
        lambda turn, v: gibbs_step(seeds, params, batch.observed, turn, v),
        jnp.where(batch.observed, batch.rows, guesses[batch.numbers]),
    )
    return batch._replace(rows=rows), guesses.at[batch.numbers].set(rows > 0.5)


def _draw_negatives(
    recipe: Recipe, data: Data, seed: jax.Array, params: RBM, state: FitState, batch: _Batch
) -> tuple[jax.Array, jax.Array, FitState, dict[str, jax.Array]]:
    figures, sweeps = {}, recipe.gibbs_steps
    chains = state.chains
    if chains is None:
        # Rows of a drawn batch already come in proportion to their weights.
        if recipe.batch_size is None:
            start = batch.rows[data.pick(fold(seed, 0), recipe.num_chains)]
        else:
            start = batch.rows[jnp.arange(recipe.num_chains) % recipe.batch_size]
        v, h = _negatives.run_chains(fold(seed, 1), params, start, sweeps)
    elif state.betas is None:
        if recipe.num_scouts:
            trip, age = divmod(state.step, -(-_negatives.SWEEPS_PER_TRIP // sweeps))
            row = batch.rows[trip % len(batch.rows)]
            recall = partial(_negatives.recall_scouts, fold(seed, 0), params, chains, row, trip)
            chains = lax.cond(age == 0, recall, lambda: state.chains)
        chains, h = _negatives.run_chains(fold(seed, 1), params, chains, sweeps)
        v, h = chains[: recipe.num_chains], h[: recipe.num_chains]
        state = dataclasses.replace(state, chains=chains)
    else:
        chains, h, betas, figures["swap_rate"] = _negatives.run_tempered(
            seed, params, logit(state.visible_offset), state.betas, chains, state.step, sweeps
        )
        v, state = chains[0], dataclasses.replace(state, chains=chains, betas=betas)
    return v, h, state, figures


def _refuse_line_search(_: RBM) -> NoReturn:
    raise ValueError(
        "The optimizer uses a line search, which needs the same exact loss at every step. Pass "
        "method='exact' and batch_size=None, or an optimizer such as optax.adam."
    )


class _Slope(NamedTuple):
    value: jax.Array
    gradient: RBM
    hidden_inputs: jax.Array  # of the batch's rows, and then of any negatives
    loss: Callable[[RBM], jax.Array] = _refuse_line_search


def _exact_slope(recipe: Recipe, params: RBM, batch: _Batch, rows: jax.Array) -> _Slope:
    loss = partial(_exact_loss, recipe, batch)
    slope = _Slope(*jax.value_and_grad(loss)(params), hidden_input(params, rows))
    return slope._replace(loss=loss) if recipe.is_deterministic else slope


def _sum_of_outer_products(v: jax.Array, h: jax.Array) -> jax.Array:
    """`vᵀ·h`, by the cheaper transposes. The barriers stop XLA from choosing a slower product."""
    if h.shape[1] < len(h):
        return lax.optimization_barrier(dot(lax.optimization_barrier(h.T), v)).T
    return dot(lax.optimization_barrier(v.T), h)


def _contrastive_slope(params: RBM, batch: _Batch, negatives: jax.Array) -> _Slope:
    """`contrastive_loss` and its gradient, in two matrix products where autodiff takes four."""
    v, count = jnp.concatenate([batch.rows, negatives]), len(batch.rows)
    shares = jnp.ones(count, v.dtype) if batch.shares is None else batch.shares
    signs = jnp.concatenate(
        [-shares / count, jnp.full(len(negatives), 1 / len(negatives), v.dtype)]
    )
    inputs = hidden_input(params, v)
    h = signs[:, None] * sigmoid(inputs)
    gradient = RBM(_sum_of_outer_products(v, h), dot(signs, v), dot(jnp.ones_like(signs), h))
    return _Slope(dot(signs, log_weight(params, v)), gradient, inputs)


def _apply_optimizer(
    recipe: Recipe, params: RBM, state: FitState, slope: _Slope, last_step: jax.Array
) -> tuple[RBM, Any, jax.Array]:
    """The new parameters and optimizer state, and the gradient's norm."""
    visible, hidden = state.visible_offset, state.hidden_offset
    seen, gradient, plain = params, slope.gradient, lambda tree: tree
    if recipe.center:
        seen, plain = (
            _centred(params, visible, hidden),
            lambda tree: _centred(tree, -visible, -hidden),
        )
        (gradient,) = jax.linear_transpose(plain, params)(gradient)
    updates, optimizer = recipe.optimizer.update(
        gradient,
        state.optimizer,
        seen,
        value=slope.value,
        grad=gradient,
        value_fn=lambda tree: slope.loss(plain(tree)),
    )
    if recipe.has_default_optimizer:
        rate = default_rate(params.weights.shape, state.step, last_step)
        updates = jax.tree.map(lambda update: -rate.astype(update.dtype) * update, updates)
    params = jax.tree.map(
        lambda old, change: old + change.astype(old.dtype), params, plain(updates)
    )
    norm = jnp.sqrt(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
    return params, optimizer, norm


def _is_sound(params: RBM) -> jax.Array:
    """False for NaN and infinity, and for weights so large that their squares overflow."""
    biases = jnp.concatenate([params.visible_bias, params.hidden_bias])
    return jnp.isfinite(jnp.square(params.weights).sum() + (0 * biases).sum())


def step(
    recipe: Recipe, data: Data, every: int, last_step: jax.Array, index: jax.Array, run: Run
) -> Run:
    params, state = run.params, run.state
    batch_seed, hole_seed, chain_seed, unit_seed = spawn(fold(state.seed, state.step), 4)
    batch = _draw_batch(recipe, data, batch_seed, params.weights.dtype)
    if state.guesses is not None:
        batch, guesses = _fill_holes(recipe, hole_seed, params, batch, state.guesses)
        state = dataclasses.replace(state, guesses=guesses)

    rows, figures = batch.rows, {}
    if recipe.method == "exact":
        if batch.observed is not None:
            rows = jnp.where(batch.observed, rows, state.visible_offset[None])
        slope = _exact_slope(recipe, params, batch, rows)
        figures["log_likelihood"] = -slope.value
    else:
        negatives, hidden, state, figures = _draw_negatives(
            recipe, data, chain_seed, params, state, batch
        )
        slope = _contrastive_slope(params, batch, negatives)
        figures["flip_rate"] = jnp.abs(sigmoid(slope.hidden_inputs[len(rows) :]) - hidden).mean()
    new_params, optimizer, figures["gradient_norm"] = _apply_optimizer(
        recipe, params, state, slope, last_step
    )

    inputs = slope.hidden_inputs[: len(rows)]
    units = integers(spawn(unit_seed, len(rows)), rows.shape[1])
    picked = params.weights[units], params.visible_bias[units], rows[jnp.arange(len(rows)), units]
    figures["log_pseudolikelihood"] = rows.shape[1] * weighted_mean(
        log_conditionals(*picked, inputs), batch.shares
    )
    record = jnp.stack([figures[name] for name in figure_names(recipe.method)])

    hidden_offset = state.hidden_offset
    if not recipe.is_deterministic:  # A line search needs its coordinates to stay put.
        means = sigmoid(inputs) if batch.shares is None else sigmoid(inputs) * batch.shares[:, None]
        hidden_offset += _OFFSET_RATE * (means.mean(0) - hidden_offset)

    # After a divergence the run stands still, at its last sound parameters.
    sound = _is_sound(new_params) & ~run.diverged
    params, optimizer, hidden_offset = jax.tree.map(
        lambda new, old: jnp.where(sound, new, old),
        (new_params, optimizer, hidden_offset),
        (params, state.optimizer, state.hidden_offset),
    )
    state = dataclasses.replace(
        state, step=state.step + sound, optimizer=optimizer, hidden_offset=hidden_offset
    )
    return Run(
        params, state, ~sound, run.figures.at[index // every].add(jnp.where(sound, record, 0))
    )
