"""The means of a user's own function, and of products of features."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jrbm._base import checks, dot, largest_array, meshes
from jrbm._exact import averages
from jrbm._exact.door import Sum, prepare
from jrbm._model import RBM, Moments, visible_input


def _shapes_of(fn: Any, state: jax.ShapeDtypeStruct) -> tuple[Any, int]:
    """What `fn` returns, and the size of the largest array that it makes."""
    if not callable(fn):
        raise ValueError(
            f"fn is a {type(fn).__name__}. The function comes first: expectation(fn, params)."
        )

    def checked(state: jax.Array) -> Any:
        leaves = jax.tree.leaves(result := fn(state))
        if not leaves or not all(
            isinstance(x, jax.Array | np.ndarray | np.number | complex | float | int)
            for x in leaves
        ):
            raise ValueError(
                f"fn returned {result!r}, but must return an array, or a pytree of arrays, for one "
                "state. For example, lambda state: state.sum()."
            )
        return result

    traced, shapes = jax.make_jaxpr(checked, return_shape=True)(state)
    return shapes, largest_array(traced)


def expectation(
    fn: Callable[[jax.Array], Any],
    params: RBM,
    *,
    layer: str = "visible",
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Any:
    """The exact mean of `fn(state)` over one layer's states, in bounded memory.

    It is differentiable in `params`, and in whatever `fn` closes over.

    Args:
        fn: A JAX function of one state. It returns an array, or a pytree of them.
        params: The model.
        layer: `"visible"` or `"hidden"`. That layer is enumerated, even if it is the larger.
        max_units: As in `log_partition`, and so are `mesh` and `progress`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.expectation(lambda v: v[0] == v[1], model):.4f}")
        0.3571
    """
    checks.check_choice(layer, "layer", ("visible", "hidden"))
    if isinstance(fn, RBM):
        raise ValueError("The function comes first: call expectation(fn, params).")
    alternative = "average over draws from sample or gibbs"
    total, frame = prepare(params, max_units, alternative, mesh, layer, progress=progress)
    model, frame, dtype = total.sides(), lax.stop_gradient(frame), frame.offset.dtype
    shapes, size = _shapes_of(fn, jax.ShapeDtypeStruct((model.listed.num_columns,), dtype))
    likes, structure = jax.tree.flatten(shapes)

    def flat(state: jax.Array) -> jax.Array:
        state = (
            frame.hidden(state) if layer == "hidden" else frame.states(model.listed.features(state))
        )
        leaves = [jnp.asarray(leaf).ravel() for leaf in jax.tree.leaves(fn(state))]
        parts = [[x.real, x.imag] if jnp.iscomplexobj(x) else [x] for x in leaves]
        return jnp.concatenate([part.astype(dtype) for pair in parts for part in pair])

    def add_up(states: jax.Array, weights: jax.Array) -> jax.Array:
        values = jax.vmap(flat)(states)
        # A state that cannot occur adds nothing, whatever `fn` says of it.
        return dot(weights, jnp.where(weights[:, None] == 0, 0, values))

    size = max(size, sum(like.size for like in likes))
    reducer, leaves = averages.make_reducer(add_up, model, size), []
    means = averages.mean(model, meshes.agreed(mesh, reducer, reducer), total.options)
    for like in likes:
        leaf, means = jnp.split(means, [like.size])
        if jnp.issubdtype(like.dtype, jnp.complexfloating):
            imaginary, means = jnp.split(means, [like.size])
            leaf = lax.complex(leaf, imaginary)
        leaves.append(leaf.reshape(like.shape))
    return jax.tree.unflatten(structure, leaves)


def _between_states(total: Sum, means: Moments) -> jax.Array:
    """The covariance of the mean features, over the listed states."""
    params, layer = total.params, total.params.layer
    if np.isinf(layer.sizes).all():
        # These means are linear in h, so the moments hold it all.
        return dot(means.visible_hidden - jnp.outer(means.visible, means.hidden), params.weights.T)
    model, half = total.sides(), layer.num_features // 2

    def add_up(states: jax.Array, weights: jax.Array) -> jax.Array:
        found = (
            layer.features(states)
            if total.lists_visible
            else layer.mean(visible_input(params, states))
        )
        offsets = found - means.visible[None]
        weighted = weights[:, None] * offsets
        # Symmetry gives one of the four blocks.
        top, corner = (
            dot(weighted[:, :half].T, offsets),
            dot(weighted[:, half:].T, offsets[:, half:]),
        )
        return jnp.vstack([top, jnp.hstack([top[:, half:].T, corner])])

    return averages.mean(model, averages.make_reducer(add_up, model, half), total.options)


def covariance(
    params: RBM, *, max_units: int = 32, mesh: Mesh | None = None, progress: bool | None = None
) -> jax.Array:
    """The exact covariance of the visible features, shaped `(features, features)`.

    Gaussian columns are in the data's own units. It takes a multiply-add for each state and pair of
    features, unless all are Gaussian. The options are those of `log_partition`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.covariance(model)[0, 1]:.4f}")
        -0.0428
    """
    total, frame = prepare(params, max_units, "use draws from gibbs", mesh, progress=progress)
    size = len(total.params.weights)
    checks.check_memory(32 * size**2, f"A {size}×{size} covariance", "Use draws from sample.")
    layer, means = total.params.layer, total.log_z_and_moments()[1]
    between, columns = _between_states(total, means), layer.spread(np.arange(layer.num_columns))
    # Given h, only features of one column are related: a column has one category at a time.
    own = jnp.where(columns[:, None] == columns, -jnp.outer(means.visible, means.visible), between)
    variances = jnp.diag(layer.variance(means.visible, jnp.diag(between)))
    slope = frame.units()[1]
    return jnp.where(jnp.eye(len(own), dtype=bool), variances, (own + own.T) / 2) * jnp.outer(
        slope, slope
    )
