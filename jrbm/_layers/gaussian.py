"""Columns that hold real numbers."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm._base import (
    AnyArray,
    add_bias,
    as_array,
    checks,
    loop,
    per_row,
    random,
    register_leaves,
    softplus,
)
from jrbm._layers.layer import MOST_SIZE, Layer, Recentring

_LOG_ROOT_TAU = math.log(math.tau) / 2
# Of a column's deviation. Repeated values would draw its scale to 0, and the density to infinity.
_LEAST_SCALE = 0.05
# A conditional that needs more, for weights whose absolute sum is about as large, is NaN.
_MOST_NODES = 2**17


@register_leaves("loc", "log_scale")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Gaussian(Layer):
    """Columns that hold real numbers. A column's feature is `(v - loc) / scale`.

    Given `h`, a column is normal, with mean `loc + scale·(b + W·h)` and deviation `scale`. So
    `log_marginal` is a density in the data's own units, and log Z depends on neither parameter.

    Attributes:
        num_columns: The number of columns.
        loc: One for each column, and 0 by default.
        log_scale: The same. Both are leaves, which `init` fits to its data and `fit` learns.

    Example:
        >>> import math, jrbm
        >>> layer = jrbm.Gaussian(1, loc=[1], log_scale=[math.log(2)])
        >>> print(f"{jrbm.log_marginal(jrbm.RBM([[0.75]], [0], [-0.125], layer), [3]):.4f}")
        -1.8327
    """

    num_columns: int
    _: dataclasses.KW_ONLY
    loc: Any = None
    log_scale: Any = None

    def __post_init__(self) -> None:
        count = vars(self)["num_columns"] = checks.check_count(
            self.num_columns, "num_columns", maximum=MOST_SIZE
        )
        for name in ("loc", "log_scale"):
            value = getattr(self, name)
            if value is None:
                vars(self)[name] = np.zeros(count, np.float32)
            elif isinstance(value, int | float) and not isinstance(value, bool):
                vars(self)[name] = jnp.full(count, value, float)
            elif isinstance(value, list | tuple) or hasattr(value, "to_numpy"):
                vars(self)[name] = jnp.asarray(as_array(value, name), float)

    def __repr__(self) -> str:
        return f"Gaussian({self.num_columns})"

    @property
    def sizes(self) -> np.ndarray:
        return np.full(self.num_columns, np.inf)

    def resized(self, num_columns: int) -> "Gaussian":
        return Gaussian(num_columns)

    def is_valid(self, v: AnyArray) -> Any:
        wide: Any = v.astype(np.float64 if isinstance(v, np.ndarray) else float)
        return abs(wide) <= jnp.finfo(jnp.result_type(self.loc)).max

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        return (
            f"holds {bad:.8g}, but must hold numbers that are finite in "
            f"{jnp.result_type(self.loc)}. Mark a missing value with observed=, or in a file "
            "with an empty cell."
        )

    def features(self, v: jax.Array) -> jax.Array:
        return add_bias(v, -self.loc) * per_row(jnp.exp(-self.log_scale), v)

    def states(self, features: jax.Array) -> jax.Array:
        return add_bias(features * per_row(jnp.exp(self.log_scale), features), self.loc)

    def in_data_units(self, means: jax.Array) -> jax.Array:
        return self.states(means)

    def base(self, features: jax.Array) -> jax.Array:
        return -add_bias(jnp.square(features) / 2, self.log_scale + _LOG_ROOT_TAU)

    def normaliser(self, inputs: jax.Array) -> jax.Array:
        return jnp.square(inputs) / 2

    def normaliser_change(self, before: jax.Array, after: jax.Array) -> jax.Array:
        return (after - before) * (after + before) / 2

    def mean(self, inputs: jax.Array) -> jax.Array:
        return inputs

    def mode(self, inputs: jax.Array) -> jax.Array:
        return inputs

    def peak(self, inputs: jax.Array) -> jax.Array:
        return self.normaliser(inputs)

    def mean_base(self, shift: Any, stretch: Any, means: jax.Array, products: Any) -> jax.Array:
        return self.base(shift) - stretch * (shift * means + stretch * (1 + products) / 2)

    def variance(self, means: jax.Array, of_means: jax.Array) -> jax.Array:
        return 1 + of_means

    def draw(self, seeds: jax.Array, inputs: jax.Array) -> jax.Array:
        return lax.stop_gradient(inputs) + random.normal(seeds, inputs.shape[-1], inputs.dtype)

    def entropy(self, inputs: jax.Array) -> jax.Array:
        return -jnp.square(inputs) / 2

    def inputs_for(self, means: jax.Array, margin: float) -> jax.Array:
        return means

    def attainable(self, inputs: jax.Array, lowest: jax.Array, highest: jax.Array) -> jax.Array:
        return jnp.clip(inputs, lowest, highest)

    def log_conditionals(
        self, features: jax.Array, weights: jax.Array, bias: jax.Array, inputs: jax.Array
    ) -> jax.Array:
        z, bias = jnp.broadcast_arrays(features[..., 0], bias[..., 0])
        return -_log_integral(z, bias, *jnp.broadcast_arrays(weights[..., 0, :], inputs))

    def conditional_means(
        self, features: jax.Array, weights: jax.Array, bias: jax.Array, inputs: jax.Array
    ) -> jax.Array:
        def total(bias: jax.Array) -> jax.Array:
            return self.log_conditionals(zeros, weights, bias, without).sum()

        zeros, without = jnp.zeros_like(features), inputs - features * weights[..., 0, :]
        return -jax.grad(total)(bias + zeros)

    def recentre(self, bias: jax.Array, push: jax.Array, lowest: jax.Array) -> Recentring:
        bias, zeros = bias + push, jnp.zeros_like(bias)
        return Recentring(bias, zeros + 1, zeros, self.normaliser(bias).sum())

    def mean_bounds(self, lowest: jax.Array, highest: jax.Array) -> tuple[Any, Any]:
        return lowest, highest

    def blank_bias(self) -> np.ndarray:
        return np.zeros(self.num_columns)

    def standardised(self, mean: jax.Array, deviation: jax.Array) -> "Gaussian":
        # A constant column shows its units only in its size.
        log_scale = jnp.log(
            jnp.where(deviation == 0, jnp.where(mean == 0, 1, abs(mean)), deviation)
        )
        return Gaussian(self.num_columns, loc=mean, log_scale=log_scale)

    def held_up(self, before: "Gaussian", origin: "Gaussian") -> "Gaussian":
        floor = jnp.minimum(before.log_scale, origin.log_scale + math.log(_LEAST_SCALE))
        return dataclasses.replace(self, log_scale=jnp.maximum(self.log_scale, floor))

    def relative_to(self, origin: "Gaussian") -> "Gaussian":
        log_scale = self.log_scale - origin.log_scale
        return Gaussian(self.num_columns, loc=origin.features(self.loc), log_scale=log_scale)

    def absolute_from(self, origin: "Gaussian") -> "Gaussian":
        log_scale = self.log_scale + origin.log_scale
        return Gaussian(self.num_columns, loc=origin.states(self.loc), log_scale=log_scale)


def _log_term(
    node: jax.Array, z: jax.Array, bias: jax.Array, weights: jax.Array, inputs: jax.Array
) -> jax.Array:
    """A standard normal's log density, plus the gain in log weight from moving `z` to `node`."""
    gains = softplus(inputs + (node - z)[..., None] * weights) - softplus(inputs)
    return (node - z) * bias + gains.sum(-1) - jnp.square(node) / 2 - _LOG_ROOT_TAU


