"""Each column's distribution given all the others."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jrbm._base import ArrayLike, Piece, nan_unless, run
from jrbm._layers import Group, check_states, map_features
from jrbm._model import precision
from jrbm._model.energies import hidden_input
from jrbm._model.frame import Frame, recentre
from jrbm._model.rbm import RBM
from jrbm._model.validation import check_params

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
    answer: Callable[..., jax.Array],
    finish: Callable[[Frame, jax.Array], jax.Array],
    params: RBM,
    v: ArrayLike,
    progress: bool | None,
) -> jax.Array:
    """`finish(frame, answer(params, rows))` for a user's rows, in bounded memory.

    The answer is for the recentred model, and has a number for each feature.
    """
    params = check_params(params)
    states, frame = check_states(params.layer, v), recentre(params)

    def of_piece(piece: Piece, v: jax.Array) -> jax.Array:
        v, width = frame.enter(v), v.shape[-1]
        valid = precision.check_resolved(
            precision.largest_input_term(frame, v),
            "A value times its weight is",
            "use smaller weights, or leave out rows that lie so far from the model",
        )
        rows = v.reshape(-1, width)
        size = max(1, min(_TERMS_AT_ONCE // params.weights.size, len(rows)))
        batches = jnp.pad(rows, ((0, size - len(rows) % size), (0, 0))).reshape(-1, size, width)
        step, count = Partial(_batch, Partial(answer, frame.params), batches), piece.count
        piece.bar.weight = count / max(num_batches := -(-count // size), 1)
        found = run(step, jnp.zeros_like(batches), num_batches, piece.bar)
        found = found.reshape(-1, width)[: len(rows)].reshape(v.shape)
        return finish(frame, found if valid is True else nan_unless(valid[..., None], found))

    return map_features(of_piece, frame, params.layer, states, padding="skipped", progress=progress)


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
    return in_batches(_means, Frame.means, params, v, progress)
