"""The symmetry between the layers."""

from jrbm._model.rbm import RBM
from jrbm._model.validation import check_binary


def prefers_visible(params: RBM) -> bool:
    """Whether the visible layer has fewer states than the hidden one."""
    return params.layer.num_bits < len(params.hidden_bias)


def swap_layers(params: RBM) -> RBM:
    assert params.layer.is_binary
    return RBM(params.weights.T, params.hidden_bias, params.visible_bias)


def transpose(params: RBM) -> RBM:
    """The same binary model with its layers swapped. It has the same log Z.

    Example:
        >>> import jax, jrbm
        >>> jrbm.transpose(jrbm.init(jax.random.key(0), 5, 3)).weights.shape
        (3, 5)
    """
    return swap_layers(check_binary(params, "transpose"))
