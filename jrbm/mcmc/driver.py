"""The annealing of one centred RBM, which every public estimate calls."""

import dataclasses
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jrbm.mcmc import orientation, tempered
from jrbm.mcmc.annealing.annealer import Annealer
from jrbm.mcmc.annealing.diagnostics import Run
from jrbm.mcmc.annealing.population import draw_samples
from jrbm.mcmc.budget import divide_budget
from jrbm.mcmc.gradients import with_gradient
from jrbm.mcmc.leads import Leads
from jrbm.mcmc.long_run import make_long_run
from jrbm.model.rbm import RBM
from jrbm.runtime import checks, meshes, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.loops import Progress


@dataclasses.dataclass(frozen=True, kw_only=True)
class Effort:
    """What is asked of one model's annealing.

    Attributes:
        num_sweeps: The budget of all chains together.
        num_samples: How many samples to draw, which may be none.
        mesh: The devices that share the chains, or None.
        progress: Whether to show a bar, as in `Progress`.
    """

    num_sweeps: int
    num_samples: int = 0
    mesh: Mesh | None = None
    progress: bool | None = False


class Draws(NamedTuple):
    """Samples of equal weight: their visible features, and the number of each one's family."""

    visible: Array
    families: Array


class Outcome(NamedTuple):
    """What annealing gives.

    Attributes:
        run: The long run, for `diagnose`. Its forward weights have the gradient of log Z.
        draws: The samples, or None if none were asked for.
    """

    run: Run
    draws: Draws | None


def anneal_centred(seed: Array, params: RBM, leads: Leads | None, effort: Effort) -> Outcome:
    """Anneals to the `params` of a `CentredModel`."""
    annealed = tempered.as_constant(orientation.oriented(params))
    budget = divide_budget(effort.num_sweeps, annealed, leads is not None, effort.num_samples)
    draws = None
    with Progress("Annealing", budget.total_sweeps, effort.progress) as bar:
        annealer = Annealer(seed, bar, effort.mesh)
        long_run = make_long_run(annealer, annealed, budget, leads)
        if effort.num_samples:
            particles, rows = draw_samples(
                annealer,
                long_run.path,
                long_run.schedule,
                long_run.particles,
                num_reverse=budget.num_reverse,
                num_steps=budget.settling_steps,
                num_samples=effort.num_samples,
            )
            all_draws = Draws(orientation.visible_of(params, particles.state), particles.families)
            draws = jax.tree.map(lambda field: xp.rows_at(field, rows), all_draws)

    v = orientation.visible_of(params, long_run.particles.state)[budget.num_reverse :]
    run, v, draws = meshes.from_first_host(effort.mesh, None, (long_run.summary, v, draws))
    forward = checks.nan_unless(leads is None or leads.valid, with_gradient(run.forward, params, v))
    return Outcome(run._replace(forward=forward), draws)
