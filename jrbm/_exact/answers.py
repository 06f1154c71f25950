"""Exact answers about a whole model: log Z and the moments."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jrbm._base import ArrayLike, checks, concrete, nan_unless
from jrbm._exact.door import prepare
from jrbm._model import RBM, Moments, check_connections, precision

# log Z itself is a log weight, so it is right if its terms are at most this many times larger.
_MOST_CANCELLATION = 16


def _unless_blurred(size: jax.Array, log_z: jax.Array) -> jax.Array:
    if (known := concrete(size)) is not None and precision.is_resolved(known, size.dtype):
        return log_z
    valid = precision.check_model(jnp.where(size > _MOST_CANCELLATION * abs(log_z), size, 0))
    return precision.slope_unless_blurred(size, nan_unless(jnp.asarray(valid), log_z))


def log_partition(
    params: RBM,
    *,
    method: str = "auto",
    connections: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """The exact `log Z`, summed over every state of the layer that has fewer.

    Time grows with the number of states, and memory does not. The gradient is the mean features,
    and takes one more pass in bounded memory.

    Args:
        params: The model.
        method: `"auto"` takes the fastest kernel that the weights allow. `"direct"` is the plain
            `logsumexp` of a `vmap` over states. Both are exact.
        connections: A concrete boolean array shaped as the weights, which count as 0 outside it.
            For discrete columns, time then follows the width of that graph, and not its size.
        max_units: A sum over more than `2**max_units` states, or a wider graph, is refused.
        mesh: Devices to share the states among, on one host or many. All its axes are used.
        progress: Whether to show a bar. `None` shows one in a terminal or a notebook, once the
            call has run for two seconds. A traced call shows none.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.log_partition(model):.4f}")
        3.6541
    """
    checks.check_choice(method, "method", ("auto", "direct"))
    alternative = "use estimate_log_partition"
    total, frame = prepare(
        params,
        max_units,
        alternative,
        mesh,
        None,
        connections,
        True,
        method=method,
        progress=progress,
    )
    size = precision.largest_term(frame)
    return _unless_blurred(size, frame.offset + total.log_z())


def moments(
    params: RBM,
    *,
    connections: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Moments:
    """The model's exact means of `φ(v)`, `h` and `φ(v)·hᵀ`. Options are as in `log_partition`.

    With `connections`, `visible_hidden` is 0 outside them, as the gradient of log Z is.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.moments(model).visible[0]:.4f}")
        0.3948
    """
    alternative = "average over chains from gibbs or ais"
    total, frame = prepare(
        params, max_units, alternative, mesh, None, connections, progress=progress
    )
    means = frame.moments(total.log_z_and_moments()[1])
    if (mask := check_connections(params, connections)) is None:
        return means
    return dataclasses.replace(means, visible_hidden=jnp.where(mask, means.visible_hidden, 0))
