"""Whether a dtype can tell a model's likely states apart. docs/method.md states the bound.

A probability is the exponential of a difference of log weights, so its relative error is their
absolute one. That is about `eps` times the largest term in them. A model is *resolved* if

    eps · largest term  ≤  1/16 nat

Each check here raises if what it checks is concrete. If that is traced, the check returns whether
it passed, and the caller makes its result NaN if not.
"""

import numpy as np
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jrbm.model.centring import CentredModel, with_finite_biases
from jrbm.model.energies import hidden_input, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, Scalar, concrete
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, match_rank
from jrbm.runtime.vmap_rules import for_every_model

# In nats.
_MAX_ERROR = 2**-4
# One parameter is rounded in every sum that it enters, and so counts this many times.
_PARAMETER_FACTOR = 32
# The steps uphill toward a likely state. Only the size of its log weight is wanted.
_NUM_CLIMBS = 3
# log Z is right to its own size if no term in it is more than so many times larger.
_MAX_CANCELLATION_IN_LOG_Z = 16
# The start and the end of the error for a model that is not resolved.
_TOO_LARGE = "The model's log weights are"
_SHRINK_IT = "use smaller parameters (a weight of 30 is already a hard constraint)"


def largest_term(model: CentredModel, *, climbs: bool = True) -> Array:
    """Returns about the size of the largest term that a likely state's log weight holds.

    Where that is plainly small enough, it returns a bound on it instead, which costs less. If it
    `climbs`, it searches uphill for such a state, and otherwise looks only at single units.
    """
    return _largest_term(model, climbs)


@host_or_jit(static_argnums=1)
def _largest_term(model: CentredModel, climbs: bool) -> Array:
    model = xp.stop_gradient(model)
    if not (model.visible.layer.layout.is_discrete and model.hidden.layer.layout.is_discrete):
        return _look_for_largest_term(model, climbs=climbs)
    weights = model.uncentred.weights
    biases = xp.concatenate([model.params.visible_bias, model.params.hidden_bias])
    bound = _PARAMETER_FACTOR * (xp.abs(weights).sum() + xp.maximum(biases, 0).sum())

    def look() -> Array:
        # Made anew, so that a program computes the centred weights only if it comes here.
        centred = weights * model.visible.sign[:, None] * model.hidden.sign[None]
        params = model.params.replace(weights=centred)
        return _look_for_largest_term(model._replace(params=params), climbs=climbs)

    is_small = for_every_model(xp.asarray(is_resolved(bound, bound.dtype)))
    return xp.switch(is_small, [look, lambda: bound])


def _look_for_largest_term(model: CentredModel, *, climbs: bool) -> Array:
    """Looks at each parameter, at each hidden unit alone, and if it `climbs` at a likely state.

    A negative term counts only through the positive ones that could make up for it.
    """
    if not model.hidden.layer.layout.is_discrete:
        model = model.swapped()
    params = model.params
    of_one_parameter = _PARAMETER_FACTOR * _largest_parameter(model)
    of_one_hidden_unit = params.layer.peak(params.weights.T).sum(1).max()
    largest = xp.maximum(of_one_parameter, of_one_hidden_unit)
    if climbs:
        largest = xp.maximum(largest, _summit(with_finite_biases(params)))
    return largest


def _largest_parameter(model: CentredModel) -> Array:
    params = model.params
    # A weight that centring has added to a bias counts even if it is negative.
    was_added = (model.visible.shift != 0)[:, None] | (model.hidden.shift != 0)[None]
    weights = xp.where(was_added, xp.abs(params.weights), params.weights)
    biases = xp.maximum(params.visible_bias[:, None], params.hidden_bias[None])
    return xp.maximum(weights, biases).max()


def _summit(params: RBM) -> Array:
    """Returns the positive part of the log weight of a likely state, found by climbing."""

    def climb(step: Array, h: Array) -> Array:
        v = params.layer.mode(visible_input(params, h))
        return params.hidden_layer.mode(hidden_input(params, v))

    h = xp.loop(0, _NUM_CLIMBS, climb, xp.ones_like(params.hidden_bias))
    of_visible = params.layer.peak(visible_input(params, h)).sum()
    return of_visible + dot(h, xp.maximum(params.hidden_bias, 0))


def largest_input_term(model: CentredModel, v: Array) -> Array:
    """Returns the largest term in the conditionals of each row of centred features: `(...)`.

    Those add each feature times its weights to the hidden inputs, or take that away.
    """
    largest_weights = xp.abs(model.params.weights).max(1)
    largest_products = xp.abs(v * match_rank(largest_weights, v)).max(-1)
    largest = xp.maximum(largest_products, _largest_parameter(model))
    return _PARAMETER_FACTOR * xp.stop_gradient(largest)


