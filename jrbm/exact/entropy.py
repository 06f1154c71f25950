"""Entropies and divergences, of the joint distribution or of one layer.

    H(p)       = log Z_p - E_p[log weight_p]
    KL(p ‖ q)  = E_p[log weight_p - log weight_q] - log Z_p + log Z_q

A joint log weight is `-E(v, h)`, whose mean follows from the moments, that is, from the gradient of
log Z. One layer's log weight is no such function, so there the layer's states are listed.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact import remedies
from jrbm.exact.conditioning import ConditionedModel, unconditioned
from jrbm.exact.enumeration.solver import EnumerationSolver
from jrbm.exact.evidence import ask_rows, check_evidence, has_evidence
from jrbm.exact.interface import Solver
from jrbm.exact.moments import AffineMap, map_moments
from jrbm.exact.options import LayerName, Options, layer_asked_about
from jrbm.exact.preparation import prepare
from jrbm.exact.rows import Question
from jrbm.exact.solver import check_summable, choose_solver, enumerating_solver
from jrbm.layers import standardisation
from jrbm.model.centring import CentredLayer, CentredModel
from jrbm.model.checks import without_units
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, match_rank
from jrbm.runtime.public import public_function
from jrbm.runtime.trees import static_partial

# That of a normal distribution with unit variance.
_NORMAL_ENTROPY = math.log(math.tau * math.e) / 2


@public_function
def entropy(
    params: RBM,
    *,
    layer: str | None = None,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Array:
    """The exact entropy in nats. With real columns it is a differential one, in the data's units.

    Args:
        params: The model.
        layer: `"joint"` is the entropy of `v` and `h` together, and costs what `moments` does.
            `"visible"` or `"hidden"` is that of one layer alone, and enumerates it. The default is
            `"visible"` if any hidden unit is real-valued, and otherwise `"joint"`.
        v: With `observed`, as in `log_marginal`. The entropy is then that of what each row leaves
            unknown, and has the rows' leading axes.
        max_units: As in `log_partition`. So are `mesh` and `progress`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.entropy(model, layer='visible'):.4f}")
        1.1859
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = prepare(params, mesh)
    listed = layer_asked_about(model.params, layer)
    options = options.replace(listed=listed)
    remedy = remedies.entropy(v, listed)
    if not has_evidence(v, observed):
        return _entropy(unconditioned(model, options, remedy), layer=listed)
    rows = check_evidence(model.params, options, v, observed, remedy)
    return ask_rows(Question(static_partial(_entropy, layer=listed)), model, options, rows)


def _entropy(conditioned: ConditionedModel, *, layer: LayerName | None) -> Array:
    solver = conditioned.solver
    if layer is None:
        joint = _standard_joint_entropy(solver)
        hidden_volume = standardisation.log_scales(conditioned.hidden.layer, joint.dtype).sum()
        change_of_units = hidden_volume + conditioned.log_volume
        # A row's holes are padded with independent normal columns, which are not the user's.
        of_padding = conditioned.num_spare_real * _NORMAL_ENTROPY
        return joint + (change_of_units - of_padding)

    assert isinstance(solver, EnumerationSolver)
    other = solver.with_listed_as_hidden().layer
    if other.layout.is_linear:
        # Gaussian units add the same entropy to every state, and the joint one is quicker.
        return _standard_joint_entropy(solver) - other.num_columns * _NORMAL_ENTROPY
    return -solver.mean_log_ratio(None)


def _standard_joint_entropy(solver: Solver) -> Array:
    """Returns the entropy of both layers' features, in standard units."""
    log_z, mean = _log_z_and_mean(solver, Partial(_mean_log_weight, solver.params))
    return log_z - mean


def _log_z_and_mean(solver: Solver, mean_from: Partial) -> tuple[Array, Array]:
    """Returns log Z, and `mean_from(its gradient)`, which must be affine in that gradient."""
    if xp.is_host(solver.params):
        log_z, gradient = solver.log_z_and_gradient()
        return log_z, mean_from(gradient)
    # An affine function is `constant + direction·gradient`, and the second term is the
    # derivative of log Z along `direction`. In a program, that may be quicker than a gradient.
    zeros = jax.tree.map(xp.zeros_like, solver.params)
    constant, direction = jax.value_and_grad(mean_from)(zeros)
    log_z, derivative = solver.log_z_and_derivative(direction)
    return log_z, constant + derivative


