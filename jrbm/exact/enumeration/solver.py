"""The solver that lists every state of one layer, and sums the other out in closed form.

Below this file the listed layer is always called the hidden one. If the visible layer has fewer
states, the model's layers are swapped on the way in, and the results on the way out.
"""

import dataclasses
import math

import jax
import numpy as np
from jax.tree_util import Partial

from jrbm.exact.enumeration import averages, draws, log_ratios, ranking, sums
from jrbm.exact.interface import BestStates, Draws, inner_product
from jrbm.exact.options import Options
from jrbm.layers import standardisation
from jrbm.layers.base import Layer
from jrbm.layers.gaussian import Gaussian
from jrbm.model.centring import with_finite_biases
from jrbm.model.energies import visible_input
from jrbm.model.rbm import RBM, prefers_visible, swap_layers
from jrbm.runtime import xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import dot
from jrbm.runtime.trees import static_partial

# NumPy takes as long for so many multiply-adds in a large product as for one exponential.
_PRODUCTS_PER_TERM = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EnumerationSolver:
    """A `Solver`, which can also average any function over the layer that it lists."""

    params: RBM
    options: Options

    @property
    def lists_visible(self) -> bool:
        if self.options.listed is None:
            return prefers_visible(self.params)
        return self.options.listed == "visible"

    @property
    def listed_layer(self) -> Layer:
        return self.params.layer if self.lists_visible else self.params.hidden_layer

    def swap_if_visible_is_listed(self, params: RBM) -> RBM:
        """Leads a model, or a gradient, into the order in which the sums take it, or back."""
        return swap_layers(params) if self.lists_visible else params

    def with_listed_as_hidden(self) -> RBM:
        """Returns the model as the sums take it: with finite biases, and `h` to be listed."""
        return self.swap_if_visible_is_listed(with_finite_biases(self.params))

    def log_z(self) -> Array:
        return sums.log_z(self.with_listed_as_hidden(), self.options)

    def log_z_and_gradient(self) -> tuple[Array, RBM]:
        log_z, gradient = sums.log_z_and_gradient(self.with_listed_as_hidden(), self.options)
        assert isinstance(gradient, RBM)
        return log_z, self.swap_if_visible_is_listed(gradient)

    def log_z_and_derivative(self, direction: RBM) -> tuple[Array, Array]:
        model = self.with_listed_as_hidden()
        if model.layer.layout.is_linear:
            # The quadratic kernel's whole gradient costs no more than one derivative.
            log_z, gradient = self.log_z_and_gradient()
            return log_z, inner_product(gradient, direction)
        return sums.log_z_and_derivative(
            model, self.options, self.swap_if_visible_is_listed(direction)
        )

    def draw(self, seeds: Array) -> Draws:
        states = draws.draw_hidden(self.with_listed_as_hidden(), self.options, seeds)
        return Draws("visible" if self.lists_visible else "hidden", states)

    def top_k(self, k: int) -> BestStates:
        model = xp.stop_gradient(self.with_listed_as_hidden())
        return self._in_own_order(ranking.best_joint_states(model, self.options, k))

    def top_k_of_listed_layer(self, k: int) -> BestStates:
        """Returns the listed layer's `k` likeliest states, each with the other layer's mode."""
        model = xp.stop_gradient(self.with_listed_as_hidden())
        return self._in_own_order(ranking.best_hidden_states(model, self.options, k))

    def _in_own_order(self, best: BestStates) -> BestStates:
        if self.lists_visible:
            return BestStates(best.scores, visible=best.hidden, hidden=best.visible)
        return best

    def mean(
        self, weighted_sum: Partial, shape: tuple[int, ...], size: int, terms: float = math.inf
    ) -> Array:
        """Returns the mean of a function of the listed states. See `averages.Summand`."""
        model = self.with_listed_as_hidden()
        summand = averages.make_summand(weighted_sum, model, shape, size, terms)
        return averages.mean(model, self.options, summand)

    def mean_log_ratio(self, other: RBM | None) -> Array:
        """Returns the mean of the listed layer's `log p`, less its log weight under any `other`.

        That model must be as `with_listed_as_hidden` gives it.
        """
        return log_ratios.mean_log_ratio(self.with_listed_as_hidden(), self.options, other)

    def covariance(self) -> Array:
        """By the law of total covariance: that of the means given `h`, plus that given `h`."""
        layout = self.params.layer.layout
        means, between = self._covariance_of_means()
        columns = layout.spread(np.arange(len(layout.sizes)))
        is_real = layout.spread(layout.real)
        # Given h, only the features of one column are related: it has one category at a time.
        are_rivals = (columns[:, None] == columns) & ~is_real
        off_diagonal = xp.where(are_rivals, -xp.outer(means, means), between)
        return off_diagonal + xp.diag(xp.where(is_real, 1, means))

    def _covariance_of_means(self) -> tuple[Array, Array]:
        """Returns the mean visible features, and the covariance of their means given a state."""
        params = self.params
        if params.hidden_layer.layout.is_linear:
            return self._covariance_by_probes()
        _, gradient = self.log_z_and_gradient()
        means = gradient.visible_bias
        if params.layer.layout.is_linear:
            with_hidden = gradient.weights - xp.outer(means, gradient.hidden_bias)
            return means, dot(with_hidden, params.weights.T)
        size = len(means)
        products = static_partial(_sum_products, params, means, are_visible=self.lists_visible)
        terms = size + size**2 / _PRODUCTS_PER_TERM
        return means, self.mean(products, (size, size), size // 2, terms)

    def _covariance_by_probes(self) -> tuple[Array, Array]:
        """As `_covariance_of_means`, for Gaussian hidden units, on the quadratic kernel.

        One more Gaussian unit is joined to each feature φ. Its mean is φ, so the gradient holds the
        products of features. It adds φ²/2 = φ/2 to the log weight, which the bias takes back.
        """
        params = self.params
        num_visible, num_hidden = params.weights.shape
        probed = params.replace(
            weights=xp.hstack([params.weights, np.eye(num_visible, dtype=params.weights.dtype)]),
            visible_bias=params.visible_bias - 0.5,
            hidden_bias=xp.pad(params.hidden_bias, (0, num_visible)),
            hidden=standardisation.without_units(Gaussian(num_hidden + num_visible)),
        )
        _, gradient = dataclasses.replace(self, params=probed).log_z_and_gradient()
        means = gradient.visible_bias
        return means, gradient.weights[:, num_hidden:] - xp.outer(means, means)


def _sum_products(
    params: RBM, means: Array, states: Array, weights: Array, *, are_visible: bool
) -> Array:
    """Returns `Σ weight · d·dᵀ`, where `d` is a state's mean visible features less `means`."""
    if are_visible:
        features = params.layer.features(states)
    else:
        features = params.layer.mean(visible_input(params, params.hidden_layer.features(states)))
    deviations = features - means[None]
    weighted = weights[:, None] * deviations
    # Symmetry gives one of the four blocks.
    half = len(means) // 2
    top = dot(weighted[:, :half].T, deviations)
    corner = dot(weighted[:, half:].T, deviations[:, half:])
    return xp.vstack([top, xp.hstack([top[:, half:].T, corner])])
