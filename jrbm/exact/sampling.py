"""Exact, independent samples: one layer is drawn from its marginal, and the other given it."""

import jax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jrbm.exact import remedies
from jrbm.exact.conditioning import ConditionedModel, RowFiller, unconditioned
from jrbm.exact.evidence import ask_rows, check_evidence, has_evidence
from jrbm.exact.options import LayerName, Options
from jrbm.exact.preparation import prepare
from jrbm.exact.rows import Question
from jrbm.model.centring import CentredLayer
from jrbm.model.checks import check_room
from jrbm.model.energies import terms_per_row, visible_input
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.batches import Batch, RowCost, map_rows
from jrbm.runtime.compiling import is_traced
from jrbm.runtime.public import public_function
from jrbm.runtime.trees import static_partial


@public_function
def sample(
    key: jax.Array,
    params: RBM,
    num_samples: int,
    *,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Array:
    """Independent, exact draws of `v`, with no chain to mix. All are made in one pass.

    Draws have no gradient: `grad` takes them for constants. To differentiate a mean, use
    `expectation` or `moments`, or the score function `log_marginal` at the draws.

    Args:
        key: A JAX random key.
        params: The model.
        num_samples: How many to draw.
        v: With `observed`, as in `log_marginal`. The draws are then completions of each row.
        max_units: As in `log_partition`. So are `mesh` and `progress`.

    Returns:
        States shaped `(num_samples, columns)`, or with `v` shaped `(num_samples, ..., columns)`.

    Examples:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> v = jrbm.sample(jax.random.key(0), model, 100_000)
        >>> print(f"{v[:, 0].mean():.1f}")
        0.4
    """
    seed = random.seed_from(key)
    count = checks.check_count(num_samples, "num_samples", minimum=0)
    options = Options(max_units=max_units, mesh=mesh, progress=progress)
    model = xp.stop_gradient(prepare(params, mesh, results=("visible",)))
    check_room(model.params, count, "num_samples")
    if not has_evidence(v, observed):
        whole = unconditioned(model, options, remedies.sample(v))
        draws = _draw(whole._replace(seed=seed), count=count)
        return meshes.from_first_host(mesh, seed, draws)

    rows = xp.stop_gradient(check_evidence(model.params, options, v, observed, remedies.sample(v)))
    # The count is part of the rows' program, so it is rounded up to one of a few.
    num_drawn = count if is_traced(model, seed) else 1 << (count - 1).bit_length()
    size = num_drawn * len(model.params.visible_bias)
    question = Question(static_partial(_draw, count=num_drawn), size)
    draws = ask_rows(question, model, options, rows, seed)
    return xp.moveaxis(draws[..., :count, :], -2, 0)


def _draw(conditioned: ConditionedModel, *, count: int) -> Array:
    """Returns `count` whole rows, drawn from the model that is left."""
    assert conditioned.seed is not None
    params = conditioned.solver.params
    seeds = random.spawn(conditioned.seed, 2 * count).reshape(count, 2, 2)
    draws = conditioned.solver.draw(seeds[:, 0])

    def finish(batch: Batch, function: Partial, states: Array, row_seeds: Array) -> Array:
        return batch.call(function, states, row_seeds)

    function = static_partial(_to_whole_rows, params, conditioned.visible, drawn=draws.layer)
    cost = RowCost(numbers=conditioned.visible.layer.num_features, terms=terms_per_row(params))
    return xp.stop_gradient(map_rows(finish, function, draws.states, seeds[:, 1], cost=cost))


def _to_whole_rows(
    params: RBM, visible: CentredLayer | RowFiller, states: Array, seeds: Array, *, drawn: LayerName
) -> Array:
    """Turns states of the layer that was `drawn` into visible ones, in the data's own units."""
    if drawn == "visible":
        return visible.states(params.layer.features(states))
    inputs = visible_input(params, params.hidden_layer.features(states))
    return visible.states(params.layer.draw(seeds, inputs))
