"""Each visible column's distribution given all the others, with the hidden layer summed out.

If column `i` moved from its features `φ` to `φ'`, the hidden inputs `x = c + v·W` would move by
`(φ' - φ)·W_i`. So, with no need for log Z,

    p(φ' | the others)  ∝  exp(base(φ') + b_i·φ' + Σ normaliser(x + (φ' - φ)·W_i))

Each kind of layer normalises that over its own states, in `Layer.conditional`.
"""

from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from jrbm.layers import standardisation
from jrbm.layers.base import ColumnTerms
from jrbm.layers.layout import Group
from jrbm.layers.standardisation import CastStates
from jrbm.layers.states import cast_states
from jrbm.model import precision
from jrbm.model.centring import CentredModel, recentre
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.energies import hidden_input
from jrbm.model.rbm import RBM
from jrbm.model.rows import check_rows
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.batches import Batch, RowCost, map_rows, map_traced_rows
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.maths import dot
from jrbm.runtime.public import public_function

# About as many nodes as the integral for a real column usually takes.
_USUAL_NUM_NODES = 32


@public_function
def conditionals(params: RBM, v: ArrayLike, *, progress: bool | None = None) -> Array:
    """The exact mean of each feature given the other columns, for a model of any size.

    For a categorical column these are the probabilities of its categories: on a protein, the scan
    of all single mutations. A Gaussian column needs a sum over the hidden states. That is taken as
    an integral on a grid, which is exact to rounding.

    Args:
        params: The model.
        v: Visible states, shaped `(..., columns)`.
        progress: As in `log_partition`.

    Returns:
        The means in the data's own units, shaped `(..., features)`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.conditionals(model, [1, 0])[1]:.4f}")
        0.6639
    """
    params = with_resolved_units(check_params(params), "visible")
    return _for_each_row(Partial(_means_in_data_units), params, v, progress)


@public_function
def log_pseudolikelihood(params: RBM, v: ArrayLike, *, progress: bool | None = None) -> Array:
    """`Σ_i log p(v_i | the other columns)`, exactly, for a model of any size.

    It is on its own scale, and is no bound on `log p(v)`. A Gaussian column gives a density, whose
    normaliser is integrated on a grid that is exact to rounding.

    Args:
        params: The model.
        v: Visible states, shaped `(..., columns)`.
        progress: As in `log_partition`.

    Returns:
        One value for each state, shaped `(...)`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_pseudolikelihood(model, [1, 0]):.4f}")
        -1.6304
    """
    return _for_each_row(Partial(_sum_of_log_p), check_params(params), v, progress)


def _means_in_data_units(model: CentredModel, v: Array) -> Array:
    _, means = _all_conditionals(model.params, v)
    return model.visible.means(means)


def _sum_of_log_p(model: CentredModel, v: Array) -> Array:
    log_p, _ = _all_conditionals(model.params, v)
    return log_p


class _GroupTerms(NamedTuple):
    """A group's share of a model and of some rows, with an axis for its columns.

    A sheared column moves several features at once, along its column of `I + shear`. Its feature
    here is then the position along that line, and its weights and bias are projected on the line.

    Attributes:
        features: Shaped `(rows, columns, width)`.
        weights: Shaped `(columns, width, hidden features)`.
        bias: Shaped `(columns, width)`.
        lengths: How far each column moves along its line for one scale. It is 1 with no shear.
    """

    features: Array
    weights: Array
    bias: Array
    lengths: Array


def _group_terms(group: Group, params: RBM, v: Array) -> _GroupTerms:
    features = group.take(v)
    weights = group.take(params.weights, axis=0)
    bias = group.take(params.visible_bias, fill=-np.inf)
    lengths: Array = np.ones(len(group.columns), v.dtype)
    lines = standardisation.triangle(group.layer)
    if lines is not None:
        lengths = xp.sqrt(xp.square(lines).sum(0))
        directions = lines / lengths[None]
        features = dot(features, directions)
        weights = dot(directions.T, weights)
        bias = dot(bias, directions)
    shape = group.features.shape
    return _GroupTerms(
        features=features.reshape(v.shape[0], *shape),
        weights=weights.reshape(*shape, -1),
        bias=bias.reshape(shape),
        lengths=lengths,
    )


