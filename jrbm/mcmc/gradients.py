"""The gradient of an estimate of log Z, which the weighted last states of its chains give."""

from jrbm.model.energies import log_weight
from jrbm.model.rbm import RBM
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit


@host_or_jit
def with_gradient(log_weights: Array, params: RBM, v: Array) -> Array:
    """Returns the same log weights, each with the derivative of `-F` at its chain's last state.

    The gradient of their logmeanexp is then the importance-weighted moments. Differentiating the
    chains themselves would ignore how the parameters move the draws, and never converge.

    Args:
        log_weights: One for each chain.
        params: The model, through which the gradient flows.
        v: The features of the last states, shaped `(chains, V)`.
    """
    at_end = log_weight(params, xp.stop_gradient(v))
    zero_with_gradient = xp.where(xp.isneginf(at_end), 0, at_end - xp.stop_gradient(at_end))
    return xp.stop_gradient(log_weights) + zero_with_gradient
