"""Whole states: random ones and the likeliest ones, of the model or given some columns."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jrbm.exact.evidence import ask, has_evidence
from jrbm.exact.given import ConditionedModel, Filling
from jrbm.exact.rows import Question
from jrbm.exact.solver import prepare
from jrbm.layers import standardisation
from jrbm.model.centring import with_finite_biases
from jrbm.model.checks import check_room
from jrbm.model.energies import terms_per_row, visible_input
from jrbm.model.rbm import LAYER_FIELDS, RBM
from jrbm.runtime import checks, meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.batches import Piece, map_rows
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit, is_traced, public_function
from jrbm.runtime.maths import dot
from jrbm.runtime.trees import static_partial


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MostProbable:
    """States, best first. Past the last possible one, states are NaN and `log_p` is -inf.

    Attributes:
        visible: Shaped `(..., k, columns)`.
        hidden: Shaped `(..., k, units)`.
        log_p: `log p(v, h)`, shaped `(..., k)`, and given any known columns.
    """

    visible: jax.Array
    hidden: jax.Array
    log_p: jax.Array


def _to_visible(
    params: RBM, filling: Filling, listed: Array, seeds: Array, *, is_visible: bool
) -> Array:
    if is_visible:
        return filling.states(params.layer.features(listed))
    inputs = visible_input(params, params.hidden_layer.features(listed))
    return filling.states(params.layer.draw(seeds, inputs))


def _draws(given: ConditionedModel, *, count: int) -> Array:
    total, seeds = given.total, random.spawn(given.seed, 2 * count).reshape(count, 2, 2)
    listed, is_visible = total.draw(seeds[:, 0])

    def finish(piece: Piece, context: Any, *rows: Array) -> Array:
        return piece.call(static_partial(_to_visible, *context, is_visible=is_visible), *rows)

    width, terms = given.visible.side.layer.num_features, terms_per_row(total.params)
    found = map_rows(
        finish, (total.params, given.visible), listed, seeds[:, 1], width=width, terms=terms
    )
    return xp.stop_gradient(meshes.from_first_host(total.options.mesh, given.seed, found))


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
) -> jax.Array:
    """Independent, exact draws of `v`, shaped `(num_samples, columns)`, with no chain to mix.

    With `v` and `observed`, as in `log_marginal`, they are completions of each row, shaped
    `(num_samples, ..., columns)`. All of a row's draws are made in one pass over the states. The
    other options are those of `log_partition`.

    Draws have no gradient: `grad` takes them for constants. To differentiate a mean, use
    `expectation` or `moments`, or the score function `log_marginal` at the draws.

    Example:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> v = jrbm.sample(jax.random.key(0), model, 100_000)
        >>> print(f"{v[:, 0].mean():.1f}")
        0.4
    """
    seed, count = random.seed_from(key), checks.check_count(num_samples, "num_samples", minimum=0)
    alternative = None if has_evidence(v, observed) else "run chains with gibbs"
    sums = max_units, mesh, progress
    frame, options = prepare(params, alternative, *sums, results=("visible",))
    frame, v = xp.stop_gradient(frame), xp.stop_gradient(v) if isinstance(v, jax.Array) else v
    check_room(frame.params, count, "num_samples")
    # Rows with holes have the count in their program, so they draw one of a few.
    drawn = count if v is None or is_traced(frame, seed) else 1 << (count - 1).bit_length()
    question = Question(static_partial(_draws, count=drawn), drawn * len(frame.params.weights))
    return xp.moveaxis(ask(question, frame, options, v, observed, seed)[..., :count, :], -2, 0)


@host_or_jit
def _ranked(
    given: ConditionedModel, log_z: Array, best: tuple[Array, Array, Array]
) -> MostProbable:
    params, (scores, v, h) = with_finite_biases(given.total.params), best
    # The scores leave out each layer's `base(0)`, and have no gradient.
    bases, hidden = params.layer.base(0 * v[0]), params.hidden_layer
    constant = bases.sum() - given.log_volume - given.num_spare * bases.min()
    constant += (
        hidden.base(0 * h[0]) - standardisation.log_scales(given.hidden.layer, h.dtype)
    ).sum()
    own = (
        (v * visible_input(params, h)).sum(-1) + dot(h, params.hidden_bias) + hidden.base(h).sum(-1)
    )
    log_p = scores + (own - xp.stop_gradient(own)) - log_z + constant
    # A bias of -inf was summed as a huge finite one.
    is_possible = log_p > -(float(np.finfo(log_p.dtype).max) ** 0.75)
    states = xp.stop_gradient((given.visible.states(v), given.hidden.states(h)))
    v, h = (nan_unless(xp.broadcast_to(is_possible[:, None], x.shape), x) for x in states)
    return MostProbable(v, h, xp.where(is_possible | xp.isnan(log_p), log_p, -np.inf))


def _likeliest(given: ConditionedModel, *, count: int) -> MostProbable:
    return _ranked(given, given.total.log_z(), given.total.likeliest(count))


@public_function
def most_probable(
    params: RBM,
    *,
    k: int = 1,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    max_units: int = 32,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> MostProbable:
    """The `k` likeliest joint states `(v, h)`. The first need not have the likeliest `v` alone.

    It does with Gaussian hidden units, and for any model from `from_ising`: a ground state.
    With `v` and `observed`, as in `log_marginal`, they are each row's likeliest completions. A
    real unit stands at its mode given the other layer, so the states differ in their discrete
    units. Ties come in any order. Only `log_p` has a gradient. With `connections`, `k` must be 1.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> print(jrbm.most_probable(model, v=[1, 0], observed=[True, False]).visible)
        [[1. 1.]]
    """
    k = checks.check_count(k, "k")
    alternative = None if has_evidence(v, observed) else "keep the best states that gibbs visits"
    sums = max_units, mesh, progress
    frame, options = prepare(params, alternative, *sums, results=LAYER_FIELDS, follows_graph=k == 1)
    check_room(frame.params, k, "k")
    question = Question(static_partial(_likeliest, count=k), k * sum(frame.params.weights.shape))
    return ask(question, frame, options, v, observed)
