"""The symmetry between a model's two layers."""

from jrbm.model.checks import check_params, check_sides
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime.public import public_function


@public_function
def transpose(params: RBM) -> RBM:
    """The same model with its layers swapped. It has the same log Z. Rectified units cannot move.

    Any `connections` are transposed too. A `schema` describes the visible layer, so the result has
    none.

    Examples:
        >>> import jax, jrbm
        >>> jrbm.transpose(jrbm.init(jax.random.key(0), 5, 3)).weights.shape
        (3, 5)
    """
    params = check_params(params)
    check_sides(params.hidden_layer, params.layer)
    return swap_layers(params)
