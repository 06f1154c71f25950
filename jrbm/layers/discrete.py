"""Discrete units: those that are 0 or 1, and those that hold one of several categories."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from jrbm.layers.base import Layer, Recentring
from jrbm.runtime import random, xp
from jrbm.runtime.arrays import Array
from jrbm.runtime.maths import ROUNDING, logsumexp, match_rank, sigmoid, softmax, softplus
from jrbm.runtime.trees import register_leaves


@register_leaves()
@dataclasses.dataclass(frozen=True, repr=False)
class Binary(Layer):
    """Columns that hold 0 or 1. A column's feature is its value, and its normaliser is softplus.

    Example:
        >>> import jrbm
        >>> jrbm.Binary(3).num_features
        3
    """

    num_columns: int

    def is_valid(self, v: Array) -> Array:
        if not jnp.issubdtype(v.dtype, jnp.floating):
            return (v == 0) | (v == 1)
        return (v >= -ROUNDING) & (v <= 1 + ROUNDING)

    def complaint(self, values: np.ndarray, bad: float, name: str) -> str:
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        if low == -1 and high <= 1:
            remedy = f"These look like spins: convert them with ({name} + 1) / 2."
        elif low >= 0 and 2 < high <= 255:
            remedy = (
                f"If these are grey levels, binarize them with a threshold such as {name} > "
                f"{high / 2:g}, or divide them by the largest level."
            )
        else:
            remedy = "Binarize them with a threshold, or rescale them."
        if low != -1 or high > 1:
            remedy += " For real values, use a jrbm.Gaussian layer, and for codes a Categorical."
        return f"must lie in [0, 1], but the values run from {low:.8g} to {high:.8g}. {remedy}"

    def normaliser(self, inputs: Array) -> Array:
        return softplus(inputs)

    def normaliser_change(self, before: Array, after: Array) -> Array:
        # One log in place of two.
        ratio = (1 + xp.exp(-abs(after))) / (1 + xp.exp(-abs(before)))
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
        on = random.uniform(seeds, inputs.shape[-1], inputs.dtype) * (1 + xp.exp(-inputs)) <= 1
        return xp.where(xp.isnan(inputs), np.nan, on.astype(inputs.dtype))

    def inputs_for(self, means: Array, margin: float) -> Array:
        means = xp.clip(means, margin, 1 - margin)
        return xp.log(means) - xp.log1p(-means)

    def recentre(self, bias: Array, push: Array, lowest: Array) -> Recentring:
        # A unit whose input is always positive is relabelled `1 - v`, so that it is mostly off.
        bias, flipped = bias + push, (lowest > 0).astype(bias.dtype)
        sign = 1 - 2 * flipped
        return Recentring(flipped, sign, sign * bias, xp.where(lowest > 0, bias, 0).sum())


@register_leaves()
@dataclasses.dataclass(frozen=True, repr=False)
class Categorical(Layer):
    """Columns that hold a code from 0 to `num_categories - 1`.

    A column's features are one-hot, so it has `num_categories` rows of the weights, in order. Its
    normaliser is logsumexp.

    Example:
        >>> import jrbm
        >>> model = jrbm.RBM([[1], [0], [-1]], [0, 0, 0], [0], jrbm.Categorical(1, 3))
        >>> print(f"{jrbm.log_marginal(model, [2]):.4f}")
        -1.6449
    """

    is_one_hot: ClassVar[bool] = True
    num_columns: int
    num_categories: int

    def _split(self, values: Array) -> Array:
        return values.reshape(*values.shape[:-1], self.num_columns, self.num_categories)

    def _one_hot(self, codes: Array, spoilt: Array, dtype: Any) -> Array:
        codes = codes[..., None]
        hot = codes == match_rank(np.arange(self.num_categories, dtype=codes.dtype), codes)
        features = xp.where(spoilt[..., None], np.nan, hot.astype(dtype))
        return features.reshape(*spoilt.shape[:-1], self.num_features)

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
        return (
            f"holds {bad:.8g}, but must hold a code from 0 to {self.num_categories - 1}. {remedy}"
        )

    def features(self, v: Array) -> Array:
        return self._one_hot(v, xp.isnan(v), v.dtype)

    def states(self, features: Array) -> Array:
        hot = self._split(xp.stop_gradient(features))
        return (hot * match_rank(np.arange(self.num_categories, dtype=hot.dtype), hot)).sum(-1)

    def normaliser(self, inputs: Array) -> Array:
        return logsumexp(self._split(inputs))

    def mean(self, inputs: Array) -> Array:
        return softmax(self._split(inputs)).reshape(inputs.shape)

    def variance(self, inputs: Array) -> Array:
        means = self.mean(inputs)
        return means * (1 - means)

    def mode(self, inputs: Array) -> Array:
        logits = self._split(inputs)
        return self._one_hot(logits.argmax(-1), xp.isnan(logits.sum(-1)), inputs.dtype)

    def peak(self, inputs: Array) -> Array:
        return self._split(inputs).max(-1)

    def draw(self, seeds: Array, inputs: Array) -> Array:
        logits = self._split(xp.stop_gradient(inputs))
        return self._one_hot(random.choose(seeds, logits), xp.isnan(logits.sum(-1)), inputs.dtype)

    def inputs_for(self, means: Array, margin: float) -> Array:
        return xp.log(xp.maximum(means, 2 * margin / self.num_categories))

    def recentre(self, bias: Array, push: Array, lowest: Array) -> Recentring:
        # Each column has one category on, so a constant in its biases is a constant in log Z.
        zeros, offset = xp.zeros_like(bias), xp.zeros_like(bias[0])
        for extra in (zeros, push):  # A huge constant must go first, or it would round the push.
            top = xp.stop_gradient(self.peak(bias + extra))
            bias, offset = bias + extra - self.layout.spread(top), offset + top.sum()
        return Recentring(zeros, zeros + 1, bias, offset)
