"""Discrete units: those that are 0 or 1, and those that hold one of several categories.

Their base is 0. The methods are described in base.py.
"""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jrbm.layers.base import ColumnTerms, Layer, Recentring
from jrbm.layers.layout import Segment
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import (
    ROUNDING,
    log_softmax,
    logsumexp,
    match_rank,
    sigmoid,
    softmax,
    softplus,
)
from jrbm.runtime.reductions import sum_softplus
from jrbm.runtime.trees import register_leaves

# Centring relabels a binary unit if its input is always above this. A round number would be a tie
# in models made by hand, which NumPy and XLA could round differently, and so draw different states.
_FLIP_ABOVE = 0.618


@register_leaves()
@dataclasses.dataclass(frozen=True, repr=False)
class Binary(Layer):
    """Columns that hold 0 or 1. A column's feature is its value, and its normaliser is softplus.

    Examples:
        >>> import jrbm
        >>> jrbm.Binary(3).num_features
        3
    """

    num_columns: int

    def is_valid(self, v: Array) -> Array:
        if v.dtype == bool:
            # All are valid. A constant would not lie on the devices that sharded rows do.
            return v | ~v
        if jnp.issubdtype(v.dtype, jnp.integer):
            return (v == 0) | (v == 1)
        # Means and grey levels may stand in for states.
        return (v >= -ROUNDING) & (v <= 1 + ROUNDING)

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        low = float(np.nanmin(values))
        high = float(np.nanmax(values))
        fault = f"must lie in [0, 1], but the values run from {low:.8g} to {high:.8g}."
        if low == -1 and high <= 1:
            return f"{fault} These look like spins: convert them with ({name} + 1) / 2."
        if low >= 0 and 2 < high <= 255:
            remedy = (
                f"If these are grey levels, binarize them with a threshold such as {name} > "
                f"{high / 2:g}, or divide them by the largest level."
            )
        else:
            remedy = "Binarize them with a threshold, or rescale them."
        other_kinds = "For real values, use a jrbm.Gaussian layer, and for codes a Categorical."
        return f"{fault} {remedy} {other_kinds}"

    def normaliser(self, inputs: Array) -> Array:
        return softplus(inputs)

    def total_normaliser(self, inputs: Array) -> Array:
        return sum_softplus(inputs)

    def normaliser_change(self, before: Array, after: Array) -> Array:
        # softplus(x) = max(x, 0) + log(1 + exp(-|x|)), and the two logs become one.
        ratio = (1 + xp.exp(-xp.abs(after))) / (1 + xp.exp(-xp.abs(before)))
        return xp.log(ratio) + (xp.maximum(after, 0) - xp.maximum(before, 0))

    def mean(self, inputs: Array) -> Array:
        return sigmoid(inputs)

    def variance(self, inputs: Array) -> Array:
        return sigmoid(inputs) * sigmoid(-inputs)

    def mode(self, inputs: Array) -> Array:
        return (inputs > 0).astype(inputs.dtype)

    def peak(self, inputs: Array) -> Array:
        return xp.maximum(inputs, 0)

    def draw(self, seeds: Array, inputs: Array) -> Array:
        inputs = xp.stop_gradient(inputs)
        coins = random.uniform(seeds, inputs.shape[-1], inputs.dtype)
        # This is coins <= sigmoid(inputs), with no division.
        is_on = coins * (1 + xp.exp(-inputs)) <= 1
        return xp.where(xp.isnan(inputs), np.nan, is_on.astype(inputs.dtype))

    def inputs_for(self, means: Array, margin: float) -> Array:
        means = xp.clip(means, margin, 1 - margin)
        return xp.log(means) - xp.log1p(-means)

    def recentre(self, bias: Array, push: Array, lowest: Array) -> Recentring:
        # A unit whose input is always well above 0 is relabelled `1 - v`, so that it is mostly off.
        bias = bias + push
        is_flipped = lowest > _FLIP_ABOVE
        shift = is_flipped.astype(bias.dtype)
        sign = 1 - 2 * shift
        return Recentring(shift, sign, sign * bias, offset=xp.where(is_flipped, bias, 0).sum())

    def conditional(self, column: ColumnTerms, hidden: Layer) -> tuple[Array, Array]:
        value = column.features[..., 0]
        bias = column.bias[..., 0]
        weights = column.weights[..., 0, :]

        # p(value) = 1 / (1 + the odds of flipping it).
        is_never_on = bias == -np.inf
        flip = 1 - 2 * value
        hidden_gain = hidden.gain(column.hidden_inputs, flip[..., None] * weights)
        log_p = -softplus(hidden_gain + flip * xp.where(is_never_on, 0, bias))
        # A unit that is never on has log p = 0 or -inf. Unlike a select, the product keeps a NaN.
        log_p = log_p * (~is_never_on).astype(log_p.dtype)
        log_p = log_p + xp.where(is_never_on & (value > ROUNDING), -np.inf, bias.dtype.type(0))

        inputs_if_off = column.hidden_inputs - column.features * weights
        mean = sigmoid(bias + hidden.gain(inputs_if_off, weights))
        return log_p, mean[..., None]