class _LayerPair(NamedTuple):
    """The same layer of two centred models, which may shift, flip and scale it differently."""

    p: CentredLayer
    q: CentredLayer

    def relabelling(self) -> AffineMap:
        """Returns the map from the features that `p` gives a state to those that `q` gives it."""
        dtype = self.p.shift.dtype

        def linear(changes: Array) -> Array:
            moved = standardisation.to_standard_scale(self.q.layer, self.p.stretch(changes))
            return moved * match_rank(self.q.sign, moved)

        # The origins are subtracted first, so that no column's distance from 0 rounds the shift.
        p_origin = standardisation.origin(self.p.layer, dtype)
        q_origin = standardisation.origin(self.q.layer, dtype)
        p_centre = (p_origin - q_origin) + standardisation.to_data_scale(self.p.layer, self.p.shift)
        return AffineMap(
            self.q.to_centred(standardisation.to_standard_scale(self.q.layer, p_centre)), linear
        )

    @property
    def is_sheared(self) -> bool:
        return any(standardisation.triangle(side.layer) is not None for side in self)

    def log_volume_ratio(self) -> Array:
        """Returns the log of the volume of `q`'s unit cube over `p`'s, in the data's units."""
        of_p = standardisation.log_scales(self.p.layer, self.p.shift.dtype)
        of_q = standardisation.log_scales(self.q.layer, self.p.shift.dtype)
        return (of_q - of_p).sum()


@host_or_jit
def _mean_log_weight(p: RBM, gradient: RBM) -> Array:
    """Returns the mean of `-E(v, h)` under `p`, from the gradient of its log Z.

    It is the mean under one model of another's log weight, where the other is `p` too.
    """
    visible = AffineMap.identity(p.visible_bias)
    hidden = AffineMap.identity(p.hidden_bias)
    bases = _mean_base(p, p, gradient, visible, is_sheared=False)
    bases += _mean_base(
        swap_layers(p), swap_layers(p), swap_layers(gradient), hidden, is_sheared=False
    )
    return bases + _mean_coupled_terms(p, gradient, visible, hidden)


@host_or_jit
def _mean_log_ratio(
    p: RBM, q: RBM, visible: _LayerPair, hidden: _LayerPair, gradient: RBM
) -> Array:
    """Returns the mean under `p` of `E_q(v, h) - E_p(v, h)`, from the gradient of `p`'s log Z."""
    to_visible = visible.relabelling()
    to_hidden = hidden.relabelling()
    of_q = _mean_base(p, q, gradient, to_visible, visible.is_sheared)
    of_q += _mean_base(
        swap_layers(p), swap_layers(q), swap_layers(gradient), to_hidden, hidden.is_sheared
    )
    of_q += _mean_coupled_terms(q, gradient, to_visible, to_hidden)
    return _mean_log_weight(p, gradient) - of_q


def _mean_coupled_terms(q: RBM, gradient: RBM, visible: AffineMap, hidden: AffineMap) -> Array:
    """Returns the mean of `b·v + c·h + v·W·h` with `q`'s parameters, and the mapped features."""
    means = map_moments(gradient, visible, hidden)
    visible_term = dot(_zero_if_never_on(q.visible_bias), means.visible)
    hidden_term = dot(_zero_if_never_on(q.hidden_bias), means.hidden)
    return visible_term + hidden_term + (q.weights * means.visible_hidden).sum()


def _mean_base(p: RBM, q: RBM, gradient: RBM, relabelling: AffineMap, is_sheared: bool) -> Array:
    """Returns the mean under `p` of the `base` of `q`'s visible layer.

    A real unit's `base` is its own term in the log weight, such as `-z²/2`. If `p` gives a state
    the features `z`, `q` gives it `shift + A·z`, whose mean square needs `E[z]` and `E[z·zᵀ]`. By
    Stein's lemma, `E[z·zᵀ] = I + E[z]·bᵀ + E[z·hᵀ]·Wᵀ`, and the gradient holds both those means.
    """
    shift, linear = relabelling
    if q.layer.layout.is_discrete:
        return np.zeros((), shift.dtype)
    size = len(p.visible_bias)
    # Unless columns are correlated by a shear, A is diagonal, and a row of ones serves for I.
    identity = np.eye(size, dtype=shift.dtype) if is_sheared else np.ones((1, size), shift.dtype)
    from_weights = (linear(gradient.weights.T) * linear(p.weights.T)).sum(0)
    bias = linear(_zero_if_never_on(p.visible_bias))
    from_means = linear(gradient.visible_bias) * (2 * shift + bias)
    squares = xp.square(shift) + xp.square(linear(identity)).sum(0) + from_weights + from_means
    return xp.asarray(q.layer.mean_base(squares, p.layer, gradient.layer))


def _zero_if_never_on(bias: Array) -> Array:
    """Replaces a bias of -inf, whose unit has a mean of 0, so that their product is 0."""
    return xp.where(bias == -np.inf, 0, bias)


