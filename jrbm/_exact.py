"""Exact answers about a whole model: log Z, moments and samples."""

import jax

from jrbm import _enumerate
from jrbm._checks import check_choice
from jrbm._enumerate import Options, check_model_size
from jrbm._params import RBM, check_params, flip_saturated


def log_partition(
    params: RBM, *, method: str = "auto", max_units: int = 32, progress: bool | None = None
) -> jax.Array:
    """The exact `log Z`, summed over every state of the smaller layer.

    Time doubles with each unit of that layer, and memory does not grow. The gradient is the
    model's moments, and takes one more pass in bounded memory.

    Args:
        params: The model.
        method: `"auto"` takes the factored kernel wherever the weights allow it. `"direct"` always
            takes one softplus for each state and unit. Both are exact.
        max_units: The most units to enumerate. A larger model raises a `ValueError`.
        progress: Whether to show a bar. `None` shows one in a terminal or a notebook, once the
            call has run for two seconds. A traced call shows none.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_partition(model):.4f}")
        3.6541
    """
    check_choice(method, "method", ("auto", "direct"))
    params = check_params(params)
    check_model_size(params, max_units, "use estimate_log_partition")
    params, flips = flip_saturated(params)
    return flips.offset + _enumerate.log_z(params, Options(method, progress))
