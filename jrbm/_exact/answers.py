"""Exact answers about a whole model: log Z, moments and samples."""

import jax
from jax import lax
from jax.sharding import Mesh

from jrbm._base import checks
from jrbm._exact.door import prepare
from jrbm._model import RBM, Moments


def log_partition(
    params: RBM,
    *,
    method: str = "auto",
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
        max_units: A sum over more than `2**max_units` states raises a `ValueError`.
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
    total, frame = prepare(params, max_units, alternative, mesh, method=method, progress=progress)
    return frame.offset + total.log_z()


def moments(
    params: RBM, *, max_units: int = 32, mesh: Mesh | None = None, progress: bool | None = None
) -> Moments:
    """The model's exact means of `φ(v)`, `h` and `φ(v)·hᵀ`. Options are as in `log_partition`.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.moments(model).visible[0]:.4f}")
        0.3948
    """
    alternative = "average over chains from gibbs or ais"
    total, frame = prepare(params, max_units, alternative, mesh, progress=progress)
    return frame.moments(total.log_z_and_moments()[1])


def sample(
    key: jax.Array,
    params: RBM,
    num_samples: int,
    *,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> jax.Array:
    """Independent, exact draws of `v`, shaped `(num_samples, columns)`, with no chain to mix.

    All draws are made in one pass over the states. The options are those of `log_partition`. The
    draws have no gradient: to differentiate a mean, use `moments`, or weight by `log_marginal`.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> v = jrbm.sample(jax.random.key(0), model, 100_000)
        >>> print(f"{v[:, 0].mean():.1f}")
        0.4
    """
    key, count = checks.check_key(key), checks.check_count(num_samples, "num_samples", minimum=0)
    total, frame = prepare(params, max_units, "run chains with gibbs", mesh, progress=progress)
    total, frame = total._replace(params=lax.stop_gradient(total.params)), lax.stop_gradient(frame)
    return frame.states(total.draw(key, count))
