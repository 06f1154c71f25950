"""What a user's data shows of where a model's modes are."""

from typing import NamedTuple

import numpy as np

from jrbm.mcmc.orientation import is_swapped
from jrbm.model.centring import CentredModel, with_finite_biases
from jrbm.model.data import Dataset, check_optional_dataset, column_means
from jrbm.model.energies import hidden_means, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike, concrete
from jrbm.runtime.compiling import host_or_jit


class Examples(NamedTuple):
    """Random rows of data, in a centred model's features.

    Attributes:
        visible: The rows, with each hole at its column's mean.
        hidden: The hidden means of each.
        visible_mean: The mean of all the data.
        valid: False if the data is traced and bad.
    """

    visible: Array
    hidden: Array
    visible_mean: Array
    valid: Array


class Leads(NamedTuple):
    """Where to look for modes, in the features of the model as orientation.py turns it.

    Attributes:
        rows: The visible features of some states.
        mean: The means of both layers side by side, shaped `(V + H,)`, or None if the states are
            not typical of the model.
        valid: As in `Examples`.
    """

    rows: Array
    mean: Array | None
    valid: Array


def check_data(
    params: RBM,
    data: ArrayLike | None,
    sample_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
) -> Dataset | None:
    """Checks any data that a user passed. With no mask, NaN in a concrete array marks a hole."""
    if observed is None and isinstance(data, Array) and data.dtype.kind == "f":
        values = concrete(data)
        if values is not None and np.isnan(values).any():
            observed = ~np.isnan(values)
    return check_optional_dataset(params, data, sample_weight, observed)


@host_or_jit(static_argnums=3)
def draw_examples(
    seed: Array, dataset: Dataset | None, model: CentredModel, num_rows: int
) -> Examples | None:
    """Draws so many rows, if there is any data."""
    if dataset is None:
        return None
    dataset, model = xp.stop_gradient((dataset, model))
    params = with_finite_biases(model.params)
    means = column_means(params.layer, dataset, params.weights.dtype)
    v = model.visible.to_centred(dataset.draw(seed, num_rows, params.layer, means))
    return Examples(v, hidden_means(params, v), model.visible.to_centred(means), dataset.valid)


def for_whole_model(params: RBM, examples: Examples | None) -> Leads | None:
    """Returns the leads for the centred model that the examples were drawn for."""
    if examples is None:
        return None
    means = [examples.visible_mean, examples.hidden.mean(0)]
    if is_swapped(params):
        return Leads(examples.hidden, xp.concatenate(means[::-1]), examples.valid)
    return Leads(examples.visible, xp.concatenate(means), examples.valid)


@host_or_jit
def for_holes(rest: CentredModel, examples: Examples | None) -> Leads | None:
    """Returns the leads for the `rest` of that model, which is left once some columns are known.

    It has the same hidden units, and the examples' hidden means lead to likely states of its holes.
    """
    if examples is None:
        return None
    rest = xp.stop_gradient(rest)
    params = with_finite_biases(rest.params)
    h = rest.hidden.to_centred(examples.hidden)
    v = params.layer.mean(visible_input(params, h))
    rows = hidden_means(params, v) if is_swapped(params) else v
    return Leads(rows, None, examples.valid)
