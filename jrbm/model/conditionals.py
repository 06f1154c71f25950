"""Each column's distribution given all the others."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.layout import Group
from jrbm.layers.states import check_states
from jrbm.model import precision
from jrbm.model.centring import CentredModel, recentre
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.energies import hidden_input, map_states
from jrbm.model.rbm import RBM
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.batches import RowCost, map_traced_rows
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import public_function
from jrbm.runtime.maths import ROUNDING, dot, log_softmax, softplus
from jrbm.runtime.trees import static_partial

# A real column that needs more, for weights whose absolute sum is about as large, is NaN.
_MOST_NODES = 2**17
# About as many as most need.
_USUAL_NODES = 32


class _Column(NamedTuple):
    """The fields broadcast as `(..., width)`, `(..., width, H)`, `(..., width)` and `(..., H)`."""

    features: Array
    weights: Array
    bias: Array
    inputs: Array  # of the hidden layer, from all columns


def _gains(hidden: Layer, inputs: Array, moves: Array) -> Array:
    """The change in the hidden layer's log weight, if its inputs moved."""
    return (hidden.normaliser(inputs + moves) - hidden.normaliser(inputs)).sum(-1)


def _discrete(hidden: Layer, layer: Layer, column: _Column) -> tuple[Array, Array]:
    """log p of the column's value, and its mean features. Its inputs are `bias + gains`."""
    features, weights, bias, inputs = column
    if layer.is_one_hot:
        moves = weights - (features[..., None] * weights).sum(-2, keepdims=True)
        logs = log_softmax(bias + _gains(hidden, inputs[..., None, :], moves))
        return (features * xp.where(features > 0, logs, 0)).sum(-1), xp.exp(logs)
    on, bias, weights = features[..., 0], bias[..., 0], weights[..., 0, :]
    never_on, flip = bias == -np.inf, 1 - 2 * on
    logs = -softplus(
        _gains(hidden, inputs, flip[..., None] * weights) + flip * xp.where(never_on, 0, bias)
    )
    impossible = xp.where(never_on & (on > ROUNDING), -np.inf, bias.dtype.type(0))
    means = layer.mean(bias + _gains(hidden, inputs - features * weights, weights))
    return logs * (~never_on).astype(logs.dtype) + impossible, means[..., None]


def _log_term(
    hidden: Layer, node: Array, z: Array, weights: Array, bias: Array, inputs: Array
) -> Array:
    """The base at `node`, plus the gain in the other terms from moving a feature there from `z`."""
    own = (node - z) * bias - xp.square(node) / 2
    return own + _gains(hidden, inputs, (node - z)[..., None] * weights)


def _over_nodes(add: Callable[..., Any], start: Any, weights: Array, bias: Array) -> Any:
    """Folds `add(total, node, log of the spacing)` over a grid that integrates `_log_term` exactly.

    The integrand is a mixture of unit normals, one for each hidden state. An even grid sums every
    one of them to within `exp(-2π² / spacing²)`, so that is set below the rounding error.
    """
    digits = 3 - math.log(np.finfo(bias.dtype).eps)
    spacing, tail = math.pi * math.sqrt(2 / digits), math.sqrt(2 * digits)
    bias, weights = xp.stop_gradient((bias, weights))
    needed = (abs(weights).sum(-1) + 2 * tail) / spacing + 2
    first = xp.where(needed < _MOST_NODES, bias + xp.minimum(weights, 0).sum(-1) - tail, np.nan)
    count = xp.where(needed < _MOST_NODES, needed, 1).max(initial=0).astype(np.int32)

    def step(index: Array, total: Any) -> Any:
        return add(total, first + spacing * index.astype(first.dtype), math.log(spacing))

    return xp.loop(np.int32(0), count, step, start)


@partial(xp.custom_jvp, nondiff_argnums=(0,))
def _integrate(hidden: Layer, *terms: Array) -> tuple[Array, Array]:
    """The log of the integral of `exp(_log_term)`, and the mean of the node."""

    def add(total: tuple[Array, Array], node: Array, log_spacing: float) -> tuple[Array, Array]:
        own = _log_term(hidden, node, *terms) + log_spacing
        logs = xp.logaddexp(total[0], own)
        return logs, total[1] + xp.exp(own - logs) * (node - total[1])

    start = xp.full_like(terms[0], -np.inf), xp.zeros_like(terms[0])
    return _over_nodes(add, start, *terms[1:3])


@_integrate.defjvp
def _integrate_jvp(hidden: Layer, terms: tuple[Array, ...], changes: tuple[Array, ...]) -> Any:
    # A loop whose length depends on the weights cannot be run in reverse.
    value, mean = _integrate(hidden, *terms)

    def add(sums: Any, node: Array, log_spacing: float) -> Any:
        logs, pull_back = jax.vjp(partial(_log_term, hidden, node), *terms)
        share = xp.exp(logs + log_spacing - value)
        return jax.tree.map(
            xp.add, sums, (share, pull_back(share), pull_back(share * (node - mean)))
        )

    zeros = jax.tree.map(xp.zeros_like, (value, terms, terms))
    total, *both = _over_nodes(add, zeros, *terms[1:3])
    parts = [list(map(xp.multiply, slopes, changes)) for slopes in both]
    return (value, mean), tuple((z + bias + (w + x).sum(-1)) / total for z, w, bias, x in parts)


