"""A model's modes, as mean field theory describes them.

Around any state lies a product distribution `q` that fits the model there. It bounds log Z:

    log Z ≥ E_q[-E(v, h)] + entropy(q)

The bound is also about the log weight of the mode that the state is in, so it ranks the modes.
The best few modes that lie apart are called peaks.
"""

from typing import NamedTuple

import jax
import numpy as np

from jrbm.mcmc.annealing.diagnostics import log_total_of_distinct
from jrbm.model.energies import hidden_input, hidden_means, log_weight, visible_input
from jrbm.model.rbm import RBM, prefers_visible, swap_layers
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit

NUM_PEAKS = 16


class MeanFields(NamedTuple):
    """Some states, each with the product distribution that fits the model around it.

    Attributes:
        visible: The features of the states, shaped `(N, V)`.
        means: Each distribution's means of both layers side by side, shaped `(N, V + H)`.
        bounds: The lower bound on log Z that each distribution gives, shaped `(N,)`.
    """

    visible: Array
    means: Array
    bounds: Array

    def take(self, rows: Array) -> "MeanFields":
        """Returns the mean fields with those row numbers."""
        return jax.tree.map(lambda field: xp.rows_at(field, rows), self)

    def first(self, count: int) -> "MeanFields":
        """Returns the first `count` mean fields."""
        return jax.tree.map(lambda field: field[:count], self)


def concatenate(groups: list[MeanFields]) -> MeanFields:
    """Returns the mean fields of all groups, in order."""
    return jax.tree.map(lambda *fields: xp.concatenate(fields), *groups)


@host_or_jit
def mean_fields(params: RBM, v: Array) -> MeanFields:
    """Takes one mean-field step from each row of the features `v`, shaped `(N, V)`."""
    logits = visible_input(params, hidden_means(params, v))
    mean = params.layer.mean(logits)
    # This includes the mean of the layer's `base`, which `log_weight` leaves out.
    entropy = params.layer.total_normaliser(logits) - (logits * mean).sum(1)
    return MeanFields(
        visible=v,
        means=xp.concatenate([mean, hidden_means(params, mean)], axis=1),
        bounds=log_weight(params, mean) + entropy,
    )


def neutral_inputs(params: RBM) -> Array:
    """Returns the visible inputs that favour no state of any discrete unit, in either layer.

    A discrete unit has none. A real one has the input that it gets from discrete units that have
    none. Anywhere else it would push them to one side.
    """
    layout = params.layer.layout
    middle = params.hidden_layer.mean(xp.zeros_like(params.hidden_bias))
    return xp.where(layout.spread(layout.real), visible_input(params, middle), 0)


@host_or_jit
def find_peaks(params: RBM, fields: MeanFields) -> MeanFields:
    """Returns `NUM_PEAKS` mean fields: the best, then the best that is not near it, and so on."""
    layouts = [params.layer.layout, params.hidden_layer.layout]
    is_real = np.concatenate([layout.spread(layout.real) for layout in layouts])
    # The discrete units tell modes apart, since the real ones follow from them.
    probabilities = xp.where(is_real[None], 0, fields.means)

    def take_best(bounds: Array, _: Array) -> tuple[Array, MeanFields]:
        best = xp.argmax(bounds)
        centre = xp.rows_at(probabilities, best)
        distances = xp.abs(probabilities - centre[None]).sum(1)
        radius = xp.maximum(0.5, (centre * (1 - centre)).sum())
        peak = fields._replace(bounds=bounds).take(best)
        return xp.where(distances <= radius, -np.inf, bounds), peak

    _, peaks = xp.scan(take_best, fields.bounds, np.arange(NUM_PEAKS))
    return peaks


@host_or_jit
def bound_from_states(params: RBM, v: Array) -> Array:
    """Returns a lower bound on log Z: the summed weight of the distinct states near the rows `v`.

    They are states of the layer that has fewer, with the other summed out. Where a few states hold
    the mass, this is nearly log Z, and far above any one mean field.
    """
    if prefers_visible(params):
        return log_total_of_distinct(v, log_weight(params, v))
    h = params.hidden_layer.mode(hidden_input(params, v))
    return log_total_of_distinct(h, log_weight(swap_layers(params), h))
