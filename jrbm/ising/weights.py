"""An Ising model at one temperature, in the form that its solvers take."""

import dataclasses

import jax
import numpy as np

from jrbm.ising import inputs
from jrbm.ising.model import Ising, working_dtype
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array, ArrayLike
from jrbm.runtime.checks import nan_unless
from jrbm.runtime.compiling import host_or_jit
from jrbm.runtime.maths import dot
from jrbm.runtime.trees import register_leaves

# NumPy scores as many states at once as have so many terms.
_TERMS_AT_ONCE = 2**20


@register_leaves("couplings", "fields")
@dataclasses.dataclass(frozen=True, eq=False)
class LogWeight:
    """The function `Σ over edges of couplings·s·s' + fields·(s - favoured)`.

    That is `-β·E(s)`, less a constant. Leaving the constant out keeps a huge offset or field from
    rounding the differences between likely states away.

    Attributes:
        couplings: The model's times β. They are float64 in NumPy, unless anything is traced.
        fields: Likewise.
        edges: As in the model.
        values: The two values of a spin, the lower first.
        result_dtype: The model's working dtype.
    """

    couplings: Array
    fields: Array
    edges: np.ndarray
    values: tuple[int, int]
    result_dtype: np.dtype

    @property
    def favoured(self) -> Array:
        """The value that each spin's field favours."""
        lower, higher = np.array(self.values, self.fields.dtype)
        return xp.where(self.fields > 0, higher, lower)

    def in_one_dtype_with(self, array: Array) -> tuple["LogWeight", Array]:
        """Returns itself and `array`: as they are in NumPy, or else in the working dtype."""
        if xp.is_host(self, array):
            return self, array
        return jax.tree.map(lambda leaf: leaf.astype(self.result_dtype), (self, array))

    def matrix(self) -> Array:
        """Returns the couplings as a symmetric matrix."""
        zeros = xp.zeros_like(self.couplings, shape=(len(self.fields), len(self.fields)))
        half = xp.put(zeros, (self.edges[:, 0], self.edges[:, 1]), self.couplings)
        return half + half.T

    def of_states(self, states: Array) -> Array:
        """Returns its value for each row of a matrix of states."""
        return self.coupling_terms(states) + dot(states - self.favoured[None], self.fields)

    def coupling_terms(self, states: Array) -> Array:
        """Returns the sum over the edges alone, for each row of a matrix of states."""
        first, second = self.edges.T
        if not xp.is_host(self, states):
            return dot(states[:, first] * states[:, second], self.couplings)
        batch_size = max(1, _TERMS_AT_ONCE // max(1, len(first)))
        terms = np.empty(len(states))
        for start in range(0, len(states), batch_size):
            batch = states[start : start + batch_size]
            terms[start : start + batch_size] = dot(
                batch[:, first] * batch[:, second], self.couplings
            )
        return terms


def at_temperature(model: Ising, beta: ArrayLike) -> tuple[LogWeight, Array]:
    """Returns a checked model's `LogWeight` at `beta`, and the constant that makes it `-β·E`."""
    if np.ndim(beta) != 0:
        raise ValueError(
            f"beta has shape {np.shape(beta)}, but must be one number. For several, use jax.vmap."
        )
    if isinstance(beta, float | np.floating) and not np.isfinite(beta):
        raise ValueError(f"beta is {beta}, but must be finite. For ground states, use lowest.")
    log_weight = LogWeight(
        model.couplings, model.fields, model.edges, model.values, working_dtype(model)
    )
    return _times_beta(log_weight, model.offset, inputs.as_floats(beta, "beta"))


@host_or_jit
def _times_beta(log_weight: LogWeight, offset: Array, beta: Array) -> tuple[LogWeight, Array]:
    dtype = np.float64 if xp.is_host(log_weight, offset, beta) else log_weight.result_dtype
    beta = beta.astype(dtype)
    couplings = beta * log_weight.couplings.astype(dtype)
    fields = beta * log_weight.fields.astype(dtype)
    is_finite = xp.isfinite(couplings).all() & xp.isfinite(fields).all() & xp.isfinite(offset)
    scaled = dataclasses.replace(
        log_weight, couplings=couplings, fields=nan_unless(is_finite, fields)
    )
    return scaled, dot(scaled.fields, scaled.favoured) - beta * offset.astype(dtype)
