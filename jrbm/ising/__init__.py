"""Ising models and QUBOs, with exact answers where they can be had, and estimates at any size.

    E(s) = offset - Σ over edges of J·s·s' - fields·s        p(s) = exp(-β·E(s)) / Z

A small model is summed over all its states, and a sparse one along its graph, whichever is quicker.
Any other is annealed.
"""

from jrbm.ising.annealing.lowest import estimate_lowest
from jrbm.ising.annealing.thermal import anneal
from jrbm.ising.fitting.fit import IsingFit, fit
from jrbm.ising.fixing import fix_spins
from jrbm.ising.model import Ising, from_dimod, from_qubo
from jrbm.ising.questions import (
    LowestStates,
    covariance,
    degeneracy,
    energy,
    entropy,
    log_partition,
    log_prob,
    lowest,
    means,
    sample,
)

__all__ = [
    "Ising",
    "IsingFit",
    "LowestStates",
    "anneal",
    "covariance",
    "degeneracy",
    "energy",
    "entropy",
    "estimate_lowest",
    "fit",
    "fix_spins",
    "from_dimod",
    "from_qubo",
    "log_partition",
    "log_prob",
    "lowest",
    "means",
    "sample",
]