@public_function
def kl_divergence(
    p: RBM,
    q: RBM,
    *,
    layer: str | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Array:
    """The exact `KL(p ‖ q)` in nats, for two models of one shape. The options are as in `entropy`.

    The joint divergence tells apart even models that only number their hidden units differently.
    It bounds that of `layer="visible"`, which compares what the models say of data.

    Examples:
        >>> import jrbm
        >>> p, q = jrbm.RBM([[0]], [0], [0]), jrbm.RBM([[0]], [1], [0])
        >>> print(f"{jrbm.kl_divergence(p, q):.4f}")
        0.1201
    """
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    first = prepare(p, mesh)
    second = prepare(q, mesh)
    _check_comparable(first, second)
    listed = layer_asked_about(first.params, layer)
    options = options.replace(listed=listed)
    check_summable(first.params, max_units, remedies.kl_divergence(listed), listed)
    second_solver = choose_solver(second, options, remedies.kl_divergence(listed))
    if listed is None:
        mean_log_ratio = _joint_log_ratio(first, second, options)
    else:
        mean_log_ratio = _listed_log_ratio(first, second, options)
    divergence = mean_log_ratio + second_solver.log_z()

    excluded = []
    if listed != "hidden":
        excluded.append(_is_excluded(first.params.visible_bias, second.params.visible_bias))
    if listed != "visible":
        excluded.append(_is_excluded(first.params.hidden_bias, second.params.hidden_bias))
    # Rounding may take it below 0. Adding the shortfall as a constant keeps the gradient.
    divergence = divergence + xp.maximum(-xp.stop_gradient(divergence), 0)
    is_infinite = xp.concatenate(excluded).any()
    return divergence + xp.where(is_infinite, np.inf, xp.zeros_like(divergence))


def _check_comparable(p: CentredModel, q: CentredModel) -> None:
    visible_matches = p.visible.layer.layout.matches(q.visible.layer.layout)
    hidden_matches = p.hidden.layer.layout.matches(q.hidden.layer.layout)
    if not (visible_matches and hidden_matches):
        raise ValueError(
            f"p is {p.params} and q is {q.params}, but they must have the same columns and "
            "hidden units. For other models, average the difference of their log_marginal over "
            "samples of p."
        )
    if None not in (p.params.schema, q.params.schema) and p.params.schema != q.params.schema:
        raise ValueError(
            "p and q have different schemas, so the same state stands for different rows in each. "
            "Average the difference of their schemas' log_marginal over rows drawn from p."
        )


def _is_excluded(p_bias: Array, q_bias: Array) -> Array:
    """Whether `q` forbids each feature although `p` allows it, which makes the KL infinite."""
    return (q_bias == -np.inf) & xp.isfinite(p_bias)


def _joint_log_ratio(p: CentredModel, q: CentredModel, options: Options) -> Array:
    """Returns the mean under `p` of `log p(v, h)`, less the joint log weight under `q`."""
    params = p.params
    if not _has_every_connection(params, q.params):
        # A sum along a graph gives the means of `v·hᵀ` only on it, and `q` needs more of them.
        both = None if q.params.connections is None else params.connections | q.params.connections
        params = params.replace(connections=both)
    solver = choose_solver(p._replace(params=params), options, remedies.kl_divergence(None))
    visible = _LayerPair(p.visible, q.visible)
    hidden = _LayerPair(p.hidden, q.hidden)
    mean_from = Partial(_mean_log_ratio, solver.params, without_units(q.params), visible, hidden)
    log_z, mean = _log_z_and_mean(solver, mean_from)
    return mean - log_z + visible.log_volume_ratio() + hidden.log_volume_ratio()


def _has_every_connection(p: RBM, q: RBM) -> bool:
    """Whether every pair of units that `q` connects is connected in `p` too."""
    if p.connections is None:
        return True
    return q.connections is not None and bool((p.connections >= q.connections).all())


def _listed_log_ratio(p: CentredModel, q: CentredModel, options: Options) -> Array:
    """Returns the mean under `p` of one layer's `log p`, less its log weight under `q`."""
    if options.listed == "visible":
        shift, linear = _LayerPair(p.visible, q.visible).relabelling()
    else:
        shift, linear = _LayerPair(p.hidden, q.hidden).relabelling()
    # `q`, with its listed states under the labels that `p` gives them.
    other = enumerating_solver(q.params, options).with_listed_as_hidden()
    relabelled = other.replace(
        weights=linear(other.weights),
        visible_bias=other.visible_bias + dot(other.weights, shift),
        hidden_bias=linear(other.hidden_bias),
    )
    mean = enumerating_solver(p.params, options).mean_log_ratio(relabelled)
    return mean - dot(shift, other.hidden_bias)
