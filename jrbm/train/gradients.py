"""The rows of one step, and the gradient that they give beside some chains."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm.layers.base import Layer
from jrbm.layers.holes import Holes
from jrbm.layers.standardisation import CastStates, to_features, to_states
from jrbm.mcmc import tempered
from jrbm.mcmc.gibbs import gibbs_step
from jrbm.model.data import Dataset, MaskedRows
from jrbm.model.energies import hidden_input, log_density
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot
from jrbm.train.recipe import FitConfig
from jrbm.train.state import FitState


class Batch(NamedTuple):
    numbers: Array
    rows: MaskedRows  # with 0 or a guess at each hole
    features: Array  # of the rows, with a mean or a guess at each hole
    weights: Array  # which add up to 1


def draw_batch(recipe: FitConfig, seed: Array, params: RBM, data: Dataset, means: Array) -> Batch:
    if recipe.batch_size is None:
        index = jnp.arange(len(data.rows), dtype=np.int32)
        weights = data.weights(index, means.dtype)
    else:
        index = data.pick(seed, recipe.batch_size)
        weights = np.full(len(index), 1 / len(index), means.dtype)
    rows = data.take(index, means.dtype)
    return Batch(index, rows, rows.features(params.layer, means), weights)


def first_guesses(layer: Layer, data: Dataset, means: Array) -> Array:
    usual = to_states(layer, layer.mode(layer.inputs_for(means, 0)))
    return xp.broadcast_to(usual.astype(bool) if layer.layout.is_binary else usual, data.rows.shape)


def fill_holes(
    recipe: FitConfig, seed: Array, params: RBM, batch: Batch, guesses: Array
) -> tuple[Batch, Array]:
    """Each row keeps a clamped chain of its own, which moves whenever the row is drawn."""
    layer, ((values, residue), observed) = params.layer, batch.rows
    start = CastStates(
        jnp.where(observed, values, guesses[batch.numbers].astype(values.dtype)), residue
    )
    holes = Holes.of(layer, observed, recipe.most_holes)
    step = partial(gibbs_step, random.spawn(seed, len(values)), params, holes)
    v = xp.loop(0, recipe.gibbs_steps, step, to_features(layer, start))
    values = jnp.where(observed, values, to_states(layer, v))
    # Devices write repeated places in any order, so only a row's first copy is kept.
    order = batch.numbers if recipe.batch_size is None else jnp.argsort(batch.numbers)
    numbers = batch.numbers[order]
    places = jnp.where(jnp.diff(numbers, prepend=-1) > 0, numbers, len(guesses))
    guesses = guesses.at[places].set(values[order].astype(guesses.dtype), mode="drop")
    return batch._replace(
        rows=MaskedRows(CastStates(values, residue), observed), features=v
    ), guesses


def _refuse_line_search(_: RBM) -> NoReturn:
    raise ValueError(
        "The optimizer uses a line search, which needs the same exact loss at every step. Pass "
        "method='exact' and batch_size=None, or an optimizer such as optax.adam."
    )


class Gradient(NamedTuple):
    value: Array | None  # chains give none that means anything
    slopes: RBM
    hidden_inputs: Array  # of the batch's rows
    figures: dict[str, Array]  # for the method's own fields of the history
    loss: Callable[[RBM], Array] = _refuse_line_search


Outcome = tuple[Gradient, FitState]


def run_chains(
    seed: Array, params: RBM, v: Array, num_sweeps: int, revise: Any = None
) -> tuple[Array, ...]:
    """Both layers' states after some sweeps. `revise(seeds, h, inputs)` acts in the first."""
    seeds = random.spawn(seed, len(v))

    def advance(turn: Array, states: tuple[Array, ...]) -> tuple[Array, ...]:
        own = random.fold(seeds, turn)

        def first(*states: Array) -> tuple[Array, Array]:
            return lax.cond(turn == 0, partial(revise, own), lambda *same: same, *states)

        return tempered.sweep(own, params, states[0], revise=revise and first)[:2]

    h = jnp.zeros_like(v, shape=(len(v), len(params.hidden_bias)))
    return xp.loop(0, num_sweeps, advance, (v, h))


def _sum_of_outer_products(v: Array, h: Array) -> Array:
    """`vᵀ·h`, by the cheaper transposes. The barriers stop XLA from choosing a slower product."""
    if h.shape[1] < len(h):
        return lax.optimization_barrier(dot(lax.optimization_barrier(h.T), v)).T
    return dot(lax.optimization_barrier(v.T), h)


def contrast(params: RBM, batch: Batch, negatives: Array, hidden: Array) -> Gradient:
    """The gradient of `contrastive_loss`, in two matrix products where autodiff takes four."""
    v, count = jnp.concatenate([batch.features, negatives]), len(batch.features)
    signs = xp.concatenate([-batch.weights, np.full(len(negatives), 1 / len(negatives), v.dtype)])
    inputs = hidden_input(params, v)
    means = params.hidden_layer.mean(inputs)
    h = signs[:, None] * means

    def loss_of_rows(visible: Layer) -> Array:  # log Z does not depend on the units.
        features = to_features(visible, batch.rows.states)
        return -dot(batch.weights, log_density(params.replace(visible=visible), features))

    def loss_of_both(hidden: Layer) -> Array:
        return dot(signs, hidden.normaliser(inputs).sum(1))

    def slopes(loss: Callable[[Layer], Array], layer: Any) -> Any:
        return jax.grad(loss)(layer) if jax.tree.leaves(layer) else layer

    own = _sum_of_outer_products(v, h), dot(signs, v), dot(signs, means)
    gradient = RBM(
        *own,
        slopes(loss_of_rows, params.visible),
        slopes(loss_of_both, params.hidden),
        connections=params.connections,
        schema=params.schema,
    )
    return Gradient(
        None, gradient, inputs[:count], {"flip_rate": abs(means[count:] - hidden).mean()}
    )
