"""Ising models and QUBOs, with exact answers on dense and sparse graphs.

    E(s) = offset - Σ over edges of J·s·s' - fields·s        p(s) = exp(-β·E(s)) / Z

A small model is summed over all its states, and a sparse one along its graph, whichever is quicker.
"""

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
    "LowestStates",
    "covariance",
    "degeneracy",
    "energy",
    "entropy",
    "from_dimod",
    "from_qubo",
    "log_partition",
    "log_prob",
    "lowest",
    "means",
    "sample",
]
