"""Whether a dtype can tell a model's likely states apart. docs/method.md states the bound.

A probability is the exponential of a difference of log weights, so its relative error is their
absolute one. That is about `eps` times the largest term in them.
"""

from typing import Any

import numpy as np

from jrbm.model.centring import CentredModel, with_finite_biases
from jrbm.model.energies import hidden_input, visible_input
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, concrete
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot, match_rank

# In nats.
_MOST_ERROR = 2**-4
# One parameter is rounded in every sum that it enters, and so counts this many times.
_PARAMETER_FACTOR = 32
_CLIMBS = 3


def _largest_parameter(frame: CentredModel) -> Array:
    params = frame.params
    # Recentring has already added some weights to the biases.
    was_added = (frame.visible.shift != 0)[:, None] | (frame.hidden.shift != 0)[None]
    weights = xp.where(was_added, abs(params.weights), params.weights)
    return xp.maximum(
        weights, xp.maximum(params.visible_bias[:, None], params.hidden_bias[None])
    ).max()


@host_or_jit(static_argnums=1)
def largest_term(frame: CentredModel, climbs: bool = True) -> Array:
    """About the size of the largest term that a likely state's log weight holds.

    A negative term counts only through the positive ones that could make up for it. Unless it
    `climbs` to a likely state, it looks at one hidden unit at a time.
    """
    frame = xp.stop_gradient(frame if frame.hidden.layer.layout.is_discrete else frame.swapped())
    params = with_finite_biases(frame.params)
    layer, weights, bias = params.layer, params.weights, params.hidden_bias
    largest = _PARAMETER_FACTOR * _largest_parameter(frame)
    largest = xp.maximum(largest, layer.peak(weights.T).sum(1).max())
    if not climbs:
        return largest

    def climb(_: int, h: Array) -> Array:
        return params.hidden_layer.mode(hidden_input(params, layer.mode(visible_input(params, h))))

    h = xp.loop(0, _CLIMBS, climb, xp.ones_like(bias))
    summit = layer.peak(visible_input(params, h)).sum() + dot(h, xp.maximum(bias, 0))
    return xp.maximum(largest, summit)


def largest_input_term(frame: CentredModel, v: Array) -> Array:
    """The same for each row's conditionals, which add each weight to an input, or take it away."""
    weights = frame.params.weights
    terms = abs(v * match_rank(abs(weights).max(1), v)).max(-1)
    return _PARAMETER_FACTOR * xp.stop_gradient(xp.maximum(terms, _largest_parameter(frame)))


def is_resolved(size: Any, dtype: Any) -> Any:
    """NaN counts as resolved: it has another cause, and shows by itself."""
    return ~(abs(size) > _MOST_ERROR / float(np.finfo(dtype).eps))


def check_resolved(size: Array, subject: str, remedy: str) -> Any:
    """Raises if `size` is concrete and too large. Otherwise it gives where that is small enough."""
    dtype = size.dtype
    if (values := concrete(size)) is None:
        return is_resolved(size, dtype)
    if not is_resolved(values, dtype).all():
        wider = "Turn on JAX's 64-bit mode and pass float64 parameters, or " + remedy
        raise ValueError(
            f"{subject} too large for {dtype} to resolve the probabilities: they would be off by "
            f"up to {np.nanmax(abs(values)) * float(np.finfo(dtype).eps):.2g} nats. "
            + (f"Even float64 is too narrow, so {remedy}." if dtype.itemsize > 4 else f"{wider}.")
        )
    return True


def check_model(size: Array) -> Any:
    remedy = "use smaller parameters (a weight of 30 is already a hard constraint)"
    return check_resolved(size, "The model's log weights are", remedy)


def resolved(frame: CentredModel) -> CentredModel:
    """The frame, if its dtype resolves it. A traced one that does not gets NaN for its biases."""
    valid = check_model(largest_term(frame))
    if valid is True:
        return frame
    biases = {
        n: nan_unless(valid, getattr(frame.params, n)) for n in ("visible_bias", "hidden_bias")
    }
    return frame._replace(params=frame.params.replace(**biases))


@host_or_jit
def _largest_row_term(frame: CentredModel) -> Array:
    return 2 * xp.maximum(abs(xp.stop_gradient(frame.visible.shift)).max(), largest_term(frame))


def check_rows(frame: CentredModel) -> Any:
    """A Gaussian column's values are rounded on their way in, in proportion to their mean.

    They also meet the weights in a term twice the size of the one that the sum holds.
    """
    if frame.params.layer.layout.is_discrete:
        return True
    remedy = "move a Gaussian column's mean from its bias into its loc, or use smaller weights"
    return check_resolved(_largest_row_term(frame), "A column's mean, or a log weight, is", remedy)


@xp.custom_jvp
def with_resolved_gradient(frame: CentredModel, value: Array) -> Array:
    """`value`, whose derivatives are NaN unless the model is resolved: they are probabilities."""
    return value


@with_resolved_gradient.defjvp
def _resolved_jvp(primals: Any, tangents: Any) -> Any:
    size = largest_term(primals[0])
    return primals[1], tangents[1] * nan_unless(is_resolved(size, size.dtype), xp.ones_like(size))