def _answer(params: RBM, layer: Layer, column: _Column) -> tuple[Array, Array]:
    """log p of each column's features given the others, and their means."""
    if not layer.is_real:
        return _discrete(params.hidden_layer, layer, column)
    z, bias = xp.broadcast_arrays(column.features[..., 0], column.bias[..., 0])
    weights, inputs = xp.broadcast_arrays(column.weights[..., 0, :], column.inputs)
    logs, means = _integrate(params.hidden_layer, z, weights, bias, inputs)
    return -xp.square(z) / 2 - logs, means[..., None]


def _by_column(group: Group, params: RBM, v: Array) -> tuple[Array, Array, Array, Array]:
    """A group's features, weights and biases, with an axis for its columns, and their lengths.

    Under a shear a column moves several features, along a line of that length for each scale.
    """
    fields = [
        group.take(v).T,
        group.take(params.weights, 0),
        group.take(params.visible_bias, fill=-np.inf),
    ]
    shape, lengths = group.features.shape, np.ones(len(group.columns), v.dtype)
    if (lines := standardisation.triangle(group.layer)) is not None:
        lengths = xp.sqrt(xp.square(lines).sum(0))
        fields = [dot(lines.T / lengths[:, None], field) for field in fields]
    features, weights, bias = fields
    return features.T.reshape(-1, *shape), weights.reshape(*shape, -1), bias.reshape(shape), lengths


def _each_column(params: RBM, v: Array) -> tuple[Array, Array]:
    """For a table: the sum of its columns' log p, and their mean features."""
    inputs, means = hidden_input(params, v)[:, None], []
    total = -standardisation.log_scales(params.layer, v.dtype).sum()
    for group in params.layer.groups():
        features, weights, bias, lengths = _by_column(group, params, v)
        logs, mean = _answer(
            params, group.layer, _Column(features, weights[None], bias[None], inputs)
        )
        if (lines := standardisation.triangle(group.layer)) is not None:
            moves = (mean - features)[..., 0] / lengths[None]
            mean = group.take(v) + dot(moves, lines.T)
        total = total + logs.sum(1) + xp.log(lengths).sum()
        means.append(mean.reshape(len(v), group.features.size))
    return total, params.layer.layout.join(means)


def sampled_pseudolikelihood(seed: Array, params: RBM, v: Array, inputs: Array) -> Array:
    """An unbiased estimate for each row, from one random column of each kind."""
    total = -standardisation.log_scales(params.layer, v.dtype).sum()
    for group in params.layer.groups():
        features, weights, bias, lengths = _by_column(group, params, v)
        columns = random.integers(random.spawn(seed, len(v)), len(bias))
        picked = features[np.arange(len(v)), columns], weights[columns], bias[columns]
        logs = _answer(params, group.layer, _Column(*picked, inputs))[0]
        total = total + len(bias) * logs + xp.log(lengths).sum()
    return total


def _answer_rows(frame: CentredModel, rows: Array, *, gives_means: bool) -> Array:
    logs, means = _each_column(frame.params, rows)
    return frame.visible.means(means) if gives_means else logs


def _of_rows(
    frame: CentredModel, _: RBM, v: Array, __: Array, *, gives_means: bool
) -> tuple[Array, Array]:
    """In bounded memory, each row's answer and its largest term."""
    v = frame.visible.enter(v)
    answer = static_partial(_answer_rows, frame, gives_means=gives_means)
    cost = RowCost(frame.params.weights.size, None)
    found = map_traced_rows(answer, v.reshape(-1, v.shape[-1]), cost)
    return found.reshape(v.shape[:-1] + found.shape[1:]), precision.largest_input_term(frame, v)


def _ask(params: RBM, v: ArrayLike, progress: bool | None, *, gives_means: bool) -> Array:
    layout, states = params.layer.layout, check_states(params.layer, v)
    terms = (layout.num_features + _USUAL_NODES * layout.real.sum()) * len(params.hidden_bias)
    function = static_partial(_of_rows, recentre(params), gives_means=gives_means)
    found, largest = map_states(function, params, states, terms, progress)
    remedy = "use smaller weights, or leave out rows that lie so far from the model"
    valid = precision.check_resolved(largest, "A value times its weight is", remedy)
    return nan_unless(valid[..., None] if gives_means and valid is not True else valid, found)


@public_function
def conditionals(params: RBM, v: ArrayLike, *, progress: bool | None = None) -> jax.Array:
    """The exact mean of each feature given the other columns, at any size: `(..., features)`.

    For a categorical column these are the probabilities of its categories: on a protein, the scan
    of all single mutations. A Gaussian column needs a sum over the hidden states. That is taken as
    an integral on a grid, which is exact to rounding.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.conditionals(model, [1, 0])[1]:.4f}")
        0.6639
    """
    return _ask(with_resolved_units(check_params(params), "visible"), v, progress, gives_means=True)


@public_function
def log_pseudolikelihood(params: RBM, v: ArrayLike, *, progress: bool | None = None) -> jax.Array:
    """`Σ_i log p(v_i | the other columns)`, exactly, for each state and at any size.

    It is on its own scale, and is no bound on `log p(v)`. A Gaussian column gives a density, whose
    normaliser is integrated on a grid that is exact to rounding.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_pseudolikelihood(model, [1, 0]):.4f}")
        -1.6304
    """
    return _ask(check_params(params), v, progress, gives_means=False)
