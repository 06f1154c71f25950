"""Annealing for one row with holes. Given its known columns, a row is a smaller RBM.

exact/rows.py builds that model for each row of a table, and takes the rows through in batches.
"""

import dataclasses
from typing import NamedTuple

from jrbm.exact.capacity import Annealing
from jrbm.exact.conditioning import ConditionedModel
from jrbm.exact.enumeration.solver import EnumerationSolver
from jrbm.mcmc import budget, leads
from jrbm.mcmc.annealing.diagnostics import Run
from jrbm.mcmc.driver import Draws, Effort, anneal_centred
from jrbm.model.centring import recentre
from jrbm.runtime.arrays import Array


class RowOutcome(NamedTuple):
    """What annealing gives for one row.

    Attributes:
        run: The long run, for `diagnose`.
        offset: What its log weights lack of the known columns' log weight.
        draws: Any samples. Their features are those of the row's holes.
    """

    run: Run
    offset: Array
    draws: Draws | None


def describe_annealing(effort: Effort, max_units: int | None) -> Annealing:
    """Returns what the batching of rows needs to know. `max_units` is as in `Annealing`."""
    num_chains = budget.count_final_chains(effort.num_sweeps, effort.num_samples)
    return Annealing(effort.num_sweeps, num_chains, max_units)


def anneal_row(
    conditioned: ConditionedModel, examples: leads.Examples | None, effort: Effort
) -> RowOutcome:
    """Anneals to what is left of a model, given one row."""
    assert conditioned.seed is not None
    assert isinstance(conditioned.solver, EnumerationSolver)
    # The known columns may have made a hidden bias huge.
    rest = recentre(conditioned.solver.params)
    # Devices share either the rows, or each row's chains. The solver's options say which.
    effort = dataclasses.replace(effort, mesh=conditioned.solver.options.mesh)
    row_leads = leads.for_holes(rest, examples)
    run, draws = anneal_centred(conditioned.seed, rest.params, row_leads, effort)
    if draws is not None:
        draws = draws._replace(visible=rest.visible.from_centred(draws.visible))
    return RowOutcome(run, conditioned.known_log_weight + rest.offset, draws)