@register_leaves()
@dataclasses.dataclass(frozen=True, repr=False)
class Categorical(Layer):
    """Columns that hold a code from 0 to `num_categories - 1`.

    A column's features are one-hot, so it has `num_categories` rows of the weights, in order. Its
    normaliser is logsumexp.

    Examples:
        >>> import jrbm
        >>> model = jrbm.RBM([[1], [0], [-1]], [0, 0, 0], [0], jrbm.Categorical(1, 3))
        >>> print(f"{jrbm.log_marginal(model, [2]):.4f}")
        -1.6449
    """

    is_one_hot: ClassVar[bool] = True
    num_columns: int
    num_categories: int

    def sizes(self) -> dict[str, int]:
        return {"num_columns": self.num_columns, "num_categories": self.num_categories}

    @property
    def segments(self) -> tuple[Segment, ...]:
        return (Segment(type(self), self.num_columns, self.num_categories),)

    def _by_column(self, values: Array) -> Array:
        """Reshapes `(..., features)` to `(..., columns, categories)`."""
        return values.reshape(*values.shape[:-1], self.num_columns, self.num_categories)

    def _all_codes(self, like: Array) -> Array:
        """Returns each category's code, on a last axis, with the rank and dtype of `like`."""
        return match_rank(np.arange(self.num_categories, dtype=like.dtype), like)

    def _one_hot(self, codes: Array, is_nan: Array, dtype: DTypeLike) -> Array:
        """Returns the features of some codes, with NaN in the columns where `is_nan`."""
        codes = codes[..., None]
        is_chosen = codes == self._all_codes(codes)
        features = xp.where(is_nan[..., None], np.nan, is_chosen.astype(dtype))
        return features.reshape(*is_nan.shape[:-1], self.num_features)

    def is_valid(self, v: Array) -> Array:
        codes = v if v.dtype == np.float64 else v.astype(np.float32)
        return (codes >= 0) & (codes < self.num_categories) & (codes == codes.round())

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        if bad < 0:
            remedy = "Mark a missing value with observed=, or in a file with an empty cell."
        elif not bad.is_integer():
            remedy = "For measurements, use a Gaussian layer. For means, take each column's argmax."
        elif np.nanmin(values) == 1 and np.nanmax(values) == self.num_categories:
            remedy = "These codes may start at 1: subtract 1, or else raise num_categories."
        else:
            remedy = "Number the categories from 0, or raise num_categories."
        last_code = self.num_categories - 1
        return f"holds {bad:.8g}, but must hold a code from 0 to {last_code}. {remedy}"

    def features(self, v: Array) -> Array:
        return self._one_hot(v, xp.isnan(v), v.dtype)

    def states(self, features: Array) -> Array:
        one_hot = self._by_column(xp.stop_gradient(features))
        return (one_hot * self._all_codes(one_hot)).sum(-1)

    def normaliser(self, inputs: Array) -> Array:
        return logsumexp(self._by_column(inputs))

    def mean(self, inputs: Array) -> Array:
        return softmax(self._by_column(inputs)).reshape(inputs.shape)

    def variance(self, inputs: Array) -> Array:
        means = self.mean(inputs)
        return means * (1 - means)

    def mode(self, inputs: Array) -> Array:
        logits = self._by_column(inputs)
        return self._one_hot(logits.argmax(-1), xp.isnan(logits.sum(-1)), inputs.dtype)

    def peak(self, inputs: Array) -> Array:
        return self._by_column(inputs).max(-1)

    def draw(self, seeds: Array, inputs: Array) -> Array:
        logits = self._by_column(xp.stop_gradient(inputs))
        return self._one_hot(random.choose(seeds, logits), xp.isnan(logits.sum(-1)), inputs.dtype)

    def inputs_for(self, means: Array, margin: float) -> Array:
        return xp.log(xp.maximum(means, 2 * margin / self.num_categories))

    def recentre(self, bias: Array, push: Array, lowest: Array) -> Recentring:
        # Each column has one category on, so a constant in its biases is a constant in log Z.
        # A huge constant must go before the push is added, or it would round the push.
        bias, first_offset = self._take_out_peak(bias)
        bias, second_offset = self._take_out_peak(bias + push)
        zeros = xp.zeros_like(bias)
        return Recentring(zeros, zeros + 1, bias, first_offset + second_offset)

    def _take_out_peak(self, bias: Array) -> tuple[Array, Array]:
        """Returns the bias with each column's largest at 0, and the sum of what was taken out."""
        peaks = xp.stop_gradient(self.peak(bias))
        return bias - self.layout.spread(peaks), peaks.sum()

    def conditional(self, column: ColumnTerms, hidden: Layer) -> tuple[Array, Array]:
        # A new category adds its weights to the hidden inputs, in place of the present one's.
        present_weights = (column.features[..., None] * column.weights).sum(-2, keepdims=True)
        gains = hidden.gain(column.hidden_inputs[..., None, :], column.weights - present_weights)
        log_probabilities = log_softmax(column.bias + gains)
        # The select keeps 0 from meeting -inf, and the product keeps a NaN in the features.
        log_p = (column.features * xp.where(column.features > 0, log_probabilities, 0)).sum(-1)
        return log_p, xp.exp(log_probabilities)
