"""Units that are 0 or 1."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm._base import ROUNDING, AnyArray, checks, random, register_leaves, sigmoid, softplus
from jrbm._layers.layer import MOST_SIZE, Layer, Recentring


def _gain_of_flip(features: jax.Array, weights: jax.Array, inputs: jax.Array) -> jax.Array:
    """The change in the hidden layer's log weight."""
    return (softplus(inputs + (1 - 2 * features) * weights[..., 0, :]) - softplus(inputs)).sum(-1)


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

    def __post_init__(self) -> None:
        vars(self)["num_columns"] = checks.check_count(
            self.num_columns, "num_columns", maximum=MOST_SIZE
        )

    def __repr__(self) -> str:
        return f"Binary({self.num_columns})"

    @property
    def sizes(self) -> np.ndarray:
        return np.full(self.num_columns, 2.0)

    @property
    def is_binary(self) -> bool:
        return True

    def resized(self, num_columns: int) -> "Binary":
        return Binary(num_columns)

    def is_valid(self, v: AnyArray) -> Any:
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

    def normaliser(self, inputs: jax.Array) -> jax.Array:
        return softplus(inputs)

    def normaliser_change(self, before: jax.Array, after: jax.Array) -> jax.Array:
        # One log in place of two.
        ratio = (1 + jnp.exp(-jnp.abs(after))) / (1 + jnp.exp(-jnp.abs(before)))
        return jnp.log(ratio) + (jnp.maximum(after, 0) - jnp.maximum(before, 0))

    def mean(self, inputs: jax.Array) -> jax.Array:
        return sigmoid(inputs)

    def mode(self, inputs: jax.Array) -> jax.Array:
        return (inputs > 0).astype(inputs.dtype)

    def peak(self, inputs: jax.Array) -> jax.Array:
        return jnp.maximum(inputs, 0)

    def draw(self, seeds: jax.Array, inputs: jax.Array) -> jax.Array:
        inputs = lax.stop_gradient(inputs)
        on = random.uniform(seeds, inputs.shape[-1], inputs.dtype) * (1 + jnp.exp(-inputs)) <= 1
        return jnp.where(jnp.isnan(inputs), jnp.nan, on.astype(inputs.dtype))

    def entropy(self, inputs: jax.Array) -> jax.Array:
        return softplus(-jnp.abs(inputs)) + jnp.abs(inputs) * sigmoid(-jnp.abs(inputs))

    def inputs_for(self, means: jax.Array, margin: float) -> jax.Array:
        means = jnp.clip(means, margin, 1 - margin)
        return jnp.log(means) - jnp.log1p(-means)

    def attainable(self, inputs: jax.Array, lowest: jax.Array, highest: jax.Array) -> jax.Array:
        return jnp.minimum(inputs, highest)

    def log_conditionals(
        self, features: jax.Array, weights: jax.Array, bias: jax.Array, inputs: jax.Array
    ) -> jax.Array:
        units, never_on = features[..., 0], jnp.isneginf(bias[..., 0])
        gain = _gain_of_flip(features, weights, inputs)
        logs = -softplus(gain + (1 - 2 * units) * jnp.where(never_on, 0, bias[..., 0]))
        return logs * (~never_on).astype(logs.dtype) + jnp.where(
            never_on & (units > ROUNDING), -jnp.inf, 0.0
        )

    def conditional_means(
        self, features: jax.Array, weights: jax.Array, bias: jax.Array, inputs: jax.Array
    ) -> jax.Array:
        without = inputs - features * weights[..., 0, :]
        return sigmoid(bias[..., 0] + _gain_of_flip(jnp.zeros_like(features), weights, without))

    def recentre(self, bias: jax.Array, push: jax.Array, lowest: jax.Array) -> Recentring:
        # A unit whose input is always positive is relabelled `1 - v`, so that it is mostly off.
        bias, flipped = bias + push, (lowest > 0).astype(bias.dtype)
        sign = 1 - 2 * flipped
        return Recentring(flipped, sign, sign * bias, jnp.where(lowest > 0, bias, 0).sum())


# Its methods suit any number of binary units, such as a hidden layer's.
BINARY = Binary(1)