def _over_nodes(add: Callable[..., Any], start: Any, bias: jax.Array, weights: jax.Array) -> Any:
    """Folds `add(total, node, log of the spacing)` over a grid that integrates `_log_term` exactly.

    The integrand is a mixture of unit normals, one for each hidden state. An even grid sums every
    one of them to within `exp(-2π² / spacing²)`, so that is set below the rounding error.
    """
    digits = 3 - math.log(jnp.finfo(bias.dtype).eps)
    spacing, tail = math.pi * math.sqrt(2 / digits), math.sqrt(2 * digits)
    bias, weights = lax.stop_gradient((bias, weights))
    needed = (jnp.abs(weights).sum(-1) + 2 * tail) / spacing + 2
    first = jnp.where(needed < _MOST_NODES, bias + jnp.minimum(weights, 0).sum(-1) - tail, jnp.nan)
    count = jnp.where(needed < _MOST_NODES, needed, 1).max(initial=0).astype(np.int32)

    def step(index: jax.Array, total: Any) -> Any:
        return add(total, first + spacing * index.astype(first.dtype), math.log(spacing))

    return loop(np.int32(0), count, step, start)


@jax.custom_jvp
def _log_integral(*terms: jax.Array) -> jax.Array:
    def add(total: jax.Array, node: jax.Array, log_spacing: float) -> jax.Array:
        return jnp.logaddexp(total, _log_term(node, *terms) + log_spacing)

    return _over_nodes(add, jnp.full_like(terms[0], -jnp.inf), *terms[1:3])


@_log_integral.defjvp
def _log_integral_jvp(terms: tuple[jax.Array, ...], changes: tuple[jax.Array, ...]) -> Any:
    # A loop whose length depends on the weights cannot be run in reverse.
    value = _log_integral(*terms)

    def add(slopes: Any, node: jax.Array, log_spacing: float) -> Any:
        logs, pull_back = jax.vjp(partial(_log_term, node), *terms)
        share = jnp.exp(logs + log_spacing - value)
        return jax.tree.map(jnp.add, slopes, (share, *pull_back(share)))

    total, *slopes = _over_nodes(add, jax.tree.map(jnp.zeros_like, (value, *terms)), *terms[1:3])
    z, bias, weights, inputs = map(jnp.multiply, slopes, changes)
    return value, (z + bias + (weights + inputs).sum(-1)) / total
