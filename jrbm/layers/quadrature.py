"""The distribution of one Gaussian column given the others, by integration on an even grid.

If the column's feature moves from its value `z` to `t`, the row has the weight

    f(t) = exp(-t²/2 + (t - z)·b + Σ [normaliser(x + (t - z)·w) - normaliser(x)])

up to a constant, where `x` are the hidden inputs. So `p(z | the others) = f(z) / ∫ f`. The integral
has no closed form short of a sum over all hidden states. But `f` is a mixture of unit normals, one
for each hidden state, and an even grid sums every one of them to within `exp(-2π² / spacing²)`.
With that below the rounding error, the grid is exact.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jrbm.layers.base import Layer
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array

Sums = TypeVar("Sums")

# A column that needs more nodes gives NaN. Its weights have an absolute sum that is about as large.
_MAX_NODES = 2**17
# The grid's errors are this many nats below the rounding error.
_SAFETY = 3


class Integrand(NamedTuple):
    """The terms of `f`, for any number of columns. All have the same leading axes.

    Attributes:
        value: `z`, shaped `(...)`.
        weights: `w`, shaped `(..., hidden features)`.
        bias: `b`, shaped `(...)`.
        hidden_inputs: `x`, shaped `(..., hidden features)`.
    """

    value: Array
    weights: Array
    bias: Array
    hidden_inputs: Array


def _log_f(hidden: Layer, node: Array, integrand: Integrand) -> Array:
    move = node - integrand.value
    gain = hidden.gain(integrand.hidden_inputs, move[..., None] * integrand.weights)
    return move * integrand.bias - xp.square(node) / 2 + gain


class _Grid(NamedTuple):
    """Evenly spaced nodes. Each column has its own `first` one, and all share the rest."""

    first: Array
    spacing: float
    num_nodes: Array

    def fold(self, add_node: Callable[[Array, Sums], Sums], sums: Sums) -> Sums:
        """Applies `sums = add_node(node, sums)` for each node in turn."""

        def step(index: Array, sums: Sums) -> Sums:
            return add_node(self.first + self.spacing * index.astype(self.first.dtype), sums)

        return xp.loop(np.int32(0), self.num_nodes, step, sums)


def _grid_for(integrand: Integrand) -> _Grid:
    """Returns a grid that covers every normal in the mixture, with its tails."""
    weights = xp.stop_gradient(integrand.weights)
    bias = xp.stop_gradient(integrand.bias)
    nats = _SAFETY - math.log(np.finfo(bias.dtype).eps)
    spacing = math.pi * math.sqrt(2 / nats)
    tail = math.sqrt(2 * nats)
    # The normals are centred on b + w·h, and each feature of h is 0 or 1.
    first = bias + xp.minimum(weights, 0).sum(-1) - tail
    num_nodes = (xp.abs(weights).sum(-1) + 2 * tail) / spacing + 2
    is_feasible = num_nodes < _MAX_NODES
    return _Grid(
        first=xp.where(is_feasible, first, np.nan),
        spacing=spacing,
        num_nodes=xp.where(is_feasible, num_nodes, 1).max(initial=0).astype(np.int32),
    )


@partial(xp.custom_jvp, nondiff_argnums=(0,))
def integrate(hidden: Layer, integrand: Integrand) -> tuple[Array, Array]:
    """Returns `log ∫ f` and the mean of `t` under `f`, each shaped `(...)`."""
    grid = _grid_for(integrand)

    def add_node(node: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        log_integral, mean = sums
        log_term = _log_f(hidden, node, integrand) + math.log(grid.spacing)
        log_integral = xp.logaddexp(log_integral, log_term)
        return log_integral, mean + xp.exp(log_term - log_integral) * (node - mean)

    empty = xp.full_like(integrand.value, -np.inf), xp.zeros_like(integrand.value)
    return grid.fold(add_node, empty)


@integrate.defjvp
def _integrate_jvp(
    hidden: Layer, primals: tuple[Integrand], tangents: tuple[Integrand]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """JAX cannot reverse a loop whose length depends on the weights, so a second pass sums slopes.

    Under `f`, the slope of `log ∫ f` is the mean of `∇ log f`, and the slope of the mean of `t` is
    the mean of `(t - mean)·∇ log f`.
    """
    (integrand,) = primals
    (change,) = tangents
    log_integral, mean = integrate(hidden, integrand)
    grid = _grid_for(integrand)

    def add_node(
        node: Array, sums: tuple[Array, Integrand, Integrand]
    ) -> tuple[Array, Integrand, Integrand]:
        log_f, pull_back = jax.vjp(partial(_log_f, hidden, node), integrand)
        share = xp.exp(log_f + math.log(grid.spacing) - log_integral)
        (log_slopes,) = pull_back(share)
        (mean_slopes,) = pull_back(share * (node - mean))
        return jax.tree.map(xp.add, sums, (share, log_slopes, mean_slopes))

    zeros = jax.tree.map(xp.zeros_like, (log_integral, integrand, integrand))
    # The shares add up to 1 but for rounding, which dividing by their total removes.
    total, log_slopes, mean_slopes = grid.fold(add_node, zeros)
    changes = _along(log_slopes, change) / total, _along(mean_slopes, change) / total
    return (log_integral, mean), changes


def _along(slopes: Integrand, change: Integrand) -> Array:
    """Returns each column's inner product of its slopes with a change in its terms."""
    by_hidden = slopes.weights * change.weights + slopes.hidden_inputs * change.hidden_inputs
    return slopes.value * change.value + slopes.bias * change.bias + by_hidden.sum(-1)