def _all_conditionals(params: RBM, v: Array) -> tuple[Array, Array]:
    """Returns each row's sum of log p over its columns, and their means. `v` is a matrix."""
    inputs = hidden_input(params, v)
    total = -xp.sum(standardisation.log_scales(params.layer, v.dtype))
    means = []
    for group in params.layer.groups():
        terms = _group_terms(group, params, v)
        columns = ColumnTerms(
            terms.features, terms.weights[None], terms.bias[None], inputs[:, None]
        )
        log_p, group_means = group.layer.conditional(columns, params.hidden_layer)
        total = total + log_p.sum(1) + xp.log(terms.lengths).sum()
        lines = standardisation.triangle(group.layer)
        if lines is not None:
            # Each column moves from its value to its mean. Undoing the shear parts the moves again.
            moves = (group_means - terms.features)[..., 0] / terms.lengths[None]
            group_means = group.take(v) + dot(moves, lines.T)
        means.append(group_means.reshape(v.shape[0], group.features.size))
    return total, params.layer.layout.join(means)


def sampled_pseudolikelihood(seed: Array, params: RBM, v: Array, inputs: Array) -> Array:
    """Returns an unbiased estimate of each row's log pseudolikelihood, shaped `(rows,)`.

    It takes one random column of each group for each row. `v` holds features, shaped
    `(rows, features)`, and `inputs` is their `hidden_input`.
    """
    num_rows = len(v)
    total = -xp.sum(standardisation.log_scales(params.layer, v.dtype))
    for group in params.layer.groups():
        terms = _group_terms(group, params, v)
        num_columns = len(group.columns)
        chosen = random.integers(random.spawn(seed, num_rows), num_columns)
        features = terms.features[np.arange(num_rows), chosen]
        column = ColumnTerms(features, terms.weights[chosen], terms.bias[chosen], inputs)
        log_p, _ = group.layer.conditional(column, params.hidden_layer)
        total = total + num_columns * log_p + xp.log(terms.lengths).sum()
    return total


def _for_each_row(answer: Partial, params: RBM, v: ArrayLike, progress: bool | None) -> Array:
    """Returns `answer(centred model, a matrix of centred features)` for a user's rows, in batches.

    A row whose terms are too large for the working dtype raises, or if traced gives NaN.
    """
    states = check_rows(params, v).states

    def of_batch(batch: Batch, model: CentredModel, states: Array) -> tuple[Array, Array]:
        cast = cast_states(params.layer, states, params.weights.dtype)
        return batch.call(Partial(_answer_batch), answer, model, cast)

    # A row holds a term for each weight, and for each hidden feature at each node of an integral.
    num_nodes = _USUAL_NUM_NODES * int(params.layer.layout.real.sum())
    num_terms = params.weights.size + num_nodes * params.hidden_layer.num_features
    cost = RowCost(numbers=num_terms, terms=num_terms)
    answers, largest = map_rows(of_batch, recentre(params), states, cost=cost, progress=progress)

    remedy = "use smaller weights, or leave out rows that lie so far from the model"
    is_valid = precision.check_resolved(largest, "A value times its weight is", remedy)
    if answers.ndim > largest.ndim and np.ndim(is_valid) > 0:
        is_valid = xp.expand_dims(is_valid, -1)
    return nan_unless(is_valid, answers)


def _answer_batch(answer: Partial, model: CentredModel, states: CastStates) -> tuple[Array, Array]:
    """Returns each row's answer and its largest term. A traced batch may have any size."""
    v = model.visible.to_centred(standardisation.to_features(model.visible.layer, states))
    cost = RowCost(numbers=model.params.weights.size, terms=None)
    matrix = v.reshape(-1, v.shape[-1])
    answers = map_traced_rows(Partial(_apply, answer, model), matrix, cost)
    return answers.reshape(v.shape[:-1] + answers.shape[1:]), precision.largest_input_term(model, v)


def _apply(answer: Partial, model: CentredModel, v: Array) -> Array:
    return answer(model, v)
