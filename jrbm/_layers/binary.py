"""Units that are 0 or 1."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jrbm._base import ROUNDING, Array, random, register_leaves, sigmoid, softplus, xp
from jrbm._layers.layer import Layer, Recentring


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
