"""An estimate of log Z at any size, with an error bar and a verdict."""

import jax
from jax.sharding import Mesh

from jrbm.mcmc import budget, leads
from jrbm.mcmc.annealing.diagnostics import Estimate, diagnose
from jrbm.mcmc.driver import Effort, anneal_centred
from jrbm.model.centring import recentre
from jrbm.model.checks import check_params
from jrbm.model.rbm import RBM
from jrbm.runtime import meshes, random
from jrbm.runtime.arrays import ArrayLike
from jrbm.runtime.public import public_function


@public_function
def estimate_log_partition(
    key: jax.Array,
    params: RBM,
    *,
    data: ArrayLike | None = None,
    num_sweeps: int = budget.DEFAULT_SWEEPS,
    mesh: Mesh | None = None,
    sample_weight: ArrayLike | None = None,
    observed: ArrayLike | None = None,
    progress: bool | None = None,
) -> Estimate:
    """Estimates log Z of a model of any size, and says whether to believe the result.

    It searches for modes, fits a base distribution and a schedule in pilot runs, and then
    anneals. Some chains run backwards, to expose modes that the others miss. No diagnostic can see
    a heavy mode that neither the search, the data nor the annealing reaches.

    Args:
        key: A JAX random key.
        params: The model.
        data: Rows that the model is meant to fit, shaped `(N, columns)`. They make the estimate
            better and the check stricter. For a model with a schema, pass the states and the mask
            from `schema.encode`.
        num_sweeps: The Gibbs sweeps of all chains together, at least 1,000. Once the estimate is
            reliable, four times the sweeps halve its error. Until then it suggests a budget.
        mesh: Devices to share the chains among, on one host or many.
        sample_weight: A weight for each row of `data`.
        observed: A mask that is False at the holes of `data`. With none, NaN marks a hole.
        progress: As in `log_partition`.

    Returns:
        An `Estimate`, with the value, its standard error and the verdict.

    Examples:
        >>> import jax, jrbm
        >>> model = jrbm.RBM([[1, -2], [0.5, 3]], [0.5, -1], [-0.5, 0.25])
        >>> estimate = jrbm.estimate_log_partition(jax.random.key(0), model, num_sweeps=20_000)
        >>> print(estimate.reliable, abs(estimate.log_z - 3.6541) < 0.02)
        True True
    """
    meshes.check_mesh(mesh)
    data_seed, annealing_seed = random.spawn(random.seed_from(key), 2)
    params = check_params(params)
    num_sweeps = budget.check_sweeps(num_sweeps)
    dataset = leads.check_data(params, data, sample_weight, observed)

    model = meshes.from_first_host(mesh, (annealing_seed, params, dataset), recentre(params))
    examples = leads.draw_examples(data_seed, dataset, model, budget.count_data_rows(num_sweeps))
    model_leads = leads.for_whole_model(model.params, examples)
    effort = Effort(num_sweeps=num_sweeps, mesh=mesh, progress=progress)
    run, _ = anneal_centred(annealing_seed, model.params, model_leads, effort)
    return diagnose(run, model.offset, float(num_sweeps), examples is not None)
