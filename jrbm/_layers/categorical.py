"""Columns that each hold one of several categories."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jrbm._base import AnyArray, checks, per_row, random, register_leaves, softplus
from jrbm._layers.layer import MOST_SIZE, Layer, Recentring


def _gains(features: jax.Array, weights: jax.Array, inputs: jax.Array) -> jax.Array:
    """The change in the hidden layer's log weight, if each category took the column's place."""
    inputs, own = inputs[..., None, :], (features[..., None] * weights).sum(-2, keepdims=True)
    return (softplus(inputs + (weights - own)) - softplus(inputs)).sum(-1)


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

    num_columns: int
    num_categories: int

    def __post_init__(self) -> None:
        for name in ("num_columns", "num_categories"):
            vars(self)[name] = checks.check_count(getattr(self, name), name, maximum=MOST_SIZE)

    def __repr__(self) -> str:
        return f"Categorical({self.num_columns}, {self.num_categories})"

    @property
    def sizes(self) -> np.ndarray:
        return np.full(self.num_columns, float(self.num_categories))

    @property
    def widths(self) -> np.ndarray:
        return np.full(self.num_columns, self.num_categories)

    def resized(self, num_columns: int) -> "Categorical":
        return Categorical(num_columns, self.num_categories)

    def _split(self, values: jax.Array) -> jax.Array:
        return values.reshape(*values.shape[:-1], self.num_columns, self.num_categories)

    def _one_hot(self, codes: jax.Array, spoilt: jax.Array, dtype: Any) -> jax.Array:
        codes = codes[..., None]
        hot = codes == per_row(jnp.arange(self.num_categories, dtype=codes.dtype), codes)
        features = jnp.where(spoilt[..., None], jnp.nan, hot.astype(dtype))
        return features.reshape(*spoilt.shape[:-1], self.num_features)

    def is_valid(self, v: AnyArray) -> Any:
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

    def features(self, v: jax.Array) -> jax.Array:
        return self._one_hot(v, jnp.isnan(v), v.dtype)

    def states(self, features: jax.Array) -> jax.Array:
        hot = self._split(features)
        return (hot * per_row(jnp.arange(self.num_categories, dtype=hot.dtype), hot)).sum(-1)

    def normaliser(self, inputs: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(self._split(inputs), axis=-1)

    def mean(self, inputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(self._split(inputs)).reshape(inputs.shape)

    def mode(self, inputs: jax.Array) -> jax.Array:
        logits = self._split(inputs)
        return self._one_hot(logits.argmax(-1), jnp.isnan(logits.sum(-1)), inputs.dtype)

    def peak(self, inputs: jax.Array) -> jax.Array:
        return self._split(inputs).max(-1)

    def draw(self, seeds: jax.Array, inputs: jax.Array) -> jax.Array:
        logits = self._split(lax.stop_gradient(inputs))
        return self._one_hot(random.choose(seeds, logits), jnp.isnan(logits.sum(-1)), inputs.dtype)

    def entropy(self, inputs: jax.Array) -> jax.Array:
        logs = jax.nn.log_softmax(self._split(inputs))
        return -(jnp.exp(logs) * jnp.where(jnp.isneginf(logs), 0, logs)).sum(-1)

    def inputs_for(self, means: jax.Array, margin: float) -> jax.Array:
        return jnp.log(jnp.maximum(means, 2 * margin / self.num_categories))

    def attainable(self, inputs: jax.Array, lowest: jax.Array, highest: jax.Array) -> jax.Array:
        most = self._split(highest) - self._split(lowest).max(-1, keepdims=True)
        return jnp.minimum(inputs, most.reshape(highest.shape))

    def log_conditionals(
        self, features: jax.Array, weights: jax.Array, bias: jax.Array, inputs: jax.Array
    ) -> jax.Array:
        logs = jax.nn.log_softmax(bias + _gains(features, weights, inputs))
        return (features * jnp.where(features > 0, logs, 0)).sum(-1)

    def conditional_means(
        self, features: jax.Array, weights: jax.Array, bias: jax.Array, inputs: jax.Array
    ) -> jax.Array:
        return jax.nn.softmax(bias + _gains(features, weights, inputs))

    def recentre(self, bias: jax.Array, push: jax.Array, lowest: jax.Array) -> Recentring:
        # Each column has one category on, so a constant in its biases is a constant in log Z.
        zeros, offset = jnp.zeros_like(bias), jnp.zeros_like(bias[0])
        for extra in (zeros, push):  # A huge constant must go first, or it would round the push.
            top = lax.stop_gradient(self._split(bias + extra).max(-1))
            bias, offset = bias + extra - self.spread(top), offset + top.sum()
        return Recentring(zeros, zeros + 1, bias, offset)

    def blank_bias(self) -> np.ndarray:
        return np.where(np.arange(self.num_features) % self.num_categories, -np.inf, 0)
