"""What every solver can answer. `solver.py` chooses which one a model gets."""

from typing import NamedTuple, Protocol

import jax

from jrbm.exact.options import LayerName
from jrbm.model.rbm import RBM
from jrbm.runtime.arrays import Array
from jrbm.runtime.compiling import host_or_jit


class Draws(NamedTuple):
    """Independent draws of one layer, from which the other can be drawn in one step.

    Attributes:
        layer: Which layer they are of.
        states: Shaped `(draws, columns)`.
    """

    layer: LayerName
    states: Array


class BestStates(NamedTuple):
    """The likeliest states, best first.

    Attributes:
        scores: Their log weights, less each layer's `base(0)`. Past the last state they are -inf.
        visible: Their visible features, shaped `(k, features)`.
        hidden: Their hidden features, likewise.
    """

    scores: Array
    visible: Array
    hidden: Array


class Solver(Protocol):
    """Exact sums over one model. It is a pytree, whose leaves are those of the model."""

    @property
    def params(self) -> RBM:
        """The model. It is checked and centred, and its layers are in standard units."""

    def log_z(self) -> Array:
        """Returns log Z, with derivatives of any order. `DirectSolver` has the plainest form."""

    def log_z_and_gradient(self) -> tuple[Array, RBM]:
        """Returns log Z and its gradient, which holds the means of `v·hᵀ`, `v` and `h`."""

    def log_z_and_derivative(self, direction: RBM) -> tuple[Array, Array]:
        """Returns log Z and its derivative along `direction`, which is shaped as `params`."""

    def covariance(self) -> Array:
        """Returns the covariance of the visible features, shaped `(features, features)`."""

    def draw(self, seeds: Array) -> Draws:
        """Returns one exact draw for each seed. `seeds` is shaped `(draws, 2)`."""

    def top_k(self, k: int) -> BestStates:
        """Returns the `k` likeliest joint states. They have no gradient."""


@host_or_jit
def inner_product(gradient: object, direction: object) -> Array:
    """Returns the inner product of two pytrees whose leaves have the same shapes."""
    pairs = zip(jax.tree.leaves(gradient), jax.tree.leaves(direction), strict=True)
    first, *others = [(of_gradient * change).sum() for of_gradient, change in pairs]
    return sum(others, start=first)
