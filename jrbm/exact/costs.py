"""The choice between listing a model's states and eliminating its variables along a graph.

RBMs and Ising models both ask here. Time is counted in entries of elimination's tables.
"""

import math

import numpy as np

from jrbm.exact.elimination.plan import Plan, is_within
from jrbm.exact.enumeration.tiles import MAX_UNITS
from jrbm.runtime import machine

# Where the states could be listed instead, elimination needs room for so many of its widest tables.
_TABLES_TO_FIT = 64


def time_to_list(bits: float, entries_per_state: float, max_units: int) -> float:
    """Returns the time to list `2**bits` states, or infinity if `max_units` forbids that."""
    if bits > min(max_units, MAX_UNITS):
        return math.inf
    return entries_per_state * 2**bits


def should_eliminate(plan: Plan, time_to_beat: float, max_units: int) -> bool:
    """Whether elimination by a `plan` is allowed, and is the only way or the quicker one."""
    if not is_within(plan, max_units):
        return False
    if time_to_beat == math.inf:
        return True
    num_bytes = _TABLES_TO_FIT * np.dtype(np.float64).itemsize << plan.width
    return plan.terms < time_to_beat and num_bytes < machine.memory_size()
