"""Exact means and covariances of a model's features, on their own or given some columns.

The means of `v`, `h` and `v·hᵀ` are the gradient of log Z in `b`, `c` and `W`. A solver gives them
for the centred model in standard units, and this file leads them back to the user's own.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact import remedies
from jrbm.exact.conditioning import ConditionedModel, RowFiller, unconditioned
from jrbm.exact.evidence import ask_rows, check_evidence, has_evidence
from jrbm.exact.options import Options
from jrbm.exact.preparation import prepare
from jrbm.exact.rows import Question
from jrbm.exact.solver import choose_solver
from jrbm.model.centring import CentredLayer, recentre
from jrbm.model.checks import check_params, with_resolved_units
from jrbm.model.energies import hidden_means_in_data_units, map_states
from jrbm.model.rbm import RBM
from jrbm.model.rows import check_rows
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.machine import check_memory
from jrbm.runtime.maths import match_rank
from jrbm.runtime.public import public_function


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """A model's exact means. Those of discrete features are also the gradient of its log Z.

    Attributes:
        visible: The mean of each feature. For a Gaussian column it is in the data's own units.
        hidden: The same for the hidden layer.
        visible_hidden: The mean of each product of the two, shaped as the weights.
    """

    visible: Array
    hidden: Array
    visible_hidden: Array


class AffineMap(NamedTuple):
    """The map `x -> shift + linear(x)`, where `linear` acts on the last axis."""

    shift: Array
    linear: Callable[[Array], Array]

    @classmethod
    def identity(cls, like: Array) -> "AffineMap":
        """Returns the map that leaves vectors shaped as `like` as they are."""
        return cls(xp.zeros_like(like), lambda same: same)


def map_moments(gradient: RBM, visible: AffineMap, hidden: AffineMap) -> Moments:
    """Returns the moments of an affine map of each layer's features, from the gradient of log Z."""
    visible_part = visible.linear(gradient.visible_bias)
    hidden_means = hidden.shift + hidden.linear(gradient.hidden_bias)
    products = visible.linear(hidden.linear(gradient.weights).T).T
    products = products + xp.outer(visible_part, hidden.shift)
    products = products + xp.outer(visible.shift, hidden_means)
    return Moments(visible.shift + visible_part, hidden_means, products)


def mean_features(params: RBM) -> tuple[Array, Array]:
    """Returns the mean visible features and the mean hidden ones of a checked model.

    They are in standard units.
    """
    model = recentre(params)
    _, gradient = choose_solver(model, Options()).log_z_and_gradient()
    return model.visible.from_centred(gradient.visible_bias), model.hidden.from_centred(
        gradient.hidden_bias
    )


@public_function
def moments(
    params: RBM,
    *,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Moments:
    """The exact means of the features `φ(v)` and `ψ(h)`, and of their products.

    Args:
        params: The model. Outside its `connections`, `visible_hidden` is 0, as the gradient of
            log Z is.
        v: With `observed`, as in `log_marginal`. The means are then given each row's known columns,
            and gain the rows' leading axes.
        max_units: As in `log_partition`. So are `mesh` and `progress`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.moments(model).visible[0]:.4f}")
        0.3948
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = prepare(params, mesh, results=("visible", "hidden"))
    if has_evidence(v, observed):
        rows = check_evidence(model.params, options, v, observed, remedies.moments(v))
        question = Question(Partial(_moments), size=model.params.weights.size)
        means = ask_rows(question, model, options, rows)
    else:
        means = _moments(unconditioned(model, options, remedies.moments(v)))
    if params.connections is None:
        return means
    is_connected = match_rank(params.connections, means.visible_hidden)
    return Moments(means.visible, means.hidden, xp.where(is_connected, means.visible_hidden, 0))


def _moments(conditioned: ConditionedModel) -> Moments:
    _, gradient = conditioned.solver.log_z_and_gradient()
    visible = _to_data_units(conditioned.visible, gradient.visible_bias)
    hidden = _to_data_units(conditioned.hidden, gradient.hidden_bias)
    return map_moments(gradient, visible, hidden)


def _to_data_units(layer: CentredLayer | RowFiller, like: Array) -> AffineMap:
    return AffineMap(layer.means(xp.zeros_like(like)), layer.stretch)


@public_function
def impute(
    params: RBM,
    v: ArrayLike,
    observed: ArrayLike,
    *,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Array:
    """The exact mean of each feature given the observed columns, which keep their values.

    It needs no log Z, so a few holes in a model of any size are exact. The arguments are those of
    `log_marginal`.

    Returns:
        The means, shaped `(..., features)`.

    Examples:
        >>> import jrbm
        >>> import jax.numpy as jnp
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.impute(model, [1, jnp.nan], [True, False])[1]:.4f}")
        0.6639
    """
    if observed is None:
        raise ValueError("observed is None. Pass a mask, such as observed=~np.isnan(v).")
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = prepare(params, mesh, results=("visible",))
    rows = check_evidence(model.params, options, v, observed, remedies.impute(v))
    question = Question(Partial(_visible_means), size=len(model.params.visible_bias))
    return ask_rows(question, model, options, rows)


def _visible_means(conditioned: ConditionedModel) -> Array:
    _, gradient = conditioned.solver.log_z_and_gradient()
    return conditioned.visible.means(gradient.visible_bias)


@public_function
def hidden_mean(
    params: RBM,
    v: ArrayLike,
    *,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Array:
    """The mean of each hidden feature given `v`. For a binary unit it is `sigmoid(c + φ(v)·W)`.

    With `observed` it is given the known columns alone. The arguments are those of `log_marginal`.

    Returns:
        The means, shaped `(..., hidden features)`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.hidden_mean(model, [1, 0])[0]:.4f}")
        0.6225
    """
    if observed is None:
        params = with_resolved_units(check_params(params), "hidden")
        return map_states(Partial(hidden_means_in_data_units), params, check_rows(params, v).states)
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = prepare(params, mesh, results=("hidden",))
    rows = check_evidence(model.params, options, v, observed, remedies.hidden_mean(v))
    question = Question(Partial(_hidden_means), size=len(model.params.hidden_bias))
    return ask_rows(question, model, options, rows)


def _hidden_means(conditioned: ConditionedModel) -> Array:
    _, gradient = conditioned.solver.log_z_and_gradient()
    return conditioned.hidden.means(gradient.hidden_bias)


@public_function
def covariance(
    params: RBM,
    *,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Array:
    """The exact covariance of the visible features. The arguments are those of `moments`.

    Gaussian columns are in the data's own units. Enumeration takes a multiply-add for each state
    and each pair of features, unless one layer is all Gaussian.

    Returns:
        A matrix shaped `(features, features)`, or one for each row of `v`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.covariance(model)[0, 1]:.4f}")
        -0.0428
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = prepare(params, mesh)
    size = len(model.params.visible_bias)
    check_memory(
        32 * size**2,
        f"A {size}×{size} covariance",
        "Take the entries that you need from the states of jrbm.anneal.",
    )
    if not has_evidence(v, observed):
        return _covariance(unconditioned(model, options, remedies.covariance(v)))
    rows = check_evidence(model.params, options, v, observed, remedies.covariance(v))
    return ask_rows(Question(Partial(_covariance), size=size**2), model, options, rows)


def _covariance(conditioned: ConditionedModel) -> Array:
    standard = conditioned.solver.covariance()
    stretched = conditioned.visible.stretch(conditioned.visible.stretch(standard).T)
    # Rounding leaves it a little unsymmetric.
    return (stretched + stretched.T) / 2
