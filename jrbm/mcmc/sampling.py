"""Samples of a model of any size, with or without evidence, and with a verdict."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import Mesh

from jrbm.exact.conditioning import ConditionedModel, RowFiller
from jrbm.exact.evidence import ask_rows, has_evidence
from jrbm.exact.marginal import log_p_of_whole_rows
from jrbm.exact.options import Options
from jrbm.exact.preparation import prepare
from jrbm.exact.rows import Question
from jrbm.layers.base import Layer
from jrbm.layers.standardisation import CastStates, to_features
from jrbm.mcmc import budget, leads
from jrbm.mcmc.annealing.diagnostics import diagnose
from jrbm.mcmc.annealing.importance import logmeanexp
from jrbm.mcmc.annealing.population import COPIES_OF_SAMPLES, Population
from jrbm.mcmc.driver import Effort, anneal_centred
from jrbm.mcmc.holes import anneal_row, describe_annealing
from jrbm.model.centring import CentredLayer, CentredModel
from jrbm.model.checks import check_room
from jrbm.model.rbm import RBM
from jrbm.model.rows import CheckedRows, check_rows
from jrbm.runtime import checks, meshes, random, xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.machine import check_memory
from jrbm.runtime.public import public_function
from jrbm.runtime.trees import static_partial

# There are so many far states for each value of the widest column, up to a limit.
_FAR_STATES_PER_VALUE = 12
_MAX_FAR_STATES = 128


@public_function
def anneal(
    key: jax.Array,
    params: RBM,
    num_samples: int = 1000,
    *,
    data: ArrayLike | None = None,
    v: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    num_sweeps: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Population:
    """Samples of a model of any size, from which means, the entropy and log Z have error bars.

    It anneals as `estimate_log_partition` does, and so gives each mode its right share, which
    plain Gibbs chains do not. Check the result's `reliable`, or print it.

    Args:
        key: A JAX random key.
        params: The model.
        num_samples: How many to draw.
        data: Rows that the model is meant to fit, as in `estimate_log_partition`. They lead to
            the modes, and are no evidence. NaN marks a hole in them.
        v: With `observed`, as in `log_marginal`. The samples are then completions of each row, and
            each row has its own verdict.
        num_sweeps: The Gibbs sweeps of all chains together, at least 20 for each sample. Up to 32
            rows share them, and each further row takes a 32nd more. The default is a million, and
            500 more for each sample of each row.
        mesh: Devices to share the chains or the rows among, on one host or many.
        progress: As in `log_partition`.

    Returns:
        A `Population`. Its states are shaped `(num_samples, columns)`, or with `v`
        `(num_samples, ..., columns)`.

    Examples:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> population = jrbm.anneal(jax.random.key(0), model, num_sweeps=50_000)
        >>> print(population.reliable, population.states.shape)
        True (1000, 2)
        >>> means = population.mean()
        >>> print(abs(means.value[0] - 0.3948) < 4 * means.stderr[0] < 0.1)
        True
    """
    meshes.check_mesh(mesh)
    data_seed, seed = random.spawn(random.seed_from(key), 2)
    model = prepare(params, mesh, results=("visible",))
    params = model.params
    num_samples = checks.check_count(num_samples, "num_samples")
    check_room(params, num_samples, "num_samples", budget.COPIES_OF_CHAINS)
    rows = check_rows(params, v, observed) if has_evidence(v, observed) else None
    num_rows = 1 if rows is None else math.prod(rows.shape)
    _check_result_fits(params, num_samples, num_rows)
    num_sweeps = budget.check_for_samples(num_sweeps, num_samples, num_rows)
    dataset = leads.check_data(params, data)

    effort = Effort(
        num_sweeps=budget.for_each_row(num_sweeps, num_rows),
        num_samples=num_samples,
        mesh=mesh,
        progress=progress,
    )
    examples = leads.draw_examples(
        data_seed, dataset, model, budget.count_data_rows(effort.num_sweeps)
    )
    examples = meshes.from_first_host(mesh, (seed, dataset), examples)
    if rows is None:
        return _anneal_whole_model(seed, model, examples, effort)
    return _anneal_rows(seed, model, examples, rows, effort, num_sweeps)


def _check_result_fits(params: RBM, num_samples: int, num_rows: int) -> None:
    num_states = num_rows * (num_samples + _count_far_states(params.layer))
    # Each state has a log probability, a family and a log weight beside it.
    bytes_per_state = (params.layer.num_columns + 3) * params.weights.dtype.itemsize
    subject = f"num_samples={num_samples:,} for each of {num_rows:,} rows"
    remedy = "Ask for fewer samples, or pass fewer rows at a time."
    check_memory(COPIES_OF_SAMPLES * num_states * bytes_per_state, subject, remedy)


def _anneal_whole_model(
    seed: Array, model: CentredModel, examples: leads.Examples | None, effort: Effort
) -> Population:
    model_leads = leads.for_whole_model(model.params, examples)
    run, draws = anneal_centred(seed, model.params, model_leads, effort)
    assert draws is not None
    states, log_probs = _to_states(model, model.visible, draws.visible, logmeanexp(run.forward))
    return Population(
        states=states,
        log_probs=log_probs,
        families=draws.families,
        estimate=diagnose(run, model.offset, float(effort.num_sweeps), examples is not None),
        far_states=_far_states(seed, model.params, model.visible),
    )


def _anneal_rows(
    seed: Array,
    model: CentredModel,
    examples: leads.Examples | None,
    rows: CheckedRows,
    effort: Effort,
    num_sweeps: int,
) -> Population:
    """Returns a population for each row. `num_sweeps` is the budget as the user would give it."""
    # One bar shows the rows, or else the steps of the only row.
    is_one_row = math.prod(rows.shape) == 1
    options = Options(mesh=effort.mesh, progress=False if is_one_row else effort.progress)
    if not is_one_row:
        effort = dataclasses.replace(effort, progress=False)
    question = Question(
        static_partial(_anneal_one_row, model, examples, effort=effort, num_sweeps=num_sweeps),
        size=effort.num_samples * model.params.layer.num_features,
        annealing=describe_annealing(effort, max_units=None),
    )
    by_row = ask_rows(question, model, options, rows, seed)
    # A bad traced row has spoilt the numbers alone.
    estimate = by_row.estimate
    return Population(
        states=xp.moveaxis(by_row.states, -2, 0),
        log_probs=xp.moveaxis(by_row.log_probs, -1, 0),
        families=xp.moveaxis(by_row.families, -1, 0),
        estimate=dataclasses.replace(
            estimate, reliable=estimate.reliable & ~xp.isnan(estimate.log_z)
        ),
        far_states=xp.moveaxis(by_row.far_states, -2, 0),
        sample_axis=-2 - len(rows.shape),
    )


def _anneal_one_row(
    model: CentredModel,
    examples: leads.Examples | None,
    conditioned: ConditionedModel,
    *,
    effort: Effort,
    num_sweeps: int,
) -> Population:
    assert conditioned.seed is not None
    run, offset, draws = anneal_row(conditioned, examples, effort)
    assert draws is not None
    log_weight_of_known = offset + logmeanexp(run.forward)
    states, log_probs = _to_states(model, conditioned.visible, draws.visible, log_weight_of_known)
    return Population(
        states=states,
        log_probs=log_probs,
        families=draws.families,
        estimate=diagnose(run, model.offset + offset, float(num_sweeps), examples is not None),
        far_states=_far_states(conditioned.seed, conditioned.solver.params, conditioned.visible),
    )


@host_or_jit
def _to_states(
    model: CentredModel, to_user: CentredLayer | RowFiller, features: Array, log_z: Array
) -> tuple[Array, Array]:
    """Returns the user's states for some drawn features, and their log weights less `log_z`.

    The states are constants, so the second result has the derivatives of log p at fixed states.
    """
    states = xp.stop_gradient(to_user.states(features))
    states = checks.nan_unless(~xp.isnan(log_z), states)
    v = to_features(model.params.layer, CastStates(states))
    return states, log_p_of_whole_rows(model, log_z, model.params, v)


def _count_far_states(layer: Layer) -> int:
    layout = layer.layout
    most_values = int(np.max(layout.sizes, where=~layout.real, initial=2))
    return min(_FAR_STATES_PER_VALUE * most_values, _MAX_FAR_STATES)


@host_or_jit
def _far_states(seed: Array, params: RBM, to_user: CentredLayer | RowFiller) -> Array:
    """Draws states in which each value that a column can take is as likely as the others."""
    seeds = random.spawn(seed, _count_far_states(to_user.layer))
    is_never_on = params.visible_bias == -np.inf
    inputs = xp.where(is_never_on, params.visible_bias, 0)
    features = params.layer.draw(seeds, xp.tile(inputs, (len(seeds), 1)))
    return xp.stop_gradient(to_user.states(features))
