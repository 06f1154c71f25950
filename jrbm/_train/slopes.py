"""A loss and its gradient at one step, and how the methods with chains get them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._base import dot, loop, random, sigmoid
from jrbm._model import RBM, hidden_input, log_density, tempered
from jrbm._train.batches import Batch
from jrbm._train.state import FitState


def _refuse_line_search(_: RBM) -> NoReturn:
    raise ValueError(
        "The optimizer uses a line search, which needs the same exact loss at every step. Pass "
        "method='exact' and batch_size=None, or an optimizer such as optax.adam."
    )


class Slope(NamedTuple):
    value: jax.Array | None  # chains give none that means anything
    gradient: RBM
    hidden_inputs: jax.Array  # of the batch's rows
    figures: dict[str, jax.Array]  # for the method's own fields of the history
    loss: Callable[[RBM], jax.Array] = _refuse_line_search


Outcome = tuple[Slope, FitState]


def run_chains(
    seed: jax.Array, params: RBM, v: jax.Array, num_sweeps: int, revise: Any = None
) -> tuple[jax.Array, ...]:
    """Both layers' states after some sweeps. `revise(seeds, h, inputs)` acts in the first."""
    seeds = random.spawn(seed, len(v))

    def advance(turn: jax.Array, states: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        own = random.fold(seeds, turn)

        def first(*states: jax.Array) -> tuple[jax.Array, jax.Array]:
            return lax.cond(turn == 0, partial(revise, own), lambda *same: same, *states)

        return tempered.sweep(own, params, states[0], revise=revise and first)[:2]

    h = jnp.zeros_like(v, shape=(len(v), len(params.hidden_bias)))
    return loop(0, num_sweeps, advance, (v, h))


def _sum_of_outer_products(v: jax.Array, h: jax.Array) -> jax.Array:
    """`vᵀ·h`, by the cheaper transposes. The barriers stop XLA from choosing a slower product."""
    if h.shape[1] < len(h):
        return lax.optimization_barrier(dot(lax.optimization_barrier(h.T), v)).T
    return dot(lax.optimization_barrier(v.T), h)


def contrast(params: RBM, batch: Batch, negatives: jax.Array, hidden: jax.Array) -> Slope:
    """The gradient of `contrastive_loss`, in two matrix products where autodiff takes four."""
    v, count = jnp.concatenate([batch.features, negatives]), len(batch.rows)
    shares = (jnp.ones(count, v.dtype) if batch.shares is None else batch.shares) / count
    signs = jnp.concatenate([-shares, jnp.full(len(negatives), 1 / len(negatives), v.dtype)])
    inputs = hidden_input(params, v)
    h = signs[:, None] * sigmoid(inputs)

    def loss_of_rows(params: RBM) -> jax.Array:
        return -dot(shares, log_density(params, params.layer.features(batch.rows)))

    # Autodiff gives any other leaves. log Z does not depend on them, so the rows are enough.
    gradient = jax.grad(loss_of_rows)(params).replace(
        weights=_sum_of_outer_products(v, h),
        visible_bias=dot(signs, v),
        hidden_bias=dot(jnp.ones_like(signs), h),
    )
    figures = {"flip_rate": jnp.abs(sigmoid(inputs[count:]) - hidden).mean()}
    return Slope(None, gradient, inputs[:count], figures)
