"""The likeliest states of a model, on its own or given some columns."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh

from jrbm.exact import remedies
from jrbm.exact.conditioning import ConditionedModel, unconditioned
from jrbm.exact.enumeration.solver import EnumerationSolver
from jrbm.exact.evidence import ask_rows, check_evidence, has_evidence
from jrbm.exact.interface import BestStates
from jrbm.exact.options import LayerName, Options, layer_asked_about
from jrbm.exact.preparation import prepare
from jrbm.exact.rows import Question
from jrbm.layers import standardisation
from jrbm.model.centring import recentre, with_finite_biases
from jrbm.model.checks import check_room
from jrbm.model.energies import log_weight, visible_input
from jrbm.model.rbm import RBM, swap_layers
from jrbm.runtime import checks, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot
from jrbm.runtime.public import public_function
from jrbm.runtime.trees import static_partial


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MostProbable:
    """States, best first. Past the last possible one, states are NaN and `log_p` is -inf.

    Attributes:
        visible: Shaped `(..., k, columns)`.
        hidden: Shaped `(..., k, units)`.
        log_p: The log probability of the joint state, or of the layer that was asked about, given
            any known columns. It is shaped `(..., k)`.
    """

    visible: Array
    hidden: Array
    log_p: Array


@public_function
def most_probable(
    params: RBM,
    *,
    k: int = 1,
    layer: str | None = None,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> MostProbable:
    """The `k` likeliest states. Ties come in any order, and only `log_p` has a gradient.

    Args:
        params: The model.
        k: How many states to find.
        layer: `"joint"` ranks pairs `(v, h)`, whose first need not have the likeliest `v` alone. A
            real unit stands at its mode, so the pairs differ in their discrete units. `"visible"`
            or `"hidden"` ranks that layer alone, and enumerates it. The other layer then stands at
            its mode. The default is `"visible"` if any hidden unit is real-valued, and otherwise
            `"joint"`.
        v: With `observed`, as in `log_marginal`. The states are then each row's likeliest
            completions.
        max_units: As in `log_partition`. So are `mesh` and `progress`.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.most_probable(model, v=[1, 0], observed=[True, False]).visible)
        [[1. 1.]]
    """
    k = checks.check_count(k, "k")
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = prepare(params, mesh, results=("visible", "hidden"))
    options = options.replace(listed=layer_asked_about(model.params, layer))
    check_room(model.params, k, "k")
    if not has_evidence(v, observed):
        whole = unconditioned(model, options, remedies.most_probable(v))
        return _most_probable(whole, k=k, layer=options.listed)
    rows = check_evidence(model.params, options, v, observed, remedies.most_probable(v))
    answer = static_partial(_most_probable_given_row, k=k, layer=options.listed)
    question = Question(answer, k * sum(model.params.weights.shape), is_ranking=True)
    return ask_rows(question, model, options, rows)


def _most_probable(
    conditioned: ConditionedModel, *, k: int, layer: LayerName | None
) -> MostProbable:
    best, log_p = _rank(conditioned, k, layer)
    return _as_result(conditioned, best, log_p)


def _most_probable_given_row(
    conditioned: ConditionedModel, *, k: int, layer: LayerName | None
) -> MostProbable:
    # An outlier among the known columns may have made a hidden bias huge, so it is centred again.
    centred = recentre(conditioned.solver.params)
    solver = dataclasses.replace(conditioned.solver, params=centred.params)  # type: ignore[type-var]
    best, log_p = _rank(conditioned._replace(solver=solver), k, layer)
    visible = centred.visible.from_centred(best.visible)
    hidden = centred.hidden.from_centred(best.hidden)
    return _as_result(conditioned, BestStates(best.scores, visible, hidden), log_p)


def _rank(
    conditioned: ConditionedModel, k: int, layer: LayerName | None
) -> tuple[BestStates, Array]:
    """Returns the `k` best states, and the log probability of each."""
    solver = conditioned.solver
    if layer is None:
        best = solver.top_k(k)
    else:
        assert isinstance(solver, EnumerationSolver)
        best = solver.top_k_of_listed_layer(k)
    return best, _log_probabilities(conditioned, best, solver.log_z(), layer)


@host_or_jit(static_argnums=3)
def _log_probabilities(
    conditioned: ConditionedModel, best: BestStates, log_z: Array, layer: LayerName | None
) -> Array:
    """Turns a solver's scores into log probabilities, which have a gradient."""
    params = with_finite_biases(conditioned.solver.params)
    if layer == "visible":
        log_weights = log_weight(params, best.visible)
    elif layer == "hidden":
        log_weights = log_weight(swap_layers(params), best.hidden)
    else:
        log_weights = _joint_log_weights(params, best)
    # The scores have no gradient, and the log weights do not mark the places past the last state.
    log_p = best.scores + (log_weights - xp.stop_gradient(log_weights)) - log_z
    if layer is None:
        log_p = log_p + _log_density_at_zero(conditioned, best)
    return log_p


@host_or_jit
def _as_result(conditioned: ConditionedModel, best: BestStates, log_p: Array) -> MostProbable:
    """Turns a solver's features into the user's states, with NaN for those that cannot occur."""
    # A bias of -inf was summed as a huge finite one.
    is_possible = log_p > -(float(np.finfo(log_p.dtype).max) ** 0.75)

    def unless_impossible(states: Array) -> Array:
        states = xp.stop_gradient(states)
        return nan_unless(xp.broadcast_to(is_possible[:, None], states.shape), states)

    return MostProbable(
        visible=unless_impossible(conditioned.visible.states(best.visible)),
        hidden=unless_impossible(conditioned.hidden.states(best.hidden)),
        log_p=xp.where(is_possible | xp.isnan(log_p), log_p, -np.inf),
    )


def _joint_log_weights(params: RBM, best: BestStates) -> Array:
    """Returns the terms of `-E(v, h)` that depend on the parameters."""
    visible_terms = (best.visible * visible_input(params, best.hidden)).sum(-1)
    hidden_terms = dot(best.hidden, params.hidden_bias)
    return visible_terms + hidden_terms + params.hidden_layer.base(best.hidden).sum(-1)


def _log_density_at_zero(conditioned: ConditionedModel, best: BestStates) -> Array:
    """Returns what joint scores leave out: each layer's `base(0)`, in the data's own units."""
    params = conditioned.solver.params
    visible_bases = params.layer.base(0 * best.visible[0])
    # A real column's base is negative at 0, and a discrete one's is 0.
    of_spare_columns = conditioned.num_spare_real * visible_bases.min()
    visible = visible_bases.sum() - conditioned.log_volume - of_spare_columns
    hidden_scales = standardisation.log_scales(conditioned.hidden.layer, best.hidden.dtype)
    return visible + (params.hidden_layer.base(0 * best.hidden[0]) - hidden_scales).sum()
