"""Each column's distribution given all the others."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jrbm._base import ArrayLike, Progress, run
from jrbm._layers import Group
from jrbm._model.energies import check_visible, hidden_input
from jrbm._model.frame import recentre
from jrbm._model.rbm import RBM

# A row takes one term for each weight. This bounds the memory of a batch.
_TERMS_AT_ONCE = 2**21


def by_column(group: Group, params: RBM, v: jax.Array) -> tuple[jax.Array, ...]:
    """A group's features, weights and biases, with an axis for its columns."""
    shape = group.features.shape
    weights = group.take(params.weights, 0).reshape(*shape, -1)
    bias = group.take(params.visible_bias, fill=-jnp.inf).reshape(shape)
    return group.take(v).reshape(-1, *shape), weights, bias


def each_group(method: str, params: RBM, v: jax.Array) -> list[jax.Array]:
    """`log_conditionals` or `conditional_means`, for every column of some rows."""
    inputs, found = hidden_input(params, v)[:, None], []
    for group in params.layer.groups():
        features, weights, bias = by_column(group, params, v)
        answers = getattr(group.layer, method)(features, weights[None], bias[None], inputs)
        found.append(answers.reshape(len(v), -1))
    return found


def _batch(answer: Partial, batches: jax.Array, index: jax.Array, found: jax.Array) -> jax.Array:
    return found.at[index].set(jax.checkpoint(lambda f, rows: f(rows))(answer, batches[index]))


def in_batches(
    answer: Callable[..., jax.Array], width: int, params: RBM, v: jax.Array, progress: bool | None
) -> jax.Array:
    """`answer(params, rows)`, which gives `width` numbers for each row, in bounded memory."""
    count = math.prod(v.shape[:-1])
    size = max(1, min(_TERMS_AT_ONCE // params.weights.size, count))
    rows = jnp.pad(v.reshape(count, v.shape[-1]), ((0, size - count % size), (0, 0)))
    batches, num_batches = rows.reshape(-1, size, v.shape[-1]), -(-count // size)
    with Progress("Rows", num_batches, progress) as bar:
        step = Partial(_batch, Partial(answer, params), batches)
        found = run(step, jnp.zeros_like(batches[..., :width]), num_batches, bar)
    return found.reshape(-1, width)[:count].reshape(*v.shape[:-1], width)


def _means(params: RBM, v: jax.Array) -> jax.Array:
    return params.layer.join(each_group("conditional_means", params, v))


def conditionals(params: RBM, v: ArrayLike, *, progress: bool | None = None) -> jax.Array:
    """The exact mean of each feature given the other columns, at any size: `(..., features)`.

    For a categorical column these are the probabilities of its categories: on a protein, the scan
    of all single mutations. A Gaussian column needs a sum over the hidden states. That is taken as
    an integral on a grid, which is exact to rounding, but has no gradient in reverse mode.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.conditionals(model, [1, 0])[1]:.4f}")
        0.6639
    """
    params, v = check_visible(params, v)
    frame = recentre(params)
    return frame.means(in_batches(_means, v.shape[-1], frame.params, frame.enter(v), progress))
