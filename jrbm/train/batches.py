"""The rows that one training step learns from, and the chains that fill their missing cells.

A missing cell is called a hole.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jrbm.layers.base import Layer
from jrbm.layers.holes import Holes
from jrbm.layers.standardisation import to_features, to_states
from jrbm.mcmc.gibbs import gibbs_step
from jrbm.model.data import Dataset, MaskedRows
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, concrete


class Batching(NamedTuple):
    """How a run makes its batches. Both fields set shapes, and so are static.

    Attributes:
        size: The number of rows to draw, with replacement, or None to take the whole table.
        max_holes: What `count_holes` gives for the table.
    """

    size: int | None
    max_holes: int | None


class Batch(NamedTuple):
    """The `B` rows of one step.

    Attributes:
        row_numbers: Their places in the table, shaped `(B,)`.
        rows: Their states and mask. A hole holds 0, or a guess once `fill_holes` has run.
        features: Their features, shaped `(B, V)`. A hole holds its column's mean, or that guess.
        weights: The share of each row in the loss, shaped `(B,)`. They add up to 1.
        batching: How they were chosen.
    """

    row_numbers: Array
    rows: MaskedRows
    features: Array
    weights: Array
    batching: Batching


def count_holes(layer: Layer, data: Dataset, are_sampled: bool) -> int | None:
    """Returns the most holes in any row, or None if there is no mask or that is not known.

    If the holes `are_sampled`, only those in correlated Gaussian columns count, since a Gibbs sweep
    must draw those together. If they are summed out, all count.
    """
    if data.observed is None:
        return None
    if are_sampled:
        return Holes.most_in(layer, data.observed)
    observed = concrete(data.observed)
    return None if observed is None else int((~observed).sum(1).max())


def draw_batch(seed: Array, layer: Layer, data: Dataset, batching: Batching, means: Array) -> Batch:
    """Returns the rows of one step. `means` are the data's mean features, shaped `(V,)`."""
    row_numbers: Array
    if batching.size is None:
        row_numbers = jnp.arange(len(data.rows), dtype=np.int32)
        weights = data.weights(row_numbers, means.dtype)
    else:
        # Rows are drawn in proportion to their weights, and so count alike.
        row_numbers = data.pick(seed, batching.size)
        weights = np.full(batching.size, 1 / batching.size, means.dtype)
    rows = data.take(row_numbers, means.dtype)
    return Batch(row_numbers, rows, rows.features(layer, means), weights, batching)


def initial_guesses(layer: Layer, data: Dataset, means: Array) -> Array:
    """Returns each column's likeliest value in every row, shaped as the table."""
    likeliest = to_states(layer, layer.mode(layer.inputs_for(means, 0)))
    if layer.layout.is_binary:
        likeliest = likeliest.astype(bool)
    return xp.broadcast_to(likeliest, data.rows.shape)


def fill_holes(
    seed: Array, params: RBM, batch: Batch, guesses: Array, num_sweeps: int
) -> tuple[Batch, Array]:
    """Draws the batch's holes given its known cells. Returns the filled batch and new guesses.

    Each row of the table has a persistent Gibbs chain of its own, clamped to its known cells, which
    moves whenever the row is drawn. `guesses` holds those chains, and is shaped as the table.
    """
    layer = params.layer
    observed = batch.rows.observed
    assert observed is not None
    states = batch.rows.states

    last_guesses = guesses[batch.row_numbers].astype(states.values.dtype)
    start = jnp.where(observed, states.values, last_guesses)
    holes = Holes.of(layer, observed, batch.batching.max_holes)
    sweep = partial(gibbs_step, random.spawn(seed, len(start)), params, holes)
    start_features = to_features(layer, states._replace(values=start))
    features = xp.loop(0, num_sweeps, sweep, start_features)
    filled = jnp.where(observed, start, to_states(layer, features))

    rows = MaskedRows(states._replace(values=filled), observed)
    return batch._replace(rows=rows, features=features), _store_guesses(guesses, batch, filled)


def _store_guesses(guesses: Array, batch: Batch, filled: Array) -> Array:
    """Writes the batch's `filled` rows into `guesses`.

    A row may be drawn twice, and devices write to a repeated place in any order. So only its first
    copy is written, and the others are sent past the end.
    """
    is_in_order = batch.batching.size is None
    order = batch.row_numbers if is_in_order else jnp.argsort(batch.row_numbers)
    row_numbers = batch.row_numbers[order]
    is_first_copy = jnp.diff(row_numbers, prepend=-1) > 0
    places = jnp.where(is_first_copy, row_numbers, len(guesses))
    return jnp.asarray(guesses).at[places].set(filled[order].astype(guesses.dtype), mode="drop")
