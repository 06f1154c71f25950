"""The form in which a model is annealed: centred, and with its layers swapped if that helps."""

from typing import NamedTuple

from jrbm.mcmc.tempered import JointStates
from jrbm.model.centring import CentredModel, with_finite_biases
from jrbm.model.data import Dataset, column_means
from jrbm.model.energies import hidden_means
from jrbm.model.rbm import RBM, prefers_visible, swap_layers
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit


def is_swapped(params: RBM) -> bool:
    """Whether a model is annealed with its layers swapped.

    Flips and the search work best where the hidden layer is binary, and has the fewer states.
    """
    return params.layer.layout.is_binary and prefers_visible(params)


def oriented(params: RBM) -> RBM:
    """Returns the model with its layers as they are annealed."""
    return swap_layers(params) if is_swapped(params) else params


def visible_of(params: RBM, states: JointStates) -> Array:
    """Returns the visible features of `params`, for states of the model that was annealed."""
    return states.hidden if is_swapped(params) else states.visible


class Leads(NamedTuple):
    """What data shows of where the modes are, in the features of the model that is annealed.

    Attributes:
        rows: The visible features of some random rows.
        mean: The means of both layers side by side, shaped `(V + H,)`, or None if the rows are not
            typical of the model.
    """

    rows: Array
    mean: Array | None


@host_or_jit(static_argnums=3)
def leads_from_data(seed: Array, dataset: Dataset, model: CentredModel, num_rows: int) -> Leads:
    """Draws rows of data, with each hole at its column's mean."""
    dataset = xp.stop_gradient(dataset)
    model = xp.stop_gradient(model)
    params = with_finite_biases(model.params)
    means = column_means(params.layer, dataset, params.weights.dtype)
    features = dataset.draw(seed, num_rows, params.layer, means)
    # The centred model's features are shifted, and `to_centred` converts to them.
    v = model.visible.to_centred(features)
    h = hidden_means(params, v)
    visible_mean = model.visible.to_centred(means)
    if is_swapped(params):
        return Leads(rows=h, mean=xp.concatenate([h.mean(0), visible_mean]))
    return Leads(rows=v, mean=xp.concatenate([visible_mean, h.mean(0)]))
