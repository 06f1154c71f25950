"""log Z, and its gradient: the moments."""

import dataclasses
from collections.abc import Callable

import jax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact.enumeration.sums import Options
from jrbm.exact.evidence import ask, has_evidence
from jrbm.exact.given import ConditionedModel, nothing_known
from jrbm.exact.rows import Question
from jrbm.exact.solver import MAX_UNITS, choose_graph, prepare
from jrbm.model import precision
from jrbm.model.centring import CentredModel, recentre
from jrbm.model.rbm import LAYER_FIELDS, RBM
from jrbm.runtime import checks, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import public_function
from jrbm.runtime.maths import match_rank

# log Z itself is a log weight, so it is right if its terms are at most this many times larger.
_MOST_CANCELLATION = 16

# A shift, and a linear map that acts on the last axis.
Affine = tuple[Array, Callable[[Array], Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """A model's exact means. Those of discrete features are also the gradient of its log Z.

    Attributes:
        visible: The mean of each feature. For a Gaussian column it is in the data's own units.
        hidden: The same for the hidden layer.
        visible_hidden: The mean of each product of the two, shaped as the weights.
    """

    visible: jax.Array
    hidden: jax.Array
    visible_hidden: jax.Array


def _unless_unresolved(frame: CentredModel, log_z: Array) -> Array:
    # Discrete units add their parameters, so the error is at most the rounding of their sum.
    is_discrete = all(side.layer.layout.is_discrete for side in (frame.visible, frame.hidden))
    size = precision.largest_term(frame, not is_discrete)
    valid = precision.check_model(xp.where(size > _MOST_CANCELLATION * abs(log_z), size, 0))
    return precision.with_resolved_gradient(xp.stop_gradient(frame), nan_unless(valid, log_z))


@public_function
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
            `logsumexp` over states. Both are exact.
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
    sums = max_units, mesh, progress
    frame, options = prepare(
        params, "use estimate_log_partition", *sums, may_round=True, method=method
    )
    return _unless_unresolved(frame, frame.offset + nothing_known(frame, options).total.log_z())


def mean_features(params: RBM) -> tuple[Array, Array]:
    """Those of both layers of a checked model, in standard units."""
    frame = recentre(params)
    gradient = nothing_known(
        frame, Options(graph=choose_graph(params, MAX_UNITS, None))
    ).total.log_z_and_gradient()[1]
    return frame.visible.leave(gradient.visible_bias), frame.hidden.leave(gradient.hidden_bias)


def map_moments(gradient: RBM, visible: Affine, hidden: Affine) -> Moments:
    """The moments of an affine function of each layer's features."""
    own, others = visible[1](gradient.visible_bias), hidden[0] + hidden[1](gradient.hidden_bias)
    both = visible[1](hidden[1](gradient.weights).T).T
    both = both + xp.outer(own, hidden[0]) + xp.outer(visible[0], others)
    return Moments(visible[0] + own, others, both)


def _moments(given: ConditionedModel) -> Moments:
    gradient = given.total.log_z_and_gradient()[1]
    sides = (given.visible, gradient.visible_bias), (given.hidden, gradient.hidden_bias)
    maps = [(side.means(xp.zeros_like(means)), side.stretch) for side, means in sides]
    return map_moments(gradient, *maps)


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
    """The exact means of `φ(v)`, `ψ(h)` and `φ(v)·ψ(h)ᵀ`. Options are as in `log_partition`.

    With `v` and `observed`, as in `log_marginal`, they are given each row's known columns, and have
    its leading axes. With `connections`, `visible_hidden` is 0 outside them, as the gradient of
    log Z is.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.moments(model).visible[0]:.4f}")
        0.3948
    """
    alternative = None if has_evidence(v, observed) else "average over chains from gibbs or ais"
    sums = max_units, mesh, progress
    frame, options = prepare(params, alternative, *sums, results=LAYER_FIELDS)
    means = ask(Question(Partial(_moments), frame.params.weights.size), frame, options, v, observed)
    if (mask := params.connections) is None:
        return means
    both = means.visible_hidden
    return dataclasses.replace(means, visible_hidden=xp.where(match_rank(mask, both), both, 0))
