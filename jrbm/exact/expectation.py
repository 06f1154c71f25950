"""The exact mean of a user's own function of one layer's state."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact import remedies
from jrbm.exact.conditioning import ConditionedModel, RowFiller, unconditioned
from jrbm.exact.enumeration.solver import EnumerationSolver
from jrbm.exact.evidence import ask_rows, check_evidence, has_evidence
from jrbm.exact.options import Options, layer_asked_about
from jrbm.exact.preparation import prepare
from jrbm.exact.rows import Question
from jrbm.layers.base import Layer
from jrbm.model.centring import CentredLayer
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, meshes, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.flattening import flatten_function
from jrbm.runtime.maths import dot
from jrbm.runtime.public import public_function
from jrbm.runtime.trees import static_partial

# About the fewest states that each row of a batch holds the function's values for.
_STATES_AT_ONCE = 256


@public_function
def expectation(
    fn: Callable[[jax.Array], Any],
    params: RBM,
    *,
    layer: str = "visible",
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Any:
    """The exact mean of `fn(state)` over one layer's states, in bounded memory.

    It is differentiable in `params`, and in whatever `fn` closes over.

    Args:
        fn: A JAX function of one state. It returns an array, or a pytree of them.
        params: The model.
        layer: `"visible"` or `"hidden"`. That layer is enumerated, even if it is the larger, and
            whatever the model's `connections`.
        v: With `observed`, as in `log_marginal`. The mean is then given each row's known columns,
            and gains the rows' leading axes. Of the visible layer, only the holes are enumerated.
        max_units: As in `log_partition`. So are `mesh` and `progress`.

    Returns:
        A pytree like the one that `fn` returns.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(f"{jrbm.expectation(lambda v: v[0] == v[1], model):.4f}")
        0.3571
    """
    checks.check_choice(layer, "layer", ("visible", "hidden"))
    if not callable(fn):
        raise ValueError(
            f"fn is a {type(fn).__name__}. The function comes first: expectation(fn, params)."
        )
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = prepare(params, mesh)
    options = options.replace(listed=layer_asked_about(model.params, layer))
    listed = model.params.layer if layer == "visible" else model.params.hidden_layer
    state = jax.ShapeDtypeStruct((listed.num_columns,), model.offset.dtype)

    flat = flatten_function(fn, state, may_share=not xp.has_tracers(v))
    numbers_per_state = flat.numbers_per_state
    if layer == "visible":
        numbers_per_state = max(numbers_per_state, listed.num_features)
    function = meshes.from_first_host(mesh, flat.function, flat.function)
    answer = static_partial(_mean_of, function, length=flat.length, size=numbers_per_state)

    remedy = remedies.expectation(v, options.listed)
    if has_evidence(v, observed):
        rows = check_evidence(model.params, options, v, observed, remedy)
        question = Question(answer, _STATES_AT_ONCE * numbers_per_state)
        means = ask_rows(question, model, options, rows)
    else:
        means = answer(unconditioned(model, options, remedy))
    return flat.unflatten(means)


def _mean_of(function: Partial, conditioned: ConditionedModel, *, length: int, size: int) -> Array:
    """Returns the mean of a function that gives `length` numbers, and holds about `size`."""
    solver = conditioned.solver
    assert isinstance(solver, EnumerationSolver)
    to_user = conditioned.visible if solver.lists_visible else conditioned.hidden
    weighted_sum = Partial(_weighted_sum, function, to_user, solver.listed_layer)
    return solver.mean(weighted_sum, (length,), size)


def _weighted_sum(
    function: Partial,
    to_user: CentredLayer | RowFiller,
    listed: Layer,
    states: Array,
    weights: Array,
) -> Array:
    values = jax.vmap(function)(to_user.states(listed.features(states)))
    # A state that cannot occur adds nothing, whatever the function says of it.
    return dot(weights, xp.where(weights[:, None] == 0, 0, values))