def is_resolved(size: Scalar, dtype: DTypeLike) -> Array:
    """Returns whether `dtype` resolves terms of that size. NaN passes, as it shows by itself."""
    return ~(xp.abs(size) > _MAX_ERROR / float(np.finfo(np.dtype(dtype)).eps))


def check_resolved(size: Array, subject: str, remedy: str) -> Array | bool:
    """Checks that terms of that size are resolved in its dtype.

    An error begins with `subject`, such as "log_z is", and ends with `remedy`.
    """
    dtype = size.dtype
    sizes = concrete(size)
    if sizes is None:
        return is_resolved(size, dtype)
    if is_resolved(sizes, dtype).all():
        return True
    if dtype.itemsize > 4:
        advice = f"Even float64 is too narrow, so {remedy}."
    else:
        advice = f"Turn on JAX's 64-bit mode and pass float64 parameters, or {remedy}."
    error = np.nanmax(xp.abs(sizes)) * float(np.finfo(dtype).eps)
    raise ValueError(
        f"{subject} too large for {dtype} to resolve the probabilities: they would be off by up to "
        f"{error:.2g} nats. {advice}"
    )


def check_difference(
    difference: Array, size: Array, subject: str, remedy: str, *, max_cancellation: float
) -> Array:
    """Returns a `difference` of terms of that `size`, unless rounding may have ruined it.

    It passes if the terms are resolved, or are at most `max_cancellation` times as large as itself.
    Otherwise this raises as `check_resolved` does, or if traced returns NaN.
    """
    cancels = size > max_cancellation * xp.abs(difference)
    size_if_it_cancels = xp.stop_gradient(xp.where(cancels, size, 0))
    return nan_unless(check_resolved(size_if_it_cancels, subject, remedy), difference)


def check_log_z(model: CentredModel, log_z: Array) -> Array:
    """Returns a model's `log_z`, after `check_difference`, and `with_resolved_gradient`."""
    # Discrete units only add their parameters, so there the largest of those bounds the error.
    is_discrete = model.visible.layer.layout.is_discrete and model.hidden.layer.layout.is_discrete
    size = largest_term(model, climbs=not is_discrete)
    log_z = check_difference(
        log_z, size, _TOO_LARGE, _SHRINK_IT, max_cancellation=_MAX_CANCELLATION_IN_LOG_Z
    )
    return with_resolved_gradient(Partial(largest_term, xp.stop_gradient(model)), log_z)


def check_resolved_model(model: CentredModel) -> CentredModel:
    """Returns the model if it is resolved. If not it raises, or gives a traced one NaN biases."""
    is_valid = check_resolved(largest_term(model), _TOO_LARGE, _SHRINK_IT)
    if is_valid is True:
        return model
    params = model.params.replace(
        visible_bias=nan_unless(is_valid, model.params.visible_bias),
        hidden_bias=nan_unless(is_valid, model.params.hidden_bias),
    )
    return model._replace(params=params)


def check_row_precision(model: CentredModel) -> Array | bool:
    """Checks that the log weights of rows with Gaussian columns are resolved.

    Such a column's values are rounded on their way in, in proportion to their mean. They also meet
    the weights in a term twice the size of the one that log Z holds.
    """
    if model.params.layer.layout.is_discrete:
        return True
    remedy = "move a Gaussian column's mean from its bias into its loc, or use smaller weights"
    return check_resolved(_largest_row_term(model), "A column's mean, or a log weight, is", remedy)


@host_or_jit
def _largest_row_term(model: CentredModel) -> Array:
    largest_mean = xp.abs(xp.stop_gradient(model.visible.shift)).max()
    return 2 * xp.maximum(largest_mean, largest_term(model))


@xp.custom_jvp
def with_resolved_gradient(find_size: Partial, log_z: Array) -> Array:
    """Returns `log_z`, whose derivatives are NaN unless terms of `find_size()` are resolved.

    log Z can be right where its derivatives, which are probabilities, are not. Only a derivative
    pays for finding the size.
    """
    return log_z


@with_resolved_gradient.defjvp
def _with_resolved_gradient_jvp(
    primals: tuple[Partial, Array], tangents: tuple[Partial, Array]
) -> tuple[Array, Array]:
    find_size, log_z = primals
    _, change = tangents
    size = find_size()
    one_or_nan = nan_unless(is_resolved(size, log_z.dtype), xp.ones_like(size, log_z.dtype))
    return with_resolved_gradient(find_size, log_z), change * one_or_nan
