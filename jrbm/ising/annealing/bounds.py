"""Values that log Z must exceed. An estimate below one of them has missed a mode.

Chains that all freeze agree with each other, so their spread shows no such miss. These bounds rest
on states alone, whichever run found them. Both are relative to a reference state's log weight.
"""

import numpy as np

from jrbm.ising.sweeps.form import SpinForm
from jrbm.mcmc.annealing.diagnostics import log_total_of_distinct
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit

_MEAN_FIELD_STEPS = 12
# The bound from distinct states takes the best of them that hold so many spins, or so many states.
_MAX_SPINS = 2**21
_MIN_STATES = 16


@host_or_jit
def from_states(states: Array, log_weights: Array) -> Array:
    """Returns the log of the summed weight of the best distinct rows of `states`."""
    count = min(len(states), max(_MIN_STATES, _MAX_SPINS // states.shape[1]))
    best = xp.top_k(log_weights, count)
    return log_total_of_distinct(xp.rows_at(states, best), xp.rows_at(log_weights, best))


@host_or_jit
def from_mean_field(form: SpinForm, reference: Array) -> Array:
    """Returns the mean log weight plus the entropy of independent spins near the reference.

    That is a bound whatever their means are. Half steps toward `tanh(local field)` tighten it.
    """
    reference = reference.astype(form.fields.dtype)

    def step(_: Array, means: Array) -> Array:
        return (means + xp.tanh(form.local_fields(means))) / 2

    means = xp.loop(0, _MEAN_FIELD_STEPS, step, reference)
    first, second = form.edges.T
    changes = means[first] * means[second] - reference[first] * reference[second]
    log_weight = (form.couplings * changes).sum() + (form.fields * (means - reference)).sum()
    chances = xp.stack([1 + means, 1 - means]) / 2
    entropy = -(chances * xp.log(xp.maximum(chances, np.finfo(means.dtype).tiny))).sum()
    return log_weight + entropy
