"""An estimate of log Z at any size, with an error bar and a verdict."""

import jax
from jax.sharding import Mesh

from jrbm.mcmc import orientation, tempered
from jrbm.mcmc.annealing.annealer import Annealer
from jrbm.mcmc.annealing.diagnostics import Estimate, diagnose
from jrbm.mcmc.budget import MAX_SWEEPS, MIN_SWEEPS, count_data_rows, divide_budget
from jrbm.mcmc.gradients import with_gradient
from jrbm.mcmc.long_run import make_long_run
from jrbm.model.centring import recentre
from jrbm.model.checks import check_params
from jrbm.model.data import check_optional_dataset
from jrbm.model.rbm import RBM
from jrbm.runtime import meshes, random
from jrbm.runtime.arrays import ArrayLike
from jrbm.runtime.checks import check_count, nan_unless
from jrbm.runtime.loops import Progress
from jrbm.runtime.public import public_function


@public_function
def estimate_log_partition(
    key: jax.Array,
    params: RBM,
    *,
    data: ArrayLike | None = None,
    num_sweeps: int = 1_000_000,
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
        observed: A mask that is False at the holes of `data`.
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
    num_sweeps = check_count(num_sweeps, "num_sweeps", minimum=MIN_SWEEPS, maximum=MAX_SWEEPS)
    dataset = check_optional_dataset(params, data, sample_weight, observed)
    has_data = dataset is not None

    inputs = (annealing_seed, params, dataset)
    model = meshes.from_first_host(mesh, inputs, recentre(params))
    annealed = tempered.as_constant(orientation.oriented(model.params))
    budget = divide_budget(num_sweeps, annealed, has_data)
    leads = None
    if dataset is not None:
        leads = orientation.leads_from_data(data_seed, dataset, model, count_data_rows(num_sweeps))

    with Progress("Annealing", budget.total_sweeps, progress) as bar:
        long_run = make_long_run(Annealer(annealing_seed, bar, mesh), annealed, budget, leads)
    v = orientation.visible_of(model.params, long_run.particles.state)[budget.num_reverse :]
    run, v = meshes.from_first_host(mesh, None, (long_run.summary, v))

    forward = with_gradient(run.forward, model.params, v)
    if dataset is not None:
        forward = nan_unless(dataset.valid, forward)
    return diagnose(run._replace(forward=forward), model.offset, float(num_sweeps), has_data)
