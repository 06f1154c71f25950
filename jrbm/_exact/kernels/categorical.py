"""The categorical kernel: a matrix product in place of each logsumexp.

A column's inputs are `a + l`, where `l` comes from the low bits of the hidden state and `a` from
the rest. Then

    Σ_k exp(a_k + l_k) = exp(logsumexp(a) + max(l)) · (softmax(a) @ exp(l - max(l)))

The last factor is a product as deep as there are categories, over the whole tile. The factors of
several columns share one log.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jrbm._base import dot
from jrbm._exact.kernels.floats import log_of_product
from jrbm._exact.kernels.plan import for_every_model
from jrbm._exact.kernels.unfactored import Unfactored
from jrbm._exact.tiles import Tiling
from jrbm._layers import Categorical

# With fewer the logs tell, and with more the factors fall out of the cache.
_MOST_COLUMNS_PER_LOG = 8


class Products(NamedTuple):
    fallback: Unfactored
    table: jax.Array  # exp(l - max(l)), as (groups, columns per log, categories, low)
    from_low: jax.Array  # Σ max(l)
    is_usable: jax.Array
    places: jax.Array

    def _high(self, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        """softmax(a) as `(groups, columns per log, high, categories)`, and Σ logsumexp(a)."""
        inputs, layer = self.fallback.from_high(high), self.fallback.layer
        shares = layer.mean(inputs).reshape(len(high), *self.table.shape[:3])
        return shares.transpose(1, 2, 0, 3), layer.normaliser(inputs).sum(1, keepdims=True)

    def log_normalisers(self, high: jax.Array) -> jax.Array:
        def add(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            return total + log_of_product(list(dot(*group))), None

        def by_products(high: jax.Array) -> jax.Array:
            shares, from_high = self._high(high)
            outer = from_high + self.from_low[None]
            return outer + lax.scan(add, jnp.zeros_like(outer), (shares, self.table))[0]

        return lax.cond(self.is_usable, by_products, self.fallback.log_normalisers, high)

    def weighted_means(self, high: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        def sums(group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            shares, table = group
            ratios = weights[None] / dot(shares, table)
            return table * dot(shares.mT, ratios), shares * dot(ratios, table.mT)

        def by_products(high: jax.Array, _: jax.Array) -> tuple[jax.Array, jax.Array]:
            by_low, by_high = lax.map(jax.checkpoint(sums), (self._high(high)[0], self.table))
            by_high = by_high.transpose(2, 0, 1, 3).reshape(len(high), -1)
            return by_low.reshape(-1, weights.shape[1]).T, by_high

        return lax.cond(self.is_usable, by_products, self.fallback.weighted_means, high, weights)


def make_part(
    layer: Categorical, weights: jax.Array, bias: jax.Array, listed_bias: jax.Array, tiling: Tiling
) -> Products:
    groups = math.ceil(layer.num_columns / _MOST_COLUMNS_PER_LOG)
    padded = layer.resized(groups * math.ceil(layer.num_columns / groups))
    blank = jnp.asarray(padded.blank_bias()[len(bias) :], bias.dtype)
    weights = jnp.pad(weights, ((0, len(blank)), (0, 0)))
    fallback = Unfactored(padded, weights, jnp.concatenate([bias, blank]), tiling)

    inputs = fallback.from_low().T.reshape(groups, -1, layer.num_categories, 2**tiling.low)
    peaks = lax.stop_gradient(inputs).max(2, keepdims=True)
    # A factor is at least the table's least entry. A share that underflows must not show in it.
    info = jnp.finfo(bias.dtype)
    limit = math.log(float(info.tiny) / float(info.eps) * layer.num_categories)
    is_usable = for_every_model((inputs - peaks).min() > limit)
    table, places = jnp.exp(inputs - peaks), jnp.arange(len(bias))
    return Products(fallback, table, peaks.sum((0, 1, 2)), is_usable, places)
