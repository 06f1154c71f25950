"""The means of a user's own function, and of products of features."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact.enumeration import averages
from jrbm.exact.evidence import ask, has_evidence
from jrbm.exact.given import ConditionedModel, Filling
from jrbm.exact.rows import Question
from jrbm.exact.solver import Sum, prepare
from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.gaussian import Gaussian
from jrbm.model.centring import CentredLayer
from jrbm.model.energies import visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, meshes, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.closures import Closure, close, largest_array
from jrbm.runtime.compiling import public_function
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import dot
from jrbm.runtime.trees import static_partial

# NumPy takes as long for so many multiply-adds in a large product as for one exponential.
_PRODUCTS_PER_TERM = 32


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


def _add_values(
    flat: Closure, side: Filling | CentredLayer, listed: Layer, states: Array, weights: Array
) -> Array:
    values = jax.vmap(flat)(side.states(listed.features(states)))
    # A state that cannot occur adds nothing, whatever the function says of it.
    return dot(weights, xp.where(weights[:, None] == 0, 0, values))


def _expectation(flat: Closure, given: ConditionedModel, *, length: int, size: int) -> Array:
    total, model = given.total, given.total.sides()
    side = given.visible if total.lists_visible else given.hidden
    add_up = Partial(_add_values, flat, side, model.listed)
    return averages.mean(
        model, averages.make_reducer(add_up, model, (length,), size), total.options
    )


@public_function
def expectation(
    fn: Callable[[jax.Array], Any],
    params: RBM,
    *,
    layer: str = "visible",
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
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
        v: With `observed`, as in `log_marginal`: the mean is given each row's known columns, and
            has its leading axes. Of the visible layer, only the holes are then enumerated.
        connections: The weights outside them count as 0. The layer is still enumerated.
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
    alternative = None if has_evidence(v, observed) else "average over draws from sample or gibbs"
    sums = max_units, mesh, progress
    frame, options = prepare(params, alternative, *sums, listed=layer, follows_graph=False)
    dtype = frame.offset.dtype
    state = jax.ShapeDtypeStruct((getattr(frame, layer).layer.num_columns,), dtype)
    shapes, size = _shapes_of(fn, state)
    likes, structure = jax.tree.flatten(shapes)
    lengths = [like.size * (1 + jnp.issubdtype(like.dtype, jnp.complexfloating)) for like in likes]

    def flat(state: Array) -> Array:
        leaves = [jnp.asarray(leaf).ravel() for leaf in jax.tree.leaves(fn(state))]
        parts = [[x.real, x.imag] if jnp.iscomplexobj(x) else [x] for x in leaves]
        return jnp.concatenate([part.astype(dtype) for pair in parts for part in pair])

    closure, length = close(flat, state), sum(lengths)
    size = max(size, length, len(frame.params.weights) * (layer == "visible"))
    answer = static_partial(
        _expectation, meshes.from_first_host(mesh, closure, closure), length=length, size=size
    )
    means, leaves = ask(Question(answer, 256 * size), frame, options, v, observed), []
    for like, own in zip(likes, xp.split(means, np.cumsum(lengths)[:-1].tolist(), -1), strict=True):
        if own.shape[-1] > like.size:
            real, imaginary = (x.astype(np.result_type(dtype, 1j)) for x in xp.split(own, 2, -1))
            own = real + 1j * imaginary
        leaves.append(own.reshape(means.shape[:-1] + like.shape))
    return jax.tree.unflatten(structure, leaves)


def _add_products(
    params: RBM, means: Array, states: Array, weights: Array, *, lists_visible: bool
) -> Array:
    if lists_visible:
        found = params.layer.features(states)
    else:
        found = params.layer.mean(visible_input(params, params.hidden_layer.features(states)))
    offsets, half = found - means[None], len(means) // 2
    weighted = weights[:, None] * offsets
    # Symmetry gives one of the four blocks.
    top, corner = dot(weighted[:, :half].T, offsets), dot(weighted[:, half:].T, offsets[:, half:])
    return xp.vstack([top, xp.hstack([top[:, half:].T, corner])])


def _between_states(total: Sum) -> tuple[Array, Array]:
    """The mean features, and the covariance of their means given each listed state."""
    params, (size, count) = total.params, total.params.weights.shape
    if params.hidden_layer.layout.is_linear:
        # A Gaussian unit on each feature has that feature for its mean, and adds φ²/2 = φ/2.
        probed = params.replace(
            weights=xp.hstack([params.weights, np.eye(size, dtype=params.weights.dtype)]),
            visible_bias=params.visible_bias - 0.5,
            connections=None,
            hidden_bias=xp.pad(params.hidden_bias, (0, size)),
            hidden=standardisation.without_units(Gaussian(count + size)),
        )
        gradient = Sum(probed, total.options).log_z_and_gradient()[1]
        means = gradient.visible_bias
        return means, gradient.weights[:, count:] - xp.outer(means, means)
    gradient, model = total.log_z_and_gradient()[1], total.sides()
    means = gradient.visible_bias
    if params.layer.layout.is_linear:
        return means, dot(
            gradient.weights - xp.outer(means, gradient.hidden_bias), params.weights.T
        )
    add_up = static_partial(_add_products, params, means, lists_visible=total.lists_visible)
    reducer = averages.make_reducer(
        add_up, model, (size, size), size // 2, size + size**2 / _PRODUCTS_PER_TERM
    )
    return means, averages.mean(model, reducer, total.options)


def _covariance(given: ConditionedModel) -> Array:
    layout, (means, between) = given.total.params.layer.layout, _between_states(given.total)
    columns, is_real = layout.spread(np.arange(len(layout.sizes))), layout.spread(layout.real)
    # Given h, only features of one column are related: a column has one category at a time.
    own = xp.where((columns[:, None] == columns) & ~is_real, -xp.outer(means, means), between)
    own = own + xp.diag(xp.where(is_real, 1, means))
    found = given.visible.stretch(given.visible.stretch(own).T)
    return (found + found.T) / 2


@public_function
def covariance(
    params: RBM,
    *,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact covariance of the visible features, shaped `(features, features)`.

    Gaussian columns are in the data's own units. It takes a multiply-add for each state and pair of
    features, unless one layer is all Gaussian. The options are those of `expectation`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.covariance(model)[0, 1]:.4f}")
        -0.0428
    """
    alternative = None if has_evidence(v, observed) else "use draws from sample or gibbs"
    sums = max_units, mesh, progress
    frame, options = prepare(params, alternative, *sums, follows_graph=False)
    size = len(frame.params.weights)
    check_memory(32 * size**2, f"A {size}×{size} covariance", "Use draws from sample.")
    return ask(Question(Partial(_covariance), size**2), frame, options, v, observed)
