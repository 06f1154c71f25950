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
    """The function `Σ over edges of couplings·(s·s' - favoured_products) + fields·(s - favoured)`.

    That is `-β·E(s)`, less a constant. A state pays only for the fields and edges that it goes
    against, so the others, however large, round no difference between likely states away.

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
    def coefficients(self) -> Array:
        """The couplings and then the fields, in one vector."""
        return xp.append(self.couplings, self.fields)

    @property
    def favoured(self) -> Array:
        """The value that each spin's field favours."""
        return self.favoured_by(self.fields)

    @property
    def favoured_products(self) -> Array:
        """The value of `s·s'` that each edge's coupling favours."""
        # A product takes the same two values as a spin does.
        return self.favoured_by(self.couplings)

    def favoured_by(self, coefficients: Array) -> Array:
        """Returns the higher value where a coefficient is positive, and the lower one elsewhere."""
        lower, higher = np.array(self.values, coefficients.dtype)
        return xp.where(coefficients > 0, higher, lower)

    @property
    def left_out(self) -> Array:
        """What all fields and edges would add to `-β·E` if each had its favoured value."""
        return dot(self.fields, self.favoured) + dot(self.couplings, self.favoured_products)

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
        of_edges = self.coupling_terms(states, self.favoured_products)
        return of_edges + dot(states - self.favoured[None], self.fields)

    def relative_to(self, origin: Array, states: Array) -> Array:
        """Returns its value for each row of states, less that for one other state."""
        first, second = self.edges.T
        of_edges = self.coupling_terms(states, origin[first] * origin[second])
        return of_edges + dot(states - origin[None], self.fields)

    def coupling_terms(self, states: Array, origins: Array) -> Array:
        """Returns `Σ over edges of couplings·(s·s' - origins)`, for each row of states."""
        first, second = self.edges.T

        def of_batch(batch: Array) -> Array:
            products = batch[:, first] * batch[:, second]
            # A sum adds in a tree, and so rounds less than a matrix product over many edges.
            return ((products - origins[None]) * self.couplings[None]).sum(1)

        if not xp.is_host(self, states):
            return of_batch(states)
        batch_size = max(1, _TERMS_AT_ONCE // max(1, len(first)))
        terms = np.empty(len(states))
        for start in range(0, len(states), batch_size):
            terms[start : start + batch_size] = of_batch(states[start : start + batch_size])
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
    if xp.is_host(is_finite) and not is_finite:
        raise ValueError(
            f"At beta = {beta:g}, the couplings or fields overflow float64. Use a smaller beta, or "
            "for ground states, lowest."
        )
    scaled = dataclasses.replace(
        log_weight, couplings=couplings, fields=nan_unless(is_finite, fields)
    )
    return scaled, scaled.left_out - beta * offset.astype(dtype)
